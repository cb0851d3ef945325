"""Where a stream's tiles, blocks and results wait: in memory, and then on local disk.

A task puts its result in its process's cache, and gives Dask a small handle, a `Kept`, in
its place. So it does no harm that Dask runs such tasks long before their results are
used. Dask's own spilling would read back a whole tile, on the event loop, for every batch
that wants a few of its rows. Here the file is mapped, and only those rows are read.

An entry lasts for as long as its worker has the task's key, or where there is no worker,
as long as its `Kept`. If the worker is lost, Dask runs the task again.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import mmap
import os
import pickle
import tempfile
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.config
import numpy as np
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Worker, get_worker
from distributed.diskutils import WorkDir, WorkSpace

from dask_distspmm.comm.calls import Call, Elsewhere, arrays_of, itself, map_rows
from dask_distspmm.comm.pull import Lost, PullServer, note
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.memory import empty
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.plan.memory import usable
from dask_distspmm.runtime.cluster.names import KEEPER
from dask_distspmm.runtime.cluster.pins import pin_of
from dask_distspmm.runtime.parts import PLUGIN, WorkerPart
from dask_distspmm.runtime.resources import (
    current_worker,
    host_limit,
    naming_a_full_disk,
    spare_bytes,
)

_ADVICE = (
    "a product that doesn't fit in memory keeps its chunks there: make room, or choose "
    "another disk with Dask's temporary-directory or the workers' local_directory"
)


class File:
    """A value pickled to a temporary file, with its arrays aligned for memory mapping."""

    def __init__(self, value: Any, folder: str) -> None:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(value, 5, buffer_callback=buffers.append)
        parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
        sizes = [-(-len(part) // CACHE_LINE) * CACHE_LINE for part in parts]
        starts = itertools.accumulate(sizes, initial=0)
        self.spans = [
            slice(at, at + len(p)) for at, p in zip(starts, parts, strict=False)
        ]
        with naming_a_full_disk(folder, _ADVICE):
            Path(folder).mkdir(parents=True, exist_ok=True)
            descriptor, self.path = tempfile.mkstemp(prefix="distspmm-", dir=folder)
            remove = weakref.finalize(self, _remove, self.path, os.getpid())
            with contextlib.ExitStack() as undo:
                undo.callback(remove)
                with open(descriptor, "wb") as file:
                    for span, part in zip(self.spans, parts, strict=True):
                        file.seek(span.start)
                        file.write(part)
                undo.pop_all()

    def value(self, mapped: bool) -> Any:
        with Path(self.path).open("rb") as file:
            if mapped:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            else:
                size = os.fstat(file.fileno()).st_size
                whole = empty((size,), np.dtype("u1"), spare_bytes()).data
                file.readinto(whole)
        head, *buffers = (whole[span] for span in self.spans)
        return pickle.loads(head, buffers=buffers)


_folders: dict[str, WorkDir] = {}
_making_folder = threading.Lock()


def own_folder() -> str:
    """This process's scratch folder. If the process is killed, a later one removes it."""
    base = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    with _making_folder, naming_a_full_disk(base, _ADVICE):
        if base not in _folders:
            space = WorkSpace(str(Path(base, "dask-scratch-space")))
            _folders[base] = space.new_work_dir(prefix="cache-")
        return str(_folders[base].dir_path)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not remove it
        Path(path).unlink(missing_ok=True)


class _Memory:
    def __init__(self, value: Any) -> None:
        self.held = value

    def value(self, mapped: bool) -> Any:
        return self.held


_entries = weakref.WeakValueDictionary[str, File | _Memory]()


class Kept:
    """A handle on a value in a cache, with that value's ``shape`` and ``nbytes``."""

    def __init__(
        self, name: str, shape: tuple[int, ...], nbytes: int, home: Elsewhere | None
    ) -> None:
        self.name, self.shape, self.nbytes, self.home = name, shape, nbytes, home
        # Without a worker to hold the entry, this reference keeps it alive.
        self._entry = None if home else _entries[name]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.home is None:  # no worker keeps the entry, so send the value itself
            return itself, (opened(self),)
        return Kept, (self.name, self.shape, self.nbytes, self.home)


def is_on_disk(x: Any) -> bool:
    return isinstance(x, Kept) and isinstance(_entries.get(x.name), File)


