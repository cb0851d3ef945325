"""Merge a few changes into a block, for `update`. Unchanged runs are copied in bulk."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.intrinsics import copy_bytes
from dask_distspmm.kernels.cpu.numba_jit import kernel


def merged(
    block: Block,
    rows: Any,
    columns: Any,
    values: np.ndarray,
    stored: np.ndarray | None = None,
) -> tuple[Block, np.ndarray, np.ndarray, np.ndarray]:
    """Add sorted, distinct entries to a canonical block, and drop those that cancel.

    If the mask ``stored`` is given, the entries replace the block's instead, and those
    that it excludes are removed. Returns the new block and, for each given entry, its new
    value, whether it was stored before, and whether it is stored now.
    """
    room, dtype = block.nnz + len(values), block.data.dtype
    index = block.indices.dtype if room < 2**31 else np.dtype("i8")
    old = (x.astype(index, copy=False) for x in (block.indptr, block.indices))
    places = (x.astype("i8", copy=False) for x in (rows, columns))
    indptr = np.empty(len(block.indptr), index)
    new = _, indices, data = indptr, np.empty(room, index), np.empty(room, dtype)
    is_stored = np.empty(len(values), bool) if stored is None else stored.copy()
    changes = values.astype(dtype), np.empty(len(values), bool), is_stored
    _merge(*old, block.data, *places, *changes, *new, stored is None)
    block = Block.of(indptr, indices[: indptr[-1]], data[: indptr[-1]], block.shape)
    return block, *changes


@kernel(inputs=5)
def _merge(
    indptr: Any,
    indices: Any,
    data: Any,
    rows: Any,
    columns: Any,
    values: Any,
    was_stored: Any,
    is_stored: Any,
    new_indptr: Any,
    new_indices: Any,
    new_data: Any,
    adds: bool,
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
        was_stored[n] = read < indptr[row + 1] and indices[read] == columns[n]
        if adds:
            is_zero = values[n] == 0
            if was_stored[n]:
                values[n] += data[read]
            is_stored[n] = is_zero or values[n] != 0
        new_indices[written], new_data[written] = columns[n], values[n]
        read, written = read + was_stored[n], written + is_stored[n]
