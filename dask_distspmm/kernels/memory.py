"""Memory for results and messages.

The operating system zeroes every new page, which for a matrix of short rows costs as
much as the product, and far more in a virtual machine. So a large buffer that has just
been dropped is kept for a moment, in case another of its size is asked for: the next
block of a stream, or the next step of an iteration.

What is made under `sharing` lies in a `Segment`, for the host's other workers to read.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from dask_distspmm.kernels.processor import CACHE_LINE, HUGE_PAGE
from dask_distspmm.kernels.shared_memory import Segment

#: The C library does well enough below this size.
_LEAST_BYTES = 1 << 20
_KEEP_SECONDS = 2.0
#: Fewer bytes than this are quicker to send than to map.
LEAST_SHARED_BYTES = 128 << 10

_least_shared = ContextVar("least_shared", default=math.inf)


@contextlib.contextmanager
def sharing(on: bool = True, least: int = LEAST_SHARED_BYTES) -> Iterator[None]:
    token = _least_shared.set(least if on else math.inf)
    try:
        yield
    finally:
        _least_shared.reset(token)


def is_to_share(size: int) -> bool:
    return size >= _least_shared.get()


def address(array: Any) -> int:
    """Of a NumPy array's first element."""
    try:  # in a quarter of the time that NumPy takes, which a loop's hop notices
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # it is read-only, empty or strided
        return int(array.ctypes.data)


def segment_of(array: Any) -> Segment | None:
    """The one in which an array lies."""
    while isinstance(array, np.ndarray):
        array = array.base
    buffer = array.buffer if isinstance(array, Lease) else None
    return buffer if isinstance(buffer, Segment) else None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], spare: int = 0) -> np.ndarray:
    """Like `numpy.empty`, but starting on a cache line, so that no store spans two.

    Once dropped, its memory is kept for reuse if all that is kept fits ``spare`` bytes.
    """
    size = math.prod(shape) * dtype.itemsize
    if is_to_share(size):
        with contextlib.suppress(OSError):  # then it is private, and has to be sent
            return np.ndarray(
                shape, dtype, np.asarray(Lease(_shelf, size, spare, Segment))
            )
    # Up to the first boundary of a huge page, each small page would fault by itself.
    unit = HUGE_PAGE if size >= 8 * HUGE_PAGE else CACHE_LINE
    if _LEAST_BYTES <= size < spare:
        room = np.asarray(Lease(_shelf, size + unit, spare, np.ndarray))
    else:
        room = np.empty(size + unit, "u1")
    return np.ndarray(shape, dtype, room, -address(room) % unit)


class Lease:
    """The base of every view of a buffer, and so the last to let go of it."""

    buffer: Any = None

    def __init__(self, shelf: Shelf, size: int, spare: int, kind: type) -> None:
        self.shelf, self.spare = shelf, spare
        self.buffer = shelf.take(size, kind)

    @property
    def __array_interface__(self) -> Any:
        return self.buffer.__array_interface__

    # Bound early, since at exit this module's names may be gone.
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.buffer is not None and not finalizing():
            self.shelf.put(self.buffer, self.spare)


class Shelf:
    """Idle buffers. The garbage collector may call `put` anywhere, so it takes no lock."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: dict[int, Any] = {}
        self.deadlines: queue.SimpleQueue[tuple[float, int]] = queue.SimpleQueue()
        self.tickets = itertools.count()
        self.first_use, self.taking = threading.Lock(), threading.Lock()

    def take(self, size: int, kind: Any) -> Any:
        """An array of bytes, or a segment of the host or of a device."""
        if self.first_use.acquire(blocking=False):
            threading.Thread(
                target=self._expire, name="distspmm-memory", daemon=True
            ).start()
        with (
            self.taking
        ):  # or a segment could be reclaimed from the thread that took it
            for ticket, buffer in self.idle.copy().items():
                if (
                    size <= len(buffer) <= size * 1.1
                    and type(buffer) is kind
                    and (isinstance(buffer, np.ndarray) or buffer.reclaim())
                ):
                    self.idle.pop(ticket, None)
                    return buffer
        return np.empty(size, "u1") if kind is np.ndarray else kind(size)

    def put(self, buffer: Any, spare: int) -> None:
        if len(buffer) + sum(map(len, self.idle.copy().values())) <= spare:
            ticket = next(self.tickets)
            self.idle[ticket] = buffer
            self.deadlines.put((time.monotonic() + _KEEP_SECONDS, ticket))

    def _expire(self) -> None:
        while True:
            deadline, ticket = self.deadlines.get()
            time.sleep(max(0, deadline - time.monotonic()))
            self.idle.pop(ticket, None)


_shelf = Shelf()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shelf.reset)
