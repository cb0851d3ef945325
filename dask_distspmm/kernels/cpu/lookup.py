"""Find rows of B where they lie, so that tiles and messages need no joining.

A few thousand nonzeros at a time, column numbers become addresses in a buffer that
stays in cache, and `sums` runs on that. Nonzeros whose rows are not at hand are dropped
from the buffer. That is how one block is multiplied first by local rows and then by
received ones, without being split or renumbered.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of
from dask_distspmm.kernels.cpu.memory import empty
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet

BATCH = 4096
#: Up to this many stretches, a vectorized sweep for each beats one lookup per nonzero.
_SWEEPS = 6
_SLOTS = 4096
#: A load that straddles two cache lines takes a quarter longer.
_USES_PER_COPY, _MOST_COPIED_BYTES = 128, 16 << 20


class Stretch(NamedTuple):
    """Rows of B, of which that at `Rows.position` p is at ``origin + p * stride``."""

    start: int
    stop: int
    origin: int
    stride: int


class Directory:
    """The addresses of `Rows`, valid in this process only."""

    def __init__(self, rows: Rows, aligned: bool = False) -> None:
        self.total = rows.total
        #: What the addresses point into, kept alive.
        self.arrays = [rows.layout.converted(view) for view in rows.views]
        if aligned:
            self.arrays = list(map(_on_cache_lines, self.arrays))
        self.stretches: list[Stretch] = []
        for (start, stop), array in zip(rows.spans, self.arrays, strict=True):
            if not len(array):
                continue
            stride = array.strides[0]
            origin = array.ctypes.data - rows.position(start) * stride
            # Tiles cut from one array in memory are still that array.
            if self.stretches and self.stretches[-1][1:] == (start, origin, stride):
                start = self.stretches.pop().start
            self.stretches.append(Stretch(start, stop, origin, stride))

    def strided(self, start: int, stop: int) -> tuple[int, int] | None:
        """Row ``start``'s address and the stride, if one stretch reaches ``stop``."""
        s = bisect.bisect(self.stretches, start, key=lambda stretch: stretch.start) - 1
        if s < 0 or (stretch := self.stretches[s]).stop < stop:
            return None
        return stretch.origin + start * stretch.stride, stretch.stride

    @functools.cached_property
    def tables(self) -> tuple[Any, ...]:
        """The stretches' four fields as arrays, then ``slots`` and ``shift``.

        The first stretch to try for row ``j`` is ``slots[j >> shift]``. A last, empty
        stretch lies beyond every row and ends that search.
        """
        beyond = Stretch(self.total, self.total, 0, 0)
        fields = np.array([*self.stretches, beyond], "i8").T.copy()
        shift = (self.total // _SLOTS).bit_length()
        slots = fields[1].searchsorted(np.arange(0, self.total, 1 << shift), "right")
        return (*fields, slots, shift)


def _on_cache_lines(array: np.ndarray) -> np.ndarray:
    if not (array.ctypes.data | array.strides[0]) % simd.CACHE_LINE:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


_aligned_directory = functools.partial(Directory, aligned=True)


def directory_for(rows: Rows, nnz: int) -> Directory:
    """Of copies that start on cache lines, if the rows are few and much used."""
    row_bytes = rows.width * rows.layout.dtype.itemsize
    count = sum(map(len, rows.views))
    pays = (
        row_bytes % simd.CACHE_LINE == 0
        and count * row_bytes <= _MOST_COPIED_BYTES
        and nnz >= _USES_PER_COPY * count
    )
    return rows.derived(_aligned_directory if pays else Directory)


def looking_up(
    block: Block,
    values: np.ndarray,
    offset: int,
    rows: Rows,
    directory: Directory,
    kernel: Any,
    out: np.ndarray,
    accumulate: bool,
) -> Callable[[int, int], int]:
    """What runs ``kernel`` on a range of a block's rows, and counts the nonzeros used."""
    loop = _looked_up_sums(block.indices.dtype, values.dtype)
    wanted = rows.wanted or RowSet(np.empty(0, "u8"))

    def looked_up(first: int, last: int) -> int:
        arrays = (block.indptr[first : last + 1], block.indices, values)
        where = (offset, *directory.tables, wanted.words, wanted.before)
        target = (out[first:].ctypes.data, rows.width, out.itemsize)
        return int(loop(*arrays, *where, kernel.address, *target, accumulate))

    return looked_up


@functools.cache
def _looked_up_sums(index: np.dtype[Any], dtype: np.dtype[Any]) -> Any:
    """The loop that feeds a `sums.row_sums` of int64 indices, given by its address.

    It returns how many nonzeros found their row.
    """
    value_type = numba.from_dtype(dtype)

    # Subscripts are cast to unsigned to spare them Numba's test for a negative index.
    def looked_up_sums(
        indptr: Any,
        indices: Any,
        values: Any,
        offset: int,
        starts: Any,
        stops: Any,
        origins: Any,
        strides: Any,
        slots: Any,
        shift: int,
        words: Any,
        before: Any,
        row_sums: int,
        out: int,
        width: int,
        size: int,
        accumulate: bool,
    ) -> int:
        packed = len(words) > 0

        # np.searchsorted(side="right"), which would take a second longer to compile.
        def at_most(ascending: Any, value: Any) -> int:
            left, right = 0, len(ascending)
            while left < right:
                middle = (left + right) >> 1
                if ascending[middle] <= value:
                    left = middle + 1
                else:
                    right = middle
            return left

        # A row that wasn't packed gets position -1.
        def rank(columns: Any, positions: Any) -> None:
            for q in range(len(columns)):
                j = np.uint64(columns[q] + offset)
                word, bit = j >> np.uint64(6), np.uint64(1) << (j & np.uint64(63))
                below = words[word] & (bit - np.uint64(1))
                position = np.int64(before[word] + simd.count_bits(below))
                positions[q] = position | -np.int64((words[word] & bit) == 0)

        def sweep(columns: Any, positions: Any, found: Any, s: int) -> None:
            start, stop, origin, stride = starts[s], stops[s], origins[s], strides[s]
            for q in range(len(columns)):
                j = columns[q] + offset
                position = positions[q] if packed else j
                address = origin + position * stride
                found[q] |= address * ((start <= j) & (j < stop) & (position >= 0))

        def look_up(columns: Any, positions: Any, found: Any) -> None:
            for q in range(len(columns)):
                j = columns[q] + offset
                s = np.uint64(slots[np.uint64(j >> shift)])
                while j >= stops[s]:
                    s += np.uint64(1)
                position = positions[q] if packed else j
                address = origins[s] + position * strides[s]
                found[q] = address * ((j >= starts[s]) & (position >= 0))

        def drop_absent(found: Any, weights: Any, kept: Any, counts: Any) -> None:
            n = np.uint64(0)
            for q in range(len(found)):
                address = found[q]
                found[n], kept[n] = address, weights[q]
                n += np.uint64(address != 0)
                counts[np.uint64(q + 1)] = n

        longest = BATCH
        for i in range(len(indptr) - 1):
            longest = max(longest, indptr[i + 1] - indptr[i])
        addresses, positions = np.empty(longest, np.int64), np.empty(longest, np.int64)
        kept, counts = np.empty(longest, value_type), np.zeros(longest + 1, np.int64)
        pointers = np.empty(BATCH + 1, np.int64)

        last = used = 0
        while last < len(indptr) - 1:
            first, start = last, np.int64(indptr[last])
            window = indptr[first + 1 : first + 1 + BATCH]
            last += max(1, at_most(window, start + BATCH))
            columns, weights = (
                indices[start : indptr[last]],
                values[start : indptr[last]],
            )
            found = addresses[: len(columns)]

            low, high = stops[-1], -1
            for q in range(len(columns)):
                low, high = min(low, columns[q]), max(high, columns[q])
            s0 = at_most(stops, low + offset)
            s1 = at_most(starts, high + offset)
            if s0 >= s1 and accumulate:
                continue
            if packed:
                rank(columns, positions)
            if s1 - s0 <= _SWEEPS:
                found[:] = 0
                for s in range(s0, s1):
                    sweep(columns, positions, found, s)
            else:
                look_up(columns, positions, found)

            bounds = indptr[first : last + 1]
            for r in range(len(bounds)):
                pointers[r] = bounds[r] - start
            absent = 0
            for q in range(len(found)):
                absent += found[q] == 0
            used += len(found) - absent
            numbers = (last - first, 0, 1, out + first * width * size, width, 0, 0)
            if absent:
                drop_absent(found, weights, kept, counts)
                for r in range(len(bounds)):
                    pointers[r] = counts[np.uint64(pointers[r])]
                simd.call(row_sums, (pointers, found, kept), numbers)
            else:
                simd.call(row_sums, (pointers, found, weights), numbers)
        return used

    integers, integer = vector_of("i8"), types.int64
    signature = integer(
        *(vector_of(index), vector_of(index), vector_of(dtype), integer),
        *(integers, integers, integers, integers, integers, integer),
        *(vector_of("u8"), integers, integer, integer, integer, integer, types.boolean),
    )
    variant = f"{index}_{dtype}"
    return compile_variant(numba.njit, looked_up_sums, signature, variant, nogil=True)
