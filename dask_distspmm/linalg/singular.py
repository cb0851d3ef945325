"""The leading singular vectors of a tall matrix, by `lanczos` on ``A' A``.

A wide random block makes the most of each pass over A. Squaring A blurs the values that
are far below the largest. If some of those are wanted, the search goes on in *stages*:
each locks the largest vectors, so that the next sees smaller values. Where float32 can't
show them even so, it starts again in float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_distspmm.linalg.budget import Holding, SolverBudget
from dask_distspmm.linalg.centred import Centred, CentredShare
from dask_distspmm.linalg.columns import Columns
from dask_distspmm.linalg.lanczos import Lanczos, Ritz, gaps, layer
from dask_distspmm.linalg.magnitudes import Magnitudes
from dask_distspmm.linalg.spaces import Space, precise
from dask_distspmm.runtime.spmd.share import Share

_LEAST_SPARE, _WIDTH_STEP = 8, 16
#: The basis holds up to so many blocks, and is then cut down to its best vectors.
_MOST_BLOCKS, _FEWEST_BLOCKS, _KEPT_SHARE = 8, 3, 3 / 8
#: Rounding, in units of ``eps`` times the numbers that meet in a product.
_NOISE = 2
#: By the bytes of a real number: the share of a square that rounding may take unremarked.
_ACCURACY = {4: 1e-3, 8: 1e-9}
#: A value is 0 if it is within so many ``eps`` of the largest, and this far below the
#: matrix's modest entries.
_ZERO_EPS, _NEGLIGIBLE = 1e3, 1e-6
#: A value is in doubt if rounding may have changed it by more than this share, or ``tol``.
_DOUBTFUL = 1e-3
#: In units of ``tol``: how far from the squares found another one must be ruled out.
_MARGIN = 2
#: Single precision takes factors within this of 1, either way.
_FACTOR_RANGE = 1e15


class Wanted(NamedTuple):
    k: int
    center: bool
    tol: float
    max_passes: int
    #: Each rank draws the whole start from its own copy, so their number doesn't matter.
    rng: np.random.Generator
    dtype: np.dtype[Any]
    #: Of the matrix before any transposing.
    height: int
    is_wide: bool
    #: Only if the columns are to be scaled.
    columns: Columns | None = None

    @property
    def factors(self) -> np.ndarray | None:
        return self.columns.factors(self.center) if self.columns else None

    def scaled(self, columns: Columns) -> Wanted:
        factors = columns.factors(self.center)
        is_extreme = (abs(np.log(factors[factors > 0])) > np.log(_FACTOR_RANGE)).any()
        dtype = precise(self.dtype) if is_extreme else self.dtype
        return self._replace(columns=columns, dtype=dtype)


class Found(NamedTuple):
    #: Falling.
    values: np.ndarray
    #: In each column, a value's vector as a mix of those that come with this.
    turn: np.ndarray
    #: What to warn of, if anything.
    doubt: str


class BasisSize(NamedTuple):
    width: int
    blocks: int

    @property
    def kept(self) -> int:
        return int(max(_KEPT_SHARE * self.blocks, 1.5) * self.width)

    def holding(self, k: int, length: int, dtype: np.dtype[Any]) -> Holding:
        room = min(self.blocks * self.width, length)
        # Besides the basis: the locked vectors twice, and a restart's or a product's own.
        passing = max(self.kept + 3 * self.width, 5 * self.width)
        return Holding(dtype, room + 2 * k + passing, 3 * self.width, self.width, room)


def shapes(k: int, length: int) -> list[BasisSize]:
    """From that which takes the fewest passes to that which takes the least memory."""
    spared = k + _LEAST_SPARE
    widths = (-(-spared // _WIDTH_STEP) * _WIDTH_STEP, spared, k + 1)
    most = [BasisSize(min(width, length), _MOST_BLOCKS) for width in widths]
    fewer = range(_MOST_BLOCKS - 1, _FEWEST_BLOCKS - 1, -1)
    return most + [most[-1]._replace(blocks=blocks) for blocks in fewer]


class _OutOfRange(Exception):
    """The squares overflow or underflow."""


class _Blurred(Exception):
    """Single precision can't show the values."""


