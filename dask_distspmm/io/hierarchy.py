"""A place in an HDF5 file or a zarr store, which any worker can open."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_distspmm.io.compressed import damaged
from dask_distspmm.io.optional import ImportsOnArrival, require
from dask_distspmm.io.stamps import Stamp


@dataclass(frozen=True)
class Element(ImportsOnArrival):
    path: Path
    key: str
    #: Of the file, or of the newest file of the element in a store.
    stamp: Stamp | None = None

    @classmethod
    def of(cls, path: Path, key: str) -> Element:
        if not path.is_dir():
            return cls(path, key, Stamp.of(path))
        files = (
            Stamp.of(Path(folder, name))
            for folder, _, names in os.walk(path / key)
            for name in names
        )
        return cls(path, key, max(files, key=lambda s: s.modified, default=None))

    def library(self) -> str:
        return "zarr" if self.path.is_dir() else "h5py"

    def __str__(self) -> str:
        return f"{self.key} in {self.path}" if self.key else str(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        if self.stamp is not None:
            self.stamp.check()
        try:
            if self.path.is_dir():
                zarr = require("zarr", "reading a zarr store")
                # A consolidated copy of the metadata may be out of date.
                root = zarr.open(self.path, mode="r", use_consolidated=False)
                yield root[self.key] if self.key else root
            else:
                with require("h5py", "reading HDF5").File(self.path, "r") as file:
                    yield file[self.key or "/"]
        except (PermissionError, BlockingIOError):
            raise
        except (OSError, RuntimeError, EOFError, json.JSONDecodeError) as error:
            raise damaged(self, error) from error
