"""`to_dense` makes a sparse array dense, and `map_entries` gives it new values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array import elementwise
from dask_distspmm.array.blockwise import Form, as_our_matrix, dense, holds_sparse
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.runtime.matrix import is_ours, with_grids_of
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd import weighted
from dask_distspmm.runtime.spmd.share import Share


def to_dense(A: Any) -> da.Array:
    """Convert a sparse array to dense chunks, lazily.

    A dense chunk stores every one of its zeros, so give a large matrix smaller chunks
    first, with ``A.rechunk``.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        A dense Dask array is returned as it is.

    Returns
    -------
    dask.array.Array
        The same values in the same chunks, as NumPy arrays, or CuPy arrays on GPUs.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> (dsp.to_dense(scipy.sparse.eye_array(2)) + 1).compute()
    array([[2., 1.],
           [1., 2.]])
    """
    looks_dense = isinstance(A, da.Array) and not holds_sparse(A)
    if looks_dense and not (A.ndim == 2 and Operand.of(A).may_hide_sparse_chunks()):
        return A
    matrix = A if is_ours(A) and A.ndim == 1 else as_our_matrix(A, "to_dense")
    return with_grids_of(A, dense(matrix))


def map_entries(A: Any, f: Callable[..., Any], *, dtype: Any = None) -> Any:
    """Apply a function to the stored entries of a sparse matrix, lazily.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Inside `spmd`, it may be a rank's share. If the share's values are tensors, so are
        ``f``'s arguments.
    f : callable
        ``f(values, rows, cols)`` gets three vectors for the entries of a chunk, with
        duplicates added up, and returns their new values. Rows and columns are indices
        into the whole matrix. On GPUs the vectors are CuPy arrays.
    dtype : data-type, optional
        The result's dtype. By default ``f`` is called now, on a made-up entry, to find it.

    Returns
    -------
    dask.array.Array
        A matrix with A's chunks and stored entries. If A is prepared, it keeps A's
        statistics.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.from_scipy(scipy.sparse.csr_array([[1, 2], [0, 3]]), chunks=1)
    >>> dsp.map_entries(A, lambda v, i, j: v + 10 * i + 100 * j).compute().toarray()
    array([[  1, 102],
           [  0, 113]])
    """
    if not callable(f):
        raise TypeError(f"map_entries takes a function, not {type(f).__name__}")
    if isinstance(A, Share):
        return weighted.map_entries(A, f, dtype)
    A = with_grids_of(A, as_our_matrix(A, "map_entries"))
    if dtype is None:
        xp = namespace(Form.of(A).dense_meta(1))
        try:
            with np.errstate(all="ignore"):
                entry = xp.full(1, 1, A.dtype), xp.zeros(1, "i8"), xp.zeros(1, "i8")
                dtype = xp.asarray(f(*entry)).dtype
        except Exception as error:
            raise ValueError(
                f"f(values, rows, cols) failed on a made-up entry with {error!r}: if it "
                "works on real ones, pass dtype="
            ) from error
    return elementwise.map_entries(A, f, dtype)
