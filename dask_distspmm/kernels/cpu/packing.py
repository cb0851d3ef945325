"""Find the rows of B that blocks need, pack them into a message, and add partial rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import Array, Code, Word
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.tuning import rows_ahead
from dask_distspmm.kernels.cpu.vectors import RegisterBlock, Shape
from dask_distspmm.kernels.memory import address, empty
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.kernels.rows import Rows, has_contiguous_rows
from dask_distspmm.kernels.rowsets import RowSet, is_thin

#: Only this many bytes of a row are prefetched. The processor follows on by itself.
_PREFETCHED = 1024


def rows_needed_by(blocks: Sequence[tuple[Block, int]], total: int) -> RowSet:
    """The rows of B, of ``total``, that some blocks use.

    Each block comes with the row of B that its first column meets.
    """
    if is_thin(total, sum(block.nnz for block, _ in blocks)):
        return RowSet.used_by(blocks, total)
    words = np.zeros(total // 64 + 1, dtype="u8")
    for block, offset in blocks:
        mark = compiled(_mark, 4, block.indices.itemsize)
        mark(address(block.indices), block.nnz, offset, address(words))
    return RowSet(words)


def pack(tiles: Rows, wanted: RowSet, spare: int = 0) -> np.ndarray:
    """The wanted rows, in order, as one array. See `empty` for ``spare``."""
    chosen = tiles.positions_of(wanted)
    message = empty((sum(map(len, chosen)), *tiles.panel), tiles.layout.dtype, spare)
    end = 0
    for tile, rows in zip(tiles.views, chosen, strict=True):
        start, end = end, end + len(rows)
        part = message[start:end]
        if tile.dtype == part.dtype and has_contiguous_rows(tile):
            size, rows = tiles.width * part.itemsize, np.ascontiguousarray(rows, "i8")
            where = (
                address(tile),
                tile.strides[0],
                size,
                rows_ahead(size, tile.nbytes),
            )
            compiled(_copy_rows, 7)(address(rows), len(rows), *where, address(part))
        else:
            part[...] = tile[rows]
    return message


def take_rows(source: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """``out[:] = source[rows]``, for rows that are known to be in range."""
    source.take(rows, 0, out, "clip")  # the default mode would go through a buffer


def add_rows(
    out: np.ndarray, rows: np.ndarray, values: np.ndarray, reduce: str = "sum"
) -> None:
    """``np.add.at(out, rows, values)``, or the like for another ``reduce``.

    ``out`` is C-ordered, and its dtype is at least as wide as that of ``values``.
    """
    if values.shape != (len(rows), *out.shape[1:]) or (
        len(rows) and not 0 <= rows.min() <= rows.max() < len(out)
    ):
        raise ValueError(
            f"chunks don't line up: partial sums of shape {values.shape} "
            f"don't fit a result of shape {out.shape}"
        )
    if values.size:
        if not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("partial sums can only be added to a result in C order")
        rows, values = np.ascontiguousarray(rows, "i8"), np.ascontiguousarray(values)
        add = compiled(_add_rows, 5, values.dtype, out.dtype, reduce)
        add(address(out), address(rows), len(rows), address(values), values[0].size)


class Terms:
    """The partial rows that a loop adds in every hop.

    Each term is a slice of the source array, and the rows of the result to add it to.
    """

    def __init__(self, terms: Sequence[tuple[slice, np.ndarray]]) -> None:
        self.terms = terms

    def add(self, out: np.ndarray, source: np.ndarray) -> None:
        for place, rows in self.terms:
            add_rows(out, rows, source[place])


def _add_rows(
    source: np.dtype[Any], dtype: np.dtype[Any], reduce: str, code: Code, *words: Word
) -> None:
    out, rows, count, values, width = words
    lanes = CACHE_LINE // dtype.itemsize
    whole = width & -lanes
    with code.count(0, count) as i:
        target = out + Array(rows)[i] * width * dtype.itemsize
        terms = values + i * width * source.itemsize
        for start, stop, step in (0, whole, lanes), (whole, width, 1):
            regs = RegisterBlock(code, dtype, Shape(step, 1), reduce)
            with code.count(start, stop, step) as j:
                sums = regs.add(regs.load(target, [j]), regs.load(terms, [j], source))
                regs.store(sums, target, [j])


def _mark(size: int, code: Code, *words: Word) -> None:
    indices, count, offset, bits = words
    with code.count(0, count) as p:
        j = Array(indices, size)[p] + offset
        Array(bits)[j >> 6] |= code.word(1) << (j & 63)


def _copy_rows(code: Code, *words: Word) -> None:
    rows, count, base, stride, size, ahead, out = words
    with code.count(0, count) as i:
        later = base + Array(rows)[code.least(i + ahead, count - 1)] * stride
        with code.count(0, code.least(size + 1, _PREFETCHED), CACHE_LINE) as byte:
            code.prefetch(later, 2, byte)
        code.copy(out + i * size, base + Array(rows)[i] * stride, size)
