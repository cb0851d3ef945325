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

#: The rows in a slice.
LANES = 4
#: The rows that are sorted together. Their results stay in the first levels of the cache.
WINDOW = 1024
#: The offsets in a slice's header, in bytes, of its targets and of its factors.
TARGETS = 2
FACTORS = 2 + 4 * LANES
#: Added to a slice's kind if its targets are segments.
OF_SEGMENTS = 4


class Values(enum.IntEnum):
    """The ways in which a slice stores its values. Each gives every value back exactly."""

    #: All values of a row equal its factor, as in an unweighted graph or a random walk.
    BY_ROW = 0
    #: Each value is its row's factor times a 16-bit integer, as in a matrix of counts.
    COUNTS = 1
    #: Each value is stored in full.
    STORED = 2
    #: All values of a column are equal, as in PageRank. The panel has a factor per slot.
    BY_COLUMN = 3

    def header_bytes(self, itemsize: int) -> int:
        return FACTORS + LANES * itemsize * (self <= Values.COUNTS)

    def entry_bytes(self, itemsize: int, slot: int) -> int:
        """The bytes of four entries side by side, if a slot's number takes ``slot``."""
        size = {Values.COUNTS: 2, Values.STORED: itemsize}.get(self, 0)
        return LANES * (slot + size)


def kinds_for(is_float: bool) -> list[Values]:
    """The kinds of slice that a block may use. Only real floats are factored."""
    return list(Values) if is_float else [Values.STORED]
