"""Blocks of A: any sparse chunk as CSR arrays that are safe to hand to a kernel.

Indices are checked before anything follows them, SciPy's converters included.
Duplicates are kept, so that they add up in the result's type as they do in SciPy.
A chunk on a GPU is checked and converted there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_distspmm.kernels.backends import backend, is_on_device, namespace
from dask_distspmm.kernels.checks import (
    check_on_host,
    check_values,
    computing_dtype,
    is_pydata,
    is_sparse,
)


@dataclass(frozen=True, eq=False)
class Block:
    """A CSR matrix with valid indices, which may be unsorted and repeated.

    Its arrays may share memory with the chunk that it was made from.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, indptr: Any, indices: Any, data: Any, shape: tuple[int, int]) -> Block:
        """Wrap arrays that are known to be valid, in the types that kernels take."""
        narrow = indices.dtype.itemsize <= 4 and max(*shape, len(data)) < 2**31
        index, xp = np.dtype("i4" if narrow else "i8"), namespace(data)
        return cls(
            xp.ascontiguousarray(indptr, index),
            xp.ascontiguousarray(indices, index),
            xp.ascontiguousarray(data, computing_dtype(data.dtype)),
            (int(shape[0]), int(shape[1])),
        )

    @classmethod
    def of_valid_csr(cls, matrix: Any) -> Block:
        """Wrap a SciPy or cupyx CSR matrix without checking its indices."""
        return cls.of(matrix.indptr, matrix.indices, matrix.data, matrix.shape)

    @property
    def nnz(self) -> int:
        return len(self.data)

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.data.nbytes

    @property
    def on_device(self) -> bool:
        return is_on_device(self.data)

    def to_host(self) -> Block:
        return self.moved(namespace(self.data).asnumpy) if self.on_device else self

    def moved(self, move: Callable[[Any], Any]) -> Block:
        """Apply ``move``, a copy to the host or the device, to each of the arrays."""
        arrays = {k: move(x) for k, x in vars(self).items() if hasattr(x, "strides")}
        return replace(self, **arrays)

    def to_scipy(self, kind: Any = scipy.sparse.csr_array, copy: bool = False) -> Any:
        host = self.to_host()
        return kind((host.data, host.indices, host.indptr), shape=self.shape, copy=copy)

    def entry_rows(self) -> Any:
        """The row of each entry."""
        xp, index = namespace(self.data), self.indptr.dtype
        if not self.on_device:
            return np.arange(self.shape[0], dtype=index).repeat(np.diff(self.indptr))
        # CuPy's repeat takes no array of counts.
        entries = xp.arange(self.nnz, dtype=index)
        return xp.searchsorted(self.indptr[1:], entries, "right")

    def transposed(self) -> Block:
        if self.on_device:
            row = self.entry_rows().astype(self.indices.dtype)
            return _sorted_on_device(self.indices, row, self.data, self.shape[::-1])
        columns = self.to_scipy().tocsc()
        return Block.of(columns.indptr, columns.indices, columns.data, self.shape[::-1])

    def rows(self, start: int, stop: int) -> Block:
        """A view of some rows."""
        entries = slice(int(self.indptr[start]), int(self.indptr[stop]))
        indptr = self.indptr[start : stop + 1] - self.indptr[start]
        shape = (stop - start, self.shape[1])
        return Block(indptr, self.indices[entries], self.data[entries], shape)

    def only_rows(self, rows: np.ndarray) -> Block:
        """A view of the given ascending rows. All other rows must be empty."""
        bounds = np.concatenate([[0], rows + 1])
        indptr = self.indptr[namespace(self.indptr).asarray(bounds)]
        return Block(indptr, self.indices, self.data, (len(rows), self.shape[1]))

    def columns(self, start: int, stop: int) -> Block:
        """A range of columns. Unless the range is whole, the result is on the host."""
        if stop - start == self.shape[1]:
            return self
        return Block.of_valid_csr(self.to_scipy()[:, start:stop])


def columns_of(block: Block, start: int, stop: int) -> Block:
    """A range of columns of a block on the host.

    Unlike SciPy's slicing, this keeps the order of the entries and checks nothing.
    """
    entries = np.flatnonzero((block.indices >= start) & (block.indices < stop))
    arrays = (block.indices[entries] - start, block.data[entries])
    shape = (block.shape[0], stop - start)
    return Block.of(entries.searchsorted(block.indptr), *arrays, shape)


def chunk_of(block: Block, as_matrix: bool, on_device: bool) -> Any:
    """Convert a block to a CSR chunk of SciPy's, or of cupyx's if ``on_device``."""
    if not on_device:
        kind = scipy.sparse.csr_matrix if as_matrix else scipy.sparse.csr_array
        return block.to_scipy(kind)
    matrix = backend(True).to_matrix(block, as_matrix)
    backend(True).synchronize()
    return matrix


def to_block(chunk: Any, transposed: bool = False) -> Block:
    """`checked_block`, for a chunk that has to be on the host."""
    check_on_host(chunk, "sparse")
    return checked_block(chunk, transposed)


def host_block(chunk: Any) -> Block:
    """`checked_block`, with the result copied to the host if the chunk is on a GPU."""
    return checked_block(chunk).to_host()


