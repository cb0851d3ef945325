"""`update`: change some entries of a prepared matrix.

A block that a delta touches is merged with its part where it lies. The others keep their
futures. The scheduler remembers how each block was made, to make it again if its worker
dies, so a long run of updates would be a long chain of tasks. It is cut now and then.
"""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Future, get_worker

from dask_distspmm import _dask
from dask_distspmm.arrays.blockwise import Form, adopted, as_matrix, holds_sparse
from dask_distspmm.arrays.recutting import recut
from dask_distspmm.creation import block_bounds
from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.blocks import Block, host_block
from dask_distspmm.matrix import History, Matrix
from dask_distspmm.ops.preparation import (
    footprint_of,
    prepare,
    prepared,
    prepared_in,
    rows_needed,
)
from dask_distspmm.plan.cuts import UNEVEN
from dask_distspmm.run.cluster.pinning import pinned_task
from dask_distspmm.run.cluster.state import ClusterState, cluster_state, current_client
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.resources import keep_freed_memory, off_the_pool

#: The most updates of a block that the scheduler remembers.
_REMEMBERED = 8
#: Rows are cut again when a block has grown so many times more than the average one.
_OUTGROWN = 1.5
#: So few nonzeros make no block lopsided.
_SLIGHT = 64


class _Entries(NamedTuple):
    """Sorted and distinct. An index pointer would be as long as the block."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class _Gone(RuntimeError):
    """A block without a past isn't on its worker."""


@off_the_pool()
def update(A: Any, delta: Any) -> da.Array:
    """The prepared matrix ``A + delta``, without zeros, and without preparing it again.

    Only the blocks that ``delta`` touches are made anew. A stays valid, and shares the
    others. Once the blocks have grown uneven, the rows are cut again. Blocks until done.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Unless it comes from `prepare` or `update`, it is prepared first.
    delta : sparse matrix of A's shape, in memory or a Dask array
        To remove an entry, give its negative.

    Returns
    -------
    dask.array.Array
        Of the type that the sum has.

    Notes
    -----
    A block that has had more than eight updates can't be made again if its worker dies.
    Using it then raises an error, so keep a copy with `to_zarr` from time to time.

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
    if not (holds_sparse(delta) or isinstance(delta, da.Array)):
        raise TypeError(f"delta must be a sparse matrix, not {type(delta).__name__}")
    _check_shape(A := as_matrix(A, "update"), delta)
    if not _is_prepared(Operand.of(A)):
        _check_shape(A := prepare(A), delta)
    try:
        change = _Change(A, delta, forgets=True)
        result = change.made()
    except _Gone:  # Dask has moved or lost it a moment ago
        result = (change := _Change(A, delta, forgets=False)).made()
    return _recut(result) if change.is_lopsided(result) else result


def _is_prepared(A: Operand) -> bool:
    """With these very values, and on the cluster if there is one."""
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


class _Change:
    def __init__(self, A: da.Array, delta: Any, forgets: bool) -> None:
        self.A, self.forgets, (self.matrix, self.history) = A, forgets, _known(A)
        self.form = Form.of(A, dtype=np.result_type(A.dtype, delta.dtype))
        self.token, self.graph = uuid.uuid4().hex, dict[Key, Any]()
        self.name, self.parts = f"spmm-update-{self.token}", self._parts(delta)
        self.ages = list(self.history.ages)
        if isinstance(delta, da.Array):  # it may be made from any of A's blocks
            self.ages = [max(self.ages)] * len(self.ages)
        operand = Operand.of(A)
        self.blocks = [*map(operand.peek, operand.keys())]
        futures = [block for block in self.blocks if isinstance(block, Future)]
        self.cluster = cluster_state(futures) if futures else ClusterState()

    def _parts(self, delta: Any) -> dict[int, Any]:
        """Of each block that may change."""
        if isinstance(delta, da.Array):
            delta = recut(adopted(delta, "update"), self.A.chunks)
            self.graph.update(_dask.convert_legacy_graph(delta.__dask_graph__()))
            chunks = (TaskRef((delta.name, i, 0)) for i in range(delta.numblocks[0]))
            return {i: Task(None, _entries_of, x) for i, x in enumerate(chunks)}
        rows, columns, values = _entries_of(delta)
        tops = np.cumsum([0, *self.A.chunks[0]])
        bounds, parts = rows.searchsorted(tops), {}
        history, is_cast = self.history, self.form.dtype != self.A.dtype
        for i, (tidy, age) in enumerate(zip(history.tidy, history.ages, strict=True)):
            own = slice(*bounds[i : i + 2])
            if own.stop > own.start or not tidy or is_cast or age > _REMEMBERED:
                parts[i] = _Entries(rows[own] - tops[i], columns[own], values[own])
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
        """A task beside block ``i``."""
        pin = self.cluster.pin(self._worker(i), stays=True)
        self.graph[key] = pinned_task(key, pin, *call)
        return key

    def _is_to_forget(self, i: int) -> bool:
        is_old = self.ages[i] >= _REMEMBERED
        return self.forgets and is_old and self._worker(i) is not None

    def _made_early(self, blocks: set[int]) -> dict[int, Future[Any]]:
        """A Dask delta's parts beside these blocks, so that its past is forgotten too."""
        keys, checks = {}, []
        for i in blocks:
            part, name = self.parts[i], f"spmm-delta-{self.token}"
            keys[i] = self._add((name, i), i, part.func, *part.args)
            checks.append(self._add((f"{name}-made", i), i, len, TaskRef(keys[i])))
        found = self._run(list(keys.values()), checks) if keys else {}
        return {i: found[key] for i, key in keys.items()}

    def made(self) -> da.Array:
        if not self.parts:
            return self.A
        matrix, history, ages = self.matrix, self.history, self.ages
        keys, prints, needs = {}, {}, {}
        old = {i for i in self.parts if self._is_to_forget(i)}
        early = self._made_early({i for i in old if isinstance(self.parts[i], Task)})
        for i, entries in self.parts.items():
            entries = _Local(early[i].key) if i in early else entries
            if i in old:
                source, ages[i] = _Local(self.blocks[i].key), 0
            else:
                source, ages[i] = self._held(i), ages[i] + bool(self.cluster.client)
            call = (_merged, source, entries, history.tidy[i], self.form)
            keys[i] = self._add((self.name, i, 0), i, *call)
            key = (f"spmm-statistics-{self.token}", i)
            prints[i, 0] = self._add(key, i, footprint_of, TaskRef(keys[i]))
        for n, share in enumerate(matrix.needs):
            if any(i in keys for i, _ in share):
                own = (
                    TaskRef(keys[i]) if i in keys else self._held(i) for i, _ in share
                )
                key = (f"spmm-needs-{self.token}", n)
                needs[share] = self._add(key, share[0][0], rows_needed, *own)
        found = self._run([*keys.values(), *needs.values()], list(prints.values()))
        blocks = {
            (self.name, i, 0): found[keys[i]] if i in keys else block
            for i, block in enumerate(self.blocks)
        }
        matrix = Matrix(
            {**matrix.footprints, **{i: found[key] for i, key in prints.items()}},
            {**matrix.needs, **{share: found[key] for share, key in needs.items()}},
            history._replace(
                name=self.name, tidy=(True,) * len(ages), ages=tuple(ages)
            ),
        )
        return prepared(blocks, matrix, self.A.chunks, self.form.meta)

    def _run(self, kept: list[Key], fetched: list[Key]) -> dict[Key, Any]:
        """Futures of some keys if there is a cluster, and the values of others."""
        keys = [*kept, *fetched]
        if (client := self.cluster.client) is None:
            compute = get_scheduler(collections=[self.A])
            return dict(zip(keys, compute(self.graph, keys), strict=True))
        futures = client.get(self.graph, keys, sync=False)
        values = client.gather(futures[len(kept) :])
        return dict(zip(keys, [*futures[: len(kept)], *values], strict=True))

    def is_lopsided(self, result: da.Array) -> bool:
        """Beside how `prepare` left it, since a few full rows may allow no better."""
        matrix, history = _known(result)
        now = np.array([footprint.nnz for footprint in matrix.footprints.values()])
        then = np.array(history.cut_for)
        shares = [[i for i, _ in share] for share in matrix.needs] or [[0]]
        loads = [[sizes[share].sum() for share in shares] for sizes in (now, then)]
        most = block_bounds(
            result.shape[0], result.dtype.itemsize, self.cluster
        ).nonzeros
        return bool(
            _unevenness(loads[0]) > UNEVEN * _unevenness(loads[1])
            or _unevenness(now) > _OUTGROWN * _unevenness(then)
            or now.max() > _OUTGROWN * max(most, then.max())
        )


