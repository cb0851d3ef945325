"""How a rank's time is spent, counted cheaply enough for hops of microseconds."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.backends import backend
from dask_distspmm.runtime.records import COMPILING, IDLE, MULTIPLYING, PREPARING, Hop

#: Past so many marks, every other one is dropped, and hops are listed in groups.
_MOST_MARKS = 128
_ASKING_SECONDS = 0.005


class Stopwatch:
    """Only the rank's thread changes it. Others may read it at any time."""

    __slots__ = (
        *("seconds", "kind", "since", "thread"),
        *("count", "due", "stride", "marks", "residual", "text", "shortfall"),
    )

    def __init__(self) -> None:
        self.seconds, self.kind, self.since = [0.0] * IDLE, PREPARING, perf_counter()
        #: Hops begun, and the number at which the next is marked.
        self.count, self.due, self.stride = 0, 0, 1
        #: The hops before each mark, its time, and the residual then.
        self.marks: list[tuple[int, float, float | None]] = []
        self.residual: float | None = None
        #: As in a `Sample`.
        self.text = self.shortfall = ""
        self.thread = threading.get_ident()

    def switch(self, kind: int) -> int:
        """Count from now on for ``kind``. Returns the kind until now."""
        before, since = self.kind, self.since
        self.kind, self.since = kind, (now := perf_counter())
        self.seconds[before] += now - since
        return before

    def during(self, kind: int, function: Callable[..., Any], *args: Any) -> Any:
        before = self.switch(kind)
        try:
            return function(*args)
        finally:
            self.switch(before)

    def begin_hop(self, kind: int = MULTIPLYING) -> int:
        """As `switch`."""
        if self.count == self.due:
            if self.count == _MOST_MARKS * self.stride:
                self.stride *= 2
            self._mark()
            self.due += self.stride
        self.count += 1
        return self.switch(kind)

    def _mark(self) -> None:
        self._add_mark(self.count, perf_counter(), self.residual)

    def _add_mark(self, hops: int, time: float, residual: float | None) -> None:
        if len(self.marks) == _MOST_MARKS:
            self.marks = self.marks[::2]
        self.marks.append((hops, time, residual))

    def settle(self) -> None:
        """Count all that has been launched, once it has run."""

    def totals(self) -> list[float]:
        """The seconds of each kind until now, even in the middle of a compilation."""
        seconds, kind, now = list(self.seconds), self.kind, perf_counter()
        compiling = now - compile_time.under_way.get(self.thread, now)
        seconds[kind] += now - self.since - compiling
        seconds[COMPILING] += compiling
        return [max(each, 0.0) for each in seconds]

    def hops(self) -> list[Hop]:
        """Each lasts until the next begins, and has the residual of that moment."""
        marks = [*self.marks, (self.count, perf_counter(), self.residual)]
        return [
            Hop(before + 1, last, "finished", stop - start, residual)
            for (before, start, _), (last, stop, residual) in itertools.pairwise(marks)
            if last > before
        ]

    @contextlib.contextmanager
    def hearing_compilers(self) -> Iterator[None]:
        """Count the rank's time in compilers as such, whatever it was doing."""

        def compiled(seconds: float) -> None:
            if threading.get_ident() == self.thread:
                self.seconds[self.kind] -= seconds
                self.seconds[COMPILING] += seconds

        compile_time.listeners.append(compiled)
        try:
            yield
        finally:
            compile_time.listeners.remove(compiled)


class DeviceStopwatch(Stopwatch):
    """Counts a GPU's time, by events, since the host only launches work and waits for it.

    An interval is counted once the device has passed its end, so nothing waits for that.
    """

    __slots__ = ("asked", "counted", "kernels", "pending")

    def __init__(self) -> None:
        super().__init__()
        self.kernels, self.asked = backend(True), 0.0
        #: The event of the moment ``since``. Then each later one, with the kind of the
        #: interval that it ends, or else with the hops and the residual of a mark.
        self.counted = self.kernels.mark(timed=True)
        self.pending: deque[tuple[Any, int, Any]] = deque()

    def switch(self, kind: int) -> int:
        before, self.kind = self.kind, kind
        if kind != before:
            self._record(before, None)
        return before

    def _mark(self) -> None:
        self._record(self.kind, (self.count, self.residual))

    def _record(self, kind: int, mark: Any) -> None:
        pending = self.pending
        pending.append((self.kernels.mark(timed=True), kind, mark))
        # Asking whether an event is done costs as much as recording one.
        if (now := perf_counter()) > self.asked + _ASKING_SECONDS:
            self.asked = now
            while pending and pending[0][0].done:
                self._count()

    def _count(self) -> None:
        event, kind, mark = self.pending.popleft()
        seconds = self.kernels.seconds_between(self.counted, event)
        self.counted, self.since = event, self.since + seconds
        self.seconds[kind] += seconds
        if mark:
            self._add_mark(mark[0], self.since, mark[1])

    def settle(self) -> None:
        if self.pending:
            self.pending[-1][0].synchronize()
        while self.pending:
            self._count()
