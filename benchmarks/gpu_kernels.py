"""Time the GPU kernels with device events. `gpu_check` runs this and reads its lines."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import dask
import numpy as np
import scipy.sparse as sp

from benchmarks.matrices import load
from benchmarks.timing import Expected, by_scipy, check, operand
from dask_distspmm.kernels import cpu, cuda
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.choice import KERNELS, chosen_kernel
from dask_distspmm.kernels.cuda.own import Variant
from dask_distspmm.kernels.cuda.soundness import dropped
from dask_distspmm.kernels.rows import Rows, TileFormat

TIMED_SET = ("road_ne", "web_cnr2000", "mesh_wave", "bow_20news")
WIDTHS, LEARNING_WIDTH = (128, 8, 1), 32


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
    """The device's bandwidth: the reads and writes of a copy between existing buffers."""
    target, source = cupy.zeros(size, "u1"), cupy.zeros(size, "u1")
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
    how = (size, runtime.memcpyDeviceToDevice, stream.ptr)
    copy = partial(runtime.memcpyAsync, target.data.ptr, source.data.ptr, *how)
    copy()
    return 2 * size / milliseconds(copy)


def as_exchanged(block: Block, B: Any) -> list[Rows]:
    """B as one of two workers gets it: its own tile, then the rows packed for it."""
    (total, width), half = B.shape, len(B) // 2
    layout, wanted = (
        TileFormat(0, (width,), B.dtype, True),
        cuda.rows_needed_by([(block, 0)], total),
    )
    remote = Rows([B[half:]], [(half, total)], total, layout)
    packed = Rows([cuda.pack(remote, wanted)], remote.spans, total, layout, wanted)
    return [Rows([B[:half]], [(0, half)], total, layout), packed]


def contenders(M: sp.csr_array, X: np.ndarray) -> dict[str, Callable[[], Any]]:
    block, B = cuda.to_block(M), cupy.asarray(X)
    out = cuda.empty((M.shape[0], X.shape[1]), X.dtype)
    matrix = cuda.to_matrix(block, is_matrix=True).copy()

    def through(name: str, steps: list[Rows]) -> Callable[[], Any]:
        with dask.config.set({"distspmm.gpu-kernel": name}):
            chosen = {chosen_kernel(Variant.of(block, 0, x, out)) for x in steps}
        kernel = KERNELS[name]

        def run() -> Any:
            if chosen != {kernel}:
                raise RuntimeError(f"{name} failed its check")
            for n, rows in enumerate(steps):
                kernel(block, 0, rows, out, n > 0)
            return out

        return run

    found, steps = {}, as_exchanged(block, B)
    for name in ("distspmm", "cusparse"):
        found[name] = through(name, [Rows.of(B)])
        found[f"{name} in 2 steps"] = through(name, steps)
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


def learning(
    kernels: Any, M: sp.csr_array, X: np.ndarray
) -> dict[str, Callable[[], Any]]:
    """The kernels of extremes and attention, on either backend."""
    put = cupy.asarray if kernels is cuda else np.asarray
    block, B, left = kernels.to_block(M), put(X), put(operand(M.shape[0], X.shape[1]))
    rows, out = Rows.of(B), kernels.empty(left.shape, X.dtype)

    def largest() -> Any:
        kernels.multiply(block, 0, rows, out, accumulate=False, reduce="max")
        return out

    def sddmm() -> Any:
        kernels.sample(block, 0, rows, left, values := block.data.copy())
        return values

    return {
        "max": largest,
        "its gradient": lambda: kernels.extreme_gradients(block, B, out, left)[0],
        "sddmm": sddmm,
        "softmax": partial(kernels.softmax, block),
    }


def timed(name: str, run: Callable[[], Any], expected: Expected, **rounds: int) -> Any:
    """Milliseconds, or None if it fails. An empty row's extreme is infinite."""
    try:
        result = run()
        host = result.cpu().numpy() if name == "pytorch" else result.get()
        check(
            name, np.nan_to_num(host, nan=np.nan) if name == "max" else host, expected
        )
        return milliseconds(run, **rounds)
    except Exception as error:
        print(f"{name}: {error!r}")
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path)
    parser.add_argument("--scale", type=int, default=20)
    options = parser.parse_args()
    bandwidth = bytes_per_millisecond(1 << options.scale + 10)
    for name, M in load(options.matrices, TIMED_SET, options.scale).items():
        M.sum_duplicates()
        for width in WIDTHS:
            X = operand(M.shape[1], width)
            expected = by_scipy(M, X)
            # Every byte once: A, the rows of B that it uses, and C.
            used = np.count_nonzero(np.bincount(M.indices)) * X[0].nbytes
            least = 8 * M.nnz + 4 * M.shape[0] + used + expected.values.nbytes
            row = {n: timed(n, run, expected) for n, run in contenders(M, X).items()}
            row = {"floor": least / bandwidth, **row}
            print(json.dumps({f"{name} x {width}": row}), flush=True)

        X, row = operand(M.shape[1], LEARNING_WIDTH), {}
        positive = abs(M)  # so that an error can be judged against the result
        on_the_host = learning(cpu, positive, X)
        for what, run in learning(cuda, positive, X).items():
            values = np.nan_to_num(on_the_host[what]())
            sizes = abs(values) + np.finfo("f4").smallest_normal / np.finfo("f4").eps
            row[what] = timed(what, run, Expected(values, sizes), repeats=3, batch=1)
        if failed := dropped():
            raise SystemExit(f"{failed} failed their checks, so others did their work")
        print(json.dumps({f"{name}, learning": row}), flush=True)


if __name__ == "__main__":
    main()
