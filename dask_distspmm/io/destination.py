"""Write beside the destination and rename, so that nothing half written is ever there."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from glob import has_magic
from pathlib import Path

from dask_distspmm.io.location import Location
from dask_distspmm.run.resources import naming_a_full_disk


def check_free(place: Location, overwrite: bool, how: str = "overwrite=True") -> None:
    if place.is_http:
        raise ValueError(f"{place} is on a web server, which can only be read")
    if not place.is_local and has_magic(place.path):
        raise ValueError(
            f"{place} has *, ? or [ in it, which fsspec takes for a pattern"
        )
    place.fs.invalidate_cache()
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


@contextlib.contextmanager
def replacing(place: Location, overwrite: bool) -> Iterator[Location]:
    """Give an empty folder. On success, its file or folder "new" is moved to ``place``."""
    check_free(place, overwrite)
    fs, (folder, slash, name) = place.fs, place.path.rstrip("/").rpartition("/")
    path = f"{folder}{slash}{name[:100]}.partial-{uuid.uuid4().hex[:12]}"
    scratch = Location(fs, path, path)
    new, old = scratch / "new", scratch / "old"
    advice = "nothing there has changed. Make room, or choose another disk"
    # Whether ``place`` is between its two states, and whether it had a first.
    is_changing = had_one = False
    try:
        with naming_a_full_disk(place, advice):
            fs.makedirs(scratch.path)
            yield scratch
            check_free(place, overwrite)
            # Only a file can replace a file in one step.
            if place.is_folder() or new.is_folder():
                if had_one := place.exists():
                    _transfer(place, old)
                is_changing = True
                _remove(place)
            _transfer(new, place)
            is_changing = had_one = False
    finally:
        # If this fails too, the scratch folder stays, with the old store in it.
        if is_changing:
            _remove(place)
        if had_one and not place.exists():
            _transfer(old, place)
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
