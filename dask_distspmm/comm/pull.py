"""How a lazy product gets its rows: workers evaluate `Call`s for each other.

A task's last argument may be marked *far*. The scheduler treats its keys as any other
dependencies: it starts the task when they exist, keeps them until it ends, and makes them
again if they are lost. But the worker doesn't fetch them. It gives the task an `Elsewhere`
for each, and the task sends `Call` trees to their holders: "pack these rows of that tile".

A holder answers from its event loop and a few helper threads, so the answer waits for no
task, and nothing can deadlock. A worker on the same host is told where the rows lie in
shared memory. Others get them through Dask's comms, as they would a chunk. If a holder or
a key is gone, the task is rescheduled, and nothing else has to be undone.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import logging
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import zict
from dask.typing import Key
from distributed import Reschedule, Status, Worker, get_worker
from distributed.comm import Comm
from distributed.core import clean_exception, error_message, send_recv
from distributed.metrics import time as clock
from distributed.protocol import to_serialize
from distributed.worker import get_data_from_worker

from dask_distspmm.comm import shared_memory
from dask_distspmm.comm.calls import (
    POSTED,
    RECORDS,
    STALE,
    STAMP,
    Call,
    Elsewhere,
    arrays_of,
    evaluate_locally,
    has_calls,
    itself,
    row_bytes,
)
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.memory import sharing
from dask_distspmm.kernels.shared_memory import host

logger = logging.getLogger(__name__)

#: The number of steps whose messages travel at once: double buffering.
_STEPS_IN_FLIGHT = 2
#: The number of `Call.bulky` requests that a worker answers at once.
_MOST_BULKY_ANSWERS = 2
#: In seconds: the timeout of the first connection to a peer, which may have died; how
#: long a relay keeps rows for a reader that may never ask; and how often a waiting task
#: checks whether it has been cancelled.
_CONNECT_SECONDS, _KEEP_SECONDS, _POLL = 5.0, 5.0, 0.2
#: The least seconds between a task's readings of its process's memory, which are slow.
_MEMORY_CHECK_SECONDS = 0.02
#: Failures of one task on one worker before it gives up. At Dask's timeout each, they
#: outlast the five minutes that the scheduler takes to notice a silent host.
_MOST_TRIES = 15


class Lost(Exception):
    """A peer can't be reached, or no longer has a key, or an ``entry`` of its cache."""

    def __init__(self, message: str, entry: str | None = None) -> None:
        super().__init__(message)
        self.entry = entry


@dataclass
class _Trace:
    """The context of one request, or of one task's requests."""

    #: Differs from one submitted graph to the next.
    stamp: str
    #: ``(worker, step, start, stop, sender, bytes)``, for the product's report.
    records: list[tuple[Any, ...]] = field(default_factory=list)


_trace = ContextVar[_Trace | None]("trace", default=None)


def note(figure: str, amount: float) -> None:
    """Add an amount to one of `USAGE`'s figures, in the report of the running product."""
    if amount and (trace := _trace.get()):
        trace.records.append(("", figure, 0, 0, "", int(amount)))


class _Reply(NamedTuple):
    """The answer to a request. We pickle it, since Dask's serializer takes far longer."""

    #: The call's result, if small and on the host. Dask sends any other, without a copy.
    value: Any = None
    records: Sequence[tuple[Any, ...]] = ()
    made: float = 0
    lent: bool = False
    #: Whether the sender waits for an acknowledgement.
    awaited: bool = False
    error: Any = None
    #: Whether the peer lacks this package, and so can make no call.
    lacking: bool = False


@dataclass
class _Shared:
    task: asyncio.Task[Any]
    readers: int


