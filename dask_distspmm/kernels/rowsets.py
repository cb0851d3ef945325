"""Sets of B's row numbers: as bits, or as a list where bits would outweigh the nonzeros."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import index_dtype

Span = tuple[int, int]

#: Up to so many rows, or so many for each nonzero, a bit for each is no burden.
_FEW_ROWS, _ROWS_PER_NONZERO = 1 << 24, 256


def is_thin(total: int, nnz: float) -> bool:
    """Whether so few nonzeros meet so many rows that nothing may be kept for each row."""
    return total > max(_FEW_ROWS, _ROWS_PER_NONZERO * nnz)


class RowSet:
    """One bit for every row of B, which is what the kernels read."""

    def __init__(self, words: np.ndarray) -> None:
        self.words = words

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSet, (self.words,)

    @staticmethod
    def of(members: np.ndarray, total: int) -> RowSet:
        """Of some ascending numbers, in the form that takes fewer bytes."""
        listed = _Listed(members.astype(index_dtype(total)), total)
        return listed if listed.nbytes < total // 8 else RowSet(listed.words)

    @staticmethod
    def used_by(blocks: Sequence[tuple[Block, int]], total: int) -> RowSet:
        """The columns of some blocks, each given with its first, found by sorting."""
        columns = [block.to_host().indices.astype("i8") + at for block, at in blocks]
        return RowSet.of(np.unique(np.concatenate(columns)), total)

    @staticmethod
    def spliced(parts: Sequence[tuple[Span, RowSet | None]], total: int) -> RowSet:
        """In each ascending span, the members of the set given with it; all for None."""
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
    def derived(self) -> dict[Any, Any]:
        """What its users have worked out from it, for as long as it lives here."""
        return {}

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
        """Those of ``rows`` that `between` gives too, and their places among those."""
        members = self.between(start, stop)
        places = members.searchsorted(rows)
        found = np.append(members, -1)[places] == rows
        return rows[found], places[found]


class _Listed(RowSet):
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
    """Asked only about ranges that lie inside one of its spans."""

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
