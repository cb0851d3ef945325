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

from dask_distspmm.linalg.budget import MemoryUse, SolverBudget
from dask_distspmm.linalg.centred import Centred, CentredShare
from dask_distspmm.linalg.columns import ColumnMoments
from dask_distspmm.linalg.lanczos import Lanczos, Ritz, gaps, lockable_ratio
from dask_distspmm.linalg.magnitudes import Magnitudes
from dask_distspmm.linalg.spaces import Space, double_of
from dask_distspmm.runtime.spmd.share import Share

#: A block has at least this many vectors beyond k, which speed up the last values. If
#: memory allows, its width is rounded up to a multiple of the second number.
_LEAST_SPARE, _WIDTH_STEP = 8, 16
#: The most and fewest blocks in the basis, and the fraction of it that a restart keeps.
_MOST_BLOCKS, _FEWEST_BLOCKS, _KEPT_SHARE = 8, 3, 3 / 8
#: A product's rounding error, in units of ``eps`` times the size of its terms.
_NOISE = 2
#: For 4-byte and 8-byte floats: the relative error that is accepted in a squared value.
_ACCURACY = {4: 1e-3, 8: 1e-9}
#: A value counts as 0 if it is below this many ``eps`` times the largest value, and below
#: this fraction of the low decile of the matrix's entries.
_ZERO_EPS, _NEGLIGIBLE = 1e3, 1e-6
#: A value is in doubt if its relative rounding error may be over this, and over ``tol``.
_DOUBTFUL = 1e-3
#: A missed value is searched for only beyond this many ``tol`` from the squares found.
_MARGIN = 2
#: Column factors above this, or below its inverse, switch the search to float64.
_FACTOR_RANGE = 1e15


class SvdRequest(NamedTuple):
    """The arguments of `svd`, and what the search needs to know of the matrix."""

    k: int
    center: bool
    tol: float
    max_passes: int
    #: Each rank draws the whole start from its own copy, so any number of ranks start
    #: alike.
    rng: np.random.Generator
    dtype: np.dtype[Any]
    #: The rows of A itself. The search works on ``A.T`` if A is wide.
    height: int
    is_wide: bool
    #: Set only if the columns are to be scaled.
    columns: ColumnMoments | None = None

    @property
    def factors(self) -> np.ndarray | None:
        return self.columns.factors(self.center) if self.columns else None

    def scaled(self, columns: ColumnMoments) -> SvdRequest:
        factors = columns.factors(self.center)
        is_extreme = (abs(np.log(factors[factors > 0])) > np.log(_FACTOR_RANGE)).any()
        dtype = double_of(self.dtype) if is_extreme else self.dtype
        return self._replace(columns=columns, dtype=dtype)


class SvdResult(NamedTuple):
    #: The singular values, in descending order.
    values: np.ndarray
    #: ``V @ rotation`` has the singular vectors, where V is the basis returned with this.
    rotation: np.ndarray
    #: The text of a warning, or "".
    doubt: str


class SvdBasisSize(NamedTuple):
    width: int
    blocks: int

    @property
    def kept(self) -> int:
        return int(max(_KEPT_SHARE * self.blocks, 1.5) * self.width)

    def memory_use(self, k: int, length: int, dtype: np.dtype[Any]) -> MemoryUse:
        room = min(self.blocks * self.width, length)
        # Besides the basis: the locked vectors twice, and a restart's or a product's own.
        passing = max(self.kept + 3 * self.width, 5 * self.width)
        return MemoryUse(
            dtype, room + 2 * k + passing, 3 * self.width, self.width, room
        )


