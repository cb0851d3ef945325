"""`aslinearoperator`: a sparse Dask array for SciPy's iterative solvers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from dask_distspmm.arrays.blockwise import as_matrix, check_sizes
from dask_distspmm.linalg.centring import Centred, CentredShare, on_host
from dask_distspmm.linalg.reductions import floating
from dask_distspmm.ops.looping import shared_out, suits_a_loop
from dask_distspmm.run.loop.serving import OpenLoop
from dask_distspmm.run.loop.share import Share

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def aslinearoperator(A: Any, center: bool = False) -> LinearOperator:
    """Wrap a sparse matrix for `scipy.sparse.linalg`'s ``svds``, ``lobpcg``, ``cg``...

    The solver's vectors are NumPy arrays on the client, also if A is on GPUs. For an A in
    memory, a loop stays open on the workers, and a product is one request to each. A lazy
    A is read again by a Dask computation for each product, so `prepare` it if it fits.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    center : bool
        Whether the operator is A less each column's mean.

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

    A = as_matrix(A, "aslinearoperator")
    check_sizes(A)
    product: Callable[[np.ndarray, bool], np.ndarray]
    if suits_a_loop(A):
        service = functools.partial(_service, center)
        product = functools.partial(
            _by_loop, OpenLoop(functools.partial(shared_out, A), service)
        )
    else:
        product = functools.partial(_by_graph, Centred.of(A, center))
    forward = functools.partial(_times, product, A, False)
    backward = functools.partial(_times, product, A, True)
    return LinearOperator(
        A.shape,
        matvec=forward,
        rmatvec=backward,
        matmat=forward,
        rmatmat=backward,
        dtype=floating(A.dtype),
    )


def _times(
    product: Callable[[np.ndarray, bool], np.ndarray],
    A: da.Array,
    adjoint: bool,
    x: Any,
) -> np.ndarray:
    X = np.asarray(x, floating(np.result_type(floating(A.dtype), x.dtype)), "C")
    X = X[:, None] if X.ndim == 1 else X
    if adjoint and A.dtype.kind == "c":
        return product(X.conj(), True).conj()
    return product(X, adjoint)


def _by_graph(matrix: Centred, X: np.ndarray, transposed: bool) -> np.ndarray:
    return on_host((matrix.T if transposed else matrix).times(X))[0]


def _by_loop(loop: OpenLoop, X: np.ndarray, transposed: bool) -> np.ndarray:
    return loop.request("A.T" if transposed else "A", X, not transposed)


def _service(center: bool, A: Share) -> Callable[[str, Any], Any]:
    matrix = CentredShare.of(A, center)
    return lambda which, X: (matrix.T if which == "A.T" else matrix).times(X)
