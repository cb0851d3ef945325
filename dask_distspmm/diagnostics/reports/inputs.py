"""Which of a run's inputs it has waited for: the one that took the time to make.

That needn't be the last to arrive, since a quick input may queue behind a slow one.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection

from dask.typing import Key
from distributed.scheduler import WorkerState

#: The operand of a task that serves both A and B, or a loop.
ANY = "inputs"
#: Bytes a second at which data inside a graph gets from the scheduler to a worker.
_SHIPPING = 2e8


class Inputs:
    """Operands are named ``"A"``, ``"B"`` or `ANY`."""

    def __init__(self) -> None:
        #: The operands' chunks that are yet to be made, each with its operand.
        self.unmade: dict[Key, str] = {}
        #: The operand of each of those, and of each task that they need, until it has run.
        self.operands: dict[Key, str] = {}
        #: By operand, the seconds of its finished tasks.
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.n_tasks = 0
        #: The operands that the run's own graph makes, so that nobody has persisted them.
        self.lazy: set[str] = set()
        #: By operand, when its latest chunk was made.
        self.arrived: dict[str, float] = {}
        #: For each operand that an earlier run waits for too, that run's inputs.
        self.shared: dict[str, Inputs] = {}

    def add(self, key: Key, operand: str) -> bool:
        """Note a task that ``operand`` needs. Returns whether that is news."""
        known = self.operands.get(key)
        self.operands[key] = operand if known in (None, operand) else ANY
        return self.operands[key] != known

    def finish(self, key: Key, seconds: float, shipped_bytes: int) -> None:
        self.n_tasks += 1
        self.seconds[self.operands.pop(key)] += seconds + shipped_bytes / _SHIPPING
        if operand := self.unmade.pop(key, None):
            self.arrived[operand] = time.time()

    def awaited_until(self) -> float:
        """When the last chunk was made: infinity until then, and 0 if none was awaited."""
        if self.unmade:
            return math.inf
        shared = (other._made(operand) for operand, other in self.shared.items())
        return max([0, *self.arrived.values(), *shared])

    def _made(self, operand: str) -> float:
        return (
            math.inf
            if operand in self.unmade.values()
            else self.arrived.get(operand, 0)
        )

    def seconds_so_far(
        self, workers: Collection[WorkerState]
    ) -> defaultdict[str, float]:
        """With those of tasks that are running, as of the workers' last heartbeats."""
        seconds = self._own_seconds(workers)
        for operand, other in self.shared.items():
            seconds[operand] += other._own_seconds(workers)[operand]
        return seconds

    def _own_seconds(self, workers: Collection[WorkerState]) -> defaultdict[str, float]:
        seconds = self.seconds.copy()
        for worker in workers if self.operands else ():
            for task, running in worker.executing.items():
                if operand := self.operands.get(task.key):
                    seconds[operand] += running
        return seconds

    def end(self, workers: Collection[WorkerState]) -> None:
        """Keep what is known now, and let go of the tasks."""
        now, self.seconds = time.time(), self.seconds_so_far(workers)
        for operand, other in self.shared.items():
            self.arrived[operand] = min(other._made(operand), now)
        self.arrived |= dict.fromkeys(self.unmade.values(), now)
        self.unmade, self.operands, self.shared = {}, {}, {}
