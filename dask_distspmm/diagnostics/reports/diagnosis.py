"""One sentence on what bounds a run and what would help, read off its workers' times.

The bound is the largest part of the busiest worker's time, unless that worker is so far
behind the others that evening them out would gain more. Waits and exchanges that are only
a round trip long count as scheduling, since no faster link or input would shorten them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes, format_time

from dask_distspmm.diagnostics.reports.report import Report, Times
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

#: Seconds for each hop that may be no more than latency.
LATENCY = 0.02
#: Bytes for each hop and worker from which an exchange takes time whatever its latency.
_BULK = 1 << 18
#: A worker is behind with so many times the others' work, and this share of the time more.
_UNEVEN, _BEHIND = 1.5, 0.25
_MANY_TASKS = 20


class Clues(NamedTuple):
    """What a report doesn't hold."""

    #: The input that came last: one of `_WAITS`.
    awaited: str = "B"
    #: Whether Dask moved any of its data to disk or back.
    spilled: bool = False
    #: Whether a worker was lost while it ran: not before, and not by retiring.
    interrupted: bool = False


def is_fused(plan: Plan) -> bool:
    return bool(_chosen(plan, "fuse"))


def _chosen(plan: Plan, option: str) -> Any:
    return plan.choices[option].value if option in plan.choices else None


def _has_copies(plan: Plan) -> bool:
    return _chosen(plan, "copies") not in (None, 1)


def diagnose(report: Report, clues: Clues) -> tuple[str, str]:
    """The bound, and the sentence."""
    if report.error:
        return "failure", f"It failed with {report.error.rstrip('.')}."
    if clues.interrupted:
        which = f"{len(report.lost)} workers were"
        which = which if len(report.lost) > 1 else f"Worker {report.lost[0]} was"
        return "loss", (
            f"{which} lost, so work moved or ran again, and the time and bytes aren't "
            "the plan's: look in the worker's log for the cause, often too little memory."
        )
    if not (report.times and report.measured.seconds):
        return "", "It has not begun."
    bound, sentence = _bound(report, clues)
    left = " (a worker has left, so the bytes aren't the plan's)" * bool(report.lost)
    return bound, f"{sentence}{left}."


def _bound(report: Report, clues: Clues) -> tuple[str, str]:
    times, seconds = np.array(report.times), report.measured.seconds
    hops = max([1, *(hop.last for hop in report.hops if hop.state != "waiting")])
    work = times[:, [MULTIPLYING, PREPARING, OTHER]].sum(1)
    # In a loop all ranks wait for the slowest, and that shows as their exchanging.
    is_loop = report.kind == "loop"
    busiest = work + times[:, COMPILING] if is_loop else seconds - times[:, IDLE]
    own = _without_latency(times[busiest.argmax()], report, hops)
    kind = int(own.argmax())

    slowest = int(work.argmax())
    usual = float(np.median(np.delete(work, slowest))) if len(work) > 1 else work[0]
    excess = work[slowest] - usual
    is_behind = excess > max(_BEHIND * seconds, (_UNEVEN - 1) * usual)
    # With copies of A, the plan itself may leave whole nodes idle.
    is_behind &= not _has_copies(report.planned)
    if is_behind and (kind in (MULTIPLYING, OTHER) or excess > own[kind]):
        return "imbalance", _imbalance(report, slowest, usual)
    bound, what, cure = _advice(kind, report, clues, hops)
    return bound, f"{what} takes {own[kind] / seconds:.0%} of the time: {cure}"


def _without_latency(times: np.ndarray, report: Report, hops: int) -> np.ndarray:
    """Where waits and exchanges are brief, with their seconds among the idle ones."""
    times, brief = times.copy(), [WAITING] + [EXCHANGING] * _is_small(report, hops)
    for kind in brief * (report.kind != "loop"):
        if times[kind] < LATENCY * hops:
            times[IDLE], times[kind] = times[IDLE] + times[kind], 0
    return times


def _imbalance(report: Report, worker: int, usual: float) -> str:
    times = report.times[worker]
    work = times.multiplying + times.preparing + times.other
    if times.other < work / 2:
        cure = (
            "dsp.prepare(A) gives each worker as many nonzeros, and if A is prepared "
            "then this worker is slower or shares its cores"
        )
    elif report.name.startswith("spmd("):
        cure = "its rank has more of the function's own work, which row_cost= evens out"
    elif report.kind == "loop":
        cure = "it has more rows to work on between the products, or shares its cores"
    else:
        cure = "it is busy with other tasks, so run those elsewhere or at another time"
    return (
        f"Worker {report.names[worker]} works for {format_time(work)} and the others "
        f"for {format_time(usual)}: {cure}"
    )


