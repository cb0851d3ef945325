"""The kernel on one thread, beside SciPy and Intel MKL. Each gets new memory for C."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.command import processor
from benchmarks.mkl import library
from benchmarks.timing import Times, by_scipy, medians, operand, race, report
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.rows import Rows, TileFormat

#: The headline is over the first two.
CASES = [(n, "f4") for n in (32, 128, 1, 3, 8, 50, 200)] + [(32, "f8"), (128, "f8")]


def _mkl() -> Callable[..., Any] | None:
    library()  # which says where it lies
    try:
        from sparse_dot_mkl import dot_product_mkl, mkl_get_version
    except ImportError:
        print("MKL is left out: it needs the 'bench' extra and an x86 processor.")
        return None
    print(f"MKL runs its code for: {mkl_get_version()[5]}")
    return dot_product_mkl


def product(block: Block, B: np.ndarray, spare: int = 0) -> np.ndarray:
    rows = Rows([B], [(0, len(B))], len(B), TileFormat(0, B.shape[1:], B.dtype))
    out = cpu.empty((block.shape[0], B.shape[1]), B.dtype, spare)
    cpu.multiply(block, 0, rows, out, accumulate=False)
    return out


def _new_memory(shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
    cpu.empty(shape, dtype).reshape(-1)[:: mmap.PAGESIZE // dtype.itemsize] = 0


def run(matrices: Mapping[str, Any], repeats: int) -> None:
    mkl, tables = _mkl(), {}
    for columns, dtype in CASES:
        times = {}
        for name, M in matrices.items():
            A, B = M.astype(dtype), operand(M.shape[1], columns, dtype)
            contenders = {
                "ours": partial(product, to_block(A), B),
                "SciPy": partial(A.dot, B),
            }
            if mkl:
                contenders["MKL"] = partial(mkl, A, B)
            times[name] = race(contenders, by_scipy(A, B), repeats)
            faults = partial(_new_memory, (M.shape[0], columns), B.dtype)
            times[name] |= medians({"new memory alone": faults}, 1)
        title = f"Kernel, one thread, {columns} columns of {np.dtype(dtype)}"
        report(title, times, [("ours", "SciPy"), ("ours", "MKL")], 2)
        tables[f"{columns}, {np.dtype(dtype)}"] = list(times.items())
    first, second, *_ = tables.values()
    _summary({"32 and 128, float32": first + second, **tables})


def _summary(tables: Mapping[str, list[tuple[str, Times]]]) -> None:
    print(f"\nKernel, one thread of {processor()}: the geometric mean, and the lowest")
    for columns, rows in tables.items():
        cells = []
        for peer in [peer for peer in ("SciPy", "MKL") if peer in rows[0][1]]:
            ratios = [(times[peer] / times["ours"], name) for name, times in rows]
            mean, (low, where) = geometric_mean(x for x, _ in ratios), min(ratios)
            cells.append(f"{mean:.2f}x {peer} ({low:.2f}x, {where})".ljust(42))
        print(f"  {columns:<21}{''.join(cells).rstrip()}", flush=True)
