"""How to cut B into tiles, and who gets each, when both can be chosen."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dask_distspmm.plan.costs import traffic
from dask_distspmm.plan.demand import demand_of
from dask_distspmm.plan.flow import Method, flow_of
from dask_distspmm.plan.hsdma import hsdma, tile_count
from dask_distspmm.plan.placement import place_blocks, place_tiles
from dask_distspmm.plan.problem import Problem

#: With this many tiles for each worker, B's own chunks are fine enough.
_ENOUGH_TILES = 8
#: The penalty for having many tiles is at most this fraction of the transfer's time.
_MOST_EXTRA = 0.1


def best_tiling(problem: Problem, move: str) -> tuple[tuple[int, ...], list[int]]:
    """Tiles' lengths and owners, by whichever of three layouts moves the least.

    The three are HSDMA's placement, equal consecutive shares, and for a square A its own
    row blocks. In the first two a worker holds an equal share of B, and in the last as
    many rows of B as of C. HSDMA is optimal if only rows travel, but not always with
    partial sums.
    """
    network, total = problem.network, int(problem.tile_bounds[-1])
    blocks, shares = place_blocks(problem), defaultdict(list)
    for index, worker in blocks.items():
        shares[worker].append(index)
    count = max(min(tile_count(network.workers), total), 1)
    equal = tuple(np.diff(np.arange(count + 1) * total // count).tolist())
    keeps_chunks = len(problem.tile_lengths) >= _ENOUGH_TILES * network.workers
    slowness = np.where(
        network.same_node,
        1 / network.within.bandwidth,
        max(network.sizes) / network.between.bandwidth,
    )
    method = Method("fine", 2, "both" if move == "auto" else move)

    def layouts() -> Iterator[tuple[float, tuple[float, ...], list[int]]]:
        cuts = [problem.tile_lengths if keeps_chunks else equal]
        cuts += [problem.row_lengths] * (sum(problem.row_lengths) == total)
        for n, lengths in reversed(list(enumerate(cuts))):
            cut = dataclasses.replace(problem, tile_lengths=lengths)
            demand = demand_of(cut, shares)
            choices = [np.array(place_tiles(cut, blocks, in_turn=False))]
            if not n:
                consecutive = np.arange(len(lengths)) * network.workers // len(lengths)
                choices = [
                    consecutive,
                    hsdma(demand.by_worker, demand.by_node, network),
                ]
            for owners in choices:
                sent = traffic(cut, flow_of(cut, demand, owners, method))
                seconds = (sent * slowness).sum() / network.workers
                tiles = lengths, owners.tolist()
                tiles = tiles if n or keeps_chunks else _joined(*tiles)
                # Each tile costs a task, so a finer layout has to save that much.
                extra = len(tiles[0]) * network.speeds.task / network.workers
                yield (
                    seconds
                    + min(
                        extra, _MOST_EXTRA * seconds * (len(tiles[0]) > network.workers)
                    ),
                    *tiles,
                )

    _, lengths, owners = min(layouts(), key=lambda layout: layout[0])
    return tuple(map(int, lengths)), owners


def _joined(
    lengths: tuple[float, ...], owners: list[int]
) -> tuple[tuple[float, ...], list[int]]:
    runs = itertools.groupby(zip(owners, lengths, strict=True), lambda tile: tile[0])
    joined = [(sum(length for _, length in run), owner) for owner, run in runs]
    return tuple(length for length, _ in joined), [owner for _, owner in joined]
