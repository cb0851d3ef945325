"""`Hop`: one rank's part in a loop's product, as frozen indices read off `HaloPlan`s.

A lazy product asks for its rows each time. A loop works out once what each rank packs,
sends and adds, so that nobody has to ask. The ranks of a node have one *buffer*, with
the rows of X that any of them needs, and then the partial rows that they make::

    node 0: ranks 0 and 1                          node 1: ranks 2 and 3
    buffer  0's rows for 1   <- packed by 0
            1's rows for 0   <- packed by 1
            2's rows         <- received by 0 ════ packed by 2
            3's rows         <- received by 1 ════ packed by 3
            0's partial rows ─┬─ added by 0 ══════ added to 2's result
            1's partial rows ─┘

So a row crosses to a node once, and partial rows are added before they cross: these are
the two stages of `pipeline`. ``A.T @ Y`` takes the routes of ``A @ X`` backwards.
"""

from __future__ import annotations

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

#: A rank writes to the buffer before anything has arrived, and again after.
EARLY, LATE = range(2)
_NONE = np.zeros(0, "i8")


@dataclass(frozen=True, eq=False)
class Hop:
    """Slices are of the buffer. Arrays number this rank's own rows, unless they say so."""

    #: The buffer's rows.
    height: int
    #: The rows of X that it reads of others, numbered in all of X, and their places there.
    needed: np.ndarray
    places: np.ndarray
    #: What it packs for its own node and where, and what for each rank elsewhere.
    shared: tuple[slice, np.ndarray]
    packs: Sequence[tuple[int, np.ndarray]]
    #: Where it puts the rows that each rank elsewhere sends.
    arrivals: Sequence[tuple[int, slice]]
    #: Where it puts its partial rows.
    terms: slice
    #: For each rank elsewhere: the rows of a sum, and its terms with their places in it.
    collects: Sequence[tuple[int, int, Sequence[tuple[slice, np.ndarray]]]]
    #: What it adds to its result: from the buffer, and from each rank elsewhere.
    adds: Sequence[tuple[slice, np.ndarray]]
    returns: Sequence[tuple[int, np.ndarray]]
    #: Whether any rank of the node needs another's terms before it can send a sum.
    meets_early: bool
    #: By `EARLY` or `LATE`, then by rank of this node: the rows of the buffer that this
    #: rank writes and that one reads, and the other way round.
    gives: Sequence[Mapping[int, np.ndarray]]
    takes: Sequence[Mapping[int, np.ndarray]]

    def rows_sent(self) -> Counter[int]:
        """To each rank of another node."""
        sent = Counter({rank: len(rows) for rank, rows in self.packs})
        return sent + Counter({rank: count for rank, count, _ in self.collects})

    def rows_given(self) -> Counter[int]:
        """To each rank of this node."""
        early, late = ({r: len(rows) for r, rows in x.items()} for x in self.gives)
        return Counter(early) + Counter(late)


class Summary(NamedTuple):
    """What other ranks have to know of a `HaloPlan`."""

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
    """Those of all programs that concern one rank, or its node's buffer."""

    rank: int
    node: range
    #: By owner and receiver: the route's audience, and a rank that knows what it needs.
    routes: Mapping[tuple[int, int], tuple[tuple[int, ...] | None, int]]
    #: By sender and receiver: the ranks whose partial rows make the sum.
    sums: Mapping[tuple[int, int], Sequence[int]]

    def peers(self) -> list[int]:
        """Whose `Summary` its `Hop` is made from."""
        knowing = (rank for _, rank in self.routes.values())
        return sorted({*self.node, *knowing, *itertools.chain(*self.sums.values())})


def messages_of(programs: Iterable[Program], network: Network) -> list[Messages]:
    """For each rank. Every rank owns one tile, and a route brings it in one step."""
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


class _Stretch(NamedTuple):
    """Of the buffer: one rank's rows of X, or partial rows for one rank's result."""

    writer: int
    place: slice
    #: Numbered among those of the rank that they belong to.
    rows: np.ndarray


