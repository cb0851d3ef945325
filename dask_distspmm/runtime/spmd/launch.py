"""Submit a loop's ranks as Dask tasks, and return its results as Dask arrays. For two::

    local matrix, tiles - rank 0 -+- rank 0's rows of the first array
                            ║     X
    local matrix, tiles - rank 1 -+- rank 1's

Each chunk of a result depends on all ranks, though it reads only its own, so that all run
again if it is lost. What the function returns isn't known until the ranks send their
`Outline`s. Most functions return one array. So the tasks that extract the first array, or
all that `Body.ndims` announces, are submitted with the ranks, and any others afterwards.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from distributed import Future
from distributed.protocol.pickle import dumps

from dask_distspmm.comm.calls import itself
from dask_distspmm.plan.arrangement import Arrangement
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.cluster.names import RANK
from dask_distspmm.runtime.cluster.pins import noted
from dask_distspmm.runtime.cluster.plugins import ask
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.graphs import on_top, run_all, submitted
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.spmd import outlines, task
from dask_distspmm.runtime.spmd.outlines import Dense, MixedRuns, Outline, Verdict
from dask_distspmm.runtime.spmd.progress import Progress
from dask_distspmm.runtime.spmd.setup import Setup, finished, has_failed
from dask_distspmm.runtime.spmd.share import Context
from dask_distspmm.runtime.spmd.task import Body

_POLL, _MOST_TRIES = 0.1, 10
_SECOND_RUN = (
    "This was a second run, on unequal shares: the function had returned an array that "
    "may be as long as each rank's share only by chance."
)
SecondOpinion = Callable[[], Sequence[Verdict]]


class Renumbered(NamedTuple):
    """How the rows of a renumbered copy of A map to the rows that the caller sees."""

    #: The layout of the arguments and results.
    layout: Layout
    arrangement: Arrangement
    #: For each rank, a future of the permutation: the original row at each new position.
    futures: Sequence[Future[Any]]


class Shared(NamedTuple):
    """A matrix as it is shared out among the workers of a cluster, or held by one rank."""

    #: The array that the setup's blocks are read from.
    source: Operand
    setup: Setup
    cluster: ClusterState
    order: Renumbered | None = None

    @property
    def layout(self) -> Layout:
        """The layout of the arguments and results."""
        return (self.order or self.setup).layout

    def call(
        self,
        body: Body,
        arrays: Sequence[da.Array],
        second_opinion: SecondOpinion | None = None,
    ) -> Any:
        """Run ``body`` on all ranks and return its result. Each array has a chunk per rank.

        If it is unclear whether a result has each rank's own rows, ``second_opinion``
        runs the function again on unequal shares to decide.
        """
        if self.cluster.client is None:
            return self._here(body, arrays)
        for tries in itertools.count(1):  # workers may be lost just as the ranks return
            with contextlib.closing(Launch(self, body, arrays)) as launch:
                try:
                    return launch.results(second_opinion)
                except MixedRuns as error:
                    is_from_an_argument = error.loop != launch.name
                    if is_from_an_argument or tries == _MOST_TRIES:
                        raise

    def verdicts(self, body: Body, arrays: Sequence[da.Array]) -> list[Verdict]:
        with contextlib.closing(Launch(self, body, arrays)) as launch:
            return outlines.judged(launch.outlines(), self.layout)

    def alone(
        self, show: Callable[[str], None], arrays: Sequence[da.Array] = ()
    ) -> tuple[Context, list[Any]]:
        """Without a cluster: the only rank's context, and the computed ``arrays``."""
        (blocks,), (local,) = self.setup.blocks, self.setup.locals
        work = [*blocks, *(Task(None, itself, _tile(x, 0)) for x in arrays)]
        sources = (self.source, *map(Operand.of, arrays))
        found = run_all(f"spmd-inputs-{uuid.uuid4().hex}", work, *sources)
        return task.alone(local, found[: len(blocks)], show), found[len(blocks) :]

    def _here(self, body: Body, arrays: Sequence[da.Array]) -> Any:
        with Progress() as progress:
            context, tiles = self.alone(progress.show, arrays)
            result = task.here(context, body, tiles)
        items = list(outlines.items(result))
        for n, x in enumerate(items):
            if outlines.is_dense(x):
                name = f"spmd-result-{uuid.uuid4().hex}"
                items[n] = _array(name, [x], [Dense(len(x), x[:0].copy())])
        return outlines.packed(outlines.kind_of(result), items)


