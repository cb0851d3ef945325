"""Prefetch and memcpy for Numba's functions, which have no other way to ask for them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, register_jitable

from dask_distspmm.kernels.cpu.codegen import Code, Word


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, level: Any) -> Any:
    """See `Code.prefetch`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = Code(builder)
        code.prefetch(Word(code, args[0]), level.literal_value)

    return types.void(types.int64, level), generate


@register_jitable(_nrt=False)
def prefetch_item(array: Any, index: int) -> None:
    """Prefetch ``array[index]`` into the first cache. The index may be out of range."""
    prefetch(np.int64(array.ctypes.data) + index * array.itemsize, 1)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = Code(builder)
        code.copy(*(Word(code, x) for x in args))

    return types.void(types.int64, types.int64, types.int64), generate
