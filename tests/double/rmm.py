"""The buffer in which Dask's CuPy serializer, and its UCX comm, put what they receive."""

import ctypes

import cupy
import numpy as np


class DeviceBuffer:
    def __init__(self, *, ptr=0, size):
        values = ctypes.string_at(ptr, size) if ptr else bytes(size)
        self._array = cupy.asarray(np.frombuffer(values, "u1"))
        self.nbytes = size
        self.__cuda_array_interface__ = self._array.__cuda_array_interface__

    def __len__(self):
        return self.nbytes
