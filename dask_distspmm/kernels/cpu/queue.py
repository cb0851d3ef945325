"""A priority queue of vertices by distance, for Numba's functions.

Those up to a *horizon* are in a heap with four children to a node, and the others in an
unsorted *pile*. When the heap is empty, the nearest part of the pile moves there. So the
heap is small, and most entries that a shorter path has made stale never reach it.

``keys`` has the distances and ``items`` the vertices: the heap's in row 0, and the pile's
in row 1. Each needs `QUEUE_SLACK` places to spare.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

QUEUE_SLACK = 4
#: The horizon is the least of so many random distances in the pile.
_SAMPLES = 4
_U = np.uintp


@register_jitable(_nrt=False)
def push(keys: Any, items: Any, at: int, key: float, item: Any) -> None:
    """Into the heap's hole ``at``, or above it."""
    while at > 0 and key < keys[0, _U((at - 1) >> 2)]:
        up = (at - 1) >> 2
        keys[0, _U(at)], items[0, _U(at)] = keys[0, _U(up)], items[0, _U(up)]
        at = up
    keys[0, _U(at)], items[0, _U(at)] = key, item


@register_jitable(_nrt=False)
def pop(keys: Any, items: Any, size: int) -> None:
    """Drop the heap's first, so that ``size`` are left. No branch picks among children."""
    key, item, at = keys[0, _U(size)], items[0, _U(size)], 0
    keys[0, _U(size)] = keys[0, _U(size + 1)] = keys[0, _U(size + 2)] = np.inf
    while 4 * at + 1 < size and key > keys[0, _U(at)]:
        child = 4 * at + 1
        a, b = keys[0, _U(child)], keys[0, _U(child + 1)]
        c, d = keys[0, _U(child + 2)], keys[0, _U(child + 3)]
        left, right = int(b < a), 2 + int(d < c)
        child += left + ((right - left) & -int(min(c, d) < min(a, b)))
        keys[0, _U(at)], items[0, _U(at)] = (
            min(min(a, b), min(c, d)),
            items[0, _U(child)],
        )
        at = child
    push(keys, items, at, key, item)


@register_jitable(_nrt=False)
def refill(keys: Any, items: Any, piled: int, best: Any) -> tuple[int, int, float]:
    """For an empty heap. Gives its size, the pile's, and the horizon."""
    horizon, seed = np.inf, 1 + (piled + items[1, piled - 1]) % 2147483646
    for _ in range(_SAMPLES):
        seed = seed * 48271 % 2147483647
        horizon = min(horizon, keys[1, seed % piled])
    size = left = 0
    for n in range(piled):
        key, item = keys[1, _U(n)], items[1, _U(n)]
        is_fresh = key <= best[_U(item)]
        if key > horizon:
            keys[1, _U(left)], items[1, _U(left)] = key, item
            left += is_fresh
        elif is_fresh:
            push(keys, items, size, key, item)
            size += 1
    return size, left, horizon
