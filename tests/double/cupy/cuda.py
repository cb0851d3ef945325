"""One device and one stream. Work is done as it is launched."""

import ctypes
import time
from types import SimpleNamespace

from cupy import _cusparse as cusparse
from cupy._array import _waits

__all__ = ["cusparse"]

runtime = SimpleNamespace(
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_C_32F=4,
    CUDA_C_64F=5,
    CUDARuntimeError=RuntimeError,
    memcpyDeviceToDevice=3,
    memcpyAsync=lambda dst, src, size, kind, stream: ctypes.memmove(dst, src, size),
    memGetInfo=lambda: (1 << 34, 1 << 34),
    getDevice=lambda: 0,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda device: {"name": b"no GPU: the test double"},
)
device = SimpleNamespace(get_cusparse_handle=lambda: cusparse._HANDLE)


class Stream:
    def __init__(self):
        self.ptr = 0

    def synchronize(self):
        _waits.append("synchronize")


def get_current_stream():
    return Stream()


class Event:
    synchronize = Stream.synchronize

    def record(self):
        self._seconds = time.perf_counter()


def get_elapsed_time(start_event, end_event):
    return 1e3 * (end_event._seconds - start_event._seconds)
