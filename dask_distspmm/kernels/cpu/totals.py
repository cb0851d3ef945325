"""The sum of each row or column of a block, and the variance of each column."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.intrinsics import prefetch
from dask_distspmm.kernels.cpu.numba_jit import kernel

#: How many entries ahead a column's sum is prefetched.
_AHEAD = 64
#: If the mean square is over this many times the variance, the one-pass formula loses too
#: many bits.
_CANCELLED = 8


def line_sums(block: Block, axis: int) -> np.ndarray:
    """Sum float32, float64 or int64 values along ``axis``, in 64 bits."""
    wide, compensates = np.dtype(block.data.dtype.kind + "8"), block.data.dtype == "f8"
    out = np.zeros((block.shape[1 - axis], 1 + compensates), wide)
    _add(block.indptr, block.indices, block.data, axis, out)
    if not compensates:
        return out[:, 0]
    return out[:, 0] + np.where(np.isfinite(out[:, 1]), out[:, 1], 0)


def column_spreads(block: Block, dtype: np.dtype[Any]) -> np.ndarray | None:
    """Each column's mean and its sum of squared deviations, in one pass.

    Returns None if cancellation would spoil a column, such as a full and nearly constant
    one.
    """
    sums, out = np.zeros((block.shape[1], 2)), np.empty((2, block.shape[1]), dtype)
    is_sound = _moments(block.indices, block.data, block.shape[0], sums, out)
    return out if is_sound else None


@kernel(inputs=3)
def _add(indptr: Any, indices: Any, data: Any, axis: int, out: Any) -> None:
    # A second column of `out` collects the rounding errors (Knuth's two-sum).
    compensates, zero = out.shape[1] == 2, out.dtype.type(0)
    if axis:
        for row in range(len(out)):
            total = lost = zero
            for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
                before, total = total, total + data[entry]
                if compensates:
                    part = total - before
                    lost += (before - (total - part)) + (data[entry] - part)
            out[row, -1] = lost
            out[row, 0] = total
        return
    base, last = np.int64(out.ctypes.data), len(data) - 1
    for entry in range(len(data)):
        prefetch(base + out.strides[0] * indices[min(entry + _AHEAD, last)], 1)
        column = np.uintp(indices[entry])
        before = out[column, 0]
        out[column, 0] = total = before + data[entry]
        if compensates:
            part = total - before
            out[column, 1] += (before - (total - part)) + (data[entry] - part)


@kernel(inputs=2)
def _moments(indices: Any, data: Any, height: int, sums: Any, out: Any) -> bool:
    base, last, flat = np.int64(sums.ctypes.data), len(data) - 1, sums.ravel()
    for entry in range(len(data)):
        prefetch(base + 16 * indices[np.uintp(min(entry + _AHEAD, last))], 1)
        at, value = 2 * np.int64(indices[entry]), np.float64(data[entry])
        flat[np.uintp(at)] += value
        flat[np.uintp(at + 1)] += value * value
    share, is_sound = 1 / max(height, 1), True
    for column in range(len(sums)):
        total, squares = flat[2 * column], flat[2 * column + 1]
        spread = squares - total * total * share
        out[0, column], out[1, column] = total * share, spread
        is_sound &= spread * _CANCELLED >= squares
    return is_sound
