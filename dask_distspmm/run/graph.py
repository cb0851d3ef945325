"""A plan as Dask tasks. For one panel of B, on a cluster::

    A's blocks - (routes) -+- multiply, on worker 0 - C's chunk
                           X
    B's tiles -------------+- multiply, on worker 1 - C's chunk

Each is a worker's whole `Program`, and the crossing lines are rows that the workers
exchange among themselves. A worker with several chunks has one ``run`` and a ``multiply``
that takes out each. If a strip of A lies on several workers, a ``sum`` makes its chunk.

Where tiles are left to Dask there is simply a ``multiply`` for each job, and a product
that doesn't fit in memory is `stream`'s to build.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
from dask.task_spec import List, TaskRef

from dask_distspmm.kernels.backends import backend
from dask_distspmm.plan.problem import Job, Problem
from dask_distspmm.plan.program import Program
from dask_distspmm.plan.reduction import Sum, reduction
from dask_distspmm.run import engine, steps
from dask_distspmm.run.calls import Label
from dask_distspmm.run.cluster.names import MULTIPLIED, SUMMED
from dask_distspmm.run.cluster.survey import Survey
from dask_distspmm.run.contraction import Contraction
from dask_distspmm.run.inputs import Inputs
from dask_distspmm.run.layer import Tasks
from dask_distspmm.run.messages import Setting
from dask_distspmm.run.options import Options
from dask_distspmm.run.routing import Routing
from dask_distspmm.run.situation import assess, decide
from dask_distspmm.run.stream import transposing
from dask_distspmm.run.stream.builder import Stream
from dask_distspmm.run.stream.messages import TaskMessages

_MOST_ORDERS = 8


def build(product: Contraction, options: Options) -> da.Array:
    """The lazy result. Reads no chunk."""
    return Builder(product, *assess(product, options), options).array()


class Builder:
    def __init__(
        self, product: Contraction, problem: Problem, cluster: Survey, options: Options
    ) -> None:
        if transposing.is_needed(product, problem):
            product, problem = transposing.in_strips(product, problem)
        self.product, self.problem = product, problem
        self.decision = decide(product, problem, options)
        self.schedule = schedule = self.decision.schedule
        self.layer = layer = Tasks(cluster)
        self.inputs = Inputs(product, problem, schedule, layer, self.decision.signature)
        layer.token = self.inputs.token
        self.summed = any(len(jobs) > 1 for jobs in schedule.strips.values())
        self.name = f"{SUMMED if self.summed else MULTIPLIED}-{layer.token}"
        self.routings = [
            [
                Routing(layer, self.inputs, programs, exchange)
                for programs, exchange in zip(
                    round.programs, round.exchanges, strict=True
                )
            ]
            for round in (schedule.rounds if schedule.placements else ())
        ]
        if schedule.streams:
            results = Stream(layer, self.inputs, self.routings, self.name).results
        for panel in range(problem.panels):
            if not schedule.placements:
                self._add_up(panel, self._left_to_dask(panel))
            elif schedule.streams:
                self._add_up(panel, results[panel])
            else:
                self._exchange(panel)
        self.plan = dataclasses.replace(self.decision.plan, n_tasks=len(layer))

    def array(self) -> da.Array:
        self.layer.announce(self.name, self.plan, self.decision.digest)
        chunks = self.product.out_chunks
        meta = backend(self.product.on_device).meta(len(chunks), self.product.dtype)
        return da.Array(self.inputs.graph_with(self.name), self.name, chunks, meta=meta)

    def _is_alone(self, job: Job) -> bool:
        return len(self.schedule.strips[job.strip]) == 1

    def _exchange(self, panel: int) -> None:
        layer, inputs, which = (
            self.layer,
            self.inputs,
            self.schedule.placement_of[panel],
        )
        programs, routing = (
            self.schedule.rounds[0].programs[which],
            self.routings[0][which],
        )
        setting, name = inputs.setting(panel), f"{layer.token}-{panel}"
        far = layer.far(
            layer.key("tiles"),
            {p.worker: _far_labels(p) for p in programs},
            lambda label: (
                inputs.tile(panel, label[1])
                if label[0] == "tile"
                else routing.routes(label[1])
            ),
        )
        results = {}
        for order in self._orders(which, setting):
            program, finals = order.program, order.finals
            worker, jobs = program.worker, program.jobs
            arguments = (
                name,
                order,
                routing.routes(worker, inline=self.problem.panels == 1),
                *map(inputs.block, program.blocks),
                *(inputs.tile(panel, tile) for tile in program.own_tiles),
                far[worker],
            )
            keys = [self.product.out_key(self.name, panel, job.strip) for job in jobs]
            if finals == (True,):
                layer.add(keys[0], worker, engine.run_one, *keys, *arguments, far=True)
                continue
            key = layer.key("multiply" if self.summed else "run")
            results[worker] = layer.add(key, worker, engine.run, *arguments, far=True)
            for key, job, final in zip(keys, jobs, finals, strict=True):
                if final:
                    call = (operator.getitem, results[worker], job.id)
                    layer.add(key, worker, *call, urgent=True)

        totals = self._totals(panel)
        strips = self.schedule.strips
        far = layer.far(
            layer.key("results"),
            {
                strip: [("results", job.worker or 0) for job in strips[strip]]
                for strip in totals
            },
            lambda label: results[label[1]],
        )
        for strip, total in totals.items():
            key = self.product.out_key(self.name, panel, strip)
            terms = (f"{name}-{strip}", total, setting, far[strip])
            layer.add(key, total.worker, engine.add_up, *terms, far=True, urgent=True)

    def _orders(self, which: int, setting: Setting) -> list[engine.Order]:
        """Kept with the decision, so that an iteration pickles them once."""
        orders, programs = self.decision.orders, self.schedule.rounds[0].programs[which]
        if (found := orders.get((which, setting))) is None:
            lends = self._lends(programs)
            found = [
                engine.Order(
                    p,
                    setting,
                    tuple(self.inputs.offsets(job.blocks) for job in p.jobs),
                    tuple(map(self._is_alone, p.jobs)),
                    lends,
                )
                for p in programs
            ]
            if len(orders) >= _MOST_ORDERS:
                orders.clear()
            orders[which, setting] = found
        return found

    def _lends(self, programs: Sequence[Program]) -> bool:
        """Whether a product with this result as B would read whole tiles of a neighbour."""
        problem = self.problem
        return (
            problem.shares_memory
            and sum(problem.row_lengths) == sum(problem.tile_lengths)
            and self.decision.plan.choices["granularity"].value != "fine"
            and any(step.routes for program in programs for step in program.steps)
        )

    def _left_to_dask(self, panel: int) -> dict[Job, TaskRef]:
        results, inputs, setting = {}, self.inputs, self.inputs.setting(panel)
        for round in self.schedule.rounds:
            (wave,), (((step,),), *_) = round.waves, round.exchanges[0]
            rows = inputs.gathered(panel, step.tiles, wave.worker, len(wave.jobs))
            for job in wave.jobs:
                key, output = self.layer.key("multiply"), setting.partial
                if self._is_alone(job):
                    key = self.product.out_key(self.name, panel, job.strip)
                    output = setting.output
                call = (
                    steps.multiply_at_once,
                    *inputs.blocks(job.blocks),
                    rows,
                    output,
                )
                results[job] = self.layer.add(key, job.worker, *call)
        return results

    def _totals(self, panel: int) -> dict[int, Sum]:
        """How to add up each strip that has several jobs."""
        network, stages = self.problem.network, self.schedule.stages
        return {
            strip: reduction(jobs, strip + panel, network, stages)
            for strip, jobs in self.schedule.strips.items()
            if len(jobs) > 1
        }

    def _add_up(self, panel: int, results: dict[Job, TaskRef]) -> None:
        """By a tree of tasks, so that a stream's partial results don't pile up."""
        setting: Setting = self.inputs.setting(panel)
        messages = TaskMessages(self.layer, self.inputs, panel, results=results)
        for strip, total in self._totals(panel).items():
            call: tuple[Any, ...] = (
                List(*messages.terms(total)),
                setting.output,
                total.part,
            )
            key = self.product.out_key(self.name, panel, strip)
            self.layer.add(key, total.worker, steps.add, *call, urgent=True)


def _far_labels(program: Program) -> list[Label]:
    tiles = [("tile", tile) for tile in program.far_tiles]
    return tiles + [("routes", worker) for worker in program.helpers]
