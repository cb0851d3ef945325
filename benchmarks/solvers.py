"""`cg`, `eigsh` and `aslinearoperator` on two workers, beside SciPy on one core.

Each of our calls is timed whole, on a prepared matrix. Both sides get the same tolerance
and preconditioner, and every answer's residual is checked.
"""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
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


def cg(M: Any, repeats: int) -> Times:
    G = graph(M)
    L = sp.csr_array(sp.diags_array(G.sum(axis=1) + SHIFT) - G)
    A, B = dsp.prepare(L), operand(L.shape[0], SIDES, "f8") - 0.5
    wait(held := da.from_array(B, (A.chunks[0], -1)).persist())
    sides, inverse = B.T.copy(), 1 / L.diagonal()
    jacobi = sla.LinearOperator(L.shape, inverse.__mul__, dtype="f8")
    contenders = {
        OURS: partial(dsp.cg, A, held, rtol=RTOL),
        SCIPY: lambda: [sla.cg(L, b, rtol=RTOL, M=jacobi)[0] for b in sides],
    }
    for X in contenders[OURS]().compute(), np.transpose(contenders[SCIPY]()):
        residuals = np.linalg.norm(B - L @ X, axis=0) / np.linalg.norm(B, axis=0)
        np.testing.assert_array_less(residuals, 1.01 * RTOL)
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


#: Each with its title, and how the names of the matrices that it takes begin.
CASES = {
    cg: (f"cg, {SIDES} right-hand sides, Laplacian + {SHIFT}", ("road", "banded")),
    eigsh: (f"eigsh, {VECTORS} vectors of the adjacency matrix", ("social", "rmat")),
    aslinearoperator: ("aslinearoperator, one vector", ("",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.solvers", description=__doc__
    )
    names = [case.__name__ for case in CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args, matrices = command.start(parser, scale=17)
    quiet = {"distributed.admin.large-graph-warning-threshold": "1GB"}
    with dask.config.set({**quiet, "distspmm.progress": False}), two_workers():
        for case, (title, kinds) in CASES.items():
            times = {
                name: case(M, args.repeats)
                for name, M in matrices.items()
                if name.startswith(kinds) and case.__name__ in args.cases
            }
            if times:
                report(title, times, [(OURS, SCIPY)], 2)


if __name__ == "__main__":
    main()
