"""Whole products, from building the graph to a result in memory."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
import sparse
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks.matrices import banded
from benchmarks.timing import (
    Contenders,
    Times,
    against,
    by_scipy,
    once,
    operand,
    race,
    report,
    side_by_side,
)

COLUMNS, WORKERS = 128, 2
WIDTHS = (16, COLUMNS)
#: For each matrix, whichever of stock Dask's forms is fastest.
BEST = "_best stock"
PREPARED, UNPREPARED = "Ours, A prepared", "Ours, A not prepared"
FIRST = "Ours, A not prepared, first product"


def row_chunks(
    x: Any, parts: int, convert: Callable[[Any], Any], client: Client | None
) -> da.Array:
    """Equal row chunks in memory, under keys of their own, shared evenly by workers."""
    name = f"operand-{uuid.uuid4().hex}"
    bounds = np.linspace(0, x.shape[0], parts + 1).astype(int)
    chunks = [convert(x[bounds[i] : bounds[i + 1]]) for i in range(parts)]
    meta = chunks[0]
    if client:
        workers = sorted(client.nthreads())
        chunks = [
            client.scatter({(name, i, 0): c}, [workers[i * len(workers) // parts]])[
                name, i, 0
            ]
            for i, c in enumerate(chunks)
        ]
    layer = {(name, i, 0): chunk for i, chunk in enumerate(chunks)}
    lengths = tuple(np.diff(bounds).tolist())
    return da.Array(layer, name, (lengths, x.shape[1:]), meta=meta)


def persisted(
    multiply: Callable[..., da.Array], A: Any, B: Any, rewrite: bool
) -> da.Array:
    """The product, in memory. Without ``rewrite``, it is stock Dask's own graph."""
    with dask.config.set({"distspmm.rewrite": rewrite}):
        C = multiply(A, B).persist()
    wait(C)
    return C


def settle(client: Client) -> None:
    """Let workers free the last result, and any copy of a tile that they fetched for it."""

    def drop_copies(dask_scheduler: Any) -> None:
        dask_scheduler.extensions["amm"].stop()  # or it may drop the original instead
        for task in dask_scheduler.tasks.values():
            if task.prefix.name in ("operand", "spmm-place") and task.who_has:
                first = min(task.who_has, key=lambda worker: worker.address)
                task.metadata = task.metadata or {}
                home = task.metadata.setdefault("benchmark-home", first.address)
                for worker in [w for w in task.who_has if w.address != home]:
                    dask_scheduler.request_remove_replicas(
                        worker.address, [task.key], stimulus_id="benchmark"
                    )

    time.sleep(0.03)
    client.run_on_scheduler(drop_copies)
    time.sleep(0.01)
    client.run(int)  # returns when the workers have handled the earlier messages


def two_workers() -> Client:
    settings = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    return Client(n_workers=WORKERS, threads_per_worker=1, **settings)


def stock_forms(M: Any, X: np.ndarray, cut: Callable[..., da.Array]) -> Contenders:
    """``csr_matrix`` row chunks with ``.dot``, and B in row chunks or in one."""
    A, tiles = cut(M, convert=sp.csr_matrix), cut(X, convert=np.array)
    whole = cut(X, convert=np.array, parts=1)
    return {
        "Stock Dask, B in row chunks": partial(persisted, da.dot, A, tiles, False),
        "Stock Dask, B in one chunk": partial(persisted, da.dot, A, whole, False),
    }


def with_best_stock(times: Times) -> Times:
    return times | {BEST: min(t for name, t in times.items() if "Stock" in name)}


def _race_on_cluster(
    client: Client, M: Any, columns: int, parts: int, repeats: int, with_coo: bool
) -> Times:
    def cut(
        x: Any, convert: Callable[[Any], Any] = np.array, parts: int = parts
    ) -> Any:
        return row_chunks(x, parts, convert, client)

    # So that the first timed product doesn't import and compile.
    small = cut(banded(20_000), sp.csr_matrix), cut(operand(20_000, columns))
    persisted(da.matmul, *small, True)
    X = operand(M.shape[1], columns)
    A, B, verify = cut(M, sp.csr_matrix), cut(X), against(by_scipy(M, X))
    unprepared = partial(persisted, da.matmul, A, B, True)
    settle(client)
    first = once(FIRST, unprepared, verify)
    contenders = {
        UNPREPARED: unprepared,
        PREPARED: partial(persisted, da.matmul, dsp.prepare(A), B, True),
        **stock_forms(M, X, cut),
    }
    if with_coo:
        coo = cut(M, sparse.COO.from_scipy_sparse)
        contenders["Stock Dask, COO"] = partial(
            persisted, da.matmul, coo, cut(X), False
        )
    settle(client)
    times = race(contenders, verify, repeats, partial(settle, client))
    return with_best_stock({FIRST: first, **times})


def on_cluster(
    matrices: Mapping[str, Any], columns: int, repeats: int, parts: int, with_coo: bool
) -> None:
    times = {}
    for name, M in matrices.items():
        with two_workers() as client:
            times[name] = _race_on_cluster(client, M, columns, parts, repeats, with_coo)
    peers = dict.fromkeys([FIRST, UNPREPARED, PREPARED], BEST)
    title = f"{WORKERS} workers, {columns} columns"
    side_by_side(title, times, peers, "Against stock's fastest")


def _on_threads(finish: Callable[..., Any], A: da.Array, B: da.Array) -> Any:
    return finish(da.matmul(A, B), scheduler="threads", num_workers=WORKERS)


def on_threads(matrices: Mapping[str, Any], repeats: int, parts: int) -> None:
    times = {}
    for name, M in matrices.items():
        X = operand(M.shape[1], COLUMNS)
        A, B = dsp.from_scipy(M), row_chunks(X, parts, np.array, None)
        contenders = {
            "persist": partial(_on_threads, da.Array.persist, A, B),
            "compute": partial(_on_threads, da.Array.compute, A, B),
            "SciPy": partial(M.dot, X),
        }
        times[name] = race(contenders, by_scipy(M, X), repeats)
    title = f"Threaded scheduler, {WORKERS} threads, {COLUMNS} columns"
    report(title, times, [("persist", "SciPy"), ("compute", "SciPy")])
