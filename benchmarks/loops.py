"""Hops of a random walk under `spmd` on two workers, beside PETSc on two ranks.

Both time their hops from inside, between two barriers, and take turns. PETSc reuses its
results, and gets the better of two ways to cut the rows: its own, and ours.
"""

from __future__ import annotations

import argparse
import contextlib
import operator
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.products import WORKERS, two_workers
from benchmarks.timing import Times, check, medians, report

WIDTHS = (1, 16, 128)
OURS, CALL, PETSC = "spmd", "whole call", "PETSc"
#: Multiply-adds in a turn, which has from 2 to 200 hops.
_WORK = 3e8


def walk(M: Any) -> sp.csr_array:
    M = abs(sp.csr_array(M, dtype="f8"))
    sums = M.sum(axis=1)
    return sp.csr_array(
        sp.diags_array(1 / np.where(sums, sums, 1)) @ M
    ).sorted_indices()


def _hops(A: Any, columns: int, hops: int) -> tuple[np.ndarray, float]:
    first = np.arange(A.rows.start, A.rows.stop, dtype="f8") % 7
    first = first if columns == 1 else first[:, None] + np.arange(columns)
    A @ (A @ (A @ first))  # as PETSc's first products, these make the buffers
    x, _, start = first, A.allreduce(0), time.perf_counter()
    for _ in range(hops):
        x = A @ x
    A.allreduce(0)
    seconds = A.allreduce((time.perf_counter() - start) / hops, "max")
    return x.reshape(len(x), -1)[:, -1].copy(), seconds


@contextlib.contextmanager
def petsc(
    tools: Path, path: str, columns: int, bounds: list[int]
) -> Iterator[Callable[[int], tuple[float, np.ndarray]]]:
    """New ranks for each walk, since PETSc never frees results that refer to each other."""
    script, address = Path(__file__).with_name("petsc_rank.py"), f"{path}.socket"
    run = [tools / "mpiexec", "-n", WORKERS, tools / "python", script, address, path]
    settings = {"OMP_NUM_THREADS": "1", "PATH": f"{tools}:{os.environ['PATH']}"}
    with Listener(address, backlog=WORKERS) as listener:
        arguments = [str(word) for word in (*run, columns, *bounds)]
        process = subprocess.Popen(arguments, env=os.environ | settings)
        ranks = [listener.accept() for _ in range(WORKERS)]

    def turn(hops: int) -> tuple[float, np.ndarray]:
        for rank in ranks:
            rank.send(hops)
        seconds, parts = zip(*(rank.recv() for rank in ranks), strict=True)
        return seconds[0], np.frombuffer(b"".join(parts))

    try:
        ranks = sorted(ranks, key=lambda rank: rank.recv())
        yield turn
        for rank in ranks:
            rank.send(0)
        process.wait(60)
    finally:
        process.terminate()


def _race(M: Any, A: Any, tools: Path, path: str, columns: int, repeats: int) -> Times:
    n, hops = M.shape[0], int(np.clip(_WORK / M.nnz / max(columns, 4), 2, 200))
    expected = np.arange(n) % 7 + (columns - 1.0)
    for _ in range(hops):
        expected = M @ expected
    ours = np.cumsum([0, *dsp.spmd(_hops, A, columns, 1)[0].chunks[0]]).tolist()
    cuts = [[n * rank // WORKERS for rank in range(WORKERS + 1)], ours]

    def trial(bounds: list[int]) -> float:
        with petsc(tools, path, columns, bounds) as turn:
            return min(turn(hops)[0], turn(hops)[0])

    times: dict[str, list[float]] = {name: [] for name in (OURS, CALL, PETSC)}
    with petsc(tools, path, columns, min(cuts, key=trial)) as turn:
        for _ in range(repeats):
            start = time.perf_counter()
            x, seconds = dsp.spmd(_hops, A, columns, hops)
            times[CALL].append((time.perf_counter() - start) / (hops + 3))
            times[OURS].append(seconds)
            check(OURS, x, expected)
            seconds, x = turn(hops)
            times[PETSC].append(seconds)
            check(PETSC, x, expected)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def overhead(repeats: int) -> Times:
    """Seconds, on a matrix so small that its arithmetic takes none."""
    A = dsp.prepare(walk(sp.random_array((100, 100), density=0.05, rng=0)))
    x = da.ones(100, chunks=A.chunks[:1]).persist()
    contenders = {
        "lazy product": lambda: wait((A @ x).persist()),
        "call of one hop": lambda: dsp.spmd(operator.matmul, A, x),
    }
    medians(contenders, 1)
    return medians(contenders, 5 * repeats) | {"hop": dsp.spmd(_hops, A, 1, 10_000)[1]}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--petsc", type=Path, required=True, help="its environment")
    parser.add_argument("--columns", type=int, nargs="+", default=WIDTHS)
    args, matrices = command.start(parser, scale=17)
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    times: dict[int, dict[str, Times]] = {columns: {} for columns in args.columns}
    tools = args.petsc.absolute() / "bin"
    subprocess.run([tools / "python", "-c", "import petsc4py.PETSc, scipy"], check=True)
    with tempfile.TemporaryDirectory() as folder, two_workers():
        report("Overhead", {"100 rows": overhead(args.repeats)}, [], 3)
        for name, M in matrices.items():
            if M.shape[0] != M.shape[1] or (
                args.matrices and name == f"rmat{args.scale}"
            ):
                continue
            sp.save_npz(path := f"{folder}/walk.npz", M := walk(M), compressed=False)
            A = dsp.prepare(M)
            for columns in args.columns:
                times[columns][name] = _race(M, A, tools, path, columns, args.repeats)
    for columns, rows in times.items():
        report(f"A hop, {columns} columns", rows, [(OURS, PETSC), (CALL, PETSC)], 2)
    ratios = [t[PETSC] / t[OURS] for rows in times.values() for t in rows.values()]
    print(f"\nIn all, {OURS} against {PETSC}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
