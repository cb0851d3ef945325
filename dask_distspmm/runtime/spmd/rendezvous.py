"""The scheduler's part in a loop: ranks find each other, and stop and start as one.

The ranks that are running together are an *attempt*. If any leaves it other than by
finishing (an error, a cancel, a lost worker), the others are told to stop. If any has to
run again, so do all, even those that had finished.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dask_distspmm.runtime.cluster.names import SAMPLE
from dask_distspmm.runtime.parts import SchedulerPart

if TYPE_CHECKING:
    from distributed.scheduler import TaskState


#: The first rank's metadata: what all ranks returned in their first whole run.
_FINGERPRINTS, _OUTLINES = "distspmm-fingerprints", "distspmm-outlines"
#: A rank, its worker's address, and the ticket by which that worker knows the attempt.
Who = tuple[int, str, str]


class _Attempt:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        #: By rank: its address and ticket.
        self.members: dict[int, tuple[str, str]] = {}
        #: What the ranks have said in each round, and whether all of them have.
        self.said: dict[int, dict[int, Any]] = defaultdict(dict)
        self.heard: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        #: By rank: the number of the first collective in its history, and that.
        self.histories: dict[int, tuple[int, Sequence[str]]] = {}
        self.finished = 0
        self.progress = ""


class Rendezvous(SchedulerPart):
    def start(self) -> None:
        #: By the name of the ranks' tasks.
        self.attempts: dict[str, _Attempt] = {}
        handlers = self.scheduler.handlers
        for handler in (
            self.gather,
            self.finish,
            self.compare,
            self.loop,
            self.outlines,
        ):
            handlers[f"distspmm_{handler.__name__}"] = handler

    def _join(self, name: str, who: Who, ranks: int) -> bool:
        """Whether the rank may take part. If not, it should be rescheduled."""
        tasks, (rank, address, ticket) = self._tasks(name, ranks), who
        worker = tasks[rank].processing_on if tasks else None
        if not worker or worker.address != address:
            return False
        if name in self.attempts and rank in self.attempts[name].members:
            self._stop(name)
        attempt = self.attempts.setdefault(name, _Attempt(ranks))
        attempt.members[rank] = (address, ticket)
        if len(attempt.members) == 1:
            self._summon(name)
        return True

    def _attempt_of(self, name: str, who: Who) -> _Attempt | None:
        """None if it has been stopped."""
        (rank, _, ticket), attempt = who, self.attempts.get(name)
        return attempt if attempt and ticket in attempt.members.get(rank, ()) else None

    async def gather(
        self, name: str, who: Who, round: int, value: Any, ranks: int = 0
    ) -> list[Any] | None:
        """What every rank has said in this round; None if the attempt has been stopped."""
        if round == 1 and not self._join(name, who, ranks):
            return None
        if not (attempt := self._attempt_of(name, who)):
            return None
        said = attempt.said[round]
        said[who[0]] = value
        if len(said) == attempt.ranks:
            attempt.heard[round].set()
        await attempt.heard[round].wait()
        return [said[n] for n in sorted(said)] if len(said) == attempt.ranks else None

    async def finish(self, name: str, who: Who, round: int, value: Any) -> Any:
        """The last round: see `Attempt.finish`. A rank is told None if they disagree."""
        said = await self.gather(name, who, round, value)
        if not (said and self._attempt_of(name, who)):
            return None
        digests, fingerprints, outlines, holders = zip(*said, strict=True)
        if len(set(digests)) > 1:
            return [None]
        first = self.scheduler.tasks[name, 0]
        notes = first.metadata = first.metadata or {}
        if _FINGERPRINTS not in notes:
            notes |= {_FINGERPRINTS: fingerprints, _OUTLINES: outlines}
            for client in {*holders} & self.scheduler.clients.keys():
                keys = [(name, rank) for rank in range(len(said))]
                self.scheduler.client_desires_keys(keys, client)
        return [notes[_FINGERPRINTS][who[0]]]

    def outlines(self, name: str) -> Sequence[bytes]:
        """Once, for the client, when the ranks have finished."""
        return (self.scheduler.tasks[name, 0].metadata or {}).pop(_OUTLINES)

    def compare(
        self, name: str, who: Who, first: int, history: Sequence[str]
    ) -> str | None:
        """How a rank's collectives differ from those of another that is waiting, if so."""
        if not (attempt := self._attempt_of(name, who)):
            return None
        attempt.histories[who[0]] = (first, history)
        for rank, (start, other) in sorted(attempt.histories.items()):
            both = (history[max(start - first, 0) :], other[max(first - start, 0) :])
            for own, theirs in zip(*both, strict=False):
                if own != theirs:
                    each = sorted([(who[0], own), (rank, theirs)])
                    return (
                        "the ranks disagree on the next collective: "
                        + ", but ".join(f"rank {n} {what}" for n, what in each)
                        + ". All must make the same calls in the same order, so decide "
                        "when to stop by a value from A.allreduce"
                    )
        return None

    async def loop(self, name: str, patience: float = 0) -> dict[str, Any]:
        """The ranks' addresses and tickets once all have joined, and their progress."""
        deadline = time.monotonic() + patience
        while True:
            attempt = self.attempts.get(name)
            if attempt and len(attempt.members) == attempt.ranks:
                attempts = [attempt.members[rank] for rank in range(attempt.ranks)]
                return {"attempts": attempts, "progress": attempt.progress}
            if time.monotonic() >= deadline:
                return {"attempts": [], "progress": ""}
            await asyncio.sleep(0.005)

    def log_event(self, topic: str, msg: Any) -> None:
        if (
            topic == SAMPLE
            and not msg["rank"]
            and (attempt := self.attempts.get(msg["name"]))
        ):
            attempt.progress = msg["text"]

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        key = task.key
        if not (isinstance(key, tuple) and key and key[0] in self.attempts):
            return
        name, rank = str(key[0]), key[1]
        attempt = self.attempts[name]
        if rank not in attempt.members:
            if finish in (
                "memory",
                "released",
            ):  # it still belonged to the last attempt
                asyncio.get_running_loop().call_soon(self._summon, name)
            elif finish in ("erred", "forgotten"):
                self._stop(name)
        elif finish == "memory":
            attempt.finished += 1
            if attempt.finished == attempt.ranks:
                del self.attempts[name]
        elif start == "processing":
            self._stop(name)

    def restart(self) -> None:
        for name in list(self.attempts):
            self._stop(name)

    def _tasks(self, name: str, ranks: int) -> list[TaskState]:
        """Of all ranks; none if any has failed, or nobody wants what they make."""
        found = (self.scheduler.tasks.get((name, rank)) for rank in range(ranks))
        tasks = [task for task in found if task and task.state != "erred"]
        wanted = any(task.waiters or task.who_wants for task in tasks)
        return tasks if wanted and len(tasks) == ranks else []

    def _summon(self, name: str) -> None:
        """Have those ranks run that Dask sees no reason to run again."""
        if not (attempt := self.attempts.get(name)):
            return
        if not (tasks := self._tasks(name, attempt.ranks)):
            self._stop(name)
        absent = [task for n, task in enumerate(tasks) if n not in attempt.members]
        for state, following in ("memory", "released"), ("released", "waiting"):
            moves: Any = {task.key: following for task in absent if task.state == state}
            self.scheduler.transitions(moves, f"distspmm-summon-{time.time()}")

    def _stop(self, name: str) -> None:
        attempt = self.attempts.pop(name)
        for event in attempt.heard.values():
            event.set()
        for address, ticket in attempt.members.values():
            with contextlib.suppress(KeyError):  # that worker has left
                message = {"op": "distspmm-stop", "ticket": ticket}
                self.scheduler.worker_send(address, message)
