"""Keep what was derived from a matrix for its next product, but never keep it alive.

Dask can neither see nor spill this memory, so it is bounded.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import cupy

T = TypeVar("T")

_MOST_BYTES = 512 << 20
_MOST_ENTRIES = 4096


class _Entry(NamedTuple):
    value: Any
    nbytes: int
    owners: list[weakref.ref[Any]]


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
# Reentrant, since an owner may be collected while this thread holds the lock.
_lock = threading.RLock()
_bytes = 0


def remembered(owners: Sequence[Any], what: Hashable, make: Callable[[], T]) -> T:
    """``make()``, kept for this device while all ``owners`` live and there is room.

    The result must not refer to an owner. An owner may be None.
    """
    global _bytes
    key = (what, cupy.cuda.runtime.getDevice(), *map(id, owners))
    with _lock:
        if (entry := _entries.get(key)) is not None:
            _entries.move_to_end(key)
            return entry.value
    value = make()
    references = [
        weakref.ref(owner, lambda _: _forget(key))
        for owner in owners
        if owner is not None
    ]
    entry = _Entry(value, _size(value), references)
    if entry.nbytes <= _MOST_BYTES:
        with _lock:
            _forget(key)
            _entries[key] = entry
            _bytes += entry.nbytes
            while _bytes > _MOST_BYTES or len(_entries) > _MOST_ENTRIES:
                oldest = _entries.popitem(last=False)[1]
                _bytes -= oldest.nbytes
    return value


def _forget(key: Hashable) -> None:
    global _bytes
    with _lock:
        if (entry := _entries.pop(key, None)) is not None:
            _bytes -= entry.nbytes


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return getattr(value, "nbytes", 0)
