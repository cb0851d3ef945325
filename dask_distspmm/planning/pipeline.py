"""The two-stage pipeline: a flow as messages, in the order in which they are used.

With two stages, an owner packs the rows that a whole node needs and sends them once, to
its counterpart there. That *relay* packs from them what each of its neighbours needs.
Nodes are visited in ring order, a few in each *step*, and a worker multiplies by one
step's rows while the next step's travel. On two nodes of two workers::

    node 0          node 1
    worker 0 ══════ worker 2     step 0: own tiles, and those of the neighbour
       │               │         step 1: the other node's rows, half of them
    worker 1 ══════ worker 3             from the neighbour that relays them

Partial sums run the other way: they are added at a counterpart, then cross once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dask_distspmm.kernels.rows import Span
from dask_distspmm.planning.costs import Pieces
from dask_distspmm.planning.flow import Flow
from dask_distspmm.planning.problem import Problem


@dataclass(frozen=True)
class Step:
    """Rows of B that are used together: whole tiles, and messages."""

    whole: tuple[int, ...] = ()
    routes: tuple[Route, ...] = ()


@dataclass(frozen=True)
class Route:
    """One message."""

    sender: int
    receiver: int
    #: What the sender packs from: its own tiles or, for a relay, what it was sent.
    source: Step
    #: The workers whose needs choose the rows. None stands for every row.
    audience: tuple[int, ...] | None
    #: The rows of B to choose among. None passes the source on as it is.
    spans: tuple[Span, ...] | None


@dataclass(frozen=True)
class Trade:
    """The nonzeros of some workers in some others' tiles, which share one cover."""

    needers: tuple[int, ...]
    #: Each owner with its tiles.
    owners: tuple[tuple[int, tuple[int, ...]], ...]
    #: For each needer, the worker to which the owners send its partial rows.
    collectors: tuple[int, ...]


@dataclass(frozen=True)
class Exchange:
    """How the waves of one round get one panel."""

    #: For each wave, the same number of steps, of which some may be empty.
    steps: tuple[tuple[Step, ...], ...]
    trades: tuple[Trade, ...] = ()
    #: Whether the trades send no rows of B at all.
    only_sums: bool = False


def exchange_of(
    problem: Problem,
    flow: Flow,
    workers: Sequence[int],
    pieces: Pieces,
    sweep: np.ndarray | None = None,
) -> Exchange:
    """For waves on ``workers``. A ``sweep`` has each tile's step, to replace the ring."""
    draft, steps = _Draft(problem, flow, pieces, sweep), pieces.steps
    only_sums = flow.method.move == "sums"
    for worker in workers:
        own = np.flatnonzero(flow.demand.reach[worker] & (flow.owners == worker))
        for step, some in draft.whole_steps(own, worker, worker):
            draft.whole[worker, step] += some
        wanted = flow.direct[worker] & ~(flow.traded[worker] & only_sums)
        for owner, tiles in _by_owner(flow, wanted):
            whole = flow.direct_whole[worker, tiles]
            draft.send(owner, worker, (worker,), tiles, whole, draft)
    if not only_sums:
        for node in range(problem.network.nodes):
            team = tuple(w for w in workers if w in problem.network.members(node))
            draft.relay(node, team)
    return Exchange(
        tuple(tuple(draft.step(w, n) for n in range(steps)) for w in workers),
        tuple(_trades(problem, flow)),
        only_sums,
    )


