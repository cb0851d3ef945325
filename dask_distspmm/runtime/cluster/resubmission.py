"""Handle a key that arrives with other tasks than the scheduler has, for the same value.

Dask keeps the old tasks, warns, and never forgets the new ones or the data in them
(dask/dask#9888). That happens by chance when an array is read twice, once fused and once
not. Nothing can reach those new tasks, so they are forgotten here.

For a chain it is normal, since its tasks depend on what else is wanted with it. Its new
ones are dropped before Dask sees them, and so there is no warning.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_distspmm.compat.dask_patches import before_new_tasks
from dask_distspmm.runtime.cluster.names import CHAINED
from dask_distspmm.runtime.parts import SchedulerPart


class Resubmission(SchedulerPart):
    def start(self) -> None:
        before_new_tasks(self.scheduler, self._keep)

    def _keep(self, graph: dict[Key, Any], wanted: set[Key]) -> dict[Key, Any]:
        tasks = self.scheduler.tasks
        known = {
            key
            for key in graph.keys() & tasks.keys()
            if type(key) is tuple and str(key[0]).startswith(CHAINED)
            if tasks[key].run_spec is not None
        }
        if not known:
            return graph
        needed, keys = {}, list(wanted)
        while keys:
            if (key := keys.pop()) in graph and key not in known and key not in needed:
                needed[key] = graph[key]
                keys += graph[key].dependencies
        return needed

    def update_graph(self, tasks: list[TaskState], message: Mapping[str, Any]) -> None:
        if orphans := _orphans(tasks):
            self.soon(self._forget, orphans)

    def _forget(self, orphans: list[TaskState]) -> None:
        """Another graph may have come for them since. Dask forgets their inputs in turn."""
        self.move((task.key for task in _orphans(orphans)), "forgotten")


def _orphans(tasks: Iterable[TaskState]) -> list[TaskState]:
    return [
        task
        for task in tasks
        if not task.dependents and not task.who_wants
        if task.state in ("released", "erred")
    ]
