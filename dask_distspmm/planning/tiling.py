"""How to cut B into tiles, and who gets each, when both can be chosen."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict

import numpy as np

from dask_distspmm.planning.demand import demand_of
from dask_distspmm.planning.hsdma import hsdma, tile_count
from dask_distspmm.planning.placement import place_blocks, place_tiles
from dask_distspmm.planning.problem import Problem

#: How much more than an equal share of B one worker may hold.
_IMBALANCE = 2.0
#: With this many tiles for each worker, B's own chunks are fine enough.
_ENOUGH_TILES = 8


def best_tiling(problem: Problem) -> tuple[tuple[int, ...], list[int]]:
    """Tiles' lengths and owners: by HSDMA, or cut as a square A is if that moves less."""
    network, total = problem.network, int(problem.tile_bounds[-1])
    blocks, shares = place_blocks(problem), defaultdict(list)
    for index, worker in blocks.items():
        shares[worker].append(index)

    def tried(lengths: tuple[float, ...], diagonal: bool) -> tuple[float, list[int]]:
        cut = dataclasses.replace(problem, tile_lengths=lengths)
        demand = demand_of(cut, shares)
        owners = (
            np.array(place_tiles(cut, blocks, in_turn=False))
            if diagonal
            else hsdma(demand.by_worker, demand.by_node, network)
        )
        tiles = np.arange(len(lengths))
        far = (
            demand.by_node.sum() - demand.by_node[network.node_of[owners], tiles].sum()
        )
        near = demand.by_worker.sum() - demand.by_worker[owners, tiles].sum()
        slow = network.between.bandwidth / max(network.sizes)
        seconds = far / slow + near / network.within.bandwidth
        fits = (
            np.bincount(owners, lengths).max() <= _IMBALANCE * total / network.workers
        )
        return seconds if fits or not diagonal else np.inf, owners.tolist()

    if len(problem.tile_lengths) >= _ENOUGH_TILES * network.workers:
        return tuple(map(int, problem.tile_lengths)), tried(
            problem.tile_lengths, False
        )[1]
    count = max(min(tile_count(network.workers), total), 1)
    lengths = tuple(np.diff(np.arange(count + 1) * total // count).tolist())
    seconds, owners = tried(lengths, False)
    if sum(problem.row_lengths) == total:
        along, on_diagonal = tried(problem.row_lengths, True)
        if along <= seconds:
            return tuple(map(int, problem.row_lengths)), on_diagonal
    runs = itertools.groupby(zip(owners, lengths, strict=True), lambda tile: tile[0])
    joined = [(sum(length for _, length in run), owner) for owner, run in runs]
    return tuple(length for length, _ in joined), [owner for _, owner in joined]
