"""The two-stage pipeline: turn a `Flow` into messages, grouped into steps.

With two stages, an owner packs the rows that a whole node needs and sends them once, to
its counterpart there. That *relay* packs from them what each of its neighbours needs.
Nodes are visited in ring order, a few in each *step*, and a worker multiplies by one
step's rows while the next step's travel. On two nodes of two workers::

    node 0          node 1
    worker 0 ══════ worker 2     step 0: own tiles, and those of the neighbour
       │               │         step 1: the other node's rows, half of them
    worker 1 ══════ worker 3             from the neighbour that relays them

Partial sums run the other way: a counterpart, the *collector*, adds up those of its node,
and the sum crosses once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_distspmm.kernels.rowsets import Span
from dask_distspmm.plan.flow import Flow
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.problem import Problem


class Route(NamedTuple):
    """One message of rows of B."""

    #: The route's id, unique within one exchange.
    number: int
    sender: int
    receiver: int
    #: The sender packs from its own ``tiles`` or, if it is a relay, from other routes.
    tiles: tuple[int, ...]
    sources: tuple[Route, ...]
    #: The workers whose needed rows the message carries. None means every row.
    audience: tuple[int, ...] | None
    #: The ranges of B's rows to pack from. None sends the tiles or sources unpacked.
    spans: tuple[Span, ...] | None
    #: The number of rows, as estimated from A's statistics.
    rows: float
    #: How many workers read this message at its receiver, the receiver included.
    readers: int = 1


class Return(NamedTuple):
    """One message of partial rows of C, which owners make and a collector adds up."""

    collector: int
    receiver: int
    #: Each owner with its tiles.
    owners: tuple[tuple[int, tuple[int, ...]], ...]
    #: ``(i, n)``: the message has only the i-th of n equal ranges of each block's rows.
    part: tuple[int, int]
    #: The estimated number of partial rows.
    rows: float


class Step(NamedTuple):
    """The inputs of one pass over a worker's blocks: its own tiles, and messages."""

    tiles: tuple[int, ...] = ()
    routes: tuple[Route, ...] = ()
    returns: tuple[Return, ...] = ()


class Coupling(NamedTuple):
    """The nonzeros of ``needers`` in the tiles of ``owners``, with one vertex cover."""

    needers: tuple[int, ...]
    #: Each owner with its tiles.
    owners: tuple[tuple[int, tuple[int, ...]], ...]


class Pipeline(NamedTuple):
    """The steps by which the batches of one round get their rows of one panel of B."""

    #: For each batch, the same number of steps, of which some may be empty.
    steps: tuple[tuple[Step, ...], ...]
    couplings: tuple[Coupling, ...] = ()
    #: Whether the couplings send no rows of B at all.
    only_sums: bool = False


def pipeline_of(
    problem: Problem, flow: Flow, workers: Sequence[int], steps: int
) -> Pipeline:
    """The pipeline, in ``steps`` steps, for one batch on each of ``workers``."""
    draft, only_sums = _Draft(problem, flow, steps), flow.method.move == "sums"
    for worker in workers:
        own = np.flatnonzero(flow.demand.reach[worker] & (flow.owners == worker))
        for step, some in draft.whole_steps(own.tolist(), worker, worker):
            draft.tiles[worker, step] += some
        wanted = flow.direct[worker] & ~(flow.coupled[worker] & only_sums)
        whole, needed = flow.direct_whole[worker].tolist(), flow.needed[worker].tolist()
        for owner, tiles in draft.by_owner(wanted):
            for step, route in draft.send(
                owner, worker, (worker,), tiles, whole, needed
            ):
                draft.routes[worker, step].append(route)
    if not only_sums:
        for node in range(problem.network.nodes):
            team = tuple(w for w in workers if w in problem.network.members(node))
            draft.relay(node, team)
    couplings = tuple(draft.couplings())
    return Pipeline(
        tuple(tuple(draft.step(w, n) for n in range(steps)) for w in workers),
        couplings,
        only_sums,
    )


