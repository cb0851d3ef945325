"""The sum of each row or column of a block, and of its squares."""

from __future__ import annotations

from typing import Any

import cupy

from dask_distspmm.kernels.algebra import rows_of
from dask_distspmm.kernels.blocks import Block


def line_sums(block: Block, axis: int, squares: bool = False) -> Any:
    lines, values = rows_of(block) if axis else block.indices, block.data.astype("f8")
    out = cupy.zeros((1 + squares, block.shape[1 - axis]), "f8")
    if block.nnz:  # which CuPy's bincount insists on
        out[0] = cupy.bincount(lines, values, out.shape[1])
        if squares:
            out[1] = cupy.bincount(lines, values * values, out.shape[1])
    return out.T.astype(block.data.dtype.kind + "8", copy=False)
