"""A file or a folder, by path or URL, in a form that any worker can open."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Protocol

import fsspec
import numpy as np

from dask_distspmm.io.retry import (
    SECRETS,
    RetryingFileSystem,
    Unreachable,
    causes,
    files_below,
    retried,
)

#: The limit on a binary file that can't seek, and so has to be read whole into memory.
LARGEST_HELD = 1 << 30
#: The keys under which fsspec's file systems report a file's version.
_VERSIONS = ("mtime", "ETag", "etag", "Last-Modified", "LastModified", "CRC", "created")
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class Location:
    """A path on an fsspec file system.

    Its ``repr`` includes the file's size and version, and goes into task keys. So a
    cluster never serves data from an older version of the file.
    """

    fs: Any = field(repr=False)
    path: str
    #: The path as messages show it, without credentials.
    name: str
    #: Size and version are set by `opened`. A server may not report the size.
    size: int | None = None
    version: str | None = None
    seeks: bool = True

    @classmethod
    def of(
        cls, given: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> Location:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"a path or URL is needed, not {type(given).__name__}")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options)}")
        if "://" in (url := os.fspath(given)):
            # A chained file system, such as an archive's, reads as it is made.
            fs, path = retried(url, lambda: fsspec.url_to_fs(url, **options or {}))
            fs = fs if "local" in fs.protocol else RetryingFileSystem(fs)
            return cls(fs, path, SECRETS.sub("", url))
        # Absolute, because workers have working directories of their own.
        path = Path(url).expanduser().resolve().as_posix()
        return cls(fsspec.filesystem("file"), path, path)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, part: str) -> Location:
        if not part:
            return self
        path, name = (f"{x.rstrip('/')}/{part}" for x in (self.path, self.name))
        return Location(self.fs, path if self.path else part, name)

    @property
    def is_local(self) -> bool:
        return "local" in self.fs.protocol

    @property
    def is_http(self) -> bool:
        return "http" in self.fs.protocol

    def address(self) -> str:
        """A canonical name, which is the same for every spelling of the path."""
        if self.is_local:
            return os.path.realpath(self.path)
        protocol = self.fs.protocol
        protocol = protocol if isinstance(protocol, str) else protocol[0]
        return f"{protocol}://{self.path.strip('/')}"

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_zarr(self) -> bool:
        return any(self.fs.isfile((self / marker).path) for marker in ZARR_MARKERS)

    def metadata(self) -> Location:
        """The metadata file of this zarr group or array, which changes on a rewrite."""
        markers = (self / marker for marker in ZARR_MARKERS)
        return next(filter(Location.exists, markers)).opened()

    def is_folder(self) -> bool:
        if not self.is_http:
            return self.fs.isdir(self.path)
        # A web server has no folders: at a store's address there is a page, or nothing.
        with contextlib.suppress(FileNotFoundError):
            if self.fs.info(self.path).get("mimetype") != "text/html":
                return False
        return self.is_zarr()

    def files(self) -> dict[str, Location]:
        """All files below this folder, by relative path. A web server lists none."""
        self.fs.invalidate_cache()
        found = {} if self.is_http else files_below(self.fs, self.path)
        files: dict[str, Location] = {}
        for path, info in sorted(found.items()):
            name = path.removeprefix(self.path).lstrip("/")
            if info.get("islink") and (self / name).is_folder():
                files |= {f"{name}/{n}": f for n, f in (self / name).files().items()}
            else:
                files[name] = (self / name)._with(info)
        return files

    def _with(self, info: Mapping[str, Any]) -> Location:
        version = next((str(info[key]) for key in _VERSIONS if key in info), "")
        return replace(self, size=info.get("size"), version=version)

    def opened(self) -> Location:
        """A copy that records the file's size and version, for `check` to compare."""
        self.fs.invalidate_cache()
        try:
            info = self.fs.info(self.path)
        except FileNotFoundError as error:
            cause = SECRETS.sub("", f", or is out of reach: {error.__cause__}")
            raise FileNotFoundError(
                f"{self} does not exist{cause if error.__cause__ else ''}"
            ) from None
        if info["type"] == "other":
            raise ValueError(
                f"{self} can be read only once, like a pipe: save it to a file"
            )
        return replace(self._with(info), seeks=self._can_seek())

    def _can_seek(self) -> bool:
        if not self.is_http:
            return "zip" not in self.fs.protocol
        try:
            with self.fs.open(self.path, cache_type="none") as file:
                file.seek(1)
                file.read(1)
        except ValueError:  # the server doesn't serve ranges
            return False
        return True

    def check(self) -> None:
        """Raise an error if the file is gone, or has changed since it was `opened`."""
        if self.version is None:
            return
        self.fs.invalidate_cache()
        try:
            now = self._with(self.fs.info(self.path))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self} is gone, or is not on a file system that the workers share"
            ) from None
        if (now.size, now.version) != (self.size, self.version):
            raise ValueError(f"{self} has changed since it was opened: read it again")

    def stream(self) -> IO[bytes]:
        """Open the file for reading from start to end."""
        self.check()
        how = {"block_size": 0} if self.is_http and not self.seeks else {}
        return self.fs.open(self.path, "rb", **how)

    def open(self) -> IO[bytes]:
        """Open the file for random access. One that can't seek is read into memory."""
        if self.seeks:
            return self.stream()
        if (self.size or 0) > LARGEST_HELD:
            raise ValueError(
                f"{self} can't be read in parts where it is, and is over the limit of "
                f"{LARGEST_HELD:,} bytes for that: copy it to a disk"
            )
        with self.stream() as file:
            return io.BytesIO(file.read())

    def store(self) -> Any:
        """This folder as a zarr store.

        Given only the URL, zarr would rebuild the file system from JSON, which may fail.
        """
        if self.is_local:
            return Path(self.path)
        if self.is_http and "?" in self.path:
            raise ValueError(
                f"{self} is a store, so its URL can't have a query: pass that as "
                "storage_options={'params': {...}}"
            )
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from zarr.storage import FsspecStore

        fs = AsyncFileSystemWrapper(self.fs, asynchronous=True)
        # Before fsspec 2026.9, what a zip lacks is a KeyError.
        absent = (FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError)
        is_zip = "zip" in self.fs.protocol
        return FsspecStore(fs, path=self.path, allowed_exceptions=absent[: 3 + is_zip])


