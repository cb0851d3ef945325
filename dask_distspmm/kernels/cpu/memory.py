"""Allocation of results and messages."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.vectors import CACHE_LINE


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Like `numpy.empty`, but starting on a cache line, so that no store spans two."""
    count = math.prod(shape)
    room = np.empty(count + CACHE_LINE // dtype.itemsize, dtype)
    skip = -room.ctypes.data % CACHE_LINE // dtype.itemsize
    return room[skip : skip + count].reshape(shape)
