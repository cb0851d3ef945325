"""What is worth knowing about A without holding it, and where to cut it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_BINS = 256
_SAMPLES = 1024


@dataclass(frozen=True, eq=False)
class Footprint:
    """Ranges of columns, ``firsts[i]`` to ``lasts[i]``, that cover a block's nonzeros.

    There is one range for each occupied 256th of the block's width, so a footprint is
    small, and is wrong only about a tile that lies wholly inside one range.
    """

    firsts: np.ndarray
    lasts: np.ndarray

    @classmethod
    def of(cls, indices: np.ndarray, width: int) -> Footprint:
        bins = indices // (width // _BINS + 1)
        firsts = np.full(_BINS, width, indices.dtype)
        lasts = np.full(_BINS, -1, indices.dtype)
        np.minimum.at(firsts, bins, indices)
        np.maximum.at(lasts, bins, indices)
        return cls(firsts[lasts >= 0].astype("i8"), lasts[lasts >= 0].astype("i8"))

    @classmethod
    def full(cls, width: int) -> Footprint:
        """All that can be said of a block that hasn't been read."""
        firsts = np.zeros(min(width, 1), "i8")
        return cls(firsts, firsts + width - 1)

    def tiles(self, offset: int, bounds: np.ndarray) -> np.ndarray:
        """Which tiles a block that starts at column ``offset`` may use, as a mask.

        Tile ``t`` is rows ``bounds[t]`` to ``bounds[t + 1]`` of B.
        """
        begun = self.firsts.searchsorted(bounds[1:] - offset)
        ended = self.lasts.searchsorted(bounds[:-1] - offset)
        return np.asarray((begun > ended) & (bounds[1:] > bounds[:-1]))


def sample_profile(cumulative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few of the row boundaries of a strip, and the nonzeros before each.

    ``cumulative`` is an index pointer. Both sides of every heavy row are kept.
    """
    last = len(cumulative) - 1
    after = cumulative.searchsorted(
        np.linspace(0, cumulative[-1], _SAMPLES).astype("i8")
    )
    rows = np.unique(np.concatenate([after, after - 1, [0, last]]).clip(0, last))
    return rows, cumulative[rows]


def balanced_lengths(
    rows: np.ndarray, before: np.ndarray, parts: int
) -> tuple[int, ...]:
    """Row counts of at most ``parts`` blocks with about equal nonzeros.

    A cut may fall at any of ``rows``, which have ``before`` nonzeros above them.

    >>> balanced_lengths(np.arange(5), np.array([0, 3, 4, 5, 6]), 2)
    (1, 3)
    """
    if before[-1] == 0:
        cuts = np.linspace(0, rows[-1], parts + 1).astype("i8")
    else:
        shares = before[-1] * (np.arange(1, parts) / parts)
        above = before.searchsorted(shares)
        nearer = above - (shares - before[above - 1] < before[above] - shares)
        cuts = np.concatenate([[0], rows[nearer], rows[-1:]])
    return tuple(np.diff(np.unique(cuts)).tolist()) or (0,)
