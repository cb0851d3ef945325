"""A loop as Dask tasks, and its results as Dask arrays. For two ranks::

    blocks, tiles - rank 0 - outline -+            +- rank 0's rows of each array
                      ║               +- outlines -+
    blocks, tiles - rank 1 - outline -+            +- rank 1's

Only the outlines tell what the function returns, so the last tasks are submitted after.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from distributed import Future, futures_of, wait
from distributed.protocol.pickle import dumps

from dask_distspmm.plan.plan import Plan
from dask_distspmm.run.cluster.names import RANK
from dask_distspmm.run.cluster.pinning import noted, pinned_task
from dask_distspmm.run.cluster.plugins import ask
from dask_distspmm.run.cluster.state import ClusterState
from dask_distspmm.run.loop import task
from dask_distspmm.run.loop.progress import Progress
from dask_distspmm.run.loop.share import Cuts
from dask_distspmm.run.loop.task import Body, Rows
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.reports.runs import Note
from dask_distspmm.run.stacking import on_top, run_all

_POLL = 0.25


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

    def call(self, body: Body, arrays: Sequence[da.Array]) -> Any:
        """Each array has one chunk for each rank."""
        if self.cluster.client is None:
            return self._here(body, arrays)
        with contextlib.closing(Launch(self, body, arrays)) as launch:
            return launch.results()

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
        kind, items = task.outline(result, 0)
        for n, item in enumerate(items):
            if isinstance(item, Rows):
                name = f"spmd-result-{uuid.uuid4().hex}"
                layer = {(name, *_index(item.meta, 0)): task.items(result)[n]}
                items[n] = _array(layer, name, [item])
        return task.packed(kind, items)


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
        self.cluster, self.client = cluster, cluster.client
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
            call = (task.outline, TaskRef((name, rank)), rank)
            layer[key] = pinned_task(key, cluster.pin(rank), *call)
        outlines = (TaskRef(key) for key in layer if key[0] != name)
        layer[last] = pinned_task(last, None, list, List(*outlines))
        graph = on_top(name, layer, shared.source, *map(Operand.of, arrays))
        keys = [last, *((name, rank) for rank in range(len(shared.blocks)))]
        held = self.client.persist([Delayed(key, graph, layer=name) for key in keys])
        self.futures: list[Future[Any]] = [futures_of(each)[0] for each in held]

    def close(self) -> None:
        """Now, though a traceback may keep this object for long."""
        for future in self.futures:
            future.release()

    def results(self) -> Any:
        # Not `wait` with a timeout, whose tracebacks would keep the results in a cycle.
        ended = threading.Event()
        self.futures[0].add_done_callback(lambda _: ended.set())
        with Progress() as progress:
            while not (ended.wait(_POLL) or self.futures[0].done()):
                if progress.is_due():
                    progress.show(ask(self.client, "loop", name=self.name)["progress"])
        kind, columns = _compared(self.futures[0].result())
        items = [
            self._joined(n, column) if isinstance(column[0], Rows) else column[0]
            for n, column in enumerate(columns)
        ]
        places = [n for n, column in enumerate(columns) if isinstance(column[0], Rows)]
        arrays = self.client.persist([items[n] for n in places]) if places else []
        for n, array in zip(places, arrays, strict=True):
            items[n] = array
        wait(arrays)
        return task.packed(kind, items)

    def _joined(self, n: int, parts: Sequence[Rows]) -> da.Array:
        name, layer = f"spmd-result-{n}{self.token[1:]}", dict[Any, Any]()
        for rank in range(len(parts)):
            key: Any = (name, *_index(parts[0].meta, rank))
            call = (task.item, TaskRef((self.name, rank)), n, TaskRef(self.last))
            layer[key] = pinned_task(key, self.cluster.pin(rank), *call)
        futures = {future.key: future for future in self.futures}
        layers = {self.name: futures, name: layer}
        graph = HighLevelGraph(layers, {self.name: set(), name: {self.name}})
        return _array(graph, name, parts)


def _compared(outlines: Sequence[Any]) -> tuple[type | None, list[tuple[Any, ...]]]:
    """The type of tuple, and for each item what every rank has for it."""

    def described(kind: type | None, items: Sequence[Any]) -> str:
        words = [
            f"{type(x.meta).__module__} array of {x.meta.dtype} with rows of shape "
            f"{x.meta.shape[1:]}"
            if isinstance(x, Rows)
            else "no array"
            for x in items
        ]
        return f"({', '.join(words)})" if kind else words[0]

    if any(isinstance(x, Rows) for _, items in outlines for x in items):
        first, *others = itertools.starmap(described, outlines)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    "the ranks' results can't be joined by rows: rank 0 returned "
                    f"{first}, but rank {rank} returned {other}"
                )
    else:
        outlines = outlines[:1]
    return outlines[0][0], list(zip(*(items for _, items in outlines), strict=True))


def _index(like: Any, rank: int) -> tuple[int, ...]:
    return (rank, *[0] * (like.ndim - 1))


def _tile(array: da.Array, rank: int) -> TaskRef:
    return TaskRef((array.name, *_index(array, rank)))


def _array(graph: Any, name: str, parts: Sequence[Rows]) -> da.Array:
    meta = parts[0].meta
    chunks = (tuple(part.length for part in parts), *((n,) for n in meta.shape[1:]))
    return da.Array(graph, name, chunks, meta=meta)


def _same(x: Any) -> Any:
    return x
