"""Keep a directory true, and what it lists in memory, for as long as tasks read it.

Where many tasks have many far inputs, each depending on each would be too large a graph.
One *directory* task depends on them all, and says where they lie. Dask would let go of
them as soon as that task has ended, so the scheduler is told to want them.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import SchedulerPlugin

from dask_distspmm.runtime.cluster.names import DIRECTORIES

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler

_IN_USE = ("processing", "memory")


class DirectoriesPlugin(SchedulerPlugin):
    name = "distspmm-directories"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.listed: dict[Key, list[Key]] = {}
        self.wanted: Counter[Key] = Counter()

    def restart(self, scheduler: Scheduler) -> None:
        self.listed.clear()
        self.wanted.clear()

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        # Whatever changes states has to wait until the scheduler has finished this change.
        later = asyncio.get_running_loop().call_soon
        if key in self.listed:
            if finish not in _IN_USE:
                later(self._let_go, self.listed.pop(key))
        elif finish == "processing":
            if (task := self.scheduler.tasks[key]).prefix.name in DIRECTORIES:
                self.listed[key] = [source.key for source in task.dependencies]
                self.wanted.update(self.listed[key])
                self.scheduler.client_desires_keys(self.listed[key], self.name)
        elif start == "memory" and key in self.wanted:
            later(self._outdate, key)

    def _outdate(self, lost: Key) -> None:
        task = self.scheduler.tasks.get(lost)
        users = (task and task.dependents) or ()
        stale: Any = {
            user.key: "released"
            for user in users
            if user.key in self.listed and user.state == "memory"
        }
        self.scheduler.transitions(stale, f"{self.name}-{time.time()}")

    def _let_go(self, keys: list[Key]) -> None:
        self.wanted.subtract(keys)
        free = [key for key in keys if self.wanted[key] <= 0]
        for key in free:
            del self.wanted[key]
        if self.name in self.scheduler.clients:
            self.scheduler.client_releases_keys(free, self.name)
