"""`asarray`, `to_dense` and `map_entries`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from dask_distspmm.array import elementwise
from dask_distspmm.array.blockwise import Form, adopted, dense, holds_sparse
from dask_distspmm.array.rechunk import in_form, in_whole_rows
from dask_distspmm.kernels.backends import is_on_device, namespace
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.runtime.matrix import is_ours, with_grids_of
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd import weighted
from dask_distspmm.runtime.spmd.share import Share

_KINDS = (scipy.sparse.csr_array, scipy.sparse.csr_matrix)


def asarray(X: Any, *, kind: Any = None) -> da.Array:
    """Any matrix as one of this package's arrays, on which NumPy's functions work.

    Parameters
    ----------
    X : sparse matrix, Dask array, backed AnnData matrix, or NumPy array
        Nothing is computed. A Dask array's chunks may be in any sparse format, whatever
        its meta says; of dense ones the nonzeros are kept. A backed matrix, such as
        ``read_h5ad(path, backed="r").X``, is read lazily from its file. An HDF5 file or
        zarr store that a Dask array reads is kept from being saved over, as by `read`.
    kind : scipy.sparse.csr_array or scipy.sparse.csr_matrix, optional
        Gives chunks of this class that hold whole rows, for a library that works on one
        chunk at a time, as scanpy does. Chunks of columns, as of a CSC file, become about
        as many chunks of rows. It doesn't change what operators mean.

    Returns
    -------
    dask.array.Array
        Without ``kind``, in a Dask array's own chunks, and ``X`` itself if this package
        made it.

    Examples
    --------
    >>> import dask.array as da, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> X = da.eye(4, chunks=2).map_blocks(scipy.sparse.coo_matrix)
    >>> dsp.asarray(X).sum(axis=0).compute()
    array([1., 1., 1., 1.])
    """
    if kind is not None and kind not in _KINDS:
        raise ValueError(
            f"kind must be scipy.sparse.csr_array or csr_matrix, not {kind!r}"
        )
    if type(X).__module__.startswith("anndata.") and hasattr(X, "group"):
        X = _backed(X.group)
    elif isinstance(X, np.ndarray) or (is_on_device(X) and not is_sparse(X)):
        X = da.asanyarray(X.view(np.ndarray) if isinstance(X, np.matrix) else X)
    A = with_grids_of(X, adopted(X, "asarray"))
    if isinstance(X, da.Array) and {"h5py", "zarr"} & sys.modules.keys():
        from dask_distspmm.io.in_use import holding_sources  # loaded on demand

        A = holding_sources(A)
    if kind is None:
        return A
    form = Form.of(A)._replace(as_matrix=kind is scipy.sparse.csr_matrix)
    return with_grids_of(A, in_form(in_whole_rows(A), form))


def _backed(group: Any) -> da.Array:
    """Workers can't share an open file, so each opens it by its path."""
    from dask_distspmm.io.read import read  # loaded on demand

    if hasattr(group, "file"):
        return read(group.file.filename, key=group.name)
    if (root := getattr(group.store, "root", None)) is None:
        raise ValueError(
            f"this AnnData matrix is in {group.store}, which isn't a local folder: "
            "pass anndata.experimental.read_elem_lazy(X.group) instead"
        )
    return read(root, key=group.path or None)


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
