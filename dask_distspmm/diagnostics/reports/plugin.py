"""The scheduler's part that files tasks, steps and transfers under their product."""

from __future__ import annotations

import functools
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import zict
from dask.task_spec import Alias, DataNode
from dask.typing import Key
from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_distspmm.comm.calls import RECORDS
from dask_distspmm.diagnostics.reports.chains import History
from dask_distspmm.diagnostics.reports.diagnosis import LATENCY
from dask_distspmm.diagnostics.reports.inputs import ANY
from dask_distspmm.diagnostics.reports.loops import Loop
from dask_distspmm.diagnostics.reports.runs import Run, Steps
from dask_distspmm.diagnostics.reports.spans import open_span
from dask_distspmm.diagnostics.reports.workers import COMPILED, TRANSFERRED, UNDER_WAY
from dask_distspmm.runtime.cluster.names import ON_ROUTE, RANK, READERS, SAMPLE
from dask_distspmm.runtime.cluster.pins import call_of
from dask_distspmm.runtime.parts import SchedulerPart
from dask_distspmm.runtime.records import Note

#: Of plans that are kept for products that have been built, and may yet be run.
_MOST_PLAN_BYTES = 64 << 20
#: A task that has timed its own steps is shown by those, without its waiting.
_OWN_STEPS = ("multiply", "sum")
#: Tasks that read chunks of A. Those of other tasks are B's.
_READ_A = ("spmm-check", "spmm-sort")
#: Seconds after a product's end in which one that reads its result continues its chain.
_PAUSE = 1.0
_LONGEST_ERROR = 500
_RETIRING = ("retire-workers", "worker-close-gracefully")
#: Dask releases every task, with this as the cause, before it tells plugins of a restart.
_RESTARTING = "client-restart"


