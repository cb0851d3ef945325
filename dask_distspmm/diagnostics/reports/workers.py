"""What a worker tells the scheduler besides its tasks' own records.

That is when it compiled a kernel, and the rows that Dask itself moved for our tasks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from dask.task_spec import Alias
from dask.typing import Key
from dask.utils import key_split
from distributed.metrics import time as clock

from dask_distspmm.comm.calls import row_bytes
from dask_distspmm.kernels import compile_time
from dask_distspmm.runtime.cluster import names
from dask_distspmm.runtime.parts import WorkerPart
from dask_distspmm.runtime.resources import current_worker

TRANSFERRED, COMPILED = "distspmm-transfer", "distspmm-compiled"


class Watching(WorkerPart):
    def setup(self) -> None:
        compile_time.listeners.append(self._compiled)

    def teardown(self) -> None:
        compile_time.listeners.remove(self._compiled)

    def _compiled(self, seconds: float) -> None:
        with contextlib.suppress(ValueError):  # the thread is no worker's
            if current_worker() is self.worker:
                now = clock() + self.worker.scheduler_delay
                self.worker.log_event(COMPILED, {"start": now - seconds, "stop": now})

    def transition(self, key: Key, start: str, finish: str) -> None:
        if start != "flight" or finish != "memory":
            return
        worker, kind = self.worker, key_split(key)
        task = worker.state.tasks[key]
        users = [
            user.key
            for user in task.dependents
            if key_split(user.key).startswith("spmm-")
            or isinstance(user.run_spec, Alias)
        ]
        if not users or not (size := self._dense_bytes(task, kind, users)):
            return
        for entry in reversed(worker.transfer_incoming_log):
            if key in entry["keys"]:
                times = {"start": entry["start"], "stop": entry["stop"]}
                event = {"for": users, "from": entry["who"], "bytes": size, **times}
                worker.log_event(TRANSFERRED, event)
                return

    def _dense_bytes(self, task: Any, kind: str, users: Sequence[Key]) -> int:
        """Routes and blocks of A aren't counted, nor the numbers of partial rows."""
        if kind in names.WRAPPED:
            return row_bytes(self.worker.data[task.key])
        if kind in names.DENSE:
            return int(task.nbytes)
        is_ours = kind.startswith("spmm-") and kind not in names.RESULT_NAMES
        if is_ours or kind.startswith(
            "original-"
        ):  # or the store that tiles are read from
            return 0
        if any(key_split(user) in names.READERS for user in users):
            return int(task.nbytes)
        return row_bytes(self.worker.data[task.key])
