"""Kill workers at seeded random moments of products with random options."""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import signal
import time
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from benchmarks.timing import by_scipy, check, operand

WORKERS, PATIENCE = 4, 120
EXCHANGING = ("spmm-run", "spmm-multiply", "spmm-sum")
OPTIONS: dict[str, list[Any]] = {
    "placement": ["auto", "keep", "hsdma"],
    "granularity": ["auto", "coarse", "fine"],
    "stages": ["auto", 1, 2],
    "move": ["auto", "rows", "sums", "both"],
    "steps": ["auto", 1, 2, 5],
}


def exchanging(dask_scheduler: Any) -> bool:
    running = (task for w in dask_scheduler.workers.values() for task in w.processing)
    return any(task.prefix.name in EXCHANGING for task in running)


def trial(client: Client, M: Any, X: np.ndarray, seed: int) -> str:
    """What was done. Raises if the result is wrong or late."""
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in OPTIONS.items()}
    form, transposed = rng.choice(["prepared", "known", "lazy"]), rng.random() < 0.25
    client.wait_for_workers(WORKERS, timeout=PATIENCE)
    pids = sorted(client.run(os.getpid).items())
    A = dsp.from_scipy(M, -(-M.shape[0] // (20 if form == "lazy" else WORKERS)))
    A = {"prepared": dsp.prepare, "lazy": lambda x: x.map_blocks(sp.csr_array)}.get(
        form, lambda x: x
    )(A)
    B = da.from_array(X + seed, chunks=(len(X) // 8, -1))
    with dask.config.set({"distspmm.topology": dsp.Topology(2, WORKERS // 2)}):
        C = dsp.matmul(A.T if transposed else A, B, **options)

    moment, first = rng.random(), rng.randrange(WORKERS)
    victims = (
        [first, first ^ 1] if rng.random() < 0.25 else [first]
    )  # or its whole node
    future = client.compute(C)
    deadline, progress = time.monotonic() + PATIENCE, 0.0
    # Most tasks only load chunks. Half of the kills wait for the last, which exchange rows.
    late = rng.random() < 0.5
    while not future.done() and time.monotonic() < deadline:
        progress = next(
            (r.progress for r in dsp.reports(client)[-1:] if r.name == C.name), 0
        )
        if client.run_on_scheduler(exchanging) if late else progress >= 0.9 * moment:
            break
    time.sleep(0.03 * moment * late)
    when = f"at {progress:.0%}" + ", exchanging" * client.run_on_scheduler(exchanging)
    for victim in victims:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[victim][1], signal.SIGKILL)
    expected = by_scipy(M.T if transposed else M, X + seed)
    check(f"seed {seed}", future.result(PATIENCE), expected)
    dead = {pids[victim][0] for victim in victims}
    while dead & set(client.nthreads()):
        time.sleep(0.01)
    return f"{form}{'.T' * transposed}, {len(victims)} killed {when}, {options}"


def leftovers(dask_worker: Any) -> int:
    """A worker's keys, relayed messages and mapped segments."""
    relayed = dask_worker.plugins["distspmm-exchange"].shared
    maps = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    mapped = sum("memfd:distspmm" in region.path for region in maps)
    return len(dask_worker.data) + len(relayed) + mapped


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    # LocalCluster would otherwise give up on a worker that is killed a second time.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    M = rmat(14)
    X = operand(M.shape[1], 128)
    settings = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with Client(n_workers=WORKERS, threads_per_worker=1, **settings) as client:
        for seed in range(args.first_seed, args.first_seed + args.trials):
            print(f"{seed:>3} right: {trial(client, M, X, seed)}", flush=True)
        client.wait_for_workers(WORKERS, timeout=PATIENCE)
        deadline = time.monotonic() + 30
        while any((left := client.run(leftovers)).values()):
            if time.monotonic() > deadline:
                raise AssertionError(f"buffers are left behind: {left}")
            time.sleep(0.2)
    print(f"{args.trials} results match SciPy. None hung, and no buffer is left.")


if __name__ == "__main__":
    main()
