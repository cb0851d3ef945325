"""Block Lanczos with thick restarts, for `eigsh` and `svd`.

Each step multiplies a block of vectors by a symmetric operator, and orthonormalises the
product against the basis to get the next block. The Ritz vectors are the eigenvectors of
the operator's small projection onto the basis, and their residuals lie in the next block.
A restart cuts a full basis down to its best Ritz vectors.

Rounding blurs every value by about ``eps`` times the largest. To see smaller ones, the
largest eigenvectors are *locked*, and a new run works orthogonally to them (deflation).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.linalg.spaces import Space, double_of

Operator = Callable[[Any], Any]

#: One round of `orthonormal` is enough if it magnifies rounding errors less than this.
_HARMLESS = 16
#: The accepted chance that a random start has so little of an eigenvector that
#: `may_have_missed` overlooks it.
_BAD_LUCK = 1e-3
#: The most numbers kept for `may_have_missed`. In a longer run, every value has had time
#: to appear.
_MOST_HISTORY = 1 << 20


class Ritz(NamedTuple):
    #: Ascending.
    values: np.ndarray
    #: In each row, a Ritz vector's coordinates in the basis.
    ritz_vectors: np.ndarray
    #: The norms of their residuals, as they would be in exact arithmetic.
    errors: np.ndarray


class _Cycle(NamedTuple):
    """What `Lanczos.may_have_missed` needs of the Ritz vectors of one restart cycle."""

    values: np.ndarray
    #: Their residuals in the next block's coordinates, and their components along the
    #: cycle's first block.
    residuals: np.ndarray
    origins: np.ndarray


class Lanczos:
    def __init__(
        self, space: Space, operator: Operator, start: Any, room: int, locked: Any
    ) -> None:
        """``operator`` maps columns to columns. The basis holds ``room`` vectors."""
        self.space, self.operator = space, operator
        self.dimension = space.length - len(locked)
        self.room = room if room + len(start) < self.dimension else self.dimension
        self.held = space.empty(len(locked) + self.room)
        self.locked, self.basis = self.held[: len(locked)], self.held[len(locked) :]
        self.locked[:] = locked
        self.projection = np.zeros((self.room, self.room), double_of(space.dtype))
        self.next = orthonormal(space, start[: self.dimension], self.locked)[0]
        self.size, self.width = 0, len(self.next)
        #: The residual block of the Lanczos recurrence, in the coordinates of `next`. It
        #: is carried along, since measuring it would put rounding under the residuals.
        self.coupling = np.zeros((self.width, 0))
        #: An estimate of the operator's norm, and the residual block's smallest singular
        #: value in that unit.
        self.scale = self.shortest = 0.0
        #: A record of each past cycle, and where this cycle's first block is in the
        #: basis.
        self.cycles: list[_Cycle] = []
        self.first = slice(0, self.width)

    @property
    def is_complete(self) -> bool:
        return self.size == self.dimension

    @property
    def is_full(self) -> bool:
        return self.size + len(self.next) > self.room or self.is_complete

    def extend(self) -> bool:
        """Add the next block to the basis, by one product. False if that isn't finite."""
        space, new = self.space, slice(self.size, self.size + len(self.next))
        recent = slice(new.start - self.coupling.shape[1], new.stop)
        self.basis[new], self.size, self.next = self.next, new.stop, self.basis[:0]
        block = self._image(self.basis[new])
        parts = space.project_out(self.basis[recent], block)
        if not np.isfinite(parts).all():
            return False
        self.projection[: new.start, new] = 0
        self.projection[recent.start : new.start, new] = self.coupling.conj().T
        self.projection[new, new] = parts[-len(block) :]
        tiny = np.finfo(space.dtype).tiny
        self.scale = float(max(self.scale, abs(parts).max(), tiny))
        block *= 1 / self.scale
        held = self.held[: len(self.locked) + self.size]
        left = self.dimension - self.size
        if left < len(block):  # any vectors will do that complete the space
            self.next = orthonormal(space, space.random(left), held)[0]
            parts = space.dots(self.next, block)
        else:
            self.next, parts, self.shortest = orthonormal(
                space, block, held, self.shortest
            )
        self.coupling = parts.astype(self.projection.dtype) * self.scale
        return True

    def _image(self, block: Any) -> Any:
        return self._unlocked(self.space.apply_to(self.operator, block))

    def _unlocked(self, block: Any) -> Any:
        """Project out the locked vectors: twice, since those parts may dwarf the rest."""
        return self.space.orthogonalise(self.locked, block, times=2)

    def ritz(self) -> Ritz:
        values, axes = self.space.eigh(self.projection[: self.size, : self.size])
        errors = np.linalg.norm(self._coupling_of(axes.T) / self.scale, axis=0)
        return Ritz(values, axes.T, self.space.broadcast(errors * self.scale))

    def _coupling_of(self, ritz_vectors: np.ndarray) -> np.ndarray:
        return self.coupling @ ritz_vectors[:, self.size - self.coupling.shape[1] :].T

    def vectors(self, ritz_vectors: np.ndarray) -> Any:
        return self._unlocked(self.space.put(ritz_vectors) @ self.basis[: self.size])

    def to_lock(self, values: np.ndarray, ritz_vectors: np.ndarray) -> Any:
        """The Ritz vectors of some of the largest values, polished by one more product.

        A combination of basis vectors has an error of ``eps`` in every entry. The product
        shrinks the errors of the small entries, which a much larger value would magnify.
        """
        vectors = self.vectors(ritz_vectors)
        block = self._image(vectors * self.space.put(1 / values[:, None]))
        if not self.space.norms(block - vectors).sum() < 0.1:  # it is mostly rounding
            return vectors
        return self.space.cholesky_qr(block)

    def restart(self, ritz: Ritz, kept: np.ndarray) -> None:
        """Shrink the basis to the Ritz vectors with the indices ``kept``."""
        if not self._is_long:
            self.cycles.append(self._cycle(ritz))
        self.basis[: len(kept)] = self.vectors(ritz.ritz_vectors[kept])
        self.coupling, self.size = self._coupling_of(ritz.ritz_vectors[kept]), len(kept)
        self.projection[: self.size, : self.size] = np.diag(ritz.values[kept])
        self.first = slice(self.size, self.size + self.width)

    @property
    def _is_long(self) -> bool:
        return len(self.cycles) * self.room * (2 * self.width + 1) > _MOST_HISTORY

    def _cycle(self, ritz: Ritz) -> _Cycle:
        origins = ritz.ritz_vectors[:, self.first].conj()
        return _Cycle(ritz.values, self._coupling_of(ritz.ritz_vectors), origins)

    def may_have_missed(self, ritz: Ritz, points: np.ndarray) -> bool:
        """Whether one of ``points`` could be an eigenvalue that hasn't shown yet.

        Small residuals prove that the values found are eigenvalues, but not that none
        lies between or beyond them. Let z be an eigenvector for t, T the projection and C
        the coupling. Then ``z' basis = (z' next) C inv(t - T)``, and ``|z' next| <= 1``.
        That bounds z's part in the cycle's first block, and so, cycle by cycle, in the
        start. If a random start would hardly ever have so little of z, there is no z.
        """
        from scipy.special import gammaincinv

        if self.is_complete or self._is_long or not len(points):
            return False
        bounds = np.eye(self.width)
        with np.errstate(all="ignore"):
            for values, residuals, origins in (*self.cycles, self._cycle(ritz)):
                distances = points[:, None, None] - values
                weighted = residuals / np.where(distances, distances, np.inf)
                bounds = weighted @ (origins @ bounds)
        largest = np.inf
        if np.isfinite(bounds).all():
            largest = np.linalg.norm(bounds, 2, axis=(1, 2)).max()
        least = (2 * gammaincinv(self.width / 2, _BAD_LUCK) / self.dimension) ** 0.5
        return bool(self.space.broadcast(np.float64(largest > least)))


