"""One block of A times rows of B, on one thread or several."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import long_rows
from dask_distspmm.kernels.cpu.directory import Directory, directory_for
from dask_distspmm.kernels.cpu.filters import filtered
from dask_distspmm.kernels.cpu.lookup import lookup_runner, strided_runner
from dask_distspmm.kernels.cpu.reuse import by_panels
from dask_distspmm.kernels.cpu.sums import row_sums
from dask_distspmm.kernels.cpu.tuning import ANY_LENGTH, tuned
from dask_distspmm.kernels.cpu.vectors import ADDRESS
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team, cuts_for, in_slices


def multiply(
    block: Block,
    offset: int,
    rows: Rows,
    out: np.ndarray,
    *,
    accumulate: bool,
    team: Team | None = None,
    reduce: str = "sum",
    combine: str = "multiply",
    room: int = 0,
) -> int:
    """Multiply ``block`` by the rows of B that ``rows`` holds, and skip its other nonzeros.

    Parameters
    ----------
    block, offset
        Column ``j`` of the block meets row ``offset + j`` of B.
    rows
        The rows of B that are at hand.
    out
        The result, in C order. The arithmetic is done in its dtype.
    accumulate
        Whether to add to ``out`` instead of overwriting it.
    team
        The threads to use. The result's bits don't depend on them.
    reduce, combine
        A `Semiring`'s ``fold`` and ``combine``. A row that meets no row of B gets the
        `identity` of ``reduce``.
    room
        The bytes that all cached `Panels` together may take. Give 0 unless the block will
        never change. Panels give the same bits as long as ``out`` holds no -0, which no
        product's result does.

    Returns
    -------
    int
        The number of nonzeros whose row of B was at hand.
    """
    rows.check_product(block.shape, offset, out)
    if out.size == 0:
        return 0
    if room and (reduce, combine) == ("sum", "multiply"):
        used = by_panels(block, offset, rows, out, accumulate, team, room)
        if used is not None:
            return used
    block = filtered(block, offset, rows.spans)
    if (values := np.ascontiguousarray(block.data, out.dtype)) is not block.data:
        block = replace(block, data=values)
    directory, row_bytes = directory_for(rows, block.nnz), rows.width * out.itemsize
    kernel = functools.partial(_kernel, offset, rows, directory, reduce, combine)
    reach = block.shape[1] * rows.width * rows.layout.dtype.itemsize
    b_bytes = min(directory.nbytes, reach)
    is_sum = reduce == "sum"
    longest = long_rows.length_limit(block, b_bytes, out) if is_sum else ANY_LENGTH
    run = kernel(b_bytes, block, out, accumulate, longest)
    used = int(in_slices(run, cuts_for(block, row_bytes, team), team))
    if longest < ANY_LENGTH:
        of_segments = functools.partial(kernel, b_bytes)
        used += long_rows.add_long_rows(of_segments, block, out, longest, team)
    return used


def _kernel(
    offset: int,
    rows: Rows,
    directory: Directory,
    reduce: str,
    combine: str,
    b_bytes: int,
    block: Block,
    out: np.ndarray,
    accumulate: bool = False,
    longest: int = ANY_LENGTH,
) -> Callable[[int, int], int]:
    """Return a function that multiplies a range of rows, and counts the nonzeros used."""
    source = rows.layout.dtype
    where = directory.strided(offset, offset + block.shape[1])
    tuning = tuned(block, source, b_bytes, where, out, accumulate)
    tuning = tuning._replace(longest=longest)
    if where is None:
        sums = row_sums(ADDRESS, source, out.dtype, reduce, combine)
        return lookup_runner(block, offset, rows, directory, sums, tuning, out)
    sums = row_sums(block.indptr.dtype, source, out.dtype, reduce, combine)
    return strided_runner(block, where, sums, tuning, out)
