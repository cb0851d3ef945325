"""A worker's part in a loop. An `Attempt` is one run of one rank.

The rank's thread leaves the worker's pool, so that other tasks, and other loops, run
meanwhile: nothing can deadlock. It hears from the scheduler, the client and new peers by
way of the worker's event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import pickle
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

import numpy as np
import zict
from dask.typing import Key
from distributed import Reschedule, Status, get_worker, secede
from distributed.comm import Comm
from distributed.protocol import to_serialize

from dask_distspmm.comm import transport
from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.comm.cuda_ipc import Outboxes
from dask_distspmm.comm.exchange import traffic
from dask_distspmm.comm.shared_memory import is_small
from dask_distspmm.comm.transport import Channel, Mismatch
from dask_distspmm.comm.window import Window, segment_for
from dask_distspmm.compat.dask_patches import allow_cancelling
from dask_distspmm.runtime.cluster.names import RANK, RETURNED, SAMPLE
from dask_distspmm.runtime.local import LocalMatrix
from dask_distspmm.runtime.parts import WorkerPart
from dask_distspmm.runtime.records import EXCHANGING, REPORT_SECONDS, WAITING, Sample
from dask_distspmm.runtime.resources import is_on
from dask_distspmm.runtime.spmd.stopwatch import DeviceStopwatch, Stopwatch

logger = logging.getLogger(__name__)

#: Seconds between looks at whether to go on waiting.
_POLL = 0.2
#: Seconds for which a rank whose channel has broken waits to hear of the cause.
_PATIENCE = 1.5
#: How often a loop starts again because one peer, which is still there, can't be reached.
_MOST_FAILURES = 3
#: How often a rank starts again, for whatever causes.
_MOST_STARTS = 50
_CLOSING = (Status.closing, Status.closed, Status.failed)
CLIENT, _NOTHING = "client", np.zeros(0, "u1")


class Stopped(BaseException):
    """The attempt is over. It isn't an `Exception`, so that a user's code lets it pass."""

    def __init__(self, why: str, error: type[Exception] | None = None) -> None:
        """The task raises ``error`` if there is one, and otherwise runs again."""
        super().__init__(why)
        self.error = error


def for_the_wire(rows: Any) -> Any:
    """Small arrays are pickled here, since Dask takes far longer to encode them."""
    return pickle.dumps(rows) if is_small(rows) else to_serialize(rows)


def off_the_wire(rows: Any) -> Any:
    return pickle.loads(rows) if isinstance(rows, bytes) else rows


class Attempts(WorkerPart):
    def setup(self) -> None:
        worker, self.loop = self.worker, asyncio.get_running_loop()
        #: By ticket.
        self.open: dict[str, Attempt] = {}
        #: Of channels, by the loop's name and the peer's address.
        self.failures: Counter[tuple[str, str]] = Counter()
        #: Of the latest loops that have had to start again, how often, by name.
        self.starts: zict.LRU[str, int] = zict.LRU(1000, {})
        worker.handlers["distspmm_channel"] = self._accept
        worker.handlers["distspmm_request"] = self._request
        worker.stream_handlers["distspmm-stop"] = self._stop
        allow_cancelling(RANK)  # a cluster may be closed while an idle loop is open

    def teardown(self) -> None:
        for attempt in list(self.open.values()):
            attempt.stop("its worker is closing")

    def transition(self, key: Key, start: str, finish: str) -> None:
        """A task outlasts its result, and shouldn't keep what the rank has returned."""
        task = self.worker.state.tasks.get(key) if start == "memory" else None
        if task and RETURNED in task.metadata:
            task.metadata = {}

    def _stop(self, ticket: str) -> None:
        if attempt := self.open.get(ticket):
            attempt.was_told = True
            attempt.stop("another rank has failed, or the call has been cancelled")

    async def _accept(
        self,
        comm: Comm,
        ticket: str,
        rank: int,
        connection: socket.socket | None = None,
    ) -> None:
        channel, lent = transport.accept(comm, connection)
        if ticket in self.open:
            self.open[ticket].deliver(rank, channel)
        del channel, connection  # or it would stay open for as long as this handler
        await lent

    async def _request(self, ticket: str, what: str, rows: Any) -> dict[str, Any]:
        """From the client. The answer has no rows if the rank has gone."""
        if not (attempt := self.open.get(ticket)):
            return {"rows": None}
        answer: Future[Any] = Future()
        waiting = asyncio.wrap_future(answer)
        attempt.deliver(CLIENT, (what, off_the_wire(rows), answer))
        while not waiting.done() and ticket in self.open:
            await asyncio.wait([waiting], timeout=_POLL)
        return {"rows": for_the_wire(waiting.result()) if waiting.done() else None}


