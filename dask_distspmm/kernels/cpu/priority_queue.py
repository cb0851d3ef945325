"""The priority queue of `paths`: vertices by distance, for Numba's functions.

Vertices up to a distance called the *horizon* are in a 4-ary heap, and the others in an
unsorted *pile*. When the heap is empty, the nearest part of the pile moves into it. So
the heap is small, and most entries that a shorter path has made stale never reach it.

``keys`` has the distances and ``items`` the vertices: the heap's in row 0, and the pile's
in row 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

#: The spare places that ``keys`` and ``items`` need, since `pop` writes past the heap's
#: end.
QUEUE_SLACK = 4
#: The horizon is the least of this many random distances in the pile, so that a refill
#: moves about a fifth of the pile.
_SAMPLES = 4
#: Indices are cast to unsigned, or Numba would test each for being negative.
_U = np.uintp


@register_jitable(_nrt=False)
def push(keys: Any, items: Any, at: int, key: float, item: Any) -> None:
    """Put an item in the heap's vacant place ``at``, and sift it up."""
    while at > 0 and key < keys[0, _U((at - 1) >> 2)]:
        up = (at - 1) >> 2
        keys[0, _U(at)], items[0, _U(at)] = keys[0, _U(up)], items[0, _U(up)]
        at = up
    keys[0, _U(at)], items[0, _U(at)] = key, item


@register_jitable(_nrt=False)
def pop(keys: Any, items: Any, size: int) -> None:
    """Remove the heap's top, leaving ``size`` items. No branch picks among children."""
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
    """Move the nearest part of the pile into the empty heap, and drop stale entries.

    Returns the sizes of the heap and the pile, and the new horizon.
    """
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
