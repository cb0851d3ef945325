"""Split each worker's time by what it was doing, from intervals that may overlap.

A moment counts once, for the first of `Times`' fields that applies. So a transfer counts
only where the multiplying doesn't hide it:

>>> intervals = [(0, MULTIPLYING, 1, 3), (0, EXCHANGING, 2, 4), (0, WAITING, 0, 1)]
>>> split(np.array(intervals, float), workers=1, start=0, stop=5).tolist()
[[0.0, 2.0, 0.0, 1.0, 1.0, 0.0, 1.0]]
"""

from __future__ import annotations

import numpy as np

from dask_distspmm.runtime.records import (
    COMPILING,
    EXCHANGING,
    IDLE,
    MULTIPLYING,
    OTHER,
    PREPARING,
    WAITING,
)

#: The steps of each kind. Any other step prepares.
_STEPS = {
    COMPILING: ["compile"],
    MULTIPLYING: ["local", "accumulate", "multiply", "partial", "sum"],
    EXCHANGING: ["pack", "relay", "widen", "transfer", "fetch", "reduce", "add"],
    WAITING: ["wait"],
    OTHER: ["queue"],
}
#: Those of preparing that work on B and not on A.
TILES = frozenset(["tile", "gather", "place"])
#: Those that make or carry messages, on other threads than the task's.
MESSAGES = frozenset(["pack", "relay", "widen", "partial", "reduce", "add", "transfer"])
_KINDS = {step: kind for kind, steps in _STEPS.items() for step in steps}


def kind_of(step: str) -> int:
    return _KINDS.get(step, PREPARING)


def split(intervals: np.ndarray, workers: int, start: float, stop: float) -> np.ndarray:
    """Seconds by worker and kind, from rows of ``(worker, kind, start, stop)``."""
    length = stop - start
    worker, kind = intervals[:, :2].T.astype(int)
    # With the workers end to end on one axis, a running maximum finds all overlaps.
    lows, highs = (intervals[:, 2:].T - start).clip(0, length) + worker * length
    order = lows.argsort()
    covered = np.zeros((workers, IDLE + 1))
    for most in range(IDLE):
        chosen = order[kind[order] <= most]
        reach = np.maximum.accumulate(np.append(0, highs[chosen]))
        new = (reach[1:] - np.maximum(reach[:-1], lows[chosen])).clip(0)
        covered[:, most + 1] = np.bincount(worker[chosen], new, workers)
    return filled(np.diff(covered).clip(0), length)


def filled(seconds: np.ndarray, length: float) -> np.ndarray:
    """With the idle rest of ``length``. Seconds that exceed it are scaled to fit."""
    totals = seconds.sum(1, keepdims=True)
    scale = np.divide(length, totals, np.ones_like(totals), where=totals > length)
    return np.hstack([seconds * scale, (length - totals).clip(0)])
