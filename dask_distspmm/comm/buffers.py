"""Three implementations of the buffer that a node's ranks share in a `Hop`.

In each, a rank writes its own stretch of the buffer, *offers* it, and *collects* the rows
that it reads of the other stretches. It does so in the `EARLY` phase, and again in the
`LATE` one, after rows have arrived from other nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.plan.hop import EARLY, LATE, Hop


class NodeBuffer:
    """The interface that `Exchange` uses."""

    #: Whether ranks read each other's memory directly, without messages.
    is_mapped = True

    def __init__(
        self,
        comm: Communicator,
        hop: Hop,
        row: tuple[int, ...],
        dtype: np.dtype[Any],
        kernels: Any,
        empty: Callable[[int], Any],
    ) -> None:
        """``empty(n)`` allocates an array of n rows."""
        self.comm, self.hop, self.row, self.dtype = comm, hop, row, dtype
        self.kernels, self.empty = kernels, empty
        #: The buffer as this rank reads it, between `open` and `close`.
        self.rows: Any = None

    def open(self) -> Any:
        """Return this rank's stretch to write; None if this kind of buffer has failed."""
        raise NotImplementedError

    def offer(self, phase: int) -> None:
        """Announce that this rank has written a phase's rows, or launched their kernels."""

    def collect(self, phase: int) -> None:
        """Make the offered rows readable. Collecting `LATE` alone covers both phases."""
        raise NotImplementedError

    def prefetch(self) -> None:
        """Start collecting `EARLY`, if that can overlap the transfers between nodes."""

    def close(self) -> None:
        self.rows = None


class InWindow(NodeBuffer):
    """On CPUs: the buffer lies in the node's shared memory."""

    def open(self) -> Any:
        self.rows = self.comm.shared((self.hop.height, *self.row), self.dtype)
        return self.rows[self.hop.own]

    def collect(self, phase: int) -> None:
        self.comm.meet()


class InOutboxes(NodeBuffer):
    """On GPUs: each stretch lies in its writer's outbox, from which a kernel pulls rows.

    The product then reads the rows from its own device's memory, through its cache.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        hop = self.hop
        self.row_bytes = int(np.prod(self.row)) * self.dtype.itemsize
        spans = itertools.pairwise(hop.bounds)
        self.sizes = [(stop - start) * self.row_bytes for start, stop in spans]
        self.pulls = [*map(self.kernels.row_numbers, hop.pulls)]

    def open(self) -> Any:
        comm, hop, outboxes = self.comm, self.hop, self.comm.outboxes
        if not outboxes.fit(comm, self.sizes):
            return None
        if (halves := outboxes.views.get(self)) is None:
            halves = outboxes.views[self] = [self._half(side) for side in range(2)]
        outboxes.hops += 1
        own, self.sources = halves[outboxes.hops & 1]
        self.rows, self.phases = self.empty(hop.height), 0
        return own

    def _half(self, side: int) -> tuple[Any, Any]:
        """This rank's stretch in one half of its outbox, and all ranks' as `Sources`."""
        hop, outboxes, window = self.hop, self.comm.outboxes, self.comm.window
        assert window
        shape = (hop.own.stop - hop.own.start, *self.row)
        where = (hop.bounds[:-1], outboxes.addresses(side), self.row_bytes)
        own = outboxes.half(side, window.member, shape, self.dtype)
        return own, self.kernels.Sources.of(*where)

    def offer(self, phase: int) -> None:
        if phase == EARLY:
            self.comm.hold()

    def prefetch(self) -> None:
        if not self.phases:
            self.collect(EARLY)

    def collect(self, phase: int) -> None:
        if phase == EARLY or self.hop.meets_late:
            self.comm.meet()
        if len(self.hop.pulls[phase]):
            self.sources.pull(self.pulls[phase], self.rows)
        self.phases = phase + 1


class InCopies(NodeBuffer):
    """Where no memory is shared: each rank has a copy, and is sent what it reads."""

    is_mapped = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        hop, rank = self.hop, self.comm.rank
        self.gives, self.takes = (
            [
                {r: self.kernels.row_numbers(x) for r, x in each.items() if r != rank}
                for each in by_phase
            ]
            for by_phase in (hop.gives, hop.takes)
        )
        self.peers = set().union(*self.gives, *self.takes)

    def open(self) -> Any:
        if self.peers:
            self.comm.connect(self.peers)
            self.peers = set()
        #: The messages received, each with its rows. ``unpacked`` of them are in the
        #: buffer.
        self.messages: list[tuple[Any, Any]] = []
        self.rows, self.unpacked = self.empty(self.hop.height), 0
        return self.rows[self.hop.own]

    def offer(self, phase: int) -> None:
        comm = self.comm
        for peer, rows in self.gives[phase].items():
            self.kernels.take_rows(self.rows, rows, message := self.empty(len(rows)))
            comm.sent[peer] += message.nbytes
            comm.send(peer, message)
        for peer, rows in self.takes[phase].items():
            self.messages.append((rows, message := self.empty(len(rows))))
            comm.receive(peer, message)

    def collect(self, phase: int) -> None:
        self.comm.wait(for_sends=phase == LATE)
        for rows, message in self.messages[self.unpacked :]:
            self.rows[rows] = message
        self.unpacked = len(self.messages)
        # A window needs a barrier in every collective, since its halves alternate.
        if phase == LATE and self.comm.window:
            self.comm.meet()

    def close(self) -> None:
        self.rows, self.messages = None, []
