"""Add a layer of tasks to the graphs of some arrays, and compute or submit it.

The new graph is optimized as a Dask array's is. Otherwise the scheduler could get one key
both fused and unfused, and would warn (dask/dask#9888).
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
    """A `Delayed` that is optimized as a Dask array is."""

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
    """Optimize a graph, submit it, and return futures for ``keys``."""
    tasks = _Unique(da.optimize(graph, list(keys)))
    return list(client.get(tasks, list(keys), sync=False))


class _Unique(dict[Key, Any]):
    """A graph with a random token, which saves the millisecond that Dask takes to hash it.

    Use it only for tasks that are submitted once.
    """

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
