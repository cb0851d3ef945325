"""How much of a worker's memory limit may be used, and the error for work that won't fit.

Dask has a worker spill at 70% of its limit, pause at 80% and die at 95%. Work whose
results Dask holds stays below 70%. A running task's memory can't be spilled anyway, so a
single task, such as a loop's rank, may go up to 80%.
"""

from __future__ import annotations

from dask.utils import format_bytes

SPILLS_AT, PAUSES_AT, KILLS_AT = 0.7, 0.8, 0.95
#: What a worker needs for its libraries and compiled code.
IDLE_BYTES = 300e6
#: The fraction of the limit that is usable even if the limit is tiny.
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
    """Raise `ValueError` if ``size`` exceeds ``room``. The strings go into the message."""
    if size > room:
        raise ValueError(
            f"{work} doesn't fit: a process has to hold {format_bytes(int(size))} of "
            f"memory for {held}, but has room for {format_bytes(int(room))}: {cure}; or "
            "use a Client with larger workers, and raise distspmm.memory if it is set"
        )
