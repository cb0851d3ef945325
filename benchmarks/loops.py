"""Hops of a random walk under `spmd` on two workers, beside PETSc on two ranks.

Both time their hops from inside, between two barriers, and take turns. PETSc reuses its
results, and gets the better of two ways to cut the rows: its own, and ours.
"""

from __future__ import annotations

import argparse
import contextlib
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
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.products import WORKERS, two_workers
from benchmarks.timing import Times, check, report

WIDTHS = (1, 16, 128)
OURS, CALL, PETSC = "spmd", "whole call", "PETSc"
#: Multiply-adds in a turn, which has from 2 to 200 hops.
_WORK = 3e8
Ask = Callable[..., list[Any]]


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
    seconds = (time.perf_counter() - start) / hops
    return x.reshape(len(x), -1)[:, -1].copy(), seconds


@contextlib.contextmanager
def petsc(environment: Path, folder: str) -> Iterator[Ask]:
    """Gives a function that sends a request to all ranks, and returns their answers."""
    tools, address = environment.absolute() / "bin", f"{folder}/ranks"
    script = Path(__file__).with_name("petsc_rank.py")
    run = [tools / "mpiexec", "-n", str(WORKERS), tools / "python", script, address]
    if subprocess.run(
        [tools / "python", "-c", "import petsc4py.PETSc, scipy"]
    ).returncode:
        raise SystemExit(f"{environment} has no working petsc4py and SciPy")
    settings = {"OMP_NUM_THREADS": "1", "PATH": f"{tools}:{os.environ['PATH']}"}
    with Listener(address, backlog=WORKERS) as listener:
        process = subprocess.Popen(run, env=os.environ | settings)
        ranks = [listener.accept() for _ in range(WORKERS)]
    ranks.sort(key=lambda rank: rank.recv())

    def ask(*request: Any) -> list[Any]:
        for rank in ranks:
            rank.send(request)
        return [rank.recv() for rank in ranks if request]

    try:
        yield ask
        ask()
        process.wait(30)
    finally:
        process.terminate()


def _race(M: Any, A: Any, path: str, columns: int, ask: Ask, repeats: int) -> Times:
    n, hops = M.shape[0], int(np.clip(_WORK / M.nnz / max(columns, 4), 2, 200))
    expected = np.arange(n) % 7 + (columns - 1.0)
    for _ in range(hops):
        expected = M @ expected
    ours = np.cumsum([0, *dsp.spmd(_hops, A, columns, 1)[0].chunks[0]]).tolist()
    cuts = [[n * rank // WORKERS for rank in range(WORKERS + 1)], ours]

    def petsc_turn() -> float:
        answers = ask("turn", hops)
        check(PETSC, np.frombuffer(b"".join(x for _, x in answers)), expected)
        return answers[0][0]

    def trial(bounds: list[int]) -> float:
        ask("load", path, bounds, columns)
        return min(petsc_turn(), petsc_turn())

    ask("load", path, min(cuts, key=trial), columns)
    times: dict[str, list[float]] = {name: [] for name in (OURS, CALL, PETSC)}
    for _ in range(repeats):
        start = time.perf_counter()
        x, seconds = dsp.spmd(_hops, A, columns, hops)
        times[CALL].append((time.perf_counter() - start) / (hops + 3))
        times[OURS].append(seconds)
        check(OURS, x, expected)
        times[PETSC].append(petsc_turn())
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--petsc", type=Path, required=True, help="its environment")
    parser.add_argument("--columns", type=int, nargs="+", default=WIDTHS)
    args, matrices = command.start(parser, scale=17)
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    times: dict[int, dict[str, Times]] = {columns: {} for columns in args.columns}
    with (
        tempfile.TemporaryDirectory() as folder,
        petsc(args.petsc, folder) as ask,
        two_workers(),
    ):
        for name, M in matrices.items():
            if M.shape[0] != M.shape[1] or (
                args.matrices and name == f"rmat{args.scale}"
            ):
                continue
            sp.save_npz(path := f"{folder}/walk.npz", M := walk(M), compressed=False)
            A = dsp.prepare(M)
            for columns in args.columns:
                times[columns][name] = _race(M, A, path, columns, ask, args.repeats)
    for columns, rows in times.items():
        report(f"A hop, {columns} columns", rows, [(OURS, PETSC), (CALL, PETSC)], 2)
    ratios = [t[PETSC] / t[OURS] for rows in times.values() for t in rows.values()]
    print(f"\nIn all, {OURS} against {PETSC}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
