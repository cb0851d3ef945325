"""Let workers that lack this package join a cluster, and keep our tasks off them.

A worker dies if it is sent a plugin or a task that it can't unpickle. So workers get one
plugin, the `installer`, that imports nothing of ours to be unpickled. It tries to add the
real plugin, and reports to the scheduler. A joining worker gets no work until it has
reported.

In Dask, a task waits for ever if its worker can't unpickle an input. So other people's
tasks are also kept off such a worker if an input may hold one of our objects. Where that
can't be foreseen, as with scattered data, the task is moved once the fetch has failed. If
the user has restricted it to that worker, it fails instead.
"""

from __future__ import annotations

import asyncio
import importlib
import inspect
import logging
import math
import pickle
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Status, Worker, WorkerPlugin
from distributed.protocol.pickle import dumps
from distributed.scheduler import TaskState

from dask_distspmm.compat.dask_patches import intercept, intercept_replication
from dask_distspmm.runtime.parts import PLUGIN, SchedulerPart, plugin_of

logger = logging.getLogger(__name__)

INSTALLER = "distspmm-installer"
#: A dummy address in our restrictions, since an empty one would allow every worker.
_NOBODY = "a worker that has dask_distspmm"
#: The name of the package or of one of its modules, as a pickle has it.
_IN_A_PICKLE = re.compile(rb"dask_distspmm[.\x94]")
#: Seconds to wait, after the last worker with the package left, before our tasks fail.
_GRACE_SECONDS = 60.0
#: The types of results that a worker without this package can hold.
_PORTABLE = re.compile(
    r"(numpy|scipy|cupyx?|pandas)\..*|bool|int|float|complex|str|bytes|NoneType"
)
#: The key in a task's metadata that caches the answer of `_may_hold_ours`.
_HOLDS_OURS = "distspmm-holds-ours"


def installer() -> WorkerPlugin:
    """The plugin that installs ours. Its classes are local, and so pickled by value."""

    class Reconnecting(WorkerPlugin):
        """Drop a failed fetch's connection. If reused, it fails the next fetch too."""

        def setup(self, worker: Worker) -> None:
            self.worker = worker

        def transition(self, key: Key, start: str, finish: str, **_: Any) -> None:
            if (start, finish) == ("flight", "error"):
                for address in self.worker.state.tasks[key].who_has:
                    self.worker.rpc.remove(address)

    class Installer(WorkerPlugin):
        name = INSTALLER
        idempotent = True

        async def setup(self, worker: Worker) -> None:
            failure = ""
            try:
                # The whole package first, since it adds parts to the plugin.
                importlib.import_module("dask_distspmm")
                module = importlib.import_module("dask_distspmm.runtime.worker_plugin")
                if PLUGIN not in worker.plugins:
                    plugin = module.DistSpMMWorkerPlugin()
                    await worker.plugin_add(plugin, catch_errors=False)
            except Exception as error:
                failure = repr(error)
                # Dask may still leave the only copy of a tile here: see `PullServer`.
                worker.handlers["distspmm_call"] = lambda **_: {"lacking": True}
                await worker.plugin_add(Reconnecting(), f"{INSTALLER}-reconnecting")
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


def _may_hold_ours(result: TaskState) -> bool:
    """Whether a finished task's result may contain an object of this package.

    Any task may pass its inputs on, as an alias or in a list, so they are searched too.
    """

    def answer(task: TaskState) -> bool | None:
        if _PORTABLE.fullmatch(task.type or ""):
            return False
        return (task.metadata or {}).get(_HOLDS_OURS)

    tasks = [result]
    while tasks:
        if answer(task := tasks.pop()) is not None:
            continue
        if unknown := [each for each in task.dependencies if answer(each) is None]:
            tasks += [task, *unknown]
            continue
        is_our_type = (task.type or "").startswith("dask_distspmm.")
        holds = is_our_type or any(map(answer, task.dependencies)) or _is_ours(task)
        task.metadata = task.metadata or {}
        task.metadata[_HOLDS_OURS] = holds
    return bool(answer(result))


