"""What is under ``distspmm.`` in Dask's configuration.

A chain gets its tasks under the configuration that it was written with. `dask.config.set`
would change that for all threads, and two of them may not restore it in the right order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import dask.config

_earlier = ContextVar[dict[str, Any] | None]("configuration", default=None)


def configuration() -> dict[str, Any]:
    return _earlier.get() or dask.config.config.get("distspmm", {})


def option(name: str, default: Any) -> Any:
    return dask.config.get(name, default, config=configuration())


@contextlib.contextmanager
def going_back_to(earlier: dict[str, Any]) -> Iterator[None]:
    """A copy of `configuration`, for this thread alone."""
    token = _earlier.set(earlier)
    try:
        yield
    finally:
        _earlier.reset(token)
