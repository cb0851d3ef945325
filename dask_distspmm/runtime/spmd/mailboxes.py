"""A worker's part in a loop. A `Mailbox` holds one rank's mail, for one attempt.

Mail goes over Dask's comms, on the worker's event loop. The rank's own thread leaves the
worker's pool, so that other tasks, and other loops, run meanwhile: nothing can deadlock.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Coroutine, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

from distributed import Reschedule, Status, get_worker, secede
from distributed.protocol import to_serialize

from dask_distspmm.comm.shared_memory import is_small
from dask_distspmm.comm.window import Stopped
from dask_distspmm.compat.dask_patches import allow_cancelling
from dask_distspmm.runtime.cluster.names import RANK, SAMPLE
from dask_distspmm.runtime.parts import WorkerPart
from dask_distspmm.runtime.records import WAITING, Sample
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch

logger = logging.getLogger(__name__)

#: Seconds between looks at whether to go on waiting, and between reports.
_POLL, _REPORT = 0.2, 0.5
#: How often a loop starts again because one peer, which is still there, gets no mail.
_MOST_FAILURES = 3
CLIENT = "client"


def for_the_wire(rows: Any) -> Any:
    """Small arrays are pickled here, since Dask takes far longer to encode them."""
    return pickle.dumps(rows) if is_small(rows) else to_serialize(rows)


def off_the_wire(rows: Any) -> Any:
    return pickle.loads(rows) if isinstance(rows, bytes) else rows


class Mailboxes(WorkerPart):
    def setup(self) -> None:
        worker, self.loop = self.worker, asyncio.get_running_loop()
        self.open: dict[str, Mailbox] = {}
        #: Of mail, by the loop's name and the peer's address.
        self.failures: Counter[tuple[str, str]] = Counter()
        worker.handlers["distspmm_mail"] = self._mail
        worker.handlers["distspmm_request"] = self._request
        worker.stream_handlers["distspmm-stop"] = self._stop
        allow_cancelling(RANK)  # a cluster may be closed while an idle loop is open

    def teardown(self) -> None:
        for mailbox in list(self.open.values()):
            mailbox.stop("its worker is closing")

    def _stop(self, ticket: str) -> None:
        if mailbox := self.open.get(ticket):
            mailbox.was_told = True
            mailbox.stop("another rank has failed, or the call has been cancelled")

    def _mail(self, ticket: str, turn: int, sender: int, what: str, rows: Any) -> None:
        if mailbox := self.open.get(ticket):
            mailbox.deliver((turn, sender), (what, off_the_wire(rows)))

    async def _request(self, ticket: str, what: str, rows: Any) -> dict[str, Any]:
        """From the client. The answer has no rows if the rank has gone."""
        if not (mailbox := self.open.get(ticket)):
            return {"rows": None}
        answer: Future[Any] = Future()
        waiting = asyncio.wrap_future(answer)
        mailbox.deliver(CLIENT, (what, off_the_wire(rows), answer))
        while not waiting.done() and ticket in self.open:
            await asyncio.wait([waiting], timeout=_POLL)
        return {"rows": for_the_wire(waiting.result()) if waiting.done() else None}


@contextlib.contextmanager
def open_mailbox(name: str, rank: int, ranks: int) -> Iterator[Mailbox]:
    """For the running task, which is rescheduled if its attempt is stopped."""
    mailboxes = Mailboxes.of(get_worker())
    mailbox = Mailbox(mailboxes, name, rank, ranks)
    mailboxes.open[mailbox.ticket] = mailbox
    secede()
    mailboxes.loop.call_soon_threadsafe(
        mailboxes.loop.call_later, _REPORT, mailbox.keep_reporting
    )
    try:
        with mailbox.watch.hearing_compilers():
            yield mailbox
        mailbox.flush()
    except Stopped as error:
        logger.info("Rank %d of %s stops: %s", rank, name, error)
        if not mailbox.was_told:
            time.sleep(_POLL)  # for the scheduler to hear of the cause
        raise Reschedule() from None
    finally:
        del mailboxes.open[mailbox.ticket]
        mailbox.report()
        mailbox.box.clear()
        for future in list(mailbox.posted):
            future.cancel()


class Mailbox:
    def __init__(self, mailboxes: Mailboxes, name: str, rank: int, ranks: int) -> None:
        self.mailboxes, self.worker, self.name, self.rank = (
            mailboxes,
            mailboxes.worker,
            name,
            rank,
        )
        self.address, self.ticket = self.worker.address, uuid.uuid4().hex
        self.ranks = ranks
        self.box: dict[Hashable, Any] = {}
        self.changed = threading.Condition()
        #: What every collective raises from now on.
        self.ending: BaseException | None = None
        self.was_told = False
        self.posted: set[Future[Any]] = set()
        self.rounds, self.watch = 0, Stopwatch()
        #: The way, the two addresses and the rows of this rank's part in an exchange.
        self.links: list[tuple[int, str, str, int]] = []

    def stop(self, why: str | BaseException) -> None:
        with self.changed:
            self.ending = self.ending or (Stopped(why) if isinstance(why, str) else why)
            self.changed.notify()

    def check(self) -> None:
        if self.worker.status in (Status.closing, Status.closed, Status.failed):
            self.stop("its worker is closing")
        if self.ending:
            raise type(self.ending)(*self.ending.args)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        future = asyncio.run_coroutine_threadsafe(work, self.mailboxes.loop)
        self.posted.add(future)
        future.add_done_callback(self._ended)
        return future

    def _ended(self, future: Future[Any]) -> None:
        with self.changed:
            self.posted.discard(future)
            self.changed.notify()

    def flush(self) -> None:
        """Wait until all mail has arrived."""
        with self.changed:
            while self.posted:
                self.check()
                self.changed.wait(_POLL)
            self.check()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``, by way of the scheduler. The first call joins them."""
        who = {
            "name": self.name,
            "rank": self.rank,
            "mailbox": (self.address, self.ticket),
        }
        what = {"ranks": self.ranks, "round": self.rounds, "value": pickle.dumps(value)}

        async def ask() -> Any:
            with contextlib.suppress(OSError):
                return await self.worker.scheduler.distspmm_gather(**who, **what)

        self.check()
        self.rounds += 1
        future = self._start(ask())
        self.watch.during(WAITING, self.flush)
        if future.cancelled() or not (answers := future.result()):
            raise Stopped("the scheduler has ended the attempt")
        return [pickle.loads(answer) for answer in answers]

    def send(self, peer: tuple[str, str], turn: int, what: str, rows: Any) -> None:
        """``rows`` must not be changed afterwards."""
        (address, ticket), failures = peer, self.mailboxes.failures

        async def send() -> None:
            mail = self.worker.rpc(address).distspmm_mail
            head = {"ticket": ticket, "turn": turn, "sender": self.rank, "what": what}
            try:
                await mail(**head, rows=None if rows is None else for_the_wire(rows))
            except OSError as error:
                failures[self.name, address] += 1
                why = f"{self.address} can't reach {address}: {error}"
                lasts = failures[self.name, address] >= _MOST_FAILURES
                self.stop(ConnectionError(why) if lasts else why)
            except Exception as error:
                self.stop(RuntimeError(f"rows can't be sent to {address}: {error!r}"))

        self._start(send())

    def deliver(self, label: Hashable, mail: Any) -> None:
        with self.changed:
            self.box[label] = mail
            self.changed.notify()

    def receive(self, label: Hashable) -> Any:
        with self.changed:
            while label not in self.box:
                self.check()
                self.changed.wait(_POLL)
            return self.box.pop(label)

    def report(self) -> None:
        """Tell the scheduler what this rank has done so far. For any thread."""
        watch, is_first = self.watch, self.rank == 0
        sample = Sample(
            self.address,
            watch.totals(),
            [(a, b, rows * watch.row_bytes[way]) for way, a, b, rows in self.links],
            self.worker.monitor.get_process_memory(),
            watch.hops() if is_first else (),
            watch.text if is_first else "",
        )
        message = {"name": self.name, "rank": self.rank, "text": sample.text}
        self.worker.log_event(SAMPLE, message | {"sample": pickle.dumps(sample)})

    def keep_reporting(self) -> None:
        """On the event loop, for as long as the mailbox is open."""
        if self.ticket in self.mailboxes.open:
            self.report()
            self.mailboxes.loop.call_later(_REPORT, self.keep_reporting)
