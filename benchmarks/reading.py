"""Read large text files on two workers, beside SciPy and pandas on one thread.

Run as ``python -m benchmarks.reading``, on Linux. Then a file several times larger is
converted to a store by workers that can't hold it. The client is a process that does
nothing else, so that its peak memory is the reader's.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.io
import scipy.sparse as sp
from distributed import Client
from threadpoolctl import threadpool_limits

import dask_distspmm as dsp
from benchmarks.timing import (
    apart,
    check,
    in_memory,
    operand,
    peak_bytes,
    report,
    speedup,
    table,
)

ORDERS = ("by column", "by row", "shuffled")
#: Each file's suffix, its format, and the peer that reads it.
FORMS = {
    "mtx": ("Matrix Market", "`scipy.io.mmread`"),
    "csv": ("CSV", "`pandas.read_csv`"),
}
WORKERS = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}


def generated(entries: int, size: int, order: str, seed: int = 0) -> Any:
    """Values have all their digits. The collections' files are mostly by column."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(size, size=(2, entries), dtype="i4")
    rows[0] = columns[0] = size - 1  # an edge list doesn't give its shape
    M = sp.coo_array((rng.standard_normal(entries), (rows, columns)), (size, size))
    if order == "shuffled":
        return M
    return M.asformat("csr" if order == "by row" else "csc").tocoo()


def write(path: Path, entries: int, order: str, times: int = 1) -> np.ndarray:
    """Returns the matrix's fingerprint."""
    total = 0
    with path.open("wb") as file:
        for n in range(times):
            M = generated(entries, max(entries * times // 20, 1), order, n)
            total += fingerprint(M)
            if path.suffix == ".mtx":
                scipy.io.mmwrite(file, M)
                continue
            edges = pa.table({"src": M.row, "dst": M.col, "weight": M.data})
            pa.csv.write_csv(edges, file, pa.csv.WriteOptions(include_header=not n))
    return total


def fingerprint(block: Any) -> np.ndarray:
    """The product with a fixed random vector, by which matrices are compared."""
    return block @ operand(block.shape[1], 1, "f8")


def fingerprints(A: Any) -> np.ndarray:
    chunks, meta = (A.chunks[0], 1), np.empty((0, 0))
    return A.map_blocks(fingerprint, chunks=chunks, meta=meta).compute()


def peer(path: Path) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """What parses the file, and what makes CSR of that."""
    if path.suffix == ".mtx":
        return lambda: scipy.io.mmread(path, spmatrix=False), sp.csr_array
    return lambda: pd.read_csv(path), lambda t: sp.csr_array((t.weight, (t.src, t.dst)))


def race(path: Path, repeats: int) -> tuple[dict[str, float], np.ndarray]:
    """They take turns, since a machine's speed drifts."""
    parse, convert = peer(path)
    seconds: dict[str, list[float]] = {"parsing": [], "to CSR": [], "read": []}
    theirs = fingerprint(convert(parse()))  # which also loads the library to be limited
    with Client(**WORKERS), threadpool_limits(1):
        check("the peer", theirs, fingerprints(dsp.read(path)))
        for _ in range(repeats):
            time.sleep(0.5)  # for the workers to forget the last result
            start = time.perf_counter()
            parsed = parse()
            seconds["parsing"].append(time.perf_counter() - start)
            convert(parsed)
            seconds["to CSR"].append(time.perf_counter() - start)
            del parsed
            start = time.perf_counter()
            A = in_memory(dsp.read(path))
            seconds["read"].append(time.perf_counter() - start)
            result = fingerprints(A)
            del A
    return {name: statistics.median(times) for name, times in seconds.items()}, result


def converted(path: Path, limit: str) -> tuple[float, float, float, np.ndarray]:
    with Client(**WORKERS, memory_limit=limit) as client:
        workers, start = set(client.nthreads()), time.perf_counter()
        dsp.to_zarr(dsp.read(path), store := path.with_suffix(".zarr"))
        seconds = time.perf_counter() - start
        if set(client.nthreads()) != workers:
            raise AssertionError("a worker ran out of memory")
        peaks = max(client.run(peak_bytes).values()) / 1e6, peak_bytes() / 1e6
        return seconds, *peaks, fingerprints(dsp.read(store))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=20_000_000)
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=FORMS)
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--larger", type=int, default=5, help="times; 0 leaves it out")
    parser.add_argument("--memory-limit", default="1GiB", help="of each worker, then")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for form in options.forms:
            path, times = Path(folder, f"A.{form}"), {}
            for order in options.orders:
                expected = apart(write, path, options.entries, order)
                times[order], result = apart(race, path, options.repeats)
                check("read", result, expected)
            size = f"{options.entries:,} entries, {path.stat().st_size / 1e6:.0f} MB"
            ratios = [("read", "to CSR"), ("read", "parsing")]
            report(f"{FORMS[form][0]}: {size}", times, ratios, 0)
            rows.append([*FORMS[form], speedup(times.values(), "read", "to CSR")])
            path.unlink()
        table(["`read` of", "Peer", "Against the peer"], rows)
        if options.larger:
            path = Path(folder, "larger.csv")
            expected = apart(write, path, options.entries, "shuffled", options.larger)
            seconds, worker, client, result = apart(
                converted, path, options.memory_limit
            )
            check("to_zarr", result, expected)
            print(
                f"\nA shuffled CSV of {path.stat().st_size / 1e6:.0f} MB to a store, on "
                f"workers of {options.memory_limit}: {seconds:.1f} s. Peak of a worker "
                f"{worker:.0f} MB, of the client and scheduler {client:.0f} MB"
            )


if __name__ == "__main__":
    main()
