"""The kernel for 1 to 8 columns, on a block that is laid out for many products.

With so few columns the arithmetic is free. What costs is the end of each row, which the
CPU mispredicts, and additions that wait for each other. So the rows of each window are
sorted by length, and those of one length, a *run*, are walked four at a time, with their
nonzeros interleaved. Rows of lengths 2 1 2 2 2 2 are stored as::

    runs    (1 nonzero, 1 row)  (2 nonzeros, 5 rows)
    order   1                   0 2 3 4           5
    entries 1a                  0a 2a 3a 4a       5a 5b
                                0b 2b 3b 4b

Nothing is padded, so an absent entry still multiplies nothing.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of
from dask_distspmm.kernels.cpu.sums import AHEAD, SEGMENT

MOST_COLUMNS = 8
#: Rows that are sorted together. Their results stay in the first levels of the cache.
WINDOW = 256
_STREAM_AHEAD, _SAMPLE = 256, 2048


class Runs(NamedTuple):
    #: For each window and after the last: its first run and its first nonzero.
    windows: np.ndarray
    #: Each run's nonzeros in a row, and its rows.
    runs: np.ndarray
    #: The rows in the order of the runs, each counted from the start of its window.
    order: np.ndarray
    #: Followed by `AHEAD` and three more zeros, for prefetching to read.
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, block: Block, dtype: np.dtype[Any]) -> Runs:
        height, index = block.shape[0], block.indices.dtype
        windows = np.empty(2 * -(-height // WINDOW) + 2, "i8")
        runs, order = np.empty(2 * height, index), np.empty(height, "u1")
        indices, values = (
            np.zeros(block.nnz + AHEAD + 3, index),
            np.empty(block.nnz, dtype),
        )
        given = (block.indptr, block.indices, block.data.astype(dtype, copy=False))
        _sorter(index, dtype)(*given, windows, runs, order, indices, values)
        return cls(windows, runs[: 2 * windows[-2]].copy(), order, indices, values)


def is_scattered(block: Block) -> bool:
    """Whether over one nonzero in 8 leaves the lines of a vector that were just read.

    If not, prefetching costs more than it saves, however long the vector is.
    """
    starts = np.linspace(0, max(block.nnz - _SAMPLE, 0), 16).astype("i8")
    lines = [len(np.unique(block.indices[p : p + _SAMPLE] >> 3)) for p in starts]
    return bool(np.mean(lines) > _SAMPLE / 8)


@functools.cache
def _sorter(index: np.dtype[Any], dtype: np.dtype[Any]) -> Any:
    def sort_rows(
        indptr: Any,
        columns: Any,
        data: Any,
        windows: Any,
        runs: Any,
        order: Any,
        indices: Any,
        values: Any,
    ) -> None:
        # A counting sort, which leaves rows longer than a segment in their order.
        places = np.empty(SEGMENT + 3, np.int64)
        r = p = 0
        for top in range(0, len(order), WINDOW):
            windows[2 * (top // WINDOW)], windows[2 * (top // WINDOW) + 1] = r, p
            bottom = min(top + WINDOW, len(order))
            places[:] = 0
            for i in range(top, bottom):
                places[min(indptr[i + 1] - indptr[i], SEGMENT + 1) + 1] += 1
            for length in range(SEGMENT + 2):
                places[length + 1] += places[length]
            for i in range(top, bottom):
                length = min(indptr[i + 1] - indptr[i], SEGMENT + 1)
                order[top + places[length]] = i - top
                places[length] += 1
            i = top
            while i < bottom:
                length = indptr[top + order[i] + 1] - indptr[top + order[i]]
                end = i + 1 if length > SEGMENT else top + places[length]
                runs[2 * r], runs[2 * r + 1] = length, end - i
                r += 1
                while i < end:
                    together = 4 if i + 4 <= end else 1
                    for q in range(together):
                        start = indptr[top + order[i + q]]
                        for n in range(length):
                            place = np.uint64(p + n * together + q)
                            indices[place] = columns[np.uint64(start + n)]
                            values[place] = data[np.uint64(start + n)]
                    i, p = i + together, p + together * length
        windows[-2], windows[-1] = r, p

    made = (np.dtype("i8"), index, np.dtype("u1"), index, dtype)
    signature = types.void(
        *map(vector_of, (index, index, dtype)),
        *(numba.from_dtype(kind)[::1] for kind in made),
    )
    variant = f"{index}_{dtype}"
    return compile_variant(numba.njit, sort_rows, signature, variant, nogil=True)


@functools.cache
def run_sums(
    index: np.dtype[Any],
    dtype: np.dtype[Any],
    width: int,
    prefetching: bool,
    accumulate: bool,
    has_halo: bool,
) -> Any:
    """A C function of `Runs`' addresses, then ``first, last, base, halo, split, out``.

    It does the windows from ``first`` to ``last``. The rest is as in `sums.row_sums`.
    """
    index_type, value_type = numba.from_dtype(index), numba.from_dtype(dtype)
    size, index_size = dtype.itemsize, index.itemsize
    lanes = min(simd.CACHE_LINE // size, 1 << width.bit_length() - 1)
    strip = simd.Strip(dtype, dtype, lanes, -(-width // lanes))
    precise, stride = strip.widened(), width * size

    def run_sums(
        windows: int,
        runs: int,
        order: int,
        indices: int,
        values: int,
        first: int,
        last: int,
        base: int,
        halo: int,
        split: int,
        out: int,
    ) -> None:
        rows = (indices, base, halo if has_halo else base, split, stride)

        def term(total: Any, p: int) -> Any:
            row = simd.row_at(index_type, rows, p)
            return simd.multiply_add(
                total, simd.read(value_type, values, p), row, width
            )

        def four_terms(a: Any, b: Any, c: Any, d: Any, p: int) -> Any:
            simd.prefetch(indices + (p + _STREAM_AHEAD) * index_size, 1)
            simd.prefetch(values + (p + _STREAM_AHEAD) * size, 1)
            if prefetching:
                for q in range(4):
                    simd.prefetch(simd.row_at(index_type, rows, p + AHEAD + q), 1)
            return term(a, p), term(b, p + 1), term(c, p + 2), term(d, p + 3)

        def segment(p: int, stop: int) -> Any:
            a = b = c = d = simd.zeros(strip)
            while p + 4 <= stop:
                a, b, c, d = four_terms(a, b, c, d, p)
                p += 4
            while p < stop:
                a = term(a, p)
                p += 1
            return simd.add(simd.add(a, b), simd.add(c, d))

        def finish(total: Any, top: int, i: int) -> None:
            target = out + (top + simd.read(types.uint8, order, i)) * stride
            if accumulate:
                total = simd.add(total, simd.load(strip, target, width))
            simd.store(total, target, width)

        for window in range(first, last):
            top = i = window * WINDOW
            p = simd.read(types.int64, windows, 2 * window + 1)
            for r in range(
                simd.read(types.int64, windows, 2 * window),
                simd.read(types.int64, windows, 2 * window + 2),
            ):
                length = np.int64(simd.read(index_type, runs, 2 * r))
                end = i + simd.read(index_type, runs, 2 * r + 1)
                if accumulate and length == 0:
                    i = end
                while i + 4 <= end:
                    # The next window's results, which the CPU wouldn't see coming.
                    for byte in range(0, 4 * stride, simd.CACHE_LINE):
                        simd.prefetch(out + (i + WINDOW) * stride + byte, 1)
                    a = b = c = d = simd.zeros(strip)
                    for _ in range(length):
                        a, b, c, d = four_terms(a, b, c, d, p)
                        p += 4
                    for total in (a, b, c, d):
                        finish(total, top, i)
                        i += 1
                while i < end:
                    long, stop = simd.zeros(precise), p + length
                    while p < stop:
                        long = simd.add(long, segment(p, min(p + SEGMENT, stop)))
                        p += SEGMENT
                    finish(simd.add(simd.zeros(strip), long), top, i)
                    i, p = i + 1, stop

    variant = f"{index}_{strip}_{width}_{prefetching:d}{accumulate:d}{has_halo:d}"
    signature = types.void(*[types.int64] * 11)
    return compile_variant(numba.cfunc, run_sums, signature, variant)