class Reports(SchedulerPart):
    """A task that products share, and what is fetched for it, counts for the first."""

    def start(self) -> None:
        self.history = History()
        #: The run of each task, until that run ends: a lost task is run again.
        self.pending: dict[Key, Run] = {}
        #: The run that waits for each task that makes an operand.
        self.readers: dict[Key, Run] = {}
        #: Of those tasks, the ones whose results count as bytes that the run has read.
        self.read: set[Key] = set()
        #: Those that haven't ended, each with the keys that its graph was asked for.
        self.running: dict[Run, set[Key]] = {}
        #: The last product behind each of the arrays that recent graphs were asked for.
        self.makers: dict[str, Run] = {}
        #: Of each worker's latest task: its run if it has one, and when it ended.
        self.latest: dict[str, tuple[Run | None, float]] = {}
        #: By the key of a rank, operators that are closed. Their last samples come later.
        self.closed: weakref.WeakValueDictionary[Key, Loop] = (
            weakref.WeakValueDictionary()
        )
        #: By name, each `Note`, pickled. The latest stays, however large it is.
        self.notes: zict.LRU[str, bytes] = zict.LRU(
            _MOST_PLAN_BYTES,
            {},
            weight=lambda _, note: min(len(note), _MOST_PLAN_BYTES),
        )
        self.opened: Callable[[bytes], Note] = functools.lru_cache(8)(pickle.loads)
        self.scheduler.handlers["distspmm_announce"] = self.announce
        self.scheduler.handlers["distspmm_reports"] = lambda: pickle.dumps(
            list(self.history.reports())
        )

    def announce(self, name: str, note: bytes) -> None:
        self.notes[name] = note

    def update_graph(self, tasks: list[TaskState], message: Mapping[str, Any]) -> None:
        ours, new = ("spmm-", RANK), (task.key for task in tasks)
        if not any(isinstance(k, tuple) and str(k[0]).startswith(ours) for k in new):
            return
        scheduler, keys = self.scheduler, message["keys"]
        wanted = [scheduler.tasks[key] for key in keys]
        runs: dict[str, Run] = {}
        behind: dict[TaskState, Run] = {}  # the last run that each task needs
        for task in _to_be_run(wanted):
            if (name := task.group.name) not in runs:
                if not (note := self._note_of(task)):
                    if found := [behind[s] for s in task.dependencies if s in behind]:
                        behind[task] = max(found, key=lambda run: run.number)
                    continue
                kind = Loop if note.title else Run
                runs[name] = kind(note.title or name, note, scheduler.workers)
            runs[name].outputs.add(task.key)
            behind[task] = runs[name]
        seen: set[TaskState] = set()
        self.makers = {name: run for name, run in self.makers.items() if _is_warm(run)}
        for name, run in runs.items():
            self.running[run], run.graph = keys, next(iter(runs.values())).number
            self.history.add(run, self._claim(run, name, runs, seen))
            if run.names.keys() - scheduler.workers.keys():
                run.miss_a_worker()
            if run.kind == "product":
                open_span(scheduler, run.plan, run.keys)
        self.history.trim()
        for task in wanted:
            if task in behind and behind[task].kind == "product":
                self.makers[task.group.name] = behind[task]

    def _note_of(self, task: TaskState) -> Note | None:
        """A task has the note's name, or the note itself if it couldn't be announced."""
        note = (call := call_of(task.run_spec)) and call.note
        if isinstance(note, str):
            return self.opened(self.notes[note]) if note in self.notes else None
        return note or None

    def _claim(
        self, run: Run, name: str, runs: Mapping[str, Run], seen: set[TaskState]
    ) -> list[Run]:
        """Give a run the tasks that no earlier one has. Returns the hops before it."""
        sources: dict[Run, None] = {}
        unvisited = [self.scheduler.tasks[key] for key in run.outputs]
        while unvisited:
            task = unvisited.pop()
            if task.state != "released":
                if (
                    maker := self.makers.get(task.group.name)
                ) and self.history.has_room(maker):
                    sources[maker] = None
                continue
            if task.group.name != name and (other := runs.get(task.group.name)):
                sources[other] = None
                continue
            if task in seen:
                continue
            seen.add(task)
            if task.key in run.outputs or _is_ours(task, run):
                run.keys.add(task.key)
                run.expect(task.key)
                self.pending[task.key] = run
                for source in task.dependencies:
                    self._await(run, name, task, source)
            if not task.exception_blame:
                unvisited += task.dependencies
        if run.kind == "loop":
            return []
        hops = [other for other in sources if other.kind == "product"]
        if hops:  # its B is new for each hop, so persisting it would gain nothing
            run.inputs.lazy &= {"A"}
            run.inputs.shared.clear()  # the first hop has waited for those
        for other in hops:
            if other.number < run.number:
                run.follow(other)
        return hops

    def _await(self, run: Run, name: str, task: TaskState, source: TaskState) -> None:
        """Note a task's dependency, if that is a chunk of an operand yet to be made."""
        call = call_of(source.run_spec)
        is_result = bool(call and call.note) and source.group.name != name
        if source.state in ("memory", "erred"):
            return
        is_inner = _is_ours(source, run) and not is_result
        operand = "A" if task.prefix.name in _READ_A else "B"
        if is_inner:
            operand = "B" if source.prefix.name in READERS else "A"
        elif run.kind == "loop":
            operand = ANY
        # Only the first run that needs a task follows it, and later ones ask that run.
        first = (self.pending if is_inner else self.readers).get(source.key, run)
        if first is not run and not is_result:
            run.inputs.shared[operand] = first.inputs
            run.inputs.lazy |= first.inputs.lazy & {operand, ANY}
        if first is not run or is_inner:
            return
        run.inputs.unmade[source.key] = operand
        if source.state == "released":
            run.inputs.lazy |= {operand, ANY}
            if not isinstance(source.run_spec, DataNode):
                self.read.add(source.key)
        unvisited = [source]
        while unvisited:
            task = unvisited.pop()
            if task.state in ("memory", "erred"):
                continue
            is_own = self.readers.setdefault(task.key, run) is run
            is_hop = run.kind == "product" and task.key in self.pending
            if is_own and run.inputs.add(task.key, operand) and not is_hop:
                unvisited += task.dependencies

    def transition(
        self, task: TaskState, start: str, finish: str, message: Mapping[str, Any]
    ) -> None:
        key = task.key
        records = (message.get("metadata") or {}).get(RECORDS, ())
        if records:
            records = pickle.loads(records)
            (task.metadata or {}).pop(RECORDS, None)
        if sample := (task.metadata or {}).pop(SAMPLE, None):  # a rank's last
            self.log_event(SAMPLE, sample)
        if finish == "memory" and key in self.readers:
            self._file_input(task, message)
        if finish == "erred" and self.running and start == "processing":
            self._blame(task)
        run, earlier = self.pending.get(key), None
        if finish == "memory" and self.running and (worker := message.get("worker")):
            earlier, self.latest[worker] = self.latest.get(worker), (run, time.time())
        if run is None:
            return
        if finish in ("memory", "waiting"):
            run.under_way.pop(key, None)
        is_restart = message.get("stimulus_id", "").startswith(_RESTARTING)
        cancelled = "restarted" if is_restart else "cancelled"
        if finish == "waiting":
            run.expect(key)
        elif finish == "processing":
            run.assigned[key] = time.time()
        elif finish == "memory":
            self._file(run, key, records, message, self._held_up(run, key, earlier))
            run.left.discard(key)
            self._settle(run, key, "finished")
        elif finish == "erred":
            run.error = _error_of(task)
            self._end(run, "failed")
        elif finish == "forgotten":
            self._settle(run, key, cancelled)
        elif finish == "released" and key in run.outputs_left and not task.who_wants:
            is_awaited = any(user.state == "waiting" for user in task.dependents)
            if not is_awaited:
                self._settle(run, key, cancelled)

    def _file_input(self, task: TaskState, message: Mapping[str, Any]) -> None:
        """A task that makes an operand has finished."""
        run, spans = self.readers.pop(task.key), message.get("startstops", ())
        if task.key in self.read:
            self.read.remove(task.key)
            run.note("bytes_read", task.nbytes)
        seconds = sum(span["stop"] - span["start"] for span in spans)
        if run.kind == "product" and task.key in self.pending:
            seconds = 0  # it is the hop before, whose time is in its own report
        shipped = task.nbytes * isinstance(task.run_spec, DataNode)
        run.inputs.finish(task.key, seconds, shipped)

    def _held_up(
        self, run: Run, key: Key, earlier: tuple[Run | None, float] | None
    ) -> float | None:
        """When a task was given to its worker, if that has since run a stranger's."""
        assigned, entry_of = run.assigned.pop(key, None), self.history.entry_of
        other, ended = earlier or (None, 0)
        is_stranger = other is None or entry_of(other) is not entry_of(run)
        return assigned if assigned and is_stranger and ended > assigned else None

    def _file(
        self,
        run: Run,
        key: Key,
        records: Sequence[Any],
        message: Mapping[str, Any],
        queued: float | None,
    ) -> None:
        """What a worker says of a task that it has finished."""
        run.done += 1
        worker = message.get("worker", "")
        if state := self.scheduler.workers.get(worker):
            run.note("peak_memory", state.metrics.get("memory", 0))
        is_timed = run.kind == "loop" or key in run.timed or _has_own_steps(records)
        for span in message.get("startstops", ()):
            action, start, stop = span["action"], span["start"], span["stop"]
            if action == "compute":
                run.admit(worker)
                run.busy[worker] += stop - start
                if not is_timed:
                    run.spend(worker, _step_of(key), start, stop)
                if queued and start - queued > LATENCY:
                    run.spend(worker, "queue", queued, start)
                if is_timed or key in run.outputs:  # which may be before its turn
                    run.begin(start)
            elif action == "transfer":  # its bytes come by `log_event`, if they count
                run.spend(worker, action, start, stop, shown=False)
            # Dask says "disk" of any slow access.
            elif action.startswith("disk") and state and state.memory.spilled:
                run.spend(worker, "spill", start, stop)
                run.clues = run.clues._replace(spilled=True)
        run.file(records)

    def _hear(
        self,
        worker: str,
        key: Key,
        records: Sequence[Any],
        steps: Sequence[tuple[str, float]],
    ) -> None:
        """What a worker says of a task that it is running."""
        if not (run := self.pending.get(key)):
            return
        run.admit(worker)
        run.file(records)
        if _has_own_steps(records):
            run.timed.add(key)
        name = _step_of(key)
        if name in ("run", "multiply") and run.plan.owners:
            name = "read"  # it would have named its step if it had got any further
        steps = [(step or name, start) for step, start in steps]
        run.under_way[key] = Steps(worker, steps, time.time())

    def _blame(self, task: TaskState) -> None:
        """A run that this error leaves unwanted has failed, and wasn't cancelled."""
        doomed, unvisited = {task.key}, [task]
        while unvisited:
            users = [u for u in unvisited.pop().dependents if u.key not in doomed]
            doomed.update(user.key for user in users)
            unvisited += users
        for run, wanted in self.running.items():
            if not doomed.isdisjoint(wanted):
                run.later_error = run.later_error or _error_of(task)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TRANSFERRED and (run := self._run_waiting_for(msg["for"])):
            run.spend(msg["worker"], "transfer", msg["start"], msg["stop"])
            run.send(msg["from"], msg["worker"], msg["bytes"])
        elif topic == UNDER_WAY:
            self._hear(msg["worker"], *pickle.loads(msg["news"]))
        elif topic == COMPILED:
            for run in self.running:
                if run.begun and run.kind == "product":
                    run.spend(msg["worker"], "compile", msg["start"], msg["stop"])
        elif topic == SAMPLE:
            key = (msg["name"], msg["rank"])
            loop = self.pending.get(key) or self.closed.get(key)
            if isinstance(loop, Loop):
                loop.sample(msg["rank"], pickle.loads(msg["sample"]))

    def remove_worker(self, worker: str, stimulus_id: str) -> None:
        self.latest.pop(worker, None)
        has_retired = stimulus_id.startswith(_RETIRING)
        for run in self.running:
            run.lose(worker, suddenly=not has_retired)

    def restart(self) -> None:
        for run in list(self.running):
            self._end(run, "restarted")

    def _run_waiting_for(self, keys: Iterable[Key]) -> Run | None:
        """Looks past aliases, and past shared tasks whose first product was cancelled."""
        tasks = {task for key in keys if (task := self.scheduler.tasks.get(key))}
        while tasks:
            for task in tasks:
                if (run := self.pending.get(task.key)) and task.key in run.left:
                    return run
            tasks = {
                user
                for task in tasks
                if isinstance(task.run_spec, Alias) or task.prefix.name in ON_ROUTE
                for user in task.dependents
                if user.state == "waiting"
            }
        return None

    def _settle(self, run: Run, key: Key, state: str) -> None:
        """A run ends as the last chunk that was still wanted of it does."""
        if key in run.outputs_left:
            run.outputs_left.remove(key)
            if not run.outputs_left:
                self._end(run, state)

    def _end(self, run: Run, state: str) -> None:
        for key in run.keys:
            if self.pending.get(key) is run:
                del self.pending[key]
            if isinstance(run, Loop) and run.serves:
                self.closed[key] = run
        for key in run.inputs.operands:
            del self.readers[key]
            self.read.discard(key)
        del self.running[run]
        run.end(state)
        self.history.ended(run)


def _to_be_run(wanted: Iterable[TaskState]) -> Iterator[TaskState]:
    """Down to what is made or under way, and each task after those that it needs."""
    unvisited, seen = [(task, False) for task in wanted], set()
    while unvisited:
        task, is_ready = unvisited.pop()
        if is_ready:
            yield task
        elif task not in seen and task.state == "released":
            seen.add(task)
            unvisited.append((task, True))
            if not task.exception_blame:
                unvisited += [(source, False) for source in task.dependencies]


def _is_ours(task: TaskState, run: Run) -> bool:
    return run.kind == "product" and task.prefix.name.startswith("spmm-")


def _step_of(key: Key) -> str:
    return key_split(key).removeprefix("spmm-")


def _has_own_steps(records: Sequence[Any]) -> bool:
    return any(record[1] in _OWN_STEPS for record in records)


def _is_warm(run: Run) -> bool:
    return time.time() - (run.ended or time.time()) < _PAUSE


def _error_of(task: TaskState) -> str:
    cause = task.exception_blame or task
    text = cause.exception_text or "KilledWorker('its workers kept dying')"
    text = text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "…"
    return f"{text}, in a task of {cause.prefix.name}"
