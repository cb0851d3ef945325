"""Write beside the destination and rename, so that nothing half written is ever there."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from dask_distspmm.run.resources import naming_a_full_disk

ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, because workers have working directories of their own."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is needed, not {type(path).__name__}")
    if "://" in os.fspath(path):
        raise ValueError(
            f"{path} is a URL: use a path on a file system that the workers share"
        )
    return Path(path).expanduser().resolve()


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ZARR_MARKERS)


def check_free(path: Path, overwrite: bool, how: str = "overwrite=True") -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists: pass {how} to replace it")
    if path.is_dir() and not is_zarr(path):
        raise FileExistsError(
            f"{path} is a folder but not a zarr store, so it is not replaced: "
            "remove it yourself, or choose another path"
        )


@contextlib.contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Give a path to write a file or folder at; on success, move that to ``path``."""
    check_free(path, overwrite)
    scratch = path.with_name(f"{path.name[:100]}.partial-{uuid.uuid4().hex[:12]}")
    new, old = scratch / "new", scratch / "old"
    advice = "nothing there has changed. Make room, or choose another disk"
    try:
        with naming_a_full_disk(path, advice):
            scratch.mkdir(parents=True)
            yield new
            check_free(path, overwrite)
            if path.exists() and (path.is_dir() or new.is_dir()):
                path.rename(old)  # only a file can replace a file in one step
            new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
