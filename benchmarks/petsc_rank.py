"""One rank of PETSc for `loops`. It runs under mpiexec, in PETSc's own environment.

Between turns it sleeps on a socket, since a rank that waits in MPI would take a core.
"""

import contextlib
import sys
import time
from multiprocessing.connection import Client

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

WORLD = PETSc.COMM_WORLD


def now():
    WORLD.barrier()
    return time.perf_counter()


def values(x):
    return x.array[:, None] if isinstance(x, PETSc.Vec) else x.getDenseArray()


def walk(path, bounds, columns, hops):
    """The seconds of a first and of a later loop, and the last column of both results.

    The first counts assembling the matrix from this rank's rows, and making the results.
    """
    top, bottom = bounds[WORLD.rank : WORLD.rank + 2]
    rows, size = sp.load_npz(path)[top:bottom], (bottom - top, bounds[-1])
    if columns == 1:
        start = PETSc.Vec().createMPI(size)
    else:
        start = PETSc.Mat().createDense((size, (PETSc.DECIDE, columns))).setUp()
        start.assemble()
    # As `walks.first_rows`.
    np.add(np.arange(top, bottom)[:, None] % 7, np.arange(columns), out=values(start))

    began = now()
    A = PETSc.Mat().createAIJ((size, size), csr=(rows.indptr, rows.indices, rows.data))
    if columns == 1:
        (x, y), multiply = A.createVecs(), A.mult
        multiply(start, y)
        multiply(y, x)
    else:
        # Only a matrix that a product has made can be reused as a product's result.
        y, multiply = A.matMult(start), A.matMult
        x = A.matMult(y)

    def hop(count):
        nonlocal x, y
        for _ in range(count):
            multiply(x, y)
            x, y = y, x

    hop(hops - 2)
    first, first_column = now() - began, values(x)[:, -1].tobytes()

    values(x)[:] = values(start)
    began = now()
    hop(hops)
    later, later_column = now() - began, values(x)[:, -1].tobytes()

    # Each result refers to its operand, and PETSc never frees two that form a cycle.
    multiply(start, x)
    for each in (y, x, start, A):
        each.destroy()
    return (first, later), (first_column, later_column)


def main():
    with Client(sys.argv[1]) as parent, contextlib.suppress(EOFError):
        parent.send(WORLD.rank)
        while True:
            parent.send(walk(*parent.recv()))


if __name__ == "__main__":
    main()
