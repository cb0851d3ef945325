"""One rank's steps in a search for shortest paths.

A rank has the edges out of its own vertices, which begin at ``top``. ``best`` and
``parents`` have an item for every vertex of the graph. For another rank's vertex, ``best``
is the least distance that this rank has offered it.

An *offer* is a row of three floats: a vertex, a parent for it, and the distance by that
parent. The *queue* is a binary heap, whose rows are a distance and a vertex.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_distspmm.kernels.cpu.variants import kernel


@register_jitable
def _push(queue: Any, at: int, distance: float, vertex: float) -> None:
    """Into the hole ``at``, or above it."""
    while at and distance < queue[(at - 1) >> 1, 0]:
        above = (at - 1) >> 1
        queue[at, 0], queue[at, 1] = queue[above, 0], queue[above, 1]
        at = above
    queue[at, 0], queue[at, 1] = distance, vertex


@register_jitable
def _pop(queue: Any, size: int) -> None:
    """So that ``size`` are left. The hole sinks to the bottom, which takes no branches."""
    at = 0
    while 2 * at + 1 < size:
        below = 2 * at + 1 + (queue[2 * at + 2, 0] < queue[2 * at + 1, 0])
        queue[at, 0], queue[at, 1] = queue[below, 0], queue[below, 1]
        at = below
    _push(queue, at, queue[size, 0], queue[size, 1])


@kernel(inputs=3)
def settle(
    indptr: Any,
    indices: Any,
    weights: Any,
    top: int,
    best: Any,
    parents: Any,
    inbox: Any,
    outbox: Any,
    queue: Any,
    size: int,
    budget: int,
) -> tuple[int, int]:
    """Take the offers in ``inbox``, then go on with Dijkstra for about ``budget`` edges.

    Without ``weights``, each edge is 1. Gives the queue's new size, and how many offers
    ``outbox`` has. Both need room for the budget and one more row of edges.
    """
    for n in range(len(inbox)):
        v, distance = np.intp(inbox[n, 0]), inbox[n, 2]
        if distance < best[v]:
            best[v], parents[v] = distance, inbox[n, 1]
            _push(queue, size, distance, v)
            size += 1
    sent, height, is_weighted = 0, np.uintp(len(indptr) - 1), len(weights) > 0
    while size and budget > 0:
        reached, u = queue[0, 0], np.intp(queue[0, 1])
        size -= 1
        _pop(queue, size)
        if reached > best[u]:  # it has been queued again since
            continue
        start, stop = np.uintp(indptr[u - top]), np.uintp(indptr[u - top + 1])
        budget -= int(np.intp(stop - start)) + 1
        for p in range(start, stop):
            head = np.uintp(indices[p])
            distance = reached + (weights[p] if is_weighted else 1.0)
            if distance < best[head]:
                best[head] = distance
                if np.uintp(indices[p] - top) < height:
                    parents[head] = u
                    _push(queue, size, distance, head)
                    size += 1
                else:
                    outbox[sent, 0], outbox[sent, 1], outbox[sent, 2] = (
                        head,
                        u,
                        distance,
                    )
                    sent += 1
    return size, sent


@kernel(inputs=2)
def reset(
    indptr: Any, indices: Any, top: int, best: Any, parents: Any, inbox: Any
) -> tuple[Any, Any]:
    """Forget the paths that use the edges in ``inbox``, whose rows are a head and a tail.

    Gives the vertices that it has reset, and their edges to other ranks, in that form.
    """
    edges = [(np.intp(inbox[n, 0]), np.intp(inbox[n, 1])) for n in range(len(inbox))]
    lost, leaving = [top][:0], edges[:0]
    while edges:
        v, u = edges.pop()
        if not 0 <= v - top < len(indptr) - 1:
            leaving.append((v, u))
        elif parents[v] == u:
            best[v], parents[v] = np.inf, -1
            lost.append(int(v))
            for p in range(indptr[v - top], indptr[v - top + 1]):
                edges.append((np.intp(indices[p]), v))
    outbox = np.empty((len(leaving), 2))
    for n, (v, u) in enumerate(leaving):
        outbox[n, 0], outbox[n, 1] = v, u
    return np.array(lost), outbox


@kernel(inputs=2)
def entries_in_columns(indices: Any, is_wanted: Any) -> Any:
    """The positions of the entries whose columns are wanted."""
    found = [0][:0]
    for p in range(len(indices)):
        if is_wanted[np.uintp(indices[p])]:
            found.append(p)
    return np.array(found)


@kernel(inputs=4)
def entries_at(indptr: Any, indices: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The positions of the entries at some places, and whether each place has any.

    Each row's columns are sorted, and may repeat.
    """
    found, is_stored = [0][:0], np.zeros(len(rows), np.bool_)
    for n in range(len(rows)):
        start, stop = indptr[rows[n]], indptr[rows[n] + 1]
        p = start + np.searchsorted(indices[start:stop], columns[n])
        while p < stop and indices[p] == columns[n]:
            found.append(p)
            is_stored[n], p = True, p + 1
    return np.array(found), is_stored


@kernel()
def by_owner(rows: Any, bounds: Any) -> tuple[Any, Any]:
    """Rows in the order of the ranks that own their first items; and where each begin."""
    owners, ends = np.empty(len(rows), np.intp), np.zeros(len(bounds) + 1, np.intp)
    for n in range(len(rows)):
        low, count = 0, len(bounds) - 1
        while count > 1:  # a search without branches
            half = count >> 1
            low, count = low + half * (bounds[low + half] <= rows[n, 0]), count - half
        owners[n] = low
        ends[low + 2] += 1
    ends, out = ends.cumsum(), np.empty_like(rows)
    for n in range(len(rows)):
        at = ends[owners[n] + 1]
        for k in range(rows.shape[1]):
            out[at, k] = rows[n, k]
        ends[owners[n] + 1] = at + 1
    return out, ends[:-1]
