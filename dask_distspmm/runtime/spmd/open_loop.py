"""A loop that stays open, so that `aslinearoperator` can multiply without a Dask graph.

Each request brings every rank its rows of X, and the answer has its rows of the result. A
loop that has been idle for a while is closed, and the next request opens another.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from distributed import Client
from distributed.comm import get_address_host

from dask_distspmm.kernels import shared_memory
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.runtime.cluster.plugins import ask
from dask_distspmm.runtime.records import WAITING
from dask_distspmm.runtime.resources import off_the_pool
from dask_distspmm.runtime.spmd import task
from dask_distspmm.runtime.spmd.attempt import CLIENT, for_the_wire, off_the_wire
from dask_distspmm.runtime.spmd.launch import Launch, Shared
from dask_distspmm.runtime.spmd.share import Share, context_of

#: An open loop holds a thread and buffers on every worker, so it closes after this long.
IDLE_SECONDS = 30.0
_MOST_TRIES, _POLL = 4, 0.5

#: Called on each rank with its share. Returns the function ``(what, X)`` that serves
#: requests.
Service = Callable[[Share], Callable[[str, Any], Any]]


class OpenLoop:
    def __init__(self, share_out: Callable[[], Shared], service: Service) -> None:
        """``share_out`` is called for each loop, since the workers may have changed."""
        self.share_out, self.service = share_out, service
        self.lock = threading.Lock()
        self.session: _Remote | _Local | None = None
        self.used = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenLoop, (self.share_out, self.service)

    def request(self, what: str, X: np.ndarray, by_columns: bool) -> np.ndarray:
        """Send X to the ranks and join their answers. X is cut like A's columns or rows."""
        with off_the_pool(), self.lock:
            for _ in range(_MOST_TRIES):
                # Drop the session on any error: after Ctrl-C only some ranks may have the
                # request.
                session, self.session = self.session or self._opened(), None
                with contextlib.ExitStack() as failing:
                    failing.callback(session.close)
                    if (Y := session.request(what, X, by_columns)) is not None:
                        failing.pop_all()
                        self.session, self.used = session, time.monotonic()
                        return Y
        raise ConnectionError(
            f"the workers were lost in {_MOST_TRIES} tries at a product"
        )

    def _opened(self) -> _Remote | _Local:
        shared = self.share_out()
        if shared.cluster.client is None:
            return _Local(shared, self.service)
        session = _Remote(shared, self.service)
        watch = (weakref.ref(self), weakref.ref(session))
        threading.Thread(target=_close_when_idle, args=watch, daemon=True).start()
        return session

    def close_if_idle(self) -> None:
        with self.lock:
            if self.session and time.monotonic() - self.used >= IDLE_SECONDS:
                self.session.close()
                self.session = None


def _close_when_idle(
    loop: weakref.ref[OpenLoop], session: weakref.ref[_Remote]
) -> None:
    while session():
        time.sleep(IDLE_SECONDS / 4)
        if found := loop():
            found.close_if_idle()
        del found


def _answering(A: Share, service: Service) -> Callable[[str, np.ndarray], np.ndarray]:
    serve, on_device = service(A), context_of(A).local.on_device

    def answer(what: str, X: np.ndarray) -> np.ndarray:
        Y = serve(what, backend(True).to_device(X) if on_device else X)
        return Y.get() if is_on_device(Y) else Y

    return answer


def _serve(A: Share, service: Service) -> None:
    answer, attempt = _answering(A, service), context_of(A).attempt
    assert attempt
    while True:
        what, X, future = attempt.watch.during(WAITING, attempt.receive, CLIENT)
        future.set_result(answer(what, X))
        del X, future


class _Local:
    def __init__(self, shared: Shared, service: Service) -> None:
        self.answer = _answering(Share(shared.alone(print)[0]), service)

    def close(self) -> None:
        del self.answer

    def request(self, what: str, X: np.ndarray, by_columns: bool) -> np.ndarray:
        return self.answer(what, X)


class _Remote:
    def __init__(self, shared: Shared, service: Service) -> None:
        self.layout = shared.setup.layout
        self.launch = Launch(
            shared, task.Body("operator", _serve, [service], []), [], True
        )
        self.client, self.close = self.launch.client, self.launch.close
        self.attempts: Sequence[Sequence[str]] = ()
        self.is_direct = _reaches_workers(self.client, shared.cluster.addresses)

    def request(self, what: str, X: np.ndarray, by_columns: bool) -> np.ndarray | None:
        """The ranks' joined answer; None if a rank was lost. A rank's error is raised."""
        while not self._has_ended() and not self.attempts:
            self.attempts = ask(
                self.client, "loop", name=self.launch.name, patience=_POLL
            )
        if self._has_ended():
            return None
        bounds = self.layout.columns if by_columns else self.layout.rows
        tiles = [X[start:stop] for start, stop in itertools.pairwise(bounds)]
        parts = self.client.sync(self._ask_all, what, tiles)
        if parts is not None:
            return np.concatenate(parts)
        time.sleep(_POLL)  # give the scheduler time to hear why
        self._has_ended()
        return None

    def _has_ended(self) -> bool:
        """Whether a closed client or a restart ended the loop. A rank's error is raised."""
        if (future := self.launch.futures[0]).status == "error":
            future.result()
        return bool(self.client.status != "running" or future.done())

    async def _ask_all(
        self, what: str, tiles: Sequence[np.ndarray]
    ) -> list[Any] | None:
        asks = [
            asyncio.ensure_future(
                self._ask(*attempt, what=what, rows=for_the_wire(tile))
            )
            for attempt, tile in zip(self.attempts, tiles, strict=True)
        ]
        answers = asyncio.gather(*asks)
        try:
            # Poll the scheduler, since Dask would keep trying to connect to a lost
            # worker.
            while not (await asyncio.wait([answers], timeout=_POLL))[0]:
                assert self.client.scheduler
                found = await self.client.scheduler.distspmm_loop(name=self.launch.name)
                if found != self.attempts:
                    return None
            return answers.result()
        except (OSError, LookupError):
            return None
        finally:
            answers.add_done_callback(lambda done: done.cancelled() or done.exception())
            for each in asks:
                each.cancel()

    async def _ask(self, address: str, ticket: str, **request: Any) -> np.ndarray:
        if self.is_direct:
            answer = await self.client.rpc(address).distspmm_request(
                ticket=ticket, **request
            )
        else:
            assert self.client.scheduler
            message = {"op": "distspmm_request", "ticket": ticket, **request}
            answer = await self.client.scheduler.proxy(msg=message, worker=address)
        if answer["rows"] is None:
            raise LookupError(f"{address} has no such rank")
        return off_the_wire(answer["rows"])


def _reaches_workers(client: Client, addresses: Sequence[str]) -> bool:
    """Whether the client can connect to the workers directly.

    If not, as behind a gateway or a tunnel, requests go through the scheduler.
    """
    if client.direct_to_workers is not None:
        return bool(client.direct_to_workers)
    local = {get_address_host(address) for address in addresses} == {"127.0.0.1"}
    inside = all(address.startswith("inproc") for address in addresses)
    if inside or not local:
        return inside
    hosts = client.run(shared_memory.host, workers=list(addresses))
    return set(hosts.values()) == {shared_memory.host()}
