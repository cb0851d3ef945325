"""Device memory that the host's other processes can map, through CUDA IPC.

Memory from a pool, and managed or asynchronous memory, may have no IPC handle. So a
`DeviceSegment` comes straight from ``cudaMalloc``. Two tiny segments of `shared_memory`
serve as its locks, since the system releases those if a reader dies:

- ``mapped`` is held by whoever maps it, since CUDA forbids freeing what another has mapped;
- ``read`` is held by whoever reads it, so that it isn't reused meanwhile.

Allocating and mapping take up to milliseconds, so both are kept for a moment after their
use. A segment ends in a *stamp* of random bytes, which every new mapping reads back. That
catches machines on which one GPU maps another's memory, but gets nonsense from it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels import memory
from dask_distspmm.kernels.cuda.arrays import device_memory, synchronize, to_device
from dask_distspmm.kernels.cuda.exchange import SIZES, Sources
from dask_distspmm.kernels.cuda.soundness import raise_if_sticky
from dask_distspmm.kernels.shared_memory import DeviceLoan, Segment

#: A handle exposes all of the page that an allocation lies in, so each has whole pages.
_PAGE = 2 << 20
#: The stamp is long enough to be read as several rows with each size of load.
_STAMP_BYTES = 96
#: The kernels' widest load, in bytes.
_ALIGNMENT = 16
#: Idle segments may fill this share of the device.
_SPARE = 1 / 16
#: How long an unused mapping is kept, in case the next product needs it too.
_KEEP_SECONDS = 2.0
#: How often `_sweep` runs.
_SWEEP_SECONDS = 0.5
_CURE = "restart the workers with DASK_DISTSPMM__SHARED_MEMORY=False"

#: This process's segments, and its mappings of other processes' segments, by handle.
_known: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
#: The live results of `shared_copy`, by the address and layout of their originals.
_copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
#: The mappings that are kept for reuse, each with the time at which it expires.
_recent: dict[Mapping, float] = {}
#: Dropped segments and mappings, each as its device and a function that releases it. The
#: function returns False if it has to be tried again later.
_dropped: deque[tuple[int, Callable[[], bool]]] = deque()
_shelf, _lock = memory.Shelf(), threading.Lock()


@contextlib.contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the runtime, the driver, the compiler or the pool
        raise_if_sticky(f"CUDA failed to {what}", _CURE)
        raise OSError(f"CUDA failed to {what}: {error}") from None


class DeviceSegment:
    """Device memory with an IPC handle. Raises `OSError` if none can be made."""

    def __init__(self, size: int) -> None:
        runtime, self.size = cupy.cuda.runtime, _rounded(size)
        self.mapped, self.read, self.stamp = (
            Segment(1),
            Segment(1),
            os.urandom(_STAMP_BYTES),
        )
        with _as_os_error(f"share {self.size} bytes outside its memory pool"):
            try:
                self.address = runtime.malloc(self.size + _STAMP_BYTES)
            except runtime.CUDARuntimeError:
                cupy.get_default_memory_pool().free_all_blocks()
                self.address = runtime.malloc(self.size + _STAMP_BYTES)
            _when_dropped(self, functools.partial(_free, self.address, self.mapped))
            self.handle = runtime.ipcGetMemHandle(self.address)
            stamp = np.frombuffer(self.stamp, "u1")
            self.array(stamp.shape, stamp.dtype, self.size).set(stamp)
            synchronize()
        _known[self.handle] = self

    def __len__(self) -> int:
        return self.size

    def reclaim(self) -> bool:
        """As `Segment.reclaim`."""
        return self.read.reclaim()

    def array(
        self, shape: tuple[int, ...], dtype: Any, offset: int = 0, owner: Any = None
    ) -> Any:
        """A view of the segment. It keeps alive the segment, or an ``owner`` of it."""
        size = self.size + _STAMP_BYTES
        whole = cupy.cuda.UnownedMemory(self.address, size, owner or self)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(whole, offset))

    def loan(self, array: Any) -> DeviceLoan:
        """Describe a C-ordered array in this segment, so that another process can map it.

        The device must have finished writing the array.
        """
        locks = (each.loan(each.bytes) for each in (self.mapped, self.read))
        where = (self.handle, self.size, self.stamp, array.data.ptr - self.address)
        return DeviceLoan(*locks, *where, array.shape, array.dtype)  # type: ignore[call-arg, arg-type]


class Mapping:
    """Another process's segment, mapped here.

    Only `Sources` and `fetched` read its ``address``.
    """

    def __init__(self, loan: DeviceLoan) -> None:
        lock = loan.mapped.open()
        with _as_os_error("map another worker's memory"):
            self.address = cupy.cuda.runtime.ipcOpenMemHandle(loan.handle)
            _when_dropped(self, functools.partial(_unmap, self.address, lock))
            if set(_read_in_every_way(self.address + loan.size)) != {loan.stamp}:
                raise OSError("it reads as nonsense here")


def _read_in_every_way(address: int) -> Iterator[bytes]:
    """Read the stamp at ``address`` with each pulling kernel, and with a plain copy."""
    for size in SIZES:
        count = _STAMP_BYTES // size
        out, half = cupy.zeros(_STAMP_BYTES, "u1"), count // 2
        sources = Sources.of([0, half], [address, address + half * size], size)
        sources.pull(to_device(np.arange(count)[::-1]), out)
        yield out.get().tobytes()
    _copy(address, out := cupy.zeros(_STAMP_BYTES, "u1"))
    yield out.get().tobytes()


def _copy(address: int, out: Any) -> None:
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream().ptr
    runtime.memcpyAsync(
        out.data.ptr, address, out.nbytes, runtime.memcpyDefault, stream
    )


def mapped(loan: DeviceLoan) -> Mapping | DeviceSegment:
    """Map a loan's segment, or return the segment itself if this process owns it.

    CUDA doesn't let a process open its own handles. Raises `OSError` if the mapping
    fails.
    """
    with _lock:
        if (found := _known.get(loan.handle)) is None:
            found = _known[loan.handle] = Mapping(loan)
        if isinstance(found, Mapping):
            _recent[found] = time.monotonic() + _KEEP_SECONDS
    return found


def fetched(loan: DeviceLoan, out: Any = None) -> Any:
    """Copy a lent array to this device, and wait for the copy.

    A device doesn't cache another's memory. So without the copy, a product would read a
    row across the link once for each nonzero that uses it.
    """
    held = (loan.read.open(), source := mapped(loan))
    out = cupy.empty(loan.shape, loan.dtype) if out is None else out
    _copy(source.address + loan.offset, out)
    synchronize()
    del held
    return out


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], spare: int = 0) -> Any:
    """As `memory.empty`. ``spare`` is ignored, since CuPy has its own pool."""
    if memory.is_to_share(math.prod(shape) * dtype.itemsize):
        with contextlib.suppress(OSError):  # then it is private, and has to be sent
            return _leased(shape, dtype)
    return cupy.empty(shape, dtype)


def _leased(shape: tuple[int, ...], dtype: np.dtype[Any], original: Any = None) -> Any:
    size = _rounded(math.prod(shape) * dtype.itemsize)
    spare = _spare_bytes(cupy.cuda.runtime.getDevice())
    lease = memory.Lease(_shelf, size, spare, DeviceSegment)
    return lease.buffer.array(shape, dtype, owner=(lease, original))


@functools.cache
def _spare_bytes(device: int) -> int:
    return int(device_memory() * _SPARE)


def shared_copy(array: Any) -> Any:
    """Copy an array into a segment, and wait for the copy.

    While the copy lives, later calls for the same array return it, so the array must not
    change. Raises `OSError` if no segment can be made.
    """
    key = (array.data.ptr, array.shape, array.strides, array.dtype)
    if (copy := _copies.get(key)) is None:
        copy = _leased(array.shape, array.dtype, array)
        copy[...] = array
        synchronize()
        _copies[key] = copy
    return copy


def shared_together(arrays: Sequence[Any]) -> list[Any]:
    """Copy arrays into one segment, and wait. Raises `OSError` if none can be made."""
    distinct = {id(array): array for array in arrays}
    sizes = (-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in distinct.values())
    *starts, total = itertools.accumulate(sizes, initial=0)
    room, copies = _leased((total,), np.dtype("u1")), {}
    for (key, x), start in zip(distinct.items(), starts, strict=True):
        copies[key] = room[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        copies[key][...] = x
    synchronize()
    return [copies[id(array)] for array in arrays]


def segment_of(array: Any) -> DeviceSegment | None:
    """The segment that holds a C-ordered array, or None."""
    address = array.data.ptr if array.flags.c_contiguous else -1
    for reference in _known.valuerefs():
        found = reference()
        if type(found) is DeviceSegment and 0 <= address - found.address < found.size:
            return found
    return None


def _rounded(size: int) -> int:
    """Round a size up, so that with the stamp it fills whole pages."""
    return -(-(size + _STAMP_BYTES) // _PAGE) * _PAGE - _STAMP_BYTES


def _free(address: int, lock: Segment) -> bool:
    if is_unmapped := lock.reclaim():
        cupy.cuda.runtime.deviceSynchronize()
        cupy.cuda.runtime.free(address)
    return is_unmapped


def _unmap(address: int, lock: Any) -> bool:
    cupy.cuda.runtime.deviceSynchronize()
    cupy.cuda.runtime.ipcCloseMemHandle(address)
    return True


def _when_dropped(owner: Any, release: Callable[[], bool]) -> None:
    """Call ``release`` after ``owner`` is collected.

    Releasing waits for the whole device, so a background thread does it.
    """
    entry = (cupy.cuda.runtime.getDevice(), release)
    weakref.finalize(owner, _dropped.append, entry).atexit = False
    _start_sweeping()


@functools.cache
def _start_sweeping() -> None:
    def sweep_for_ever() -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            _sweep()

    threading.Thread(target=sweep_for_ever, name="distspmm-ipc", daemon=True).start()


def _sweep() -> None:
    """Drop the expired mappings, and release what has been dropped."""
    with _lock:
        now = time.monotonic()
        for mapping in [each for each, until in _recent.items() if until < now]:
            del _recent[mapping], mapping
    with contextlib.suppress(IndexError, cupy.cuda.runtime.CUDARuntimeError):
        for _ in range(len(_dropped)):
            device, release = entry = _dropped.popleft()
            cupy.cuda.runtime.setDevice(device)
            if not release():
                _dropped.append(entry)
