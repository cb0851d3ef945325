"""What a worker tells the scheduler besides its tasks' own records.

That is how its running tasks are getting on, when it compiled a kernel, and the rows that
Dask itself moved for our tasks.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import time
from collections.abc import Sequence
from typing import Any

from dask.task_spec import Alias
from dask.typing import Key
from dask.utils import key_split
from distributed.metrics import time as clock

from dask_distspmm.comm.calls import row_bytes
from dask_distspmm.comm.pull import PullServer
from dask_distspmm.kernels import compile_time
from dask_distspmm.runtime.cluster import names
from dask_distspmm.runtime.parts import WorkerPart
from dask_distspmm.runtime.records import REPORT_SECONDS
from dask_distspmm.runtime.resources import current_worker

TRANSFERRED, COMPILED = "distspmm-transfer", "distspmm-compiled"
UNDER_WAY = "distspmm-under-way"


class Watching(WorkerPart):
    def setup(self) -> None:
        compile_time.listeners.append(self._compiled)
        self.loop = asyncio.get_running_loop()
        #: The next report, which is due only while a product's task may be running.
        self.timer: asyncio.TimerHandle | None = None

    def teardown(self) -> None:
        compile_time.listeners.remove(self._compiled)
        if self.timer:
            self.timer.cancel()

    def _report(self) -> None:
        """For each running task: its steps since the last report, and the one it is in."""
        worker, self.timer = self.worker, None
        server, delay = PullServer.running.get(worker), worker.scheduler_delay
        for task in worker.state.executing:
            if not _is_ours(task.key):
                continue
            self._report_later()
            # The scheduler names a step that has no name after the task.
            steps: list[Any] = [("", (task.start_time or clock()) + delay)]
            records = []
            if server and (fetcher := server.fetchers.get(task.key)):
                steps, records = [fetcher.step] * bool(fetcher.step), fetcher.drain()
            # The task may be waiting for one of the worker's other threads to compile.
            if began := min(compile_time.under_way.copy().values(), default=None):
                steps.append(("compile", clock() + delay - time.perf_counter() + began))
            news = pickle.dumps((task.key, records, steps))
            worker.log_event(UNDER_WAY, {"news": news})

    def _report_later(self) -> None:
        self.timer = self.timer or self.loop.call_later(REPORT_SECONDS, self._report)

    def _compiled(self, seconds: float) -> None:
        with contextlib.suppress(ValueError):  # the thread is no worker's
            if current_worker() is self.worker:
                now = clock() + self.worker.scheduler_delay
                self.worker.log_event(COMPILED, {"start": now - seconds, "stop": now})

    def transition(self, key: Key, start: str, finish: str) -> None:
        if finish == "executing" and not self.timer and _is_ours(key):
            self._report_later()
        if start != "flight" or finish != "memory":
            return
        worker, kind = self.worker, key_split(key)
        task = worker.state.tasks[key]
        users = [
            user.key
            for user in task.dependents
            if _is_ours(user.key) or isinstance(user.run_spec, Alias)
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
        # Dask calls the store that tiles are read from "original".
        if is_ours or kind.startswith("original-"):
            return 0
        if any(key_split(user) in names.READERS for user in users):
            return int(task.nbytes)
        return row_bytes(self.worker.data[task.key])


def _is_ours(key: Key) -> bool:
    return isinstance(key, tuple) and str(key[0]).startswith("spmm-")
