"""Refuse to empty a file that a live array still reads.

AnnData's writers empty their destination first and compute its arrays afterwards, so
saving over an array's own source would lose both. A file is in use while a task that
reads it is alive in this process, or is unfinished on its cluster.

h5py and zarr are asked to check, from the first time that `read` opens a file of theirs.
Holding the HDF5 file open would make h5py refuse by itself, but this process would then
see stale contents if another rewrote the file, and a writer in another would empty it
before failing to get the lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import default_client
from distributed.protocol.pickle import dumps

from dask_distspmm.io.location import Location
from dask_distspmm.io.optional import require

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
#: How often the scheduler is asked before its tasks are assumed to read the file.
_ASKINGS = 50


@dataclass
class _Use:
    place: Location
    #: A file of it as it was opened. Once that has changed, there is nothing to protect.
    witness: Location
    inode: tuple[int, int] | None
    #: What the tasks hold of the file, by id.
    readers: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )


_uses: dict[str, _Use] = {}
_watching: set[Callable[[], None]] = set()
_lock = threading.Lock()


def protect(reader: object, place: Location, library: str | None = None) -> None:
    """Keep a file, or a folder in a store, for as long as ``reader`` lives.

    ``reader`` is something that every task which reads it holds. A file must have been
    `opened`, and is taken for HDF5 unless another ``library`` is named.
    """
    if place.is_http or "zip" in place.fs.protocol:
        return  # a server can't be written, and an archive is protected as a whole
    witness = place
    if place.version is None:
        witness, library = place.metadata(), "zarr"
    with _lock:
        if (
            watch := _watch_zarr if library == "zarr" else _watch_h5py
        ) not in _watching:
            _watching.add(watch)
            watch()
        use = _uses.get(address := place.address())
        if not use or (use.witness.version, use.witness.size) != (
            witness.version,
            witness.size,
        ):
            # Copies, since the reader may be the very object.
            use = _uses[address] = _Use(replace(place), replace(witness), _inode(place))
        use.readers[id(reader)] = reader


def _check_unused(target: Location) -> None:
    address, inode = f"{target.address()}/", _inode(target)
    for name, use in list(_uses.items()):
        is_linked = inode is not None and inode == use.inode
        if not (
            is_linked or address.startswith(f"{name}/") or name.startswith(address)
        ):
            continue
        try:
            use.witness.check()
        except (FileNotFoundError, ValueError):
            continue
        if use.readers:
            gc.collect()
        if use.readers or _is_being_read(use.place):
            raise PermissionError(
                f"{use.place} is not overwritten, since an array of dask_distspmm.read, "
                "or one made from it, still reads it. Save to another path and rename "
                "that, or first load the arrays into memory and delete the lazy ones"
            )


def _inode(place: Location) -> tuple[int, int] | None:
    """It tells a hard link, or another case on a disk that ignores that."""
    with contextlib.suppress(OSError):
        if place.is_local and (stat := os.stat(place.path)).st_ino:
            return stat.st_dev, stat.st_ino
    return None


def _is_being_read(place: Location) -> bool:
    """`persist` returns at once, and its result keeps no task in this process."""
    try:
        client = default_client()
    except ValueError:
        return False
    for _ in range(_ASKINGS):
        states = list(client.futures.items())
        keys = [key for key, state in states if state.status == "pending"]
        if not keys or client.asynchronous:
            return bool(keys)
        answer = client.run_on_scheduler(_will_read, keys, os.fsencode(place.path))
        if answer is not None:
            return answer
        time.sleep(0.1)
    return True


def _will_read(keys: list[Any], path: bytes, dask_scheduler: Any) -> bool | None:
    """None if the question has overtaken a graph."""
    tasks = dask_scheduler.tasks
    if not all(key in tasks for key in keys):
        return None
    unfinished = (task for task in tasks.values() if task.state in _UNFINISHED)
    return any(path in dumps(task.run_spec) for task in unfinished)


def _before(owner: type, name: str, target: Callable[..., Location | None]) -> None:
    """``target`` takes the method's arguments, and gives what the call would empty."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if place := target(*args, **kwargs):
            _check_unused(place)
        return method(*args, **kwargs)

    @functools.wraps(method)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        # The check may wait for a server, which this very event loop may have to ask.
        return await (await asyncio.to_thread(checked, *args, **kwargs))

    setattr(owner, name, awaited if inspect.iscoroutinefunction(method) else checked)


def _on_disk(path: Any, mode: str | None) -> Location | None:
    if mode in ("w", "a", "r+") and isinstance(path, str | bytes | os.PathLike):
        return Location.of(os.path.abspath(os.fsdecode(path)))
    return None


def _watch_h5py() -> None:
    def opened(self: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> Any:
        return _on_disk(name, mode)

    _before(require("h5py", "reading HDF5").File, "__init__", opened)


def _watch_zarr() -> None:
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    def local(self: Any, prefix: str = "") -> Any:
        return _on_disk(self.root / prefix, "w")

    def remote(self: Any, prefix: str = "") -> Any:
        return Location(self.fs, self.path, self.path) / prefix

    def zipped(self: Any, path: Any = None, *, mode: str = "r", **_: Any) -> Any:
        return _on_disk(path, mode)

    for name in ("delete_dir", "clear"):
        _before(LocalStore, name, local)
        _before(FsspecStore, name, remote)
    _before(ZipStore, "__init__", zipped)
