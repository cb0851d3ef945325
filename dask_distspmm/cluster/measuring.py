"""Count what really moves, at the workers, and keep a record of recent products.

A worker tells the scheduler of each thing that it has fetched for one of our tasks. The
scheduler files that, and the times of the tasks themselves, under their product.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.task_spec import Alias
from dask.typing import Key
from dask.utils import key_split
from distributed import SchedulerPlugin, WorkerPlugin

from dask_distspmm.cluster.pinning import call_of
from dask_distspmm.kernels.partials import Partial
from dask_distspmm.planning.plan import Figures, Plan

if TYPE_CHECKING:
    from distributed import Worker
    from distributed.scheduler import Scheduler

_TOPIC = "distspmm-transfer"
MOST_REPORTS, _MOST_SPANS = 50, 4000
#: Keys of ours that hold rows of B or of C, and those that hold them in a container.
_DENSE = ("spmm-tile", "spmm-gather", "spmm-place")
_WRAPPED = (
    "spmm-pack",
    "spmm-relay",
    "spmm-partial",
    "spmm-reduce",
    "spmm-multiply",
    "spmm-add",
)
#: Tasks for which any chunk that isn't ours is a tile of B.
_READERS = ("spmm-tile", "spmm-gather", "spmm-receive", "spmm-relay", "spmm-pack")


class Span(NamedTuple):
    """A stretch of a worker's time."""

    worker: int
    #: ``"transfer"``, or a task's name without ``spmm-``.
    step: str
    start: float
    stop: float


@dataclass(frozen=True, repr=False)
class Report:
    """One run of a product.

    Attributes
    ----------
    name : str
        That of the result's array.
    state : {"running", "finished", "failed", "cancelled"}
    planned : Plan
        As the selector estimated it when the product was built.
    measured
        ``bytes_between_nodes``, ``bytes_within_nodes``, ``traffic``, ``n_tasks`` and
        ``seconds`` so far.
    workers : tuple of str
        The addresses by which ``traffic`` is numbered.
    """

    name: str
    state: str
    planned: Plan
    measured: Figures
    workers: tuple[str, ...]
    #: When it was submitted, the fraction of its tasks that is done, and their times.
    started: float
    progress: float
    spans: tuple[Span, ...]

    def __repr__(self) -> str:
        planned, measured = self.planned, self.measured
        return (
            f"<Report of {self.name}, {self.state}: {measured.seconds:.3f} s, "
            f"{measured.bytes_between_nodes:,} bytes between nodes (planned "
            f"{planned.bytes_between_nodes:,}), {measured.bytes_within_nodes:,} within "
            f"(planned {planned.bytes_within_nodes:,})>"
        )


@dataclass(eq=False)
class _Run:
    name: str
    workers: Sequence[str]
    plan: Plan
    #: The chunks of the result that are yet to be made.
    outputs: set[Key] = field(default_factory=set)
    keys: set[Key] = field(default_factory=set)
    state: str = "running"
    done: int = 0
    total: int = 1
    started: float = field(default_factory=time.time)
    ended: float | None = None
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_MOST_SPANS))

    def __post_init__(self) -> None:
        self.numbers = {address: n for n, address in enumerate(self.workers)}
        self.traffic = np.zeros((len(self.workers),) * 2, "i8")

    def report(self) -> Report:
        seconds = (self.ended or time.time()) - self.started
        measured = Figures(self.plan.topology, self.traffic.copy(), self.done, seconds)
        progress = (
            1 if self.state == "finished" else self.done / max(self.total, self.done)
        )
        return Report(
            *(self.name, self.state, self.plan, measured, tuple(self.workers)),
            *(self.started, progress, tuple(self.spans)),
        )


