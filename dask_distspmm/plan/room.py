"""How much of a worker's memory limit work may fill, and the refusal of what is more.

Dask has a worker spill at 70% of its limit, pause at 80% and die at 95%. Work that leaves
its results to Dask stays below the first mark. What a running task holds can't be spilled
anyway, so one task, such as a loop's rank, may go up to the second.
"""

from __future__ import annotations

from dask.utils import format_bytes

SPILLS_AT, PAUSES_AT, KILLS_AT = 0.7, 0.8, 0.95
#: What a worker needs for its libraries and compiled code.
IDLE_BYTES = 300e6
#: The share of even a tiny limit that is left for work.
_LEAST = 0.15


def usable(limit: float) -> float:
    """The bytes that work may fill without making a worker spill."""
    return max(SPILLS_AT * limit - IDLE_BYTES, _LEAST * limit)


def usable_in_a_loop(limit: float, on_device: bool) -> float:
    """The bytes that a rank may fill without being paused, or coming near being killed."""
    if on_device:
        return PAUSES_AT * limit
    return max(min(PAUSES_AT * limit, 0.9 * limit - IDLE_BYTES), _LEAST * limit)


def check_fits(work: str, held: str, size: float, room: float, cure: str) -> None:
    """Refuse ``work`` if what is ``held`` for it, of ``size`` bytes, exceeds ``room``."""
    if size > room:
        raise ValueError(
            f"{work} doesn't fit: a process has to hold {format_bytes(int(size))} of "
            f"memory for {held}, but has room for {format_bytes(int(room))}: {cure}; or "
            "use a Client with larger workers, and raise distspmm.memory if it is set"
        )
