"""Put a layer of tasks on top of some arrays' graphs, and compute small results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dask_distspmm.runtime.operands import Operand


def on_top(name: str, layer: Mapping[Any, Any], *sources: Operand) -> HighLevelGraph:
    """A graph with one more layer, which reads the chunks of ``sources``."""
    layers: dict[str, Any] = {name: layer}
    dependencies = {name: {source.name for source in sources}}
    for source in sources:
        layers.update(source.graph.layers)
        dependencies.update(source.graph.dependencies)
    return HighLevelGraph(layers, dependencies)


def run_all(name: str, tasks: list[Task], *sources: Operand) -> list[Any]:
    """Compute some tasks on the current scheduler, and return their small results."""
    layer: dict[Any, Any] = {
        (name, n): Task((name, n), task.func, *task.args)
        for n, task in enumerate(tasks)
    }
    layer[name] = Task(name, list, List(*map(TaskRef, layer)))
    return list(Delayed(name, on_top(name, layer, *sources)).compute())
