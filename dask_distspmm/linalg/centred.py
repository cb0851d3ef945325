"""Multiply by a matrix minus its column means, without forming that dense matrix.

With ``m`` the row of means, ``(A - m) X = A X - m X`` and
``(A - m)' Y = A' Y - m' sum(Y)``. Each is one sparse product and a small correction. If
the columns are also scaled, their factors multiply the rows of X in the first and of the
result in the second. `Centred` builds these products as Dask graphs, and `CentredShare`
computes them on a rank.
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
from dask_distspmm.linalg.spaces import double_of
from dask_distspmm.runtime.spmd.share import Share, context_of


@dataclass(frozen=True, eq=False)
class Centred:
    stored: da.Array
    #: The means of the columns of ``stored``, or None if it isn't centred.
    means: np.ndarray | None
    #: The factors that multiply the centred columns, or None.
    factors: np.ndarray | None = None
    #: Whether this is the transpose. Products then centre X or the result instead.
    is_transposed: bool = False

    @classmethod
    def of(cls, A: da.Array, center: bool, dtype: np.dtype[Any]) -> Centred:
        """Compute A's column means now, in ``dtype``, if ``center``."""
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
        """The lazy product with X, a NumPy matrix."""
        if self.means is not None and self.is_transposed:
            X = X - X.mean(axis=0, dtype=double_of(X.dtype)).astype(X.dtype)
        if not self.is_transposed:
            X = _scaled(X, self.factors)
        lengths = self.stored.chunks[not self.is_transposed]
        tiles = da.from_array(X, (lengths, -1), name=False)
        Y = matmul(self.matrix, tiles)
        if self.is_transposed:
            return self._rows_scaled(Y)
        if self.means is None:
            return Y
        shift = (self.means @ X.astype(double_of(X.dtype))).astype(Y.dtype)
        return Y.map_blocks(_less, shift, meta=dask_private.meta_of(Y))

    def _rows_scaled(self, Y: da.Array) -> da.Array:
        if self.factors is None:
            return Y
        factors = da.from_array(self.factors, Y.chunks[:1], name=False)
        meta = dask_private.meta_of(Y)
        return da.blockwise(_scaled, "ij", Y, "ij", factors, "i", meta=meta)

    def normal(self, X: np.ndarray) -> np.ndarray:
        """Compute ``A' A X`` in one pass over A."""
        Y = self.times(X)
        Y = Y.conj() if Y.dtype.kind == "c" else Y
        if self.is_transposed:
            (result,) = computed(matmul(self.stored, self._rows_scaled(Y)))
            if self.means is not None:
                result = result - result.mean(axis=0, dtype=double_of(result.dtype))
            return np.conj(result)
        Z = matmul(self.stored.T, Y)
        if self.means is None:
            (result,) = computed(Z)
        else:
            result, sums = computed(Z, Y.sum(axis=0, dtype=double_of(Y.dtype)))
            result = result - np.outer(self.means, sums)
        return np.conj(_scaled(result, self.factors))

    def gram(self, X: np.ndarray) -> np.ndarray:
        """Compute ``(A X)' (A X)`` in double precision."""
        Y, k = self.times(X), X.shape[1]
        meta = dask_private.meta_of(Y).astype(double_of(Y.dtype))[None]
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
        """Take this rank's part of ``means`` and ``factors``, which are whole vectors."""
        put = mover(context_of(A).local.on_device)
        own = (None if x is None else put(x[A.columns]) for x in (means, factors))
        return cls(A, next(own), next(own))

    @property
    def T(self) -> CentredShare:
        return replace(self, is_transposed=not self.is_transposed)

    def times(self, X: Any) -> Any:
        A, means, wide = self.stored, self.means, double_of(X.dtype)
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
    """Compute Dask arrays together, and return them as NumPy arrays."""
    return [*map(on_host, dask.compute(*arrays))]


def _scaled(X: Any, factors: Any) -> Any:
    """Each row times its factor, in X's own precision."""
    if factors is None:
        return X
    return X * namespace(X).asarray(factors).astype(X.real.dtype)[:, None]


def _less(chunk: Any, row: np.ndarray) -> Any:
    return chunk - namespace(chunk).asarray(row)


def _gram(chunk: Any) -> Any:
    chunk = chunk.astype(double_of(chunk.dtype), copy=False)
    return ((np.conj(chunk) if chunk.dtype.kind == "c" else chunk).T @ chunk)[None]
