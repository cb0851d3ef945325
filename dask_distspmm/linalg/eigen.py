"""`eigsh`: some eigenvalues of a symmetric matrix, by an `EigshSearch` under `spmd`."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.shares import room_of
from dask_distspmm.array.solver_order import Solve
from dask_distspmm.array.spmd import run_loop
from dask_distspmm.kernels.checks import computing_dtype, floating
from dask_distspmm.linalg.budget import RankBudget
from dask_distspmm.linalg.eigenpairs import (
    FIRST_WIDTH,
    RANKINGS,
    EigshRequest,
    basis_sizes,
)
from dask_distspmm.linalg.eigensearch import EigshSearch
from dask_distspmm.linalg.spaces import SYMMETRY_VECTORS, Space, check_symmetric
from dask_distspmm.runtime.spmd.share import Share, context_of


def eigsh(
    A: Any,
    k: int = 6,
    which: str = "LM",
    *,
    tol: float = 0,
    maxiter: int | None = None,
    return_eigenvectors: bool = True,
    seed: int | np.random.Generator | None = 0,
) -> Any:
    """``k`` eigenvalues of a symmetric, or Hermitian, matrix, and their vectors.

    This call is not lazy: it runs block Lanczos on the workers. A repeated eigenvalue is
    returned as often as it occurs. Each value is checked by its own residual, so small
    values are accurate even if A has huge entries. That may take float64 and further runs.
    If those fail too, a `RuntimeWarning` says so.

    The solver may reorder a copy of A so that less data travels: see the option ``order``.
    The result is always in A's own order.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
    k : int
        The number of eigenvalues, from 1 to the number of A's rows.
    which : {"LM", "SM", "LA", "SA", "BE"}
        "LM" and "SM" are the largest and smallest in magnitude, and "LA" and "SA" the
        largest and smallest with their signs. "BE" takes half from each end, and one more
        from the top if k is odd. Values inside the spectrum converge slowly.
    tol : float
        The search stops once ``|A v - w v| <= tol * |w|`` for each pair, and no better
        value can have been missed by more than ``tol``. The default, 0, means machine
        precision.
    maxiter : int, optional
        The most restarts, by default ten times the number of A's rows. After that, the
        best result so far is returned with a `RuntimeWarning`.
    return_eigenvectors : bool
        If False, only ``values`` is returned.
    seed : int, numpy.random.Generator or None
        The seed of the random starting vectors. None gives new ones at each call.

    Returns
    -------
    values : numpy.ndarray
        The eigenvalues, in ascending order.
    vectors : dask.array.Array
        Persisted, with an eigenvector in each column.

    Raises
    ------
    ValueError
        If A isn't symmetric, a number isn't finite, or A and the vectors don't fit in
        memory.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.diags_array([1.0, -4, 3, 3, 2])
    >>> values, vectors = dsp.eigsh(A, 3)
    >>> values.round(6), vectors.shape
    (array([-4.,  3.,  3.]), (5, 3))
    """
    A, k = square(A, "eigsh"), operator.index(k)
    size = A.shape[0]
    if not 1 <= k <= size:
        raise ValueError(f"k must be from 1 to {size}, the matrix's size, not {k}")
    if which not in RANKINGS:
        raise ValueError(f"which must be one of {tuple(RANKINGS)}, not {which!r}")
    most = 10 * size if maxiter is None else operator.index(maxiter)
    if not tol >= 0 or most < 1:
        raise ValueError("tol must be at least 0, and maxiter at least 1")
    entropy = int(np.random.default_rng(seed).integers(2**63))
    dtype = computing_dtype(floating(A.dtype))
    fastest, *_, smallest = basis_sizes(k, FIRST_WIDTH)
    basis_bytes = min(smallest.room, size) * size * dtype.itemsize
    needs = Needs(False, dtype.itemsize, basis_bytes)
    how = (
        EigshRequest(k, which, tol, most),
        dtype,
        entropy,
        room_of(A),
        return_eigenvectors,
    )
    ends = SYMMETRY_VECTORS + FIRST_WIDTH + k * return_eigenvectors
    held = fastest.memory_use(k, size, dtype, 0).vectors
    solve = Solve(most * fastest.room // FIRST_WIDTH, FIRST_WIDTH, ends, held)
    # A row's entry in each vector of the basis takes about as long as a nonzero.
    vectors, [values, doubt] = run_loop(
        "eigsh", _solve, A, how, fastest.room, needs, solve=solve
    )
    if doubt:
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return (values, vectors) if return_eigenvectors else values


def _solve(
    A: Share,
    wanted: EigshRequest,
    dtype: np.dtype[Any],
    seed: int,
    room: float,
    with_vectors: bool,
) -> tuple[Any, list[Any]]:
    space = Space.of(A, dtype, seed)
    check_symmetric(A, space, "eigsh")
    budget = RankBudget("eigsh", "lower k, or use more workers", room, A)
    pairs, doubt = EigshSearch(A, space, budget, wanted).run()
    context_of(A).watch.shortfall = doubt
    values, vectors = pairs.at(pairs.values.argsort(kind="stable"))
    values = values.astype(np.finfo(dtype).dtype)
    return space.put(vectors.T) if with_vectors else None, [values, doubt]
