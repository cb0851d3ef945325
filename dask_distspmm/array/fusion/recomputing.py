"""Notice a loop that computes an ever longer chain from its start, again and again."""

from __future__ import annotations

import warnings
from collections.abc import Set

#: So many computations in a row, each with all products of the last and more, are a loop.
_STREAK = 8


class _Last:
    #: The names of the products that were computed, and how often they have grown.
    products: Set[str] = frozenset()
    streak = 0


def note(products: Set[str]) -> None:
    """Of one call of `compute`. Computing the same again, or a part, changes nothing."""
    if products <= _Last.products:
        return
    _Last.streak = _Last.streak + 1 if products > _Last.products else 1
    _Last.products = products
    if _Last.streak == _STREAK:
        warnings.warn(
            f"compute() has run an ever longer chain of products {_STREAK} times, each "
            "time from its start, so this loop's time grows with the square of its steps. "
            "Keep what has been computed, with x = x.persist() before each compute(); or "
            "write the loop as a function for dsp.spmd, where it can decide when to stop",
            RuntimeWarning,
            stacklevel=6,
        )
