"""`cg`: conjugate gradients under `spmd`, for many right-hand sides at once.

Each column has its own coefficients, and stops changing once it has converged. The columns
share each pass over A, and each of an iteration's two reductions. If memory is short, they
are solved a batch at a time.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.checks import floating
from dask_distspmm.linalg.magnitudes import diagonal
from dask_distspmm.linalg.spaces import SYMMETRY_VECTORS, check_symmetric
from dask_distspmm.linalg.systems import (
    SCALED_SLACK,
    Batches,
    Method,
    MultiVector,
    Outcome,
    Preconditioner,
    Settings,
    System,
    check_residuals,
    column_norms,
    jacobi_weights,
    multigrid,
    preconditioned,
    row_scales,
)
from dask_distspmm.runtime.spmd.share import Share, context_of

#: ``other_vectors`` counts the diagonal's vectors and those of the check for symmetry.
_METHOD = Method("cg", 8, vectors=9, other_vectors=12, random_vectors=SYMMETRY_VECTORS)
#: Iterations track only the plain residual. To bring the row-scaled residual to its goal,
#: they lower the plain one by this factor more than seems needed.
_AIM = 16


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

    This call is not lazy. It runs conjugate gradients on the workers until
    ``|b - A x| <= max(rtol * |b|, atol)`` for each column, and recomputes that residual
    from A at the end. The test must also hold, within a factor of 100, with each row
    divided by its diagonal entry, so that a few huge rows can't hide the others' errors.

    The solver may reorder a copy of A so that less data travels: see the option ``order``.
    The result is always in A's own order.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
        A may be semidefinite if the system has a solution.
    B : Dask or NumPy array
        A vector, or one right-hand side in each column.
    x0 : Dask or NumPy array, optional
        A first guess, of B's shape.
    rtol, atol : float
        The relative and absolute tolerances of the residual.
    maxiter : int, optional
        The most iterations. The default is ten times the number of A's rows.
    preconditioner : "jacobi", "amg" or None
        "jacobi" scales by A's diagonal. "amg" is algebraic multigrid, which takes far
        fewer iterations on grids, meshes and Laplacians. It needs PyAMG, and one worker
        with memory for 15 times all of A. A prepared matrix keeps the multigrid levels.

    Returns
    -------
    dask.array.Array
        X, persisted and of B's shape. A `RuntimeWarning` is given if the tolerance was
        not met in ``maxiter`` iterations, or if rounding doesn't allow it.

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
    system = System.checked(A, B, x0)
    method = preconditioned(_METHOD, preconditioner)
    most = 10 * A.shape[0] + 1 if maxiter is None else maxiter
    return system.solve(method, _solve, rtol, atol, most, preconditioner)


def _solve(
    A: Share, B: Any, x0: Any, settings: Settings, preconditioner: str | None
) -> tuple[Any, list[Outcome]]:
    batches = Batches(A, B, x0, settings)
    space = batches.space
    check_symmetric(A, space, "cg")
    if cycle := multigrid(A, settings, preconditioner):
        batches = Batches(A, B, x0, settings, cycle.nbytes)
    sizes, is_jacobi = abs(diagonal(A)), preconditioner == "jacobi"
    inverses = jacobi_weights(sizes) if is_jacobi else np.ones(len(sizes))
    weights = space.put(inverses, np.dtype("f8"))
    scales = row_scales(A, space, sizes)

    def improve(B: MultiVector, X: MultiVector, atol: np.ndarray) -> Outcome:
        solver = _Solver(A, B, X, weights, cycle, scales, settings.rtol, atol)
        return solver.run(settings.maxiter)

    return batches.solve(improve)


class _Solver:
    def __init__(
        self,
        A: Share,
        B: Any,
        X: Any,
        weights: Any,
        cycle: Preconditioner | None,
        scales: Any,
        rtol: float,
        atol: np.ndarray,
    ) -> None:
        """The preconditioner is the diagonal ``weights``, or a multigrid ``cycle``.

        ``scales`` has a factor for each row that evens out the diagonal, or is None if
        the diagonal is even enough.
        """
        self.cycle = cycle
        self.A, self.B, self.X, self.weights, self.scales = A, B, X, weights, scales
        self.kernels = backend(context_of(A).local.on_device)
        norms = column_norms(A, B)
        self.norms, self.atol = np.where(norms, norms, 1), atol
        self.goals = np.maximum(rtol * norms, atol)
        self.eps, self.iterations = float(np.finfo(X.dtype).eps), 0
        #: A breakdown at a residual below this is due to rounding, not an indefinite A.
        self.near = max(self.eps, np.finfo(floating(A.dtype)).eps) ** (1 / 3) * norms
        #: The columns that have diverged, or met a direction of the wrong curvature.
        self.broken = np.zeros(len(norms), bool)

    def run(self, most: int) -> Outcome:
        """Iterate, and restart from the true residual, since the updated one drifts."""
        before = np.full(len(self.norms), np.inf)
        while True:
            R, zeros = self.B - self.A @ self.X, np.zeros(len(before))
            residuals, rho = self._step_residual(R, self.B, zeros)
            check_residuals(residuals)
            errors, goals = residuals, self.goals
            if self.iterations < most:
                # One huge step along the null space can look like convergence.
                self.broken |= residuals > np.maximum(before, self.norms)
            if (self.broken & (residuals > goals) & (residuals > self.near)).any():
                raise np.linalg.LinAlgError(
                    "cg needs a positive definite matrix, but this one is indefinite, or "
                    "singular with no solution: use dsp.gmres if it is indefinite, and "
                    "dsp.lsqr for the best fit if it is singular"
                )
            if self.scales is not None:
                scaled = self._scaled_residuals(R) * (residuals > self.atol)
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
                return Outcome(self.iterations, (errors / self.norms)[unmet].tolist())
            before = errors
            self._iterate(R, residuals, goals, rho, active, most)

    def _scaled_residuals(self, R: Any) -> np.ndarray:
        """The norms of the row-scaled residuals, in the units of ``goals``."""
        sides = column_norms(self.A, self.B * self.scales)
        shares = column_norms(self.A, R * self.scales) / np.where(sides, sides, np.inf)
        return shares * self.norms / SCALED_SLACK

    def _step_residual(self, R: Any, Q: Any, alpha: np.ndarray) -> tuple[Any, Any]:
        """``R -= alpha * Q``. Return R's column norms, and CG's rho for each column."""
        sums = self.A.allreduce(self.kernels.step_residual(R, Q, alpha, self.weights))
        return np.sqrt(sums[0]), sums[1]

    def _precondition(self, R: Any, rho: np.ndarray) -> tuple[Any, np.ndarray]:
        """Apply any multigrid cycle to R. Return the result Z, and the new rho, R'Z."""
        if not self.cycle:
            return R, rho
        Z = self.cycle(R)
        return Z, self.A.allreduce(self.kernels.column_dots(R, Z))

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
        # On a singular system the iterate diverges after its best point. So a column is
        # saved whenever its residual rises from a new low.
        kept, lows = {}, np.full(len(rho), np.inf)
        Z, rho = self._precondition(R, rho)
        kernels.step_direction(X, P, Z, zeros, zeros, self.weights)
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
            Z, new = self._precondition(R, new) if active.any() else (R, new)
            beta, rho = np.divide(new, rho, out=zeros.copy(), where=active), new
            kernels.step_direction(X, P, Z, alpha, beta, self.weights)
            worst = (residuals / self.norms).max()
            A.progress(f"cg: iteration {self.iterations}, residual {worst:.1e}", worst)
        for n, column in kept.items():
            has_risen = not residuals[n] <= lows[n]
            if has_risen and (self.broken[n] or lows[n] <= self.near[n]):
                X[:, n] = column
