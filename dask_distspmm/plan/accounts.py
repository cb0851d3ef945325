"""Total a schedule's traffic, time and memory into the `Plan` that users see."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from dask_distspmm.plan import memory
from dask_distspmm.plan.costs import link_seconds
from dask_distspmm.plan.demand import Demand
from dask_distspmm.plan.plan import USAGE, Choice, Plan
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.reasons import unrouted_choices
from dask_distspmm.plan.reduction import count_sums, reduction
from dask_distspmm.plan.schedule import Schedule, rows_by_batch, unrouted


def summing_traffic(
    problem: Problem, schedule: Schedule, occupied: Any = None
) -> np.ndarray:
    """The bytes, by sender and receiver, of summing block rows that have several jobs.

    ``occupied(job)`` gives the rows in which a job has nonzeros. By default they are
    estimated from A's statistics.
    """
    network = problem.network
    rows = np.zeros((network.workers,) * 2)
    for block_row, jobs in schedule.block_rows.items():
        if len({job.worker for job in jobs}) > 1:
            height = int(problem.height(block_row))
            teams = len({job.worker for job in jobs})
            turns = Counter(
                (block_row + panel) % teams for panel in range(problem.panels)
            )
            for turn, count in turns.items():
                once = np.zeros_like(rows)
                total = reduction(jobs, turn, network, schedule.stages)
                count_sums(total, height, occupied or problem.occupied, once)
                rows += once * count
    halved = schedule.narrow & ~network.same_node
    return np.asarray(rows * problem.result_row_bytes / (1 + halved))


def left_to_dask(problem: Problem, homes: Any, reason: str) -> tuple[Schedule, Plan]:
    """Plan a product with no routes, in which Dask moves whole chunks.

    If ``homes`` is None, A's blocks go to B. Otherwise each worker is assumed to fetch
    all of B.
    """
    workers = problem.network.workers
    choices = unrouted_choices(reason)
    schedule = unrouted(problem, homes or {})
    each = 0 if homes is None or math.isnan(problem.b_bytes) else problem.b_bytes
    sent = (1 - np.eye(workers)) * each / workers
    speeds, nnz = problem.network.speeds, sum(map(problem.nnz, problem.blocks))
    rows = sum(map(problem.height, range(len(problem.row_lengths))))
    work = nnz * (speeds.nonzero + problem.row_bytes * speeds.nonzero_byte)
    work += rows * problem.row_bytes / speeds.copy
    seconds = work * problem.panels / (workers * problem.threads_per_worker)
    seconds += speeds.task * len(problem.blocks) * problem.panels
    seconds += max(link_seconds(problem, sent)) + speeds.submit * (workers > 1)
    plan = plan_of(problem, None, None, sent, seconds, choices, workers == 1)
    used = np.zeros(len(problem.tile_lengths), bool)
    for round in schedule.rounds:
        used[list(round.exchanges[0].steps[0][0].tiles)] = True
    panel = np.array(problem.tile_lengths) @ used * problem.row_bytes
    usage = usage_of(problem, schedule, used, panel * (not problem.b_is_at_hand))
    return schedule, replace(plan, **usage)


def usage_of(
    problem: Problem, schedule: Schedule, used: np.ndarray, load: float
) -> dict[str, Any]:
    """Estimate a plan's `USAGE`: its peak memory and the bytes that it reads.

    ``used`` masks the tiles that A meets. ``load`` is a worker's bytes of B in one round.
    """
    budget, threads = schedule.budget, problem.threads_per_worker
    a_bytes = sum(map(problem.nbytes, problem.blocks))
    b_bytes = np.array(problem.tile_lengths) @ used * problem.row_bytes * problem.panels
    block, tile, chunk = memory.chunk_bytes(problem)
    batches = [
        memory.batch_bytes(problem, batch.blocks)
        for round in schedule.rounds
        for batch in round.batches
    ]
    peak, from_disk = max(batches) + load, 0.0
    if not schedule.placements:
        peak = load + threads * (block * (not problem.a_is_held) + chunk)
    elif budget:
        rows = np.array(list(rows_by_batch(schedule))) * problem.row_bytes
        if budget.paced:
            load = min(memory.STEPS_AT_ONCE * budget.step, 2 * rows.max())
            load += 0 if budget.caches_b else memory.resident_bytes(problem)
        running = max(batches) * int(
            np.clip(budget.running / max(*batches, 1), 1, threads)
        )
        peak = max(running + load + 2 * chunk, 3 * tile) + min(
            budget.cache, 2 * running
        )
        from_disk = rows.sum() * budget.caches_b * problem.panels
        if max(batches) > budget.cache:  # so a batch's results wait on disk
            from_disk += sum(map(problem.height, schedule.block_rows)) * (
                problem.result_row_bytes * problem.panels
            )
    share = a_bytes * problem.a_is_held / problem.network.workers
    peak += (
        min(share, memory.usable(problem.memory)) if problem.a_is_on_workers else share
    )
    peak += b_bytes * problem.b_is_at_hand
    read = a_bytes * (not problem.a_is_held) + b_bytes * (not problem.b_is_held)
    figures = (peak + memory.IDLE_BYTES, read, from_disk)
    return {
        name: None if math.isnan(figure) else int(figure)
        for name, figure in zip(USAGE, figures, strict=True)
    }


def plan_of(
    problem: Problem,
    demand: Demand | None,
    owners: np.ndarray | None,
    sent: np.ndarray,
    seconds: float,
    choices: dict[str, Choice],
    exact: bool,
) -> Plan:
    """The `Plan` for some traffic and time, without its memory or its tasks."""
    workers, prints = problem.network.workers, problem.footprints or problem.row_prints
    holdings = np.full(workers, np.nan_to_num(problem.b_bytes) / workers)
    if owners is not None:
        sizes = np.tile(np.diff(problem.tile_bounds) * problem.row_bytes, len(owners))
        holdings = np.bincount(owners.ravel(), sizes, workers)
    return Plan(
        *(problem.network, sent, 0, float(seconds)),
        shape=(sum(problem.row_lengths), sum(problem.tile_lengths), problem.b_columns),
        nnz=sum(footprint.nnz for footprint in prints.values()) if prints else None,
        choices=choices,
        exact=bool(exact),
        relocation=np.zeros_like(sent),
        holdings=holdings,
        density=demand.nonzeros if demand else np.zeros((workers, 0)),
        tile_bounds=problem.tile_bounds if demand else np.zeros(1, int),
        owners=() if owners is None else tuple(owners[0].tolist()),
    )
