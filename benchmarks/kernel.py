"""The kernel on one thread, beside SciPy and Intel MKL. Each gets new memory for C."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.mkl import library
from benchmarks.timing import (
    Times,
    by_scipy,
    medians,
    operand,
    race,
    report,
    speedup,
    table,
)
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.rows import Rows, TileFormat

#: B's columns and type.
CASES = [(n, "f4") for n in (1, 3, 8, 32, 50, 128, 200)] + [(32, "f8"), (128, "f8")]
#: Matrices of fewer nonzeros are summarised apart, since they fit in the caches.
LARGE = 2_000_000


def _mkl() -> Callable[..., Any] | None:
    library()  # which sets MKL_RT, for sparse_dot_mkl to find it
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


def run(
    matrices: Mapping[str, Any], repeats: int, widths: Sequence[int] | None
) -> None:
    """``widths`` are float32 columns to time in place of `CASES`."""
    mkl, cases = _mkl(), {}
    for columns, dtype in [(n, "f4") for n in widths] if widths else CASES:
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
        cases[f"{columns}, {np.dtype(dtype)}"] = times
    _summary(matrices, cases, ["SciPy", "MKL"] if mkl else ["SciPy"])


def _summary(
    matrices: Mapping[str, Any],
    cases: Mapping[str, Mapping[str, Times]],
    peers: Sequence[str],
) -> None:
    sizes = {
        "Large": [name for name, M in matrices.items() if M.nnz >= LARGE],
        "Small": [name for name, M in matrices.items() if M.nnz < LARGE],
    }
    columns = [(size, peer) for size, names in sizes.items() if names for peer in peers]
    chosen = {case: [times] for case, times in cases.items()} | {"All": cases.values()}

    def cell(case: str, size: str, peer: str) -> str:
        rows = (times[name] for times in chosen[case] for name in sizes[size])
        return speedup(rows, "ours", peer)

    table(
        [
            "The kernel, by columns",
            *(f"{size}, against {peer}" for size, peer in columns),
        ],
        [[case, *(cell(case, *column) for column in columns)] for case in chosen],
    )
