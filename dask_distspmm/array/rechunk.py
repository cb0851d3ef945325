"""The same entries in other chunks: `rechunk`, `concatenate` and `transpose`.

All rechunking of matrices in memory goes through `rechunk_tasks`, also in `prepare` and
`spmd`. Each old block is cut into pieces on its own worker, so that only the pieces
travel, and each new block is joined from its pieces.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.blockwise import blockwise
from dask.task_spec import Alias, List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array.blockwise import (
    Form,
    as_our_matrix,
    check_sizes,
    checked_blocks,
    oriented,
    refusal,
    revalued,
)
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.cuts import overlaps, split_lengths
from dask_distspmm.plan.problem import Index
from dask_distspmm.runtime.cluster.pins import Pin, pinned_task
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.matrix import is_checked, ours, with_grids_of
from dask_distspmm.runtime.operands import Chunks, Operand

#: Each piece is a task. With more pieces than this for each old and new chunk, as from row
#: blocks to column blocks, rechunking goes through an intermediate chunking.
_PIECES_PER_CHUNK = 16
#: The number of the chunk that a piece comes from, and its slice there (None for all).
_Piece = tuple[int, slice | None]
#: An inline task, or a reference to a task, that gives a `Block`.
BlockTask = Task | TaskRef


def rechunk(x: da.Array, chunks: Any = "auto", *_: Any, **__: Any) -> da.Array:
    """Replaces `dask.array.rechunk`.

    An axis given as "auto" or as a size in bytes keeps its chunks, since Dask would count
    the bytes of dense values.
    """
    if isinstance(chunks, dict):
        axis = partial(np.lib.array_utils.normalize_axis_index, ndim=2)
        chunks = [{axis(n): c for n, c in chunks.items()}.get(n) for n in range(2)]
    if not isinstance(chunks, tuple | list):
        chunks = (chunks, chunks)
    if len(chunks) != 2:
        raise ValueError(f"a matrix has chunks along two axes, not {chunks!r}")
    wanted = tuple(
        own if given is None or isinstance(given, str) else given
        for given, own in zip(chunks, x.chunks, strict=True)
    )
    return with_grids_of(x, rechunked(x, normalize_chunks(wanted, x.shape)))


def same_chunks(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether two chunkings of an axis agree. Unknown lengths are assumed to."""
    return len(a) == len(b) and all(
        m == n or math.isnan(m + n) for m, n in zip(a, b, strict=True)
    )


def rechunked(A: da.Array, chunks: Chunks) -> da.Array:
    """One of our arrays in other ``chunks``, which list every chunk's length."""
    if all(map(same_chunks, A.chunks, chunks)):
        return A
    for axis, lengths in enumerate(chunks):
        if len(lengths) > 1 and not same_chunks(A.chunks[axis], lengths):
            check_sizes(A, (axis,))
    count = math.prod(sum(map(len, own)) for own in map(_pieces, A.chunks, chunks))
    if count > _PIECES_PER_CHUNK * (A.npartitions + math.prod(map(len, chunks))):
        halfway = tuple(map(_coarser, A.chunks, chunks))
        if halfway not in (A.chunks, chunks):
            return rechunked(rechunked(A, halfway), chunks)

    form, token = Form.of(A), tokenize(A.name, chunks)
    name, layer, old = f"sparse-rechunk-{token}", dict[Any, Any](), {}
    for i, j in np.ndindex(A.numblocks):
        key = (f"sparse-check-{token}", i, j)
        layer[key] = Task(key, form.block, TaskRef((A.name, i, j)))
        old[i, j] = TaskRef(key)
    cut = f"sparse-cut-{token}"
    pieces, new = rechunk_tasks(cut, old, A.chunks, chunks, copy=True)
    for index, block in new.items():
        key = (name, *index)
        layer[key] = Task(key, form.chunk, block, is_canonical=True)
    return form.array(name, layer | pieces, chunks, A)


def rechunk_rows(
    A: Operand, lengths: Sequence[int], pins: Sequence[Pin | None] = ()
) -> tuple[Operand, list[BlockTask]]:
    """Recut a matrix that is in blocks of whole rows to the heights ``lengths``.

    Returns the operand that the new blocks read, and an inline task for each new block.
    The old blocks are checked, unless A's statistics are known.
    """
    source, old = checked_blocks(A, dense_too=True)
    if A.known:
        old = {i: Task(None, Block.of_valid_csr, TaskRef((A.name, *i))) for i in old}
    name, chunks = f"spmm-cut-{uuid.uuid4().hex}", (tuple(lengths), A.chunks[1])
    pieces, new = rechunk_tasks(name, old, A.chunks, chunks, pins)
    if pieces:
        graph = on_top(name, pieces, source)
        source = dataclasses.replace(source, graph=graph, name=name)
    return source, list(new.values())


def rechunk_tasks(
    name: str,
    blocks: Mapping[Index, BlockTask],
    old: Chunks,
    new: Chunks,
    pins: Sequence[Pin | None] = (),
    copy: bool = False,
) -> tuple[dict[Key, Task], dict[Index, BlockTask]]:
    """Tasks that recut ``blocks`` from the ``old`` chunks to the ``new``.

    Returns a layer that cuts the pieces, with keys under ``name``, and an inline task for
    each new block. ``pins`` says on which worker each old row of blocks is cut. A new
    block is joined wherever the caller puts its inline task.

    A block that doesn't change is passed on as it is, and a block of a single piece may
    be a view of a much larger one. With ``copy``, every new block owns its memory.
    """
    layer: dict[Key, Task] = {}

    def piece(target: Index, row: _Piece, column: _Piece) -> BlockTask:
        (i, rows), (j, columns) = row, column
        if not (rows or columns):
            return blocks[i, j]
        key, call = (name, *target, i, j), (_cut, blocks[i, j], rows, columns)
        layer[key] = pinned_task(key, pins[i], *call) if pins else Task(key, *call)
        return TaskRef(key)

    made, axes = {}, map(enumerate, map(_pieces, old, new))
    for (i, down), (j, across) in itertools.product(*axes):
        grid = [[piece((i, j), row, column) for column in across] for row in down]
        if len(down) == len(across) == 1:
            made[i, j] = Task(None, _copied, grid[0][0]) if copy else grid[0][0]
        else:
            made[i, j] = Task(None, _joined, List(*(List(*row) for row in grid)))
    return layer, made


