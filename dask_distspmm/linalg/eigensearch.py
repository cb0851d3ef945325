"""Check each eigenpair by its own residual, and refine those that fail.

Lanczos is accurate to ``eps`` times the matrix's largest value, which is all that most
matrices need. If a true residual shows that this isn't enough, the remedies are, in order:

1. float64 vectors, for a float32 matrix;
2. locking the few values that dwarf the rest, and another run without them;
3. `lobpcg`, if such values are many and come from the diagonal.

`eigsh` warns of any pair that still fails. A *small row* here is one at the low decile of
the rows' absolute sums: see `magnitudes`.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.linalg import lobpcg
from dask_distspmm.linalg.budget import RankBudget
from dask_distspmm.linalg.eigenpairs import (
    FIRST_WIDTH,
    Eigenpairs,
    EigenProblem,
    EigshRequest,
    LanczosRun,
    dominant_pairs,
    wanted_pairs,
)
from dask_distspmm.linalg.magnitudes import Magnitudes, diagonal, row_sizes
from dask_distspmm.linalg.spaces import Space
from dask_distspmm.runtime.spmd.share import Share

#: A residual up to this fraction of the values is put down to rounding in A's own
#: entries.
_SLACK = 1e-5
#: In units of ``eps``: the error that a long run may gather, and the aim of refining.
_MOST_ROUNDING, _AIM = 4096, 64
#: A pair is worth refining if A's norm is this many times the rows that its vector lies
#: in. And `lobpcg` beats a slow Lanczos if the largest row is this many times a small
#: row.
_DWARFED = 256
#: A value is in doubt if its residual is over this fraction of it, and over ``tol``.
_DOUBTFUL = 1e-3
#: A residual below this fraction of a small row is good enough for any value, even 0.
_NEGLIGIBLE = 1e-9
#: The loosest ``tol`` for `lobpcg`: only tight convergence shows that it skipped no
#: value.
_LOOSEST = 1e-6


class _CheckedPairs(NamedTuple):
    pairs: Eigenpairs
    residuals: np.ndarray
    #: Masks: the values that may be wrong, and those that refining could improve.
    doubtful: np.ndarray
    rough: np.ndarray

    @property
    def passes(self) -> bool:
        return not self.rough.any()


class EigshSearch:
    """One rank's part of `eigsh`."""

    def __init__(
        self, A: Share, space: Space, budget: RankBudget, wanted: EigshRequest
    ) -> None:
        self.A, self.space, self.budget, self.wanted = A, space, budget, wanted
        #: Whether Lanczos must use all its restarts, and whether the last run gave up
        #: early.
        self.is_patient = self.gave_up = False
        # Collectives, so not `cached_property`: in Python 3.11, all ranks of a process
        # would share its lock.
        self._row_sizes = sizes = functools.cache(lambda: row_sizes(A))
        self._magnitudes = functools.cache(lambda: Magnitudes.of_numbers(A, sizes()))

    def run(self) -> tuple[Eigenpairs, str]:
        """The eigenpairs, and the text of a warning, which is empty if all is well."""
        while not (answer := self._attempt()):
            if self.space.is_single:  # so is the result, which need be no better
                tol = max(self.wanted.tol, self.space.eps)
                self.wanted = self.wanted._replace(tol=tol)
                self.space = self.space.in_double()
            else:
                self.is_patient = True
        return answer

    def _attempt(self) -> tuple[Eigenpairs, str] | None:
        """`run`'s result, or None to try again in float64 or with all the restarts."""
        A, space, self.gave_up = self.A, self.space, False
        problem = EigenProblem(
            A.__matmul__, space, self.budget, self.wanted, A.progress, self._gives_up
        )
        locked = Eigenpairs(np.zeros(0), space.empty(0))
        run = wanted_pairs(problem, locked)
        if not run.missing and self._is_plainly_right(run):
            return run.pairs, ""
        checked, norm = self._check(run.pairs, locked, run.extreme), abs(run.extreme)
        if run.missing:
            if not (self.gave_up or self._is_dwarfed(run.pairs, norm).any()):
                return run.pairs, self._unconverged(run)
        elif doubt := self._asymmetry(run, checked):
            # In single precision, rounding may look the same.
            return None if space.is_single else (run.pairs, doubt)
        elif checked.passes:
            return checked.pairs, ""
        if space.is_single:
            return None
        budget = dataclasses.replace(self.budget, held=2 * run.pairs.vectors.nbytes)
        problem = dataclasses.replace(problem, budget=budget)
        locked = dominant_pairs(problem)
        if len(locked.values) and self._is_rid_of_the_largest(locked, norm):
            self.gave_up = False
            run = wanted_pairs(problem, locked)
            checked = self._check(run.pairs, locked, run.extreme)
            if checked.passes and not run.missing:
                return checked.pairs, ""
        better = self._by_lobpcg(problem, run, locked)
        if better and (better.passes or not (run.missing or better.doubtful.any())):
            return better.pairs, ""
        if not run.missing:
            return checked.pairs, self._doubt(checked)
        return None if self.gave_up else (checked.pairs, self._unconverged(run))

    def _gives_up(self) -> bool:
        if not self.is_patient:
            self.gave_up = self._magnitudes().largest > _DWARFED * self._low_decile
        return self.gave_up

    @property
    def _low_decile(self) -> float:
        return self._magnitudes().low_decile

    def _own_scales(self, pairs: Eigenpairs) -> np.ndarray:
        """For each pair, the size of the terms in ``A @ v``, which sets its rounding."""
        met = self._weighted_norms(pairs.vectors, self._row_sizes())
        return np.maximum(met, np.maximum(abs(pairs.values), self._low_decile or 1))

    def _weighted_norms(self, vectors: Any, weights: np.ndarray) -> np.ndarray:
        space, rows = self.space, range(len(vectors))
        weights = space.put(weights, np.dtype("f8"))
        return np.concatenate([space.norms(vectors[n : n + 1] * weights) for n in rows])

    def _is_dwarfed(self, pairs: Eigenpairs, norm: float) -> np.ndarray:
        if norm <= _DWARFED * abs(pairs.values).min():
            return np.zeros(len(pairs.values), bool)
        return norm > _DWARFED * self._own_scales(pairs)

    def _goals(self, pairs: Eigenpairs, tol: float, rounding: float) -> np.ndarray:
        floors = rounding * self.space.eps * self._own_scales(pairs)
        return np.maximum(tol * abs(pairs.values), floors)

    def _is_plainly_right(self, run: LanczosRun) -> bool:
        """A cheap check, by the residuals of two random combinations of the vectors.

        It applies only if no value is small beside the largest.
        """
        space, (values, vectors) = self.space, run.pairs
        if abs(run.extreme) >= _DWARFED * (least := abs(values).min()):
            return False
        weights = np.random.default_rng(0).standard_normal((2, len(values)))
        R = space.apply_to(self.A.__matmul__, space.put(weights) @ vectors)
        R -= space.put(weights * values) @ vectors
        share = self.wanted.tol + max(_SLACK, _DWARFED * space.eps)
        return bool(space.norms(R).max() <= min(2 * share, _DOUBTFUL) * least)

    def _check(
        self, pairs: Eigenpairs, locked: Eigenpairs, extreme: float
    ) -> _CheckedPairs:
        """Grade the pairs by their true residuals.

        The values are replaced by Rayleigh quotients, whose error is the square of the
        vectors'.
        """
        pairs, residuals = self._measured(pairs, locked)
        # Where huge terms cancel, the product's rounding may even fake a small residual.
        terms = self._weighted_norms(pairs.vectors, self._row_sizes() ** 0.5) ** 2
        rounding = self.space.eps * terms
        residuals = np.maximum(residuals, rounding)
        sizes, share = abs(pairs.values), max(self.wanted.tol, _DOUBTFUL)
        doubtful = ~(residuals <= 1.1 * share * sizes)
        if doubtful.any():
            # A value that is 0 can only be small beside the others.
            beside = _NEGLIGIBLE * self._low_decile
            if not doubtful.all():
                least = min(self._low_decile, sizes[~doubtful].min())
                beside = max(beside, _DOUBTFUL * least)
            is_zero = residuals <= beside
            if self.space.is_single:  # above its rounding, float64 would show the value
                is_zero &= sizes <= _MOST_ROUNDING * rounding
            doubtful &= ~is_zero
        rough = self._is_dwarfed(pairs, abs(extreme))
        if rough.any():
            goals = self._goals(pairs, self.wanted.tol, _MOST_ROUNDING)
            rough &= residuals > 1.1 * goals
        return _CheckedPairs(pairs, residuals, doubtful, rough | doubtful)

    def _measured(
        self, pairs: Eigenpairs, locked: Eigenpairs
    ) -> tuple[Eigenpairs, np.ndarray]:
        """Rayleigh quotients and true residuals, a few at a time to spare memory."""
        space, values, residuals = self.space, [], []
        for start in range(0, len(pairs.values), FIRST_WIDTH):
            V = pairs.vectors[start : start + FIRST_WIDTH]
            old = pairs.values[start : start + FIRST_WIDTH]
            R = space.apply_to(self.A.__matmul__, V) - space.put(old[:, None]) * V
            values.append(old + space.dots(V, R).diagonal().real)
            R -= space.put((values[-1] - old)[:, None]) * V
            along = np.zeros(len(V))
            if len(locked.values):
                # A part along a far larger value's vector changes this value far less.
                parts = abs(space.project_out(locked.vectors, R))
                distances = abs(locked.values[:, None] - values[-1])
                shares = parts / np.maximum(distances, parts).clip(1e-300)
                along = (parts * shares).sum(0)
            residuals.append(space.norms(R) + along)
        return Eigenpairs(np.concatenate(values), pairs.vectors), np.concatenate(
            residuals
        )

    def _is_rid_of_the_largest(self, locked: Eigenpairs, norm: float) -> bool:
        """Whether the rest of the spectrum is far smaller, by the power method."""
        space, v, size = self.space, self.space.random(1), 0.0
        for _ in range(4):
            v = space.orthogonalise(locked.vectors, v, times=2)
            if not (size := space.norms(v)[0]) or len(locked.values) == space.length:
                return True
            v = space.apply_to(self.A.__matmul__, v * (1 / size))
        return bool(size < norm / 16)

    def _by_lobpcg(
        self, problem: EigenProblem, run: LanczosRun, locked: Eigenpairs
    ) -> _CheckedPairs | None:
        """Find the wanted pairs at the end of the spectrum opposite to the huge values.

        It returns None if those aren't the wanted ones, or if `lobpcg` fails.
        """
        A, space, wanted = self.A, self.space, self.wanted
        k, which, sign = wanted.k, wanted.which, 1 if run.extreme > 0 else -1
        count = (k + (sign < 0)) // 2 if which == "BE" else k
        if which in ("LM", "LA" if sign > 0 else "SA") or not (count and run.extreme):
            return None
        # Locked values at that end stay, if they too are huge.
        is_huge = sign * locked.values < -_DWARFED * self._low_decile
        below = locked.at(np.flatnonzero(is_huge))
        count = min(count, space.length - len(below.values))
        problem.budget.choice([lobpcg.memory_use(count, 2 * len(locked.values), space)])
        pairs = lobpcg.lowest_pairs(
            dataclasses.replace(problem, operator=lambda X: (A @ X) * sign),
            sign * diagonal(A),
            self._row_sizes(),
            self._low_decile,
            count,
            below.vectors,
            lambda pairs: self._goals(pairs, min(wanted.tol, _LOOSEST), _AIM),
        )
        if len(pairs.values) < count:
            return None
        # The lowest are the smallest only if they reach as far above 0 as below it.
        reach = max(pairs.values.max(), _NEGLIGIBLE * self._low_decile)
        if which == "SM" and pairs.values.min() < -reach:
            return None
        pairs = Eigenpairs(sign * pairs.values, pairs.vectors).plus(below, space)
        if which == "BE" and count < k:
            end = wanted._replace(k=k - count, which="LA" if sign > 0 else "SA")
            other = wanted_pairs(dataclasses.replace(problem, wanted=end), locked)
            if other.missing:
                return None
            pairs = pairs.plus(other.pairs, space)
        best = pairs.at(wanted.order(pairs.values)[:k])
        return self._check(best, below, run.extreme)

    def _asymmetry(self, run: LanczosRun, checked: _CheckedPairs) -> str:
        """A warning if the true residuals are far above Lanczos's estimates, else "".

        The estimates assume symmetry, and large entries can hide its lack from
        `check_symmetric`.
        """
        rounding = max(_MOST_ROUNDING, run.blur) * self.space.eps
        slack = (self.wanted.tol + _SLACK) * abs(run.pairs.values).max()
        allowed = 4 * (slack + rounding * abs(run.extreme))
        if (worst := checked.residuals.max()) <= allowed:
            return ""
        return (
            f"the matrix isn't quite symmetric, so eigsh's residuals are about "
            f"{worst:.1e}: if that is by rounding, give it (A + A.T) / 2"
        )

    def _unconverged(self, run: LanczosRun) -> str:
        wanted = self.wanted
        return (
            f"eigsh has not converged to tol={wanted.tol} in {wanted.restarts} restarts, "
            f"for {run.missing} of the {wanted.k} eigenvalues: raise maxiter, or tol"
        )

    def _doubt(self, checked: _CheckedPairs) -> str:
        if not (count := checked.doubtful.sum()):
            return ""
        return (
            f"rounding in {self.space.dtype} leaves {count} of eigsh's {self.wanted.k} "
            f"values uncertain by up to {checked.residuals[checked.doubtful].max():.1e}, "
            "since they are too small beside the matrix's largest entries: make those "
            "smaller, or remove their rows and columns"
        )
