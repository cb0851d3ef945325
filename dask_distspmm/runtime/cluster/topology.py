"""`Topology`: which workers share a node, and how fast each tier is."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Client

from dask_distspmm.plan.network import (
    ETHERNET,
    GIVEN,
    GPU_SPEEDS,
    LOOPBACK,
    Link,
    Network,
    Speeds,
    rated,
)
from dask_distspmm.runtime.cluster import hardware
from dask_distspmm.runtime.cluster.plugins import ask, record_facts
from dask_distspmm.runtime.configuration import option

#: For each preset: GPUs in a node, and nominal bytes/s per GPU of NVLink and InfiniBand.
_PRESETS = {"dgx-h100": (8, 450e9, 50e9), "sxm-a800": (4, 200e9, 25e9)}


class Topology(Network):
    """A cluster's shape: how many workers each node has, and how fast the links are.

    A node is a group of workers that share a fast link, usually one machine.

    Parameters
    ----------
    nodes : int
    workers_per_node : int, or a sequence with one for each node
    bandwidth_between_nodes : float, optional
        Bytes a second into a node, and out of it. The default is 1 Gbit/s.
    bandwidth_within_nodes : float, optional
        Bytes a second into a worker from its neighbours. The default is 1 GB/s.

    Examples
    --------
    >>> import dask_distspmm as dsp
    >>> dsp.Topology(2, [4, 3], bandwidth_between_nodes=1.25e9)
    <Topology: 2 nodes of (4, 3) workers; 1.25 GB/s between nodes, 1 GB/s within>
    >>> dsp.Topology.preset("dgx-h100", nodes=8).workers
    64
    """

    def __init__(
        self,
        nodes: int,
        workers_per_node: int | Sequence[int],
        *,
        bandwidth_between_nodes: float | None = None,
        bandwidth_within_nodes: float | None = None,
    ) -> None:
        _check_count("nodes", nodes)
        several = isinstance(workers_per_node, Sequence) or hasattr(
            workers_per_node, "__len__"
        )
        sizes: Any = workers_per_node if several else [workers_per_node] * nodes
        for size in sizes:
            _check_count("workers_per_node", size)
        if len(sizes) != nodes:
            raise ValueError(
                f"there are {nodes} nodes, but workers_per_node has {len(sizes)} entries"
            )
        super().__init__(
            tuple(map(int, sizes)),
            _link(ETHERNET, "bandwidth_between_nodes", bandwidth_between_nodes),
            _link(LOOPBACK, "bandwidth_within_nodes", bandwidth_within_nodes),
        )

    @classmethod
    def _of(cls, network: Network) -> Topology:
        self = object.__new__(cls)
        Network.__init__(
            self, network.sizes, network.between, network.within, network.speeds
        )
        return self

    @classmethod
    def preset(cls, name: str, nodes: int) -> Topology:
        """The topology of a known GPU machine, with one worker for each GPU.

        ``name`` is ``"dgx-h100"`` or ``"sxm-a800"``. Links are taken at half of their
        nominal rate. The speeds are predictions, not measurements.
        """
        if name not in _PRESETS:
            raise ValueError(
                f"unknown preset {name!r}: there are {', '.join(_PRESETS)}"
            )
        _check_count("nodes", nodes)
        gpus, nvlink, infiniband = _PRESETS[name]
        links = rated("InfiniBand", gpus * infiniband), rated("NVLink", nvlink)
        return cls._of(Network((gpus,) * nodes, *links, GPU_SPEEDS))

    @classmethod
    def from_client(cls, client: Any) -> Topology:
        """The topology of a client's running workers.

        Workers on one host form a node, unless ``distspmm.topology`` groups them
        otherwise.

        The speeds are those that `calibrate` measured, or else those of the hardware that
        was detected. Once a product has found that the GPUs can read each other's memory,
        their link is the one within nodes.
        """
        network, workers, _ = query_topology(client, on_device=None)
        if not workers:
            raise ValueError("the cluster has no running workers")
        return network

    @property
    def workers_per_node(self) -> int | tuple[int, ...]:
        return self.sizes[0] if len(set(self.sizes)) == 1 else self.sizes

    @property
    def bandwidth_between_nodes(self) -> float:
        return self.between.bandwidth

    @property
    def bandwidth_within_nodes(self) -> float:
        return self.within.bandwidth

    def __repr__(self) -> str:
        return (
            f"<Topology: {self.nodes} node{'s' * (self.nodes > 1)} of "
            f"{self.workers_per_node} worker{'s' * (self.sizes != (1,) * self.nodes)}; "
            f"{self.between.bandwidth / 1e9:.3g} GB/s between nodes, "
            f"{self.within.bandwidth / 1e9:.3g} GB/s within>"
        )


class Worker(NamedTuple):
    address: str
    host: str
    name: str
    threads: int
    #: Limits in bytes; 0 for none.
    memory: int
    #: Set once the worker has been asked for them: see `hardware.device_memory`.
    device_limit: int = 0
    device_memory: int = 0


#: A topology, or for each node the addresses, names or hosts of its workers.
TopologyOption = Topology | tuple[tuple[str, ...], ...] | None


def parse(value: Any) -> TopologyOption:
    """The ``topology`` option, checked."""
    if value is None or isinstance(value, Topology):
        return value
    if isinstance(value, Mapping):
        keywords = {str(name).replace("-", "_"): v for name, v in value.items()}
        try:
            if "preset" in keywords:
                return Topology.preset(keywords.pop("preset"), **keywords)
            return Topology(**keywords)
        except TypeError as error:
            raise ValueError(f"the topology {value!r} is not valid: {error}") from None
    if isinstance(value, list | tuple) and all(
        isinstance(node, list | tuple) for node in value
    ):
        return tuple(tuple(map(str, node)) for node in value)
    raise ValueError(
        "topology must be a Topology, a mapping of its arguments, or a list with each "
        f"node's workers, such as [['a', 'b'], ['c', 'd']], not {value!r}"
    )


def configured() -> TopologyOption:
    return parse(option("topology", None))


def query_topology(
    client: Client,
    keys: Sequence[Key] = (),
    setting: TopologyOption = None,
    on_device: bool | None = False,
) -> tuple[Topology, list[Worker], Any]:
    """Return a cluster's topology, its running workers, and the scheduler's full answer.

    Workers come node by node. ``on_device`` says whether the product runs on GPUs, and is
    None if there is no product.
    """
    setting = setting or configured()
    answer = ask(client, "state", keys=keys, learned={})
    # Look for InfiniBand only under UCX, since Dask over TCP doesn't use its verbs.
    first = answer["workers"][0][0] if answer["workers"] else ""
    if first.startswith("ucx") and "probed" not in answer["known"]:
        with contextlib.suppress(OSError):
            (found,) = client.run(hardware.between_nodes, workers=[first]).values()
            answer = record_facts(
                client, {**found, **answer["known"], "probed": ()}, keys
            )
    new = [
        worker[0] for worker in answer["workers"] if worker[0] not in answer["known"]
    ]
    if on_device and new:
        with contextlib.suppress(OSError):
            answer = record_facts(
                client, client.run(hardware.device_memory, workers=new), keys
            )
    workers = {worker[0]: Worker(*worker) for worker in answer["workers"]}
    nodes = group(list(workers.values()), setting)
    pair = next((node[:2] for node in nodes if len(node) > 1), None)
    if on_device and pair and "probed devices" not in answer["known"]:
        # the product itself will report such an error
        with contextlib.suppress(OSError, ImportError):
            found = hardware.between_devices(client, *pair) | {"probed devices": ()}
            answer["known"] = record_facts(client, found)["known"]
    network = merged_topology(
        list(map(len, nodes)), setting, answer["known"], on_device
    )
    return network, [workers[address] for node in nodes for address in node], answer


def group(workers: Sequence[Worker], setting: TopologyOption) -> list[list[str]]:
    """Addresses by node. Workers may have come or gone since ``setting`` was written."""
    nodes: dict[Any, list[str]] = defaultdict(list)
    ordered = sorted(workers, key=lambda worker: (worker.host, worker.address))
    listed = setting if isinstance(setting, tuple) else ()
    numbers = {label: n for n, labels in enumerate(listed) for label in labels}
    for rank, worker in enumerate(ordered):
        if isinstance(setting, Topology):
            extra = rank >= setting.workers
            node = (0, rank % setting.nodes if extra else int(setting.node_of[rank]))
        else:
            labels = (worker.address, worker.name, worker.host)
            found = [(0, numbers[label]) for label in labels if label in numbers]
            node = found[0] if found else (1, worker.host)  # type: ignore[assignment]
        nodes[node].append(worker.address)
    return [nodes[node] for node in sorted(nodes)]


def merged_topology(
    sizes: Sequence[int],
    setting: TopologyOption,
    known: Mapping[str, Any],
    on_device: bool | None,
) -> Topology:
    """Merge the user's ``setting``, what is ``known`` and the defaults, in that order."""
    defaults = {"between": ETHERNET, "within": LOOPBACK, "speeds": Speeds()}
    values: dict[str, Any] = {
        name: type(d)(*known.get(name, d)) for name, d in defaults.items()
    }
    if "devices" in known and on_device is not False:
        # `calibrate` measured the link between host memories, not between GPUs.
        values["within"] = Link(*known["devices"])
    # Keep the scheduler's measured times. The other speeds were measured on the CPU.
    if on_device:
        submit, hop, task, *_ = values["speeds"]
        values["speeds"] = GPU_SPEEDS._replace(submit=submit, hop=hop, task=task)
    if isinstance(setting, Topology):
        given = {name: getattr(setting, name) for name in defaults}
        values |= {name: v for name, v in given.items() if v != defaults[name]}
    return Topology._of(Network(tuple(sizes) or (1,), **values))


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _link(default: Link, name: str, bandwidth: Any) -> Link:
    if bandwidth is None:
        return default
    if not isinstance(bandwidth, Real) or not 0 < float(bandwidth) < math.inf:
        raise ValueError(
            f"{name} must be a positive number of bytes a second, not {bandwidth!r}"
        )
    return Link(GIVEN, float(bandwidth), default.latency)