def in_whole_rows(A: da.Array) -> da.Array:
    """A in chunks of full width, which on average are no larger than its own.

    It isn't known where in a chunk the entries lie, so each block row is cut evenly.
    """
    parts = A.numblocks[1]
    if parts == 1:
        return A
    check_sizes(A, (0,))
    rows = split_lengths(A.chunks[0], lambda length: math.ceil(length / parts))
    return rechunked(A, (rows, (A.shape[1],)))


def _pieces(old: Sequence[float], lengths: Sequence[float]) -> list[list[_Piece]]:
    """The pieces of ``old`` chunks that make up each new chunk along an axis."""
    if same_chunks(old, lengths):
        return [[(n, None)] for n in range(len(old))]
    if len(lengths) == 1:
        return [[(n, None) for n in range(len(old))]]
    return [
        [(n, None if span == slice(0, old[n]) else span) for n, span in own]
        for own in overlaps(old, lengths)
    ]


def _coarser(old: Sequence[float], new: Sequence[float]) -> tuple[float, ...]:
    """The finer of two chunkings, joined in runs to lie halfway between the two."""
    fine, coarse = (old, new) if len(old) > len(new) else (new, old)
    run = round(math.sqrt(len(fine) / len(coarse)))
    return tuple(sum(fine[n : n + run]) for n in range(0, len(fine), run))


def _cut(block: Block, rows: slice | None, columns: slice | None) -> Block:
    if rows:
        block = block.rows(rows.start, rows.stop)
    return algebra.taken(block, 1, columns) if columns else block


def _joined(grid: Sequence[Sequence[Block]]) -> Block:
    return algebra.stacked([algebra.stacked(row, 1) for row in grid], 0)


def _copied(block: Block) -> Block:
    return algebra.copied(block, block.data)


def in_form(A: da.Array, form: Form) -> da.Array:
    """A with chunks of this ``form``. They are converted only if they differ."""
    meta = dask_private.meta_of(A)
    if type(meta) is type(form.meta) and meta.dtype == form.dtype:
        return A
    return revalued("convert", operator.attrgetter("data"), form, A)


def concatenate(
    seq: Sequence[Any], axis: int | None = 0, allow_unknown_chunksizes: bool = False
) -> da.Array:
    """Replaces `dask.array.concatenate`. Dense arrays in ``seq`` become sparse.

    Along the other axis, the result has the chunks of the first array.
    """
    if axis is None:
        raise TypeError(refusal("concatenate with axis=None"))
    axis = np.lib.array_utils.normalize_axis_index(axis, 2)
    given = (da.asarray(x) if isinstance(x, np.ndarray | list) else x for x in seq)
    arrays = [as_our_matrix(x, "concatenate") for x in given]
    form, across = Form.of(*arrays), arrays[0].chunks[1 - axis]
    for x in arrays:
        if not allow_unknown_chunksizes:
            check_sizes(x, (1 - axis,))
        if not same_chunks([x.shape[1 - axis]], [sum(across)]):
            raise ValueError(
                f"shapes {arrays[0].shape} and {x.shape} can't be joined along axis {axis}"
            )
    arrays = [x for x in arrays if x.shape[axis] != 0] or arrays[:1]
    arrays = [
        in_form(rechunked(x, oriented(axis, x.chunks[axis], across)), form)
        for x in arrays
    ]
    name = f"concatenate-{tokenize(*(x.name for x in arrays), axis)}"
    sources = [(x, n) for x in arrays for n in range(x.numblocks[axis])]
    layer = {}
    for (place, (x, n)), m in itertools.product(enumerate(sources), range(len(across))):
        key = (name, *oriented(axis, place, m))
        layer[key] = Alias(key, (x.name, *oriented(axis, n, m)))
    along = tuple(x.chunks[axis][n] for x, n in sources)
    return form.array(name, layer, oriented(axis, along, across), *arrays)


def transpose(a: da.Array, axes: Sequence[int] | None = None) -> da.Array:
    """Transpose without moving data: CSR chunks become CSC.

    A product recognizes this layer, and reads the original blocks.
    """
    order = np.lib.array_utils.normalize_axis_tuple(axes or (1, 0), 2)
    if len(order) != 2:
        raise ValueError(f"axes {axes} don't match a matrix")
    if order == (0, 1):
        return a
    name, numblocks = f"transpose-{tokenize(a.name)}", {a.name: a.numblocks}
    layer = blockwise(algebra.transposed, name, "ji", a.name, "ij", numblocks=numblocks)
    graph = on_top(name, layer, Operand.of(a))
    result = da.Array(graph, name, a.chunks[::-1], meta=dask_private.meta_of(a).T)
    return ours(result, True, is_checked(a))


def swapaxes(a: da.Array, axis1: int, axis2: int) -> da.Array:
    axes = np.lib.array_utils.normalize_axis_tuple((axis1, axis2), 2, None, True)
    return a if axes[0] == axes[1] else transpose(a)
