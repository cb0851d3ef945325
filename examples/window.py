"""Keep paths and components current over a sliding window of a stream of edges.

Each step adds a batch of edges and drops the oldest. Each search starts from its
previous result.
"""

from collections import deque

import numpy as np
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from dask_distspmm import csgraph


def follow(batches, size, length, source):
    """Yields the graph of the last ``length`` batches, its components and its distances.

    A batch has a row for each edge: its source and its target. An entry of the graph
    counts that edge's copies in the window, so it is removed when the last copy leaves.
    """

    def counts(edges):
        return sp.coo_array((np.ones(len(edges), "i4"), edges.T), (size, size))

    window, A = deque(), dsp.prepare(sp.csr_array((size, size), dtype="i4"))
    components = csgraph.connected_components(A)
    hops = csgraph.shortest_path(A, source, unweighted=True)
    for batch in batches:
        window.append(np.array(batch, int).reshape(-1, 2))
        delta = counts(window[-1])
        if len(window) > length:
            delta = delta - counts(window.popleft())
        old, A = A, dsp.update(A, delta)
        components = csgraph.connected_components(A, previous=(old, components))
        hops = csgraph.shortest_path(A, source, unweighted=True, previous=(old, hops))
        yield A, components, hops


def demonstrate(size=3000, length=10):
    batches = np.random.default_rng(0).integers(size, size=(25, 800, 2))
    for n, (_, (_, labels), hops) in enumerate(follow(batches, size, length, 0)):
        edges = np.concatenate(batches[max(n + 1 - length, 0) : n + 1])
        M = sp.csr_array((np.ones(len(edges)), edges.T), (size, size))
        np.testing.assert_array_equal(labels, sp.csgraph.connected_components(M)[1])
        expected = sp.csgraph.dijkstra(M, indices=0, unweighted=True)
        np.testing.assert_array_equal(hops, expected)
    print("After each of 25 steps, the paths and components match SciPy.")


if __name__ == "__main__":
    with Client(n_workers=2, dashboard_address="127.0.0.1:0"):
        demonstrate()