def _unevenness(sizes: Sequence[int] | np.ndarray) -> float:
    return float((np.max(sizes) + _SLIGHT) / (np.mean(sizes) + _SLIGHT))


def _recut(A: da.Array) -> da.Array:
    """The new blocks are made from the old ones, and so are older than any."""
    history = _known(A)[1]
    age, result = max(history.ages), prepared_in(A, history.model)
    matrix, history = _known(result)
    history = history._replace(ages=(age + bool(age),) * len(history.ages))
    matrix = dataclasses.replace(matrix, history=history)
    return prepared(dict(result.dask), matrix, result.chunks, _dask.meta_of(result))


def _entries_of(chunk: Any) -> _Entries:
    block = algebra.canonical(host_block(chunk))
    return _Entries(block.entry_rows(), block.indices, block.data)


@dataclasses.dataclass(frozen=True)
class _Local:
    """A value that lies on the worker, read without the scheduler knowing of it."""

    key: Key

    def read(self) -> Any:
        try:
            return get_worker().data[self.key]
        except KeyError:
            raise _Gone(
                "a worker that held a block of an updated matrix is gone, and only a "
                f"block's last {_REMEMBERED} updates are remembered: read the matrix "
                "again, from a copy that dsp.to_zarr has saved"
            ) from None


def _merged(chunk: Any, entries: Any, tidy: bool, form: Form) -> Any:
    keep_freed_memory()
    chunk, entries = (
        x.read() if isinstance(x, _Local) else x for x in (chunk, entries)
    )
    block = algebra.cast(Block.of_valid_csr(chunk).to_host(), form.dtype)
    if not tidy:
        block = algebra.without_zeros(algebra.canonical(block))
    return form.chunk(cpu.merged(block, *entries), is_canonical=True)
