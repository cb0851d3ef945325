"""`sum` and `mean`, as products with a vector of ones."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.api import matmul
from dask_distspmm.ops.blockwise import as_matrix
from dask_distspmm.run.operands import Operand


def sum(A: Any, axis: Any = None, *, keepdims: bool = False) -> da.Array:
    """Add up a sparse matrix's entries, which Dask's own ``sum`` can't for SciPy chunks.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    axis : int or None
        0 for each column's sum, 1 for each row's, None for the total.
    keepdims : bool
        Whether a summed axis stays, with length one.

    Returns
    -------
    dask.array.Array
        Lazy and dense. As in NumPy, bool and integers are added in 64 bits.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> dsp.sum(scipy.sparse.csr_array([[1, 2], [0, 4]]), axis=1).compute()
    array([3, 4])
    """
    A = as_matrix(A, "sum")
    return _total(A, _axes(axis), np.zeros(0, A.dtype).sum().dtype, keepdims)


def mean(A: Any, axis: Any = None, *, keepdims: bool = False) -> da.Array:
    """Average a sparse matrix's entries, the absent ones counting as zeros.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    axis : int or None
        0 for each column's mean, 1 for each row's, None for the mean of all.
    keepdims : bool
        Whether an averaged axis stays, with length one.

    Returns
    -------
    dask.array.Array
        Lazy and dense; float64 for bool and integers.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> dsp.mean(scipy.sparse.csr_array([[1, 2], [0, 4]]), axis=0).compute()
    array([0.5, 3. ])
    """
    A, axes = as_matrix(A, "mean"), _axes(axis)
    total = _total(A, axes, floating(A.dtype), keepdims)
    return da.true_divide(total, math.prod(A.shape[axis] for axis in axes))


def floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, "f4" if dtype.kind in "fc" else "f8")


def check_sizes(A: da.Array, axes: tuple[int, ...] = (0, 1)) -> None:
    if any(math.isnan(A.shape[axis]) for axis in axes):
        raise ValueError(
            f"the matrix has shape {A.shape}, and its sizes must be known: "
            "call .compute_chunk_sizes() or prepare first"
        )


def _axes(axis: Any) -> tuple[int, ...]:
    axes = np.lib.array_utils.normalize_axis_tuple((0, 1) if axis is None else axis, 2)
    if not axes:
        raise ValueError("axis must be 0, 1 or None, not ()")
    return tuple(sorted(axes))


def _total(
    A: da.Array, axes: tuple[int, ...], dtype: np.dtype[Any], keepdims: bool
) -> da.Array:
    axis = axes[-1]
    check_sizes(A, (axis,))
    # A GPU multiplies no integers, and its sparse matrices hold none: these are counts.
    counted = Operand.of(A).on_device and dtype.kind in "iu"
    ones = da.ones(
        A.shape[axis], chunks=(A.chunks[axis],), dtype="f8" if counted else dtype
    )
    total = (matmul(A, ones) if axis else matmul(ones, A)).astype(dtype)
    if len(axes) == 2:
        total = total.sum()
    if keepdims:
        return total[tuple(None if n in axes else slice(None) for n in range(2))]
    return total
