"""One rank of PETSc's CG with GAMG for `multigrid`, under mpiexec in PETSc's environment.

The first rank prints the seconds of a first solve, with assembly and set-up, and of a
second; the iterations; and the larger true relative residual of the two. A small system is
solved first, to warm up.
"""

import sys

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc
from petsc_rank import WORLD, now


def solve(M, side, rtol):
    size = M.shape[0]
    start, stop = (size * (WORLD.rank + n) // WORLD.size for n in range(2))
    rows, sizes = M[start:stop], (stop - start, size)
    b = PETSc.Vec().createMPI(sizes)
    b.array[:] = side[start:stop]
    began = now()
    A = PETSc.Mat().createAIJ(
        (sizes, sizes), csr=(rows.indptr, rows.indices, rows.data)
    )
    A.setOption(PETSc.Mat.Option.SPD, True)
    x = A.createVecRight()
    ksp = PETSc.KSP().create()
    ksp.setOperators(A)
    ksp.setType("cg")
    ksp.getPC().setType("gamg")
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=rtol)
    seconds, residuals = [], []
    for _ in range(2):
        ksp.solve(b, x)
        seconds.append(now() - began)
        residuals.append((b - A * x).norm() / b.norm())
        began = now()
    return *seconds, ksp.getIterationNumber(), max(residuals)


def main():
    matrix, side, rtol = sys.argv[1:]
    M, side = sp.csr_array(sp.load_npz(matrix)), np.load(side)
    solve(M[:2000, :2000], side[:2000], 1e-2)
    found = solve(M, side, float(rtol))
    if WORLD.rank == 0:
        print(*found)


if __name__ == "__main__":
    main()
