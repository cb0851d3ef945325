"""Move the cheaper side: a minimum vertex cover of the nonzeros between two parties.

A nonzero whose row of C and row of B live apart is served either by sending B's row,
or by multiplying at B's owner and sending back a partial row of C. Rows and columns are
the vertices of a bipartite graph whose edges are those nonzeros, and each vertex costs
one dense row, so the fewest to send are a minimum vertex cover. For::

    x x x
    x . .
    x . .

that is column 0 and row 0: two dense rows, where either side alone takes three.

>>> columns_to_send(np.array([0, 3, 4, 5]), np.array([0, 1, 2, 0, 0])).tolist()
[0]
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from dask_distspmm.plan.statistics import distinct

#: A maximum flow takes about a second for this many nonzeros, and grows faster than they.
EXACT_NONZEROS = 500_000
#: The iterations of `cheap_cover`.
_ROUNDS = 24


def columns_to_send(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The columns in a vertex cover of a CSR pattern.

    The cover's rows are those that have a nonzero in any other column.
    """
    if not len(indices):
        return np.zeros(0, "i8")
    columns = distinct([indices])
    shape = (len(indptr) - 1, len(columns))
    ones = np.ones(len(indices), "f4")
    if columns[-1] > 16 * len(indices):
        ranks = columns.searchsorted(indices)
    else:
        table = np.empty(columns[-1] + 1, indices.dtype)
        table[columns] = np.arange(len(columns))
        ranks = table[indices]
    narrow = indptr.astype(ranks.dtype) if len(indices) < 2**31 else indptr
    pattern = sp.csr_array((ones, ranks, narrow), shape)
    solve = exact_cover if len(indices) <= EXACT_NONZEROS else cheap_cover
    return np.asarray(columns[solve(pattern)])


def exact_cover(pattern: Any) -> np.ndarray:
    """A mask of columns, by König's theorem: those that an unmatched column can't reach.

    Of all minimum covers this has the most columns, and so moves the fewest nonzeros.
    SciPy's own bipartite matching can take minutes on a mesh, so a flow finds it.
    """
    rows, columns = pattern.shape
    edges = pattern.tocoo()
    source, sink = columns + rows, columns + rows + 1
    tails = [np.full(columns, source), edges.col, np.arange(columns, source)]
    heads = [np.arange(columns), columns + edges.row, np.full(rows, sink)]
    ends = tuple(np.concatenate(part).astype("i4") for part in (tails, heads))
    # A nonzero's edge has spare capacity, so that the minimum cut has only vertices.
    room = np.repeat(np.array([1, 2, 1], "i4"), [columns, edges.nnz, rows])
    graph = sp.csr_array((room, ends), (sink + 1, sink + 1))
    residual = graph - sp.csgraph.maximum_flow(graph, source, sink, method="dinic").flow
    residual.eliminate_zeros()
    reached = sp.csgraph.breadth_first_order(
        residual, source, return_predecessors=False
    )
    chosen = np.ones(columns, bool)
    chosen[reached[reached < columns]] = False
    return chosen


def cheap_cover(pattern: Any) -> np.ndarray:
    """A mask of columns for a cover that is near the least, and no worse than one side.

    Each column shares one unit of load among its rows, in proportion to their bids, and
    overloaded rows bid less in the next round. A row that stays overloaded covers several
    columns, and ends with a low bid. The rows with the lowest bids are taken, as many as
    make the cover smallest.
    """
    rows, columns = pattern.shape
    bids = np.ones(rows, "f4")
    for _ in range(_ROUNDS):
        loads = bids * (pattern @ (1 / (pattern.T @ bids)))
        bids = (bids / np.maximum(loads, 1e-3)).clip(1e-12, 1e12)
    ranks = np.empty(rows, "i8")
    ranks[bids.argsort(kind="stable")] = np.arange(rows)
    last = np.zeros(columns, "i8")
    np.maximum.at(last, pattern.indices, ranks.repeat(np.diff(pattern.indptr)))
    spared = np.bincount(last + 1, minlength=rows + 1).cumsum()
    return np.asarray(last >= np.argmax(spared - np.arange(rows + 1)))
