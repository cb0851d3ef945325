"""Let workers that lack this package join a cluster, and keep our tasks off them.

A worker dies if it is sent a plugin or a task that it can't unpickle. So workers get one
plugin, the `installer`, that needs nothing of ours. It imports the real plugins, and tells
the scheduler whether it could. A joining worker is given no work until it has told.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import math
import pickle
import re
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from dask.typing import Key
from distributed import SchedulerPlugin, Status, WorkerPlugin
from distributed.protocol.pickle import dumps

if TYPE_CHECKING:
    from distributed import Worker
    from distributed.scheduler import Scheduler, TaskState

logger = logging.getLogger(__name__)

INSTALLER = "distspmm-installer"
#: No worker's address. Without it, an empty restriction would allow every worker.
_NOBODY = "a worker that has dask_distspmm"
#: The name of the package or of one of its modules, as a pickle has it.
_IN_A_PICKLE = re.compile(rb"dask_distspmm[.\x94]")
#: Seconds for which the last worker that had the package may be on its way back.
_GRACE = 60.0
#: The types of results that any worker can hold.
_PORTABLE = ("numpy.", "scipy.", "cupy.", "cupyx.")


def installer() -> WorkerPlugin:
    """Its class is local, and so is pickled whole rather than by name."""

    class Installer(WorkerPlugin):
        name = INSTALLER
        idempotent = True

        async def setup(self, worker: Worker) -> None:
            failure = ""
            try:
                plugins = importlib.import_module(
                    "dask_distspmm.runtime.cluster.plugins"
                )
                await plugins.equip_worker(worker)
            except Exception as error:
                failure = repr(error)
                # Dask may still leave the only copy of a tile here: see `PullServer`.
                worker.handlers["distspmm_call"] = lambda **_: {"lacking": True}
            await worker.scheduler.distspmm_admit(
                worker=worker.address, failure=failure
            )

    return Installer()


def _none_is_able(lacking: Mapping[str, str]) -> ImportError:
    worker, failure = min(lacking.items())
    return ImportError(
        f"no worker can import dask_distspmm: on {worker} that gave {failure}. Install "
        "it in the workers' environment, and restart them"
    )


def is_unrestricted(task: TaskState) -> bool:
    return not (
        task.worker_restrictions or task.host_restrictions or task.resource_restrictions
    )


def _is_ours(task: TaskState) -> bool:
    pickled = dumps(task.run_spec, buffer_callback=lambda _: None)
    return bool(_IN_A_PICKLE.search(pickled))


class Listener(Protocol):
    """Hears only of workers that have the package."""

    def joined(self, worker: str) -> None: ...

    def left(self, worker: str) -> None: ...


class AdmissionPlugin(SchedulerPlugin):
    name = "distspmm-admission"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler, self.listeners = scheduler, list[Listener]()
        #: The error of each worker that can't import the package.
        self.lacking: dict[str, str] = {}
        #: Workers that have yet to tell, each with its latest word of its status.
        self.joining: dict[str, dict[str, Any]] = {}
        #: The other workers. Tasks share this very set as their restriction.
        self.able = {_NOBODY, *scheduler.workers}
        self.is_checking, self.last_able_left = False, -math.inf
        #: While `install` is under way: the restriction of the tasks that wait for it.
        self.installing: asyncio.Future[None] | None = None
        self.on_hold = {_NOBODY}
        self.acquire_replicas = scheduler.request_acquire_replicas
        scheduler.request_acquire_replicas = self._replicate  # type: ignore[method-assign]
        scheduler.stream_handlers["worker-status-change"] = self._change_status
        scheduler.handlers["distspmm_admit"] = self._admit

    def install(self, tasks: Iterable[TaskState]) -> None:
        """For a graph that was built with no client. It waits for the workers to tell."""
        if INSTALLER not in self.scheduler.worker_plugins and not self.installing:
            self.installing = asyncio.ensure_future(self._install())
        for task in tasks if self.installing else ():
            if task.state == "released" and is_unrestricted(task):
                task.worker_restrictions = self.on_hold

    async def _install(self) -> None:
        scheduler = self.scheduler
        try:
            await scheduler.register_worker_plugin(
                None, dumps(installer()), INSTALLER, idempotent=True
            )
        except OSError as error:  # from a worker that has just died
            logger.info("A worker did not take dask_distspmm's plugins: %r", error)
        self.installing, again = None, dict[Key, Any]()
        for task in scheduler.tasks.values():
            if task.worker_restrictions is self.on_hold:
                task.worker_restrictions = None
                self.restrict(task)
                if task.state == "no-worker":
                    again[task.key] = "released"
        scheduler.transitions(again, f"{self.name}-{time.time()}")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if INSTALLER in scheduler.worker_plugins:
            self.joining[worker] = {}
        else:
            self._welcome(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.joining.pop(worker, None)
        self.lacking.pop(worker, None)
        if worker in self.able:
            self.able.remove(worker)
            self.last_able_left = time.monotonic()
            for listener in self.listeners:
                listener.left(worker)
        self._check_soon()

    def _change_status(self, worker: str, **message: Any) -> None:
        if worker in self.joining:
            self.joining[worker] = message
        else:
            self.scheduler.handle_worker_status_change(worker=worker, **message)

    def _admit(self, worker: str, failure: str) -> None:
        if not (state := self.scheduler.workers.get(worker)):
            return
        if failure:
            self.lacking[worker] = failure
            self.able.discard(worker)
            self._restrict_pending()
        elif worker not in self.able:
            self._welcome(worker)
        if (message := self.joining.pop(worker, None)) and state.status == Status.init:
            self._change_status(worker, **message)

    def _welcome(self, worker: str) -> None:
        self.able.add(worker)
        for listener in self.listeners:
            listener.joined(worker)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any
    ) -> None:
        if self.lacking and finish == "waiting":
            self.restrict(self.scheduler.tasks[key])
        elif finish == "no-worker":
            self._check_soon()

    def restrict(self, task: TaskState) -> bool:
        """Keep a task off the workers that lack the package, if it is free and ours."""
        if not (self.lacking and is_unrestricted(task) and _is_ours(task)):
            return False
        task.worker_restrictions = self.able
        return True

    def _restrict_pending(self) -> None:
        again: Any = {}
        for task in self.scheduler.tasks.values():
            is_pending = task.state in ("waiting", "queued", "no-worker", "processing")
            if is_pending and self.restrict(task) and task.state == "queued":
                again[task.key] = "released"  # the queue pays no heed to restrictions
        self.scheduler.transitions(again, f"{self.name}-{time.time()}")
        self._check_soon()

    def _replicate(self, addr: str, keys: Iterable[Key], *, stimulus_id: str) -> None:
        """As when a worker retires. What ``addr`` couldn't unpickle goes to another."""
        scheduler = self.scheduler
        if addr not in self.lacking:
            return self.acquire_replicas(addr, keys, stimulus_id=stimulus_id)
        others = [w for w in scheduler.running if w.address in self.able]
        for task in map(scheduler.tasks.__getitem__, keys):
            if (task.type or "").startswith(_PORTABLE) or not _is_ours(task):
                self.acquire_replicas(addr, [task.key], stimulus_id=stimulus_id)
            elif others:
                taker = min(others, key=lambda worker: worker.nbytes).address
                self.acquire_replicas(taker, [task.key], stimulus_id=stimulus_id)
            else:  # it is made again once there is a worker for it
                asyncio.get_running_loop().call_soon(self._release, task.key)

    def _release(self, key: Key) -> None:
        if (task := self.scheduler.tasks.get(key)) and task.state == "memory":
            self.scheduler.transitions({key: "released"}, f"{self.name}-{time.time()}")

    def _check_soon(self) -> None:
        if self.lacking and not self.is_checking:
            self.is_checking = True
            asyncio.get_running_loop().call_soon(self._fail_stranded)

    def _fail_stranded(self) -> None:
        """If every worker lacks the package, our tasks would wait for ever."""
        self.is_checking, scheduler = False, self.scheduler
        if not self.lacking or len(self.lacking) < len(scheduler.workers):
            return
        if (left := self.last_able_left + _GRACE - time.monotonic()) > 0:
            self.is_checking = True
            asyncio.get_running_loop().call_later(left, self._fail_stranded)
            return
        error = pickle.dumps(_none_is_able(self.lacking))
        stimulus = f"{self.name}-{time.time()}"
        for task in list(scheduler.unrunnable):
            if task.state == "no-worker" and task.worker_restrictions is self.able:
                failure = {"exception": error, "cause": task.key}
                following = scheduler.transition(task.key, "erred", stimulus, **failure)
                scheduler.transitions(following, stimulus)
