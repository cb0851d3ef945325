"""Blocks of A: any sparse chunk as CSR arrays that are safe to hand to a kernel.

Indices are checked before anything follows them, SciPy's converters included.
Duplicates are kept, so that they add up in the result's type as they do in SciPy.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from dask_distspmm.kernels.checks import (
    check_values,
    computing_dtype,
    is_pydata,
    is_sparse,
)


@dataclass(frozen=True, eq=False)
class Block:
    """CSR with indices in range, in any order, perhaps repeated. May share memory."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, indptr: Any, indices: Any, data: Any, shape: tuple[int, int]) -> Block:
        """Wrap arrays that are known to be valid, in the types that kernels take."""
        narrow = indices.dtype.itemsize <= 4 and max(*shape, len(data)) < 2**31
        index = np.dtype("i4" if narrow else "i8")
        return cls(
            np.ascontiguousarray(indptr, index),
            np.ascontiguousarray(indices, index),
            np.ascontiguousarray(data, computing_dtype(data.dtype)),
            (int(shape[0]), int(shape[1])),
        )

    @classmethod
    def of_valid_csr(cls, matrix: Any) -> Block:
        return cls.of(matrix.indptr, matrix.indices, matrix.data, matrix.shape)

    @property
    def nnz(self) -> int:
        return len(self.data)

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.data.nbytes

    def to_scipy(self, kind: Any = scipy.sparse.csr_array, copy: bool = False) -> Any:
        return kind((self.data, self.indices, self.indptr), shape=self.shape, copy=copy)

    def transposed(self) -> Block:
        columns = self.to_scipy().tocsc()
        return Block.of(columns.indptr, columns.indices, columns.data, self.shape[::-1])

    def rows(self, start: int, stop: int) -> Block:
        """A view of some rows."""
        entries = slice(self.indptr[start], self.indptr[stop])
        indptr = self.indptr[start : stop + 1] - self.indptr[start]
        shape = (stop - start, self.shape[1])
        return Block(indptr, self.indices[entries], self.data[entries], shape)

    def only_rows(self, rows: np.ndarray) -> Block:
        """A view without the other rows, which must be empty."""
        indptr = self.indptr[np.concatenate([[0], rows + 1])]
        return Block(indptr, self.indices, self.data, (len(rows), self.shape[1]))

    def columns(self, start: int, stop: int) -> Block:
        if stop - start == self.shape[1]:
            return self
        return Block.of_valid_csr(self.to_scipy()[:, start:stop])


def to_block(chunk: Any, transposed: bool = False) -> Block:
    """Check a sparse chunk and give it, or its transpose, as CSR. A vector is a row."""
    check_values(chunk)
    if isinstance(chunk, np.ndarray):
        return _from_dense(np.atleast_2d(np.asarray(chunk.T if transposed else chunk)))
    if not is_sparse(chunk):
        raise TypeError(
            f"the sparse operand has a chunk of type {type(chunk).__name__}: "
            "use SciPy or pydata sparse chunks"
        )
    if (by_columns := _compressed_by_columns(chunk)) is not None:
        block = _from_compressed(chunk, by_columns)
        return block if by_columns == transposed else block.transposed()
    coordinates, data = _coordinates(chunk)
    for axis, (index, length) in enumerate(zip(coordinates, chunk.shape, strict=True)):
        if len(index) != len(data):
            raise ValueError(
                f"a sparse chunk has {len(data)} values but {len(index)} indices"
            )
        _check_range(index, length, "row" if axis < chunk.ndim - 1 else "column")
    if chunk.ndim == 1:
        return Block.of(
            np.array([0, len(data)]), coordinates[0], data, (1, chunk.shape[0])
        )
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
    return tuple(coo.coords), coo.data


def _check_range(index: np.ndarray, length: int, axis: str) -> None:
    if index.dtype.kind not in "iu" and len(index):
        raise TypeError(
            f"a sparse chunk has {index.dtype} indices: they must be integers"
        )
    for extreme in (index.min(), index.max()) if len(index) else ():
        if not 0 <= extreme < length:
            raise ValueError(
                f"a sparse chunk has {axis} index {extreme}, "
                f"which is outside its {length} {axis}s"
            )


def _from_compressed(chunk: Any, by_columns: bool) -> Block:
    """CSR as it is, or CSC as the CSR of its transpose."""
    major, minor = chunk.shape[::-1] if by_columns else chunk.shape
    indptr = np.asarray(chunk.indptr)
    stored = min(len(chunk.indices), len(chunk.data))
    if (
        indptr.shape != (major + 1,)
        or indptr.dtype.kind not in "iu"
        or indptr[0] != 0
        or indptr[-1] > stored
        or (indptr[1:] < indptr[:-1]).any()
    ):
        raise ValueError(
            f"a sparse chunk's index pointer is damaged: indptr must be {major + 1} "
            f"integers that rise from 0 to at most {stored}, the number of entries"
        )
    indices, data = chunk.indices[: indptr[-1]], chunk.data[: indptr[-1]]
    _check_range(indices, minor, "row" if by_columns else "column")
    return Block.of(indptr, indices, data, (major, minor))


def _from_coordinates(
    row: np.ndarray, column: np.ndarray, data: np.ndarray, shape: tuple[int, int]
) -> Block:
    if (row[1:] < row[:-1]).any():
        # SciPy's COO to CSR adds duplicates up. Its transposition is a counting sort
        # that doesn't, so give every entry a line of its own and transpose that.
        lines = Block.of(np.arange(len(row) + 1), row, data, (len(row), shape[0]))
        by_row = lines.transposed()
        return Block.of(by_row.indptr, column[by_row.indices], by_row.data, shape)
    counts = np.bincount(row.astype(np.intp, copy=False), minlength=shape[0])
    return Block.of(np.concatenate([[0], counts.cumsum()]), column, data, shape)


def _from_dense(chunk: np.ndarray) -> Block:
    """Every entry stored, zeros too, so that it meets NaN as a dense chunk would."""
    rows, columns = chunk.shape
    indptr, indices = np.arange(rows + 1) * columns, np.tile(np.arange(columns), rows)
    return Block.of(indptr, indices, chunk.ravel(), (rows, columns))
