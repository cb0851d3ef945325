"""Base classes for the *parts* of the scheduler's plugin and of a worker's plugin.

A part overrides the hooks that it needs, and only those are called. To add one, list it in
`scheduler_plugin.PARTS` or `worker_plugin.PARTS`. ``Part.of(server)`` then finds it.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, cast

from dask.typing import Key
from distributed import Worker
from distributed.scheduler import Scheduler, TaskState

logger = logging.getLogger(__name__)
#: The name of the plugin, on either side.
PLUGIN = "distspmm"


class Parts:
    """What the two plugins have in common."""

    name, idempotent = PLUGIN, True

    def assemble(self, base: type, parts: Iterable[Any]) -> None:
        self.parts = {type(part): part for part in parts}
        #: For each hook, the parts that override it.
        self.listening = {
            hook: [p for k, p in self.parts.items() if getattr(k, hook) is not default]
            for hook, default in vars(base).items()
            if inspect.isfunction(default)
        }

    def tell(self, hook: str, *args: Any) -> None:
        """Call a hook on every part. Failures are logged, as Dask logs a plugin's."""
        for part in self.listening[hook]:
            try:
                getattr(part, hook)(*args)
            except Exception:
                is_frequent = hook in ("transition", "log_event")
                level = logging.INFO if is_frequent else logging.ERROR
                logger.log(level, "%s of %r has failed", hook, part, exc_info=True)


def plugin_of(server: Scheduler | Worker) -> Parts:
    return cast(Parts, server.plugins[PLUGIN])


class SchedulerPart:
    """A hook's ``message`` holds the keyword arguments that Dask passes to a plugin."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        """The instance of this part on a scheduler. Call it once all have started."""
        return plugin_of(scheduler).parts[cls]

    def soon(self, function: Callable[..., Any], *args: Any) -> None:
        """Call later, since a part must not change task states inside a transition."""
        asyncio.get_running_loop().call_soon(function, *args)

    def move(self, keys: Iterable[Key], state: Any) -> None:
        """Ask the scheduler to move tasks to ``state``. It handles the last key first."""
        stimulus = f"{PLUGIN}-{type(self).__name__}-{time.time()}"
        self.scheduler.transitions(dict.fromkeys(keys, state), stimulus)

    def start(self) -> None: ...

    def restart(self) -> None: ...

    def update_graph(
        self, tasks: list[TaskState], message: Mapping[str, Any]
    ) -> None: ...

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None: ...

    def log_event(self, topic: str, msg: Any) -> None: ...

    def add_worker(self, worker: str) -> None: ...

    def remove_worker(self, worker: str, stimulus_id: str) -> None: ...

    def joined(self, worker: str) -> None:
        """Like `add_worker`, but called only for a worker that can import this package."""

    def left(self, worker: str) -> None:
        """Like `remove_worker`, but only for a worker that can import this package."""


class WorkerPart:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return plugin_of(worker).parts[cls]

    def setup(self) -> None: ...

    def teardown(self) -> None: ...

    def transition(self, key: Key, start: str, finish: str) -> None: ...
