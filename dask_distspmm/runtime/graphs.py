"""Put a layer of tasks on top of some arrays' graphs, and run it.

Such a graph is optimized as an array's is. If the scheduler gets one key both fused and
unfused, it warns (dask/dask#9888).
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import normalize_token
from dask.typing import Key
from distributed import Client, Future

from dask_distspmm.runtime.operands import Operand


class Result(Delayed):
    """One key of a graph that reads arrays, and is optimized as theirs are."""

    __slots__ = ()
    __dask_optimize__ = staticmethod(da.optimize)


def on_top(name: str, layer: Mapping[Any, Any], *sources: Operand) -> HighLevelGraph:
    """A graph with one more layer, which reads the chunks of ``sources``."""
    layers: dict[str, Any] = {name: layer}
    dependencies = {name: {source.name for source in sources}}
    for source in sources:
        layers.update(source.graph.layers)
        dependencies.update(source.graph.dependencies)
    return HighLevelGraph(layers, dependencies)


def submitted(
    client: Client, graph: HighLevelGraph, keys: Sequence[Key]
) -> list[Future[Any]]:
    tasks = _Unique(da.optimize(graph, list(keys)))
    return list(client.get(tasks, list(keys), sync=False))


class _Unique(dict[Key, Any]):
    """Tasks that are submitted once. Dask would take a millisecond or more to hash them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


normalize_token.register(_Unique, lambda _: uuid.uuid4().hex)


def run_all(name: str, tasks: list[Task], *sources: Operand) -> list[Any]:
    """Compute some tasks on the current scheduler, and return their small results."""
    layer: dict[Any, Any] = {
        (name, n): Task((name, n), task.func, *task.args)
        for n, task in enumerate(tasks)
    }
    layer[name] = Task(name, list, List(*map(TaskRef, layer)))
    return list(Result(name, on_top(name, layer, *sources)).compute())
