"""`calibrate`: time a running cluster's links, scheduler and kernels for the cost model."""

from __future__ import annotations

import contextlib
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Client, wait

from dask_distspmm.comm.calls import Elsewhere
from dask_distspmm.comm.pull import Fetcher, Lost
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.network import Link, Speeds
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.plugins import record_facts
from dask_distspmm.runtime.cluster.state import ClusterState, state_of
from dask_distspmm.runtime.cluster.topology import Topology
from dask_distspmm.runtime.resources import off_the_pool

#: The matrix that is timed: its rows, the nonzeros of each, and how far they lie from the
#: diagonal. A wide B of so many rows outgrows the caches, as real operands do.
_ROWS, _PER_ROW, _REACH = 100_000, 16, 20_000
#: Columns of B. The narrow product gives the cost of a nonzero, the wide one of a byte.
_NARROW, _WIDE = 4, 128
#: Empty tasks in a row, which time a round trip, and side by side, which time a task.
_CHAIN, _CROWD = 12, 96
#: A link is timed with ever larger messages, until one takes so many seconds that
#: latency no longer matters.
_FIRST_BYTES, _MOST_BYTES, _LONG_ENOUGH = 1 << 20, 64 << 20, 0.15


@off_the_pool()
def calibrate(client: Client) -> Topology:
    """Measure a cluster's links, scheduler and workers, so that plans fit it better.

    This takes a few seconds, in which the cluster should be idle. The scheduler keeps
    the figures, and every client's later products use them. Only the CPUs and transfers
    from host memory are measured. Products on GPUs still use nominal figures for the
    GPU's speed and for NVLink.

    Parameters
    ----------
    client : distributed.Client
        A client of the cluster, which needs at least one worker.

    Returns
    -------
    Topology
        The cluster with its measured figures. `plan` accepts it even with no cluster.

    Examples
    --------
    >>> topology = dsp.calibrate(client)  # doctest: +SKIP
    >>> topology.bandwidth_between_nodes / 1e6  # doctest: +SKIP
    116.2
    """
    cluster = state_of(client)
    if not cluster.addresses:
        raise ValueError("the cluster has no running workers")
    network = cluster.network
    speeds = Speeds(*_scheduler_costs(client, cluster), *_worker_costs(client, cluster))
    copies = not cluster.addresses[0].startswith("ucx")
    facts: dict[str, Any] = {"speeds": speeds._replace(copies_transfers=copies)}
    nodes = [network.members(node) for node in range(network.nodes)]
    inside = [
        (w, node[(n + 1) % len(node)]) for node in nodes for n, w in enumerate(node)
    ]
    if pairs := [(a, b) for a, b in inside if a != b]:
        rate, latency = _link(client, cluster, pairs)
        facts["within"] = Link("measured", rate, latency)
    if network.nodes > 1:
        after = (network.node_of + 1) % network.nodes
        pairs = [(w, network.counterpart(w, node)) for w, node in enumerate(after)]
        rate, latency = _link(client, cluster, pairs)
        facts["between"] = Link("measured", rate * max(network.sizes), latency)
    record_facts(client, facts)
    return Topology.from_client(client)


