"""The vector arithmetic of LSQR. Sums and coefficients are on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.cg import column_dots


def recur(U: Any, Q: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    U[...] = new = to_device(a) * Q + to_device(b) * U
    return column_dots(new, new)


def recur_weighted(
    V: Any, Q: Any, L: Any, coefficients: np.ndarray, weights: Any
) -> np.ndarray:
    a, b, c = map(to_device, coefficients)
    V[...] = new = a * Q + b * L + c * V
    return np.array([column_dots(new, new), column_dots(new, weights[:, None] * new)])


def advance(X: Any, W: Any, V: Any, coefficients: np.ndarray) -> None:
    a, b, c = map(to_device, coefficients)
    X += a * W
    W[...] = b * V + c * W
