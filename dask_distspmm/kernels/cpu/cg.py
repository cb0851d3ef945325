"""The vector arithmetic of conjugate gradients, fused into few passes.

Each column is a separate system. NumPy would make a temporary for each term, and is slow
along rows of a few numbers. So a matrix is walked as a flat array, a *stretch* of whole
rows at a time, against coefficients and sums that are tiled to the length of a stretch.
Matrices are in C order, and sums in double precision.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.numba_jit import kernel

#: The numbers in a stretch: enough to vectorize, and few enough for the first cache.
_STRETCH = 256


def column_dots(P: np.ndarray, Q: np.ndarray) -> np.ndarray:
    """The real part of each column's inner product."""
    sums = np.zeros((stretch_rows(P), P.shape[1]))
    call_flat(_dots, P, Q, sums)
    return sums.sum(axis=0)


def step_residual(
    R: np.ndarray, Q: np.ndarray, alpha: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """``R -= alpha * Q``. Returns each column's sum of squares, plain and row-weighted."""
    sums = np.zeros((2, stretch_rows(R), R.shape[1]))
    call_flat(_residual, R, Q, np.tile(alpha, stretch_rows(R)), weights, *sums)
    return sums.sum(axis=1)


def step_direction(
    X: np.ndarray,
    P: np.ndarray,
    R: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    weights: np.ndarray,
) -> None:
    """``X += alpha * P``, then ``P = weights * R + beta * P``, with weights by row."""
    call_flat(_direction, X, P, R, *np.tile([alpha, beta], stretch_rows(X)), weights)


def stretch_rows(matrix: np.ndarray) -> int:
    """The number of a matrix's rows in one stretch."""
    return int(_STRETCH // max(matrix.shape[1], 1) or 1)


@kernel()
def _dots(width: int, P: Any, Q: Any, sums: Any) -> None:
    for start in range(0, len(P), len(sums)):
        p, q = P[start : start + len(sums)], Q[start : start + len(sums)]
        for n in range(len(p)):
            sums[n] += np.float64(p[n].real) * q[n].real + p[n].imag * q[n].imag


@kernel()
def _residual(
    width: int, R: Any, Q: Any, alpha: Any, weights: Any, plain: Any, weighted: Any
) -> None:
    size = len(alpha)
    rows, spread = np.empty(size, np.uint32), np.empty(size)
    for n in range(size):
        rows[n] = n // width
    for start in range(0, len(R), size):
        r, q, w = R[start : start + size], Q[start:], weights[start // width :]
        for n in range(len(r)):
            spread[n] = w[rows[n]]
        for n in range(len(r)):
            r[n] = new = r[n] - alpha[n] * q[n]
            square = new.real * new.real + new.imag * new.imag
            plain[n] += square
            weighted[n] += spread[n] * square


@kernel()
def _direction(
    width: int, X: Any, P: Any, R: Any, alpha: Any, beta: Any, weights: Any
) -> None:
    size = len(alpha)
    rows, spread = np.empty(size, np.uint32), np.empty(size)
    for n in range(size):
        rows[n] = n // width
    for start in range(0, len(X), size):
        x, p, r = X[start : start + size], P[start:], R[start:]
        w = weights[start // width :]
        for n in range(len(x)):
            spread[n] = w[rows[n]]
        for n in range(len(x)):
            old = p[n]
            x[n] += alpha[n] * old
            p[n] = spread[n] * r[n] + beta[n] * old


def call_flat(function: Any, *arrays: np.ndarray) -> None:
    """Call ``function`` with the first array's width, and then every array flattened."""
    if arrays[0].size:
        function(arrays[0].shape[1], *(array.reshape(-1) for array in arrays))
