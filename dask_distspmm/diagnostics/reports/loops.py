"""A loop as the scheduler follows it, from the samples that its ranks send."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_distspmm.diagnostics.reports.diagnosis import is_fused
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.diagnostics.reports.runs import FRESH_SECONDS, Run, diagnosed
from dask_distspmm.diagnostics.reports.times import (
    filled,
)
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.outlook import Outlook
from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime.records import (
    IDLE,
    WAITING,
    Hop,
    Note,
    Sample,
)


class Loop(Run):
    """A call of `spmd` or of a solver, or a fused chain. Its ranks time themselves."""

    kind = "loop"

    def __init__(self, name: str, note: Note, alive: Mapping[str, Any]) -> None:
        super().__init__(name, note, alive)
        self.serves, self.samples = note.serves, dict[int, Sample]()
        #: Only then are its hops and its bytes known beforehand.
        self.is_fused = is_fused(note.plan)
        awaited = "caller" if note.serves else self.clues.awaited
        self.clues = self.clues._replace(awaited=awaited, outlook=_shares(note.plan))
        #: For each rank: when it was last heard of, and what a second had gone to since
        #: the time before, by kind.
        self.heard: dict[int, tuple[float, np.ndarray]] = {}

    @property
    def hop(self) -> int:
        """The number of the latest that the first rank has begun, or 0."""
        return max((hop.last for hop in self.hops()), default=0)

    @property
    def progress(self) -> float:
        if self.ended or not self.is_fused:
            return super().progress
        return max(self.hop - 1, 0) / self.plan.hops

    @property
    def text(self) -> str:
        """The first rank's latest word of progress."""
        return self.samples[0].text if 0 in self.samples else ""

    def sample(self, rank: int, sample: Sample) -> None:
        before = self.samples[rank].seconds if rank in self.samples else 0
        recent = np.subtract(sample.seconds, before).clip(0)
        self.samples[rank], self.final = sample, None
        self.heard[rank] = (time.time(), recent / (recent.sum() or 1))
        if sample.shortfall:
            self.ending = "convergence"
            self.clues = self.clues._replace(shortfall=sample.shortfall)
        self.admit(sample.address)
        self.note("peak_memory", sample.memory)

    def end(self, state: str) -> None:
        closed = self.serves and state == "cancelled"
        super().end("finished" if closed else state)

    def _is_silent(self) -> bool:
        since = time.time() - FRESH_SECONDS
        heard = sum(when > since for when, _ in self.heard.values())
        return heard < self.plan.topology.workers

    def hops(self) -> tuple[Hop, ...]:
        if 0 not in self.samples or not self.samples[0].hops:
            return ()
        *past, last = self.samples[0].hops
        return (*past, last._replace(state=self.state))

    def planned(self, numbers: Mapping[str, int], network: Network) -> Plan:
        """Unless fused, the rows of its halo plans times the width of each hop so far."""
        if self.is_fused:
            return self.plan
        traffic = np.zeros((len(numbers),) * 2, "i8")
        for sample in self.samples.values():
            for receiver, size, _ in sample.traffic:
                traffic[numbers[sample.address], numbers[receiver]] += size
        none = np.zeros_like(traffic)
        return dataclasses.replace(
            self.plan,
            topology=network,
            traffic=traffic,
            exact=True,
            relocation=none,
            holdings=none[0],
        )

    def report(self) -> Report:
        if not self.final:
            self.traffic.clear()
            for sample in self.samples.values():
                for receiver, _, size in sample.traffic:
                    self.admit(receiver)
                    self.send(sample.address, receiver, size)
        report = super().report()
        if self.serves and not self.ended:  # its caller has waited for every product
            report = dataclasses.replace(report, state="finished", progress=1.0)
            return diagnosed(report, self.clues_now())
        return report

    def _times(self, seconds: float) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
        spent = np.zeros((len(self.workers.known), IDLE))
        now = self.started + seconds
        spent[:, WAITING] = max(min(self.inputs.awaited_until(), now) - self.started, 0)
        for rank, sample in self.samples.items():
            row, (heard, lately) = (
                spent[self.workers.known[sample.address]],
                self.heard[rank],
            )
            began = heard - sum(sample.seconds)
            row[WAITING] = min(row[WAITING], max(began - self.started, 0))
            row += sample.seconds
            if self.state != "finished":  # so its last sample is yet to come
                row += lately * min(max(now - heard, 0), FRESH_SECONDS)
        return filled(spent, seconds), []


def _shares(plan: Plan) -> Outlook:
    """Of a loop, whose plan has one tile for each rank."""
    is_square = plan.shape[0] == plan.shape[1]
    rows = np.diff(plan.tile_bounds).tolist() if is_square else ()
    nonzeros = plan.density.sum(1).tolist() if plan.nnz is not None else ()
    if not len(plan.density) == len(plan.tile_bounds) - 1 == plan.topology.workers:
        return Outlook()
    return Outlook(tuple(rows), tuple(nonzeros))
