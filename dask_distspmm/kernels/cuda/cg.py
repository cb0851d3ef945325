"""The vector arithmetic of conjugate gradients. Sums and coefficients are on the host."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device


def _dots(P: Any, Q: Any) -> Any:
    return (P.conj() * Q).real.sum(axis=0, dtype="f8")


def column_dots(P: Any, Q: Any) -> np.ndarray:
    return _dots(P, Q).get()


def step_residual(R: Any, Q: Any, alpha: np.ndarray, weights: Any) -> np.ndarray:
    R -= to_device(alpha) * Q
    both = cupy.concatenate([_dots(R, R), _dots(R, weights[:, None] * R)])
    return both.get().reshape(2, -1)


def step_direction(
    X: Any, P: Any, R: Any, alpha: np.ndarray, beta: np.ndarray, weights: Any
) -> None:
    X += to_device(alpha) * P
    P *= to_device(beta)
    P += weights[:, None] * R
