"""Sets of row numbers of B, such as the rows that one worker needs from another.

A set is a bitmap, or a sorted list where a bitmap would be the larger.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import MutableMapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import zict

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import index_dtype

#: A range of rows: its start and its stop.
Span = tuple[int, int]

#: A bitmap of up to this many rows takes 2 MiB, which is always affordable.
_FEW_ROWS = 1 << 24
#: A longer bitmap is affordable while it takes at most 32 bytes for each nonzero.
_ROWS_PER_NONZERO = 256
#: Bounds `RowSet.derived`, whose memory Dask doesn't count.
_MOST_DERIVED = 8192


def is_thin(total: int, nnz: float) -> bool:
    """Whether ``total`` rows are too many for a bitmap, beside only ``nnz`` nonzeros."""
    return total > max(_FEW_ROWS, _ROWS_PER_NONZERO * nnz)


class RowSet:
    """A bitmap with one bit for every row of B. The kernels read its ``words``."""

    def __init__(self, words: np.ndarray) -> None:
        self.words = words

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSet, (self.words,)

    @staticmethod
    def of(members: np.ndarray, total: int) -> RowSet:
        """The set of some ascending numbers: a list or a bitmap, whichever is smaller."""
        listed = _Listed(members.astype(index_dtype(total)), total)
        return listed if listed.nbytes < total // 8 else RowSet(listed.words)

    @staticmethod
    def used_by(blocks: Sequence[tuple[Block, int]], total: int) -> RowSet:
        """The rows of B that some blocks use, found by sorting and not with a bitmap.

        Each block comes with the row of B that its first column meets.
        """
        columns = [block.to_host().indices.astype("i8") + at for block, at in blocks]
        return RowSet.of(np.unique(np.concatenate(columns)), total)

    @staticmethod
    def spliced(parts: Sequence[tuple[Span, RowSet | None]], total: int) -> RowSet:
        """A set that agrees, within each ascending span, with the set paired with it.

        None stands for every row of its span.
        """
        return _Spliced(parts, total)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    @cached_property
    def before(self) -> np.ndarray:
        """How many members come before each word."""
        counts = np.bitwise_count(self.words)
        return counts.cumsum(dtype="i8") - counts

    @cached_property
    def derived(self) -> MutableMapping[Any, Any]:
        """A cache, local to this process, of values that callers compute from the set."""
        return zict.LRU(_MOST_DERIVED, {})

    def rank(self, row: int) -> int:
        """How many members are less than ``row``."""
        word, bit = divmod(row, 64)
        below = int(self.words[word]) & ((1 << bit) - 1)
        return int(self.before[word]) + below.bit_count()

    def between(self, start: int, stop: int) -> np.ndarray:
        """The members in ``range(start, stop)``, counted from ``start``."""
        words = self.words[start // 64 : stop // 64 + 1].astype("<u8")
        bits = np.unpackbits(words.view("u1"), bitorder="little").view(bool)
        return np.flatnonzero(bits[start % 64 :][: stop - start])

    def locate(
        self, start: int, stop: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find which of ``rows``, counted from ``start``, are members below ``stop``.

        Returns those rows, and the index of each in ``between(start, stop)``.
        """
        members = self.between(start, stop)
        places = members.searchsorted(rows)
        found = np.append(members, -1)[places] == rows
        return rows[found], places[found]


class _Listed(RowSet):
    """A set stored as its sorted members. The bitmap is made only on demand."""

    def __init__(self, members: np.ndarray, total: int) -> None:
        self.members, self.total = members, total

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listed, (self.members, self.total)

    @property
    def nbytes(self) -> int:
        return self.members.nbytes

    @cached_property
    def words(self) -> np.ndarray:  # type: ignore[override]
        bits = np.zeros(self.total // 64 * 64 + 64, bool)
        bits[self.members] = True
        return np.packbits(bits, bitorder="little").view("<u8").astype("u8", copy=False)

    def rank(self, row: int) -> int:
        return int(self.members.searchsorted(self.members.dtype.type(row)))

    def between(self, start: int, stop: int) -> np.ndarray:
        return self.members[self.rank(start) : self.rank(stop)].astype("i8") - start


class _Spliced(RowSet):
    """See `RowSet.spliced`. `between` and `locate` take ranges inside one span only."""

    def __init__(self, parts: Sequence[tuple[Span, RowSet | None]], total: int) -> None:
        self.parts, self.total = parts, total
        self.starts = [start for (start, _), _ in parts]
        counts = (_count(members, *span) for span, members in parts)
        self.earlier = list(itertools.accumulate(counts, initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spliced, (self.parts, self.total)

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in {rows for _, rows in self.parts} if rows)

    @cached_property
    def words(self) -> np.ndarray:  # type: ignore[override]
        words = np.zeros(self.total // 64 + 1, "u8")
        for (start, stop), members in self.parts:
            where = slice(start // 64, stop // 64 + 1)
            part = ~np.zeros_like(words[where])
            if members is not None:
                part &= members.words[where]
            part[0] &= np.uint64(2**64 - (1 << start % 64))
            part[-1] &= np.uint64((1 << stop % 64) - 1)
            words[where] |= part
        return words

    def _part(self, row: int) -> int:
        return bisect.bisect(self.starts, row) - 1

    def rank(self, row: int) -> int:
        if (n := self._part(row)) < 0:
            return 0
        (start, stop), members = self.parts[n]
        return self.earlier[n] + _count(members, start, min(row, stop))

    def between(self, start: int, stop: int) -> np.ndarray:
        members = self.parts[self._part(start)][1]
        return members.between(start, stop) if members else np.arange(stop - start)

    def locate(
        self, start: int, stop: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        members = self.parts[self._part(start)][1]
        return members.locate(start, stop, rows) if members else (rows, rows)


def _count(members: RowSet | None, start: int, stop: int) -> int:
    return members.rank(stop) - members.rank(start) if members else stop - start
