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
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from benchmarks.timing import by_scipy, check, operand

WORKERS, PATIENCE = 4, 120
OPTIONS: dict[str, list[Any]] = {
    "placement": ["auto", "keep", "hsdma"],
    "granularity": ["auto", "coarse", "fine"],
    "stages": ["auto", 1, 2],
    "move": ["auto", "rows", "sums", "both"],
    "steps": ["auto", 1, 2, 5],
}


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
    while progress < 0.9 * moment and not future.done() and time.monotonic() < deadline:
        progress = next(
            (r.progress for r in dsp.reports(client)[-1:] if r.name == C.name), 0
        )
    for victim in victims:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[victim][1], signal.SIGKILL)
    expected = by_scipy(M.T if transposed else M, X + seed)
    check(f"seed {seed}", future.result(PATIENCE), expected)
    dead = {pids[victim][0] for victim in victims}
    while dead & set(client.nthreads()):
        time.sleep(0.01)
    return (
        f"{form}{'.T' * transposed}, {len(victims)} killed at {progress:.0%}, {options}"
    )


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
    print(f"{args.trials} results match SciPy, and none hung.")


if __name__ == "__main__":
    main()
