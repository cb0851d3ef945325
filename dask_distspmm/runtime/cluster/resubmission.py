"""Handle a key that is submitted again with different tasks for the same value.

Dask keeps the old tasks, warns, and never forgets the new ones or the data in them
(dask/dask#9888). That happens by chance when an array is read twice, once fused and once
not. Nothing can reach those new tasks, so they are forgotten here.

For a fused chain it is normal, since a chain's tasks depend on what else is computed with
it. Its new tasks are dropped before Dask sees them, so there is no warning.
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
        """Forget the tasks that are still orphans. Dask then forgets their inputs."""
        self.move((task.key for task in _orphans(orphans)), "forgotten")


def _orphans(tasks: Iterable[TaskState]) -> list[TaskState]:
    return [
        task
        for task in tasks
        if not task.dependents and not task.who_wants
        if task.state in ("released", "erred")
    ]
