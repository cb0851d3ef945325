"""`asarray`: convert a matrix, in memory or in a file, to this package's Dask array."""

from __future__ import annotations

import sys
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from dask_distspmm.array.blockwise import Form, as_our_matrix
from dask_distspmm.array.rechunk import in_form, in_whole_rows
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.runtime.matrix import with_grids_of

_KINDS = (scipy.sparse.csr_array, scipy.sparse.csr_matrix)


def asarray(X: Any, *, kind: Any = None) -> da.Array:
    """Convert a matrix to a sparse Dask array on which NumPy's functions work.

    Parameters
    ----------
    X : sparse matrix, Dask array, backed AnnData matrix, or NumPy array
        Nothing is computed. A Dask array's chunks may be in any sparse format, whatever
        its meta says. Dense chunks are made sparse. A backed matrix, such as
        ``read_h5ad(path, backed="r").X``, is read lazily from its file. An HDF5 file or
        zarr store that a Dask array reads is kept from being saved over, as by `read`.
    kind : scipy.sparse.csr_array or scipy.sparse.csr_matrix, optional
        Gives chunks of this class that hold whole rows, for a library that works on one
        chunk at a time, as scanpy does. Chunks of columns, as of a CSC file, become about
        as many chunks of rows. It doesn't change what operators mean.

    Returns
    -------
    dask.array.Array
        Without ``kind``, a Dask array keeps its chunk sizes, and an array that this
        package made is returned as it is.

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
    A = with_grids_of(X, as_our_matrix(X, "asarray"))
    if isinstance(X, da.Array) and {"h5py", "zarr"} & sys.modules.keys():
        from dask_distspmm.io.in_use import holding_sources  # loaded on demand

        A = holding_sources(A)
    if kind is None:
        return A
    form = Form.of(A)._replace(as_matrix=kind is scipy.sparse.csr_matrix)
    return with_grids_of(A, in_form(in_whole_rows(A), form))


def _backed(group: Any) -> da.Array:
    """Read a backed AnnData matrix by its path, since workers can't share an open file."""
    from dask_distspmm.io.read import read  # loaded on demand

    if hasattr(group, "file"):
        return read(group.file.filename, key=group.name)
    if (root := getattr(group.store, "root", None)) is None:
        raise ValueError(
            f"this AnnData matrix is in {group.store}, which isn't a local folder: "
            "pass anndata.experimental.read_elem_lazy(X.group) instead"
        )
    return read(root, key=group.path or None)
