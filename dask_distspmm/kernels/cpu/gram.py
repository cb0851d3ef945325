"""The sparse kernel for ``A' A``: the products of all pairs of entries that share a row.

Taken row by row, the products would land all over the result. So a batch of rows is
visited by columns, and one row of the result stays in the first cache. Most pairs have an
entry in one of a few *popular* columns. Those columns are made dense, so that vector
instructions multiply them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.intrinsics import prefetch
from dask_distspmm.kernels.cpu.numba_jit import kernel

#: Bounds the entries in a batch, and so its temporaries. No single row has this many.
_BATCH = 1 << 18
#: Bounds the numbers in a batch's dense copy of the popular columns.
_DENSE = 1 << 20
#: A column is worth making dense if this share of it is stored.
_POPULAR = 1 / 14
#: The most popular columns. Every entry is multiplied by up to this many dense numbers.
_MOST_POPULAR = 320
#: About this many entries are sampled to find the popular columns.
_SAMPLE = 1 << 16
#: Dense rows are multiplied in multiples of this many numbers, to fill whole vectors.
_LANES = 32
#: How many spans ahead `_add_pairs` prefetches their entries.
_AHEAD = 4


def add_pairs(block: Block, out: np.ndarray) -> None:
    """Add the upper triangle of a canonical block's Gram matrix, in float64.

    The block has at most 65,536 columns. The lower triangle is left with no meaning.
    """
    width, count = block.shape[1], len(popular := _popular(block))
    ranks = np.full(width, count, "u4")
    ranks[popular] = np.arange(count)
    # Of two popular columns, the less popular one makes their pairs.
    lengths = np.minimum((ranks // _LANES + 1) * _LANES, count)
    beside = np.zeros((width, count))
    for batch in _batches(block, _DENSE // (count + 1)):
        dense = np.zeros((batch.shape[0], count + 1), batch.data.dtype)
        ends = np.zeros(batch.shape[0] + 1, "u4")
        columns, values = np.empty(batch.nnz, "u2"), np.empty(batch.nnz)
        _split(
            batch.indptr, batch.indices, batch.data, ranks, dense, ends, columns, values
        )
        spans, places = np.empty((ends[-1], 2), "u4"), np.zeros(width + 1, "u4")
        _by_columns(ends, columns[: ends[-1]], places, spans)
        _add_pairs(columns, values, spans, out)
        if count:
            lines = batch.transposed()
            _add_dense(lines.indptr, lines.indices, lines.data, dense, lengths, beside)
    own = beside[popular]
    beside[popular] = np.tril(own, -1)
    out[:, popular] += beside
    out[popular] += beside.T
    out[popular, popular] += own.diagonal()


def _popular(block: Block) -> np.ndarray:
    """The popular columns, fullest first."""
    step = block.nnz // _SAMPLE | 1
    counts = np.bincount(block.indices[::step], minlength=block.shape[1]) * step
    order = np.argsort(-counts, kind="stable")[:_MOST_POPULAR]
    return order[counts[order] >= _POPULAR * block.shape[0]]


def _batches(block: Block, most_rows: int) -> Iterator[Block]:
    top, kind = 0, block.indptr.dtype.type
    while top < block.shape[0]:
        last = kind(min(int(block.indptr[top]) + _BATCH, block.nnz))
        bottom = min(int(block.indptr.searchsorted(last, "right")) - 1, top + most_rows)
        yield block.rows(top, bottom)
        top = bottom


@kernel(inputs=3)
def _split(
    indptr: Any,
    indices: Any,
    data: Any,
    ranks: Any,
    dense: Any,
    ends: Any,
    columns: Any,
    values: Any,
) -> None:
    """Split a batch into its ``dense`` popular columns, and CSR arrays of the others.

    To spare a branch, each entry is written to both. A misplaced copy is overwritten in
    the CSR arrays, and lands in a spare last column of ``dense``.
    """
    kept, spare = np.uintp(0), dense.shape[1] - 1
    for row in range(len(dense)):
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            rank = ranks[np.uintp(indices[entry])]
            dense[row, rank] = values[kept] = data[entry]
            columns[kept] = indices[entry]
            kept += np.uintp(rank == spare)
        ends[row + 1] = kept


@kernel(inputs=3, fastmath={"contract"})
def _add_dense(
    indptr: Any, rows: Any, data: Any, dense: Any, lengths: Any, out: Any
) -> None:
    """Add the pairs that have an entry in a popular column. The batch comes as CSC."""
    for column in range(len(out)):
        sums, length = out[column], np.uintp(lengths[column])
        n, stop = np.int64(indptr[column]), indptr[column + 1]
        while n + 4 <= stop:
            a, b = dense[rows[n]], dense[rows[n + 1]]
            c, d = dense[rows[n + 2]], dense[rows[n + 3]]
            p, q = np.float64(data[n]), np.float64(data[n + 1])
            r, s = np.float64(data[n + 2]), np.float64(data[n + 3])
            for j in range(length):
                sums[j] = sums[j] + p * a[j] + q * b[j] + r * c[j] + s * d[j]
            n += 4
        for last in range(n, stop):
            a, p = dense[rows[last]], np.float64(data[last])
            for j in range(length):
                sums[j] += p * a[j]


@kernel()
def _by_columns(indptr: Any, columns: Any, places: Any, spans: Any) -> None:
    """List the entries by column, with a counting sort.

    Each entry is listed as a *span*, which runs from the entry to the end of its row.
    """
    for column in columns:
        places[column + 1] += 1
    for column in range(1, len(places)):
        places[column] += places[column - 1]
    for row in range(len(indptr) - 1):
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            at = places[columns[entry]]
            spans[at, 0], spans[at, 1] = entry, indptr[row + 1]
            places[columns[entry]] = at + 1


@kernel(fastmath={"contract"})
def _add_pairs(columns: Any, values: Any, spans: Any, out: Any) -> None:
    """Add the products of each span's first entry with all entries of that span."""
    one, two, three, four = np.uintp(1), np.uintp(2), np.uintp(3), np.uintp(4)
    column_base, value_base = (
        np.int64(columns.ctypes.data),
        np.int64(values.ctypes.data),
    )
    for span in range(len(spans)):
        ahead = np.int64(spans[min(span + _AHEAD, len(spans) - 1), 0])
        prefetch(column_base + 2 * ahead, 1)
        for line in range(3):
            prefetch(value_base + 8 * ahead + 64 * line, 1)
        n, stop = np.uintp(spans[span, 0]), np.uintp(spans[span, 1])
        row, x = out[columns[n]], values[n]
        # A row's columns differ, so four sums can be read before any is written.
        while n + four <= stop:
            a, b = columns[n], columns[n + one]
            c, d = columns[n + two], columns[n + three]
            p, q = row[a] + x * values[n], row[b] + x * values[n + one]
            r, s = row[c] + x * values[n + two], row[d] + x * values[n + three]
            row[a], row[b], row[c], row[d] = p, q, r, s
            n += four
        while n < stop:
            row[columns[n]] += x * values[n]
            n += one