class Hops:
    """Works out a rank's hops. All ranks of a node come to the same buffer."""

    def __init__(
        self, messages: Messages, summaries: Mapping[int, Summary], layout: Layout
    ) -> None:
        self.messages, self.summaries, self.layout = messages, summaries, layout
        self.rank, self.node = messages.rank, messages.node
        self.packs, self.height = [], 0
        #: By owner and receiver. Rows from inside the node are their owner's to write.
        self.stretches: dict[tuple[int, int], _Stretch] = {}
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
                self.stretches[owner, receiver] = self._placed(receiver, rows)
        for owner, parts in inside.items():
            self.stretches[owner, owner] = self._placed(owner, distinct(parts))
        #: By rank of this node: the key of each stretch that it reads, and which rows.
        self.reads = {rank: self._reads(rank) for rank in self.node}

    def _placed(self, writer: int, rows: np.ndarray) -> _Stretch:
        self.height += len(rows)
        return _Stretch(writer, slice(self.height - len(rows), self.height), rows)

    def _reads(self, rank: int) -> list[tuple[tuple[int, int], np.ndarray]]:
        # With one stage each rank has its own stretch from an owner, with two the node has.
        keys = {key[0]: key for key in self.stretches}
        keys |= {key[0]: key for key in self.stretches if key[1] == rank}
        needs, bounds = self.summaries[rank].needs.get((rank,)), self.layout.columns
        found = (
            (keys[owner], needs.between(*bounds[owner : owner + 2]))
            for owner in sorted(keys.keys() - {rank})
            if needs
        )
        return [(key, rows) for key, rows in found if len(rows)]

    def product(self) -> Hop:
        """Of ``A @ X``."""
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
        """Of ``A.T @ Y``: a rank makes a partial row for each row of X that it reads."""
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
        """``terms`` has the sender, receiver and rows of each that a rank here makes."""
        rank, node = self.rank, self.node
        stretches = self.stretches if gathers else {}
        #: By reader, then by phase and writer: rows of the buffer.
        read: dict[int, Any] = {reader: defaultdict(list) for reader in node}
        places = []
        for reader in node if gathers else ():
            for key, rows in self.reads[reader]:
                writer, place, held = stretches[key]
                if rank in (reader, writer):
                    found = place.start + held.searchsorted(rows)
                    read[reader][EARLY if key[0] in node else LATE, writer].append(
                        found
                    )
                    places += [found] * (reader == rank)

        height, sums, own = self.height * gathers, defaultdict(list), slice(0, 0)
        for maker, made in terms.items():
            top = height
            for sender, receiver, rows in made:
                place = slice(height, height := height + len(rows))
                adder = receiver if receiver in node else sender
                sums[adder, receiver].append(_Stretch(maker, place, rows))
                read[adder][EARLY, maker].append(np.arange(place.start, place.stop))
            own = slice(top, height) if maker == rank else own
        collects = []
        for (adder, receiver), parts in sorted(sums.items()):
            if adder == rank != receiver:
                rows = distinct(part.rows for part in parts)
                each = [(part.place, rows.searchsorted(part.rows)) for part in parts]
                collects.append((receiver, len(rows), each))

        def passed(writer: int, reader: int, phase: int) -> np.ndarray:
            parts = read[reader].get((phase, writer), ()) if writer != reader else ()
            return np.concatenate([_NONE, *parts])

        def by_phase(gives: bool) -> list[dict[int, np.ndarray]]:
            pairs = {r: (rank, r) if gives else (r, rank) for r in node}
            found = [
                {r: passed(*pairs[r], phase) for r in node} for phase in (EARLY, LATE)
            ]
            return [{r: rows for r, rows in x.items() if len(rows)} for x in found]

        bounds = self.layout.columns
        needed = [rows + bounds[owner] for (owner, _), rows in self.reads[rank]]
        return Hop(
            height,
            np.concatenate([_NONE, *needed]),
            np.concatenate([_NONE, *places]),
            stretches.get((rank, rank), (rank, slice(0, 0), _NONE))[1:],
            self.packs if gathers else [],
            [(o, x.place) for (o, to), x in stretches.items() if o != to == rank],
            own,
            collects,
            [part[1:] for part in sums.get((rank, rank), ())],
            returns,
            any(x.writer != a != to for (a, to), each in sums.items() for x in each),
            by_phase(gives=True),
            by_phase(gives=False),
        )
