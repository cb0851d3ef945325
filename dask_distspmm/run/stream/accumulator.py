"""Sums that one task begins and the next goes on adding to, in place."""

from __future__ import annotations

import threading
from typing import Any

from distributed import Reschedule, get_worker

from dask_distspmm.kernels.partials import Partial
from dask_distspmm.run.cluster.names import STALE


class Accumulator:
    """Dask may spill or copy a task's input at any time, and may run a task twice.

    So the sums are handed over once only, and as a copy if they were ever serialized,
    since a transfer may still be reading them. A task that finds them gone has the
    scheduler make them again.
    """

    def __init__(self, state: Partial | None) -> None:
        self._state = state
        self._serialized = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            self._serialized = True
            return Accumulator, (self._state,)

    def __sizeof__(self) -> int:
        state = self._state
        return state.values.nbytes if state else 0

    def take(self) -> Partial:
        with self._lock:
            state, self._state = self._state, None
            serialized = self._serialized
        if state is None:
            worker = get_worker()
            worker.log_event(STALE, {"key": worker.get_current_task()})
            raise Reschedule()
        if serialized or not getattr(state.values.flags, "writeable", True):
            return state._replace(values=state.values.copy())
        return state