@dataclass(frozen=True)
class Stored:
    """An uncompressed array at some offset in a file, to be read in slices."""

    file: Location
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.shape[0])
        values = np.empty(max(stop - start, 0), self.dtype)
        with self.file.open() as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(values.view("u1")) < values.nbytes:  # type: ignore[attr-defined]
                raise damaged(self.file, "an array ends early")
        return values


class Holder(Protocol):
    """A file or group that holds a matrix's CSR or CSC arrays.

    Its ``repr`` identifies the contents in task keys, and its ``str`` is for messages.
    """

    @property
    def size(self) -> float:
        """An upper bound on the arrays' size on disk, in bytes."""

    @property
    def absent_are_zeros(self) -> bool: ...

    def open(self) -> contextlib.AbstractContextManager[Any]:
        """Gives ``indptr``, ``indices`` and ``data`` by name, as arrays to slice."""


def damaged(what: object, damage: object) -> ValueError:
    return ValueError(f"{what} is truncated or inconsistent: {damage}")


def check_reached(error: Exception) -> None:
    """If ``error`` was caused by a server's failure or refusal, raise that instead."""
    for cause in causes(error):
        if isinstance(cause, Unreachable | PermissionError):
            raise cause from None


@contextlib.contextmanager
def naming_damage(file: Location) -> Iterator[None]:
    """Turn any library's error about unreadable bytes into `damaged`'s `ValueError`."""
    try:
        yield
    except (
        BlockingIOError,
        ConnectionError,
        FileNotFoundError,
        ImportError,
        MemoryError,
        PermissionError,
        TimeoutError,
    ):
        raise
    except Exception as error:
        check_reached(error)
        if isinstance(error, ValueError) and str(file) in str(error):
            raise
        raise damaged(file, f"{type(error).__name__}: {error}") from error
