"""Time the exchange and `spmd` on a cluster's GPU workers. `gpu_check` runs this."""

from __future__ import annotations

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks.matrices import load
from benchmarks.timing import by_scipy, check, medians, operand
from dask_distspmm.kernels.cuda.choice import dropped

HOPS = 20


def _product(A: da.Array, B: da.Array, **options: Any) -> da.Array:
    wait(C := dsp.matmul(A, B, **options).persist())
    return C


def _walk(A: Any, X: Any) -> tuple[Any, float]:
    """One hop's result, and the seconds for each of some more."""
    first = A @ X
    A.allreduce(first[:1].sum())  # which waits for the device
    start = time.perf_counter()
    for _ in range(HOPS):
        last = A @ X
    A.allreduce(last[:1].sum())
    return first, A.allreduce((time.perf_counter() - start) / HOPS, "max")


def milliseconds(client: Client, M: sp.csr_array, X: np.ndarray) -> dict[str, float]:
    A, expected = dsp.prepare(dsp.to_gpu(M)), by_scipy(M, X)
    wait(B := dsp.place(dsp.to_gpu(X), A).persist())
    products = {
        "tiles": partial(_product, A, B, granularity="coarse", move="rows"),
        "rows": partial(_product, A, B, granularity="fine", move="rows"),
        "sums": partial(_product, A, B, move="sums"),
    }
    for name, product in products.items():
        check(name, dsp.to_cpu(product()), expected)
        if not dsp.reports(client)[-1].measured.traffic.any():
            raise AssertionError(f"no {name} were exchanged")
    seconds = medians(products, 3)
    result, seconds["a hop of spmd"] = dsp.spmd(_walk, A, B)
    check("spmd", dsp.to_cpu(result), expected)
    return {name: 1e3 * each for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", required=True, help="the scheduler's address")
    parser.add_argument("--matrices", type=Path)
    parser.add_argument("--scale", type=int, default=20)
    options = parser.parse_args()
    matrices = load(options.matrices, ["mesh_wave"], max(options.scale - 2, 8))
    with Client(options.cluster) as client:
        for name, M in matrices.items():
            row = milliseconds(client, M, operand(M.shape[1], 128))
            if any((failed := client.run(dropped)).values()):
                raise SystemExit(f"these kernels failed their checks: {failed}")
            print(json.dumps({f"{name}, 2 workers": row}), flush=True)


if __name__ == "__main__":
    main()
