"""Take the socket out of a TCP or TLS connection that Dask has made."""

from __future__ import annotations

import socket

from distributed.comm.tcp import TCP


def take_socket(comm: TCP) -> socket.socket:
    """Detach and return the socket of ``comm``, and close the comm.

    Call this on the comm's event loop, while no message is being read or written.
    """
    stream = comm.stream
    if stream is None or stream.closed():
        raise ConnectionResetError("the connection has been closed")
    taken = getattr(stream, "socket", None)
    if not isinstance(taken, socket.socket) or stream.writing():
        raise RuntimeError(
            "dask_distspmm can't take over a connection: this version of Tornado's "
            "IOStream has no socket, or doesn't write a short message at once"
        )
    stream.io_loop.remove_handler(taken)
    stream.socket = socket.socket()  # a dummy for the comm to close
    comm.abort()
    # Dask gives up on a peer that reads nothing for 30 s, but a rank may be busy that long.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        taken.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    return taken
