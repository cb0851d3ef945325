"""A place in an HDF5 file or a zarr store, which any worker can open."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask_distspmm.io.location import Location, naming_damage
from dask_distspmm.io.optional import ImportsOnArrival, require


@dataclass(frozen=True)
class Element(ImportsOnArrival):
    file: Location
    is_zarr: bool
    key: str = ""
    #: In a store, the element's newest file, which stands for them all.
    newest: Location | None = None
    #: The bytes that hold it, at most.
    size: float = math.inf

    @classmethod
    def of(cls, file: Location, is_zarr: bool, key: str = "") -> Element:
        files = list((file / key).files().values()) if is_zarr else [file]
        size, newest = sum(f.size or 0 for f in files) or math.inf, None
        if files and is_zarr:
            newest = max(files, key=lambda f: f.version or "").opened()
        return cls(file, is_zarr, key, newest, size)

    def library(self) -> str:
        return "zarr" if self.is_zarr else "h5py"

    def __str__(self) -> str:
        return f"{self.key} in {self.file}" if self.key else str(self.file)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        file = self.file
        library = require(self.library(), f"reading {file}")
        (self.newest or file).check()
        with contextlib.ExitStack() as stack:
            stack.enter_context(naming_damage(file))
            if self.is_zarr:
                # A consolidated copy of the metadata may be out of date.
                root = library.open(file.store(), mode="r", use_consolidated=False)
            else:
                raw = file.path if file.is_local else stack.enter_context(file.open())
                root = stack.enter_context(library.File(raw, "r"))
            yield root[self.key] if self.key else root
