"""The share of a product's time that goes to reports, spans and the dashboard's data.

Runs differ by more than that, so the plugins' hooks are timed themselves, on the scheduler
and on the workers, and added up as though none overlapped.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks.products import (
    COLUMNS,
    WORKERS,
    persisted,
    row_chunks,
    settle,
    two_workers,
)
from benchmarks.timing import operand

_WORKING = ("pinning", "keeping", "state", "directories", "exchange")


def _time_hooks(server: Any) -> None:
    def timed(hook: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            start = time.thread_time()
            hook(*args, **kwargs)
            server.hook_seconds += time.thread_time() - start

        return run

    server.hook_seconds = 0.0
    for name, plugin in server.plugins.items():
        if name.startswith("distspmm-") and not name.endswith(_WORKING):
            for hook in vars(type(plugin)).keys() & {
                "update_graph",
                "transition",
                "log_event",
            }:
                setattr(plugin, hook, timed(getattr(plugin, hook)))


def _spent(client: Client) -> float:
    workers = client.run(lambda dask_worker: dask_worker.hook_seconds)
    return sum(workers.values()) + client.cluster.scheduler.hook_seconds


def run(matrices: Mapping[str, Any], repeats: int) -> None:
    print(f"\nMeasuring, as a share of a product on {WORKERS} workers")
    with two_workers() as client:
        dsp.reports(client)
        client.run(lambda dask_worker: _time_hooks(dask_worker))
        _time_hooks(client.cluster.scheduler)
        for name, M in matrices.items():
            A = dsp.prepare(row_chunks(M, WORKERS, sp.csr_array, client))
            B = row_chunks(operand(M.shape[1], COLUMNS), WORKERS, np.array, client)
            shares = []
            for _ in range(repeats + 1):
                settle(client)
                before, start = _spent(client), time.perf_counter()
                persisted(da.matmul, A, B, True)
                seconds = time.perf_counter() - start
                shares.append((_spent(client) - before) / seconds)
            print(f"  {name}: {np.median(shares[1:]):.2%}", flush=True)
