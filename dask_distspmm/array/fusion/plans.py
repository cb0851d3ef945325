"""`dsp.plan` of a result: how its products would run, and why any of them don't fuse."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from graphlib import TopologicalSorter

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from dask_distspmm.array.fusion import graphs
from dask_distspmm.array.fusion.submit import Lowering, loop_for
from dask_distspmm.compat import dask_private
from dask_distspmm.plan.plan import Choice, Plan, total_plan
from dask_distspmm.runtime.cluster.state import current_client

_NO_CHAIN = Choice(
    False,
    "Products fuse if they feed each other, and if A is in memory, as prepare makes it; "
    "but not with fuse=False, nor across out= or a change of options.",
)
#: The names of Dask's layers for steps that fuse, apart from operators and ufuncs.
_FUSING = {"sum", "mean", "max", "min", "chunk", "astype", "where", "clip", "rechunk"}


def plan_of(x: da.Array) -> Plan | None:
    """One plan for all products that ``x`` needs, or None if it needs none.

    The figures are totals. The choices are those of the longest loop, or of the first
    product.
    """
    if not (plans := sorted(_plans(x), key=lambda each: -each.hops)):
        return None
    plan = total_plan(plans)
    if len(plans) > 1 and (step := _step_between(dask_private.graph_of(x))):
        fused = sum(each.hops for each in plans if each.choices["fuse"].value)
        why = (
            f"Dask's {step!r} ends the chain, so the {plan.hops:,} products run in "
            f"{len(plans):,} parts. Write that step with arithmetic, where and sums, "
            "or use spmd."
        )
        plan = dataclasses.replace(
            plan, choices={**plan.choices, "fuse": Choice(fused > 0, why)}
        )
    return plan


def _plans(x: da.Array) -> list[Plan]:
    """The plan of each loop that ``x`` needs, and of each product that runs on its own."""
    lowering = Lowering(dask_private.graph_of(x).copy(), None)
    plans, made = dict(_product_plans(x.dask, _NO_CHAIN)), lowering.made
    for chain in lowering.chains():
        loop = loop_for(chain, made, current_client(), x.dask.layers)
        with graphs.as_written(chain.steps[-1]):
            way, choices = loop.choose() if loop else (None, {"fuse": _NO_CHAIN})
            if loop and way:
                plans[chain.steps[-1].name] = loop.plan(way, choices)
                made |= {y.name: y.array(graphs.ChainGraph(y)) for y in chain.results}
                continue
        made |= graphs.unfused(chain.steps, made, [y.name for y in chain.results])
        for step in chain.results:
            plans = dict(_product_plans(made[step.name].dask, choices["fuse"])) | plans
    return [*plans.values()]


def _product_plans(graph: HighLevelGraph, why: Choice) -> Iterator[tuple[str, Plan]]:
    for name, layer in graph.layers.items():
        if plan := getattr(layer, "plan", None):
            yield name, dataclasses.replace(plan, choices={"fuse": why, **plan.choices})


def _step_between(graph: HighLevelGraph) -> str:
    """The name of an operation between two products that doesn't fuse, or ""."""
    #: For each layer downstream of a product: the first such operation since, or "".
    after: dict[str, str] = {}
    for name in TopologicalSorter(graph.dependencies).static_order():
        layer = graph.layers.get(name)
        earlier = [after[x] for x in graph.dependencies.get(name, ()) if x in after]
        step, own = max(earlier, default=""), key_split(name)
        if type(layer) is graphs.ChainLayer or getattr(layer, "plan", None):
            if step:
                return step
            after[name] = ""
        elif earlier:
            after[name] = step or ("" if _fuses(own) else own)
    return ""


def _fuses(name: str) -> bool:
    if name in ("getitem", "setitem"):
        return False
    is_each = isinstance(getattr(np, name, None), np.ufunc) or hasattr(operator, name)
    return is_each or name.replace("-", "_").partition("_")[0] in _FUSING