def checked_block(chunk: Any, transposed: bool = False) -> Block:
    """Check a chunk, and convert it or its transpose to a block. A vector is one row."""
    check_values(chunk)
    xp = namespace(chunk)
    if isinstance(chunk, xp.ndarray):
        return _from_dense(xp.atleast_2d(xp.asarray(chunk.T if transposed else chunk)))
    if not is_sparse(chunk):
        raise TypeError(
            f"the sparse operand has a chunk of type {type(chunk).__name__}: "
            "use SciPy, pydata or cupyx sparse chunks"
        )
    if (by_columns := _compressed_by_columns(chunk)) is not None:
        block = _from_compressed(chunk, by_columns)
        return block if by_columns == transposed else block.transposed()
    coordinates, data = _coordinates(chunk)
    for index in coordinates:
        if len(index) != len(data):
            raise ValueError(
                f"a sparse chunk has {len(data)} values but {len(index)} indices"
            )
    ends = _to_ints([end for index in coordinates for end in _extremes(index)])
    for axis, length in enumerate(chunk.shape):
        name = "row" if axis < chunk.ndim - 1 else "column"
        _check_range(ends[2 * axis : 2 * axis + 2], length, name)
    if chunk.ndim == 1:
        indptr = xp.asarray([0, len(data)])
        return Block.of(indptr, coordinates[0], data, (1, chunk.shape[0]))
    order = slice(None, None, -1 if transposed else 1)
    row, column = coordinates[order]
    return _from_coordinates(row, column, data, chunk.shape[order])


def _compressed_by_columns(chunk: Any) -> bool | None:
    """Whether a chunk is CSC rather than CSR; None if it is neither."""
    if chunk.ndim != 2:
        return None
    if is_pydata(chunk):
        axes = getattr(chunk, "compressed_axes", None)
        return None if axes is None else tuple(axes) == (1,)
    return {"csr": False, "csc": True}.get(chunk.format)


def _coordinates(chunk: Any) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    coo = chunk.asformat("coo")
    if is_on_device(coo):  # older CuPy has no coords
        return (coo.row, coo.col)[-coo.ndim :], coo.data
    return tuple(coo.coords), coo.data


def _extremes(index: np.ndarray) -> list[Any]:
    """The least and the greatest index, or an empty list if there are no indices."""
    if index.dtype.kind not in "iu" and len(index):
        raise TypeError(
            f"a sparse chunk has {index.dtype} indices: they must be integers"
        )
    return [index.min(), index.max()] if len(index) else []


def _to_ints(scalars: list[Any]) -> list[int]:
    """Convert scalars to ints. One copy fetches them all, since each waits for the GPU."""
    if not (scalars and is_on_device(scalars[0])):
        return [*map(int, scalars)]
    together = namespace(scalars[0]).concatenate([x.reshape(1) for x in scalars])
    return [*map(int, together.get())]


def _check_range(extremes: list[int], length: int, axis: str) -> None:
    for extreme in extremes:
        if not 0 <= extreme < length:
            raise ValueError(
                f"a sparse chunk has {axis} index {extreme}, "
                f"which is outside its {length} {axis}s"
            )


def _from_compressed(chunk: Any, by_columns: bool) -> Block:
    """Check a CSR chunk and wrap it. A CSC chunk is wrapped as its transpose."""
    major, minor = chunk.shape[::-1] if by_columns else chunk.shape
    indptr = namespace(chunk).asarray(chunk.indptr)
    indices, data = chunk.indices, chunk.data
    stored = min(len(indices), len(data))
    if is_sound := indptr.shape == (major + 1,) and indptr.dtype.kind in "iu":
        facts = [indptr[0], indptr[-1], (indptr[1:] < indptr[:-1]).any()]
        first, nnz, falls, *extremes = _to_ints(facts + _extremes(indices))
        is_sound = first == 0 and nnz <= stored and not falls
    if not is_sound:
        raise ValueError(
            f"a sparse chunk's index pointer is damaged: indptr must be {major + 1} "
            f"integers that rise from 0 to at most {stored}, the number of entries"
        )
    # Slice only if need be, since a `Memo` recognizes the arrays by their identity.
    if not len(indices) == len(data) == nnz:
        indices, data = indices[:nnz], data[:nnz]
        extremes = _to_ints(_extremes(indices))
    _check_range(extremes, minor, "row" if by_columns else "column")
    return Block.of(indptr, indices, data, (major, minor))


def _from_coordinates(
    row: np.ndarray, column: np.ndarray, data: np.ndarray, shape: tuple[int, int]
) -> Block:
    if is_on_device(data):
        return _sorted_on_device(row, column, data, shape)
    if (row[1:] < row[:-1]).any():
        # SciPy's COO to CSR adds duplicates up. Its transposition is a counting sort
        # that doesn't, so give every entry a row of its own and transpose that.
        lines = Block.of(np.arange(len(row) + 1), row, data, (len(row), shape[0]))
        by_row = lines.transposed()
        return Block.of(by_row.indptr, column[by_row.indices], by_row.data, shape)
    counts = np.bincount(row.astype(np.intp, copy=False), minlength=shape[0])
    return Block.of(np.concatenate([[0], counts.cumsum()]), column, data, shape)


def _sorted_on_device(
    row: Any, column: Any, data: Any, shape: tuple[int, int]
) -> Block:
    """COO to CSR on a GPU. CuPy's converters would add up duplicates, in place."""
    xp = namespace(data)
    if not len(data):
        return Block.of(xp.zeros(shape[0] + 1, "i8"), column, data, shape)
    order = xp.argsort(row, kind="stable")
    indptr = xp.searchsorted(row[order].astype("i8"), xp.arange(shape[0] + 1))
    return Block.of(indptr, column[order], data[order], shape)


def _from_dense(chunk: np.ndarray) -> Block:
    """Store every entry, zeros too, so that NaN in B spreads as in a dense product."""
    (rows, columns), xp = chunk.shape, namespace(chunk)
    indptr, indices = xp.arange(rows + 1) * columns, xp.tile(xp.arange(columns), rows)
    return Block.of(indptr, indices, chunk.ravel(), (rows, columns))
