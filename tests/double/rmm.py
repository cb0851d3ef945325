"""The buffer in which Dask's own CuPy serializer puts the bytes that it receives."""

import ctypes

import cupy
import numpy as np


class DeviceBuffer:
    def __init__(self, *, ptr, size):
        self._array = cupy.asarray(np.frombuffer(ctypes.string_at(ptr, size), "u1"))