@dataclass
class _Inbox:
    """By worker and step."""

    whole: dict[tuple[int, int], list[int]] = field(
        default_factory=lambda: defaultdict(list)
    )
    routes: dict[tuple[int, int], list[Route]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def step(self, worker: int, n: int) -> Step:
        whole, routes = (
            self.whole.get((worker, n), ()),
            self.routes.get((worker, n), ()),
        )
        return Step(tuple(sorted(whole)), tuple(routes))


class _Draft(_Inbox):
    def __init__(
        self, problem: Problem, flow: Flow, pieces: Pieces, sweep: np.ndarray | None
    ) -> None:
        super().__init__()
        self.problem, self.network, self.flow = problem, problem.network, flow
        (self.steps, self.panels), self.sweep = pieces, sweep

    def turn(self, owner: int, receiver: int) -> tuple[int, int]:
        """The first step of an owner's rows, and over how many they are spread."""
        if self.network.nodes > 1:
            ring = self.network.nodes
            owner, receiver = self.network.node_of[[owner, receiver]].tolist()
        else:
            ring = self.network.workers
        if owner == receiver or self.steps == 1:
            return 0, 1
        place, slots = (owner - receiver) % ring - 1, self.steps - 1
        if slots <= ring - 1:
            return 1 + place * slots // (ring - 1), 1
        return 1 + place * (slots // (ring - 1)), slots // (ring - 1)

    def whole_steps(
        self, tiles: np.ndarray, owner: int, receiver: int
    ) -> Iterator[tuple[int, list[int]]]:
        first, count = self.turn(owner, receiver)
        steps = first + np.arange(len(tiles)) * count // max(len(tiles), 1)
        steps = steps if self.sweep is None else self.sweep[tiles]
        for step in np.unique(steps).tolist():
            yield step, tiles[steps == step].tolist()

    def packed_steps(
        self, tiles: np.ndarray, owner: int, receiver: int
    ) -> Iterator[tuple[int, dict[int, Span]]]:
        """Like `whole_steps`, but a packed tile can be cut."""
        first, count = self.turn(owner, receiver)
        spans = self.problem.tile_spans
        if count == 1 or self.sweep is not None:
            for step, some in self.whole_steps(tiles, owner, receiver):
                yield step, {tile: spans[tile] for tile in some}
            return
        lengths = np.diff(self.problem.tile_bounds)[tiles]
        tops = lengths.cumsum() - lengths
        cuts = np.arange(count + 1) * lengths.sum() // count
        for n, (low, high) in enumerate(itertools.pairwise(cuts)):
            starts, stops = (
                self.problem.tile_bounds[tiles] + (cut - tops).clip(0, lengths)
                for cut in (low, high)
            )
            parts = zip(tiles.tolist(), starts.tolist(), stops.tolist(), strict=True)
            if piece := {tile: (a, b) for tile, a, b in parts if a < b}:
                yield first + n, piece

    def send(
        self,
        owner: int,
        receiver: int,
        audience: tuple[int, ...],
        tiles: np.ndarray,
        whole: np.ndarray,
        inbox: _Inbox,
    ) -> None:
        packs: list[tuple[tuple[int, ...] | None, np.ndarray]]
        packs = [(audience, tiles[~whole])]
        far = not self.network.same_node[owner, receiver]
        if self.panels > 1 or (far and self.flow.method.narrow):
            packs.append((None, tiles[whole]))
        else:
            for step, some in self.whole_steps(tiles[whole], owner, receiver):
                if far and self.flow.method.stages == 2:
                    # Under its own key, or the owner's neighbours might fetch this copy.
                    route = Route(owner, receiver, Step(tuple(some)), None, None)
                    inbox.routes[receiver, step].append(route)
                else:
                    inbox.whole[receiver, step] += some
        for chooser, chosen in packs:
            for step, piece in self.packed_steps(chosen, owner, receiver):
                source, spans = Step(tuple(piece)), tuple(piece.values())
                route = Route(owner, receiver, source, chooser, spans)
                inbox.routes[receiver, step].append(route)

    def relay(self, node: int, team: tuple[int, ...]) -> None:
        flow, arrived = self.flow, _Inbox()
        for owner, tiles in _by_owner(flow, flow.crossing[node]):
            relay, whole = (
                int(flow.relays[node, owner]),
                flow.crossing_whole[node, tiles],
            )
            self.send(owner, relay, team, tiles, whole, arrived)
        for relay, n in sorted(arrived.routes):
            source = arrived.step(relay, n)
            held: list[tuple[int, Span]] = []
            for route in source.routes:
                sent = route.source.whole
                spans = route.spans or tuple(self.problem.tile_spans[t] for t in sent)
                held += zip(sent, spans, strict=True)
            for worker in team:
                spans = tuple(
                    sorted(s for t, s in held if flow.demand.reach[worker, t])
                )
                if worker == relay:
                    if spans:
                        self.routes[worker, n] += source.routes
                elif flow.forwards[relay, worker]:
                    self.routes[worker, n].append(
                        Route(relay, worker, source, None, None)
                    )
                elif spans:
                    route = Route(relay, worker, source, (worker,), spans)
                    self.routes[worker, n].append(route)


def _by_owner(flow: Flow, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    tiles = np.flatnonzero(chosen)
    owners = flow.owners[tiles]
    for owner in np.unique(owners).tolist():
        yield owner, tiles[owners == owner]


def _trades(problem: Problem, flow: Flow) -> Iterator[Trade]:
    if not flow.trades:
        return
    network = problem.network
    for worker in range(network.workers):
        for owner, tiles in _by_owner(flow, flow.traded[worker] & flow.direct[worker]):
            yield Trade((worker,), ((owner, tuple(tiles.tolist())),), (worker,))
    for node, other in itertools.permutations(range(network.nodes), 2):
        chosen = flow.crossing[node] & (network.node_of[flow.owners] == other)
        if chosen.any():
            members = network.members(node)
            needers = tuple(w for w in members if flow.traded[w, chosen].any())
            owners = tuple((o, tuple(t.tolist())) for o, t in _by_owner(flow, chosen))
            collectors = tuple(network.counterpart(w, other) for w in needers)
            yield Trade(needers, owners, collectors if len(owners) > 1 else needers)
