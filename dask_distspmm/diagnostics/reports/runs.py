"""A product as the scheduler follows it. Its records are kept by workers' addresses."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.typing import Key

from dask_distspmm.diagnostics.reports.diagnosis import Clues, diagnose
from dask_distspmm.diagnostics.reports.inputs import Inputs
from dask_distspmm.diagnostics.reports.report import ENDINGS, Report, Span, Times
from dask_distspmm.diagnostics.reports.roster import Roster
from dask_distspmm.diagnostics.reports.times import (
    MESSAGES,
    TILES,
    kind_of,
    split,
)
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.plan import USAGE, Figures, Plan
from dask_distspmm.runtime.records import (
    PREPARING,
    REPORT_SECONDS,
    WAITING,
    Hop,
    Note,
)

MOST_SPANS = 4000
#: Seconds after a worker's report for which it is taken to go on as it said.
FRESH_SECONDS = 2 * REPORT_SECONDS
#: The share of their memory in which workers can keep operands without spilling them.
_ROOM = 0.5
_numbers = itertools.count(1)


class Entry:
    """Whatever has a report."""

    name: str
    state: str
    plan: Plan
    started: float
    begun: float | None
    ended: float | None
    #: ``"convergence"`` or ``"restart"``, as a report's bound, if it has ended so.
    ending = ""

    def __init__(self) -> None:
        self.number = next(_numbers)

    @property
    def seconds(self) -> float:
        if self.begun is None:
            return 0.0
        return max((self.ended or time.time()) - self.begun, 0.0)

    @property
    def stage(self) -> str:
        """The state as people are shown it."""
        if self.begun is not None:
            return ENDINGS.get(self.ending, self.state)
        return "waiting" if self.state == "running" else "not run"

    def report(self) -> Report:
        """One that has ended gives the same object every time."""
        raise NotImplementedError


class Steps(NamedTuple):
    """What a running task was doing at its worker's latest report."""

    worker: str
    #: Each step, with its start.
    steps: Sequence[tuple[str, float]]
    heard: float

    def until(self, now: float) -> list[tuple[str, str, float, float]]:
        stop = min(now, self.heard + FRESH_SECONDS)
        return [(self.worker, step, start, stop) for step, start in self.steps]


