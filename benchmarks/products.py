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
from benchmarks.timing import Contenders, Times, by_scipy, operand, race, report

COLUMNS, WORKERS = 128, 2
WIDTHS = (16, COLUMNS)
#: For each matrix, whichever of stock Dask's forms is fastest.
BEST = "best stock"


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


def two_workers() -> Client:
    settings = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    return Client(n_workers=WORKERS, threads_per_worker=1, **settings)


def stock_forms(M: Any, X: np.ndarray, cut: Callable[..., da.Array]) -> Contenders:
    """``csr_matrix`` row chunks with ``.dot``, and B in row chunks or in one."""
    A, tiles = cut(M, convert=sp.csr_matrix), cut(X, convert=np.array)
    whole = cut(X, convert=np.array, parts=1)
    return {
        "stock, B in rows": partial(persisted, da.dot, A, tiles, False),
        "stock, B whole": partial(persisted, da.dot, A, whole, False),
    }


def with_best_stock(times: Times) -> Times:
    return times | {BEST: min(t for name, t in times.items() if "stock" in name)}


def _race_on_cluster(
    client: Client, M: Any, columns: int, parts: int, repeats: int
) -> Times:
    X, cut = operand(M.shape[1], columns), partial(row_chunks, client=client)
    B, A = cut(X, parts, np.array), cut(M, parts, sp.csr_matrix)
    coo = cut(M, parts, sparse.COO.from_scipy_sparse)
    contenders = {
        "prepared": partial(persisted, da.matmul, dsp.prepare(A), B, True),
        "unprepared": partial(persisted, da.matmul, A, B, True),
        **stock_forms(M, X, partial(cut, parts=parts)),
        "stock COO": partial(persisted, da.matmul, coo, cut(X, parts, np.array), False),
    }
    settle(client)
    times = race(contenders, by_scipy(M, X), repeats, partial(settle, client))
    return with_best_stock(times)


def on_cluster(matrices: Mapping[str, Any], repeats: int, parts: int) -> None:
    for columns in WIDTHS:
        times = {}
        for name, M in matrices.items():
            with two_workers() as client:
                times[name] = _race_on_cluster(client, M, columns, parts, repeats)
        ratios = [("prepared", other) for other in times[name] if "stock" in other]
        report(
            f"{WORKERS} worker processes, {columns} columns, {parts} row chunks",
            times,
            [*ratios, ("unprepared", BEST)],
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
        times[name] = race(contenders, by_scipy(M, X), repeats)
    title = f"Threaded scheduler, {WORKERS} threads, {COLUMNS} columns"
    report(title, times, [("persist", "SciPy"), ("compute", "SciPy")])
