"""Refuse to empty a file that a live array still reads.

AnnData's writers empty their destination first and compute its arrays afterwards, so
saving over an array's own source would lose both. A file is in use while a task that
reads it is alive in this process, or a live future descends from one: a cluster that
loses a worker runs such tasks again.

h5py and zarr are patched to check this, once one of their files is first protected.
Holding the HDF5 file open would make h5py refuse by itself, but this process would then
see stale contents if another rewrote the file, and a writer in another would empty it
before failing to get the lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
from dask.blockwise import Blockwise
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode, Task
from dask.tokenize import tokenize
from distributed.protocol.pickle import dumps

from dask_distspmm.array.blockwise import mapped
from dask_distspmm.compat import dask_private
from dask_distspmm.compat.supported import wrap
from dask_distspmm.io.location import Location
from dask_distspmm.io.optional import require

#: How often the scheduler is asked, 0.1 s apart, before its tasks are assumed to read the
#: file.
_SCHEDULER_ATTEMPTS = 50
_HOLDING = "hold-sources"
_ADVICE = (
    "Save to another path and rename that, or first compute the arrays and delete the "
    "Dask ones, persisted or not"
)


@dataclass(frozen=True)
class _Use:
    """A file, or a folder in a store, that some array reads."""

    place: Location
    address: str
    #: One of its files, as it was when opened. Once that changes, protection ends.
    witness: Location
    inode: tuple[int, int] | None
    library: str
    #: A token of the address and version. A pickled task that reads the file contains it.
    mark: str


@dataclass(eq=False)
class _Hold:
    """Protects a file for as long as this object lives.

    An unpickled copy protects it too, except on a scheduler or a worker.
    """

    use: _Use

    def __post_init__(self) -> None:
        patch = _patch_zarr if self.use.library == "zarr" else _patch_h5py
        with _lock:
            patch()
            _, holds = _uses.setdefault(self.use.mark, (self.use, weakref.WeakSet()))
            holds.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not _is_called_by_a_cluster():
            with contextlib.suppress(ImportError):  # then that library writes nothing
                self.__post_init__()

    def __dask_tokenize__(self) -> str:
        return self.use.mark


_uses: dict[str, tuple[_Use, weakref.WeakSet[_Hold]]] = {}
_lock = threading.Lock()


def _is_called_by_a_cluster() -> bool:
    """Whether the caller is a scheduler or worker, where tasks outlive their arrays."""
    frames = traceback.walk_stack(sys._getframe())
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    return "distributed.client" not in modules and any(
        name.startswith("distributed.") for name in modules
    )


def protect(reader: object, place: Location, library: str | None = None) -> None:
    """Protect a file, or a folder in a store, while ``reader`` or a copy of it lives.

    ``reader`` is an object that every task which reads the file refers to. A file must
    have been `opened`, and is taken for HDF5 unless another ``library`` is named.
    """
    vars(reader)["_hold"] = _hold(place, library)


def _hold(place: Location, library: str | None = None) -> _Hold | None:
    if place.is_http or "zip" in place.fs.protocol:
        return None  # a server can't be written, and an archive is protected as a whole
    witness, address = place, place.address()
    if place.version is None:
        witness, library = place.metadata(), "zarr"
    mark = f"reads-{tokenize(address, witness.version, witness.size)}"
    for other, (use, _) in list(_uses.items()):
        if use.address == address and other != mark:
            _uses.pop(other, None)
    # Copied, since ``place`` may be the reader, which `_uses` must not keep alive.
    place, witness = replace(place), replace(witness)
    return _Hold(_Use(place, address, witness, _inode(place), library or "h5py", mark))


def holding_sources(A: da.Array) -> da.Array:
    """An equal array that protects the HDF5 files and zarr stores in A's graph."""
    graph, holds, nodes = dask_private.graph_of(A), {}, dict[int, Any]()
    names, seen = list(A.__dask_layers__()), set()
    while names:
        name = names.pop()
        if name in seen or str(name).startswith(_HOLDING):
            continue
        seen.add(name)
        names += graph.dependencies.get(name, ())
        nodes |= {id(node): node for node in _nodes_in(graph.layers.get(name))}
    for node in nodes.values():
        # What is gone, or was never on a disk, can't be lost.
        with contextlib.suppress(FileNotFoundError, StopIteration):
            if hold := _hold_of(node):
                holds[hold.use.mark] = hold
    if not holds:
        return A
    call = _Holding(tuple(holds[mark] for mark in sorted(holds)))
    return mapped(_HOLDING, call, dask_private.meta_of(A), A)


@dataclass(frozen=True, eq=False)
class _Holding:
    """The identity function on chunks, which carries holds into an array's graph."""

    holds: tuple[_Hold, ...]
    keeps_pattern = True

    def __call__(self, chunk: Any) -> Any:
        return chunk


def _library_of(x: Any) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0]


def _nodes_in(x: Any) -> Iterator[Any]:
    """Yield the HDF5 paths, and h5py's and zarr's objects, in a part of a graph."""
    parts: Any = ()
    if isinstance(x, Blockwise):
        parts = (x.task, *(value for value, index in x.indices if index is None))
    elif isinstance(x, dict | MaterializedLayer):
        parts = x.values()
    elif isinstance(x, tuple | list):
        parts = x
    elif isinstance(x, Task):
        parts = (x.func, x.args, x.kwargs)
    elif isinstance(x, DataNode):
        parts = (x.value,)
    elif isinstance(x, functools.partial):
        parts = (x.func, x.args, x.keywords)
        if _library_of(x.func) == "anndata":  # which opens the file in each task
            yield from (path for path in x.args if isinstance(path, os.PathLike))
    elif (library := _library_of(type(x))) == "anndata":
        parts = (getattr(x, "group", None),)
    elif library in ("h5py", "zarr"):
        yield x
    for part in parts:
        yield from _nodes_in(part)


