"""One device."""

import types

from cupy import _cusparse as cusparse
from cupy import _memory, _streams
from cupy._memory import MemoryPointer, UnownedMemory
from cupy._streams import Event, Stream, get_current_stream, get_elapsed_time

__all__ = [
    "Event",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "cusparse",
    "get_current_stream",
    "get_elapsed_time",
]

runtime = types.SimpleNamespace(
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_C_32F=4,
    CUDA_C_64F=5,
    CUDARuntimeError=_streams.CUDARuntimeError,
    memcpyDeviceToDevice=3,
    memcpyDefault=4,
    memcpyAsync=_memory.memcpyAsync,
    malloc=_memory.malloc,
    free=_memory.free,
    ipcGetMemHandle=_memory.ipcGetMemHandle,
    ipcOpenMemHandle=_memory.ipcOpenMemHandle,
    ipcCloseMemHandle=_memory.ipcCloseMemHandle,
    deviceSynchronize=_streams.wait_for_all,
    deviceGetPCIBusId=lambda device: "0000:FF:00.0",
    memGetInfo=lambda: (1 << 34, 1 << 34),
    getDevice=lambda: 0,
    setDevice=lambda device: None,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda device: {"name": b"no GPU: the test double"},
)
device = types.SimpleNamespace(get_cusparse_handle=lambda: cusparse._HANDLE)
