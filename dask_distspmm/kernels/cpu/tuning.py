"""Choose the options of the inner loop in `sums`, from the registers and the caches.

No option changes a bit of the result.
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

#: The bounds of the prefetch distance, in nonzeros. A row that is prefetched too late
#: hasn't arrived when it is used, and one prefetched too early crowds the cache.
LEAST_AHEAD = 8
MOST_AHEAD = 48
#: A `Tuning.lead` costs one more vector for each nonzero. Only a register block of more
#: than this many bytes repays that.
WIDEST_WITHOUT_LEAD = 128
#: A lead also makes C's stores unaligned, which takes this many nonzeros a row to repay.
_LEAST_PER_ROW_FOR_A_LEAD = 12
#: The `Tuning.longest` that leaves no row out.
ANY_LENGTH = 2**31 - 1
#: `_is_scattered` reads this many runs of `_SAMPLE` consecutive nonzeros.
_SAMPLES = 4
_SAMPLE = 2048
#: With fewer nonzeros, sampling would take longer than a wrong guess costs.
_LEAST_SAMPLED = 1 << 19


class Tuning(NamedTuple):
    """The options of one call of the inner loop. Inside a kernel, each is a `Word`."""

    #: The index of the register block's shape in `shapes`.
    case: Any
    accumulate: Any = False
    #: Whether C's lines are written without being read first.
    streaming: Any = False
    #: How many nonzeros ahead rows of B are prefetched; 0 for not at all.
    ahead: Any = 0
    #: The columns before the first aligned vector in each row of B; 0 to ignore alignment.
    lead: Any = 0
    #: Rows with more nonzeros are treated as empty, and left to `long_rows`.
    longest: Any = ANY_LENGTH

    def words(self) -> tuple[int, int]:
        """Pack the options into two arguments: ``case``, and all the others.

        In the second, the next four fields take a byte each, and ``longest`` the upper
        half.
        """
        return self.case, int.from_bytes(self[1:5], "little") | self.longest << 32

    @classmethod
    def unpacked(cls, word: Word) -> Tuning:
        """Emit the code that unpacks the second of the `words`."""
        accumulate, streaming, ahead, lead = (word >> 8 * n & 255 for n in range(4))
        longest = word.code.select(word >> 32 < ANY_LENGTH, word >> 32, 2**62)
        return cls(None, accumulate, streaming, ahead, lead, longest)


def most_vectors(source: np.dtype[Any], dtype: np.dtype[Any]) -> int:
    """The most vectors in a register block.

    The sums may fill all registers but those that a value and a product need. Rare dtypes
    and conversions get fewer, because so many shapes aren't worth compiling.
    """
    size, count = registers()
    is_plain = source == dtype and dtype.kind == "f"
    return min(count - 3, 17) if is_plain else max(4, 2 * CACHE_LINE // size + 1)


@functools.cache
def shapes(source: np.dtype[Any], dtype: np.dtype[Any]) -> list[Shape | None]:
    """The shapes that a kernel is compiled for.

    The first, None, is for a B that is a contiguous vector in the cache.
    """
    lanes = max(registers()[0] // dtype.itemsize, 1)
    widths = range(1, lanes * most_vectors(source, dtype) + 1)
    return [None, *dict.fromkeys(Shape.of(width, lanes) for width in widths)]


@functools.lru_cache(1024)
def _case(
    source: np.dtype[Any], dtype: np.dtype[Any], width: int, spare: int
) -> tuple[int, Shape, bool]:
    """Choose a shape for ``width`` columns, with ``spare`` extra vectors for a lead.

    Returns its index in `shapes`, the shape, and whether its vectors tile the width
    exactly.
    """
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
    """Choose the options for a product with ``b_bytes`` bytes of B, of dtype ``source``.

    ``where`` is the base address and the stride of B's rows, if they are evenly spaced.
    It is None if they are given by address, or are contiguous and have a halo. ``reused``
    is for a loop, whose ``out`` is memory that earlier results have used.
    """
    dtype, width = out.dtype, out.size // len(out)
    case, (lanes, count), is_even = _case(source, dtype, width, 0)
    size, regs_bytes = lanes * dtype.itemsize, lanes * count * dtype.itemsize
    base, stride = where or (0, 1)
    ahead = prefetch_distance(block, width * source.itemsize, b_bytes)
    if width == 1 and not ahead and (stride == source.itemsize or where is None):
        case = 0

    # NumPy's arrays start 16 bytes into a cache line, so that every load of 64 bytes
    # would straddle two. With one vector more, only the first and the last do.
    lead = 0
    if (
        regs_bytes > WIDEST_WITHOUT_LEAD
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


def rows_ahead(row_bytes: int, b_bytes: int) -> int:
    """The prefetch distance, in rows of B.

    Rows on their way from memory may fill a quarter of the first cache. If B fits in the
    last cache they arrive sooner, so half that distance is enough.
    """
    first, _, last = caches()
    ahead = first // (4 if b_bytes > last else 8) // (row_bytes + CACHE_LINE)
    return min(max(ahead, LEAST_AHEAD), MOST_AHEAD)


def prefetch_distance(block: Block, row_bytes: int, b_bytes: int) -> int:
    """`rows_ahead`, or 0 if prefetching B costs more than it saves.

    Prefetching doubles the cost of a narrow row. The processor overlaps such loads by
    itself, unless they go to memory, or the mispredicted ends of short rows keep stopping
    it.
    """
    _, second, last = caches()
    if row_bytes > CACHE_LINE:
        pays = b_bytes > second
    elif block.nnz < _LEAST_SAMPLED:  # finding out would take longer than being wrong
        pays = b_bytes > last
    else:
        is_short = block.nnz < 8 * block.shape[0]
        pays = b_bytes > (4 * second if is_short else last) and _is_scattered(block)
    return rows_ahead(row_bytes, b_bytes) if pays and block.nnz >= 4 else 0


def _is_scattered(block: Block) -> bool:
    """Whether a sample of the columns jumps about too much for the hardware's prefetcher.

    It does if over one nonzero in 32 reads a cache line of a vector that is neither
    shared with nor next to that of another nonzero nearby.
    """
    stretches = block.indices[: block.nnz // _SAMPLES * _SAMPLES].reshape(_SAMPLES, -1)
    middle = stretches.shape[1] // 2
    lines = np.sort(stretches[:, middle : middle + _SAMPLE] >> 3)
    return bool(32 * np.count_nonzero(lines[:, 1:] > lines[:, :-1] + 1) > lines.size)


def _is_resident(array: np.ndarray) -> bool:
    """Whether an array's memory has been written before, judging by its middle page.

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
