"""A schedule as Dask tasks. For one wave and one panel, on a cluster::

    B's tiles - pack = relay - receive -+      partial - reduce =+
        |                               |                        |
        +--- local ------------- accumulate - ... - multiply ----+- C's chunk

Where whole tiles are read in one step, only ``multiply`` remains. ``add`` and ``sum``
follow if a strip of A has several jobs, and ``join`` if the panel's columns were cut.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
from dask.task_spec import List, TaskRef
from dask.typing import Key

from dask_distspmm.cluster.names import JOINED, RESULT_NAMES
from dask_distspmm.cluster.survey import Survey
from dask_distspmm.graph import tasks, transposing
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.graph.inputs import Inputs
from dask_distspmm.graph.layer import Tasks
from dask_distspmm.graph.messages import Messages
from dask_distspmm.graph.routing import Routing
from dask_distspmm.graph.situation import assess, decide
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.rows import Span
from dask_distspmm.options import Options
from dask_distspmm.planning.pipeline import Step
from dask_distspmm.planning.problem import Job, Problem
from dask_distspmm.planning.reduction import Sum, reduction
from dask_distspmm.planning.schedule import Wave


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
        self.schedule, plan, signature = decide(product, problem, options)
        self.layer = Tasks(cluster)
        self.inputs = Inputs(product, problem, self.schedule, self.layer, signature)
        self.layer.token = self.inputs.token
        self.final = tasks.Output(product.dtype, product.out_axis, product.on_device)
        self.partial = dataclasses.replace(self.final, final=False)
        summed = any(len(jobs) > 1 for jobs in self.schedule.strips.values())
        self.joins = self.schedule.panels > 1
        kind = JOINED if self.joins else RESULT_NAMES[summed]
        self.name = f"{kind}-{self.layer.token}"
        self.routings = [
            [Routing(self.layer, self.inputs, r.waves, e) for e in r.exchanges]
            for r in self.schedule.rounds
        ]
        #: Each job's results, by B's panel and then for each range of its columns.
        self.results: dict[tuple[int, Job], list[TaskRef]] = defaultdict(list)
        self.sums: dict[Sum, TaskRef] = {}
        #: For each step of each panel of each round, the tasks that multiply in it.
        self.turns: list[tuple[Key, ...]] = []
        begun = 0
        for n, round in enumerate(self.schedule.rounds):
            # Given room, a round's blocks load while the round before it is multiplied.
            if self.schedule.packed:
                self._gate(len(self.turns) + self.schedule.window - 1)
            else:
                self._gate(min(len(self.turns), begun + self.schedule.window - 1))
            self.inputs.begin_round(round.waves)
            begun = len(self.turns)
            for panel in range(problem.panels):
                self._exchange(n, panel)
        for panel in range(problem.panels):
            for strip, jobs in self.schedule.strips.items():
                self._finish(panel, strip, jobs)
        self.plan = dataclasses.replace(plan, n_tasks=len(self.layer))

    def array(self) -> da.Array:
        self.layer.announce(self.name, self.plan)
        chunks = self.product.out_chunks
        meta = backend(self.product.on_device).meta(len(chunks), self.product.dtype)
        return da.Array(self.inputs.graph_with(self.name), self.name, chunks, meta=meta)

    def _column_ranges(self, panel: int) -> Sequence[Span | None]:
        if not self.joins:
            return [None]
        width, count = int(self.product.layout(panel).panel[0]), self.schedule.panels
        return list(itertools.pairwise(width * n // count for n in range(count + 1)))

    def _gate(self, turn: int) -> None:
        """Have what is made from now on wait for the step a window before ``turn``."""
        earlier = turn - self.schedule.window
        routed = bool(self.schedule.placements)
        self.layer.gate = self.turns[earlier] if routed and earlier >= 0 else ()

    def _exchange(self, n: int, panel: int) -> None:
        which, round = self.schedule.placement_of[panel], self.schedule.rounds[n]
        exchange, routing = round.exchanges[which], self.routings[n][which]
        ranges = [
            Messages(self.layer, self.inputs, routing, panel, c, self.schedule.narrow)
            for c in self._column_ranges(panel)
        ]
        count, base, window = (
            len(exchange.steps[0]),
            len(self.turns),
            self.schedule.window,
        )
        turns = list(itertools.product(ranges, range(count)))
        returned: dict[Messages, dict[Any, list[TaskRef]]] = {}

        def send(turn: int) -> None:
            messages, step = turns[turn]
            self._gate(base + turn)
            for steps in exchange.steps:
                messages.send(steps[step])
            if step == min(window, count) - 1:
                returned[messages] = messages.returned(self.partial)

        for turn in range(min(window, len(turns))):
            send(turn)
        # A worker packs what others wait for before it begins to multiply.
        first = {
            w.worker: [t for m in ranges[:1] for t in m.sent[w.worker]]
            for w in round.waves
        }
        started: dict[Job, TaskRef] = {}
        ends = {
            wave.worker: count - 1
            if wave.worker in routing.needing
            else max((n for n, step in enumerate(steps) if step != Step()), default=0)
            for wave, steps in zip(round.waves, exchange.steps, strict=True)
        }
        for turn, (messages, step) in enumerate(turns):
            self._gate(base + turn)
            made: list[TaskRef] = []
            for wave, steps in zip(round.waves, exchange.steps, strict=True):
                last = step == ends[wave.worker]
                if not last and steps[step] == Step():
                    continue
                sums = returned[messages].get(wave.worker, []) if last else None
                waits = first.pop(wave.worker, [])
                made += self._multiply(
                    messages, wave, steps[step], started, sums, waits
                )
            keys = tuple(task.key for task in made)
            self.turns.append(keys or (self.turns[-1] if self.turns else ()))
            if turn + window < len(turns):
                send(turn + window)

    def _multiply(
        self,
        messages: Messages,
        wave: Wave,
        step: Step,
        started: dict[Job, TaskRef],
        sums: list[TaskRef] | None,
        waits: Sequence[TaskRef],
    ) -> list[TaskRef]:
        """One step of a wave's jobs; the last, unless ``sums`` is None."""
        panel, begun, made = messages.panel, wave.jobs[0] in started, []
        rows = messages.rows(step, wave.worker, len(wave.jobs), ahead=begun)
        returned = (
            messages.receive(wave.worker, sums) if begun and sums else List(*sums or ())
        )
        # A first step has no earlier one to keep it from running ahead.
        after = () if begun else self.layer.gate
        for job in wave.jobs:
            alone = len(self.schedule.strips[job.strip]) == 1
            output = self.final if alone else self.partial
            output = dataclasses.replace(output, axis=0) if self.joins else output
            call: tuple[Any, ...] = (
                *self.inputs.blocks(job.blocks),
                rows,
                output,
                started.pop(job, None),
            )
            if sums is None:
                key = self.layer.key("accumulate" if call[-1] else "local")
                started[job] = self.layer.add(
                    key, job.worker, tasks.accumulate, *call, *waits, after=after
                )
                made.append(started[job])
                continue
            key = self.layer.key("multiply")
            if alone and not self.joins:
                key = self.product.out_key(self.name, panel, job.strip)
            call += ((job.strip, job.columns[0]), returned, *waits)
            made.append(
                self.layer.add(key, job.worker, tasks.multiply, *call, after=after)
            )
            self.results[panel, job].append(made[-1])
        return made

    def _finish(self, panel: int, strip: int, jobs: Sequence[Job]) -> None:
        key = self.product.out_key(self.name, panel, strip)
        if len(jobs) > 1:
            network, stages = self.problem.network, self.schedule.stages
            self._sum(reduction(jobs, strip + panel, network, stages), panel, key)
        elif self.joins:
            panels = List(*self.results[panel, jobs[0]])
            self.layer.add(
                key, jobs[0].worker, tasks.join, panels, self.final, urgent=True
            )

    def _sum(self, total: Sum | Job, panel: int, key: Any = None) -> TaskRef:
        if isinstance(total, Job):
            return self.results[panel, total][0]
        if total in self.sums:
            return self.sums[total]
        terms, network = [], self.problem.network
        for term in total.terms:
            partial = self._sum(term, panel)
            if (
                self.schedule.narrow
                and not network.same_node[term.worker, total.worker]
            ):
                narrow = (tasks.for_the_wire, partial, self.partial)
                partial = self.layer.add(self.layer.key("add"), term.worker, *narrow)
            terms.append(partial)
        call = (
            tasks.add,
            List(*terms),
            self.final if key else self.partial,
            total.part,
        )
        self.sums[total] = self.layer.add(
            key or self.layer.key("add"), total.worker, *call, urgent=True
        )
        return self.sums[total]
