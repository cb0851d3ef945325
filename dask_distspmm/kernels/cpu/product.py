"""One block of A times rows of B, on one thread or several."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Executor, wait
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.lookup import directory_for, looking_up
from dask_distspmm.kernels.cpu.sifting import sifted
from dask_distspmm.kernels.cpu.sums import row_sums
from dask_distspmm.kernels.rows import Rows

#: Bytes of rows to read and write before handing them to another thread pays.
_BYTES_PER_SLICE = 4 << 20
_SLICES_PER_THREAD = 4


class Team(NamedTuple):
    """The threads that may share a product."""

    pool: Executor
    size: int


def multiply(
    block: Block,
    offset: int,
    rows: Rows,
    out: np.ndarray,
    *,
    accumulate: bool,
    team: Team | None = None,
    reduce: str = "sum",
) -> int:
    """Set or add to ``out`` the product of ``block`` and those rows that are at hand.

    Column ``j`` of the block meets row ``offset + j`` of B. ``out`` is C-ordered, and
    its dtype is that of the arithmetic. The bits don't depend on ``team``.
    With ``"max"`` or ``"min"`` for ``reduce``, a row that has met no row of B gets the
    `identity`. Returns how many nonzeros found their row.
    """
    n_rows, n_columns = block.shape
    if out.shape != (n_rows, *rows.panel) or not out.flags.c_contiguous:
        raise ValueError(
            f"chunks don't line up: a block of {n_rows} rows times a panel of shape "
            f"{rows.panel} can't be added to a result of shape {out.shape}"
        )
    if not 0 <= offset <= rows.total - n_columns:
        raise ValueError(
            f"the sparse operand has {offset + n_columns} columns "
            f"but the dense one has {rows.total} rows"
        )
    if out.size == 0:
        return 0
    block = sifted(block, offset, rows.spans)
    run = _slice_multiplier(block, offset, rows, out, accumulate, reduce)
    return in_slices(run, cuts_for(block, rows.width * out.itemsize, team), team)


def in_slices(
    run: Callable[[int, int], Any], cuts: list[int], team: Team | None
) -> Any:
    """The sum of what ``run`` gives between each cut and the next."""
    if team is None or len(cuts) == 2:
        return run(cuts[0], cuts[-1])
    futures = []
    try:
        for first, last in itertools.pairwise(cuts):
            futures.append(team.pool.submit(run, first, last))
    finally:
        wait(futures)
    return sum(future.result() or 0 for future in futures)


def cuts_for(block: Block, row_bytes: int, team: Team | None) -> list[int]:
    """Row numbers between which neither many nonzeros nor many rows lie."""
    work = (block.nnz + block.shape[0]) * max(row_bytes, 32)
    most = _SLICES_PER_THREAD * team.size if team else 1
    if (slices := min(work // _BYTES_PER_SLICE, most)) < 2:
        return [0, block.shape[0]]
    shares = np.linspace(0, block.nnz, slices + 1).astype(block.indptr.dtype)
    by_rows = np.linspace(0, block.shape[0], slices + 1).astype(int)
    return np.union1d(np.searchsorted(block.indptr, shares), by_rows).tolist()


def _slice_multiplier(
    block: Block,
    offset: int,
    rows: Rows,
    out: np.ndarray,
    accumulate: bool,
    reduce: str,
) -> Callable[[int, int], int]:
    directory = directory_for(rows, block.nnz)
    indptr, indices = block.indptr, block.indices
    values = block.data.astype(out.dtype, copy=False)
    width = rows.width

    def kernel(index: np.dtype[Any], stride: int) -> Any:
        how = (rows.nbytes, accumulate)
        return row_sums(index, rows.layout.dtype, out, stride, *how, reduce=reduce)

    whole = rows.wanted is None
    if whole and (strided := directory.strided(offset, offset + block.shape[1])):
        sums = kernel(indices.dtype, strided[1])

        def direct(first: int, last: int) -> int:
            arrays = (x.ctypes.data for x in (indptr[first:], indices, values))
            target = (out[first:].ctypes.data, width)
            sums.ctypes(*arrays, last - first, *strided, *target, 0, 0)
            return int(indptr[last] - indptr[first])

        return direct

    sums = kernel(np.dtype("i8"), 1)
    return looking_up(block, values, offset, rows, directory, sums, out, accumulate)
