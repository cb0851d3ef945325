"""`update`: change some entries of a prepared matrix.

Each block that the delta touches is merged with its part of the delta, on the block's own
worker. The other blocks keep their futures. Each merge sends the scheduler a `Recipe` of
its changes, from which `lineage` can make the block again if its worker dies.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.base import get_scheduler
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Future, futures_of, get_worker

from dask_distspmm.array.blockwise import Form, as_matrix, as_our_matrix, holds_sparse
from dask_distspmm.array.creation import block_bounds
from dask_distspmm.array.prepare import (
    fits_a_worker,
    footprint_of,
    prepare,
    prepared,
    prepared_in,
    rows_needed,
)
from dask_distspmm.array.rechunk import rechunked
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.blocks import Block, host_block
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.plan.cuts import UNEVEN, overlaps
from dask_distspmm.runtime.ancestry import MOST_CHANGES, ancestors_after
from dask_distspmm.runtime.cluster.lineage import Patch, Piece, Recipe
from dask_distspmm.runtime.cluster.names import CHANGED, UPDATED
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.plugins import ask
from dask_distspmm.runtime.cluster.state import (
    ClusterState,
    cluster_state,
    current_client,
)
from dask_distspmm.runtime.losses import explaining_loss
from dask_distspmm.runtime.matrix import Ancestor, History, Matrix
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import keep_freed_memory, off_the_pool

#: The most entries of a lazy delta that go into recipes: `_MOST_LAZY` in all, but at least
#: `_MOST_LAZY_EACH` for each block. A larger delta may not fit on the scheduler's machine,
#: so it is recomputed from its tasks instead.
_MOST_LAZY, _MOST_LAZY_EACH = 1 << 24, 1 << 16
#: Rows are cut again when the largest block has grown this many times more than the
#: average.
_OUTGROWN = 1.5
#: This is added to nonzero counts before they are compared, so that a few entries in a tiny
#: matrix don't cause a recut.
_SLIGHT = 64


class _Entries(NamedTuple):
    """A block's part of the delta, as sorted and distinct coordinates.

    It isn't CSR, because the index pointer would be as long as the block.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    #: Whether the values replace the block's, or are added to them.
    replaces: bool


class _Step(NamedTuple):
    """The keys of a merge and of the block that it changes, for its `Recipe`."""

    key: Key
    source: Any
    #: The most entries to put in a recipe. It is negative if the block can have no recipe.
    recipe_limit: float


@off_the_pool()
def update(A: Any, delta: Any, how: str = "add") -> da.Array:
    """Add to or replace some entries of a prepared matrix, without preparing it again.

    Only the blocks that ``delta`` touches are made anew. A stays valid, and the result
    shares its other blocks. If the blocks have grown uneven, the rows are rechunked. The
    call returns when all of this is done.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Unless it comes from `prepare` or `update`, it is prepared first.
    delta : sparse matrix of A's shape, in memory or a Dask array
        If a chunk is dense, only its nonzeros count.
    how : {"add", "set"}
        With "add", an entry's negative removes it, and zeros that either matrix stores
        stay stored. With "set", delta's stored entries replace A's, and a stored zero
        removes one. Either way, delta's duplicates are added up first.

    Returns
    -------
    dask.array.Array
        A prepared matrix, with the dtype that ``A + delta`` would have.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.prepare(scipy.sparse.csr_array([[1, 2], [0, 3]]))
    >>> changed = dsp.update(A, scipy.sparse.coo_array([[0, -2], [5, 1]])).compute()
    >>> changed.toarray(), changed.nnz
    (array([[1, 0],
           [5, 4]]), 3)
    """
    if how not in ("add", "set"):
        raise ValueError(f'how must be "add" or "set", not {how!r}')
    if not (holds_sparse(delta) or isinstance(delta, da.Array)):
        raise TypeError(f"delta must be a sparse matrix, not {type(delta).__name__}")
    _check_shape(A := as_matrix(A, "update"), delta)
    if not _is_prepared(Operand.of(A)):
        _check_shape(A := prepare(A), delta)
    with explaining_loss(Operand.of(A)):
        result = (change := _Change(A, delta, how == "set")).made()
    return _rebalanced(result) if change.is_lopsided(result) else result


