"""`csgraph` on two workers, beside SciPy and beside NetworKit on two threads.

Each of our calls is timed whole, on a prepared matrix. The others have their graphs built
beforehand: for components NetworKit gets an undirected one, and the faster of its two
algorithms counts. Paths start at the vertex with the most edges. Every answer is checked.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Any

import dask
import networkit as nk
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.products import WORKERS, two_workers
from benchmarks.timing import Times, medians, report

OURS, SCIPY, NETWORKIT, BEST = "dask_distspmm", "SciPy", "NetworKit", "the faster"
AFRESH, PREVIOUS = "afresh", "previous="
#: The most that PageRank's errors may add up to, and the share of edges that changes.
ERROR, CHANGED = 1e-6, 1e-4


def _networkit(M: Any, directed: bool = True) -> Any:
    pattern = sp.csr_array((np.ones(M.nnz), M.indices, M.indptr), M.shape)
    M = sp.coo_array(M if directed else sp.triu(pattern + pattern.T))
    ends = tuple(x.astype("u8") for x in M.coords)
    return nk.GraphFromCoo((M.data, ends), M.shape[0], directed, directed)


def _pause() -> None:
    """OpenMP's threads spin for a while after NetworKit, and Dask drops the last result."""
    time.sleep(0.05)


def _with_best(times: Times) -> Times:
    return times | {BEST: min(times[SCIPY], times[NETWORKIT])}


def components(M: Any, A: Any, repeats: int) -> Times:
    G = _networkit(M, directed=False)
    contenders = {
        OURS: partial(dsp.csgraph.connected_components, A),
        SCIPY: partial(sp.csgraph.connected_components, M),
        NETWORKIT: lambda: nk.components.ConnectedComponents(G).run(),
        "parallel": lambda: nk.components.ParallelConnectedComponents(G).run(),
    }
    (count, labels), expected, *others = (run() for run in contenders.values())
    np.testing.assert_array_equal(labels.compute(), expected[1])
    assert {count, *(x.numberOfComponents() for x in others)} == {expected[0]}
    times = medians(contenders, repeats, _pause)
    times[NETWORKIT] = min(times[NETWORKIT], times.pop("parallel"))
    return _with_best(times)


def paths(M: Any, A: Any, repeats: int) -> Times:
    G, source = _networkit(M), int(np.diff(M.indptr).argmax())
    contenders = {
        OURS: partial(dsp.csgraph.shortest_path, A, source),
        SCIPY: partial(sp.csgraph.dijkstra, M, indices=source),
        NETWORKIT: lambda: nk.distance.Dijkstra(G, source, False).run(),
    }
    found, expected, other = (run() for run in contenders.values())
    np.testing.assert_array_equal(found.compute(), expected)
    np.testing.assert_allclose(
        other.getDistances(), expected.clip(max=np.finfo("f8").max)
    )
    return _with_best(medians(contenders, repeats, _pause))


def pagerank(M: Any, A: Any, repeats: int) -> Times:
    """NetworKit gets the fewest iterations that are as accurate as `ERROR`."""
    G, sums, size = _networkit(M), M.sum(axis=1), M.shape[0]
    walk = sp.csr_array(M.T @ sp.diags_array(0.85 / np.where(sums, sums, 1)))
    steps = [x := np.full(size, 1 / size)]
    for n in range(160):
        x = walk @ x
        x += (1 - x.sum()) / size
        steps += [x] * (n < 100)
    enough = next(n for n, step in enumerate(steps) if abs(step - x).sum() <= ERROR)

    def theirs() -> Any:
        sinks = nk.centrality.SinkHandling.DistributeSinks
        ranks = nk.centrality.PageRank(G, 0.85, 0, distributeSinks=sinks)
        ranks.maxIterations = enough
        return ranks.run()

    contenders = {OURS: partial(dsp.csgraph.pagerank, A, tol=ERROR), NETWORKIT: theirs}
    for found in contenders[OURS]().compute(), theirs().scores():
        np.testing.assert_array_less(abs(found - x).sum(), 1.01 * ERROR)
    return medians(contenders, repeats, _pause)


def updates(M: Any, _: Any, repeats: int) -> Times:
    """Random edges of the graph come and go: `CHANGED` of them each way, in each turn.

    A "first" call is the first on the updated matrix, and so sets it up.
    """
    source, edges, count = int(np.diff(M.indptr).argmax()), M.tocoo(), 3 * repeats
    size, times = max(round(CHANGED * M.nnz), 1), defaultdict(list)
    batches = np.random.default_rng(0).permutation(M.nnz)[: (count + 1) * size]

    def delta(gone: np.ndarray, back: np.ndarray) -> Any:
        values, both = np.append(0 * edges.data[gone], edges.data[back]), [*gone, *back]
        places = (edges.row[both], edges.col[both])
        return sp.coo_array((values.astype("f4"), places), M.shape)

    def timed(name: str, function: Any, *args: Any, **options: Any) -> Any:
        _pause()
        start = time.perf_counter()
        result = function(*args, **options)
        times[name].append(time.perf_counter() - start)
        return result

    absent, *batches = batches.reshape(-1, size)
    A = dsp.update(M.astype("f4"), delta(absent, absent[:0]), how="set")
    search = partial(dsp.csgraph.shortest_path, indices=source)
    found = search(A)
    for gone in batches:
        previous, change, absent = (A, found), delta(gone, absent), gone
        A = timed("update", dsp.update, A, change, how="set")
        twin = dsp.update(previous[0], change, how="set")
        timed(f"first {AFRESH}", search, twin)
        found = timed(f"first {PREVIOUS}", search, A, previous=previous)
        timed(AFRESH, search, A)
        timed(PREVIOUS, search, A, previous=previous)
        expected = sp.csgraph.dijkstra(A.compute(), indices=source)
        np.testing.assert_array_equal(found.compute(), expected)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


CASES = {
    components: [(OURS, BEST)],
    paths: [(OURS, BEST)],
    pagerank: [(OURS, NETWORKIT)],
    updates: [(PREVIOUS, AFRESH), (f"first {PREVIOUS}", f"first {AFRESH}")],
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.graphs", description=__doc__)
    names = [case.__name__ for case in CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    option = {"action": "store_true", "help": "random weights for the matrices' own"}
    parser.add_argument("--reweigh", **option)
    args, matrices = command.start(parser)
    nk.setNumberOfThreads(WORKERS)
    quiet = {"distributed.admin.large-graph-warning-threshold": "1GB"}
    times: Any = {case: {} for case in CASES if case.__name__ in args.cases}
    with dask.config.set({**quiet, "distspmm.progress": False}), two_workers():
        for name, M in matrices.items():
            if M.shape[0] == M.shape[1]:
                random = np.random.default_rng(0).random(M.nnz, "f4")
                M.data = random if args.reweigh else abs(M.data)
                A = dsp.prepare(M)
                for case, rows in times.items():
                    rows[name] = case(M.astype("f8"), A, args.repeats)
    for case, rows in times.items():
        report(case.__name__, rows, CASES[case])


if __name__ == "__main__":
    main()
