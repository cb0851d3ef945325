"""Multiply long rows together, in one pass over a B that outgrows the cache.

Each long row reads all over B, and by the time that the next one starts, the cache has
lost what it read. But a long row is summed in segments anyway. So the segments of many
rows are put in the order of their columns, multiplied as if they were rows, and added
to their rows' totals. Within a row their order stays. So do the bits, if all of B is at
hand; otherwise segments are cut before, not after, absent rows are left out::

    row a   a1: 0-9     a2: 10-70   a3: 71-99
    row b   b1: 2-40    b2: 41-98                     a1 b1 a2 b2 a3
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import Array, Code, Word
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.packing import add_rows
from dask_distspmm.kernels.cpu.sums import SEGMENT
from dask_distspmm.kernels.cpu.tuning import ANY_LENGTH
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.processor import CACHE_LINE, caches
from dask_distspmm.kernels.teams import Team, in_slices

Run = Callable[[int, int], int]

#: The most that the totals of the rows of one pass take, and the sums of one batch.
_TOTAL_BYTES, _BATCH_BYTES = 16 << 20, 256 << 10
_LEAST_NONZEROS, _SAMPLES, _LEAST_SHARE = 1 << 18, 64, 0.2
#: How many times the last cache a segment's columns may span, on average; and the
#: fewest segments of a row that repay their being gathered.
_SPAN, _LEAST_SEGMENTS = 8, 8


def may_take(b_bytes: int) -> bool:
    return b_bytes > 4 * caches().last


def longest_alone(block: Block, b_bytes: int, out: np.ndarray) -> int:
    """Rows of more nonzeros are worth taking together, judging by a sample."""
    row_bytes, cache = out.nbytes // len(out), caches().last
    if (
        not may_take(b_bytes)
        or block.nnz < _LEAST_NONZEROS
        or out.dtype.kind not in "fc"
        or not CACHE_LINE < row_bytes <= _BATCH_BYTES // 16
    ):
        return ANY_LENGTH
    longest = max(_LEAST_SEGMENTS * SEGMENT, SEGMENT * b_bytes // (_SPAN * cache))
    step = block.nnz // _SAMPLES
    sample = np.arange(step // 2, block.nnz, step, dtype=block.indptr.dtype)
    rows = block.indptr.searchsorted(sample, "right")
    share = np.mean(block.indptr[rows] - block.indptr[rows - 1] > longest)
    # Unless the long rows meet each row of B a few times, there is nothing to share.
    is_shared = share * block.nnz * row_bytes > 2 * b_bytes
    return longest if share >= _LEAST_SHARE and is_shared else ANY_LENGTH


def add_long_rows(
    kernel: Callable[[Block, np.ndarray], Run],
    block: Block,
    out: np.ndarray,
    longest: int,
    team: Team | None,
) -> int:
    """Add the products of the rows past ``longest``, in one pass for each thread."""
    out, lengths = out.reshape(len(out), -1), np.diff(block.indptr)
    long, precise = np.flatnonzero(lengths > longest), np.promote_types(out.dtype, "f8")
    threads, ends = team.size if team else 1, lengths[long].cumsum()
    together = max(_TOTAL_BYTES // (threads * out.shape[1] * precise.itemsize), 1)

    def run(first: int, last: int) -> int:
        used = 0
        for n in range(first, last, together):
            rows = long[n : min(n + together, last)]
            totals = np.zeros((len(rows), out.shape[1]), precise)
            used += _by_columns(kernel, block, rows, totals)
            with np.errstate(over="ignore", under="ignore"):
                add_rows(out, rows, totals.astype(out.dtype, copy=False))
        return used

    shares = np.linspace(0, ends.max(initial=0), threads + 1)
    return int(in_slices(run, ends.searchsorted(shares, "right").tolist(), team))


def _by_columns(
    kernel: Callable[[Block, np.ndarray], Run],
    block: Block,
    rows: np.ndarray,
    totals: np.ndarray,
) -> int:
    owners, starts, lengths = _segments(block, rows)
    index, dtype = block.indices.dtype, block.data.dtype
    height = _BATCH_BYTES // max(totals.shape[1] * dtype.itemsize, SEGMENT * 2)
    indices = np.empty(height * SEGMENT, index)
    values = np.empty(height * SEGMENT, dtype)
    indptr = np.zeros(height + 1, index)
    sums = np.empty((height, totals.shape[1]), dtype)
    gather, used = compiled(_gather, 7, index.itemsize, dtype.itemsize), 0
    arrays = [address(x) for x in (indptr, block.indices, block.data, indices, values)]
    for first in range(0, len(owners), height):
        count = min(height, len(owners) - first)
        np.cumsum(lengths[first : first + count], out=indptr[1 : count + 1])
        gather(address(starts[first:]), count, *arrays)
        entries = (indices[: indptr[count]], values[: indptr[count]])
        batch = Block(indptr[: count + 1], *entries, (count, block.shape[1]))
        used += kernel(batch, sums[:count])(0, count)
        add_rows(totals, owners[first : first + count], sums[:count])
    return used


def _segments(block: Block, rows: np.ndarray) -> list[np.ndarray]:
    """Ordered by columns, each one's place in ``rows``, first nonzero and length."""
    first, last = (block.indptr[rows + n].astype("i8") for n in (0, 1))
    counts = -((first - last) // SEGMENT)
    owners = np.arange(len(rows)).repeat(counts)
    before = (counts.cumsum() - counts)[owners]
    starts = first[owners] + SEGMENT * (np.arange(len(owners)) - before)
    lengths = np.minimum(last[owners] - starts, SEGMENT)
    # Sixteen bits of the middle column sort in linear time. They must not fall in a row.
    shift = max(block.shape[1].bit_length() - 16, 0)
    middles = block.indices[starts + lengths // 2] >> shift
    keys = np.maximum.accumulate(owners << 16 | middles)
    order = keys.astype("u2").argsort(kind="stable")
    return [x[order] for x in (owners, starts, lengths)]


def _gather(index_size: int, value_size: int, code: Code, *words: Word) -> None:
    starts, count, indptr, indices, values, *copies = words
    bounds, sizes = Array(indptr, index_size), (index_size, value_size)
    with code.count(0, count) as n:
        start, later = Array(starts)[n], Array(starts)[code.least(n + 2, count - 1)]
        for source, copy, size in zip((indices, values), copies, sizes, strict=True):
            for byte in range(0, SEGMENT * size + 1, CACHE_LINE):
                code.prefetch(source + later * size, 2, byte)
            length = (bounds[n + 1] - bounds[n]) * size
            code.copy(copy + bounds[n] * size, source + start * size, length)