def _is_prepared(A: Operand) -> bool:
    """Whether A is a prepared matrix itself, and not a cast or a multiple of one.

    If there is a cluster, A must also be persisted on it.
    """
    if not (A.known and A.known.history and A.known.history.name == A.name):
        return False
    return bool(A.future((A.name, 0, 0))) or current_client() is None


def _check_shape(A: da.Array, delta: Any) -> None:
    if np.isnan(delta.shape).any():
        raise ValueError("delta has unknown sizes: call .compute_chunk_sizes() first")
    lengths = zip(A.shape, delta.shape, strict=False)
    if delta.ndim != 2 or any(m != n and not np.isnan(m) for m, n in lengths):
        raise ValueError(
            f"delta has shape {delta.shape}, but the matrix has shape {A.shape}: give it "
            "the matrix's shape, as in coo_array((values, (rows, cols)), shape=A.shape)"
        )


def _known(A: da.Array) -> tuple[Matrix, History]:
    matrix = Operand.of(A).known
    assert matrix
    assert matrix.history
    return matrix, matrix.history


def _blocks(A: da.Array) -> list[Any]:
    """The chunks of a prepared matrix, or their futures."""
    operand = Operand.of(A)
    return [*map(operand.peek, operand.keys())]


class _Change:
    """One call of `update`: the tasks that merge ``delta`` into A, and their result."""

    def __init__(self, A: da.Array, delta: Any, replaces: bool) -> None:
        self.replaces = replaces
        self.A, (self.matrix, self.history) = A, _known(A)
        self.form = Form.of(A, dtype=np.result_type(A.dtype, delta.dtype))
        self.token, self.graph = uuid.uuid4().hex, dict[Key, Any]()
        self.name, self.parts = f"{UPDATED}-{self.token}", self._parts(delta)
        self.blocks = _blocks(A)
        futures = [block for block in self.blocks if isinstance(block, Future)]
        self.cluster = cluster_state(futures) if futures else ClusterState()
        self.has_recipes = _has_recipes(A)

    def _parts(self, delta: Any) -> dict[int, Any]:
        """The delta's `_Entries`, or a task for them, for each block that may change."""
        if isinstance(delta, da.Array):
            delta = rechunked(as_our_matrix(delta, "update"), self.A.chunks)
            graph = da.optimize(delta.__dask_graph__(), delta.__dask_keys__())
            self.graph.update(dask_private.convert_legacy_graph(graph))
            chunks = (TaskRef((delta.name, i, 0)) for i in range(delta.numblocks[0]))
            return {
                i: Task(None, _entries_of, x, self.replaces)
                for i, x in enumerate(chunks)
            }
        rows, columns, values, _ = _entries_of(delta, self.replaces)
        tops = np.cumsum([0, *self.A.chunks[0]])
        bounds, parts = rows.searchsorted(tops), {}
        is_cast = self.form.dtype != self.A.dtype
        for i, tidy in enumerate(self.history.tidy):
            own = slice(*bounds[i : i + 2])
            if own.stop > own.start or not tidy or is_cast:
                places = rows[own] - tops[i], columns[own]
                parts[i] = _Entries(*places, values[own], self.replaces)
        return parts

    def _worker(self, i: int) -> int | None:
        home = self.cluster.homes.get(getattr(self.blocks[i], "key", ""))
        return self.cluster.addresses.index(home) if home else None

    def _held(self, i: int) -> Any:
        if not isinstance(block := self.blocks[i], Future):
            return block
        self.graph[block.key] = block
        return TaskRef(block.key)

    def _add(self, key: Key, i: int, *call: Any) -> Key:
        """Add a task that runs on the worker of block ``i``."""
        pin = self.cluster.pin(self._worker(i), stays=True)
        self.graph[key] = pinned_task(key, pin, *call)
        return key

    def _recipe_limit(self, entries: Any) -> float:
        if not self.has_recipes:
            return -1
        if isinstance(entries, _Entries):
            return math.inf
        return max(_MOST_LAZY / len(self.blocks), _MOST_LAZY_EACH)

    def made(self) -> da.Array:
        """Run the merges, and return the new prepared matrix with updated statistics."""
        if not self.parts:
            return self.A.copy()
        matrix, history = self.matrix, self.history
        keys, footprints, needs, places = {}, {}, {}, {}
        tops = np.cumsum([0, *self.A.chunks[0]]).tolist()
        for i, entries in self.parts.items():
            source = self.blocks[i].key if isinstance(self.blocks[i], Future) else None
            step = _Step((self.name, i, 0), source, self._recipe_limit(entries))
            call = (_merged, self._held(i), entries, history.tidy[i], self.form, step)
            keys[i] = self._add((self.name, i, 0), i, *call)
            key = (f"spmm-statistics-{self.token}", i)
            footprints[i, 0] = self._add(key, i, footprint_of, TaskRef(keys[i]))
            if isinstance(entries, Task):
                key, most = (f"spmm-changes-{self.token}", i), MOST_CHANGES // len(tops)
                places[i] = self._add(key, i, _places, entries, tops[i], most)
        sizes = (sum(matrix.footprints[i].nnz for i in share) for share in matrix.needs)
        if not fits_a_worker(max(sizes, default=0), self.form.dtype, self.cluster):
            matrix = dataclasses.replace(matrix, needs={})
        for n, share in enumerate(matrix.needs):
            if any(i in keys for i, _ in share):
                own = (
                    TaskRef(keys[i]) if i in keys else self._held(i) for i, _ in share
                )
                key = (f"spmm-needs-{self.token}", n)
                needs[share] = self._add(key, share[0][0], rows_needed, *own)
        fetched = [*footprints.values(), *places.values()]
        found = self._run([*keys.values(), *needs.values()], fetched)
        changes = [
            found[places[i]] if i in places else _places(entries, tops[i], MOST_CHANGES)
            for i, entries in self.parts.items()
        ]
        blocks = {
            (self.name, i, 0): found[keys[i]] if i in keys else block
            for i, block in enumerate(self.blocks)
        }
        matrix = Matrix(
            {**matrix.footprints, **{i: found[key] for i, key in footprints.items()}},
            {**matrix.needs, **{share: found[key] for share, key in needs.items()}},
            history._replace(
                name=self.name,
                tidy=(True,) * len(blocks),
                ancestors=self._ancestors(changes),
            ),
        )
        return prepared(blocks, matrix, self.A.chunks, self.form)

    def _ancestors(self, changes: Sequence[Any]) -> tuple[Ancestor, ...]:
        """The new matrix's ancestors, with the changed positions if those are known.

        They aren't if a block had duplicates, since any of those may have cancelled.
        """
        are_known = all(self.history.tidy) and all(x is not None for x in changes)
        index = index_dtype(max(self.A.shape))
        places = np.concatenate(changes, axis=1, dtype=index) if are_known else None
        return ancestors_after(Operand.of(self.A), places)

    def _run(self, kept: list[Key], fetched: list[Key]) -> dict[Key, Any]:
        """Run the graph. Returns futures for the ``kept`` keys, and the others' values.

        Without a cluster, it returns values for all.
        """
        keys = [*kept, *fetched]
        if (client := self.cluster.client) is None:
            compute = get_scheduler(collections=[self.A])
            return dict(zip(keys, compute(self.graph, keys), strict=True))
        futures = client.get(self.graph, keys, sync=False)
        values = client.gather(futures[len(kept) :])
        return dict(zip(keys, [*futures[: len(kept)], *values], strict=True))

    def is_lopsided(self, result: da.Array) -> bool:
        """Whether the blocks have grown uneven enough to be cut again.

        They are compared with how `prepare` left them, since a few full rows may allow no
        better.
        """
        matrix, history = _known(result)
        now = np.array([footprint.nnz for footprint in matrix.footprints.values()])
        then = np.array(history.cut_for)
        shares = [[i for i, _ in share] for share in matrix.needs] or [[0]]
        loads = [[sizes[share].sum() for share in shares] for sizes in (now, then)]
        bounds = block_bounds(result.shape[0], result.dtype.itemsize, self.cluster)
        return bool(
            _unevenness(loads[0]) > UNEVEN * _unevenness(loads[1])
            or _unevenness(now) > _OUTGROWN * _unevenness(then)
            or now.max() > _OUTGROWN * max(bounds.nonzeros, then.max())
        )