def _hold_of(node: Any) -> _Hold | None:
    if isinstance(node, os.PathLike):
        return _hold(Location.of(node).opened())
    if _library_of(type(node)) == "h5py":
        # It may be closed, or read from a file object, which has no path.
        path = node.file.filename if hasattr(type(node), "file") and node else ""
        return _hold(Location.of(path).opened()) if os.path.isfile(path) else None
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    store = getattr(node, "store", None)
    if isinstance(store, LocalStore):
        return _hold(Location.of(store.root) / node.path)
    if isinstance(store, ZipStore):
        return _hold(Location.of(store.path).opened(), "zarr")
    if isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        if getattr(fs, "asynchronous", False):
            options = {**fs.storage_options, "asynchronous": False}
            fs = type(fs)(*fs.storage_args, **options)
        return _hold(Location(fs, store.path, store.path) / node.path)
    return None


def check_unused(
    target: Location, advice: str = _ADVICE, may_be_the_matrix: bool = False
) -> None:
    """Raise `PermissionError` if overwriting ``target`` would destroy an array's source.

    With ``may_be_the_matrix``, a store that holds only the matrix may be replaced.
    """
    address, inode = f"{target.address()}/", _inode(target)
    for use, holds in list(_uses.values()):
        name = f"{use.address}/"
        is_same = name == address or (inode is not None and inode == use.inode)
        if not (is_same or address.startswith(name) or name.startswith(address)):
            continue
        if is_same and may_be_the_matrix and use.place.version is None:
            continue
        try:
            use.witness.check()
        except (FileNotFoundError, ValueError):
            continue
        if not (holds or _has_futures(use)):
            continue
        gc.collect()
        if holds or _has_futures(use):
            raise PermissionError(
                f"{use.place} is not overwritten, since an array of dask_distspmm, or "
                f"one made from it, still reads it. {advice}"
            )


def _inode(place: Location) -> tuple[int, int] | None:
    """The device and inode, which match across hard links and case-insensitive names."""
    with contextlib.suppress(OSError):
        if place.is_local and (stat := os.stat(place.path)).st_ino:
            return stat.st_dev, stat.st_ino
    return None


def _has_futures(use: _Use) -> bool:
    """Whether a live future depends on the file. A persisted array has no tasks here."""
    clients = dask_private.running_clients()
    return any(
        client.futures and _has_future_reading(client, use.mark) for client in clients
    )


def _has_future_reading(client: Any, mark: str) -> bool:
    if dask_private.is_asynchronous(client):
        return True  # its loop may be waiting for this very call

    async def statuses() -> dict[Any, str]:
        # A future that is deleted is released by a callback, which comes before this.
        return {key: state.status for key, state in list(client.futures.items())}

    for _ in range(_SCHEDULER_ATTEMPTS):
        live = client.sync(statuses)
        keys = [key for key, status in live.items() if status != "cancelled"]
        pending = [key for key, status in live.items() if status == "pending"]
        answer = client.run_on_scheduler(_may_read, keys, pending, mark.encode())
        if answer is not None:
            return bool(answer)
        time.sleep(0.1)
    return True


def _may_read(
    keys: list[Any], pending: list[Any], mark: bytes, dask_scheduler: Any
) -> bool | None:
    """On the scheduler: whether ``keys`` or their ancestors read the marked file.

    It returns None if the graph of a pending key hasn't arrived yet.
    """
    tasks = dask_scheduler.tasks
    if not all(key in tasks for key in pending):
        return None
    seen = {tasks[key] for key in keys if key in tasks}
    unread = list(seen)
    while unread:
        task = unread.pop()
        # The callback leaves the contents of arrays out.
        if mark in dumps(task.run_spec, buffer_callback=lambda _: False):
            return True
        unread += task.dependencies - seen
        seen |= task.dependencies
    return False


def _check_before(name: str, target: Callable[..., Location | None]) -> None:
    """Patch the method ``name`` to call `check_unused` first.

    ``target`` takes the method's arguments, and returns what the call would overwrite.
    """

    def checked(method: Any, *args: Any, **kwargs: Any) -> Any:
        if place := target(*args, **kwargs):
            check_unused(place)
        return method(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        # The check may wait for a server, which this very event loop may have to ask.
        return await (await asyncio.to_thread(checked, *args, **kwargs))

    wrap(name, checked, awaited)


def _on_disk(path: Any, mode: str | None) -> Location | None:
    if mode in ("w", "a", "r+") and isinstance(path, str | bytes | os.PathLike):
        return Location.of(os.path.abspath(os.fsdecode(path)))
    return None


@functools.cache
def _patch_h5py() -> None:
    def opened(self: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> Any:
        return _on_disk(name, mode)

    require("h5py", "reading HDF5")
    _check_before("h5py:File.__init__", opened)


@functools.cache
def _patch_zarr() -> None:
    def local(self: Any, prefix: str = "") -> Any:
        return _on_disk(self.root / prefix, "w")

    def remote(self: Any, prefix: str = "") -> Any:
        return Location(self.fs, self.path, self.path) / prefix

    def zipped(self: Any, path: Any = None, *, mode: str = "r", **_: Any) -> Any:
        return _on_disk(path, mode)

    for name in ("delete_dir", "clear"):
        _check_before(f"zarr.storage:LocalStore.{name}", local)
        _check_before(f"zarr.storage:FsspecStore.{name}", remote)
    _check_before("zarr.storage:ZipStore.__init__", zipped)
