"""`Arrangement`: which entries of its dense arrays each rank of a loop works on.

Usually a rank has consecutive rows, and all columns. The user never sees the arrays
inside a chain, so a chain may use two other arrangements. Each amounts to multiplying by
another matrix:

- In **another order**, ``P A P.T`` multiplies ``P X``.
- With **copies** of A, ``diag(A, A)`` multiplies X's left half stacked on its right half.
  Each copy lies on its own group of nodes, so no row crosses between the groups.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_distspmm.plan.cuts import spans
from dask_distspmm.plan.layout import Layout

Bounds = tuple[int, ...]


class Arrangement(NamedTuple):
    #: For each rank, the copy of A that it works on. Idle ranks join the last, with no
    #: rows.
    groups: tuple[int, ...]
    #: For each array length: each rank's first row in the stacked copies, then the total.
    bounds: Mapping[int, Bounds]
    #: Arrays of this width have their columns divided among the groups. Others are
    #: copied.
    width: int = 0
    #: Arrays of this length are permuted, and `rows` gives positions in the new order.
    renumbered: int = 0

    @classmethod
    def stacked(
        cls, groups: Sequence[Mapping[int, Bounds]], ranks: int, width: int = 0
    ) -> Arrangement:
        """Stack the row bounds of several groups. Ranks beyond the last group are idle.

        >>> Arrangement.stacked([{5: (0, 2, 5)}, {5: (0, 5)}], ranks=4, width=16)
        Arrangement(groups=(0, 0, 1, 1), bounds={5: (0, 2, 5, 10, 10)}, width=16, ...)
        """
        numbers, bounds = [], {length: [0] for length in groups[0]}
        for n, group in enumerate(groups):
            for length, own in group.items():
                bounds[length] += (n * length + row for row in own[1:])
            numbers += [n] * (len(own) - 1)
        idle = ranks - len(numbers)
        return cls(
            (*numbers, *numbers[-1:] * idle),
            {length: (*rows, *rows[-1:] * idle) for length, rows in bounds.items()},
            width * (len(groups) > 1),
        )

    @property
    def copies(self) -> int:
        return self.groups[-1] + 1

    def layout(self, shape: Sequence[float]) -> Layout:
        """The layout of ``diag(A, A, ...)``, for A of this shape."""
        return Layout(*(self.bounds[int(length)] for length in shape))

    def rows(self, rank: int, length: int) -> range:
        top, bounds = self.groups[rank] * length, self.bounds[length]
        return range(bounds[rank] - top, bounds[rank + 1] - top)

    def columns(self, rank: int, width: int) -> range:
        """A rank's columns. All groups get equally many, so the last may repeat some."""
        if width != self.width:
            return range(width)
        each = -(-width // self.copies)
        first = min(self.groups[rank] * each, width - each)
        return range(first, first + each)

    def own_columns(self, rank: int, width: int) -> range:
        """A rank's `columns`, without those that an earlier group also has."""
        group, held = self.groups[rank], self.columns(rank, width)
        return range(min(group * len(held), held.stop), held.stop)


class Chunking(NamedTuple):
    """The chunks of a vector or a matrix, as they enter or leave a loop."""

    chunks: tuple[tuple[int, ...], ...]
    #: The rank that holds each chunk, in row-major order.
    owners: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """The array's shape, in which a vector has one column."""
        return sum(self.chunks[0]), sum(self.chunks[1]) if self.chunks[1:] else 1

    def boxes(self) -> list[tuple[range, range]]:
        """Each chunk's rows and columns."""
        down, across = (
            itertools.starmap(range, spans(x)) for x in (*self.chunks, (1,))[:2]
        )
        return list(itertools.product(down, across))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def within(part: range, whole: range) -> slice:
    """The slice that selects ``part`` from an array that holds the range ``whole``."""
    return slice(part.start - whole.start, part.stop - whole.start)