class PullServer:
    """A worker's server, which evaluates its own and its peers' calls in ``helpers``.

    ``may_map()`` says whether shared memory is on, ``spare()`` how many freed bytes may
    be kept for reuse, and ``device_limit()`` how many bytes the worker's GPU may hold.
    """

    #: The servers of this process's workers.
    running: ClassVar[dict[Worker, PullServer]] = {}
    #: Whether a garbage collection is scheduled, and whether another must follow it.
    collecting = collects_again = False

    def __init__(
        self,
        worker: Worker,
        helpers: ThreadPoolExecutor,
        may_map: Callable[[], bool],
        spare: Callable[[], int],
        device_limit: Callable[[], float],
    ) -> None:
        self.worker, self.loop = worker, asyncio.get_running_loop()
        self.helpers, self.may_map, self.device_limit = helpers, may_map, device_limit
        self.copied = functools.partial(shared_memory.copied, spare)
        #: The results of named calls: being made, and waiting for readers. The latter are
        #: bounded, since in a stream a reader may be several rounds behind.
        self.making: dict[Hashable, _Shared] = {}
        self.shared: zict.LRU[Hashable, _Shared] = zict.LRU(
            1 / 3, {}, weight=self._memory_fraction
        )
        #: How often recent tasks have been rescheduled, by stamp and key.
        self.tries: zict.LRU[Hashable, int] = zict.LRU(10_000, {})
        #: Peers that seem to share this host, but whose memory can't be opened.
        self.unmappable: set[str] = set()
        #: Peers that have taken long to connect to, and now get Dask's own timeout.
        self.slow: set[str] = set()
        #: The copies to shared memory that are being made, by the `id` of the original.
        self.copies: dict[int, asyncio.Future[Any]] = {}
        self.bulky = asyncio.Semaphore(_MOST_BULKY_ANSWERS)
        #: By key, those of the running tasks that time their own steps.
        self.fetchers: dict[Key, Fetcher] = {}
        worker.handlers["distspmm_call"] = self._serve
        self.running[worker] = self

    def _memory_fraction(self, name: Hashable, shared: _Shared) -> float:
        """The fraction of the host's or the GPU's memory that a kept result takes."""
        if any(map(is_on_device, arrays_of(rows := shared.task.result()))):
            return row_bytes(rows) / self.device_limit()
        return row_bytes(rows) / (self.worker.memory_manager.memory_limit or math.inf)

    def close(self) -> None:
        del self.running[self.worker]
        self.helpers.shutdown(wait=False, cancel_futures=True)
        self.shared.clear()

    def now(self) -> float:
        return float(clock() + self.worker.scheduler_delay)

    def collect_soon(self) -> None:
        """Schedule a garbage collection, since tracebacks hold buffers in cycles.

        A collection that is already scheduled may run while the failure is still being
        handled, so another follows it. Any thread may call this.
        """

        def schedule() -> None:
            if self.collecting:
                self.collects_again = True
            else:
                self.collecting = True
                self.loop.call_later(_KEEP_SECONDS, collect)

        def collect() -> None:
            gc.collect()
            self.collecting = False
            if self.collects_again:
                self.collects_again = False
                schedule()

        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(schedule)

    async def value(self, x: Any, node: int | None, trace: _Trace) -> Any:
        """Evaluate an argument of a call that runs on this worker, which is in ``node``."""
        if type(x) is list:
            # Sums that this worker adds up are evaluated one by one, to bound their
            # memory.
            at_once = [n for n, item in enumerate(x) if self._is_concurrent(item)]
            found = {}
            if len(at_once) > 1:
                values = (self.value(x[n], node, trace) for n in at_once)
                found = dict(zip(at_once, await self._all(values), strict=True))
            return [
                found[n] if n in found else await self.value(item, node, trace)
                for n, item in enumerate(x)
            ]
        if isinstance(x, Elsewhere):
            if x.key in self.worker.data:
                return self.worker.data[x.key]
            if self.worker.address in x.holders:
                raise Lost(f"{x.key} has left {self.worker.address}")
            x = Call("", itself, (x,), (x,), node=-1)
        if not isinstance(x, Call):
            return x
        if address := self.peer(x):
            return await self._ask(address, x, node, trace)
        return await (self._once(x, trace) if x.name else self._make(x, trace))

    async def alone(self, call: Call) -> Any:
        """Evaluate a call outside any product's report."""
        return await self.value(call, None, _Trace(""))

    async def _all(self, values: Iterable[Awaitable[Any]]) -> list[Any]:
        """`asyncio.gather`, which collects garbage after a failure once all have ended."""
        tasks = [*map(asyncio.ensure_future, values)]
        try:
            return await asyncio.gather(*tasks)
        except Exception:
            rest = asyncio.gather(*tasks, return_exceptions=True)
            rest.add_done_callback(lambda _: self.collect_soon())
            raise

    def _is_concurrent(self, x: Any) -> bool:
        if isinstance(x, Call):
            return x.step != "add" or bool(self.peer(x))
        return type(x) is list and bool(x)

    def peer(self, call: Call) -> str | None:
        """The address of the worker that should run a call; None for this worker."""
        if all(self.worker.address in x.holders for x in call.at):
            return None
        holders = call.at[0].holders
        address = call.address if call.address in holders else holders[0]
        return None if address == self.worker.address else address

    async def _make(self, call: Call, trace: _Trace, shares: bool = False) -> Any:
        """Run a call on this worker. With ``shares``, allocate in shared memory."""
        if shares and call.step == "lend":
            await self._move_to_shared_memory(call.at)
        args = await self.value(list(call.args), call.node, trace)
        if call.step in ("", "lend"):
            return call.function(*args)

        def make() -> Any:
            start = self.now()
            _trace.set(trace)
            with sharing(shares):
                value = call.function(*args)
            trace.records.append(
                (self.worker.address, call.step, start, self.now(), "", 0)
            )
            return value

        return await self._offload(make)

    async def _move_to_shared_memory(self, tiles: Sequence[Elsewhere]) -> None:
        """Replace the worker's tiles by copies in shared memory, for later products too."""
        data, copies = self.worker.data, self.copies
        for tile in tiles:
            array: Any = data.get(tile.key)
            # Tiles on a GPU stay in their memory pool, so that dask-cuda can spill them.
            is_private = shared_memory.is_private(array) and not is_on_device(array)
            if is_private and array.flags.c_contiguous:
                # Neighbours ask at the same time, and only the first needs a copy made.
                if first := id(array) not in copies:
                    copies[id(array)] = self._offload(self.copied, array)
                try:
                    copy = await copies[id(array)]
                    if data.get(tile.key) is array:
                        data[tile.key] = copy
                finally:
                    if first:
                        del copies[id(array)]

    def _offload(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if self.worker.status in (Status.closing, Status.closed):
            raise Lost(f"{self.worker.address} is closing")
        return asyncio.get_running_loop().run_in_executor(self.helpers, function, *args)

    async def _once(self, call: Call, trace: _Trace) -> Any:
        """Evaluate a named call once for all readers. If evicted, it is made again."""
        name = (trace.stamp, call.name)
        if (shared := self.making.get(name) or self.shared.get(name)) is None:
            task = asyncio.ensure_future(self._make(call, trace))
            shared = self.making[name] = _Shared(task, call.readers)
            task.add_done_callback(lambda _: self._keep(name))
        shared.readers -= 1
        if shared.readers <= 0:
            self.shared.pop(name, None)
        return await asyncio.shield(shared.task)

    def _keep(self, name: Hashable) -> None:
        shared = self.making.pop(name)
        has_failed = shared.task.cancelled() or shared.task.exception()
        if shared.readers > 0 and not has_failed:
            self.shared[name] = shared
            self.loop.call_later(_KEEP_SECONDS, self.shared.pop, name, None)

    async def _ask(
        self, address: str, call: Call, node: int | None, trace: _Trace
    ) -> Any:
        """Have a peer run a call, and return its value. Raises `Lost` if it is gone."""
        near = node is not None and call.node == node and address not in self.unmappable
        maps = near and not address.startswith("inproc") and self.may_map()
        request = (call, trace.stamp, host() if maps else None)
        try:
            reply = await self._request(address, pickle.dumps(request))
            if reply.lacking:
                return await self._make_for_peer(address, call, trace)
        except shared_memory.Unmappable as error:
            logger.warning(
                "Rows from %s will be sent, and not mapped: %s", address, error
            )
            self.unmappable.add(address)
            return await self._ask(address, call, node, trace)
        except OSError as error:
            self.collect_soon()  # the task that asked may have failed long ago
            if isinstance(cause := error.__cause__, MemoryError):  # as UCXX reports it
                where = f"{self.worker.address} has no room for rows from {address}"
                raise MemoryError(f"{where}: {cause}") from None
            raise Lost(f"{address} doesn't answer: {error!r}") from None
        if reply.error:
            self.collect_soon()
            _, exception, traceback = clean_exception(**reply.error)
            assert exception
            raise exception.with_traceback(traceback)
        trace.records += reply.records
        if call.node is not None and (size := row_bytes(reply.value)):
            times = (min(reply.made, self.now()), self.now())
            trace.records.append(
                (self.worker.address, "transfer", *times, address, size)
            )
        return reply.value

    async def _make_for_peer(self, address: str, call: Call, trace: _Trace) -> Any:
        """Run a call here, since its worker lacks this package. It fetches whole chunks."""
        if call.function is not itself or not isinstance(call.args[0], Elsewhere):
            return await self._make(call, trace)
        key, worker = call.args[0].key, self.worker
        answer: Any = await get_data_from_worker(worker.rpc, [key], address)
        if key not in answer.get("data", ()):
            raise Lost(f"{address} doesn't give {key}")
        return answer["data"][key]

    async def _connect(self, address: str) -> Comm:
        patient = address in self.slow
        # A slow peer may be a dead one: before a new connection, ask the scheduler.
        doubtful = patient and not self.worker.rpc.available.get(address)
        if doubtful and not await self.worker.scheduler.ncores(workers=[address]):
            raise ConnectionError("it has left the cluster")
        try:
            async with asyncio.timeout(None if patient else _CONNECT_SECONDS):
                return await self.worker.rpc.connect(address)
        except OSError as error:
            if patient:
                logger.warning("A product waits for rows from %s: %s", address, error)
            elif isinstance(error, TimeoutError):
                self.slow.add(address)
            raise

    async def _request(self, address: str, request: bytes) -> _Reply:
        pool = self.worker.rpc
        comm = await self._connect(address)
        try:
            answer = await send_recv(
                comm,
                op="distspmm_call",
                request=request,
                serializers=pool.serializers,
                deserializers=pool.deserializers,
            )
            if "lacking" in answer:
                return _Reply(lacking=True)
            if "reply" not in answer:
                return _Reply(error=answer)
            reply: _Reply = pickle.loads(answer["reply"])
            if reply.lent:
                reply = reply._replace(value=await self._borrowed(reply.value))
            if reply.awaited:
                await comm.write("OK")
            return reply._replace(value=answer.get("value", reply.value))
        except BaseException:
            comm.abort()  # the peer may be waiting to hear from it
            raise
        finally:
            pool.reuse(address, comm)

    async def _borrowed(self, message: Any) -> Any:
        if shared_memory.waits_for_device(message):
            return await self._offload(shared_memory.borrowed, message)
        return shared_memory.borrowed(message)

    async def _serve(
        self, comm: Comm, request: bytes, serializers: list[str] | None = None
    ) -> Any:
        """The handler of a peer's request."""
        call, stamp, asker = pickle.loads(request)
        shares = asker is not None and asker == host()
        async with self.bulky if call.bulky else contextlib.nullcontext():
            return await self._answer(comm, call, _Trace(stamp), shares, serializers)

    async def _answer(
        self,
        comm: Comm,
        call: Call,
        trace: _Trace,
        shares: bool,
        serializers: list[str] | None,
    ) -> Any:
        try:
            value = await (
                self._once(call, trace)
                if call.name
                else self._make(call, trace, shares)
            )
            if shares and shared_memory.has_to_copy(value):
                value = await self._offload(self.copied, value)
        except Exception as error:
            self.collect_soon()
            return error_message(error)
        lent = shared_memory.lent(value) if shares else None
        awaited = call.bulky or lent is not None
        reply = _Reply(None, trace.records, self.now(), awaited=awaited)
        answer: dict[str, Any] = {}
        if lent is not None:
            reply = reply._replace(value=lent, lent=True)
        elif call.node is not None and shared_memory.is_small(value):
            reply = reply._replace(value=value)
        else:
            answer = {"value": to_serialize(value)}
        answer["reply"] = pickle.dumps(reply)
        if not awaited:
            return answer
        # Dask would log a closed connection, and the log record would keep the rows
        # alive.
        with contextlib.suppress(OSError):
            await comm.write(answer, serializers)
            await comm.read()  # `value` must outlive the reader's use of its loans
        return Status.dont_reply


class Fetcher:
    """A task's handle for fetching rows and recording times. It reschedules on `Lost`.

    Under a local scheduler it evaluates every call itself.
    """

    def __init__(self, node: int | None = None) -> None:
        self.node, self.pending = node, deque[Future[Any]]()
        self.server: PullServer | None = None
        with contextlib.suppress(ValueError):
            worker = get_worker()
            self.server = PullServer.running.get(worker)
            self.key = worker.get_current_task()
            self.task = worker.state.tasks.get(self.key)
        notes = self.server and self.task and self.task.annotations
        self.trace = _Trace((notes or {}).get(STAMP, ""))
        self.looked = self.server.now() if self.server else 0.0
        #: The step that the task is in, and when that began.
        self.step: tuple[str, float] | None = None
        self.draining = threading.Lock()

    def __enter__(self) -> Fetcher:
        self.outer = _trace.get()
        _trace.set(self.trace)
        if self.server and self.task and self.node is not None:
            worker, self.server.fetchers[self.key] = self.server.worker, self
            # Until now the task has been checking the blocks that are its arguments.
            began = (self.task.start_time or clock()) + worker.scheduler_delay
            if self.looked - began > _MEMORY_CHECK_SECONDS:
                self.trace.records.append(
                    (worker.address, "read", began, self.looked, "", 0)
                )
        return self

    def drain(self) -> list[tuple[Any, ...]]:
        """Take the records that the scheduler hasn't been given yet. For any thread."""
        with self.draining:
            taken = self.trace.records[:]
            del self.trace.records[: len(taken)]
        return taken

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        _trace.set(self.outer)
        for future in self.pending:
            future.cancel()
        if self.server and self.task:
            if self.server.fetchers.get(self.key) is self:
                del self.server.fetchers[self.key]
            earlier = self.task.metadata.get(RECORDS)
            records = (pickle.loads(earlier) if earlier else []) + self.drain()
            self.task.metadata[RECORDS] = pickle.dumps(records)
        if self.server and error:
            self.server.collect_soon()
        if self.server and isinstance(error, Lost | CancelledError):
            name, counts = (self.trace.stamp, self.key), self.server.tries
            counts[name] = tries = counts.get(name, 0) + 1
            if tries >= _MOST_TRIES and not self._is_unwanted():
                why = f"a product has failed to get its rows {tries} times: {error}"
                raise ConnectionError(why) from None
            logger.info("%s has to run again: %s", self.key, error)
            entry = error.entry if isinstance(error, Lost) else None
            self.server.worker.log_event(STALE, {"key": self.key, "entry": entry})
            # Give the scheduler time to hear of the loss.
            time.sleep(_POLL * min(tries, _MOST_TRIES))
            raise Reschedule() from None

    @contextlib.contextmanager
    def timed(self, step: str) -> Iterator[None]:
        """Record the time of a step for the report, and now and then the memory."""
        start = self.server.now() if self.server else 0
        self.step = (step, start)
        yield
        self.step = None
        if self.server:
            worker, stop = self.server.worker, self.server.now()
            self.trace.records.append((worker.address, step, start, stop, "", 0))
            if stop - self.looked > _MEMORY_CHECK_SECONDS:
                self.looked = stop
                note("peak_memory", worker.monitor.get_process_memory())

    def fetch(self, steps: Sequence[list[Any]], paced: bool = False) -> Iterator[Any]:
        """Yield the values of each step's calls. Fetching starts now, and runs ahead.

        If ``paced``, a step is fetched only once the one before it has been taken.
        """
        named: dict[Hashable, Any] = {}
        if not (server := self.server) and not paced:
            return (evaluate_locally(calls, named) for calls in steps)
        window, waiting = asyncio.Semaphore(_STEPS_IN_FLIGHT), deque(steps)

        async def arrive(server: PullServer, calls: list[Any]) -> Any:
            async with window:
                return await server.value(calls, self.node, self.trace)

        def start(calls: list[Any]) -> Future[Any]:
            if server is None:
                helper = ThreadPoolExecutor(1, "distspmm-ahead")
                future = helper.submit(evaluate_locally, calls, named)
                helper.shutdown(wait=False)
            elif has_calls(calls := self._mapped(server, calls)):
                future = asyncio.run_coroutine_threadsafe(
                    arrive(server, calls), server.loop
                )
            else:
                (future := Future()).set_result(calls)
            return future

        def take() -> Any:
            if not self.pending[0].done():
                with self.timed("fetch"):
                    while not wait([self.pending[0]], _POLL).done:
                        self.check_wanted()
            value = self.pending.popleft().result()
            if waiting:
                self.pending.append(start(waiting.popleft()))
            return value

        while waiting and not (paced and self.pending):
            self.pending.append(start(waiting.popleft()))
        return (take() for _ in steps)

    def post(self, key: Key, chunk: Any) -> None:
        """Publish where the task's result lies in shared memory: see `shared_memory.post`.

        Nothing is posted if ``key`` isn't the running task's, as when a user's task
        computes a product inside itself.
        """
        is_result = self.server and self.key == key
        if is_result and self.task and (posted := shared_memory.post(chunk)):
            self.task.metadata[POSTED] = posted

    def _mapped(self, server: PullServer, x: Any) -> Any:
        """Replace requests for a neighbour's posted tiles by the tiles, mapped directly."""
        if type(x) is list:
            return [self._mapped(server, item) for item in x]
        if not (isinstance(x, Call) and x.step == "lend" and x.node == self.node):
            return x
        start, (tiles, *others) = server.now(), x.args
        if not (sender := server.peer(x)) or not server.may_map():
            return x
        try:
            value = x.function([*map(shared_memory.opened, tiles)], *others)
        except shared_memory.Unmappable:
            return x
        what = ("transfer", start, server.now(), sender, row_bytes(value))
        self.trace.records.append((server.worker.address, *what))
        return value

    def check_wanted(self) -> None:
        if why := self._is_unwanted():
            raise Lost(why)

    def _is_unwanted(self) -> str:
        """The reason why the task should stop waiting, or an empty string."""
        closing = (Status.closing, Status.closed, Status.failed)
        if self.server and self.server.worker.status in closing:
            return "its worker is closing"
        if self.server and self.task and self.task.state in ("cancelled", "resumed"):
            return "it has been cancelled"
        return ""
