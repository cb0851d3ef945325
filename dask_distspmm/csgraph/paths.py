"""`shortest_path`: Dijkstra's algorithm on each rank, with offers to the others' vertices.

In each round a rank settles vertices of its own, nearest first, and then sends what it can
offer to other ranks' vertices. An offer may undercut what its receiver has settled, which
is then settled again. So a round's budget of work grows while that is rare, as when
few edges are cut, and falls when it isn't.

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
from dask_distspmm.csgraph.graph import Graph, check_real, check_weights
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.runtime.ancestry import Changes
from dask_distspmm.runtime.records import MULTIPLYING
from dask_distspmm.runtime.spmd.share import Share

_NAME = "shortest_path"
#: Edges in a round. The least take about twice as long as its messages on one host.
_LEAST_BUDGET, _MOST_BUDGET = 1 << 13, 1 << 20
#: The budget falls if more vertices are undercut than this share of those settled.
_WASTE = 0.1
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

    The values are those of SciPy's function of this name. It works now, on the workers.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Square. A stored ``A[i, j]`` is the length of the edge from i to j, even if zero.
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
        In float64, with infinity where there is no path. A vector for one source, and a
        row for each of a sequence.

    Raises
    ------
    ValueError
        If a weight is negative or NaN, a source isn't a vertex, or it doesn't fit.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.prepare(scipy.sparse.csr_array([[0, 1, 5], [0, 0, 2], [0, 0, 0]]))
    >>> before = dsp.csgraph.shortest_path(A, indices=0)
    >>> before.compute()
    array([0., 1., 3.])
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
    needs = Needs(not directed, 0, dense, _VERTEX_BYTES * size, "none")
    args, ndims = (sources, *how, start), [1 + sources.ndim] * 2
    found = run_loop(_NAME, _search, A, args, needs=needs, ndims=ndims)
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
    for n, source in enumerate(sources.reshape(-1).tolist()):
        A.progress(f"{_NAME}: source {n + 1} of {sources.size}")
        if start and start.changes and old:
            changes = start.changes if directed else start.changes.both_ways()
            search.go_on(old[0][:, n], old[1][:, n], changes)
        else:
            search.begin(source)
        found[0][:, n], found[1][:, n] = search.best[A.rows], search.parents[A.rows]
    distances, parents = (x.reshape(len(x), *sources.shape) for x in found)
    return graph.result(distances), parents


class _Search:
    """A rank's part. See `kernels.cpu.paths` for its arrays, and for what an offer is."""

    def __init__(self, graph: Graph, unweighted: bool) -> None:
        self.graph, block = graph, graph.block
        self.weights = np.zeros(0, "f4") if unweighted else block.data
        self.best = np.empty(graph.size)
        self.parents = np.empty(graph.size, index_dtype(graph.size))
        self.queue = [np.empty((2, 0), x.dtype) for x in (self.best, self.parents)]
        self.outbox = np.empty((0, 3))

    def begin(self, source: int) -> None:
        self.best[:], self.parents[self.graph.own] = np.inf, -1
        offers = np.array([[source, -1, 0.0]])
        self._settle(offers[self.graph.owns(offers[:, 0])])

    def go_on(self, distances: Any, parents: Any, changes: Changes) -> None:
        graph, block, best = self.graph, self.graph.block, self.best
        best[: graph.own.start] = best[graph.own.stop :] = np.inf
        best[graph.own], self.parents[graph.own] = distances, parents
        edges = graph.entries_at(*changes)[0]
        if len(lost := graph.share(self._reset(changes))):
            is_lost = np.zeros(graph.size, bool)
            is_lost[lost] = True
            edges = np.append(edges, cpu.entries_in_columns(block.indices, is_lost))
        tails = graph.tails(edges)
        lengths = best[tails] + (self.weights[edges] if len(self.weights) else 1)
        offers = np.column_stack([block.indices[edges], tails, lengths])
        self._settle(graph.deliver(offers[lengths < np.inf])[0])

    def _reset(self, changes: Changes) -> np.ndarray:
        """Gives this rank's vertices whose paths took a changed edge."""
        graph, block, lost = self.graph, self.graph.block, []
        state = (block.indptr, block.indices, graph.own.start, self.best, self.parents)
        inbox = np.column_stack(changes[::-1])[graph.owns(changes.columns)].astype("f8")
        pending = 1
        while pending:
            vertices, outbox = cpu.reset(*state, inbox)
            lost.append(vertices)
            inbox, (pending,) = graph.deliver(outbox, len(outbox))
        return np.concatenate(lost)

    def _settle(self, inbox: np.ndarray) -> None:
        graph, block, watch = self.graph, self.graph.block, self.graph.context.watch
        edges = (block.indptr, block.indices, self.weights, graph.own.start)
        state, queued, budget = np.zeros(4), 0, _LEAST_BUDGET
        while True:
            watch.begin_hop(MULTIPLYING)
            self._make_room(budget + graph.edges.longest_row, queued + len(inbox))
            arrays = (self.best, self.parents, inbox, self.outbox, *self.queue, state)
            sent, queued, *counts = cpu.settle(*edges, *arrays, budget)
            inbox, totals = graph.deliver(self.outbox[:sent], sent + queued, *counts)
            pending, settled, undercut = totals
            if not pending:
                return
            budget = budget // 2 if undercut > _WASTE * settled else budget * 3 // 2
            budget = min(max(budget, _LEAST_BUDGET), _MOST_BUDGET)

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
