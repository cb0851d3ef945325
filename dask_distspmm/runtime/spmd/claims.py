"""The memory that a client's chains have claimed, while they wait or run.

`persist` doesn't wait, all ranks start at once, and Dask can spill nothing that they hold.
So a chain is fused only if it fits beside those that are under way.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from distributed import Client

from dask_distspmm.runtime.cluster.plugins import ask

#: The most graphs with loops at once. Each loop has a thread and channels on every worker.
_MOST_CLAIMS = 32
#: The scheduler is asked only if the claims are many, or take this share of the room.
_FEW_CLAIMS, _SMALL_SHARE = 16, 0.02
#: A loop that the scheduler hasn't heard of after so many seconds was never sent.
_ARRIVAL_SECONDS = 5


class _Claim(NamedTuple):
    #: Of the ranks' tasks of one graph's loops.
    names: Sequence[str]
    size: float
    made: float


_claims: weakref.WeakKeyDictionary[Client, list[_Claim]] = weakref.WeakKeyDictionary()


def claim(client: Client, names: Sequence[str], size: float) -> None:
    """For the loops of a graph that is about to be sent: ``size`` bytes on each worker."""
    _claims.setdefault(client, []).append(_Claim(names, size, time.monotonic()))


def claimed(client: Client, room: float) -> float:
    """The bytes on each worker, which has ``room``. Infinite if the loops are too many."""
    claims = list(_claims.get(client, ()))
    if len(claims) >= _FEW_CLAIMS or sum(x.size for x in claims) > _SMALL_SHARE * room:
        ended = ask(client, "ended", names=[n for x in claims for n in x.names])
        for each in claims:
            is_old = time.monotonic() - each.made > _ARRIVAL_SECONDS
            if all(ended.get(name, is_old) for name in each.names):
                _claims[client] = [x for x in _claims[client] if x is not each]
        claims = _claims[client]
    return math.inf if len(claims) >= _MOST_CLAIMS else sum(x.size for x in claims)
