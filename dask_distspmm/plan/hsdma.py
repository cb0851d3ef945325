"""HSDMA: hierarchical sparsity-aware dense matrix allocation.

A worker's *demand* for a tile of B is the number of its rows that the worker's blocks
of A use; a node's is that of the union of its workers, since a row crosses to a node
only once. Tiles go first to nodes and then to each node's workers, in equal numbers, so
that the most demand is met locally. Each phase is a linear assignment of tiles to
slots, and is solved exactly.

>>> demand = np.array([[9, 0, 8, 1],
...                    [7, 2, 0, 5]])
>>> hsdma(demand, demand.sum(0, keepdims=True), Network((2,))).tolist()
[0, 1, 0, 1]
"""

from __future__ import annotations

import numpy as np
import scipy  # which imports its optimize module, a slow one, only when it is used

from dask_distspmm.plan.network import Network

#: More tiles let the placement follow the demand more closely, but the assignment takes
#: cubic time. Up to `_FEW_TILES` are always placed one by one.
_TILES_PER_WORKER = 32
_FEW_TILES, _MOST_TILES = 256, 2048


def tile_count(workers: int) -> int:
    """How many tiles it is worth cutting B into."""
    return workers * max(1, min(_TILES_PER_WORKER, _MOST_TILES // workers))


def hsdma(by_worker: np.ndarray, by_node: np.ndarray, network: Network) -> np.ndarray:
    """The owner of each tile. Workers' numbers of tiles differ by one at most.

    The time is cubic in the number of tiles, so very many are placed in consecutive runs.
    """
    tiles = by_worker.shape[1]
    if tiles > (most := max(tile_count(network.workers), _FEW_TILES)):
        starts = np.arange(most) * tiles // most
        workers, nodes = (np.add.reduceat(d, starts, 1) for d in (by_worker, by_node))
        return hsdma(workers, nodes, network).repeat(np.diff(starts, append=tiles))
    least, most = tiles // network.workers, -(-tiles // network.workers)
    nodes = _assign(by_node, np.array(network.sizes), least, most)
    owners = np.empty(tiles, int)
    for node, first in enumerate(network.firsts):
        demand = by_worker[network.members(node)][:, nodes == node]
        ones = np.ones(len(demand), int)
        owners[nodes == node] = first + _assign(demand, ones, least, most)
    return owners


def _assign(demand: np.ndarray, sizes: np.ndarray, least: int, most: int) -> np.ndarray:
    """A part for each tile; part ``p`` takes ``least`` to ``most`` times ``sizes[p]``."""
    parts, tiles = demand.shape
    if parts == 1 or not tiles:
        return np.zeros(tiles, int)
    numbers = np.arange(parts)
    slots = np.concatenate([numbers.repeat(sizes * n) for n in (least, most - least)])
    # A penalty of less than one row in total settles ties in favour of consecutive tiles.
    distance = np.abs((numbers[:, None] + 0.5) / parts - np.arange(0.5, tiles) / tiles)
    gains = demand - distance**2 / (2 * tiles)
    if parts == 2:
        # No solver is needed: the first part takes the tiles that it gains most by.
        leads = gains[0] - gains[1]
        fewest = max(sizes[0] * least, tiles - sizes[1] * most)
        taken = np.clip(
            (leads > 0).sum(), fewest, min(sizes[0] * most, tiles - sizes[1] * least)
        )
        return np.asarray((-leads).argsort(kind="stable").argsort() >= taken, int)
    gains = gains.T[:, slots]
    gains[:, : sizes.sum() * least] += demand.max() + 1  # these slots must be filled
    return np.asarray(
        slots[scipy.optimize.linear_sum_assignment(gains, maximize=True)[1]]
    )
