"""The vector arithmetic of conjugate gradients, each column for itself, in few passes.

NumPy would make a temporary for each term, and is slow along rows of a few numbers.
Arrays are matrices in C order, of one dtype. Sums are in double precision.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.cpu.compiling import compile_variant


def column_dots(P: np.ndarray, Q: np.ndarray) -> np.ndarray:
    """The real part of each column's inner product."""
    sums = np.zeros(P.shape[1])
    _compiled(_dots, P.dtype)(P, Q, sums)
    return sums


def step_residual(
    R: np.ndarray, Q: np.ndarray, alpha: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """``R -= alpha * Q``. Gives each column's sum of squares, then with rows weighted."""
    sums = np.zeros((2, R.shape[1]))
    _compiled(_residual, R.dtype)(R, Q, alpha, weights, *sums)
    return sums


def step_direction(
    X: np.ndarray,
    P: np.ndarray,
    R: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    weights: np.ndarray,
) -> None:
    """``X += alpha * P``, then ``P = weights * R + beta * P``, with weights by row."""
    _compiled(_direction, X.dtype)(X, P, R, alpha, beta, weights)


def _dots(P: Any, Q: Any, sums: Any) -> None:
    for i in range(P.shape[0]):
        for j in range(P.shape[1]):
            sums[j] += _dot(P[i, j], Q[i, j])


def _residual(
    R: Any, Q: Any, alpha: Any, weights: Any, plain: Any, weighted: Any
) -> None:
    for i in range(R.shape[0]):
        weight = weights[i]
        for j in range(R.shape[1]):
            R[i, j] = r = R[i, j] - alpha[j] * Q[i, j]
            plain[j] += (square := _dot(r, r))
            weighted[j] += weight * square


def _direction(X: Any, P: Any, R: Any, alpha: Any, beta: Any, weights: Any) -> None:
    for i in range(X.shape[0]):
        weight = weights[i]
        for j in range(X.shape[1]):
            p = P[i, j]
            X[i, j] += alpha[j] * p
            P[i, j] = weight * R[i, j] + beta[j] * p


@numba.extending.register_jitable
def _dot(x: Any, y: Any) -> Any:
    return np.float64(x.real) * y.real + np.float64(x.imag) * y.imag


@functools.cache
def _compiled(function: Any, dtype: np.dtype[Any]) -> Any:
    matrices = 3 if function is _direction else 2
    vectors = function.__code__.co_argcount - matrices
    arguments = [numba.from_dtype(dtype)[:, ::1]] * matrices + [types.f8[::1]] * vectors
    signature = types.void(*arguments)
    return compile_variant(numba.njit, function, signature, str(dtype), nogil=True)
