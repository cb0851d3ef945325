"""How a rank's time is spent, counted cheaply enough for hops of microseconds."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from dask_distspmm.kernels import compile_time
from dask_distspmm.runtime.records import COMPILING, IDLE, MULTIPLYING, PREPARING, Hop

#: Past so many marks, every other one is dropped, and hops are listed in groups.
_MOST_MARKS = 128


class Stopwatch:
    """Only the rank's thread changes it. Others may read it at any time."""

    __slots__ = (
        *("seconds", "kind", "since"),
        *("count", "due", "stride", "marks", "residual", "text"),
    )

    def __init__(self) -> None:
        self.seconds, self.kind, self.since = [0.0] * IDLE, PREPARING, perf_counter()
        #: Hops begun, and the number at which the next is marked.
        self.count, self.due, self.stride = 0, 0, 1
        #: The hops before each mark, its time, and the residual then.
        self.marks: list[tuple[int, float, float | None]] = []
        self.residual: float | None = None
        self.text = ""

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

    def begin_hop(self) -> int:
        """As `switch`, to multiplying."""
        if self.count == self.due:
            if len(self.marks) == _MOST_MARKS:
                self.marks, self.stride = self.marks[::2], 2 * self.stride
            self.marks.append((self.count, perf_counter(), self.residual))
            self.due += self.stride
        self.count += 1
        return self.switch(MULTIPLYING)

    def totals(self) -> list[float]:
        seconds = list(self.seconds)
        seconds[self.kind] += perf_counter() - self.since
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
        thread = threading.get_ident()

        def compiled(seconds: float) -> None:
            if threading.get_ident() == thread:
                self.seconds[self.kind] -= seconds
                self.seconds[COMPILING] += seconds

        compile_time.listeners.append(compiled)
        try:
            yield
        finally:
            compile_time.listeners.remove(compiled)
