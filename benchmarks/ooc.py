"""Products from zarr to zarr whose operands and result each exceed the workers' memory."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numba
import numpy as np
import scipy.sparse as sp
import zarr
from dask.utils import parse_bytes
from distributed import Client, KilledWorker, Status
from distributed.deploy.subprocess import SubprocessCluster

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from benchmarks.timing import apart, peak_bytes, rounded, table

WORKERS, COLUMNS, CHUNK_ROWS = 2, 192, 1 << 15
LIMIT, GIB = "1GiB", 1 << 30
#: The nonzeros in an average row of each square matrix.
PER_ROW = {"rmat": 16, "mesh": 27}


@numba.njit(nogil=True)
def _rmat_columns(
    labels: np.ndarray, counts: np.ndarray, scale: int, seed: int
) -> np.ndarray:
    """Quadrants 0.57, 0.19, 0.19, 0.05: each bit of a column, given that of its row."""
    np.random.seed(seed)
    columns, p = np.zeros(counts.sum(), np.int32), 0
    for label, count in zip(labels, counts):  # noqa: B905
        for _ in range(count):
            column = 0
            for bit in range(scale):
                chance = 0.05 / 0.24 if label >> bit & 1 else 0.19 / 0.76
                column |= (np.random.random() < chance) << bit
            columns[p] = column
            p += 1
    return columns


@functools.cache
def _shuffle(scale: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(1 << scale).astype("i4")
    return order, order.argsort().astype("i4")


def _block(
    kind: str, width: int, per_row: int, block_id: tuple[int, int]
) -> sp.csr_array:
    rng = np.random.default_rng(block_id[0])
    rows = np.arange(CHUNK_ROWS) + block_id[0] * CHUNK_ROWS
    counts = np.full(CHUNK_ROWS, per_row)
    if kind == "rmat":  # folded, if the width is no power of two
        scale = (width - 1).bit_length()
        labels = _shuffle(scale)[0][rows]
        ones = np.bitwise_count(labels)
        counts = rng.poisson(per_row * 2**scale * 0.24**ones * 0.76 ** (scale - ones))
        columns = _shuffle(scale)[1][_rmat_columns(labels, counts, scale, block_id[0])]
    elif kind == "mesh":  # each point of a cube, with its 26 neighbours
        steps = np.array([-1, 0, 1]) * round(width ** (1 / 3)) ** np.c_[0:3]
        columns = np.add.outer(rows, sum(np.meshgrid(*steps)).ravel()).ravel()
    else:
        columns = rng.integers(width, size=counts.sum())
    indptr = np.concatenate([[0], counts.cumsum()]).astype("i4")
    entries = (rng.random(len(columns), "f4"), np.int32(columns % width), indptr)
    return sp.csr_array(entries, (CHUNK_ROWS, width))


def generate(
    folder: Path, kind: str, rows: int, width: int, per_row: int, keep_b: bool = False
) -> None:
    chunks = ((CHUNK_ROWS,) * (rows // CHUNK_ROWS), (width,))
    meta = sp.csr_array((0, 0), dtype="f4")
    A = da.map_blocks(_block, kind, width, per_row, chunks=chunks, meta=meta)
    with cluster(None):
        shutil.rmtree(folder / "C.zarr", ignore_errors=True)
        dsp.to_zarr(A, folder / "A.zarr", overwrite=True)
        if not keep_b:
            generate_b(folder, width, CHUNK_ROWS)


def generate_b(folder: Path, rows: int, chunks: Any) -> None:
    shutil.rmtree(folder / "B.zarr", ignore_errors=True)
    B = da.random.default_rng(1).random((rows, COLUMNS), "f4", chunks=(chunks, -1))
    B.to_zarr(folder / "B.zarr")


@contextlib.contextmanager
def cluster(limit: str | None) -> Iterator[Client]:
    """With the scheduler in a process of its own, so that each one's memory is known."""
    with (
        SubprocessCluster(
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            n_workers=WORKERS,
            threads_per_worker=1,
            worker_kwargs={"memory_limit": limit},
            silence_logs=logging.CRITICAL,
        ) as processes,
        Client(processes) as client,
    ):
        client.wait_for_workers(WORKERS)
        yield client


