"""Tell whoever listens how long a thread has spent compiling or loading kernels."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

#: Each is called with the seconds, in the thread that has spent them.
listeners: list[Callable[[float], None]] = []
_is_inside = ContextVar("is_compiling", default=False)


@contextlib.contextmanager
def timed() -> Iterator[None]:
    """Also a decorator. Only the outermost use counts."""
    if _is_inside.get():
        yield
        return
    token, start = _is_inside.set(True), time.perf_counter()
    try:
        yield
    finally:
        _is_inside.reset(token)
        for listener in list(listeners):
            listener(time.perf_counter() - start)
