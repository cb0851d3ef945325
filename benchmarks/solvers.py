"""The solvers and `aslinearoperator` on two workers, beside SciPy on one core.

Each of our calls is timed whole, on a prepared matrix that an earlier call has set up. Both
sides get the same tolerance and preconditioner, and their answers' residuals are checked.
"""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import bisect
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as sla

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.matrices import graph, walk
from benchmarks.products import two_workers
from benchmarks.timing import (
    Times,
    by_scipy,
    in_memory,
    operand,
    race,
    report,
    speedup,
    table,
)

OURS, SCIPY = "dask_distspmm", "SciPy"
SIDES, RTOL, SHIFT, VECTORS = 4, 1e-8, 0.1, 16
#: The tolerance of `lsqr`, its ridge, and the chance that a walk goes on in `gmres`.
LOOSE, DAMP, ONWARD = 1e-6, 0.05, 0.9


def _system(M: Any, count: int) -> tuple[da.Array, np.ndarray, da.Array]:
    """M prepared; and random right-hand sides, here and on the workers."""
    A, B = dsp.prepare(M), operand(M.shape[0], count, "f8") - 0.5
    return A, B, in_memory(da.from_array(B, (A.chunks[0], -1)))


def _by_jacobi(
    M: Any, count: int, ours: Any, theirs: Any, rtol: float, repeats: int
) -> Times:
    A, B, held = _system(M, count)
    sides, inverse = B.T.copy(), 1 / M.diagonal()
    jacobi = sla.LinearOperator(M.shape, inverse.__mul__, dtype="f8")
    contenders = {
        OURS: partial(ours, A, held, rtol=rtol),
        SCIPY: lambda: [theirs(M, b, rtol=rtol, M=jacobi)[0] for b in sides],
    }

    def verify(name: str, found: Any) -> None:
        X = found.compute() if name == OURS else np.transpose(found)
        residuals = np.linalg.norm(B - M @ X, axis=0) / np.linalg.norm(B, axis=0)
        np.testing.assert_array_less(residuals, 1.01 * rtol)

    return race(contenders, verify, repeats)


def _reciprocals(sums: np.ndarray) -> Any:
    return sp.diags_array(1 / np.where(sums, sums, 1))


def cg(M: Any, repeats: int) -> Times:
    G = graph(M)
    L = sp.csr_array(sp.diags_array(G.sum(axis=1) + SHIFT) - G)
    return _by_jacobi(L, SIDES, dsp.cg, sla.cg, RTOL, repeats)


def gmres(M: Any, repeats: int, count: int) -> Times:
    """Both sides restart after 20 iterations."""
    S = sp.csr_array(sp.eye_array(M.shape[0]) - ONWARD * walk(M))
    return _by_jacobi(S, count, dsp.gmres, sla.gmres, RTOL, repeats)


def lsqr(M: Any, repeats: int, count: int) -> Times:
    """M is scaled to a norm of 1. SciPy gets the fewest iterations that meet our rule."""
    M = abs(M).astype("f8")
    left, right = (_reciprocals(M.sum(axis=axis) ** 0.5) for axis in (1, 0))
    S = sp.csr_array(left @ M @ right)
    A, B, held = _system(S, count)
    sides, columns = B.T.copy(), np.sqrt((S * S).sum(axis=0) + DAMP**2)

    def theirs(iterations: int, sides: np.ndarray = sides) -> list[np.ndarray]:
        return [sla.lsqr(S, b, DAMP, 0, 0, 0, iterations)[0] for b in sides]

    def are_right(solutions: Any) -> bool:
        def angle(x: np.ndarray, b: np.ndarray) -> float:
            r = b - S @ x
            norm = np.hypot(np.linalg.norm(r), DAMP * np.linalg.norm(x))
            return np.linalg.norm((S.T @ r - DAMP**2 * x) / columns) / norm

        return all(each < 1.01 * LOOSE for each in map(angle, solutions, sides))

    least = bisect.bisect(
        range(160), False, key=lambda n: are_right(theirs(n, sides[:1]))
    )
    enough = next(n for n in range(least, 1000) if are_right(theirs(n)))
    contenders = {
        OURS: partial(dsp.lsqr, A, held, DAMP, rtol=LOOSE),
        SCIPY: partial(theirs, enough),
    }

    def verify(name: str, found: Any) -> None:
        if not are_right(found.compute().T if name == OURS else found):
            raise AssertionError(f"{name}'s least-squares solution is wrong")

    return race(contenders, verify, repeats)


def eigsh(M: Any, repeats: int) -> Times:
    G = graph(M)
    contenders = {
        OURS: partial(dsp.eigsh, dsp.prepare(G), VECTORS),
        SCIPY: partial(sla.eigsh, G, VECTORS),
    }
    expected = np.sort(abs(contenders[SCIPY]()[0]))

    def verify(name: str, found: Any) -> None:
        values, V = dask.compute(*found)
        residuals = np.linalg.norm(G @ V - V * values, axis=0)
        np.testing.assert_array_less(residuals, 1e-12 * abs(values).max())
        np.testing.assert_allclose(np.sort(abs(values)), expected, rtol=1e-10)

    return race(contenders, verify, repeats)


def aslinearoperator(M: Any, repeats: int) -> Times:
    M, x = M.astype("f8"), operand(M.shape[1], 1, "f8")[:, 0]
    ours = dsp.aslinearoperator(dsp.prepare(M))
    contenders = {OURS: partial(ours.matvec, x), SCIPY: partial(M.dot, x)}
    return race(contenders, by_scipy(M, x), 5 * repeats)


#: Each case's function, title, the prefixes of its matrices' names, and more arguments.
#: In place of the prefixes, None stands for all square matrices.
CASES = [
    (cg, f"{SIDES} right-hand sides", ("road", "mesh", "banded"), ()),
    *(
        (case, f"{count} right-hand side{'s' * (count > 1)}", None, (count,))
        for case in (lsqr, gmres)
        for count in (1, SIDES)
    ),
    (eigsh, f"{VECTORS} vectors", ("social", "rmat"), ()),
    (aslinearoperator, "one product with a vector", ("",), ()),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.solvers", description=__doc__
    )
    names = [*dict.fromkeys(case.__name__ for case, *_ in CASES)]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args, matrices = command.start(parser, scale=17)
    rows = []
    with dask.config.set({"distspmm.progress": False}), two_workers():
        for case, title, kinds, options in CASES:
            times = {
                name: case(M, args.repeats, *options)
                for name, M in matrices.items()
                if case.__name__ in args.cases
                and (name.startswith(kinds) if kinds else M.shape[0] == M.shape[1])
            }
            if times:
                report(title := f"`{case.__name__}`, {title}", times, [], 2)
                rows.append([title, speedup(times.values(), OURS, SCIPY)])
    table(["Solver", "Against SciPy"], rows)


if __name__ == "__main__":
    main()
