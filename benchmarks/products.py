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
from benchmarks.timing import Times, operand, race, report

COLUMNS = 128
WORKERS = 2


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
    client.run(int)


def _race_on_cluster(client: Client, M: Any, parts: int, repeats: int) -> Times:
    X = operand(M.shape[1], COLUMNS)
    cut = partial(row_chunks, client=client)
    A = cut(M, parts, sp.csr_matrix)
    ours, stock = cut(X, parts, np.array), cut(X, parts, np.array)
    ours_with = partial(persisted, da.matmul, rewrite=True)
    stock_with = partial(persisted, rewrite=False)
    contenders = {
        "prepared": partial(ours_with, dsp.prepare(A), ours),
        "unprepared": partial(ours_with, cut(M, parts, sp.csr_matrix), ours),
        "stock dot": partial(stock_with, da.dot, A, stock),
        "stock COO": partial(
            stock_with, da.matmul, cut(M, parts, sparse.COO.from_scipy_sparse), stock
        ),
        "stock dot, whole B": partial(stock_with, da.dot, A, cut(X, 1, np.array)),
    }

    settle(client)
    return race(contenders, M @ X, repeats, partial(settle, client))


def on_cluster(matrices: Mapping[str, Any], repeats: int, parts: int) -> None:
    times = {}
    for name, M in matrices.items():
        with Client(
            n_workers=WORKERS,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as client:
            times[name] = _race_on_cluster(client, M, parts, repeats)
    report(
        f"{WORKERS} worker processes, {COLUMNS} columns, operands in {parts} row chunks",
        times,
        [
            ("prepared", "stock dot"),
            ("prepared", "stock COO"),
            ("unprepared", "stock dot"),
            ("prepared", "stock dot, whole B"),
        ],
    )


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
        times[name] = race(contenders, M @ X, repeats)
    title = f"Threaded scheduler, {WORKERS} threads, {COLUMNS} columns"
    report(title, times, [("persist", "SciPy"), ("compute", "SciPy")])
