"""`Flow`: how many rows travel on each link, for one `Method` of exchanging a panel of B.

The granularity is chosen here, for each tile and tier. A tile goes whole (*coarse*) if
sending its unneeded rows takes less time than packing the needed ones (*fine*). A whole
route is coarse if packing would save less than one message's latency. With a link of 1
GB/s and packing at 4 GB/s, a tile goes whole if more than 80% of it is needed. In shared
memory, a persisted tile goes whole if a third is needed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_distspmm.plan.demand import Demand, one_hot
from dask_distspmm.plan.problem import Problem


class Method(NamedTuple):
    """The options of one way to exchange rows, which the selector prices."""

    #: ``"auto"`` chooses for each tile and tier.
    granularity: str = "auto"
    stages: int = 1
    move: str = "rows"
    #: Whether partial sums also travel between the workers of one node.
    sums_within: bool = True
    #: Whether values cross between nodes as bfloat16.
    narrow: bool = False


@dataclass(frozen=True, eq=False)
class Flow:
    method: Method
    demand: Demand
    owners: np.ndarray
    #: By worker and tile: whether it comes straight from its owner, and whether whole.
    direct: np.ndarray
    direct_whole: np.ndarray
    #: By node and tile: whether it comes through a relay, and whether whole.
    crossing: np.ndarray
    crossing_whole: np.ndarray
    #: By node and owner: the relay, which receives that owner's rows for the node.
    relays: np.ndarray
    #: By relay and worker: whether the relay forwards its messages without repacking.
    forwards: np.ndarray
    #: By worker and tile: whether partial sums may take the place of rows.
    coupled: np.ndarray
    #: By worker and tile, and by node and tile: the rows of B still needed after the
    #: cover.
    needed: np.ndarray
    crossed: np.ndarray
    #: The partial rows of each coupling, by sender and receiver: workers, and nodes.
    direct_sums: np.ndarray
    crossing_sums: np.ndarray
    #: By sender and receiver: rows of B, and partial rows of C.
    rows: np.ndarray
    sums: np.ndarray
    #: By worker: rows packed, and rows of the tiles that neighbours read whole.
    packed: np.ndarray
    lent: np.ndarray
    #: By worker: the nonzeros that it multiplies for others, and that others do for it.
    taken_on: np.ndarray
    given_up: np.ndarray
    #: The number of ordered pairs of workers or nodes that have a vertex cover.
    couplings: int


def flow_of(
    problem: Problem, demand: Demand, owners: np.ndarray, method: Method
) -> Flow:
    """Estimate what travels under a method, if the tiles have these ``owners``."""
    network = problem.network
    workers, node_of = network.workers, network.node_of
    lengths, owned = np.diff(problem.tile_bounds), one_hot(owners, workers)
    nearby = network.same_node[:, owners]
    remote = demand.reach & (owned.T == 0)
    relayed = remote & ~nearby & (method.stages == 2)
    direct = remote & ~relayed
    crossing = network.by_node(relayed.astype(int)) > 0
    coupled = remote & (method.move != "rows") & (~nearby | method.sums_within)

    by_worker, by_node = demand.by_worker.copy(), demand.by_node.copy()
    sums, moved, couplings = (
        np.zeros((workers, workers)),
        np.zeros((workers, workers)),
        0,
    )
    if (coupled & direct).any():
        pairs = (coupled & direct) @ owned > 0
        covers = demand.covers(owners, np.arange(workers), method.move == "sums")
        by_worker *= np.where(coupled & direct, covers.kept[:, owners], 1)
        sums, moved = (covers.sums * pairs).T, covers.nonzeros * pairs
        couplings += int(pairs.sum())
    direct_sums, crossing_sums = sums, np.zeros((network.nodes,) * 2)
    if (coupled & relayed).any():
        pairs = crossing @ one_hot(node_of[owners], network.nodes) > 0
        covers = demand.covers(owners, node_of, method.move == "sums")
        kept = covers.kept[:, node_of[owners]]
        by_node *= kept
        by_worker *= np.where(relayed, kept[node_of], 1)
        crossing_sums = (covers.sums * pairs).T
        sums = sums + _reduced(problem, crossing_sums.T)
        moved = moved + _spread(problem, covers.nonzeros * pairs)
        couplings += int(pairs.sum())

    # Seconds to send a row within a node, and between nodes, whose workers share one
    # link.
    fast = problem.row_bytes / network.within.bandwidth
    slow = problem.row_bytes * max(network.sizes) / network.between.bandwidth
    if network.speeds.copies_transfers:
        slow = max(slow, fast)
    packing = problem.row_bytes / network.speeds.copy
    if problem.shares_memory:  # a packed row is then read where it lies
        fast = packing * problem.lending / max(1 - problem.lending, 1e-3)

    def goes_whole(saved: np.ndarray, routes: np.ndarray) -> np.ndarray:
        """Which tiles go whole, given packing's savings by receiver and tile."""
        if method.granularity != "auto":
            return np.full(saved.shape, method.granularity == "coarse")
        worthwhile = np.maximum(saved, 0) @ routes > network.within.latency
        return np.asarray((saved <= 0) | (worthwhile @ routes.T == 0))

    def saving(
        have: np.ndarray, need: np.ndarray, send: np.ndarray | float
    ) -> np.ndarray:
        # Without statistics, pack all but tiny tiles: that can gain far more than it
        # loses.
        need = need * (demand.probes is not None)
        return np.asarray((have - need) * send - need * packing)

    send = np.where(nearby, fast, slow)
    direct_whole = goes_whole(saving(lengths, by_worker, send) * direct, owned)
    direct_whole &= direct & ~coupled
    trading = method.move != "rows"
    crossing_whole = goes_whole(saving(lengths, by_node, slow) * crossing, owned)
    crossing_whole &= crossing & (not trading)
    if problem.cautious and method.granularity == "auto":
        direct_whole &= nearby | (by_worker >= lengths) & demand.exact
        crossing_whole &= (by_node >= lengths) & demand.exact

    rows = (np.where(direct_whole, lengths, by_worker * direct) @ owned).T
    to_pack = direct & (~direct_whole | (method.narrow & ~nearby))
    packed = (np.where(direct_whole, lengths, by_worker) * to_pack).sum(0) @ owned
    lent = (lengths * (direct_whole & nearby).any(0)) @ owned

    relays = np.zeros((network.nodes, workers), int)
    forwards = np.zeros((workers, workers), bool)
    for node in np.flatnonzero(crossing.any(1)).tolist():
        team = np.flatnonzero(node_of == node)
        users = relayed[team] @ owned > 0
        # An owner's rows that only one worker uses go straight to that worker.
        relays[node] = np.where(
            users.sum(0) == 1,
            team[users.argmax(0)],
            [network.counterpart(owner, node) for owner in range(workers)],
        )
        sent = np.where(crossing_whole[node], lengths, by_node[node] * crossing[node])
        np.add.at(rows, (np.arange(workers), relays[node]), sent @ owned)
        to_pack = crossing[node] & (~crossing_whole[node] | method.narrow)
        packed += (sent * to_pack) @ owned

        through = one_hot(relays[node, owners] - team[0], len(team))
        others = (relayed[team] @ through > 0) & ~np.eye(len(team), dtype=bool)
        have, need = sent @ through, (by_worker[team] * relayed[team]) @ through
        whole = others & (method.granularity == "coarse")
        if method.granularity == "auto":
            whole = others & (saving(have, need, fast) <= 0)
        pairs = np.ix_(team, team)
        forwards[pairs] = whole.T
        rows[pairs] += np.where(whole, have, need * others).T
        packed[team] += (need * (others & ~whole)).sum(0)

    return Flow(
        *(method, demand, owners, direct, direct_whole, crossing, crossing_whole),
        *(relays, forwards, coupled, by_worker, by_node, direct_sums, crossing_sums),
        *(rows, sums, packed, lent, moved.sum(0), moved.sum(1), couplings),
    )


def _spread(problem: Problem, by_nodes: np.ndarray) -> np.ndarray:
    """Amounts for pairs of nodes, shared evenly among the pairs of their workers."""
    sizes, node_of = np.array(problem.network.sizes), problem.network.node_of
    return np.asarray((by_nodes / np.outer(sizes, sizes))[np.ix_(node_of, node_of)])


def _reduced(problem: Problem, sums: np.ndarray) -> np.ndarray:
    """Partial rows by sender and receiver, from ``sums[needing node, owning node]``."""
    # Assume that about half of a node's workers contribute to each partial row.
    terms = sums.sum(0) * (1 + np.array(problem.network.sizes)) / 2
    rows = _spread(problem, sums.T + np.diag(terms))
    np.fill_diagonal(rows, 0)
    return rows
