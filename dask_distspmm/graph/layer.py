"""A product's tasks as they are made, and the layer that then holds them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from dask.base import clone_key
from dask.graph_manipulation import chunks
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_distspmm.cluster.pinning import Pin, PinnedCall, pinned_task
from dask_distspmm.cluster.survey import Survey
from dask_distspmm.planning.plan import Plan


class Tasks(dict[Key, Any]):
    #: Ends the names of the tasks that are this product's alone.
    token = ""
    #: What the loads and messages that are being made now have to wait for.
    gate: tuple[Key, ...] = ()

    def __init__(self, cluster: Survey) -> None:
        self.cluster = cluster
        self.numbers = itertools.count()

    def key(self, step: str) -> Key:
        return (f"spmm-{step}-{self.token}", next(self.numbers))

    def add(
        self,
        key: Key,
        worker: int | None,
        function: Callable[..., Any],
        *args: Any,
        **manner: Any,
    ) -> TaskRef:
        """``manner`` has the fields of a `Pin`, after the worker."""
        pin = self.cluster.pin(worker)
        if manner.get("after") and not pin and len(self.cluster.addresses) == 1:
            pin = Pin(self.cluster.addresses[0], 0)
        self[key] = pinned_task(key, pin and pin._replace(**manner), function, *args)
        return TaskRef(key)

    def announce(self, name: str, plan: Plan) -> None:
        """Have the result's tasks carry the plan to the scheduler, for its report."""
        if not self.cluster.addresses or self.cluster.imagined:
            return
        note = (self.cluster.addresses, plan)
        for key, task in self.items():
            if key[0] == name:  # type: ignore[index]
                call = task.func
                function, pin = (
                    (call.function, call.pin)
                    if isinstance(call, PinnedCall)
                    else (call, None)
                )
                self[key] = type(task)(key, PinnedCall(function, pin, note), *task.args)


class ProductLayer(MaterializedLayer):
    def clone(
        self, keys: set[Key], seed: Hashable, bind_to: Key | None = None
    ) -> tuple[Layer, bool]:
        """For `dask.graph_manipulation`. Dask's own misses references inside a `Task`."""
        cloned: dict[Key, Any] = {}
        bound = False
        for key, task in self.items():
            if key in keys:
                key = clone_key(key, seed)
                renamed = {k: clone_key(k, seed) for k in task.dependencies & keys}
                task = task.substitute(renamed, key=key)
                if bind_to is not None and not renamed:
                    task, bound = Task(key, chunks.bind, task, TaskRef(bind_to)), True
            cloned[key] = task
        return ProductLayer(cloned), bound
