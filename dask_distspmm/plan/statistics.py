"""`Footprint`: the small summary of each block of A from which the planner estimates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

#: A footprint has one range of columns for each of this many parts of the block's width.
_BINS = 256
#: The number of points in a `sample_profile`.
_SAMPLES = 1024
#: A block up to this wide has all its used columns noted. A wider one is sampled.
_EXACT_COLUMNS = 1 << 22
_LEAST_PROBES, _MOST_PROBES, _NONZEROS_PER_PROBE = 64, 4096, 128
#: The other columns of its row that each probe notes.
_NEIGHBOURS = 8
#: `distinct` merges its arrays once it holds about this many new numbers.
_HELD_NUMBERS = 1 << 20


@dataclass(frozen=True, eq=False)
class Footprint:
    """Which columns a block uses, in far less memory than the block.

    The ranges, and the runs if every column is sampled, decide which tiles are fetched.
    The rest only feeds the selector's estimates.
    """

    #: Ranges of columns, ``firsts[i]`` to ``lasts[i]``, that cover the nonzeros: one for
    #: each occupied 256th of the width. A tile that lies inside a range may be fetched
    #: needlessly.
    firsts: np.ndarray
    lasts: np.ndarray
    nnz: int
    #: One column in each run of this many is sampled, the same one for every block.
    stride: int
    #: The runs whose sampled column is used: as numbers (int32), or as bits (uint8,
    #: `numpy.packbits`) if that is smaller.
    runs: np.ndarray
    #: One row for each sampled nonzero: its column, the numbers of nonzeros in that
    #: column and in its row, then eight evenly spaced columns of its row.
    probes: np.ndarray
    #: The bytes of each of the block's indices.
    index_size: int = 4

    @classmethod
    def of(cls, indptr: np.ndarray, indices: np.ndarray, width: int) -> Footprint:
        if width > 16 * len(indices):
            used, counts = np.unique(indices.astype("i8"), return_counts=True)
        else:
            counts = np.bincount(indices)
            used = np.flatnonzero(counts)
            counts = counts[used]
        changes = (
            np.diff(used // (width // _BINS + 1), prepend=-1, append=_BINS + 1) > 0
        )
        stride = max(1, -(-width // _EXACT_COLUMNS))
        runs = used // stride
        runs = runs[used == _sampled(runs, stride)].astype("i4")
        if 32 * len(runs) > width // stride:
            bits = np.zeros(runs[-1] + 1, bool)
            bits[runs] = True
            runs = np.packbits(bits)
        probes = _probes(indptr, indices, used, counts)
        firsts, lasts = used[changes[:-1]], used[changes[1:]]
        return cls(firsts, lasts, len(indices), stride, runs, probes, indices.itemsize)

    def columns(self) -> np.ndarray:
        """The sampled columns that are used, ascending. Each stands for ``stride``."""
        runs = self.runs
        if runs.dtype == np.uint8:
            runs = np.flatnonzero(np.unpackbits(runs).view(bool))
        return _sampled(runs.astype("i8", copy=False), self.stride)

    def tiles(self, offset: int, bounds: np.ndarray) -> np.ndarray:
        """Which tiles a block that starts at column ``offset`` may use, as a mask.

        Tile ``t`` is rows ``bounds[t]`` to ``bounds[t + 1]`` of B.
        """
        begun = self.firsts.searchsorted(bounds[1:] - offset)
        ended = self.lasts.searchsorted(bounds[:-1] - offset)
        return np.asarray((begun > ended) & (bounds[1:] > bounds[:-1]))


def distinct(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The sorted union of some arrays of nonnegative integers.

    The arrays are taken a few at a time, so a generator of them is never held whole.
    """
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count > _HELD_NUMBERS + 1.5 * len(held[0]):
            held = [_union(held)]
            count = len(held[0])
    return _union(held)


def _union(parts: Sequence[np.ndarray]) -> np.ndarray:
    top = max((int(part.max()) for part in parts if len(part)), default=-1)
    if top > 16 * sum(map(len, parts)):
        numbers = np.sort(np.concatenate(parts)).astype("i8", copy=False)
        return numbers[np.diff(numbers, prepend=-1) > 0]
    seen = np.zeros(top + 1, bool)
    for part in parts:
        seen[part] = True
    return np.flatnonzero(seen)


def _sampled(runs: np.ndarray, stride: int) -> np.ndarray:
    # The offset in each run is hashed, so that a periodic matrix doesn't alias the
    # sample.
    return runs if stride == 1 else runs * stride + (runs * 2654435761 >> 16) % stride


def _probes(
    indptr: np.ndarray, indices: np.ndarray, used: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    nnz = len(indices)
    size = min(max(nnz // _NONZEROS_PER_PROBE, _LEAST_PROBES), _MOST_PROBES, nnz)
    chosen = np.sort(np.random.default_rng(0).choice(nnz, size, replace=False))
    rows = indptr.searchsorted(chosen.astype(indptr.dtype), "right") - 1
    starts, lengths = indptr[rows], indptr[rows + 1] - indptr[rows]
    spaced = np.outer(lengths, (np.arange(_NEIGHBOURS) + 0.5) / _NEIGHBOURS)
    columns = indices[chosen]
    heights = counts[used.searchsorted(columns)]
    neighbours = indices[starts[:, None] + spaced.astype("i8")]
    return np.column_stack([columns, heights, lengths, neighbours]).astype("i8")


def sample_profile(cumulative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few of the row boundaries of a block row, and the nonzeros before each.

    ``cumulative`` is an index pointer. Both sides of every heavy row are kept.
    """
    last = len(cumulative) - 1
    after = cumulative.searchsorted(
        np.linspace(0, cumulative[-1], _SAMPLES).astype("i8")
    )
    rows = np.unique(np.concatenate([after, after - 1, [0, last]]).clip(0, last))
    return rows, cumulative[rows]
