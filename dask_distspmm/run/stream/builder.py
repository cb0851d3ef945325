"""A stream's rounds and steps as tasks. For one wave and one panel::

    B's tiles - pack = relay - receive -+      partial - reduce =+
        |                               |                        |
        +--- local ------------- accumulate - ... - multiply ----+

Loads and messages wait at a gate for the step that is a window before their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.plan.pipeline import Step
from dask_distspmm.plan.problem import Job
from dask_distspmm.plan.program import Program
from dask_distspmm.run import steps
from dask_distspmm.run.inputs import FEW, Inputs
from dask_distspmm.run.layer import Tasks
from dask_distspmm.run.messages import rows_of
from dask_distspmm.run.routing import Routing
from dask_distspmm.run.stream.accumulator import Accumulator
from dask_distspmm.run.stream.messages import TaskMessages


class Stream:
    def __init__(
        self,
        layer: Tasks,
        inputs: Inputs,
        routings: Sequence[Sequence[Routing]],
        name: str,
    ) -> None:
        self.layer, self.inputs, self.name = layer, inputs, name
        self.schedule = schedule = inputs.schedule
        #: Each job's result, by panel.
        self.results: dict[int, dict[Job, TaskRef]] = defaultdict(dict)
        #: For each step of each panel of each round, the tasks that multiply in it.
        self.turns: list[tuple[Key, ...]] = []
        begun = 0
        for round, own in zip(schedule.rounds, routings, strict=True):
            # Given room, a round's blocks load while the round before it is multiplied.
            if schedule.packed:
                self._gate(len(self.turns) + schedule.window - 1)
            else:
                self._gate(min(len(self.turns), begun + schedule.window - 1))
            inputs.begin_round(round.waves)
            begun = len(self.turns)
            for panel, which in enumerate(schedule.placement_of):
                self._exchange(round.programs[which], panel, own[which])
        layer.gate = ()

    def _gate(self, turn: int) -> None:
        """Have what is made from now on wait for the step a window before ``turn``."""
        earlier = turn - self.schedule.window
        self.layer.gate = self.turns[earlier] if earlier >= 0 else ()

    def _exchange(
        self, programs: Sequence[Program], panel: int, routing: Routing
    ) -> None:
        messages = TaskMessages(self.layer, self.inputs, panel, routing)
        count, base, window = (
            len(programs[0].steps),
            len(self.turns),
            self.schedule.window,
        )

        def send(n: int) -> None:
            self._gate(base + n)
            for program in programs:
                for tile in program.steps[n].tiles:
                    self.inputs.tile(panel, tile)
                _arrivals(messages, program.steps[n])

        for n in range(min(window, count)):
            send(n)
        # A worker packs what others wait for before it begins to multiply.
        first = {p.worker: list(messages.sent[p.worker]) for p in programs}
        ends = [
            max((n for n, s in enumerate(p.steps) if any(s)), default=0)
            for p in programs
        ]
        started: dict[Job, TaskRef] = {}
        for n in range(count):
            self._gate(base + n)
            made: list[TaskRef] = []
            for program, end in zip(programs, ends, strict=True):
                if n == end or any(program.steps[n]):
                    waits = first.pop(program.worker, [])
                    made += self._multiply(
                        messages, program, n, n == end, started, waits
                    )
            keys = tuple(task.key for task in made)
            self.turns.append(keys or (self.turns[-1] if self.turns else ()))
            if n + window < count:
                send(n + window)

    def _multiply(
        self,
        messages: TaskMessages,
        program: Program,
        n: int,
        last: bool,
        started: dict[Job, TaskRef],
        waits: Sequence[TaskRef],
    ) -> list[TaskRef]:
        layer, inputs, setting = self.layer, self.inputs, messages.setting
        worker, jobs, step = program.worker, program.jobs, program.steps[n]
        begun = jobs[0] in started
        received, returned = (
            messages.receive(worker, each) if begun and each.args else each
            for each in _arrivals(messages, step)
        )
        rows: Any = inputs.gathered(messages.panel, step.tiles, worker, len(jobs))
        if step.routes:
            contents = [setting.contents(route) for route in step.routes]
            needs = messages.needs([audience for c in contents for _, audience in c])
            rows = Task(None, rows_of, rows, received, contents, needs)
            if min(len(jobs), sum(map(len, contents))) > FEW:
                rows = layer.add(layer.key("unpack"), worker, rows.func, *rows.args)
        made = []
        for job in jobs:
            final = len(self.schedule.strips[job.strip]) == 1
            key = layer.key("multiply" if last else "accumulate" if begun else "local")
            if final and last:
                key = inputs.product.out_key(self.name, messages.panel, job.strip)
            output = setting.output if final else setting.partial
            call = (job.id, *inputs.blocks(job.blocks), rows, returned, output, last)
            # A first step has no earlier one to keep it from running ahead.
            started[job] = layer.add(
                key,
                worker,
                _step,
                *call,
                started.get(job),
                *waits,
                after=() if begun else layer.gate,
            )
            made.append(started[job])
            self.results[messages.panel][job] = started[job]
        return made


def _arrivals(messages: TaskMessages, step: Step) -> tuple[List, List]:
    return List(*map(messages.rows, step.routes)), List(
        *map(messages.sums, step.returns)
    )


def _step(
    job: steps.JobId,
    blocks: Sequence[Block],
    offsets: Sequence[int],
    rows: Rows,
    returned: Sequence[steps.Partials],
    output: steps.Output,
    last: bool,
    started: Accumulator | None,
    *after: Any,
) -> Any:
    begun = started.take() if started else None
    sums = steps.multiply(blocks, offsets, rows, output, begun)
    sums = steps.add_returned(sums, job, returned, output.on_device)
    if last:
        return steps.finish(sums, blocks, output)
    return steps.ready(Accumulator(sums), output.on_device)
