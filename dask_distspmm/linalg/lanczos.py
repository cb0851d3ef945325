"""Block Lanczos with thick restarts, for `eigsh` and `svd`.

A block of vectors is multiplied by a symmetric operator. What that adds to the basis so
far, made orthonormal, is the next block. The best vectors in the basis are the
eigenvectors of the operator's small projection onto it, and what each still gets wrong
lies in the next block. A full basis is cut down to its best vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.linalg.spaces import Space, precise

#: One round of `orthonormal` is enough if it magnifies rounding errors less than this.
_HARMLESS = 16


class Lanczos:
    def __init__(
        self, space: Space, operator: Callable[[Any], Any], start: Any, room: int
    ) -> None:
        """``operator`` takes and gives vectors as columns. ``room`` is the basis's."""
        self.space, self.operator = space, operator
        self.room = room if room + len(start) < space.length else space.length
        self.basis = space.empty(self.room)
        self.projection = np.zeros((self.room, self.room), precise(space.dtype))
        self.next = orthonormal(space, start, self.basis[:0])[0]
        self.size = 0
        #: The parts along the next block of the images of the basis's last vectors. They
        #: are carried along, since measuring them would put rounding under the residuals.
        self.coupling = np.zeros((len(start), 0))
        #: About the operator's norm; and in its units, the next block's least length.
        self.scale = self.shortest = 0.0

    @property
    def is_full(self) -> bool:
        return self.size + len(self.next) > self.room or self.size == self.space.length

    def extend(self) -> bool:
        """One product. False if it isn't finite."""
        space, new = self.space, slice(self.size, self.size + len(self.next))
        recent = slice(new.start - self.coupling.shape[1], new.stop)
        self.basis[new], self.size = self.next, new.stop
        block = space.put(self.operator(space.columns(self.next)).T)
        parts = space.remove(self.basis[recent], block)
        if not np.isfinite(parts).all():
            return False
        self.projection[: new.start, new] = 0
        self.projection[recent.start : new.start, new] = self.coupling.conj().T
        self.projection[new, new] = parts[-len(block) :]
        self.scale = float(
            max(self.scale, abs(parts).max(), np.finfo(space.dtype).tiny)
        )
        block *= 1 / self.scale
        basis, left = self.basis[: self.size], space.length - self.size
        if left < len(block):  # any vectors will do that complete the space
            self.next = orthonormal(space, space.random(left), basis)[0]
            mixes = space.dots(self.next, block)
        else:
            self.next, mixes, self.shortest = orthonormal(
                space, block, basis, self.shortest
            )
        self.coupling = mixes.astype(self.projection.dtype) * self.scale
        return True

    def ritz(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ascending values, their vectors as mixes of the basis, and their residuals."""
        values, mixes = self.space.eigh(self.projection[: self.size, : self.size])
        errors = np.linalg.norm(self._coupling_of(mixes.T) / self.scale, axis=0)
        # One rank's, so that all decide alike.
        return (
            values,
            mixes.T,
            self.space.allreduce(errors * self.scale * (self.space.rank == 0)),
        )

    def _coupling_of(self, mixes: np.ndarray) -> np.ndarray:
        return self.coupling @ mixes[:, self.size - self.coupling.shape[1] :].T

    def vectors(self, mixes: np.ndarray) -> Any:
        return self.space.put(mixes) @ self.basis[: self.size]

    def restart(self, values: np.ndarray, mixes: np.ndarray) -> None:
        self.basis[: len(values)] = self.vectors(mixes)
        self.coupling, self.size = self._coupling_of(mixes), len(values)
        self.projection[: self.size, : self.size] = np.diag(values)


def orthonormal(
    space: Space, block: Any, basis: Any, expected: float = 0
) -> tuple[Any, np.ndarray, float]:
    """As many vectors, orthonormal, that add to ``basis`` all that ``block`` would.

    The block is overwritten. Also gives what it adds as mixes of those vectors, and the
    least length of that. Going through the Gram matrix is many times faster than QR. Each
    round takes out the rounding of the one before, and random vectors stand in for any
    that are only that.

    Most parts are too small to matter, given the length that the rest is ``expected`` to
    have. Leaving them in spares reading most of the basis again.
    """
    eps, mixes, shortest = float(np.finfo(space.dtype).eps), np.eye(len(block)), 0.0
    if not len(block):
        return block, mixes, shortest
    for turn in range(64):
        parts = space.remove(basis, block, _HARMLESS * eps * expected)
        weights, axes = space.eigh(space.gram(block))
        lost = int((weights < 1e-4).sum()) if turn > 1 else 0
        lost = lost if weights[-1] > 1e-50 else len(block)
        factors = np.sqrt(weights.clip(max(1e-14 * weights[-1], 1e-64)))
        block = space.put((axes / factors).T) @ block
        mixes = (axes * factors).conj().T @ mixes
        shortest = shortest or float(factors[0])
        largest = max(weights[-1] + (abs(parts) ** 2).sum(axis=0).max(), expected**2)
        if lost:
            block[:lost], mixes[:lost] = space.random(lost), 0
        elif largest < _HARMLESS * weights[0]:
            return block, mixes, shortest
        expected = 0
    raise np.linalg.LinAlgError("rounding has kept the basis from being orthogonal")
