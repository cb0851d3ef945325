"""A barrier in shared memory, at which each process also says why it has come.

Each has a slot that only it writes: the number of barriers that it has reached, then its
tag at the last even and the last odd one. Nobody can be two barriers ahead of another.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
from numba.core import types

from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant

SLOT_BYTES = 1024
#: What `arrive` gives.
WAITING, AGREED, DISAGREED = range(3)
#: Looks at a slot between offers of the core to another process.
_LOOKS = 64

_yield = types.ExternalFunction("sched_yield", types.int32())


@functools.cache
def arrive() -> Any:
    """A C function of ``slots, member, members, number, tag, patience``.

    It waits for about ``patience`` microseconds, and may then be called again.
    """

    def arrive(
        slots: int, member: int, members: int, number: int, tag: int, patience: int
    ) -> int:
        place, outcome = 8 + 8 * (number & 1), AGREED
        simd.release(slots + member * SLOT_BYTES + place, tag)
        simd.release(slots + member * SLOT_BYTES, number)
        looks = 0
        for other in range(members):
            slot = slots + other * SLOT_BYTES
            while simd.acquire(slot) < number:
                looks += 1
                if looks > patience * _LOOKS:
                    return WAITING
                if looks % _LOOKS == 0:
                    _yield()
            if simd.acquire(slot + place) != tag:
                outcome = DISAGREED
        return outcome

    signature = types.int64(*[types.int64] * 6)
    return compile_variant(numba.cfunc, arrive, signature, "slots").ctypes
