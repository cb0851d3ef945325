"""`Exchange`: carry out a `Hop`, for rows of one shape and type.

Between `Exchange.begin` and `Exchange.end` rows travel, and the rank is free to multiply.
On a GPU the host only launches that product, so it is `end` that moves the rows, on a
second stream. That is the paper's two-stage pipeline::

    current stream  pack ─┬─ multiply own rows ──────────────────────┬─ multiply the others
    host             wait ┴ send ─ barrier ─┬─ receive ─ barrier ─┐  │
    second stream                           └ pull the node's rows┴ pull what has arrived
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.buffers import InCopies, InOutboxes, InWindow, NodeBuffer
from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import backend
from dask_distspmm.plan.hop import EARLY, LATE, Hop

_HALF = np.dtype("u2")


class Exchange:
    """One rank's side of a hop. Each hop calls `begin`, `end` and `add_sums`."""

    def __init__(
        self,
        comm: Communicator,
        hop: Hop,
        what: str,
        row: tuple[int, ...],
        dtype: np.dtype[Any],
        on_device: bool,
        narrow: bool,
        spare: int,
    ) -> None:
        """``narrow`` is as in `LocalMatrix`, and ``spare`` as in the kernels' ``empty``."""
        self.comm, self.hop, self.what, self.spare = comm, hop, what, spare
        self.dtype, self.on_device, self.kernels = dtype, on_device, backend(on_device)
        self.narrow = narrow and dtype == np.float32
        self.row_bytes = math.prod(row) * dtype.itemsize
        self.empty = functools.partial(_empty, self.kernels, row, dtype, spare)
        self.about = (comm, hop, row, dtype, self.kernels, self.empty)
        kind = (InOutboxes if on_device else InWindow) if comm.window else InCopies
        self.buffer: NodeBuffer = kind(*self.about)
        self.peers = {*hop.rows_sent(), *dict(hop.arrivals), *dict(hop.returns)}
        arriving = sum(place.stop - place.start for _, place in hop.arrivals)
        arriving += sum(len(rows) for _, rows in hop.returns)
        self.travelling_rows = arriving + hop.rows_sent().total()

        def numbered(pairs: Sequence[tuple[Any, np.ndarray]]) -> list[tuple[Any, Any]]:
            return [(x, self.kernels.row_numbers(rows)) for x, rows in pairs]

        self.packs, self.returns, (self.shared,) = map(
            numbered, (hop.packs, hop.returns, [hop.shared])
        )
        self.adds = self.kernels.Terms(hop.adds)
        self.collects = [self.kernels.Terms(terms) for *_, terms in hop.collects]
        #: During a hop: this rank's stretch of the buffer, and what other nodes send it.
        self.own: Any = None
        self.arrivals: list[Any] = []
        self.sums: list[Any] = []

    def begin(self, X: Any, make_terms: Callable[[Any], None] | None = None) -> None:
        """Start sending rows of X, and the partial rows that ``make_terms(out)`` writes."""
        comm, hop, kernels = self.comm, self.hop, self.kernels
        comm.enter(self.what)
        if self.peers:
            comm.connect(self.peers)
            self.peers = set()
        if (own := self.buffer.open()) is None:
            self.buffer = InCopies(*self.about)
            own = self.buffer.open()
        self.own = own
        comm.hops[hop, self.narrow, self.buffer.is_mapped] += self.row_bytes
        for peer, rows in self.packs:
            kernels.take_rows(X, rows, message := self.empty(len(rows)))
            self._send(peer, message)
            if not self.on_device:
                comm.start()
        place, rows = self.shared
        if len(rows):
            kernels.take_rows(X, rows, own[place])
        if make_terms and hop.terms.stop > hop.terms.start:
            make_terms(own[hop.terms])
        self.buffer.offer(EARLY)
        if self.travelling_rows:
            self._allocate_arrivals()
        if self.on_device:
            self.packed = kernels.mark()
        else:
            self._send_sums()

    def end(self) -> Any:
        """Wait for the rows. Returns the buffer, valid until the next collective."""
        if self.on_device:
            with self.kernels.aside(self.packed):
                self._send_sums()
                self._finish_transfers()
        else:
            self._finish_transfers()
        return self.buffer.rows

    def add_sums(self, out: Any) -> None:
        """After `end`: add others' partial rows to the result, always in the same order."""
        self.adds.add(out, self.buffer.rows)
        for _, rows in self.returns:
            self.kernels.add_rows(out, rows, self._widened(self.sums.pop(0)))
        self.own, self.arrivals = None, []
        self.buffer.close()

    def _allocate_arrivals(self) -> None:
        """Choose where other nodes' rows arrive: the buffer, unless bfloat16."""
        wire = _HALF if self.narrow else self.dtype
        self.arrivals = [self.own[place] for _, place in self.hop.arrivals]
        if self.narrow:
            self.arrivals = [self.empty(len(x), wire) for x in self.arrivals]
        self.sums = [self.empty(len(rows), wire) for _, rows in self.returns]

    def _send_sums(self) -> None:
        """Send the node's partial sums to other nodes, and post the receives."""
        comm, buffer = self.comm, self.buffer
        # `InCopies.collect` waits for every posted receive, and other nodes send their
        # sums only after their own collect. So there the receives must be posted
        # afterwards.
        asks_first = buffer.is_mapped
        if asks_first and self.travelling_rows:
            self._post_receives()
        if self.hop.meets_early:
            comm.start()
            buffer.collect(EARLY)
        for n, (peer, *_) in enumerate(self.hop.collects):
            self._send(peer, self._sum(n))
        if not asks_first:
            self._post_receives()
        if self.travelling_rows or not buffer.is_mapped:
            comm.start(self.travelling_rows * self.row_bytes)

    def _post_receives(self) -> None:
        senders = (peer for peer, _ in (*self.hop.arrivals, *self.returns))
        for peer, message in zip(senders, self.arrivals + self.sums, strict=True):
            self.comm.receive(peer, message)

    def _sum(self, n: int) -> Any:
        """The sum to send for ``hop.collects[n]``."""
        _, count, terms = self.hop.collects[n]
        if not self.hop.meets_early:  # so the sum's only term is this rank's own
            (place, _), top = terms[0], self.hop.own.start
            return self.own[place.start - top : place.stop - top]
        if len(terms) == 1:
            return self.buffer.rows[terms[0][0]]
        (total := self.empty(count)).fill(0)
        self.collects[n].add(total, self.buffer.rows)
        return total

    def _finish_transfers(self) -> None:
        comm, buffer = self.comm, self.buffer
        buffer.prefetch()
        if self.travelling_rows:
            has_uploaded = comm.wait()
            if self.narrow:
                for (_, place), halves in zip(
                    self.hop.arrivals, self.arrivals, strict=True
                ):
                    self.own[place] = self._widened(halves)
            if (
                self.on_device
                and self.hop.gives[LATE]
                and (has_uploaded or self.narrow)
            ):
                comm.hold()
        buffer.offer(LATE)
        buffer.collect(LATE)

    def _send(self, peer: int, rows: Any) -> None:
        message = self.kernels.narrow(rows, self.spare) if self.narrow else rows
        self.comm.sent[peer] += message.nbytes
        self.comm.send(peer, message)

    def _widened(self, rows: Any) -> Any:
        return self.kernels.widen(rows, self.spare) if self.narrow else rows


def _empty(
    kernels: Any,
    row: tuple[int, ...],
    dtype: Any,
    spare: int,
    count: int,
    wire: Any = None,
) -> Any:
    return kernels.empty((count, *row), wire or dtype, spare)


def traffic(comm: Communicator) -> tuple[Counter[int], Counter[int]]:
    """The bytes that this rank has passed to each other rank: planned, and measured.

    Mapped memory has no sends to measure, so there the planned bytes count for both.
    """
    planned = Counter(dict(comm.spread))
    measured = planned + Counter(dict(comm.sent))
    for (hop, narrow, is_mapped), size in dict(comm.hops).items():
        given = {rank: rows * size for rank, rows in hop.rows_given().items()}
        planned.update(given)
        planned.update(
            {r: n * size // (1 + narrow) for r, n in hop.rows_sent().items()}
        )
        measured.update(given if is_mapped else {})
    return planned, measured