def packed_pipeline(problem: Problem, flow: Flow, workers: Sequence[int]) -> Pipeline:
    """A pipeline of one step, for `paced` to cut up when memory is short.

    Each worker gets a packed route from every owner, itself included.
    """
    draft, never = _Draft(problem, flow, 1), [False] * len(flow.owners)
    for worker in workers:
        needed = flow.needed[worker].tolist()
        for owner, tiles in draft.by_owner(flow.demand.reach[worker]):
            sent = draft.send(owner, worker, (worker,), tiles, never, needed)
            draft.routes[worker, 0] += (route for _, route in sent)
    return Pipeline(tuple((draft.step(worker, 0),) for worker in workers))


def _step_range(
    network: Network, steps: int, owner: int, receiver: int
) -> tuple[int, int]:
    """The first step in which an owner's rows arrive, and the number of steps they take."""
    ring = network.workers
    if network.nodes > 1:
        ring = network.nodes
        owner, receiver = int(network.node_of[owner]), int(network.node_of[receiver])
    if owner == receiver or steps == 1:
        return 0, 1
    place, slots = (owner - receiver) % ring - 1, steps - 1
    if slots <= ring - 1:
        return 1 + place * slots // (ring - 1), 1
    return 1 + place * (slots // (ring - 1)), slots // (ring - 1)


class _Draft:
    """A pipeline under construction."""

    def __init__(self, problem: Problem, flow: Flow, steps: int) -> None:
        self.network, self.spans, self.flow = problem.network, problem.tile_spans, flow
        self.steps = steps
        self.lengths = [stop - start for start, stop in self.spans]
        self.owners: list[int] = flow.owners.tolist()
        self.numbers = itertools.count()
        #: By worker and step.
        self.tiles: dict[tuple[int, int], list[int]] = defaultdict(list)
        self.routes: dict[tuple[int, int], list[Route]] = defaultdict(list)
        self.returns: dict[tuple[int, int], list[Return]] = defaultdict(list)

    def step(self, worker: int, n: int) -> Step:
        return Step(
            tuple(self.tiles.get((worker, n), ())),
            tuple(self.routes.get((worker, n), ())),
            tuple(self.returns.get((worker, n), ())),
        )

    def by_owner(self, chosen: np.ndarray) -> list[tuple[int, tuple[int, ...]]]:
        found = defaultdict(list)
        for tile in np.flatnonzero(chosen).tolist():
            found[self.owners[tile]].append(tile)
        return [(owner, tuple(found[owner])) for owner in sorted(found)]

    def whole_steps(
        self, tiles: Sequence[int], owner: int, receiver: int
    ) -> list[tuple[int, list[int]]]:
        """Spread an owner's whole tiles over its steps, as ``(step, tiles)``."""
        first, count = _step_range(self.network, self.steps, owner, receiver)
        found = defaultdict(list)
        for n, tile in enumerate(tiles):
            found[first + n * count // len(tiles)].append(tile)
        return sorted(found.items())

    def packed_steps(
        self, tiles: Sequence[int], owner: int, receiver: int
    ) -> Iterator[tuple[int, dict[int, Span]]]:
        """Like `whole_steps`, but a packed tile can be cut."""
        first, count = _step_range(self.network, self.steps, owner, receiver)
        if count == 1:
            for step, some in self.whole_steps(tiles, owner, receiver):
                yield step, {tile: self.spans[tile] for tile in some}
            return
        *tops, total = itertools.accumulate((self.lengths[t] for t in tiles), initial=0)
        for n in range(count):
            low, high, piece = total * n // count, total * (n + 1) // count, {}
            for tile, top in zip(tiles, tops, strict=True):
                start, stop = self.spans[tile]
                span = max(start, start + low - top), min(stop, start + high - top)
                if span[0] < span[1]:
                    piece[tile] = span
            if piece:
                yield first + n, piece

    def rows(self, piece: dict[int, Span], by_tile: Sequence[float]) -> float:
        """Estimate the needed rows in some spans, as if spread evenly over each tile."""
        return sum(
            by_tile[t] * (b - a) / self.lengths[t] for t, (a, b) in piece.items()
        )

    def send(
        self,
        owner: int,
        receiver: int,
        audience: tuple[int, ...],
        tiles: Sequence[int],
        whole: Sequence[bool],
        needed: Sequence[float],
    ) -> Iterator[tuple[int, Route]]:
        """The messages that bring an owner's tiles, each with its step."""
        packs: list[tuple[tuple[int, ...] | None, list[int], Sequence[float]]]
        packs = [(audience, [t for t in tiles if not whole[t]], needed)]
        entire, ends = [t for t in tiles if whole[t]], (owner, receiver)
        if self.flow.method.narrow and not self.network.same_node[ends]:
            packs.append((None, entire, self.lengths))
        elif entire:
            for step, some in self.whole_steps(entire, *ends):
                count = sum(self.lengths[tile] for tile in some)
                number = next(self.numbers)
                yield step, Route(number, *ends, tuple(some), (), None, None, count)
        for chooser, chosen, by_tile in packs:
            for step, piece in self.packed_steps(chosen, *ends) if chosen else ():
                rows = (chooser, tuple(piece.values()), self.rows(piece, by_tile))
                head = (next(self.numbers), *ends, tuple(piece))
                yield step, Route(*head, (), *rows)

    def relay(self, node: int, team: tuple[int, ...]) -> None:
        """Add the routes that cross to a node, and those on from its relays."""
        flow, arrived = self.flow, defaultdict(list)
        whole, needed = flow.crossing_whole[node].tolist(), flow.crossed[node].tolist()
        for owner, tiles in self.by_owner(flow.crossing[node]):
            relay = int(flow.relays[node, owner])
            for step, route in self.send(owner, relay, team, tiles, whole, needed):
                arrived[relay, step].append(route)
        reach = {worker: flow.demand.reach[worker].tolist() for worker in team}
        needs = {worker: flow.needed[worker].tolist() for worker in team}
        for (relay, step), routes in sorted(arrived.items()):
            held = {
                tile: route.spans[n] if route.spans else self.spans[tile]
                for route in routes
                for n, tile in enumerate(route.tiles)
            }
            pieces = {w: {t: held[t] for t in held if reach[w][t]} for w in team}
            readers = [w for w in team if pieces[w] or flow.forwards[relay, w]]
            sources = tuple(route._replace(readers=len(readers)) for route in routes)
            for worker in readers:
                if worker == relay:
                    self.routes[worker, step] += sources
                    continue
                ends, piece = (next(self.numbers), relay, worker), pieces[worker]
                if flow.forwards[relay, worker]:
                    count = sum(source.rows for source in sources)
                    route = Route(*ends, (), sources, None, None, count)
                else:
                    what = (tuple(piece.values()), self.rows(piece, needs[worker]))
                    route = Route(*ends, (), sources, (worker,), *what)
                self.routes[worker, step].append(route)

    def couplings(self) -> Iterator[Coupling]:
        """Yield each coupling, and add its returns to the steps."""
        flow, network = self.flow, self.network
        if not flow.couplings:
            return
        for worker in range(network.workers):
            for share in self.by_owner(flow.coupled[worker] & flow.direct[worker]):
                coupling = Coupling((worker,), (share,))
                self.add_returns(
                    coupling, worker, worker, flow.direct_sums[share[0], worker]
                )
                yield coupling
        tile_nodes = network.node_of[flow.owners]
        for node, other in itertools.permutations(range(network.nodes), 2):
            chosen = flow.crossing[node] & (tile_nodes == other)
            if not chosen.any():
                continue
            members = network.members(node)
            needers = tuple(w for w in members if flow.coupled[w, chosen].any())
            coupling = Coupling(needers, tuple(self.by_owner(chosen)))
            for needer in needers:
                alone = len(coupling.owners) == 1
                collector = needer if alone else network.counterpart(needer, other)
                rows = flow.crossing_sums[other, node] / len(needers)
                self.add_returns(coupling, needer, collector, rows)
            yield coupling

    def add_returns(
        self, coupling: Coupling, needer: int, collector: int, rows: float
    ) -> None:
        first, count = _step_range(
            self.network, self.steps, coupling.owners[0][0], needer
        )
        for n in range(count):
            back = Return(
                collector, needer, coupling.owners, (n, count), float(rows) / count
            )
            self.returns[needer, first + n].append(back)
