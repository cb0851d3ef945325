"""`Hop`: one rank's part in a loop's product, as index arrays made from `HaloPlan`s.

A lazy product asks for its rows each time. A loop works out once what each rank packs,
sends and adds, so that nobody has to ask. The ranks of a node have one *buffer*, with
the rows of X that any of them needs, and then the partial rows that they make::

    node 0: ranks 0 and 1                          node 1: ranks 2 and 3
    buffer  0's rows for 1   <- packed by 0
            0's partial rows ─┬─ added by 0 ══════ added to 2's result
            2's rows         <│─ received by 0 ═══ packed by 2
            1's rows for 0   <│─ packed by 1
            1's partial rows ─┘
            3's rows         <- received by 1 ════ packed by 3

The rows that one rank writes are contiguous, its *stretch*, so that each GPU can hold its
own. A row crosses to a node once, and partial rows are added before they cross: these are
the two stages of `pipeline`. ``A.T @ Y`` takes the routes of ``A @ X`` backwards.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.halo import HaloPlan
from dask_distspmm.plan.layout import Layout
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.program import Program
from dask_distspmm.plan.statistics import distinct

#: The two phases in which a rank writes to the buffer: before and after rows arrive from
#: other nodes.
EARLY, LATE = range(2)
_NONE = np.zeros(0, "i8")


@dataclass(frozen=True, eq=False)
class Hop:
    """Index arrays count from this rank's first row, unless their comment says otherwise.

    Slices that the rank writes are relative to its ``own`` stretch. Slices that it reads
    are relative to the whole buffer. A *remote* rank is one of another node.
    """

    #: Where the stretch of each rank of the node starts, and then the buffer's height.
    bounds: Sequence[int]
    own: slice
    #: The rank's halo, as global rows of X, and the place of each in the buffer.
    needed: np.ndarray
    places: np.ndarray
    #: Where it packs which rows for its own node; and the rows packed for each remote
    #: rank.
    shared: tuple[slice, np.ndarray]
    packs: Sequence[tuple[int, np.ndarray]]
    #: Where it puts the rows that each remote rank sends.
    arrivals: Sequence[tuple[int, slice]]
    #: Where it puts its partial rows.
    terms: slice
    #: For each remote rank that it sends a sum: the rank, the sum's height, and each
    #: term's slice of the buffer with that term's rows in the sum.
    collects: Sequence[tuple[int, int, Sequence[tuple[slice, np.ndarray]]]]
    #: The partial rows that it adds to its result: from the buffer, and from remote
    #: ranks.
    adds: Sequence[tuple[slice, np.ndarray]]
    returns: Sequence[tuple[int, np.ndarray]]
    #: Whether the node needs an early barrier: some rank sends a sum of others' terms.
    meets_early: bool
    #: Whether it needs a late barrier: some rank reads rows that another has received.
    meets_late: bool
    #: By `EARLY` or `LATE`, then by rank of this node. ``gives`` has the buffer's rows
    #: that this rank writes and that rank reads. ``takes`` is the reverse, and also has
    #: the rows that this rank reads of its own stretch.
    gives: Sequence[Mapping[int, np.ndarray]]
    takes: Sequence[Mapping[int, np.ndarray]]

    @property
    def height(self) -> int:
        return self.bounds[-1]

    @functools.cached_property
    def pulls(self) -> list[np.ndarray]:
        """By phase, all rows in ``takes``. Each rank starts at the next, to spread load."""
        pulls = (np.concatenate([_NONE, *each.values()]) for each in self.takes)
        return [
            np.concatenate([x[x >= self.own.stop], x[x < self.own.stop]]) for x in pulls
        ]

    def rows_sent(self) -> Counter[int]:
        """The number of rows sent to each remote rank."""
        sent = Counter({rank: len(rows) for rank, rows in self.packs})
        return sent + Counter({rank: count for rank, count, _ in self.collects})

    def rows_given(self) -> Counter[int]:
        """The number of this rank's rows that each other rank of the node reads."""
        early, late = ({r: len(rows) for r, rows in x.items()} for x in self.gives)
        return Counter(early) + Counter(late)


class Summary(NamedTuple):
    """The part of a `HaloPlan` that other ranks need: its rows, without the nonzeros."""

    needs: Mapping[Any, RowSet]
    #: By rank, the rows of A for which this one makes partial rows.
    made: Mapping[int, np.ndarray]

    @classmethod
    def of(cls, halo: HaloPlan, tops: Sequence[int]) -> Summary:
        """``tops`` has the first row of each block."""
        made = {
            rank: np.concatenate(
                [own[j].rows + np.int64(tops[j[0]]) for j in sorted(own)]
            )
            for rank, own in sorted(halo.held.items())
        }
        return cls(halo.needs, made)


