"""Find the rows of B that blocks need, pack them into a message, and add partial rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda import exchange
from dask_distspmm.kernels.cuda.arrays import synchronize, to_device
from dask_distspmm.kernels.cuda.exchange import Targets
from dask_distspmm.kernels.cuda.ipc import empty
from dask_distspmm.kernels.cuda.memo import remembered
from dask_distspmm.kernels.reductions import UFUNCS
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet, is_thin


def rows_needed_by(blocks: Sequence[tuple[Block, int]], total: int) -> RowSet:
    def mark() -> RowSet:
        if is_thin(total, sum(block.nnz for block, _ in blocks)):
            return RowSet.used_by(blocks, total)
        used = cupy.zeros((total // 64 + 1) * 64, bool)
        for block, offset in blocks:
            if block.nnz:
                used[offset:][block.indices] = True
        return RowSet(np.packbits(used.get(), bitorder="little").view("<u8"))

    what = ("needs", total, *(offset for _, offset in blocks))
    return remembered([block.indices for block, _ in blocks], what, mark)


def pack(tiles: Rows, wanted: RowSet, spare: int = 0) -> Any:
    chosen = remembered(
        (wanted, tiles.wanted),
        ("positions", *map(tuple, tiles.spans)),
        lambda: [to_device(rows) for rows in tiles.positions_of(wanted)],
    )
    message = empty((sum(map(len, chosen)), *tiles.panel), tiles.layout.dtype)
    end = 0
    for view, rows in zip(tiles.views, chosen, strict=True):
        start, end = end, end + len(rows)
        if (part := message[start:end]).size:
            cupy.take(tiles.layout.converted(view), rows, axis=0, out=part)
    return message


def row_numbers(rows: np.ndarray) -> Any:
    """Copy row numbers to the device, once for as long as ``rows`` lives.

    The copy is waited for, so any stream may use it.
    """

    def upload() -> Any:
        numbers = to_device(rows, np.dtype("i8"))
        synchronize()
        return numbers

    return rows if is_on_device(rows) else remembered([rows], "rows", upload)


def take_rows(source: Any, rows: Any, out: Any) -> None:
    if out.size:
        cupy.take(source, row_numbers(rows), axis=0, out=out)


def add_rows(out: Any, rows: Any, values: Any, reduce: str = "sum") -> None:
    """As `cpu.add_rows`. Row numbers that are already on the device aren't checked."""
    is_known = is_on_device(rows) or len(rows) == 0
    fits = is_known or (rows.min() >= 0 and rows.max() < len(out))
    if not fits or values.shape != (len(rows), *out.shape[1:]):
        raise ValueError(
            f"chunks don't line up: partial sums of shape {values.shape} "
            f"don't fit a result of shape {out.shape}"
        )
    if values.size:
        chosen = row_numbers(rows)
        if reduce != "sum" or not exchange.add_rows(out, Targets(chosen), values):
            out[chosen] = UFUNCS[reduce](out[chosen], values)


class Terms:
    """As `cpu.Terms`. One launch adds all the terms, in one pass over the result."""

    def __init__(self, terms: Sequence[tuple[slice, np.ndarray]]) -> None:
        def upload() -> Targets:
            targets = Targets.of(self.terms)
            synchronize()
            return targets

        self.terms = [(place, rows) for place, rows in terms if len(rows)]
        if self.terms:
            what = ("terms", *(place.start for place, _ in self.terms))
            self.targets = remembered([rows for _, rows in self.terms], what, upload)

    def add(self, out: Any, source: Any) -> None:
        if self.terms and out.size and not exchange.add_rows(out, self.targets, source):
            for place, rows in self.terms:
                add_rows(out, rows, source[place])
