"""The schedule: which blocks are multiplied together, where, and by which rows.

A *job* is some blocks from one block row of A; it makes one partial result, and
usually that row's only one. A *batch* is jobs on one worker that share their rows of B.
A *round* is a batch on each worker, and the exchange that is planned for them together.

A product that fits in memory has one round. A stream has as many as its `Budget`
requires.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np

from dask_distspmm.plan.memory import (
    HELD_BLOCKS,
    Budget,
    batch_bytes,
    blocks_in_a_job,
    held_bytes,
)
from dask_distspmm.plan.pipeline import Pipeline, Step
from dask_distspmm.plan.placement import in_order
from dask_distspmm.plan.problem import Index, Job, Problem
from dask_distspmm.plan.program import Program
from dask_distspmm.plan.reduction import batched

#: Jobs that read more tiles than this share one list of them, to keep the graph small.
MANY_TILES = 32


@dataclass(frozen=True)
class Batch:
    jobs: tuple[Job, ...]
    #: None leaves the choice to Dask.
    worker: int | None

    @property
    def blocks(self) -> tuple[Index, ...]:
        return tuple(index for job in self.jobs for index in job.blocks)


@dataclass(frozen=True)
class Round:
    batches: tuple[Batch, ...]
    #: One for each of the schedule's placements.
    exchanges: tuple[Pipeline, ...]

    @cached_property
    def programs(self) -> tuple[tuple[Program, ...], ...]:
        """By placement, and then by batch."""
        return tuple(
            tuple(
                Program(batch.worker or 0, batch.jobs, steps)
                for batch, steps in zip(self.batches, exchange.steps, strict=True)
            )
            for exchange in self.exchanges
        )


@dataclass(frozen=True)
class Schedule:
    rounds: tuple[Round, ...]
    #: The distinct lists of tiles' owners; empty if moving the tiles is left to Dask.
    placements: tuple[tuple[int, ...], ...]
    #: For each panel of B, its index in ``placements``.
    placement_of: tuple[int, ...]
    stages: int = 1
    #: Whether values cross between nodes as bfloat16.
    narrow: bool = False
    #: None unless the product is a stream.
    budget: Budget | None = None

    @cached_property
    def block_rows(self) -> dict[int, list[Job]]:
        block_rows = defaultdict(list)
        for batch in (batch for round in self.rounds for batch in round.batches):
            for job in batch.jobs:
                block_rows[job.block_row].append(job)
        return dict(block_rows)

    @cached_property
    def settles(self) -> bool:
        return any(p.settles for r in self.rounds for each in r.programs for p in each)

    def digest(self) -> str:
        """A hash of the schedule. An exchange that several rounds share is hashed once."""
        exchanges = {id(e): e for round in self.rounds for e in round.exchanges}
        hashes = {n: _digest(exchange) for n, exchange in exchanges.items()}
        rounds = [
            (r.batches, [hashes[id(e)] for e in r.exchanges]) for r in self.rounds
        ]
        return sha256(repr(replace(self, rounds=rounds)).encode()).hexdigest()  # type: ignore[arg-type]

    def owner(self, panel: int, tile: int) -> int | None:
        return (
            self.placements[self.placement_of[panel]][tile] if self.placements else None
        )


def rows_by_batch(schedule: Schedule) -> Iterator[float]:
    """The rows of one panel of B that routes bring to each batch."""
    for round in schedule.rounds:
        for steps in round.exchanges[0].steps:
            yield sum(route.rows for step in steps for route in step.routes)


def shares_of(workers: Mapping[Index, int]) -> dict[int, list[Index]]:
    """Each worker's blocks, in order, from each block's worker."""
    shares = defaultdict(list)
    for index in sorted(workers):
        shares[workers[index]].append(index)
    return dict(sorted(shares.items()))


def batch_of(blocks: Sequence[Index], worker: int) -> Batch:
    jobs = _jobs(sorted(blocks), dict.fromkeys(blocks, worker), HELD_BLOCKS)
    return Batch(tuple(jobs), worker)


def batches_by_round(problem: Problem, budget: Budget) -> list[tuple[Batch, ...]]:
    """Group the blocks into rounds of batches that fit the budget.

    Persisted blocks stay on their workers. Other batches are dealt out in turn.
    """
    workers, homes = problem.network.workers, problem.block_homes
    runs = _runs(
        problem, [i for i in in_order(problem) if i not in homes], budget, workers
    )
    shares = {worker: runs[worker::workers] for worker in range(workers)}
    held = {index: homes[index] for index in problem.blocks if index in homes}
    for worker, blocks in shares_of(held).items():
        shares[worker] += _runs(problem, blocks, budget, 1)
    return [
        tuple(batch_of(run, w) for w, run in zip(shares, round, strict=True) if run)
        for round in itertools.zip_longest(*shares.values())
    ]


def _runs(
    problem: Problem, blocks: Sequence[Index], budget: Budget, workers: int
) -> list[list[Index]]:
    """Cut blocks into consecutive runs, as even as the fewest rounds allow."""
    alone = {i: batch_bytes(problem, [i]) + held_bytes(problem, [i]) for i in blocks}

    def cut(most: float) -> list[list[Index]]:
        runs: list[list[Index]] = []
        size, block_rows = math.inf, set[int]()
        for index in blocks:
            sums = problem.height(index[0]) * problem.result_row_bytes
            size += alone[index] - sums * (index[0] in block_rows)
            if size > most or len(runs[-1]) >= budget.blocks:
                runs.append([])
                size, block_rows = alone[index], set()
            runs[-1].append(index)
            block_rows.add(index[0])
        return runs

    low, high = 0.0, min(budget.batch, sum(alone.values()))
    count = math.ceil(len(cut(high)) / workers) * workers
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if len(cut(middle)) <= count else (middle, high)
    return cut(high)


def unrouted(problem: Problem, homes: Mapping[Index, int]) -> Schedule:
    """A schedule with no routes: jobs read whole tiles, which Dask brings to them."""
    size = blocks_in_a_job(problem) if problem.sizes_known else 1
    jobs = _jobs(problem.blocks, homes, size)
    if problem.sizes_known:
        demands = [_tiles(problem, job) for job in jobs]
        if problem.footprints is not None:
            many = {tiles for tiles in demands if len(tiles) > MANY_TILES}
            union = tuple(sorted(set(itertools.chain(*many))))
            demands = [union if len(tiles) > MANY_TILES else tiles for tiles in demands]
    elif len(problem.column_lengths) == 1:
        demands = [tuple(range(len(problem.tile_lengths)))] * len(jobs)
    else:
        demands = [job.columns for job in jobs]
    sharing = defaultdict(list)
    for job, tiles in zip(jobs, demands, strict=True):
        sharing[tiles, job.worker].append(job)
    rounds = tuple(
        Round((Batch(tuple(group), worker),), (Pipeline(((Step(tiles),),)),))
        for (tiles, worker), group in sharing.items()
    )
    return Schedule(rounds, (), (0,) * problem.panels)


def _jobs(
    blocks: Sequence[Index], workers: Mapping[Index, int], size: int
) -> list[Job]:
    groups = defaultdict(list)
    for i, j in blocks:
        groups[i, workers.get((i, j))].append(j)
    return [
        Job(i, batch, worker)
        for (i, worker), columns in groups.items()
        for batch in batched(columns, size)
    ]


def _tiles(problem: Problem, job: Job) -> tuple[int, ...]:
    mask = problem.reach(job.blocks)
    if math.isnan(problem.b_bytes) and not mask.any():
        return (0,)  # only a tile can tell the result's shape
    return tuple(np.flatnonzero(mask).tolist())


def _digest(exchange: Pipeline) -> str:
    """Hash an exchange's messages, leaving out their estimated sizes."""
    routes: dict[int, Any] = {}
    steps = []
    for step in itertools.chain(*exchange.steps):
        for route in step.routes:
            for r in (route, *route.sources):
                if r.number not in routes:
                    sources = [source.number for source in r.sources]
                    routes[r.number] = (*r[:4], sources, r.audience, r.spans)
        returns = [(b.collector, b.owners[0][0], b.part) for b in step.returns]
        steps.append((step.tiles, [route.number for route in step.routes], returns))
    facts = (steps, routes, exchange.couplings, exchange.only_sums)
    return sha256(repr(facts).encode()).hexdigest()
