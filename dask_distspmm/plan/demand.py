"""How many rows of each tile each worker and each node needs, from A's statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.statistics import distinct

#: The most probes used for each worker. More would only slow the estimates down.
_AMPLE_PROBES = 1 << 14
#: The values of x that `Demand.covers` tries.
_CHANCES = (0, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.999)


class Probes(NamedTuple):
    """A random sample of A's nonzeros, with one item in each array for each."""

    worker: np.ndarray
    #: How many nonzeros each stands for.
    weight: np.ndarray
    tile: np.ndarray
    #: The number of nonzeros of its block in the same column, and in the same row.
    in_column: np.ndarray
    in_row: np.ndarray
    #: The tiles met by some other nonzeros of its row.
    neighbours: np.ndarray


class Covers(NamedTuple):
    """Estimated vertex covers, indexed by the needing group and then the owning group."""

    #: The fraction of the needed rows of B that still travels.
    kept: np.ndarray
    #: Partial rows of C that travel instead, and the nonzeros that move to make them.
    sums: np.ndarray
    nonzeros: np.ndarray


@dataclass(frozen=True, eq=False)
class Demand:
    """What each worker and node needs of B, given the blocks that it has."""

    #: The rows needed, by worker or node and then by tile.
    by_worker: np.ndarray
    by_node: np.ndarray
    #: Whether a worker may use a tile. Never an estimate.
    reach: np.ndarray
    #: Nonzeros by worker and tile, and rows of C by worker.
    nonzeros: np.ndarray
    heights: np.ndarray
    #: None if A has no statistics. The other fields then assume evenly scattered
    #: nonzeros.
    probes: Probes | None
    exact: bool

    def covers(self, owners: np.ndarray, groups: np.ndarray, all_sums: bool) -> Covers:
        """Estimate the vertex covers between ``groups``, which are nodes or single workers.

        The cover is modelled on a random graph with the same degrees. Let x be the chance
        that a nonzero's row is outside the cover. A column is in the cover if two of its
        rows are outside, and the rows of all other nonzeros are in it. The x that gives
        the smallest cover is taken.
        """
        count = groups[-1] + 1
        needs = self.by_worker if count == len(groups) else self.by_node
        owned = one_hot(groups[owners], count)
        rows = needs @ owned
        if (p := self.probes) is None:
            nonzeros = one_hot(groups, count).T @ self.nonzeros @ owned
            sums = np.minimum(np.bincount(groups, self.heights)[:, None], nonzeros)
            cheaper = all_sums | (sums < rows)
            return Covers(1.0 - cheaper, sums * cheaper, nonzeros * cheaper)

        far = groups[owners[p.tile]]
        pair = groups[p.worker] * count + far

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(pair, p.weight * values, count**2).reshape(count, count)

        share = (groups[owners[p.neighbours]] == far[:, None]).mean(1)
        in_row = np.maximum(p.in_row * share, 1)
        # A column that several blocks use has more nonzeros than one block's probe shows.
        shared = np.maximum(total(1 / p.in_column) / np.maximum(rows, 1), 1)
        in_column = p.in_column * shared.ravel()[pair]
        if all_sums:
            return Covers(0 * rows, total(1 / in_row), total(np.ones(len(pair))))

        edges, columns = total(np.ones(len(pair))), total(1 / in_column)
        best = Covers(columns, 0 * rows, 0 * rows)
        for x in _CHANCES:
            avoided = np.exp(np.log1p(-x) * (in_column - 1))
            y = total(avoided) / np.maximum(edges, 1e-9)
            kept = total((1 - (1 - x) * avoided) / in_column) - x * edges * y
            sums = total(
                -np.expm1(np.log1p(-y.clip(max=1 - 1e-9)).ravel()[pair] * in_row)
                / in_row
            )
            better = kept + sums < best.kept + best.sums
            found = (np.maximum(kept, 0), sums, edges * y)
            best = Covers(
                *(np.where(better, *pair) for pair in zip(found, best, strict=True))
            )
        scale = 1 / np.maximum(columns, 1e-9)
        kept = np.where(edges > 0, best.kept * scale, 1)
        return Covers(kept, best.sums * scale * rows, best.nonzeros)


def one_hot(numbers: np.ndarray, count: int) -> np.ndarray:
    """An indicator matrix: ``x @ one_hot(...)`` sums the columns with the same number."""
    return np.asarray(numbers[:, None] == np.arange(count), float)


def demand_of(problem: Problem, shares: Mapping[int, Sequence[Index]]) -> Demand:
    """Estimate the `Demand` when each worker has the blocks that ``shares`` lists."""
    network, bounds = problem.network, problem.tile_bounds
    shape = (network.workers, len(bounds) - 1)
    reach, heights = np.zeros(shape, bool), np.zeros(network.workers)
    for worker, blocks in shares.items():
        reach[worker] = problem.reach(blocks)
        heights[worker] = sum(problem.height(i) for i in {i for i, _ in blocks})
    nonzeros = np.zeros(shape)

    if problem.footprints is None:
        lengths = np.diff(bounds)
        for worker, blocks in shares.items():
            rows = lengths * reach[worker]
            nonzeros[worker] = sum(map(problem.nnz, blocks)) * rows / max(rows.sum(), 1)
        by_worker, by_node = (
            lengths * -np.expm1(-n / np.maximum(lengths, 1))
            for n in (nonzeros, network.by_node(nonzeros))
        )
        return Demand(by_worker, by_node, reach, nonzeros, heights, None, False)

    stride = max(problem.footprints[i].stride for s in shares.values() for i in s)
    by_worker, by_node = np.zeros(shape), np.zeros((network.nodes, shape[1]))
    for node in range(network.nodes):
        used = []
        for worker in set(network.members(node)) & set(shares):
            used.append(distinct(map(problem.columns, shares[worker])))
            by_worker[worker] = stride * np.diff(used[-1].searchsorted(bounds))
        by_node[node] = stride * np.diff(distinct(used).searchsorted(bounds))
    if stride == 1:
        reach &= by_worker > 0
    probes = _probes(problem, shares)
    np.add.at(nonzeros, (probes.worker, probes.tile), probes.weight)
    return Demand(by_worker, by_node, reach, nonzeros, heights, probes, stride == 1)


def _probes(problem: Problem, shares: Mapping[int, Sequence[Index]]) -> Probes:
    assert problem.footprints is not None
    indices = [(worker, index) for worker, blocks in shares.items() for index in blocks]
    prints = [problem.footprints[index] for _, index in indices]
    step = sum(len(f.probes) for f in prints) // (_AMPLE_PROBES * len(shares)) + 1
    probes = [footprint.probes[::step] for footprint in prints]
    counts = list(map(len, probes))
    weights = [
        f.nnz / n if n else math.nan for f, n in zip(prints, counts, strict=True)
    ]
    table = np.concatenate(probes)
    offsets = problem.column_bounds[[j for _, (_, j) in indices]].repeat(counts)
    tiles = problem.tile_bounds[1:].searchsorted(table + offsets[:, None], "right")
    return Probes(
        np.repeat([worker for worker, _ in indices], counts),
        np.repeat(weights, counts),
        tiles[:, 0],
        table[:, 1],
        table[:, 2],
        tiles[:, 3:],
    )
