"""The gradients of a product that takes each row's largest or smallest terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.numba_jit import kernel


def extreme_gradients(
    block: Block, X: np.ndarray, result: np.ndarray, gradient: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the block's values and of X, given the ``gradient`` of ``result``.

    All arrays are floats of one dtype, in C order. Terms that tie share a gradient
    equally.
    """
    of_values, of_X = np.zeros(block.nnz, X.dtype), np.zeros(X.shape, X.dtype)
    flat = (x.reshape(-1) for x in (X, result, gradient, of_X))
    _backpropagate(
        block.indptr, block.indices, block.data, X.shape[1], *flat, of_values
    )
    return of_values, of_X


@kernel(inputs=7, fastmath={"reassoc"})
def _backpropagate(
    indptr: Any,
    indices: Any,
    values: Any,
    width: int,
    X: Any,
    result: Any,
    gradient: Any,
    of_X: Any,
    of_values: Any,
) -> None:
    ties, shares = np.empty(width, np.int32), np.empty(width, of_X.dtype)
    zero = of_X.dtype.type(0)
    for i in range(len(indptr) - 1):
        best, given = result[i * width :], gradient[i * width :]
        ties[:] = 0
        for p in range(indptr[i], indptr[i + 1]):
            value, row = values[p], X[indices[p] * width :]
            for k in range(width):
                ties[k] += value * row[k] == best[k]
        for k in range(width):
            shares[k] = given[k] / of_X.dtype.type(ties[k])
        for p in range(indptr[i], indptr[i + 1]):
            value, row, total = values[p], X[indices[p] * width :], zero
            target = of_X[indices[p] * width :]
            for k in range(width):
                x, share = row[k], shares[k]
                wins = value * x == best[k]
                target[k] += value * share if wins else zero
                total += x * share if wins else zero
            of_values[p] = total
