"""Union-find on vertices, for `csgraph.connected_components`.

A *forest* is an array of each vertex's parent, which is never a higher vertex. So a set's
root is its lowest vertex, and one ascending pass can number the sets.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_distspmm.kernels.cpu.intrinsics import prefetch_item
from dask_distspmm.kernels.cpu.numba_jit import kernel

#: How many edges ahead `join_rows` prefetches a vertex's parent.
_AHEAD = 24
#: Indices are cast to unsigned, or Numba would test each for being negative.
_U = np.uintp


@register_jitable(_nrt=False)
def _root(forest: Any, v: Any) -> Any:
    """Find the root of ``v``, with path halving. The first two steps take no branch."""
    v = forest[_U(forest[_U(v)])]
    while forest[_U(v)] != v:
        forest[_U(v)] = above = forest[_U(forest[_U(v)])]
        v = above
    return v


@register_jitable(_nrt=False)
def _join(forest: Any, root: Any, v: Any) -> Any:
    """Merge the set of ``v`` with that of ``root``, and return the merged set's root."""
    other = _root(forest, v)
    forest[_U(max(root, other))] = forest[_U(v)] = lower = min(root, other)
    return lower


@kernel(inputs=3)
def join_rows(indptr: Any, indices: Any, rows: Any, top: int, forest: Any) -> None:
    """Merge the ends of each edge in the rows that the mask ``rows`` selects.

    Row 0 is vertex ``top``.
    """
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
    """Merge the ends of each edge ``(tails[n], heads[n])``."""
    for n in range(len(tails)):
        _join(forest, _root(forest, tails[n]), heads[n])


@kernel(inputs=1)
def join_forests(other: Any, forest: Any) -> None:
    """Merge into ``forest`` every set of ``other``."""
    for v in range(len(other)):
        ours, theirs = forest[_U(forest[v])], forest[_U(other[v])]
        # One of these usually holds. A sum tests all three with a single branch.
        if (ours == v) + (other[v] == v) + (ours == theirs):
            forest[v] = min(ours, theirs)
        else:
            _join(forest, _root(forest, theirs), v)


@kernel()
def number_sets(forest: Any) -> int:
    """Label each vertex with its set, in place, and return the number of sets.

    Sets are numbered in the order of their roots.
    """
    count = 0
    for v in range(len(forest)):
        parent = forest[v]
        forest[v] = count
        forest[v] = forest[_U(parent)]
        count += parent == v
    return count


@kernel(inputs=2)
def forest_of(labels: Any, is_kept: Any) -> Any:
    """Invert `number_sets`. A set that is not kept falls apart into single vertices."""
    forest, roots = np.empty_like(labels), np.empty(len(is_kept), labels.dtype)
    count = 0
    for v in range(len(labels)):
        label = labels[v]
        if label == count:
            roots[label], count = v, count + 1
        forest[v] = roots[label] if is_kept[label] else v
    return forest
