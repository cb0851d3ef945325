"""The inner loop of `sddmm`: each nonzero times the inner product of two dense rows.

It takes the arguments of `sums`, so `lookup` feeds it too. In the place of the result
it gets the left rows, and it multiplies the values where they lie.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant
from dask_distspmm.kernels.cpu.lookup import directory_for, looking_up
from dask_distspmm.kernels.cpu.product import Team, cuts_for, in_slices
from dask_distspmm.kernels.cpu.sifting import sifted
from dask_distspmm.kernels.rows import Rows

_VECTORS_PER_STRIP = 16
#: Between prefetching and use: nonzeros for a row of B, and bytes for the left rows.
_AHEAD, _LEFT_AHEAD = 24, 4096
#: Each nonzero's sum has to end before it is stored, so even a near cache's latency shows.
_CACHED_BYTES = 256 << 10


def sample(
    block: Block,
    offset: int,
    rows: Rows,
    left: np.ndarray,
    out: np.ndarray,
    team: Team | None = None,
) -> int:
    """``out[p] *= left[i] @ B[offset + j]``, for each nonzero whose row of B is at hand.

    ``left`` is a C-ordered matrix of ``out``'s dtype, as wide as B and not empty of
    columns. Returns how many nonzeros found their row.
    """
    if not block.nnz:
        return 0
    directory, (_, width) = directory_for(rows, block.nnz), left.shape
    lanes = min(simd.CACHE_LINE // out.itemsize, 1 << width.bit_length() - 1)
    vectors = -(-width // lanes)
    strips = -(-vectors // _VECTORS_PER_STRIP)
    strip = simd.Strip(rows.layout.dtype, out.dtype, lanes, -(-vectors // strips))
    is_even = width == strips * strip.count * lanes
    how = (strip, strips > 1, is_even, rows.nbytes > _CACHED_BYTES)

    whole = rows.wanted is None
    if whole and (strided := directory.strided(offset, offset + block.shape[1])):
        dots = _compile(block.indices.dtype, *how, False).ctypes

        def direct(first: int, last: int) -> int:
            arrays = (x.ctypes.data for x in (block.indptr[first:], block.indices, out))
            dots(*arrays, last - first, *strided, left[first:].ctypes.data, width, 0, 0)
            return int(block.indptr[last] - block.indptr[first])

        run: Callable[[int, int], int] = direct
    else:
        start = out.ctypes.data
        places = np.arange(start, start + out.nbytes, out.itemsize, dtype="i8")
        block = Block(block.indptr, block.indices, places, block.shape)
        block, dots = (
            sifted(block, offset, rows.spans),
            _compile(places.dtype, *how, True),
        )
        run = looking_up(block, block.data, offset, rows, directory, dots, left, True)
    return int(in_slices(run, cuts_for(block, width * out.itemsize, team), team))


@functools.cache
def _compile(
    index: np.dtype[Any],
    strip: simd.Strip,
    wide: bool,
    is_even: bool,
    prefetching: bool,
    indirect: bool,
) -> Any:
    """If ``indirect``, ``values`` holds the address of each value."""
    index_type, value_type = numba.from_dtype(index), numba.from_dtype(strip.dtype)
    source_size, size = strip.source.itemsize, strip.dtype.itemsize
    most, total_type = (
        strip.lanes * strip.count,
        numba.from_dtype(strip.widened().dtype),
    )
    lines = -(-most * source_size // simd.CACHE_LINE)

    def dots(
        indptr: int,
        indices: int,
        values: int,
        n_rows: int,
        base: int,
        stride: int,
        left: int,
        any_width: int,
        halo: int,
        split: int,
    ) -> None:
        width = most if is_even and not wide else any_width
        rows = (indices, base, base, split, stride)
        last = simd.read(index_type, indptr, n_rows) - 1
        strips = (width + most - 1) // most if wide else 1
        narrowest, wider = width // strips, width % strips

        def by_strips(x: int, y: int) -> Any:
            total, column = total_type(0), 0
            for s in range(strips):
                columns = most if is_even else narrowest + (s < wider)
                at = (y + column * source_size,)
                part = simd.dots(strip, x + column * size, at, columns)[0]
                total = total_type(total + part)
                column += columns
            return value_type(total)

        def row(p: int) -> Any:
            if prefetching:
                ahead = simd.row_at(index_type, rows, min(p + _AHEAD, last))
                for line in range(lines):
                    simd.prefetch(ahead + line * simd.CACHE_LINE, 1)
                simd.prefetch(ahead + most * source_size - 1, 1)
            return simd.row_at(index_type, rows, p)

        def scale(p: int, total: Any) -> None:
            at = simd.read(np.int64, values, p) if indirect else values + p * size
            simd.write(value_type, at, simd.read(value_type, at, 0) * total)

        stop: Any = np.int64(simd.read(index_type, indptr, 0))
        for i in range(n_rows):
            p, stop = stop, np.int64(simd.read(index_type, indptr, i + 1))
            x = left + i * width * size
            if p < stop:
                for line in range(lines):
                    simd.prefetch(x + _LEFT_AHEAD + line * simd.CACHE_LINE, 1)
            # Four nonzeros share the loads of x, and the shuffles that add up their lanes.
            while p + 4 <= stop and not wide:
                ys = (row(p), row(p + 1), row(p + 2), row(p + 3))
                a, b, c, d = simd.dots(strip, x, ys, width)
                scale(p, a)
                scale(p + 1, b)
                scale(p + 2, c)
                scale(p + 3, d)
                p += 4
            for q in range(p, stop):
                y = row(q)
                scale(
                    q, by_strips(x, y) if wide else simd.dots(strip, x, (y,), width)[0]
                )

    flags = f"{wide:d}{is_even:d}{prefetching:d}{indirect:d}"
    signature = types.void(*[types.int64] * 10)
    return compile_variant(numba.cfunc, dots, signature, f"{index}_{strip}_{flags}")
