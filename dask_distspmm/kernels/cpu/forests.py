"""Disjoint sets of vertices, for union-find.

A *forest* has each vertex's parent, which is never a higher vertex. So a set's root is its
lowest vertex, and one pass upwards can number the sets.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_distspmm.kernels.cpu.intrinsics import prefetch_item
from dask_distspmm.kernels.cpu.variants import kernel

_AHEAD, _U = 24, np.uintp


@register_jitable(_nrt=False)
def _root(forest: Any, v: Any) -> Any:
    """It halves the path on its way. The first two steps take no branch."""
    v = forest[_U(forest[_U(v)])]
    while forest[_U(v)] != v:
        forest[_U(v)] = above = forest[_U(forest[_U(v)])]
        v = above
    return v


@register_jitable(_nrt=False)
def _join(forest: Any, root: Any, v: Any) -> Any:
    """Join v's set to that of a root. Gives the root of both."""
    other = _root(forest, v)
    forest[_U(max(root, other))] = forest[_U(v)] = lower = min(root, other)
    return lower


@kernel(inputs=3)
def join_rows(indptr: Any, indices: Any, rows: Any, top: int, forest: Any) -> None:
    """Join the ends of each edge in the rows that a mask selects. They begin at ``top``."""
    last = _U(len(indices) - 1)
    for i in range(len(rows)):
        if rows[i]:
            root = _root(forest, top + i)
            for p in range(_U(indptr[i]), _U(indptr[i + 1])):
                prefetch_item(forest, indices[min(p + _U(_AHEAD), last)])
                if forest[_U(indices[p])] != root:
                    root = _join(forest, root, indices[p])
            forest[top + i] = root


@kernel(inputs=2)
def join_pairs(tails: Any, heads: Any, forest: Any) -> None:
    for n in range(len(tails)):
        _join(forest, _root(forest, tails[n]), heads[n])


@kernel(inputs=1)
def join_forests(other: Any, forest: Any) -> None:
    for v in range(len(other)):
        ours, theirs = forest[_U(forest[v])], forest[_U(other[v])]
        if (
            (ours == v) + (other[v] == v) + (ours == theirs)
        ):  # mostly, so it is one branch
            forest[v] = min(ours, theirs)
        else:
            _join(forest, _root(forest, theirs), v)


@kernel()
def number_sets(forest: Any) -> int:
    """In place, each vertex's set, counted in the order of the roots. Gives how many."""
    count = 0
    for v in range(len(forest)):
        parent = forest[v]
        forest[v] = count
        forest[v] = forest[_U(parent)]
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
