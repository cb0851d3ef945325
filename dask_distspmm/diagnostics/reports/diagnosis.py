"""One sentence on how a run has ended or what bounds it, read off its workers' times.

The bound is the largest part of the busiest worker's time, unless that worker is so far
behind the others that evening them out would gain more. Two rules keep the sentence true:

- Where the measurements don't tell the cause, there is no verdict.
- A cure is named only if it is not in use yet, and is predicted to help.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes, format_time

from dask_distspmm.diagnostics.reports.cures import CURES
from dask_distspmm.diagnostics.reports.inputs import ANY
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.plan.cuts import LEAST_NONZEROS
from dask_distspmm.plan.outlook import SMALL_EXCHANGE, Outlook
from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime.records import (
    COMPILING,
    EXCHANGING,
    IDLE,
    MULTIPLYING,
    OTHER,
    PREPARING,
    WAITING,
)

#: Seconds for each hop that may be no more than a round trip. No faster link or input
#: would shorten a wait or an exchange that is so brief, so it counts as scheduling.
LATENCY = 0.02
#: The most seconds that Dask's scheduling is believed to take: for a hop, and for a task.
#: More idle time than that has some other cause, such as new workers' imports.
_PER_HOP, _PER_TASK = 0.1, 0.005
#: Workers report twice a second, so before so many seconds too much is yet to be heard.
_LEAST_SECONDS = 1.0
#: The least share of the time that is a bound: of a finished run, and of any other.
_BOUND, _BOUND_SO_FAR = 0.4, 0.5
#: A worker is behind with so many times the others' work, and this share of the time more.
_UNEVEN, _BEHIND = 1.5, 0.25
#: Seconds by which workers may differ just because of when the system ran them.
_NOISE = 0.05
#: So many times the others' rows or nonzeros are taken for the cause of that.
_MORE = 1.25
#: A worker with less than this share of the most work has hardly any.
_HARDLY = 0.05
#: An input is to blame if its tasks took this share of the wait, and of all inputs' tasks.
_OF_THE_WAIT, _OF_THE_INPUTS = 0.3, 2 / 3
#: One worker is predicted to be quicker if all ranks' work is under this share of the time.
_ALONE = 0.6
#: For each worker and hop, the tasks that count as many.
_MANY_TASKS = 20
#: A loop takes about as long to start as a few lazy hops, so it pays only from so many.
_MANY_HOPS = 8


class Clues(NamedTuple):
    """What a diagnosis needs besides the report."""

    outlook: Outlook = Outlook()
    #: By operand, the seconds of the tasks that make it; and how many have run.
    making: Mapping[str, float] = MappingProxyType({})
    input_tasks: int = 0
    #: The operands that would have been ready if they had been persisted.
    lazy: frozenset[str] = frozenset()
    #: Whom else it has waited for, if anyone: one of `_WAITS`.
    awaited: str = ""
    #: Of the seconds of preparing, the share that went to B's tiles.
    for_tiles: float = 0
    #: How many of the result's chunks are wanted, and the graphs that its hops came in.
    chunks: int = 0
    graphs: int = 1
    #: The bytes that the workers have for keeping operands.
    room: float = np.inf
    #: Whether Dask moved any of its data to disk or back.
    spilled: bool = False
    #: Whether a worker has a task of which there is no recent news.
    is_silent: bool = False
    #: Whether a worker was lost while it ran, and didn't just retire.
    interrupted: bool = False
    #: Whether its plan counts on a worker that has left.
    is_short_handed: bool = False
    #: Whether ``client.restart()`` ended it.
    restarted: bool = False
    #: A solver's warning that its answer isn't as good as was asked.
    shortfall: str = ""


class Finding(NamedTuple):
    """As a report's fields. ``text`` lacks the cure and the full stop."""

    bound: str
    text: str
    cure: str = ""


def is_fused(plan: Plan) -> bool:
    return bool(_chosen(plan, "fuse"))


def _chosen(plan: Plan, option: str) -> Any:
    return plan.choices[option].value if option in plan.choices else None


def diagnose(report: Report, clues: Clues) -> Finding:
    """With the whole sentence as its text."""
    if ending := _bad_ending(report, clues):
        return ending
    if report.begun is None:
        return Finding("", "It has not begun.")
    bound, text, cure = _Timing(report, clues).finding()
    if cure:
        text += ": " + CURES[cure].format(operand=clues.outlook.operand)
    if bound and clues.is_short_handed:
        text += " (a worker has left, so the bytes aren't the plan's)"
    return Finding(bound, f"{text}.", cure)


