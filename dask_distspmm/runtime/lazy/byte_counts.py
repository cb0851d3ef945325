"""Read A to get its statistics and a product's exact traffic, for `dsp.plan`."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.accounts import summing_traffic
from dask_distspmm.plan.halo import HaloPlan
from dask_distspmm.plan.pipeline import Return, Route
from dask_distspmm.plan.problem import Index
from dask_distspmm.plan.program import Program, ReturnedRows, bytes_sent, rows_sent
from dask_distspmm.plan.statistics import Footprint, distinct
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.graphs import Result, run_all
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.graph import Builder

#: Finding more covers than this in one process would take minutes.
MOST_COUPLINGS = 1024


def can_count(builder: Builder) -> bool:
    rounds = builder.schedule.rounds
    return all(len(e.couplings) <= MOST_COUPLINGS for r in rounds for e in r.exchanges)


def count(builder: Builder) -> np.ndarray:
    """Count the bytes by sender and receiver, by running only the halo tasks.

    This adds tasks to ``builder``, which must not be used afterwards.
    """
    problem, schedule, layer = builder.problem, builder.schedule, builder.layer
    questions: dict[Any, TaskRef] = {}
    for tasks in itertools.chain(*builder.halo_tasks):
        for worker in {*tasks.programs, *tasks.made}:
            call = (_counted, tasks.plan(worker), tasks.programs.get(worker))
            questions[tasks, worker] = layer.add(layer.key("count"), worker, *call)
    for jobs in schedule.block_rows.values():
        for job in jobs if len({job.worker for job in jobs}) > 1 else ():
            blocks, _ = builder.inputs.blocks(job.blocks)
            ask = (backend(builder.product.on_device).occupied_rows, blocks)
            questions[job] = layer.add(layer.key("count"), job.worker, *ask)
    name = f"spmm-count-{layer.token}"
    layer[name] = Task(name, list, List(*questions.values()))
    graph = builder.inputs.graph_with(name)
    answers = dict(zip(questions, Result(name, graph).compute(), strict=True))

    summed = summing_traffic(problem, schedule, answers.__getitem__)
    sent = builder.plan.relocation + summed
    for by_placement in builder.halo_tasks:
        for n, tasks in enumerate(by_placement):
            own = {w: answers[tasks, w] for w in {*tasks.programs, *tasks.made}}
            rows = _rows_sent(list(tasks.programs.values()), own, len(sent))
            amounts = bytes_sent(problem, *rows, schedule.narrow)
            sent = sent + amounts * schedule.placement_of.count(n)
    return sent


def _counted(halo: HaloPlan, program: Program | None) -> tuple[Any, Any]:
    """Row counts of a worker's packed routes, and the partial rows it makes for others."""
    packed = {
        route.number: sum(needs.rank(b) - needs.rank(a) for a, b in route.spans or ())
        for route in (program.routes() if program else ())
        if (needs := halo.needs.get(route.audience))
    }
    made = {
        needer: {job: (piece.height, piece.rows) for job, piece in pieces.items()}
        for needer, pieces in halo.held.items()
    }
    return packed, made


def _rows_sent(
    programs: Sequence[Program], answers: Mapping[int, Any], workers: int
) -> tuple[np.ndarray, np.ndarray]:
    packed = {n: rows for own, _ in answers.values() for n, rows in own.items()}

    def routed(route: Route) -> float:
        if route.sources and not route.spans:
            return sum(map(routed, route.sources))
        return packed.get(route.number, route.rows)

    def returned(back: Return) -> ReturnedRows:
        (i, n), terms, by_job = back.part, [], dict[Any, list[np.ndarray]]()
        for owner, _ in back.owners:
            terms.append(0)
            for job, (height, rows) in answers[owner][1].get(back.receiver, {}).items():
                part = rows[(rows >= height * i // n) & (rows < height * (i + 1) // n)]
                by_job.setdefault(job, []).append(part)
                terms[-1] += len(part)
        return terms, sum(len(distinct(parts)) for parts in by_job.values())

    return rows_sent(programs, workers, routed, returned)


def footprints_of(product: Contraction) -> dict[Index, Footprint]:
    """Read A, a few blocks at a time, for its statistics."""
    a, name = product.sparse, f"spmm-statistics-{uuid.uuid4().hex}"
    work = []
    rows, columns = product.a_chunks
    indices = list(itertools.product(range(len(rows)), range(len(columns))))
    for index in indices:
        chunk = TaskRef(product.block_key(index))
        how = (product.stored_shape(index), a.dtype, product.transposed, a.on_device)
        block = Task(None, steps.check, chunk, *how)
        work.append(Task(None, _footprint, block))
    return dict(zip(indices, run_all(name, work, a), strict=True))


def _footprint(block: Block) -> Footprint:
    block = block.to_host()
    return Footprint.of(block.indptr, block.indices, block.shape[1])
