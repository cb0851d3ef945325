"""The host's time for a hop on GPUs: make bench-gpu-host. It needs no GPU.

Ranks run on the tests' stand-in for CuPy. After one real hop, which is checked, launches
do nothing, so what is left is the CPU time of our own code, of the barrier and of the
stand-in's Python. The driver's time for each call is not in it, so the calls are counted.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy._streams
import dask
import numpy as np
from distributed import Client, LocalCluster

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.matrices import rmat
from benchmarks.timing import by_scipy, check, operand
from dask_distspmm.runtime.spmd.share import context_of

HOPS, ROUNDS, GOAL_SECONDS = 500, 7, 0.3e-3


class HostCost(NamedTuple):
    """What a hop costs the host. Each figure is the greatest over the ranks."""

    #: The CPU time of the whole worker process, as the median of some rounds.
    seconds: float
    #: Launches, events and copies.
    calls: float
    waits: float
    sent_bytes: float


def _hops(A: Any, X: Any) -> tuple[Any, list[float]]:
    device, comm = cupy._streams, context_of(A).comm

    def counts() -> np.ndarray:
        waits = len(device.waits) - device.waits.count("device")  # not the sweeper's
        return np.array([device.calls.total(), waits, comm.sent.total()])

    result, seconds = A @ X, []
    A.allreduce(result.sum())
    device.settings.idle, before = True, counts()
    try:
        for _ in range(ROUNDS):
            start = time.process_time()
            for _ in range(HOPS):
                A @ X
            seconds.append((time.process_time() - start) / HOPS)
    finally:
        device.settings.idle = False
    own = [statistics.median(seconds), *(counts() - before) / (ROUNDS * HOPS)]
    return result, A.allreduce(np.array(own), "max").tolist()


def measure(sizes: Sequence[int], move: str) -> HostCost:
    """``sizes`` are the nodes' ranks. The graph is small, since TCP really copies it."""
    M = rmat(10)
    X = operand(M.shape[1], 16)
    local = {"dashboard_address": "127.0.0.1:0", "memory_limit": 0, "silence_logs": 50}
    with (
        LocalCluster(n_workers=sum(sizes), threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        workers = iter(sorted(client.nthreads()))
        nodes = [[next(workers) for _ in range(size)] for size in sizes]
        with dask.config.set({"distspmm.topology": nodes, "distspmm.move": move}):
            result, cost = dsp.spmd(_hops, dsp.prepare(dsp.to_gpu(M)), dsp.to_gpu(X))
            check("a hop", dsp.to_cpu(result), by_scipy(M, X))
    return HostCost(*cost)


def main() -> int:
    print(f"{command.processor()}\n\nA hop, for each rank")
    print(f"{'':<32}{'CPU ms':>8}{'calls':>8}{'waits':>8}{'bytes sent':>12}")
    is_met = True
    for sizes in ([2], [8], [4, 4]):
        where = f"{sizes[0]} ranks" if len(sizes) == 1 else "2 nodes of 4, TCP"
        for move in ("rows", "both"):
            seconds, calls, waits, sent = measure(sizes, move)
            figures = f"{1e3 * seconds:>8.3f}{calls:>8.1f}{waits:>8.1f}{sent:>12,.0f}"
            print(f"{f'{where}, move={move}':<32}{figures}", flush=True)
            is_met &= len(sizes) > 1 or seconds < GOAL_SECONDS
    verdict = "met" if is_met else "MISSED"
    print(f"\nThe goal on one node, under {1e3 * GOAL_SECONDS} ms, is {verdict}.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
