"""`cg`: conjugate gradients under `spmd`, for many right-hand sides at once.

Each column has its own coefficients, and rests once it has converged. They share each pass
over A, and each of an iteration's two reductions. If memory is short, the columns are
solved a batch at a time.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import check_dense
from dask_distspmm.array.loop_memory import ARGUMENT_COPIES, Needs
from dask_distspmm.array.shares import room_of
from dask_distspmm.array.solver_order import Solve
from dask_distspmm.array.spmd import run_loop
from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.checks import computing_dtype, floating, is_sparse
from dask_distspmm.linalg.budget import Holding, RankBudget
from dask_distspmm.linalg.magnitudes import diagonal
from dask_distspmm.linalg.spaces import SYMMETRY_VECTORS, Space, check_symmetric, square
from dask_distspmm.runtime.spmd.share import Share, context_of

#: An iteration's passes over a row of the vectors take about as long as so many nonzeros.
_ROW_COST = 8
#: Vectors for each column of a batch; and those of the diagonal and the check of symmetry.
_VECTORS, _OTHER_VECTORS = 9, 12
#: With each row divided by its diagonal entry, the residual may be this much over rtol.
_SCALED_SLACK = 100
#: Iterations see only the plain residual, so to lower the other they aim this much lower.
_AIM = 16


class _Outcome(NamedTuple):
    iterations: int
    #: Of each column that hasn't converged, relative to its right-hand side.
    residuals: list[float]


def cg(
    A: Any,
    B: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    preconditioner: str | None = "jacobi",
) -> da.Array:
    """Solve ``A X = B`` for a symmetric, or Hermitian, positive definite A.

    It iterates now, under `spmd`, until ``|b - A x| <= max(rtol * |b|, atol)`` for each
    column. That residual is computed afresh at the end, so it can be relied on. So
    that a few huge rows can't hide the others, the same must hold within a factor of 100
    with each row divided by its diagonal entry.

    It may work on a renumbered copy of A, unseen: see the option ``order``.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        A semidefinite one will do if there is a solution.
    B : Dask or NumPy array
        A vector, or one right-hand side in each column.
    x0 : Dask or NumPy array, optional
        A first guess, of B's shape.
    rtol, atol : float
    maxiter : int, optional
        Ten times A's size by default.
    preconditioner : "jacobi" or None
        Whether to scale by A's diagonal.

    Returns
    -------
    dask.array.Array
        Persisted, and of B's shape. It comes with a `RuntimeWarning` if the tolerance
        was not met in ``maxiter`` iterations, or if rounding doesn't allow it.

    Raises
    ------
    ValueError
        If A isn't symmetric, turns out indefinite or singular with no solution, a number
        isn't finite, or A and B don't fit in memory.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[2.0, 1], [1, 3]])
    >>> dsp.cg(A, np.array([4.0, 7])).compute().round(6)
    array([1., 2.])
    """
    A = square(A, "cg")
    B = _dense(B, "B")
    if B.ndim not in (1, 2) or len(B) != A.shape[0]:
        raise ValueError(
            f"B must be a vector or a matrix of {A.shape[0]} rows, as A has, but its "
            f"shape is {B.shape}"
        )
    if x0 is not None and (x0 := _dense(x0, "x0")).shape != B.shape:
        raise ValueError(f"x0 has shape {x0.shape}, but B has {B.shape}")
    most = 10 * A.shape[0] + 1 if maxiter is None else operator.index(maxiter)
    if not (rtol >= 0 and atol >= 0 and most >= 1):
        raise ValueError("rtol and atol must be at least 0, and maxiter at least 1")
    if preconditioner not in ("jacobi", None):
        raise ValueError(
            f'preconditioner must be "jacobi" or None, not {preconditioner!r}'
        )
    dtype = np.result_type(A.dtype, B.dtype, *([] if x0 is None else [x0.dtype]))
    dtype = computing_dtype(floating(dtype))
    how = (dtype, rtol, atol, most, bool(preconditioner), room_of(A))
    needs = Needs(False, dtype.itemsize, B.size * dtype.itemsize)
    count, given = B.shape[1] if B.ndim == 2 else 1, 1 + (x0 is not None)
    held = (ARGUMENT_COPIES * given + 1 + _VECTORS) * count + _OTHER_VECTORS
    solve = Solve(most, count, (given + 1) * count + SYMMETRY_VECTORS, held)
    X, batches = run_loop("cg", _solve, A, (B, x0, *how), _ROW_COST, needs, solve=solve)
    if residuals := [each for batch in batches for each in batch.residuals]:
        iterations, cure = max(batch.iterations for batch in batches), "raise maxiter"
        if iterations < most:
            cure = f"rounding in {X.dtype}, or in A, allows no better, so raise rtol"
        warnings.warn(
            f"cg has not converged to rtol={rtol} in {iterations} iterations, for "
            f"{len(residuals)} of the right-hand sides, whose relative residual "
            f"is up to {max(residuals):.1e}: {cure}",
            RuntimeWarning,
            stacklevel=2,
        )
    return X


def _dense(x: Any, name: str) -> da.Array:
    x = x if is_sparse(x) else da.asanyarray(x)
    check_dense(x, name)
    return x


def _solve(
    A: Share,
    B: Any,
    x0: Any,
    dtype: np.dtype[Any],
    rtol: float,
    atol: float,
    most: int,
    jacobi: bool,
    room: float,
) -> tuple[Any, list[_Outcome]]:
    space, shape = Space.of(A, dtype), B.shape
    count = shape[1] if B.ndim == 2 else 1
    given = B.nbytes + (0 if x0 is None else x0.nbytes)
    cure = "use fewer right-hand sides, or more workers"
    budget = RankBudget("cg", cure, room, A, held=ARGUMENT_COPIES * given)
    widths = [max(-(-count // 2**n), 1) for n in range(count.bit_length() + 1)]
    options = [
        Holding(dtype, count + _VECTORS * w + _OTHER_VECTORS, 0, w) for w in widths
    ]
    width = widths[budget.choice(options)]
    check_symmetric(A, space, "cg")
    sizes = abs(diagonal(A))
    inverses = np.divide(1, sizes, out=np.ones(len(sizes)), where=sizes > 0)
    weights = space.put(inverses if jacobi else np.ones(len(sizes)), np.dtype("f8"))
    least = A.allreduce(sizes[sizes > 0].min(initial=np.inf), "min")
    scales = None
    if A.allreduce(sizes.max(initial=0), "max") > _SCALED_SLACK * least:
        scales = space.put((least / sizes.clip(least))[:, None], np.dtype("f8"))
    B, x0 = (x if x is None else x.reshape(shape[0], count) for x in (B, x0))
    result, outcomes = backend(space.on_device).empty(B.shape, dtype), []
    for start in range(0, count, width):
        batch = np.s_[:, start : start + width]
        sides = space.put(B[batch])
        # In units of each column's largest entry, whose square might be out of range.
        own = on_host(abs(sides).max(axis=0)) if len(B) else np.zeros(sides.shape[1])
        largest = A.allreduce(own.astype("f8"), "max")
        units = np.ldexp(1.0, np.frexp(largest)[1].clip(np.finfo(dtype).minexp + 2) - 1)
        sides = sides * space.put(1 / units)
        X = namespace(sides).zeros(sides.shape, dtype)
        if x0 is not None:
            X += space.put(x0[batch]) * space.put((largest > 0) / units)
        outcome = _Solver(A, sides, X, weights, scales, rtol, atol / units).run(most)
        outcomes.append(outcome)
        X *= space.put(units)
        result[batch] = X
    return result.reshape(shape), outcomes


class _Solver:
    def __init__(
        self,
        A: Share,
        B: Any,
        X: Any,
        weights: Any,
        scales: Any,
        rtol: float,
        atol: np.ndarray,
    ) -> None:
        """``scales`` makes all rows' diagonal entries alike; None if they are already."""
        self.A, self.B, self.X, self.weights, self.scales = A, B, X, weights, scales
        self.kernels = backend(context_of(A).local.on_device)
        norms = self._norms(B)
        self.norms, self.atol = np.where(norms, norms, 1), atol
        self.goals = np.maximum(rtol * norms, atol)
        self.eps, self.iterations = float(np.finfo(X.dtype).eps), 0
        #: A column that breaks down below this has only met A's own rounding.
        self.near = max(self.eps, np.finfo(floating(A.dtype)).eps) ** (1 / 3) * norms
        #: The columns that have run away, or met a direction that curves the wrong way.
        self.broken = np.zeros(len(norms), bool)

    def _norms(self, R: Any) -> np.ndarray:
        return np.sqrt(self.A.allreduce(self.kernels.column_dots(R, R)))

    def run(self, most: int) -> _Outcome:
        """Rounding makes the residual drift, so it starts over from the true one."""
        before = np.full(len(self.norms), np.inf)
        while True:
            R, zeros = self.B - self.A @ self.X, np.zeros(len(before))
            residuals, rho = self._step_residual(R, self.B, zeros)
            if not np.isfinite(residuals).all():
                raise ValueError(
                    "B or x0 holds NaN or infinity, or x0 is far too large"
                )
            errors, goals = residuals, self.goals
            if self.iterations < most:
                # One huge step along the null space can look like convergence.
                self.broken |= residuals > np.maximum(before, self.norms)
            if (self.broken & (residuals > goals) & (residuals > self.near)).any():
                raise np.linalg.LinAlgError(
                    "cg needs a positive definite matrix, but this one is indefinite, or "
                    "singular with no solution: try scipy.sparse.linalg.minres on "
                    "dsp.aslinearoperator(A)"
                )
            if self.scales is not None:
                scaled = self._scaled(R) * (residuals > self.atol)
                errors = np.maximum(scaled, residuals)
            if (is_hidden := (errors > residuals) & (errors > goals)).any():
                # Huge rows make up the norm. Their rounding would hide the other rows.
                R *= abs(R) > 4 * self.eps * abs(self.B)
                residuals, rho = self._step_residual(R, self.B, zeros)
                aims = _AIM * errors
                goals = goals * np.divide(residuals, aims, zeros + 1, where=is_hidden)
            unmet = errors > self.goals
            active = unmet & ~self.broken & (errors < before / 2)
            if self.iterations == most or not active.any():
                return _Outcome(self.iterations, (errors / self.norms)[unmet].tolist())
            before = errors
            self._iterate(R, residuals, goals, rho, active, most)

    def _scaled(self, R: Any) -> np.ndarray:
        """The residuals with all rows scaled alike, in the units of the goals."""
        sides = self._norms(self.B * self.scales)
        shares = self._norms(R * self.scales) / np.where(sides, sides, np.inf)
        return shares * self.norms / _SCALED_SLACK

    def _step_residual(self, R: Any, Q: Any, alpha: np.ndarray) -> tuple[Any, Any]:
        sums = self.A.allreduce(self.kernels.step_residual(R, Q, alpha, self.weights))
        return np.sqrt(sums[0]), sums[1]

    def _iterate(
        self,
        R: Any,
        residuals: np.ndarray,
        goals: np.ndarray,
        rho: np.ndarray,
        active: np.ndarray,
        most: int,
    ) -> None:
        A, X, kernels = self.A, self.X, self.kernels
        signs, zeros = None, np.zeros(len(rho))
        goals = np.maximum(goals, self.eps * residuals)
        P = namespace(R).zeros(R.shape, R.dtype)
        # Past its best, a singular system's iterate runs away. So columns are kept, when
        # their residuals are about to rise from a new low.
        kept, lows = {}, np.full(len(rho), np.inf)
        kernels.step_direction(X, P, R, zeros, zeros, self.weights)
        while active.any() and self.iterations < most:
            Q = A @ P
            curvatures = A.allreduce(kernels.column_dots(P, Q))
            signs = np.sign(curvatures) if signs is None else signs  # -A will do too
            is_near = np.minimum(lows, residuals) <= self.near
            goes_on = (curvatures * signs > 0) | (is_near & (abs(curvatures) > 0))
            self.broken |= active & ~(goes_on & (residuals * self.eps**0.5 <= lows))
            active = active & ~self.broken
            alpha = np.divide(rho, curvatures, out=zeros.copy(), where=active)
            self.iterations += 1
            before, (residuals, new) = residuals, self._step_residual(R, Q, alpha)
            rises_from_a_low = ~(residuals <= before) & (before < lows / 2)
            for n in np.flatnonzero(rises_from_a_low).tolist():
                kept[n], lows[n] = X[:, n].copy(), before[n]
            active &= ~(residuals <= goals)
            beta, rho = np.divide(new, rho, out=zeros.copy(), where=active), new
            kernels.step_direction(X, P, R, alpha, beta, self.weights)
            worst = (residuals / self.norms).max()
            A.progress(f"cg: iteration {self.iterations}, residual {worst:.1e}", worst)
        for n, column in kept.items():
            has_risen = not residuals[n] <= lows[n]
            if has_risen and (self.broken[n] or lows[n] <= self.near[n]):
                X[:, n] = column
