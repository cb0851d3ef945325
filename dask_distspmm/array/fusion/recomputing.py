"""Warn of a user's loop that recomputes an ever longer chain from its start."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Set

#: The warning comes after this many computations in a row, each with all products of the
#: last one and more. A few in a row may just be someone exploring.
_STREAK = 8
_LIBRARIES = {"dask", "dask_distspmm", "distributed", "numpy", "xarray"}


class _Last:
    #: The names of the products last computed, and how often in a row that set has grown.
    products: Set[str] = frozenset()
    streak = 0


def note(products: Set[str]) -> None:
    """Note the products of one call of `compute`, and warn if the streak is long enough.

    Computing the same products again, or most of them, neither extends nor ends a streak.
    """
    is_most = len(_Last.products) <= 2 * len(products)
    if not products or (is_most and products <= _Last.products):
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
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """The ``stacklevel`` of the user's line, such as ``x.compute()`` or ``float(x)``."""
    level, frame = 1, sys._getframe(1)
    while (
        frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES
    ):
        level, frame = level + 1, frame.f_back
    return level
