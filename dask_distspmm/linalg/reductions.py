"""`sum` and `mean` of a sparse matrix, whoever made its Dask array."""

from __future__ import annotations

from typing import Any

import dask.array as da

from dask_distspmm.array.blockwise import as_our_matrix
from dask_distspmm.array.reductions import total


def sum(A: Any, axis: Any = None, *, keepdims: bool = False) -> da.Array:
    """Add up a sparse matrix's entries, as ``asarray(A).sum(axis)`` does.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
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
    return total("sum", as_our_matrix(A, "sum"), axis, keepdims=keepdims)


def mean(A: Any, axis: Any = None, *, keepdims: bool = False) -> da.Array:
    """Average a sparse matrix's entries, the absent ones counting as zeros.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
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
    return total("mean", as_our_matrix(A, "mean"), axis, keepdims=keepdims)
