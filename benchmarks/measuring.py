"""The share of a product's time, and of a hop's, that goes to reports and the dashboard.

Runs differ by more than that, so the code that measures is timed itself, on the scheduler
and on the workers, and added up as though none of it overlapped.
"""

from __future__ import annotations

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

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
from benchmarks.timing import by_scipy, check, operand
from dask_distspmm.comm.pull import Fetcher
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.workers import Watching
from dask_distspmm.runtime import layer
from dask_distspmm.runtime.spmd.attempt import Attempt
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch

#: Seconds that this process has spent on measuring, call by call.
_spent: list[float] = []


def _timed(
    function: Callable[..., Any], clock: Callable[[], float] = time.thread_time
) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        start = clock()
        result = function(*args, **kwargs)
        _spent.append(clock() - start)
        return result

    return run


def _time_hooks() -> None:
    hooks = {
        Reports: ("update_graph", "transition", "log_event"),
        Watching: ("transition", "_report"),
        Fetcher: ("__exit__",),
        Attempt: ("sample",),
    }
    for kind, names in hooks.items():
        for name in names:
            setattr(kind, name, _timed(getattr(kind, name)))
    layer.announce = _timed(layer.announce, time.perf_counter)  # which waits
    timed_step = Fetcher.timed

    @contextlib.contextmanager
    def around_a_step(fetcher: Fetcher, step: str) -> Iterator[None]:
        timer = timed_step(fetcher, step)
        _timed(timer.__enter__)()
        yield
        _timed(timer.__exit__)(None, None, None)

    Fetcher.timed = around_a_step


def _total() -> float:
    return sum(_spent)


def _share(client: Client, work: Callable[[], Any]) -> tuple[float, Any]:
    """Of the time that ``work`` takes; and what it returns."""
    settle(client)
    before, start = _total() + sum(client.run(_total).values()), time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return (_total() + sum(client.run(_total).values()) - before) / seconds, result


def _hops(A: Any) -> list[float]:
    """A hop's seconds, on one column, and those of the stopwatch in it.

    Its calls are too short to time singly, so they are counted, and timed in a row.
    """
    x = np.ones(A.columns.stop - A.columns.start, A.dtype)
    A @ x
    with mock.patch.object(
        Stopwatch, "switch", autospec=True, side_effect=Stopwatch.switch
    ) as switch:
        A @ x
    calls = "watch.begin_hop()" + "; watch.switch(0)" * (switch.call_count - 1)
    timer = timeit.Timer(calls, globals={"watch": Stopwatch()})
    watching = float(np.median(timer.repeat(5, 10_000))) / 10_000
    first = A.allreduce(timeit.timeit(lambda: A @ x, number=10) / 10, "max")
    hops = int(np.ceil(1 / first))
    return [timeit.timeit(lambda: A @ x, number=hops) / hops, watching]


def run(matrices: Mapping[str, Any], repeats: int) -> None:
    print(f"\nMeasuring, on {WORKERS} workers, as a share")
    tiny = sp.random_array((100, 100), density=0.05, format="csr", dtype="f4", rng=0)
    with two_workers() as client:
        _time_hooks()
        client.run(_time_hooks)
        for name, M in {**matrices, "100 rows": tiny}.items():
            A = dsp.prepare(row_chunks(M, WORKERS, sp.csr_array, client))
            B = row_chunks(operand(M.shape[1], COLUMNS), WORKERS, np.array, client)
            product = partial(persisted, da.matmul, A, B, True)
            shares = [_share(client, product)[0] for _ in range(repeats + 1)]
            check(name, product(), by_scipy(M, B.compute()))
            loop = partial(dsp.spmd, _hops, A)
            loops = [_share(client, loop) for _ in range(repeats + 1)]
            of_hops = [share + watch / hop for share, (hop, watch) in loops]
            print(
                f"  {name}: {np.median(shares[1:]):.2%} of a product, "
                f"{np.median(of_hops[1:]):.2%} of a hop of spmd",
                flush=True,
            )
