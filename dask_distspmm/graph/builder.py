"""A schedule as Dask tasks. For one wave and one panel, on a cluster::

    B's tiles - pack = relay - receive -+      partial - reduce =+
        |                               |                        |
        +--- local ------------- accumulate - ... - multiply ----+- C's chunk

Where whole tiles are read in one step, only ``multiply`` remains. ``add`` and ``sum``
follow if a strip of A has several jobs, and ``join`` if the panel's columns were cut.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
from dask.task_spec import List, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.cluster.survey import Survey
from dask_distspmm.graph import tasks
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

#: Steps whose rows may be packed or on their way: one in use, and two behind it.
WINDOW = 3


def build(product: Contraction, options: Options) -> da.Array:
    """The lazy result. Reads no chunk."""
    return Builder(product, *assess(product, options), options).array()


class Builder:
    def __init__(
        self, product: Contraction, problem: Problem, cluster: Survey, options: Options
    ) -> None:
        self.product, self.problem = product, problem
        self.schedule, plan, signature = decide(product, problem, options)
        self.layer = Tasks(cluster)
        self.inputs = Inputs(product, problem, self.schedule, self.layer)
        # Keys name tasks, so they must differ whenever the schedule does.
        self.layer.token = tokenize(self.inputs.token, product.out_axis, signature)
        self.final = tasks.Output(product.dtype, product.out_axis, product.on_device)
        self.partial = dataclasses.replace(self.final, final=False)
        summed = any(len(jobs) > 1 for jobs in self.schedule.strips.values())
        self.joins = self.schedule.panels > 1
        kind = tasks.JOINED if self.joins else tasks.RESULT_NAMES[summed]
        self.name = f"{kind}-{self.layer.token}"
        self.routings = [
            [Routing(self.layer, self.inputs, r.waves, e) for e in r.exchanges]
            for r in self.schedule.rounds
        ]
        #: Each job's results, for each range of the current panel's columns.
        self.results: dict[Job, list[TaskRef]] = {}
        self.sums: dict[Sum, TaskRef] = {}
        for panel in range(problem.panels):
            self.results = defaultdict(list)
            for n in range(len(self.schedule.rounds)):
                self._round(n, panel)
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

    def _round(self, n: int, panel: int) -> None:
        """Messages are made `WINDOW` steps ahead: each waits for the step that far back."""
        which, round = self.schedule.placement_of[panel], self.schedule.rounds[n]
        exchange, routing = round.exchanges[which], self.routings[n][which]
        ranges = [
            Messages(self.layer, self.inputs, routing, panel, c, self.schedule.narrow)
            for c in self._column_ranges(panel)
        ]
        turns = list(itertools.product(ranges, range(len(exchange.steps[0]))))
        progress = _Progress(self.layer)
        returned: dict[Messages, dict[Any, list[TaskRef]]] = {}

        def send(turn: int) -> None:
            messages, step = turns[turn]
            gate = functools.partial(progress.after, turn - WINDOW)
            for steps in exchange.steps:
                messages.send(steps[step], gate)
            if step == min(WINDOW, len(exchange.steps[0])) - 1:
                returned[messages] = messages.returned(self.partial, gate)

        for turn in range(min(WINDOW, len(turns))):
            send(turn)
        first = {
            w.worker: [t for m in ranges for t in m.sent[w.worker]] for w in round.waves
        }
        started: dict[Job, TaskRef] = {}
        ends = {
            wave.worker: len(steps) - 1
            if wave.worker in routing.needing
            else max((n for n, step in enumerate(steps) if step != Step()), default=0)
            for wave, steps in zip(round.waves, exchange.steps, strict=True)
        }
        for turn, (messages, step) in enumerate(turns):
            for wave, steps in zip(round.waves, exchange.steps, strict=True):
                sums = returned.get(messages, {}).get(wave.worker, [])
                last = step == ends[wave.worker]
                if not last and steps[step] == Step():
                    continue
                waits = first.pop(wave.worker, [])
                if progress.has_begun(wave.worker):
                    gate = progress.after(turn - WINDOW, [wave.worker])
                    waits = self._prefetches(messages, wave, steps[step], gate)
                    if last and sums:
                        waits.append(self._receive(wave, *sums))
                call = (
                    messages,
                    wave,
                    steps[step],
                    started,
                    sums if last else None,
                    waits,
                )
                progress.note(turn, wave.worker, self._multiply(panel, *call))
            if turn + WINDOW < len(turns):
                send(turn + WINDOW)

    def _receive(self, wave: Wave, *inputs: Any) -> TaskRef:
        key = self.layer.key("receive")
        return self.layer.add(key, wave.worker, tasks.wait_for, *inputs, urgent=True)

    def _prefetches(
        self, messages: Messages, wave: Wave, step: Step, gate: Sequence[TaskRef]
    ) -> list[TaskRef]:
        panel = messages.panel
        far = tuple(t for t in step.whole if self.inputs.owner(panel, t) != wave.worker)
        inputs = [*messages.made_for(step), *self.inputs.tiles(panel, far)[0].args]
        return [self._receive(wave, *inputs, *gate)] if inputs else []

    def _multiply(
        self,
        panel: int,
        messages: Messages,
        wave: Wave,
        step: Step,
        started: dict[Job, TaskRef],
        sums: list[TaskRef] | None,
        waits: Sequence[TaskRef],
    ) -> list[TaskRef]:
        """One step of a wave's jobs; the last, unless ``sums`` is None."""
        rows, made = messages.rows(step, wave.worker, len(wave.jobs)), []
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
                    key, job.worker, tasks.accumulate, *call, *waits
                )
                made.append(started[job])
                continue
            key = self.layer.key("multiply")
            if alone and not self.joins:
                key = self.product.out_key(self.name, panel, job.strip)
            call += ((job.strip, job.columns[0]), List(*sums), *waits)
            made.append(self.layer.add(key, job.worker, tasks.multiply, *call))
            self.results[job].append(made[-1])
        return made

    def _finish(self, panel: int, strip: int, jobs: Sequence[Job]) -> None:
        key = self.product.out_key(self.name, panel, strip)
        if len(jobs) > 1:
            network, stages = self.problem.network, self.schedule.stages
            self._sum(reduction(jobs, strip + panel, network, stages), key)
        elif self.joins:
            panels = List(*self.results[jobs[0]])
            self.layer.add(key, jobs[0].worker, tasks.join, panels, self.final)

    def _sum(self, total: Sum | Job, key: Any = None) -> TaskRef:
        if isinstance(total, Job):
            return self.results[total][0]
        if total in self.sums:
            return self.sums[total]
        terms, network = [], self.problem.network
        for term in total.terms:
            partial = self._sum(term)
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
            key or self.layer.key("add"), total.worker, *call
        )
        return self.sums[total]


class _Progress:
    """How far each worker has got, as tasks that are cheap to wait for from afar."""

    def __init__(self, layer: Tasks) -> None:
        self.layer = layer
        self.steps: dict[Any, list[tuple[int, list[TaskRef]]]] = defaultdict(list)
        self.tokens: dict[tuple[int | None, int], TaskRef] = {}

    def note(self, turn: int, worker: int | None, made: list[TaskRef]) -> None:
        self.steps[worker].append((turn, made))

    def has_begun(self, worker: int | None) -> bool:
        return bool(self.steps[worker])

    def after(self, turn: int, workers: Sequence[int | None]) -> list[TaskRef]:
        """Tasks that end when these workers have finished all turns up to ``turn``."""
        tokens = []
        for worker in workers:
            past = (step for step in reversed(self.steps[worker]) if step[0] <= turn)
            if step := next(past, None):
                if (worker, step[0]) not in self.tokens:
                    self.tokens[worker, step[0]] = self.layer.add(
                        self.layer.key("done"),
                        worker,
                        tasks.wait_for,
                        *step[1],
                        urgent=True,
                    )
                tokens.append(self.tokens[worker, step[0]])
        return tokens
