"""A matrix less its column means, which is dense and so is never formed.

With ``m`` the row of means, ``(A - m) X = A X - m X`` and
``(A - m)' Y = A' Y - m' sum(Y)``. Each is one sparse product and a small correction.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np

from dask_distspmm import _dask
from dask_distspmm.api import matmul
from dask_distspmm.kernels.backends import is_on_device, namespace
from dask_distspmm.linalg.flipping import by_rows
from dask_distspmm.linalg.reductions import check_sizes, floating
from dask_distspmm.ops.blockwise import as_matrix


@dataclass(frozen=True, eq=False)
class _Stored:
    """A matrix, and each way round the form of it that products are quickest on."""

    array: da.Array

    @cached_property
    def plain(self) -> da.Array:
        return by_rows(self.array)

    @cached_property
    def flipped(self) -> da.Array:
        return by_rows(self.array.T)


@dataclass(frozen=True, eq=False)
class Centred:
    stored: _Stored
    #: Those of the columns, before any transposing; None if the matrix is taken as it is.
    means: np.ndarray | None
    #: If so, it is the rows that are centred, which is done by centring X or the result.
    is_transposed: bool = False

    @classmethod
    def of(cls, A: Any, center: bool, function: str) -> Centred:
        A = as_matrix(A, function)
        check_sizes(A)
        stored = _Stored(A)
        if not center:
            return cls(stored, None)
        ones = da.ones(A.shape[0], chunks=(A.chunks[0],), dtype=floating(A.dtype))
        return cls(stored, on_host(matmul(stored.flipped, ones))[0] / A.shape[0])

    @property
    def matrix(self) -> da.Array:
        return self.stored.flipped if self.is_transposed else self.stored.plain

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.array.shape[:: -1 if self.is_transposed else 1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return floating(self.stored.array.dtype)

    def transposed(self) -> Centred:
        return Centred(self.stored, self.means, not self.is_transposed)

    def times(self, X: np.ndarray) -> da.Array:
        """Lazily, for some columns on the host."""
        if self.means is not None and self.is_transposed:
            X = X - X.mean(axis=0, dtype=precise(X.dtype)).astype(X.dtype)
        lengths = self.stored.array.chunks[not self.is_transposed]
        tiles = da.from_array(X, (lengths, -1), name=False)
        Y = matmul(self.matrix, tiles)
        if self.means is None or self.is_transposed:
            return Y
        shift = (self.means @ X.astype(precise(X.dtype))).astype(Y.dtype)
        return Y.map_blocks(_less, shift, meta=_dask.meta_of(Y))

    def adjoint_times(self, Y: da.Array) -> np.ndarray:
        """Now, to the host, with Y computed once."""
        Y = Y.conj() if Y.dtype.kind == "c" else Y
        Z = matmul(self.transposed().matrix, Y)
        if self.means is not None and not self.is_transposed:
            result, sums = on_host(Z, Y.sum(axis=0, dtype=precise(Y.dtype)))
            return np.conj(result - np.outer(self.means, sums))
        (result,) = on_host(Z)
        if self.means is not None:
            result = result - result.mean(axis=0, dtype=precise(result.dtype))
        return np.conj(result)


def precise(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, "f8")


def on_host(*arrays: Any) -> list[np.ndarray]:
    return [x.get() if is_on_device(x) else x for x in dask.compute(*arrays)]


def _less(chunk: Any, row: np.ndarray) -> Any:
    return chunk - namespace(chunk).asarray(row)
