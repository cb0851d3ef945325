"""A matrix's shape, from what its file claims and its user says, and where to cut it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.creation import block_count
from dask_distspmm.plan.statistics import balanced_lengths
from dask_distspmm.run.cluster.survey import survey

Shape = tuple[int, int]
#: Some row boundaries, from 0 to the number of rows, and the entries above each.
Profile = tuple[np.ndarray, np.ndarray]

#: The most rows or columns that a file is believed to have, and that a user is.
MOST_CLAIMED, MOST_GIVEN = 2**32, 2**40
MOST_ENTRIES = 2**44
#: An empty row costs memory too.
TALLEST_BLOCK = 1 << 24
_LEAST_NONZEROS = 1 << 16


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


def check_chunks(chunks: Any) -> None:
    is_count = isinstance(chunks, int | np.integer) and (chunks > 0 or chunks == -1)
    if not is_count and not isinstance(chunks, str):
        raise ValueError(
            "chunks must be 'auto', a size such as '32MiB', or a number of rows "
            f"(-1 for all), not {chunks!r}"
        )


def block_lengths(
    profile: Profile, itemsize: int, chunks: str | int
) -> tuple[int, ...]:
    """As `from_scipy` would cut a matrix with this profile."""
    height, nnz = int(profile[0][-1]), int(profile[1][-1])
    if not isinstance(chunks, str):
        return _at_most((height,), height if chunks == -1 else int(chunks))
    parts = block_count(height, nnz, itemsize, survey(), chunks)
    if chunks == "auto":
        parts = min(parts, max(1, (nnz + height) // _LEAST_NONZEROS))
    return _at_most(balanced_lengths(*profile, parts), TALLEST_BLOCK)


def _at_most(lengths: Sequence[int], most: int) -> tuple[int, ...]:
    return tuple(
        min(most, length - start)
        for length in lengths
        for start in range(0, length, max(most, 1))
    ) or (0,)


def spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
