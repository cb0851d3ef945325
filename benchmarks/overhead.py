"""What a product costs beyond its arithmetic, beside Dask's cheapest operations."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from benchmarks.matrices import walk
from benchmarks.products import WORKERS, row_chunks, settle, two_workers
from benchmarks.timing import check, in_memory, operand, race, rounded, table

ROWS, COLUMNS, HOPS = 1000, 16, 100


def _repeated(hop: Callable[[Any], Any], x: Any) -> Any:
    for _ in range(HOPS):
        x = hop(x)
    return x


def _spmd(function: Callable[..., Any], A: da.Array, B: da.Array) -> da.Array:
    wait(C := dsp.spmd(function, A, B))
    return C


def _hops_alone(A: Any, X: np.ndarray) -> tuple[np.ndarray, float]:
    """Under `spmd`: the result of `HOPS` hops, and the median seconds of one."""
    seconds = []
    for _ in range(11):
        start = time.perf_counter()
        result = _repeated(A.__matmul__, X)
        seconds.append((time.perf_counter() - start) / HOPS)
    return result, A.allreduce(float(np.median(seconds)), "max")


def run(repeats: int) -> None:
    """The matrix is random, so each worker needs rows of B from the other."""
    M = walk(sp.random_array((ROWS, ROWS), density=0.01, rng=0))
    X = operand(ROWS, COLUMNS, "f8")
    one, many = M @ X, _repeated(M.dot, X)
    with two_workers() as client:
        A, B = dsp.prepare(M), row_chunks(X, WORKERS, np.array, client)

        def chain(fuse: bool) -> da.Array:
            return in_memory(_repeated(partial(dsp.matmul, A, fuse=fuse), B))

        def timed(cases: dict[str, tuple[Any, np.ndarray]], rounds: int) -> list[Any]:
            """Each case is a call and its right result."""
            times = race(
                {name: call for name, (call, _) in cases.items()},
                lambda name, result: check(name, result, cases[name][1]),
                rounds,
                partial(settle, client),
            )
            return [[name, rounded(1e3 * seconds)] for name, seconds in times.items()]

        single = {
            "Dask's own `B + 1`": (lambda: in_memory(B + 1), X + 1),
            "`A @ B`": (lambda: in_memory(A @ B), one),
            "`spmd` with one product": (partial(_spmd, operator.matmul, A, B), one),
        }
        chains = {
            f"A plain loop of {HOPS} products": (partial(chain, True), many),
            "The same with `fuse=False`": (partial(chain, False), many),
        }
        rows = timed(single, 10 * repeats) + timed(chains, repeats)
        result, seconds = dsp.spmd(_hops_alone, A, B)
        check("spmd", result, many)
    rows.append(["Each further product under `spmd`", rounded(1e3 * seconds)])
    table([f"With {M.nnz:,} nonzeros and {COLUMNS} columns", "ms"], rows)