def _unevenness(sizes: Sequence[int] | np.ndarray) -> float:
    return float((np.max(sizes) + _SLIGHT) / (np.mean(sizes) + _SLIGHT))


def _has_recipes(A: da.Array) -> bool:
    """Whether A is on a cluster, and small enough for the 64-bit indices of a `Patch`."""
    return bool(futures_of(A)) and math.prod(A.shape) < 2**63


def _rebalanced(A: da.Array) -> da.Array:
    """A in even blocks again. The scheduler gets a recipe for each new block."""
    result = prepared_in(A, _known(A)[1].model)
    if _has_recipes(A):
        old, function = _blocks(A), functools.partial(_made_again, Form.of(A))
        sources, recipes = overlaps(A.chunks[0], result.chunks[0]), {}
        for block, own in zip(_blocks(result), sources, strict=True):
            pieces = tuple(Piece(old[i].key, rows.start, rows.stop) for i, rows in own)
            recipes[block.key] = Recipe(function, A.shape[1], pieces)
        ask(old[0].client, "recipes", recipes=pickle.dumps(recipes))
    return result


def _entries_of(chunk: Any, replaces: bool) -> _Entries:
    block = (algebra.canonical if replaces else _canonical_without_cancelled)(
        host_block(chunk)
    )
    return _Entries(block.entry_rows(), block.indices, block.data, replaces)


