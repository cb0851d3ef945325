"""How the inner loop is run, worked out from the processor's registers and caches.

None of this changes a bit of the result.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import Word
from dask_distspmm.kernels.cpu.native import registers
from dask_distspmm.kernels.cpu.vectors import Shape
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.processor import CACHE_LINE, caches

#: Nonzeros between prefetching a row of B and using it, at the least and at the most.
LEAST_AHEAD, MOST_AHEAD = 8, 48
#: A lead costs each nonzero a vector and each row of C unaligned stores. Only register
#: blocks of more bytes, in rows of so many nonzeros, repay that.
WIDEST_UNLED, _LEAST_PER_ROW_FOR_A_LEAD = 128, 12
ANY_LENGTH = 2**31 - 1
_SAMPLES, _SAMPLE, _LEAST_SAMPLED = 4, 2048, 1 << 19


class Tuning(NamedTuple):
    """Inside a kernel, each field is a `Word`."""

    #: The number of the shape.
    case: Any
    accumulate: Any = False
    #: Whether C's lines are written without being read first.
    streaming: Any = False
    #: How many nonzeros ahead rows of B are prefetched; 0 for not at all.
    ahead: Any = 0
    #: The columns before the first aligned vector of each row of B; 0 for no matter.
    lead: Any = 0
    #: Rows of more nonzeros count as empty: they are left to `long_rows`.
    longest: Any = ANY_LENGTH

    def words(self) -> tuple[int, int]:
        """The case, and the rest in one integer: a byte each, then ``longest``."""
        return self.case, int.from_bytes(self[1:5], "little") | self.longest << 32

    @classmethod
    def unpacked(cls, word: Word) -> Tuning:
        accumulate, streaming, ahead, lead = (word >> 8 * n & 255 for n in range(4))
        longest = word.code.select(word >> 32 < ANY_LENGTH, word >> 32, 2**62)
        return cls(None, accumulate, streaming, ahead, lead, longest)


def most_vectors(source: np.dtype[Any], dtype: np.dtype[Any]) -> int:
    """Of a register block. Its sums fill the registers, but for a value and a product.

    Where numbers are converted, or of a rare type, so many shapes aren't worth compiling.
    """
    size, count = registers()
    is_plain = source == dtype and dtype.kind == "f"
    return min(count - 3, 17) if is_plain else max(4, 2 * CACHE_LINE // size + 1)


@functools.cache
def shapes(source: np.dtype[Any], dtype: np.dtype[Any]) -> list[Shape | None]:
    """The cases of a kernel. The first is for a contiguous vector in the cache."""
    lanes = max(registers()[0] // dtype.itemsize, 1)
    widths = range(1, lanes * most_vectors(source, dtype) + 1)
    return [None, *dict.fromkeys(Shape.of(width, lanes) for width in widths)]


@functools.lru_cache(1024)
def _case(
    source: np.dtype[Any], dtype: np.dtype[Any], width: int, spare: int
) -> tuple[int, Shape, bool]:
    """Its number, its shape, and whether the register blocks are all whole vectors."""
    known = shapes(source, dtype)
    widest: Any = known[-1]
    lanes, vectors = Shape.of(width, widest.lanes)
    register_blocks = -(-vectors // (widest.vectors - spare))
    count = -(-vectors // register_blocks)
    shape = Shape(lanes, count + spare)
    return known.index(shape), shape, width == register_blocks * count * lanes


def tuned(
    block: Block,
    source: np.dtype[Any],
    b_bytes: int,
    where: tuple[int, int] | None,
    out: np.ndarray,
    accumulate: bool,
    reused: bool = False,
) -> Tuning:
    """``where`` is the base and the stride of B's rows, if they are evenly spaced.
    If not, they are given by address, or are contiguous and have a halo.

    ``reused`` is for a loop, whose results go to memory that earlier ones have left.
    """
    dtype, width = out.dtype, out.size // len(out)
    case, (lanes, count), is_even = _case(source, dtype, width, 0)
    size, regs_bytes = lanes * dtype.itemsize, lanes * count * dtype.itemsize
    base, stride = where or (0, 1)
    ahead = distance(block, width * source.itemsize, b_bytes)
    if width == 1 and not ahead and (stride == source.itemsize or where is None):
        case = 0

    # NumPy's arrays start 16 bytes into a cache line, so that every load of 64 bytes
    # would straddle two. With one vector more, only the first and the last do.
    lead = 0
    if (
        regs_bytes > WIDEST_UNLED
        and base % size
        and stride % size == base % dtype.itemsize == 0
        and source == dtype
        and block.nnz >= _LEAST_PER_ROW_FOR_A_LEAD * block.shape[0]
        and (shifted := _case(source, dtype, width, 1))[2]
    ):
        case, lead = shifted[0], -base % size // dtype.itemsize

    streaming = (
        out.nbytes > caches().last
        and not (accumulate or lead)
        and is_even
        and regs_bytes % CACHE_LINE == address(out) % CACHE_LINE == 0
        and (reused or _is_resident(out))
    )
    return Tuning(case, accumulate, streaming, ahead, lead)


def ahead_of(row_bytes: int, b_bytes: int) -> int:
    """How many rows ahead to prefetch.

    Those on their way from memory take a quarter of the first cache. From the last cache
    they come sooner, and half as many do.
    """
    first, _, last = caches()
    ahead = first // (4 if b_bytes > last else 8) // (row_bytes + CACHE_LINE)
    return min(max(ahead, LEAST_AHEAD), MOST_AHEAD)


def distance(block: Block, row_bytes: int, b_bytes: int) -> int:
    """`ahead_of`, or 0 if prefetching B costs more than it saves.

    It doubles the cost of a narrow row. The processor overlaps such loads by itself,
    unless they go to memory, or mispredicted ends of short rows keep stopping it.
    """
    _, second, last = caches()
    if row_bytes > CACHE_LINE:
        pays = b_bytes > second
    elif block.nnz < _LEAST_SAMPLED:  # finding out would take longer than being wrong
        pays = b_bytes > last
    else:
        is_short = block.nnz < 8 * block.shape[0]
        pays = b_bytes > (4 * second if is_short else last) and _is_scattered(block)
    return ahead_of(row_bytes, b_bytes) if pays and block.nnz >= 4 else 0


def _is_scattered(block: Block) -> bool:
    """Whether over one nonzero in 32 jumps to a line of a vector that was neither just
    read nor follows one that was."""
    stretches = block.indices[: block.nnz // _SAMPLES * _SAMPLES].reshape(_SAMPLES, -1)
    middle = stretches.shape[1] // 2
    lines = np.sort(stretches[:, middle : middle + _SAMPLE] >> 3)
    return bool(32 * np.count_nonzero(lines[:, 1:] > lines[:, :-1] + 1) > lines.size)


def _is_resident(array: np.ndarray) -> bool:
    """Whether its memory has been used before, judging by the page in the middle.

    A new page is zeroed as it is first written, which leaves it in the cache. Streaming
    to it would save no reading, and would push the zeros out to memory.
    """
    if sys.platform != "linux":
        return False
    middle = address(array) + array.nbytes // 2
    page, flags = ctypes.c_void_p(middle - middle % mmap.PAGESIZE), ctypes.c_ubyte()
    _libc().mincore(page, ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)


_libc = functools.cache(functools.partial(ctypes.CDLL, None))
