"""`scale`: multiply a sparse matrix's rows and columns, keeping its pattern."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import as_our_matrix, check_sizes, meta_or_self
from dask_distspmm.array.elementwise import apply
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import check_values, computing_dtype


def scale(A: Any, rows: Any = None, cols: Any = None) -> da.Array:
    """``diag(rows) @ A @ diag(cols)``, lazily and sparse.

    Only stored entries are multiplied, so the infinite ``1 / degree`` of an empty row
    does no harm. Known statistics of A's pattern carry over to the result.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
    rows, cols : number or vector, optional
        A factor for each row, or each column. A vector may be a Dask array in any chunks.

    Returns
    -------
    dask.array.Array
        The scaled matrix, in CSR chunks of the same sizes as A's.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[1, 3], [0, 2]])
    >>> dsp.scale(A, rows=1 / dsp.sum(A, axis=1)).compute().toarray()
    array([[0.25, 0.75],
           [0.  , 1.  ]])
    """
    A = as_our_matrix(A, "scale")
    both = (_factors(A, axis, given) for axis, given in enumerate((rows, cols)))
    factors = [f for f in both if f is not None]
    dtype = np.result_type(A.dtype, *(getattr(f, "dtype", f) for f in factors))
    function = partial(_scaled, computing_dtype(dtype))
    return apply("scale", function, [A, *factors], A.shape, True, checks=False)


def _factors(A: da.Array, axis: int, given: Any) -> Any:
    """None, a number, or an array that broadcasts along A's other axis."""
    if given is None or isinstance(given, int | float | complex | np.number):
        return given
    check_values(meta_or_self(given))
    if not isinstance(given, da.Array) and not is_on_device(given):
        given = np.array(given)
    name, unit = (("rows", "rows"), ("cols", "columns"))[axis]
    if given.dtype.kind not in "biufc":
        raise TypeError(f"{name}= must hold numbers, not {given.dtype}")
    if given.ndim == 2 and given.shape[1 - axis] == 1:
        given = given[:, 0] if axis == 0 else given[0]
    if given.ndim == 0:
        return given
    check_sizes(A, (axis,))
    if given.shape != (A.shape[axis],):
        raise ValueError(
            f"{name}= has shape {given.shape}, but the matrix has {A.shape[axis]} {unit}"
        )
    return given if axis else given[:, None]


def _scaled(dtype: np.dtype[Any], values: Any, *factors: Any) -> Any:
    values = values.astype(dtype)
    for each in factors:
        values *= each
    return values
