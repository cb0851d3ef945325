"""The tasks that work out one exchange's routes from A alone::

    blocks -+- needs (what is left of them) - needs of the node
            |    |
            +- cut - deal (one cover for each trade) - hold (on B's owners)

A prepared matrix keeps ``needs`` and ``hold`` on the workers for later products.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.graph import tasks, trading
from dask_distspmm.graph.inputs import Inputs
from dask_distspmm.graph.layer import Tasks
from dask_distspmm.planning.pipeline import Exchange
from dask_distspmm.planning.schedule import Wave


class Routing:
    def __init__(
        self, layer: Tasks, inputs: Inputs, waves: Sequence[Wave], exchange: Exchange
    ) -> None:
        self.layer, self.inputs, self.trades = layer, inputs, exchange.trades
        self.only_sums = exchange.only_sums
        self.waves = {wave.worker: wave for wave in waves}
        tiles = inputs.problem.tile_lengths if self.trades else None
        #: Not the product's: products with other dense operands share these tasks.
        self.token = tokenize(
            inputs.blocks_token, repr((waves, self.trades, self.only_sums, tiles))
        )
        self.needing, self.owning = defaultdict(list), defaultdict(list)
        #: For each collector and needer, the owners that send it partial rows.
        self.senders: dict[tuple[int, int], list[int]] = defaultdict(list)
        for n, trade in enumerate(self.trades):
            for owner, _ in trade.owners:
                self.owning[owner].append(n)
            for needer, collector in zip(trade.needers, trade.collectors, strict=True):
                self.needing[needer].append(n)
                self.senders[collector, needer] += [owner for owner, _ in trade.owners]

    def needs(self, audience: tuple[int, ...] | None) -> Task | TaskRef:
        """The rows of B that are to be sent to some workers."""
        if audience is None:
            return Task(None, tasks.every_row, self.inputs.total)
        worker = audience[0]
        key = self._key("needs", worker, len(audience))
        if key in self.layer:
            return TaskRef(key)
        if len(audience) > 1:
            each = List(*(self.needs((one,)) for one in audience))
            return self._keep(key, worker, tasks.union, each)
        blocks = self.waves[worker].blocks
        used = self.inputs.prepared_needs(blocks)
        where = (self.inputs.total, self.inputs.product.on_device)
        if worker not in self.needing:
            return used or self._keep(
                key, worker, tasks.needs, *self.inputs.blocks(blocks), *where
            )
        every = used or Task(None, tasks.needs, *self.inputs.blocks(blocks), *where)
        spared = List(*(self._share(n, trading.SPARED) for n in self.needing[worker]))
        return self._keep(key, worker, trading.remaining, every, spared)

    def held(self, owner: int) -> TaskRef:
        """The nonzeros that an owner multiplies for others."""
        key = self._key("hold", owner)
        if key in self.layer:
            return TaskRef(key)
        trades = [self.trades[n] for n in self.owning[owner]]
        collectors = [
            {
                job: collector
                for needer, collector in zip(t.needers, t.collectors, strict=True)
                for job in self.jobs(needer)
            }
            for t in trades
        ]
        shares = List(*(self._share(n, owner) for n in self.owning[owner]))
        on_device = self.inputs.product.on_device
        return self._keep(key, owner, trading.hold, shares, collectors, on_device)

    def jobs(self, worker: int) -> list[tasks.JobId]:
        return [(job.strip, job.columns[0]) for job in self.waves[worker].jobs]

    def _key(self, step: str, *index: int) -> Any:
        return (f"spmm-{step}-{self.token}", *index)

    def _keep(self, key: Any, worker: int, *call: Any) -> TaskRef:
        return self.layer.add(key, worker, *call, anchor=self.inputs.anchor)

    def _by_tile(self, labelled: Sequence[tuple[int, tuple[int, ...]]]) -> np.ndarray:
        labels = np.full(len(self.inputs.problem.tile_lengths), -1, "i4")
        for label, tiles in labelled:
            labels[list(tiles)] = label
        return labels

    def _cut(self, worker: int, n: int) -> Task | TaskRef:
        key = self._key("cut", worker)
        if key not in self.layer:
            jobs = (
                List(name, *self.inputs.blocks(job.blocks))
                for name, job in zip(
                    self.jobs(worker), self.waves[worker].jobs, strict=True
                )
            )
            trades = self._by_tile(
                [(m, t) for m in self.needing[worker] for _, t in self.trades[m].owners]
            )
            bounds = self.inputs.problem.tile_bounds
            on_device = self.inputs.product.on_device
            self.layer.add(
                key, worker, trading.cut, List(*jobs), bounds, trades, on_device
            )
        if worker == self._dealer(n):
            return Task(None, operator.getitem, TaskRef(key), n)
        part = self._key("cut", worker, n)
        return self.layer.add(part, worker, operator.getitem, TaskRef(key), n)

    def _dealer(self, n: int) -> int:
        needers = self.trades[n].needers
        return needers[n % len(needers)]

    def _share(self, n: int, whose: int) -> TaskRef:
        """Part of a deal, as a key of its own so that only that part travels."""
        trade, dealer, key = self.trades[n], self._dealer(n), self._key("deal", n)
        if key not in self.layer:
            cuts = List(*(self._cut(needer, n) for needer in trade.needers))
            where = (self.inputs.problem.tile_bounds, self._by_tile(trade.owners))
            self.layer.add(key, dealer, trading.deal, cuts, *where, self.only_sums)
        part = self._key("deal", n, whose)
        return self.layer.add(part, dealer, operator.getitem, TaskRef(key), whose)
