"""Which worker has taken the place of one that left, so that it gets that one's work."""

from __future__ import annotations

from collections.abc import Container

import zict
from distributed.comm import get_address_host

#: The most departed workers that are remembered.
_MOST = 10_000


class Successors:
    def __init__(self) -> None:
        #: The successor of each address that left, oldest first; None until a worker
        #: joins.
        self.successors: zict.LRU[str, str | None] = zict.LRU(_MOST, {})

    def left(self, address: str) -> None:
        self.successors[address] = None

    def joined(self, address: str) -> bool:
        """Give a new worker the latest vacancy, on its own host if any. False if none."""
        if self.successors.pop(address, "") is None:
            return True
        vacant = [
            old for old, successor in self.successors.items() if successor is None
        ]
        near = [a for a in vacant if get_address_host(a) == get_address_host(address)]
        if vacant:
            self.successors[(near or vacant)[-1]] = address
        return bool(vacant)

    def now(self, address: str | None, present: Container[str]) -> str | None:
        """The worker itself while it is present, then its successor, if it has one."""
        while address is not None and address not in present:
            address = self.successors.get(address)
        return address
