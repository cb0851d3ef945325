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
from dask_distspmm.kernels.cpu.codegen import Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled, registers
from dask_distspmm.kernels.cpu.sums import SEGMENT
from dask_distspmm.kernels.cpu.tuning import MOST_AHEAD, Tuning
from dask_distspmm.kernels.cpu.variants import compile_variant, vector_of
from dask_distspmm.kernels.cpu.vectors import Entries, RegisterBlock, Shape, Sums
from dask_distspmm.kernels.processor import CACHE_LINE

MOST_COLUMNS = 8
#: Rows that are sorted together. Their results stay in the first levels of the cache.
WINDOW = 256
#: This loop is bound by reading A itself, so that is prefetched, by so many bytes.
_STREAM_AHEAD = 1024


class Runs(NamedTuple):
    #: For each window and after the last: its first run and its first nonzero.
    windows: np.ndarray
    #: Each run's nonzeros in a row, and its rows.
    runs: np.ndarray
    #: The rows in the order of the runs, each counted from the start of its window.
    order: np.ndarray
    #: Followed by `MOST_AHEAD` and three more zeros, for prefetching to read.
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, block: Block, dtype: np.dtype[Any]) -> Runs:
        height, index = block.shape[0], block.indices.dtype
        windows = np.empty(2 * -(-height // WINDOW) + 2, "i8")
        runs, order = np.empty(2 * height, index), np.empty(height, "u1")
        indices, values = (
            np.zeros(block.nnz + MOST_AHEAD + 3, index),
            np.empty(block.nnz, dtype),
        )
        given = (block.indptr, block.indices, block.data.astype(dtype, copy=False))
        _sorter(index, dtype)(*given, windows, runs, order, indices, values)
        return cls(windows, runs[: 2 * windows[-2]].copy(), order, indices, values)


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


def run_sums(index: np.dtype[Any], dtype: np.dtype[Any], has_halo: bool) -> Any:
    """A C function of the two `Tuning.words`, whose case is the width less one, then
    `Runs`' addresses, then ``first, last, base, halo, split, out``.

    It does the windows from ``first`` to ``last``. The rest is as in `sums.row_sums`.
    """
    return compiled(_run_sums, 13, index, dtype, has_halo)


def _run_sums(
    index: np.dtype[Any], dtype: np.dtype[Any], has_halo: bool, code: Code, *words: Word
) -> None:
    widths = range(1, MOST_COLUMNS + 1)
    code.dispatch(
        [functools.partial(_loop, index, dtype, has_halo, n) for n in widths], *words
    )


def _loop(
    index: np.dtype[Any],
    dtype: np.dtype[Any],
    has_halo: bool,
    width: int,
    code: Code,
    *words: Word,
) -> None:
    packed, windows, runs, order, indices, values, first, last, base, *halo, out = words
    tuning, size = Tuning.unpacked(packed), dtype.itemsize
    regs = RegisterBlock(code, dtype, Shape.of(width, max(registers()[0] // size, 1)))
    precise, stride, places = regs.widened(), width * size, regs.places(width)
    entries = Entries.of(index, indices, base, stride, *halo * has_halo)

    def add_term(total: Sums, q: Word) -> None:
        row = regs.load(entries.row(q), places)
        total.set(regs.times(regs.spread(values, q), row, total.get()))

    def by_fours(stop: Word) -> list[Sums]:
        totals = [Sums(regs) for _ in range(4)]
        with code.repeat(lambda: p + 4 <= stop):
            code.prefetch(entries.indices.after(p).address, 1, _STREAM_AHEAD)
            code.prefetch(values + p * size, 1, _STREAM_AHEAD)
            with code.when(tuning.ahead > 0):
                for n in range(4):
                    code.prefetch(entries.row(p + tuning.ahead + n), 1)
            for n, total in enumerate(totals):
                add_term(total, p + n)
            p.set(p + 4)
        return totals

    def finish(total: Sums) -> None:
        target = out + (window * WINDOW + Array(order, 1)[i]) * stride
        with code.when(tuning.accumulate > 0):
            total.set(regs.add(total.get(), regs.load(target, places)))
        regs.store(total.get(), target, places)
        i.set(i + 1)

    def alone(stop: Word) -> Sums:
        long, total = Sums(precise), Sums(regs)
        with code.repeat(lambda: p < stop):
            end = code.least(p + SEGMENT, stop)
            a, b, c, d = by_fours(end)
            with code.repeat(lambda: p < end):
                add_term(a, p)
                p.set(p + 1)
            part = regs.add(regs.add(a.get(), b.get()), regs.add(c.get(), d.get()))
            long.set(precise.add(long.get(), precise.cast(part, regs)))
        total.set(regs.cast(long.get(), precise))
        return total

    with code.count(first, last) as window:
        bounds = Array(windows).after(2 * window)
        i, p = Variable(code, window * WINDOW), Variable(code, bounds[1])
        with code.count(bounds[0], bounds[2]) as r:
            run = Array(runs, index.itemsize).after(2 * r)
            length, end = run[0], i + run[1]
            i.set(code.select(length < tuning.accumulate, end, i))
            with code.repeat(lambda: i + 4 <= end):
                # The next window's results, which the CPU wouldn't see coming.
                for byte in range(0, 4 * stride, CACHE_LINE):
                    code.prefetch(out + (i + WINDOW) * stride, 1, byte)
                for total in by_fours(p + 4 * length):
                    finish(total)
            with code.repeat(lambda: i < end):
                finish(alone(p + length))