def gaps(
    values: np.ndarray, margins: np.ndarray, low: float, high: float
) -> np.ndarray:
    """Points from ``low`` to ``high`` that lie outside every value's margin.

    They are the ends and the middles of the gaps. The ends matter most, since
    `Lanczos.may_have_missed` can rule out the least next to a value.
    """
    ends = np.sort(np.r_[values - 1.01 * margins, values + 1.01 * margins])
    points = np.r_[ends, (ends[1:] + ends[:-1]) / 2]
    is_clear = (abs(points[:, None] - values) > margins).all(axis=1)
    return points[is_clear & (low <= points) & (points <= high)]


def lockable_ratio(dtype: np.dtype[Any]) -> float:
    """A vector is accurate enough to lock if its value is this fraction of the largest."""
    return float(np.finfo(dtype).eps) ** 0.25


def orthonormal(
    space: Space, block: Any, basis: Any, expected: float = 0
) -> tuple[Any, np.ndarray, float]:
    """Orthonormalise ``block`` against ``basis`` and within itself, overwriting it.

    It returns the new vectors Q; the factor R, such that Q R is the block's part outside
    the basis; and R's smallest singular value. It works through the Gram matrix, which is
    many times faster than Householder QR. Each round removes the rounding error of the
    one before, and a random vector replaces any that was only rounding.

    ``expected`` is a guess at that singular value. Components along the basis that are
    negligible beside it are left in, which saves reading most of the basis again.
    """
    eps, factor, shortest = space.eps, np.eye(len(block)), 0.0
    if not len(block):
        return block, factor, shortest
    for turn in range(64):
        parts = space.project_out(basis, block, _HARMLESS * eps * expected)
        weights, axes = space.eigh(space.gram(block))
        lengths = np.sqrt(weights.clip(max(1e-14 * weights[-1], 1e-64)))
        block = space.put((axes / lengths).T) @ block
        factor = (axes * lengths).conj().T @ factor
        lost = 0 if weights[-1] > 1e-50 else len(block)
        if turn > 1 and weights[0] < 1e-4 and not lost:
            shares = space.broadcast(abs(factor).max(axis=1))
            is_rounding = (weights < 1e-4) & (shares <= eps * shares.max())
            lost = int(is_rounding.cumprod().sum())
        shortest = shortest or float(lengths[0])
        largest = max(weights[-1] + (abs(parts) ** 2).sum(axis=0).max(), expected**2)
        if lost:
            block[:lost], factor[:lost] = space.random(lost), 0
        elif largest < _HARMLESS * weights[0]:
            return block, factor, shortest
        expected = 0
    raise np.linalg.LinAlgError("rounding has kept the basis from being orthogonal")
