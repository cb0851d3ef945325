"""Products from zarr to zarr whose operands and result each exceed the workers' memory."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numba
import numpy as np
import psutil
import scipy.sparse as sp
from distributed import Client, KilledWorker
from distributed.deploy.subprocess import SubprocessCluster

import dask_distspmm as dsp
from benchmarks.timing import apart

WORKERS, COLUMNS, PER_ROW, CHUNK_ROWS, SAMPLES = 2, 192, 128, 1 << 15, 24
LIMIT, GIB = "1GiB", 1 << 30
PARTS = ("rmat", "banded", "tall")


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


def _block(kind: str, scale: int, block_id: tuple[int, int]) -> sp.csr_array:
    rng, width = np.random.default_rng(block_id[0]), 1 << scale
    rows = np.arange(CHUNK_ROWS) + block_id[0] * CHUNK_ROWS
    counts = np.full(CHUNK_ROWS, PER_ROW)
    if kind == "rmat":
        labels = _shuffle(scale)[0][rows]
        ones = np.bitwise_count(labels)
        counts = rng.poisson(PER_ROW * width * 0.24**ones * 0.76 ** (scale - ones))
        columns = _shuffle(scale)[1][_rmat_columns(labels, counts, scale, block_id[0])]
    else:
        steps = rng.integers(-5000, 5000, counts.sum(), "i4")
        columns = (rows.astype("i4").repeat(PER_ROW) + steps) % width
    indptr = np.concatenate([[0], counts.cumsum()]).astype("i4")
    return sp.csr_array(
        (rng.random(len(columns), "f4"), columns, indptr), (CHUNK_ROWS, width)
    )


def generate(folder: Path, kind: str, rows: int, scale: int) -> None:
    chunks = ((CHUNK_ROWS,) * (rows // CHUNK_ROWS), (1 << scale,))
    meta = sp.csr_array((0, 0), dtype="f4")
    A = da.map_blocks(_block, kind, scale, chunks=chunks, meta=meta)
    B = da.random.default_rng(1).random(
        (1 << scale, COLUMNS), "f4", chunks=(CHUNK_ROWS, -1)
    )
    with cluster(None):
        dsp.to_zarr(A, folder / "A.zarr", overwrite=True)
        if not (folder / "B.zarr").exists():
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


def _usage() -> tuple[int, int]:
    """Bytes read from files, spilled ones too, and the peak of memory."""
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return psutil.Process().io_counters().read_chars, peak


def job(folder: Path, transposed: bool, limit: str | None, label: str) -> float:
    """To be run apart, so that the peak of this process is this job's alone."""
    shutil.rmtree(folder / "C.zarr", ignore_errors=True)
    with cluster(limit) as client:
        A, B = dsp.read(folder / "A.zarr"), da.from_zarr(folder / "B.zarr")
        # Import and compile beforehand, which also reads files.
        small = dsp.from_scipy(sp.eye_array(CHUNK_ROWS, dtype="f4"), CHUNK_ROWS // 2)
        dsp.matmul(small, B[:CHUNK_ROWS], granularity="fine", steps=2).sum().compute()
        before, start = client.run(_usage), time.perf_counter()
        ((A.T if transposed else A) @ B).to_zarr(folder / "C.zarr")
        seconds, after = time.perf_counter() - start, client.run(_usage)
        scheduler = client.run_on_scheduler(_usage)[1]
    if set(after) != set(before):
        raise AssertionError(f"{label}: a worker was restarted")
    read = sum(after[worker][0] - before[worker][0] for worker in after)
    inputs = stored(folder / "A.zarr") + stored(folder / "B.zarr")
    print(
        f"  {label}, limit {limit}: {seconds:.0f} s, workers' peak "
        f"{max(peak for _, peak in after.values()) / 1e6:.0f} MB, "
        f"client's {_usage()[1] / 1e6:.0f}, scheduler's {scheduler / 1e6:.0f}, "
        f"read {read / inputs:.2f} times what is stored",
        flush=True,
    )
    return seconds


def _scipy_part(
    block: Any, B: da.Array, top: int, rows: np.ndarray, transposed: bool
) -> Any:
    if transposed:
        return block[:, rows].T.astype("f8") @ B[top : top + block.shape[0]]
    inside = (rows >= top) & (rows < top + block.shape[0])
    part, found = block[rows[inside] - top].astype("f8"), np.zeros((len(rows), COLUMNS))
    used = np.unique(part.indices)
    found[inside] = part[:, used] @ B.oindex[used] if len(used) else 0
    return found


def check(folder: Path, transposed: bool) -> None:
    """Sampled rows of the stored result, against SciPy on each stored block."""
    import zarr

    A, B, C = (
        dsp.read(folder / "A.zarr"),
        *(zarr.open_array(folder / f"{n}.zarr") for n in "BC"),
    )
    rng = np.random.default_rng(2)
    starts = rng.integers(C.shape[0] - SAMPLES, size=3)  # so that few blocks have any
    rows = np.unique(starts[:, None] + np.arange(SAMPLES // 3))
    tops = np.cumsum([0, *A.chunks[0]])
    parts = [
        dask.delayed(_scipy_part)(block, B, int(top), rows, transposed)
        for block, top, bottom in zip(
            A.to_delayed().ravel(), tops, tops[1:], strict=False
        )
        if transposed or ((rows >= top) & (rows < bottom)).any()
    ]
    with cluster(None):
        expected = sum(dask.compute(*parts))
        found = dask.delayed(lambda: C.oindex[rows])().compute()
    assert np.count_nonzero(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def stock(folder: Path, seconds: float = 90) -> None:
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


def square(folder: Path, kind: str, scale: int) -> None:
    generate(folder, kind, 1 << scale, scale)
    print(
        f"\n{kind}: 2^{scale} rows of {PER_ROW} nonzeros, {COLUMNS} columns", flush=True
    )
    limited = apart(job, folder, False, LIMIT, "A @ B")
    check(folder, False)
    sizes = ", ".join(f"{n} {stored(folder / f'{n}.zarr') / GIB:.2f}" for n in "ABC")
    print(f"  GiB on disk: {sizes}")
    free = apart(job, folder, False, None, "A @ B")
    print(f"  {limited / free:.2f} times as long with the limit")
    apart(job, folder, True, LIMIT, "A.T @ Y")
    check(folder, True)
    stock(folder)


def tall(folder: Path, scale: int) -> None:
    print(f"\nA tall matrix times {CHUNK_ROWS} rows")
    shutil.rmtree(folder / "B.zarr", ignore_errors=True)
    for factor in (1, 10):
        rows = factor * max(CHUNK_ROWS, 1 << scale - 4)
        generate(folder, "banded", rows, CHUNK_ROWS.bit_length() - 1)
        apart(
            job,
            folder,
            False,
            LIMIT,
            f"{stored(folder / 'A.zarr') / GIB:.2f} GiB",
        )
        check(folder, False)
    shutil.rmtree(folder / "B.zarr")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ooc", description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument(
        "--scale", type=int, default=22, choices=range(16, 27), help="log2 of the rows"
    )
    parser.add_argument("--folder", type=Path, help="where to make a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        for part in args.parts:
            if part == "tall":
                tall(Path(name), args.scale)
            else:
                square(Path(name), part, args.scale)
    print("\nSampled rows match SciPy.")


if __name__ == "__main__":
    # Under its own name, by which the cluster's processes can find its functions.
    importlib.import_module("benchmarks.ooc").main()
