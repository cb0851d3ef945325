"""A matrix less its column means, which is dense and so is never formed.

With ``m`` the row of means, ``(A - m) X = A X - m X`` and
``(A - m)' Y = A' Y - m' sum(Y)``. Each is one sparse product and a small correction.
Factors for the columns, if there are any, scale the rows of that X and of that result.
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
from dask_distspmm.kernels.backends import mover, namespace, on_host
from dask_distspmm.linalg.spaces import precise
from dask_distspmm.runtime.spmd.share import Share, context_of


@dataclass(frozen=True, eq=False)
class Centred:
    stored: da.Array
    #: Those of the columns, before any transposing; None if the matrix is taken as it is.
    means: np.ndarray | None
    #: What the columns are multiplied by after that, if anything.
    factors: np.ndarray | None = None
    #: If so, it is the rows that are centred, which is done by centring X or the result.
    is_transposed: bool = False

    @classmethod
    def of(cls, A: da.Array, center: bool, dtype: np.dtype[Any]) -> Centred:
        """The means are found in ``dtype``."""
        if not center:
            return cls(A, None)
        ones = da.ones(A.shape[0], chunks=(A.chunks[0],), dtype=dtype)
        return cls(A, computed(matmul(A.T, ones))[0] / A.shape[0])

    @classmethod
    def given(cls, A: da.Array, means: np.ndarray | None, factors: Any) -> Centred:
        return cls(A, means, factors)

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
        if not self.is_transposed:
            X = _scaled(X, self.factors)
        lengths = self.stored.chunks[not self.is_transposed]
        tiles = da.from_array(X, (lengths, -1), name=False)
        Y = matmul(self.matrix, tiles)
        if self.is_transposed:
            return self._rows_scaled(Y)
        if self.means is None:
            return Y
        shift = (self.means @ X.astype(precise(X.dtype))).astype(Y.dtype)
        return Y.map_blocks(_less, shift, meta=dask_private.meta_of(Y))

    def _rows_scaled(self, Y: da.Array) -> da.Array:
        if self.factors is None:
            return Y
        factors = da.from_array(self.factors, Y.chunks[:1], name=False)
        meta = dask_private.meta_of(Y)
        return da.blockwise(_scaled, "ij", Y, "ij", factors, "i", meta=meta)

    def normal(self, X: np.ndarray) -> np.ndarray:
        """``A' A X``, now, in one pass over A."""
        Y = self.times(X)
        Y = Y.conj() if Y.dtype.kind == "c" else Y
        if self.is_transposed:
            (result,) = computed(matmul(self.stored, self._rows_scaled(Y)))
            if self.means is not None:
                result = result - result.mean(axis=0, dtype=precise(result.dtype))
            return np.conj(result)
        Z = matmul(self.stored.T, Y)
        if self.means is None:
            (result,) = computed(Z)
        else:
            result, sums = computed(Z, Y.sum(axis=0, dtype=precise(Y.dtype)))
            result = result - np.outer(self.means, sums)
        return np.conj(_scaled(result, self.factors))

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
    factors: Any = None
    is_transposed: bool = False

    @classmethod
    def of(cls, A: Share, center: bool, dtype: np.dtype[Any]) -> CentredShare:
        if not center:
            return cls(A, None)
        ones = np.ones(A.shape[0], dtype)
        return cls(A, (A.T @ ones) * (1 / max(A.T.shape[1], 1)))

    @classmethod
    def given(cls, A: Share, means: np.ndarray | None, factors: Any) -> CentredShare:
        """From whole vectors on the host."""
        put = mover(context_of(A).local.on_device)
        own = (None if x is None else put(x[A.columns]) for x in (means, factors))
        return cls(A, next(own), next(own))

    @property
    def T(self) -> CentredShare:
        return replace(self, is_transposed=not self.is_transposed)

    def times(self, X: Any) -> Any:
        A, means, wide = self.stored, self.means, precise(X.dtype)
        if self.is_transposed:
            if means is not None:
                sums = A.allreduce(X.sum(axis=0, dtype=wide))
                X = X - (sums * (1 / max(A.T.shape[1], 1))).astype(X.dtype)
            return _scaled(A.T @ X, self.factors)
        Y = A @ (X := _scaled(X, self.factors))
        if means is not None:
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


def _scaled(X: Any, factors: Any) -> Any:
    """Each row times its factor, in X's own precision."""
    if factors is None:
        return X
    return X * namespace(X).asarray(factors).astype(X.real.dtype)[:, None]


def _less(chunk: Any, row: np.ndarray) -> Any:
    return chunk - namespace(chunk).asarray(row)


def _gram(chunk: Any) -> Any:
    chunk = chunk.astype(precise(chunk.dtype), copy=False)
    return ((np.conj(chunk) if chunk.dtype.kind == "c" else chunk).T @ chunk)[None]
