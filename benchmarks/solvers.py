"""The solvers and `aslinearoperator` on two workers, beside SciPy on one core.

Each of our calls is timed whole, on a prepared matrix. Both sides get the same tolerance
and preconditioner, and every answer's residual is checked.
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
from distributed import wait

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.matrices import graph
from benchmarks.products import two_workers
from benchmarks.timing import Times, by_scipy, medians, operand, race, report

OURS, SCIPY = "dask_distspmm", "SciPy"
SIDES, RTOL, SHIFT, VECTORS = 4, 1e-8, 0.1, 16
#: The tolerance of `lsqr`, its ridge, and the chance that a walk goes on in `gmres`.
LOOSE, DAMP, ONWARD = 1e-6, 0.05, 0.9


def _system(M: Any, count: int) -> tuple[da.Array, np.ndarray, da.Array]:
    """M prepared; and random right-hand sides, here and on the workers."""
    A, B = dsp.prepare(M), operand(M.shape[0], count, "f8") - 0.5
    wait(held := da.from_array(B, (A.chunks[0], -1)).persist())
    return A, B, held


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
    for X in contenders[OURS]().compute(), np.transpose(contenders[SCIPY]()):
        residuals = np.linalg.norm(B - M @ X, axis=0) / np.linalg.norm(B, axis=0)
        np.testing.assert_array_less(residuals, 1.01 * rtol)
    return medians(contenders, repeats)


def _over(sums: np.ndarray) -> Any:
    return sp.diags_array(1 / np.where(sums, sums, 1))


def cg(M: Any, repeats: int) -> Times:
    G = graph(M)
    L = sp.csr_array(sp.diags_array(G.sum(axis=1) + SHIFT) - G)
    return _by_jacobi(L, SIDES, dsp.cg, sla.cg, RTOL, repeats)


def gmres(M: Any, repeats: int, count: int) -> Times:
    """Both sides restart after 20 iterations."""
    M = abs(M).astype("f8")
    S = sp.csr_array(sp.eye_array(M.shape[0]) - ONWARD * _over(M.sum(axis=1)) @ M)
    return _by_jacobi(S, count, dsp.gmres, sla.gmres, RTOL, repeats)


def lsqr(M: Any, repeats: int, count: int) -> Times:
    """M is scaled to a norm of 1. SciPy gets the fewest iterations that meet our rule."""
    M = abs(M).astype("f8")
    S = sp.csr_array(_over(M.sum(axis=1) ** 0.5) @ M @ _over(M.sum(axis=0) ** 0.5))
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
    assert are_right(contenders[OURS]().compute().T), "lsqr's answer is wrong"
    return medians(contenders, repeats)


def eigsh(M: Any, repeats: int) -> Times:
    G = graph(M)
    contenders = {
        OURS: partial(dsp.eigsh, dsp.prepare(G), VECTORS),
        SCIPY: partial(sla.eigsh, G, VECTORS),
    }
    found = [dask.compute(*run()) for run in contenders.values()]
    for values, V in found:
        residuals = np.linalg.norm(G @ V - V * values, axis=0)
        np.testing.assert_array_less(residuals, 1e-12 * abs(values).max())
    np.testing.assert_allclose(*(np.sort(abs(w)) for w, _ in found), rtol=1e-10)
    return medians(contenders, repeats)


def aslinearoperator(M: Any, repeats: int) -> Times:
    M, x = M.astype("f8"), operand(M.shape[1], 1, "f8")[:, 0]
    ours = dsp.aslinearoperator(dsp.prepare(M))
    contenders = {OURS: partial(ours.matvec, x), SCIPY: partial(M.dot, x)}
    return race(contenders, by_scipy(M, x), 5 * repeats)


#: Each with its title, how the names of the matrices that it takes begin, and its options.
#: None stands for all square matrices.
CASES = [
    (cg, f"{SIDES} right-hand sides, Laplacian + {SHIFT}", ("road", "banded"), ()),
    *(
        (case, f"{count} right-hand side{'s' * (count > 1)}, {system}", None, (count,))
        for case, system in [
            (lsqr, f"normalised matrix, damp={DAMP}"),
            (gmres, f"I - {ONWARD} * row-normalised matrix"),
        ]
        for count in (1, SIDES)
    ),
    (eigsh, f"{VECTORS} vectors of the adjacency matrix", ("social", "rmat"), ()),
    (aslinearoperator, "one vector", ("",), ()),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.solvers", description=__doc__
    )
    names = [*dict.fromkeys(case.__name__ for case, *_ in CASES)]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args, matrices = command.start(parser, scale=17)
    quiet = {"distributed.admin.large-graph-warning-threshold": "1GB"}
    with dask.config.set({**quiet, "distspmm.progress": False}), two_workers():
        for case, title, kinds, options in CASES:
            times = {
                name: case(M, args.repeats, *options)
                for name, M in matrices.items()
                if case.__name__ in args.cases
                and (name.startswith(kinds) if kinds else M.shape[0] == M.shape[1])
            }
            if times:
                report(f"{case.__name__}, {title}", times, [(OURS, SCIPY)], 2)


if __name__ == "__main__":
    main()
