"""A block of `sddmm`, which the engine takes through a product's steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block, chunk_of
from dask_distspmm.kernels.rows import Layout


@dataclass(frozen=True, eq=False)
class Sampled(Block):
    """Canonical, of full width, and its job's only block."""

    #: Its rows of X, in C order and in the result's type.
    left: Any
    as_matrix: bool

    @classmethod
    def beside(
        cls, block: Block, tile: Any, layout: Layout, as_matrix: bool
    ) -> Sampled:
        convert = backend(True).to_device if block.on_device else np.ascontiguousarray
        left = convert(layout.view(tile, block.shape[0]), layout.dtype)
        return cls(
            block.indptr, block.indices, block.data, block.shape, left, as_matrix
        )

    @property
    def nbytes(self) -> int:
        return super().nbytes + int(self.left.nbytes)

    def chunk(self, values: Any) -> Any:
        chunk = chunk_of(algebra.copied(self, values), self.as_matrix, self.on_device)
        if not self.on_device:
            chunk.has_canonical_format = True
        return chunk
