"""`gmres`: restarted GMRES under `spmd`, for many right-hand sides at once.

Each column has its own basis, and stops changing once it has converged. The columns share
each product, and an iteration's two reductions. Preconditioning is on the right, so the
residual that is minimised is the true one.

An iteration reads a basis twice, for classical Gram-Schmidt. The first reading also gives
the last vector's inner products with the others. Knowing by how much the basis falls short
of orthogonal, the coefficients can be corrected as a second pass would correct them.
Vectors are never normalised: their norms go into the coefficients too.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.linalg.magnitudes import diagonal, row_sizes
from dask_distspmm.linalg.spaces import Space, double_of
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
    matrix_scale,
    multigrid,
    preconditioned,
    quotients,
    row_scales,
    whole_number,
)
from dask_distspmm.runtime.spmd.share import Share, kept_by_all

#: Vectors held for each column of a batch besides its basis, and for the diagonal.
_VECTORS, _OTHER_VECTORS = 9, 10
#: A column has stagnated if this many cycles leave more than this fraction of its
#: residual.
_PATIENCE, _STAGNANT = 10, 0.99
#: In units of ``eps`` times the product's norm: a new basis vector shorter than the first
#: is orthogonalised again, and one shorter than the second counts as zero.
_CANCELLED, _NOISE = 1000, 8
_CURE = "use fewer right-hand sides, a lower restart, or more workers"


def gmres(
    A: Any,
    B: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = 20,
    maxiter: int | None = None,
    preconditioner: str | None = "jacobi",
) -> da.Array:
    """Solve ``A X = B`` for any square A.

    This call is not lazy. It runs restarted GMRES on the workers until
    ``|b - A x| <= max(rtol * |b|, atol)`` for each column, and recomputes that residual
    from A at each restart and at the end. The test must also hold, within a factor of 100,
    with each row divided by the sum of its magnitudes, so that a few huge rows can't hide
    the others' errors.

    The solver may reorder a copy of A so that less data travels: see the option ``order``.
    The result is always in A's own order.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
    B : Dask or NumPy array
        A vector, or one right-hand side in each column.
    x0 : Dask or NumPy array, optional
        A first guess, of B's shape.
    rtol, atol : float
        The relative and absolute tolerances of the residual.
    restart : int
        The iterations between restarts. Each keeps one more vector for each right-hand
        side.
    maxiter : int, optional
        The most iterations in all, each of which is one product. SciPy's counts cycles
        instead. By default it is ``10 * restart`` times A's size.
    preconditioner : "jacobi", "amg" or None
        "jacobi" scales by A's diagonal, which may have zeros. "amg" is as in `cg`.

    Returns
    -------
    dask.array.Array
        X, persisted and of B's shape. A `RuntimeWarning` is given if the tolerance was
        not met in ``maxiter`` iterations, if rounding doesn't allow it, or if the residual
        stagnates: a cycle gains nothing, or ten gain less than 1%. That happens for a
        singular system with no solution, which `lsqr` can fit.

    Raises
    ------
    ValueError
        If A isn't square, a number isn't finite, or A and B don't fit in memory.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0.0, 2], [1, 3]])
    >>> dsp.gmres(A, np.array([4.0, 7])).compute().round(6)
    array([1., 2.])
    """
    A = square(A, "gmres")
    system = System.checked(A, B, x0)
    if (restart := 20 if restart is None else whole_number(restart, "restart")) < 1:
        raise ValueError(f"restart must be at least 1, not {restart}")
    size = max(int(A.shape[0]), 1)
    restart = min(restart, size)
    most = 10 * restart * size if maxiter is None else whole_number(maxiter, "maxiter")
    length = min(restart, most)
    method = Method(
        "gmres", 4 + length / 2, _VECTORS + length, _OTHER_VECTORS, cure=_CURE
    )
    method = preconditioned(method, preconditioner)
    return system.solve(method, _solve, rtol, atol, most, length, preconditioner)


def _solve(
    A: Share,
    B: Any,
    x0: Any,
    settings: Settings,
    restart: int,
    preconditioner: str | None,
) -> tuple[Any, list[Outcome]]:
    unit, cycle = matrix_scale(A, "gmres"), multigrid(A, settings, preconditioner)
    batches = Batches(A, B, x0, settings, cycle.nbytes if cycle else 0)
    space, sizes = batches.space, kept_by_all(A, row_sizes, lambda: row_sizes(A))
    apply, gain = (lambda R: R), unit
    if preconditioner:
        apply, gain = cycle or _jacobi(A, space, sizes, unit), 1
    scales = row_scales(A, space, sizes)
    return batches.solve(_Solver(A, space, apply, gain, scales, restart, settings).run)


def _jacobi(A: Share, space: Space, sizes: np.ndarray, unit: float) -> Preconditioner:
    def inverses() -> Any:
        entries = diagonal(A, double_of(A.dtype))
        rounding = np.maximum(_NOISE * space.eps * sizes, np.finfo(kind).tiny)
        entries[abs(entries) < rounding] = 0
        return space.put(jacobi_weights(entries, unit), kind)

    kind = space.dtype if A.dtype.kind == "c" else np.finfo(space.dtype).dtype
    weights = kept_by_all(A, (_jacobi, kind), inverses)

    def apply(R: MultiVector) -> MultiVector:
        backend(space.on_device).weigh_rows(R, R, weights)
        return R

    return apply


class _Solver:
    def __init__(
        self,
        A: Share,
        space: Space,
        apply: Preconditioner,
        gain: float,
        scales: Any,
        restart: int,
        settings: Settings,
    ) -> None:
        """``apply`` is the preconditioner. ``A @ apply(R)`` is roughly ``gain`` times R.

        ``scales`` is the result of `row_scales`.
        """
        self.A, self.space, self.apply, self.gain = A, space, apply, gain
        self.restart, self.rtol, self.most = restart, settings.rtol, settings.maxiter
        self.kernels, self.iterations, self.scales = backend(space.on_device), 0, scales
        #: Factors for the residual's entries while the row-scaled residual is minimised.
        self.weights: MultiVector | None = None

    def run(self, B: MultiVector, X: MultiVector, atol: np.ndarray) -> Outcome:
        norms, self.iterations, self.weights = column_norms(self.A, B), 0, None
        goals = np.maximum(self.rtol * norms, atol)
        residuals = self._lower_residuals(B, X, goals, norms)
        may_hide = (residuals > atol) & (residuals <= goals)
        if self.scales is not None and may_hide.any():
            # Huge rows may dominate the norm. This weighted norm bounds both the plain
            # residual and the row-scaled one.
            sides = SCALED_SLACK * column_norms(self.A, B * self.scales)
            factors = self.space.put(quotients(norms, sides), np.dtype("f8"))
            weights = namespace(B).maximum(self.scales * factors, 1)
            self.weights = self.space.put(weights, np.finfo(B.dtype).dtype)
            weighted = self._lower_residuals(
                B, X, np.where(may_hide, goals, np.inf), norms
            )
            residuals = np.where(may_hide, weighted, residuals)
        unmet, cure = quotients(residuals, norms)[residuals > goals], None
        if (unmet > self.space.eps**0.5).any():
            longer = f"raise restart from {self.restart}, or "
            cure = (
                f"it has stagnated, so {longer * (self.iterations >= self.restart)}change "
                f"the preconditioner. If A is singular, or nearly so in {X.dtype}, use "
                "dsp.lsqr"
            )
        is_scaled = bool((may_hide & (residuals > goals)).any())
        return Outcome(self.iterations, unmet.tolist(), cure, is_scaled)

    def _lower_residuals(
        self, B: MultiVector, X: MultiVector, goals: np.ndarray, norms: np.ndarray
    ) -> np.ndarray:
        """Improve X by cycles until it meets the goals or stalls. Return the residuals."""
        R, residuals = self._residual(B, X)
        check_residuals(residuals)
        bases = self.kernels.empty((len(norms), self.restart + 1, len(B)), X.dtype)
        active, history = residuals > goals, deque([residuals], _PATIENCE)
        while active.any() and self.iterations < self.most:
            old, before = X.copy(), residuals
            with np.errstate(over="ignore", invalid="ignore"):
                X += self._step(self._cycle(bases, R, before, active, goals, norms))
                R, residuals = self._residual(B, X)
            for n in np.flatnonzero(active & ~(residuals < before)).tolist():
                X[:, n], residuals[n], active[n] = old[:, n], before[n], False
                R[:, n] = 0
            active &= residuals > goals
            if len(history) == _PATIENCE:
                active &= residuals < _STAGNANT * history[0]
            history.append(residuals)
        return residuals

    def _residual(
        self, B: MultiVector, X: MultiVector
    ) -> tuple[MultiVector, np.ndarray]:
        R, ones = self.A @ X, np.ones(B.shape[1])
        squares = self.kernels.recur(R, B, ones, -ones)
        if self.weights is not None:
            squares = self.kernels.column_dots(self._weighted(R), R)
        return R, np.sqrt(self.A.allreduce(squares))

    def _weighted(self, R: MultiVector) -> MultiVector:
        """Multiply R by the weights, if any, in place."""
        return R if self.weights is None else np.multiply(R, self.weights, out=R)

    def _step(self, W: MultiVector) -> MultiVector:
        """The change of X that is meant to take W off the weighted residual."""
        return self.apply(W if self.weights is None else W / self.weights)

    def _cycle(
        self,
        bases: Any,
        W: MultiVector,
        residuals: np.ndarray,
        active: np.ndarray,
        goals: np.ndarray,
        norms: np.ndarray,
    ) -> MultiVector:
        """One Arnoldi cycle from the residual W. Return the unpreconditioned step."""
        count, size, eps = len(active), self.restart + 1, self.space.eps
        # For each column: H is Arnoldi's Hessenberg matrix, and `overlaps` has the basis
        # vectors' inner products. `null` is H's left null vector, whose norm is the
        # factor by which the residual has fallen.
        H, overlaps = np.zeros((2, count, size, size), double_of(W.dtype))
        null, lengths = np.eye(size, dtype=H.dtype)[[0] * count], np.ones((count, size))
        steps, goals = np.zeros(count, int), np.maximum(goals, eps * residuals)
        first = quotients(active, residuals)
        self.kernels.extend_bases(bases, active - 1, W, first, H[:, :0, 0])
        for j in range(1, min(size, self.most - self.iterations + 1)):
            self.iterations += 1
            W = self._weighted(self.A @ self._step(W))
            h, new = self._orthogonalise(bases, W, j, active, lengths, overlaps)
            active = active & np.isfinite(new)
            H[active, :j, j - 1], H[active, j, j - 1] = h[active], new[active]
            steps += active
            active &= new > _NOISE * eps * _norms(h)  # else the Krylov space has ended
            lengths[active, j] = new[active]
            null[active, j] = -(null[:, :j] * h).sum(axis=1)[active] / new[active]
            estimates = residuals / _norms(null) * active
            active &= estimates > goals
            worst = quotients(estimates, norms).max()
            text = f"gmres: iteration {self.iterations}, residual {worst:.1e}"
            self.A.progress(text, worst)
            if not active.any():
                break
        Y = np.zeros((count, size), H.dtype)
        for n, j in enumerate(steps.tolist()):
            side = residuals[n] * np.eye(j + 1)[0]
            Y[n, :j] = np.linalg.lstsq(H[n, : j + 1, :j], side, _NOISE * eps)[0]
        W.fill(0)
        parts = -self.space.broadcast(Y) / lengths / self.gain
        self.kernels.extend_bases(bases, steps, W, np.zeros(count), parts)
        return W

    def _orthogonalise(
        self,
        bases: Any,
        W: MultiVector,
        j: int,
        active: np.ndarray,
        lengths: np.ndarray,
        overlaps: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn W, the product of vector ``j - 1``, into vector j of the basis.

        It returns W's coefficients along the earlier vectors, and the new vector's norm.
        The stored vectors have the norms ``lengths``, but all coefficients are for unit
        vectors.
        """
        A, kernels, counts = self.A, self.kernels, np.where(active, j, -1)
        lengths, overlaps = lengths[:, :j], overlaps[:, :j, :j]
        scales, h = active / lengths[:, -1] / self.gain, np.zeros_like(overlaps[:, 0])
        for _ in range(2):
            dots, last = A.allreduce(kernels.basis_dots(bases, counts, W)) / lengths
            overlaps[:, :-1, -1] = last[:, :-1] / lengths[:, -1:]
            overlaps[:, -1, :-1] = overlaps[:, :-1, -1].conj()
            parts = dots * scales[:, None]
            parts -= (overlaps * parts[:, None]).sum(axis=2)
            squares = kernels.extend_bases(bases, counts, W, scales, parts / lengths)
            h, new, scales = h + parts, np.sqrt(A.allreduce(squares)), 1.0 * active
            if not (new < _CANCELLED * self.space.eps * _norms(h)).any():
                break
        return h, new


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt((rows.real**2 + rows.imag**2).sum(axis=1))
