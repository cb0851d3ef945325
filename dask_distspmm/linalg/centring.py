"""A matrix less its column means, which is dense and so is never formed.

With ``m`` the row of means, ``(A - m) X = A X - m X`` and
``(A - m)' Y = A' Y - m' sum(Y)``. Each is one sparse product and a small correction.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np

from dask_distspmm.blockwise import as_matrix, namespace
from dask_distspmm.graph import internals
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.linalg.reductions import check_sizes, floating, mean
from dask_distspmm.product import matmul


@dataclass(frozen=True, eq=False)
class Centred:
    matrix: da.Array
    #: Those of the columns, before any transposing; None if the matrix is taken as it is.
    means: np.ndarray | None
    #: If so, it is the rows that are centred, which is done by centring X or the result.
    is_transposed: bool = False

    @classmethod
    def of(cls, A: Any, center: bool, function: str) -> Centred:
        A = as_matrix(A, function)
        check_sizes(A)
        return cls(A, on_host(mean(A, axis=0))[0] if center else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return floating(self.matrix.dtype)

    def transposed(self) -> Centred:
        return Centred(self.matrix.T, self.means, not self.is_transposed)

    def times(self, X: np.ndarray) -> da.Array:
        """Lazily, for some columns on the host."""
        if self.means is not None and self.is_transposed:
            X = X - X.mean(axis=0, dtype=precise(X.dtype)).astype(X.dtype)
        tiles = da.from_array(X, (self.matrix.chunks[1], -1), name=False)
        Y = matmul(self.matrix, tiles)
        if self.means is None or self.is_transposed:
            return Y
        shift = (self.means @ X.astype(precise(X.dtype))).astype(Y.dtype)
        return Y.map_blocks(_less, shift, meta=internals.meta_of(Y))

    def adjoint_times(self, Y: da.Array) -> np.ndarray:
        """Now, to the host, with Y computed once."""
        Y = Y.conj() if Y.dtype.kind == "c" else Y
        Z = matmul(self.matrix.T, Y)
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
