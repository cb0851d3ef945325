"""What a product's report needs in order to name a cause and a cure.

Only the client has A's statistics, so it works this out when it builds the product.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.plan.demand import Demand, demand_of
from dask_distspmm.plan.hsdma import hsdma
from dask_distspmm.plan.plan import Plan
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.schedule import Schedule

#: Bytes for each worker below which an exchange takes its latency, whatever it carries.
SMALL_EXCHANGE = 1 << 18
#: `place` is worth naming if it would leave at most this share of the traffic.
_LEFT_BY_PLACE = 0.7
#: An order is as bad as a random one if it moves this share of a random one's rows.
_LIKE_RANDOM = 0.85
#: With up to so many nonzeros a row, METIS saves a fifth even of a random graph's rows.
#: It often saves more on denser graphs, but nothing short of running it tells on which.
_FEW_NONZEROS = 5

#: Each worker's blocks.
Shares = dict[int, list[Index]]


class Outlook(NamedTuple):
    #: By worker: the rows of the result that it writes, and its nonzeros. Empty if unknown.
    rows: tuple[float, ...] = ()
    nonzeros: tuple[float, ...] = ()
    #: Of the whole result, of which a graph may need only some.
    chunks: int = 0
    #: The sparse operand as the user wrote it, and whether that is prepared.
    operand: str = "A"
    is_prepared: bool = True
    #: Whether later products reuse its blocks and routes, as those of any persisted A do.
    keeps_routes: bool = True
    #: ``"place"`` or ``"reorder"``, if that is predicted to move far fewer rows.
    fewer_rows: str = ""


def outlook_of(
    problem: Problem,
    schedule: Schedule,
    plan: Plan,
    transposed: bool,
    is_prepared: bool,
) -> Outlook:
    shares: Shares = defaultdict(list)
    for jobs in schedule.block_rows.values():
        for job in jobs:
            if job.worker is not None:
                shares[job.worker] += job.blocks
    own = [shares.get(worker, []) for worker in range(problem.network.workers)]
    rows = [sum(problem.row_lengths[i] for i in {i for i, _ in x}) for x in own]
    nonzeros = [float(sum(map(problem.nnz, blocks))) for blocks in own]
    is_sized = problem.footprints or problem.row_prints or problem.block_bytes
    return Outlook(
        rows=tuple(rows) if shares and problem.sizes_known else (),
        nonzeros=tuple(nonzeros) if shares and is_sized else (),
        chunks=len(problem.row_lengths) * problem.panels,
        operand="A.T" if transposed else "A",
        is_prepared=is_prepared and not transposed,
        keeps_routes=problem.prepared and not transposed,
        fewer_rows="" if schedule.budget else _fewer_rows(problem, shares, plan),
    )


def _fewer_rows(problem: Problem, shares: Shares, plan: Plan) -> str:
    if not (problem.footprints and shares and plan.owners):
        return ""
    if plan.traffic.sum() <= SMALL_EXCHANGE * problem.network.workers:
        return ""
    if (
        problem.b_is_held
        and not problem.placed
        and _is_misplaced(problem, shares, plan)
    ):
        return "place"
    return "reorder" if _is_disordered(problem, shares) else ""


def _is_misplaced(problem: Problem, shares: Shares, plan: Plan) -> bool:
    """Judges by a cruder layout than `place` finds, so it errs on the safe side.

    Whole tiles may travel in either layout, so just the rows that are needed count.
    """
    network, width = problem.network, int(problem.tile_bounds[-1])

    def remote_bytes(demand: Demand, owners: Any) -> float:
        is_remote = np.array(owners) != np.arange(network.workers)[:, None]
        rows = (demand.by_worker * is_remote).sum()
        return float(rows * problem.row_bytes * problem.panels)

    now = remote_bytes(demand_of(problem, shares), plan.owners) + plan.relocation.sum()
    lengths = np.diff(np.arange(network.workers + 1) * width // network.workers)
    cut = dataclasses.replace(problem, tile_lengths=tuple(lengths.tolist()))
    demand = demand_of(cut, shares)
    then = remote_bytes(demand, hsdma(demand.by_worker, demand.by_node, network))
    return bool(then <= _LEFT_BY_PLACE * min(now, plan.traffic.sum()))


def _is_disordered(problem: Problem, shares: Shares) -> bool:
    """Whether A is very sparse, and workers need as many rows as in a random order."""
    width = int(problem.tile_bounds[-1])
    if sum(problem.row_lengths) != width or problem.summed:
        return False
    demand = demand_of(
        dataclasses.replace(problem, tile_lengths=problem.row_lengths), shares
    )
    nonzeros = demand.nonzeros.sum(1)
    at_random = np.outer(-np.expm1(-nonzeros / width), problem.row_lengths)
    needed = demand.by_worker
    is_remote = np.ones(needed.shape, bool)
    for worker, blocks in shares.items():
        is_remote[worker, [i for i, _ in blocks]] = False
    # A worker's own rows count too, or a band far off the diagonal would look random.
    is_scattered = all(
        needed[part].sum() >= _LIKE_RANDOM * at_random[part].sum()
        for part in (is_remote, ~is_remote)
    )
    return bool(is_scattered and nonzeros.sum() <= _FEW_NONZEROS * width)
