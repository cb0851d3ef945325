"""A cache of values derived from a matrix, which doesn't keep the matrix alive.

Dask can neither see nor spill this memory, so the cache is bounded.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple


class _Entry(NamedTuple):
    value: Any
    nbytes: int
    owners: list[weakref.ref[Any]]


class Memo:
    """An LRU cache whose keys are the identities of some ``owners``, and a label ``what``.

    An entry is dropped when any of its owners is collected, so a value must not refer to
    an owner. An owner may be None.
    """

    def __init__(self, most_entries: int) -> None:
        self.most_entries = most_entries
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        # Reentrant, since an owner may be collected while this thread holds the lock.
        self.lock, self.nbytes = threading.RLock(), 0

    def get(self, owners: Sequence[Any], what: Hashable, default: Any = None) -> Any:
        key = (what, *map(id, owners))
        with self.lock:
            if (entry := self.entries.get(key)) is None:
                return default
            self.entries.move_to_end(key)
            return entry.value

    def put(
        self, owners: Sequence[Any], what: Hashable, value: Any, room: float
    ) -> None:
        """Store a value, and evict the least recently used until all fit ``room`` bytes."""
        key = (what, *map(id, owners))
        references = [
            weakref.ref(owner, lambda _: self._forget(key))
            for owner in owners
            if owner is not None
        ]
        entry = _Entry(value, _size(value), references)
        if entry.nbytes <= room:
            with self.lock:
                self._forget(key)
                self.entries[key] = entry
                self.nbytes += entry.nbytes
                while self.nbytes > room or len(self.entries) > self.most_entries:
                    oldest = self.entries.popitem(last=False)[1]
                    self.nbytes -= oldest.nbytes

    def _forget(self, key: Hashable) -> None:
        with self.lock:
            if (entry := self.entries.pop(key, None)) is not None:
                self.nbytes -= entry.nbytes


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return getattr(value, "nbytes", 0)
