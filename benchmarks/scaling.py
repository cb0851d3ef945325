"""How time and memory grow with the nonzeros, and how long large graphs take to build."""

from __future__ import annotations

import time
import tracemalloc
from functools import partial

import dask.array as da
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from benchmarks.matrices import banded
from benchmarks.timing import operand, race

BLOCKS = 1000


def _product(A: da.Array, B: da.Array) -> da.Array:
    return (A @ B).persist(scheduler="threads")


def growth(rows: int, repeats: int) -> None:
    print("\nGrowth: a banded matrix in 8 unprepared blocks, 128 columns, on threads")
    print(f"{'nonzeros':>12}{'ms':>9}{'ns each':>9}{'peak MB':>9}{'bytes each':>12}")
    for factor in (1, 2, 5, 10):
        M = banded(factor * rows)
        X = operand(M.shape[1], 128)
        A = dsp.from_scipy(M, chunks=-(-M.shape[0] // 8)).persist()
        run = partial(
            _product, A, da.from_array(X, chunks=(A.chunks[0], -1), name=False)
        )
        seconds = race({"ours": run}, M @ X, repeats)["ours"]
        time.sleep(2.5)  # until no freed buffer is kept, which would go uncounted
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{M.nnz:>12,}{seconds * 1e3:>9.1f}{seconds * 1e9 / M.nnz:>9.1f}"
            f"{peak / 1e6:>9.0f}{peak / M.nnz:>12.1f}"
        )


def building() -> None:
    print(f"\nBuilding A @ B with {BLOCKS} row blocks and {BLOCKS} tiles")
    M = sp.random_array((100 * BLOCKS,) * 2, density=1e-4, format="csr", rng=0)
    known = dsp.from_scipy(M, chunks=100)
    operands = {"from_scipy": known, "lazy": known.map_blocks(sp.csr_array)}
    B = da.ones((M.shape[1], 128), chunks=(100, -1))

    def measure(where: str) -> None:
        for name, A in operands.items():
            start = time.perf_counter()
            C = A @ B
            seconds = time.perf_counter() - start
            print(f"  {where}, A {name}: {seconds:.2f} s, {len(C.dask):,} tasks")

    measure("no cluster")
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        measure("2 workers")
