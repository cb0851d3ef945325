"""Ask the cluster, as a graph is built, which workers it has and where chunks lie."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Client, Future

from dask_distspmm.cluster.pinning import Pin, PinningPlugin

#: The identity of the scheduler on which each client has installed the plugin.
_installed: weakref.WeakKeyDictionary[Client, object] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Survey:
    """Empty where there is no cluster to ask."""

    addresses: tuple[str, ...] = ()
    threads_per_worker: int = 1
    homes: Mapping[Key, str] = field(default_factory=dict)

    def pin(self, worker: int | None, pull: bool = False) -> Pin | None:
        if worker is None or len(self.addresses) < 2:
            return None
        return Pin(self.addresses[worker], worker, pull)


def current_client(futures: Sequence[Future[Any]] = ()) -> Client | None:
    """The client that will compute, if there is one and it can be waited on."""
    client = next((future.client for future in futures), None)
    if client is None:
        chosen = dask.config.get("scheduler", None)
        client = getattr(chosen, "__self__", chosen)
        if chosen in (None, "dask.distributed", "distributed"):
            try:
                client = Client.current()
            except ValueError:
                return None
    if (
        isinstance(client, Client)
        and client.status == "running"
        and not client.asynchronous
    ):
        return client
    return None


def survey(futures: Sequence[Future[Any]] = ()) -> Survey:
    """One round trip to the scheduler, and another the first time."""
    client = current_client(futures)
    if client is None:
        return Survey()
    # A client that reconnects, perhaps to a new scheduler, gets a new stream.
    if _installed.get(client) != (stream := id(client.scheduler_comm)):
        client.register_plugin(PinningPlugin())
        _installed[client] = stream
    keys = [future.key for future in futures]
    scheduler: Any = client.scheduler
    answer = client.sync(scheduler.distspmm_survey, keys=keys)
    threads = answer["threads"]
    homes = zip(keys, answer["homes"], strict=True)
    return Survey(
        tuple(sorted(threads)),
        max(threads.values(), default=1),
        {key: home for key, home in homes if home in threads},
    )
