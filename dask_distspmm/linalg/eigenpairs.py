"""The wanted eigenpairs of a symmetric matrix, as far as one run of `lanczos` shows them.

Narrow blocks take the fewest products, but a block of b vectors finds at most b copies of
a repeated eigenvalue. So it starts with two, and starts again with more whenever it has
found as many copies as it could.

Inside the spectrum, Lanczos meets false values and may never settle. So if the smallest
magnitudes turn out to lie there, it *folds* the spectrum at 0, by working on A squared.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.linalg.budget import Holding, SolverBudget
from dask_distspmm.linalg.lanczos import (
    Lanczos,
    Operator,
    Ritz,
    gaps,
    layer,
    orthonormal,
)
from dask_distspmm.linalg.spaces import Space

#: For ascending values, a number for each that is the lower, the more it is wanted.
RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LM": lambda values: -abs(values),
    "SM": abs,
    "LA": operator.neg,
    "SA": operator.pos,
    "BE": lambda values: np.minimum(n := np.arange(len(values)), n[::-1] - 0.5),
}
FIRST_WIDTH, _WIDENING = 2, 4
#: The restarts after which it folds, if each has dropped values from both sides of 0.
_INSIDE_RESTARTS = 4
#: Folding crowds the values together, which a larger basis makes up for.
_FOLDED_EXTRA = 32
#: A space this small is taken whole, once it has had so many products for each dimension.
_SMALL, _SWEEPS = 1024, 16
#: The restarts after which it asks if another method is better for values this far below
#: the largest.
_PATIENCE, _FAR_BELOW = 16, 1e-3


class Wanted(NamedTuple):
    k: int
    which: str
    tol: float
    restarts: int

    def order(self, values: np.ndarray) -> np.ndarray:
        """The places of any values, from the most wanted to the least."""
        rising = values.argsort(kind="stable")
        return rising[RANKINGS[self.which](values[rising]).argsort(kind="stable")]


class Pairs(NamedTuple):
    values: np.ndarray
    #: A block.
    vectors: Any

    def at(self, places: np.ndarray) -> Pairs:
        return Pairs(self.values[places], self.vectors[places])

    def plus(self, other: Pairs, space: Space) -> Pairs:
        values = np.r_[self.values, other.values]
        return Pairs(values, space.joined(self.vectors, other.vectors))


class Run(NamedTuple):
    pairs: Pairs
    #: The value of the largest magnitude among those that weren't locked.
    extreme: float
    #: How many of the pairs had not converged when the restarts ran out.
    missing: int
    #: The share of ``extreme`` that rounding may have left in a residual, over ``eps``.
    blur: float = 1


class BasisSize(NamedTuple):
    width: int
    #: The vectors that a restart keeps, and those that the basis has room for.
    kept: int
    room: int

    @classmethod
    def of(cls, k: int, width: int, share: float = 1) -> BasisSize:
        """With a ``share`` of the spare vectors that take the least time."""
        kept = k + max(int(share * max(3 * k // 4, 12)), 2 * width)
        spare = int(share * max(5 * k // 4, 6 * width, 20))
        return cls(width, kept, kept + max(spare, 2 * width))

    def holding(
        self, k: int, length: int, dtype: np.dtype[Any], locked: int
    ) -> Holding:
        room = min(self.room, length)
        passing = max(min(self.kept, room), 2 * k) + 8 * self.width
        return Holding(dtype, room + passing + 2 * locked, 0, self.width, room)


def shapes(k: int, width: int, extra: int = 0) -> list[BasisSize]:
    """From the fastest to the smallest. The first have room for ``extra`` more values."""
    wider = [BasisSize.of(k + extra // n, width) for n in (1, 2, 4) if extra]
    return wider + [BasisSize.of(k, width, share) for share in (1, 3 / 4, 1 / 2, 1 / 4)]


class _Inside(Exception):
    """The wanted values lie inside the spectrum."""


class _Slow(Exception):
    """A basis of the whole space would take fewer products."""


@dataclass(frozen=True)
class EigenProblem:
    operator: Operator
    space: Space
    budget: SolverBudget
    wanted: Wanted
    show: Callable[[str, float], None]
    #: Whether to stop early, when small values are slow to converge.
    gives_up: Callable[[], bool]
    #: The basis is made as if for so many more values, if there is memory.
    extra: int = 0


def wanted_pairs(problem: EigenProblem, locked: Pairs) -> Run:
    """The best among ``locked`` and the rest of the spectrum."""
    width = FIRST_WIDTH
    try:
        while not (run := _iterate(problem, locked, width)):
            width = min(_WIDENING * width, problem.wanted.k)
        return run
    except _Inside:
        search = _folded
    except _Slow:
        search = wanted_pairs
        problem = dataclasses.replace(problem, extra=problem.space.length)
    return search(problem, locked)


def dominant_pairs(problem: EigenProblem) -> Pairs:
    """The pairs of the largest magnitudes, for as long as they stand out from the rest.

    Each is found with the larger ones locked, and so to its own rounding.
    """
    space, most = problem.space, BasisSize.of(problem.wanted.k, FIRST_WIDTH).room
    locked, eps = Pairs(np.zeros(0), space.empty(0)), space.eps
    while len(locked.values) < min(most, space.length):
        lanczos = _started(problem, locked, FIRST_WIDTH)[0]
        _extend(lanczos, lanczos.room)
        values, ritz_vectors, errors = lanczos.ritz()
        norm = abs(values).max()
        ready = (abs(values) > layer(space.dtype) * norm) & (errors <= eps * norm)
        places = np.flatnonzero(ready)[np.argsort(-abs(values[ready]))]
        if not len(places) or norm < 1e-290:
            break
        vectors = lanczos.to_lock(values[places], ritz_vectors[places])
        del lanczos
        locked = locked.plus(Pairs(values[places], vectors), space)
    return locked


def _folded(problem: EigenProblem, locked: Pairs) -> Run:
    space, wanted = problem.space, problem.wanted

    def times(block: Any) -> Any:
        return space.without(locked.vectors, space.image(problem.operator, block))

    unit = float(space.norms(times(space.random(1)))[0] / space.length**0.5)
    squared = dataclasses.replace(
        problem,
        operator=lambda X: (
            problem.operator(space.columns(times(space.put(X.T)) * unit**-1)) * unit**-1
        ),
        wanted=wanted._replace(which="SA"),
        extra=max(problem.extra, _FOLDED_EXTRA),
    )
    with np.errstate(over="ignore"):
        squares = ((locked.values / unit) ** 2).clip(max=1e300)
    known = Pairs(squares, locked.vectors)
    (squares, V), top, missing, _ = wanted_pairs(squared, known)
    # The square can't tell a value from its negative, so a vector may be a mix of both.
    # Then its residual has the other mix.
    eps, last = space.eps, max(squares.max(), 0)
    R = times(V) * unit**-1
    space.remove(V, R)
    weights, axes = space.eigh(space.gram(R))
    is_mixed = weights * last > (wanted.tol * last + 64 * eps * top) ** 2
    R = space.put((axes[:, is_mixed] / weights[is_mixed] ** 0.5).T) @ R
    V = space.joined(V, orthonormal(space, R[: space.length - len(V)], V)[0])
    R = times(V)
    values, axes = space.eigh(space.dots(V, R))
    best = space.norms(space.put(axes.T) @ R).argsort(kind="stable")[: wanted.k]
    pairs = Pairs(values[best], space.put(axes.T[best]) @ V)
    return Run(pairs, top**0.5 * unit, missing, eps**-0.5)


def _started(
    problem: EigenProblem, locked: Pairs, width: int
) -> tuple[Lanczos, BasisSize]:
    space, k = problem.space, problem.wanted.k
    options = shapes(k, width, problem.extra)
    how = (k, space.length, space.dtype, len(locked.values))
    holdings = [shape.holding(*how) for shape in options]
    shape = options[problem.budget.choice(holdings)]
    start = space.random(width)
    return Lanczos(space, problem.operator, start, shape.room, locked.vectors), shape


def _extend(lanczos: Lanczos, steps: int) -> None:
    for _ in range(steps):
        if not (lanczos.is_full or lanczos.extend()):
            raise ValueError(f"the matrix's products overflow {lanczos.space.dtype}")


def _iterate(problem: EigenProblem, locked: Pairs, width: int) -> Run | None:
    """None if the block is too narrow."""
    space, wanted = problem.space, problem.wanted
    k, eps, known = wanted.k, space.eps, len(locked.values)
    if known == space.length:
        return Run(locked.at(wanted.order(locked.values)[:k]), 0.0, 0)
    lanczos, shape = _started(problem, locked, width)
    restarts, inside, steps = 0, 0, shape.room
    while True:
        _extend(lanczos, steps)
        ritz = lanczos.ritz()
        order = wanted.order(every := np.r_[locked.values, ritz.values])
        best, norm = order[:k], abs(ritz.values).max()
        values, errors = every[best], np.r_[np.zeros(known), ritz.errors][best]
        limits = np.maximum(wanted.tol * abs(values), eps * norm)
        met, margins = errors <= limits, limits + 256 * eps * norm
        worst = errors.max() / (norm or 1)
        found = f"restart {restarts}, {met.sum()} of {k} found"
        problem.show(f"eigsh: {found}, residual {worst:.1e}", worst)
        if lanczos.is_complete:
            break
        is_new = met & (best >= known)
        if width < k and _may_hide_copies(values, is_new, margins, width):
            return None
        restarts += lanczos.is_full
        if met.all():
            better = _better_points(wanted, values, margins)
            met[-1] = not lanczos.may_hide(ritz, better)
        if met.all() or restarts == wanted.restarts:
            break
        is_far_below = abs(values).min() < _FAR_BELOW * norm
        if restarts == _PATIENCE and is_far_below and problem.gives_up():
            break
        if lanczos.is_full:
            kept, dropped = np.split(order[order >= known] - known, [shape.kept])
            inside += wanted.which == "SM" and _lie_on_both_sides(ritz, dropped)
            if inside == _INSIDE_RESTARTS:
                raise _Inside
            is_small = problem.extra < space.length <= _SMALL
            if is_small and restarts * len(dropped) > _SWEEPS * space.length:
                raise _Slow
            lanczos.restart(ritz, kept)
        is_nearly_done = (errors < 1e3 * limits).all()
        steps = 3 if is_nearly_done else shape.room
    new = np.sort(best[best >= known]) - known
    pairs = Pairs(ritz.values[new], lanczos.vectors(ritz.ritz_vectors[new]))
    del lanczos
    if known:
        pairs = pairs.plus(locked.at(best[best < known]), space)
    return Run(pairs, max(ritz.values, key=abs), int((~met).sum()))


def _lie_on_both_sides(ritz: Ritz, places: np.ndarray) -> bool:
    """Of 0. A lone value converges at once and does no harm, so it doesn't count."""
    values = ritz.values[places]
    values = values[ritz.errors[places] > 1e-2 * abs(values)]
    return bool((values < 0).any() and (values > 0).any())


