"""Read the options under ``distspmm.`` in Dask's configuration.

A chain gets its tasks when it is submitted, but must obey the configuration that held
when it was written. `dask.config.set` would change the configuration for all threads, and
two threads may restore it in the wrong order, so a context variable overrides it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import dask.config

_override = ContextVar[dict[str, Any] | None]("configuration", default=None)


def configuration() -> dict[str, Any]:
    return _override.get() or dask.config.config.get("distspmm", {})


def option(name: str, default: Any) -> Any:
    return dask.config.get(name, default, config=configuration())


@contextlib.contextmanager
def overridden(earlier: dict[str, Any]) -> Iterator[None]:
    """In this thread alone, use ``earlier``, a saved copy of `configuration`."""
    token = _override.set(earlier)
    try:
        yield
    finally:
        _override.reset(token)