@contextlib.contextmanager
def attempting(name: str, local: LocalMatrix) -> Iterator[Attempt]:
    """For the running task, which is rescheduled if its attempt is stopped."""
    attempts = Attempts.of(get_worker())
    attempt, loop = Attempt(attempts, name, local), attempts.loop
    attempts.open[attempt.ticket] = attempt
    secede()
    later = functools.partial(
        loop.call_later, REPORT_SECONDS, _watch, attempts, attempt.ticket, -1
    )
    loop.call_soon_threadsafe(later)
    try:
        with attempt.watch.hearing_compilers():
            yield attempt
    except Stopped as stop:
        if stop.error:
            raise stop.error(*stop.args).with_traceback(stop.__traceback__) from None
        attempts.starts[name] = starts = attempts.starts.get(name, 0) + 1
        if starts >= _MOST_STARTS:
            why = f"a loop has started {starts} times, and has stopped again: {stop}"
            raise RuntimeError(why) from None
        logger.info("Rank %d of %s stops: %s", local.rank, name, stop)
        if not attempt.was_told:
            time.sleep(_POLL)  # for the scheduler to hear of the cause
        raise Reschedule() from None
    finally:
        del attempts.open[attempt.ticket]
        attempt.close()


def _watch(attempts: Attempts, ticket: str, turn: int) -> None:
    """On the event loop, while an attempt is open. It was at ``turn`` last time."""
    if attempt := attempts.open.get(ticket):
        attempt.worker.log_event(SAMPLE, attempt.sample())
        if attempt.comm.turn == turn:
            attempt.give_history()
        attempts.loop.call_later(
            REPORT_SECONDS, _watch, attempts, ticket, attempt.comm.turn
        )


