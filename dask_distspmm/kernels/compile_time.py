"""Tell whoever listens how long a thread has spent compiling or loading kernels."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

#: Each is called with the seconds, in the thread that has spent them.
listeners: list[Callable[[float], None]] = []
#: By the id of each thread that is compiling, the `time.perf_counter` at which it began.
under_way: dict[int, float] = {}


@contextlib.contextmanager
def timed() -> Iterator[None]:
    """Also a decorator. Only the outermost use counts."""
    if (thread := threading.get_ident()) in under_way:
        yield
        return
    under_way[thread] = start = time.perf_counter()
    try:
        yield
    finally:
        del under_way[thread]
        for listener in list(listeners):
            listener(time.perf_counter() - start)
