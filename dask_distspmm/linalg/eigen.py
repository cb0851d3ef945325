"""`eigsh`: some eigenvalues of a symmetric matrix, by `lanczos` under `spmd`.

Narrow blocks take the fewest products, but a block of b vectors finds at most b copies of
a repeated eigenvalue. So it starts with two, and starts again with more whenever it has
found as many copies as it could.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.linalg.lanczos import Lanczos
from dask_distspmm.linalg.reductions import floating
from dask_distspmm.linalg.spaces import Space, check_symmetric, square
from dask_distspmm.ops.looping import run_loop
from dask_distspmm.run.loop.share import Share

#: For ascending values, a number for each that is the lower, the more it is wanted.
_RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LM": lambda values: -abs(values),
    "SM": abs,
    "LA": operator.neg,
    "SA": operator.pos,
    "BE": lambda values: np.minimum(n := np.arange(len(values)), n[::-1] - 0.5),
}
_FIRST_WIDTH, _WIDENING = 2, 4
#: Of the values: the residual that is put down to the rounding of A's own entries.
_SLACK = 1e-5


class _Wanted(NamedTuple):
    k: int
    which: str
    tol: float
    restarts: int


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

    It iterates now, under `spmd`. A repeated eigenvalue is given as often as it occurs,
    unless ``tol`` can't tell it from a neighbour.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    k : int
        From 1 to A's size.
    which : {"LM", "SM", "LA", "SA", "BE"}
        The largest or smallest in magnitude; the largest or smallest; or half from each
        end, and an odd one from the top. Values inside the spectrum converge slowly.
    tol : float
        It stops once ``|A v - w v| <= tol * |w|`` for each pair, or rounding allows no
        better.
    maxiter : int, optional
        Restarts, ten times A's size by default. After so many it gives what it has, with
        a `RuntimeWarning`.
    return_eigenvectors : bool
    seed : int, numpy.random.Generator or None
        Of the random start. None draws another at each call.

    Returns
    -------
    values : numpy.ndarray
        Ascending.
    vectors : dask.array.Array
        Persisted, with one in each column.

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
    if which not in _RANKINGS:
        raise ValueError(f"which must be one of {tuple(_RANKINGS)}, not {which!r}")
    most = 10 * size if maxiter is None else operator.index(maxiter)
    if not tol >= 0 or most < 1:
        raise ValueError("tol must be at least 0, and maxiter at least 1")
    entropy = int(np.random.default_rng(seed).integers(2**63))
    wanted = _Wanted(k, which, tol, most)
    # A row's entry in each vector of the basis takes about as long as a nonzero.
    row_cost = _sizes(k, _FIRST_WIDTH)[1]
    how = (wanted, entropy, return_eigenvectors)
    vectors, [values, doubt] = run_loop("eigsh", _solve, A, how, row_cost)
    if doubt:
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return (values, vectors) if return_eigenvectors else values


def _solve(A: Share, wanted: _Wanted, seed: int, with_vectors: bool) -> tuple[Any, Any]:
    space = Space.of(A, computing_dtype(floating(A.dtype)), seed)
    check_symmetric(A, space, "eigsh")
    width = min(_FIRST_WIDTH, space.length)
    while not (found := _iterate(A, space, wanted, width)):
        width = min(_WIDENING * width, wanted.k)
    values, vectors, doubt = found
    values = values.astype(np.finfo(space.dtype).dtype)
    return space.put(vectors.T) if with_vectors else None, [values, doubt]


def _sizes(k: int, width: int) -> tuple[int, int]:
    """The vectors that a restart keeps, and those that the basis has room for."""
    kept = k + max(3 * k // 4, 2 * width, 12)
    return kept, kept + max(5 * k // 4, 6 * width, 20)


def _iterate(
    A: Share, space: Space, wanted: _Wanted, width: int
) -> tuple[np.ndarray, Any, str] | None:
    """Values, vectors and any warning; None if the block is too narrow."""
    k, eps = wanted.k, np.finfo(space.dtype).eps
    kept, room = _sizes(k, width)
    lanczos = Lanczos(space, A.__matmul__, space.random(width), room)
    restarts, steps = 0, room
    while True:
        for _ in range(steps):
            if not (lanczos.is_full or lanczos.extend()):
                raise ValueError(f"the matrix's products overflow {space.dtype}")
        values, mixes, errors = lanczos.ritz()
        order = _RANKINGS[wanted.which](values).argsort(kind="stable")
        best, norm = order[:k], abs(values).max()
        limits = np.maximum(wanted.tol * abs(values[best]), eps * norm)
        met, doubts = errors[best] <= limits, limits + 256 * eps * norm
        worst = errors[best].max() / (norm or 1)
        found = f"restart {restarts}, {met.sum()} of {k} found"
        A.progress(f"eigsh: {found}, residual {worst:.1e}", worst)
        if lanczos.size == space.length:
            break
        if width < k and _may_hide_copies(values[best], met, doubts, width):
            return None
        restarts += lanczos.is_full
        if met.all() or restarts == wanted.restarts:
            break
        if lanczos.is_full:
            lanczos.restart(values[order[:kept]], mixes[order[:kept]])
        steps = (
            3 if (errors[best] < 1e3 * limits).all() else room
        )  # the end may be near
    best = np.sort(best)
    vectors = lanczos.vectors(mixes[best])
    if not met.all():
        return (
            values[best],
            vectors,
            (
                f"eigsh has not converged to tol={wanted.tol} in {restarts} restarts, for "
                f"{(~met).sum()} of the {k} eigenvalues: raise maxiter, or tol"
            ),
        )
    return (
        values[best],
        vectors,
        _doubt(A, space, values[best], vectors, wanted.tol, norm),
    )


def _doubt(
    A: Share, space: Space, values: np.ndarray, vectors: Any, tol: float, norm: float
) -> str:
    """Lanczos's own residuals take A to be symmetric, and large entries may hide that."""
    # Two random mixes of them show it as well as all would.
    mixes = (
        np.random.default_rng(0).standard_normal((2, len(values))) / len(values) ** 0.5
    )
    unit = float(norm or 1)
    R = A @ space.columns(space.put(mixes) @ vectors)
    R -= space.columns(space.put(mixes * values) @ vectors)
    R *= 1 / unit
    worst = A.allreduce(backend(space.on_device).column_dots(R, R)).max() ** 0.5 * unit
    rounding = 4096 * np.finfo(space.dtype).eps * norm
    if worst <= (4 * tol + _SLACK) * abs(values).max() + rounding:
        return ""
    return (
        f"the matrix isn't quite symmetric, so eigsh's residuals are about {worst:.1e}: "
        "if that is by rounding, give it (A + A.T) / 2"
    )


def _may_hide_copies(
    values: np.ndarray, met: np.ndarray, doubts: np.ndarray, width: int
) -> bool:
    """Whether a further copy of some value would push out a later, different one."""
    for n in np.flatnonzero(met):
        same = abs(values[n:] - values[n]) <= 2 * doubts[n]
        if (same & met[n:]).sum() >= width and not same.all():
            return True
    return False
