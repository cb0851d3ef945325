"""`shortest_path`: Dijkstra's algorithm on each rank, in rounds of messages.

In each round a rank settles vertices of its own, nearest first. It then sends *offers*,
which are tentative distances, to the owners of their neighbours. An offer may be shorter
than a distance that was already settled, and then that work is done again. So a round's
budget of work grows while that is rare, as when few edges are cut, and falls otherwise.

Each vertex remembers its parent. After an update, the vertices below a changed edge of that
tree are reset, as in KickStarter (Vora et al., ASPLOS 2017). The search goes on from the
edges into those, and from the changed edges.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.spmd import run_loop
from dask_distspmm.csgraph import previous as earlier
from dask_distspmm.csgraph.graph import Graph, adjacency, check_real, check_weights
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.runtime.ancestry import Changes
from dask_distspmm.runtime.records import MULTIPLYING
from dask_distspmm.runtime.spmd.share import Share

_NAME = "shortest_path"
#: Bounds on the edges followed in a round. The fewest take about twice as long as the
#: round's messages on one host.
_LEAST_BUDGET, _MOST_BUDGET = 1 << 13, 1 << 20
#: The budget falls if more than this share of a round's work has to be done again.
_WASTE = 0.1
#: The edges followed in a round of resetting, and the fraction of the graph that may be
#: reset before it is quicker to start afresh.
_RESET_BUDGET, _MOST_RESET = 1 << 16, 0.25
#: For each vertex of the graph on each rank: a distance, a parent, and room in the queue.
_VERTEX_BYTES = 40


def shortest_path(
    A: Any,
    indices: Any = None,
    *,
    directed: bool = True,
    unweighted: bool = False,
    previous: Any = None,
) -> da.Array:
    """The length of the shortest path from each of some sources to every vertex.

    The values are those of SciPy's function of this name. This call is not lazy.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
        The square matrix of lengths. A stored ``A[i, j]`` is the length of the edge from i
        to j, even if zero. In a dense chunk the edges are the finite nonzeros.
    indices : int or sequence of int, optional
        The sources: by default all vertices. They are searched one after another.
    directed : bool
        If False, an edge may be taken either way. That takes a copy of A with its reverse
        edges, so leave it True for a symmetric matrix.
    unweighted : bool
        Whether every edge counts as 1.
    previous : (matrix, result), optional
        A matrix that A was `update`d from, and what this function returned for it, with
        the same arguments. Only the paths that the updates affect are then searched.

    Returns
    -------
    dask.array.Array
        The distances in float64, with infinity where there is no path. It is a vector if
        ``indices`` is an int, and otherwise has a row for each source.

    Raises
    ------
    ValueError
        If a weight is negative or NaN, a source isn't a vertex, or the search doesn't fit
        in memory.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.prepare(scipy.sparse.csr_array([[0, 1, 5], [0, 0, 2], [0, 0, 0]]))
    >>> before = dsp.csgraph.shortest_path(A, indices=0)
    >>> before.compute()
    array([0., 1., 3.])

    To set an entry to zero is to remove it:

    >>> B = dsp.update(A, scipy.sparse.coo_array(([0], ([1], [2])), A.shape), how="set")
    >>> dsp.csgraph.shortest_path(B, indices=0, previous=(A, before)).compute()
    array([0., 1., 5.])
    """
    A, start = square(A, _NAME), None
    if not unweighted:
        check_real(A, _NAME)
    sources, size = _sources(indices, A.shape[0]), A.shape[0]
    how = (bool(directed), bool(unweighted))
    question = (_NAME, sources.shape, sources.tobytes(), how)
    if previous is not None:
        about = (A, question, (*sources.shape, size))
        start = earlier.repair_from(*earlier.pair(previous), *about)
    # A distance and a parent for each source, and as much again while they are returned.
    dense = 2 * sources.size * size * (8 + index_dtype(size).itemsize)
    cure = (
        "give fewer sources in indices, or " * (sources.size > 1) + "use more workers"
    )
    needs = Needs(not directed, 0, dense, _VERTEX_BYTES * size, "none", cure)
    args, ndims = (sources, *how, start), [1 + sources.ndim] * 2
    found = run_loop(_NAME, _search, adjacency(A), args, needs=needs, ndims=ndims)
    distances = found[0].T if sources.ndim else found[0]
    return earlier.remember(distances, A, question, *found)


def _sources(indices: Any, size: int) -> np.ndarray:
    sources = np.arange(size) if indices is None else np.asarray(on_host(indices))
    if sources.ndim > 1 or (sources.size and sources.dtype.kind not in "iu"):
        raise TypeError(
            "indices must be a vertex's number or a sequence of those, not "
            f"{sources.dtype} values of shape {sources.shape}"
        )
    if (is_outside := (sources < -size) | (sources >= size)).any():
        raise ValueError(
            f"the source {sources[is_outside][0]} is out of range: the graph has {size} "
            "vertices, numbered from 0"
        )
    return np.asarray(sources.astype("i8") % max(size, 1))


def _search(
    A: Share,
    sources: np.ndarray,
    directed: bool,
    unweighted: bool,
    start: earlier.Start | None,
) -> tuple[Any, Any]:
    graph, parts = Graph(A, both_ways=not directed), earlier.own_parts(start, A)
    if not unweighted:
        cure = "pass unweighted=True to count edges"
        check_weights(graph.edges.least_weight, _NAME, cure)
    search, shape = _Search(graph, unweighted), (A.shape[0], sources.size)
    found = np.empty(shape), np.empty(shape, search.parents.dtype)
    old = [on_host(x).reshape(shape) for x in parts or ()]
    changes = start.changes if start else None
    changes = changes.both_ways() if changes and not directed else changes
    for n, source in enumerate(sources.reshape(-1).tolist()):
        A.progress(f"{_NAME}: source {n + 1} of {sources.size}")
        if not (old and changes and search.resume(old[0][:, n], old[1][:, n], changes)):
            search.begin(source)
        found[0][:, n], found[1][:, n] = search.best[A.rows], search.parents[A.rows]
    distances, parents = (x.reshape(len(x), *sources.shape) for x in found)
    return graph.result(distances), parents


class _Search:
    """One rank's part of a search. `kernels.cpu.paths` describes its arrays and offers."""

    def __init__(self, graph: Graph, unweighted: bool) -> None:
        self.graph, block = graph, graph.block
        self.weights = np.zeros(0, "f4") if unweighted else block.data
        self.edges = (block.indptr, block.indices, self.weights, graph.own.start)
        #: The budget that it takes to settle this rank's vertex with the most edges.
        self.largest_cost = graph.edges.longest_row + cpu.VERTEX_COST
        self.best = np.empty(graph.size)
        self.parents = np.empty(graph.size, index_dtype(graph.size))
        self.queue = [np.empty((2, 0), x.dtype) for x in (self.best, self.parents)]
        self.outbox = np.empty((0, 3))

    def begin(self, source: int) -> None:
        self.best[:], self.parents[self.graph.own] = np.inf, -1
        offers = np.array([[source, -1, 0.0]])
        self._settle(offers[self.graph.owns(offers[:, 0])])

    def resume(self, distances: Any, parents: Any, changes: Changes) -> bool:
        """Repair an earlier search after ``changes``. False if `begin` would be quicker."""
        graph, best = self.graph, self.best
        best[: graph.own.start] = best[graph.own.stop :] = np.inf
        best[graph.own], self.parents[graph.own] = distances, parents
        if (lost := self._reset(changes)) is None:
            return False
        tails = graph.tails(edges := graph.entries_at(*changes)[0])
        lengths = best[tails] + (self.weights[edges] if len(self.weights) else 1)
        offers = [np.column_stack([graph.block.indices[edges], tails, lengths])]
        if len(lost):
            is_lost = np.zeros(graph.size, bool)
            is_lost[lost] = True
            cpu.reach_lost(*self.edges, best, self.parents, is_lost)
            heads = lost[best[lost] < np.inf]
            offers.append(np.column_stack([heads, self.parents[heads], best[heads]]))
            best[heads] = np.inf  # until their owners take the offers
        self._settle(graph.send_to_owners(np.concatenate(offers))[0])
        return True

    def _reset(self, changes: Changes) -> np.ndarray | None:
        """Reset and return vertices whose paths took a changed edge; None if too many."""
        graph, block = self.graph, self.graph.block
        state = (block.indptr, block.indices, graph.own.start, self.best, self.parents)
        inbox = np.column_stack(changes[::-1])[graph.owns(changes.columns)].astype("f8")
        lost = np.empty(block.shape[0], self.parents.dtype)
        spare = int(_MOST_RESET * (block.nnz + cpu.VERTEX_COST * len(lost)))
        self._make_room(budget := _RESET_BUDGET + self.largest_cost, 0)
        done = count = 0
        while True:
            how = (inbox, self.outbox, lost, done, count, budget)
            done, count, sent, spent = cpu.reset(*state, *how)
            counts = (sent + count - done, spare := spare - spent)
            inbox, (pending, all_spare) = graph.send_to_owners(
                self.outbox[:sent], *counts
            )
            if all_spare + _LEAST_BUDGET < 0:
                return None
            if not pending:
                return graph.allgather(lost[:count])

    def _settle(self, inbox: np.ndarray) -> None:
        """Run rounds, from the offers in ``inbox``, until no rank has work left."""
        graph, watch = self.graph, self.graph.context.watch
        state, queued, budget, saved = np.zeros(4), 0, _LEAST_BUDGET, 0
        while True:
            watch.begin_hop(MULTIPLYING)
            self._make_room(budget + saved, queued + len(inbox))
            arrays = (self.best, self.parents, inbox, self.outbox, *self.queue, state)
            sent, queued, *work = cpu.settle(*self.edges, *arrays, budget + saved)
            # Unspent budget carries over, so that a long row is followed only once it is
            # paid for, and not in every round.
            saved = min(budget + saved - work[0], self.largest_cost) if queued else 0
            inbox, totals = graph.send_to_owners(
                self.outbox[:sent], sent + queued, *work
            )
            pending, spent, wasted = totals
            if not pending:
                return
            if wasted > _WASTE * spent:
                budget = max(budget // 2, _LEAST_BUDGET)
            elif spent > budget // 2:
                budget = min(budget * 3 // 2, _MOST_BUDGET)

    def _make_room(self, offers: int, queued: int) -> None:
        if len(self.outbox) < offers:
            self.outbox = np.empty((2 * offers, 3))
        if self.queue[0].shape[1] < (size := offers + queued + cpu.QUEUE_SLACK):
            old, self.queue = (
                self.queue,
                [np.empty((2, 2 * size), x.dtype) for x in self.queue],
            )
            for before, after in zip(old, self.queue, strict=True):
                after[:, : min(queued, before.shape[1])] = before[:, :queued]
