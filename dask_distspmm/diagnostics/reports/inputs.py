"""Which of a run's inputs it has waited for: the one that took the time to make.

That needn't be the last to arrive, since a quick input may queue behind a slow one.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable

from dask.typing import Key
from distributed.scheduler import WorkerState

#: The operand of a task that serves both A and B, or a loop.
ANY = "inputs"
#: Bytes a second at which data inside a graph gets from the scheduler to a worker.
_SHIPPING = 2e8


class Inputs:
    """Operands are named ``"A"``, ``"B"`` or `ANY`."""

    def __init__(self) -> None:
        #: The operands' chunks that are yet to be made.
        self.unmade: set[Key] = set()
        #: The operand of each of those, and of each task that they need, until it has run.
        self.operands: dict[Key, str] = {}
        #: By operand, the seconds of its finished tasks.
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.n_tasks = 0
        #: The operands that the run's own graph makes, so that nobody has persisted them.
        self.lazy: set[str] = set()
        #: When the latest chunk was made.
        self.arrived = time.time()

    def add(self, key: Key, operand: str) -> bool:
        """Note a task that ``operand`` needs. Returns whether that is news."""
        known = self.operands.get(key)
        self.operands[key] = operand if known in (None, operand) else ANY
        return self.operands[key] != known

    def finish(self, key: Key, seconds: float, shipped_bytes: int) -> None:
        self.n_tasks += 1
        self.seconds[self.operands.pop(key)] += seconds + shipped_bytes / _SHIPPING
        if key in self.unmade:
            self.unmade.remove(key)
            self.arrived = time.time()

    def seconds_so_far(self, workers: Iterable[WorkerState]) -> defaultdict[str, float]:
        """With those of tasks that are running, as of the workers' last heartbeats."""
        seconds = self.seconds.copy()
        for worker in workers if self.operands else ():
            for task, running in worker.executing.items():
                if operand := self.operands.get(task.key):
                    seconds[operand] += running
        return seconds

    def end(self, workers: Iterable[WorkerState]) -> None:
        self.seconds = self.seconds_so_far(workers)
        if self.unmade:
            self.arrived = time.time()
        self.unmade.clear()
        self.operands.clear()
