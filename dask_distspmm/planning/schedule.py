"""The schedule: which blocks are multiplied together, where, and by which tiles.

A *job* is some blocks from one strip of A's rows; it makes one partial result, and
usually the strip's only one. A *wave* is jobs on one worker that share their rows of
B: the tiles that are read whole, and one *route* from each other worker, whose message
packs just the rows that the wave uses.

With two strips and two tiles, on two workers::

    A = [x x . x]   worker 0, which owns tile 0 (rows 0-1)
        [. . x x]   worker 1, which owns tile 1 (rows 2-3)

worker 0's wave reads tile 0 and has a route from worker 1, on which only row 3 will
travel. Worker 1's wave reads tile 1 and, if A's statistics are known, has no route.

A wave waits for all of its blocks, to learn their columns. So a worker has a single
wave if A is in memory anyway, and otherwise a new one for every few blocks.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dask_distspmm.planning.placement import place_blocks, place_tiles
from dask_distspmm.planning.problem import Index, Problem

T = TypeVar("T")

#: The most blocks that one task waits for, if they are being loaded and if they are not.
LAZY_BLOCKS, HELD_BLOCKS = 4, 32
#: A dense operand this small is cheaper to send once than to pack for every wave.
SMALL_B_BYTES = 32 << 20
#: Jobs that read more tiles than this share one list of them, to keep the graph small.
MANY_TILES = 32


@dataclass(frozen=True)
class Job:
    strip: int
    #: The blocks' positions along the strip.
    columns: tuple[int, ...]
    #: None leaves the choice to Dask.
    worker: int | None

    @property
    def blocks(self) -> list[Index]:
        return [(self.strip, j) for j in self.columns]


@dataclass(frozen=True)
class Route:
    """One message: the needed rows of some tiles, packed by their owner."""

    owner: int
    tiles: tuple[int, ...]


@dataclass(frozen=True)
class Supply:
    """Where a wave gets one panel of B."""

    whole: tuple[int, ...]
    routes: tuple[Route, ...] = ()


@dataclass(frozen=True)
class Wave:
    jobs: tuple[Job, ...]
    #: One for each panel.
    supplies: tuple[Supply, ...]
    worker: int | None = None
    #: Counts the waves of that worker.
    turn: int = 0

    @property
    def blocks(self) -> tuple[Index, ...]:
        return tuple(index for job in self.jobs for index in job.blocks)


@dataclass(frozen=True)
class Schedule:
    waves: tuple[Wave, ...]
    #: By panel, then tile. Empty where tiles are read whole, wherever they are.
    owners: tuple[tuple[int, ...], ...] = ()

    def readers(self) -> Counter[tuple[int, tuple[int, ...], int | None]]:
        """How many jobs and routes read each (panel, tiles, worker)."""
        counts: Counter[tuple[int, tuple[int, ...], int | None]] = Counter()
        for wave in self.waves:
            for panel, supply in enumerate(wave.supplies):
                counts[panel, supply.whole, wave.worker] += len(wave.jobs)
                counts.update(
                    (panel, route.tiles, route.owner) for route in supply.routes
                )
        return counts


def make_schedule(problem: Problem, granularity: str = "auto") -> Schedule:
    """Pack needed rows between workers where that applies, else read whole tiles."""
    wave_size = max(LAZY_BLOCKS, problem.threads_per_worker)
    streams = (
        not problem.a_is_held and len(problem.blocks) > wave_size * problem.workers
    )
    # Pinning a few blocks would leave workers idle that could each take some panels.
    by_panels = granularity == "auto" and len(problem.blocks) < min(
        problem.workers, problem.panels
    )
    resends = granularity == "auto" and streams and problem.b_bytes <= SMALL_B_BYTES
    known = problem.sizes_known and not math.isnan(problem.b_bytes)
    can_pack = problem.workers > 1 and known and granularity != "coarse"
    if can_pack and not by_panels and not resends:
        return _packed(problem, wave_size if streams else None)
    return _whole(problem, {} if by_panels else problem.block_homes)


def batched(items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[i : i + size]) for i in range(0, len(items), size))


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


def _demand(problem: Problem, blocks: Sequence[Index]) -> tuple[int, ...]:
    mask = np.zeros(len(problem.tile_lengths), bool)
    for index in blocks:
        mask |= problem.demand(index)
    if math.isnan(problem.b_bytes) and not mask.any():
        return (0,)  # only a tile can tell the result's shape
    return tuple(np.flatnonzero(mask).tolist())


def _whole(problem: Problem, homes: Mapping[Index, int]) -> Schedule:
    size = HELD_BLOCKS if problem.a_is_held else LAZY_BLOCKS
    jobs = _jobs(problem.blocks, homes, size if problem.sizes_known else 1)
    if problem.sizes_known:
        demands = [_demand(problem, job.blocks) for job in jobs]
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
    return Schedule(
        tuple(
            Wave(tuple(group), (Supply(tiles),) * problem.panels, worker)
            for (tiles, worker), group in sharing.items()
        )
    )


def _packed(problem: Problem, wave_size: int | None) -> Schedule:
    workers = place_blocks(problem, wave_size)
    placed = place_tiles(problem, workers, in_turn=wave_size is not None)
    owners = tuple(
        tuple(problem.tile_homes.get((p, t), owner) for t, owner in enumerate(placed))
        for p in range(problem.panels)
    )
    shares = defaultdict(list)
    for index in problem.blocks:
        shares[workers[index]].append(index)
    waves = []
    for worker, share in sorted(shares.items()):
        for turn, blocks in enumerate(batched(share, wave_size or len(share))):
            tiles = _demand(problem, blocks)
            supplies = tuple(_supply(worker, tiles, panel) for panel in owners)
            jobs = tuple(_jobs(blocks, workers, HELD_BLOCKS))
            waves.append(Wave(jobs, supplies, worker, turn))
    return Schedule(tuple(waves), owners)


def _supply(worker: int, tiles: Sequence[int], owners: Sequence[int]) -> Supply:
    by_owner = defaultdict(list)
    for tile in tiles:
        by_owner[owners[tile]].append(tile)
    local = tuple(by_owner.pop(worker, ()))
    return Supply(local, tuple(Route(o, tuple(t)) for o, t in sorted(by_owner.items())))
