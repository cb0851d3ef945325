"""Keep tasks on chosen workers.

Dask's ``workers=`` annotations are lost when it optimizes a graph. So a `Pin` is attached
to the task's function, and the scheduler's plugin turns it into a restriction. The
restrictions are strict, because work stealing ignores loose ones, so the plugin must move
them when their worker leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dask.task_spec import Task
from dask.typing import Key
from distributed import Status
from distributed.scheduler import TaskState

from dask_distspmm.comm.calls import POSTED, STALE, STAMP
from dask_distspmm.runtime.cluster.admission import (
    INSTALLER,
    Admission,
    is_unrestricted,
)
from dask_distspmm.runtime.cluster.failover import Successors
from dask_distspmm.runtime.cluster.names import (
    DIRECTORIES,
    KEEPER,
)
from dask_distspmm.runtime.parts import SchedulerPart

_HOME, _FIRST = "distspmm-home", "distspmm-first-home"


class Pin(NamedTuple):
    """The worker on which a task must run, and how the plugins are to treat the task."""

    address: str
    #: The worker's number, which picks a stand-in if that address is gone.
    rank: int
    #: Whether the chain of tasks that makes only this task's input is pinned there too.
    pull: bool = False
    #: Whether other workers wait for this task, so that it gets a higher priority.
    urgent: bool = False
    #: The result stays in memory for as long as a client wants this key: see
    #: `RouteCache`.
    anchor: Key | None = None
    #: Whether that kept result holds copies of nonzeros, and not just row numbers.
    bulky: bool = False
    #: Whether the inputs in the task's last argument are far: Dask doesn't fetch them.
    far: bool = False
    #: Whether this worker stays the result's home, even if the only copy is elsewhere.
    stays: bool = False


@dataclass(frozen=True)
class PinnedCall:
    """A task's function, wrapped so that it carries a `Pin` to the scheduler."""

    function: Callable[..., Any]
    pin: Pin | None
    #: Set in the tasks of a product's result: the `Note` for its report, or the name
    #: under which the scheduler has that note.
    note: Any = field(default=None, compare=False, repr=False)
    #: Also set there: the bytes of other results that a local scheduler may hold.
    room: float | None = field(default=None, compare=False, repr=False)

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

    Fusing would lose the pin. It would also give a key that several products share
    different dependencies in different graphs.
    """
    return _UnfusedTask(key, PinnedCall(function, pin) if pin else function, *args)


def noted(task: Task, note: Any, room: float | None = None) -> Task:
    """A copy of a task that carries a report's note, and the ``room`` for `spill`."""
    call = task.func
    call = call if isinstance(call, PinnedCall) else PinnedCall(call, None)
    return type(task)(task.key, replace(call, note=note, room=room), *task.args)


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


