"""Read a large Matrix Market file on two workers, beside SciPy on the same cores.

Run as ``python -m benchmarks.reading``. The client is a process of its own that does
nothing else, so that its peak memory is the reader's.
"""

from __future__ import annotations

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks.timing import apart, check, operand, report

ORDERS = ("by column", "by row", "shuffled")


def write(path: Path, entries: int, order: str) -> None:
    """Values have all their digits. The collections' files are mostly by column."""
    rng, size = np.random.default_rng(0), max(entries // 20, 1)
    rows, columns = rng.integers(size, size=(2, entries), dtype="i4")
    M = sp.coo_array((rng.standard_normal(entries), (rows, columns)), (size, size))
    if order != "shuffled":
        M = M.asformat("csr" if order == "by row" else "csc").tocoo()
    scipy.io.mmwrite(path, M)


def median_seconds(run: Callable[[], Any], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        time.sleep(0.3)  # for the workers to forget the last result
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
        del result
    return statistics.median(seconds)


def with_scipy(path: Path, repeats: int) -> tuple[float, np.ndarray]:
    M = scipy.io.mmread(path, spmatrix=False).tocsr()
    seconds = median_seconds(
        lambda: scipy.io.mmread(path, spmatrix=False).tocsr(), repeats
    )
    return seconds, M @ operand(M.shape[1], 1, "f8")


def fingerprint(block: Any) -> np.ndarray:
    return block @ operand(block.shape[1], 1, "f8")


def with_workers(path: Path, repeats: int) -> tuple[float, np.ndarray, float]:
    def run() -> Any:
        wait(A := dsp.read(path).persist())
        return A

    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        A = run()
        chunks, meta = (A.chunks[0], 1), np.empty((0, 0))
        result = A.map_blocks(fingerprint, chunks=chunks, meta=meta).compute()
        del A
        seconds = median_seconds(run, repeats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, result, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=20_000_000)
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    times, peaks = {}, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "A.mtx")
        for order in options.orders:
            apart(write, path, options.entries, order)
            theirs, expected = apart(with_scipy, path, options.repeats)
            ours, result, peak = apart(with_workers, path, options.repeats)
            check("read", result, expected)
            times[order] = {"mmread": theirs, "read": ours}
            peaks.append(peak)
        size = path.stat().st_size / 1e6
    title = f"Matrix Market to CSR: {options.entries:,} entries, {size:.0f} MB"
    report(title, times, [("read", "mmread")])
    print(f"  the client's peak memory, scheduler included: {max(peaks):.0f} MB")


if __name__ == "__main__":
    main()
