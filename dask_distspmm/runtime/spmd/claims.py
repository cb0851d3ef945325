"""Account for the memory of a client's fused chains that are waiting or running.

`persist` doesn't wait, all ranks start at once, and Dask can spill nothing that they hold.
So a chain is fused only if it fits beside those that are under way.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from distributed import Client

from dask_distspmm.runtime.cluster.plugins import ask

#: The most graphs with loops at once. Each loop has a thread and channels on every worker.
_MOST_CLAIMS = 32
#: The scheduler is asked only if the loops are many, or take this share of the room.
_FEW_LOOPS, _SMALL_SHARE = 16, 0.02
#: A loop that the scheduler hasn't heard of after this many seconds was never submitted.
_ARRIVAL_SECONDS = 5


@dataclass(eq=False)
class _Claim:
    #: For each loop, the name of its ranks' tasks and the time when it was built.
    loops: dict[str, float]
    #: The names of the arrays that the last of these loops make.
    results: Collection[str]
    size: float

    def precedes(self, layers: Container[str]) -> bool:
        return any(name in layers for name in self.results)


_claims: weakref.WeakKeyDictionary[Client, list[_Claim]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def claim(
    client: Client,
    loops: Iterable[str],
    results: Collection[str],
    size: float,
    layers: Container[str],
) -> None:
    """Reserve ``size`` bytes on each worker for the loops of a graph with these ``layers``.

    If the graph reads an earlier claim's results, its loops run after that claim's, and
    the two claims are merged.
    """
    new = _Claim(dict.fromkeys(loops, time.monotonic()), results, size)
    with _lock:
        claims = _claims.setdefault(client, [])
        for earlier in [each for each in claims if each.precedes(layers)]:
            new.loops, new.size = earlier.loops | new.loops, max(earlier.size, new.size)
            claims.remove(earlier)
        claims.append(new)


def claimed(client: Client, room: float, layers: Container[str]) -> float | None:
    """The bytes per worker that other loops may hold while a graph with ``layers`` runs.

    Returns None if too many other loops are under way.
    """
    with _lock:
        claims = list(_claims.get(client, ()))
    loops = [name for each in claims for name in each.loops]
    others = [each for each in claims if not each.precedes(layers)]
    if len(loops) >= _FEW_LOOPS or sum(x.size for x in others) > _SMALL_SHARE * room:
        ended, since = (
            ask(client, "ended", names=loops),
            time.monotonic() - _ARRIVAL_SECONDS,
        )
        with _lock:
            for each in claims:
                times = each.loops.items()
                each.loops = {k: t for k, t in times if not ended.get(k, t < since)}
            _claims[client] = [each for each in _claims[client] if each.loops]
        others = [each for each in others if each.loops]
    return None if len(others) >= _MOST_CLAIMS else sum(x.size for x in others)
