"""Keep a record of recent products on the scheduler.

It files the workers' transfers, and the times of the tasks themselves, under their product.
"""

from __future__ import annotations

import pickle
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.task_spec import Alias, DataNode
from dask.typing import Key
from dask.utils import key_split
from distributed import SchedulerPlugin
from distributed.comm import get_address_host

from dask_distspmm.plan.network import Network
from dask_distspmm.plan.plan import USAGE, Figures, Plan
from dask_distspmm.run.cluster.names import ON_ROUTE, RECORDS
from dask_distspmm.run.cluster.pinning import call_of
from dask_distspmm.run.cluster.transfers import TOPIC

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, TaskState

MOST_REPORTS, MOST_SPANS = 50, 4000
#: Of plans that are kept for products that have been built, and may yet be run.
_MOST_PLAN_BYTES = 64 << 20
#: A task that has timed its own steps is shown by those, without its waiting.
_OWN_STEPS = ("multiply", "sum")


class Span(NamedTuple):
    """A stretch of a worker's time."""

    worker: int
    #: ``"transfer"``, or what was done: a step, or a task's name without ``spmm-``.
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
        ``bytes_between_nodes``, ``bytes_within_nodes``, ``traffic``, ``n_tasks``,
        ``seconds``, ``peak_memory``, ``bytes_read`` and ``bytes_from_cache`` so far.
    workers : tuple of str
        The addresses by which the measured ``traffic`` is numbered: the plan's, and at
        the end of its node any other worker that took part.
    started : float
        When it was submitted, in seconds since 1970.
    progress : float
        The fraction of its tasks that is done.
    spans : tuple
        ``(worker, step, start, stop)`` of its last 4,000 steps and transfers.
    busy : tuple of float
        The seconds that each worker spent in its tasks.
    """

    name: str
    state: str
    planned: Plan
    measured: Figures
    workers: tuple[str, ...]
    started: float
    progress: float
    spans: tuple[Span, ...]
    busy: tuple[float, ...]

    def __repr__(self) -> str:
        planned, measured = self.planned, self.measured
        return (
            f"<Report of {self.name}, {self.state}: {measured.seconds:.3f} s, "
            f"{measured.bytes_between_nodes:,} bytes between nodes (planned "
            f"{planned.bytes_between_nodes:,}), {measured.bytes_within_nodes:,} within "
            f"(planned {planned.bytes_within_nodes:,})>"
        )


class _Run:
    """A product on the scheduler. All is kept by address, and numbered when asked for."""

    def __init__(self, name: str, workers: Sequence[str], plan: Plan) -> None:
        self.name, self.plan, network = name, plan, plan.topology
        self.nodes = [
            list(workers[first : first + size])
            for first, size in zip(network.firsts, network.sizes, strict=True)
        ]
        self.known = set(workers)
        self.keys: set[Key] = set()
        self.outputs: set[Key] = set()
        #: The operands' chunks that are made for it.
        self.inputs: set[Key] = set()
        #: The tasks, and of those the chunks of the result, that are yet to be made.
        self.left: set[Key] = set()
        self.outputs_left: set[Key] = set()
        self.state, self.done, self.progress = "running", 0, 0.0
        self.started = time.time()
        self.ended: float | None = None
        self.traffic: Counter[tuple[str, str]] = Counter()
        self.usage = dict.fromkeys(USAGE, 0)
        self.busy: defaultdict[str, float] = defaultdict(float)
        self.spans: deque[tuple[str, str, float, float]] = deque(maxlen=MOST_SPANS)
        self.final: Report | None = None

    def expect(self, key: Key) -> None:
        self.left.add(key)
        if key in self.outputs:
            self.outputs_left.add(key)

    def admit(self, address: str, alive: Container[str]) -> None:
        """A worker that the plan doesn't know joins its host's most depleted node."""
        if address in self.known:
            return
        host, sizes = get_address_host(address), self.plan.topology.sizes
        vacancies = {
            n: sum(sizes[n : n + 1]) - sum(member in alive for member in node)
            for n, node in enumerate(self.nodes)
            if host in map(get_address_host, node)
        }
        if vacancies:
            self.nodes[max(vacancies, key=vacancies.__getitem__)].append(address)
        else:
            self.nodes.append([address])
        self.known.add(address)

    def note(self, figure: str, amount: int) -> None:
        now = self.usage[figure]
        self.usage[figure] = (
            max(now, amount) if figure == "peak_memory" else now + amount
        )

    def end(self, state: str) -> None:
        self.progress = 1.0 if state == "finished" else self._progress()
        self.state, self.ended = state, time.time()
        for keys in (
            self.keys,
            self.inputs,
            self.outputs,
            self.left,
            self.outputs_left,
        ):
            keys.clear()

    def report(self) -> Report:
        if self.final:
            return self.final
        workers = tuple(address for node in self.nodes for address in node)
        numbers = {address: n for n, address in enumerate(workers)}
        traffic = np.zeros((len(workers),) * 2, "i8")
        for (sender, receiver), size in self.traffic.items():
            traffic[numbers[sender], numbers[receiver]] = size
        network, sizes = self.plan.topology, tuple(map(len, self.nodes))
        if sizes != network.sizes:
            network = Network(sizes, network.between, network.within, network.speeds)
        seconds = (self.ended or time.time()) - self.started
        report = Report(
            name=self.name,
            state=self.state,
            planned=self.plan,
            measured=Figures(network, traffic, self.done, seconds, **self.usage),
            workers=workers,
            started=self.started,
            progress=self.progress if self.ended else self._progress(),
            spans=tuple(Span(numbers[span[0]], *span[1:]) for span in self.spans),
            busy=tuple(self.busy[worker] for worker in workers),
        )
        if self.ended:
            self.final = report
            self.spans.clear()
            self.traffic.clear()
        return report

    def _progress(self) -> float:
        return 1 - len(self.left) / len(self.keys)


class ReportsPlugin(SchedulerPlugin):
    """A task that products share, and what is fetched for it, counts for one of them."""

    name = "distspmm-reports"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.runs: deque[_Run] = deque(maxlen=MOST_REPORTS)
        #: The run of each task, until that run ends: a lost task is run again.
        self.pending: dict[Key, _Run] = {}
        self.readers: dict[Key, _Run] = {}
        #: Each is told of a product's plan and tasks, before any of them runs.
        self.listeners: list[Callable[[Plan, Iterable[Key]], None]] = []
        scheduler.handlers["distspmm_reports"] = lambda: pickle.dumps(self.reports())
        #: By name, each plan with its workers, pickled. The latest is last.
        self.plans: dict[str, bytes] = {}
        self.plan_bytes = 0
        scheduler.handlers["distspmm_announce"] = self.announce

    def announce(self, name: str, note: bytes) -> None:
        self.plan_bytes += len(note) - len(self.plans.pop(name, b""))
        self.plans[name] = note
        while self.plan_bytes > _MOST_PLAN_BYTES and len(self.plans) > 1:
            self.plan_bytes -= len(self.plans.pop(next(iter(self.plans))))

    def reports(self) -> list[Report]:
        """A product that has ended gives the same object every time."""
        return [run.report() for run in self.runs]

    def update_graph(
        self, scheduler: Scheduler, *, tasks: list[Key], keys: set[Key], **kwargs: Any
    ) -> None:
        if not any(
            isinstance(k, tuple) and str(k[0]).startswith("spmm-") for k in tasks
        ):
            return
        runs: dict[str, _Run] = {}
        notes: dict[str, tuple[Sequence[str], Plan]] = {}
        # From the keys asked for, down to what is made or under way: only that will run.
        unvisited: list[tuple[TaskState, _Run | None]] = [
            (scheduler.tasks[key], None) for key in keys
        ]
        seen = set()
        while unvisited:
            task, run = unvisited.pop()
            if task.key in seen or task.state != "released":
                continue
            seen.add(task.key)
            if (call := call_of(task.run_spec)) and call.note in self.plans:
                name = task.group.name
                if call.note not in notes:
                    notes[call.note] = pickle.loads(self.plans[call.note])
                run = runs[name] = runs.get(name) or _Run(name, *notes[call.note])
                run.outputs.add(task.key)
            if run and task.prefix.name.startswith("spmm-"):
                run.keys.add(task.key)
                run.expect(task.key)
                self.pending[task.key] = run
                for source in filter(partial(_is_input, run), task.dependencies):
                    run.inputs.add(source.key)
                    self.readers[source.key] = run
            if not task.exception_blame:
                unvisited += [(source, run) for source in task.dependencies]
        self.runs.extend(reversed(runs.values()))  # a chain was met from its end
        for run, listener in product(reversed(runs.values()), self.listeners):
            listener(run.plan, run.keys)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        records = (kwargs.get("metadata") or {}).get(RECORDS, ())
        if records:
            records = pickle.loads(records)
            (self.scheduler.tasks[key].metadata or {}).pop(RECORDS, None)
        if finish == "memory" and (reader := self.readers.get(key)):
            reader.note("bytes_read", self.scheduler.tasks[key].nbytes)
        if (run := self.pending.get(key)) is None:
            return
        if finish == "waiting":
            run.expect(key)
        elif finish == "memory":
            run.done += 1
            if state := self.scheduler.workers.get(kwargs.get("worker", "")):
                run.note("peak_memory", state.metrics.get("memory", 0))
            for span in kwargs.get("startstops", ()):
                if span["action"] == "compute":
                    worker, step = kwargs["worker"], key_split(key)[len("spmm-") :]
                    run.admit(worker, self.scheduler.workers)
                    if not any(r[1] in _OWN_STEPS for r in records):
                        run.spans.append((worker, step, span["start"], span["stop"]))
                    run.busy[worker] += span["stop"] - span["start"]
            for worker, step, begun, ended, sender, size in records:
                if step in USAGE:
                    run.note(step, size)
                    continue
                run.admit(worker, self.scheduler.workers)
                run.spans.append((worker, step, begun, ended))
                if size:
                    run.admit(sender, self.scheduler.workers)
                    run.traffic[sender, worker] += size
            run.left.discard(key)
            self._settle(run, key, "finished")
        elif finish == "erred":
            self._end(run, "failed")
        elif finish == "forgotten":
            self._settle(run, key, "cancelled")
        elif finish == "released" and key in run.outputs_left:
            task = self.scheduler.tasks[key]
            if not task.who_wants and not any(
                user.state == "waiting" for user in task.dependents
            ):
                self._settle(run, key, "cancelled")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC or not (run := self._run_waiting_for(msg["for"])):
            return
        sender, receiver = msg["from"], msg["worker"]
        run.admit(sender, self.scheduler.workers)
        run.admit(receiver, self.scheduler.workers)
        run.traffic[sender, receiver] += msg["bytes"]
        run.spans.append((receiver, "transfer", msg["start"], msg["stop"]))

    def restart(self, scheduler: Scheduler) -> None:
        for run in set(self.pending.values()):
            self._end(run, "cancelled")

    def _run_waiting_for(self, keys: Iterable[Key]) -> _Run | None:
        """Looks past aliases, and past shared tasks whose first product was cancelled."""
        tasks = {task for key in keys if (task := self.scheduler.tasks.get(key))}
        while tasks:
            for task in tasks:
                if (run := self.pending.get(task.key)) and task.key in run.left:
                    return run
            tasks = {
                user
                for task in tasks
                if isinstance(task.run_spec, Alias) or task.prefix.name in ON_ROUTE
                for user in task.dependents
                if user.state == "waiting"
            }
        return None

    def _settle(self, run: _Run, key: Key, state: str) -> None:
        """A run ends as the last chunk that was still wanted of it does."""
        if key in run.outputs_left:
            run.outputs_left.remove(key)
            if not run.outputs_left:
                self._end(run, state)

    def _end(self, run: _Run, state: str) -> None:
        for keys, runs in ((run.keys, self.pending), (run.inputs, self.readers)):
            for key in keys:
                if runs.get(key) is run:
                    del runs[key]
        run.end(state)


def _is_input(run: _Run, source: TaskState) -> bool:
    """Whether a task that one of a run's reads is yet to make a chunk of an operand."""
    if source.state != "released" or isinstance(source.run_spec, DataNode):
        return False
    call = call_of(source.run_spec)
    is_result = bool(call and call.note) and source.group.name != run.name
    return is_result or not source.prefix.name.startswith("spmm-")
