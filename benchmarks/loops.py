"""Hops of a random walk in plain Dask and under `spmd`, beside PETSc on two ranks.

Plain Dask is timed from building ``x = A @ x`` until its result is persisted, and `spmd`
as a whole call, each over its hops. Shown too are plain Dask's first call, which sets
things up, and `spmd`'s hops alone. PETSc times only its hops, reuses its results, and
gets the better of two ways to cut the rows: its own, and ours. They take turns. With
``--nodes 2`` each worker and rank is in a network namespace of its own, and those are
joined at 1 Gbit/s.
"""

from __future__ import annotations

import argparse
import contextlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from benchmarks import bed, walks
from benchmarks.products import WORKERS
from benchmarks.timing import Times, check, medians, report
from benchmarks.walks import CALL, PLAIN, Turn, first_rows, walk

FIRST, HOPS, PETSC = "first call", "its hops", "PETSc"
#: MPICH would otherwise pass rows between namespaces in shared memory.
_ACROSS_NODES = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "uplink",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "uplink",
}
#: Seconds for PETSc's ranks to set up, and how often they are given so long.
_PATIENCE, _STARTS = 45, 5
#: Of the hops: the seconds for one, and the result's last column.
PetscTurn = Callable[[int], tuple[float, np.ndarray]]


class Tools(NamedTuple):
    #: Of PETSc's programs.
    folder: Path
    network: bed.Bed | None


def _hops(A: Any, columns: int, hops: int) -> tuple[np.ndarray, float]:
    first = first_rows(A.rows.start, A.rows.stop, columns)
    A @ (A @ (A @ first))  # as PETSc's first products, these make the buffers
    x, _, start = first, A.allreduce(0), time.perf_counter()
    for _ in range(hops):
        x = A @ x
    A.allreduce(0)
    seconds = A.allreduce((time.perf_counter() - start) / hops, "max")
    return x.reshape(len(x), -1)[:, -1].copy(), seconds


@contextlib.contextmanager
def petsc(*how: Any) -> Iterator[PetscTurn]:
    """Over TCP, their first product now and then never ends. Then others are started."""
    with contextlib.ExitStack() as stack:
        for _ in range(_STARTS):
            with contextlib.suppress(TimeoutError):
                turn = stack.enter_context(_ranks(*how))
                break
        else:
            raise TimeoutError(f"PETSc's ranks got stuck {_STARTS} times in a row")
        yield turn


@contextlib.contextmanager
def _ranks(
    tools: Tools, path: str, columns: int, bounds: list[int]
) -> Iterator[PetscTurn]:
    """New ranks for each walk, since PETSc never frees results that refer to each other."""
    script, address = Path(__file__).with_name("petsc_rank.py"), f"{path}.socket"
    folder, network = tools
    rank = [folder / "python", script, address, path, columns, *bounds]
    run = ["-n", WORKERS, *rank]
    settings = {"OMP_NUM_THREADS": "1", "PATH": f"{folder}:{os.environ['PATH']}"}
    if network:
        first, second = (
            ["-n", 1, *node, *bed.OWN_DEVICES, *rank] for node in network.on
        )
        run, settings = [*first, ":", *second], settings | _ACROSS_NODES
    with Listener(address, backlog=WORKERS) as listener:
        arguments = [str(word) for word in (folder / "mpiexec", *run)]
        process = subprocess.Popen(arguments, env=os.environ | settings)
        with futures.ThreadPoolExecutor(1) as pool:
            joined = pool.submit(lambda: [listener.accept() for _ in range(WORKERS)])
            while not futures.wait([joined], 0.1).done:
                if process.poll() is not None:
                    print(
                        "PETSc's ranks ended before they had started", file=sys.stderr
                    )
                    os._exit(1)  # since that thread would wait for ever
        ranks = joined.result()

    def turn(hops: int) -> tuple[float, np.ndarray]:
        for rank in ranks:
            rank.send(hops)
        seconds, parts = zip(*(rank.recv() for rank in ranks), strict=True)
        return seconds[0], np.frombuffer(b"".join(parts))

    try:
        if not all(rank.poll(_PATIENCE) for rank in ranks):
            raise TimeoutError
        ranks = sorted(ranks, key=lambda rank: rank.recv())
        yield turn
        for rank in ranks:
            rank.send(0)
        process.wait(60)
    finally:
        process.terminate()
        process.wait()


