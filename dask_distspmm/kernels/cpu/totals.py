"""The sum of each row or column of a block, and of its squares, in one pass."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of


def line_sums(block: Block, axis: int, squares: bool = False) -> np.ndarray:
    """Along ``axis``, of float32, float64 or int64 values, in 64 bits.

    The result has a column of sums and, if asked, one of sums of squares.
    """
    wide = np.dtype(block.data.dtype.kind + "8")
    compensates = block.data.dtype == "f8"
    out = np.zeros((block.shape[1 - axis], 1 + squares + compensates), wide)
    kernel = _kernel(block.indices.dtype, block.data.dtype, wide)
    kernel(block.indptr, block.indices, block.data, axis, squares, compensates, out)
    if compensates:
        np.add(out[:, 0], out[:, -1], out=out[:, 0], where=np.isfinite(out[:, -1]))
    return out[:, : 1 + squares]


@functools.cache
def _kernel(index: np.dtype[Any], value: np.dtype[Any], wide: np.dtype[Any]) -> Any:
    arrays = map(vector_of, (index, index, value))
    out = numba.from_dtype(wide)[:, ::1]
    signature = numba.void(*arrays, numba.intp, numba.boolean, numba.boolean, out)
    return compile_variant(
        numba.njit, _add_up, signature, f"{index}{value}", nogil=True
    )


def _add_up(
    indptr: Any,
    indices: Any,
    data: Any,
    axis: int,
    squares: bool,
    compensates: bool,
    out: Any,
) -> None:
    # What rounding takes from a sum is added up beside it (Knuth's two-sum).
    last, zero = out.shape[1] - 1, out.dtype.type(0)
    if axis:
        for row in range(len(out)):
            total = squared = lost = zero
            for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
                value = zero + data[entry]
                before, total = total, total + value
                squared += value * value
                if compensates:
                    part = total - before
                    lost += (before - (total - part)) + (value - part)
            out[row, last] = lost if compensates else squared
            out[row, 0] = total
            if squares:
                out[row, 1] = squared
        return
    for entry in range(len(data)):
        column, value = np.uintp(indices[entry]), zero + data[entry]
        before = out[column, 0]
        out[column, 0] = total = before + value
        if squares:
            out[column, 1] += value * value
        if compensates:
            part = total - before
            out[column, last] += (before - (total - part)) + (value - part)
