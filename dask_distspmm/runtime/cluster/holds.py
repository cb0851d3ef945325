"""Scheduler parts that keep results in memory when no client or task wants them now."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import zict
from dask.typing import Key
from distributed.scheduler import TaskState

from dask_distspmm.runtime.cluster.names import DIRECTORIES
from dask_distspmm.runtime.cluster.pins import pin_of
from dask_distspmm.runtime.parts import SchedulerPart

#: The name of the fake client that wants the held keys.
_HOLDER = "distspmm-holds"
#: The most layouts of B for which one matrix keeps routes: with moved nonzeros, and
#: without.
_MOST_BULKY, _MOST_LIGHT = 4, 16
#: How often `RouteCache` checks whether the client still wants its matrix.
_POLL_SECONDS = 0.2


class Holds(SchedulerPart):
    """Reference counts for keys. A held key stays in memory, and is remade if lost."""

    def start(self) -> None:
        self.counts: Counter[Key] = Counter()

    restart = start

    def hold(self, keys: Collection[Key]) -> None:
        self.counts.update(keys)
        self.scheduler.client_desires_keys(keys, _HOLDER)

    def release(self, keys: Collection[Key]) -> None:
        self.soon(self._release, keys)

    def _release(self, keys: Collection[Key]) -> None:
        self.counts.subtract(keys)
        free = [key for key in keys if self.counts[key] <= 0]
        for key in free:
            del self.counts[key]
        if _HOLDER in self.scheduler.clients:
            self.scheduler.client_releases_keys(free, _HOLDER)


class Directories(SchedulerPart):
    """Hold a directory's keys while tasks read it, and remake it if one of them is lost.

    If many tasks have many far inputs, an edge for each pair would make too large a
    graph. So one *directory* task depends on all the inputs, and its result says where
    they lie.
    """

    def start(self) -> None:
        self.listed: dict[Key, list[Key]] = {}

    restart = start

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        if task.key in self.listed:
            if finish not in ("processing", "memory"):
                Holds.of(self.scheduler).release(self.listed.pop(task.key))
        elif finish == "processing" and task.prefix.name in DIRECTORIES:
            self.listed[task.key] = [source.key for source in task.dependencies]
            Holds.of(self.scheduler).hold(self.listed[task.key])
        elif start == "memory" and task.who_wants and self.listed:
            self.soon(self._release_directories, task)

    def _release_directories(self, lost: TaskState) -> None:
        users = [user for user in lost.dependents if user.state == "memory"]
        self.move([user.key for user in users if user.key in self.listed], "released")


class RouteCache(SchedulerPart):
    """Keep a prepared matrix's routes on the workers, from one product to the next.

    Routes depend on where B's tiles are, so the first product has to work them out. Their
    keys depend on nothing else of B, so holding them lets later products skip those tasks.
    """

    is_watching = False

    def start(self) -> None:
        #: The held keys, by ``(pin.anchor, pin.bulky)`` and then by the routes' token.
        self.kept: dict[tuple[Key, bool], zict.LRU[str, set[Key]]] = {}

    restart = start

    def update_graph(self, tasks: list[TaskState], message: Mapping[str, Any]) -> None:
        used: dict[tuple[Key, bool, str], set[Key]] = {}
        for task in tasks:
            pin = pin_of(task.run_spec)
            if pin and pin.anchor is not None and self._is_wanted(pin.anchor):
                token = task.group.name.rpartition("-")[2]
                used.setdefault((pin.anchor, pin.bulky, token), set()).add(task.key)
        holds = Holds.of(self.scheduler)
        for (anchor, bulky, token), keys in used.items():
            if (layouts := self.kept.get((anchor, bulky))) is None:
                layouts = self.kept[anchor, bulky] = zict.LRU(
                    _MOST_BULKY if bulky else _MOST_LIGHT,
                    {},
                    on_evict=lambda _, keys: holds.release(keys),
                )
            held = layouts.get(token, set())
            holds.hold(keys - held)
            layouts[token] = held | keys
        if used and not self.is_watching:
            self._watch()

    def _is_wanted(self, key: Key) -> bool:
        task = self.scheduler.tasks.get(key)
        return bool(task and task.who_wants)

    def _watch(self) -> None:
        """Release the routes of matrices that no client wants. Dask has no hook for it."""
        for anchor, bulky in list(self.kept):
            if not self._is_wanted(anchor):
                self.kept.pop((anchor, bulky)).evict_until_below_target(0)
        self.is_watching = bool(self.kept)
        if self.is_watching:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._watch)
