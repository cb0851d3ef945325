"""The selector for a chain of products: whether to fuse it into one loop, and how.

Each way is priced over the whole chain: setting it up, bringing the inputs in and the
results out, and every hop between. `arrangement` explains copies and orders.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes, format_time

from dask_distspmm.plan.costs import busiest_links
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.plan import Choice

#: The setup that a prepared matrix keeps is amortized over this many chains.
REUSES = 10
#: Seconds of overhead for a loop's hop, and for one message between nodes.
_HOP_SECONDS, _MESSAGE_SECONDS = 3e-5, 1e-4
#: Seconds for Dask to build a product and any other step, and to run a task locally.
_BUILD_PRODUCT, _BUILD_STEP, _LOCAL_TASK = 1.5e-3, 0.5e-3, 0.2e-3
#: Seconds per nonzero: to convert it for the kernels, to find its route, and in METIS.
_FORMING, _ROUTING, _METIS = 2e-8, 1e-7, 3e-7
#: Round trips to the scheduler to make a copy of A, and to find its routes.
_COPYING_TRIPS, _ROUTING_TRIPS = 8, 3
#: METIS is tried if dividing the traffic by this would repay it. Social graphs gain that.
_EXPECTED_METIS_GAIN = 4
#: How much slower a lazy product is than a loop's hop, which keeps its forms and buffers.
_LAZY_SLOWDOWN = 1.4
#: The fraction of a hop's arithmetic that can't overlap its transfers.
_SERIAL_FRACTION = 0.3


@dataclass(frozen=True)
class ChainWishes:
    """The options that only a chain obeys."""

    fuse: bool | str = "auto"
    copies: int | str = "auto"
    order: str = "auto"


class Products(NamedTuple):
    """The products of a chain that have the same matrix and the same dense width."""

    count: int  # type: ignore[assignment]
    shape: Sequence[float]
    nnz: float
    row_bytes: int
    #: The rows that each product moves, by sender and receiver. Zeros if unknown.
    rows: np.ndarray


@dataclass(frozen=True)
class Chain:
    """A chain as the selector sees it."""

    products: Sequence[Products]
    #: The steps that aren't products: their number, how many reduce, and the bytes
    #: written.
    steps: int
    reductions: int
    step_bytes: float
    #: The largest number of chunks in any of its arrays.
    chunks: int
    #: The columns that may be divided among copies of A; 1 if any step mixes columns.
    columns: int
    #: The bytes of the inputs and results on each rank; and the traffic of bringing them
    #: in and out, if A isn't copied or renumbered.
    ends: np.ndarray
    end_traffic: np.ndarray
    #: The peak bytes of matrices and of dense arrays on all ranks, and one rank's limit.
    matrix_bytes: float
    dense_bytes: float
    room: float
    #: The most rows on a rank, over the mean.
    skew: float
    network: Network
    threads: int
    shares_memory: bool
    has_cluster: bool
    #: The nonzeros of all matrices, and of those that aren't prepared yet; and whether
    #: the matrices' setup is kept for later chains.
    nnz: float
    unprepared: float
    is_kept: bool
    #: For a chain of one product, its traffic as a lazy product.
    lone_traffic: np.ndarray | None = None

    @property
    def hops(self) -> int:
        return sum(each.count for each in self.products)


class Way(NamedTuple):
    """One way to run a chain as a loop, with its predicted cost."""

    seconds: float
    traffic: np.ndarray
    #: Bytes on the fullest rank.
    memory: float
    #: The ranks of each copy of A; none if A stays as it is.
    groups: Sequence[range] = ()
    #: The number of groups into which the nodes are divided. Some may be idle.
    copies: int = 1
    is_renumbered: bool = False


#: A function that runs METIS and returns the renumbered chain, or the reason why it
#: can't.
Renumbering = Callable[[], Chain] | str
NO_ROOM = "A renumbered copy of A doesn't fit."


def select_chain(
    chain: Chain, wishes: ChainWishes, renumbering: Renumbering
) -> tuple[Way | None, dict[str, Choice]]:
    """Return the best `Way`, or None to leave the chain unfused, and the reasons."""
    plain, unfused = _priced(chain), _unfused_seconds(chain)
    moved = [*_with_copies(chain, wishes)]
    ways = [way for way in (plain, *moved) if way.memory <= chain.room]
    if not ways:
        need, room = (format_bytes(int(max(x, 0))) for x in (plain.memory, chain.room))
        why = f"A loop would hold {need} on a worker, which has {room} left for loops."
        return None, {"fuse": Choice(False, why)}
    if wishes.copies != "auto":
        ways = ways[-1:]
    best = min(ways, key=lambda way: way.seconds)
    ordered = _in_another_order(chain, wishes, renumbering, best)
    if isinstance(ordered, Way) and (
        wishes.order == "metis" or ordered.seconds < best.seconds
    ):
        best = ordered

    times = f"{format_time(best.seconds)} as one loop, {format_time(unfused)} unfused"
    is_asked = wishes.fuse is True or (wishes.copies != "auto" and best.copies > 1)
    is_asked |= wishes.order == "metis" and best.is_renumbered
    if chain.hops == 1 and not best.groups:
        return None, {"fuse": Choice(False, "It is a single product.")}
    if not is_asked and unfused <= best.seconds:
        return None, {"fuse": Choice(False, f"It is predicted to take {times}.")}
    return best, {
        "fuse": Choice(True, f"{'As asked. ' * is_asked}Predicted: {times}."),
        "copies": Choice(best.copies, _why_copies(chain, wishes, best, plain, moved)),
        "order": Choice(
            "metis" if best.is_renumbered else "keep", _why_order(best, plain, ordered)
        ),
    }


def _renumbered(chain: Chain) -> Way:
    """Price the loop on a renumbered copy of A. ``chain`` is already in the new order."""
    way = _priced(chain, [range(chain.network.workers)])
    finding = _METIS * chain.nnz * math.log2(chain.network.workers)
    seconds = way.seconds + finding / (REUSES if chain.is_kept else 1)
    return way._replace(seconds=seconds, groups=(), is_renumbered=True)


def _in_another_order(
    chain: Chain, wishes: ChainWishes, renumbering: Renumbering, best: Way
) -> Way | str:
    """The `Way` with A renumbered by METIS, or the reason why that isn't tried."""
    if wishes.order == "keep":
        return "As asked."
    if chain.hops == 1:
        return "It is a single product."
    if isinstance(renumbering, str):
        return renumbering
    if best.groups and wishes.copies != "auto":
        return "Copies of A keep its order."
    fewer = [
        each._replace(rows=each.rows / _EXPECTED_METIS_GAIN) for each in chain.products
    ]
    hoped = _renumbered(replace(chain, products=fewer))
    if hoped.memory > chain.room:
        return NO_ROOM
    if wishes.order == "auto" and hoped.seconds >= best.seconds:
        return "Too few rows travel for another order to pay."
    way = _renumbered(renumbering())
    return way if way.memory <= chain.room else NO_ROOM