def stored(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def _watch(dask_worker: Any) -> None:
    """Count, apart from the package's own reports, what is read of the inputs' stores."""
    seen = dask_worker.seen = {"read": 0, "paused": 0.0}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and re.search(r"[AB]\.zarr", str(arguments[0])):
            with contextlib.suppress(OSError):
                seen["read"] += Path(arguments[0]).stat().st_size

    def time_pauses() -> None:
        while True:
            time.sleep(0.05)
            seen["paused"] += 0.05 * (dask_worker.status == Status.paused)

    sys.addaudithook(audit)
    threading.Thread(target=time_pauses, daemon=True).start()


def _seen(dask_worker: Any) -> tuple[int, float, int]:
    return dask_worker.seen["read"], dask_worker.seen["paused"], peak_bytes()


def product(folder: Path, transposed: bool) -> da.Array:
    shutil.rmtree(folder / "C.zarr", ignore_errors=True)
    A, B = dsp.read(folder / "A.zarr"), da.from_zarr(folder / "B.zarr")
    return (A.T if transposed else A) @ B


class Job(NamedTuple):
    seconds: float
    #: The most bytes that a worker had resident, and that the client had.
    worker_peak: int
    client_peak: int
    #: The bytes read of A's and B's stores, over their size.
    reads: float


def job(folder: Path, transposed: bool, limit: str | None) -> Job:
    """Multiply once. Run it `apart`, so that the client's peak is this job's alone."""
    label = "A.T @ Y" if transposed else "A @ B"
    shutil.rmtree(folder / "C.zarr", ignore_errors=True)
    with cluster(limit) as client:
        # Import and compile beforehand.
        small = dsp.from_scipy(sp.eye_array(CHUNK_ROWS, dtype="f4"), CHUNK_ROWS // 2)
        B = da.from_zarr(folder / "B.zarr")[:CHUNK_ROWS]
        dsp.matmul(small, B, granularity="fine", steps=2).sum().compute()
        workers, start = set(client.run(_watch)), time.perf_counter()
        product(folder, transposed).to_zarr(folder / "C.zarr")
        seconds = time.perf_counter() - start
        if set(client.nthreads()) != workers:
            raise AssertionError(f"{label}: a worker was restarted")
        read, paused, peaks = zip(*client.run(_seen).values(), strict=True)
        scheduler, report = client.run_on_scheduler(peak_bytes), dsp.reports(client)[-1]
    inputs = stored(folder / "A.zarr") + stored(folder / "B.zarr")
    print(
        f"  {label}, limit {limit}: {seconds:.1f} s, paused {max(paused):.1f} s; workers' "
        f"peak {max(peaks) / 1e6:.0f} MB (planned {report.planned.peak_memory / 1e6:.0f}), "
        f"client's {peak_bytes() / 1e6:.0f}, scheduler's {scheduler / 1e6:.0f}; "
        f"read the stores {sum(read) / inputs:.2f} times, and "
        f"{report.measured.bytes_from_cache / GIB:.1f} GiB of the cache "
        f"(planned {report.planned.bytes_from_cache / GIB:.1f})",
        flush=True,
    )
    return Job(seconds, max(peaks), peak_bytes(), sum(read) / inputs)


def checked_job(
    folder: Path, transposed: bool = False, limit: str | None = LIMIT
) -> Job:
    done: Job = apart(job, folder, transposed, limit)
    check(folder, transposed)
    return done


def show_sizes(folder: Path) -> float:
    """Print the size of A, B and C, and return it over that of the workers' memory."""
    arrays = ("A.zarr/data", "A.zarr/indices", "A.zarr/indptr", "B.zarr", "C.zarr")
    held = sum(da.from_zarr(folder / name).nbytes for name in arrays)
    on_disk = sum(stored(folder / f"{name}.zarr") for name in "ABC")
    ratio = held / (WORKERS * parse_bytes(LIMIT))
    print(
        f"  A, B and C hold {held / GIB:.1f} GiB, {on_disk / GIB:.1f} on disk: "
        f"{ratio:.1f} times the workers' memory",
        flush=True,
    )
    return ratio


def killed(folder: Path) -> None:
    with cluster(LIMIT) as client:
        pid, start = min(client.run(os.getpid).values()), time.perf_counter()
        writing = product(folder, False).to_zarr(folder / "C.zarr", compute=False)
        writing = writing.persist()
        while not any(report.progress > 0.7 for report in dsp.reports(client)):
            time.sleep(0.5)
        os.kill(pid, signal.SIGKILL)
        writing.compute()
        seconds = time.perf_counter() - start
    print(f"  a worker killed with 70% of the tasks done: {seconds:.1f} s", flush=True)
    check(folder, False)


def check(folder: Path, transposed: bool) -> None:
    """Check every row of the stored C: ``C @ v`` must be SciPy's ``A @ (B @ v)``.

    This is Freivalds's check, for a random v. It reads the stores with zarr alone.
    """
    v = 1 + np.random.default_rng(2).random(COLUMNS)
    x, found = ((da.from_zarr(folder / f"{name}.zarr") @ v).compute() for name in "BC")
    A = zarr.open_group(folder / "A.zarr", mode="r")
    (height, width), indptr = A.attrs["shape"], A["indptr"][:]
    expected = np.zeros(width if transposed else height)
    for top in range(0, height, 8 * CHUNK_ROWS):
        rows = slice(top, top + 8 * CHUNK_ROWS)
        ends = indptr[rows.start : rows.stop + 1]
        arrays = (A[name][ends[0] : ends[-1]] for name in ("data", "indices"))
        block = sp.csr_array((*arrays, ends - ends[0]), (len(ends) - 1, width))
        if transposed:
            expected += block.T @ x[rows]
        else:
            expected[rows] = block @ x
    if not expected.any():
        raise AssertionError("the operands are empty")
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def stock(folder: Path, seconds: float = 90) -> None:
    """Print what becomes of stock Dask on the same product."""
    with cluster(LIMIT) as client, dask.config.set({"distspmm.rewrite": False}):
        A = dsp.read(folder / "A.zarr").map_blocks(sp.csr_matrix)
        writing = A.dot(da.from_zarr(folder / "B.zarr")).to_zarr(
            folder / "S.zarr", compute=False
        )
        start, workers = time.perf_counter(), set(client.nthreads())
        chunks = dask.delayed(len)(list(writing.to_delayed().ravel()))
        future, outcome = client.compute(chunks), "finished"
        try:
            future.result(seconds)
        except (KilledWorker, TimeoutError, MemoryError) as error:
            outcome = type(error).__name__
        lost = len(workers - set(client.nthreads()))
        print(
            f"  stock Dask: {outcome} after {time.perf_counter() - start:.0f} s, "
            f"{lost} workers killed"
        )
    shutil.rmtree(folder / "S.zarr", ignore_errors=True)


def with_and_without_a_limit(folder: Path) -> None:
    """The two take turns, since a time can differ by half from one minute to the next."""
    seconds = [
        [checked_job(folder, False, limit).seconds for limit in (None, LIMIT)]
        for _ in range(3)
    ]
    show_sizes(folder)
    free, limited = np.median(seconds, axis=0)
    print(f"  medians: {limited:.1f} s, {limited / free:.2f} times that with no limit")


def defaults(folder: Path, scale: int) -> None:
    print(f"\nR-MAT: 2^{scale} rows of 8 nonzeros, all in default chunks", flush=True)
    M = rmat(scale, 8)
    with cluster(LIMIT):
        dsp.to_zarr(dsp.from_scipy(M), folder / "A.zarr", overwrite=True)
    with cluster(None):
        generate_b(folder, 1 << scale, "auto")
    with_and_without_a_limit(folder)
    apart(killed, folder)


def limit(folder: Path, scale: int) -> None:
    print(f"\nR-MAT: 2^{scale} rows of 128 nonzeros", flush=True)
    generate(folder, "rmat", 1 << scale, 1 << scale, 128)
    with_and_without_a_limit(folder)
    stock(folder)


def products(folder: Path, scale: int) -> None:
    """The table of docs/benchmarks.md."""
    rows, size = [], 1 << scale
    for n, (kind, transposed) in enumerate([("rmat", False), ("mesh", True)]):
        print(f"\n{kind}: {size:,} rows of {PER_ROW[kind]} nonzeros", flush=True)
        generate(folder, kind, size, size, PER_ROW[kind], keep_b=n > 0)
        done = checked_job(folder, transposed)
        title = {"rmat": "R-MAT, `A @ B`", "mesh": "Mesh, `A.T @ B`"}[kind]
        peaks = (f"{peak / 1e6:.0f}" for peak in (done.worker_peak, done.client_peak))
        figures = map(rounded, (show_sizes(folder), done.seconds, done.reads))
        rows.append([title, *figures, *peaks])
    headings = ["Data over memory", "Seconds", "Times read"]
    table(["Out of core", *headings, "Worker's peak, MB", "Client's peak, MB"], rows)


def growth(folder: Path, scale: int) -> None:
    for kind, per_row in PER_ROW.items():
        seconds = []
        for factor in (1, 10):
            rows = factor * CHUNK_ROWS * max(46 << scale >> 22, 1)
            print(f"\n{kind}: {rows:,} rows of {per_row} nonzeros", flush=True)
            generate(folder, kind, rows, rows, per_row)
            seconds.append(
                [checked_job(folder, each).seconds for each in (False, True)]
            )
            show_sizes(folder)
        ratios = " and ".join(f"{ratio:.1f}" for ratio in np.divide(*seconds[::-1]))
        print(f"  ten times the rows took {ratios} times as long")


def tall(folder: Path, scale: int) -> None:
    for factor in (1, 10):
        rows = factor * max(CHUNK_ROWS, 1 << scale - 4)
        print(f"\n{rows:,} rows of 128 nonzeros in {CHUNK_ROWS:,} columns", flush=True)
        generate(folder, "uniform", rows, CHUNK_ROWS, 128)
        checked_job(folder)


PARTS = {part.__name__: part for part in (products, defaults, limit, growth, tall)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ooc", description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["products"], choices=PARTS)
    parser.add_argument(
        "--scale", type=int, default=22, choices=range(16, 27), help="log2 of the rows"
    )
    parser.add_argument("--folder", type=Path, help="where to make a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        for part in args.parts:
            PARTS[part](Path(name), args.scale)
    print("\nAll results match SciPy's.")


if __name__ == "__main__":
    # Under its own name, by which the cluster's processes can find its functions.
    importlib.import_module("benchmarks.ooc").main()
