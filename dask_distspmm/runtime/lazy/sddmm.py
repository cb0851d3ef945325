"""`Sampled`: a block of A with its rows of X, so that `sddmm` can run as a product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block, chunk_of
from dask_distspmm.kernels.memory import sharing
from dask_distspmm.kernels.rows import TileFormat
from dask_distspmm.runtime.resources import spare_bytes


@dataclass(frozen=True, eq=False)
class Sampled(Block):
    """A block in canonical CSR that spans all of A's columns, and is its job's only one."""

    #: The block's rows of X, in C order and in the result's dtype.
    left: Any
    as_matrix: bool

    @classmethod
    def beside(
        cls, block: Block, tile: Any, layout: TileFormat, as_matrix: bool
    ) -> Sampled:
        convert = backend(True).to_device if block.on_device else np.ascontiguousarray
        left = convert(layout.view(tile, block.shape[0]), layout.dtype)
        return cls(
            block.indptr, block.indices, block.data, block.shape, left, as_matrix
        )

    @property
    def nbytes(self) -> int:
        return super().nbytes + int(self.left.nbytes)

    def _copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        with sharing(False):
            copy = backend(self.on_device).empty(array.shape, dtype, spare_bytes())
        copy[...] = array
        return copy

    def values(self) -> Any:
        """A copy of the block's values, which the kernel multiplies in place."""
        return self._copy(self.data, self.left.dtype)

    def chunk(self, values: Any) -> Any:
        """The result's chunk, on a copy of the pattern, which SciPy may change in place."""
        if self.on_device:
            return chunk_of(algebra.copied(self, values), self.as_matrix, True)
        # SciPy's constructor would copy the pooled arrays again, so they are assigned.
        chunk = chunk_of(self, self.as_matrix, False)
        chunk.indptr, chunk.indices = (
            self._copy(x, x.dtype) for x in (chunk.indptr, chunk.indices)
        )
        chunk.data, chunk.has_canonical_format = values, True
        return chunk