class Messages(NamedTuple):
    """The messages of all programs that concern one rank or its node's buffer."""

    rank: int
    node: range
    #: By owner and receiver: the route's audience, and a rank that knows what it needs.
    routes: Mapping[tuple[int, int], tuple[tuple[int, ...] | None, int]]
    #: By sender and receiver: the ranks whose partial rows make the sum.
    sums: Mapping[tuple[int, int], Sequence[int]]

    def peers(self) -> list[int]:
        """The ranks whose `Summary` is needed to make this rank's `Hop`."""
        knowing = (rank for _, rank in self.routes.values())
        return sorted({*self.node, *knowing, *itertools.chain(*self.sums.values())})


def messages_of(programs: Iterable[Program], network: Network) -> list[Messages]:
    """Each rank's `Messages`. In a loop a rank owns one tile, which one route carries."""
    nodes = [network.members(node) for node in network.node_of.tolist()]
    routes: list[dict[Any, Any]] = [{} for _ in nodes]
    sums: list[dict[Any, Any]] = [{} for _ in nodes]
    for program in programs:
        # A relay passes rows on by leaving them in the buffer, which takes no message.
        for route in (route for route in program.routes() if not route.sources):
            for rank in (route.sender, *nodes[route.receiver]):
                known = (route.audience, program.worker)
                routes[rank].setdefault((route.sender, route.receiver), known)
        for back in program.returns():
            makers = [owner for owner, _ in back.owners]
            sender = back.collector if len(makers) > 1 else makers[0]
            for rank in (back.receiver, *nodes[sender]):
                sums[rank][sender, back.receiver] = makers
    return [*map(Messages, itertools.count(), nodes, routes, sums)]


def direct_hops(
    rank: int, node: range, layout: Layout, needs: Mapping[int, RowSet]
) -> Hops:
    """The hops if each rank gets the rows that it ``needs`` straight from their owners."""
    pairs = itertools.product(range(layout.ranks), needs)
    routes = {
        (owner, receiver): ((receiver,), receiver)
        for owner, receiver in pairs
        if owner != receiver and (owner == rank or receiver in node)
    }
    summaries = {r: Summary({}, {}) for r in node}
    summaries |= {r: Summary({(r,): rows}, {}) for r, rows in needs.items()}
    return Hops(Messages(rank, node, routes, {}), summaries, layout)


class _Part(NamedTuple):
    """A part of the buffer: one rank's rows of X, or partial rows for one rank's result."""

    writer: int
    place: slice
    #: Counted from the first row of the rank that they belong to.
    rows: np.ndarray


