"""`Contraction`: ``matmul``, ``tensordot`` and ``einsum`` reduced to one form.

Every supported product is a sparse matrix applied along one axis of a dense array. This
module also maps A's blocks, B's tiles and C's chunks to their Dask keys.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from dask.typing import Key

from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.reductions import PLUS_TIMES, Semiring
from dask_distspmm.kernels.rows import TileFormat
from dask_distspmm.plan.problem import Index
from dask_distspmm.runtime.operands import Chunks, Operand


@dataclass(frozen=True, eq=False)
class Contraction:
    """``C[..., i, ...] = sum over k of A[i, k] * B[..., k, ...]``.

    A is ``sparse`` or its transpose; a sparse vector is a matrix of one row. B is
    ``dense``.
    """

    sparse: Operand
    transposed: bool
    dense: Operand
    #: The position of ``k`` among B's axes, and of ``i`` among C's (None if A is a
    #: vector).
    dense_axis: int
    out_axis: int | None
    #: The operations that replace the sum over k and the multiplication.
    semiring: Semiring = PLUS_TIMES
    #: Set only for `sddmm`: its left factor X, chunked like A's rows. `sddmm` runs as a
    #: product because it needs the same rows of B.
    left: Operand | None = None
    #: Whether the chunks of `sddmm`'s result are ``csr_matrix`` and not ``csr_array``.
    as_matrix: bool = False

    @classmethod
    def of_tensordot(
        cls, operands: Sequence[Operand], axes: Sequence[int], sparse_side: int
    ) -> Contraction:
        """``axes`` has each operand's contracted axis; ``sparse_side`` is 0 or 1."""
        check_lengths(operands, axes)
        sparse, dense = operands[sparse_side], operands[1 - sparse_side]
        plain, flipped = sparse.untransposed()
        is_matrix = sparse.ndim == 2
        return cls(
            plain.safely_cut(),
            is_matrix and flipped != (axes[sparse_side] == 0),
            dense,
            axes[1 - sparse_side],
            sparse_side * (dense.ndim - 1) if is_matrix else None,
        )

    @classmethod
    def of_matmul(cls, operands: Sequence[Operand], sparse_side: int) -> Contraction:
        left, right = operands
        axes = (left.ndim - 1, max(right.ndim - 2, 0))
        self = cls.of_tensordot(operands, axes, sparse_side)
        if self.out_axis is None:
            return self
        return dataclasses.replace(self, out_axis=self.dense_axis)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtypes = [operand.dtype for operand in self.operands]
        for dtype in dtypes:
            computing_dtype(dtype)
        return self.semiring.dtype(np.result_type(*dtypes))

    @property
    def operands(self) -> list[Operand]:
        return [x for x in (self.sparse, self.dense, self.left) if x]

    @property
    def adds_duplicates(self) -> bool:
        """Whether duplicate entries must be summed first, as for all but a plain sum."""
        return not self.semiring.is_plain or self.left is not None

    @property
    def on_device(self) -> bool:
        """Whether the product runs on GPUs, as it does if any operand is there."""
        return any(operand.on_device for operand in self.operands)

    @cached_property
    def a_chunks(self) -> Chunks:
        chunks = self.sparse.chunks
        if len(chunks) == 1:
            return ((1,), *chunks)
        return chunks[::-1] if self.transposed else chunks

    @property
    def tile_lengths(self) -> tuple[float, ...]:
        return self.dense.chunks[self.dense_axis]

    @cached_property
    def panel_chunks(self) -> Chunks:
        chunks = self.dense.chunks
        return chunks[: self.dense_axis] + chunks[self.dense_axis + 1 :]

    @cached_property
    def panels(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(len(c)) for c in self.panel_chunks)))

    @property
    def out_chunks(self) -> Chunks:
        if self.left:
            return self.sparse.chunks
        return _inserted(self.panel_chunks, self.out_axis, self.a_chunks[0])

    def layout(self, panel: int) -> TileFormat:
        shape = (
            c[n] for c, n in zip(self.panel_chunks, self.panels[panel], strict=True)
        )
        dtype = computing_dtype(self.dense.dtype)
        return TileFormat(self.dense_axis, tuple(shape), dtype, self.on_device)

    def stored_index(self, index: Index) -> tuple[int, ...]:
        """The index, in ``sparse``, of the chunk that holds a block of A."""
        if self.sparse.ndim == 1:
            return index[1:]
        return index[::-1] if self.transposed else index

    def stored_shape(self, index: Index) -> tuple[float, ...]:
        stored = zip(self.sparse.chunks, self.stored_index(index), strict=True)
        return tuple(lengths[n] for lengths, n in stored)

    def block_key(self, index: Index) -> Key:
        return (self.sparse.name, *self.stored_index(index))

    def tile_key(self, panel: int, tile: int) -> Key:
        return (self.dense.name, *_inserted(self.panels[panel], self.dense_axis, tile))

    def out_key(self, name: str, panel: int, block_row: int) -> Key:
        return (name, *_inserted(self.panels[panel], self.out_axis, block_row))

    def check_pairing(self) -> None:
        """With unknown sizes, blocks and tiles can only be matched one to one."""
        columns, tiles = self.a_chunks[1], self.tile_lengths
        unknown = math.isnan(sum(columns) + sum(tiles))
        if unknown and len(columns) not in (1, len(tiles)):
            raise ValueError(
                f"the sparse operand has {len(columns)} chunks along the contracted axis "
                f"and the dense one has {len(tiles)}, and some sizes are unknown: "
                "call .compute_chunk_sizes() first"
            )


def _inserted(
    items: tuple[Any, ...], position: int | None, item: Any
) -> tuple[Any, ...]:
    return items if position is None else (*items[:position], item, *items[position:])


def check_lengths(operands: Sequence[Any], axes: Sequence[int]) -> None:
    """Raise unless two arrays or `Operand`s have equally long contracted axes."""
    left, right = (
        operand.shape[axis] for operand, axis in zip(operands, axes, strict=True)
    )
    if left != right and not math.isnan(left + right):
        raise ValueError(
            f"shapes {operands[0].shape} and {operands[1].shape} don't fit: the left "
            f"operand has {_extent(operands[0], axes[0])} "
            f"but the right one has {_extent(operands[1], axes[1])}"
        )


def _extent(operand: Operand, axis: int) -> str:
    unit = (
        ("rows", "columns")[axis] if operand.ndim == 2 else f"entries along axis {axis}"
    )
    return f"{operand.shape[axis]} {unit}"
