"""Allocate memory for results and messages.

The operating system zeroes every new page. For a matrix of short rows that costs as much
as the product, and far more in a virtual machine. So a large buffer that has just been
dropped waits on a `Shelf` for a moment, in case another of its size is asked for: by the
next block of a stream, or the next step of an iteration.

An array allocated under `sharing` lies in a `Segment`, which the host's other workers can
read.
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

#: Smaller buffers aren't kept, since the C library's allocator reuses them well enough.
_LEAST_BYTES = 1 << 20
#: An idle buffer is kept long enough for the next step to take it, and is then freed.
_KEEP_SECONDS = 2.0
#: Fewer bytes than this are quicker to send than to map.
LEAST_SHARED_BYTES = 128 << 10

_least_shared = ContextVar("least_shared", default=math.inf)


@contextlib.contextmanager
def sharing(on: bool = True, least: int = LEAST_SHARED_BYTES) -> Iterator[None]:
    """Make `empty` put arrays of at least ``least`` bytes in shared memory, if ``on``."""
    token = _least_shared.set(least if on else math.inf)
    try:
        yield
    finally:
        _least_shared.reset(token)


def is_to_share(size: int) -> bool:
    """Whether the current `sharing` puts an array of ``size`` bytes in shared memory."""
    return size >= _least_shared.get()


def address(array: Any) -> int:
    """The address of a NumPy array's first element."""
    try:  # four times as fast as `array.ctypes`, which matters in a loop's hop
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # it is read-only, empty or strided
        return int(array.ctypes.data)


def segment_of(array: Any) -> Segment | None:
    """The shared segment that holds an array, or None if its memory is private."""
    while isinstance(array, np.ndarray):
        array = array.base
    buffer = array.buffer if isinstance(array, Lease) else None
    return buffer if isinstance(buffer, Segment) else None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], spare: int = 0) -> np.ndarray:
    """Like `numpy.empty`, but aligned to a cache line, so that no store spans two.

    When the array is dropped, its memory is kept for reuse, provided that all idle
    buffers together fit in ``spare`` bytes.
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
    """A buffer taken from a `Shelf`, which gets it back when the last view is dropped.

    The lease is the ``base`` of every view of the buffer, so it is collected last.
    """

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
    """A pool of idle buffers.

    The garbage collector may call `put` at any point, so `put` takes no lock.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: dict[int, Any] = {}
        self.deadlines: queue.SimpleQueue[tuple[float, int]] = queue.SimpleQueue()
        self.tickets = itertools.count()
        self.first_use, self.taking = threading.Lock(), threading.Lock()

    def take(self, size: int, kind: Any) -> Any:
        """Return an idle buffer of about ``size`` bytes, or else a new one.

        ``kind`` is its class: ``np.ndarray``, `Segment` or `cuda.DeviceSegment`.
        """
        if self.first_use.acquire(blocking=False):
            threading.Thread(
                target=self._expire, name="distspmm-memory", daemon=True
            ).start()
        # The lock stops another thread from reclaiming a segment that this one took.
        with self.taking:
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
