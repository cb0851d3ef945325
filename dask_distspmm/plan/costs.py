"""The cost model: how long one round of one panel takes.

Workers multiply while rows travel. Only packing the first message and multiplying by the
last can't overlap. So the time is the longer of two: the busiest worker's, and the
busiest link's plus those two ends. More steps shorten the ends, but cost more messages
and more passes over A. Those costs count for the link too, which idles while a worker is
slow to ask or to answer.

On GPUs only a loop overlaps, and only the nonzeros that meet a rank's own rows. A lazy
product packs, copies and multiplies on one stream, so there the times add up.
"""

from __future__ import annotations

import numpy as np

from dask_distspmm.plan.flow import Flow
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.program import bytes_sent

#: Seconds per nonzero to find a vertex cover and move the nonzeros, always on the host.
_COVER_SECONDS = 4e-7
#: A prepared matrix's routes are amortized over this many products.
_REUSES = 20
#: The latency of a message in a loop, where rows are sent without a request.
_LOOP_LATENCY = 2e-5
#: Bytes of the row number that travels with a partial row.
_NUMBER_BYTES = 4


def traffic(problem: Problem, flow: Flow) -> np.ndarray:
    """The bytes that a flow sends for one panel, by sender and receiver."""
    return bytes_sent(problem, flow.rows, flow.sums, flow.method.narrow)


def link_seconds(problem: Problem, sent: np.ndarray) -> tuple[float, float]:
    """The seconds of the busiest link between nodes, and of the busiest within a node."""
    network = problem.network
    slow, fast = busiest_links(network, sent)
    return (
        slow + network.between.latency * (slow > 0),
        fast + network.within.latency * (fast > 0),
    )


def busiest_links(network: Network, sent: np.ndarray) -> tuple[float, float]:
    """`link_seconds`, without any latency."""
    inside = sent * network.same_node
    across = network.by_node(network.by_node(sent - inside).T)
    slow, fast = (
        max(amounts.sum(0).max(), amounts.sum(1).max()) / link.bandwidth
        for amounts, link in [(across, network.between), (inside, network.within)]
    )
    return float(slow), float(fast)


class Costs:
    """One flow's costs, ready to be priced for any number of steps."""

    def __init__(self, problem: Problem, flow: Flow, jobs: int) -> None:
        self.problem, self.flow, self.jobs = problem, flow, jobs
        network, demand, speeds = problem.network, flow.demand, problem.network.speeds
        self.row = problem.row_bytes / speeds.copy
        sent = traffic(problem, flow) + flow.sums * _NUMBER_BYTES
        #: For each worker, the number of messages that it asks for if none is split.
        self.peers = (flow.rows > 0).sum(0) + (flow.sums > 0).sum(0)
        self.packing = (flow.packed + flow.sums.sum(1)) * self.row
        if problem.shares_memory:
            sent = sent * ~network.same_node
            self.packing = self.packing + flow.lent * problem.lending * self.row
        self.slow, self.fast = link_seconds(problem, sent)
        if speeds.are_gpus and problem.is_loop:  # a loop sends no requests
            self.slow, self.fast = busiest_links(network, sent)
        self.copying = (sent.sum(0) + sent.sum(1)) / speeds.socket

        self.nonzeros = demand.nonzeros.sum(1)
        # The tiles that arrive too late to be multiplied in the first step.
        late = flow.direct if network.nodes == 1 else ~network.same_node[:, flow.owners]
        if speeds.are_gpus:
            late = flow.owners != np.arange(network.workers)[:, None]
        self.late = np.maximum((demand.nonzeros * late).sum(1) - flow.given_up, 0)
        self.per_nonzero = speeds.nonzero + problem.row_bytes * speeds.nonzero_byte
        multiplied = np.maximum(self.nonzeros - flow.given_up, 0) + flow.taken_on
        # Each row of B is read from memory about once, which is half of a copy.
        rows = demand.by_worker.sum(1) / 2 + demand.heights
        self.multiplying = multiplied * self.per_nonzero + rows * self.row
        self.making = flow.taken_on * self.per_nonzero
        self.adding = 1.5 * flow.sums.sum(0) * self.row
        self.covering = self._busiest((demand.nonzeros * flow.coupled).sum(1))
        self.covering *= _COVER_SECONDS / problem.panels
        self.covering /= _REUSES if problem.prepared else 1

    def seconds(self, steps: int) -> float:
        """The predicted time in ``steps`` steps, without the scheduler's overhead."""
        network, heights = self.problem.network, self.flow.demand.heights
        later, threads = max(steps - 1, 1), self.problem.threads_per_worker
        threads = 1 if network.speeds.are_gpus else threads
        per_step = self.late / later
        touched = heights * -np.expm1(-per_step / np.maximum(heights, 1))
        passes = (steps - 1) * (
            self.nonzeros * network.speeds.nonzero + touched * self.row
        )
        work = (self.packing + self.multiplying + self.adding) / threads
        # Latency is measured while all workers ask at once, so it includes crowding
        # already.
        latency = _LOOP_LATENCY if self.problem.is_loop else network.within.latency
        asking = self.peers * self._pieces(steps) * latency
        stepping = passes / threads + asking / network.speeds.crowding
        last = self.multiplying
        if steps > 1:
            last = per_step * self.per_nonzero + touched * self.row
        ends = (self.packing + self.making + self.adding) / later + last
        relaying = self.fast / later if self.flow.crossing.any() else 0
        busy = self._busiest(work + stepping + self.copying)
        moving = max(self.slow + relaying, self.fast)
        if network.speeds.are_gpus and not self.problem.is_loop:
            return self.covering + busy + moving
        return self.covering + max(
            busy, self._busiest(ends / threads + stepping) + moving
        )

    def tasks(self) -> float:
        # Routes that a prepared matrix already has still pass through the scheduler.
        routing = self._routing() / (3 if self.problem.prepared else 1)
        return self.jobs + routing * self.problem.network.workers

    def hops(self) -> int:
        """The length of the longest chain of dependent tasks."""
        return 1 + (0 if self.problem.prepared else self._routing())

    def _routing(self) -> int:
        """The number of halo tasks on each worker."""
        relays, packs = self.flow.crossing.any(), self.flow.packed.any()
        return 3 if self.flow.couplings else int(relays) * (1 + int(packs))

    def _pieces(self, steps: int) -> int:
        """The number of pieces into which each message is cut."""
        network = self.problem.network
        sources = (network.nodes - 1) or network.workers - 1
        return max((steps - 1) // max(sources, 1), 1)

    def _busiest(self, seconds: np.ndarray) -> float:
        """The time until all workers finish, allowing for workers that share cores."""
        crowding = self.problem.network.speeds.crowding
        return float(max(seconds.max(), seconds.mean() * crowding))
