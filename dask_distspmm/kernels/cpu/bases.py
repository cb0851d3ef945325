"""Project a few long vectors on a basis of many. Each vector is a row of a C-ordered array.

BLAS repacks the basis for each product, which for so few vectors takes four times as long
as reading it. Here the basis is read once, while a stretch of the vectors stays in cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.numba_jit import kernel

#: With more vectors than this, BLAS repays its repacking.
_FEW = 4
#: The numbers of each vector that are taken at a time, so that they stay in the cache.
_STRETCH = 1024


def inner_products(basis: np.ndarray, block: np.ndarray) -> np.ndarray:
    """``basis.conj() @ block.T``. On either backend, the result is on the host."""
    if block.dtype.kind == "c":
        return (basis @ block.conj().T).conj()
    if len(block) > _FEW:
        return basis @ block.T
    parts = np.zeros((len(basis), len(block)), block.dtype)
    _project(basis, block, parts)
    return parts


def subtract_parts(basis: np.ndarray, block: np.ndarray, parts: np.ndarray) -> None:
    """``block -= parts.T @ basis``, with ``parts`` on the host. Zeros may save time."""
    if block.dtype.kind == "c" or len(block) > _FEW:
        block -= parts.T @ basis
    else:
        _subtract(basis, block, np.ascontiguousarray(parts))


@kernel(fastmath={"reassoc", "contract"})
def _project(basis: Any, block: Any, parts: Any) -> None:
    # Two by two, so that each load serves twice. An odd last one is taken twice.
    for start in range(0, block.shape[1], _STRETCH):
        for i in range(0, len(basis), 2):
            i2, stretch = min(i + 1, len(basis) - 1), slice(start, start + _STRETCH)
            for j in range(0, len(block), 2):
                j2 = min(j + 1, len(block) - 1)
                u = basis[i][stretch]
                v = basis[i2][stretch]
                x = block[j][stretch]
                y = block[j2][stretch]
                ux = uy = vx = vy = parts.dtype.type(0)
                for n in range(len(u)):
                    ux, uy = ux + u[n] * x[n], uy + u[n] * y[n]
                    vx, vy = vx + v[n] * x[n], vy + v[n] * y[n]
                parts[i, j] += ux
                parts[i, j2] += uy * (j2 > j)
                parts[i2, j] += vx * (i2 > i)
                parts[i2, j2] += vy * (i2 > i and j2 > j)


@kernel(fastmath={"reassoc", "contract"})
def _subtract(basis: Any, block: Any, parts: Any) -> None:
    for start in range(0, block.shape[1], _STRETCH):
        for i in range(len(basis)):
            v = basis[i, start : start + _STRETCH]
            for j in range(len(block)):
                w, part = block[j, start : start + _STRETCH], parts[i, j]
                for n in range(len(w) if part else 0):
                    w[n] -= part * v[n]
