"""One rank of PETSc for `loops`. It runs under mpiexec, in PETSc's own environment.

Between turns it sleeps on a socket, since a rank that waits in MPI would take a core.
"""

import sys
import time
from multiprocessing.connection import Client

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

WORLD = PETSc.COMM_WORLD


class Walk:
    def __init__(self, path, bounds, columns):
        start, stop = bounds[WORLD.rank : WORLD.rank + 2]
        rows, size = sp.load_npz(path)[start:stop], (stop - start, bounds[-1])
        csr = (rows.indptr, rows.indices, rows.data)
        self.A = A = PETSc.Mat().createAIJ((size, size), csr=csr)
        self.first = np.arange(start, stop)[:, None] % 7, np.arange(columns)
        if columns == 1:
            (self.x, self.y), self.multiply = A.createVecs(), A.mult
        else:
            self.x = PETSc.Mat().createDense((size, (PETSc.DECIDE, columns))).setUp()
            self.x.assemble()
            self.y, self.multiply = A.matMult(self.x), A.matMult
            # Both become results of a product, so that either can be reused as one.
            self.x.destroy()
            self.x = A.matMult(self.y)

    def values(self):
        is_vector = isinstance(self.x, PETSc.Vec)
        return self.x.array[:, None] if is_vector else self.x.getDenseArray()

    def turn(self, hops):
        """Seconds for a hop, and the last column after all of them."""
        np.add(*self.first, out=self.values())
        WORLD.barrier()
        start = time.perf_counter()
        for _ in range(hops):
            self.multiply(self.x, self.y)
            self.x, self.y = self.y, self.x
        WORLD.barrier()
        return (time.perf_counter() - start) / hops, self.values()[:, -1].tobytes()


def main():
    address, path, columns, *bounds = sys.argv[1:]
    with Client(address) as parent:
        walk = Walk(path, [int(bound) for bound in bounds], int(columns))
        parent.send(WORLD.rank)
        while hops := parent.recv():
            parent.send(walk.turn(hops))


if __name__ == "__main__":
    main()
