"""The dense Gram matrix ``A' A`` of real blocks with few columns, in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import floating

#: BLAS multiplies a pair of numbers about this many times as fast as the sparse kernel.
_DENSE_GAIN = 12
#: Rows are made dense in slabs of this many numbers, to bound their memory. A slab may
#: always be as large as the result.
_SLAB = 1 << 18


def gram_and_sums(blocks: Sequence[Block]) -> Any:
    """The Gram matrix of vertically stacked blocks, and their column sums below it.

    Only the upper triangle of the Gram matrix is valid.
    """
    dtype, width = floating(blocks[0].data.dtype), blocks[0].shape[1]
    block = algebra.stacked([algebra.cast(each, dtype) for each in blocks], 0)
    block, out = (
        algebra.canonical(block),
        namespace(block.data).zeros((width + 1, width)),
    )
    if block.nnz:
        with np.errstate(over="ignore", invalid="ignore"):
            out[width] = backend(block.on_device).line_sums(block, 0)
            (cpu.add_pairs if _suits_sparse_kernel(block) else _add_slabs)(
                block, out[:width]
            )
    return out


def _suits_sparse_kernel(block: Block) -> bool:
    """Whether the sparse kernel is predicted to beat BLAS on dense slabs."""
    if block.on_device:
        return False
    lengths, (height, width) = np.diff(block.indptr).astype("f8"), block.shape
    return bool(_DENSE_GAIN * (lengths @ lengths) < height * width**2)


def _add_slabs(block: Block, out: Any) -> None:
    height, width = block.shape
    for top in range(0, height, step := max(width, _SLAB // width)):
        rows = block.rows(top, min(top + step, height))
        slab = algebra.to_array(algebra.cast(rows, out.dtype))
        out += slab.T @ slab
