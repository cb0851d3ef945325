"""Ask the cluster, as a graph is built, which workers it has and where chunks lie."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Client, Future
from distributed.system import MEMORY_LIMIT

from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import backend
from dask_distspmm.runtime.cluster.pins import Pin
from dask_distspmm.runtime.cluster.topology import (
    Topology,
    TopologyOption,
    configured,
    query_topology,
)
from dask_distspmm.runtime.resources import configured_memory

#: Each client's last question, the time it was asked, and the scheduler's answer.
_last: weakref.WeakKeyDictionary[Client, tuple[Any, float, ClusterState]] = (
    weakref.WeakKeyDictionary()
)
#: Seconds for which that answer is reused, which saves a round trip when products are
#: built in quick succession.
LOCATION_CACHE_SECONDS = 0.2


@dataclass(frozen=True)
class ClusterState:
    """The workers and the chunks' locations. The defaults mean that there is no cluster."""

    #: The workers' addresses, node by node.
    addresses: tuple[str, ...] = ()
    threads_per_worker: int = 1
    network: Topology = field(default_factory=lambda: Topology(1, 1))
    homes: Mapping[Key, str] = field(default_factory=dict)
    sizes: Mapping[Key, int] = field(default_factory=dict)
    #: Each worker's limit in bytes, on the host or the device; infinite if it has none.
    memory: tuple[float, ...] = (math.inf,)
    #: The most bytes that any worker can hold. A GPU holds more than dask-cuda's limit.
    capacity: float = math.inf
    #: Whether the workers are hypothetical, as in `dsp.plan`, so that nothing is pinned.
    imagined: bool = False
    client: Client | None = None

    @classmethod
    def imagining(cls, topology: Topology) -> ClusterState:
        addresses = tuple(f"imagined-{n}" for n in range(topology.workers))
        return cls(addresses, network=topology, imagined=True)

    @property
    def ranks(self) -> int:
        """The number of ranks in a loop: one for each worker, or one without a cluster."""
        return max(len(self.addresses), 1)

    @property
    def identity(self) -> Hashable:
        """A key for caching setups, which changes with the client, workers or links."""
        return self.client and self.client.id, self.addresses, self.network

    def limits(self, on_device: bool = False) -> tuple[float, float]:
        """Two limits in bytes: the one to plan for, and the one beyond which to refuse."""
        least, most = min(self.memory), self.capacity
        if (given := configured_memory()) < math.inf:
            return min(least, given), min(most, given)
        if self.addresses:
            return least, most
        if on_device:
            return (backend(True).device_memory(),) * 2
        return MEMORY_LIMIT / 2, math.inf if self.client else MEMORY_LIMIT

    def pin(
        self, worker: int | None, pull: bool = False, stays: bool = False
    ) -> Pin | None:
        if worker is None or len(self.addresses) < 2 or self.imagined:
            return None
        return Pin(self.addresses[worker], worker, pull, stays=stays)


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
        and not dask_private.is_submitting(client)
    ):
        return client
    return None


def cluster_state(
    futures: Sequence[Future[Any]] = (),
    topology: TopologyOption = None,
    on_device: bool = False,
) -> ClusterState:
    """The current cluster's state, perhaps cached for a moment.

    A stale answer is safe, since the scheduler moves pins off a worker that has left.
    """
    client = current_client(futures)
    if client is None:
        return ClusterState()
    topology = topology or configured()
    question = ([future.key for future in futures], topology, on_device)
    asked, then, answer = _last.get(client, (None, 0.0, ClusterState()))
    if asked != question or time.monotonic() - then >= LOCATION_CACHE_SECONDS:
        answer = state_of(client, *question)
        if answer.addresses and all(future.key in answer.homes for future in futures):
            _last[client] = (question, time.monotonic(), replace(answer, client=None))
    return replace(answer, client=client)


def state_of(
    client: Client,
    keys: Sequence[Key] = (),
    topology: TopologyOption = None,
    on_device: bool = False,
) -> ClusterState:
    """Ask for a client's state: one round trip, and a few more the first time."""
    _last.pop(client, None)
    network, workers, answer = query_topology(client, keys, topology, on_device)
    running = {worker.address for worker in workers}
    limits = [w.device_limit if on_device else w.memory for w in workers] or [0]
    most = [w.device_memory for w in workers] if on_device else limits
    return ClusterState(
        tuple(worker.address for worker in workers),
        max((worker.threads for worker in workers), default=1),
        network,
        {
            k: home
            for k, home in zip(keys, answer["homes"], strict=True)
            if home in running
        },
        {k: size for k, size in zip(keys, answer["sizes"], strict=True) if size >= 0},
        tuple(limit or math.inf for limit in limits),
        max((size or math.inf for size in most), default=math.inf),
        client=client,
    )
