"""The means and standard deviations of a matrix's columns, for ``svd(scale=True)``.

One pass gives both. A column that varies little beside its mean loses digits that way, so
it gets a second pass with the mean subtracted. Those differences are exact, so a constant
column gets a deviation of exactly 0.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import futures_of
from tlz import identity

from dask_distspmm.array.blockwise import as_our_matrix, mapped
from dask_distspmm.array.elementwise import map_entries
from dask_distspmm.array.reductions import spread, total
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.linalg.centred import computed
from dask_distspmm.linalg.spaces import double_of

#: A column gets the second pass if its deviation is less than this fraction of its mean.
_STEADY = 1e-2
#: Below this, the squares of a column's differences may underflow.
_TINY = 1e-130


class ColumnMoments(NamedTuple):
    """Each column's mean and standard deviation, in double precision on the host."""

    means: np.ndarray
    #: With ``ddof=1``. Exactly 0 for a constant column.
    deviations: np.ndarray

    @classmethod
    def of(cls, A: da.Array) -> ColumnMoments:
        return cls.refined(A, *_moments(_as_multiplied(A)))

    @classmethod
    def refined(
        cls, A: da.Array, means: np.ndarray, variances: np.ndarray
    ) -> ColumnMoments:
        """Correct first estimates, with ``ddof=0``, by a second pass where needed."""
        height, deviations = A.shape[0], np.sqrt(variances.clip(0))
        sizes = np.maximum(abs(means), deviations)
        if (is_lost := ~np.isfinite(sizes) | ((sizes > 0) & (sizes < _TINY))).any():
            raise ValueError(
                f"scale=True needs the variance of column {is_lost.argmax()}, which holds "
                "NaN, infinity, or numbers whose squares are out of float64's range"
            )
        if len(steady := np.flatnonzero(deviations < _STEADY * abs(means))):
            # The entries that aren't stored stay zero, so they are put in afterwards.
            part = _as_multiplied(A)[:, steady]
            less = functools.partial(_less_mean, means[steady])
            rests = map_entries(part, less, means.dtype)
            stored = total("sum", map_entries(part, _one, "f8"), 0)
            shifts, spreads, counts = _moments(rests, stored)
            absent, first = 1 - counts / height, means[steady]
            spreads += absent * ((1 - absent) * abs(first) ** 2)
            spreads += 2 * absent * (shifts * first.conj()).real
            means = means.copy()
            means[steady] += shifts - absent * first
            deviations[steady] = np.sqrt(spreads)
        return cls(means, deviations * (height / max(height - 1, 1)) ** 0.5)

    def factors(self, center: bool) -> np.ndarray:
        """Each column's 1 / deviation. A constant column gets 1, or 0 if centred."""
        constant = np.full(len(self.means), 0.0 if center else 1.0)
        return np.divide(1, self.deviations, out=constant, where=self.deviations > 0)

    def sizes(self, center: bool) -> np.ndarray:
        """The root mean square entry of each column, after scaling."""
        return np.hypot(abs(self.means), self.deviations) * self.factors(center)


def _as_multiplied(A: da.Array) -> da.Array:
    """Cast integers and bools to float64, so that duplicates add up as in a product.

    In their own dtype, the sums would saturate or wrap.
    """
    if A.dtype.kind in "biu":
        cast = operator.methodcaller("astype", "f8")
        A = A.map_blocks(cast, meta=cast(dask_private.meta_of(A)))
    return as_our_matrix(A, "svd")


def _moments(A: da.Array, *others: da.Array) -> list[np.ndarray]:
    """Compute the columns' means and variances, and ``others`` in the same pass."""
    dtype = double_of(A.dtype)
    if not futures_of(A):
        # With one reader, A's tasks are fused as in the next pass: see `runtime.graphs`.
        A = mapped("moments", identity, dask_private.meta_of(A), A)
    both = total("mean", A, 0, dtype), spread("var", A, 0, dtype)
    means, variances, *rest = computed(*both, *others)
    return [means, variances.real.copy(), *rest]


def _less_mean(means: np.ndarray, values: Any, _: Any, columns: Any) -> Any:
    return values - namespace(values).asarray(means)[columns]


def _one(values: Any, *_: Any) -> Any:
    return namespace(values).full(len(values), 1.0)