def _better_points(
    wanted: Wanted, values: np.ndarray, margins: np.ndarray
) -> np.ndarray:
    """Points at which a value that hasn't shown yet would beat one of ``values``."""
    if wanted.which == "LM":  # the other end of the spectrum has to be ruled out too
        values, margins = np.r_[values, -values], np.r_[margins, margins]
    if wanted.which == "SM":
        values, margins = np.r_[values, -values[-1]], np.r_[margins, margins[-1]]
    points = gaps(values, margins, -np.inf, np.inf)
    rising, k = np.sort(values), wanted.k
    if wanted.which == "BE":
        is_better = points > rising[k // 2]
        is_better |= points < (rising[k // 2 - 1] if k > 1 else -np.inf)
    else:
        ranking = RANKINGS[wanted.which]
        is_better = ranking(points) < ranking(values).max()
    return points[is_better]


def _may_hide_copies(
    values: np.ndarray, met: np.ndarray, margins: np.ndarray, width: int
) -> bool:
    """Whether a further copy of some value would push out a later, different one."""
    for n in np.flatnonzero(met):
        distances = abs(values[n:] - values[n])
        copies = (distances <= 2 * margins[n]) & met[n:]
        if copies.sum() >= width and (distances > margins[n]).any():
            return True
    return False
