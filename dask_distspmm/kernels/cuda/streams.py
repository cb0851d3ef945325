"""Two streams: the current one multiplies, and another moves rows meanwhile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import cupy
import cupyx
import numpy as np

#: Above the default of 0, or its blocks would queue behind all of a product's.
_PRIORITY = -1


@functools.cache
def _second_stream(device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True, priority=_PRIORITY)


def mark(timed: bool = False) -> Any:
    """An event after all that the current stream has been given."""
    event = cupy.cuda.Event(disable_timing=not timed)
    event.record()
    return event


def seconds_between(first: Any, second: Any) -> float:
    """Of two timed marks that are ``done``."""
    return float(cupy.cuda.get_elapsed_time(first, second)) / 1e3


@contextlib.contextmanager
def aside(after: Any) -> Iterator[None]:
    """What is launched inside follows the mark ``after``, and what comes later follows it.

    So it runs beside whatever was launched since that mark. A pool reuses memory in the
    order of the stream that allocated it. So an array that is made outside has to live to
    the end, and one that is made inside must not be used outside.
    """
    outer = cupy.cuda.get_current_stream()
    with _second_stream(cupy.cuda.runtime.getDevice()) as stream:
        stream.wait_event(after)
        try:
            yield
        finally:
            outer.wait_event(mark())


def start_download(array: Any) -> np.ndarray:
    """Its copy on the host, which is full after `synchronize`."""
    host: np.ndarray = cupyx.empty_pinned(array.shape, array.dtype)
    array.get(out=host, blocking=False)
    return host
