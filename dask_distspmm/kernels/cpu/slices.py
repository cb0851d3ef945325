"""How the rows of a panel are stored: four side by side, in one stream of bytes.

A row of more than `SEGMENT` nonzeros is first cut into segments, each of which then counts
as a row. The rows of each window are sorted by length, so that the processor predicts where
they end, and every four make a *slice*::

    length  kind  4 targets  (4 factors)    4 slots (4 values)    4 slots (4 values)  ...
    '--------------- header -----------'    '-- first entries -'  '- second entries -'

A target is the number of a row of C, or of a segment. A slot is the number of a row in the
panel's copy of B. Rows that are shorter than their slice are padded with slot 0, which
holds zeros, so an absent entry still multiplies nothing. A slice that lacks rows repeats
its last.
"""

from __future__ import annotations

import enum

LANES = 4
#: Rows that are sorted together. Their results stay in the first levels of the cache.
WINDOW = 1024
#: Where the parts of a header start.
TARGETS, FACTORS = 2, 2 + 4 * LANES
#: Added to a slice's kind if its targets are segments.
OF_SEGMENTS = 4


class Values(enum.IntEnum):
    """The kinds of slice. Each gives back every value exactly."""

    #: All of a row's are its factor, as in an unweighted graph or a random walk on it.
    BY_ROW = 0
    #: Each is its row's factor times a 16-bit integer, as counts are.
    COUNTS = 1
    STORED = 2
    #: All of a column's are equal, as in PageRank. The panel has a factor for each slot.
    BY_COLUMN = 3

    def header_bytes(self, itemsize: int) -> int:
        return FACTORS + LANES * itemsize * (self <= Values.COUNTS)

    def entry_bytes(self, itemsize: int, slot: int) -> int:
        """For one entry of each row, if the number of a slot takes ``slot`` bytes."""
        size = {Values.COUNTS: 2, Values.STORED: itemsize}.get(self, 0)
        return LANES * (slot + size)


def kinds_for(is_float: bool) -> list[Values]:
    return list(Values) if is_float else [Values.STORED]
