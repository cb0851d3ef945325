"""The scheduler's part in a loop: it introduces the ranks, and restarts them together.

The ranks that are running together are an *attempt*. If one leaves without finishing (an
error, a cancel, a lost worker), the others are told to stop. If one has to run again, so
do all, even those that had finished.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dask_distspmm.runtime.cluster.names import RANK, RETURNED, SAMPLE
from dask_distspmm.runtime.parts import SchedulerPart

if TYPE_CHECKING:
    from distributed.scheduler import TaskState


#: Keys in rank 0's metadata, for what all ranks returned in their first complete run.
_FINGERPRINTS, _OUTLINES = "distspmm-fingerprints", "distspmm-outlines"
#: The number of forgotten loops for which `Rendezvous.ended` can still answer.
_MOST_FORGOTTEN = 1000
#: A rank, its worker's address, and the ticket by which that worker knows the attempt.
Who = tuple[int, str, str]


class _Attempt:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        #: By rank: its address and ticket.
        self.members: dict[int, tuple[str, str]] = {}
        #: By round of `gather`: each rank's value, and an event that is set once all are
        #: there.
        self.said: dict[int, dict[int, Any]] = defaultdict(dict)
        self.heard: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        #: By rank: the number of the first collective in its history, and the history.
        self.histories: dict[int, tuple[int, Sequence[str]]] = {}
        self.progress = ""


class Rendezvous(SchedulerPart):
    def start(self) -> None:
        #: By the name of the ranks' tasks.
        self.attempts: dict[str, _Attempt] = {}
        #: Set when a loop finishes, for as long as a client waits for that.
        self.awaited = weakref.WeakValueDictionary[str, asyncio.Event]()
        #: The names of the latest loops whose tasks have been forgotten.
        self.forgotten = deque[str](maxlen=_MOST_FORGOTTEN)
        handlers = self.scheduler.handlers
        for handler in (
            self.gather,
            self.compare,
            self.loop,
            self.outlines,
            self.ended,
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
            self._rerun_absent(name)
        return True

    def _attempt_of(self, name: str, who: Who) -> _Attempt | None:
        """The attempt that a rank belongs to; None if it has been stopped."""
        (rank, _, ticket), attempt = who, self.attempts.get(name)
        return attempt if attempt and ticket in attempt.members.get(rank, ()) else None

    async def gather(
        self, name: str, who: Who, round: int, ranks: int, value: bytes
    ) -> dict[str, Any] | None:
        """An allgather through the scheduler. Returns None if the attempt has been stopped.

        A rank that runs again also gets the fingerprints of its first results.
        """
        if round == 1 and not self._join(name, who, ranks):
            return None
        if not (attempt := self._attempt_of(name, who)):
            return None
        said = attempt.said[round]
        said[who[0]] = value
        if len(said) == attempt.ranks:
            attempt.heard[round].set()
        await attempt.heard[round].wait()
        if len(said) < ranks or not self._attempt_of(name, who):
            return None
        first = self._notes(name).get(_FINGERPRINTS)
        return {
            "said": [said[n] for n in sorted(said)],
            "first": first and first[who[0]],
        }

    def _notes(self, name: str) -> dict[str, Any]:
        """Rank 0's task metadata, which lasts for as long as the loop can run again."""
        task = self.scheduler.tasks[name, 0]
        task.metadata = task.metadata or {}
        return task.metadata

    def _finish(self, name: str, run: Sequence[Any]) -> None:
        """Record the results once all ranks of ``run``, an (id, count), have finished.

        Each rank's report is in its task's metadata: see `Attempt.finish`.
        """
        keys = [(name, rank) for rank in range(run[1])]
        said = [
            getattr(self.scheduler.tasks.get(key), "metadata", None) or {}
            for key in keys
        ]
        if any(each.get(RETURNED, [None])[0] != run for each in said):
            return
        _, *found, holders = zip(*(each.pop(RETURNED) for each in said), strict=True)
        attempt = self.attempts.get(name)
        if attempt and run[0] in attempt.members.get(0, ()):  # and not a later attempt
            del self.attempts[name]
        if _FINGERPRINTS not in (notes := said[0]):
            notes[_FINGERPRINTS], notes[_OUTLINES] = found
            for client in {*holders} & self.scheduler.clients.keys():
                self.scheduler.client_desires_keys(keys, client)
        if event := self.awaited.get(name):
            event.set()

    async def outlines(self, name: str, patience: float) -> dict[str, Any]:
        """Wait up to ``patience`` seconds for the ranks' outlines, given out only once.

        The answer also has rank 0's latest text of progress.
        """

        def are_there() -> bool:
            return (name, 0) in self.scheduler.tasks and _OUTLINES in self._notes(name)

        if not are_there():
            event = self.awaited.setdefault(name, asyncio.Event())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), patience)
        found = self._notes(name).pop(_OUTLINES) if are_there() else ()
        progress = self.attempts[name].progress if name in self.attempts else ""
        return {"outlines": found, "progress": progress}

    def ended(self, names: Sequence[str]) -> dict[str, bool]:
        """Whether each of these loops has ended. Unknown loops are left out."""
        found = dict.fromkeys({*names} & {*self.forgotten}, True)
        for name in names:
            if task := self.scheduler.tasks.get((name, 0)):
                found[name] = task.state in ("memory", "released", "erred")
        return found

    def compare(
        self, name: str, who: Who, first: int, history: Sequence[str]
    ) -> str | None:
        """Describe the first collective on which two waiting ranks differ; None if none."""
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

    async def loop(self, name: str, patience: float = 0) -> list[tuple[str, str]]:
        """The ranks' addresses and tickets, if all have joined in time."""
        deadline = time.monotonic() + patience
        while True:
            attempt = self.attempts.get(name)
            if attempt and len(attempt.members) == attempt.ranks:
                return [attempt.members[rank] for rank in range(attempt.ranks)]
            if time.monotonic() >= deadline:
                return []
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
        key: Any = task.key
        if finish == "memory" and (
            said := (message.get("metadata") or {}).get(RETURNED)
        ):
            self._finish(key[0], said[0])
        if not (isinstance(key, tuple) and key):
            return
        if finish == "forgotten" and key[1:] == (0,) and str(key[0]).startswith(RANK):
            self.forgotten.append(key[0])
        if key[0] not in self.attempts:
            return
        name, rank = str(key[0]), key[1]
        attempt = self.attempts[name]
        if rank not in attempt.members:
            if finish in ("memory", "released"):  # it was still in the last attempt
                asyncio.get_running_loop().call_soon(self._rerun_absent, name)
            elif finish in ("erred", "forgotten"):
                self._stop(name)
        elif start == "processing" and finish != "memory":
            self._stop(name)

    def restart(self) -> None:
        for name in list(self.attempts):
            self._stop(name)

    def _tasks(self, name: str, ranks: int) -> list[TaskState]:
        """All ranks' tasks; none if one has failed, or nobody wants their results."""
        found = (self.scheduler.tasks.get((name, rank)) for rank in range(ranks))
        tasks = [task for task in found if task and task.state != "erred"]
        wanted = any(task.waiters or task.who_wants for task in tasks)
        return tasks if wanted and len(tasks) == ranks else []

    def _rerun_absent(self, name: str) -> None:
        """Rerun the ranks missing from an attempt, though Dask has their results."""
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
