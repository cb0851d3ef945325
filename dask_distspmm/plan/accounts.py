"""Add a schedule's bytes and times up into a `Plan`."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from dask_distspmm.plan.costs import link_seconds
from dask_distspmm.plan.demand import Demand
from dask_distspmm.plan.plan import Choice, Plan
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.reasons import plainly
from dask_distspmm.plan.reduction import count_sums, reduction
from dask_distspmm.plan.schedule import Schedule, unrouted


def summing_traffic(
    problem: Problem, schedule: Schedule, occupied: Any = None
) -> np.ndarray:
    """Bytes of the partial results of strips with several jobs.

    ``occupied(job)`` gives a job's rows; by default, as far as statistics tell.
    """
    network = problem.network
    rows = np.zeros((network.workers,) * 2)
    for strip, jobs in schedule.strips.items():
        if len({job.worker for job in jobs}) > 1:
            height = int(problem.height(strip))
            teams = len({job.worker for job in jobs})
            turns = Counter((strip + panel) % teams for panel in range(problem.panels))
            for turn, count in turns.items():
                once = np.zeros_like(rows)
                total = reduction(jobs, turn, network, schedule.stages)
                count_sums(total, height, occupied or problem.occupied, once)
                rows += once * count
    halved = schedule.narrow & ~network.same_node
    return np.asarray(rows * problem.result_row_bytes / (1 + halved))


def left_to_dask(problem: Problem, homes: Any, reason: str) -> tuple[Schedule, Plan]:
    """With no ``homes``, A goes to B. Otherwise each worker is taken to fetch all of B."""
    workers = problem.network.workers
    choices = plainly(reason)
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
    return schedule, plan_of(problem, None, None, sent, seconds, choices, workers == 1)


def plan_of(
    problem: Problem,
    demand: Demand | None,
    owners: np.ndarray | None,
    sent: np.ndarray,
    seconds: float,
    choices: dict[str, Choice],
    exact: bool,
) -> Plan:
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
