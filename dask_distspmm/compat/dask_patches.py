"""The changes that this package makes to Dask.

Most are applied on import. Those that take a scheduler or a worker, and
`allow_cancelling`, are applied on the cluster.
"""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import dask.array as da
from dask.highlevelgraph import Layer
from dask.typing import Key
from distributed import Client, Scheduler, Worker

from dask_distspmm.compat.dask_private import stock
from dask_distspmm.compat.supported import refusal, wrap


def divert(handlers: Mapping[Any, Callable[..., Any]]) -> None:
    """Make each of Dask's functions or methods call its handler.

    If one of them can't be diverted, none is. A function's code is replaced, and not its
    name, so that a name imported earlier is diverted too.

    Dask's own hooks don't serve. ``array_optimize`` runs where there is no client.
    ``array_plugins`` runs only after Dask has cut A to match every tile of B, which is a
    million tasks for a thousand of each. A function in that setting also stops the
    configuration from being serialized, which ``SSHCluster`` needs.
    """

    def diverted(*args: Any, _handler: Any, **kwargs: Any) -> Any:
        return _handler(*args, **kwargs)

    signatures = {function: inspect.signature(stock(function)) for function in handlers}
    for function, handler in handlers.items():
        names = {"co_name": function.__name__, "co_qualname": function.__qualname__}
        function.__signature__ = signatures[function]
        function.__kwdefaults__ = {"_handler": handler}
        function.__code__ = diverted.__code__.replace(**names)


def cull_exactly() -> None:
    """Mend a shortcut by which Dask submits tasks that nothing needs.

    A layer that is asked for as many keys as it has keeps all of its tasks, though most
    of those keys may be other layers'. If the scheduler still knows such a task from an
    earlier graph, where it was fused differently, the new graph fails with a `KeyError`
    or corrupts the scheduler's state. Slices of one lazy array, computed in turn as
    AnnData saves them, meet that. The tasks that run are the same either way.
    """

    def cull(
        original: Any, layer: Layer, keys: set[Key], all_hlg_keys: Collection[Key]
    ) -> Any:
        if len(keys) == len(layer):
            keys = {key for key in keys if key in layer}
        return original(layer, keys, all_hlg_keys)

    wrap("dask.highlevelgraph:Layer.cull", cull)


def watch_arrays(*watchers: Callable[[Any, types.FrameType], None]) -> None:
    """Call each watcher with every new Dask array, and the frame that made it."""

    def new(original: Any, *args: Any, **kwargs: Any) -> Any:
        array = original(*args, **kwargs)
        # One of the user's `array_plugins` may have put anything in its place.
        for watcher in watchers if isinstance(array, da.Array) else ():
            watcher(array, sys._getframe(2))
        return array

    wrap("dask.array.core:Array.__new__", new)


def watch_persist(on_persist: Callable[[Any, Any, Callable[[Any], Any]], Any]) -> None:
    """Have ``on_persist(array, chunks, rebuild)`` make each persisted array."""

    def rebuild(original: Any, array: Any, dsk: Any, **kwargs: Any) -> Any:
        return on_persist(array, dsk, functools.partial(original, array, **kwargs))

    wrap("dask.array.core:Array._rebuild", rebuild)


def watch_local_runs(results_for: Callable[[Mapping[Key, Any], Any], Any]) -> None:
    """Let ``results_for`` replace the mapping in which a local scheduler keeps results.

    It is called with the graph and the scheduler's own mapping.
    """

    def start_state(original: Any, dsk: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(dsk, *args, **kwargs)
        state["cache"] = results_for(dsk, state["cache"])
        return state

    wrap("dask.local:start_state_from_dask", start_state)


def watch_clients(on_start: Callable[[Client], None]) -> None:
    """Call ``on_start`` with each new client once it has connected, except a worker's.

    A client that is connected already is left alone. Its scheduler may be a thread of
    this process, which could not unpickle anything of ours until the import has ended.
    """

    def start(original: Any, client: Client, **settings: Any) -> None:
        original(client, **settings)
        if not client.id.startswith("Client-worker"):
            on_start(client)

    wrap("distributed:Client.start", start)


def intercept(server: Scheduler | Worker, op: str, handler: Any) -> Callable[..., Any]:
    """Send Dask's stream message ``op`` to ``handler``. Returns the previous handler."""
    if op not in server.stream_handlers:
        raise refusal("distributed", f"its {type(server).__name__} has no {op} message")
    original, server.stream_handlers[op] = server.stream_handlers[op], handler
    return original


def intercept_replication(scheduler: Scheduler, handler: Any) -> Callable[..., Any]:
    """Replace the method that asks workers to copy keys. Returns the previous method."""
    original = scheduler.request_acquire_replicas
    scheduler.request_acquire_replicas = handler  # type: ignore[method-assign]
    return original


def before_new_tasks(scheduler: Any, change: Callable[[Any, Any], Any]) -> None:
    """Make the scheduler pass each new graph through ``change(graph, wanted_keys)``."""
    original = scheduler._generate_taskstates

    def generate(keys: Any, dsk: dict[Key, Any], **others: Any) -> Any:
        return original(keys=keys, dsk=change(dsk, keys), **others)

    scheduler._generate_taskstates = generate


@functools.cache
def allow_cancelling(prefix: str) -> None:
    """Silence a closing worker's warning that a task with this ``prefix`` was running."""

    def is_news(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        return not (prefix in text and text.endswith("ended with CancelledError"))

    logging.getLogger("distributed.worker.state_machine").addFilter(is_news)
