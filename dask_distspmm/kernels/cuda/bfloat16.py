"""Convert between float32 and bfloat16, its upper 16 bits, which are held as uint16."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.cuda.ipc import empty
from dask_distspmm.kernels.cuda.launch import kernel, launch


def narrow(values: Any, spare: int = 0) -> Any:
    halves = empty(values.shape, np.dtype("u2"))
    rounder = kernel("bfloat16.cu", "round_to_halves")
    launch(rounder, values.size, 1, cupy.ascontiguousarray(values), halves, values.size)
    return halves


def widen(halves: Any, spare: int = 0) -> Any:
    bits = halves.astype("u4", order="C")
    bits <<= 16
    return bits.view("f4")