def _scheduler_costs(
    client: Client, cluster: ClusterState
) -> tuple[float, float, float]:
    """The seconds to run a graph, to go from one task to the next, and for each task.

    They are found from graphs of empty tasks: one alone, a chain, and many side by side.
    """

    def seconds(length: int, chains: int) -> float:
        name, graph = f"calibrate-{uuid.uuid4().hex}", {}
        for chain in range(chains):
            for n in range(length):
                pin = cluster.pin((chain + n // 2) % len(cluster.addresses))
                before = [TaskRef((name, chain, n - 1))] if n else []
                key = (name, chain, n)
                graph[key] = pinned_task(key, pin, _nothing, *before)
        ends = (TaskRef((name, chain, length - 1)) for chain in range(chains))
        graph[name, -1, 0] = Task((name, -1, 0), _nothing, *ends)
        start = time.perf_counter()
        wait(client.get(graph, (name, -1, 0), sync=False))
        return time.perf_counter() - start

    one, chain, crowd = (
        statistics.median(seconds(*shape) for _ in range(5))
        for shape in [(1, 1), (_CHAIN + 1, 1), (2, _CROWD // 2)]
    )
    task = max(crowd - one, 1e-3) / _CROWD
    return one, max((chain - one) / _CHAIN - task, 1e-4), task


def _worker_costs(
    client: Client, cluster: ClusterState
) -> tuple[float, float, float, float]:
    """The kernels' speeds, in the order of `Speeds`.

    These are the seconds for a nonzero and for a byte of B that it reads, the bytes packed
    in a second, and the slowdown when all workers run at once.
    """

    def run(addresses: Sequence[str], seconds: float) -> np.ndarray:
        futures = [
            client.submit(_time_kernels, seconds, workers=[address], pure=False)
            for address in addresses
        ]
        return np.asarray(np.median(client.gather(futures), axis=0))

    run(cluster.addresses, 0)  # compiles
    narrow, wide, copy = alone = run(cluster.addresses[:1], 0.15)
    crowding = (run(cluster.addresses, 0.25) / alone)[1:].mean()
    row = _WIDE * 4
    # The model counts reading B and writing C apart from the nonzeros.
    per_byte = max(wide - narrow - 1.5 * copy, 0.1 * wide) / (_ROWS * _PER_ROW * row)
    per_nonzero = narrow / (_ROWS * _PER_ROW)
    return (
        float(per_nonzero),
        float(per_byte),
        float(_ROWS * row / copy),
        max(float(crowding), 1),
    )


def _time_kernels(seconds: float) -> list[float]:
    """The mean seconds of a narrow product, of a wide one, and of packing the wide B."""
    rng, count = np.random.default_rng(0), _ROWS * _PER_ROW
    near = np.arange(count) // _PER_ROW + rng.integers(_REACH, size=count)
    indptr = np.arange(0, count + 1, _PER_ROW)
    block = Block.of(
        indptr, (near % _ROWS).astype("i4"), np.ones(count, "f4"), (_ROWS,) * 2
    )
    everything = RowSet.spliced([((0, _ROWS), None)], _ROWS)

    def rows(width: int) -> Rows:
        B = np.ones((_ROWS, width), "f4")
        return Rows([B], [(0, _ROWS)], _ROWS, TileFormat(0, (width,), B.dtype))

    def product(B: Rows) -> None:
        out = cpu.empty((_ROWS, B.width), np.dtype("f4"), 1 << 30)
        cpu.multiply(block, 0, B, out, accumulate=False)

    def mean_time(work: Callable[[], Any]) -> float:
        work()
        start, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - start < seconds:
            work()
            runs += 1
        return (time.perf_counter() - start) / runs

    narrow, wide = rows(_NARROW), rows(_WIDE)
    return [
        mean_time(lambda: product(narrow)),
        mean_time(lambda: product(wide)),
        mean_time(lambda: cpu.pack(wide, everything, 1 << 30)),
    ]


def _link(
    client: Client, cluster: ClusterState, pairs: Sequence[tuple[int, int]]
) -> tuple[float, float]:
    """Bytes a second for each pair, and the latency, while all pairs send at once."""

    def seconds(size: int) -> float:
        def on(worker: int, *call: Any) -> Any:
            return client.submit(*call, workers=[cluster.addresses[worker]], pure=False)

        messages = [on(sender, _noise, size) for sender, _ in pairs]
        wait(messages)
        fetches = [
            on(
                receiver,
                _time_fetch,
                Elsewhere(message.key, (cluster.addresses[sender],)),
            )
            for (sender, receiver), message in zip(pairs, messages, strict=True)
        ]
        return float(max(client.gather(fetches)))

    latency, size = min(seconds(8) for _ in range(8)), _FIRST_BYTES
    while (taken := seconds(size)) < latency + _LONG_ENOUGH and size < _MOST_BYTES:
        size *= 4
    taken = statistics.median([taken, seconds(size), seconds(size)])
    return size / max(taken - latency, 1e-4), latency


def _time_fetch(message: Elsewhere) -> float:
    """The seconds to fetch a message as a product would, but never by shared memory."""
    start = time.perf_counter()
    with contextlib.suppress(Lost):
        next(Fetcher().fetch([[message]]))
        return time.perf_counter() - start
    raise OSError(
        f"{message.holders[0]} was lost while the cluster was being calibrated"
    )


def _noise(size: int) -> np.ndarray:
    """Bytes that Dask can't compress."""
    return np.random.default_rng().integers(2**63, size=size // 8)


def _nothing(*inputs: Any) -> None:
    return None