def opened(x: Any, mapped: bool = False) -> Any:
    """The value of a `Kept`; anything else as it is.

    With ``mapped``, a value on disk is read-only, and takes memory only where it is read.
    """
    if not isinstance(x, Kept):
        return x
    if (entry := _entries.get(x.name)) is None:
        return _from_its_home(x)
    if isinstance(entry, File) and not mapped:
        note("bytes_from_cache", x.nbytes)
    return entry.value(mapped)


def _from_its_home(kept: Kept) -> Any:
    """Fetch the value of a `Kept` that Dask has moved away from its cache's worker."""
    assert kept.home
    server = PullServer.running[current_worker()]
    call = Call("", _mapped_here, (kept.name,), (kept.home,))
    return asyncio.run_coroutine_threadsafe(server.alone(call), server.loop).result()


def _mapped_here(name: str) -> Any:
    if (entry := _entries.get(name)) is None:
        raise Lost("a cache no longer has what Dask took a copy of", name)
    return entry.value(True)


def hosted(value: Any) -> Any:
    """A block or a message, with any arrays on a GPU copied to the host."""
    if isinstance(value, Block):
        return value.to_host()
    return map_rows(lambda x: x.get() if is_on_device(x) else x, value)


class Cache(WorkerPart):
    """The cache of a worker, or of a process without one. It also admits batches to run."""

    worker: Worker | None  # type: ignore[assignment]

    def __init__(self, worker: Worker | None) -> None:
        self.worker = worker
        #: The entries of each task's result, by name.
        self.entries: dict[Key, dict[str, Any]] = defaultdict(dict)
        #: The sizes of the entries in host memory, and of those on a GPU.
        self.sizes: tuple[dict[str, int], ...] = ({}, {})
        self.running, self.changed = list[float](), threading.Condition()

    def teardown(self) -> None:
        self.entries.clear()

    def transition(self, key: Key, start: str, finish: str) -> None:
        if finish in ("released", "rescheduled", "error", "forgotten"):
            self.entries.pop(key, None)

    def keep(self, value: Any, room: float, on_device: bool = False) -> Kept:
        """Cache a value: in memory if that stays within ``room``, or else on disk.

        In a product ``on_device``, ``room`` bounds the GPU's entries, and host memory is
        tried before the disk.
        """
        name, size = uuid.uuid4().hex, sizeof(value)
        host, device = self.sizes
        array = value.data if isinstance(value, Block) else arrays_of(value)[0]
        if is_on_device(array) and size + sum(device.copy().values()) <= room:
            level: dict[str, int] | None = device
        else:
            value = hosted(value) if is_on_device(array) else value
            room = usable(host_limit()) / 2 if on_device else room
            level = host if size + sum(host.copy().values()) <= room else None
        entry: File | _Memory
        if level is None:
            entry = File(
                value, self.worker.local_directory if self.worker else own_folder()
            )
        else:
            entry, level[name] = _Memory(value), size
            weakref.finalize(entry, level.pop, name)
        _entries[name], home = entry, None
        if worker := self.worker:
            home = Elsewhere(worker.get_current_task(), (worker.address,))
            (own := self.entries[home.key])[name] = entry
            worker.state.tasks[home.key].metadata[KEEPER] = (worker.address, tuple(own))
        return Kept(name, getattr(value, "shape", ()), size, home)

    @contextlib.contextmanager
    def admitting(self, size: float, most: float) -> Iterator[None]:
        """Wait until a batch of ``size`` bytes fits within ``most``, or no other runs.

        A running batch waits for no task, so this can't deadlock.
        """
        with self.changed:
            self.changed.wait_for(
                lambda: not self.running or sum(self.running) + size <= most
            )
            self.running.append(size)
        try:
            yield
        finally:
            with self.changed:
                self.running.remove(size)
                self.changed.notify_all()


class _NoCache(Cache):
    """Caches nothing. It serves unpinned tasks, whose results Dask may move anywhere."""

    def keep(self, value: Any, room: float, on_device: bool = False) -> Any:
        return value


_local, _none = Cache(None), _NoCache(None)


def _reset() -> None:
    global _local, _none
    _local, _none = Cache(None), _NoCache(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def current_cache() -> Cache:
    """The cache that the running task should use."""
    try:
        worker = get_worker()
    except ValueError:
        return _local
    task = worker.state.tasks.get(worker.get_current_task())
    is_pinned = task and pin_of(task.run_spec)
    return Cache.of(worker) if is_pinned and PLUGIN in worker.plugins else _none
