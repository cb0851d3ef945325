"""The ranks of a loop, and the one collective that all others are made of.

Ranks that share memory are a *node*, and have one *buffer*. In an exchange each rank has
some rows for each node, and every buffer ends up with its rows from all ranks, in their
order. Rows for the rank's own node are written straight to the buffer. Those for another
go to one rank there, its counterpart, which puts them in the buffer for its neighbours. So
as in `pipeline`, a row crosses the slow link once for each node::

    node 0: buffer [0 1 2 3]          node 1: buffer [0 1 2 3]
    rank 0 ══════════════════════════ rank 2
    rank 1 ══════════════════════════ rank 3

Every rank hears from every node in each exchange, so none can get ahead, or be at another
collective unnoticed. Where no memory is shared, as on GPUs, each rank is a node.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from dask_distspmm.comm.window import Disagreement, Window, founded
from dask_distspmm.kernels import shared_memory
from dask_distspmm.kernels.backends import backend
from dask_distspmm.runtime.records import EXCHANGING, MULTIPLYING
from dask_distspmm.runtime.resources import is_on, spare_bytes
from dask_distspmm.runtime.spmd.mailboxes import Mailbox
from dask_distspmm.runtime.spmd.stopwatch import NO_ROWS, Stopwatch

#: Writes this rank's rows for the node of that number to the array.
Fill = Callable[[int, Any], None]


class Collective:
    """One kind of exchange, which may be repeated."""

    def __init__(
        self,
        name: str,
        sending: Sequence[int],
        arriving: Iterable[int],
        row: tuple[int, ...],
        dtype: np.dtype[Any],
        on_device: bool = False,
        way: int = NO_ROWS,
    ) -> None:
        """It is ``sending`` rows to each node, and has rows ``arriving`` from each rank."""
        self.what, self.sending, self.row, self.dtype = name, sending, row, dtype
        self.tag = int.from_bytes(blake2b(name.encode(), digest_size=7).digest())
        self.tops = list(itertools.accumulate(arriving, initial=0))
        self.way, self.row_bytes = way, math.prod(row) * dtype.itemsize
        self.nbytes = self.tops[-1] * self.row_bytes
        self.kernels = backend(on_device)

    def empty(self, rows: int) -> Any:
        return self.kernels.empty((rows, *self.row), self.dtype, spare_bytes())


class Ranks:
    def __init__(
        self,
        mailbox: Mailbox | None = None,
        peers: Sequence[tuple[str, str]] = (),
        nodes: Sequence[Sequence[int]] = ((0,),),
        memory: np.ndarray | None = None,
    ) -> None:
        """With no arguments, there is one rank and no cluster."""
        self.mailbox, self.peers, self.nodes = mailbox, peers, nodes
        self.rank, self.count = mailbox.rank if mailbox else 0, sum(map(len, nodes))
        self.node_of = np.empty(self.count, "i8")
        for node, members in enumerate(nodes):
            self.node_of[list(members)] = node
        self.node = int(self.node_of[self.rank])
        own = nodes[self.node]
        self.window = None
        if mailbox and memory is not None:
            self.window = Window(memory, own.index(self.rank), len(own), mailbox.check)
        self.counterparts = [
            (node, members[self.rank % len(members)])
            for node, members in enumerate(nodes)
            if node != self.node
        ]
        self.senders = [
            rank
            for rank in range(self.count)
            if self.node_of[rank] != self.node and own[rank % len(own)] == self.rank
        ]
        self.turn, self.failure = 0, ""
        self.watch = mailbox.watch if mailbox else Stopwatch()
        self.buffers: dict[Collective, list[tuple[np.ndarray, np.ndarray]]] = {}

    @classmethod
    def gathered(cls, mailbox: Mailbox, node: int | None) -> Ranks:
        """Those of an attempt. They share memory only within ``node``, if it is given."""
        ranks, segment, loan, memory = mailbox.ranks, None, None, None
        if node is not None and ranks > 1 and is_on("shared-memory"):
            with contextlib.suppress(OSError):
                segment, loan = founded(ranks)
        place = (node, shared_memory.host()) if segment else mailbox.rank
        said = mailbox.gather(((mailbox.address, mailbox.ticket), place, loan))
        peers, places, loans = zip(*said, strict=True)
        nodes = _grouped(places)
        if len(nodes) < ranks:
            with contextlib.suppress(OSError):
                memory = loan and loans[places.index(place)].open(True)
            opened = mailbox.gather(memory is not None)
            nodes = _grouped(places[n] if opened[n] else n for n in range(ranks))
        shares = any(mailbox.rank in members and len(members) > 1 for members in nodes)
        return cls(mailbox, peers, nodes, memory if shares else None)

    def check(self) -> None:
        if self.failure:
            raise RuntimeError(self.failure)
        if self.mailbox:
            self.mailbox.check()

    def exchange(
        self, kind: Collective, fill: Fill, meanwhile: Callable[[], None] | None = None
    ) -> Any:
        """This node's buffer, which is good until the next exchange."""
        self.check()
        self.turn += 1
        watch = self.watch
        watch.row_bytes[kind.way] += kind.row_bytes
        before = watch.switch(EXCHANGING)
        for node, counterpart in self.counterparts:
            assert self.mailbox
            rows = kind.empty(kind.sending[node])
            fill(node, rows)
            kind.kernels.synchronize()
            sent = rows if rows.size else None
            self.mailbox.send(self.peers[counterpart], self.turn, kind.what, sent)
        try:
            buffer, own = self._buffer(kind)
            fill(self.node, own)
            if meanwhile:
                watch.during(MULTIPLYING, meanwhile)
            for sender in self.senders:
                assert self.mailbox
                what, rows = self.mailbox.receive((self.turn, sender))
                if what != kind.what:
                    raise self._disagreeing({self.rank: kind.what, sender: what})
                if rows is not None:
                    buffer[kind.tops[sender] : kind.tops[sender + 1]] = rows
            if self.window:
                self.window.meet(kind.what, kind.tag)
        except Disagreement as error:
            doing = dict(zip(self.nodes[self.node], error.args, strict=True))
            raise self._disagreeing(doing) from None
        watch.switch(before)
        return buffer

    def _buffer(self, kind: Collective) -> tuple[Any, Any]:
        """With this rank's part of it."""
        if (buffers := self.buffers.get(kind)) is None:
            own = slice(*kind.tops[self.rank : self.rank + 2])
            if not self.window:
                return (buffer := kind.empty(kind.tops[-1])), buffer[own]
            if kind.nbytes > self.window.halves.shape[1] or len(self.buffers) > 256:
                self.buffers.clear()
            if kind.nbytes > self.window.halves.shape[1]:
                self.window.enlarge(kind.nbytes, kind.what, kind.tag)
            shape = (kind.tops[-1], *kind.row)
            halves = (
                np.ndarray(shape, kind.dtype, half) for half in self.window.halves
            )
            buffers = self.buffers[kind] = [(half, half[own]) for half in halves]
        return buffers[self.turn & 1]

    def _disagreeing(self, doing: Mapping[int, str]) -> RuntimeError:
        firsts = {what: rank for rank, what in sorted(doing.items(), reverse=True)}
        each = sorted((rank, what) for what, rank in firsts.items())
        self.failure = (
            "the ranks disagree on the next collective: "
            + ", but ".join(f"rank {rank} {what}" for rank, what in each)
            + ". All must make the same calls in the same order, so decide when to stop "
            "by a value from A.allreduce"
        )
        return RuntimeError(self.failure)

    def to_all(
        self, what: str, row: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Collective:
        """In which every rank has one row, for every node."""
        return Collective(what, [1] * len(self.nodes), [1] * self.count, row, dtype)

    def allgather(self, kind: Collective, row: Any) -> np.ndarray:
        def fill(node: int, out: np.ndarray) -> None:
            out[0] = row

        return self.exchange(kind, fill)


def _grouped(places: Iterable[Any]) -> list[list[int]]:
    found = defaultdict(list)
    for rank, place in enumerate(places):
        found[place].append(rank)
    return list(found.values())
