"""Which rows of B some blocks need; rows copied into a message, and added from one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.arrays import to_device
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
    message = cupy.empty((sum(map(len, chosen)), *tiles.panel), tiles.layout.dtype)
    end = 0
    for view, rows in zip(tiles.views, chosen, strict=True):
        start, end = end, end + len(rows)
        if (part := message[start:end]).size:
            cupy.take(tiles.layout.converted(view), rows, axis=0, out=part)
    return message


def take_rows(source: Any, rows: np.ndarray, out: Any) -> None:
    if out.size:
        chosen = remembered([rows], "rows", lambda: to_device(rows))
        cupy.take(source, chosen, axis=0, out=out)


def add_rows(out: Any, rows: np.ndarray, values: Any, reduce: str = "sum") -> None:
    fits = len(rows) == 0 or (rows.min() >= 0 and rows.max() < len(out))
    if not fits or values.shape != (len(rows), *out.shape[1:]):
        raise ValueError(
            f"chunks don't line up: partial sums of shape {values.shape} "
            f"don't fit a result of shape {out.shape}"
        )
    if values.size:
        chosen = remembered([rows], "rows", lambda: to_device(rows))
        out[chosen] = UFUNCS[reduce](out[chosen], values)
