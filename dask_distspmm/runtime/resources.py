"""The threads, memory and disk that the running task may use.

Dask runs a task on one thread, which would leave cores idle whenever blocks are few or
uneven. So tasks hand slices of rows to one thread pool per worker, its *team*, and wait
for them. However many tasks do so at once, no more threads compute than the worker has.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import dask.config
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Worker, get_worker, rejoin, secede
from distributed.system import MEMORY_LIMIT

from dask_distspmm.compat.dask_private import local_pool_of_this_thread
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.configuration import option

_teams: weakref.WeakKeyDictionary[object, Team] = weakref.WeakKeyDictionary()
_helping = ContextVar[Worker | None]("helping", default=None)
_lock = threading.Lock()
_loops: set[object] = set()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: The highest value to which glibc raises its trim threshold by itself.
_TRIMMED_AT = 64 << 20
#: `keep_freed_memory` takes effect at most once in `_RENEW_SECONDS`, for `_KEPT_SECONDS`.
_RENEW_SECONDS, _KEPT_SECONDS = 1, 2
_renewed = -math.inf
#: A smaller ``distspmm.memory`` is a mistake, such as gigabytes given without a unit.
_LEAST_MEMORY = 4096
_WRITING = "while writing"
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_teams.clear)


def is_on(name: str) -> bool:
    """The value of a boolean option under ``distspmm.``. The default is True."""
    value = option(name, True)
    if value not in (True, False):
        raise ValueError(f"distspmm.{name} must be True or False, not {value!r}")
    return bool(value)


def configured_memory() -> float:
    """``distspmm.memory`` in bytes; infinite on "auto"."""
    value = option("memory", "auto")
    if value in ("auto", None):
        return math.inf
    with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
        if (size := parse_bytes(value)) >= _LEAST_MEMORY:
            return float(size)
    raise ValueError(
        f'distspmm.memory must be "auto" or a size such as "8GiB", not {value!r}'
    )


def bind_to_worker(worker: Worker) -> None:
    """Tie a helper thread to a worker, so that `current_worker` works in it."""
    _helping.set(worker)


def current_worker() -> Worker:
    """The worker of this task or helper thread. Raises `ValueError` if there is none."""
    return _helping.get() or get_worker()


def host_limit() -> float:
    """The memory limit of the running task's worker, or else half of the machine's."""
    with contextlib.suppress(ValueError):
        return float(current_worker().memory_manager.memory_limit or MEMORY_LIMIT)
    return MEMORY_LIMIT / 2


def device_limit(worker: Worker | None = None) -> float:
    """The GPU memory at which dask-cuda spills, or else all of the GPU's memory."""
    with contextlib.suppress(ValueError):
        if limit := spilling_limit(worker or current_worker()):
            return limit
    return float(backend(True).device_memory())


def spilling_limit(worker: Worker) -> int:
    """dask-cuda's ``device_memory_limit`` in bytes; 0 for none."""
    return int(getattr(getattr(worker.data, "device_buffer", None), "n", 0) or 0)


def current_team() -> Team | None:
    """The team for the running task; None if it is to use only its own thread."""
    owner: object
    try:
        worker = get_worker()
        owner, size = worker, worker.state.nthreads
    except ValueError:
        owner, size = local_pool_of_this_thread() or (None, 1)
    return _team(owner, size)


def team_of_the_caller() -> Team | None:
    """A team for work outside any task, with as many threads as Dask would use."""
    scheduler = dask.config.get("scheduler", None)
    if scheduler in ("sync", "synchronous", "single-threaded"):
        return None
    size = dask.config.get("num_workers", None) or CPU_COUNT
    return _team(_team_key(size), size)


@functools.cache
def _team_key(size: int) -> object:
    """The key in `_teams`, one for each size, of `team_of_the_caller`."""
    return threading.Event()


def _team(owner: object, size: int) -> Team | None:
    if size < 2:
        return None
    with _lock:
        if owner not in _teams:
            _teams[owner] = Team(ThreadPoolExecutor(size, "distspmm"), size)
        return _teams[owner]


@contextlib.contextmanager
def off_the_pool() -> Iterator[None]:
    """Inside a task, leave the worker's thread pool, so that awaited tasks can run."""
    with contextlib.ExitStack() as stack:
        # These errors mean that the thread is in no worker's pool.
        with contextlib.suppress(ValueError, KeyError, AttributeError):
            secede()
            stack.callback(rejoin)
        yield


def release_freed_memory() -> None:
    """Have glibc give back the holes in its heap. Other C libraries have no such call."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Let glibc reuse a loop's temporary arrays, as it does outside Dask.

    A nanny sets glibc to unmap every freed block of over 128 KiB, so each step of a loop
    would fault in new pages. This sets the thresholds that glibc would reach by itself.
    """
    if not (trim := os.environ.get("MALLOC_TRIM_THRESHOLD_", "")).isdigit():
        yield
        return
    with _lock:
        _loops.add(token := object())
        _set_thresholds(_TRIMMED_AT, _TRIMMED_AT // 2)
    try:
        yield
    finally:
        with _lock:
            _loops.remove(token)
            if not _loops:
                least = os.environ.get("MALLOC_MMAP_THRESHOLD_", 128 << 10)
                _set_thresholds(int(trim), int(least))
                release_freed_memory()


def keep_freed_memory() -> None:
    """Turn `keeping_freed_memory` on for a moment, if this worker has memory to spare.

    Otherwise short tasks on sparse blocks spend most of their time in page faults.
    """
    global _renewed
    is_due = time.monotonic() - _renewed > _RENEW_SECONDS
    if (
        is_due
        and "MALLOC_TRIM_THRESHOLD_" in os.environ
        # So that what glibc keeps is a small part of the memory: from 2.5 GiB a worker.
        and spare_bytes() >= 4 * _TRIMMED_AT
    ):
        _renewed = time.monotonic()
        threading.Thread(target=_keep, name="distspmm-keep", daemon=True).start()


@keeping_freed_memory()
def _keep() -> None:
    time.sleep(_KEPT_SECONDS)


def _set_thresholds(trim: int, mapped: int) -> None:
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_TRIM_THRESHOLD, trim)
        mallopt(_M_MMAP_THRESHOLD, mapped)


def spare_bytes() -> int:
    """The bytes of freed memory that may be kept for reuse: a tenth of the limit.

    Dask can't spill them, but by default it leaves a fifth of the limit between spilling
    and pausing.
    """
    return int(min(host_limit(), configured_memory())) // 10


@contextlib.contextmanager
def naming_a_full_disk(path: object, advice: str) -> Iterator[None]:
    """Add the path and some advice to an error that says that a disk is full."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        # the second: an inner call has already named the disk
        if not is_full or _WRITING in str(error):
            raise
        cause = os.strerror(error.errno or 0)
        raise OSError(error.errno, f"{cause} {_WRITING} {path}: {advice}") from error
