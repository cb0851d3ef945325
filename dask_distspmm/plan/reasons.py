"""Explain each of the selector's choices, mostly by the time of the best alternative."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dask.utils import format_bytes, format_time

from dask_distspmm.kernels.forms import (
    CSR,
    LEAST_FOR_PANELS,
    PANELS,
    STRIP_BYTES,
    rule_for,
)
from dask_distspmm.plan.plan import Choice
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.schedule import Schedule, rows_by_batch

_MEANINGS: dict[tuple[str, Any], str] = {
    ("placement", None): "B's tiles stay where they are, or are made on A's diagonal",
    ("placement", "hsdma"): "B's tiles go where most of their rows are needed",
    (
        "granularity",
        None,
    ): "Tiles that are mostly needed travel whole, and others packed",
    (
        "granularity",
        "coarse",
    ): "Tiles travel whole, as packing costs more than it saves",
    ("granularity", "fine"): "Only the rows that are needed travel",
    ("stages", None): "Rows go straight to each worker",
    ("stages", 2): "A row crosses to a node once, and is passed on inside it",
    ("move", None): "Only rows of B travel",
    ("move", "both"): "Partial sums travel where they are fewer than the rows of B",
    ("steps", None): "Rows are multiplied while later ones travel",
    ("steps", 1): "Too little travels to be worth hiding under the multiplying",
}
#: The reason for each option, if there was no alternative to price.
_NO_CHOICE = {
    "placement": "Tiles stay where they are until prepare(A) has noted A's columns",
    "granularity": "Without A's statistics, all but tiny tiles are packed",
    "stages": "Relaying needs rows that cross to a node of several workers",
    "move": "Partial sums need packed rows, enough traffic to save, and spare memory",
    "steps": "No other number of steps is possible",
}
#: The reason for ``steps`` on GPUs, by whether the product is in a loop.
_ON_GPUS = {
    False: "Outside a loop a GPU copies and multiplies in turn, so steps hide nothing",
    True: "A GPU multiplies by its own rows while the others travel",
}
#: The choices that `Problem.cautious` makes.
_CAUTIOUS = [("stages", 2), ("granularity", "fine"), ("granularity", "mixed")]
_ASKED = "This was asked for"
#: Reasons why blocks keep their CSR form.
ON_A_GPU = "Only a CPU's blocks are tuned."
NOT_SUMMED = 'Only products with reduce="sum", and no combine or initial, are tuned.'
_ONCE = "Each chunk of B is made once"


def explain(
    problem: Problem,
    wishes: Mapping[str, Any],
    ways: Sequence[tuple[float, Mapping[str, Any]]],
) -> dict[str, Choice]:
    """The `Choice` for each option. ``ways`` has ``(seconds, options)``, best first."""
    (seconds, chosen), choices = ways[0], {}
    for name, value in chosen.items():
        meaning = _MEANINGS.get((name, value), _MEANINGS[name, None])
        rival = next((way for way in ways if way[1][name] != value), None)
        if name == "placement" and problem.placed:
            reason = "B's tiles lie where place(B, A) puts them"
        elif wishes[name] == value:
            reason = _ASKED
        elif (
            name == "steps"
            and problem.network.speeds.are_gpus
            and wishes[name] == "auto"
        ):
            reason = _ON_GPUS[problem.is_loop]
        elif rival and wishes[name] == "auto":
            reason = (
                f"{meaning}. That should take {format_time(seconds)}, "
                f"against {format_time(rival[0])} with {name}={rival[1][name]!r}"
            )
        elif problem.cautious and not problem.is_loop and (name, value) in _CAUTIOUS:
            reason = "The least crosses between nodes until calibrate has measured them"
        elif (name == "granularity" and problem.footprints) or (
            problem.is_loop and (name, value) == ("stages", 2)
        ):
            reason = meaning
        elif (name, value) == ("stages", 2):
            reason = "Partial results are added inside each node first"
        else:
            reason = _NO_CHOICE[name]
        choices[name] = Choice(value, f"{reason}.")
    wire = wishes["wire"]
    why = "Values are rounded only on request" if wire == "exact" else _ASKED
    choices["wire"] = Choice(wire, f"{why}.")
    return choices


def explain_memory(problem: Problem, schedule: Schedule) -> dict[str, Choice]:
    """The choices that the memory limit makes, whatever was asked."""
    rounds, budget = len(schedule.rounds), schedule.budget
    why = "A's blocks are taken a batch at a time, so that memory stays bounded."
    choices = {
        "rounds": Choice(rounds, why if rounds > 1 else "All of A fits at once."),
        "cache": Choice("memory", f"{_ONCE}, and all fit in memory."),
    }
    if budget and budget.caches_b:
        size = format_bytes(int(problem.b_bytes / problem.network.workers))
        why = f"{_ONCE}, and up to {size} on each worker wait on its local disk."
        choices["cache"] = Choice("disk", why)
    if budget and budget.paced:
        steps = math.ceil(
            max(rows_by_batch(schedule)) * problem.row_bytes / budget.step
        )
        why = (
            "Memory is short, so a worker asks owners for just the rows that it needs."
        )
        choices |= {
            "granularity": Choice("fine", why),
            "stages": Choice(1, why),
            "move": Choice("rows", why),
            "steps": Choice(max(steps, 1), "So many keep B's rows within memory."),
        }
    return choices


def explain_form(
    row_bytes: float, blocks: Sequence[tuple[float, float, float]], obstacle: str | None
) -> Choice:
    """The form in which the kernel will hold the blocks, and why.

    ``row_bytes`` is that of the result, or NaN. ``blocks`` has each block's nonzeros,
    rows and columns. ``obstacle`` is a reason that already rules tuning out.
    """
    blocks = [block for block in blocks if block[0] >= LEAST_FOR_PANELS]
    if obstacle or not blocks:
        return Choice(CSR, obstacle or "The blocks are too small to gain from tuning.")
    if math.isnan(row_bytes):
        return Choice("either", "Blocks are tuned for each width at which they gain.")
    rule = rule_for(row_bytes)
    if not any(rule.suits_shape(*block) for block in blocks):
        why = "Tuning needs a nonzero in the average row."
        if rule.is_in_strips:
            why = (
                f"For results with rows of over {STRIP_BYTES} bytes, only a matrix with "
                "long rows and thousands of columns gains from tuning."
            )
        return Choice(CSR, why)
    why = "Each block is inspected in its second product, and tuned if its rows share"
    also = " and B is not far larger than the cache" * rule.is_in_strips
    return Choice(PANELS, f"{why} enough columns{also}.")


def unrouted_choices(reason: str) -> dict[str, Choice]:
    """The choices of a product whose tiles Dask moves, all with the same reason."""
    values = {"placement": "keep", "granularity": "coarse", "stages": 1, "move": "rows"}
    values |= {"steps": 1, "wire": "exact", "rounds": 1, "cache": "memory"}
    return {name: Choice(value, reason) for name, value in values.items()}
