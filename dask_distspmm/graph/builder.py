"""A schedule as Dask tasks. For one wave and one panel, on a cluster::

    A's chunk - check -+- needs - pack (on each owner) - receive -+
                       |                                          |
    B's local tiles ---+- local ----------------------------------+- multiply - C's chunk

Where whole tiles are read, only ``check`` and ``multiply`` remain. ``sum`` follows if
a strip of A has several jobs.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.cluster.pinning import pinned_task
from dask_distspmm.graph import tasks
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.graph.inputs import Inputs
from dask_distspmm.graph.situation import assess
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.options import Options
from dask_distspmm.planning.schedule import Job, Wave, batched, make_schedule

#: Partial results added by one task.
_FAN_IN = 4
#: Up to this many readers, or things read, each reader may refer to each thing.
_FEW = 4


def build(product: Contraction, options: Options) -> da.Array:
    """The lazy result. Reads no chunk."""
    return _Builder(product, options).array()


class _Builder:
    def __init__(self, product: Contraction, options: Options) -> None:
        self.product = product
        self.final = tasks.Output(product.dtype, product.out_axis, product.on_device)
        self.partial = tasks.Output(
            product.dtype, product.out_axis, product.on_device, final=False
        )
        problem, self.cluster = assess(product)
        self.schedule = make_schedule(problem, options.granularity)
        self.inputs = Inputs(product, problem, self.schedule, self.cluster)
        # Keys name tasks, so they must differ whenever the schedule does.
        self.token = tokenize(self.inputs.token, product.out_axis, repr(self.schedule))
        self.strips: dict[int, list[Job]] = defaultdict(list)
        for wave in self.schedule.waves:
            for job in wave.jobs:
                self.strips[job.strip].append(job)
        summed = any(len(jobs) > 1 for jobs in self.strips.values())
        self.name = f"{tasks.RESULT_NAMES[summed]}-{self.token}"
        self.layer: dict[Key, Any] = {}
        self.readers = self.schedule.readers()
        self.gathered: dict[tuple[Any, ...], Task | TaskRef] = {}

    def array(self) -> da.Array:
        waves = self.schedule.waves
        needs = [self._needs(n, wave) for n, wave in enumerate(waves)]
        for panel in range(len(self.product.panels)):
            messages = self._pack(panel, needs)
            sent: dict[tuple[int | None, int], list[TaskRef]] = defaultdict(list)
            for wave, inbox in zip(waves, messages, strict=True):
                for route, message in zip(
                    wave.supplies[panel].routes, inbox, strict=True
                ):
                    sent[route.owner, wave.turn].append(message)
            for n, wave in enumerate(waves):
                self._multiply(
                    n, panel, needs[n], messages[n], sent[wave.worker, wave.turn]
                )
            for strip, jobs in self.strips.items():
                if len(jobs) > 1:
                    self._sum(panel, strip, jobs)
        graph = self.inputs.graph_with(self.name, self.layer)
        chunks = self.product.out_chunks
        meta = backend(self.product.on_device).meta(len(chunks), self.product.dtype)
        return da.Array(graph, self.name, chunks, meta=meta)

    def _key(self, step: str, *index: int) -> Key:
        return (f"spmm-{step}-{self.token}", *index)

    def _add(
        self, key: Key, worker: int | None, function: Callable[..., Any], *args: Any
    ) -> TaskRef:
        self.layer[key] = pinned_task(key, self.cluster.pin(worker), function, *args)
        return TaskRef(key)

    def _shared(
        self,
        key: Key,
        worker: int | None,
        readers: int,
        function: Callable[..., Rows],
        arrays: List,
        *args: Any,
    ) -> Task | TaskRef:
        """Rows for several tasks: in a task of their own, if that saves many edges."""
        if min(readers, len(arrays.args)) > _FEW:
            return self._add(key, worker, function, arrays, *args)
        return Task(None, function, arrays, *args)

    def _gather(
        self, panel: int, tiles: tuple[int, ...], worker: int | None
    ) -> Task | TaskRef:
        which = (panel, tiles, worker)
        if which not in self.gathered:
            self.gathered[which] = self._shared(
                self._key("gather", len(self.gathered)),
                worker,
                self.readers[which],
                tasks.gather,
                *self.inputs.tiles(panel, tiles),
            )
        return self.gathered[which]

    def _needs(self, n: int, wave: Wave) -> TaskRef | None:
        if not any(supply.routes for supply in wave.supplies):
            return None
        return self.inputs.prepared_needs(wave.blocks) or self._add(
            self._key("needs", n),
            wave.worker,
            tasks.needs,
            *self.inputs.blocks(wave.blocks),
            self.inputs.total,
            self.product.on_device,
        )

    def _pack(self, panel: int, needs: Sequence[TaskRef | None]) -> list[list[TaskRef]]:
        """Each wave's messages."""
        return [
            [
                self._add(
                    self._key("pack", panel, route.owner, n),
                    route.owner,
                    tasks.pack,
                    self._gather(panel, route.tiles, route.owner),
                    needs[n],
                )
                for route in wave.supplies[panel].routes
            ]
            for n, wave in enumerate(self.schedule.waves)
        ]

    def _multiply(
        self,
        n: int,
        panel: int,
        needs: TaskRef | None,
        received: Sequence[TaskRef],
        sent: Sequence[TaskRef],
    ) -> None:
        wave = self.schedule.waves[n]
        supply = wave.supplies[panel]

        sources = []
        if supply.whole or not received:
            sources.append(self._gather(panel, supply.whole, wave.worker))
        if received:
            spans = [self.inputs.spans(route.tiles) for route in supply.routes]
            where = (spans, self.inputs.total, self.product.layout(panel), needs)
            task = (self._key("unpack", panel, n), wave.worker, len(wave.jobs))
            sources.append(self._shared(*task, Rows.unpacked, List(*received), *where))
        overlaps = len(sources) == 2
        if overlaps:
            arrival = self._add(
                self._key("receive", panel, n),
                wave.worker,
                tasks.receive,
                needs,
                *received,
            )

        for job in wave.jobs:
            blocks = self.inputs.blocks(job.blocks)
            index = (panel, job.strip, job.columns[0])
            if len(self.strips[job.strip]) == 1:
                key, output = (
                    self.product.out_key(self.name, panel, job.strip),
                    self.final,
                )
            else:
                key, output = self._key("multiply", *index), self.partial
            waits: tuple[TaskRef, ...] = ()
            if overlaps:
                local = (*blocks, sources[0], output, *sent)
                started = self._add(
                    self._key("local", *index), job.worker, tasks.start, *local
                )
                waits = (started, arrival)
            self._add(
                key, job.worker, tasks.multiply, *blocks, List(*sources), output, *waits
            )

    def _sum(self, panel: int, strip: int, jobs: Sequence[Job]) -> None:
        """Add partial results in a fixed order, each worker's own first."""
        steps = itertools.count()

        def reduce(
            terms: list[TaskRef], worker: int | None, most: int
        ) -> list[TaskRef]:
            while len(terms) > most:
                terms = [
                    self._add(
                        self._key("add", panel, strip, next(steps)),
                        worker,
                        tasks.add,
                        List(*batch),
                        self.partial,
                    )
                    if len(batch) > 1
                    else batch[0]
                    for batch in batched(terms, _FAN_IN)
                ]
            return terms

        by_worker = defaultdict(list)
        for job in jobs:
            by_worker[job.worker].append(
                TaskRef(self._key("multiply", panel, strip, job.columns[0]))
            )
        most = _FAN_IN if len(by_worker) == 1 else 1
        terms = [
            t for worker, own in by_worker.items() for t in reduce(own, worker, most)
        ]
        owner = list(by_worker)[(strip + panel) % len(by_worker)]
        key = self.product.out_key(self.name, panel, strip)
        self._add(
            key, owner, tasks.add, List(*reduce(terms, owner, _FAN_IN)), self.final
        )
