"""Launch this package's own product kernel, which `spmm.cu` explains."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.launch import THREADS, kernel, launch
from dask_distspmm.kernels.cuda.memo import remembered
from dask_distspmm.kernels.cuda.tiles import Stretch, Tiles, tiles_in
from dask_distspmm.kernels.reductions import COMBINES
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet

#: Longer rows are cut into segments of this many nonzeros, so that no team lags far
#: behind.
SEGMENT = 128
#: `spmm.cu`'s ``IN_FLIGHT`` and ``RESIDENT``, by the bytes of a thread's vector. They keep
#: a thread to about 40 registers or fewer, so that the device has room for many threads.
_DEPTHS = {4: (4, 2048), 8: (4, 2048), 16: (2, 2048), 32: (2, 1536)}
#: Rows of a multiple of this many bytes get teams of 16, and two 16-byte loads a thread.
_PAIRED = 512
_WARP = 32
#: With up to this many columns, several teams share a row.
_NARROW = 8
#: CUDA's limit on the second axis of a grid.
_MOST_GROUPS = 65535
#: Bounds the segments' sums. If they need more, the columns take several launches.
_PARTIAL_BYTES = 256 << 20
#: Bounds the threads of `locate`, each of which writes a count that must be added up.
_LOCATING_THREADS = 2048 * THREADS


@functools.cache
def macros(
    dtype: np.dtype[Any],
    index: np.dtype[Any],
    size: int,
    reduce: str = "sum",
    narrow: bool = False,
    located: bool = False,
    combine: str = "multiply",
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
        f"-DCOMBINE={COMBINES.index(combine)}",
    )


class Variant(NamedTuple):
    """The properties of a product that decide which code is compiled for it."""

    dtype: np.dtype[Any]
    index_dtype: np.dtype[Any]
    #: The bytes of a thread's vector.
    size: int
    #: Whether there are at most `_NARROW` columns.
    is_narrow: bool = False
    #: Whether the kernel gets an address for each nonzero, in place of its column.
    is_located: bool = False

    @classmethod
    def of(cls, block: Block, offset: int, rows: Rows, out: Any) -> Variant:
        tiles, row_bytes = tiles_in(rows, out.dtype), rows.width * out.itemsize
        # A vector's address must be a multiple of its size.
        size = math.gcd(16, row_bytes, out.data.ptr, tiles.alignment)
        size = 32 if size == 16 and row_bytes % _PAIRED == 0 else size
        manner = (rows.width <= _NARROW, _stretch_for(block, offset, tiles) is None)
        return cls(out.dtype, block.indices.dtype, size, *manner)

    @property
    def width(self) -> int:
        """A number of columns that selects this variant, if the rows are aligned."""
        lane = self.size // self.dtype.itemsize
        if self.is_narrow:
            return 3 * lane if 3 * lane <= _NARROW else lane
        return lane * (2 * _PAIRED // 32 if self.size == 32 else _WARP + 3)

    def __str__(self) -> str:
        return (
            f"{self.dtype}, {self.index_dtype} indices and loads of {self.size} bytes"
            + ", on few columns" * self.is_narrow
            + ", from several arrays" * self.is_located
        )


class Launches:
    """The launches that multiply a block by ``width`` columns, worked out in advance.

    They don't depend on the operands' addresses, so a loop reuses them.
    """

    def __init__(
        self,
        block: Block,
        variant: Variant,
        width: int,
        reduce: str = "sum",
        combine: str = "multiply",
    ) -> None:
        (dtype, index, size, *manner), height = variant, block.shape[0]
        options = macros(dtype, index, size, reduce, *manner, combine)
        self.sum_rows, self.add_segments = (
            kernel("spmm.cu", name, options) for name in ("sum_rows", "add_segments")
        )
        long, usual = (split_for(n, width) for n in (SEGMENT, block.nnz // height))
        owners = remembered([block.indptr], "long rows", lambda: _long_rows(block))
        self.row_bytes, self.size = width * dtype.itemsize, size
        self.vectors = vectors = self.row_bytes // size
        self.segments = segments = 0 if owners is None else len(owners)
        self.shift = shift = (
            min(vectors, 16 if size == 32 else _WARP) - 1
        ).bit_length()
        most = _PARTIAL_BYTES // (max(segments, 1) * size << shift)
        #: The vectors of a row that one launch takes.
        self.step = min(max(most, 1), _MOST_GROUPS) << shift
        blocks = -(-(segments << shift + long) // THREADS)
        self.threads = blocks * THREADS + (height << shift + usual)
        #: Arguments of `sum_rows`.
        self.rows, self.splits = (block.indptr, owners, segments), (blocks, long, usual)
        self.values = (block.data.astype(dtype, copy=False), height)

    def run(
        self, where: Any, origin: int, stride: int, out: Any, accumulate: bool
    ) -> None:
        """Launch the product. `spmm.cu` explains ``where``, ``origin`` and ``stride``."""
        segments, size, shift, vectors = (
            self.segments,
            self.size,
            self.shift,
            self.vectors,
        )
        partials = segments and cupy.empty(
            segments * min(self.step, vectors) * size, "u1"
        )
        for first in range(0, vectors, self.step):
            count, byte = min(self.step, vectors - first), first * size
            target = (out.data.ptr + byte, self.row_bytes, accumulate)
            groups, result = (
                -(-count >> shift),
                (*self.rows, count, shift, partials, *target),
            )
            terms = (where, *self.values, origin + byte, stride, *self.splits)
            launch(self.sum_rows, self.threads, groups, *result, *terms)
            if segments:
                launch(self.add_segments, segments << shift, groups, *result)


def multiply(
    block: Block,
    offset: int,
    rows: Rows,
    out: Any,
    accumulate: bool,
    reduce: str = "sum",
    combine: str = "multiply",
) -> Any:
    """As `cpu.multiply`, unchecked. ``out`` is a matrix with at least one element."""
    variant = Variant.of(block, offset, rows, out)
    launches = Launches(block, variant, rows.width, reduce, combine)
    tiles = tiles_in(rows, out.dtype)
    addresses, origin, stride, used = locate(block, offset, tiles, rows.wanted)
    where = block.indices if addresses is None else addresses
    launches.run(where, origin, stride, out, accumulate)
    return used


def _long_rows(block: Block) -> Any:
    """For each segment, its row if that row is long, or else -1. None if no row is long."""
    segments = -(-block.nnz // SEGMENT)
    owners = cupy.zeros(segments + 1, "i8")
    function = kernel("spmm.cu", "find_long_rows", _index_macros(block))
    launch(function, segments, 1, block.indptr, block.shape[0], segments, owners)
    return owners[:-1] if int(owners[-1]) else None


def _index_macros(block: Block) -> tuple[str, ...]:
    """The compiler's options for the kernels that read only a block's indices."""
    return macros(np.dtype("f4"), block.indices.dtype, 16)


def split_for(length: int, width: int) -> int:
    """The base-2 logarithm of the number of teams that share a row of ``length`` nonzeros.

    Each team gets 2 to 4 nonzeros, as far as a warp has room for one thread to each of
    the ``width`` columns. The rows' alignment plays no part, so it can't change the bits.
    """
    room = (
        (_WARP - 1).bit_length() - (width - 1).bit_length() if width <= _NARROW else 0
    )
    return min(max(length.bit_length() - 2, 0), room)


def _stretch_for(block: Block, offset: int, tiles: Tiles) -> Stretch | None:
    """The stretch in which the kernel can index all the block's rows of B, if any."""
    whole = tiles.holding(offset, offset + block.shape[1])
    return whole if whole and 0 <= whole.stride < 2**32 else None


def locate(
    block: Block,
    offset: int,
    tiles: Tiles,
    wanted: RowSet | None,
) -> tuple[Any, int, int, Any]:
    """Find the rows of B for a block. Returns ``addresses, origin, stride, used``.

    If one stretch holds all the rows, ``addresses`` is None, and column ``j`` is at
    ``origin + j * stride``. Otherwise it has each nonzero's address, or 0 for an absent
    row. ``used`` counts the nonzeros whose rows are at hand.
    """
    if whole := _stretch_for(block, offset, tiles):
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
    function = kernel("spmm.cu", "locate", _index_macros(block))
    launch(function, threads, 1, *nonzeros, *stretches, *bits, addresses, counts)
    return addresses, 0, 1, counts.sum()
