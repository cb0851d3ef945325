"""Bring rows of a sparse R to the workers that multiply by them, by the selector's routes.

R's blocks are the tiles, and `HaloTasks` finds the rows, as for a dense product. But each
`Route` is an ordinary task for each tile that it carries, whose result Dask moves::

    R's block - rows (on its owner) ═ slow link ═ relay - rows (on the relay) - neighbour
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from dask_distspmm.comm.calls import itself
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.halo import HaloPlan
from dask_distspmm.plan.pipeline import Route
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.schedule import Schedule, shares_of
from dask_distspmm.plan.selector import Wishes, select_fixed
from dask_distspmm.runtime.halo_tasks import HaloTasks


class Packed(NamedTuple):
    """Some rows of a block: those with these ``numbers``, out of ``height`` rows."""

    block: Block
    numbers: np.ndarray
    height: int


def rounds_of(
    problem: Problem, wishes: Wishes, owners: Sequence[int]
) -> dict[tuple[int, ...], Schedule]:
    """Group L's block rows into rounds, and choose a schedule for each round.

    The result's keys are the rounds' block rows, which a schedule numbers from 0. A
    worker's halo waits for all of its blocks in a round. So a round has only one block
    row on each worker, unless L is in memory anyway or no rows travel.
    """
    at_once = problem.a_is_held or problem.network.workers == 1
    rounds, turns = defaultdict(list), defaultdict[int, Any](itertools.count)
    for i, worker in enumerate(owners):
        rounds[0 if at_once else next(turns[worker])].append(i)
    schedules, footprints = {}, problem.footprints
    columns = range(len(problem.column_lengths))
    for rows in map(tuple, rounds.values()):
        whole = {(n, j): (i, j) for n, i in enumerate(rows) for j in columns}
        part = replace(
            problem,
            row_lengths=tuple(problem.row_lengths[i] for i in rows),
            footprints=footprints and {new: footprints[whole[new]] for new in whole},
        )
        shares = shares_of({index: owners[i] for index, (i, _) in whole.items()})
        schedules[rows], _ = select_fixed(part, wishes, shares)
    return schedules


class RouteTasks:
    """The tasks that carry rows of R along the routes of one round.

    ``tile(k, j)`` gives R's block in block row k and block column j, on its owner.
    """

    def __init__(
        self, name: str, halo_tasks: HaloTasks, tile: Callable[[int, int], TaskRef]
    ) -> None:
        self.name, self.layer, self.tile = name, halo_tasks.layer, tile
        self.spans = halo_tasks.source.problem.tile_spans
        #: By worker, the route that brings each tile; None for a tile of its own.
        self.arrivals: dict[int, dict[int, Route | None]] = {}
        #: By route number, a `HaloPlan` that has the needs of the route's audience.
        self.halos: dict[int, Any] = {}
        #: By worker, the halos that its multiplications wait for. It can then pack rows
        #: for others before it multiplies, so that they don't wait until it has finished.
        self.awaited = defaultdict[int, dict[int, Any]](dict)
        for worker, program in halo_tasks.programs.items():
            (step,), halo = program.steps, halo_tasks.plan(worker)
            self.arrivals[worker] = dict.fromkeys(step.tiles)
            for route in step.routes:
                for each in (route, *route.sources):
                    self.arrivals[worker] |= dict.fromkeys(each.tiles, route)
            for route in program.routes():
                if route.audience and route.number not in self.halos:
                    self.halos[route.number] = halo
                    for end in (route.sender, worker):
                        self.awaited[end][worker] = halo

    def rows(self, route: Route | None, tile: int, panel: int) -> TaskRef:
        """What a route carries of one of R's blocks: all of it, or `Packed` rows."""
        if route is None or not (route.sources or route.audience):
            return self.tile(tile, panel)
        if (key := (self.name, route.number, tile, panel)) not in self.layer:
            source = next((each for each in route.sources if tile in each.tiles), None)
            rows = self.rows(source, tile, panel)
            # Under a key of its own, a neighbour can fetch it only from the relay.
            call: tuple[Any, ...] = (itself, rows)
            if route.audience:
                halo, span = self.halos[route.number], self.spans[tile]
                call = (_pack, rows, span, halo, route.audience)
            self.layer.add(key, route.sender, *call, urgent=True)
        return TaskRef(key)


def _pack(
    rows: Block | Packed, span: tuple[int, int], halo: HaloPlan, audience: Any
) -> Block | Packed:
    return _packed(rows, halo.needs[audience].between(*span))


def trimmed(rows: Block | Packed, used: np.ndarray) -> Block:
    """A block at its full height, without its unused rows if those are over 3 in 4.

    The caller stacks such blocks, which copies all the rows that they have.
    """
    held = rows.block if isinstance(rows, Packed) else rows
    return _unpacked(_packed(rows, used) if 4 * len(used) < held.shape[0] else rows)


def _packed(rows: Block | Packed, wanted: np.ndarray) -> Block | Packed:
    """Only the ``wanted`` rows, or the block itself if all are wanted."""
    block = _unpacked(rows)
    if len(wanted) == (height := block.shape[0]):
        return block
    return Packed(algebra.taken(block, 0, wanted), wanted, height)


def _unpacked(rows: Block | Packed) -> Block:
    """The block at its full height. The rows that were left out are empty."""
    return algebra.spread(*rows) if isinstance(rows, Packed) else rows
