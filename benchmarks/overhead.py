"""What a product costs beyond its arithmetic, beside Dask's cheapest operations."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from benchmarks.products import WORKERS, row_chunks, settle, two_workers
from benchmarks.timing import check, operand

ROWS, COLUMNS, HOPS = 1000, 16, 100
Hop = Callable[[da.Array], da.Array]


def _chain(hop: Hop, x: da.Array, hops: int) -> da.Array:
    for _ in range(hops):
        x = hop(x)
    wait(x := x.persist())
    return x


def run(repeats: int) -> None:
    """Both of A's row blocks need rows from both workers."""
    M = sp.random_array((ROWS, ROWS), density=0.01, dtype="f4", format="csr", rng=0)
    M = sp.csr_array(sp.diags_array(1 / M.sum(1).clip(1e-9)) @ M, dtype="f4")
    X = operand(ROWS, COLUMNS)
    print(f"\nOverhead: {M.nnz:,} nonzeros, {COLUMNS} columns, {WORKERS} workers")
    with two_workers() as client:
        A, B = dsp.prepare(M), row_chunks(X, WORKERS, np.array, client)
        ours = partial(dsp.matmul, A, fuse=False)
        for hops, rounds, name, other in [
            (1, 20 * repeats, "b + 1", lambda b: b + 1),
            (HOPS, repeats, "x - x[::-1]", lambda x: x - x[::-1]),
        ]:
            expected = X
            for _ in range(hops):
                expected = M @ expected
            check("the product", _chain(ours, B, hops), expected)
            times: list[list[float]] = [[], []]
            for _ in range(rounds):
                for hop, seconds in zip((ours, other), times, strict=True):
                    settle(client)
                    start = time.perf_counter()
                    result = _chain(hop, B, hops)
                    seconds.append((time.perf_counter() - start) / hops)
                    del result
            own, theirs = map(statistics.median, times)
            what = "a product" if hops == 1 else f"a hop of {hops}"
            print(
                f"  {what}: {own * 1e3:.1f} ms, or {own / theirs:.2f} times "
                f"the {theirs * 1e3:.1f} ms of {name}",
                flush=True,
            )
