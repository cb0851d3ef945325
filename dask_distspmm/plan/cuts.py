"""Where to cut A into row blocks, and which worker gets each block.

Work is proportional to nonzeros, so blocks get about equal numbers of them. But a block's
rows become a chunk of the result, so its height is bounded too. Here the second block
would have had 7 rows, and is split:

>>> rows, before = np.arange(9), np.array([0, 7, 8, 9, 10, 11, 12, 13, 14])
>>> bounded_lengths(rows, before, 2, Bounds(rows=4, nonzeros=7))
(1, 4, 3)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

#: Fewer nonzeros than this aren't worth a task of their own.
LEAST_NONZEROS = 1 << 16
#: Blocks are assigned by work only if that lightens the busiest worker by this factor.
UNEVEN = 1.1


class Bounds(NamedTuple):
    """The most rows and nonzeros that a block should have."""

    rows: int
    nonzeros: float


def balanced_lengths(
    rows: np.ndarray, before: np.ndarray, parts: int
) -> tuple[int, ...]:
    """Row counts of at most ``parts`` blocks with about equal nonzeros.

    Cuts may fall only at ``rows``. ``before`` has the number of nonzeros above each.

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


def bounded_lengths(
    rows: np.ndarray, before: np.ndarray, parts: int, bounds: Bounds, takers: int = 1
) -> tuple[int, ...]:
    """`balanced_lengths`, within ``bounds``.

    Dask's ``to_zarr`` rechunks blocks of unequal height. So where there are many blocks
    anyway, they get equal heights, provided that each stays light enough for the work to
    be balanced among ``takers`` workers.
    """
    lengths, height = balanced_lengths(rows, before, parts), int(rows[-1])
    if height and (max(lengths) > bounds.rows or parts > takers):
        even = equal_lengths(height, min(bounds.rows, math.ceil(height / parts)))
        heaviest = nonzeros_of(even, rows, before).max()
        share = before[-1] / takers / (2 if takers > 1 else 1)
        if heaviest <= min(bounds.nonzeros, max(share, 1.05 * before[-1] / parts)):
            return even
    return split_lengths(lengths, lambda n: -(-n // (-(-n // bounds.rows) or 1)))


def equal_lengths(height: int, most: int) -> tuple[int, ...]:
    return tuple(min(most, height - top) for top in range(0, height, most or 1)) or (0,)


def split_lengths(
    lengths: Sequence[int], most: Callable[[int], int]
) -> tuple[int, ...]:
    """Split each length into pieces of at most ``most(length)``, dropping empty ones."""
    pieces = (equal_lengths(int(length), most(length)) for length in lengths)
    return tuple(filter(None, itertools.chain(*pieces))) or (0,)


def spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Where each chunk starts and stops."""
    return list(itertools.pairwise([0, *itertools.accumulate(lengths)]))


def overlaps(
    old: Sequence[float], new: Sequence[float]
) -> list[list[tuple[int, slice]]]:
    """For each new chunk, the old chunks that it overlaps, as ``(number, slice)``.

    Even an empty chunk lists one.
    """
    bounds, found = np.cumsum([0, *old]), []
    for start, stop in itertools.pairwise(np.cumsum([0, *new])):
        first = min(int(bounds.searchsorted(start, "right")), len(old)) - 1
        met = range(first, max(int(bounds.searchsorted(stop)), first + 1))
        ends = (np.clip([start, stop] - bounds[n], 0, old[n]).tolist() for n in met)
        found.append([(n, slice(*span)) for n, span in zip(met, ends, strict=True)])
    return found


def nonzeros_of(
    lengths: Sequence[int], rows: np.ndarray, before: np.ndarray
) -> np.ndarray:
    return np.diff(np.interp(np.cumsum([0, *lengths]), rows, before))


def assigned(nonzeros: Sequence[float] | np.ndarray, workers: int) -> list[int]:
    """A worker for each block, in consecutive runs.

    The runs have equal numbers of blocks, unless equal nonzeros balance clearly better.

    >>> assigned([1e6, 1e6, 1e6, 1e6], 2), assigned([3e6, 1e6, 1e6, 1e6], 2)
    ([0, 0, 1, 1], [0, 1, 1, 1])
    """
    weights = np.asarray(nonzeros, float)
    owners = np.arange(len(weights)) * workers // len(weights)
    if (total := weights.sum()) >= LEAST_NONZEROS * workers:
        middles = weights.cumsum() - weights / 2
        by_work = (middles * workers / total).astype(int).clip(max=workers - 1)
        now, then = (np.bincount(each, weights).max() for each in (owners, by_work))
        owners = by_work if now > UNEVEN * then else owners
    return list(owners.tolist())
