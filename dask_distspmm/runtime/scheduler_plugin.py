"""The scheduler's one plugin, which passes Dask's hooks on to its parts."""

from __future__ import annotations

from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_distspmm.runtime.cluster.admission import Admission
from dask_distspmm.runtime.cluster.census import Census
from dask_distspmm.runtime.cluster.holds import Directories, Holds, RouteCache
from dask_distspmm.runtime.cluster.lineage import Lineage
from dask_distspmm.runtime.cluster.pins import Pinning
from dask_distspmm.runtime.cluster.resubmission import Resubmission
from dask_distspmm.runtime.parts import Parts, SchedulerPart
from dask_distspmm.runtime.spmd.rendezvous import Rendezvous

#: Parts are called in this order. Importing the package appends those of `diagnostics`.
PARTS: list[type[SchedulerPart]] = [
    Admission,
    Pinning,
    Holds,
    RouteCache,
    Lineage,
    Directories,
    Census,
    Rendezvous,
    Resubmission,
]


class DistSpMMSchedulerPlugin(Parts, SchedulerPlugin):
    def __init__(self) -> None:
        self.kinds = tuple(PARTS)

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.assemble(SchedulerPart, (kind(scheduler) for kind in self.kinds))
        for part in self.parts.values():
            part.start()

    def restart(self, scheduler: Scheduler) -> None:
        self.tell("restart")

    def update_graph(
        self, scheduler: Scheduler, *, tasks: list[Key], **kwargs: Any
    ) -> None:
        self.tell("update_graph", [scheduler.tasks[key] for key in tasks], kwargs)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        self.tell("transition", self.scheduler.tasks[key], start, finish, kwargs)

    def log_event(self, topic: str, msg: Any) -> None:
        self.tell("log_event", topic, msg)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.tell("add_worker", worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.tell("remove_worker", worker, kwargs.get("stimulus_id", ""))
