"""Eigenpairs that are each judged by their own residual, and refined until they pass.

Lanczos is right to the rounding of the matrix's largest values, which is all that most
matrices need. If a true residual shows that this isn't enough, the remedies are, in order:

1. float64 vectors, for a float32 matrix;
2. locking the few values that dwarf the rest, and another run without them;
3. `lobpcg`, where those are many and come from the diagonal.

What still doesn't pass is warned of.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.linalg import lobpcg, magnitudes
from dask_distspmm.linalg.budget import RankBudget
from dask_distspmm.linalg.eigenpairs import (
    FIRST_WIDTH,
    EigenProblem,
    Pairs,
    Run,
    Wanted,
    dominant_pairs,
    wanted_pairs,
)
from dask_distspmm.linalg.spaces import Space, precise
from dask_distspmm.runtime.spmd.share import Share

#: Of the values: the residual that is put down to the rounding of A's own entries.
_SLACK = 1e-5
#: In ``eps``: the rounding that a long run may gather, and that which refining aims at.
_MOST_ROUNDING, _AIM = 4096, 64
#: Rows this far above those that a vector meets make it worth refining; and this far above
#: the modest ones, they make `lobpcg` a better bet than a slow Lanczos.
_DWARFED = 256
#: A value is in doubt if its residual is over this share of it, and over ``tol``.
_DOUBTFUL = 1e-3
#: Of the matrix's modest rows: a residual that is fine for any value, also for 0.
_NEGLIGIBLE = 1e-9
#: The loosest ``tol`` for `lobpcg`, which only by converging shows that it skips no value.
_LOOSEST = 1e-6
#: A restart of Lanczos takes about as many products as so many steps of `lobpcg`.
_STEPS_PER_RESTART = 10


class _Judged(NamedTuple):
    pairs: Pairs
    residuals: np.ndarray
    #: Which values may be wrong, and which could be better.
    doubtful: np.ndarray
    rough: np.ndarray

    @property
    def passes(self) -> bool:
        return not self.rough.any()


class Search:
    def __init__(
        self, A: Share, space: Space, budget: RankBudget, wanted: Wanted
    ) -> None:
        self.A, self.space, self.budget, self.wanted = A, space, budget, wanted
        #: Whether Lanczos gets all of its restarts, and whether a run has not.
        self.is_patient = self.gave_up = False
        # Collectives, so not `cached_property`: in Python 3.11, all ranks of a process
        # would share its lock.
        self._row_sizes = sizes = functools.cache(lambda: magnitudes.row_sizes(A))
        self._magnitudes = functools.cache(
            lambda: magnitudes.Magnitudes.of_share(A, sizes())
        )

    def run(self) -> tuple[Pairs, str]:
        """With what to warn of, if anything."""
        while not (answer := self._attempt()):
            if self.space.dtype == (wide := precise(self.space.dtype)):
                self.is_patient = True
            else:  # the result is rounded to single precision, so it need be no better
                tol = max(self.wanted.tol, float(np.finfo(self.space.dtype).eps))
                self.wanted = self.wanted._replace(tol=tol)
                self.space = dataclasses.replace(self.space, dtype=wide)
        return answer

    def _attempt(self) -> tuple[Pairs, str] | None:
        """None if it takes more precision, or more patience."""
        A, space, self.gave_up = self.A, self.space, False
        problem = EigenProblem(
            A.__matmul__, space, self.budget, self.wanted, A.progress, self._gives_up
        )
        locked = Pairs(np.zeros(0), space.empty(0))
        run = wanted_pairs(problem, locked)
        if not run.missing and self._is_plainly_right(run):
            return run.pairs, ""
        judged, norm = self._judged(run.pairs, locked, run.extreme), abs(run.extreme)
        if run.missing and not (
            self.gave_up or self._is_dwarfed(run.pairs, norm).any()
        ):
            return run.pairs, self._unconverged(run)
        if not run.missing and (doubt := self._asymmetry(run, judged)):
            # In single precision, rounding may look the same.
            return (run.pairs, doubt) if space.dtype == precise(space.dtype) else None
        if judged.passes and not run.missing:
            return judged.pairs, ""
        if space.dtype != precise(space.dtype):
            return None
        budget = dataclasses.replace(self.budget, held=2 * run.pairs.vectors.nbytes)
        problem = dataclasses.replace(problem, budget=budget)
        locked = dominant_pairs(problem)
        if len(locked.values) and self._is_rid_of_the_largest(locked, norm):
            self.gave_up = False
            run = wanted_pairs(problem, locked)
            judged = self._judged(run.pairs, locked, run.extreme)
            if judged.passes and not run.missing:
                return judged.pairs, ""
        better = self._by_lobpcg(problem, run, locked)
        if better and (better.passes or not (run.missing or better.doubtful.any())):
            return better.pairs, ""
        if not run.missing:
            return judged.pairs, self._doubt(judged)
        return None if self.gave_up else (judged.pairs, self._unconverged(run))

    def _gives_up(self) -> bool:
        if not self.is_patient:
            self.gave_up = self._magnitudes().largest > _DWARFED * self._modest
        return self.gave_up

    @property
    def _modest(self) -> float:
        return self._magnitudes().modest

    def _own_scales(self, pairs: Pairs) -> np.ndarray:
        """How large the numbers are that meet in each vector's product."""
        met = self._weighted_norms(pairs.vectors, self._row_sizes())
        return np.maximum(met, np.maximum(abs(pairs.values), self._modest or 1))

    def _weighted_norms(self, vectors: Any, weights: np.ndarray) -> np.ndarray:
        space, rows = self.space, range(len(vectors))
        weights = space.put(weights, np.dtype("f8"))
        return np.concatenate([space.norms(vectors[n : n + 1] * weights) for n in rows])

    def _is_dwarfed(self, pairs: Pairs, norm: float) -> np.ndarray:
        if norm <= _DWARFED * abs(pairs.values).min():
            return np.zeros(len(pairs.values), bool)
        return norm > _DWARFED * self._own_scales(pairs)

    def _goals(self, pairs: Pairs, tol: float, rounding: float) -> np.ndarray:
        floors = rounding * np.finfo(self.space.dtype).eps * self._own_scales(pairs)
        return np.maximum(tol * abs(pairs.values), floors)

    def _is_plainly_right(self, run: Run) -> bool:
        """Where no value is small, two random sums show the residuals as all would."""
        space, (values, vectors) = self.space, run.pairs
        if abs(run.extreme) >= _DWARFED * (least := abs(values).min()):
            return False
        weights = np.random.default_rng(0).standard_normal((2, len(values)))
        R = space.image(self.A.__matmul__, space.put(weights) @ vectors)
        R -= space.put(weights * values) @ vectors
        share = self.wanted.tol + max(_SLACK, _DWARFED * np.finfo(space.dtype).eps)
        return bool(space.norms(R).max() <= min(2 * share, _DOUBTFUL) * least)

    def _judged(self, pairs: Pairs, locked: Pairs, extreme: float) -> _Judged:
        """With values that are found afresh from the vectors, which squares their error."""
        pairs, residuals = self._measured(pairs, locked)
        # Where huge terms cancel, the product's rounding may even fake a small residual.
        terms = self._weighted_norms(pairs.vectors, self._row_sizes() ** 0.5) ** 2
        residuals = np.maximum(
            residuals, rounding := np.finfo(self.space.dtype).eps * terms
        )
        sizes, share = abs(pairs.values), max(self.wanted.tol, _DOUBTFUL)
        doubtful = ~(residuals <= 1.1 * share * sizes)
        if doubtful.any():
            # A value that is 0 can only be small beside the others.
            beside = _NEGLIGIBLE * self._modest
            if not doubtful.all():
                beside = max(
                    beside, _DOUBTFUL * min(self._modest, sizes[~doubtful].min())
                )
            is_zero = residuals <= beside
            if self.space.dtype != precise(self.space.dtype):
                is_zero &= (
                    sizes <= _MOST_ROUNDING * rounding
                )  # or float64 would show it
            doubtful &= ~is_zero
        rough = self._is_dwarfed(pairs, abs(extreme))
        if rough.any():
            rough &= residuals > 1.1 * self._goals(
                pairs, self.wanted.tol, _MOST_ROUNDING
            )
        return _Judged(pairs, residuals, doubtful, rough | doubtful)

    def _measured(self, pairs: Pairs, locked: Pairs) -> tuple[Pairs, np.ndarray]:
        """Rayleigh quotients and true residuals, a few at a time to spare memory."""
        space, values, residuals = self.space, [], []
        for start in range(0, len(pairs.values), FIRST_WIDTH):
            V = pairs.vectors[start : start + FIRST_WIDTH]
            old = pairs.values[start : start + FIRST_WIDTH]
            R = space.image(self.A.__matmul__, V) - space.put(old[:, None]) * V
            values.append(old + space.dots(V, R).diagonal().real)
            R -= space.put((values[-1] - old)[:, None]) * V
            along = np.zeros(len(V))
            if len(locked.values):
                # A part along a far larger value's vector changes this value far less.
                parts = abs(space.remove(locked.vectors, R))
                distances = abs(locked.values[:, None] - values[-1])
                along = (
                    parts * (parts / np.maximum(distances, parts).clip(1e-300))
                ).sum(0)
            residuals.append(space.norms(R) + along)
        return Pairs(np.concatenate(values), pairs.vectors), np.concatenate(residuals)

    def _is_rid_of_the_largest(self, locked: Pairs, norm: float) -> bool:
        """Whether the rest of the spectrum is far smaller, by the power method."""
        space, v, size = self.space, self.space.random(1), 0.0
        for _ in range(4):
            for _ in range(2):
                space.remove(locked.vectors, v)
            if not (size := space.norms(v)[0]) or len(locked.values) == space.length:
                return True
            v = space.image(self.A.__matmul__, v * (1 / size))
        return bool(size < norm / 16)

    def _by_lobpcg(
        self, problem: EigenProblem, run: Run, locked: Pairs
    ) -> _Judged | None:
        """For the end of the spectrum that is far from its extreme, if that is wanted."""
        A, space, wanted = self.A, self.space, self.wanted
        k, which, sign = wanted.k, wanted.which, 1 if run.extreme > 0 else -1
        count = (k + (sign < 0)) // 2 if which == "BE" else k
        if which in ("LM", "LA" if sign > 0 else "SA") or not (count and run.extreme):
            return None
        # Locked values at that end stay, if they too are huge.
        below = locked.at(
            np.flatnonzero(sign * locked.values < -_DWARFED * self._modest)
        )
        count = min(count, space.length - len(below.values))
        problem.budget.choice([lobpcg.holding(count, 2 * len(locked.values), space)])
        pairs = lobpcg.lowest_pairs(
            space,
            lambda X: (A @ X) * sign,
            sign * magnitudes.diagonal(A),
            self._row_sizes(),
            self._modest,
            count,
            below.vectors,
            lambda pairs: self._goals(pairs, min(wanted.tol, _LOOSEST), _AIM),
            _STEPS_PER_RESTART * wanted.restarts,
            A.progress,
        )
        if len(pairs.values) < count:
            return None
        # The lowest are the smallest only if they reach as far above 0 as below it.
        reach = max(pairs.values.max(), _NEGLIGIBLE * self._modest)
        if which == "SM" and pairs.values.min() < -reach:
            return None
        pairs = Pairs(sign * pairs.values, pairs.vectors).plus(below, space)
        if which == "BE" and count < k:
            end = wanted._replace(k=k - count, which="LA" if sign > 0 else "SA")
            other = wanted_pairs(dataclasses.replace(problem, wanted=end), locked)
            if other.missing:
                return None
            pairs = pairs.plus(other.pairs, space)
        return self._judged(
            pairs.at(wanted.order(pairs.values)[:k]), below, run.extreme
        )

    def _asymmetry(self, run: Run, judged: _Judged) -> str:
        """Lanczos's own residuals take A to be symmetric, which large entries may fake."""
        rounding = max(_MOST_ROUNDING, run.blur) * np.finfo(self.space.dtype).eps
        slack = (self.wanted.tol + _SLACK) * abs(run.pairs.values).max()
        if (worst := judged.residuals.max()) <= 4 * (
            slack + rounding * abs(run.extreme)
        ):
            return ""
        return (
            f"the matrix isn't quite symmetric, so eigsh's residuals are about "
            f"{worst:.1e}: if that is by rounding, give it (A + A.T) / 2"
        )

    def _unconverged(self, run: Run) -> str:
        wanted = self.wanted
        return (
            f"eigsh has not converged to tol={wanted.tol} in {wanted.restarts} restarts, "
            f"for {run.missing} of the {wanted.k} eigenvalues: raise maxiter, or tol"
        )

    def _doubt(self, judged: _Judged) -> str:
        if not (count := judged.doubtful.sum()):
            return ""
        return (
            f"rounding in {self.space.dtype} leaves {count} of eigsh's {self.wanted.k} "
            f"values uncertain by up to {judged.residuals[judged.doubtful].max():.1e}, "
            "since they are too small beside the matrix's largest entries: make those "
            "smaller, or remove their rows and columns"
        )
