"""`aslinearoperator`: a sparse Dask array for SciPy's iterative solvers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_distspmm.array.blockwise import as_matrix, check_sizes
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.shares import room_in_a_loop, room_of, shared_out
from dask_distspmm.kernels.checks import floating
from dask_distspmm.linalg.budget import TASK_COPIES
from dask_distspmm.linalg.centred import Centred, CentredShare, computed
from dask_distspmm.linalg.spaces import double_of
from dask_distspmm.plan.room import check_fits
from dask_distspmm.runtime.spmd.open_loop import OpenLoop
from dask_distspmm.runtime.spmd.share import Share

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


#: ``product(X, transposed)`` is ``A @ X``, or ``A.T @ X`` if ``transposed``.
_Product = Callable[[np.ndarray, bool], np.ndarray]


def aslinearoperator(A: Any, center: bool = False) -> LinearOperator:
    """Wrap a sparse matrix for `scipy.sparse.linalg`'s ``svds``, ``lobpcg``, ``cg``...

    The solver's vectors are NumPy arrays on the client, also if A is on GPUs. For an A in
    memory, a loop stays open on the workers, and a product is one request to each. A lazy
    A is read again by a Dask computation for each product, so `prepare` it if it fits.
    Many columns are multiplied a batch at a time, if memory is short.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
    center : bool
        Whether the operator is A minus each column's mean.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator
        It has A's dtype, or float64 for bool and integers.

    Raises
    ------
    ValueError
        If the workers' memory can't hold one vector and its product.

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
    dtype = floating(A.dtype)
    # SciPy's solvers bring vectors in double precision.
    itemsize = double_of(dtype).itemsize
    column = TASK_COPIES * max(A.shape) * itemsize
    needs = Needs(True, itemsize, column)
    if (room := room_in_a_loop(A, needs)) >= 0:
        shares = functools.partial(shared_out, A, needs=needs)
        loop = OpenLoop(shares, functools.partial(_service, center))
        product = functools.partial(_by_loop, loop)
    else:
        room, cure = room_of(A), "use A @ X on Dask arrays"
        check_fits("aslinearoperator", "copies of one vector", column, room, cure)
        product = functools.partial(_by_graph, Centred.of(A, center, double_of(dtype)))
    times = functools.partial(_times, product, dtype, room / max(column, 1))
    forward, backward = functools.partial(times, False), functools.partial(times, True)
    return LinearOperator(
        A.shape, forward, backward, matmat=forward, rmatmat=backward, dtype=dtype
    )


def _times(
    product: _Product, dtype: np.dtype[Any], most: float, adjoint: bool, x: Any
) -> np.ndarray:
    X = np.asarray(x, floating(np.result_type(dtype, x.dtype)), "C")
    X = X[:, None] if X.ndim == 1 else X
    if adjoint and dtype.kind == "c":
        return _in_batches(product, most, X.conj(), True).conj()
    return _in_batches(product, most, X, adjoint)


def _in_batches(
    product: _Product, most: float, X: np.ndarray, transposed: bool
) -> np.ndarray:
    """Multiply X in batches of ``most`` columns, counted in float64."""
    if X.shape[1] <= (most := max(most * min(8 / X.itemsize, 1), 1)):
        return product(X, transposed)
    batches = np.array_split(X, -(-X.shape[1] // int(most)), axis=1)
    return np.hstack([product(np.ascontiguousarray(x), transposed) for x in batches])


def _by_graph(matrix: Centred, X: np.ndarray, transposed: bool) -> np.ndarray:
    return computed((matrix.T if transposed else matrix).times(X))[0]


def _by_loop(loop: OpenLoop, X: np.ndarray, transposed: bool) -> np.ndarray:
    return loop.request("A.T" if transposed else "A", X, not transposed)


def _service(center: bool, A: Share) -> Callable[[str, Any], Any]:
    """On a rank: the function that answers `_by_loop`'s requests."""
    matrix = CentredShare.of(A, center, double_of(floating(A.dtype)))
    return lambda which, X: (matrix.T if which == "A.T" else matrix).times(X)
