"""One rank's steps in a search for shortest paths.

A rank has the edges out of its own vertices, which begin at ``top``. ``best`` and
``parents`` have an item for every vertex of the graph. For another rank's vertex, ``best``
is the least distance that this rank has offered it.

An *offer* is a row of three floats: a vertex, a parent for it, and the distance by that
parent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.intrinsics import prefetch_item
from dask_distspmm.kernels.cpu.queue import pop, push, refill
from dask_distspmm.kernels.cpu.variants import kernel

#: So many vertices leave the queue together, so that their edges can be prefetched.
_BATCH = 32
#: Settling a vertex takes about as long as following so many edges.
_VERTEX_COST = 8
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
    """Take the offers in ``inbox``, then go on with Dijkstra for about ``budget`` edges.

    Without ``weights``, each edge is 1. The `queue` and ``outbox`` need room for the budget
    and one more row of edges. ``state`` is four floats, which are zeros at first.

    Gives how many offers it has made, how many vertices are queued, how many it has
    settled, and how many that were settled before have been undercut.
    """
    size, piled, horizon, farthest = int(state[0]), int(state[1]), state[2], state[3]
    sent = settled = undercut = 0
    height, is_weighted = _U(len(indptr) - 1), len(weights) > 0
    reached, tails = np.empty(_BATCH), np.empty(_BATCH, np.intp)

    def improve(v: Any, parent: Any, distance: float) -> None:
        nonlocal size, piled, undercut
        undercut += best[v] < farthest
        best[v], parents[v] = distance, parent
        if distance > horizon:
            keys[1, _U(piled)], items[1, _U(piled)] = distance, v
            piled += 1
        else:
            push(keys, items, size, distance, v)
            size += 1

    for n in range(len(inbox)):
        prefetch_item(best, int(inbox[min(n + _BATCH, len(inbox) - 1), 0]))
        if inbox[n, 2] < best[_U(inbox[n, 0])]:
            improve(_U(inbox[n, 0]), inbox[n, 1], inbox[n, 2])
    while budget > 0 and size + piled:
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
            if budget <= 0:
                push(keys, items, size, so_far, _U(u))
                size += 1
                continue
            start, stop = indptr[_U(u - top)], indptr[_U(u - top + 1)]
            budget, settled = budget - (stop - start + _VERTEX_COST), settled + 1
            farthest = max(farthest, so_far)
            for p in range(_U(start), _U(stop)):
                v, distance = (
                    _U(indices[p]),
                    so_far + (weights[p] if is_weighted else 1),
                )
                if distance < best[v]:
                    if _U(indices[p] - top) < height:
                        improve(v, u, distance)
                    else:
                        outbox[sent, 0], outbox[sent, 1] = v, u
                        outbox[sent, 2] = best[v] = distance
                        sent += 1
    state[0], state[1], state[2], state[3] = size, piled, horizon, farthest
    return sent, size + piled, settled, undercut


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
        if is_wanted[_U(indices[p])]:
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
