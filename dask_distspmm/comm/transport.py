"""Channels: connections between two ranks, which Dask makes and which then stay open.

Both ends know the size and order of all messages. So a message is just eight bytes that
identify its collective, and then the array's bytes, and nothing is acknowledged. Over TCP
and TLS the rank's own thread writes to the socket. Any other comm is written to on the
worker's event loop. Over UCX only the comm's endpoint is used, which sends device arrays
directly: Dask's comm would synchronize the whole device before each message.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import selectors
import socket
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import numpy as np
from distributed.comm import Comm, CommClosedError, connect
from distributed.comm.tcp import TCP
from distributed.protocol import to_serialize

from dask_distspmm.compat.sockets import take_socket

#: Up to so many bytes, copying an array behind its header beats a second system call.
_JOINED_BYTES = 32 << 10
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HELLO, _NOTHING = b"distspmm", np.zeros(0, "u1")
#: How often a handler checks whether the connection that it gave away has closed.
_POLL_SECONDS = 0.5


class Mismatch(Exception):
    """A message belongs to another collective than the one that its receiver is at."""


class SocketChannel:
    """A non-blocking socket. `send` and `receive` queue; `write` and `read` move."""

    takes_device_arrays = False

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.close = connection, weakref.finalize(self, connection.close)
        #: The bytes left to write; and the buffers left to fill, each with a check to run
        #: then.
        self.outgoing: deque[memoryview] = deque()
        self.incoming: deque[tuple[memoryview, Callable[[], None] | None]] = deque()

    def send(self, header: bytes, array: Any) -> None:
        """Queue a C-ordered array, which must not change until ``outgoing`` is empty."""
        if array.nbytes <= _JOINED_BYTES:
            self.outgoing.append(memoryview(header + array.tobytes()))
        else:
            self.outgoing += (memoryview(header), _bytes_of(array))

    def receive(self, header: bytes, array: Any) -> None:
        """Queue a C-ordered array to fill. It is full once ``incoming`` is empty."""
        found = bytearray(len(header))

        def check() -> None:
            if found != header:
                raise Mismatch

        self.incoming.append((memoryview(found), check))
        if array.size:
            self.incoming.append((_bytes_of(array), None))

    def write(self) -> None:
        """Write as much as the socket takes without blocking."""
        outgoing = self.outgoing
        try:
            while outgoing:
                if (count := self.socket.send(outgoing[0])) < len(outgoing[0]):
                    outgoing[0] = outgoing[0][count:]
                else:
                    outgoing.popleft()
        except _WOULD_BLOCK:
            return

    def read(self) -> None:
        """Read as much as the socket has without blocking."""
        incoming = self.incoming
        try:
            while incoming:
                view, then = incoming[0]
                if not (count := self.socket.recv_into(view)):
                    raise ConnectionResetError("the connection has been closed")
                if count < len(view):
                    incoming[0] = (view[count:], then)
                else:
                    incoming.popleft()
                    if then:
                        then()
        except _WOULD_BLOCK:
            return

    @staticmethod
    def sleep(channels: Sequence[Any], seconds: float) -> None:
        """Block until one of the channels can read or write, for at most ``seconds``."""
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            for each in channels:
                events = selectors.EVENT_READ * bool(each.incoming)
                events |= selectors.EVENT_WRITE * bool(each.outgoing)
                selector.register(each.socket, events)
            selector.select(seconds)


def _flat(array: Any) -> Any:
    return array.reshape(-1).view("u1")


def _bytes_of(array: np.ndarray) -> memoryview:
    return _flat(array).data


class CommChannel:
    """Like `SocketChannel`, for a comm without a socket. Create it on the event loop."""

    takes_device_arrays = False

    def __init__(self, comm: Comm) -> None:
        self.comm, self.loop = comm, asyncio.get_running_loop()
        self.close = weakref.finalize(self, _abort, self.loop, comm)
        #: Asyncio's locks are fair, so messages keep their order.
        self.writing, self.reading = asyncio.Lock(), asyncio.Lock()
        self.outgoing: deque[Future[Any]] = deque()
        self.incoming: deque[Future[Any]] = deque()

    def _start(self, lock: asyncio.Lock, call: Any, *args: Any) -> Future[Any]:
        async def in_turn() -> Any:
            async with lock:
                return await call(*args)

        return asyncio.run_coroutine_threadsafe(in_turn(), self.loop)

    def send(self, header: bytes, array: Any) -> None:
        self.outgoing.append(self._start(self.writing, self._write, header, array))

    def receive(self, header: bytes, array: Any) -> None:
        self.incoming.append(self._start(self.reading, self._read, header, array))

    async def _write(self, header: bytes, array: Any) -> None:
        is_small = array.nbytes <= _JOINED_BYTES
        await self.comm.write(
            [header, array.tobytes() if is_small else to_serialize(array)]
        )

    async def _read(self, header: bytes, array: Any) -> None:
        found, values = await self.comm.read()
        if found != header:
            raise Mismatch
        if isinstance(values, bytes):
            values = np.frombuffer(values, array.dtype).reshape(array.shape)
        array[...] = values

    def write(self) -> None:
        while self.outgoing and self.outgoing[0].done():
            self.outgoing.popleft().result()

    def read(self) -> None:
        while self.incoming and self.incoming[0].done():
            self.incoming.popleft().result()

    @staticmethod
    def sleep(channels: Sequence[Any], seconds: float) -> None:
        firsts = [
            x[0] for each in channels for x in (each.incoming, each.outgoing) if x
        ]
        wait(firsts, seconds, FIRST_COMPLETED)


class UcxChannel(CommChannel):
    """A channel over UCX, which sends and receives arrays in place, even on a GPU."""

    takes_device_arrays = True
    #: Set by a `Mismatch`, after which a receive would take that message's array for a
    #: header.
    is_out_of_sync = False

    async def _write(self, header: bytes, array: Any) -> None:
        await self._call("send", header)
        if array.size:
            await self._call("send", _flat(array))

    async def _read(self, header: bytes, array: Any) -> None:
        if not self.is_out_of_sync:
            await self._call("recv", found := bytearray(len(header)))
            self.is_out_of_sync = found != header
        if self.is_out_of_sync:
            raise Mismatch
        if array.size:
            await self._call("recv", _flat(array))

    async def _call(self, method: str, buffer: Any) -> None:
        try:
            await getattr(self.comm.ep, method)(buffer)  # type: ignore[attr-defined]
        except importlib.import_module("ucxx").exceptions.UCXError as error:
            raise CommClosedError(f"UCX has failed: {error}") from None


def _abort(loop: asyncio.AbstractEventLoop, comm: Comm) -> None:
    with contextlib.suppress(RuntimeError):  # its worker has closed
        loop.call_soon_threadsafe(comm.abort)


Channel = SocketChannel | CommChannel


async def dial(address: str, security: Any, **request: Any) -> Channel:
    """Open a channel to a worker, whose handler for ``request`` must call `accept`.

    The caller must read the queued greeting before it sends anything.
    """
    comm, channel = await connect(address, **security), None
    try:
        if address.startswith("inproc"):
            own, request["connection"] = socket.socketpair()
            channel = SocketChannel(own)
        await comm.write({**request, "reply": False})
    except BaseException:
        comm.abort()
        raise
    if channel:
        await comm.close()
    found = channel or _channel_of(comm)
    found.receive(_HELLO, _NOTHING.copy())
    return found


def accept(
    comm: Comm, connection: socket.socket | None
) -> tuple[Channel, Coroutine[Any, Any, None]]:
    """Make a channel of an incoming comm.

    Also returns a coroutine that the handler must await, or Dask's server would go on
    reading from the comm.
    """

    async def lent() -> None:
        while not (connection or comm.closed()):
            await asyncio.sleep(_POLL_SECONDS)

    channel = SocketChannel(connection) if connection else _channel_of(comm)
    channel.send(_HELLO, _NOTHING)
    channel.write()
    return channel, lent()


def _channel_of(comm: Comm) -> Channel:
    if isinstance(comm, TCP):
        return SocketChannel(take_socket(comm))
    return (UcxChannel if comm.peer_address.startswith("ucx") else CommChannel)(comm)
