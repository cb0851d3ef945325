"""Where in this process's memory the rows of B lie."""

from __future__ import annotations

import bisect
import functools
from typing import NamedTuple

import numpy as np

from dask_distspmm.kernels.memory import address, empty
from dask_distspmm.kernels.processor import CACHE_LINE
from dask_distspmm.kernels.rows import Rows

_SLOTS = 4096
#: A row that starts inside a cache line takes one line more. Copying a line costs about
#: as much as reading so many.
_USES_PER_LINE, _MOST_COPIED_BYTES = 12, 16 << 20


class Stretch(NamedTuple):
    """Rows of B, of which that at `Rows.position` p is at ``origin + p * stride``."""

    start: int
    stop: int
    origin: int
    stride: int


class Directory:
    """The addresses of `Rows`, valid in this process only."""

    def __init__(self, rows: Rows, aligned: bool = False) -> None:
        self.total, self.is_packed = rows.total, rows.wanted is not None
        #: What the addresses point into, kept alive.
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
            # Tiles cut from one array in memory are still that array.
            if self.stretches and self.stretches[-1][1:] == (start, origin, stride):
                start = self.stretches.pop().start
            self.stretches.append(Stretch(start, stop, origin, stride))

    def strided(self, start: int, stop: int) -> tuple[int, int] | None:
        """Row ``start``'s address and the stride, if one stretch reaches ``stop``."""
        s = bisect.bisect(self.stretches, start, key=lambda stretch: stretch.start) - 1
        if self.is_packed or s < 0 or (stretch := self.stretches[s]).stop < stop:
            return None
        return stretch.origin + start * stretch.stride, stretch.stride

    @functools.cached_property
    def tables(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The stretches' four fields, each a row, then ``slots`` and ``shift``.

        The first stretch to try for row ``j`` is ``slots[j >> shift]``. A last, empty
        stretch lies beyond every row and ends that search.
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
    """Of copies that start on cache lines, if the rows are few and much used."""
    row_bytes = rows.width * rows.layout.dtype.itemsize
    size = rows.converted_bytes
    pays = (
        row_bytes % CACHE_LINE == 0
        and size <= _MOST_COPIED_BYTES
        and nnz >= _USES_PER_LINE * size // CACHE_LINE
    )
    return rows.derived(_aligned_directory if pays else Directory)
