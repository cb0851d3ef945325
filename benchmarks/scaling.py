"""How time and memory grow with the nonzeros, and how long large graphs take to build."""

from __future__ import annotations

import gc
import time
import tracemalloc
from functools import partial

import dask.array as da
import numpy as np
import psutil
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks.matrices import banded
from benchmarks.products import two_workers
from benchmarks.timing import apart, by_scipy, check, in_memory, operand, race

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
        seconds = race({"ours": run}, by_scipy(M, X), repeats)["ours"]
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
            check(name, C.blocks[0], M[:100] @ np.ones(B.shape))

    measure("no cluster")
    with two_workers() as client:
        start = time.perf_counter()
        dsp.reports(client)
        print(f"  installing the plugins, once: {time.perf_counter() - start:.2f} s")
        measure("2 workers")


def _resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def loop(products: int = 500) -> None:
    """Dask keeps a span and metrics of every computation, so stock Dask grows too."""
    for ours in (True, False):
        kind = "our" if ours else "stock Dask's dense"
        print(f"\nMB resident over {products} of {kind} products, each with a new B")
        apart(_loop, products, ours)


def _loop(products: int, ours: bool) -> None:
    M = banded(20_000)
    with two_workers() as client:
        A = dsp.prepare(M) if ours else da.ones((8, M.shape[1]), chunks=(4, 5000))
        multiply = partial(dsp.matmul, granularity="fine", move="both")
        for n in range(1, products + 1):
            B = da.full((M.shape[1], 128), n, "f4", chunks=(5000, -1))
            product = multiply(A, B) if ours else A @ B
            in_memory(product)
            if n % 100 == 0:
                sizes = [_resident(), *client.run(_resident).values()]
                here, *workers = (f"{size / 1e6:.0f}" for size in sizes)
                print(
                    f"  {n}: client and scheduler {here}, workers {', '.join(workers)}"
                )
        if ours:
            check("the last product", product, by_scipy(M, B.compute()))
