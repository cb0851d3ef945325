"""The sizes of this processor's caches, from which the CPU kernels take their tuning."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

CACHE_LINE, HUGE_PAGE = 64, 2 << 20


class Caches(NamedTuple):
    """The bytes in each level of data cache. The defaults serve if none are reported."""

    first: int = 32 << 10
    second: int = 1 << 20
    #: The part of the shared third level that one core can count on.
    last: int = 16 << 20


@functools.cache
def caches(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> Caches:
    """Read the sizes from Linux's sysfs, which gives them in the form ``512K``."""
    sizes = dict(enumerate(Caches(), 1))
    for size in folder.glob("index*/size"):
        level, kind = ((size.parent / name).read_text() for name in ("level", "type"))
        if kind.strip() != "Instruction":
            sizes[int(level)] = int(size.read_text().strip("K\n")) << 10 or sizes[1]
    # A virtual machine is told of all of a third level, however many others share it.
    return Caches(sizes[1], sizes[2], min(max(sizes[2], sizes[3]), 16 * sizes[2]))
