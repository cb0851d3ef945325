"""Sums, means, variances, extremes and the diagonal, as dense Dask arrays.

Each block is reduced on its own worker to a partial result, a `Tally`. The tallies are
then merged in a tree of tasks.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array.blockwise import Form, check_sizes, map_chunks, refusal, tree
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.kernels.tallies import Extreme, Mean, Statistic, Sum, Tally, Variance
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import keep_freed_memory


def total(
    name: str,
    a: da.Array,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    split_every: Any = None,
    out: Any = None,
) -> da.Array:
    """``sum``, ``mean``, ``nansum`` or ``nanmean``, as ``name`` says."""
    kind = Sum if name.endswith("sum") else Mean
    statistic = kind(_dtype(name, a, dtype), _skips_nan(name, a))
    return _reduced(name, statistic, a, axis, keepdims, out)


def spread(
    name: str,
    a: da.Array,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    ddof: float = 0,
    split_every: Any = None,
    out: Any = None,
) -> da.Array:
    """``var``, ``std``, ``nanvar`` or ``nanstd``, as ``name`` says."""
    dtype, root = _dtype(name, a, dtype), name.endswith("std")
    statistic = Variance(dtype, _skips_nan(name, a), float(ddof), root)
    return _reduced(name, statistic, a, axis, keepdims, out)


def extreme(
    name: str,
    a: da.Array,
    axis: Any = None,
    keepdims: bool = False,
    split_every: Any = None,
    out: Any = None,
) -> da.Array:
    """``min``, ``max``, ``nanmin`` or ``nanmax``, as ``name`` says."""
    if a.dtype.kind == "c":
        raise TypeError(refusal(f"{name} of complex numbers"))
    which = name.removeprefix("nan") + "imum"
    if any(a.shape[n] == 0 for n in _axes(axis)):
        raise ValueError(f"an axis of length zero has no {which}")
    statistic = Extreme(a.dtype, _skips_nan(name, a), which)
    return _reduced(name, statistic, a, axis, keepdims, out)


def count_nonzero(a: da.Array, axis: Any = None, keepdims: bool = False) -> da.Array:
    return total("sum", a.astype(bool), axis, np.intp, keepdims)


def truth(
    name: str,
    a: da.Array,
    axis: Any = None,
    keepdims: bool = False,
    split_every: Any = None,
    out: Any = None,
) -> da.Array:
    """``any`` or ``all``, as ``name`` says."""
    counts = count_nonzero(a, axis, keepdims)
    if name == "all":
        check_sizes(a, _axes(axis))
    needed = np.prod([a.shape[n] for n in _axes(axis)]) if name == "all" else 1
    return dask_private.handle_out(out, counts >= int(needed))


def _dtype(name: str, a: da.Array, dtype: Any) -> np.dtype[Any]:
    return getattr(np, name)(np.ones(1, a.dtype), dtype=dtype).dtype


def _skips_nan(name: str, a: da.Array) -> bool:
    return name.startswith("nan") and a.dtype.kind in "fc"


def _axes(axis: Any) -> tuple[int, ...]:
    axes = np.lib.array_utils.normalize_axis_tuple((0, 1) if axis is None else axis, 2)
    if not axes:
        raise ValueError("axis must be 0, 1 or None, not ()")
    return tuple(sorted(axes))


def _reduced(
    step: str, statistic: Statistic, A: da.Array, axis: Any, keepdims: bool, out: Any
) -> da.Array:
    """Build the tasks that reduce A to a ``statistic`` along ``axis``."""
    axes, form = _axes(axis), Form.of(A)
    along = axes[0] if len(axes) == 1 else None
    tally = partial(_tally, statistic, along, form.dtype, bool(Operand.of(A).known))
    kept = [n for n in range(2) if keepdims or n not in axes]
    shape = tuple(1 if n in axes else -1 for n in kept)
    meta = form._replace(dtype=statistic.dtype).dense_meta(len(kept))
    # Dask miscounts where it broadcasts an axis of length one that has empty chunks.
    used = [[n for n, size in enumerate(own) if size != 0] or [0] for own in A.chunks]
    chunks = tuple(
        (1,) if n in axes else tuple(A.chunks[n][m] for m in used[n]) for n in kept
    )
    if math.prod(map(len, chunks)) == A.npartitions:  # no tallies need merging
        alone = partial(_alone, statistic, tally, shape)
        name, graph = map_chunks(step, alone, A, out="".join("ij"[n] for n in kept))
        return dask_private.handle_out(out, da.Array(graph, name, chunks, meta=meta))

    leaves, graph = map_chunks(f"{step}-tally", tally, A)
    token = tokenize(leaves, bool(keepdims), used)
    name, layer = f"{step}-{token}", dict[Key, Task]()

    def merged(tallies: List, key: Key) -> TaskRef:
        layer[key] = Task(key, statistic.merged, tallies)
        return TaskRef(key)

    groups: dict[tuple[int, ...], list[TaskRef]] = {}
    for index in np.ndindex(*map(len, used)):
        place = tuple(0 if n in axes else index[n] for n in kept)
        leaf = (leaves, used[0][index[0]], used[1][index[1]])
        groups.setdefault(place, []).append(TaskRef(leaf))
    for place, terms in groups.items():
        last = tree(terms, merged, (f"{step}-merge-{token}", *place))
        layer[name, *place] = Task((name, *place), _finished, statistic, last, shape)
    graph = on_top(name, layer, Operand(graph, leaves, A.chunks, form.dtype))
    return dask_private.handle_out(out, da.Array(graph, name, chunks, meta=meta))


def _tally(
    statistic: Statistic,
    axis: int | None,
    dtype: np.dtype[Any],
    is_valid: bool,
    chunk: Any,
) -> Tally:
    keep_freed_memory()
    # CSC is the CSR of its transpose, as it stands.
    flips = getattr(chunk, "format", None) == "csc"
    block = algebra.cast(algebra.canonical(chunk, flips, is_valid), dtype)
    return statistic.tally(block, 1 - axis if flips and axis is not None else axis)


def _alone(statistic: Statistic, tally: Any, shape: Any, chunk: Any) -> Any:
    """Reduce a chunk that alone gives a chunk of the result."""
    while isinstance(chunk, list):
        (chunk,) = chunk
    return _finished(statistic, [tally(chunk)], shape)


def _finished(statistic: Statistic, tallies: Sequence[Tally], shape: Any) -> Any:
    values = statistic.finished(tallies)
    return values.reshape(shape) if shape else values[0]


def diagonal(a: da.Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> da.Array:
    """A diagonal as a dense vector, with a chunk for each block that it crosses."""
    axes = np.lib.array_utils.normalize_axis_tuple((axis1, axis2), 2)
    offset = operator.index(offset) * (1 if axes == (0, 1) else -1)
    check_sizes(a)
    form, name = Form.of(a), f"diagonal-{tokenize(a.name, offset)}"
    # The rows at which the diagonal enters each block row, and each block column.
    tops, lefts = np.cumsum([0, *a.chunks[0]]), np.cumsum([0, *a.chunks[1]]) - offset
    first, last = max(0, -offset), min(tops[-1], lefts[-1])
    if first >= last:
        return da.from_array(form.dense_meta(1), asarray=False)
    cuts = np.unique(np.clip(np.concatenate([tops, lefts]), first, last))
    layer = {}
    for n, (start, stop) in enumerate(itertools.pairwise(cuts)):
        i, j = (int(x.searchsorted(start, "right")) - 1 for x in (tops, lefts))
        corner = (int(start - tops[i]), int(start - lefts[j]), int(stop - start))
        chunk = TaskRef((a.name, i, j))
        layer[name, n] = Task((name, n), _diagonal, chunk, form, *corner)
    graph, lengths = on_top(name, layer, Operand.of(a)), tuple(np.diff(cuts).tolist())
    return da.Array(graph, name, (lengths,), meta=form.dense_meta(1))


def diag(v: da.Array, k: int = 0) -> da.Array:
    return diagonal(v, k)


def _diagonal(chunk: Any, form: Form, top: int, left: int, length: int) -> Any:
    block = form.block(chunk).rows(top, top + length)
    rows = block.entry_rows()
    found = block.indices - left == rows
    values = namespace(block.data).zeros(length, form.dtype)
    values[rows[found]] = block.data[found]
    return values
