"""A few changes to a block. What lies between two of them is copied at once."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.intrinsics import copy_bytes
from dask_distspmm.kernels.cpu.variants import compile_variant, vector_of


def merged(block: Block, rows: Any, columns: Any, values: np.ndarray) -> Block:
    """A canonical block plus some entries, sorted and distinct, without zero sums."""
    room, dtype = block.nnz + len(values), block.data.dtype
    index = block.indices.dtype if room < 2**31 else np.dtype("i8")
    old = (x.astype(index, copy=False) for x in (block.indptr, block.indices))
    changes = (x.astype("i8", copy=False) for x in (rows, columns))
    indptr = np.empty(len(block.indptr), index)
    new = _, indices, data = indptr, np.empty(room, index), np.empty(room, dtype)
    _compiled(index, dtype)(*old, block.data, *changes, values.astype(dtype), *new)
    return Block.of(indptr, indices[: indptr[-1]], data[: indptr[-1]], block.shape)


@functools.cache
def _compiled(index: np.dtype[Any], dtype: np.dtype[Any]) -> Any:
    wide = np.dtype("i8")
    given = (vector_of(x) for x in (index, index, dtype, wide, wide, dtype))
    made = (numba.from_dtype(x)[::1] for x in (index, index, dtype))
    signature = numba.void(*given, *made)
    return compile_variant(numba.njit, _merge, signature, f"{index}{dtype}", nogil=True)


def _merge(
    indptr: Any,
    indices: Any,
    data: Any,
    rows: Any,
    columns: Any,
    values: Any,
    new_indptr: Any,
    new_indices: Any,
    new_data: Any,
) -> None:
    def copy(target: Any, to: int, source: Any, start: int, stop: int) -> None:
        size = source.itemsize
        at, origin = np.int64(target.ctypes.data), np.int64(source.ctypes.data)
        copy_bytes(at + to * size, origin + start * size, (stop - start) * size)

    read = written = pointed = 0
    for n in range(len(rows) + 1):
        is_last = n == len(rows)
        row = len(indptr) - 1 if is_last else rows[n]
        for r in range(pointed, row + 1):
            new_indptr[r] = indptr[r] + (written - read)
        pointed = row + 1
        place: Any = max(np.int64(indptr[row]), read)
        end = place if is_last else np.int64(indptr[row + 1])
        while place < end:
            middle = (place + end) >> 1
            if indices[middle] < columns[n]:
                place = middle + 1
            else:
                end = middle
        copy(new_indices, written, indices, read, place)
        copy(new_data, written, data, read, place)
        read, written = place, written + place - read
        if is_last:
            return
        new_indices[written], new_data[written] = columns[n], values[n]
        if read < indptr[row + 1] and indices[read] == columns[n]:
            new_data[written] += data[read]
            read += 1
        written += new_data[written] != 0
