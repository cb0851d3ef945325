"""Ask the cluster, as a graph is built, which workers it has and where chunks lie."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import dask.config
from dask.typing import Key
from distributed import Client, Future, SchedulerPlugin

from dask_distspmm.cluster import hardware
from dask_distspmm.cluster.keeping import KeepingPlugin
from dask_distspmm.cluster.measuring import ReportsPlugin
from dask_distspmm.cluster.pinning import Pin, PinningPlugin, home_of
from dask_distspmm.cluster.topology import (
    Setting,
    Topology,
    Worker,
    described,
    group,
    parse,
)
from dask_distspmm.cluster.transfers import TransfersPlugin

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, WorkerState

_PATIENCE = 1.0
#: The identity of the scheduler on which each client has installed the plugins.
_installed: weakref.WeakKeyDictionary[Client, object] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Survey:
    """Empty where there is no cluster to ask."""

    #: Node by node.
    addresses: tuple[str, ...] = ()
    threads_per_worker: int = 1
    network: Topology = field(default_factory=lambda: Topology(1, 1))
    homes: Mapping[Key, str] = field(default_factory=dict)
    sizes: Mapping[Key, int] = field(default_factory=dict)
    #: Each worker's limit in bytes, on the host or the device; infinite if it has none.
    memory: tuple[float, ...] = (math.inf,)
    #: Whether these workers are only imagined, so that nothing can be pinned to them.
    imagined: bool = False

    @classmethod
    def imagining(cls, topology: Topology) -> Survey:
        addresses = tuple(f"imagined-{n}" for n in range(topology.workers))
        return cls(addresses, network=topology, imagined=True)

    def pin(self, worker: int | None, pull: bool = False) -> Pin | None:
        if worker is None or len(self.addresses) < 2 or self.imagined:
            return None
        return Pin(self.addresses[worker], worker, pull)


class SurveyPlugin(SchedulerPlugin):
    name = "distspmm-survey"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: The links and speeds that were found or measured, for every client.
        self.known: dict[str, Any] = {}
        scheduler.handlers["distspmm_survey"] = self.survey

    async def survey(
        self, keys: Sequence[Key], learned: Mapping[str, Any]
    ) -> dict[str, Any]:
        self.known |= learned
        # The graph of something persisted a moment ago may still be on its way.
        deadline = time.monotonic() + _PATIENCE
        for key in keys:
            while key not in self.scheduler.tasks and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        tasks = [self.scheduler.tasks.get(key) for key in keys]
        return {
            "workers": [
                (
                    w.address,
                    w.host,
                    str(w.name),
                    w.nthreads,
                    w.memory_limit or 0,
                    _device_memory(w),
                )
                for w in self.scheduler.running
            ],
            "homes": [home_of(task) for task in tasks],
            "sizes": [task.nbytes if task else -1 for task in tasks],
            "known": self.known,
        }


#: What the first product installs on a cluster, in order.
PLUGINS: list[Any] = [
    PinningPlugin,
    KeepingPlugin,
    SurveyPlugin,
    ReportsPlugin,
    TransfersPlugin,
]


def _device_memory(worker: WorkerState) -> int:
    """As the worker found it through NVML when it started; 0 if unknown."""
    return int((worker.extra.get("gpu") or {}).get("memory-total") or 0)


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


def survey(
    futures: Sequence[Future[Any]] = (),
    topology: Setting = None,
    on_device: bool = False,
) -> Survey:
    client = current_client(futures)
    if client is None:
        return Survey()
    return survey_of(client, [future.key for future in futures], topology, on_device)


def survey_of(
    client: Client,
    keys: Sequence[Key] = (),
    topology: Setting = None,
    on_device: bool = False,
) -> Survey:
    """One round trip to the scheduler, and a few more the first time."""
    topology = topology or parse(dask.config.get("distspmm.topology", None))
    answer = ask(client, "survey", keys=keys, learned={})
    workers = [Worker(*worker) for worker in answer["workers"]]
    # Over TCP, Dask uses neither NVLink nor InfiniBand's own protocol.
    if (
        workers
        and workers[0].address.startswith("ucx")
        and "probed" not in answer["known"]
    ):
        with contextlib.suppress(OSError):
            (found,) = client.run(hardware.links, workers=[workers[0].address]).values()
            answer = teach(client, {**found, **answer["known"], "probed": ()}, keys)
    nodes = group(workers, topology)
    addresses = tuple(address for node in nodes for address in node)
    running = set(addresses)
    return Survey(
        addresses,
        max((worker.threads for worker in workers), default=1),
        described([len(node) for node in nodes], topology, answer["known"], on_device),
        {
            k: home
            for k, home in zip(keys, answer["homes"], strict=True)
            if home in running
        },
        {k: size for k, size in zip(keys, answer["sizes"], strict=True) if size >= 0},
        tuple((w.device_memory if on_device else w.memory) or math.inf for w in workers)
        or (math.inf,),
    )


def teach(
    client: Client, facts: Mapping[str, Sequence[Any]], keys: Sequence[Key] = ()
) -> Any:
    """Have the scheduler remember links and speeds."""
    return ask(
        client, "survey", keys=keys, learned={k: list(v) for k, v in facts.items()}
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
        _installed[client] = stream
    return client.sync(getattr(client.scheduler, f"distspmm_{question}"), **arguments)
