"""The plugins that a cluster gets, and how to ask them."""

from __future__ import annotations

import asyncio
import logging
import pickle
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Client, SchedulerPlugin, Status, Worker

from dask_distspmm.comm.pull import PullServer
from dask_distspmm.diagnostics.reports.plugin import ReportsPlugin
from dask_distspmm.diagnostics.reports.workers import WatchingPlugin
from dask_distspmm.runtime.cluster.admission import AdmissionPlugin, installer
from dask_distspmm.runtime.cluster.directories import DirectoriesPlugin
from dask_distspmm.runtime.cluster.lineage import DetachingPlugin, LineagePlugin
from dask_distspmm.runtime.cluster.pins import PinningPlugin
from dask_distspmm.runtime.cluster.route_cache import KeepingPlugin
from dask_distspmm.runtime.out_of_core.cache import Cache
from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.spmd.attempt import Attempts
from dask_distspmm.runtime.spmd.rendezvous import RendezvousPlugin

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler

logger = logging.getLogger(__name__)
_PATIENCE = 1.0
#: Seconds for which the scheduler is taken to remember a plan that it was given.
_REMEMBERED = 30.0
#: The identity of the scheduler on which each client has installed the plugins.
_installed: weakref.WeakKeyDictionary[Client, object] = weakref.WeakKeyDictionary()
#: When each client last gave it each plan.
_announced: weakref.WeakKeyDictionary[Client, dict[str, float]] = (
    weakref.WeakKeyDictionary()
)


class StatePlugin(SchedulerPlugin):
    name = "distspmm-state"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: For every client, the links and speeds that were found or measured, and by
        #: a worker's address, the memory of its device.
        self.known: dict[str, Any] = {}
        scheduler.handlers["distspmm_state"] = self.state

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.known.pop(worker, None)

    async def state(
        self, keys: Sequence[Key], learned: Mapping[str, Any]
    ) -> dict[str, Any]:
        self.known |= learned
        # The graph of something persisted a moment ago may still be on its way.
        deadline = time.monotonic() + _PATIENCE
        for key in keys:
            while key not in self.scheduler.tasks and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        tasks = [self.scheduler.tasks.get(key) for key in keys]
        pinning: Any = self.scheduler.plugins[PinningPlugin.name]
        lacking = pinning.admission.lacking
        able = [w for w in self.scheduler.workers.values() if w.address not in lacking]
        running = [w for w in able if w.status == Status.running]
        # A pause ends, so if all are paused a product is still to be planned for them.
        paused = [w for w in able if w.status == Status.paused]
        return {
            "workers": [
                (
                    w.address,
                    w.host,
                    str(w.name),
                    w.nthreads,
                    w.memory_limit or 0,
                    *self.known.get(w.address, ()),
                )
                for w in running or paused
            ],
            "homes": [pinning.home_of(task) for task in tasks],
            "sizes": [task.nbytes if task else -1 for task in tasks],
            "known": self.known,
        }


#: The scheduler's, in order.
PLUGINS: list[Any] = [
    AdmissionPlugin,
    PinningPlugin,
    KeepingPlugin,
    LineagePlugin,
    DirectoriesPlugin,
    StatePlugin,
    ReportsPlugin,
    RendezvousPlugin,
]
#: The workers get theirs with the first product, since that has them import us.
_OF_WORKERS = (WatchingPlugin, PullServer, Cache, Attempts, DetachingPlugin)


async def equip(scheduler: Scheduler) -> None:
    for plugin in PLUGINS:
        await scheduler.register_scheduler_plugin(plugin(), idempotent=True)


async def equip_worker(worker: Worker) -> None:
    for plugin in _OF_WORKERS:
        if plugin.name not in worker.plugins:
            await worker.plugin_add(plugin(), plugin.name, catch_errors=False)


def greet(client: Client) -> None:
    """Give a new client's scheduler its plugins, so that the dashboard has our page.

    The client may never multiply, so nothing here may fail it. Its first product tries
    again, and raises the error.
    """
    if client.asynchronous or client.status != "running":
        return
    try:
        for plugin in PLUGINS:
            client.register_plugin(plugin())
    except Exception as error:
        logger.info("The scheduler can't run dask_distspmm's plugins: %r", error)


def announce(client: Client, name: str, note: Note) -> None:
    """Have the scheduler know a note by ``name``, for the reports of products."""
    now, recent = time.monotonic(), _announced.get(client, {})
    if now - recent.get(name, -_REMEMBERED) >= _REMEMBERED:
        ask(client, "announce", name=name, note=pickle.dumps(note))
        recent = {k: then for k, then in recent.items() if now - then < _REMEMBERED}
        _announced[client] = recent | {name: now}


def teach(
    client: Client, facts: Mapping[str, Sequence[Any]], keys: Sequence[Key] = ()
) -> Any:
    """Have the scheduler remember what is `known`."""
    return ask(
        client, "state", keys=keys, learned={k: list(v) for k, v in facts.items()}
    )


def ask(client: Client, question: str, **arguments: Any) -> Any:
    """Call one of our plugins on the scheduler, installing them all if need be."""
    if not isinstance(client, Client):
        raise TypeError(f"a distributed.Client is needed, not {type(client).__name__}")
    if client.asynchronous or client.status != "running":
        raise ValueError("the client must be running, and not asynchronous")
    # A client that reconnects, perhaps to a new scheduler, gets a new stream.
    if _installed.get(client) != (stream := id(client.scheduler_comm)):
        for plugin in PLUGINS:
            client.register_plugin(plugin())
        client.register_plugin(installer())
        _installed[client] = stream
        _announced.pop(client, None)
    return client.sync(getattr(client.scheduler, f"distspmm_{question}"), **arguments)