def _advice(kind: int, report: Report, clues: Clues, hops: int) -> tuple[str, str, str]:
    """The bound, what takes the time, and the cure."""
    name, is_loop = Times._fields[kind], report.kind == "loop"
    on_disk = (
        _chosen(report.planned, "cache") == "disk" or report.measured.bytes_from_cache
    )
    reads = kind == PREPARING or (kind == WAITING and clues.awaited == "A")
    if reads and (on_disk or clues.spilled):
        cure = "more memory would let the workers keep their operands"
        return "memory", "Reading what doesn't fit in memory", cure
    if kind == WAITING:
        return name, *_WAITS[clues.awaited]
    if kind == EXCHANGING:
        return name, *_exchange(report, hops)
    if kind == IDLE:
        return "scheduling", *_scheduling(report, hops)
    return name, *(_LOOPS if is_loop and name in _LOOPS else _PRODUCTS)[name]


def _exchange(report: Report, hops: int) -> tuple[str, str]:
    measured, plan, is_loop = report.measured, report.planned, report.kind == "loop"
    least = min(times.exchanging for times in report.times)
    if is_loop and _is_small(report, hops) and least < LATENCY * hops:
        cure = "multiply more columns at once, reduce less often, or use fewer workers"
        return "Exchanging small messages", cure
    # A loop's arguments are placed as A is cut.
    cures = ["dsp.prepare(A)"] * (plan.nnz is None and not is_loop)
    is_arranged = _chosen(plan, "order") == "metis" or _has_copies(plan)
    cures += ["dsp.reorder(A)"] * (plan.shape[0] == plan.shape[1] and not is_arranged)
    cures += ["dsp.place(B, A)"] * (not is_loop)
    cure = f"{' or '.join(cures or ['fewer workers'])} may leave fewer rows to travel"
    if size := measured.bytes_between_nodes:
        what = f"Exchanging {format_bytes(size)} between nodes"
        return what, f"{cure}, and a faster link would carry them sooner"
    cure += f", and one loop exchanges them sooner, so {_FUSING}" * (
        report.kind == "chain"
    )
    return f"Exchanging {format_bytes(measured.bytes_within_nodes)} within nodes", cure


def _is_small(report: Report, hops: int) -> bool:
    return bool(report.measured.traffic.sum(0).max() < _BULK * hops)


def _scheduling(report: Report, hops: int) -> tuple[str, str]:
    measured = report.measured
    if is_fused(report.planned):
        return "Starting and ending", "compute more hops together"
    if report.kind == "loop":
        return "Starting and ending", "do more of the work in one call"
    if measured.n_tasks > _MANY_TASKS * hops * len(report.workers):
        return f"Scheduling {measured.n_tasks:,} tasks", "use fewer, larger chunks"
    each = format_time(measured.seconds / hops)
    if hops > 1:
        cure = f"one loop needs no tasks for them, so {_FUSING}"
        return f"Scheduling {hops:,} hops of {each}", cure
    cure = "products that feed each other may run as one loop, if computed together"
    return "Scheduling so small a product", cure


_FUSING = "compute them together (dsp.plan says what keeps them apart), or use dsp.spmd"

_WAITS = {
    "A": (
        "Waiting for A",
        "if it fits, dsp.prepare(A) makes it once and keeps it",
    ),
    "B": ("Waiting for B", "speed up what makes it, or persist it if it is used again"),
    "arguments": ("Waiting for the arguments", "persist those that are used again"),
    "inputs": (
        "Waiting for the inputs",
        "speed up what makes them, or persist those that are used again",
    ),
    "workers": ("Waiting for workers and operands", "start the workers earlier"),
    "client": (
        "Waiting for the client between hops",
        "build the hops lazily and compute them together, or use dsp.spmd",
    ),
    "caller": (
        "Waiting for the caller",
        "dsp.cg, dsp.eigsh and dsp.spmd keep the vectors on the workers",
    ),
}
_PRODUCTS = {
    "compiling": (
        "Compiling and loading kernels",
        "a worker does that once, so the next run will be quicker",
    ),
    "multiplying": ("Multiplying", "only more or faster cores would help"),
    "preparing": (
        "Preparing blocks, tiles and routes",
        "after dsp.prepare(A) and dsp.place(B, A), only the first product does that",
    ),
    "other": ("Other work", "the workers are busy, so run other tasks at another time"),
}
_LOOPS = {
    "preparing": (
        "Preparing routes",
        "after dsp.prepare(A), only the first run does that",
    ),
    "other": (
        "Work between the products",
        "add workers, or speed up that code if it is yours",
    ),
}
