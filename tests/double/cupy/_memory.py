"""Allocations, which fail an access that nothing has ordered after a conflicting one.

Within a process an event, or a wait of the host, gives such an order. Between processes
only the second does: what one has yet to wait for stands in a table, beside the memory.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import threading
import weakref

import numpy as np
import psutil

from cupy import _streams
from cupy._streams import CUDARuntimeError, get_current_stream, tick

#: A row of a table has a process's id, then the bounds of what it reads and what it writes.
_TABLE, _TABLE_BYTES = (64, 5), 4096
#: What `malloc` has given and `ipcOpenMemHandle` has mapped, by address.
_raw = {}
#: The others that more than the default stream has used, by `id`.
_crossed = {}
_lock = threading.RLock()


class Allocation:
    """From a pool, whose last user's work may still be running on the same stream."""

    def __init__(self, values):
        self.values, self.stream = values, get_current_stream()
        #: By stream and whether it writes: the bounds of its unfinished work, and its tick.
        self.pending = {}

    def __del__(self):
        _crossed.pop(id(self), None)
        for (stream, _), (*_, when) in self.pending.items():
            if not self.stream._follows(stream, when):
                _streams.faults.append("memory went back to its pool while in use")

    def bounds(self):
        return np.lib.array_utils.byte_bounds(self.values)

    def access(self, low, high, writes, stream=None):
        stream = stream or get_current_stream()
        if low == high:
            return
        with _lock:
            for (other, wrote), (start, stop, when) in self.pending.items():
                collides = (writes or wrote) and start < high and low < stop
                if collides and not stream._follows(other, when):
                    raise AssertionError(_race(writes, wrote, "stream"))
            start, stop, when = self.pending.get((stream, writes), (0, 0, 0))
            if when > stream._finished:
                low, high = min(low, start), max(high, stop)
            self.pending[stream, writes] = (low, high, tick())
        if stream.ptr and type(self) is Allocation:
            _crossed[id(self)] = weakref.ref(self)


class Shareable(Allocation):
    """From `malloc`, in this process or another."""

    def __init__(self, fd):
        self.fd, room = fd, np.frombuffer(mmap.mmap(fd, 0), "u1")
        super().__init__(room[_TABLE_BYTES:])
        self.ptr, self.table = self.values.ctypes.data, np.ndarray(_TABLE, "i8", room)
        fcntl.flock(fd, fcntl.LOCK_EX)
        self.row = self.table[self.table[:, 0].tolist().index(0)]
        self.row[0] = os.getpid()
        fcntl.flock(fd, fcntl.LOCK_UN)
        _raw[self.ptr] = self

    def __del__(self):
        pass

    def others(self):
        return [row for row in self.table.tolist() if row[0] not in (0, os.getpid())]

    def access(self, low, high, writes, stream=None):
        super().access(low, high, writes, stream)
        self.publish()
        for pid, *spans in self.others():
            for wrote in {True, not writes}:
                start, stop = spans[2 * wrote :][:2]
                if start < high - self.ptr and low - self.ptr < stop and _runs(pid):
                    raise AssertionError(_race(writes, wrote, "process"))

    def publish(self):
        with _lock:
            spans = ([], [])
            for (stream, wrote), (*span, when) in self.pending.items():
                if when > stream._finished:
                    spans[wrote].extend(x - self.ptr for x in span)
            self.row[1:] = [f(x, default=0) for x in spans for f in (min, max)]

    def close(self):
        self.publish()
        assert not self.row[1:].any(), "memory was let go of while in use"
        del _raw[self.ptr]
        self.row[:] = 0
        os.close(self.fd)


def _race(writes, wrote, other):
    own, theirs = (("read", "write")[x] for x in (writes, wrote))
    return f"nothing has ordered this {own} after the {theirs} of another {other}"


def _runs(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _publish():
    for each in _raw.copy().values():
        each.publish()


_streams.listeners.append(_publish)


def watched():
    """The allocations in which a kernel's accesses by address are noted."""
    crossed = (reference() for reference in _crossed.copy().values())
    return [*_raw.copy().values(), *filter(None, crossed)]


def malloc(size):
    if "malloc" in os.environ.get("DISTSPMM_DOUBLE_FAILS", ""):
        raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
    os.ftruncate(fd := os.memfd_create("device"), _TABLE_BYTES + size)
    return Shareable(fd).ptr


def free(ptr):
    if any(_runs(row[0]) for row in _raw[ptr].others()):
        _streams.faults.append("memory was freed while another process had it mapped")
    _raw[ptr].close()


def ipcGetMemHandle(devPtr):
    if devPtr not in _raw:
        raise CUDARuntimeError("cudaErrorInvalidValue: not from cudaMalloc")
    fd = _raw[devPtr].fd
    return f"{os.getpid()} {fd} {os.fstat(fd).st_ino}".encode().ljust(64)


def ipcOpenMemHandle(handle, flags=1):
    pid, fd, inode = map(int, handle.split())
    fails = os.environ.get("DISTSPMM_DOUBLE_FAILS", "")
    if pid == os.getpid():
        raise CUDARuntimeError("cudaErrorDeviceUninitialized: this process made it")
    if "open" in fails:
        raise CUDARuntimeError("cudaErrorPeerAccessUnsupported")
    fd = os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR)
    assert os.fstat(fd).st_ino == inode, (
        "a handle was opened after its memory was freed"
    )
    if "garbage" in fails:  # as where an IOMMU is in the way
        size = os.fstat(fd).st_size
        os.close(fd)
        return malloc(size)
    return Shareable(fd).ptr


def ipcCloseMemHandle(devPtr):
    _raw[devPtr].close()


def memcpyAsync(dst, src, size, kind, stream):
    (stream,) = (each for each in _streams.every if each.ptr == stream)
    stream._launch("memcpy")
    for each in watched():
        low, high = each.bounds()
        for address, writes in (src, False), (dst, True):
            if low <= address < high:
                assert address + size <= high, "illegal address"
                each.access(address, address + size, writes, stream)
    ctypes.memmove(dst, src, size)


class UnownedMemory:
    def __init__(self, ptr, size, owner):
        self._allocation, self._owner = _raw[ptr], owner
        assert size <= len(self._allocation.values)


class MemoryPointer:
    def __init__(self, mem, offset):
        self._mem, self._allocation = mem, mem._allocation
        self._values = self._allocation.values[offset:]
        self.ptr = self._values.ctypes.data
