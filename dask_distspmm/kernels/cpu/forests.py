"""Disjoint sets of vertices, by Rem's algorithm.

A *forest* has each vertex's parent, which is never a higher vertex. So a set's root is its
lowest vertex, and one pass upwards can number the sets.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_distspmm.kernels.cpu.variants import kernel


@register_jitable
def _join(forest: Any, a: Any, b: Any) -> None:
    """Climb from whichever has the higher parent, and splice it under the lower."""
    u, v = np.uintp(a), np.uintp(b)
    while forest[u] != forest[v]:
        above, other = forest[u], forest[v]
        u, v = (u, v) if above > other else (v, u)
        forest[u], higher = min(above, other), np.uintp(max(above, other))
        if higher == u:
            break
        u = higher


@kernel(inputs=3)
def join_rows(indptr: Any, indices: Any, rows: Any, top: int, forest: Any) -> None:
    """Join the ends of each edge in the rows that a mask selects. They begin at ``top``."""
    for i in range(len(rows)):
        if rows[i]:
            for p in range(np.uintp(indptr[i]), np.uintp(indptr[i + 1])):
                _join(forest, top + i, indices[p])


@kernel(inputs=2)
def join_pairs(tails: Any, heads: Any, forest: Any) -> None:
    for n in range(len(tails)):
        _join(forest, tails[n], heads[n])


@kernel(inputs=1)
def join_forests(other: Any, forest: Any) -> None:
    for v in range(len(other)):
        if other[v] != v:
            _join(forest, v, other[v])
        forest[v] = forest[np.uintp(forest[v])]


@kernel()
def number_sets(forest: Any) -> int:
    """In place, each vertex's set, counted in the order of the roots. Gives how many."""
    count = 0
    for v in range(len(forest)):
        parent = forest[v]
        forest[v] = count
        forest[v] = forest[np.uintp(parent)]
        count += parent == v
    return count


@kernel(inputs=2)
def forest_of(labels: Any, is_kept: Any) -> Any:
    """The reverse of `number_sets`, for the sets that are kept. Others fall apart."""
    forest, roots = np.empty_like(labels), np.empty(len(is_kept), labels.dtype)
    count = 0
    for v in range(len(labels)):
        label = labels[v]
        if label == count:
            roots[label], count = v, count + 1
        forest[v] = roots[label] if is_kept[label] else v
    return forest
