"""`Layout`: which rank of a loop owns which rows."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

#: Rows are rebalanced if some rank would have this many times an even share of the work.
_UNEVEN = 1.15


class Layout(NamedTuple):
    #: Each rank's first row, then the total. ``rows`` divides A and ``A @ X``;
    #: ``columns`` divides X and ``A.T @ Y``.
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def of(
        cls, tops: np.ndarray, width: int, ranks: int, costs: np.ndarray | None = None
    ) -> Layout:
        """Consecutive blocks for each rank, as `prepare` assigns them.

        ``tops`` has each block's first row, then the total. ``costs`` may give the
        cumulative cost at each of ``tops``: badly balanced ranks then get about equal
        costs instead.

        >>> Layout.of(np.array([0, 3, 10]), width=6, ranks=2)
        Layout(rows=(0, 3, 10), columns=(0, 3, 6))
        """
        blocks = len(tops) - 1
        rows = tops[[-(-rank * blocks // ranks) for rank in range(ranks + 1)]].tolist()
        if costs is not None:
            even = costs[-1] / ranks
            if np.diff(np.interp(rows, tops, costs)).max() > _UNEVEN * even:
                inner = np.interp(even * np.arange(1, ranks), costs, tops)
                rows[1:-1] = inner.round().astype(int).tolist()
        columns = [width * rank // ranks for rank in range(ranks + 1)]
        return cls(tuple(rows), tuple(rows if rows[-1] == width else columns))

    @property
    def ranks(self) -> int:
        return len(self.rows) - 1

    @property
    def skew(self) -> float:
        """The most rows on a rank, over the mean."""
        most = max(b - a for a, b in itertools.pairwise(self.rows))
        return most * self.ranks / (self.rows[-1] or 1)

    def unequal(self) -> Layout:
        """With unequal shares: if all are equal, rank 0 takes a row from rank 1."""

        def shifted(bounds: tuple[int, ...]) -> tuple[int, ...]:
            if len(bounds) < 3 or not bounds[-1] or np.ptp(np.diff(bounds)):
                return bounds
            return (0, bounds[1] + 1, *bounds[2:])

        return Layout(*map(shifted, self))
