"""Which rows of B some blocks need; rows copied into a message, and added from one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of
from dask_distspmm.kernels.cpu.memory import empty
from dask_distspmm.kernels.cpu.sums import AHEAD
from dask_distspmm.kernels.reducing import UFUNCS
from dask_distspmm.kernels.rows import Rows, has_contiguous_rows
from dask_distspmm.kernels.rowsets import RowSet, is_thin


def rows_needed_by(blocks: Sequence[tuple[Block, int]], total: int) -> RowSet:
    """The columns that blocks use, each block given with its first column."""
    if is_thin(total, sum(block.nnz for block, _ in blocks)):
        return RowSet.used_by(blocks, total)
    words = np.zeros(total // 64 + 1, dtype="u8")
    for block, offset in blocks:
        _marker(block.indices.dtype)(block.indices, offset, words)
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
            size = tiles.width * part.itemsize
            _copier()(rows, tile.ctypes.data, tile.strides[0], size, part.ctypes.data)
        else:
            part[...] = tile[rows]
    return message


def take_rows(source: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """``out[:] = source[rows]``, for rows that are known to be in range."""
    source.take(rows, 0, out, "clip")  # the default mode would go through a buffer


def add_rows(
    out: np.ndarray, rows: np.ndarray, values: np.ndarray, reduce: str = "sum"
) -> None:
    """``out[rows] += values``, for distinct rows and C-ordered arrays of one dtype."""
    if values.shape != (len(rows), *out.shape[1:]) or (
        len(rows) and not 0 <= rows.min() <= rows.max() < len(out)
    ):
        raise ValueError(
            f"chunks don't line up: partial sums of shape {values.shape} "
            f"don't fit a result of shape {out.shape}"
        )
    if values.size:
        flat = (out.reshape(-1), np.ascontiguousarray(rows, "i8"), values.reshape(-1))
        _adder(out.dtype, reduce)(*flat, values[0].size)


@functools.cache
def _adder(dtype: np.dtype[Any], reduce: str) -> Any:
    combine = UFUNCS[reduce]

    def add_rows(out: Any, rows: Any, values: Any, width: int) -> None:
        for i in range(len(rows)):
            target, source = out[rows[i] * width :], values[i * width :]
            for j in range(width):
                target[j] = combine(target[j], source[j])

    inputs = (vector_of("i8"), vector_of(dtype), types.int64)
    signature = types.void(numba.from_dtype(dtype)[::1], *inputs)
    return compile_variant(
        numba.njit, add_rows, signature, f"{dtype}_{reduce}", nogil=True
    )


@functools.cache
def _marker(index: np.dtype[Any]) -> Any:
    def mark(indices: Any, offset: int, words: Any) -> None:
        for p in range(len(indices)):
            j = np.uint64(indices[p] + offset)
            words[j >> np.uint64(6)] |= np.uint64(1) << (j & np.uint64(63))

    signature = types.void(vector_of(index), types.int64, types.uint64[::1])
    return compile_variant(numba.njit, mark, signature, str(index), nogil=True)


@functools.cache
def _copier() -> Any:
    def copy_rows(rows: Any, base: int, stride: int, size: int, out: int) -> None:
        for i in range(len(rows)):
            ahead = base + rows[min(i + AHEAD, len(rows) - 1)] * stride
            for byte in range(0, min(size + 1, 1024), simd.CACHE_LINE):
                simd.prefetch(ahead + byte, 2)
            simd.copy_bytes(out + i * size, base + rows[i] * stride, size)

    signature = types.void(vector_of("i8"), *[types.int64] * 4)
    return compile_variant(numba.njit, copy_rows, signature, "bytes", nogil=True)