def _with_copies(chain: Chain, wishes: ChainWishes) -> Iterator[Way]:
    network = chain.network
    nodes, firsts = network.nodes, [*network.firsts, network.workers]
    counts = [n for n in range(2, nodes + 1) if nodes % n == 0]
    if wishes.copies != "auto":
        counts = [n for n in [min(int(wishes.copies), nodes)] if n > 1]
    for count in counts:
        bounds = [firsts[nodes * n // count] for n in range(count + 1)]
        groups = [*itertools.starmap(range, itertools.pairwise(bounds))]
        yield _priced(chain, groups[: chain.columns])._replace(copies=count)


def _priced(chain: Chain, groups: Sequence[range] = ()) -> Way:
    """Price the chain as one loop. With ``groups``, each gets a new copy of A."""
    network, speeds = chain.network, chain.network.speeds
    ranks = min(map(len, groups), default=network.workers)
    share = math.ceil(chain.columns / max(len(groups), 1)) / chain.columns
    ends = chain.end_traffic
    if groups:
        ends = np.zeros_like(ends)
        ends[:, : groups[-1].stop] = chain.ends[:, None] / groups[-1].stop
        np.fill_diagonal(ends, 0)
    traffic, halo = ends.copy(), 0.0
    seconds = _setting_up(chain, ranks, len(groups)) + sum(busiest_links(network, ends))
    seconds += bool(groups) * 2 * chain.ends.sum() * share / ranks / speeds.copy
    for each in chain.products:
        sent = _rows_within(network, each.rows, groups) * each.row_bytes * share
        hop = _hop_seconds(chain, each, sent, ranks, share, True) + _HOP_SECONDS
        seconds += each.count * hop
        traffic, halo = traffic + each.count * sent, max(halo, sent.sum(0).max())
    seconds += _step_seconds(chain, ranks) * share
    seconds += chain.reductions * (
        _HOP_SECONDS + _MESSAGE_SECONDS * math.log2(network.nodes)
    )
    if chain.has_cluster:
        seconds += speeds.submit + speeds.hop + speeds.task * network.workers
    # About half of `matrix_bytes` is Dask's own blocks, which stay when A is copied.
    matrix = chain.matrix_bytes * (1 / ranks + bool(groups) / 2 / network.workers)
    dense = chain.dense_bytes * share / ranks * chain.skew
    return Way(seconds, traffic, matrix + dense + 2 * halo + chain.ends.max(), groups)


def _setting_up(chain: Chain, ranks: int, copies: int) -> float:
    speeds, is_shared = chain.network.speeds, chain.network.workers > 1
    trip = speeds.submit if chain.has_cluster else _LOCAL_TASK

    def copying(nnz: float) -> float:
        moving = 12 * nnz / chain.network.between.bandwidth * (chain.network.nodes > 1)
        return _COPYING_TRIPS * trip + nnz * _FORMING / ranks + moving if nnz else 0

    each = _FORMING + _ROUTING * is_shared
    kept = _ROUTING_TRIPS * trip + chain.nnz * each / ranks
    kept += copying(chain.nnz * bool(copies))
    return copying(chain.unprepared) + kept / (REUSES if chain.is_kept else 1)


def _rows_within(
    network: Network, rows: np.ndarray, groups: Sequence[range]
) -> np.ndarray:
    """Estimate the rows that travel inside each group, once each has a copy of A.

    They are taken to be proportional to the number of cuts between workers.
    """
    if not groups or len(groups[0]) == network.workers:
        return rows
    found = np.zeros_like(rows)
    is_near = network.same_node & ~np.eye(network.workers, dtype=bool)
    for group in groups:
        own = (slice(group.start, group.stop),) * 2
        nodes = len(set(network.node_of[own[0]]))
        for pairs, share in (
            (~network.same_node, (nodes - 1) / (network.nodes - 1)),
            (is_near, nodes / network.nodes),
        ):
            total = rows[pairs].sum() * share
            found[own] += pairs[own] * total / max(pairs[own].sum(), 1)
    return found


def _hop_seconds(
    chain: Chain,
    products: Products,
    sent: np.ndarray,
    ranks: int,
    share: float,
    is_loop: bool,
) -> float:
    """The seconds of one product on ``ranks`` ranks, for a ``share`` of the columns."""
    network, speeds = chain.network, chain.network.speeds
    row, (height, width) = products.row_bytes * share, products.shape
    work = products.nnz * (speeds.nonzero + row * speeds.nonzero_byte)
    work += (height + width) / 2 * row / speeds.copy
    work = work / ranks / chain.threads + sent.sum(1).max() / speeds.copy
    if chain.shares_memory:
        sent = sent * ~network.same_node
    work += (sent.sum(0) + sent.sum(1)).max() / speeds.socket
    latency = _MESSAGE_SECONDS if is_loop else network.between.latency
    link, unhidden = (
        max(busiest_links(network, sent)) + latency * sent.any(),
        _SERIAL_FRACTION,
    )
    # See `costs`. At least 1/ranks of the nonzeros meet own rows, and so overlap.
    if speeds.are_gpus:
        unhidden = 1 - is_loop / ranks
    return float(max(work, link + unhidden * work))


def _step_seconds(chain: Chain, ranks: int) -> float:
    return chain.step_bytes / chain.network.speeds.copy / ranks / chain.threads


def _unfused_seconds(chain: Chain) -> float:
    network, speeds, hops = chain.network, chain.network.speeds, chain.hops
    ranks = network.workers
    # Dask fuses the steps between two products, but a reduction adds stages of its own.
    stages = hops + min(chain.steps, hops) + 2 * chain.reductions
    seconds = hops * _BUILD_PRODUCT + chain.steps * _BUILD_STEP
    if chain.has_cluster:
        seconds += speeds.submit + stages * (speeds.hop + chain.chunks * speeds.task)
    else:
        seconds += stages * chain.chunks * _LOCAL_TASK
    for each in chain.products:
        sent = chain.lone_traffic
        sent = each.rows * each.row_bytes if sent is None else sent
        hop = _hop_seconds(chain, each, sent, ranks, 1, False)
        seconds += each.count * hop * (_LAZY_SLOWDOWN if hops > 1 else 1)
    if chain.lone_traffic is None:
        seconds += sum(busiest_links(network, chain.end_traffic))
    return seconds + _step_seconds(chain, ranks)


def _why_copies(
    chain: Chain, wishes: ChainWishes, best: Way, plain: Way, moved: Sequence[Way]
) -> str:
    if chain.network.nodes == 1:
        return "There is one node."
    if best.groups:
        how = (
            f"Each of {len(best.groups)} groups of nodes has A, and some of B's columns"
        )
        if len(best.groups) == 1:
            how = "B's columns can't be divided, so one group of nodes works alone"
        return f"{how}: {_compared(best, plain)}."
    if wishes.copies == 1:
        return "As asked."
    if not (fitting := [way for way in moved if way.memory <= chain.room]):
        return "Copies of A don't fit."
    other = min(fitting, key=lambda way: way.seconds)
    return f"With copies of A it would take {format_time(other.seconds)}."


def _why_order(best: Way, plain: Way, ordered: Way | str) -> str:
    if isinstance(ordered, str):
        return ordered
    if best.is_renumbered:
        return f"METIS renumbers the rows inside the loop: {_compared(best, plain)}."
    return f"In METIS's order it would take {format_time(ordered.seconds)}."


def _compared(way: Way, plain: Way) -> str:
    new, old = (
        f"{format_bytes(int(x.traffic.sum()))} in {format_time(x.seconds)}"
        for x in (way, plain)
    )
    return f"it moves {new}, in place of {old}"