class Pinning(SchedulerPart):
    """Turns pins into worker restrictions, and moves them as workers come and go."""

    def start(self) -> None:
        self.successors = Successors()

    @property
    def admission(self) -> Admission:
        return Admission.of(self.scheduler)

    def update_graph(self, tasks: list[TaskState], message: Mapping[str, Any]) -> None:
        pinned = []
        for task in tasks:
            if task.state != "released":
                continue
            if isinstance(task.worker_restrictions, _Restriction):
                # Known from an earlier graph: its worker may have retired since.
                pinned.append((task, task.worker_restrictions.pin))
        stamp = {STAMP: message["stimulus_id"]}
        for task in tasks:
            if task.state == "released" and (pin := pin_of(task.run_spec)):
                pinned.append((task, pin))
                if pin.far:
                    task.annotations = (task.annotations or {}) | stamp
                if pin.pull:
                    pinned += [(source, pin) for source in _sources(task)]
                if pin.urgent and task.priority:
                    task.priority = (*task.priority[:-1], task.priority[-1] - 2**31)
        self._restrict(pinned)
        # A graph that was built with no client may arrive before the plugins are
        # installed.
        admission = self.admission
        is_new = admission.installing or INSTALLER not in self.scheduler.worker_plugins
        if is_new and any(call_of(task.run_spec) for task in tasks):
            admission.install(tasks)

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        if posted := (message.get("metadata") or {}).get(POSTED):
            for reader in task.dependents:
                if reader.annotations and STAMP in reader.annotations:
                    reader.annotations.setdefault(POSTED, {})[task.key] = posted
        if finish != "no-worker":
            return
        if not isinstance(restriction := task.worker_restrictions, _Restriction):
            return
        worker = self.scheduler.workers.get(min(restriction))
        if not worker or worker.status == Status.closing_gracefully:
            self.soon(self._repin, [task.key])

    def _repin(self, keys: Iterable[Key]) -> None:
        """Recompute the restrictions of some tasks, and start those that had no worker."""
        pinned = [
            (task, task.worker_restrictions.pin)
            for task in map(self.scheduler.tasks.get, keys)
            if task and isinstance(task.worker_restrictions, _Restriction)
        ]
        self._restrict(pinned)
        stuck = [task for task, _ in pinned if task.state == "no-worker"]
        stuck.sort(key=lambda task: task.priority or (), reverse=True)
        self.move([task.key for task in stuck], "processing")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != STALE or not (task := self.scheduler.tasks.get(msg["key"])):
            return
        directories = [s for s in task.dependencies if s.prefix.name in DIRECTORIES]
        sources = task.dependencies.union(*(each.dependencies for each in directories))
        gone = [each for each in sources if _has_left_its_cache(each, msg["entry"])]
        spent = [each.key for each in (*directories, *gone) if each.state == "memory"]
        self.move(spent, "released")

    def left(self, worker: str) -> None:
        self.successors.left(worker)
        self._repin_where(lambda restriction: worker in restriction)

    def joined(self, worker: str) -> None:
        if self.successors.joined(worker):
            self._repin_where(lambda r: self._current_address(r.pin.address) == worker)

    def _current_address(self, address: str | None) -> str | None:
        return self.successors.now(address, self.admission.able)

    def _repin_where(self, concerned: Callable[[_Restriction], bool]) -> None:
        self._repin(
            [
                task.key
                for task in self.scheduler.tasks.values()
                if isinstance(task.worker_restrictions, _Restriction)
                and concerned(task.worker_restrictions)
            ]
        )

    def _restrict(self, pinned: Iterable[tuple[TaskState, Pin]]) -> None:
        running = {worker.address for worker in self.scheduler.running}
        standins = sorted(running & self.admission.able)
        for task, pin in pinned:
            if isinstance(task.worker_restrictions, _Restriction):
                task.worker_restrictions = None
            if not is_unrestricted(task):
                continue  # the user's restriction wins
            worker = self.scheduler.workers.get(
                self._current_address(pin.address) or ""
            )
            if worker and worker.status != Status.closing_gracefully:
                restriction = _Restriction([worker.address])
            elif standins:
                restriction = _Restriction([standins[pin.rank % len(standins)]])
            else:
                self.admission.restrict(task)
                continue
            restriction.pin = pin
            task.worker_restrictions = restriction

    def home_of(self, task: TaskState | None) -> str | None:
        """The worker that holds or is making a chunk. Replicas don't change the answer.

        If the chunk's first worker has left and has a successor, the home is the
        successor.
        """
        if task is None:
            return None
        notes = task.metadata = task.metadata or {}
        restriction = task.worker_restrictions
        pinned = (
            restriction.pin.address if isinstance(restriction, _Restriction) else None
        )
        first = pinned or notes.get(_FIRST)
        if first not in self.scheduler.workers and (
            successor := self._current_address(first)
        ):
            return successor
        if (
            isinstance(restriction, _Restriction)
            and restriction.pin.stays
            and pinned in restriction
            and self.scheduler.workers.get(pinned or "") in self.scheduler.running
        ):
            return pinned
        if not task.who_has:
            if pinned and restriction:
                return min(restriction)
            return task.processing_on.address if task.processing_on else None
        holders = {worker.address for worker in task.who_has}
        if notes.get(_HOME) not in holders:
            choices = sorted(holders & (restriction or holders) or holders)
            # If every worker has a copy of every tile, spread the homes over the workers.
            parts = task.key if isinstance(task.key, tuple) else ()
            turn = sum([n for n in parts if isinstance(n, int)])
            notes[_HOME] = choices[turn % len(choices)]
        notes.setdefault(_FIRST, notes[_HOME])
        return str(notes[_HOME])


def _has_left_its_cache(task: TaskState, missed: str | None) -> bool:
    """Whether a task's `Kept` has lost its cache entry, so that the task must run again.

    When a worker retires, Dask moves the `Kept` but not the entry. Dask may also move the
    `Kept` back later, so the task that failed names the entry that it ``missed``.
    """
    keeper, entries = (task.metadata or {}).get(KEEPER, (None, ()))
    moved = keeper and all(w.address != keeper for w in task.who_has or ())
    return bool(moved) or missed in entries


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
