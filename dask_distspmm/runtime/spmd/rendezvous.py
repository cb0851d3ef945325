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


class _Attempt:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        #: By rank: the worker's address, and the ticket by which that worker knows it.
        self.mailboxes: dict[int, tuple[str, str]] = {}
        #: What the ranks have said in each round, and whether all of them have.
        self.said: dict[int, dict[int, Any]] = defaultdict(dict)
        self.heard: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self.finished = 0
        self.progress = ""


class Rendezvous(SchedulerPart):
    def start(self) -> None:
        #: By the name of the ranks' tasks.
        self.attempts: dict[str, _Attempt] = {}
        self.scheduler.handlers["distspmm_gather"] = self.gather
        self.scheduler.handlers["distspmm_loop"] = self.describe

    def _join(self, name: str, rank: int, ranks: int, mailbox: Sequence[str]) -> bool:
        """Whether the rank may take part. If not, it should be rescheduled."""
        tasks, (address, ticket) = self._tasks(name, ranks), mailbox
        worker = tasks[rank].processing_on if tasks else None
        if not worker or worker.address != address:
            return False
        if name in self.attempts and rank in self.attempts[name].mailboxes:
            self._stop(name)
        attempt = self.attempts.setdefault(name, _Attempt(ranks))
        attempt.mailboxes[rank] = (address, ticket)
        if len(attempt.mailboxes) == 1:
            self._summon(name)
        return True

    async def gather(
        self,
        name: str,
        rank: int,
        ranks: int,
        mailbox: Sequence[str],
        round: int,
        value: bytes,
    ) -> list[bytes] | None:
        """What every rank has said in this round; None if the attempt has been stopped."""
        if round == 0 and not self._join(name, rank, ranks, mailbox):
            return None
        attempt = self.attempts.get(name)
        if not attempt or mailbox[1] not in attempt.mailboxes.get(rank, ()):
            return None
        said = attempt.said[round]
        said[rank] = value
        if len(said) == attempt.ranks:
            attempt.heard[round].set()
        await attempt.heard[round].wait()
        return [said[n] for n in sorted(said)] if len(said) == attempt.ranks else None

    async def describe(self, name: str, patience: float = 0) -> dict[str, Any]:
        """The ranks' mailboxes, once all are open, and the latest word of progress."""
        deadline = time.monotonic() + patience
        while True:
            attempt = self.attempts.get(name)
            if attempt and len(attempt.mailboxes) == attempt.ranks:
                mailboxes = [attempt.mailboxes[rank] for rank in range(attempt.ranks)]
                return {"mailboxes": mailboxes, "progress": attempt.progress}
            if time.monotonic() >= deadline:
                return {"mailboxes": [], "progress": ""}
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
        if rank not in attempt.mailboxes:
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
        absent = [task for n, task in enumerate(tasks) if n not in attempt.mailboxes]
        for state, following in ("memory", "released"), ("released", "waiting"):
            moves: Any = {task.key: following for task in absent if task.state == state}
            self.scheduler.transitions(moves, f"distspmm-summon-{time.time()}")

    def _stop(self, name: str) -> None:
        attempt = self.attempts.pop(name)
        for event in attempt.heard.values():
            event.set()
        for address, ticket in attempt.mailboxes.values():
            with contextlib.suppress(KeyError):  # that worker has left
                message = {"op": "distspmm-stop", "ticket": ticket}
                self.scheduler.worker_send(address, message)