def _bad_ending(report: Report, clues: Clues) -> Finding | None:
    """Whatever matters more than speed."""
    if report.error:
        return Finding("failure", f"It failed with {report.error.rstrip('.')}.")
    if clues.restarted:
        return Finding("restart", "It was ended by a restart of the cluster.")
    if clues.shortfall:
        return Finding("convergence", f"{clues.shortfall}.")
    if clues.interrupted:
        which = f"{len(report.lost)} workers were"
        which = which if len(report.lost) > 1 else f"Worker {report.lost[0]} was"
        return Finding(
            "loss",
            f"{which} lost, so work moved or ran again, and the time and bytes aren't "
            "the plan's: look in the worker's log for the cause, often too little memory.",
        )
    return None


class _Timing:
    """Finds the bound of a run that has begun, and that nothing has gone wrong with."""

    def __init__(self, report: Report, clues: Clues) -> None:
        self.report, self.clues = report, clues
        self.plan, self.seconds = report.planned, report.measured.seconds
        self.is_loop = report.kind == "loop"
        self.is_finished = report.state == "finished"
        self.times = np.array(report.times).reshape(-1, IDLE + 1)
        self.work = self.times[:, [MULTIPLYING, PREPARING, OTHER]].sum(1)
        self.idle_workers = int((self.work < _HARDLY * self.work.max(initial=0)).sum())
        begun = [h for h in report.hops if h.state not in ("waiting", "not run")]
        self.hops = max([1, *(hop.last for hop in begun)])
        received = report.measured.traffic.sum(0).max(initial=0)
        self.has_small_messages = received < SMALL_EXCHANGE * self.hops

    def finding(self) -> Finding:
        least = 0 if self.is_finished else _LEAST_SECONDS
        found = self._bound() if self.times.size and self.seconds > least else None
        if found:
            return found
        if self.report.state == "running":
            return Finding("", "No verdict yet")
        if self.report.state == "cancelled":
            return Finding("", "It was cancelled before there was a verdict")
        return Finding("", "No verdict: the measurements don't show what took the time")

    def _bound(self) -> Finding | None:
        times = self.times
        # In a loop all ranks wait for the slowest, and that shows as their exchanging.
        busy = self.work + times[:, COMPILING] if self.is_loop else -times[:, IDLE]
        own = self._explained(times[busy.argmax()])
        kind = int(own.argmax())
        lead = self._lead()
        if lead and (kind in (MULTIPLYING, OTHER) or lead > own[kind]):
            # Workers report at different moments, so a smaller lead may be only that.
            is_sure = self.is_finished or lead > _LEAST_SECONDS
            return self._imbalance() if is_sure else None
        share, found = own[kind] / self.seconds, None
        if late := self._late_rank():
            share, found = late
        if share < (_BOUND if self.is_finished else _BOUND_SO_FAR):
            mixed = f"No one kind of work takes even {_BOUND:.0%} of the time"
            return Finding("mixed", mixed) if self.is_finished else None
        if not (found := found or self._cause(kind, own[kind])):
            return None
        when = {"running": " so far", "cancelled": " until it was cancelled"}
        tense = "took" if self.report.state == "cancelled" else "takes"
        # The page's legend has the workers' average, which mustn't seem to contradict this.
        is_typical = late or abs(times[:, kind].mean() / self.seconds - share) < 0.02
        whose = "the" if is_typical or kind == IDLE else "the busiest worker's"
        amount = f"{tense} {share:.0%} of {whose} time{when.get(self.report.state, '')}"
        return found._replace(text=f"{found.text} {amount}")

    def _late_rank(self) -> tuple[float, Finding] | None:
        """If most of a loop's time went to waiting for one rank to start: that share."""
        if not self.is_loop or self.clues.awaited or self.seconds < _LEAST_SECONDS:
            return None
        waits = self.times[:, WAITING]
        late = int(waits.argmin())
        share = (_of_the_others(waits, late) - waits[late]) / self.seconds
        what = f"Waiting for worker {self.report.names[late]} to join the loop"
        return (share, Finding("waiting", what)) if share >= _BOUND_SO_FAR else None

    def _explained(self, times: np.ndarray) -> np.ndarray:
        """A worker's times, with waits that are brief or have no known cause as idle."""
        times, brief = times.copy(), LATENCY * self.hops * (not self.is_loop)
        is_explained = self.clues.awaited or (
            sum(self.clues.making.values()) >= _OF_THE_WAIT * times[WAITING]
        )
        idle = [WAITING] * bool(times[WAITING] < brief or not is_explained)
        idle += [EXCHANGING] * bool(
            times[EXCHANGING] < brief and self.has_small_messages
        )
        times[IDLE] += times[idle].sum()
        times[idle] = 0
        measured = self.report.measured
        # Rows that wait on disk are fetched as messages are, even a worker's own.
        if (measured.bytes_from_cache or 0) > measured.traffic.sum():
            times[[PREPARING, EXCHANGING]] = times[PREPARING] + times[EXCHANGING], 0
        return times

    def _cause(self, kind: int, seconds: float) -> Finding | None:
        """With what takes the time as its text."""
        if kind == COMPILING:
            return Finding("compiling", "Compiling and loading kernels", "again")
        if kind == MULTIPLYING:
            return Finding("multiplying", "Multiplying", self._more_cores())
        if kind == PREPARING:
            return self._preparing()
        if kind == EXCHANGING:
            return self._exchanging()
        if kind == WAITING:
            return self._waiting()
        if kind == IDLE:
            return self._scheduling(seconds)
        if self.is_loop:
            return Finding("other", "Work between the products")
        return Finding("other", "Running other tasks", "elsewhere")

    def _more_cores(self) -> str:
        """Not on GPUs, beside idle workers, or for less work than more workers cost."""
        helps = self.seconds > _PER_HOP and not self.idle_workers
        return "cores" if helps and not self.plan.topology.speeds.are_gpus else ""

    def _lacks_memory(self) -> bool:
        report = self.report
        on_disk = (
            _chosen(self.plan, "cache") == "disk" or report.measured.bytes_from_cache
        )
        return bool(on_disk or self.clues.spilled)

    def _operands_fit(self) -> bool:
        read = max(self.plan.bytes_read or 0, self.report.measured.bytes_read or 0)
        return read <= self.clues.room and not self._lacks_memory()

    def _preparing(self) -> Finding:
        if self._lacks_memory():
            return Finding("memory", "Reading what doesn't fit in memory", "memory")
        if self.is_loop:
            return Finding("preparing", "Setting the loop up")
        if self.clues.for_tiles > 0.5:
            return Finding("preparing", "Putting B's chunks in the kernel's layout")
        helps = not self.clues.outlook.keeps_routes and self._operands_fit()
        return Finding(
            "preparing",
            "Reading A's blocks and finding routes",
            "prepare" if helps else "",
        )

    def _waiting(self) -> Finding:
        clues = self.clues
        if clues.awaited:
            return Finding("waiting", _WAITS[clues.awaited], self._round_trips())
        slowest = max(clues.making, key=clues.making.__getitem__)
        if clues.making[slowest] < _OF_THE_INPUTS * sum(clues.making.values()):
            slowest = ANY
        blamed = {operand for operand in clues.making if slowest in (ANY, operand)}
        cure = "prepare" if slowest == "A" else "persist"
        helps = blamed <= clues.lazy and self._operands_fit()
        what = {"A": clues.outlook.operand, "B": "B", ANY: "the inputs"}[slowest]
        what = "each hop's B" if (what, self.report.kind) == ("B", "chain") else what
        return Finding(
            "waiting", f"Waiting for {what} to be made", cure if helps else ""
        )

    def _round_trips(self) -> str:
        """The cure for them. Longer pauses are the user's own code, which would remain."""
        if self.hops < _MANY_HOPS or self.clues.awaited == "workers":
            return ""
        if self.clues.awaited == "client":
            return "together" if self.seconds < _PER_HOP * self.hops else ""
        each = [hop.seconds / (hop.last - hop.first + 1) for hop in self.report.hops]
        # Nor does it help with the time for which an operator has been left open.
        is_in_use = (
            each[-1] * _MANY_HOPS < self.seconds or self.seconds < _LEAST_SECONDS
        )
        return "solver" if statistics.median(each) < _PER_HOP and is_in_use else ""

    def _exchanging(self) -> Finding:
        measured = self.report.measured
        if self.is_loop and self.has_small_messages:
            is_little = self.work.sum() < _ALONE * self.seconds and self._operands_fit()
            what = "Exchanging small messages and waiting for each other"
            return Finding("exchanging", what, "one_worker" if is_little else "")
        if self.has_small_messages:  # or the large ones have yet to arrive
            what = "Waiting for rows from other workers"
        elif size := measured.bytes_between_nodes:
            what = f"Exchanging {format_bytes(size)} between nodes"
        else:
            what = (
                f"Exchanging {format_bytes(measured.bytes_within_nodes)} within nodes"
            )
        # A loop has chosen its own placement and order, by their predicted times.
        return Finding("exchanging", what, self.clues.outlook.fewer_rows)

    def _scheduling(self, idle: float) -> Finding | None:
        tasks, hops = self.report.measured.n_tasks + self.clues.input_tasks, self.hops
        starts = 1 if self.is_loop else hops
        if idle > _PER_HOP * starts + _PER_TASK * tasks:
            return None
        if tasks > _MANY_TASKS * starts * len(self.times):
            cure = "" if self._lacks_memory() else "chunks"
            what = f"Scheduling its {self.report.measured.n_tasks:,} tasks"
            if inputs := self.clues.input_tasks:
                what += f", and {inputs:,} that make its inputs,"
            return Finding("scheduling", what, cure)
        if self.is_loop:
            return Finding("scheduling", "Starting and ending so short a loop")
        if hops == 1:
            return Finding("scheduling", "Scheduling so small a product")
        cure = "together" if self.clues.graphs > hops / 2 else "spmd"
        helps = hops >= _MANY_HOPS and self._operands_fit()
        what = f"Scheduling {hops:,} hops of {format_time(self.seconds / hops)}"
        return Finding("scheduling", what, cure if helps else "")

    def _lead(self) -> float:
        """By how many seconds one worker's work exceeds the others', if that matters."""
        # With copies of A, the plan itself may leave whole nodes idle.
        if self.clues.is_silent or _chosen(self.plan, "copies") not in (None, 1):
            return 0
        usual = _of_the_others(self.work, int(self.work.argmax()))
        usual = self.work.min() if self.idle_workers else usual
        lead = float(self.work.max() - usual)
        least = max(_BEHIND * self.seconds, (_UNEVEN - 1) * usual, _NOISE)
        return lead if lead > least else 0

    def _imbalance(self) -> Finding:
        worker, most = int(self.work.argmax()), format_time(self.work.max())
        is_cancelled, count = self.report.state == "cancelled", len(self.work)
        why, cure = self._why_behind(worker)
        if 1 < (working := count - self.idle_workers) < count:
            verb = "had" if is_cancelled else "have"
            text = f"Only {working} of {count} workers {verb} work"
        else:
            others = f"for {format_time(_of_the_others(self.work, worker))}"
            others = "hardly at all" if self.idle_workers else others
            name, verb = (
                self.report.names[worker],
                "worked" if is_cancelled else "works",
            )
            text = f"Worker {name} {verb} for {most} and the others {others}"
        when = " until it was cancelled" * is_cancelled
        return Finding("imbalance", text + when + why, cure)

    def _why_behind(self, worker: int) -> tuple[str, str]:
        """The end of the sentence, and the cure."""
        clues, outlook = self.clues, self.clues.outlook
        is_other = self.times[worker, OTHER] > self.work[worker] / 2
        if is_other and not self.is_loop:
            return ", most of it on other tasks", "elsewhere"
        if clues.chunks < outlook.chunks:
            part = f"{clues.chunks:,} of the result's {outlook.chunks:,} chunks"
            return f", since the graph needs only {part}", ""
        # Shares are numbered as the plan's workers are.
        if self.report.measured.topology.sizes != self.plan.topology.sizes:
            return "", ""
        if outlook.rows and not all(outlook.rows):
            is_large = sum(outlook.nonzeros) >= LEAST_NONZEROS * len(outlook.rows)
            helps = is_large and not outlook.is_prepared and self._operands_fit()
            return ", since some have none of A's blocks", "balance" if helps else ""
        if self.idle_workers and len(self.work) - self.idle_workers > 1:
            return "", ""  # what follows is about a single worker
        if not is_other and (share := _larger_share(outlook.nonzeros, worker)):
            helps = not outlook.is_prepared and self._operands_fit()
            return (
                f", since it has {share:.0%} of A's nonzeros",
                "balance" if helps else "",
            )
        if share := _larger_share(outlook.rows, worker):
            helps = is_other and self.report.name.startswith("spmd(")
            return (
                f", since it has {share:.0%} of A's rows",
                "row_cost" if helps else "",
            )
        if outlook.rows and outlook.nonzeros:
            return ", though it has no more of A's rows or nonzeros", ""
        return "", ""


_WAITS = {
    "workers": "Waiting for workers to start",
    "client": "Waiting for the client between hops",
    "caller": "Waiting for the caller",
}


def _of_the_others(amounts: Any, worker: int) -> float:
    """Their median, or the worker's own amount if it is alone."""
    return float(np.median(np.delete(amounts, worker) if len(amounts) > 1 else amounts))


def _larger_share(amounts: tuple[float, ...], worker: int) -> float:
    """A worker's share of the total if it has far more than the others, and else 0."""
    if not amounts or not amounts[worker] > _MORE * _of_the_others(amounts, worker):
        return 0
    return amounts[worker] / sum(amounts)
