"""Launch the kernels of `exchange.cu`, each in one call of the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.launch import THREADS, kernel, launch
from dask_distspmm.kernels.cuda.soundness import is_sound

#: The bytes that a thread can move at a time.
SIZES = (4, 8, 16)
#: About half of an H100's. That many loads fill NVLink, and leave room for a product.
_PULLING_THREADS = 1024 * THREADS
_ADDING_THREADS = 1 << 24
_WORD = np.dtype("f4")


class Sources(NamedTuple):
    """Where the rows of a node's buffer lie, on this device and on others."""

    table: Any
    row_bytes: int

    @classmethod
    def of(
        cls, firsts: Sequence[int], addresses: Sequence[int], row_bytes: int
    ) -> Sources:
        """Each device has the rows from its first, at an address that 16 divides."""
        origins = np.array(addresses, "i8") - np.array(firsts, "i8") * row_bytes
        return cls(to_device(np.array([firsts, origins], "i8")), row_bytes)

    def pull(self, rows: Any, out: Any) -> None:
        """Copy these `row_numbers` to the same rows of ``out``."""
        size = math.gcd(16, self.row_bytes, out.data.ptr)
        count, vectors = len(rows), self.row_bytes // size
        function = kernel("exchange.cu", "pull_rows", macros(_WORD, size))
        threads, table = min(count * vectors, _PULLING_THREADS), self.table
        launch(function, threads, 1, rows, count, vectors, out, table, table.shape[1])


@functools.cache
def macros(real: np.dtype[Any], size: int) -> tuple[str, ...]:
    name = "float" if real == _WORD else "double"
    return f"-DREAL={name}", "-DPARTS=1", f"-DLANE={size // real.itemsize}"


def add_rows(out: Any, rows: Any, values: Any) -> bool:
    """False, with nothing done, if the kernel can't do it."""
    is_plain = out.flags.c_contiguous and values.flags.c_contiguous
    if not (is_plain and out.dtype == values.dtype and out.dtype.char in "fdFD"):
        return False
    size = math.gcd(16, values.nbytes // len(rows), out.data.ptr, values.data.ptr)
    variant = (np.dtype(out.dtype.char.lower()), size)
    if works := is_sound("add_rows", variant, _check_adding):
        _add(out, rows, values, *variant)
    return works


def _add(out: Any, rows: Any, values: Any, real: np.dtype[Any], size: int) -> None:
    function = kernel("exchange.cu", "add_rows", macros(real, size))
    count, total = len(rows), values.nbytes // size
    launch(
        function,
        min(total, _ADDING_THREADS),
        1,
        rows,
        count,
        total // count,
        out,
        values,
    )


def _check_adding(variant: tuple[np.dtype[Any], int]) -> None:
    real, size = variant
    rows, width = np.arange(1, 200, 3), 3 * size // real.itemsize
    expected = np.arange(200 * width, dtype=real).reshape(200, width)
    out, values = cupy.array(expected), expected[: len(rows)].copy()
    _add(out, to_device(rows), to_device(values), real, size)
    expected[rows] += values
    if not np.array_equal(out.get(), expected):
        raise ArithmeticError("its result differs from NumPy's")
