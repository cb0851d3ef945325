"""A loop as Dask tasks, and its results as Dask arrays. For two ranks::

    blocks, tiles - rank 0 - outline -+            +- rank 0's rows of each array
                      ║               +- outlines -+
    blocks, tiles - rank 1 - outline -+            +- rank 1's

Only the outlines tell what the function returns, so the last tasks are submitted after.
"""

from __future__ import annotations

import contextlib
import math
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from distributed import Future, futures_of, wait
from distributed.protocol.pickle import dumps

from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime.cluster.names import RANK
from dask_distspmm.runtime.cluster.pins import noted, pinned_task
from dask_distspmm.runtime.cluster.plugins import ask
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.graphs import on_top, run_all
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.spmd import outlines, task
from dask_distspmm.runtime.spmd.outlines import (
    Dense,
    MixedRuns,
    Outline,
    Verdict,
    judged,
)
from dask_distspmm.runtime.spmd.progress import Progress
from dask_distspmm.runtime.spmd.share import Cuts
from dask_distspmm.runtime.spmd.task import Body

_POLL = 0.25
_SECOND_RUN = (
    "This was a second run, on unequal shares: the function had returned an array that "
    "may be as long as each rank's share only by chance."
)
SecondOpinion = Callable[[], Sequence[Verdict]]


class Shared:
    """A matrix as it is shared out among the workers of a cluster, or held by one rank."""

    def __init__(
        self,
        source: Operand,
        blocks: Sequence[Sequence[Any]],
        cuts: Cuts,
        cluster: ClusterState,
    ) -> None:
        """``blocks`` has, for each rank, tasks to nest that read ``source``."""
        self.source, self.blocks, self.cuts, self.cluster = (
            source,
            blocks,
            cuts,
            cluster,
        )

    def call(
        self,
        body: Body,
        arrays: Sequence[da.Array],
        second_opinion: SecondOpinion | None = None,
    ) -> Any:
        """Each array has one chunk for each rank.

        A ``second_opinion`` comes from a run on other shares, where a verdict is in doubt.
        """
        if self.cluster.client is None:
            return self._here(body, arrays)
        while True:  # for as long as workers are lost just as the ranks return
            with contextlib.closing(Launch(self, body, arrays)) as launch:
                found = launch.outlines()  # which raises an argument's own MixedRuns
                with contextlib.suppress(MixedRuns):
                    return launch.results(found, second_opinion)

    def verdicts(self, body: Body, arrays: Sequence[da.Array]) -> list[Verdict]:
        with contextlib.closing(Launch(self, body, arrays)) as launch:
            return judged(launch.outlines(), self.cuts)

    def plan(self) -> Plan:
        """For a report, which has no more of a loop's plan than its sizes."""
        network, known = self.cluster.network, self.source.known
        none = np.broadcast_to(0.0, (network.workers,) * 2)
        return Plan(
            *(network, none, len(self.blocks), math.nan),
            shape=(self.cuts.rows[-1], self.cuts.columns[-1], math.nan),
            nnz=sum(f.nnz for f in known.footprints.values()) if known else None,
            choices={},
            exact=False,
            relocation=none,
            holdings=none[0],
            density=none,
            tile_bounds=np.array(self.cuts.columns),
            owners=tuple(range(len(self.blocks))),
        )

    def fetched(self, arrays: Sequence[da.Array] = ()) -> tuple[list[Any], list[Any]]:
        """The only rank's blocks and tiles."""
        work = [*self.blocks[0], *(Task(None, _same, _tile(x, 0)) for x in arrays)]
        sources = (self.source, *map(Operand.of, arrays))
        found = run_all(f"spmd-inputs-{uuid.uuid4().hex}", work, *sources)
        return found[: len(self.blocks[0])], found[len(self.blocks[0]) :]

    def _here(self, body: Body, arrays: Sequence[da.Array]) -> Any:
        blocks, tiles = self.fetched(arrays)
        result = task.here(self.cuts, body, blocks, *tiles)
        items = list(outlines.items(result))
        for n, x in enumerate(items):
            if outlines.is_dense(x):
                name = f"spmd-result-{uuid.uuid4().hex}"
                layer = {(name, *_index(x, 0)): x}
                items[n] = _array(layer, name, [Dense(len(x), x[:0].copy())])
        return outlines.packed(outlines.kind_of(result), items)


