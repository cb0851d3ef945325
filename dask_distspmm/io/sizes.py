"""Check the shape and the counts that a file claims, before memory is spent on them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

Shape = tuple[int, int]

#: The most rows or columns that a file may claim, and that ``shape=`` may give.
MOST_CLAIMED, MOST_GIVEN = 2**32, 2**40
#: The most entries that a file may claim. Even at 8 bytes each, they fill 128 TiB.
MOST_ENTRIES = 2**44
#: Any file may claim this many rows or entries: their row pointers take 128 MiB.
FREELY_CLAIMED = 2**25
#: Beyond that, the most rows for each entry, and the most entries for each byte on disk.
ROWS_PER_ENTRY, ENTRIES_PER_BYTE = 64, 1024


def given_shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        raise TypeError(f"shape must be two integers, not {shape!r}") from None
    if min(rows, columns) < 0 or max(rows, columns) > MOST_GIVEN:
        raise ValueError(f"shape must be from 0 to 2**40 each way, not {shape!r}")
    return rows, columns


def settled_shape(
    source: object, claimed: Any, given: Shape | None, cure: str = ""
) -> Shape:
    """The shape that a file claims, if it is credible and agrees with the user's."""
    sides = np.asarray(claimed, object).tolist()
    if np.shape(sides) != (2,) or not all(
        isinstance(n, int | float | np.integer) and 0 <= n < math.inf for n in sides
    ):
        raise ValueError(
            f"{source} doesn't hold a matrix: its shape is {str(claimed)[:60]}"
        )
    rows, columns = map(int, sides)
    if given not in (None, (rows, columns)):
        raise ValueError(f"{source} has shape {rows, columns}, but shape= is {given}")
    if given is None and max(rows, columns) > MOST_CLAIMED:
        raise ValueError(
            f"{source} claims {rows:,} rows and {columns:,} columns, over the limit of "
            f"{MOST_CLAIMED:,} (2**32) each way: {cure}if that is right, confirm it "
            "with shape="
        )
    return rows, columns


def check_rows(source: object, rows: int, entries: int, cure: str = "") -> None:
    """Refuse a huge number of rows with few entries, since even empty rows cost memory."""
    if rows > max(FREELY_CLAIMED, ROWS_PER_ENTRY * entries):
        raise ValueError(
            f"{source} has {rows:,} rows for at most {entries:,} entries, over the limit "
            f"of {FREELY_CLAIMED:,} rows or {ROWS_PER_ENTRY} for each entry: {cure}if "
            "that many are meant, confirm it with shape="
        )


def check_entries(source: object, entries: int, size: float) -> None:
    """Refuse more entries than ``size`` bytes could hold.

    HDF5 and zarr let a file declare arrays that it never wrote.
    """
    if entries > min(max(FREELY_CLAIMED, ENTRIES_PER_BYTE * size), MOST_ENTRIES):
        raise ValueError(
            f"{source} claims {entries:,} entries, over the limit of {MOST_ENTRIES:,} "
            f"(2**44) or {ENTRIES_PER_BYTE:,} for each of its bytes: is it truncated?"
        )
