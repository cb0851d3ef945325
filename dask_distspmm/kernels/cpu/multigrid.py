"""The vector arithmetic of a V-cycle, in one pass for each step, on C-ordered matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.cg import call_flat
from dask_distspmm.kernels.cpu.numba_jit import kernel


def weigh_rows(out: np.ndarray, B: np.ndarray, weights: np.ndarray) -> None:
    """``out = weights * B``, with weights by row."""
    call_flat(_weigh, out, B, weights)


def smooth(X: np.ndarray, B: np.ndarray, Q: np.ndarray, weights: np.ndarray) -> None:
    """``X += weights * (B - Q)``."""
    call_flat(_smooth, X, B, Q, weights)


@kernel()
def _weigh(width: int, out: Any, B: Any, weights: Any) -> None:
    if width == 1:
        for i in range(len(out)):
            out[i] = weights[i] * B[i]
        return
    for i in range(len(weights)):
        for n in range(np.uintp(i * width), np.uintp((i + 1) * width)):
            out[n] = weights[i] * B[n]


@kernel()
def _smooth(width: int, X: Any, B: Any, Q: Any, weights: Any) -> None:
    if width == 1:
        for i in range(len(X)):
            X[i] += weights[i] * (B[i] - Q[i])
        return
    for i in range(len(weights)):
        for n in range(np.uintp(i * width), np.uintp((i + 1) * width)):
            X[n] += weights[i] * (B[n] - Q[n])