class Launch:
    """Its ranks run until they return, or until it is closed or dropped."""

    def __init__(
        self,
        shared: Shared,
        body: Body,
        arrays: Sequence[da.Array],
        serves: bool = False,
    ) -> None:
        """One that ``serves`` a caller never returns, and is meant to be closed."""
        cuts, cluster = shared.cuts, shared.cluster
        assert cluster.client
        self.cuts, self.cluster, self.client = cuts, cluster, cluster.client
        self.token = token = uuid.uuid4().hex
        self.name, self.last = name, last = f"{RANK}-{token}", f"spmd-outlines-{token}"
        pickled, layer = DataNode(None, dumps(body)), dict[Any, Any]()
        note = Note(cluster.addresses, shared.plan(), body.name, serves)
        for rank, blocks in enumerate(shared.blocks):
            node = None if cuts.on_device else int(cluster.network.node_of[rank])
            inputs = (List(*blocks), *(_tile(x, rank) for x in arrays))
            call: tuple[Any, ...] = (
                task.on_worker,
                name,
                rank,
                node,
                cuts,
                pickled,
                *inputs,
            )
            own = pinned_task((name, rank), cluster.pin(rank), *call)
            layer[name, rank] = noted(own, note)
            key = (f"spmd-outline-{token}", rank)
            call = (outlines.outline, TaskRef((name, rank)), rank)
            layer[key] = pinned_task(key, cluster.pin(rank), *call)
        each = (TaskRef(key) for key in layer if key[0] != name)
        layer[last] = pinned_task(last, None, list, List(*each))
        graph = on_top(name, layer, shared.source, *map(Operand.of, arrays))
        keys = [last, *((name, rank) for rank in range(len(shared.blocks)))]
        held = self.client.persist([Delayed(key, graph, layer=name) for key in keys])
        self.futures: list[Future[Any]] = [futures_of(each)[0] for each in held]

    def close(self) -> None:
        """Now, though a traceback may keep this object for long."""
        for future in self.futures:
            future.release()

    def outlines(self) -> list[Outline]:
        # Not `wait` with a timeout, whose tracebacks would keep the results in a cycle.
        ended = threading.Event()
        self.futures[0].add_done_callback(lambda _: ended.set())
        with Progress() as progress:
            while not (ended.wait(_POLL) or self.futures[0].done()):
                if progress.is_due():
                    progress.show(ask(self.client, "loop", name=self.name)["progress"])
        return self.futures[0].result()

    def results(
        self, found: Sequence[Outline], second_opinion: SecondOpinion | None
    ) -> Any:
        first, verdicts = found[0], judged(found, self.cuts)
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
            self._joined(n, parts if is_rows[n] else parts[:1], first.run)
            if isinstance(parts[0], Dense)
            else parts[0].value
            for n, (parts, *_) in enumerate(verdicts)
        ]
        places = [n for n, x in enumerate(first.items) if isinstance(x, Dense)]
        arrays = self.client.persist([items[n] for n in places]) if places else []
        for n, array in zip(places, arrays, strict=True):
            items[n] = array
        made = wait(arrays).done
        if failed := [future for future in made if future.status == "error"]:
            self.futures += made  # for `close`
            failed[0].result()
        return outlines.packed(first.kind, items)

    def _joined(self, n: int, parts: Sequence[Dense], run: str) -> da.Array:
        name, layer = f"spmd-result-{n}{self.token[1:]}", dict[Any, Any]()
        for rank, part in enumerate(parts):
            key: Any = (name, *_index(part.meta, rank))
            returned, first = TaskRef((self.name, rank)), (run, part.fingerprint)
            call = (outlines.item, returned, n, first, TaskRef(self.last))
            layer[key] = pinned_task(key, self.cluster.pin(rank), *call)
        futures = {future.key: future for future in self.futures}
        layers = {self.name: futures, name: layer}
        graph = HighLevelGraph(layers, {self.name: set(), name: {self.name}})
        return _array(graph, name, parts)


def _index(like: Any, rank: int) -> tuple[int, ...]:
    return (rank, *[0] * (like.ndim - 1))


def _tile(array: da.Array, rank: int) -> TaskRef:
    return TaskRef((array.name, *_index(array, rank)))


def _array(graph: Any, name: str, parts: Sequence[Dense]) -> da.Array:
    meta = parts[0].meta
    chunks = (tuple(part.length for part in parts), *((n,) for n in meta.shape[1:]))
    return da.Array(graph, name, chunks, meta=meta)


def _same(x: Any) -> Any:
    return x
