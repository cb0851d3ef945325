"""`topk`, `argtopk`, `argmax` and `argmin`, as dense Dask arrays.

A "line" is a row or a column, whichever is being ranked. Each block finds its `Best` k
entries in each line, and those are merged in a tree of tasks.

If the matrix is a product of two sparse ones, its blocks are never made. A task takes
rows of the left factor and columns of the right one, and holds one row of their product
at a time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array.blockwise import Form, check_sizes, oriented, refusal, tree
from dask_distspmm.array.rechunk import in_whole_rows, rechunked, transpose
from dask_distspmm.array.spgemm import factors_of
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import keep_freed_memory

#: Each `Best` may be as large as a chunk of the result, so few are held at once.
_FAN_IN = 4
#: If a factor has more than `_FEW_CHUNKS` chunks, they are joined to save tasks, into
#: chunks of at most `_JOINED_SIZE` nonzeros and rows.
_FEW_CHUNKS, _JOINED_SIZE = 16, 1 << 21


class Best(NamedTuple):
    """One row for each line: its best values in order, and their indices in the line."""

    values: np.ndarray
    places: np.ndarray


class Ranking(NamedTuple):
    """How many entries of a line to keep, from which end, and where NaN goes."""

    k: int
    largest: bool
    nan_first: bool

    def of(self, block: Block, right: Block | None, offset: int) -> Best:
        """The best entries in each row of ``block``, or of ``block @ right``.

        Their indices count from ``offset``.
        """
        values, places = cpu.top_of_rows(block, right, *self)
        return Best(values, places + offset)

    def merged(self, parts: Sequence[Best]) -> Best:
        """The best of whole lines, from the best of their consecutive ``parts``."""
        if len(parts) == 1:
            return parts[0]
        values, places = (np.hstack(each) for each in zip(*parts, strict=True))
        height, width = values.shape
        pattern = np.arange(height + 1) * width, np.tile(np.arange(width), height)
        best = self.of(Block.of(*pattern, values.ravel(), values.shape), None, 0)
        return Best(best.values, np.take_along_axis(places, best.places, 1))


def topk(
    name: str, a: da.Array, k: int, axis: int = -1, split_every: Any = None
) -> Any:
    """``topk`` and ``argtopk``. As in Dask, NaN is larger than any number."""
    if not (k := operator.index(k)):
        raise ValueError(
            "k must be positive for the largest, or negative for the smallest"
        )
    axis = np.lib.array_utils.normalize_axis_index(axis, 2)
    best = _best(name, a, axis, Ranking(abs(k), k > 0, k > 0))
    form = Form.of(a, dtype=np.intp if name == "argtopk" else None)
    result = _dense(best, "places" if name == "argtopk" else "values", form)
    return result if axis else result.T


def arg_extreme(
    name: str,
    a: da.Array,
    axis: int | None = None,
    keepdims: bool = False,
    split_every: Any = None,
    out: Any = None,
) -> da.Array:
    """``argmax``, ``argmin``, ``nanargmax`` or ``nanargmin``, as ``name`` says."""
    along = 1 if axis is None else np.lib.array_utils.normalize_axis_index(axis, 2)
    if 0 in (a.shape if axis is None else [a.shape[along]]):
        raise ValueError(f"an axis of length zero has no {name}")
    ranking = Ranking(1, name.endswith("max"), not name.startswith("nan"))
    best, form = _best(name, a, along, ranking), Form.of(a, dtype=np.intp)
    if axis is None:
        check_sizes(a)
        best = _of_all(best, ranking, a.shape[1])
    if not ranking.nan_first:
        best = best.map_blocks(_without_nan, meta=dask_private.meta_of(best))
    result = _dense(best, "places", form)
    if keepdims:
        result = result if along else result.T
    else:
        result = result[0, 0] if axis is None else result[:, 0]
    return dask_private.handle_out(out, result)


def _best(step: str, A: da.Array, axis: int, ranking: Ranking) -> da.Array:
    """An array that has a row for each line, and whose chunks are `Best`."""
    if A.dtype.kind == "c":
        raise TypeError(refusal(f"{step} of complex numbers", cure="take abs(A) first"))
    check_sizes(A, (axis,))
    sources = [A]
    factors = None if np.isnan(A.shape).any() else factors_of(A)
    if factors:
        # Entry j of line i is row i of the first source times row j of the second.
        pair = oriented(axis, transpose(factors[1]), factors[0])
        sources = [in_whole_rows(pair[0]), _in_few_chunks(pair[1])]
    # A's name isn't enough: persisting keeps it, but changes what is known of the factors.
    token = tokenize(A.name, axis, ranking, [x.name for x in sources])
    name, layer = f"top-{token}", dict[Key, Task]()

    def rows(x: da.Array, i: int, j: int, flips: bool = False) -> TaskRef:
        key = (f"top-rows-{tokenize(x.name, flips, A.dtype)}", i, j)
        layer[key] = Task(key, _rows, TaskRef((x.name, i, j)), flips, A.dtype)
        return TaskRef(key)

    def merged(parts: List, key: Key) -> TaskRef:
        layer[key] = Task(key, ranking.merged, parts)
        return TaskRef(key)

    blocks: list[list[tuple[TaskRef, TaskRef | None]]]
    if factors:
        left, right = sources
        lines, lengths = left.chunks[0], right.chunks[0]
        lefts = [rows(left, i, 0) for i in range(len(lines))]
        rights = [rows(right, j, 0, True) for j in range(len(lengths))]
        blocks = [[(x, y) for y in rights] for x in lefts]
    else:
        lines, lengths = A.chunks[1 - axis], A.chunks[axis]
        blocks = [
            [
                (rows(A, *oriented(axis, j, i), not axis), None)
                for j in range(len(lengths))
            ]
            for i in range(len(lines))
        ]
    offsets = np.cumsum([0, *lengths]).tolist()
    for i, across in enumerate(blocks):
        parts = []
        for j, operands in enumerate(across):
            key = (f"top-part-{token}", i, j)
            layer[key] = Task(key, ranking.of, *operands, offsets[j])
            parts.append(TaskRef(key))
        merged(tree(parts, merged, (f"top-merge-{token}", i), _FAN_IN), (name, i, 0))
    graph = on_top(name, layer, *map(Operand.of, sources))
    chunks = (lines, (min(ranking.k, offsets[-1]),))
    return da.Array(graph, name, chunks, meta=np.empty((0, 0), object))


def _in_few_chunks(A: da.Array) -> da.Array:
    """A factor in few chunks of whole rows.

    Each chunk takes a task for every chunk of the other factor.
    """
    known, A = Operand.of(A).untransposed()[0].known, in_whole_rows(A)
    most = _FAN_IN
    if known:
        largest = max(footprint.nnz for footprint in known.footprints.values())
        most = max(_JOINED_SIZE // (largest + max(A.chunks[0]) + 1), 1)
    run, rows = min(math.ceil(A.numblocks[0] / _FEW_CHUNKS), most), A.chunks[0]
    joined = tuple(sum(rows[n : n + run]) for n in range(0, len(rows), run))
    return rechunked(A, (joined, A.chunks[1]))


def _rows(chunk: Any, flips: bool, dtype: np.dtype[Any]) -> Block:
    keep_freed_memory()
    return algebra.cast(algebra.canonical(chunk, flips).to_host(), dtype)


def _of_all(best: da.Array, ranking: Ranking, width: int) -> da.Array:
    """The best entry of the whole matrix, with its flat index, from each row's best."""
    name, tops = f"top-of-all-{tokenize(best.name)}", np.cumsum([0, *best.chunks[0]])
    layer: dict[Key, Task] = {}
    for i, top in enumerate(tops[:-1].tolist()):
        key, chunk = (f"row-{name}", i), TaskRef((best.name, i, 0))
        layer[key] = Task(key, _as_one_line, chunk, ranking, top, width)
    layer[name, 0, 0] = Task((name, 0, 0), ranking.merged, List(*map(TaskRef, layer)))
    graph = on_top(name, layer, Operand.of(best))
    return da.Array(graph, name, ((1,), (1,)), meta=dask_private.meta_of(best))


def _as_one_line(best: Best, ranking: Ranking, top: int, width: int) -> Best:
    places = best.places.T + (top + np.arange(len(best.places))) * width
    line = Best(best.values.T, places)
    return ranking.merged([line, Best(*(x[:, :0] for x in line))])


def _without_nan(best: Best) -> Best:
    if np.isnan(best.values).any():
        raise ValueError("All-NaN slice encountered")
    return best


def _dense(best: da.Array, field: str, form: Form) -> da.Array:
    return best.map_blocks(_field, field, form.on_device, meta=form.dense_meta(2))


def _field(best: Best, field: str, on_device: bool) -> Any:
    array = getattr(best, field)
    return backend(True).to_device(array) if on_device else array