class ReportsPlugin(SchedulerPlugin):
    name = "distspmm-reports"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.runs: deque[_Run] = deque(maxlen=MOST_REPORTS)
        #: The run of each task that is yet to finish.
        self.pending: dict[Key, _Run] = {}
        scheduler.handlers["distspmm_reports"] = lambda: pickle.dumps(self.reports())

    def reports(self) -> list[Report]:
        return [run.report() for run in self.runs]

    def update_graph(
        self, scheduler: Scheduler, *, tasks: list[Key], keys: set[Key], **kwargs: Any
    ) -> None:
        if not any(
            isinstance(k, tuple) and str(k[0]).startswith("spmm-") for k in tasks
        ):
            return
        runs: dict[str, _Run] = {}
        # From the keys asked for, down to what is in memory: only that will run.
        unvisited = [(scheduler.tasks[key], None) for key in keys]
        seen = set(self.pending)
        while unvisited:
            task, run = unvisited.pop()
            if task.key in seen or task.state != "released":
                continue
            seen.add(task.key)
            if (call := call_of(task.run_spec)) and call.note:
                name = task.group.name
                run = runs[name] = runs.get(name) or _Run(name, *call.note)
                run.outputs.add(task.key)
            if run and task.prefix.name.startswith("spmm-"):
                run.keys.add(task.key)
                self.pending[task.key] = run
            unvisited += [(source, run) for source in task.dependencies]
        for run in reversed(runs.values()):  # a chain was met from its end
            run.total = len(run.keys)
            self.runs.append(run)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        if (run := self.pending.get(key)) is None:
            return
        if finish == "memory":
            run.done += 1
            run.outputs.discard(key)
            del self.pending[key]
            worker = run.numbers.get(kwargs.get("worker", ""))
            for span in kwargs.get("startstops", ()):
                if span["action"] == "compute" and worker is not None:
                    step = key_split(key).removeprefix("spmm-")
                    run.spans.append(Span(worker, step, span["start"], span["stop"]))
            if not run.outputs:
                self._end(run, "finished")
        elif finish == "erred":
            self._end(run, "failed")
        elif key in run.outputs and finish in ("released", "forgotten"):
            task = self.scheduler.tasks[key]
            if not task.who_wants and not any(
                user.state == "waiting" for user in task.dependents
            ):
                self._end(run, "cancelled")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != _TOPIC:
            return
        users = [self.scheduler.tasks.get(key) for key in msg["for"]]
        keys = [
            task.key
            for user in users
            if user
            for task in (
                user.dependents if isinstance(user.run_spec, Alias) else [user]
            )
        ]
        run = next((self.pending[key] for key in keys if key in self.pending), None)
        if run and {msg["from"], msg["worker"]} <= run.numbers.keys():
            receiver = run.numbers[msg["worker"]]
            run.traffic[run.numbers[msg["from"]], receiver] += msg["bytes"]
            run.spans.append(Span(receiver, "transfer", msg["start"], msg["stop"]))

    def restart(self, scheduler: Scheduler) -> None:
        for run in set(self.pending.values()):
            self._end(run, "cancelled")

    def _end(self, run: _Run, state: str) -> None:
        run.state, run.ended = state, time.time()
        for key in run.keys:
            if self.pending.get(key) is run:
                del self.pending[key]
        run.keys.clear()
        run.outputs.clear()


class TransfersPlugin(WorkerPlugin):
    name = "distspmm-transfers"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        self.worker = worker

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        if start != "flight" or finish != "memory":
            return
        worker, kind = self.worker, key_split(key)
        task = worker.state.tasks[key]
        users = [
            user.key
            for user in task.dependents
            if key_split(user.key).startswith("spmm-")
            or isinstance(user.run_spec, Alias)
        ]
        if not users or not (size := self._dense_bytes(task, kind, users)):
            return
        for entry in reversed(worker.transfer_incoming_log):
            if key in entry["keys"]:
                times = {"start": entry["start"], "stop": entry["stop"]}
                event = {"for": users, "from": entry["who"], "bytes": size, **times}
                worker.log_event(_TOPIC, event)
                return

    def _dense_bytes(self, task: Any, kind: str, users: Sequence[Key]) -> int:
        """Routes and blocks of A aren't counted, nor the numbers of partial rows."""
        if kind in _WRAPPED:
            return _values(self.worker.data[task.key])
        if kind in _DENSE:
            return int(task.nbytes)
        if kind.startswith("spmm-") and kind not in ("spmm-sum", "spmm-join"):
            return 0
        if any(key_split(user) in _READERS for user in users):
            return int(task.nbytes)
        return _values(self.worker.data[task.key])


def _values(message: Any) -> int:
    if isinstance(message, Partial):
        return int(message.values.nbytes)
    if isinstance(message, dict | tuple | list):
        parts = message.values() if isinstance(message, dict) else message
        return sum(map(_values, parts))
    return int(message.nbytes) if hasattr(message, "strides") else 0
