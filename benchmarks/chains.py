"""Loops written in plain Dask on a prepared matrix, which run as fused chains.

The part "loops" times four of them beside the same code under `spmd`. "selector" times
``x = A @ x`` on "auto" beside each forced choice, at each of ``--columns``. "building"
times only how long a chain takes to build. The workers are those of `benchmarks.loops`.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks import walks
from benchmarks.matrices import graph, walk
from benchmarks.timing import Expected, Times, check, report
from benchmarks.walks import CALL, PLAIN, Walk

COLUMNS, DT = 16, 0.1
AUTO = "auto"
#: The likely winners come first, so that a slow choice is soon known to be slow.
FORCED: dict[str, dict[str, Any]] = {
    "copies=2": {"fuse": True, "copies": 2, "order": "keep"},
    "keep": {"fuse": True, "copies": 1, "order": "keep"},
    "metis": {"fuse": True, "copies": 1, "order": "metis"},
    "unfused": {"fuse": False},
}
#: A choice is not repeated if its first two runs take this many times the best so far.
_HOPELESS = 3
#: A loop's tolerance over that of one product, since the rounding of its steps adds up.
_SLACK = 1e4

Matrices = Mapping[str, sp.csr_array]
#: Takes a matrix, a start and the hops. The same code runs on Dask, `spmd` and SciPy.
Loop = Callable[[Any, Any, int], Any]


def pagerank(A: Any, start: Any, hops: int) -> Any:
    x = start
    for _ in range(hops):
        x = 0.85 * (A @ x) + 0.15 * start
    return x


def heat(L: Any, u: Any, hops: int) -> Any:
    for _ in range(hops):
        u = u - DT * (L @ u)
    return u


def chebyshev(A: Any, x: Any, hops: int) -> Any:
    """The sum of ``T_k(A) @ x / (k + 1)``, for k up to ``hops``."""
    previous, current = x, A @ x
    total = previous + 0.5 * current
    for k in range(2, hops + 1):
        previous, current = current, 2 * (A @ current) - previous
        total = total + (1 / (k + 1)) * current
    return total


def power(A: Any, x: Any, hops: int) -> Any:
    for _ in range(hops):
        y = A @ x
        if hasattr(A, "allreduce"):  # under spmd, where y is one rank's rows
            x = y / np.sqrt(A.allreduce((y * y).sum(axis=0)))
        else:
            x = y / np.linalg.norm(y, axis=0)
    return x


def _undirected(M: sp.csr_array) -> sp.csr_array:
    """A walk whose eigenvalues are real and within [-1, 1], so that values stay normal."""
    return walk(graph(M))


def _laplacian(M: sp.csr_array) -> sp.csr_array:
    return sp.csr_array(sp.eye_array(M.shape[0]) - _undirected(M))


#: Each with its title, and the matrix that it makes of a given one.
LOOPS: dict[Loop, tuple[str, Callable[[sp.csr_array], sp.csr_array]]] = {
    pagerank: ("PageRank", walk),
    heat: ("The heat equation", _laplacian),
    chebyshev: ("A Chebyshev filter", _undirected),
    power: ("Power iteration", _undirected),
}


def _race(loop: Loop, M: sp.csr_array, hops: int, repeats: int) -> Times:
    """Median seconds for a hop, after a round that warms up. They take turns."""
    A, values = dsp.prepare(M), loop(M, walks.last_column(M.shape[0], COLUMNS), hops)
    expected = Expected(values, np.full_like(values, _SLACK * abs(values).max()))
    contenders = {
        PLAIN: lambda start: loop(A, start, hops),
        CALL: lambda start: dsp.spmd(loop, A, start, hops),
    }
    # SciPy follows one column. The two are compared in all, by their rows' sums.
    sums: dict[str, np.ndarray] = {}

    def inspect(name: str, x: da.Array) -> None:
        check(name, x[:, -1], expected)
        sums[name] = x.sum(axis=1).compute()

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, run in contenders.items():
            times[name].append(walks.timed(run, A, COLUMNS, partial(inspect, name)))
        tolerance = 1e3 * _SLACK * np.finfo("f8").eps * abs(sums[CALL]).max()
        np.testing.assert_allclose(sums[PLAIN], sums[CALL], 0, tolerance)
    return {name: statistics.median(each[1:]) / hops for name, each in times.items()}


def loops(matrices: Matrices, args: argparse.Namespace) -> None:
    ratios = []
    for loop, (title, convert) in LOOPS.items():
        rows = {
            name: _race(loop, convert(M), args.hops, args.repeats)
            for name, M in matrices.items()
        }
        speeds = {name: t[CALL] / t[PLAIN] for name, t in rows.items()}
        notes = {name: f"{speed:.2f}x" for name, speed in speeds.items()}
        title = f"{title}: a hop of {args.hops}, {COLUMNS} columns"
        report(title, rows, [(PLAIN, CALL)], 2, notes)
        ratios += speeds.values()
    mean = statistics.geometric_mean(ratios)
    print(f"\nIn all, on {args.nodes} node(s), {PLAIN} against {CALL}: {mean:.2f}x")


def _median(loop: Walk, options: Mapping[str, Any], repeats: int, best: float) -> float:
    """Seconds for a hop with these options. ``best`` is the least of any so far."""
    with dask.config.set({f"distspmm.{k}": value for k, value in options.items()}):
        warm_up, seconds = loop.seconds(), [loop.seconds()]
        if min(warm_up, *seconds) <= _HOPELESS * best * loop.hops:
            seconds += [loop.seconds() for _ in range(repeats - 1)]
    return statistics.median(seconds) / loop.hops


def selector(matrices: Matrices, args: argparse.Namespace) -> None:
    forced = {n: o for n, o in FORCED.items() if o.get("copies", 1) <= args.nodes}
    times: dict[int, dict[str, Times]] = {columns: {} for columns in args.columns}
    notes: dict[int, dict[str, str]] = {columns: {} for columns in args.columns}
    ratios = []
    for name, M in matrices.items():
        A = dsp.prepare(M := walk(M))
        for columns in args.columns:
            loop = Walk.of(M, A, columns)
            row = {AUTO: _median(loop, {}, args.repeats, math.inf)}
            chosen = loop.choices()
            for choice, options in forced.items():
                row[choice] = _median(loop, options, args.repeats, min(row.values()))
            ratios.append(row[AUTO] / min(row[choice] for choice in forced))
            times[columns][name] = row
            notes[columns][name] = f"auto/best {ratios[-1]:.2f}, {chosen}"
    for columns, rows in times.items():
        report(f"A hop, {columns} columns", rows, [], 2, notes[columns])
    print(
        f"\nIn all, on {args.nodes} node(s), auto's time over the best forced choice's: "
        f"{statistics.geometric_mean(ratios):.2f} (at worst {max(ratios):.2f})"
    )


def building(matrices: Matrices, args: argparse.Namespace) -> None:
    name, M = next(iter(matrices.items()))
    A = dsp.prepare(walk(M))

    def build(hops: int) -> float:
        start = walks.fresh_start(A, COLUMNS)
        began = time.perf_counter()
        x = pagerank(A, start, hops)
        seconds = time.perf_counter() - began
        del x  # only now, since freeing a chain is no part of building it
        return seconds

    expected = pagerank(walk(M), walks.last_column(M.shape[0], COLUMNS), 2)
    check("PageRank", pagerank(A, walks.fresh_start(A, COLUMNS), 2)[:, -1], expected)
    rows = {}
    for hops in args.lengths:
        seconds = statistics.median(build(hops) for _ in range(args.repeats))
        rows[f"{hops:,} hops"] = {"in all": seconds, "a hop": seconds / hops}
    report(f"Building PageRank on {name}, {COLUMNS} columns", rows, [], 2)


PARTS = {part.__name__: part for part in (loops, selector, building)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chains", description=__doc__)
    option = parser.add_argument
    option("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    option("--hops", type=int, default=100, help="of each of the four loops")
    lengths = (100, 1000, 10_000)
    option("--lengths", type=int, nargs="+", default=lengths, help="the hops to build")
    args, matrices = walks.arguments(parser, repeats=3)
    if min(args.hops, *args.lengths) < 1:
        parser.error("--hops and --lengths must be at least 1")
    with dask.config.set({"distspmm.progress": False}), walks.cluster(args.nodes):
        for part in args.parts:
            PARTS[part](matrices, args)


if __name__ == "__main__":
    main()
