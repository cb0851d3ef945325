"""Indexing of our arrays, by slices and by NumPy's or Dask's integers and masks.

One axis is indexed at a time. The wanted rows or columns are taken from each block on its
own worker. Each chunk of the result is then stacked from those pieces and put in order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Alias, List, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.array import cures
from dask_distspmm.array.blockwise import Form, check_sizes, dense, oriented, refusal
from dask_distspmm.array.rechunk import in_form, rechunked, same_chunks
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.cuts import overlaps
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.matrix import ours
from dask_distspmm.runtime.operands import Operand

_ALL = slice(None)
#: For each chunk of the result along the axis: its length; its pieces, each a block's
#: number and an index into that block (None for all); and the permutation to apply to the
#: stacked pieces, or None if they are in order.
_Plan = list[tuple[float, list[tuple[int, Any]], Any]]


def getitem(A: da.Array, index: Any) -> da.Array:
    indices = _both_axes(index)
    numbers = [axis for axis in range(2) if isinstance(indices[axis], Integral)]
    for axis, own in enumerate(indices):
        if isinstance(own, da.Array):
            A = _take_lazy_index(A, axis, own)
        elif not (isinstance(own, slice) and own == _ALL):
            check_sizes(A, (axis,))
            plan = _plan(A.chunks[axis], _normalized(own, A.shape[axis]))
            A = _take(A, axis, plan, own)
    if not numbers:
        return A
    if len(numbers) == 2 or Form.of(A).on_device:
        return dense(A)[tuple(0 if axis in numbers else _ALL for axis in range(2))]
    return _vector(A, numbers[0])


def delete(arr: da.Array, obj: Any, axis: int) -> da.Array:
    """Replaces `dask.array.delete`, which would take a mask for the indices 0 and 1."""
    axis = np.lib.array_utils.normalize_axis_index(axis, 2)
    check_sizes(arr, (axis,))
    kept = np.delete(np.arange(arr.shape[axis]), obj)
    return getitem(arr, oriented(axis, kept, _ALL))


def vindex(A: da.Array, key: Any) -> da.Array:
    """Pick single entries, with Dask's own code.

    The chunks are converted to ``csr_array`` first, since indexing a ``csr_matrix`` would
    keep two dimensions.
    """
    if not isinstance(key, tuple) or any(isinstance(x, slice) for x in key):
        raise IndexError("vindex takes rows and columns: for whole rows, write A[rows]")
    arrays = in_form(A, Form.of(A)._replace(as_matrix=False))
    picked = dask_private.stock(dask_private.vindex)(arrays, key)
    meta = Form.of(A).dense_meta(picked.ndim)
    return da.Array(picked.dask, picked.name, picked.chunks, meta=meta)


def _both_axes(index: Any) -> list[Any]:
    """Validate an index, and split it into a row index and a column index."""
    given = list(index) if isinstance(index, tuple) else [index]
    if dots := [n for n, x in enumerate(given) if x is Ellipsis]:
        given[dots[0] : dots[0] + 1] = [_ALL] * (3 - len(given))
    if any(x is None for x in given):
        raise IndexError(refusal("a new axis"))
    if len(given) > 2:
        raise IndexError(f"too many indices for a matrix: {len(given)}")
    indices = [_as_index(x) for x in (*given, _ALL, _ALL)[:2]]
    shapes: list[Any] = [getattr(x, "shape", ()) for x in indices]
    if [len(s) for s in shapes] == [2, 2] and shapes[0][1] == shapes[1][0] == 1:
        return [indices[0][:, 0], indices[1][0]]  # from np.ix_
    if any(len(shape) > 1 for shape in shapes):
        raise IndexError(refusal("an index of more than one dimension"))
    if all(shapes):
        is_lazy = any(isinstance(x, da.Array) for x in indices)
        raise IndexError(
            "two arrays pick single entries, which Dask's arrays don't do: "
            + f"{cures.ENTRIES}; or compute the indices, and " * is_lazy
            + "write A.vindex[rows, columns], or for whole ones A[rows][:, columns]"
        )
    return indices


def _as_index(x: Any) -> Any:
    if isinstance(x, slice) or (isinstance(x, Integral) and not isinstance(x, bool)):
        return x
    if not isinstance(x, da.Array):
        x = np.asarray(on_host(x))
        x = x if x.size or x.dtype == bool else x.astype(np.intp)
    if x.dtype.kind not in ("biu" if x.ndim else "iu"):
        raise IndexError(
            f"an index must be integers, a mask or a slice, not {x.dtype} {x.shape}"
        )
    if not x.ndim and isinstance(x, da.Array):
        raise IndexError("a lazy number can't be an index: compute it first")
    return x if x.ndim else int(x)


def _normalized(index: Any, length: int) -> slice | np.ndarray:
    """The index as a slice with a step of one, or as an array of non-negative integers."""
    if isinstance(index, slice):
        start, stop, step = index.indices(length)
        if step == 1:
            return slice(start, max(start, stop))
        return np.arange(start, stop, step)
    index = np.atleast_1d(on_host(index))
    if index.dtype == bool:
        if len(index) != length:
            raise IndexError(
                f"a mask of length {len(index)} doesn't fit {length} items"
            )
        return np.flatnonzero(index)
    for extreme in (int(index.min()), int(index.max())) if len(index) else ():
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of bounds for length {length}")
    index = index.astype(np.intp)
    return np.where(index < 0, index + length, index)


def _plan(lengths: Sequence[int], index: slice | np.ndarray) -> _Plan:
    """Plan the result's chunks, for an ``index`` into blocks of these ``lengths``."""
    bounds, plan = np.cumsum([0, *lengths]), _Plan()
    if isinstance(index, slice):
        around = (index.start, index.stop - index.start)
        for n, span in overlaps(lengths, around)[1]:
            if length := span.stop - span.start:
                own = None if length == lengths[n] else span
                plan.append((length, [(n, own)], None))
    elif len(index):
        # Long runs within one block stay there. Otherwise chunks are as long as A's.
        cuts = np.flatnonzero(np.diff(bounds.searchsorted(index, "right"))) + 1
        if len(cuts) >= 2 * len(lengths):
            parts = math.ceil(len(index) * len(lengths) / bounds[-1])
            cuts = np.unique(np.arange(1, parts) * len(index) // parts)
        for part in np.split(index, cuts[cuts > 0]):
            plan.append((len(part), *_by_block(part, bounds)))
    return plan or [(0, [(0, slice(0, 0))], None)]


def _by_block(
    index: np.ndarray, bounds: np.ndarray
) -> tuple[list[tuple[int, Any]], Any]:
    """Split an index among the blocks, into the pieces and permutation of a `_Plan`."""
    owners = bounds.searchsorted(index, "right") - 1
    order = np.argsort(owners, kind="stable")
    blocks, starts = np.unique(owners[order], return_index=True)
    parts = zip(blocks.tolist(), np.split(index[order], starts[1:]), strict=False)
    pieces = [(n, part - bounds[n]) for n, part in parts]
    return pieces, np.argsort(order) if (np.diff(owners) < 0).any() else None


def _take(A: da.Array, axis: int, plan: _Plan, index: Any, *lazy: da.Array) -> da.Array:
    """Build the tasks of a ``plan``. ``lazy`` has the Dask arrays that the plan reads."""
    form, token = Form.of(A), tokenize(A.name, axis, index)
    name, layer = f"getitem-{token}", dict[Any, Any]()
    # CSC is cut as it stands, and only the part is converted.
    flips = getattr(dask_private.meta_of(A), "format", None) == "csc"
    whole = in_form(A, form)
    across = range(A.numblocks[1 - axis])
    for (place, (_, pieces, order)), m in itertools.product(enumerate(plan), across):
        key = (name, *oriented(axis, place, m))
        if pieces[0][1] is None:
            layer[key] = Alias(key, (whole.name, *oriented(axis, pieces[0][0], m)))
            continue
        parts: list[Any] = []
        for n, own in pieces:
            chunk = TaskRef((A.name, *oriented(axis, n, m)))
            part_key = (f"getitem-part-{token}", place, m, n)
            part = Task(part_key, _part, chunk, axis, own, flips)
            if len(pieces) > 1:
                layer[part.key] = part
            parts.append(part.ref() if len(pieces) > 1 else part)
        layer[key] = Task(key, _stacked, List(*parts), axis, order, form)
    chunks = oriented(axis, tuple(length for length, _, _ in plan), A.chunks[1 - axis])
    return form.array(name, layer, chunks, A, whole, *lazy)


def _part(chunk: Any, axis: int, index: Any, flips: bool) -> Block:
    block = algebra.canonical(chunk, flips)
    if not isinstance(index, slice) and index.dtype.kind == "b":
        index = _normalized(index, block.shape[axis != flips])
    part = algebra.taken(block, int(axis != flips), index)
    return part.transposed() if flips else part


def _stacked(parts: Sequence[Block], axis: int, order: Any, form: Form) -> Any:
    block = algebra.stacked(parts, axis)
    return form.chunk(block if order is None else algebra.taken(block, axis, order))


def _take_lazy_index(A: da.Array, axis: int, index: da.Array) -> da.Array:
    """Index an axis by a Dask array of integers or booleans."""
    lengths = A.chunks[axis]
    if index.dtype == bool:
        if not same_chunks(index.shape, [A.shape[axis]]):
            raise IndexError(
                f"a mask of length {index.shape[0]} doesn't fit {A.shape[axis]} items"
            )
        if not same_chunks(index.chunks[0], lengths):
            check_sizes(A, (axis,))
            index = index.rechunk((lengths,), method="tasks")
        masks = (TaskRef((index.name, n)) for n in range(len(lengths)))
        plan: _Plan = [(math.nan, [(n, mask)], None) for n, mask in enumerate(masks)]
        return _take(A, axis, plan, index, index)

    check_sizes(A, (axis,))
    if not math.isnan(index.shape[0]) and max(index.chunks[0]) > max(*lengths, 1):
        index = index.rechunk(max(*lengths, 1), method="tasks")
    # Any chunk of the index may want rows of any block.
    sorting = index.map_blocks(_sorted_out, lengths, meta=np.empty(0, object))
    plan = []
    for place, length in enumerate(index.chunks[0]):
        found = TaskRef((sorting.name, place))
        pieces = [(n, Task(None, _item, found, n)) for n in range(len(lengths))]
        plan.append((length, pieces, Task(None, _item, found, -1)))
    return _take(A, axis, plan, index, sorting)


def _sorted_out(index: Any, lengths: Sequence[int]) -> dict[int, Any]:
    """One chunk of an index, split by block number. The key -1 has the permutation."""
    numbers = _normalized(index, sum(lengths))
    assert isinstance(numbers, np.ndarray)
    pieces, order = _by_block(numbers, np.cumsum([0, *lengths]))
    return {-1: order, **dict(pieces)}


def _item(found: dict[int, Any], n: int) -> Any:
    return found.get(n, slice(0, 0))


def _vector(A: da.Array, axis: int) -> da.Array:
    """A matrix of one row or column as a 1-D array.

    It has one chunk, since SciPy can't concatenate 1-D sparse arrays.
    """
    A = rechunked(A, tuple((length,) for length in A.shape))
    name = f"vector-{tokenize(A.name, axis)}"
    meta = scipy.sparse.coo_array((0,), dtype=A.dtype)
    layer = {(name, 0): Task((name, 0), _flat, TaskRef((A.name, 0, 0)))}
    graph = on_top(name, layer, Operand.of(A))
    return ours(da.Array(graph, name, (A.chunks[1 - axis],), meta=meta))


def _flat(chunk: Any) -> Any:
    return scipy.sparse.coo_array(chunk).reshape(-1)
