"""`Communicator`: one rank's channels and window, and the order of its collectives.

A rank talks only to the ranks that it exchanges rows with, so no single message shows
that all ranks are at the same collective. Instead each rank keeps a *history* of its
collectives, and every message and barrier carries a hash of it. A rank never uses data
that came with a different hash. A rank that waits for long sends its history to the
scheduler, which compares the histories and names the first difference.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import blake2b
from typing import Any, NoReturn, Protocol

import numpy as np

from dask_distspmm.comm.transport import Channel, Mismatch
from dask_distspmm.comm.window import Window
from dask_distspmm.kernels.backends import backend

#: Seconds for which a rank polls its channels before it sleeps, and the longest sleep.
_SPIN, _POLL = 0.002, 0.1
#: A socket is sure to buffer this much. A larger transfer gets a thread to drive it.
_BUFFERED_BYTES = 128 << 10
#: After this many collectives the ranks check that they agree, and drop their histories.
_LONGEST_HISTORY = 1 << 16
_offer_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Host(Protocol):
    """The task in which a rank runs."""

    def check(self) -> None:
        """Raise if the loop is over."""

    def open(self, peers: Sequence[int]) -> dict[int, Channel]:
        """New channels. Each peer asks for its end in the same collective."""

    def fail(self, peer: int, error: Exception) -> NoReturn:
        """Handle a `Mismatch`, or an `OSError` on the channel to a peer."""


@functools.lru_cache(1024)
def _tag(what: str) -> int:
    return int.from_bytes(blake2b(what.encode(), digest_size=7).digest())


class Communicator:
    """One rank's end of the collectives. If a loop ends cleanly, the next can reuse it."""

    def __init__(
        self,
        rank: int = 0,
        groups: Sequence[range] = (range(1),),
        window: Window | None = None,
        name: str = "",
        outboxes: Any = None,
    ) -> None:
        """``groups`` has all ranks, in order. Those of one group share a window.

        On GPUs they also have `cuda_ipc.Outboxes`.
        """
        self.rank, self.window, self.name, self.outboxes = rank, window, name, outboxes
        self.group = next(group for group in groups if rank in group)
        self.count, self.rounds = groups[-1].stop, _rounds(rank, groups)
        self.leads = len(groups) > 1 and any(rank == group[0] for group in groups)
        self.channels: dict[int, Channel] = {}
        self.helper = ThreadPoolExecutor(1, "distspmm-channels")
        self.turn = self.digest = 0
        self.serve(None)

    def serve(self, host: Host | None) -> None:
        """Attach to the task of a new loop, or with None detach from the last."""
        self.host, self.check = host, host.check if host else _nothing
        #: The number of the first collective not yet agreed by all, and the names from
        #: there.
        self.history: tuple[int, list[str]] = (self.turn, [])
        #: The channels with unfinished transfers, by peer, and the thread that drives
        #: them.
        self.busy: dict[int, Channel] = {}
        self.moving: Future[None] | None = None
        #: Sends and receives that wait for the GPU's stream; None if no wait is due.
        self.held: list[tuple[bool, int, Any]] | None = None
        #: Device arrays whose channel receives only to the host, each with its host
        #: buffer.
        self.uploads: list[tuple[Any, np.ndarray]] = []
        #: For reports: bytes of rows by receiver, and the bytes in a row by `Hop`.
        self.sent: Counter[int] = Counter()
        self.hops: Counter[Any] = Counter()
        #: Also for reports: the bytes, by receiver, sent outside of hops.
        self.spread: Counter[int] = Counter()

    @property
    def nbytes(self) -> int:
        """The bytes of the shared buffers that it keeps."""
        window, outboxes = self.window, self.outboxes
        return (window.halves.nbytes if window else 0) + (
            outboxes.nbytes if outboxes else 0
        )

    def close(self) -> None:
        for channel in self.channels.values():
            channel.close()
        self.window = self.outboxes = self.held = None
        self.uploads = []
        self.host, self.check = None, _nothing

    def enter(self, what: str) -> None:
        """Begin a collective. ``what`` ends a sentence that begins with "rank 3"."""
        self.check()
        if len(self.history[1]) == _LONGEST_HISTORY:
            self.history[1].append("checks that all ranks agree")
            self.turn += 1
            self.allgather("", np.zeros(0, "u1"))
        if what and self.count > 1:
            self.history[1].append(what)
            self.turn += 1
            self.digest = (self.digest * 1_000_003 + _tag(what)) % (2**61 - 1)
            self.header = self.digest.to_bytes(8)

    def connect(self, peers: Iterable[int]) -> None:
        if new := sorted(set(peers) - self.channels.keys()):
            assert self.host
            self.channels |= (opened := self.host.open(new))
            self.busy |= opened
            self.wait()

    def send(self, peer: int, array: Any) -> None:
        """Queue a send. The array must not change until `wait` returns."""
        if isinstance(array, np.ndarray):
            self._channel(peer).send(self.header, array)
        else:
            self.hold().append((True, peer, array))

    def receive(self, peer: int, array: Any) -> None:
        """Queue a receive. The array is filled once `wait` returns."""
        if isinstance(array, np.ndarray):
            self._channel(peer).receive(self.header, array)
        else:
            self.hold().append((False, peer, array))

    def _channel(self, peer: int) -> Channel:
        channel = self.busy[peer] = self.channels[peer]
        return channel

    def hold(self) -> list[tuple[bool, int, Any]]:
        """Have the next `start`, `wait` or `meet` first wait for the current stream.

        Channels and other processes can't wait on a CUDA stream, so one synchronization
        covers all transfers. Returns the list in which they wait.
        """
        self.held = self.held or []
        return self.held

    def _release(self) -> None:
        held, self.held, kernels = self.held or [], None, backend(True)
        posts = []
        for sends, peer, array in held:
            if not self.channels[peer].takes_device_arrays:
                if sends:
                    array = kernels.start_download(array)
                else:
                    self.uploads.append((array, np.empty(array.shape, array.dtype)))
                    array = self.uploads[-1][1]
            channel = self._channel(peer)
            posts.append((channel.send if sends else channel.receive, array))
        kernels.synchronize()
        for post, array in posts:
            post(self.header, array)

    def start(self, size: int = 0) -> None:
        """Start the queued sends. If ``size`` bytes are many, a thread carries them on."""
        if self.held is not None:
            self._release()
        for peer, channel in self.busy.items():
            try:
                channel.write()
            except OSError as error:
                self.fail(peer, error)
        if size > _BUFFERED_BYTES:
            self.moving = self.helper.submit(self._move, True, 0)

    def wait(self, for_sends: bool = True) -> bool:
        """Finish the queued transfers. Returns whether uploads to the GPU were launched."""
        if self.held is not None:
            self._release()
        if moving := self.moving:
            self.moving = None
            moving.result()
        if self.busy:
            self._move(for_sends, _SPIN)
        uploads, self.uploads = self.uploads, []
        for array, host in uploads:
            array.set(host)
        return bool(uploads)

    def _move(self, for_sends: bool, spin: float) -> None:
        busy, awake = self.busy, time.perf_counter() + spin
        while True:
            for peer, channel in list(busy.items()):
                try:
                    channel.write()
                    channel.read()
                except (OSError, Mismatch) as error:
                    self.fail(peer, error)
                if not (channel.incoming or channel.outgoing):
                    del busy[peer]
            if not (busy if for_sends else any(x.incoming for x in busy.values())):
                return
            if time.perf_counter() < awake:
                _offer_core()
            else:
                self.check()
                channels = list(busy.values())
                channels[0].sleep(channels, _POLL)

    def fail(self, peer: int, error: Exception) -> NoReturn:
        assert self.host
        self.host.fail(peer, error)

    def meet(self) -> None:
        """Wait at the barrier of this rank's window."""
        assert self.window
        if self.held is not None:
            self._release()
        try:
            self.window.meet(self.digest, self.check)
        except Mismatch as error:
            self.fail(self.rank, error)

    def shared(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """This collective's array in shared memory. All members must ask for the same."""
        window, size = self.window, math.prod(shape) * dtype.itemsize
        assert window
        if size > window.halves.shape[1]:
            try:
                window.enlarge(size, self.digest, self.check)
            except (OSError, Mismatch) as error:
                self.fail(self.rank, error)
        return np.ndarray(shape, dtype, window.halves[self.turn & 1])

    def allgather(self, what: str, value: np.ndarray) -> np.ndarray:
        """A collective: stack all ranks' values. The next collective may overwrite them."""
        self.enter(what)
        shape = (self.count, *value.shape)
        table = (self.shared if self.window else np.empty)(shape, value.dtype)
        table[self.rank] = value
        if self.window:
            self.meet()
        for receiver, sent, sender, wanted in self.rounds if self.leads else ():
            self.connect([receiver, sender])
            self.send(receiver, table[sent])
            self.receive(
                sender, rows := np.empty((len(wanted), *shape[1:]), value.dtype)
            )
            self.wait()
            table[wanted] = rows
        if self.window and self.rounds:
            self.meet()
        self.history = (self.turn, [])
        return table


def _rounds(
    rank: int, groups: Sequence[range]
) -> list[tuple[int, np.ndarray, int, np.ndarray]]:
    """The rounds of `allgather` for a group's first rank.

    Each is ``(receiver, rows sent, sender, rows received)``.

    In each round a group passes all that it has to the one twice as far on as before. So
    after about log2(groups) rounds every group has everything (Bruck's algorithm).
    """
    count, rounds = len(groups), []
    own = next(n for n, group in enumerate(groups) if rank in group)

    def rows(last: int, many: int) -> np.ndarray:
        return np.concatenate([groups[(last - n) % count] for n in range(many)])

    for distance in (1 << n for n in range((count - 1).bit_length())):
        many, before = min(distance, count - distance), (own - distance) % count
        receiver, sender = groups[(own + distance) % count][0], groups[before][0]
        rounds.append((receiver, rows(own, many), sender, rows(before, many)))
    return rounds


def _nothing() -> None:
    pass
