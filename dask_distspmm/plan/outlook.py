"""What a product's report needs in order to name a cause and a cure.

Only the client has A's statistics, so it works this out when it builds the product.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dask_distspmm.plan.demand import demand_of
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
    shares: dict[int, list[Index]] = defaultdict(list)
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


def _fewer_rows(problem: Problem, shares: dict[int, list[Index]], plan: Plan) -> str:
    """Judges by one of the layouts that `place` tries, so it errs on the safe side.

    That layout cuts B as the result is cut if A is square, and else into equal shares.
    """
    workers, moved = problem.network.workers, plan.traffic.sum()
    if not (problem.footprints and shares and moved > SMALL_EXCHANGE * workers):
        return ""
    width = int(problem.tile_bounds[-1])
    is_square = sum(problem.row_lengths) == width and not problem.summed
    if is_square:
        lengths = problem.row_lengths
        owner_of = {i: worker for worker, blocks in shares.items() for i, _ in blocks}
        owners = np.array([owner_of[i] for i in range(len(lengths))])
    else:
        owners = np.arange(workers)
        lengths = tuple(np.diff(np.arange(workers + 1) * width // workers).tolist())
    demand = demand_of(dataclasses.replace(problem, tile_lengths=lengths), shares)
    is_remote = owners != np.arange(workers)[:, None]
    rows = (demand.by_worker * is_remote).sum()
    if problem.b_is_held and not problem.placed and plan.owners:
        # Whole tiles may travel in either layout, so compare just the rows that are needed.
        row_bytes = problem.row_bytes * problem.panels
        are_remote = np.array(plan.owners) != np.arange(workers)[:, None]
        needed = (demand_of(problem, shares).by_worker * are_remote).sum() * row_bytes
        if rows * row_bytes <= _LEFT_BY_PLACE * min(
            needed + plan.relocation.sum(), moved
        ):
            return "place"
    nonzeros = demand.nonzeros.sum(1)
    at_random = (is_remote @ np.array(lengths)) @ -np.expm1(-nonzeros / width)
    is_scattered = rows >= _LIKE_RANDOM * at_random
    is_sparse = nonzeros.sum() <= _FEW_NONZEROS * width
    return "reorder" if is_square and is_scattered and is_sparse else ""
