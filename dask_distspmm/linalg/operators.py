"""`aslinearoperator`: a sparse Dask array for SciPy's iterative solvers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_distspmm.linalg.centring import Centred, on_host
from dask_distspmm.linalg.reductions import floating

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def aslinearoperator(A: Any, center: bool = False) -> LinearOperator:
    """Wrap a sparse matrix for `scipy.sparse.linalg`'s ``svds``, ``lobpcg``, ``cg``...

    The solver's vectors are NumPy arrays on the client, also if A is on GPUs. Each
    product is one Dask computation, so `prepare` A first, and prefer solvers that
    multiply many vectors at a time.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    center : bool
        Whether the operator is A less each column's mean. The means are computed now.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator
        Of A's dtype, or float64 for bool and integers.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[1.0, 2.0], [3.0, 0.0]])
    >>> dsp.aslinearoperator(A, center=True) @ np.eye(2)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    from scipy.sparse.linalg import LinearOperator

    matrix = Centred.of(A, center, "aslinearoperator")
    forward = functools.partial(_times, matrix)
    backward = functools.partial(_adjoint_times, matrix.transposed())
    return LinearOperator(
        matrix.shape,
        matvec=forward,
        rmatvec=backward,
        matmat=forward,
        rmatmat=backward,
        dtype=matrix.dtype,
    )


def _times(matrix: Centred, x: Any) -> np.ndarray:
    X = np.asarray(x, floating(np.result_type(matrix.dtype, x.dtype)))
    return on_host(matrix.times(X[:, None] if X.ndim == 1 else X))[0]


def _adjoint_times(transposed: Centred, y: Any) -> np.ndarray:
    return _times(transposed, y.conj()).conj()
