"""Wrap a remote file system, to retry transient errors and report lasting ones clearly.

fsspec's HTTP file system never retries, and reports any failure of ``info`` as a missing
file. ``exists`` and its kin answer False on any failure, in most file systems. To a reader
of zarr, a missing file is a chunk of zeros.
"""

from __future__ import annotations

import contextlib
import errno
import io
import random
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from dask_distspmm.compat.other_private import has_own_find

_T = TypeVar("_T")

#: The longest wait before each retry, in seconds. Each wait is jittered down to half.
DELAYS = (0.1, 0.3, 1.0, 2.0, 4.0)
#: The parts of a URL that messages leave out: the user and password, and the query.
SECRETS = re.compile(r"(?<=://)[^/@]*:[^/@]*@|\?.*")
#: Errors that a retry would only repeat.
_PERMANENT_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    ImportError,
    IsADirectoryError,
    LookupError,
    MemoryError,
    NotADirectoryError,
    NotImplementedError,
    PermissionError,
    TypeError,
    ValueError,
)
#: Request Timeout and Too Many Requests, the only statuses below 500 that are retried.
_BUSY = (408, 429)
#: Bytes read and dropped at a time, to resume on a server that serves no ranges.
_SKIPPED_AT_A_TIME = 1 << 20


class Unreachable(ConnectionError):
    """The server failed or refused, which says nothing about the file."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def retried(path: object, call: Callable[[], _T]) -> _T:
    """Return ``call()``, retrying transient errors. Raise `Unreachable` if they last."""
    attempts = 0
    while True:
        try:
            return call()
        except Exception as error:
            is_wrapped = isinstance(error, FileNotFoundError) and error.__cause__
            cause = error.__cause__ if is_wrapped else error
            # aiohttp's errors have a status. Object stores raise plain OSErrors.
            status = getattr(cause, "status", None)
            if isinstance(status, int):
                is_transient = status in _BUSY or status >= 500
                is_permanent = not is_transient and isinstance(error, _PERMANENT_ERRORS)
            else:
                is_transient = not is_wrapped or _is_of_network(cause)
                is_permanent = not is_transient or _is_permanent(cause)
            if is_permanent:
                raise
            reason = f"{type(cause).__name__}: {cause}"
        if not is_transient or attempts == len(DELAYS):
            # With no chained cause, since aiohttp's errors can't be pickled.
            tries = f", in {attempts + 1} attempts" * bool(attempts)
            where, why = (SECRETS.sub("", str(text)) for text in (path, reason))
            raise Unreachable(f"the request for {where} failed{tries}: {why}")
        time.sleep(DELAYS[attempts] * random.SystemRandom().uniform(0.5, 1))
        attempts += 1


def _is_of_network(error: Any) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def _is_permanent(error: Any) -> bool:
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return is_full or isinstance(error, (Unreachable, *_PERMANENT_ERRORS))


def files_below(fs: Any, path: str) -> dict[str, Any]:
    """The details of every file below ``path``, by name.

    fsspec's general ``find`` skips a folder that it fails to list, so this walks the tree
    itself. An object store's own ``find`` is used, since that takes fewer requests.
    """
    inner = fs.inner if isinstance(fs, RetryingFileSystem) else fs
    if has_own_find(inner):
        return retried(path, lambda: inner.find(path, detail=True))
    try:
        listing = fs.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    found = {}
    for info in listing:
        if info["type"] != "directory":
            found[info["name"]] = info
        elif info["name"].rstrip("/") != path.rstrip("/"):
            found |= files_below(fs, info["name"])
    return found


def _retrying(name: str) -> Callable[..., Any]:
    def method(self: RetryingFileSystem, path: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(getattr(self.inner, name), path, *args, **kwargs)
        return retried(path[0] if isinstance(path, list) else path, call)

    return method


class RetryingFileSystem:
    """Wraps an fsspec file system, for the calls that this package and zarr make."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.inner,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    copy = _retrying("copy")
    cp_file = _retrying("cp_file")
    info = _retrying("info")
    ls = _retrying("ls")
    makedirs = _retrying("makedirs")
    mv = _retrying("mv")
    pipe_file = _retrying("pipe_file")
    rm = _retrying("rm")

    def find(self, path: str, detail: bool = False, **_: Any) -> Any:
        """Files only, at any depth."""
        found = files_below(self, path)
        return found if detail else sorted(found)

    def _type(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def exists(self, path: str) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None
    ) -> bytes:
        data = retried(path, lambda: self.inner.cat_file(path, start=start, end=end))
        # A web server that serves no ranges sends the whole file.
        most = -(start or 0) if end is None else end - (start or 0)
        return data[start:end] if 0 < most < len(data) else data

    def open(self, path: str, mode: str = "rb", **how: Any) -> Any:
        if mode != "rb":
            raise NotImplementedError("only whole files are written: use pipe_file")
        return _File(path, partial(self.inner.open, path, mode, **how))


class _File(io.RawIOBase):
    """A remote file that is reopened at the same position after a failed read."""

    def __init__(self, path: str, opener: Callable[[], Any]) -> None:
        self._path, self._opener, self._position = path, opener, 0
        self._failure: Unreachable | None = None
        self._file: Any = None
        retried(path, self._opened)

    def _retried(self, call: Callable[[], _T]) -> _T:
        try:
            return retried(self._path, call)
        except Unreachable as error:
            self._failure = error
            raise

    def _opened(self) -> Any:
        if self._file is None:
            file = self._opener()
            try:
                file.seek(self._position)
            except ValueError:  # a server without ranges starts at the beginning
                while (left := self._position - file.tell()) > 0:
                    if not file.read(min(left, _SKIPPED_AT_A_TIME)):
                        raise ConnectionError(
                            "the file ends earlier than before"
                        ) from None
            self._file = file
        return self._file

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _read_once(self, size: int) -> bytes:
        try:
            data = self._opened().read(size)
        except Exception:
            self._drop()
            raise
        self._position += len(data)
        return data

    def read(self, size: int | None = -1) -> bytes:
        left, parts = -1 if size is None else size, []
        while left and (part := self._retried(partial(self._read_once, left))):
            parts.append(part)
            left = max(left - len(part), -1)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        file = self._retried(self._opened)
        file.seek(offset, whence)
        self._position = file.tell()
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._drop()
        super().close()

    def __exit__(self, *_: Any) -> None:
        """Raise any failed read again, which a library may have taken for bad data."""
        self.close()
        # The error's traceback may hold an HDF5 object that holds this file. Python can't
        # collect that cycle, and h5py would crash on freeing the object at exit.
        failure, self._failure = self._failure, None
        if failure:
            raise failure from None
