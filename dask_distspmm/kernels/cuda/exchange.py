"""Launch the kernels of `exchange.cu`, which pull rows from other GPUs and add rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import dask.config
import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.launch import THREADS, kernel, launch
from dask_distspmm.kernels.cuda.soundness import is_sound

#: The bytes that a thread can move at a time.
SIZES = (4, 8, 16)
#: About half of an H100's threads: meant to fill NVLink, and leave room for a product.
_PULLING_THREADS = 1024 * THREADS
#: Bounds the grid. Each thread loops if there are more vectors than threads.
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
        """Device ``i`` holds the rows from ``firsts[i]`` on, at ``addresses[i]``.

        Each address must be a multiple of 16.
        """
        origins = np.array(addresses, "i8") - np.array(firsts, "i8") * row_bytes
        return cls(to_device(np.array([firsts, origins], "i8")), row_bytes)

    def pull(self, rows: Any, out: Any) -> None:
        """Copy ``rows``, given as `row_numbers`, to the same rows of ``out``."""
        size = math.gcd(16, self.row_bytes, out.data.ptr)
        count, vectors = len(rows), self.row_bytes // size
        function = kernel("exchange.cu", "pull_rows", macros(_WORD, size))
        threads, table = min(count * vectors, _PULLING_THREADS), self.table
        launch(function, threads, 1, rows, count, vectors, out, table, table.shape[1])


@functools.cache
def macros(real: np.dtype[Any], size: int) -> tuple[str, ...]:
    name = "float" if real == _WORD else "double"
    return f"-DREAL={name}", "-DPARTS=1", f"-DLANE={size // real.itemsize}"


class Targets(NamedTuple):
    """The arguments of `add_rows` in `exchange.cu`."""

    rows: Any
    starts: Any = None
    places: Any = None

    @classmethod
    def of(cls, terms: Sequence[tuple[slice, np.ndarray]]) -> Targets:
        """Group the pairs that `Terms` takes by the row that they are added to."""
        every = np.concatenate([rows for _, rows in terms])
        places = np.concatenate([np.arange(x.start, x.stop) for x, _ in terms])
        rows, counts = np.unique(every, return_counts=True)
        arrays = (
            rows,
            np.append(0, counts.cumsum()),
            places[every.argsort(stable=True)],
        )
        return cls(*(to_device(each, np.dtype("i8")) for each in arrays))


def add_rows(out: Any, targets: Targets, values: Any) -> bool:
    """Add rows with our kernel. Returns False, having done nothing, if it can't be used."""
    is_plain = out.flags.c_contiguous and values.flags.c_contiguous
    if not (is_plain and out.dtype == values.dtype and out.dtype.char in "fdFD"):
        return False
    if dask.config.get("distspmm.gpu-kernel", "") == "cupy":
        return False
    size = math.gcd(16, out.nbytes // len(out), out.data.ptr, values.data.ptr)
    variant = (np.dtype(out.dtype.char.lower()), size)
    if works := is_sound("add_rows", variant, _check_adding):
        _add(out, targets, values, *variant)
    return works


def _add(out: Any, targets: Targets, values: Any, real: Any, size: int) -> None:
    function = kernel("exchange.cu", "add_rows", macros(real, size))
    count, vectors = len(targets.rows), out.nbytes // len(out) // size
    threads = min(count * vectors, _ADDING_THREADS)
    launch(function, threads, 1, *targets, count, vectors, out, values)


def _check_adding(variant: tuple[np.dtype[Any], int]) -> None:
    real, size = variant
    expected = np.arange(600 * size // real.itemsize, dtype=real).reshape(200, -1)
    out, values = cupy.array(expected), expected.copy()
    terms = [(slice(0, 67), np.arange(1, 200, 3)), (slice(90, 190), np.arange(100))]
    for targets in Targets(to_device(terms[0][1], np.dtype("i8"))), Targets.of(terms):
        _add(out, targets, to_device(values), real, size)
    for place, rows in terms[0], *terms:
        expected[rows] += values[place]
    if not np.array_equal(out.get(), expected):
        raise ArithmeticError("its result differs from NumPy's")
