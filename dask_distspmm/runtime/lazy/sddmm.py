"""A block of `sddmm`, which the engine takes through a product's steps."""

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
    """Canonical, of full width, and its job's only block."""

    #: Its rows of X, in C order and in the result's type.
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
        """For the kernel to multiply in place."""
        return self._copy(self.data, self.left.dtype)

    def chunk(self, values: Any) -> Any:
        """On a copy of the pattern, since SciPy's methods work in place."""
        if self.on_device:
            return chunk_of(algebra.copied(self, values), self.as_matrix, True)
        # SciPy's constructor would copy arrays that lie in memory which is reused.
        chunk = chunk_of(self, self.as_matrix, False)
        chunk.indptr, chunk.indices = (
            self._copy(x, x.dtype) for x in (chunk.indptr, chunk.indices)
        )
        chunk.data, chunk.has_canonical_format = values, True
        return chunk