class Search:
    def __init__(
        self,
        A: da.Array | Share,
        space: Space,
        budget: SolverBudget,
        wanted: Wanted,
        show: Callable[[str, float], None],
    ) -> None:
        self.A, self.magnitudes = A, functools.cache(lambda: _magnitudes(A, wanted))
        self.space, self.budget, self.wanted, self.show = space, budget, wanted, show
        self.passes = 0
        #: It works on A times this.
        self.unit = 1.0

    def run(self) -> tuple[Any, Any, Found]:
        """Vectors as columns, the means that A's columns lose, and what those make."""
        while True:
            try:
                return self._attempt()
            except (_Blurred, _OutOfRange):
                if self.space.is_single:
                    self.space = self.space.in_double()
                elif self.unit == 1 and self.magnitudes().largest not in (0, 1):
                    self.unit = 1 / max(self.magnitudes().largest, 1e-300)
                else:
                    raise ValueError(
                        "the matrix holds NaN or infinity, so it has no SVD"
                    ) from None

    def _attempt(self) -> tuple[Any, Any, Found]:
        space, wanted, k = self.space, self.wanted, self.wanted.k
        options = shapes(k, space.length)
        holdings = [shape.holding(k, space.length, space.dtype) for shape in options]
        self.shape = options[self.budget.choice(holdings)]
        kind: Any = CentredShare if isinstance(self.A, Share) else Centred
        if wanted.columns:
            means = wanted.columns.means if wanted.center else None
            matrix = kind.given(self.A, means, wanted.factors)
        else:
            matrix = kind.of(self.A, wanted.center, space.dtype)
        self.tall = matrix.T if wanted.is_wide else matrix
        self.means = None if matrix.means is None else matrix.means[None] * self.unit
        if self.means is not None and matrix.factors is not None:
            self.means *= matrix.factors
        #: The norm of what centring takes away; and of its part beside the locked vectors.
        self.whole_shift = self.shift = self._shift()
        self.noise = _NOISE * space.eps
        #: Those of the vectors that are locked.
        self.squares, self.locked = np.zeros(0), space.empty(0)
        while len(self.squares) < k:
            is_met = self._stage()
        V = space.columns(self.locked)
        del self.locked
        gram = self.tall.gram(V * self.unit if self.unit != 1 else V)
        values, turn = _refined(gram)
        values = space.agreed(values)
        values[[*map(self._is_zero, values)]] = 0
        if is_met:
            doubt = self._doubt(values, turn.conj().T @ gram @ turn)
            if doubt and space.is_single:
                raise _Blurred
        else:
            doubt = (
                f"svd has not converged to tol={wanted.tol} in {self.passes} passes: "
                "raise max_passes, or tol"
            )
        return V, matrix.means, Found(values / self.unit, turn, doubt)

    def _normal(self, X: Any) -> Any:
        if self.unit == 1:
            return self.tall.normal(X)
        return self.tall.normal(X * self.unit) * self.unit

    def _start(self) -> Any:
        space, rng = self.space, self.wanted.rng
        start = space.empty(self.shape.width)
        for n in range(len(start)):
            start[n] = space.put(rng.standard_normal(space.length)[space.own])
        return start

    def _stage(self) -> bool:
        """Locks some more vectors, or all that are missing. False if out of passes."""
        wanted, (width, blocks) = self.wanted, self.shape
        count = wanted.k - len(self.squares)
        space, room = self.space, blocks * width
        lanczos = Lanczos(space, self._normal, self._start(), room, self.locked)
        while True:
            with np.errstate(over="ignore", invalid="ignore"):
                if not lanczos.extend():
                    raise _OutOfRange
            self.passes += 1
            ritz = Ritz(*(x[::-1] for x in lanczos.ritz()))
            squares, best = ritz.values[:count].clip(0), ritz.ritz_vectors[:count]
            taken = self._ready(lanczos, ritz, count)
            if 0 < taken < count and self.passes < wanted.max_passes:
                squares, best = squares[:taken], best[:taken]
                self._lock(squares, lanczos.to_lock(squares, best))
                return True
            if taken == count or self.passes >= wanted.max_passes:
                self._lock(squares, lanczos.vectors(best))
                return taken == count
            if lanczos.is_full:
                lanczos.restart(ritz, np.arange(self.shape.kept))

    def _lock(self, squares: np.ndarray, vectors: Any) -> None:
        self.squares = np.r_[self.squares, squares]
        self.locked = self.space.joined(self.locked, vectors)
        if self.means is not None and not (self.wanted.is_wide or self.space.is_single):
            self.means = self.space.put(self.means)
            self.space.remove(vectors.conj(), self.means)
            self.shift = self._shift()

    def _shift(self) -> float:
        if self.means is None:
            return 0.0
        return float(self.wanted.height**0.5 * self.space.norms(self.means)[0])

    def _ready(self, lanczos: Lanczos, ritz: Ritz, count: int) -> int:
        """How many of the first ``count`` vectors to take now."""
        k, tol, limits = self.wanted.k, self.wanted.tol, np.finfo(self.space.dtype)
        squares, errors = ritz.values[:count].clip(0), ritz.errors[:count]
        top, least = squares[0] ** 0.5, squares[-1] ** 0.5
        if not len(self.squares) and not self._is_in_range(squares[0]):
            raise _OutOfRange
        floor = self.noise * top * (top + self.shift)
        met = errors <= tol * squares + floor
        residual = errors.max() / (squares[0] or 1)
        found = f"{k - count + met.sum()} of {k} found"
        text = f"svd: pass {self.passes}, {found}, residual {residual:.1e}"
        self.show(text, residual)
        # One block's Ritz values may be far too low, but not those of two.
        is_under_way = lanczos.size > lanczos.width or lanczos.is_complete
        if is_under_way and self._is_zero(top):
            return count
        accuracy = max(tol, _ACCURACY[limits.dtype.itemsize])
        leading = int((squares >= layer(limits.dtype) * squares[0]).sum())
        # No stage is rid of the rounding in A's products with the vectors it wants.
        blur = self.noise * (self._largest(top) + self.shift)
        if self.space.is_single:
            is_clear = blur * top <= accuracy * least**2
        else:
            is_clear = floor <= accuracy * least**2 or leading == count
        if is_clear:
            margins = _MARGIN * tol * squares + 256 * floor
            points = gaps(squares, margins, squares[-1], np.inf)
            return count * (met.all() and not lanczos.may_hide(ritz, points))
        if not (is_under_way and (errors[:leading] <= floor).all()):
            return 0
        if self.space.is_single and (leading == count or blur > accuracy * least):
            raise _Blurred
        return leading

    def _is_in_range(self, square: float) -> bool:
        limits = np.finfo(self.space.dtype)
        if limits.tiny**0.5 < square < limits.max**0.5 or self.unit != 1:
            return True
        return not self.space.is_single and self.magnitudes().largest in (0, 1)

    def _largest(self, value: float) -> float:
        return float(max([value, *self.squares[:1] ** 0.5]))

    def _is_zero(self, value: float) -> bool:
        scale = self._largest(value) + self.whole_shift
        if self.space.is_single or value > _ZERO_EPS * self.space.eps * scale:
            return False
        return value <= _NEGLIGIBLE * self.magnitudes().modest * self.unit

    def _doubt(self, values: np.ndarray, gram: np.ndarray) -> str:
        """Rounding shows where ``A' A`` and ``A V`` disagree, or in ``A V``'s angles."""
        squared = np.sort(self.squares)[::-1] ** 0.5
        errors = abs(values - squared) + self.noise * self.shift
        inverses = np.divide(1, values, out=np.zeros(len(values)), where=values > 0)
        angles = np.tril(abs(gram - np.diag(values**2))) * inverses
        errors = np.maximum(errors, angles.max(axis=1) * (values > 0))
        allowed = max(self.wanted.tol, _DOUBTFUL) * values
        suspects = np.maximum(values, squared)[self.space.agreed(errors) > allowed]
        if not (count := sum(not self._is_zero(value) for value in suspects)):
            return ""
        return (
            f"rounding in {self.space.dtype} keeps svd from finding {count} of the "
            f"{len(values)} values, which are too small beside the matrix's largest "
            "numbers: scale its rows or columns alike, or lower k"
        )


def _magnitudes(A: da.Array | Share, wanted: Wanted) -> Magnitudes:
    if wanted.columns:
        return Magnitudes.of_numbers(None, wanted.columns.sizes(wanted.center))
    return Magnitudes.of(A)


def _refined(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values of ``A V``, and its right vectors, from its Gram matrix.

    Squaring A has cost the small values half of their digits. But the columns of ``A V``
    are nearly orthogonal, so that its Gram matrix loses none.
    """
    import scipy.linalg

    norms = np.sqrt(gram.diagonal().real)
    units = np.where(norms > 0, norms, 1)
    weights, axes = np.linalg.eigh(gram / units / units[:, None])
    factor = np.sqrt(weights.clip(0))[:, None] * axes.conj().T * norms
    # Unlike the default driver, this one keeps small values right beside large ones.
    _, values, turn = scipy.linalg.svd(np.linalg.qr(factor, "r"), lapack_driver="gesvd")
    return values, turn.conj().T
