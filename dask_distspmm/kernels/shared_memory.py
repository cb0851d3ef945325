"""Memory that another process of the same user, on the same Linux host, can map.

A segment is a ``memfd``: it has no name, so no other user can open it, the size of
``/dev/shm`` doesn't limit it, and it vanishes with the last process that holds it, however
that ends. Its owner tells a reader where an array lies by sending it a `Loan`.

One rule says when a segment may be opened or reused. A segment has a *generation*, which is
stored after its bytes, and a loan is good for the generation in which it was made.

- `Loan.open` takes a shared lock, and keeps it for as long as any view of the array lives.
  It raises `OSError` if the segment has gone or is in another generation.
- The owner puts other contents there only after `Segment.reclaim`, which starts the next
  generation under an exclusive lock, and so fails while anybody reads.

A reader therefore gets the array that was lent, or an error, however late it comes. An
owner that wants a loan to stay good keeps a reference to the array.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.processor import HUGE_PAGE

if sys.platform == "linux":
    import fcntl
    import resource

_NAME = "distspmm"
_GENERATION_BYTES = 8
_MAP_FIXED, _MADV_COLLAPSE, _MFD_CLOEXEC = 0x10, 25, 1
_alive: weakref.WeakSet[Segment] = weakref.WeakSet()


@functools.cache
def host() -> str | None:
    """An id shared by the processes that can open each other's segments.

    It is None on a system that has no segments.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _most_segments() -> int:
    """The most segments that this process may hold.

    Each takes a file descriptor, and three of the 65,530 mappings that Linux allows.
    """
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096)


def _memfd() -> int:
    # From the C library, since conda-forge's Python has no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (fd := create(_NAME.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError("no shared memory is to be had")
    return int(fd)


class Segment:
    """Shared memory that this process owns. Raises `OSError` if none can be made."""

    def __init__(self, size: int) -> None:
        if not host() or len(_alive) >= _most_segments():
            raise OSError("no more shared memory is to be had")
        self.fd = _memfd()
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.fchmod(self.fd, 0o600)
        os.ftruncate(self.fd, size + _GENERATION_BYTES)
        region, skip, self.bytes = _mapped(self.fd, size, mmap.PROT_WRITE)
        # Ask for huge pages: small ones cost several times as much to fill and to map.
        # Linux refuses before 6.1, and needs one page touched in each huge page.
        if huge := size // HUGE_PAGE * HUGE_PAGE:
            self.bytes[:huge:HUGE_PAGE] = 0
            with contextlib.suppress(OSError):
                region.madvise(_MADV_COLLAPSE, skip, huge)
        self.__array_interface__ = self.bytes.__array_interface__
        self.generation = 0
        _alive.add(self)

    def __len__(self) -> int:
        return len(self.bytes)

    def reclaim(self) -> bool:
        """End every loan, so that the segment can be reused. False if it is being read."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        try:
            self.generation += 1
            os.pwrite(self.fd, self.generation.to_bytes(_GENERATION_BYTES), len(self))
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        return True

    def loan(self, array: np.ndarray) -> Loan:
        """Describe an array in this segment, so that another process can open it."""
        offset = array.ctypes.data - self.bytes.ctypes.data
        path, inode = f"/proc/{os.getpid()}/fd/{self.fd}", os.fstat(self.fd).st_ino
        where = (host(), path, inode, self.generation, offset)
        return Loan(*where, array.shape, array.strides, array.dtype)


class Loan(NamedTuple):
    """Where another process can find an array."""

    host: str | None
    path: str
    inode: int
    generation: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def open(self, writable: bool = False) -> np.ndarray:
        """Map the array. Raises `OSError` if the loan has ended or is on another host."""
        if self.host != host():
            raise FileNotFoundError(f"{self.path} is on another host")
        access = os.O_RDWR if writable else os.O_RDONLY
        fd = os.open(self.path, access | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            found, name = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
            if found.st_ino != self.inode or not name.startswith(f"/memfd:{_NAME}"):
                raise FileNotFoundError(f"{self.path} is no longer that segment")
            fcntl.flock(fd, fcntl.LOCK_SH)  # which the mapping keeps when fd is closed
            size = found.st_size - _GENERATION_BYTES
            if int.from_bytes(os.pread(fd, _GENERATION_BYTES, size)) != self.generation:
                raise FileNotFoundError(f"{self.path} has been reused")
            room = _mapped(fd, size, mmap.PROT_WRITE * writable)[2]
        finally:
            os.close(fd)
        room.flags.writeable = writable
        return np.ndarray(self.shape, self.dtype, room, self.offset, self.strides)


class DeviceLoan(NamedTuple):
    """Where another process can find an array on a GPU. `cuda.ipc` explains it."""

    #: A loan that is held open as a lock, for as long as the segment is mapped.
    mapped: Loan
    #: A loan that is held open as a lock, for as long as the array is being read.
    read: Loan
    handle: bytes
    #: The size of the segment in bytes.
    size: int
    #: The random bytes that follow the segment, which a new mapping must read back.
    stamp: bytes
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _mapped(fd: int, size: int, writing: int) -> tuple[mmap.mmap, int, np.ndarray]:
    """Map a file so that it starts on the boundary of a huge page.

    Returns the enclosing region of addresses, the file's offset in it, and the file's
    bytes.
    """
    region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    room = np.frombuffer(region, "u1")
    skip = -room.ctypes.data % HUGE_PAGE
    how = (mmap.PROT_READ | writing, mmap.MAP_SHARED | _MAP_FIXED)
    if _mmap()(room.ctypes.data + skip, size, *how, fd, 0) != room.ctypes.data + skip:
        raise OSError(ctypes.get_errno(), "a segment of shared memory can't be mapped")
    return region, skip, room[skip : skip + size]


@functools.cache
def _mmap() -> Any:
    """The C library's ``mmap``, since Python's can't be given an address."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        *[ctypes.c_int] * 3,
        ctypes.c_long,
    ]
    return function
