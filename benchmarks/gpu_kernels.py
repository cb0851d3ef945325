"""Time the GPU kernels with device events. `gpu_check` runs this and reads its lines."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import dask
import numpy as np
import scipy.sparse as sp

from benchmarks.matrices import load
from benchmarks.timing import by_scipy, check, operand
from dask_distspmm.kernels import cuda
from dask_distspmm.kernels.cuda.choice import KERNELS, chosen_kernel
from dask_distspmm.kernels.rows import Layout, Rows

TIMED_SET = ("road_ne", "web_cnr2000", "mesh_wave", "bow_20news")


def milliseconds(run: Callable[[], Any], repeats: int = 7, batch: int = 5) -> float:
    """The median over batches, in which launching overlaps running."""
    times = []
    for _ in range(repeats):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(batch):
            run()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) / batch)
    return statistics.median(times)


def bytes_per_millisecond(size: int) -> float:
    """Read and written by a copy on the device."""
    source = cupy.zeros(size, "u1")
    source.copy()
    return 2 * size / milliseconds(source.copy)


def contenders(M: sp.csr_array, X: np.ndarray) -> dict[str, Callable[[], Any]]:
    block, B = cuda.to_block(M), cupy.asarray(X)
    rows = Rows([B], [(0, len(X))], len(X), Layout(0, X.shape[1:], X.dtype, True))
    out = cuda.empty((M.shape[0], X.shape[1]), X.dtype)
    matrix = cuda.to_matrix(block, is_matrix=True).copy()

    def through(name: str) -> Callable[[], Any]:
        def run() -> Any:
            with dask.config.set({"distspmm.gpu-kernel": name}):
                kernel = chosen_kernel(X.dtype)
            if kernel is not KERNELS[name]:
                raise RuntimeError(f"{name} failed its check")
            kernel(block, 0, rows, out, False)
            return out

        return run

    found = {name: through(name) for name in ("distspmm", "cusparse")}
    found["cupy @"] = lambda: matrix @ B
    try:
        import torch
    except ImportError:
        return found
    if torch.cuda.is_available():
        arrays = (
            torch.from_dlpack(x) for x in (block.indptr, block.indices, block.data)
        )
        A, dense = torch.sparse_csr_tensor(*arrays, M.shape), torch.from_dlpack(B)
        found["pytorch"] = lambda: A @ dense
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path)
    parser.add_argument("--scale", type=int, default=20)
    options = parser.parse_args()
    bandwidth = bytes_per_millisecond(1 << options.scale + 10)
    for name, M in load(options.matrices, TIMED_SET, options.scale).items():
        M.sum_duplicates()
        X = operand(M.shape[1], 128)
        expected = by_scipy(M, X)
        # Every byte once: A, the rows of B that it uses, and C.
        used = np.count_nonzero(np.bincount(M.indices)) * X[0].nbytes
        least = 8 * M.nnz + 4 * M.shape[0] + used + expected.values.nbytes
        row: dict[str, Any] = {"floor": least / bandwidth}
        for contender, run in contenders(M, X).items():
            try:
                result = run()
                host = result.cpu().numpy() if contender == "pytorch" else result.get()
                check(contender, host, expected)
                row[contender] = milliseconds(run)
            except Exception as error:
                print(f"{contender} on {name}: {error!r}")
                row[contender] = None
        print(json.dumps({name: row}), flush=True)


if __name__ == "__main__":
    main()
