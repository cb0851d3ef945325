"""A matrix's shape, from what its file claims and its user says."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, int]

#: The most rows or columns that a file is believed to have, and that a user is.
MOST_CLAIMED, MOST_GIVEN = 2**32, 2**40
MOST_ENTRIES = 2**44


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


def settled_shape(source: object, claimed: Sequence[int], given: Shape | None) -> Shape:
    """The shape that a file claims, if it is credible and agrees with the user's."""
    if np.shape(claimed) != (2,) or min(claimed) < 0:
        raise ValueError(f"{source} doesn't hold a matrix: its shape is {claimed}")
    rows, columns = map(int, claimed)
    if given not in (None, (rows, columns)):
        raise ValueError(f"{source} has shape {rows, columns}, but shape= is {given}")
    if given is None and max(rows, columns) > MOST_CLAIMED:
        raise ValueError(
            f"{source} claims {rows:,} rows and {columns:,} columns, over the limit of "
            f"{MOST_CLAIMED:,} (2**32) each way: if that is right, confirm it with shape="
        )
    return rows, columns


def spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
