"""Hold a task back until some others have ended, without depending on them.

Pinned tasks skip Dask's queue, so something has to keep loads and messages from running
far ahead of their use. A dependency would, but then the last chunk of a result could
not be computed without all the others. A gate waits only for tasks that are going to
run anyway.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from dask.typing import Key

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler

Gate = tuple[Key, ...]
_UNFINISHED = ("waiting", "queued", "no-worker", "processing")


class Gates:
    def __init__(self, scheduler: Scheduler, admit: Callable[[set[Key]], None]) -> None:
        self.scheduler, self.admit = scheduler, admit
        self.held: dict[Gate, set[Key]] = defaultdict(set)
        #: Each closed gate watches one of its tasks at a time.
        self.watchers: dict[Key, set[Gate]] = defaultdict(set)
        self.doubtful: set[Gate] = set()

    def hold(self, key: Key, gate: Gate) -> None:
        self.held[gate].add(key)
        self._doubt({gate})

    def changed(self, key: Key, state: str) -> None:
        if state not in _UNFINISHED and key in self.watchers:
            self._doubt(self.watchers.pop(key))

    def clear(self) -> None:
        for state in (self.held, self.watchers, self.doubtful):
            state.clear()

    def _doubt(self, gates: set[Gate]) -> None:
        # Later, since the scheduler is in the middle of changing states.
        if not self.doubtful:
            asyncio.get_running_loop().call_soon(self._review)
        self.doubtful |= gates

    def _review(self) -> None:
        gates, self.doubtful, admitted = self.doubtful, set(), set()
        for gate in gates:
            tasks = map(self.scheduler.tasks.get, reversed(gate))
            if task := next((t for t in tasks if t and t.state in _UNFINISHED), None):
                self.watchers[task.key].add(gate)
            else:
                admitted |= self.held.pop(gate, set())
        self.admit(admitted)
