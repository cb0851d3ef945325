"""The inner loop: each row of C as a weighted sum of rows of B.

A row of C stays in registers while its nonzeros are walked, so C is written once and
B is only read. The loop is compiled for each strip shape (see `vectors`) and takes
plain addresses: the row of B for index ``j`` lies at ``base + j * stride``, or where
there is a halo, from ``j = split`` on, at ``halo + j * stride``.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant, target_features

#: Nonzeros between prefetching a row of B and using it.
AHEAD = 32
#: A vector's product is bound by reading A itself, so that is prefetched too.
_STREAM_AHEAD = 512
#: Longer rows are summed in segments of this many nonzeros, and the segments in double
#: precision, so that rounding error does not grow with the length of a row.
SEGMENT = 128
#: Prefetching costs more than it saves while B fits in cache. A vector's rows are so
#: cheap that even the last level's latency shows.
_CACHED_BYTES, _CACHED_VECTOR_BYTES = 4 << 20, 2 << 20
_CACHED_RESULT_BYTES = 8 << 20

_SIGNATURE = types.void(*[types.int64] * 10)


@functools.cache
def _vectors_per_strip() -> int:
    # Leave half of the registers free: AVX-512 has 2048 bytes of them, AVX2 and NEON 512.
    return 8 if "+avx512f" in target_features() else 4


def row_sums(
    index: np.dtype[Any],
    source: np.dtype[Any],
    out: np.ndarray,
    stride: int,
    b_bytes: int,
    accumulate: bool,
    has_halo: bool = False,
    reduce: str = "sum",
) -> Any:
    """The C function that sums rows of ``source`` numbers into rows of ``out``.

    Its arguments are ``indptr, indices, values, n_rows, base, stride, out, width, halo,
    split``, with arrays given by address. ``b_bytes`` is the size of all the rows.
    """
    dtype, width = out.dtype, out[0].size
    lanes = min(simd.CACHE_LINE // dtype.itemsize, 1 << width.bit_length() - 1)
    vectors = -(-width // lanes)
    strips = -(-vectors // _vectors_per_strip())
    strip = simd.Strip(source, dtype, lanes, -(-vectors // strips), reduce)
    # A constant stride folds into the load's addressing, which only a vector notices.
    fixed_stride = stride if width == 1 and stride in (1, source.itemsize) else 0
    # Streaming saves reading memory that is about to be overwritten, by whole lines.
    streaming = (
        not accumulate
        and out.nbytes > _CACHED_RESULT_BYTES
        and lanes * dtype.itemsize == simd.CACHE_LINE
        and width == strips * strip.count * lanes
        and out.ctypes.data % simd.CACHE_LINE == 0
    )
    how = (outgrows_cache(b_bytes, width), accumulate, streaming, has_halo)
    return _compile(index, strip, strips > 1, fixed_stride, *how)


def outgrows_cache(b_bytes: int, width: int) -> bool:
    return b_bytes > (_CACHED_VECTOR_BYTES if width == 1 else _CACHED_BYTES)


@functools.cache
def _compile(
    index: np.dtype[Any],
    strip: simd.Strip,
    wide: bool,
    fixed_stride: int,
    prefetching: bool,
    accumulate: bool,
    streaming: bool,
    has_halo: bool,
) -> Any:
    index_type, value_type = numba.from_dtype(index), numba.from_dtype(strip.dtype)
    precise = strip.widened()
    source_size, size = strip.source.itemsize, strip.dtype.itemsize
    index_size = index.itemsize
    lanes, most = strip.lanes, strip.lanes * strip.count
    lines = -(-most * source_size // simd.CACHE_LINE)
    single = most == 1
    fours = single and strip.reduce == "sum"
    # Whole rows go to the second level, which allows more misses in flight.
    level = 1 if single else 2

    def row_sums(
        indptr: int,
        indices: int,
        values: int,
        n_rows: int,
        base: int,
        any_stride: int,
        out: int,
        any_width: int,
        halo: int,
        split: int,
    ) -> None:
        width = 1 if single else any_width
        stride = fixed_stride if fixed_stride else any_stride
        rows = (indices, base, halo if has_halo else base, split, stride)
        last = simd.read(index_type, indptr, n_rows) - 1
        strips = (width + most - 1) // most if wide else 1
        narrowest, wider = width // strips, width % strips

        def look_ahead(p: int, origin: int, columns: int) -> None:
            row = simd.row_at(index_type, rows, min(p + AHEAD, last)) + origin
            for line in range(lines):
                simd.prefetch(row + line * simd.CACHE_LINE, level)
            if lanes > 1:  # rows seldom start on a line
                simd.prefetch(row + columns * source_size - 1, level)

        def term(total: Any, p: int, origin: int, columns: int) -> Any:
            row = simd.row_at(index_type, rows, p) + origin
            value = simd.read(value_type, values, p)
            return simd.multiply_add(total, value, row, columns)

        def alone(p: int, origin: int) -> Any:
            return term(simd.zeros(strip), p, origin, 1)

        def by_fours(p: int, stop: int, origin: int) -> Any:
            # For a vector, the costs are additions that wait for each other and the
            # mispredicted end of each row. A last group that always has three terms,
            # some of them discarded, ends most short rows at the same point.
            total = simd.zeros(strip)
            while p < stop:
                simd.prefetch(indices + (p + _STREAM_AHEAD) * index_size, 1)
                simd.prefetch(values + (p + _STREAM_AHEAD) * size, 1)
                if prefetching:
                    for q in range(4):
                        look_ahead(p + q, origin, 1)
                a = alone(p, origin)
                if p + 4 <= stop:
                    b = alone(p + 1, origin)
                    c = alone(p + 2, origin)
                    d = alone(p + 3, origin)
                    total = simd.add(total, simd.add(simd.add(a, b), simd.add(c, d)))
                    p += 4
                else:
                    b = simd.only_if(p + 1 < stop, alone(min(p + 1, stop - 1), origin))
                    c = simd.only_if(p + 2 < stop, alone(stop - 1, origin))
                    total = simd.add(total, simd.add(simd.add(a, b), c))
                    break
            return total

        def segment(p: Any, stop: Any, origin: int, columns: int) -> Any:
            total = simd.zeros(strip)
            while p < stop:
                if prefetching:
                    look_ahead(p, origin, columns)
                total = term(total, p, origin, columns)
                p += 1
            return total

        stop: Any = np.int64(simd.read(index_type, indptr, 0))
        for i in range(n_rows):
            start, stop = stop, np.int64(simd.read(index_type, indptr, i + 1))
            if accumulate and start == stop:
                continue
            column = 0
            for s in range(strips):
                columns = narrowest + (s < wider)
                origin = column * source_size
                target = out + (i * width + column) * size
                # `fours` is tested here, not in `segment`, to be pruned before inlining.
                if stop - start <= SEGMENT:
                    if fours:
                        total = by_fours(start, stop, origin)
                    else:
                        total = segment(start, stop, origin, columns)
                else:
                    long = simd.zeros(precise)
                    for p in range(start, stop, SEGMENT):
                        end = min(p + SEGMENT, stop)
                        if fours:
                            part = by_fours(p, end, origin)
                        else:
                            part = segment(p, end, origin, columns)
                        long = simd.add(long, part)
                    total = simd.add(simd.zeros(strip), long)
                if accumulate:
                    total = simd.add(total, simd.load(strip, target, columns))
                if streaming:
                    simd.stream(total, target, columns)
                else:
                    simd.store(total, target, columns)
                column += columns
        if streaming:
            simd.fence()

    flags = f"{wide:d}{prefetching:d}{accumulate:d}{streaming:d}{has_halo:d}"
    variant = f"{index}_{strip}_{fixed_stride}_{flags}"
    return compile_variant(numba.cfunc, row_sums, _SIGNATURE, variant)
