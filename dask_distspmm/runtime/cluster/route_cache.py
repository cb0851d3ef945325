"""Keep a prepared matrix's routes on the workers, from one product to the next.

Routes depend on where B's tiles are, so the first product has to work them out. Their
keys depend on nothing else of B. Holding on to them therefore lets later products skip
those tasks, while a lost one is still made again by Dask.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import SchedulerPlugin

from dask_distspmm.runtime.cluster.pins import pin_of

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler

#: Sets of routes kept for one matrix, each for some layout of B: bulky ones, and others.
_MOST_BULKY, _MOST_SLIGHT = 4, 16
_POLL_SECONDS = 0.2


class KeepingPlugin(SchedulerPlugin):
    name = "distspmm-keeping"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: By anchor and bulk, then by the routes' token, least recently used first.
        self.kept: dict[tuple[Key, bool], dict[str, set[Key]]] = {}
        self.watching = False

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Key], **kwargs: Any
    ) -> None:
        used: dict[tuple[Key, bool, str], set[Key]] = {}
        for key in tasks:
            task = scheduler.tasks[key]
            pin = pin_of(task.run_spec)
            if pin and pin.anchor is not None and self._is_wanted(pin.anchor):
                token = task.group.name.rpartition("-")[2]
                used.setdefault((pin.anchor, pin.bulky, token), set()).add(key)
        for (anchor, bulky, token), keys in used.items():
            layouts = self.kept.setdefault((anchor, bulky), {})
            layouts[token] = layouts.pop(token, set()) | keys
            scheduler.client_desires_keys(keys, client)
        if used and not self.watching:
            self.watching = True
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._tidy)

    def _is_wanted(self, key: Key) -> bool:
        task = self.scheduler.tasks.get(key)
        return bool(task and task.who_wants)

    def _tidy(self) -> None:
        """No hook tells a plugin that a client has let go of a key."""
        for (anchor, bulky), layouts in list(self.kept.items()):
            most = (_MOST_BULKY if bulky else _MOST_SLIGHT) * self._is_wanted(anchor)
            while len(layouts) > most:
                self._release(layouts.pop(next(iter(layouts))))
            if not layouts:
                del self.kept[anchor, bulky]
        self.watching = bool(self.kept)
        if self.watching:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._tidy)

    def _release(self, keys: set[Key]) -> None:
        for key in keys:
            task = self.scheduler.tasks.get(key)
            for client in list((task and task.who_wants) or ()):
                self.scheduler.client_releases_keys([key], client.client_key)
