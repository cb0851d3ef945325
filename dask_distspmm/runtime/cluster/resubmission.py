"""Keep the tasks that the scheduler already has for a chain's result.

A chain is given its tasks each time that it is submitted, and they depend on what else is
wanted with it. So a key may arrive with other tasks than before, for the same value. Dask
would keep the old ones too, but it would also warn, and never forget the new ones.
"""

from __future__ import annotations

from typing import Any

from dask.typing import Key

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