class Attempt:
    def __init__(self, attempts: Attempts, name: str, local: LocalMatrix) -> None:
        self.attempts, self.worker, self.name = attempts, attempts.worker, name
        self.local, self.rank, self.ticket = local, local.rank, uuid.uuid4().hex
        #: Each rank's address and ticket, once all have joined.
        self.peers: Sequence[tuple[str, str]] = ()
        #: A peer's new channel by its rank, and a request by `CLIENT`.
        self.box: dict[Hashable, Any] = {}
        self.changed = threading.Condition()
        #: The arguments of the `Stopped` that every collective raises from now on.
        self.ending: tuple[str, type[Exception] | None] | None = None
        self.was_told = False
        #: For the scheduler, once it has finished.
        self.notes: dict[str, Any] = {}
        #: The fingerprints of its arrays in the loop's first whole run, if this is a later.
        self.first: Any = None
        self.started: set[Future[Any]] = set()
        self.rounds, self.comm = 0, Communicator()
        self.watch = DeviceStopwatch() if local.on_device else Stopwatch()
        #: The turn at which it last gave the scheduler its history.
        self.compared = -1

    def join(self) -> Communicator:
        """Meet the other ranks. If all still have the last loop's channels, those serve."""
        local, shares = self.local, self.local.may_map and is_on("shared-memory")
        # A failure to reach itself is one to get shared memory.
        shares &= not self.attempts.failures[self.name, self.worker.address]
        idle = local.take_idle()
        own = ((self.worker.address, self.ticket), idle and idle.name, shares)
        self.peers, names, sharing = zip(*self.gather(own), strict=True)
        # It has a window only if all wished for one when it was made.
        wish = f"{all(sharing)}-"
        if idle and len(set(names)) == 1 and idle.name.startswith(wish):
            self.comm = idle
        else:
            groups, window = self._windows(all(sharing))
            outboxes = Outboxes(window.members) if window and local.on_device else None
            name = wish + self.peers[0][1]
            self.comm = Communicator(self.rank, groups, window, name, outboxes)
        self.comm.serve(self)
        return self.comm

    def _windows(self, shares: bool) -> tuple[list[range], Window | None]:
        """A node has one if all of its ranks can open the memory of its first."""
        nodes, segment, memory = self.local.nodes, None, None
        node = next(node for node in nodes if self.rank in node)
        opened = [False] * len(self.peers)
        if shares and len(nodes) < len(self.peers):
            with contextlib.suppress(OSError):
                if self.rank == node[0] != node[-1]:
                    segment = segment_for(len(node))
            loan = self.gather(segment and segment.loan(segment.bytes))[node[0]]
            with contextlib.suppress(OSError):
                memory = loan and loan.open(True)
            opened = self.gather(memory is not None)
        groups = [
            group
            for n in nodes
            for group in (
                [n] if all(opened[r] for r in n) else [range(r, r + 1) for r in n]
            )
        ]
        if memory is None or node not in groups:
            return groups, None
        return groups, Window(memory, node.index(self.rank), len(node))

    def finish(self, outline: bytes, fingerprints: Any, holder: str | None) -> None:
        """Run the last collective, and leave the arguments for `Rendezvous` in the
        metadata.

        The ranks' results stay in memory for the client whose id is ``holder``, if any.
        """
        self.watch.during(EXCHANGING, self.comm.allgather, "has returned", _NOTHING)
        self.watch.settle()
        run = (self.peers[0][1], len(self.peers))
        self.notes[RETURNED] = (run, pickle.dumps(fingerprints), outline, holder)

    def close(self) -> None:
        self.box.clear()
        for future in list(self.started):
            future.cancel()
        self.stop("it has ended")  # for a thread that is still moving its rows
        if RETURNED in self.notes:
            self.notes[SAMPLE] = self.sample()
            self.worker.state.tasks[
                self.worker.get_current_task()
            ].metadata |= self.notes
            self.comm.serve(None)
            self.local.idle.append(self.comm)
        else:
            self.worker.log_event(SAMPLE, self.sample())
            self.comm.close()

    def stop(self, why: str, error: type[Exception] | None = None) -> None:
        with self.changed:
            self.ending = self.ending or (why, error)
            self.changed.notify_all()

    def check(self) -> None:
        if self.worker.status in _CLOSING:
            self.stop("its worker is closing")
        if self.ending:
            raise Stopped(*self.ending)

    def _until(self, condition: Callable[[], Any]) -> None:
        with self.changed:
            while not condition():
                self.check()
                self.changed.wait(_POLL)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        def ended(future: Future[Any]) -> None:
            with self.changed:
                self.started.discard(future)
                self.changed.notify_all()

        future = asyncio.run_coroutine_threadsafe(work, self.attempts.loop)
        self.started.add(future)
        future.add_done_callback(ended)
        return future

    async def _call(self, question: str, **arguments: Any) -> Any:
        """One of `Rendezvous`' handlers; None if the scheduler can't be reached."""
        who = (self.rank, self.worker.address, self.ticket)
        with contextlib.suppress(OSError):
            handler = getattr(self.worker.scheduler, f"distspmm_{question}")
            return await handler(name=self.name, who=who, **arguments)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``, by way of the scheduler. The first call joins them."""
        self.check()
        self.rounds += 1
        what = {"round": self.rounds, "ranks": self.local.layout.ranks}
        future = self._start(self._call("gather", value=pickle.dumps(value), **what))
        self.watch.during(WAITING, self._until, future.done)
        if future.cancelled() or not (answer := future.result()):
            raise Stopped("the scheduler has ended the attempt")
        self.first = answer["first"] and pickle.loads(answer["first"])
        return [*map(pickle.loads, answer["said"])]

    def give_history(self) -> None:
        """For the scheduler to compare with the other ranks'. For any thread."""

        async def give(first: int, history: list[str]) -> None:
            if difference := await self._call("compare", first=first, history=history):
                self.stop(difference, RuntimeError)

        if self.compared != self.comm.turn and len(self.peers) > 1:
            self.compared, (first, history) = self.comm.turn, self.comm.history
            self._start(give(first, list(history)))

    def open(self, peers: Sequence[int]) -> dict[int, Channel]:
        """Open channels to peers. Of each pair of ranks, the lower dials."""

        def dialled(peer: int) -> Future[Channel]:
            (address, ticket), security = self.peers[peer], self.worker.connection_args
            request = {"op": "distspmm_channel", "ticket": ticket, "rank": self.rank}
            return self._start(transport.dial(address, security, **request))

        channels = {}
        for peer, future in {p: dialled(p) for p in peers if p > self.rank}.items():
            self._until(future.done)
            try:
                channels[peer] = future.result()
            except OSError as error:
                self.fail(peer, error)
        return channels | {p: self.receive(p) for p in peers if p < self.rank}

    def fail(self, peer: int, error: Exception) -> NoReturn:
        """Usually the scheduler knows why: another rank has ended, or disagrees."""
        if isinstance(error, Mismatch):
            self.give_history()
            self._until(lambda: False)
        deadline, address = time.monotonic() + _PATIENCE, self.peers[peer][0]
        self._until(lambda: time.monotonic() > deadline)
        self.attempts.failures[self.name, address] += 1
        why = f"{self.worker.address} can't reach {address}: {error}"
        lasts = self.attempts.failures[self.name, address] >= _MOST_FAILURES
        raise Stopped(why, ConnectionError if lasts else None)

    def deliver(self, label: Hashable, item: Any) -> None:
        with self.changed:
            self.box[label] = item
            self.changed.notify_all()

    def receive(self, label: Hashable) -> Any:
        self._until(lambda: label in self.box)
        return self.box.pop(label)

    def sample(self) -> dict[str, Any]:
        """For the scheduler: what this rank has done so far. For any thread."""
        watch, is_first = self.watch, self.rank == 0
        planned, measured = traffic(self.comm)
        sample = Sample(
            self.worker.address,
            watch.totals(),
            [
                (self.peers[r][0], planned[r], measured[r])
                for r in {*planned, *measured}
            ],
            self.worker.monitor.get_process_memory(),
            watch.hops() if is_first else (),
            watch.text if is_first else "",
            watch.shortfall if is_first else "",
        )
        message = {"name": self.name, "rank": self.rank, "text": sample.text}
        return message | {"sample": pickle.dumps(sample)}
