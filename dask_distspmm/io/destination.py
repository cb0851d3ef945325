"""Write beside the destination and rename, so that nothing half written is ever there."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator

from dask_distspmm.io.location import Location
from dask_distspmm.run.resources import naming_a_full_disk


def check_free(place: Location, overwrite: bool, how: str = "overwrite=True") -> None:
    if place.is_http:
        raise ValueError(f"{place} is on a web server, which can only be read")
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
    try:
        with naming_a_full_disk(place, advice):
            fs.makedirs(scratch.path)
            yield scratch
            check_free(place, overwrite)
            # Only a file can replace a file in one step.
            if place.exists() and (place.is_folder() or new.is_folder()):
                fs.mv(place.path, old.path, recursive=True)
            fs.mv(new.path, place.path, recursive=True)
    finally:
        if old.exists() and not place.exists():
            fs.mv(old.path, place.path, recursive=True)
        with contextlib.suppress(OSError):
            fs.rm(scratch.path, recursive=True)
