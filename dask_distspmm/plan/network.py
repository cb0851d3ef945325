"""The cluster as the planner sees it: workers by node, links, and the workers' speeds.

The *slow tier* links the nodes, and the *fast tier* links the workers of one node.
Workers are numbered node by node.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Link(NamedTuple):
    name: str
    #: Bytes a second in one direction: for a whole node on the slow tier, and for each
    #: worker on the fast one.
    bandwidth: float
    #: Seconds for each message.
    latency: float


class Speeds(NamedTuple):
    """Speeds of workers and scheduler. The defaults suit one core of an x86 server."""

    #: Seconds to submit a graph and hear of its end; from a task's end to the start of
    #: its dependent; and of the scheduler's time for each task.
    submit: float = 12e-3
    hop: float = 4e-3
    task: float = 1.5e-3
    #: Seconds to multiply by a nonzero: a fixed part, and a part per byte of B's row.
    nonzero: float = 1.5e-9
    nonzero_byte: float = 1.2e-11
    #: Bytes a second that a worker copies into new memory.
    copy: float = 4e9
    #: How much slower each worker is when all of them work.
    crowding: float = 1.0
    #: Whether a transfer takes the worker's own time, as on a CPU and not on a GPU.
    copies_transfers: bool = True

    @property
    def are_gpus(self) -> bool:
        return not self.copies_transfers

    @property
    def socket(self) -> float:
        """Bytes that a worker sends or receives per second of its own CPU time."""
        return self.copy / 2 if self.copies_transfers else math.inf


#: The name of a link whose rate the user gave.
GIVEN = "as given"
#: An unmeasured link between nodes is taken to be slow: moving too little costs less
#: than moving too much.
ETHERNET = Link("Ethernet", 125e6, 1e-3)
#: The default link between the workers of one host.
LOOPBACK = Link("loopback", 1e9, 0.7e-3)
#: Fitted to the times of four products on an H200, with another kernel than ours.
GPU_SPEEDS = Speeds(
    nonzero=1e-11, nonzero_byte=1.1e-13, copy=1.5e12, copies_transfers=False
)


def rated(name: str, nominal: float) -> Link:
    """A link at half of its data sheet's rate, as has been reported for Dask over UCX."""
    return Link(name, nominal / 2, 0.5e-3)


@dataclass(frozen=True)
class Network:
    #: The number of workers on each node.
    sizes: tuple[int, ...] = (1,)
    between: Link = ETHERNET
    within: Link = LOOPBACK
    speeds: Speeds = Speeds()  # noqa: RUF009

    @property
    def nodes(self) -> int:
        return len(self.sizes)

    @property
    def workers(self) -> int:
        return sum(self.sizes)

    @cached_property
    def node_of(self) -> np.ndarray:
        return np.arange(self.nodes).repeat(self.sizes)

    @cached_property
    def same_node(self) -> np.ndarray:
        """For each pair of workers, whether they are on one node."""
        return np.asarray(self.node_of[:, None] == self.node_of)

    @cached_property
    def firsts(self) -> list[int]:
        """The first worker of each node."""
        return np.cumsum([0, *self.sizes[:-1]]).tolist()

    def members(self, node: int) -> range:
        return range(self.firsts[node], self.firsts[node] + self.sizes[node])

    def counterpart(self, worker: int, node: int) -> int:
        """The worker of ``node`` that is paired with ``worker``: that at the same position.

        Between nodes of different sizes, workers are paired round-robin by their global
        numbers.
        """
        home = self.node_of[worker]
        rank = worker - self.firsts[home]
        if self.sizes[home] != self.sizes[node]:
            rank = worker
        return self.firsts[node] + int(rank) % self.sizes[node]

    def by_node(self, by_worker: np.ndarray) -> np.ndarray:
        """Sum an array's first axis, which is by worker, over each node."""
        return np.add.reduceat(by_worker, self.firsts)
