"""One rank's steps in a distributed Dijkstra search, for `csgraph.shortest_path`.

A rank holds the edges out of its own vertices, the first of which is ``top``. ``best``
(distances) and ``parents`` have an item for every vertex of the graph. For another rank's
vertex, ``best`` is the least distance that this rank has offered it.

An *offer* is a row of three floats: a vertex, a parent for it, and its distance by way of
that parent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.intrinsics import prefetch_item
from dask_distspmm.kernels.cpu.numba_jit import kernel
from dask_distspmm.kernels.cpu.priority_queue import pop, push, refill

#: This many vertices leave the queue together, so that their edges can be prefetched. A
#: costlier vertex goes back in if a nearer one has been queued meanwhile.
_BATCH = 32
#: Settling a vertex takes about as long as following this many edges.
VERTEX_COST = 8
#: Indices are cast to unsigned, or Numba would test each for being negative.
_U = np.uintp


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
    keys: Any,
    items: Any,
    state: Any,
    budget: int,
) -> tuple[int, int, int, int]:
    """Take the offers in ``inbox``, then continue Dijkstra for a ``budget`` of edges.

    If ``weights`` is empty, each edge weighs 1. The queue (``keys`` and ``items``) and
    ``outbox`` need room for the budget. ``state`` is four floats that carry over between
    calls, and start as zeros.

    Returns the number of offers put in ``outbox``, the number of vertices queued, the
    budget spent, and the earlier work that was wasted on vertices whose distance has now
    improved.
    """
    size, piled, horizon, farthest = int(state[0]), int(state[1]), state[2], state[3]
    sent = spent = wasted = 0
    height, is_weighted, goes_on = len(indptr) - 1, len(weights) > 0, True
    reached, tails = np.empty(_BATCH), np.empty(_BATCH, np.intp)

    def cost(v: Any) -> Any:
        return indptr[_U(v - top + 1)] - indptr[_U(v - top)] + VERTEX_COST

    def improve(v: int, parent: Any, distance: float) -> None:
        nonlocal size, piled, wasted
        if best[_U(v)] <= farthest:
            wasted += cost(v)
        best[_U(v)], parents[_U(v)] = distance, parent
        if distance > horizon:
            keys[1, _U(piled)], items[1, _U(piled)] = distance, v
            piled += 1
        else:
            push(keys, items, size, distance, v)
            size += 1

    if size + piled > 2 * height:  # then most entries are stale: let `refill` drop them
        for n in range(size):
            keys[1, piled + n], items[1, piled + n] = keys[0, n], items[0, n]
        size, piled, horizon = 0, piled + size, -1.0
    for n in range(len(inbox)):
        prefetch_item(best, int(inbox[min(n + _BATCH, len(inbox) - 1), 0]))
        if inbox[n, 2] < best[_U(inbox[n, 0])]:
            improve(int(inbox[n, 0]), inbox[n, 1], inbox[n, 2])
    while goes_on and size + piled:
        if not size:
            size, piled, horizon = refill(keys, items, piled, best)
        count = min(_BATCH, size, 1 + (size + piled) // 16)
        for n in range(count):
            reached[n], tails[n] = keys[0, 0], items[0, 0]
            size -= 1
            pop(keys, items, size)
            prefetch_item(indptr, tails[n] - top)
            prefetch_item(best, tails[n])
        for n in range(count):
            prefetch_item(indices, indptr[_U(tails[n] - top)])
            prefetch_item(weights, indptr[_U(tails[n] - top)] * is_weighted)
        for n in range(count):
            u, so_far = tails[n], reached[n]
            if so_far > best[_U(u)]:  # it has been queued again since
                continue
            is_overtaken = cost(u) > _BATCH and size > 0 and keys[0, 0] < so_far
            goes_on = goes_on and (is_overtaken or spent + cost(u) <= budget)
            if is_overtaken or not goes_on:
                push(keys, items, size, so_far, u)
                size += 1
                continue
            spent, farthest = spent + cost(u), max(farthest, so_far)
            for p in range(_U(indptr[_U(u - top)]), _U(indptr[_U(u - top + 1)])):
                v, distance = indices[p], so_far + (weights[p] if is_weighted else 1)
                if distance < best[_U(v)]:
                    if _U(v - top) < _U(height):
                        improve(v, u, distance)
                    else:
                        outbox[sent, 0], outbox[sent, 1] = v, u
                        outbox[sent, 2] = best[_U(v)] = distance
                        sent += 1
    state[0], state[1], state[2], state[3] = size, piled, horizon, farthest
    return sent, size + piled, spent, wasted


@kernel(inputs=2)
def reset(
    indptr: Any,
    indices: Any,
    top: int,
    best: Any,
    parents: Any,
    inbox: Any,
    outbox: Any,
    lost: Any,
    done: int,
    count: int,
    budget: int,
) -> tuple[int, int, int, int]:
    """Forget every path that uses an edge of an offer in ``inbox``.

    A vertex is *lost* if the edge from its parent is such an edge, or if its parent is
    lost. ``lost`` lists the ``count`` vertices that have been reset so far. The edges out
    of the first ``done`` of them have been followed, or put in an ``outbox``.

    Returns the new ``done`` and ``count``, the number of rows put in ``outbox``, and the
    budget spent. The ``budget`` must cover the edges of any one vertex.
    """
    sent = spent = 0

    def forget(v: int, u: Any) -> None:
        nonlocal count
        if parents[v] == u:
            best[v], parents[v], lost[count] = np.inf, -1, v
            count += 1

    for n in range(len(inbox)):
        forget(int(inbox[n, 0]), inbox[n, 1])
    while done < count:
        u = lost[done]
        start, stop = indptr[u - top], indptr[u - top + 1]
        if spent + stop - start + VERTEX_COST > budget:
            break
        done, spent = done + 1, spent + stop - start + VERTEX_COST
        for p in range(start, stop):
            if 0 <= indices[p] - top < len(lost):
                forget(indices[p], u)
            else:
                outbox[sent, 0], outbox[sent, 1] = indices[p], u
                sent += 1
    return done, count, sent, spent


@kernel(inputs=3)
def reach_lost(
    indptr: Any,
    indices: Any,
    weights: Any,
    top: int,
    best: Any,
    parents: Any,
    is_lost: Any,
) -> None:
    """Give each lost vertex its best distance over one edge from a vertex not lost."""
    row = 0
    for p in range(len(indices)):
        if is_lost[_U(indices[p])]:
            while indptr[_U(row + 1)] <= p:
                row += 1
            u, v = top + row, _U(indices[p])
            distance = best[_U(u)] + (weights[p] if len(weights) else 1)
            if not is_lost[_U(u)] and distance < best[v]:
                best[v], parents[v] = distance, u


@kernel(inputs=4)
def entries_at(indptr: Any, indices: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """Find the entries at the coordinates ``(rows[n], columns[n])``.

    Returns their positions in ``indices``, and for each coordinate whether it has an
    entry. Each row's columns must be sorted, and may repeat.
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
    """Sort ``rows`` by the rank that owns the vertex in their first column.

    Returns the sorted rows, and the offsets at which each rank's rows begin and end.
    """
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
