"""The kernel on one thread, beside SciPy and Intel MKL. Each gets new memory for C."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import by_scipy, operand, race, report
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.rows import Layout, Rows

CASES = [
    (32, "f4"),
    (128, "f4"),
    (1, "f4"),
    (7, "f4"),
    (50, "f4"),
    (32, "f8"),
    (128, "f8"),
]


def _mkl() -> Callable[..., Any] | None:
    os.environ["MKL_NUM_THREADS"] = "1"
    for library in Path(sys.prefix).glob("lib/libmkl_rt.so*"):
        os.environ.setdefault("MKL_RT", str(library))
    try:
        from sparse_dot_mkl import dot_product_mkl
    except ImportError:
        print("MKL is left out: it needs the 'bench' extra and an x86 processor.")
        return None
    return dot_product_mkl


def product(block: Block, B: np.ndarray, spare: int = 0) -> np.ndarray:
    rows = Rows([B], [(0, len(B))], len(B), Layout(0, B.shape[1:], B.dtype))
    out = cpu.empty((block.shape[0], B.shape[1]), B.dtype, spare)
    cpu.multiply(block, 0, rows, out, accumulate=False)
    return out


def run(matrices: Mapping[str, Any], repeats: int) -> None:
    mkl = _mkl()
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
        title = f"Kernel, one thread, {columns} columns of {np.dtype(dtype)}"
        report(title, times, [("ours", "SciPy"), ("ours", "MKL")])
