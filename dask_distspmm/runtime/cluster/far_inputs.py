"""The worker's part that stops Dask from fetching a task's far inputs, and serves its own.

The task gets an `Elsewhere` for each far input. `comm.pull` tells how it then gets rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.task_spec import Task
from dask.typing import Key

from dask_distspmm.comm.calls import POSTED, Elsewhere
from dask_distspmm.comm.pull import PullServer
from dask_distspmm.compat.dask_patches import intercept
from dask_distspmm.runtime.cluster.pins import PinnedCall, pin_of
from dask_distspmm.runtime.parts import WorkerPart
from dask_distspmm.runtime.resources import (
    bind_to_worker,
    device_limit,
    is_on,
    spare_bytes,
)


class FarInputs(WorkerPart):
    def setup(self) -> None:
        worker, may_map = self.worker, functools.partial(is_on, "shared-memory")
        helpers = ThreadPoolExecutor(
            worker.state.nthreads, "distspmm-exchange", bind_to_worker, (worker,)
        )
        on_device = functools.partial(device_limit, worker)
        self.server = PullServer(worker, helpers, may_map, spare_bytes, on_device)
        self.compute_task = intercept(worker, "compute-task", self._compute_task)

    def teardown(self) -> None:
        intercept(self.worker, "compute-task", self.compute_task)
        self.server.close()

    def _compute_task(self, **message: Any) -> None:
        def stand_in(key: Key) -> Elsewhere:
            posted = message["annotations"].get(POSTED, {}).get(key)
            return Elsewhere(key, tuple(sorted(message["who_has"][key])), posted)

        task = _with_far_inputs(message["run_spec"], stand_in)
        if task is not None:
            message["run_spec"] = task
            for name in ("who_has", "nbytes"):
                message[name] = {key: message[name][key] for key in task.dependencies}
        self.compute_task(**message)


def _with_far_inputs(task: Any, stand_in: Callable[[Key], Any]) -> Task | None:
    """A task with a stand-in for each of its far inputs; None if it has none."""
    if not (pin := pin_of(task)) or not pin.far:
        return None
    if not isinstance(task.func, PinnedCall):
        inner = _with_far_inputs(task.args[0], stand_in)
        return inner and Task(task.key, task.func, inner, *task.args[1:], **task.kwargs)
    *near, far = task.args
    # a reference to a directory, which has the stand-ins already
    if not isinstance(far, Task):
        return None
    values = far({key: stand_in(key) for key in far.dependencies})
    return Task(task.key, task.func, *near, values)
