"""What a new process waits for: imports, compiling, and a new worker's first product."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.timing import rounded, table

_IMPORT = """
import time
start = time.perf_counter()
import dask.array, distributed
middle = time.perf_counter()
import dask_distspmm
print(middle - start, time.perf_counter() - middle)
"""
#: Given as text, so that the workers have no main module to import.
_PRODUCTS = """
import sys, time
import dask.array as da, numpy as np, scipy.sparse as sp
from distributed import Client, wait
import dask_distspmm as dsp

M = sp.random_array((4000, 4000), density=0.002, format="csr", dtype="f4", rng=0)
with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
    start = time.perf_counter()
    if sys.argv[1] == "used":
        wait(da.ones(8, chunks=1).persist())
    print(time.perf_counter() - start)
    for n, width in enumerate([32, 32, 7]):
        X = np.full((4000, width), n, "f4")
        start = time.perf_counter()
        C = (dsp.from_scipy(M, (2000, -1)) @ da.from_array(X, (2000, -1))).compute()
        print(time.perf_counter() - start)
        np.testing.assert_allclose(C, M @ X, 1e-5)
"""


def _seconds(program: str, cache: str, *args: str) -> list[float]:
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", program, *args]
    return [*map(float, subprocess.check_output(command, env=environment).split())]


def run(repeats: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        theirs, ours = np.median([_seconds(_IMPORT, cache) for _ in range(repeats)], 0)
        for what, state, rounds in [
            ("New workers, nothing compiled yet", "new", 1),
            ("New workers", "new", repeats),
            ("Workers that have run a Dask array", "used", repeats),
        ]:
            times = [_seconds(_PRODUCTS, cache, state) for _ in range(rounds)]
            stock, *products = np.median(times, 0)
            rows.append([what, *map(rounded, products)])
    table(["Start-up, seconds", "First product", "Second", "Another width"], rows)
    print(
        f"- Importing dask.array and distributed: {theirs:.2f} s. Then ours: {ours:.2f} s"
    )
    print(f"- Stock Dask's first array on new workers: {stock:.2f} s")
