"""One rank of PETSc's CG with GAMG for `multigrid`, under mpiexec in PETSc's environment.

The first rank prints the seconds of a solve with its set-up and of a second solve, the
iterations, and the true relative residual. A small system is solved first, to warm up.
"""

import sys
import time

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

WORLD = PETSc.COMM_WORLD


def solve(M, side, rtol):
    size = M.shape[0]
    start, stop = (size * (WORLD.rank + n) // WORLD.size for n in range(2))
    rows, sizes = M[start:stop], (stop - start, size)
    A = PETSc.Mat().createAIJ(
        (sizes, sizes), csr=(rows.indptr, rows.indices, rows.data)
    )
    A.setOption(PETSc.Mat.Option.SPD, True)
    x, b = A.createVecs()
    b.array[:] = side[start:stop]
    ksp = PETSc.KSP().create()
    ksp.setOperators(A)
    ksp.setType("cg")
    ksp.getPC().setType("gamg")
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=rtol)
    seconds = []
    for _ in range(2):
        WORLD.barrier()
        began = time.perf_counter()
        ksp.solve(b, x)
        WORLD.barrier()
        seconds.append(time.perf_counter() - began)
    return *seconds, ksp.getIterationNumber(), (b - A * x).norm() / b.norm()


def main():
    matrix, side, rtol = sys.argv[1:]
    M, side = sp.csr_array(sp.load_npz(matrix)), np.load(side)
    solve(M[:2000, :2000], side[:2000], 1e-2)
    found = solve(M, side, float(rtol))
    if WORLD.rank == 0:
        print(*found)


if __name__ == "__main__":
    main()
