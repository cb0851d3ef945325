"""`Arrangement`: which entries of its dense arrays each rank of a loop works on.

Usually a rank has consecutive rows, and all columns. Nobody sees the rows inside a chain,
so it may also use one of two other arrangements, each of which is just another matrix:

- In **another order**, ``P A P.T`` multiplies ``P X``.
- With **copies** of A, ``diag(A, A)`` multiplies X's left half stacked on its right half.
  Each copy lies on its own group of nodes, so no row crosses between the groups.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_distspmm.plan.layout import Layout

Bounds = tuple[int, ...]


class Arrangement(NamedTuple):
    #: For each rank, the copy of A that it works on. An idle rank has no rows of the last.
    groups: tuple[int, ...]
    #: By an array's length: each rank's first row in the stack of copies, then the total.
    bounds: Mapping[int, Bounds]
    #: Arrays with so many columns are divided among the groups. Others are copied.
    width: int = 0
    #: Arrays of this length are in another order, whose positions `rows` then gives.
    renumbered: int = 0

    @classmethod
    def stacked(
        cls, groups: Sequence[Mapping[int, Bounds]], ranks: int, width: int = 0
    ) -> Arrangement:
        """From each group's own bounds. The ranks after the last group's are idle.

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
        """Of the stacked copies of a matrix."""
        return Layout(*(self.bounds[int(length)] for length in shape))

    def rows(self, rank: int, length: int) -> range:
        top, bounds = self.groups[rank] * length, self.bounds[length]
        return range(bounds[rank] - top, bounds[rank + 1] - top)

    def columns(self, rank: int, width: int) -> range:
        """All groups have equally many, so the last may repeat some of its neighbour's."""
        if width != self.width:
            return range(width)
        each = -(-width // self.copies)
        first = min(self.groups[rank] * each, width - each)
        return range(first, first + each)

    def own_columns(self, rank: int, width: int) -> range:
        """Those of its `columns` that no earlier group has."""
        group, held = self.groups[rank], self.columns(rank, width)
        return range(min(group * len(held), held.stop), held.stop)


class Chunking(NamedTuple):
    """The chunks of a vector or a matrix, as they enter or leave a loop."""

    chunks: tuple[tuple[int, ...], ...]
    #: The rank that has each, in row-major order.
    owners: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """A vector has one column."""
        return sum(self.chunks[0]), sum(self.chunks[1]) if self.chunks[1:] else 1

    def boxes(self) -> list[tuple[range, range]]:
        """Each chunk's rows and columns."""
        down, across = (
            itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(x)]))
            for x in (*self.chunks, (1,))[:2]
        )
        return list(itertools.product(down, across))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def within(part: range, whole: range) -> slice:
    """Where a part lies in an array that holds ``whole``."""
    return slice(part.start - whole.start, part.stop - whole.start)
