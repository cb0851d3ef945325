"""Convert between float32 and bfloat16, its upper 16 bits, which are held as uint16."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.numba_jit import kernel
from dask_distspmm.kernels.memory import empty


def narrow(values: np.ndarray, spare: int = 0) -> np.ndarray:
    """Round C-ordered float32 to nearest, ties to even.

    NaN stays NaN, infinity stays infinite, and finite numbers stay finite.
    """
    halves = empty(values.shape, np.dtype("u2"), spare)
    _round(values.reshape(-1).view("u4"), halves.reshape(-1))
    return halves


def widen(halves: np.ndarray, spare: int = 0) -> np.ndarray:
    bits = empty(halves.shape, np.dtype("u4"), spare)
    return np.left_shift(halves, 16, out=bits, dtype="u4").view("f4")


@kernel(inputs=1)
def _round(bits: Any, halves: Any) -> None:
    for i in range(len(bits)):
        upper = bits[i] >> 16
        magnitude = bits[i] & 0x7FFFFFFF
        rounded = (bits[i] + 0x7FFF + (upper & 1)) >> 16
        kept = upper | 0x40 * (magnitude > 0x7F800000)
        halves[i] = kept if magnitude >= 0x7F7F8000 else rounded