class Hops:
    """Works out a rank's hops. All ranks of a node derive the same layout of the buffer."""

    def __init__(
        self, messages: Messages, summaries: Mapping[int, Summary], layout: Layout
    ) -> None:
        self.messages, self.summaries, self.layout = messages, summaries, layout
        self.rank, self.node = messages.rank, messages.node
        self.packs = []
        #: The rows of X in the buffer, by owner and writer. Rows from other nodes are
        #: written by their receiver, and rows from this node by their owner.
        self.held: dict[tuple[int, int], np.ndarray] = {}
        inside = defaultdict(list)
        for (owner, receiver), (audience, knower) in sorted(messages.routes.items()):
            start, stop = layout.columns[owner : owner + 2]
            wanted = summaries[knower].needs.get(audience)
            rows = wanted.between(start, stop) if wanted else np.arange(stop - start)
            if not len(rows):
                continue
            if receiver not in self.node:
                self.packs.append((receiver, rows))
            elif owner in self.node:
                inside[owner].append(rows)
            else:
                self.held[owner, receiver] = rows
        for owner, parts in inside.items():
            self.held[owner, owner] = distinct(parts)
        #: By rank of this node: each key of ``held`` that it reads, with the rows read.
        self.reads = {rank: self._reads(rank) for rank in self.node}

    def _reads(self, rank: int) -> list[tuple[tuple[int, int], np.ndarray]]:
        # With one stage, each rank has its own part from an owner. With two, the node has
        # one.
        keys = {key[0]: key for key in self.held}
        keys |= {key[0]: key for key in self.held if key[1] == rank}
        needs, bounds = self.summaries[rank].needs.get((rank,)), self.layout.columns
        found = (
            (keys[owner], needs.between(*bounds[owner : owner + 2]))
            for owner in sorted(keys.keys() - {rank})
            if needs
        )
        return [(key, rows) for key, rows in found if len(rows)]

    def product(self) -> Hop:
        """The hop of ``A @ X``."""
        tops, makers = self.layout.rows, self.messages.sums
        senders = {(m, to): by for (by, to), each in makers.items() for m in each}
        terms = {
            maker: [
                (senders[maker, receiver], receiver, rows - tops[receiver])
                for receiver, rows in self.summaries[maker].made.items()
            ]
            for maker in self.node
        }
        returns = [
            (sender, distinct(self.summaries[m].made.get(to, _NONE) for m in each))
            for (sender, to), each in sorted(makers.items())
            if to == self.rank and sender not in self.node
        ]
        own = [
            (sender, rows - tops[self.rank]) for sender, rows in returns if len(rows)
        ]
        return self._hop(True, terms, own)

    def transposed(self) -> Hop:
        """The hop of ``A.T @ Y``: a partial row returns for each halo row of ``A @ X``."""
        terms = {
            maker: [(writer, owner, rows) for (owner, writer), rows in reads]
            for maker, reads in self.reads.items()
        }
        return self._hop(False, terms, self.packs)

    def _hop(
        self,
        gathers: bool,
        terms: Mapping[int, Sequence[tuple[int, int, np.ndarray]]],
        returns: Sequence[tuple[int, np.ndarray]],
    ) -> Hop:
        """Make a hop. If it ``gathers``, rows of X travel as well as partial rows.

        ``terms`` lists, for each rank of this node, the partial rows that it makes, as
        ``(sender, receiver, rows)``.
        """
        rank, node = self.rank, self.node
        bounds, parts, made = self._laid_out(self.held if gathers else {}, terms)
        top, bottom = bounds[node.index(rank) :][:2]
        #: By reader, then by phase and writer: rows of the buffer.
        read: dict[int, Any] = {reader: defaultdict(list) for reader in node}
        places = []
        for reader in node if gathers else ():
            for key, rows in self.reads[reader]:
                writer, place, held = parts[key]
                if rank in (reader, writer):
                    found = place.start + held.searchsorted(rows)
                    read[reader][EARLY if key[0] in node else LATE, writer].append(
                        found
                    )
                    places += [found] * (reader == rank)

        sums = defaultdict(list)
        for maker in node:
            for (sender, receiver, _), part in zip(
                terms[maker], made[maker], strict=True
            ):
                adder, place = receiver if receiver in node else sender, part.place
                sums[adder, receiver].append(part)
                read[adder][EARLY, maker].append(np.arange(place.start, place.stop))
        collects = []
        for (adder, receiver), added in sorted(sums.items()):
            if adder == rank != receiver:
                rows = distinct(part.rows for part in added)
                each = [(part.place, rows.searchsorted(part.rows)) for part in added]
                collects.append((receiver, len(rows), each))

        def by_phase(
            pairs: Mapping[int, tuple[int, int]],
        ) -> list[dict[int, np.ndarray]]:
            found = [
                {
                    r: np.concatenate([_NONE, *read[reader].get((phase, writer), ())])
                    for r, (writer, reader) in pairs.items()
                }
                for phase in (EARLY, LATE)
            ]
            return [{r: rows for r, rows in x.items() if len(rows)} for x in found]

        def written(*own: _Part) -> slice:
            """The slice of this rank's stretch that some consecutive parts cover."""
            ends = (own[0].place.start, own[-1].place.stop) if own else (top, top)
            return slice(ends[0] - top, ends[1] - top)

        firsts, shared = self.layout.columns, parts.get((rank, rank))
        needed = [rows + firsts[owner] for (owner, _), rows in self.reads[rank]]
        keys = ((key, r) for r in node for key, _ in self.reads[r] if gathers)
        return Hop(
            bounds,
            slice(top, bottom),
            np.concatenate([_NONE, *needed]),
            np.concatenate([_NONE, *places]),
            (written(shared), shared.rows) if shared else (written(), _NONE),
            self.packs if gathers else [],
            [(o, written(x)) for (o, to), x in parts.items() if o != to == rank],
            written(*made[rank]),
            collects,
            [part[1:] for part in sums.get((rank, rank), ())],
            returns,
            any(x.writer != a != to for (a, to), each in sums.items() for x in each),
            any(owner not in node and writer != r for (owner, writer), r in keys),
            gives=by_phase({r: (rank, r) for r in node if r != rank}),
            takes=by_phase({r: (r, rank) for r in node}),
        )

    def _laid_out(
        self,
        held: Mapping[tuple[int, int], np.ndarray],
        terms: Mapping[int, Sequence[tuple[int, int, np.ndarray]]],
    ) -> tuple[list[int], dict[tuple[int, int], _Part], dict[int, list[_Part]]]:
        """The stretches' bounds, and the parts for ``held`` and ``terms``."""
        bounds, parts, made = [0], {}, {}

        def placed(writer: int, rows: np.ndarray) -> _Part:
            bounds[-1] += len(rows)
            return _Part(writer, slice(bounds[-1] - len(rows), bounds[-1]), rows)

        for writer in self.node:
            bounds.append(bounds[-1])
            if (writer, writer) in held:
                parts[writer, writer] = placed(writer, held[writer, writer])
            made[writer] = [placed(writer, rows) for *_, rows in terms[writer]]
            for key, rows in held.items():
                if key[0] != key[1] == writer:
                    parts[key] = placed(writer, rows)
        return bounds, parts, made
