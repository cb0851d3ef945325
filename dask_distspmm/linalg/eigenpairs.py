"""Find the wanted eigenpairs of a symmetric matrix by restarted `lanczos`.

Narrow blocks take the fewest products, but a block of b vectors finds at most b copies of
a repeated eigenvalue. So the search starts with blocks of two, and starts again with wider
ones whenever it has found as many copies as its width allows.

Inside the spectrum, Lanczos meets spurious values and may never converge. So if the
smallest magnitudes lie there, the search *folds* the spectrum at 0 by working on A squared.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.linalg.budget import MemoryUse, SolverBudget
from dask_distspmm.linalg.lanczos import (
    Lanczos,
    Operator,
    Ritz,
    gaps,
    lockable_ratio,
    orthonormal,
)
from dask_distspmm.linalg.spaces import Space

#: For each ``which``: a sort key for ascending values, lowest for the most wanted.
RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LM": lambda values: -abs(values),
    "SM": abs,
    "LA": operator.neg,
    "SA": operator.pos,
    "BE": lambda values: np.minimum(n := np.arange(len(values)), n[::-1] - 0.5),
}
#: The first block's width, the least that can detect a repeated value, and its growth
#: factor.
FIRST_WIDTH, _WIDENING = 2, 4
#: Fold the spectrum once this many restarts have dropped values from both sides of 0.
_INSIDE_RESTARTS = 4
#: Folding crowds the values together, which a larger basis makes up for.
_FOLDED_EXTRA = 32
#: Up to this dimension, switch to a basis of the whole space once the restarts have cost
#: this many products for each dimension.
_SMALL, _SWEEPS = 1024, 16
#: After this many restarts, a search for values below this fraction of the largest asks
#: `EigenProblem.gives_up` whether another method would do better.
_PATIENCE, _FAR_BELOW = 16, 1e-3


class EigshRequest(NamedTuple):
    """The arguments of `eigsh` that say what to find."""

    k: int
    which: str
    tol: float
    restarts: int

    def order(self, values: np.ndarray) -> np.ndarray:
        """The indices that sort ``values`` from the most wanted to the least."""
        rising = values.argsort(kind="stable")
        return rising[RANKINGS[self.which](values[rising]).argsort(kind="stable")]


class Eigenpairs(NamedTuple):
    values: np.ndarray
    #: One vector in each row, as in `Space`.
    vectors: Any

    def at(self, places: np.ndarray) -> Eigenpairs:
        return Eigenpairs(self.values[places], self.vectors[places])

    def plus(self, other: Eigenpairs, space: Space) -> Eigenpairs:
        values = np.r_[self.values, other.values]
        return Eigenpairs(values, space.joined(self.vectors, other.vectors))


class LanczosRun(NamedTuple):
    pairs: Eigenpairs
    #: The value of the largest magnitude among those that weren't locked.
    extreme: float
    #: How many of the pairs had not converged when the restarts ran out.
    missing: int
    #: The rounding error that a residual may have, in units of ``eps * extreme``.
    blur: float = 1


class BasisSize(NamedTuple):
    width: int
    #: The vectors that a restart keeps, and those that the basis has room for.
    kept: int
    room: int

    @classmethod
    def of(cls, k: int, width: int, share: float = 1) -> BasisSize:
        """The size for k values, with a fraction ``share`` of the ideal spare vectors."""
        kept = k + max(int(share * max(3 * k // 4, 12)), 2 * width)
        spare = int(share * max(5 * k // 4, 6 * width, 20))
        return cls(width, kept, kept + max(spare, 2 * width))

    def memory_use(
        self, k: int, length: int, dtype: np.dtype[Any], locked: int
    ) -> MemoryUse:
        room = min(self.room, length)
        passing = max(min(self.kept, room), 2 * k) + 8 * self.width
        return MemoryUse(dtype, room + passing + 2 * locked, 0, self.width, room)


def basis_sizes(k: int, width: int, extra: int = 0) -> list[BasisSize]:
    """Sizes from the fastest to the smallest. The first allow for ``extra`` more values."""
    wider = [BasisSize.of(k + extra // n, width) for n in (1, 2, 4) if extra]
    return wider + [BasisSize.of(k, width, share) for share in (1, 3 / 4, 1 / 2, 1 / 4)]


class _InteriorValues(Exception):
    """The wanted values lie inside the spectrum."""


class _NeedsFullBasis(Exception):
    """A basis of the whole space would take fewer products."""


@dataclass(frozen=True)
class EigenProblem:
    operator: Operator
    space: Space
    budget: SolverBudget
    wanted: EigshRequest
    show: Callable[[str, float], None]
    #: Whether to stop early, when small values are slow to converge.
    gives_up: Callable[[], bool]
    #: If memory allows, the basis is sized for this many more values than k.
    extra: int = 0


def wanted_pairs(problem: EigenProblem, locked: Eigenpairs) -> LanczosRun:
    """The k most wanted pairs, from among ``locked`` and the rest of the spectrum."""
    width = FIRST_WIDTH
    try:
        while not (run := _iterate(problem, locked, width)):
            width = min(_WIDENING * width, problem.wanted.k)
        return run
    except _InteriorValues:
        search = _folded
    except _NeedsFullBasis:
        search = wanted_pairs
        problem = dataclasses.replace(problem, extra=problem.space.length)
    return search(problem, locked)


def dominant_pairs(problem: EigenProblem) -> Eigenpairs:
    """The pairs of the largest magnitudes, for as long as they stand out from the rest.

    Each is found with the larger ones locked, so its error is relative to its own size.
    """
    space, most = problem.space, BasisSize.of(problem.wanted.k, FIRST_WIDTH).room
    locked, eps = Eigenpairs(np.zeros(0), space.empty(0)), space.eps
    while len(locked.values) < min(most, space.length):
        lanczos = _started(problem, locked, FIRST_WIDTH)[0]
        _extend(lanczos, lanczos.room)
        values, ritz_vectors, errors = lanczos.ritz()
        norm = abs(values).max()
        ready = (abs(values) > lockable_ratio(space.dtype) * norm) & (
            errors <= eps * norm
        )
        places = np.flatnonzero(ready)[np.argsort(-abs(values[ready]))]
        if not len(places) or norm < 1e-290:
            break
        vectors = lanczos.to_lock(values[places], ritz_vectors[places])
        del lanczos
        locked = locked.plus(Eigenpairs(values[places], vectors), space)
    return locked


def _folded(problem: EigenProblem, locked: Eigenpairs) -> LanczosRun:
    """The pairs of the smallest magnitudes, as the smallest of A squared."""
    space, wanted = problem.space, problem.wanted

    def times(block: Any) -> Any:
        return space.orthogonalise(
            locked.vectors, space.apply_to(problem.operator, block)
        )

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
    known = Eigenpairs(squares, locked.vectors)
    (squares, V), top, missing, _ = wanted_pairs(squared, known)
    # A squared has one eigenvalue for w and -w, so a vector may mix both eigenvectors.
    # Its residual under A then holds the other combination.
    eps, last = space.eps, max(squares.max(), 0)
    R = times(V) * unit**-1
    space.project_out(V, R)
    weights, axes = space.eigh(space.gram(R))
    is_mixed = weights * last > (wanted.tol * last + 64 * eps * top) ** 2
    R = space.put((axes[:, is_mixed] / weights[is_mixed] ** 0.5).T) @ R
    V = space.joined(V, orthonormal(space, R[: space.length - len(V)], V)[0])
    R = times(V)
    values, axes = space.eigh(space.dots(V, R))
    best = space.norms(space.put(axes.T) @ R).argsort(kind="stable")[: wanted.k]
    pairs = Eigenpairs(values[best], space.put(axes.T[best]) @ V)
    return LanczosRun(pairs, top**0.5 * unit, missing, eps**-0.5)


def _started(
    problem: EigenProblem, locked: Eigenpairs, width: int
) -> tuple[Lanczos, BasisSize]:
    space, k = problem.space, problem.wanted.k
    options = basis_sizes(k, width, problem.extra)
    how = (k, space.length, space.dtype, len(locked.values))
    uses = [shape.memory_use(*how) for shape in options]
    shape = options[problem.budget.choice(uses)]
    start = space.random(width)
    return Lanczos(space, problem.operator, start, shape.room, locked.vectors), shape


def _extend(lanczos: Lanczos, steps: int) -> None:
    for _ in range(steps):
        if not (lanczos.is_full or lanczos.extend()):
            raise ValueError(f"the matrix's products overflow {lanczos.space.dtype}")


def _iterate(
    problem: EigenProblem, locked: Eigenpairs, width: int
) -> LanczosRun | None:
    """Run restarted Lanczos with blocks of ``width``. None if they are too narrow."""
    space, wanted = problem.space, problem.wanted
    k, eps, known = wanted.k, space.eps, len(locked.values)
    if known == space.length:
        return LanczosRun(locked.at(wanted.order(locked.values)[:k]), 0.0, 0)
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
            met[-1] = not lanczos.may_have_missed(ritz, better)
        if met.all() or restarts == wanted.restarts:
            break
        is_far_below = abs(values).min() < _FAR_BELOW * norm
        if restarts == _PATIENCE and is_far_below and problem.gives_up():
            break
        if lanczos.is_full:
            kept, dropped = np.split(order[order >= known] - known, [shape.kept])
            inside += wanted.which == "SM" and _lie_on_both_sides(ritz, dropped)
            if inside == _INSIDE_RESTARTS:
                raise _InteriorValues
            is_small = problem.extra < space.length <= _SMALL
            if is_small and restarts * len(dropped) > _SWEEPS * space.length:
                raise _NeedsFullBasis
            lanczos.restart(ritz, kept)
        is_nearly_done = (errors < 1e3 * limits).all()
        steps = 3 if is_nearly_done else shape.room
    new = np.sort(best[best >= known]) - known
    pairs = Eigenpairs(ritz.values[new], lanczos.vectors(ritz.ritz_vectors[new]))
    del lanczos
    if known:
        pairs = pairs.plus(locked.at(best[best < known]), space)
    return LanczosRun(pairs, max(ritz.values, key=abs), int((~met).sum()))


def _lie_on_both_sides(ritz: Ritz, places: np.ndarray) -> bool:
    """Whether these Ritz values include unconverged ones on both sides of 0.

    An isolated value converges at once and does no harm, so it doesn't count.
    """
    values = ritz.values[places]
    values = values[ritz.errors[places] > 1e-2 * abs(values)]
    return bool((values < 0).any() and (values > 0).any())


def _better_points(
    wanted: EigshRequest, values: np.ndarray, margins: np.ndarray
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