def _places(entries: _Entries, top: int, most: int) -> np.ndarray | None:
    """The entries' rows and columns, for `Ancestor.places`; None if more than ``most``."""
    if len(entries.rows) > most:
        return None
    return np.array([entries.rows.astype("i8") + top, entries.columns])


def _canonical_without_cancelled(block: Block) -> Block:
    """The block with duplicates added up, and without those that cancel to zero."""
    tidy = algebra.canonical(block)
    if tidy.nnz == block.nnz or tidy.data.all():
        return tidy
    had_value = algebra.canonical(algebra.with_values(block, block.data != 0)).data
    return algebra.selected(tidy, (tidy.data != 0) | ~had_value)


def _merged(chunk: Any, entries: _Entries, tidy: bool, form: Form, step: _Step) -> Any:
    """Merge ``entries`` into a block, and leave the recipe in the task's metadata."""
    keep_freed_memory()
    block = Block.of_valid_csr(chunk).to_host()
    block = algebra.cast(
        block if tidy else _canonical_without_cancelled(block), form.dtype
    )
    stored = entries.values != 0 if entries.replaces else None
    block, *changes = cpu.merged(block, *entries[:3], stored)
    if len(entries.values) <= step.recipe_limit:
        height, width = block.shape
        patch = Patch(entries.rows.astype("i8") * width + entries.columns, *changes)
        function = functools.partial(_made_again, form)
        recipe = Recipe(function, width, (Piece(step.source, 0, height),), (patch,))
        task = get_worker().state.tasks.get(step.key)
        if task:  # unless it has been cancelled
            task.metadata[CHANGED] = pickle.dumps({step.key: recipe})
    return form.chunk(block, is_canonical=True)


def _made_again(form: Form, recipe: Recipe, chunks: Sequence[Any]) -> Any:
    """Rebuild a lost block from its recipe and the ``chunks`` that it came from."""
    parts = []
    for chunk, piece in zip(chunks, recipe.pieces, strict=True):
        rows = Block.of_valid_csr(chunk).to_host().rows(piece.start, piece.stop)
        parts.append(
            algebra.cast(_canonical_without_cancelled(rows), form.dtype).to_scipy()
        )
    block = Block.of_valid_csr(scipy.sparse.vstack(parts, "csr"))
    for patch in recipe.patches:
        places = np.divmod(patch.places, recipe.width)
        block, *_ = cpu.merged(block, *places, patch.values, patch.is_stored)
    return form.chunk(block, is_canonical=True)
