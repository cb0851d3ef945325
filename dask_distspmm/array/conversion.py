"""`to_dense` and `map_entries`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array import elementwise
from dask_distspmm.array.blockwise import Form, adopted, dense, holds_sparse
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.runtime.matrix import is_ours, with_grids_of
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd import weighted
from dask_distspmm.runtime.spmd.share import Share


def to_dense(A: Any) -> da.Array:
    """The same values in dense chunks, lazily.

    Each chunk takes its rows times its columns in memory, so give a large matrix smaller
    chunks first, with ``A.rechunk``.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        A dense Dask array is returned as it is.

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
    matrix = A if is_ours(A) and A.ndim == 1 else adopted(A, "to_dense")
    return with_grids_of(A, dense(matrix))


def map_entries(A: Any, f: Callable[..., Any], *, dtype: Any = None) -> Any:
    """A sparse matrix with new values for its stored entries, lazily.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Inside `spmd`, a rank's share. If its values are tensors, so are ``f``'s arguments.
    f : callable
        ``f(values, rows, cols)`` gets three vectors for the entries of a chunk, with
        duplicates added up, and gives their new values. Rows and columns count from the
        corner of the whole matrix. On GPUs these are CuPy arrays.
    dtype : data-type, optional
        Of the result. Without it, ``f`` is called now, on one made-up entry, to find out.

    Returns
    -------
    dask.array.Array
        In A's chunks and pattern, so what was known of A stays known.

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
    A = with_grids_of(A, adopted(A, "map_entries"))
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
