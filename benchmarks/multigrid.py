"""`cg` with multigrid on two workers, beside PETSc's CG with GAMG on two ranks.

The systems are a five-point Poisson grid, and the Laplacian of each matrix's graph with one
vertex grounded. Both sides stop at a residual of 1e-8, and take turns. A first solve starts
with each process holding its rows as SciPy's CSR. It counts `prepare` on our side, assembly
on PETSc's, and all the set-up of both.
"""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import get_client

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.matrices import graph
from benchmarks.products import WORKERS, row_chunks, two_workers
from benchmarks.timing import Times, in_memory, operand, side_by_side

FIRST, SECOND = "Our first solve", "Our second solve"
PETSC_FIRST, PETSC_SECOND = "PETSc's first solve", "PETSc's second solve"
RTOL = 1e-8


def poisson(side: int) -> Any:
    line = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line, "csr")


def grounded_laplacian(M: Any) -> Any:
    """One vertex of each component is grounded, so that it is definite."""
    G = graph(M)
    degrees, labels = G.sum(axis=1), sp.csgraph.connected_components(G)[1]
    degrees[np.unique(labels, return_index=True)[1]] += 1
    return sp.csr_array(sp.diags_array(degrees) - G)


def ours(M: Any, b: np.ndarray) -> Times:
    stored = row_chunks(M, WORKERS, sp.csr_array, get_client())
    start = time.perf_counter()
    A = dsp.prepare(stored)
    times = {FIRST: time.perf_counter() - start, SECOND: 0.0}
    held = in_memory(da.from_array(b, A.chunks[:1]))
    for name in FIRST, SECOND:
        start = time.perf_counter()
        x = dsp.cg(A, held, rtol=RTOL, preconditioner="amg")
        times[name] += time.perf_counter() - start
        residual = np.linalg.norm(b - M @ x.compute()) / np.linalg.norm(b)
        np.testing.assert_array_less(residual, 1.1 * RTOL)
    return times


def petsc(programs: Path, *files: str) -> tuple[Times, str]:
    script = Path(__file__).with_name("petsc_solve.py")
    rank = [programs / "python", script, *files, RTOL]
    words = [programs / "mpiexec", "-n", WORKERS, *rank]
    path = {"PATH": f"{programs}:{os.environ['PATH']}"}
    output = subprocess.check_output([*map(str, words)], env=os.environ | path)
    first, second, iterations, residual = map(float, output.split())
    # PETSc stops by its recurrence's residual, which rounding may leave below the true one.
    np.testing.assert_array_less(residual, 100 * RTOL)
    note = f"PETSc: {iterations:.0f} iterations, to {residual:.1e}"
    return {PETSC_FIRST: first, PETSC_SECOND: second}, note


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.multigrid", description=__doc__
    )
    parser.add_argument("--petsc", type=Path, required=True, help="its environment")
    parser.add_argument("--side", type=int, default=1000, help="of the Poisson grid")
    args, matrices = command.start(parser, scale=8, repeats=3)
    systems = {f"poisson{args.side}": poisson(args.side)} | {
        name: grounded_laplacian(M)
        for name, M in matrices.items()
        if name.startswith("road") or name in args.only
    }
    times, notes, programs = {}, {}, args.petsc.absolute() / "bin"
    with (
        dask.config.set({"distspmm.progress": False}),
        two_workers(),
        tempfile.TemporaryDirectory() as folder,
    ):
        ours(poisson(300), operand(90_000, 1, "f8")[:, 0])  # to compile and import
        for name, M in systems.items():
            b, turns = operand(M.shape[0], 1, "f8")[:, 0] - 0.5, defaultdict(list)
            sp.save_npz(matrix := f"{folder}/A.npz", M, compressed=False)
            np.save(side := f"{folder}/b.npy", b := b - b.mean())
            for _ in range(args.repeats):
                theirs, notes[name] = petsc(programs, matrix, side)
                for who, seconds in (ours(M, b) | theirs).items():
                    turns[who].append(seconds)
            times[name] = {who: statistics.median(x) for who, x in turns.items()}
    peers = {FIRST: PETSC_FIRST, SECOND: PETSC_SECOND}
    side_by_side("Multigrid", times, peers, "Against PETSc's")
    print(*(f"- {name}, {note}" for name, note in notes.items()), sep="\n")


if __name__ == "__main__":
    main()
