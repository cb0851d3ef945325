"""Two streams: the current one multiplies, and another moves rows meanwhile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import cupy
import cupyx
import numpy as np

#: A lower number is a higher priority. At the default of 0, the second stream's thread
#: blocks would queue behind all of a product's.
_PRIORITY = -1


@functools.cache
def _second_stream(device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True, priority=_PRIORITY)


def mark(timed: bool = False) -> Any:
    """Record an event after all the work queued on the current stream."""
    event = cupy.cuda.Event(disable_timing=not timed)
    event.record()
    return event


def seconds_between(first: Any, second: Any) -> float:
    """The time between two timed marks, both of which must be ``done``."""
    return float(cupy.cuda.get_elapsed_time(first, second)) / 1e3


@contextlib.contextmanager
def aside(after: Any) -> Iterator[None]:
    """Launch the work inside the ``with`` on the second stream, after the mark ``after``.

    That work runs beside whatever the current stream was given since the mark. Work
    launched after the ``with`` waits for it.

    A pool reuses memory in the order of the stream that allocated it. So an array made
    outside must live until the ``with`` ends, and one made inside must not be used
    outside.
    """
    outer = cupy.cuda.get_current_stream()
    with _second_stream(cupy.cuda.runtime.getDevice()) as stream:
        stream.wait_event(after)
        try:
            yield
        finally:
            outer.wait_event(mark())


def start_download(array: Any) -> np.ndarray:
    """Start copying an array to the host. The copy is complete after `synchronize`."""
    host: np.ndarray = cupyx.empty_pinned(array.shape, array.dtype)
    array.get(out=host, blocking=False)
    return host
