"""`Rows` as the GPU kernels read them: matrices of one type, at known addresses."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.rows import Rows


class Stretch(NamedTuple):
    """Evenly spaced rows of B, from row ``start`` to row ``stop``, held in ``array``.

    The row whose `Rows.position` is p has the address ``origin + p * stride``.
    """

    start: int
    stop: int
    origin: int
    stride: int
    array: Any


class Tiles:
    """The device's `cpu.directory.Directory`: the addresses of `Rows` in this process.

    The `Rows` cache it, so it must not refer back to them.
    """

    def __init__(self, rows: Rows, dtype: np.dtype[Any]) -> None:
        self.packed, self.width = rows.wanted is not None, rows.width
        self.stretches: list[Stretch] = []
        #: A number that divides the address of every row.
        self.alignment = 0
        for (start, stop), view in zip(rows.spans, rows.views, strict=True):
            if not len(view):
                continue
            array: Any = rows.layout.converted(view)
            if array.dtype != dtype:
                array = to_device(array, dtype)
            # The stride of a single row is arbitrary.
            stride = array.strides[0] if len(array) > 1 else self.width * dtype.itemsize
            origin = array.data.ptr - rows.position(start) * stride
            self.stretches.append(Stretch(start, stop, origin, stride, array))
            self.alignment = math.gcd(self.alignment, array.data.ptr, stride)

    def holding(self, start: int, stop: int) -> Stretch | None:
        """The stretch that has every row in ``range(start, stop)``, if one does."""
        s = bisect.bisect(self.stretches, start, key=lambda stretch: stretch.start) - 1
        if self.packed or s < 0 or self.stretches[s].stop < stop:
            return None
        return self.stretches[s]

    @functools.cached_property
    def table(self) -> Any:
        """The stretches' starts, stops, origins and strides, on the device."""
        fields = np.array([stretch[:4] for stretch in self.stretches], "i8")
        return to_device(fields.T)

    @functools.cached_property
    def joined(self) -> Any:
        """All of the rows in one matrix, which is a copy if there are several."""
        parts = [stretch.array.reshape(-1, self.width) for stretch in self.stretches]
        return to_device(parts[0] if len(parts) == 1 else cupy.concatenate(parts))


def tiles_in(rows: Rows, dtype: np.dtype[Any]) -> Tiles:
    """The `Tiles` of ``rows``, converted to ``dtype`` once for all blocks that use them."""
    return rows.derived(_maker(dtype))


@functools.cache
def _maker(dtype: np.dtype[Any]) -> Callable[[Rows], Tiles]:
    return functools.partial(Tiles, dtype=dtype)
