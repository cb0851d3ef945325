"""Multiply long rows together, in one pass over a B that outgrows the cache.

Each long row reads all over B, and the cache has lost those rows by the time that the
next long row starts. But a long row is summed in segments anyway. So the segments of many
rows are sorted by their columns, multiplied as if they were rows, and added to their
rows' totals::

    row a   a1: 0-9     a2: 10-70   a3: 71-99
    row b   b1: 2-40    b2: 41-98                     a1 b1 a2 b2 a3

The segments of one row keep their order, so the result has the same bits as in `sums` if
all of B is at hand. Otherwise the last bits may differ, because here the segments are cut
before the nonzeros with absent rows are left out, and there after.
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

#: Bounds the memory for the totals of the rows that share one pass over B.
_TOTAL_BYTES = 16 << 20
#: Bounds the sums of one batch of segments, so that they stay in the cache.
_BATCH_BYTES = 256 << 10
#: A smaller block doesn't repay sorting its segments.
_LEAST_NONZEROS = 1 << 18
#: The nonzeros sampled to estimate the share that lies in long rows.
_SAMPLES = 64
#: If less of the block lies in long rows, a separate pass has too little to gain.
_LEAST_SHARE = 0.2
#: The rows of B that one segment spans may be this many times the last cache, on average.
_SPAN = 8
#: A row of fewer segments doesn't repay gathering them.
_LEAST_SEGMENTS = 8


def may_take(b_bytes: int) -> bool:
    """Whether B is so much larger than the cache that `add_long_rows` may be used."""
    return b_bytes > 4 * caches().last


def length_limit(block: Block, b_bytes: int, out: np.ndarray) -> int:
    """The length above which rows go to `add_long_rows`, judging by a sample.

    Returns `ANY_LENGTH` if that pass wouldn't pay.
    """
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
    """Add to ``out`` the products of the rows of over ``longest`` nonzeros.

    Each thread makes its own pass over B. Returns the number of nonzeros used.
    """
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
    """Add the products of ``rows`` to ``totals``, a batch of sorted segments at a time."""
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
    """Cut ``rows`` into segments, and sort those by their middle column.

    Returns each segment's index in ``rows``, its first nonzero, and its length.
    """
    first, last = (block.indptr[rows + n].astype("i8") for n in (0, 1))
    counts = -((first - last) // SEGMENT)
    owners = np.arange(len(rows)).repeat(counts)
    before = (counts.cumsum() - counts)[owners]
    starts = first[owners] + SEGMENT * (np.arange(len(owners)) - before)
    lengths = np.minimum(last[owners] - starts, SEGMENT)
    # A 16-bit key sorts in linear time. The running maximum keeps each row's order.
    shift = max(block.shape[1].bit_length() - 16, 0)
    middles = block.indices[starts + lengths // 2] >> shift
    keys = np.maximum.accumulate(owners << 16 | middles)
    order = keys.astype("u2").argsort(kind="stable")
    return [x[order] for x in (owners, starts, lengths)]


def _gather(index_size: int, value_size: int, code: Code, *words: Word) -> None:
    """Emit the copy of a batch of segments' indices and values into one CSR block."""
    starts, count, indptr, indices, values, *copies = words
    bounds, sizes = Array(indptr, index_size), (index_size, value_size)
    with code.count(0, count) as n:
        start, later = Array(starts)[n], Array(starts)[code.least(n + 2, count - 1)]
        for source, copy, size in zip((indices, values), copies, sizes, strict=True):
            for byte in range(0, SEGMENT * size + 1, CACHE_LINE):
                code.prefetch(source + later * size, 2, byte)
            length = (bounds[n + 1] - bounds[n]) * size
            code.copy(copy + bounds[n] * size, source + start * size, length)
