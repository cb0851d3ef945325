"""The k largest or smallest entries in each row of a block, or of an unstored product.

An absent entry counts as a zero. Ties go to the lower column, so only the first k zeros
of a row can matter. The best entries so far are kept in a heap with the worst on top, so
one comparison rejects nearly every later value.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.numba_jit import kernel

#: A row of a product is scanned densely if it has a term for every this many columns. A
#: sparser row is cheaper to revisit by its terms.
_COLUMNS_PER_TERM = 8
#: A row of the right factor is made dense, for vector instructions, if it is this full.
_FULL = 1 / 6
#: This many sums are compared with the heap's top at once, by vector instructions.
_RUN = 64
_helper = register_jitable(error_model="numpy", forceinline=True, _nrt=False)


def top_of_rows(
    block: Block, right: Block | None, k: int, largest: bool, nan_first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The top ``k`` values of each row and their columns, best first.

    The rows are those of a canonical ``block``, or of ``block @ right`` if ``right`` is
    given.
    """
    dtype, is_product = block.data.dtype, right is not None
    right = block if right is None else right
    shape = (block.shape[0], min(k, right.shape[1]))
    values, columns = np.empty(shape, dtype), np.empty(shape, np.intp)
    if values.size:
        wide = "i8" if dtype.kind == "b" else algebra.summing_dtype(dtype, block.indptr)
        sums = np.zeros(right.shape[1] * is_product, wide)
        operands = [x for b in (block, right) for x in (b.indptr, b.indices, b.data)]
        lengths = np.diff(right.indptr) * is_product
        full = np.flatnonzero(lengths >= _FULL * right.shape[1])
        slots = np.full(len(lengths), -1, "i4")
        slots[full] = np.arange(len(full))
        dense = algebra.to_array(algebra.taken(right, 0, full))
        _top(
            *operands,
            slots,
            dense,
            sums,
            values,
            columns,
            right.shape[1],
            largest,
            nan_first,
        )
    return values, columns


@kernel(inputs=6)
def _top(
    indptr: Any,
    indices: Any,
    data: Any,
    right_indptr: Any,
    right_indices: Any,
    right_data: Any,
    slots: Any,
    dense: Any,
    sums: Any,
    values: Any,
    columns: Any,
    width: int,
    largest: bool,
    nan_first: bool,
) -> None:
    """Fill ``values`` and ``columns``.

    For a product, ``sums`` has a zero for each column. For a plain block it is empty.
    ``slots`` gives, for each row of the right factor, its copy's row in ``dense``, or -1.
    """
    right = right_indptr, right_indices, right_data, slots, dense
    for row in range(len(values)):
        heap = values[row], columns[row], largest, nan_first
        own = slice(indptr[row], indptr[row + 1])
        if len(sums):
            _offer_product(heap, indices[own], data[own], right, sums)
        else:
            _offer_row(heap, indices[own], data[own], width)
        for size in range(values.shape[1] - 1, 0, -1):  # a heap sort
            value, column = values[row, size], columns[row, size]
            values[row, size], columns[row, size] = values[row, 0], columns[row, 0]
            _replace_top(heap, size, value, column)


@_helper
def _offer_row(heap: Any, indices: Any, data: Any, width: int) -> None:
    """Offer the heap one row's entries, and its first k zeros."""
    k, zero = len(heap[0]), data.dtype.type(0)
    size = column = zeros = 0
    for p in range(len(indices) + 1):
        stored = indices[p] if p < len(indices) else width
        while column < stored and zeros < k:
            size = _offer(heap, size, zero, column)
            column, zeros = column + 1, zeros + 1
        if stored < width and (size < k or not _is_worse(data[p], heap[0][0], heap[2])):
            size = _offer(heap, size, data[p], stored)
        column = stored + 1


@_helper
def _offer_product(heap: Any, indices: Any, data: Any, right: Any, sums: Any) -> None:
    """Compute one row of the product in ``sums``, offer it to the heap, and zero ``sums``.

    Indices are cast to unsigned, or Numba would test each for being negative.
    """
    (values, _, largest, _), (indptr, columns, factors, slots, dense) = heap, right
    size = column = zeros = terms = 0
    for p in range(len(indices)):
        factor, n = sums.dtype.type(data[p]), indices[p]
        terms += indptr[n + 1] - indptr[n]
        if slots[n] >= 0 and np.isfinite(factor):  # else absent entries would give NaN
            line = dense[slots[n]]
            for j in range(len(sums)):
                sums[j] += factor * line[j]
            continue
        for q in range(np.uint64(indptr[n]), np.uint64(indptr[n + 1])):
            sums[np.uint64(columns[q])] += factor * factors[q]
    is_full, k, worst = _COLUMNS_PER_TERM * terms >= len(sums), len(values), values[0]
    while column < len(sums) and (is_full or zeros < k):
        if (
            is_full
            and size == k
            and column % _RUN == 0
            and not _any_better(sums[column : column + _RUN], worst, largest)
        ):
            column = min(column + _RUN, len(sums))
            continue
        value = values.dtype.type(sums[np.uint64(column)])
        if size < k or not (value <= worst if largest else value >= worst):
            size, worst = _offer(heap, size, value, column), values[0]
        column, zeros = column + 1, zeros + (value == 0)
    sums[:column] = 0
    for n in indices[: len(indices) if column < len(sums) else 0]:
        for q in range(np.uint64(indptr[n]), np.uint64(indptr[n + 1])):
            at = np.uint64(columns[q])
            value, sums[at] = values.dtype.type(sums[at]), 0
            if not _is_worse(value, worst, largest) and value != 0:
                size, worst = _offer(heap, size, value, columns[q]), values[0]


@_helper
def _any_better(sums: Any, worst: Any, largest: bool) -> Any:
    """Whether any sum beats ``worst`` or is NaN. It has no branch, so it vectorizes."""
    found = False
    for j in range(len(sums)):
        found |= not (sums[j] <= worst if largest else sums[j] >= worst)
    return found


@_helper
def _is_worse(a: Any, b: Any, largest: bool) -> Any:
    """False if either is NaN."""
    return a < b if largest else a > b


@_helper
def _is_behind(heap: Any, at: int, value: Any, column: int) -> Any:
    """Whether item ``at`` of the heap ranks after ``value`` in ``column``."""
    own = heap[0][at]
    if own == value or (own != own and value != value):
        return heap[1][at] > column
    if own != own or value != value:
        return (value != value) == heap[3]
    return _is_worse(own, value, heap[2])


@_helper
def _offer(heap: Any, size: Any, value: Any, column: Any) -> Any:
    """Add a value if the heap has room or the value beats its top. Returns the size."""
    values, columns, at = heap[0], heap[1], size
    if size == len(values):
        if _is_behind(heap, 0, value, column):
            _replace_top(heap, size, value, column)
        return size
    while at and not _is_behind(heap, (at - 1) // 2, value, column):
        up = (at - 1) // 2
        values[at], columns[at], at = values[up], columns[up], up
    values[at], columns[at] = value, column
    return size + 1


@_helper
def _replace_top(heap: Any, size: Any, value: Any, column: Any) -> None:
    values, columns, at = heap[0], heap[1], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_behind(
            heap, child + 1, values[child], columns[child]
        ):
            child += 1
        if not _is_behind(heap, child, value, column):
            break
        values[at], columns[at], at = values[child], columns[child], child
    values[at], columns[at] = value, column
