"""The products of all pairs of entries that share a row, which add up to ``A' A``.

Row by row, they would land all over the result. So a batch of rows is visited by columns:
one row of the result then stays in the first cache, and the batch in the second.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.variants import kernel

#: Entries in a batch. This must be more than a row can have.
_BATCH = 1 << 18


def add_pairs(block: Block, out: np.ndarray) -> None:
    """Add the upper triangle of a canonical block's Gram matrix, in float64.

    The block has at most 65,536 columns.
    """
    top = 0
    while top < block.shape[0]:
        last = min(int(block.indptr[top]) + _BATCH, block.nnz)
        bottom = int(block.indptr.searchsorted(block.indptr.dtype.type(last), "right"))
        batch, top = block.rows(top, bottom - 1), bottom - 1
        columns, values = batch.indices.astype("u2"), batch.data.astype("f8")
        places = np.zeros(block.shape[1] + 1, "u4")
        spans = np.empty((batch.nnz, 2), "u4")
        _by_columns(batch.indptr.astype("u4"), columns, places, spans)
        _add_pairs(columns, values, spans, out)


@kernel()
def _by_columns(indptr: Any, columns: Any, places: Any, spans: Any) -> None:
    """A counting sort. Each span runs from an entry to the end of its row."""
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
    one, two, three, four = np.uintp(1), np.uintp(2), np.uintp(3), np.uintp(4)
    for span in range(len(spans)):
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
