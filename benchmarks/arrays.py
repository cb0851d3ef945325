"""Normalising a graph, column variances and ``A.T @ A`` on two workers, beside SciPy.

A is prepared. Our time runs from building the expression until its result is persisted.
SciPy has one core, and the faster of the usual spellings.
"""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.products import two_workers
from benchmarks.timing import Times, in_memory, operand, race, report, speedup, table

OURS, SCIPY = "dask_distspmm", "SciPy"
#: SciPy isn't given an A.T @ A of more multiplications than this: it would fill the memory.
MOST_TERMS = 2e9


def factors(A: Any) -> tuple[Any, Any]:
    """``degree ** -0.5``. A matrix that isn't square is a bipartite graph."""
    rows = A.sum(axis=1) ** -0.5
    return rows, rows if A.shape[0] == A.shape[1] else A.sum(axis=0) ** -0.5


def by_broadcasting(A: Any) -> Any:
    rows, columns = factors(A)
    return rows[:, None] * A * columns


def by_diagonals(M: Any) -> Any:
    rows, columns = map(sp.diags_array, factors(M))
    return rows @ M @ columns


#: Ours, then SciPy's spellings.
CASES: dict[str, tuple[Callable[[Any], Any], ...]] = {
    "normalise": (by_broadcasting, by_broadcasting, by_diagonals),
    "variances": (
        lambda A: A.var(axis=0),
        lambda M: M.power(2).mean(axis=0) - M.mean(axis=0) ** 2,
    ),
    "gram": (lambda A: A.T @ A,) * 2,
}
TITLES = {
    "normalise": "`d = A.sum(axis=1) ** -0.5; d[:, None] * A * d`",
    "variances": "`A.var(axis=0)`",
    "gram": "`A.T @ A`",
}


def check(result: da.Array, expected: Any) -> None:
    """Compare with SciPy's result, or if that is sparse, their products with a vector."""
    if sp.issparse(expected):
        x = operand(expected.shape[1], 1, "f8")
        result, expected = result @ x, expected @ x
    np.testing.assert_allclose(result.compute(), expected, 1e-5)


def measure(case: str, M: Any, client: Client, repeats: int) -> Times | str:
    """The times, or why there are none."""
    A, (ours, *spellings) = dsp.prepare(M), CASES[case]

    def settle() -> None:
        """Until the workers have dropped the last result."""
        while len(client.who_has()) > held:
            time.sleep(0.01)
        time.sleep(0.02)

    held = len(client.who_has())
    if case == "gram" and (np.diff(M.indptr).astype("f8") ** 2).sum() > MOST_TERMS:
        began = time.perf_counter()
        try:
            ours(A).sum().compute()
        except ValueError as error:
            return f"refused after {time.perf_counter() - began:.1f} s: {error}"
        return "too large to time SciPy on"

    def verify(name: str, result: Any) -> None:
        if name == OURS:
            check(result, spellings[0](M.astype("f8")))

    contenders = {str(n): lambda f=f: f(M) for n, f in enumerate(spellings)}
    times = race(
        {OURS: lambda: in_memory(ours(A)), **contenders}, verify, repeats, settle
    )
    return {OURS: times.pop(OURS), SCIPY: min(times.values())}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args, matrices = command.start(parser)
    warnings.filterwarnings("ignore", "divide by zero")
    rows = []
    with two_workers() as client:
        client.run(warnings.filterwarnings, "ignore", "divide by zero")
        for case in args.cases:
            found = {
                name: measure(case, abs(M), client, args.repeats)
                for name, M in matrices.items()
            }
            times = {name: x for name, x in found.items() if not isinstance(x, str)}
            if times:
                report(case, times, [])
                rows.append([TITLES[case], speedup(times.values(), OURS, SCIPY)])
            for name in found.keys() - times.keys():
                print(f"  {name}: {found[name]}")
    table(["Operation", "Against SciPy"], rows)


if __name__ == "__main__":
    main()
