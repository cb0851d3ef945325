"""`Window`: a barrier and a buffer in shared memory, for the ranks of one host.

The buffer has two halves, which collectives use in turn. A rank writes to one half before
a barrier, and reads it after. It writes there again only after the next collective's
barrier, which no rank reaches before it has finished reading. No rank reads another's
private arrays.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable

import numpy as np

from dask_distspmm.comm.transport import Mismatch
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.kernels.shared_memory import Segment

#: A rank spins at the barrier for `_SPIN` microseconds. Then, since there may be more
#: ranks than cores, it sleeps for a fraction of its wait so far, up to `_LONGEST_NAP`
#: seconds.
_SPIN, _NAP_SHARE, _LONGEST_NAP = 500, 1 / 32, 0.005
#: The initial bytes of each half: enough for most reductions. `Window.enlarge` adds more.
_FIRST_BUFFER = 256 << 10


def segment_for(members: int) -> Segment:
    return Segment(members * cpu.SLOT_BYTES + 2 * _FIRST_BUFFER)


class Window:
    def __init__(self, memory: np.ndarray, member: int, members: int) -> None:
        """``memory`` maps the `segment_for` these members, which the first of them owns."""
        self.member, self.members = member, members
        self.slots = memory[: members * cpu.SLOT_BYTES].reshape(members, -1)
        self.address, self.arrive = memory.ctypes.data, cpu.arrive()
        self.halves = memory[-2 * _FIRST_BUFFER :].reshape(2, -1)
        self.segment: Segment | None = None
        self.barriers = 0

    def meet(self, tag: int, check: Callable[[], None]) -> None:
        """Wait for the others, who must give the same ``tag``. ``check`` may raise."""
        self.barriers += 1
        call = (self.address, self.member, self.members, self.barriers, tag)
        if not (outcome := self.arrive(*call, _SPIN)):
            began = time.monotonic()
            while not (outcome := self.arrive(*call, 0)):
                check()
                time.sleep(min((time.monotonic() - began) * _NAP_SHARE, _LONGEST_NAP))
        if outcome == cpu.DISAGREED:
            raise Mismatch

    def enlarge(self, size: int, tag: int, check: Callable[[], None]) -> None:
        """Replace the buffer by one with halves of ``size`` bytes. All members call it."""
        size, note = -(-size // CACHE_LINE) * CACHE_LINE, self.slots[0, CACHE_LINE:]
        if self.member == 0:
            self.segment = Segment(2 * size)
            loan = pickle.dumps(self.segment.loan(self.segment.bytes))
            note[: len(loan)] = np.frombuffer(loan, "u1")
        self.meet(tag, check)
        own = self.segment
        memory = own.bytes if own else pickle.loads(note.tobytes()).open(True)
        self.halves = memory.reshape(2, -1)
