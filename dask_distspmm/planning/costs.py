"""The cost model: how long one round of one panel takes.

Workers pack, then multiply while rows travel. What can't overlap is the packing before
the first message and the multiplying after the last, so the time is that of the busiest
worker or that of the busiest link with those two ends, whichever is longer. Cutting the
work into more pieces shortens the ends, and costs tasks and passes over memory.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dask_distspmm.planning.flow import Flow
from dask_distspmm.planning.problem import Problem

#: A nonzero's part in finding a cover and moving, in nonzeros multiplied by a vector.
_COVER_COST = 250
#: Products over which a prepared matrix is taken to spread the cost of its routes.
_REUSES = 20
#: What a transfer takes of the scheduler's time, in tasks.
_TRANSFER_COST = 0.2
#: Bytes of the row number that travels with a partial row.
_NUMBER_BYTES = 4


class Pieces(NamedTuple):
    """How finely the pipeline is cut."""

    #: Passes over each block, each by the rows that have arrived by then.
    steps: int = 1
    #: Ranges of columns into which each of B's own panels is cut.
    panels: int = 1


def traffic(problem: Problem, flow: Flow) -> np.ndarray:
    """Bytes of values for one panel, by sender and receiver."""
    halved = flow.method.narrow & ~problem.network.same_node
    sent = flow.rows * problem.row_bytes + flow.sums * problem.result_row_bytes
    return np.asarray(sent / (1 + halved))


def link_seconds(problem: Problem, sent: np.ndarray) -> tuple[float, float]:
    """How long the busiest link of the slow tier is busy, and that of the fast one."""
    network = problem.network
    inside = sent * network.same_node
    across = network.by_node(network.by_node(sent - inside).T)
    slow, fast = (
        max(amounts.sum(0).max(), amounts.sum(1).max()) / link.bandwidth
        + link.latency * amounts.any()
        for amounts, link in [(across, network.between), (inside, network.within)]
    )
    return float(slow), float(fast)


class Costs:
    """One flow's costs, ready to be priced for any `Pieces`."""

    def __init__(self, problem: Problem, flow: Flow, jobs: int) -> None:
        self.problem, self.flow, self.jobs = problem, flow, jobs
        network, demand, speeds = problem.network, flow.demand, problem.network.speeds
        self.row = problem.row_bytes / speeds.copy
        sent = traffic(problem, flow) + flow.sums * _NUMBER_BYTES
        self.slow, self.fast = link_seconds(problem, sent)
        # Each peer costs a worker a request of its own.
        self.busy = float((sent > 0).sum(0).max() * network.within.latency)
        if speeds.copies_transfers:
            copied = self._busiest((sent.sum(0) + sent.sum(1)) / 2, crowded=False)
            self.busy += copied / network.within.bandwidth

        self.nonzeros = demand.nonzeros.sum(1)
        # What isn't multiplied in the first step.
        late = flow.direct if network.nodes == 1 else ~network.same_node[:, flow.owners]
        self.late = np.maximum((demand.nonzeros * late).sum(1) - flow.given_up, 0)
        self.per_nonzero = speeds.nonzero + problem.row_bytes * speeds.nonzero_byte
        multiplied = np.maximum(self.nonzeros - flow.given_up, 0) + flow.taken_on
        # Each row of B is read from memory about once, which is half of a copy.
        rows = demand.by_worker.sum(1) / 2 + demand.heights
        self.multiplying = multiplied * self.per_nonzero + rows * self.row
        self.packing = (flow.packed + flow.sums.sum(1)) * self.row
        self.unpacked = np.maximum(flow.rows.sum(1) - flow.packed, 0) * self.row
        # Where partial rows are most of the traffic, the link waits for them to be made.
        self.making = (
            flow.taken_on * self.per_nonzero * (flow.sums.sum() > flow.rows.sum())
        )
        self.adding = 1.5 * flow.sums.sum(0) * self.row
        self.covering = self._busiest((demand.nonzeros * flow.traded).sum(1))
        self.covering *= _COVER_COST * speeds.nonzero / problem.panels
        self.covering /= _REUSES if problem.prepared else 1

    def seconds(self, pieces: Pieces) -> float:
        """Without the cost of submitting, and of handing on from task to task."""
        speeds, heights = self.problem.network.speeds, self.flow.demand.heights
        steps, panels = pieces
        per_step = self.late / max(steps - 1, 1)
        touched = heights * -np.expm1(-per_step / np.maximum(heights, 1))
        passes = (steps * panels - 1) * self.nonzeros * speeds.nonzero
        passes = passes + ((steps - 1) * touched + (panels > 1) * heights) * self.row
        # A tile that would go whole has to be copied to be cut.
        packing = self.packing + (panels > 1) * self.unpacked
        work = packing + self.multiplying + self.adding + passes
        last = self.multiplying
        if steps > 1:
            last = per_step * self.per_nonzero + touched * self.row
        ends = packing + self.making + last + self.adding
        ends = self._busiest(ends / panels + (panels > 1) * heights * self.row)
        two_stages = self.flow.crossing.any()
        relaying = self.fast / (panels * max(steps - 1, 1)) if two_stages else 0
        threads = self.problem.threads_per_worker
        return self.covering + max(
            self._busiest(work) / threads + self.busy,
            ends / threads + max(self.slow + relaying, self.fast),
        )

    def tasks(self, pieces: Pieces) -> int:
        flow, workers = self.flow, self.problem.network.workers
        steps, panels = pieces
        sources = (self.problem.network.nodes - 1) or workers - 1
        cuts = max((steps - 1) // max(sources, 1), 1)
        each: float = flow.messages * cuts + steps * self.jobs + (steps - 1) * workers
        each += int(np.count_nonzero(flow.sums)) + workers * (panels > 1)
        each += _TRANSFER_COST * int(np.count_nonzero(flow.rows + flow.sums))
        # Routes that a prepared matrix already has still pass through the scheduler.
        routing = (4 * flow.trades + 3 * workers) * bool(flow.trades)
        routing += workers * bool(flow.messages)
        return int(each * panels + routing / (3 if self.problem.prepared else 1))

    def hops(self, pieces: Pieces) -> int:
        """The longest chain of tasks."""
        flow = self.flow
        sends = bool(flow.messages or flow.trades)
        routing = 0 if self.problem.prepared else sends + 4 * bool(flow.trades)
        relays = bool(flow.crossing.any())
        return routing + sends + relays + pieces.steps + (pieces.panels > 1)

    def _busiest(self, seconds: np.ndarray, crowded: bool = True) -> float:
        """Workers that share cores are as slow as their total, not as their slowest."""
        crowding = self.problem.network.speeds.crowding
        longest = max(seconds.max(), seconds.mean() * crowding)
        return float(longest if crowded else longest / crowding)