def basis_sizes(k: int, length: int) -> list[SvdBasisSize]:
    """Sizes from the one that takes the fewest passes to the one of least memory."""
    spared = k + _LEAST_SPARE
    widths = (-(-spared // _WIDTH_STEP) * _WIDTH_STEP, spared, k + 1)
    most = [SvdBasisSize(min(width, length), _MOST_BLOCKS) for width in widths]
    fewer = range(_MOST_BLOCKS - 1, _FEWEST_BLOCKS - 1, -1)
    return most + [most[-1]._replace(blocks=blocks) for blocks in fewer]


class _OutOfRange(Exception):
    """The squares overflow or underflow."""


class _NeedsDouble(Exception):
    """Single precision can't resolve the wanted values."""


class SvdSearch:
    """Finds the shorter side's singular vectors, on each rank or on the client."""

    def __init__(
        self,
        A: da.Array | Share,
        space: Space,
        budget: SolverBudget,
        wanted: SvdRequest,
        show: Callable[[str, float], None],
    ) -> None:
        self.A, self.magnitudes = A, functools.cache(lambda: _magnitudes(A, wanted))
        self.space, self.budget, self.wanted, self.show = space, budget, wanted, show
        self.passes = 0
        #: The search works on ``A * unit``, which keeps the squares in range.
        self.unit = 1.0

    def run(self) -> tuple[Any, Any, SvdResult]:
        """A basis V in columns, A's column means if it is centred, and the `SvdResult`."""
        while True:
            try:
                return self._attempt()
            except (_NeedsDouble, _OutOfRange):
                if self.space.is_single:
                    self.space = self.space.in_double()
                elif self.unit == 1 and self.magnitudes().largest not in (0, 1):
                    self.unit = 1 / max(self.magnitudes().largest, 1e-300)
                else:
                    raise ValueError(
                        "the matrix holds NaN or infinity, so it has no SVD"
                    ) from None

    def _attempt(self) -> tuple[Any, Any, SvdResult]:
        space, wanted, k = self.space, self.wanted, self.wanted.k
        options = basis_sizes(k, space.length)
        uses = [shape.memory_use(k, space.length, space.dtype) for shape in options]
        self.shape = options[self.budget.choice(uses)]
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
        #: The norm of the matrix of means, and of its part outside the locked vectors.
        self.whole_shift = self.shift = self._shift()
        self.noise = _NOISE * space.eps
        #: The locked vectors, and their squared singular values.
        self.squares, self.locked = np.zeros(0), space.empty(0)
        while len(self.squares) < k:
            is_met = self._stage()
        V = space.columns(self.locked)
        del self.locked
        gram = self.tall.gram(V * self.unit if self.unit != 1 else V)
        values, rotation = _svd_from_gram(gram)
        values = space.broadcast(values)
        values[[*map(self._is_zero, values)]] = 0
        if is_met:
            doubt = self._doubt(values, rotation.conj().T @ gram @ rotation)
            if doubt and space.is_single:
                raise _NeedsDouble
        else:
            doubt = (
                f"svd has not converged to tol={wanted.tol} in {self.passes} passes: "
                "raise max_passes, or tol"
            )
        return V, matrix.means, SvdResult(values / self.unit, rotation, doubt)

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
        """Run Lanczos until more vectors can be locked. False if the passes ran out."""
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
            self.space.project_out(vectors.conj(), self.means)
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
        leading = int((squares >= lockable_ratio(limits.dtype) * squares[0]).sum())
        # Locking doesn't remove the rounding in A's products with the wanted vectors.
        blur = self.noise * (self._largest(top) + self.shift)
        if self.space.is_single:
            is_clear = blur * top <= accuracy * least**2
        else:
            is_clear = floor <= accuracy * least**2 or leading == count
        if is_clear:
            margins = _MARGIN * tol * squares + 256 * floor
            points = gaps(squares, margins, squares[-1], np.inf)
            return count * (met.all() and not lanczos.may_have_missed(ritz, points))
        if not (is_under_way and (errors[:leading] <= floor).all()):
            return 0
        if self.space.is_single and (leading == count or blur > accuracy * least):
            raise _NeedsDouble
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
        return value <= _NEGLIGIBLE * self.magnitudes().low_decile * self.unit

    def _doubt(self, values: np.ndarray, gram: np.ndarray) -> str:
        """A warning about values that rounding has left uncertain, or "".

        Such a value differs between ``A' A`` and ``A V``, or its column of ``A V`` isn't
        orthogonal to the others.
        """
        squared = np.sort(self.squares)[::-1] ** 0.5
        errors = abs(values - squared) + self.noise * self.shift
        inverses = np.divide(1, values, out=np.zeros(len(values)), where=values > 0)
        angles = np.tril(abs(gram - np.diag(values**2))) * inverses
        errors = np.maximum(errors, angles.max(axis=1) * (values > 0))
        allowed = max(self.wanted.tol, _DOUBTFUL) * values
        suspects = np.maximum(values, squared)[self.space.broadcast(errors) > allowed]
        if not (count := sum(not self._is_zero(value) for value in suspects)):
            return ""
        return (
            f"rounding in {self.space.dtype} keeps svd from finding {count} of the "
            f"{len(values)} values, which are too small beside the matrix's largest "
            "numbers: scale its rows or columns alike, or lower k"
        )


def _magnitudes(A: da.Array | Share, wanted: SvdRequest) -> Magnitudes:
    if wanted.columns:
        return Magnitudes.of_numbers(None, wanted.columns.sizes(wanted.center))
    return Magnitudes.of(A)


def _svd_from_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
    _, values, rotation = scipy.linalg.svd(
        np.linalg.qr(factor, "r"), lapack_driver="gesvd"
    )
    return values, rotation.conj().T