def _may_go_anywhere(task: TaskState) -> bool:
    """Whether a task has no binding restriction. ``allow_other_workers`` isn't binding."""
    is_a_wish = task.loose_restrictions and not task.resource_restrictions
    return is_a_wish or is_unrestricted(task)


class Admission(SchedulerPart):
    """Tracks which workers can import this package, and keeps our tasks on them."""

    def start(self) -> None:
        scheduler = self.scheduler
        #: The error of each worker that can't import the package.
        self.lacking: dict[str, str] = {}
        #: Workers that have yet to report, each with its latest status message, held
        #: back.
        self.joining: dict[str, dict[str, Any]] = {}
        #: The workers that have the package. Tasks share this set object as their
        #: restriction.
        self.able = {_NOBODY, *scheduler.workers}
        self.is_checking, self.last_able_left = False, -math.inf
        #: The running `install`, if any; and the restriction that holds tasks back until
        #: it ends.
        self.installing: asyncio.Future[None] | None = None
        self.on_hold = {_NOBODY}
        self.change_status = intercept(
            scheduler, "worker-status-change", self._change_status
        )
        self.task_erred = intercept(scheduler, "task-erred", self._task_erred)
        self.acquire_replicas = intercept_replication(scheduler, self._replicate)
        scheduler.handlers.update(distspmm_admit=self._admit, distspmm_ask=self._answer)

    async def _answer(self, question: str, **arguments: Any) -> Any:
        """Answer a client's `ask`. The first one makes the workers import the package."""
        self.install()
        if self.installing:
            await asyncio.shield(self.installing)
        answer = self.scheduler.handlers[f"distspmm_{question}"](**arguments)
        return await answer if inspect.isawaitable(answer) else answer

    def install(self, tasks: Iterable[TaskState] = ()) -> None:
        """Send the workers the installer. ``tasks`` wait until all have reported."""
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
        except Exception as error:  # as from a worker that has just died
            logger.info("A worker did not take dask_distspmm's plugin: %r", error)
        self.installing, again = None, []
        for task in scheduler.tasks.values():
            if task.worker_restrictions is self.on_hold:
                task.worker_restrictions = None
                self.restrict(task)
                if task.state == "no-worker":
                    again.append(task.key)
        self.move(again, "released")

    def add_worker(self, worker: str) -> None:
        if INSTALLER in self.scheduler.worker_plugins:
            self.joining[worker] = {}
        else:
            self._mark_able(worker)

    def remove_worker(self, worker: str, stimulus_id: str) -> None:
        self.joining.pop(worker, None)
        self.lacking.pop(worker, None)
        if worker in self.able:
            self.able.remove(worker)
            self.last_able_left = time.monotonic()
            plugin_of(self.scheduler).tell("left", worker)
        self._check_soon()

    def _change_status(self, worker: str, **message: Any) -> None:
        if worker in self.joining:
            self.joining[worker] = message
        else:
            self.change_status(worker=worker, **message)

    def _admit(self, worker: str, failure: str) -> None:
        if not (state := self.scheduler.workers.get(worker)):
            return
        if failure:
            self.lacking[worker] = failure
            self.able.discard(worker)
            self._restrict_pending()
        elif worker not in self.able:
            self._mark_able(worker)
        if (message := self.joining.pop(worker, None)) and state.status == Status.init:
            self._change_status(worker, **message)

    def _mark_able(self, worker: str) -> None:
        self.able.add(worker)
        plugin_of(self.scheduler).tell("joined", worker)

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        if self.lacking and finish == "waiting":
            self.restrict(task)
        elif self.lacking and finish == "memory" and _may_hold_ours(task):
            for reader in filter(_may_go_anywhere, task.waiters or ()):
                self._keep_among_the_able(reader)
        elif finish == "no-worker":
            self._check_soon()

    def restrict(self, task: TaskState) -> bool:
        """Keep a task off the workers that lack the package, if need be. Says if it did.

        Inputs that don't exist yet are checked later, in their own `transition`.
        """
        if not (self.lacking and _may_go_anywhere(task)):
            return False
        inputs = (each for each in task.dependencies if each.state == "memory")
        if not (_is_ours(task) or any(map(_may_hold_ours, inputs))):
            return False
        self._keep_among_the_able(task)
        return True

    def _keep_among_the_able(self, task: TaskState) -> None:
        task.worker_restrictions, task.host_restrictions = self.able, None
        task.loose_restrictions = False

    def _task_erred(self, key: Key, worker: str, **message: Any) -> None:
        """Handle a failed fetch, which Dask reports as the input's error and ignores."""
        task = self.scheduler.tasks.get(key)
        is_ours = (
            worker in self.lacking and "dask_distspmm" in message["exception_text"]
        )
        if not (is_ours and task and task.state == "memory"):
            return self.task_erred(key=key, worker=worker, **message)
        there = self.scheduler.workers[worker].processing
        readers = [reader for reader in task.waiters or () if reader in there]
        keys = [*(reader.key for reader in readers), key]
        free = {"op": "free-keys", "keys": keys, "stimulus_id": message["stimulus_id"]}
        self.scheduler.worker_send(worker, free)
        for reader in readers:
            if _may_go_anywhere(reader):
                self._keep_among_the_able(reader)
                self.move([reader.key], "released")
            else:
                own = message | {"run_id": reader.run_id}
                self.task_erred(key=reader.key, worker=worker, **own)

    def _restrict_pending(self) -> None:
        again = []
        for task in self.scheduler.tasks.values():
            is_pending = task.state in ("waiting", "queued", "no-worker", "processing")
            if is_pending and self.restrict(task) and task.state == "queued":
                again.append(task.key)  # the queue ignores restrictions
        self.move(again, "released")
        self._check_soon()

    def _replicate(self, addr: str, keys: Iterable[Key], *, stimulus_id: str) -> None:
        """Replicate keys, as when a worker retires, only to workers that can load them."""
        scheduler = self.scheduler
        if addr not in self.lacking:
            return self.acquire_replicas(addr, keys, stimulus_id=stimulus_id)
        others = [w for w in scheduler.running if w.address in self.able]
        for task in map(scheduler.tasks.__getitem__, keys):
            if not _may_hold_ours(task):
                self.acquire_replicas(addr, [task.key], stimulus_id=stimulus_id)
            elif others:
                taker = min(others, key=lambda worker: worker.nbytes).address
                self.acquire_replicas(taker, [task.key], stimulus_id=stimulus_id)
            else:  # it is made again once there is a worker for it
                self.soon(self._release, task.key)

    def _release(self, key: Key) -> None:
        if (task := self.scheduler.tasks.get(key)) and task.state == "memory":
            self.move([key], "released")

    def _check_soon(self) -> None:
        if self.lacking and not self.is_checking:
            self.is_checking = True
            self.soon(self._fail_stranded)

    def _fail_stranded(self) -> None:
        """Fail our tasks if every worker lacks the package, or they would wait for ever."""
        self.is_checking, scheduler = False, self.scheduler
        if not self.lacking or len(self.lacking) < len(scheduler.workers):
            return
        if (left := self.last_able_left + _GRACE_SECONDS - time.monotonic()) > 0:
            self.is_checking = True
            asyncio.get_running_loop().call_later(left, self._fail_stranded)
            return
        error = pickle.dumps(_none_is_able(self.lacking))
        stimulus = f"{INSTALLER}-{time.time()}"
        for task in list(scheduler.unrunnable):
            if task.state == "no-worker" and task.worker_restrictions is self.able:
                failure = {"exception": error, "cause": task.key}
                following = scheduler.transition(task.key, "erred", stimulus, **failure)
                scheduler.transitions(following, stimulus)
