"""Where the ranks of one host meet: a barrier, and a buffer for rows, in shared memory.

The buffer has two halves, used in turn. A rank writes to one before a barrier, and reads it
after. It writes there again only after the next barrier, which nobody reaches before they
have read. So an exchange takes one barrier, and no rank reads another's own arrays.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.kernels.shared_memory import Loan, Segment

#: Microseconds of spinning. Then a rank sleeps, for a share of what it has waited so far,
#: since there may be more ranks than cores.
_SPIN, _NAP_SHARE, _LONGEST_NAP = 500, 1 / 32, 0.005
_FIRST_BUFFER = 256 << 10


class Stopped(BaseException):
    """The attempt is over. It isn't an `Exception`, so that a user's code lets it pass."""


class Disagreement(Exception):
    """Holds what each member of the window is at."""


def founded(members: int) -> tuple[Segment, Loan]:
    """Memory for a window of at most so many. Unused pages cost nothing."""
    segment = Segment(members * cpu.SLOT_BYTES + 2 * _FIRST_BUFFER)
    return segment, segment.loan(segment.bytes)


class Window:
    def __init__(
        self, memory: np.ndarray, member: int, members: int, check: Callable[[], None]
    ) -> None:
        self.member, self.members, self.check = member, members, check
        self.slots = memory[: members * cpu.SLOT_BYTES].reshape(members, -1)
        self.address, self.arrive = memory.ctypes.data, cpu.arrive()
        self.halves = memory[-2 * _FIRST_BUFFER :].reshape(2, -1)
        self.segment: Segment | None = None
        self.barriers = 0

    def meet(self, what: str, tag: int) -> None:
        """Wait for the others. ``tag`` is a hash of ``what``, on which all must agree."""
        if self._wait(tag) == cpu.DISAGREED:  # which all of them have seen
            self._write(what[:200])
            self._wait(0)
            raise Disagreement(*map(self._read, range(self.members)))

    def _wait(self, tag: int) -> int:
        self.barriers += 1
        call = (self.address, self.member, self.members, self.barriers, tag)
        if outcome := self.arrive(*call, _SPIN):
            return int(outcome)
        began = time.monotonic()
        while not (outcome := self.arrive(*call, 0)):
            self.check()
            time.sleep(min((time.monotonic() - began) * _NAP_SHARE, _LONGEST_NAP))
        return int(outcome)

    def enlarge(self, size: int, what: str, tag: int) -> None:
        """Have a new buffer, whose halves hold ``size`` bytes. All members call it."""
        size = -(-size // CACHE_LINE) * CACHE_LINE
        if self.member == 0:
            self.segment = Segment(2 * size)
            self._write(self.segment.loan(self.segment.bytes))
        self.meet(what, tag)
        try:
            memory = self.segment.bytes if self.segment else self._read(0).open(True)
        except FileNotFoundError:
            raise Stopped("a neighbour has gone") from None
        self.halves = memory.reshape(2, -1)

    def _write(self, note: Any) -> None:
        data = np.frombuffer(pickle.dumps(note), "u1")
        self.slots[self.member, CACHE_LINE : CACHE_LINE + len(data)] = data

    def _read(self, member: int) -> Any:
        return pickle.loads(self.slots[member, CACHE_LINE:].tobytes())
