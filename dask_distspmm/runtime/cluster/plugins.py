"""How a client registers the scheduler's plugin, and asks it questions."""

from __future__ import annotations

import logging
import pickle
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Client

from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.scheduler_plugin import DistSpMMSchedulerPlugin

logger = logging.getLogger(__name__)
#: Seconds after which a client sends a plan again, in case the scheduler has dropped it.
_RESEND_SECONDS = 30.0
#: The identity of the scheduler on which each client has registered the plugin.
_installed: weakref.WeakKeyDictionary[Client, object] = weakref.WeakKeyDictionary()
#: When each client last sent each plan to the scheduler.
_announced: weakref.WeakKeyDictionary[Client, dict[str, float]] = (
    weakref.WeakKeyDictionary()
)


def _register(client: Client) -> None:
    # A client that reconnects, perhaps to a new scheduler, gets a new stream.
    if _installed.get(client) != (stream := id(client.scheduler_comm)):
        client.register_plugin(DistSpMMSchedulerPlugin())
        _installed[client] = stream
        _announced.pop(client, None)


def greet(client: Client) -> None:
    """Give a new client's scheduler its plugin, so that the dashboard has our page.

    The client may never multiply, so nothing here may fail it. Its first product tries
    again, and raises the error.
    """
    if client.asynchronous or client.status != "running":
        return
    try:
        _register(client)
    except Exception as error:
        logger.info("The scheduler can't run dask_distspmm's plugin: %r", error)


def announce(client: Client, name: str, note: Note) -> None:
    """Send the scheduler a plan's `Note` under ``name``, unless it was sent recently."""
    now, recent = time.monotonic(), _announced.get(client, {})
    if now - recent.get(name, -_RESEND_SECONDS) >= _RESEND_SECONDS:
        ask(client, "announce", name=name, note=pickle.dumps(note))
        recent = {k: then for k, then in recent.items() if now - then < _RESEND_SECONDS}
        _announced[client] = recent | {name: now}


def record_facts(
    client: Client, facts: Mapping[str, Sequence[Any]], keys: Sequence[Key] = ()
) -> Any:
    """Add ``facts`` to `Census.known` on the scheduler, and return the cluster's state."""
    return ask(
        client, "state", keys=keys, learned={k: list(v) for k, v in facts.items()}
    )


def ask(client: Client, question: str, **arguments: Any) -> Any:
    """Call the scheduler's ``distspmm_{question}``, once all plugins are installed."""
    if not isinstance(client, Client):
        raise TypeError(f"a distributed.Client is needed, not {type(client).__name__}")
    if client.asynchronous or client.status != "running":
        raise ValueError("the client must be running, and not asynchronous")
    _register(client)
    scheduler: Any = client.scheduler
    return client.sync(scheduler.distspmm_ask, question=question, **arguments)
