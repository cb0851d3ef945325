"""Write beside the destination and then rename, so that no half-written result appears.

The scratch folder is ``PATH.partial-HOST-PID-TIME-RANDOM``. From that name, a later
writer can tell whether the folder's owner is still alive. Inside it, "new" is the result,
"old" is the store that is being replaced, and "changing" marks that the copy into an
object store has begun.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from glob import has_magic
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from dask_distspmm.io.location import Location
from dask_distspmm.runtime.resources import naming_a_full_disk

#: After so many seconds, a writer on another host is taken for dead.
_LONGEST_WRITE = 7 * 24 * 3600
_WRITER = re.compile(r"(?:([0-9a-f]{8})-(\d{1,9})-(\d{1,12})-)?[0-9a-f]{12}")
#: The ids of the writes that are in progress in this process.
_writers: set[str] = set()


def check_free(place: Location, overwrite: bool, how: str = "overwrite=True") -> None:
    """Refuse a destination that can't be written, or that exists and must be kept."""
    if place.is_http:
        raise ValueError(f"{place} is on a web server, which can only be read")
    if not place.is_local and has_magic(place.path):
        raise ValueError(
            f"{place} has *, ? or [ in it, which fsspec takes for a pattern"
        )
    place.fs.invalidate_cache()
    if not place.path.endswith(".npy"):
        _check_groups_around(place)
    is_folder = place.is_folder()
    if not place.exists() or (is_folder and not place.fs.ls(place.path)):
        return
    if not overwrite:
        raise FileExistsError(f"{place} exists: pass {how} to replace it")
    if is_folder and not place.is_zarr():
        raise FileExistsError(
            f"{place} is a folder but not a zarr store, so it is not replaced: "
            "remove it yourself, or choose another path"
        )


def _check_groups_around(place: Location) -> None:
    """Refuse a destination inside a zarr group that would then be read wrongly.

    Such a group would go on describing the old member, or would not list the new one.
    """
    path = place.path.rstrip("/")
    while path := path.rpartition("/")[0]:
        group = Location(place.fs, path, path)
        try:
            if not group.is_zarr():
                return
            flaw = _why_unfit_as_parent(group)
        except PermissionError:  # credentials may reach no higher than the destination
            return
        if flaw:
            raise ValueError(
                f"{place} is inside the zarr store {group}, which {flaw}, so it would "
                "not be read back right: choose a path outside that store. To change "
                "AnnData's matrix, set data.X = dsp.asarray(A, kind=scipy.sparse."
                "csr_matrix) and call data.write_zarr with a new path"
            )


def _why_unfit_as_parent(group: Location) -> str | None:
    if any((group / marker).exists() for marker in (".zgroup", ".zarray")):
        return "is in version 2 of zarr's format"
    try:
        metadata = dict(json.loads(group.fs.cat_file((group / "zarr.json").path)))
    except (ValueError, TypeError):
        return "has unreadable metadata"
    if metadata.get("consolidated_metadata"):
        return "has consolidated metadata"
    encoding = (metadata.get("attributes") or {}).get("encoding-type")
    if metadata.get("node_type") != "group" or encoding in ("csr_matrix", "csc_matrix"):
        return "is itself one array"
    return None


@contextlib.contextmanager
def replacing(place: Location, overwrite: bool) -> Iterator[Location]:
    """Yield an empty folder. On success, move its entry "new" to ``place``."""
    if not place.is_http and (place.is_local or not has_magic(place.path)):
        _clear_leftovers(place)
    check_free(place, overwrite)
    writer = f"{_host()}-{os.getpid()}-{int(time.time())}-{uuid.uuid4().hex[:12]}"
    scratch = _scratch(place, writer)
    new, old = scratch / "new", scratch / "old"
    advice = "nothing there has changed. Make room, or choose another disk"
    # Whether ``place`` is half replaced, and whether it had contents to restore.
    is_changing = had_one = False
    _writers.add(writer)
    try:
        with naming_a_full_disk(place, advice):
            place.fs.makedirs(scratch.path, exist_ok=True)
            yield scratch
            check_free(place, overwrite)
            # Only a file can replace a file in one step.
            if place.is_folder() or new.is_folder():
                if had_one := place.exists():
                    _transfer(place, old)
                is_changing = True
                if not place.is_local:
                    place.fs.pipe_file((scratch / "changing").path, b"")
                _remove(place)
            _transfer(new, place)
            is_changing = had_one = False
    finally:
        try:
            # If this fails too, the scratch folder stays, with the old store in it.
            if is_changing:
                _remove(place)
            if had_one and not place.exists():
                _transfer(old, place)
            _discard(scratch)
        finally:
            _writers.remove(writer)