class Launch:
    """A submitted loop. Its ranks run until they return, or it is closed or dropped."""

    def __init__(
        self,
        shared: Shared,
        body: Body,
        arrays: Sequence[da.Array],
        serves: bool = False,
    ) -> None:
        """``serves`` marks a loop that answers requests until closed: see `OpenLoop`."""
        source, setup, cluster, order = shared
        assert cluster.client
        self.layout, self.cluster, self.client = shared.layout, cluster, cluster.client
        self.token = uuid.uuid4().hex
        self.name = name = f"{RANK}-{self.token}"
        self.ranks = [(name, rank) for rank in range(setup.layout.ranks)]
        #: Whether the scheduler may be keeping the ranks' results for this client.
        self.is_holding = True
        layer, about = (
            Tasks(cluster),
            (name, self.client.id, DataNode(None, dumps(body))),
        )
        note = Note(cluster.addresses, setup.plan, body.name, serves)
        for rank, (local, blocks) in enumerate(
            zip(setup.locals, setup.blocks, strict=True)
        ):
            moves = order and List(
                DataNode(None, order.layout.rows),
                DataNode(None, order.arrangement),
                layer.held(order.futures[rank]),
            )
            inputs = (local, List(*blocks), moves, *(_tile(x, rank) for x in arrays))
            key = DataNode(None, local.key)
            layer.add((name, rank), rank, task.on_worker, *about, key, *inputs)
            layer[name, rank] = noted(layer[name, rank], note)
        # Guess each result's number of axes. If that is right, these keys are its chunks'
        # own.
        ndims = body.ndims or [arrays[0].ndim if arrays else 2]
        #: For each array that is expected, its keys.
        self.expected = [
            self._items(layer, n, ndim, len(self.ranks)) for n, ndim in enumerate(ndims)
        ]
        keys = [*itertools.chain(*self.expected)]
        sources = (source, *map(Operand.of, arrays))
        tasks = {**layer, **layer.futures, **setup.futures}
        self.futures = self._submit(tasks, keys, *sources)

    def _items(self, layer: Tasks, n: int, ndim: int, ranks: int) -> list[Key]:
        """Add the tasks that extract the n-th array from the first ``ranks`` ranks."""
        name, layer.token = self._result_name(n), self.token
        far = other_ranks(layer, self.name, len(self.ranks))
        keys: list[Key] = [(name, rank, *[0] * (ndim - 1)) for rank in range(ranks)]
        for rank, key in enumerate(keys):
            call = (outlines.item, TaskRef(self.ranks[rank]), n, self.name, far[rank])
            layer.add(key, rank, *call, far=True)
        return keys

    def _result_name(self, n: int) -> str:
        return f"spmd-result-{n}{self.token[1:]}"

    def _submit(
        self, layer: Mapping[Key, Any], keys: Sequence[Key], *sources: Operand
    ) -> list[Future[Any]]:
        return submitted(self.client, on_top(self.name, layer, *sources), keys)

    def _future(self, key: Key) -> Future[Any]:
        """A future for a key that the scheduler is keeping for this client."""
        return Future(key, self.client)

    def close(self) -> None:
        """Release the futures now, since a traceback may keep this object alive."""
        held = map(self._future, self.ranks * self.is_holding)
        for future in (*self.futures, *held):
            future.release()

    def outlines(self) -> list[Outline]:
        """Wait for the ranks, showing their progress, and return their outlines."""
        answer: dict[str, Any] = {"outlines": ()}
        with Progress() as progress:
            while not answer["outlines"]:
                for failed in filter(has_failed, self.futures):
                    failed.result()
                answer = ask(self.client, "outlines", name=self.name, patience=_POLL)
                if progress.is_due() and answer["progress"]:
                    progress.show(answer["progress"])
        found = [*map(pickle.loads, answer["outlines"])]
        self.is_holding = any(len(x.fingerprints()) > len(self.expected) for x in found)
        return found

    def results(self, second_opinion: SecondOpinion | None) -> Any:
        """Wait for the ranks, and return the function's result with Dask arrays."""
        found = self.outlines()
        verdicts = outlines.judged(found, self.layout)
        is_rows = [verdict.is_rows for verdict in verdicts]
        doubts = [n for n, verdict in enumerate(verdicts) if verdict.is_doubtful]
        if doubts and second_opinion:
            try:
                others = second_opinion()
            except Exception as error:
                error.add_note(_SECOND_RUN)
                raise
            for n in doubts:
                is_rows[n] = others[n].is_rows
        items = [
            (parts if rows else parts[:1]) if isinstance(parts[0], Dense) else parts[0]
            for rows, (parts, *_) in zip(is_rows, verdicts, strict=True)
        ]
        dense = [x for x in items if not isinstance(x, outlines.Other)]
        layer = Tasks(self.cluster)
        keys, later = list[Key](), list[Key]()
        for n, parts in enumerate(dense):
            if n < len(self.expected):
                keys += self.expected[n][: len(parts)]
            else:
                later += self._items(layer, n, parts[0].meta.ndim, len(parts))
        made = [future for future in self.futures if future.key in keys]
        if layer:
            ranks = dict[Key, Any](
                zip(self.ranks, map(self._future, self.ranks), strict=True)
            )
            self.futures += ranks.values()
            made += (submitted_later := self._submit(layer | ranks, later))
            self.futures += submitted_later
        futures = map(self._future, keys + later)
        arrays = (
            _array(self._result_name(n), [next(futures) for _ in parts], parts)
            for n, parts in enumerate(dense)
        )
        values = [
            x.value if isinstance(x, outlines.Other) else next(arrays) for x in items
        ]
        finished(made)
        return outlines.packed(found[0].kind, values)


def other_ranks(layer: Tasks, name: str, ranks: int) -> Mapping[int, Any]:
    """For each rank, a far argument that makes a task depend on all the other ranks."""
    every = [("rank", rank) for rank in range(ranks)]
    others = {rank: every[:rank] + every[rank + 1 :] for rank in range(ranks)}
    return layer.far(layer.key("results"), others, lambda x: TaskRef((name, x[1])))


def _tile(array: da.Array, rank: int) -> TaskRef:
    return TaskRef((array.name, rank, *[0] * (array.ndim - 1)))


def _array(name: str, chunks: Sequence[Any], parts: Sequence[Dense]) -> da.Array:
    meta = parts[0].meta
    layer = {(name, rank, *[0] * (meta.ndim - 1)): x for rank, x in enumerate(chunks)}
    lengths = (tuple(part.length for part in parts), *((n,) for n in meta.shape[1:]))
    return da.Array(layer, name, lengths, meta=meta)
