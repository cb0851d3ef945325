"""Find the address in this process's memory of each row of B that a `Rows` holds."""

from __future__ import annotations

import bisect
import functools
from typing import NamedTuple

import numpy as np

from dask_distspmm.kernels.memory import address, empty
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.kernels.rows import Rows

#: The most entries in the table that maps a row to its stretch. It stays in the cache.
_SLOTS = 4096
#: An unaligned row costs one more cache line each time that it is read. Copying a line to
#: align it costs about as much as this many reads.
_USES_PER_LINE = 12
#: Bounds the memory of the aligned copies, which Dask doesn't count.
_MOST_COPIED_BYTES = 16 << 20


class Stretch(NamedTuple):
    """Evenly spaced rows of B, from row ``start`` to row ``stop``.

    The row whose `Rows.position` is p has the address ``origin + p * stride``.
    """

    start: int
    stop: int
    origin: int
    stride: int


class Directory:
    """The addresses of `Rows`, valid in this process only."""

    def __init__(self, rows: Rows, aligned: bool = False) -> None:
        self.total, self.is_packed = rows.total, rows.wanted is not None
        #: The arrays that the addresses point into, which must stay alive.
        self.arrays = [rows.layout.converted(view) for view in rows.views]
        if aligned:
            self.arrays = list(map(_on_cache_lines, self.arrays))
        self.nbytes = rows.converted_bytes
        self.stretches: list[Stretch] = []
        for (start, stop), array in zip(rows.spans, self.arrays, strict=True):
            if not len(array):
                continue
            stride = array.strides[0]
            origin = address(array) - rows.position(start) * stride
            # Adjacent tiles that were cut from one array make one stretch.
            if self.stretches and self.stretches[-1][1:] == (start, origin, stride):
                start = self.stretches.pop().start
            self.stretches.append(Stretch(start, stop, origin, stride))

    def strided(self, start: int, stop: int) -> tuple[int, int] | None:
        """The address of row ``start`` and the stride, or None.

        It is None unless one stretch holds every row in ``range(start, stop)``.
        """
        s = bisect.bisect(self.stretches, start, key=lambda stretch: stretch.start) - 1
        if self.is_packed or s < 0 or (stretch := self.stretches[s]).stop < stop:
            return None
        return stretch.origin + start * stretch.stride, stretch.stride

    @functools.cached_property
    def tables(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The tables that `lookup` searches: ``fields``, ``slots`` and ``shift``.

        ``fields`` has one row for each field of `Stretch`. The first stretch to try for
        row ``j`` is ``slots[j >> shift]``. A last, empty stretch lies beyond every row
        and ends that search.
        """
        beyond = Stretch(self.total, self.total, 0, 0)
        fields = np.array([*self.stretches, beyond], "i8").T.copy()
        shift = (self.total // _SLOTS).bit_length()
        slots = fields[1].searchsorted(np.arange(0, self.total, 1 << shift), "right")
        return fields, slots.astype("i8", copy=False), shift


def _on_cache_lines(array: np.ndarray) -> np.ndarray:
    if not (address(array) | array.strides[0]) % CACHE_LINE:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


_aligned_directory = functools.partial(Directory, aligned=True)


def directory_for(rows: Rows, nnz: int) -> Directory:
    """The `Directory` of ``rows``, or of aligned copies if they are few and much used."""
    row_bytes = rows.width * rows.layout.dtype.itemsize
    size = rows.converted_bytes
    pays = (
        row_bytes % CACHE_LINE == 0
        and size <= _MOST_COPIED_BYTES
        and nnz >= _USES_PER_LINE * size // CACHE_LINE
    )
    return rows.derived(_aligned_directory if pays else Directory)
