"""`Element`: a group or array in an HDF5 file or zarr store, which any worker can open."""

from __future__ import annotations

import contextlib
import gc
import math
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask.tokenize import tokenize

from dask_distspmm.io.location import Location, naming_damage
from dask_distspmm.io.optional import ImportsOnArrival, require

#: h5py serves one thread at a time anyway.
_remote_hdf5 = threading.RLock()


@dataclass(frozen=True)
class Element(ImportsOnArrival):
    file: Location
    is_zarr: bool
    key: str = ""
    #: In a zarr store, the element's newest file. If that changes, it has been rewritten.
    newest: Location | None = None
    #: A token of its files' versions, for task keys. It is random if they can't be
    #: listed.
    version: str = ""
    #: An upper bound on its size on disk, in bytes.
    size: float = math.inf
    #: Whether the user vouches that no chunk is lost.
    absent_are_zeros: bool = False

    @classmethod
    def of(cls, file: Location, is_zarr: bool, key: str = "") -> Element:
        if not is_zarr:
            return cls(file, False, key, size=file.size or math.inf)
        if not (files := list((file / key).files().values())):
            return cls(file, True, key, (file / key).metadata(), uuid.uuid4().hex)
        newest = max(files, key=lambda f: f.version or "").opened()
        size = sum(f.size or 0 for f in files)
        return cls(file, True, key, newest, tokenize(repr(files)), size)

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
                raw: Any = file.path
                if not file.is_local:
                    raw = stack.enter_context(file.open())
                    # h5py holds its lock while fsspec's thread fetches some bytes. If
                    # Python collected a dead object of h5py's in that thread, each
                    # would wait for the other for ever.
                    stack.enter_context(_remote_hdf5)
                    if gc.isenabled():
                        gc.disable()
                        stack.callback(gc.enable)
                root = stack.enter_context(library.File(raw, "r"))
            yield root[self.key] if self.key else root
