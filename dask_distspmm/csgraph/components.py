"""`connected_components`: union-find on each rank's edges, then a merge of the forests.

Each rank's forest has all the vertices. In each round it merges the forest of a rank
twice as far away as before. So after log2(ranks) rounds every rank has the answer,
however long the graph's paths are.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.spmd import run_loop
from dask_distspmm.csgraph import previous as earlier
from dask_distspmm.csgraph.graph import Graph, adjacency
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.runtime.ancestry import Changes
from dask_distspmm.runtime.records import MULTIPLYING
from dask_distspmm.runtime.spmd.share import Share

_NAME = "connected_components"
#: The forests that a rank holds at its peak: its own, another's, and both in transit.
_FORESTS = 4


def connected_components(
    A: Any, directed: bool = True, connection: str = "weak", *, previous: Any = None
) -> tuple[int, da.Array]:
    """Find the sets of vertices that are joined by edges, whichever way those point.

    These are SciPy's weak components, with the same labels. This call is not lazy.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
        The square adjacency matrix. In a sparse chunk every stored entry is an edge, even
        a zero. In a dense chunk the edges are the finite nonzeros, as in SciPy.
    directed, connection : optional
        These are accepted as in SciPy, but only weak components can be found. Asking for
        the strong components of a directed graph is an error.
    previous : (matrix, result), optional
        A matrix that A was `update`d from, and what this function returned for it. Only
        the components that have lost an edge are then searched again.

    Returns
    -------
    count : int
        The number of components.
    labels : dask.array.Array
        Each vertex's component, persisted. Components are numbered from 0, in the order
        of their lowest vertices.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 0, 1], [0, 0, 0], [0, 0, 0]])
    >>> count, labels = dsp.csgraph.connected_components(A)
    >>> count, labels.compute()
    (2, array([0, 1, 0], dtype=int32))
    """
    A, start = square(A, _NAME), None
    if connection != "weak" and (directed or connection != "strong"):
        raise ValueError(
            f"{_NAME} finds only weak components, not {connection!r} ones: for strong "
            "ones, pass A.compute() to SciPy's"
        )
    if previous is not None:
        old, result = earlier.pair(previous)
        labels = result[-1] if isinstance(result, tuple) and result else result
        start = earlier.repair_from(old, labels, A, _NAME, A.shape[:1])
    size = A.shape[0] * index_dtype(A.shape[0]).itemsize
    needs = Needs(whole=_FORESTS * size, routes="none", cure="use more workers")
    count, labels = run_loop(
        _NAME, _components, adjacency(A), [start], needs=needs, ndims=[1]
    )
    return count, earlier.remember(labels, A, _NAME, labels)


def _components(A: Share, start: earlier.Start | None) -> tuple[int, Any]:
    graph, parts = Graph(A), earlier.own_parts(start, A)
    graph.context.watch.begin_hop(MULTIPLYING)
    if start and start.changes and parts:
        forest, rows = _repaired(graph, on_host(parts[0]), start.changes)
    else:
        forest = np.arange(graph.size, dtype=index_dtype(graph.size))
        rows = np.ones(A.shape[0], bool)
    block = graph.block
    cpu.join_rows(block.indptr, block.indices, rows, graph.own.start, forest)
    for step in range((A.ranks - 1).bit_length()):
        parts = [forest[:0]] * A.ranks
        parts[(A.rank + 2**step) % A.ranks] = forest
        cpu.join_forests(graph.send(parts)[0], forest)
    count = cpu.number_sets(forest)
    return count, graph.result(forest[graph.own].copy())


def _repaired(
    graph: Graph, own_labels: np.ndarray, changes: Changes
) -> tuple[np.ndarray, np.ndarray]:
    """A starting forest after an update, and a mask of the rows to search again.

    The forest has the old components that lost no edge, joined by the new edges.
    """
    labels, (tails, heads) = graph.allgather(own_labels), changes
    positions, is_gone = graph.entries_at(tails, heads)
    is_gone &= (labels[tails] == labels[heads]) & (tails != heads)
    is_kept = np.ones(labels.max(initial=-1) + 1, bool)
    is_kept[graph.allgather(labels[tails[is_gone]])] = False
    forest = cpu.forest_of(labels, is_kept)
    cpu.join_pairs(graph.tails(positions), graph.block.indices[positions], forest)
    return forest, ~is_kept[own_labels]
