"""Split the rows of one block among a worker's threads."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Executor, wait
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.blocks import Block

#: A slice of rows must read and write this many bytes to repay its handover to a thread.
_BYTES_PER_SLICE = 4 << 20
#: With several slices each, threads that finish early take over the remaining work.
_SLICES_PER_THREAD = 4


class Team(NamedTuple):
    """The threads that may share a product."""

    pool: Executor
    size: int


def in_slices(
    run: Callable[[int, int], Any], cuts: list[int], team: Team | None
) -> Any:
    """Call ``run(first, last)`` for each pair of consecutive cuts, and sum the results."""
    if team is None or len(cuts) == 2:
        return run(cuts[0], cuts[-1])
    futures = []
    try:
        for first, last in itertools.pairwise(cuts):
            futures.append(team.pool.submit(run, first, last))
    finally:
        wait(futures)
    return sum(future.result() or 0 for future in futures)


def even_cuts(rows: int, size: int, team: Team | None) -> list[int]:
    """Cuts for `in_slices`, for rows of equal cost that have ``size`` bytes in all."""
    slices = max(min(4 * size // _BYTES_PER_SLICE, team.size if team else 1), 1)
    return [rows * n // slices for n in range(slices + 1)]


def cuts_for(block: Block, row_bytes: int, team: Team | None) -> list[int]:
    """Cuts for `in_slices` that bound both the nonzeros and the rows of each slice."""
    work = (block.nnz + block.shape[0]) * max(row_bytes, 32)
    most = _SLICES_PER_THREAD * team.size if team else 1
    if (slices := min(work // _BYTES_PER_SLICE, most)) < 2:
        return [0, block.shape[0]]
    shares = np.linspace(0, block.nnz, slices + 1).astype(block.indptr.dtype)
    by_rows = np.linspace(0, block.shape[0], slices + 1).astype(int)
    return np.union1d(np.searchsorted(block.indptr, shares), by_rows).tolist()
