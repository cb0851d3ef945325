"""Kill workers at seeded random moments of products, loops, chains and updates."""

from __future__ import annotations

import argparse
import contextlib
import functools
import operator
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from benchmarks.timing import by_scipy, check, operand
from dask_distspmm.comm.pull import PullServer

WORKERS, PATIENCE, HOPS = 4, 120, 30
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


class Killer:
    """Kills one random worker, or both workers of its node."""

    def __init__(self, client: Client, rng: random.Random) -> None:
        client.wait_for_workers(WORKERS, timeout=PATIENCE)
        pids, first = sorted(client.run(os.getpid).items()), rng.randrange(WORKERS)
        numbers = [first, first ^ 1] if rng.random() < 0.25 else [first]
        self.client, self.victims = client, dict(pids[n] for n in numbers)

    def kill(self) -> None:
        for pid in self.victims.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def wait(self) -> None:
        while self.victims.keys() & self.client.nthreads():
            time.sleep(0.01)

    def during(self, work: Callable[[], Any], delay: float) -> tuple[Any, str]:
        """What ``work`` gives, and whether the kill came before it had ended."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        when = "after" if wait([future], delay).done else "during"
        self.kill()
        return future.result(PATIENCE), when


def product(killer: Killer, M: Any, X: np.ndarray, rng: random.Random) -> str:
    client = killer.client
    options = {name: rng.choice(values) for name, values in OPTIONS.items()}
    form, transposed = rng.choice(["prepared", "known", "lazy"]), rng.random() < 0.25
    A = dsp.from_scipy(M, -(-M.shape[0] // (20 if form == "lazy" else WORKERS)))
    A = {"prepared": dsp.prepare, "lazy": lambda x: x.map_blocks(sp.csr_array)}.get(
        form, lambda x: x
    )(A)
    B = da.from_array(X, chunks=(len(X) // 8, -1))
    with dask.config.set({"distspmm.topology": dsp.Topology(2, WORKERS // 2)}):
        C = dsp.matmul(A.T if transposed else A, B, **options)

    moment, future = rng.random(), client.compute(C)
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
    killer.kill()
    check("the product", future.result(PATIENCE), by_scipy(M.T if transposed else M, X))
    return f"{when} of a product, {form}{'.T' * transposed}, {options}"


def _walk(A: Any, X: np.ndarray, is_seeded: bool) -> tuple[Any, Any, float]:
    X += np.random.default_rng(A.rank if is_seeded else None).random(X.shape, X.dtype)
    for _ in range(HOPS):
        Y = A @ X
        time.sleep(0.01)
    return X, Y, A.allreduce(X.sum(dtype="f8"))


def loop(killer: Killer, M: Any, X: np.ndarray, rng: random.Random) -> str:
    """A loop's results must all come from one run. Unseeded, a rerun may be refused."""
    is_seeded, nodes = rng.random() < 0.7, rng.choice([1, 2])
    A, B = dsp.prepare(M), da.from_array(X[:, :8], chunks=(len(X) // 8, -1))
    with dask.config.set({"distspmm.topology": dsp.Topology(nodes, WORKERS // nodes)}):
        call = functools.partial(dsp.spmd, _walk, A, B, is_seeded)
        delay = PATIENCE if rng.random() < 0.3 else rng.random()
        (start, end, total), when = killer.during(call, delay)
    what = f"{when} a loop on {nodes} node(s), {'seeded' if is_seeded else 'unseeded'}"
    try:
        start, end = (killer.client.compute(x).result(PATIENCE) for x in (start, end))
    except RuntimeError as error:
        if is_seeded or "other values when it ran again" not in str(error):
            raise
        error.__traceback__ = None  # the client keeps it, and so this frame's arrays
        return f"{what}: refused"
    check("the loop", end, by_scipy(M, start))
    np.testing.assert_allclose(start.sum(dtype="f8"), total, rtol=1e-12)
    return what


def chain(killer: Killer, M: Any, X: np.ndarray, rng: random.Random) -> str:
    """A fused chain with an intermediate result. The kill may come in its set-up."""
    options = rng.choice([{}, {"copies": 2}, {"order": "metis"}, {"order": "keep"}])
    settings = {"topology": dsp.Topology(2, WORKERS // 2), "fuse": True, **options}
    A, X, hops = dsp.prepare(M), X[:, :8].astype("f8"), 5 * HOPS

    def iterated(A: Any, x: Any) -> list[Any]:
        found = []
        for _ in range(hops):
            x = abs(A @ x)
            found.append(x := x / x.max(axis=0))
        return [found[hops // 2], x]

    with dask.config.set({f"distspmm.{name}": x for name, x in settings.items()}):
        lazy = iterated(A, da.from_array(X, chunks=(len(X) // 8, -1)))

    def run() -> Any:
        distributed.wait(persisted := dask.persist(*lazy))
        return persisted

    results, when = killer.during(run, PATIENCE if rng.random() < 0.3 else rng.random())
    for result, expected in zip(results, iterated(M, X), strict=True):
        check("the chain", killer.client.compute(result).result(PATIENCE), expected)
    return f"{when} a chain, {options}"


def updates(killer: Killer, M: Any, X: np.ndarray, rng: random.Random) -> str:
    """Some deltas crowd a few rows, so that A is cut again. Some deltas are lazy."""
    deltas, draw = [], np.random.default_rng(rng.getrandbits(32))
    for _ in range(count := rng.choice([3, 12, 30])):
        size, rows = (20_000, 1000) if rng.random() < 0.1 else (50, M.shape[0])
        places = [draw.integers(length, size=size) for length in (rows, M.shape[1])]
        deltas.append(sp.csr_array((np.ones(size, M.dtype), places), M.shape))
    given = [dsp.from_scipy(x) if rng.random() < 0.2 else x for x in deltas]
    call = functools.partial(functools.reduce, dsp.update, given, dsp.prepare(M))
    delay = PATIENCE if rng.random() < 0.3 else rng.random() * 0.05 * count
    A, when = killer.during(call, delay)
    expected = functools.reduce(operator.add, deltas, M)
    found = killer.client.compute([A, A @ X[:, :8]])
    if (found[0].result(PATIENCE) != expected).nnz:
        raise AssertionError("the updated matrix differs from SciPy's")
    check("its product", found[1].result(PATIENCE), by_scipy(expected, X[:, :8]))
    return f"{when} {count} updates"


def trial(client: Client, M: Any, X: np.ndarray, seed: int) -> str:
    """Run one trial and describe it. Raises if the result is wrong or late."""
    killer = Killer(client, rng := random.Random(seed))
    done = (product, loop, product, updates, chain)[seed % 5](killer, M, X + seed, rng)
    killer.wait()
    return f"{len(killer.victims)} killed {done}"


def leftovers(dask_worker: Any) -> int:
    """The number of a worker's keys, relayed messages and mapped segments."""
    relayed = PullServer.running[dask_worker].shared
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
    dask.config.set(
        {"distributed.scheduler.validate": True, "distspmm.progress": False}
    )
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
    print(f"{args.trials} of {args.trials} right. None hung, and no buffer is left.")


if __name__ == "__main__":
    main()
