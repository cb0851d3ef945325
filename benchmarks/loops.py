"""Hops of a random walk in plain Dask and under `spmd`, beside PETSc on two ranks.

Our calls are timed whole, from building ``x = A @ x`` until its result is persisted. A
later call is compared with PETSc's hops alone, on a matrix and results that it reuses.

Both sides' first calls start with each process holding its rows as SciPy's CSR. Ours
counts `prepare` and the first loop, which sets the matrix up. PETSc's counts assembling
its matrix, allocating its results, and the hops. Neither counts making the first ``x``,
or starting processes and loading code. PETSc gets the better of two ways to cut the
rows: its own, and ours.

With ``--nodes 2`` each worker and rank is in a network namespace of its own, and those
are joined at 1 Gbit/s.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket
from typing import Any

import numpy as np
import scipy.sparse as sp
from distributed import get_client

import dask_distspmm as dsp
from benchmarks import bed, walks
from benchmarks.matrices import banded, walk
from benchmarks.products import WORKERS, row_chunks
from benchmarks.timing import Times, check, rounded, speedup, table
from benchmarks.walks import Walk

LATER, SPMD, PETSC = "Our later call", "Under `spmd`", "PETSc's hops"
PREPARE, FIRST, PETSC_FIRST = "`prepare`", "Our first call", "PETSc's first"
BOTH = "`prepare` and the first call"
#: Each summary row's title, our time, and PETSc's.
RATIOS = [
    ("A later call", LATER, PETSC),
    ("A later call of `spmd`", SPMD, PETSC),
    (BOTH, BOTH, PETSC_FIRST),
    ("The first call without `prepare`", FIRST, PETSC_FIRST),
]
#: MPICH would otherwise pass rows between namespaces in shared memory.
_ACROSS_NODES = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "uplink",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "uplink",
}
#: PETSc's ranks count as stuck after so many seconds, and one more for each `_SLOWEST`
#: multiply-adds of the loop. They are started at most `_STARTS` times for one loop.
_PATIENCE, _SLOWEST, _STARTS = 20, 1e7, 5


class Petsc:
    """Two ranks of petsc_rank.py.

    Over TCP their first product now and then never ends, and then new ranks are started.
    """

    def __init__(self, programs: Path, folder: Path, network: bed.Bed | None) -> None:
        self.programs, self.folder, self.network = programs, folder, network
        self.ranks: list[Connection] = []
        self.running = contextlib.ExitStack()

    def close(self) -> None:
        self.ranks = []
        self.running.close()

    def times(self, M: Any, middle: int, loop: Walk) -> Times:
        """Of a first and a later loop, if the second rank's rows start at ``middle``."""
        for _ in range(_STARTS):
            try:
                if not self.ranks:
                    self._start()
                seconds, columns = self._run(M, middle, loop.columns, loop.hops)
            except TimeoutError:
                print("PETSc's ranks are stuck, so new ones start", file=sys.stderr)
                self.close()
            else:
                for column in columns:
                    check("PETSc", column, loop.expected)
                return dict(zip((PETSC_FIRST, PETSC), seconds, strict=True))
        raise TimeoutError(f"PETSc's ranks got stuck {_STARTS} times in a row")

    def _start(self) -> None:
        """Start the ranks, and warm them up on a small matrix, as our workers are."""
        (address := self.folder / "socket").unlink(missing_ok=True)
        script = Path(__file__).with_name("petsc_rank.py")
        rank = [self.programs / "python", script, address]
        run = ["-n", WORKERS, *rank]
        path = f"{self.programs}:{os.environ['PATH']}"
        settings = {"OMP_NUM_THREADS": "1", "PATH": path}
        if self.network:
            first, second = (
                ["-n", 1, *node, *bed.OWN_DEVICES, *rank] for node in self.network.on
            )
            run, settings = [*first, ":", *second], settings | _ACROSS_NODES
        with socket(AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen(WORKERS)
            listener.settimeout(_PATIENCE)
            words = [str(word) for word in (self.programs / "mpiexec", *run)]
            # A rank ends when its connection is closed, and a stuck one is terminated.
            process = subprocess.Popen(words, env=os.environ | settings)
            self.running.callback(_stop, process)
            for _ in range(WORKERS):
                connection = Connection(listener.accept()[0].detach())
                self.ranks.append(self.running.enter_context(connection))
        self.ranks.sort(key=lambda rank: _answer(rank, _PATIENCE))
        for columns in (1, 2):
            self._run(walk(banded(20_000)), 10_000, columns, 4)

    def _run(self, M: Any, middle: int, columns: int, hops: int) -> tuple[Any, Any]:
        """The seconds of both loops, and the last column of both results."""
        sp.save_npz(path := self.folder / "walk.npz", M, compressed=False)
        for rank in self.ranks:
            rank.send((str(path), [0, middle, M.shape[0]], columns, hops))
        patience = _PATIENCE + M.nnz * columns * hops / _SLOWEST
        seconds, parts = zip(*(_answer(r, patience) for r in self.ranks), strict=True)
        return seconds[0], [
            np.frombuffer(b"".join(x)) for x in zip(*parts, strict=True)
        ]


def _answer(rank: Connection, seconds: float) -> Any:
    if not rank.poll(seconds):
        raise TimeoutError
    return rank.recv()


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(3)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()


def _second_ranks_start(A: Any) -> int:
    return A.allreduce(A.rows.start, "max")


def _ours(loop: Walk) -> tuple[Times, int, str]:
    """Our times on a newly prepared matrix, where we cut its rows, and our choices."""
    start = time.perf_counter()
    loop = loop._replace(A=dsp.prepare(loop.A))
    times = {PREPARE: time.perf_counter() - start, FIRST: loop.seconds()}
    times |= {BOTH: times[PREPARE] + times[FIRST], LATER: loop.seconds()}
    loop.seconds_under_spmd()  # which may need a set-up of its own
    times[SPMD] = loop.seconds_under_spmd()
    return times, int(dsp.spmd(_second_ranks_start, loop.A)), loop.choices()


def _medians(rounds: list[Times]) -> Times:
    return {name: statistics.median(r[name] for r in rounds) for name in rounds[0]}


def _race(M: Any, loop: Walk, petsc: Petsc, repeats: int) -> tuple[Times, str]:
    """Median seconds and our choices. ``loop.A`` is not prepared. The sides take turns."""
    ours, by_cut = [], defaultdict(list)
    for _ in range(repeats):
        times, middle, choices = _ours(loop)
        ours.append(times)
        for cut in {M.shape[0] // 2, middle}:
            by_cut[cut].append(petsc.times(M, cut, loop))
    cuts = [_medians(rounds) for rounds in by_cut.values()]
    best = {name: min(times[name] for times in cuts) for name in cuts[0]}
    return _medians(ours) | best, choices


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--petsc", type=Path, required=True, help="its environment")
    args, matrices = walks.arguments(parser)
    programs = args.petsc.absolute() / "bin"
    probe = [programs / "python", "-c", "import petsc4py.PETSc, scipy"]
    subprocess.run(probe, check=True)
    shown, rows = (LATER, SPMD, PETSC, PREPARE, FIRST, PETSC_FIRST), []
    times: dict[int, list[Times]] = {columns: [] for columns in args.columns}
    with (
        tempfile.TemporaryDirectory() as folder,
        walks.cluster(args.nodes) as network,
        contextlib.closing(Petsc(programs, Path(folder), network)) as petsc,
    ):
        small = walk(banded(20_000))
        for columns in args.columns:  # to import and compile
            Walk.of(small, dsp.prepare(small), columns).seconds()
        for name, M in matrices.items():
            stored = row_chunks(M := walk(M), WORKERS, sp.csr_array, get_client())
            for columns in args.columns:
                loop = Walk.of(M, stored, columns)
                found, choices = _race(M, loop, petsc, args.repeats)
                times[columns].append(found)
                cells = [rounded(1e3 * found[who]) for who in shown]
                rows.append([name, columns, loop.hops, *cells])
                print(*rows[-1], choices, file=sys.stderr)
    where = "one node" if args.nodes == 1 else "two nodes"
    table([f"On {where}, ms", "Columns", "Hops", *shown], rows)
    groups = {f"{n} column{'s' * (n > 1)}": each for n, each in times.items()}
    groups["All"] = [found for each in times.values() for found in each]
    table(
        [f"Against PETSc on {where}", *groups],
        [
            [title, *(speedup(each, *pair) for each in groups.values())]
            for title, *pair in RATIOS
        ],
    )


if __name__ == "__main__":
    main()
