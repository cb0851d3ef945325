"""The scheduler's answer to `cluster_state`: its workers, and where chunks lie."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Status

from dask_distspmm.runtime.cluster.admission import Admission
from dask_distspmm.runtime.cluster.pins import Pinning
from dask_distspmm.runtime.parts import SchedulerPart

#: Seconds for which an answer waits for keys that the scheduler doesn't know yet.
_KEY_WAIT_SECONDS = 1.0


class Census(SchedulerPart):
    def start(self) -> None:
        #: Facts that all clients share: the links and speeds that were detected or
        #: measured, and each worker's device memory under its address.
        self.known: dict[str, Any] = {}
        self.scheduler.handlers["distspmm_state"] = self.state

    def remove_worker(self, worker: str, stimulus_id: str) -> None:
        self.known.pop(worker, None)

    async def state(
        self, keys: Sequence[Key], learned: Mapping[str, Any]
    ) -> dict[str, Any]:
        self.known |= learned
        # The graph of something persisted a moment ago may still be on its way.
        deadline = time.monotonic() + _KEY_WAIT_SECONDS
        for key in keys:
            while key not in self.scheduler.tasks and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        tasks = [self.scheduler.tasks.get(key) for key in keys]
        pinning = Pinning.of(self.scheduler)
        lacking = Admission.of(self.scheduler).lacking
        able = [w for w in self.scheduler.workers.values() if w.address not in lacking]
        running = [w for w in able if w.status == Status.running]
        # Pauses end, so if all workers are paused, the product is planned for them
        # anyway.
        paused = [w for w in able if w.status == Status.paused]
        return {
            "workers": [
                (
                    w.address,
                    w.host,
                    str(w.name),
                    w.nthreads,
                    w.memory_limit or 0,
                    *self.known.get(w.address, ()),
                )
                for w in running or paused
            ],
            "homes": [pinning.home_of(task) for task in tasks],
            "sizes": [task.nbytes if task else -1 for task in tasks],
            "known": self.known,
        }
