"""The shapes and plans of an entry. The hops of a chain may each have their own."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise

from dask_distspmm.plan.plan import Figures, Plan, shapes_of, total_plan, total_usage

#: More shapes than this would crowd the other entries out of their list.
_MOST_SHAPES = 3
#: The scheduler makes these tables twice a second, and a chain may have 1,000 hops.
_MOST_PLANS = 20
#: From so many evenly spaced hops on, "1, 3, …, 99" is shorter than naming them all.
_LONG_SERIES = 5


def distinct_shapes(plans: Sequence[Plan]) -> str:
    """The plans' shapes as plain text, one on each line."""
    found = {shape: plan for plan in plans for shape in plan.hop_shapes or [plan.shape]}
    shapes = [*dict.fromkeys(_as_text(shape, plan) for shape, plan in found.items())]
    if len(shapes) > _MOST_SHAPES:
        hidden = len(shapes) - _MOST_SHAPES + 1
        shapes[-hidden:] = [f"and {hidden:,} other shapes"]
    return "\n".join(shapes)


def plan_tables(whole: Plan, hops: Sequence[Plan]) -> str:
    """The HTML of the ``whole`` entry's plan, and of each distinct plan of its hops."""
    if whole.hop_shapes and len(hops) <= 1:
        return _fused_table(whole)
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, plan in enumerate(hops, 1):
        choices = tuple((name, str(c.value)) for name, c in plan.choices.items())
        groups[shapes_of(plan), plan.nnz, plan.topology.sizes, choices].append(number)
    if len(groups) <= 1:
        return _section("As planned", whole)
    usage = total_usage([whole])
    total = Figures(
        whole.topology, whole.traffic, whole.n_tasks, whole.seconds, **usage
    )
    sections = [_section(f"As planned, for {whole.hops:,} hops in all", total)]
    for numbers in [*groups.values()][:_MOST_PLANS]:
        plan = total_plan([hops[n - 1] for n in numbers])
        sections.append(_section(_hops_named(numbers), plan))
    if (hidden := len(groups) - _MOST_PLANS) > 0:
        sections.append(f"<p>And {hidden:,} more. Choose a hop to see its plan.</p>")
    return "".join(sections)


def _fused_table(plan: Plan) -> str:
    """A fused chain has one plan, so its hops differ only in their shapes."""
    groups = defaultdict(list)
    for number, shape in enumerate(plan.hop_shapes, 1):
        groups[shape].append(number)
    lines = "".join(
        f"<div><b>{_hops_named(numbers)}: {_as_text(shape, plan)}</b></div>"
        for shape, numbers in groups.items()
    )
    table = Figures._repr_html_(plan)  # without the title, which names only one shape
    return f"<section><h3>As planned, in one loop</h3>{lines}{table}</section>"


def _as_text(shape: tuple[float, float, float], plan: Plan) -> str:
    return shapes_of(dataclasses.replace(plan, shape=shape))


def _hops_named(numbers: Sequence[int]) -> str:
    return f"Hop{'s' * (len(numbers) > 1)} {_listed(numbers)}"


def hop_range(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


def _section(title: str, figures: Figures) -> str:
    return f"<section><h3>{title}</h3>{figures._repr_html_()}</section>"


def _listed(numbers: Sequence[int]) -> str:
    """Ascending numbers, as briefly as they can be written.

    >>> _listed([1, 2, 3, 7]), _listed(range(2, 101, 2))
    ('1 to 3, 7', '2, 4, …, 100')
    """
    steps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) >= _LONG_SERIES and len(steps) == 1 and steps != {1}:
        return f"{numbers[0]:,}, {numbers[1]:,}, …, {numbers[-1]:,}"
    consecutive = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in pairs] for _, pairs in consecutive)
    return ", ".join(hop_range(each[0], each[-1]) for each in ranges)
