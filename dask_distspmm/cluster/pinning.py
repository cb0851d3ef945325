"""Keep tasks on chosen workers.

Dask's ``workers=`` annotations are lost when it optimizes a graph. So a pin rides on
the task's function, and a scheduler plugin turns it into a restriction. Restrictions
are strict, because work stealing ignores loose ones, and so the plugin must move them
when their worker leaves.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.task_spec import Task
from dask.typing import Key
from distributed import SchedulerPlugin, Status

from dask_distspmm.cluster.gates import Gate, Gates
from dask_distspmm.cluster.names import ACCUMULATORS

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, TaskState

_HOME = "distspmm-home"
#: No worker has this address, so a task that is restricted to it waits.
_HELD = "distspmm-held"
#: The topic on which a task says that the sums it was to go on with are gone.
SPENT = "distspmm-spent"


class Pin(NamedTuple):
    address: str
    #: The worker's number, which picks a stand-in if that address is gone.
    rank: int
    #: Whether the tasks that only serve to make this one's input run there too.
    pull: bool = False
    #: Whether other workers wait for it, so that it goes before multiplying.
    urgent: bool = False
    #: Keys of tasks that must end first, if they run at all.
    after: Gate = ()
    #: A key: the result stays in memory for as long as a client wants that one.
    anchor: Key | None = None


@dataclass(frozen=True)
class PinnedCall:
    function: Callable[..., Any]
    pin: Pin | None
    #: What the tasks of a product's result tell the scheduler about it.
    note: Any = field(default=None, compare=False, repr=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    @property
    def __name__(self) -> str:
        return self.function.__name__


class _UnfusedTask(Task):
    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def pinned_task(
    key: Key, pin: Pin | None, function: Callable[..., Any], *args: Any
) -> Task:
    """A task that is never fused, with or without a pin.

    Fusing would lose the pin, and would give a key that products share different
    dependencies in different graphs.
    """
    return _UnfusedTask(key, PinnedCall(function, pin) if pin else function, *args)


def pin_of(task: Any) -> Pin | None:
    return call.pin if (call := call_of(task)) else None


def call_of(task: Any) -> PinnedCall | None:
    if not isinstance(task, Task):
        return None
    if isinstance(task.func, PinnedCall):
        return task.func
    # Under `delayed`, Dask wraps a task in another.
    first = task.args[0] if task.args else None
    return call_of(first) if isinstance(first, _UnfusedTask) else None


class _Restriction(set[str]):
    """A worker restriction that came from a pin and not from the user."""

    pin: Pin


class PinningPlugin(SchedulerPlugin):
    name = "distspmm-pinning"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.gates = Gates(scheduler, self._admit)

    def update_graph(
        self, scheduler: Scheduler, *, tasks: list[Key], **kwargs: Any
    ) -> None:
        pinned = []
        for task in map(scheduler.tasks.__getitem__, tasks):
            if task.state != "released":
                continue
            if isinstance(task.worker_restrictions, _Restriction):
                # Known from an earlier graph: its worker may have retired since.
                pinned.append((task, task.worker_restrictions.pin._replace(after=())))
        for task in map(scheduler.tasks.__getitem__, tasks):
            if task.state == "released" and (pin := pin_of(task.run_spec)):
                pinned.append((task, pin))
                if pin.pull:
                    pinned += [(source, pin) for source in _sources(task)]
                if pin.urgent and task.priority:
                    task.priority = (*task.priority[:-1], task.priority[-1] - 2**31)
        _restrict(scheduler, pinned)
        for task, pin in pinned:
            if pin.after and isinstance(task.worker_restrictions, _Restriction):
                task.worker_restrictions.clear()
                task.worker_restrictions.add(_HELD)
                self.gates.hold(task.key, pin.after)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        self.gates.changed(key, finish)
        if finish != "no-worker":
            return
        task = self.scheduler.tasks[key]
        if not isinstance(restriction := task.worker_restrictions, _Restriction):
            return
        worker = self.scheduler.workers.get(min(restriction))
        if _HELD in restriction:
            # It doesn't lack a worker, so ``no-workers-timeout`` mustn't fail it.
            self.scheduler.unrunnable[task] = math.inf
        elif not worker or worker.status == Status.closing_gracefully:
            asyncio.get_running_loop().call_soon(self._admit, {key})

    def restart(self, scheduler: Scheduler) -> None:
        self.gates.clear()

    def _admit(self, keys: Iterable[Key]) -> None:
        """Restrict tasks afresh, and start those that were waiting for that."""
        pinned = [
            (task, task.worker_restrictions.pin)
            for task in map(self.scheduler.tasks.get, keys)
            if task and isinstance(task.worker_restrictions, _Restriction)
        ]
        _restrict(self.scheduler, pinned)
        stuck = [task for task, _ in pinned if task.state == "no-worker"]
        stuck.sort(key=lambda task: task.priority or (), reverse=True)
        starts: Any = {task.key: "processing" for task in stuck}
        self.scheduler.transitions(starts, f"distspmm-admit-{time.time()}")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != SPENT or not (task := self.scheduler.tasks.get(msg["key"])):
            return
        spent = {
            source.key: "released"
            for source in task.dependencies
            if source.prefix.name in ACCUMULATORS and source.state == "memory"
        }
        self.scheduler.transitions(spent, f"{SPENT}-{time.time()}")  # type: ignore[arg-type]

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **kwargs: Any
    ) -> None:
        self._admit(
            [
                task.key
                for task in scheduler.tasks.values()
                if isinstance(task.worker_restrictions, _Restriction)
                and worker in task.worker_restrictions
            ]
        )


def _restrict(scheduler: Scheduler, pinned: Iterable[tuple[TaskState, Pin]]) -> None:
    standins = sorted(worker.address for worker in scheduler.running)
    for task, pin in pinned:
        if isinstance(task.worker_restrictions, _Restriction):
            task.worker_restrictions = None
        if (
            task.worker_restrictions
            or task.host_restrictions
            or task.resource_restrictions
        ):
            continue  # the user's word stands
        worker = scheduler.workers.get(pin.address)
        if worker and worker.status != Status.closing_gracefully:
            restriction = _Restriction([pin.address])
        elif standins:
            restriction = _Restriction([standins[pin.rank % len(standins)]])
        else:
            continue
        restriction.pin = pin
        task.worker_restrictions = restriction


def _sources(task: TaskState) -> Iterator[TaskState]:
    """The chain of tasks, yet to run, that leads only to ``task``."""
    while len(task.dependencies) == 1:
        (task,) = task.dependencies
        if (
            task.state != "released"
            or len(task.dependents) > 1
            or pin_of(task.run_spec)
        ):
            return
        yield task


def home_of(task: TaskState | None) -> str | None:
    """The worker that holds or is making a chunk, steady while copies come and go."""
    if task is None:
        return None
    if not task.who_has:
        if isinstance(restriction := task.worker_restrictions, _Restriction):
            return restriction.pin.address if _HELD in restriction else min(restriction)
        return task.processing_on.address if task.processing_on else None
    holders = {worker.address for worker in task.who_has}
    task.metadata = task.metadata or {}
    if task.metadata.get(_HOME) not in holders:
        choices = sorted(holders & (task.worker_restrictions or holders) or holders)
        # Where every worker has a copy of every tile, don't name one owner for all.
        parts = task.key if isinstance(task.key, tuple) else ()
        turn = sum([n for n in parts if isinstance(n, int)])
        task.metadata[_HOME] = choices[turn % len(choices)]
    return str(task.metadata[_HOME])
