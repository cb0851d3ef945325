"""The sum of each row or column of a block."""

from __future__ import annotations

from typing import Any

import cupy

from dask_distspmm.kernels.blocks import Block


def line_sums(block: Block, axis: int) -> Any:
    length, wide = block.shape[1 - axis], block.data.dtype.kind + "8"
    if not block.nnz:  # CuPy 14.0.1's bincount fails on empty input
        return cupy.zeros(length, wide)
    lines = block.entry_rows() if axis else block.indices
    return cupy.bincount(lines, block.data.astype("f8"), length).astype(wide)
