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
        #: The basis's vectors, and the first on which the next block's image will lie.
        self.size = self.recent = 0
        #: About the operator's norm, in whose units the next block's Gram matrix is.
        self.scale, self.gram = 0.0, np.zeros((0, 0))

    @property
    def is_full(self) -> bool:
        return self.size + len(self.next) > self.room or self.size == self.space.length

    def extend(self) -> bool:
        """One product. False if it isn't finite."""
        space, new = self.space, slice(self.size, self.size + len(self.next))
        recent = slice(self.recent, new.stop)
        self.basis[new], self.size, self.recent = self.next, new.stop, new.start
        block = space.put(self.operator(space.columns(self.next)).T)
        parts = space.remove(self.basis[recent], block)
        if not np.isfinite(parts).all():
            return False
        self.scale = max(self.scale, abs(parts).max(), np.finfo(space.dtype).tiny)
        block *= 1 / float(self.scale)
        basis, left = self.basis[: self.size], space.length - self.size
        if left < len(block):  # any vectors will do that complete the space
            rest = space.remove(basis, block)
            self.gram = space.gram(block) * bool(left)
            self.next = orthonormal(space, space.random(left), basis)[0]
        else:
            expected = self.gram.diagonal().real.min() ** 0.5 if self.gram.size else 0
            self.next, rest, self.gram = orthonormal(space, block, basis, expected)
        # Parts along older vectors are rounding, and would put a floor under the residuals.
        self.projection[: self.size, new] = 0
        self.projection[recent, new] = parts + rest[recent] * float(self.scale)
        return True

    def ritz(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ascending values, their vectors as mixes of the basis, and their residuals."""
        values, mixes = self.space.eigh(self.projection[: self.size, : self.size])
        last, errors = mixes[self.recent :], np.zeros(self.size)
        if self.space.rank == 0:  # so that all decide alike
            squares = (last.conj() * (self.gram @ last)).real.sum(axis=0)
            rounding = 1e-15 * self.gram.trace().real * (abs(last) ** 2).sum(axis=0)
            errors = np.sqrt(abs(squares) + rounding) * self.scale
        return values, mixes.T, self.space.allreduce(errors)

    def vectors(self, mixes: np.ndarray) -> Any:
        return self.space.put(mixes) @ self.basis[: self.size]

    def restart(self, values: np.ndarray, mixes: np.ndarray) -> None:
        self.basis[: len(values)] = self.vectors(mixes)
        self.size, self.recent = len(values), 0
        self.projection[: self.size, : self.size] = np.diag(values)


def orthonormal(
    space: Space, block: Any, basis: Any, expected: float = 0
) -> tuple[Any, Any, Any]:
    """As many vectors, orthonormal, that add to ``basis`` all that ``block`` would.

    The block is overwritten. Also gives its parts along the basis, and the Gram matrix of
    the rest. Going through that matrix is many times faster than QR. Each round takes out
    the rounding of the one before, and random vectors stand in for any that are only that.

    Most parts are too small to matter, given the length that the rest is ``expected`` to
    have. Leaving them in spares reading most of the basis again.
    """
    found: list[np.ndarray] = []
    eps = float(np.finfo(space.dtype).eps)
    for turn in range(64 if len(block) else 0):
        parts = space.remove(basis, block, _HARMLESS * eps * expected)
        gram = space.gram(block)
        found = found or [parts, gram]
        weights, axes = space.eigh(gram)
        lost = int((weights < 1e-4).sum()) if turn > 1 else 0
        lost = lost if weights[-1] > 1e-50 else len(block)
        factors = np.sqrt(weights.clip(max(1e-14 * weights[-1], 1e-64)))
        block = space.put((axes / factors).T) @ block
        largest = max(weights[-1] + (abs(parts) ** 2).sum(axis=0).max(), expected**2)
        if lost:
            block[:lost] = space.random(lost)
        elif largest < _HARMLESS * weights[0]:
            return block, *found  # type: ignore[return-value]
        expected = 0
    if len(block):
        raise np.linalg.LinAlgError("rounding has kept the basis from being orthogonal")
    return block, None, None
