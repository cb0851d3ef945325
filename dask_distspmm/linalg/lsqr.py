"""`lsqr`: least squares and ridge regression under `spmd`, for many right-hand sides.

It is Paige and Saunders' LSQR on the stacked system ``[A; damp I] x = [b; 0]``. So a vector
on B's side has two parts: one with A's rows, and, if there is damping, one with X's.
Vectors are never normalised: their norms go into the next step's coefficients.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import as_matrix, check_sizes
from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.linalg.magnitudes import column_squares
from dask_distspmm.linalg.systems import (
    SCALED_SLACK,
    Batches,
    Method,
    MultiVector,
    Outcome,
    Settings,
    System,
    check_residuals,
    column_norms,
    matrix_scale,
    quotients,
)
from dask_distspmm.runtime.spmd.share import Share, context_of

_METHOD = Method("lsqr", 4, vectors=9, other_vectors=8, images=7, both_ways=True)
#: A column stops once ``A^H r`` is within this many ``eps``, or it would fit rounding
#: error.
_ROUNDINGS = 4
#: ``A^H r`` can't be recomputed to much less than this many ``eps`` times the norm of b.
_NOISE = 1000


def lsqr(
    A: Any,
    B: Any,
    damp: float = 0.0,
    *,
    x0: Any = None,
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
) -> da.Array:
    """Minimise ``|b - A x|**2 + damp**2 * |x|**2``, for each column b of B.

    This call is not lazy. It runs LSQR on the workers until the residual r is small,
    ``|r| <= max(rtol * |b|, atol)``, or is orthogonal to A's columns,
    ``|(A^H r) / column norms| <= rtol * |r|``. Both are recomputed from A at the end. With
    damping, A stands for ``[A; damp * I]``, and b for ``[b; 0]``.

    If the norms of A's columns differ by more than a factor of 100, the first test is
    tightened by the excess, as far as rounding allows, so that a huge column can't hide
    the others. If A is ill-conditioned, the solver goes on until the smallest singular
    value met so far bounds the error in ``A x`` by ``sqrt(rtol) * |r|``. Still, columns
    that are dependent to within about ``100 * rtol`` may count as dependent, and then x
    can be far from the exact solution. If that matters, lower ``rtol`` and use float64.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
        A may have any shape and rank.
    B : Dask or NumPy array
        A vector, or one right-hand side in each column.
    damp : float
        The weight of the penalty on x, as in ridge regression. 0 is plain least squares.
    x0 : Dask or NumPy array, optional
        A first guess. Unlike in SciPy, damping still pulls towards zero. If there are many
        solutions you get the one nearest to ``x0``, or the shortest if there is no ``x0``.
        A right-hand side of zeros always gives zeros.
    rtol : float, optional
        By default 1e-8, or 1e-5 in single precision. If r is too small for rounding to
        show its angle, the second test passes once only rounding is left.
    atol : float
        Absolute, as in `cg`. SciPy's ``atol`` and ``btol`` are relative: give ``rtol``.
    maxiter : int, optional
        Each iteration multiplies by A and by its transpose. By default ten times A's
        shorter side, and at least 1,000.

    Returns
    -------
    dask.array.Array
        X, persisted, with a row for each column of A. A `RuntimeWarning` is given if the
        tolerance was not met in ``maxiter`` iterations, or if rounding doesn't allow it.

    Raises
    ------
    ValueError
        If a number isn't finite, or A and B don't fit in memory.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[1.0, 0], [0, 1], [1, 1]])
    >>> dsp.lsqr(A, np.array([1.0, 2, 6])).compute().round(6)
    array([2., 3.])
    >>> dsp.lsqr(A, np.array([1.0, 2, 6]), damp=1).compute().round(6)
    array([1.625, 2.125])
    """
    A = as_matrix(A, "lsqr")
    check_sizes(A)
    system = System.checked(A, B, x0)
    if not (isinstance(damp, Real) and 0 <= damp < math.inf):
        raise ValueError(f"damp must be a number from 0 up, not {damp!r}")
    if rtol is None:
        rtol = 1e-8 if np.finfo(system.dtype).bits == 64 else 1e-5
    most = max(10 * min(A.shape), 1000) if maxiter is None else maxiter
    return system.solve(_METHOD, _solve, rtol, atol, most, float(damp))


def _solve(
    A: Share, B: Any, x0: Any, settings: Settings, damp: float
) -> tuple[Any, list[Outcome]]:
    batches = Batches(A, B, x0, settings, held=8 * A.shape[1])  # for `column_squares`
    unit = max(matrix_scale(A, "lsqr"), damp)
    squares = column_squares(A, unit)
    sizes = on_host(squares)
    sizes = np.sqrt(sizes[sizes > 0] + (damp / unit) ** 2)
    least = A.allreduce(sizes.min(initial=np.inf), "min")
    most = A.allreduce(sizes.max(initial=0), "max")
    strictness = SCALED_SLACK * least / most if most > SCALED_SLACK * least else 1
    weights = 1 / namespace(squares).maximum(squares + (damp / unit) ** 2, 1e-280)
    return batches.solve(_Solver(A, damp, unit, weights, strictness, settings).run)


class _Solver:
    def __init__(
        self,
        A: Share,
        damp: float,
        unit: float,
        weights: Any,
        strictness: float,
        settings: Settings,
    ) -> None:
        """The solver works on ``A / unit``, whose squared column norms are ``1 / weights``.

        It aims at a relative residual of ``strictness * rtol``. ``strictness`` is below 1
        if the column norms differ much.
        """
        self.A, self.damp, self.unit, self.weights = A, damp / unit, unit, weights
        self.rtol, self.most = settings.rtol, settings.maxiter
        self.eps, self.iterations = float(np.finfo(settings.dtype).eps), 0
        floor = self.eps / (self.rtol or 1)
        self.strictness = min(max(strictness, floor), 1)
        self.kernels = backend(context_of(A).local.on_device)

    def run(self, B: MultiVector, X: MultiVector, atol: np.ndarray) -> Outcome:
        """Iterate, and restart from the true residual, since the estimates drift."""
        norms, self.iterations = column_norms(self.A, B), 0
        goals = np.maximum(self.strictness * self.rtol * norms, atol)
        lows = np.full((2, len(atol)), np.inf)
        ones, zeros = np.ones(len(atol)), np.zeros(len(atol))
        while True:
            V = namespace(X).zeros(X.shape, X.dtype)
            U = (B.copy(), V.copy() if self.damp else None)
            residuals = self._forward(U, X, -self.unit * ones, ones)
            check_residuals(residuals)
            alpha, angles = self._backward(V, U, quotients(1, residuals), zeros)
            unmet = (residuals > goals) & (angles > self.rtol)
            errors = np.array([residuals, angles * residuals])
            active = unmet & (errors < lows / 2).any(axis=0)
            if self.iterations == self.most or not active.any():
                if self.iterations < self.most:  # only rounding is left
                    unmet &= residuals > self.rtol * norms
                    unmet &= errors[1] > min(self.rtol, _NOISE * self.eps) * norms
                is_scaled = bool((unmet & (residuals <= self.rtol * norms)).any())
                units = norms * (self.strictness if is_scaled else 1)
                relative = np.minimum(quotients(residuals, units), angles)
                return Outcome(
                    self.iterations, relative[unmet].tolist(), None, is_scaled
                )
            lows = np.minimum(lows, errors)
            self._iterate(X, U, V, alpha, residuals, active, goals, norms)

    def _forward(
        self, U: Any, V: MultiVector, a: np.ndarray, b: np.ndarray
    ) -> np.ndarray:
        """``U = a * (A @ V) + b * U``, in both of U's parts. Return U's column norms."""
        squares = self.kernels.recur(U[0], self.A @ V, a / self.unit, b)
        if self.damp:
            squares += self.kernels.recur(U[1], V, a * self.damp, b)
        return np.sqrt(self.A.allreduce(squares))

    def _backward(
        self, V: MultiVector, U: Any, a: np.ndarray, b: np.ndarray
    ) -> np.ndarray:
        """``V = a * (A^H @ U) + b * V``.

        It returns V's column norms: plain, and with each row divided by A's column norm.
        """
        A = self.A
        Q = (A.T @ U[0].conj()).conj() if A.dtype.kind == "c" else A.T @ U[0]
        lower = U[1] if self.damp else Q
        coefficients = np.array([a / self.unit, a * self.damp, b])
        squares = self.kernels.recur_weighted(V, Q, lower, coefficients, self.weights)
        return np.sqrt(A.allreduce(squares))

    def _iterate(
        self,
        X: MultiVector,
        U: Any,
        V: MultiVector,
        alpha: np.ndarray,
        beta: np.ndarray,
        active: np.ndarray,
        goals: np.ndarray,
        norms: np.ndarray,
    ) -> None:
        """The names are the paper's: alpha and beta are the norms of V and U."""
        goals, zeros = np.maximum(goals, self.eps * beta), np.zeros(len(beta))
        rho_bar, phi_bar, w_norms, inverse, spread = (
            alpha,
            beta,
            zeros + 1,
            zeros,
            zeros + 1,
        )
        W = namespace(V).zeros(V.shape, V.dtype)
        self.kernels.advance(X, W, V, np.array([zeros, quotients(1, alpha), zeros]))
        while active.any() and self.iterations < self.most:
            self.iterations += 1
            back = -quotients(alpha * active, beta)  # zero for a finished column
            beta = self._forward(U, V, quotients(active, alpha), back)
            back = -quotients(beta, alpha)
            alpha, scaled = self._backward(V, U, quotients(1, beta), back)

            rho = np.hypot(rho_bar, beta) * active
            cosine, sine = quotients(rho_bar, rho), quotients(beta, rho)
            step = quotients(cosine * phi_bar, rho) / self.unit
            back = -quotients(sine * alpha, rho)
            self.kernels.advance(X, W, V, np.array([step, quotients(1, alpha), back]))
            rho_bar, phi_bar = -cosine * alpha, sine * phi_bar

            # Estimates of the inverse's norm, and of A's with all columns scaled alike.
            inverse = np.maximum(inverse, quotients(w_norms, rho))
            spread = np.maximum(spread, scaled).clip(max=self.A.shape[1] ** 0.5)
            angles, w_norms = abs(cosine) * scaled, np.hypot(1, back * w_norms)
            may_gain = abs(rho_bar) * inverse > self.rtol**0.5
            active = active & (phi_bar > goals) & ((angles > self.rtol) | may_gain)
            active &= angles > _ROUNDINGS * self.eps * spread
            worst = np.minimum(quotients(phi_bar, norms), angles).max()
            text = f"lsqr: iteration {self.iterations}, residual {worst:.1e}"
            self.A.progress(text, worst)
