"""The selector's choices in words: mostly, what the best other choice would have taken."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dask.utils import format_bytes, format_time

from dask_distspmm.plan.plan import Choice
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.schedule import Schedule, rows_by_wave

_MEANINGS: dict[tuple[str, Any], str] = {
    ("placement", None): "tiles stay where they are, or are made on A's diagonal",
    ("placement", "hsdma"): "tiles go where most of their rows are needed",
    ("granularity", None): "tiles that are mostly needed go whole, others packed",
    ("granularity", "coarse"): "packing would cost more than it saves",
    ("granularity", "fine"): "only needed rows travel",
    ("stages", None): "rows go straight to each worker",
    ("stages", 2): "a row crosses to a node once, and is relayed",
    ("move", None): "only rows of B travel",
    ("move", "both"): "partial sums travel where they are fewer",
    ("steps", None): "rows are multiplied while later ones travel",
    ("steps", 1): "there is too little transfer to hide",
}
_NO_CHOICE = {
    "placement": "A's columns aren't known: prepare(A) notes them",
    "granularity": "without A's statistics, all but tiny tiles are packed",
    "stages": "no node has a neighbour to relay to",
    "move": "tiles go whole, too little travels, or memory is short",
    "steps": "no other number is possible",
}
_CAUTIOUS = [("stages", 2), ("granularity", "fine"), ("granularity", "mixed")]
_ONCE = "each chunk of B is made once"
_EXACT = "values are never rounded unasked"


def explain(
    problem: Problem,
    wishes: Mapping[str, Any],
    ways: Sequence[tuple[float, Mapping[str, Any]]],
) -> dict[str, Choice]:
    """``ways`` has the seconds and the values of each way, the chosen one first."""
    (seconds, chosen), choices = ways[0], {}
    for name, value in chosen.items():
        meaning = _MEANINGS.get((name, value), _MEANINGS[name, None])
        rival = next((way for way in ways if way[1][name] != value), None)
        if name == "placement" and problem.placed:
            reason = "tiles lie where place(B, A) puts them"
        elif wishes[name] == value:
            reason = "as asked"
        elif rival and wishes[name] == "auto":
            reason = (
                f"{meaning}: {format_time(seconds)}, "
                f"against {format_time(rival[0])} with {rival[1][name]}"
            )
        elif problem.cautious and (name, value) in _CAUTIOUS:
            reason = "the least crosses between nodes until calibrate measures them"
        elif name == "granularity" and problem.footprints:
            reason = meaning
        elif (name, value) == ("stages", 2):
            reason = "partial results are added inside each node first"
        else:
            reason = _NO_CHOICE[name]
        choices[name] = Choice(value, reason)
    choices["panels"] = Choice(1, "steps cut the rows, so all columns travel together")
    wire = wishes["wire"]
    choices["wire"] = Choice(wire, _EXACT if wire == "exact" else "as asked")
    return choices


def explain_memory(problem: Problem, schedule: Schedule) -> dict[str, Choice]:
    """The choices that the memory limit makes, whatever was asked."""
    rounds, budget = len(schedule.rounds), schedule.budget
    why = "a wave has as many blocks as memory allows"
    choices = {
        "rounds": Choice(rounds, why if rounds > 1 else "all of A fits at once"),
        "cache": Choice("memory", f"{_ONCE}, and all fit in memory"),
    }
    if budget and budget.caches_b:
        size = format_bytes(int(problem.b_bytes / problem.network.workers))
        why = f"{_ONCE}, and up to {size} on each worker wait on its local disk"
        choices["cache"] = Choice("disk", why)
    if budget and budget.paced:
        steps = math.ceil(max(rows_by_wave(schedule)) * problem.row_bytes / budget.step)
        why = (
            "memory is short, so each wave asks owners for just the rows that it needs"
        )
        choices |= {
            "granularity": Choice("fine", why),
            "stages": Choice(1, why),
            "move": Choice("rows", why),
            "steps": Choice(max(steps, 1), "as many as keep B's rows within memory"),
        }
    return choices


def plainly(reason: str) -> dict[str, Choice]:
    """For a product whose tiles are left to Dask."""
    values = {"placement": "keep", "granularity": "coarse", "stages": 1, "move": "rows"}
    values |= {"steps": 1, "panels": 1, "wire": "exact", "rounds": 1, "cache": "memory"}
    return {name: Choice(value, reason) for name, value in values.items()}
