"""What only reading A can tell: its statistics, and a product's exact traffic."""

from __future__ import annotations

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from dask_distspmm.graph import tasks
from dask_distspmm.graph.builder import Builder
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.graph.routing import Routing
from dask_distspmm.graph.stacking import run_all
from dask_distspmm.graph.tasks import JobId
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import Piece
from dask_distspmm.kernels.rows import RowSet, Span
from dask_distspmm.planning.accounts import summing_traffic
from dask_distspmm.planning.pipeline import Exchange, Route
from dask_distspmm.planning.problem import Index
from dask_distspmm.planning.statistics import Footprint, distinct


def count(builder: Builder) -> np.ndarray:
    """Bytes by sender and receiver, from running only the tasks that work out routes.

    This adds tasks to ``builder``, which is then spent.
    """
    problem, schedule, layer = builder.problem, builder.schedule, builder.layer
    questions: dict[Any, TaskRef] = {}

    def ask(name: Any, worker: int | None, *call: Any) -> None:
        questions[name] = layer.add(layer.key("count"), worker, *call)

    cases = [
        (routing, exchange, n, round.waves)
        for round, routings in zip(schedule.rounds, builder.routings, strict=True)
        for n, (exchange, routing) in enumerate(
            zip(round.exchanges, routings, strict=True)
        )
    ]
    for routing, exchange, _, _ in cases:
        by_audience: dict[Any, dict[int, Any]] = {}
        for route in _routes(exchange):
            if route.spans is not None:
                by_audience.setdefault(route.audience, {})[id(route)] = route.spans
        for audience, spans in by_audience.items():
            worker = audience[0] if audience else None
            ask((id(routing), audience), worker, _rows, routing.needs(audience), spans)
        for owner in routing.owning:
            ask((id(routing), owner), owner, _partial_rows, routing.held(owner))
    for jobs in schedule.strips.values():
        for job in jobs if len({job.worker for job in jobs}) > 1 else ():
            blocks, _ = builder.inputs.blocks(job.blocks)
            ask(job, job.worker, _occupied, blocks, builder.product.on_device)

    name = f"spmm-count-{layer.token}"
    layer[name] = Task(name, list, List(*questions.values()))
    graph = builder.inputs.graph_with(name)
    answers = dict(zip(questions, Delayed(name, graph).compute(), strict=True))

    sent = np.zeros_like(builder.plan.traffic, float)
    for routing, exchange, n, waves in cases:
        rows = _rows_sent(builder, routing, exchange, n, waves, answers)
        sums = _sums_sent(routing, answers, len(sent))
        amounts = rows * problem.row_bytes + sums * problem.result_row_bytes
        sent += amounts * schedule.placement_of.count(n)
    sent /= 1 + (schedule.narrow & ~problem.network.same_node)
    return (
        sent
        + builder.plan.relocation
        + summing_traffic(problem, schedule, answers.__getitem__)
    )


def footprints_of(product: Contraction) -> dict[Index, Footprint]:
    """Read A, a few blocks at a time, for its statistics."""
    a, name = product.sparse, f"spmm-statistics-{uuid.uuid4().hex}"
    work = []
    rows, columns = product.a_chunks
    indices = list(itertools.product(range(len(rows)), range(len(columns))))
    for index in indices:
        chunk = TaskRef(product.block_key(index))
        how = (product.stored_shape(index), a.dtype, product.transposed, a.on_device)
        block = Task(None, tasks.check, chunk, *how)
        work.append(Task(None, _footprint, block, a.on_device))
    return dict(zip(indices, run_all(name, work, a), strict=True))


def _footprint(block: Block, on_device: bool) -> Footprint:
    block = backend(on_device).to_host(block)
    return Footprint.of(block.indptr, block.indices, block.shape[1])


def _routes(exchange: Exchange) -> Iterator[Route]:
    """Each once."""
    found = {
        id(r): r for steps in exchange.steps for step in steps for r in step.routes
    }
    yield from {
        **found,
        **{id(s): s for r in found.values() for s in r.source.routes},
    }.values()


def _rows_sent(
    builder: Builder,
    routing: Routing,
    exchange: Exchange,
    placement: int,
    waves: Sequence[Any],
    answers: Mapping[Any, Any],
) -> np.ndarray:
    lengths = np.diff(builder.problem.tile_bounds)
    owners = builder.schedule.placements[placement]
    rows = np.zeros_like(builder.plan.traffic, float)

    def size(route: Route) -> float:
        if route.spans is not None:
            return float(answers[id(routing), route.audience][id(route)])
        whole = lengths[list(route.source.whole)].sum()
        return float(whole + sum(map(size, route.source.routes)))

    fetched = {
        (wave.worker, tile)
        for wave, steps in zip(waves, exchange.steps, strict=True)
        for step in steps
        for tile in step.whole
    }
    for route in _routes(exchange):
        rows[route.sender, route.receiver] += size(route)
        fetched |= {(route.sender, tile) for tile in route.source.whole}
    for worker, tile in fetched:
        rows[owners[tile], worker] += lengths[tile] * (owners[tile] != worker)
    return rows


def _sums_sent(
    routing: Routing, answers: Mapping[Any, Any], workers: int
) -> np.ndarray:
    rows: Counter[tuple[int, int]] = Counter()
    for (collector, needer), owners in routing.senders.items():
        for job in routing.jobs(needer):
            terms = {
                o: answers[id(routing), o].get(job, np.zeros(0, int)) for o in owners
            }
            rows.update(
                {(owner, collector): len(term) for owner, term in terms.items()}
            )
            rows[collector, needer] += len(distinct(list(terms.values())))
    sent = np.zeros((workers, workers))
    for (sender, receiver), amount in rows.items():
        sent[sender, receiver] = amount * (sender != receiver)
    return sent


def _rows(wanted: RowSet, routes: Mapping[int, Sequence[Span]]) -> dict[int, int]:
    return {
        route: sum(wanted.rank(stop) - wanted.rank(start) for start, stop in spans)
        for route, spans in routes.items()
    }


def _partial_rows(held: Mapping[int, Mapping[JobId, Piece]]) -> dict[JobId, np.ndarray]:
    return {
        job: piece.rows for pieces in held.values() for job, piece in pieces.items()
    }


def _occupied(blocks: Sequence[Block], on_device: bool) -> np.ndarray:
    return np.asarray(backend(on_device).occupied_rows(blocks))