def _scratch(place: Location, writer: str) -> Location:
    folder, slash, name = place.path.rstrip("/").rpartition("/")
    if len(os.fsencode(name)) > 150:  # a name may have 255 bytes
        name = f"{name[:30]}-{_digest(name)}"
    path = f"{folder}{slash}{name}.partial-{writer}"
    return Location(place.fs, path, path)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _host() -> str:
    """An id for this host and PID namespace, since a container has its own PIDs."""
    space = Path("/proc/self/ns/pid")
    return _digest(f"{socket.gethostname()} {space.exists() and space.readlink()}")


def _is_dead(writer: str) -> bool:
    if not (parts := _WRITER.fullmatch(writer)):
        return False  # the folder is somebody else's
    host, pid, began = parts.groups()
    if host != _host():
        return time.time() - int(began or 0) > _LONGEST_WRITE
    if int(pid) == os.getpid():
        return writer not in _writers
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _clear_leftovers(place: Location) -> None:
    """Remove dead writers' folders, after putting back a store that one had moved aside."""
    folder, _, prefix = _scratch(place, "").path.rpartition("/")
    place.fs.invalidate_cache()
    try:
        paths = place.fs.ls(folder or place.fs.root_marker, detail=False)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    names = (path.rstrip("/").rpartition("/")[2] for path in paths)
    writers = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    writers.sort(key=lambda writer: writer.split("-")[2:], reverse=True)  # newest first
    for writer in filter(_is_dead, writers):
        scratch = _scratch(place, writer)
        with contextlib.suppress(FileNotFoundError):  # another writer was quicker
            if (scratch / "old").exists() and _is_unfinished(place, scratch):
                _remove(place)
                _transfer(scratch / "old", place)
            _discard(scratch)


def _is_unfinished(place: Location, scratch: Location) -> bool:
    """Whether ``place`` has nothing, or only a part of what a writer was copying."""
    if not place.exists():
        return True
    if not place.is_folder():
        return False

    def listed(folder: Location) -> set[tuple[str, int | None]]:
        return {(name, file.size) for name, file in folder.files().items()}

    there = listed(place)
    return not there or (
        (scratch / "changing").exists()
        and any(there < listed(scratch / name) for name in ("old", "new"))
    )


def _discard(scratch: Location) -> None:
    """Remove a scratch folder.

    First "changing" is removed and a local "old" renamed, so that a half-deleted store is
    not restored if this process is killed.
    """
    with contextlib.suppress(OSError):
        _remove(scratch / "changing")
        if scratch.is_local and (old := scratch / "old").exists():
            _transfer(old, scratch / "discarded")
    with contextlib.suppress(OSError):
        _remove(scratch)


def _transfer(source: Location, target: Location) -> None:
    """A rename on a disk. An object store has none, so there it is a copy."""
    if source.is_local:
        Path(source.path).replace(target.path)
    elif not source.is_folder():
        source.fs.cp_file(source.path, target.path)
    elif files := source.files():
        copies = [(target / name).path for name in files]
        source.fs.copy([file.path for file in files.values()], copies)


def _remove(place: Location) -> None:
    place.fs.invalidate_cache()
    if place.exists():
        place.fs.rm(place.path, recursive=True)
