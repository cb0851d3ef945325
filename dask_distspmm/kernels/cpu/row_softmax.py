"""The softmax of each row of a block.

It takes three passes, so that NumPy's `exp` can be used: Numba's is not vectorized.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.numba_jit import kernel


def softmax(block: Block) -> np.ndarray:
    """Return the new values for a block of floats that has no duplicates."""
    out = np.empty(block.nnz, block.data.dtype)
    _subtract_row_max(block.indptr, block.data, out)
    with np.errstate(under="ignore"):
        np.exp(out, out)
    _divide_by_row_sum(block.indptr, out, out)
    return out


@kernel(inputs=2)
def _subtract_row_max(indptr: Any, values: Any, out: Any) -> None:
    for row in range(len(indptr) - 1):
        start, stop = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        largest = out.dtype.type(-np.inf)
        for entry in range(start, stop):
            largest = values[entry] if values[entry] > largest else largest
        for entry in range(start, stop):
            out[entry] = values[entry] - largest


@kernel(inputs=2)
def _divide_by_row_sum(indptr: Any, values: Any, out: Any) -> None:
    for row in range(len(indptr) - 1):
        start, stop = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        total = lost = 0.0
        for entry in range(start, stop):
            before, total = total, total + values[entry]
            if out.itemsize == 8:  # Knuth's two-sum
                part = total - before
                lost += (before - (total - part)) + (values[entry] - part)
        share = out.dtype.type(1 / (total + lost))
        for entry in range(start, stop):
            out[entry] *= share
