"""`csgraph` on two workers, beside SciPy and beside NetworKit on two threads.

Each of our calls is timed whole, on a prepared matrix. The first call on such a matrix
also sets it up, and is timed apart. The others have their graphs built beforehand: for
components NetworKit gets an undirected one, and the faster of its two algorithms counts.
Paths start at the vertex with the most edges. Every contender's answer is checked.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import networkit as nk
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.products import WORKERS, two_workers
from benchmarks.timing import Contenders, Times, Verify, once, race, side_by_side

OURS, FIRST, SCIPY, NETWORKIT = "Our later call", "Our first call", "SciPy", "NetworKit"
#: The faster peer. The underscore keeps its row out of the table.
BEST = "_best"
AFRESH, PREVIOUS = "Afresh", "With `previous=`"
SETTING_UP = ", first call"
#: The most that PageRank's errors may add up to.
ERROR = 1e-6
#: The share of the edges that an update removes.
CHANGED = 1e-4


def _networkit(M: Any, directed: bool = True) -> Any:
    pattern = sp.csr_array((np.ones(M.nnz), M.indices, M.indptr), M.shape)
    M = sp.coo_array(M if directed else sp.triu(pattern + pattern.T))
    ends = tuple(x.astype("u8") for x in M.coords)
    return nk.GraphFromCoo((M.data, ends), M.shape[0], directed, directed)


def _pause() -> None:
    """OpenMP's threads spin for a while after NetworKit, and Dask drops the last result."""
    time.sleep(0.05)


def _race(
    M: Any, ours: Callable[[Any], Any], peers: Contenders, verify: Verify, repeats: int
) -> Times:
    """``ours`` takes the prepared matrix. Its first call is timed once, on a new one."""
    times = race(
        {OURS: partial(ours, dsp.prepare(M)), **peers}, verify, repeats, _pause
    )
    first = once(OURS, partial(ours, dsp.prepare(M)), verify)
    return {FIRST: first, **times, BEST: min(times[peer] for peer in peers)}


def components(M: Any, repeats: int) -> Times:
    G = _networkit(exact := M.astype("f8"), directed=False)
    peers = {
        SCIPY: partial(sp.csgraph.connected_components, exact),
        NETWORKIT: lambda: nk.components.ConnectedComponents(G).run(),
        "parallel": lambda: nk.components.ParallelConnectedComponents(G).run(),
    }
    count, labels = peers[SCIPY]()

    def verify(name: str, found: Any) -> None:
        if name in (OURS, SCIPY):
            np.testing.assert_equal(dask.compute(*found), (count, labels))
        else:
            np.testing.assert_equal(found.numberOfComponents(), count)

    times = _race(M, dsp.csgraph.connected_components, peers, verify, repeats)
    times[NETWORKIT] = min(times[NETWORKIT], times.pop("parallel"))
    return times


def paths(M: Any, repeats: int) -> Times:
    G, source = _networkit(exact := M.astype("f8")), int(np.diff(M.indptr).argmax())
    peers = {
        SCIPY: partial(sp.csgraph.dijkstra, exact, indices=source),
        NETWORKIT: lambda: nk.distance.Dijkstra(G, source, False).run(),
    }
    expected = peers[SCIPY]()

    def verify(name: str, found: Any) -> None:
        if name == NETWORKIT:  # which gives the largest float in place of infinity
            finite = expected.clip(max=np.finfo("f8").max)
            np.testing.assert_allclose(found.getDistances(), finite)
        else:
            np.testing.assert_array_equal(np.asarray(found), expected)

    ours = partial(dsp.csgraph.shortest_path, indices=source)
    return _race(M, ours, peers, verify, repeats)


def pagerank(M: Any, repeats: int) -> Times:
    """NetworKit gets the fewest iterations that are as accurate as `ERROR`."""
    exact = M.astype("f8")
    G, sums, size = _networkit(exact), exact.sum(axis=1), M.shape[0]
    walk = sp.csr_array(exact.T @ sp.diags_array(0.85 / np.where(sums, sums, 1)))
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

    def verify(name: str, found: Any) -> None:
        scores = found.compute() if name == OURS else found.scores()
        np.testing.assert_array_less(abs(scores - x).sum(), 1.01 * ERROR)

    ours = partial(dsp.csgraph.pagerank, tol=ERROR)
    return _race(M, ours, {NETWORKIT: theirs}, verify, repeats)


def updates(M: Any, repeats: int) -> Times:
    """Shortest paths after each update, which removes edges and puts the last ones back.

    The first call on an updated matrix also sets it up.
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
    A = dsp.update(M, delta(absent, absent[:0]), how="set")
    search = partial(dsp.csgraph.shortest_path, indices=source)
    found = search(A)
    for gone in batches:
        previous, change, absent = (A, found), delta(gone, absent), gone
        A = timed("`update` itself", dsp.update, A, change, how="set")
        twin = dsp.update(previous[0], change, how="set")
        others = [timed(AFRESH + SETTING_UP, search, twin)]
        found = timed(PREVIOUS + SETTING_UP, search, A, previous=previous)
        others.append(timed(AFRESH, search, A))
        others.append(timed(PREVIOUS, search, A, previous=previous))
        expected = sp.csgraph.dijkstra(A.compute(), indices=source)
        for distances in dask.compute(found, *others):
            np.testing.assert_array_equal(distances, expected)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


_PEERS = dict.fromkeys([FIRST, OURS], BEST), "Against the faster peer"
_AFRESH = {PREVIOUS + x: AFRESH + x for x in ("", SETTING_UP)}, "Against afresh"
#: Each with its table's title, the rows that are compared, and their column's heading.
CASES = {
    components: ("Components", *_PEERS),
    paths: ("Shortest paths", *_PEERS),
    pagerank: ("PageRank", *_PEERS),
    updates: ("Paths after an update", *_AFRESH),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.graphs", description=__doc__)
    names = [case.__name__ for case in CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    option = {"action": "store_true", "help": "replace the weights by random ones"}
    parser.add_argument("--reweigh", **option)
    args, matrices = command.start(parser)
    nk.setNumberOfThreads(WORKERS)
    times: Any = {case: {} for case in CASES if case.__name__ in args.cases}
    with dask.config.set({"distspmm.progress": False}), two_workers():
        for name, M in matrices.items():
            if M.shape[0] == M.shape[1]:
                random = np.random.default_rng(0).random(M.nnz, "f4")
                M.data = random if args.reweigh else abs(M.data)
                for case, rows in times.items():
                    rows[name] = case(M, args.repeats)
    for case, rows in times.items():
        title, *comparison = CASES[case]
        side_by_side(title, rows, *comparison)


if __name__ == "__main__":
    main()
