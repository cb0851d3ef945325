"""Keep an updated block recoverable, without a chain of tasks that grows with each update.

Dask remakes a lost block by rerunning its task, which needs the block before the update,
and so on back. So once an update has run, the scheduler rewrites its task as a `Recipe`:
some rows of the blocks that `prepare` made, and the entries that have changed since::

    prepared - update - update - update        becomes        prepared - recipe

The earlier updates are then forgotten. A recipe holds the values that the updates gave,
and not the deltas, so it gives the same bits, and holds each changed entry about once.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_distspmm.runtime.cluster.names import CHANGED, PREPARED, UPDATED
from dask_distspmm.runtime.cluster.pins import pin_of, pinned_task
from dask_distspmm.runtime.parts import SchedulerPart, WorkerPart


class Patch(NamedTuple):
    """The new values of some entries of a block."""

    #: ``row * width + column``, ascending.
    places: np.ndarray
    values: np.ndarray
    #: Whether each was stored before, and whether it is now.
    was_stored: np.ndarray
    is_stored: np.ndarray

    def taken(self, which: Any) -> Patch:
        return Patch(*(array[which] for array in self))

    def part(self, start: int, stop: int, shift: int) -> Patch:
        """A copy of the entries between two places, moved by ``shift``.

        A view would keep the whole patch in memory.
        """
        which = range(*self.places.searchsorted([start, stop]))
        if not shift and len(which) == len(self.places):
            return self
        part = self.taken(np.arange(which.start, which.stop))
        return part._replace(places=part.places + shift)

    @classmethod
    def joined(cls, patches: Sequence[Patch]) -> Patch:
        """Compose patches in order. An entry that was added and then removed is dropped."""
        every = cls(*map(np.concatenate, zip(*patches, strict=True)))
        every = every.taken(every.places.argsort(kind="stable"))
        is_first = np.diff(every.places, prepend=-1) != 0
        last = every.taken(np.roll(is_first, -1))
        last = last._replace(was_stored=every.was_stored[is_first])
        return last.taken(last.was_stored | last.is_stored)


class Piece(NamedTuple):
    """Some rows of a block."""

    key: Key
    start: int
    stop: int


@dataclass(frozen=True)
class Recipe:
    """A block as its pieces stacked vertically, with the patches applied in order."""

    #: Makes the block, given this recipe and each piece's block.
    function: Callable[..., Any]
    width: int
    pieces: tuple[Piece, ...]
    patches: tuple[Patch, ...] = ()

    def expanded(self, recipe_of: Callable[[Key], Recipe | None]) -> Recipe:
        """The same recipe in terms of blocks that have no recipe themselves."""
        pieces, patches, top = list[Piece](), list[Patch](), 0
        for piece in self.pieces:
            if (inner := recipe_of(piece.key)) is None:
                pieces.append(piece)
            else:
                pieces += _rows_of(inner.pieces, piece.start, piece.stop)
                ends = (piece.start * self.width, piece.stop * self.width)
                shift = (top - piece.start) * self.width
                patches += [patch.part(*ends, shift) for patch in inner.patches]
            top += piece.stop - piece.start
        return replace(
            self,
            pieces=_coalesced(pieces),
            patches=_compacted([*patches, *self.patches]),
        )


def _rows_of(pieces: Iterable[Piece], start: int, stop: int) -> list[Piece]:
    found, top = [], 0
    for key, first, last in pieces:
        span = np.clip([first + start - top, first + stop - top], first, last).tolist()
        found.append(Piece(key, *span))
        top += last - first
    return found


def _coalesced(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    joined: list[Piece] = []
    for piece in [p for p in pieces if p.stop > p.start] or pieces[:1]:
        if joined and (joined[-1].key, joined[-1].stop) == (piece.key, piece.start):
            piece = piece._replace(start=joined.pop().start)
        joined.append(piece)
    return tuple(joined)


def _compacted(patches: Iterable[Patch]) -> tuple[Patch, ...]:
    """Merge patches until each is under half the size of the one before.

    Then there are few patches, and each entry is seldom copied.
    """
    kept: list[Patch] = []
    for patch in patches:
        while kept and 2 * len(patch.places) >= len(kept[-1].places):
            patch = Patch.joined([kept.pop(), patch])
        kept += [patch] * bool(len(patch.places))
    return tuple(kept)


def _follow(recipe: Recipe, *blocks: Any) -> Any:
    return recipe.function(recipe, blocks)


class Lineage(SchedulerPart):
    """Rewrites the task of each finished update as a `Recipe`."""

    def start(self) -> None:
        self.scheduler.handlers["distspmm_recipes"] = self.rewrite

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        if CHANGED in (message.get("metadata") or ()):
            self.soon(self.rewrite, (task.metadata or {}).pop(CHANGED))

    def rewrite(self, recipes: bytes) -> None:
        """Replace tasks by their pickled ``{key: recipe}``. Skipping one is harmless."""
        tasks = self.scheduler.tasks
        for key, recipe in pickle.loads(recipes).items():
            task = tasks.get(key)
            if not task or task.state != "memory" or self._recipe_of(key):
                continue
            recipe = recipe.expanded(self._recipe_of)
            if all(piece.key in tasks for piece in recipe.pieces):
                self._replace(task, recipe)

    def _recipe_of(self, key: Key) -> Recipe | None:
        task = self.scheduler.tasks.get(key)
        first, *_ = getattr(task and task.run_spec, "args", ()) or [None]
        return first if isinstance(first, Recipe) else None

    def _replace(self, task: TaskState, recipe: Recipe) -> None:
        keys = [piece.key for piece in recipe.pieces]
        sources = {self.scheduler.tasks[key] for key in keys}
        call: tuple[Any, ...] = (_follow, recipe, *map(TaskRef, keys))
        task.run_spec = pinned_task(task.key, pin_of(task.run_spec), *call)
        unneeded = []
        for old in task.dependencies - sources:
            task.dependencies.remove(old)
            task.group.dependencies.discard(old.group)
            old.dependents.remove(task)
            if not old.dependents and not old.who_wants:
                unneeded.append(old.key)
        for source in sources:
            task.add_dependency(source)
        self.move(unneeded, "forgotten")


class Detaching(WorkerPart):
    """Make a worker forget the inputs of a prepared or updated block, as `Lineage` does.

    Otherwise, when it later runs the block's recipe, it would wait for ever for those
    inputs.
    """

    def transition(self, key: Key, start: str, finish: str) -> None:
        if finish == "memory" and key_split(key) in (PREPARED, UPDATED):
            task = self.worker.state.tasks[key]
            # A new dictionary, since the old one is still on its way to the scheduler.
            task.metadata = {k: v for k, v in task.metadata.items() if k != CHANGED}
            while task.dependencies:
                task.dependencies.pop().dependents.discard(task)
