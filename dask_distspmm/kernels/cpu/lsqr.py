"""The vector arithmetic of LSQR, in one pass for each step. It walks matrices as `cg` does.

Coefficients are real, with one for each column.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.cg import call_flat, stretch_rows
from dask_distspmm.kernels.cpu.numba_jit import kernel


def recur(U: np.ndarray, Q: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``U = a * Q + b * U``. Returns each column's sum of squares."""
    sums = np.zeros((stretch_rows(U), U.shape[1]))
    call_flat(_recur, U, Q, *np.tile([a, b], len(sums)), sums)
    return sums.sum(axis=0)


def recur_weighted(
    V: np.ndarray,
    Q: np.ndarray,
    L: np.ndarray,
    coefficients: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """``V = a * Q + b * L + c * V``, where ``a, b, c = coefficients``.

    Returns each column's sum of squares, plain and with rows weighted.
    """
    sums = np.zeros((2, rows := stretch_rows(V), V.shape[1]))
    call_flat(_recur_weighted, V, Q, L, *np.tile(coefficients, rows), weights, *sums)
    return sums.sum(axis=1)


def advance(
    X: np.ndarray, W: np.ndarray, V: np.ndarray, coefficients: np.ndarray
) -> None:
    """``X += a * W``, then ``W = b * V + c * W``, where ``a, b, c = coefficients``."""
    call_flat(_advance, X, W, V, *np.tile(coefficients, stretch_rows(X)))


def add_column_squares(
    indices: np.ndarray, values: np.ndarray, scale: float, sums: np.ndarray
) -> None:
    """``sums[indices] += abs(scale * values) ** 2``, with repeats. Only on the host."""
    _column_squares(indices, values, scale, sums)


@kernel()
def _recur(width: int, U: Any, Q: Any, a: Any, b: Any, sums: Any) -> None:
    for start in range(0, len(U), len(a)):
        u, q = U[start : start + len(a)], Q[start:]
        for n in range(len(u)):
            u[n] = new = a[n] * q[n] + b[n] * u[n]
            sums[n] += new.real * new.real + new.imag * new.imag


@kernel()
def _recur_weighted(
    width: int,
    V: Any,
    Q: Any,
    L: Any,
    a: Any,
    b: Any,
    c: Any,
    weights: Any,
    plain: Any,
    weighted: Any,
) -> None:
    size = len(a)
    rows, spread = (np.arange(size) // width).astype(np.uint32), np.empty(size)
    for start in range(0, len(V), size):
        v, q, lower = V[start : start + size], Q[start:], L[start:]
        w = weights[start // width :]
        if width > 1:
            for n in range(len(v)):
                spread[n] = w[rows[n]]
            w = spread
        for n in range(len(v)):
            v[n] = new = a[n] * q[n] + b[n] * lower[n] + c[n] * v[n]
            square = new.real * new.real + new.imag * new.imag
            plain[n] += square
            weighted[n] += w[n] * square


@kernel()
def _advance(width: int, X: Any, W: Any, V: Any, a: Any, b: Any, c: Any) -> None:
    for start in range(0, len(X), len(a)):
        x, w, v = X[start : start + len(a)], W[start:], V[start:]
        for n in range(len(x)):
            old = w[n]
            x[n] += a[n] * old
            w[n] = b[n] * v[n] + c[n] * old


@kernel(inputs=2)
def _column_squares(indices: Any, data: Any, scale: float, sums: Any) -> None:
    for entry in range(len(data)):
        value = scale * data[entry]
        square = value.real * value.real + value.imag * value.imag
        sums[np.uintp(indices[entry])] += square
