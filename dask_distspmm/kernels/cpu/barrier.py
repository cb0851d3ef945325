"""A spinning barrier in shared memory, which checks that all arrive for the same reason.

Each process has a slot that only it writes. The slot holds the number of barriers that
the process has reached, then its *tag* (its reason) at the last even barrier and at the
last odd one. Two tags are enough, because no process can be two barriers ahead of
another.
"""

from __future__ import annotations

from typing import Any

from dask_distspmm.kernels.cpu.codegen import I32, I64, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled

#: Slots lie far apart, so that no two share a cache line.
SLOT_BYTES = 1024
#: What `arrive` gives.
WAITING, AGREED, DISAGREED = range(3)
#: How often a process polls before it yields its core, which a late process may need.
_POLLS = 64


def arrive() -> Any:
    """Compile the barrier, a function of ``slots, member, members, number, tag, patience``.

    It returns `AGREED` or `DISAGREED` once all members have reached barrier ``number``,
    according to whether their tags are equal. After about ``patience`` microseconds it
    returns `WAITING`, and may be called again.
    """
    return compiled(_arrive, 6)


def _arrive(code: Code, *words: Word) -> Word:
    slots, member, members, number, tag, patience = words

    def acquire(slot: Word, byte: Word | int) -> Word:
        at = code.pointer(slots + slot * SLOT_BYTES, I64, byte)
        return Word(code, code.builder.load_atomic(at, "acquire", 8))

    place = 8 + 8 * (number & 1)
    for value, byte in (tag, place), (number, 0):
        at = code.pointer(slots + member * SLOT_BYTES, I64, byte)
        code.builder.store_atomic(value.value, at, "release", 8)
    outcome, polls = Variable(code, AGREED), Variable(code, 0)
    with code.count(0, members) as other:
        with code.repeat(lambda: acquire(other, 0) < number):
            polls.set(polls + 1)
            with code.when(polls > patience * _POLLS):
                code.builder.ret(I64(WAITING))
            with code.when((polls & _POLLS - 1).is_zero()):
                code.call("sched_yield", I32)
        is_same = (acquire(other, place) ^ tag).is_zero()
        outcome.set(code.select(is_same, outcome, DISAGREED))
    return outcome
