"""Products that feed each other, as one entry; and the entries that are remembered."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dask_distspmm.diagnostics.reports.diagnosis import Clues
from dask_distspmm.diagnostics.reports.report import Report, Span
from dask_distspmm.diagnostics.reports.roster import Roster
from dask_distspmm.diagnostics.reports.runs import (
    MOST_SPANS,
    Entry,
    Run,
    as_times,
    diagnosed,
)
from dask_distspmm.diagnostics.reports.times import filled
from dask_distspmm.plan.plan import Figures, total_plan, total_usage
from dask_distspmm.runtime.records import IDLE, WAITING, Hop

MOST_REPORTS = 50
#: A chain that grows graph by graph ends at so many hops, and the next one begins.
MOST_HOPS = 1000
#: Hops that are remembered, and their pairs of workers, unless the newest entry has more.
_MOST_RUNS, _MOST_PAIRS = 5000, 16_000_000


class Chain(Entry):
    def __init__(self, first: Run) -> None:
        super().__init__()
        self.runs, self.plan, self.started = [first], first.plan, first.started
        self.name = f"chain-{first.name.rpartition('-')[2]}"
        self.final: Report | None = None
        self.update()

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.final = None

    def update(self) -> None:
        """Take its state from its hops."""
        states = {run.state for run in self.runs}
        order = ("running", "failed", "cancelled", "finished")
        self.state = next(state for state in order if state in states)
        self.ending = max(run.ending for run in self.runs)
        self.begun = min((run.begun for run in self.runs if run.begun), default=None)
        ends = [run.ended for run in self.runs if run.ended]
        self.ended = max(ends) if len(ends) == len(self.runs) else None

    @property
    def progress(self) -> float:
        return sum(run.progress for run in self.runs) / len(self.runs)

    def hops(self) -> tuple[Hop, ...]:
        """Hops may overlap, so each has only the seconds that it adds to the chain."""
        seconds, covered, now = dict[Run, float](), 0.0, time.time()
        for run in sorted(self.runs, key=lambda run: run.ended or math.inf):
            if run.begun:
                stop = run.ended or now
                seconds[run], covered = max(stop - max(run.begun, covered), 0), stop
        return tuple(
            Hop(n, n, run.state if run.begun else run.stage, seconds.get(run, 0.0))
            for n, run in enumerate(self.runs, 1)
        )

    def report(self) -> Report:
        if self.final:
            return self.final
        self.update()
        runs = [run for run in self.runs if run.begun or run.done] or self.runs[:1]
        reports = [run.report() for run in runs]
        workers = Roster(reports[0].workers, reports[0].measured.topology)
        names = {w: n for r in reports for w, n in zip(r.workers, r.names, strict=True)}
        for address in names:
            workers.admit(address, runs[0].alive)
        numbers, network = workers.numbered()
        places = [[numbers[w] for w in report.workers] for report in reports]
        traffic, busy = np.zeros((len(numbers),) * 2, "i8"), np.zeros(len(numbers))
        times = np.zeros((len(numbers), IDLE + 1))
        for report, own in zip(reports, places, strict=True):
            traffic[np.ix_(own, own)] += report.measured.traffic
            busy[own] += report.busy
            times[own] += report.times
        paused = _pauses(self.runs)
        by_client = paused > times[:, WAITING].max(initial=0)
        times[:, WAITING] += paused
        measured, hops = [report.measured for report in reports], self.hops()
        seconds = self.seconds
        tasks = sum(each.n_tasks for each in measured)
        lost = (run.names[address] for run in self.runs for address in run.lost)
        report = Report(
            name=self.name,
            state=self.state,
            planned=total_plan([run.plan for run in self.runs]),
            measured=Figures(network, traffic, tasks, seconds, **total_usage(measured)),
            workers=tuple(numbers),
            started=self.started,
            progress=self.progress,
            spans=_last_spans(reports, places),
            busy=tuple(busy.tolist()),
            kind="chain",
            names=tuple(names[worker] for worker in numbers),
            begun=self.begun,
            times=as_times(filled(times[:, :IDLE], seconds)),
            error=next((run.error for run in self.runs if run.error), None),
            lost=tuple(dict.fromkeys(lost)),
            hops=hops,
        )
        report = diagnosed(report, _clues(runs, by_client))
        self.final = report if self.ended else None
        return report


def _clues(runs: Sequence[Run], by_client: bool) -> Clues:
    """Those of the longest hop, with the totals of all."""
    each = [run.clues if run.ended else run.clues_now() for run in runs]
    longest = each[int(np.argmax([run.seconds for run in runs]))]
    making = defaultdict[str, float](float)
    for clues in each:
        for operand, seconds in clues.making.items():
            making[operand] += seconds
    flags = ("spilled", "is_silent", "interrupted", "is_short_handed", "restarted")
    found: dict[str, Any] = {x: any(getattr(c, x) for c in each) for x in flags}
    # A later hop's B comes of the hop before it, so it can be neither placed nor persisted.
    outlook = longest.outlook
    if outlook.fewer_rows == "place":
        outlook = outlook._replace(fewer_rows="")
    return longest._replace(
        outlook=outlook,
        making=making,
        input_tasks=sum(clues.input_tasks for clues in each),
        awaited="client" if by_client else longest.awaited,
        graphs=len({run.graph for run in runs}),
        **found,
    )


def _pauses(runs: Sequence[Run]) -> float:
    """The seconds in which all hops so far had ended, and the next was yet to come."""
    total, until = 0.0, runs[0].started
    for run in sorted(runs, key=lambda run: run.started):
        total += max(run.started - until, 0)
        until = max(until, run.ended or math.inf)
    return total


def _last_spans(
    reports: Sequence[Report], places: Sequence[Sequence[int]]
) -> tuple[Span, ...]:
    spans: deque[Span] = deque()
    for report, own in zip(reversed(reports), reversed(places), strict=True):
        if spans and len(spans) + len(report.spans) > MOST_SPANS:
            break
        spans.extendleft(Span(own[s.worker], *s[1:]) for s in reversed(report.spans))
    return tuple(spans)


class History:
    """The last entries, oldest first: chains, loops, and products on their own."""

    def __init__(self) -> None:
        self.entries: list[Run | Chain] = []
        self.chains: dict[Run, Chain] = {}
        self.recent: deque[Run] = deque(maxlen=MOST_REPORTS)
        #: Hops that have ended and still have their spans, each with how many.
        self.detailed: deque[tuple[Run, int]] = deque()
        self.spans = self.most_workers = 0

    def add(self, run: Run, sources: Iterable[Run] = ()) -> None:
        """With the products whose results it reads, it makes one chain."""
        self.recent.append(run)
        self.most_workers = max(self.most_workers, run.plan.topology.workers)
        found = dict.fromkeys(map(self.entry_of, sources))
        joined = [entry for entry in self.entries if entry in found]
        if not joined:
            self.entries.append(run)
            return
        runs = [each for entry in joined for each in runs_of(entry)]
        chain = joined[0] if isinstance(joined[0], Chain) else Chain(runs[0])
        self.chains[runs[0]] = chain
        for each in (*runs[len(chain.runs) :], run):
            chain.add(each)
            self.chains[each] = chain
        self.entries = [*(each for each in self.entries if each not in found), chain]

    def entry_of(self, run: Run) -> Run | Chain:
        return self.chains.get(run, run)

    def has_room(self, run: Run) -> bool:
        return run not in self.chains or len(self.chains[run].runs) < MOST_HOPS

    def trim(self) -> None:
        kept = min(self._fitting(), MOST_REPORTS)
        for run in (run for old in self.entries[:-kept] for run in runs_of(old)):
            self.chains.pop(run, None)
        del self.entries[:-kept]

    def _fitting(self) -> int:
        """How many of the last entries there is room for: at least one."""
        runs = len(self.entries) + len(self.chains)
        if runs <= _MOST_RUNS and runs * self.most_workers**2 <= _MOST_PAIRS:
            return MOST_REPORTS
        runs = pairs = 0
        for age, entry in enumerate(reversed(self.entries)):
            runs += (count := len(runs_of(entry)))
            pairs += count * entry.plan.topology.workers**2
            if age and (runs > _MOST_RUNS or pairs > _MOST_PAIRS):
                return age
        return MOST_REPORTS

    def ended(self, run: Run) -> None:
        """Old hops give up their spans, once there are as many as full reports have."""
        if run not in self.chains:
            return
        self.detailed.append((run, count := run.span_count))
        self.spans += count
        while self.spans > MOST_REPORTS * MOST_SPANS or len(self.detailed) > _MOST_RUNS:
            old, count = self.detailed.popleft()
            self.spans -= count
            if old in self.chains:
                old.forget_spans()

    def reports(self, count: int | None = None) -> Iterator[Report]:
        """Of the last products and loops, each hop with that of its chain."""
        recent, wholes = list(self.recent), dict[Chain, Report]()
        for run in recent[0 if count is None else max(len(recent) - count, 0) :]:
            if (chain := self.chains.get(run)) and chain not in wholes:
                wholes[chain] = chain.report()
            report = run.report()
            yield dataclasses.replace(report, chain=wholes[chain]) if chain else report


def runs_of(entry: Run | Chain) -> list[Run]:
    return entry.runs if isinstance(entry, Chain) else [entry]