def _race(ours: Turn, tools: Tools, path: str, repeats: int) -> Times:
    A, columns, hops, expected = ours
    times: dict[str, list[float]] = {n: [] for n in (FIRST, PLAIN, CALL, HOPS, PETSC)}
    times[FIRST].append(ours.seconds())  # before spmd can set anything up for it
    own = np.cumsum([0, *dsp.spmd(_hops, A, columns, 1)[0].chunks[0]]).tolist()
    cuts = [[A.shape[0] * rank // WORKERS for rank in range(WORKERS + 1)], own]

    def trial(bounds: list[int]) -> float:
        with petsc(tools, path, columns, bounds) as turn:
            return min(turn(hops)[0], turn(hops)[0])

    with petsc(tools, path, columns, min(cuts, key=trial)) as turn:
        for _ in range(repeats):
            times[PLAIN].append(ours.seconds())
            start = time.perf_counter()
            x, seconds = dsp.spmd(_hops, A, columns, hops)
            times[CALL].append((time.perf_counter() - start) / (hops + 3))
            times[HOPS].append(seconds)
            check(HOPS, x, expected)
            seconds, x = turn(hops)
            times[PETSC].append(seconds)
            check(PETSC, x, expected)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def overhead(repeats: int) -> Times:
    """Seconds, on a matrix so small that its arithmetic takes none."""
    A = dsp.prepare(walk(sp.random_array((100, 100), density=0.05, rng=0)))
    x = da.ones(100, chunks=A.chunks[:1]).persist()
    contenders = {
        "b + 1": lambda: wait((x + 1).persist()),
        "lazy product": lambda: wait((A @ x).persist()),
        "call of one hop": lambda: wait(dsp.spmd(operator.matmul, A, x)),
    }
    medians(contenders, 1)
    return medians(contenders, 5 * repeats) | {"hop": dsp.spmd(_hops, A, 1, 10_000)[1]}


def _summarize(times: dict[int, dict[str, Times]], nodes: int) -> None:
    print()
    for ours in (CALL, PLAIN):
        ratios = [t[PETSC] / t[ours] for rows in times.values() for t in rows.values()]
        mean = statistics.geometric_mean(ratios)
        print(f"In all, on {nodes} node(s), {ours} against {PETSC}: {mean:.2f}x")
    for columns, rows in times.items():
        if columns > 1:
            ratio, name = min((t[PETSC] / t[PLAIN], name) for name, t in rows.items())
            print(f"  its lowest at {columns} columns: {ratio:.2f}x, on {name}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--petsc", type=Path, required=True, help="its environment")
    args, matrices = walks.arguments(parser)
    times: dict[int, dict[str, Times]] = {columns: {} for columns in args.columns}
    choices: dict[int, dict[str, str]] = {columns: {} for columns in args.columns}
    programs = args.petsc.absolute() / "bin"
    probe = [programs / "python", "-c", "import petsc4py.PETSc, scipy"]
    subprocess.run(probe, check=True)
    with tempfile.TemporaryDirectory() as folder, walks.cluster(args.nodes) as network:
        tools = Tools(programs, network)
        times_b_plus_1 = [("b + 1", "call of one hop")]
        report("Overhead", {"100 rows": overhead(args.repeats)}, times_b_plus_1, 3)
        for name, M in matrices.items():
            sp.save_npz(path := f"{folder}/walk.npz", M := walk(M), compressed=False)
            A = dsp.prepare(M)
            for columns in args.columns:
                turn = Turn.of(M, A, columns)
                times[columns][name] = _race(turn, tools, path, args.repeats)
                choices[columns][name] = turn.choices()
                row = {k: f"{1e3 * x:.2f}" for k, x in times[columns][name].items()}
                print(f"{name}, {columns} columns, ms: {row}", file=sys.stderr)
    ratios = [(ours, PETSC) for ours in (PLAIN, CALL, HOPS)]
    for columns, rows in times.items():
        report(f"A hop, {columns} columns", rows, ratios, 2, choices[columns])
    _summarize(times, args.nodes)


if __name__ == "__main__":
    main()
