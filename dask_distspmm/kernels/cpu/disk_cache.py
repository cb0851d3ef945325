"""A disk cache of the machine code that `native` and `numba_jit` compile.

A file's name hashes everything that its code depends on. The file is replaced atomically,
and ends with a checksum. So any number of workers, on mixed machines, may share one
folder. Whoever can write to the cache can run code in this process, so a folder or file
that another user can write is ignored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

_FOLDER, _SUFFIX = "dask_distspmm-kernels", ".kernel"
#: The seconds to wait for another process's compilation, in case that process is stuck.
_LOCK_SECONDS = 15
#: The bytes of a SHA-256 digest.
_CHECKSUM_BYTES = 32
#: Files unused for this long are deleted, so that old versions' kernels don't pile up.
_STALE_SECONDS = 30 * 86400
#: Above this total size, the least recently used files are deleted too.
_MOST_BYTES = 256 << 20


def stored(name: str, facts: object, build: Callable[[], bytes]) -> bytes:
    """Return the cached result of ``build()``, or call it and cache the result.

    The result may depend only on ``name``, ``facts`` and the kernels' source.
    """
    digest = hashlib.sha256(repr((_source(), facts)).encode()).hexdigest()
    code, unsafe = None, []
    for folder in _folders():
        path = folder / f"{name}-{digest[:16]}{_SUFFIX}"
        with contextlib.suppress(OSError):
            folder.mkdir(0o755, parents=True, exist_ok=True)
            if not _is_safe(folder.lstat()):
                unsafe.append(str(folder))
                continue
            if found := _read(path):
                return found
            if not os.access(folder, os.W_OK):
                continue
            with _compile_lock(path):
                if found := _read(path):
                    return found
                code = code or build()
                _prune(folder)
                _write(path, code)
            return code
    if unsafe:
        warnings.warn(
            f"every process compiles its kernels anew, since {' and '.join(unsafe)} may be "
            "written by another user: set NUMBA_CACHE_DIR to a folder of your own",
            RuntimeWarning,
            stacklevel=1,
        )
    return code or build()


@functools.cache
def _source() -> str:
    """A hash of the source of this package's CPU kernels."""
    digest, kernels = hashlib.sha256(), resources.files("dask_distspmm.kernels")
    for folder in (kernels, kernels / "cpu"):
        for source in sorted(folder.iterdir(), key=lambda file: file.name):
            digest.update(source.read_bytes() if source.name.endswith(".py") else b"")
    return digest.hexdigest()


def _folders() -> list[Path]:
    """The folders to try, in order. The first that has the file or is writable is used."""
    first = os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).with_name("__pycache__")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(first, _FOLDER), Path(home, _FOLDER)]


def _is_safe(status: os.stat_result) -> bool:
    """Whether only trusted users can write to a file or folder.

    Root and the owner of this package's source are trusted, since they could run any code
    here anyway.
    """
    if os.name != "posix":
        return True
    owners = {0, os.geteuid()}
    with contextlib.suppress(OSError):  # it may be in a zip file
        owners.add(os.stat(__file__).st_uid)
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in owners and not is_open


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _write(path: Path, code: bytes) -> None:
    fresh = Path(f"{path}.{uuid.uuid4().hex}")
    try:
        fresh.touch(0o644)
        fresh.write_bytes(code + _checksum(path, code))
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)


def _read(path: Path) -> bytes | None:
    """Return a file's code, or None if the file is missing, damaged or unsafe.

    The open file's owner is checked again, since its folder could have been swapped.
    """
    with contextlib.suppress(OSError), path.open("rb") as file:
        content = file.read() if _is_safe(os.fstat(file.fileno())) else b""
        if (
            _checksum(path, code := content[:-_CHECKSUM_BYTES])
            == content[-_CHECKSUM_BYTES:]
        ):
            with contextlib.suppress(OSError):
                os.utime(path)  # which says that it is in use
            return code
    return None


@contextlib.contextmanager
def _compile_lock(path: Path) -> Iterator[None]:
    """Lock ``path``, so that one process compiles a kernel and the others load it.

    This only saves effort, so it gives up after a while, or if files can't be locked.
    """
    deadline = time.monotonic() + _LOCK_SECONDS
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            file = stack.enter_context(open(f"{path}.lock", "a"))
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield


def _prune(folder: Path) -> None:
    """Delete stale files by age alone: those of other versions or CPUs may be in use."""
    files = []
    for path in folder.glob(f"*-{'[0-9a-f]' * 16}{_SUFFIX}*"):
        with contextlib.suppress(OSError):  # another process has removed it
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    total, oldest = 0, time.time() - _STALE_SECONDS
    for used, size, path in sorted(files, reverse=True):
        total += size
        if used < oldest or total > _MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
