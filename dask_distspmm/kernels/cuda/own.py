"""Launch our own kernel, which `spmm.cu` explains."""

from __future__ import annotations

import functools
import math
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.launch import THREADS, kernel, launch
from dask_distspmm.kernels.cuda.memo import remembered
from dask_distspmm.kernels.cuda.tiles import Tiles, tiles_in
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet

SEGMENT = 128
#: By the bytes of a thread's vector: `spmm.cu`'s ``IN_FLIGHT`` and ``RESIDENT``.
_DEPTHS = {4: (4, 2048), 8: (4, 2048), 16: (2, 2048), 32: (2, 1536)}
#: Rows of a multiple of so many bytes get teams of 16, and two words for each thread.
_PAIRED = 512
_WARP = 32
#: Up to so many columns, several teams share a row.
_NARROW = 8
#: The most that a grid's second axis may hold.
_MOST_GROUPS = 65535
#: Columns are taken in turns if the sums of segments would need more than this.
_PARTIAL_BYTES = 256 << 20
_LOCATING_THREADS = 2048 * THREADS


@functools.cache
def macros(
    dtype: np.dtype[Any],
    index: np.dtype[Any],
    size: int,
    reduce: str = "sum",
    narrow: bool = False,
    located: bool = False,
) -> tuple[str, ...]:
    """The compiler's options for the variant that loads ``size`` bytes at a time."""
    in_flight, resident = _DEPTHS[size]
    resident -= 256 * (located and size == 32)  # or its registers would spill
    return (
        f"-DREAL={'float' if dtype.char in 'fF' else 'double'}",
        f"-DPARTS={2 if dtype.kind == 'c' else 1}",
        f"-DLANE={size // dtype.itemsize}",
        f"-DINDEX={'int' if index.itemsize == 4 else 'i64'}",
        f"-DSEGMENT={SEGMENT}",
        f"-DNARROW={narrow:d}",
        f"-DLOCATED={located:d}",
        f"-DIN_FLIGHT={in_flight}",
        f"-DRESIDENT={resident}",
        f"-DEXTREME={('min', 'sum', 'max').index(reduce) - 1}",
    )


def multiply(
    block: Block,
    offset: int,
    rows: Rows,
    out: Any,
    accumulate: bool,
    reduce: str = "sum",
) -> Any:
    """``out`` is a matrix with at least one element."""
    tiles, height = tiles_in(rows, out.dtype), block.shape[0]
    row_bytes = out.shape[1] * out.itemsize
    # A vector's address must be a multiple of its size.
    size = math.gcd(16, row_bytes, out.data.ptr, tiles.alignment)
    size, team = (32, 16) if size == 16 and row_bytes % _PAIRED == 0 else (size, _WARP)
    addresses, origin, stride, used = locate(block, offset, tiles, rows.wanted)
    manner = (reduce, out.shape[1] <= _NARROW, addresses is not None)
    options = macros(out.dtype, block.indices.dtype, size, *manner)
    long, usual = (split_for(n, out.shape[1]) for n in (SEGMENT, block.nnz // height))
    owners = remembered([block.indptr], "long rows", lambda: _long_rows(block))

    where = block.indices if addresses is None else addresses
    nonzeros = (where, block.data.astype(out.dtype, copy=False), height)
    vectors, segments = row_bytes // size, 0 if owners is None else len(owners)
    shift = (min(vectors, team) - 1).bit_length()
    most = _PARTIAL_BYTES // (max(segments, 1) * size << shift)
    step = min(max(most, 1), _MOST_GROUPS) << shift
    partials = cupy.empty(segments * min(step, vectors) * size, "u1") if segments else 0
    blocks = -(-(segments << shift + long) // THREADS)
    threads = blocks * THREADS + (height << shift + usual)
    for first in range(0, vectors, step):
        count, byte = min(step, vectors - first), first * size
        groups, target = (
            -(-count >> shift),
            (out.data.ptr + byte, row_bytes, accumulate),
        )
        result = (block.indptr, owners, segments, count, shift, partials, *target)
        terms = (*nonzeros, origin + byte, stride, blocks, long, usual)
        launch(kernel("spmm.cu", "sum_rows", options), threads, groups, *result, *terms)
        if segments:
            function = kernel("spmm.cu", "add_segments", options)
            launch(function, segments << shift, groups, *result)
    return used


def _long_rows(block: Block) -> Any:
    """Each segment's row if that is long; None if no row is."""
    segments = -(-block.nnz // SEGMENT)
    owners = cupy.zeros(segments + 1, "i8")
    function = kernel("spmm.cu", "find_long_rows", _any_macros(block))
    launch(function, segments, 1, block.indptr, block.shape[0], segments, owners)
    return owners[:-1] if int(owners[-1]) else None


def _any_macros(block: Block) -> tuple[str, ...]:
    """For the kernels that read only a block's indices."""
    return macros(np.dtype("f4"), block.indices.dtype, 16)


def split_for(length: int, width: int) -> int:
    """The logarithm of the number of teams for a row of so many nonzeros and columns.

    Each gets 2 to 4 nonzeros, as far as a warp has room for a thread to each column. That
    doesn't depend on how the rows are aligned, so the bits don't either.
    """
    room = (
        (_WARP - 1).bit_length() - (width - 1).bit_length() if width <= _NARROW else 0
    )
    return min(max(length.bit_length() - 2, 0), room)


def locate(
    block: Block,
    offset: int,
    tiles: Tiles,
    wanted: RowSet | None,
) -> tuple[Any, int, int, Any]:
    """Each nonzero's address, or else an origin and a stride; and how many have a row."""
    whole = tiles.holding(offset, offset + block.shape[1])
    if whole and 0 <= whole.stride < 2**32:
        return None, whole.origin + offset * whole.stride, whole.stride, block.nnz
    bits: tuple[Any, Any] = (None, None)
    if wanted is not None:
        bits = remembered(
            [wanted],
            "bits",
            lambda: (to_device(wanted.words), to_device(wanted.before)),
        )
    threads = min(-(-block.nnz // THREADS) * THREADS, _LOCATING_THREADS)
    addresses, counts = cupy.empty(block.nnz, "i8"), cupy.empty(threads, "i8")
    nonzeros = (block.indices, block.nnz, offset)
    stretches = (tiles.table, len(tiles.stretches))
    function = kernel("spmm.cu", "locate", _any_macros(block))
    launch(function, threads, 1, *nonzeros, *stretches, *bits, addresses, counts)
    return addresses, 0, 1, counts.sum()
