"""A matrix less its column means, which is dense and so is never formed.

With ``m`` the row of means, ``(A - m) X = A X - m X`` and
``(A - m)' Y = A' Y - m' sum(Y)``. Each is one sparse product and a small correction.
`Centred` builds them as Dask graphs, and `CentredShare` makes them on a rank.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.array as da
import numpy as np

from dask_distspmm.array.matmul import matmul
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import namespace, on_host
from dask_distspmm.linalg.spaces import precise
from dask_distspmm.runtime.spmd.share import Share


@dataclass(frozen=True, eq=False)
class Centred:
    stored: da.Array
    #: Those of the columns, before any transposing; None if the matrix is taken as it is.
    means: np.ndarray | None
    #: If so, it is the rows that are centred, which is done by centring X or the result.
    is_transposed: bool = False

    @classmethod
    def of(cls, A: da.Array, center: bool, dtype: np.dtype[Any]) -> Centred:
        """The means are found in ``dtype``."""
        if not center:
            return cls(A, None)
        ones = da.ones(A.shape[0], chunks=(A.chunks[0],), dtype=dtype)
        return cls(A, computed(matmul(A.T, ones))[0] / A.shape[0])

    @property
    def matrix(self) -> da.Array:
        return self.stored.T if self.is_transposed else self.stored

    @property
    def T(self) -> Centred:
        return replace(self, is_transposed=not self.is_transposed)

    def times(self, X: np.ndarray) -> da.Array:
        """Lazily, for some columns on the host."""
        if self.means is not None and self.is_transposed:
            X = X - X.mean(axis=0, dtype=precise(X.dtype)).astype(X.dtype)
        lengths = self.stored.chunks[not self.is_transposed]
        tiles = da.from_array(X, (lengths, -1), name=False)
        Y = matmul(self.matrix, tiles)
        if self.means is None or self.is_transposed:
            return Y
        shift = (self.means @ X.astype(precise(X.dtype))).astype(Y.dtype)
        return Y.map_blocks(_less, shift, meta=dask_private.meta_of(Y))

    def normal(self, X: np.ndarray) -> np.ndarray:
        """``A' A X``, now, in one pass over A."""
        Y = self.times(X)
        Y = Y.conj() if Y.dtype.kind == "c" else Y
        Z = matmul(self.T.matrix, Y)
        if self.means is not None and not self.is_transposed:
            result, sums = computed(Z, Y.sum(axis=0, dtype=precise(Y.dtype)))
            return np.conj(result - np.outer(self.means, sums))
        (result,) = computed(Z)
        if self.means is not None:
            result = result - result.mean(axis=0, dtype=precise(result.dtype))
        return np.conj(result)

    def gram(self, X: np.ndarray) -> np.ndarray:
        """``(A X)' (A X)``, now, in double precision."""
        Y, k = self.times(X), X.shape[1]
        meta = dask_private.meta_of(Y).astype(precise(Y.dtype))[None]
        grams = Y.map_blocks(_gram, chunks=(1, k, k), new_axis=2, meta=meta)
        return computed(grams.sum(axis=0))[0]


@dataclass(frozen=True, eq=False)
class CentredShare:
    """`Centred` under `spmd`, where each array has this rank's rows."""

    stored: Share
    means: Any
    is_transposed: bool = False

    @classmethod
    def of(cls, A: Share, center: bool, dtype: np.dtype[Any]) -> CentredShare:
        if not center:
            return cls(A, None)
        ones = np.ones(A.shape[0], dtype)
        return cls(A, (A.T @ ones) * (1 / max(A.T.shape[1], 1)))

    @property
    def T(self) -> CentredShare:
        return replace(self, is_transposed=not self.is_transposed)

    def times(self, X: Any) -> Any:
        A, means, wide = self.stored, self.means, precise(X.dtype)
        if means is None:
            return (A.T if self.is_transposed else A) @ X
        if self.is_transposed:
            mean = A.allreduce(X.sum(axis=0, dtype=wide)) * (1 / max(A.T.shape[1], 1))
            return A.T @ (X - mean.astype(X.dtype))
        Y = A @ X
        Y -= A.allreduce(means @ X.astype(wide, copy=False)).astype(Y.dtype)
        return Y

    def normal(self, X: Any) -> Any:
        Y = self.times(X)
        if Y.dtype.kind == "c":
            return self.T.times(Y.conj()).conj()
        return self.T.times(Y)

    def gram(self, X: Any) -> np.ndarray:
        return self.stored.allreduce(on_host(_gram(self.times(X))[0]))


def computed(*arrays: Any) -> list[np.ndarray]:
    """Together, and on the host."""
    return [*map(on_host, dask.compute(*arrays))]


def _less(chunk: Any, row: np.ndarray) -> Any:
    return chunk - namespace(chunk).asarray(row)


def _gram(chunk: Any) -> Any:
    chunk = chunk.astype(precise(chunk.dtype), copy=False)
    return ((np.conj(chunk) if chunk.dtype.kind == "c" else chunk).T @ chunk)[None]
