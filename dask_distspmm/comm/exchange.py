"""`Exchange`: carry out a `Hop`, for rows of one shape and type.

Between `Exchange.begin` and `Exchange.end` rows travel, and the rank is free to multiply.
A node's ranks have their buffer in a `Window`. If they can't share memory, as on GPUs,
each has a copy, and sends the others those of its rows there that they read.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import backend
from dask_distspmm.plan.hop import EARLY, LATE, Hop


class Exchange:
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
        """``narrow`` is as in `LocalMatrix`, and ``spare`` as in `empty`."""
        self.comm, self.hop, self.what, self.spare = comm, hop, what, spare
        self.row, self.dtype, self.kernels = row, dtype, backend(on_device)
        self.narrow = narrow and dtype == np.float32
        self.row_bytes = math.prod(row) * dtype.itemsize
        self.peers = {*hop.rows_sent(), *dict(hop.arrivals), *dict(hop.returns)}
        if not comm.window:
            self.peers.update(*hop.gives, *hop.takes)
        arriving = sum(place.stop - place.start for _, place in hop.arrivals)
        arriving += sum(len(rows) for _, rows in hop.returns)
        self.travelling_rows = arriving + hop.rows_sent().total()
        self.sums: list[Any] = []
        #: `Hop.takes`, as indices of the buffer's kind.
        index = self.kernels.to_device if on_device else np.asarray
        self.takes = [{r: index(x) for r, x in each.items()} for each in hop.takes]
        #: Messages that are yet to be put in the buffer, each with its rows there.
        self.unpacked: list[tuple[Any, Any]] = []

    def _empty(self, rows: int, narrow: bool = False) -> Any:
        dtype = np.dtype("u2") if narrow else self.dtype
        return self.kernels.empty((rows, *self.row), dtype, self.spare)

    def begin(self, X: Any, make_terms: Callable[[Any], None] | None = None) -> None:
        """Send off rows of X, and the partial rows that ``make_terms`` writes."""
        comm, hop, kernels = self.comm, self.hop, self.kernels
        comm.enter(self.what)
        if self.peers:
            comm.connect(self.peers)
            self.peers = set()
        comm.hops[hop, self.narrow] += self.row_bytes
        for peer, rows in hop.packs:
            kernels.take_rows(X, rows, message := self._empty(len(rows)))
            self._send(peer, message, self.narrow)
            comm.start()
        shape = (hop.height, *self.row)
        buffer = (
            comm.shared(shape, self.dtype) if comm.window else self._empty(shape[0])
        )
        place, rows = hop.shared
        if len(rows):
            kernels.take_rows(X, rows, buffer[place])
        if make_terms and hop.terms.stop > hop.terms.start:
            make_terms(buffer[hop.terms])
        self.buffer = buffer
        if not comm.window:
            self._pass_on(EARLY)
            comm.start()
        if hop.meets_early:
            self._meet(for_sends=False)
        if self.travelling_rows:
            self._cross()

    def _cross(self) -> None:
        """Send the node's sums to other nodes, and ask for what comes from there."""
        comm, hop, kernels, buffer = self.comm, self.hop, self.kernels, self.buffer
        for peer, count, terms in hop.collects:
            if len(terms) == 1:
                total = buffer[terms[0][0]]
            else:
                (total := self._empty(count)).fill(0)
                for place, rows in terms:
                    kernels.add_rows(total, rows, buffer[place])
            self._send(peer, total, self.narrow)

        for peer, place in hop.arrivals:
            message = buffer[place]
            if self.narrow:
                self.unpacked.append(
                    (place, message := self._empty(len(message), True))
                )
            comm.receive(peer, message)
        self.sums = [self._empty(len(rows), self.narrow) for _, rows in hop.returns]
        for (peer, _), message in zip(hop.returns, self.sums, strict=True):
            comm.receive(peer, message)
        comm.start(self.travelling_rows * self.row_bytes)

    def end(self) -> Any:
        """The buffer, which is good until the next collective."""
        comm = self.comm
        if comm.busy or comm.moving:
            comm.wait()
            self._unpack()
        if not comm.window:
            self._pass_on(LATE)
        self._meet()
        return self.buffer

    def add_sums(self, out: Any) -> None:
        """After `end`: add others' partial rows to the result, always in the same order."""
        for place, rows in self.hop.adds:
            self.kernels.add_rows(out, rows, self.buffer[place])
        for _, rows in self.hop.returns:
            self.kernels.add_rows(out, rows, self._widened(self.sums.pop(0)))
        del self.buffer

    def _send(self, peer: int, rows: Any, narrow: bool = False) -> None:
        message = self.kernels.narrow(rows, self.spare) if narrow else rows
        self.comm.sent[peer] += message.nbytes
        self.comm.send(peer, message)

    def _widened(self, rows: Any) -> Any:
        return (
            rows if rows.dtype == self.dtype else self.kernels.widen(rows, self.spare)
        )

    def _pass_on(self, phase: int) -> None:
        for peer, rows in self.hop.gives[phase].items():
            self.kernels.take_rows(self.buffer, rows, message := self._empty(len(rows)))
            self._send(peer, message)
        for peer, rows in self.takes[phase].items():
            self.unpacked.append((rows, message := self._empty(len(rows))))
            self.comm.receive(peer, message)

    def _meet(self, for_sends: bool = True) -> None:
        """Wait until what the node's other ranks have written so far can be read."""
        if self.comm.window:
            self.comm.meet()
        else:
            self.comm.wait(for_sends)
            self._unpack()

    def _unpack(self) -> None:
        while self.unpacked:
            rows, message = self.unpacked.pop()
            self.buffer[rows] = self._widened(message)


def traffic(comm: Communicator) -> tuple[Counter[int], Counter[int]]:
    """The bytes that a rank has given each other so far: as planned, and as measured.

    Nothing is sent through a window, so there the rows that are read count for both.
    """
    planned = Counter(dict(comm.spread))
    measured = planned + Counter(dict(comm.sent))
    for (hop, narrow), size in dict(comm.hops).items():
        given = {rank: rows * size for rank, rows in hop.rows_given().items()}
        planned.update(given)
        planned.update(
            {r: n * size // (1 + narrow) for r, n in hop.rows_sent().items()}
        )
        measured.update(given if comm.window else {})
    return planned, measured
