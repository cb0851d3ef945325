"""`Tasks` collects a product's tasks, and `ProductLayer` holds them in Dask's graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast
from zlib import crc32

import dask.array as da
from dask.base import clone_key
from dask.graph_manipulation import chunks
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.typing import Key
from distributed import Future

from dask_distspmm.comm.calls import Label
from dask_distspmm.plan.outlook import Outlook
from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime.cluster.pins import Pin, noted, pinned_task
from dask_distspmm.runtime.cluster.plugins import announce
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.records import Note

Reader = TypeVar("Reader")
#: With more graph edges than this for each reader and input, one directory task lists the
#: far inputs instead.
_EDGES = 16


class Tasks(dict[Key, Any]):
    #: The suffix of the names of tasks that belong to this product alone.
    token = ""
    #: Whether tasks are pinned even on one worker, which they must be to use its cache.
    always_pins = False

    def __init__(self, cluster: ClusterState) -> None:
        self.cluster = cluster
        self.numbers = itertools.count()
        #: The futures that tasks read, by key. The graph has to hold them too.
        self.futures: dict[Key, Future[Any]] = {}

    def key(self, step: str) -> Key:
        return (f"spmm-{step}-{self.token}", next(self.numbers))

    def held(self, future: Future[Any]) -> TaskRef:
        """Refer to a future by its own key, which saves a task that renames it."""
        self.futures[future.key] = future
        return TaskRef(future.key)

    def add(
        self,
        key: Key,
        worker: int | None,
        function: Callable[..., Any],
        *args: Any,
        **manner: Any,
    ) -> TaskRef:
        """Add a task pinned to ``worker``. ``manner`` has the other fields of its `Pin`."""
        cluster, pin = self.cluster, self.cluster.pin(worker)
        if self.always_pins and len(cluster.addresses) == 1 and not cluster.imagined:
            pin = Pin(cluster.addresses[0], 0)
        self[key] = pinned_task(key, pin and pin._replace(**manner), function, *args)
        return TaskRef(key)

    def far(
        self,
        key: Key,
        labels: Mapping[Reader, Sequence[Label]],
        find: Callable[[Label], Any],
    ) -> dict[Reader, Task | TaskRef]:
        """For each reader, the last argument of its task: its far inputs, by label.

        If that takes many edges, they all read one directory, which gets ``key``.
        """
        if directory := self.directory(key, labels, find):
            return dict.fromkeys(labels, directory)
        found = {label: find(label) for label in _every(labels)}
        return {reader: by_label(own, found) for reader, own in labels.items()}

    def directory(
        self,
        key: Key,
        labels: Mapping[Reader, Sequence[Label]],
        find: Callable[[Label], Any],
    ) -> TaskRef | None:
        """Add a task that lists all far inputs; None if direct edges are few enough."""
        every = _every(labels)
        if sum(map(len, labels.values())) <= _EDGES * (len(labels) + len(every)):
            return None
        inputs = by_label(every, {label: find(label) for label in every})
        return self.add(key, 0, dict, inputs, far=True, urgent=True)

    def graph(self, name: str, *operands: Operand) -> HighLevelGraph:
        """The whole graph, once all tasks are made.

        Products may share these tasks' keys, but not a layer of them: Dask merges
        layers by name, and each product has only the tasks that it needs.
        """
        graph: Any = on_top(name, ProductLayer(dict(self)), *operands)
        if self.futures:
            held = f"prepared-{name}"
            graph.layers[held] = MaterializedLayer(self.futures)
            graph.dependencies[held] = set()
            graph.dependencies[name].add(held)
        return cast(HighLevelGraph, graph)

    def announce(
        self, name: str, plan: Plan, outlook: Outlook, digest: str, room: float
    ) -> None:
        """Send the plan to the scheduler for the report, and label the result's tasks.

        If there is no cluster yet, those tasks carry the plan itself. They also carry
        ``room``, the memory that `spill` lets a local scheduler use.
        """
        cluster, note = (
            self.cluster,
            Note(self.cluster.addresses, plan, outlook=outlook),
        )
        label: str | Note = note
        if cluster.client and cluster.addresses:
            rest = crc32(repr((cluster.addresses, outlook)).encode())
            label = f"{digest}-{plan.n_tasks}-{rest}"
            announce(cluster.client, label, note)
        for key, task in self.items():
            if key[0] == name:  # type: ignore[index]
                self[key] = noted(task, label, room)


def _every(labels: Mapping[Any, Sequence[Label]]) -> list[Label]:
    return list(dict.fromkeys(itertools.chain(*labels.values())))


def by_label(labels: Iterable[Any], found: Mapping[Any, Any]) -> Task:
    """A nested task that gives a dict of the ``found`` values for some labels."""
    own = tuple(dict.fromkeys(labels))
    return Task(None, _labelled, own, *(found[label] for label in own))


def _labelled(labels: Sequence[Label], *values: Any) -> dict[Label, Any]:
    return dict(zip(labels, values, strict=True))


class ProductLayer(MaterializedLayer):
    #: If its result is sparse, the name of the array whose pattern that has.
    pattern_of: str | None = None
    #: For `dsp.plan`, so it stays on the client.
    plan: Plan | None = None
    #: Of a product of two sparse matrices, for `topk`. They stay on the client too.
    factors: tuple[da.Array, da.Array] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("plan", "factors")}

    def clone(
        self, keys: set[Key], seed: Hashable, bind_to: Key | None = None
    ) -> tuple[Layer, bool]:
        """For `dask.graph_manipulation`. Dask's own misses references inside a `Task`."""
        nodes: dict[Key, Any] = {
            k: x for k, x in self.items() if isinstance(x, Task | Alias | DataNode)
        }
        others = MaterializedLayer({k: x for k, x in self.items() if k not in nodes})
        layer, bound = others.clone(keys, seed, bind_to)
        cloned = dict(layer)
        for key, task in nodes.items():
            if key in keys:
                key = clone_key(key, seed)
                renamed = {k: clone_key(k, seed) for k in task.dependencies & keys}
                task = task.substitute(renamed, key=key)
                if bind_to is not None and not renamed:
                    task, bound = Task(key, chunks.bind, task, TaskRef(bind_to)), True
            cloned[key] = task
        return ProductLayer(cloned), bound