class Run(Entry):
    """A product. ``alive`` has the scheduler's workers."""

    kind = "product"

    def __init__(self, name: str, note: Note, alive: Mapping[str, Any]) -> None:
        super().__init__()
        self.name, self.plan, self.alive = name, note.plan, alive
        self.workers = Roster(note.workers, note.plan.topology)
        self.names: dict[str, str] = {}
        for address in note.workers or sorted(alive):
            self.admit(address)
        #: The same for all runs that were submitted together.
        self.graph = self.number
        self.keys: set[Key] = set()
        self.outputs: set[Key] = set()
        self.inputs = Inputs()
        #: The tasks, and of those the chunks of the result, that are yet to be made.
        self.left: set[Key] = set()
        self.outputs_left: set[Key] = set()
        #: When each task was given to its worker.
        self.assigned: dict[Key, float] = {}
        #: Of the running tasks that their workers have reported on.
        self.under_way: dict[Key, Steps] = {}
        #: The running tasks that are known to time their own steps.
        self.timed: set[Key] = set()
        #: The hops that it waits for, and those that wait for it.
        self.before: set[Run] = set()
        self.after: list[Run] = []
        self.state, self.done, self.final_progress = "running", 0, 0.0
        self.started = time.time()
        self.begun, self.ended = self.started, None
        self.error: str | None = None
        #: That of a task which needed this one's result.
        self.later_error: str | None = None
        #: The workers that left while it ran.
        self.lost: list[str] = []
        limits = [getattr(worker, "memory_limit", 0) for worker in alive.values()]
        room = _ROOM * sum(limit or math.inf for limit in limits or [0])
        self.clues = Clues(note.outlook, awaited="" if alive else "workers", room=room)
        #: The seconds of preparing: for A, and for B.
        self.preparing = [0.0, 0.0]
        self.traffic: Counter[tuple[str, str]] = Counter()
        self.usage = dict.fromkeys(USAGE, 0)
        self.busy: defaultdict[str, float] = defaultdict(float)
        #: The tasks' own steps, and those of messages, which are left out first.
        self.spans: deque[tuple[str, str, float, float]] = deque(maxlen=MOST_SPANS)
        self.messages = self.spans.copy()
        #: All that are timed, as rows for `split`.
        self.intervals = array("d")
        self.final: Report | None = None

    @property
    def progress(self) -> float:
        return (
            self.final_progress if self.ended else 1 - len(self.left) / len(self.keys)
        )

    @property
    def span_count(self) -> int:
        if self.final:
            return len(self.final.spans)
        return min(len(self.spans) + len(self.messages), MOST_SPANS)

    def admit(self, address: str) -> int:
        if address not in self.names:
            self.names[address] = str(getattr(self.alive.get(address), "name", address))
        return self.workers.admit(address, self.alive)

    def expect(self, key: Key) -> None:
        self.left.add(key)
        if key in self.outputs:
            self.outputs_left.add(key)

    def follow(self, other: Run) -> None:
        if not other.ended and other not in self.before:
            self.before.add(other)
            other.after.append(self)
            self.begun = None

    def begin(self, now: float) -> None:
        self.begun = max(min(self.begun or now, now), self.started)

    def spend(
        self, worker: str, step: str, start: float, stop: float, shown: bool = True
    ) -> None:
        self.intervals.extend((self.admit(worker), kind := kind_of(step), start, stop))
        if kind == PREPARING:
            self.preparing[step in TILES] += stop - start
        if shown:
            spans = self.messages if step in MESSAGES else self.spans
            spans.append((worker, step, start, stop))

    def file(self, records: Iterable[tuple[Any, ...]]) -> None:
        """Take a task's own records of its steps, transfers and memory."""
        for worker, step, start, stop, sender, size in records:
            if step in USAGE:
                self.note(step, size)
                continue
            self.spend(worker, step, start, stop)
            if size:
                self.send(sender, worker, size)

    def send(self, sender: str, receiver: str, size: int) -> None:
        self.admit(sender)
        self.traffic[sender, receiver] += size

    def note(self, figure: str, amount: int) -> None:
        now = self.usage[figure]
        self.usage[figure] = (
            max(now, amount) if figure == "peak_memory" else now + amount
        )

    def lose(self, address: str, suddenly: bool = False) -> None:
        """A worker has left while this ran, unless this is a hop that has yet to begin."""
        if address not in self.names or address in self.lost:
            return
        self.miss_a_worker()
        if self.begun:
            self.lost.append(address)
            interrupted = suddenly or self.clues.interrupted
            self.clues = self.clues._replace(interrupted=interrupted)

    def miss_a_worker(self) -> None:
        self.clues = self.clues._replace(is_short_handed=True)

    def end(self, state: str) -> None:
        """``state`` may also be ``"restarted"``, which a report calls cancelled."""
        if state == "restarted":
            state, self.ending = "cancelled", "restart"
        elif state == "cancelled" and self.later_error:
            state, self.error = "failed", self.later_error
        self.final_progress = 1.0 if state == "finished" else self.progress
        self.state, self.ended = state, time.time()
        self.clues = self.clues_now()
        self.inputs.end(self.alive.values())
        for span in self._open_spans():
            self.spend(*span)
        if state == "finished":
            self.begin(self.ended)
        for run in self.after:
            run.before.discard(self)
            if not run.before and not run.ended and state == "finished":
                run.begin(self.ended)
        keys = (self.keys, self.outputs, self.left, self.outputs_left, self.timed)
        for each in (*keys, self.assigned, self.under_way, self.before, self.after):
            each.clear()
        if self.span_count == MOST_SPANS:
            self.report()  # which frees the intervals

    def forget_spans(self) -> None:
        self.final = dataclasses.replace(self.report(), spans=())

    def report(self) -> Report:
        if self.final:
            return self.final
        numbers, network = self.workers.numbered()
        traffic = np.zeros((len(numbers),) * 2, "i8")
        for (sender, receiver), size in self.traffic.items():
            traffic[numbers[sender], numbers[receiver]] = size
        seconds = self.seconds
        times, waits = self._times(seconds)
        spans = [*self.messages, *waits, *self.spans, *self._open_spans()][-MOST_SPANS:]
        report = Report(
            name=self.name,
            state=self.state,
            planned=self.planned(numbers, network),
            measured=Figures(network, traffic, self.done, seconds, **self.usage),
            workers=tuple(numbers),
            started=self.started,
            progress=self.progress,
            spans=tuple(Span(numbers[span[0]], *span[1:]) for span in spans),
            busy=tuple(self.busy[worker] for worker in numbers),
            kind=self.kind,
            names=tuple(self.names[worker] for worker in numbers),
            begun=self.begun,
            times=as_times(times[[self.workers.known[worker] for worker in numbers]]),
            error=self.error,
            lost=tuple(self.names[worker] for worker in self.lost),
            hops=self.hops(),
        )
        report = diagnosed(report, self.clues if self.ended else self.clues_now())
        if self.ended:
            self.final, self.intervals = report, array("d")
            self.spans.clear()
            self.messages.clear()
            self.traffic.clear()
        return report

    def hops(self) -> tuple[Hop, ...]:
        return ()

    def planned(self, numbers: Mapping[str, int], network: Network) -> Plan:
        return self.plan

    def clues_now(self) -> Clues:
        """Until it has ended. From then on ``clues`` has them all."""
        inputs, preparing = self.inputs, list(self.preparing)
        for _, step, start, stop in self._open_spans():
            preparing[step in TILES] += (stop - start) * (kind_of(step) == PREPARING)
        return self.clues._replace(
            making=inputs.seconds_so_far(self.alive.values()),
            input_tasks=inputs.n_tasks,
            lazy=frozenset(inputs.lazy),
            for_tiles=preparing[1] / (sum(preparing) or 1),
            chunks=len(self.outputs),
            is_silent=self.state != "finished" and self._is_silent(),
            restarted=self.ending == "restart",
        )

    def _is_silent(self) -> bool:
        """Whether a worker has one of its tasks, and hasn't said lately what it does."""
        since = time.time() - FRESH_SECONDS
        heard = {x.worker for x in self.under_way.values() if x.heard > since}
        return any(
            address not in heard
            and not self.assigned.keys().isdisjoint(t.key for t in worker.processing)
            for address, worker in self.alive.items()
        )

    def _open_spans(self) -> list[tuple[str, str, float, float]]:
        now = self.ended or time.time()
        return [span for each in self.under_way.values() for span in each.until(now)]

    def _times(self, seconds: float) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
        """By the workers' own numbers; and the spans in which they waited for inputs."""
        count, begun = len(self.workers.known), self.begun or self.started
        known = self.workers.known
        opened = [(known[w], kind_of(step), *t) for w, step, *t in self._open_spans()]
        rows = np.append(self.intervals, opened).reshape(-1, 4)
        # A worker waits until the last input exists, unless it has ended before that.
        until = np.full(count, min(self.inputs.awaited_until(), begun + seconds))
        if self.state == "finished":
            last = np.full(count, -math.inf)
            np.maximum.at(last, rows[:, 0].astype(int), rows[:, 3])
            until = np.minimum(until, last)
        waits = [
            (n, WAITING, begun, t) for n, t in enumerate(until.tolist()) if t > begun
        ]
        rows = np.vstack([rows, np.reshape(waits, (-1, 4))])
        addresses = list(self.workers.known)
        spans = [(addresses[n], "wait", *times) for n, _, *times in waits]
        return split(rows, count, begun, begun + seconds), spans


def as_times(seconds: np.ndarray) -> tuple[Times, ...]:
    return tuple(itertools.starmap(Times, seconds.tolist()))


def diagnosed(report: Report, clues: Clues) -> Report:
    bound, sentence, cure = diagnose(report, clues)
    return dataclasses.replace(report, bound=bound, diagnosis=sentence, cure=cure)
