"""Feed `sums` the addresses of B's rows, so that tiles and messages need no joining.

A few thousand nonzeros at a time, column numbers become addresses in a buffer that
stays in cache, and `sums` runs on that. Nonzeros whose rows are not at hand are dropped
from the buffer. That is how one block is multiplied first by local rows and then by
received ones, without being split or renumbered.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import I64, Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.directory import Directory
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.tuning import ANY_LENGTH, Tuning
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.rows import Rows

#: The nonzeros that are looked up at a time. Their buffers stay in the cache.
BATCH = 4096
#: Up to this many stretches, a vectorized pass for each beats one lookup per nonzero.
_PASSES = 6


def strided_runner(
    block: Block, where: tuple[int, int], kernel: Any, tuning: Tuning, out: np.ndarray
) -> Callable[[int, int], int]:
    """Like `lookup_runner`, for evenly spaced rows. ``where`` is their base and stride."""
    indptr, width = block.indptr, out.size // len(out)

    def direct(first: int, last: int) -> int:
        arrays = map(address, (indptr[first:], block.indices, block.data))
        target = (address(out[first:]), width)
        kernel(*tuning.words(), *arrays, last - first, *where, *target, 0, 0)
        used = int(indptr[last] - indptr[first])
        if tuning.longest < ANY_LENGTH:
            lengths = np.diff(indptr[first : last + 1])
            used -= int(lengths[lengths > tuning.longest].sum())
        return used

    return direct


def lookup_runner(
    block: Block,
    offset: int,
    rows: Rows,
    directory: Directory,
    kernel: Any,
    tuning: Tuning,
    out: np.ndarray,
) -> Callable[[int, int], int]:
    """Return a function that runs ``kernel`` on a range of the block's rows.

    That function returns the number of nonzeros whose rows of B were at hand. ``kernel``
    must be compiled for `ADDRESS` indices. It gets the block's values unconverted.
    """
    indptr = block.indptr
    loop = compiled(_LookUp, 24, indptr.dtype, block.data.itemsize)
    how = (kernel.address, *tuning.words())
    bits = [] if rows.wanted is None else [rows.wanted.words, rows.wanted.before]
    table, slots, shift = directory.tables

    def looked_up(first: int, last: int) -> int:
        given = (*map(address, (indptr, block.indices, block.data)), offset)
        packing = [*map(address, bits)] or [0, 0]
        where = (*packing, address(table), table.shape[1], address(slots), shift)
        target = (address(out), rows.width, rows.width * out.itemsize)
        progress, room = np.array([first, 0], "i8"), BATCH // 2
        while (
            row := int(progress[0])
        ) < last:  # `loop` stops at a row too long for `room`
            room = max(2 * room, int(indptr[row + 1] - indptr[row]))
            buffers = [np.empty(room + 1, t) for t in (*["i8"] * 4, block.data.dtype)]
            work = (address(progress), last, room, *map(address, buffers))
            loop(*given, *where, *how, *target, *work)
        return int(progress[1])

    return looked_up


class _LookUp:
    """Emits the loop over batches.

    ``progress`` is an array of two numbers: the next row, and the nonzeros used so far.
    """

    def __init__(
        self, index: np.dtype[Any], size: int, code: Code, *words: Word
    ) -> None:
        indptr, indices, values, self.offset, self.bits, before, *rest = words
        table, length, slots, self.shift, kernel, case, settings, *rest = rest
        out, width, row_bytes, progress, last, room, *buffers = rest
        self.code, self.indptr = code, Array(indptr, index.itemsize)
        self.starts, self.stops, self.origins, self.strides = (
            Array(table + 8 * n * length) for n in range(4)
        )
        self.slots, self.before = Array(slots), Array(before)
        self.found, self.positions, self.pointers, self.counts = map(Array, buffers[:4])
        self.kept, state = Array(buffers[4], size), Array(progress)

        def has_room() -> Word:
            bounds = self.indptr.after(code.least(state[0], last - 1))
            return (state[0] < last) & (bounds[1] - bounds[0] <= room)

        tuning = Tuning.unpacked(settings)
        with code.repeat(has_room):
            first = state[0]
            bounds, start = self.indptr.after(first), self.indptr[first]
            window = code.least(last - first, BATCH)
            height = code.most(bounds.after(1).at_most(window, start + BATCH), 1)
            state[0], self.count = first + height, bounds[height] - start
            self.columns = Array(indices, index.itemsize).after(start)
            low, high = self.extremes()
            near = self.stops.at_most(length, low), self.starts.at_most(length, high)
            with code.when((near[0] < near[1]) | (tuning.accumulate <= 0)):
                self.find(*near)
                with code.count(0, height + 1, vectorized=True) as r:
                    self.pointers[r] = bounds[r] - start
                with code.when(tuning.longest < self.count):
                    self.leave_out(height, tuning.longest)
                weights = self.drop_absent(height, Array(values, size).after(start))
                state[1] = state[1] + self.pointers[height]
                arrays = (self.pointers.address, self.found.address, weights, height)
                target = (out + first * row_bytes, width)
                code.call_at(kernel, case, settings, *arrays, 0, 1, *target, 0, 0)

    def each(self) -> Any:
        """A vectorized loop over the batch's nonzeros."""
        return self.code.count(0, self.count, vectorized=True)

    def extremes(self) -> tuple[Word, Word]:
        """The first and last row of B that the batch meets.

        Columns are compared in their own width, so that more fit in a vector.
        """
        code, kind = self.code, self.columns.kind
        low = Variable(code, kind((1 << kind.width - 1) - 1))
        high = Variable(code, kind(-1))
        with self.each() as q:
            for extreme, name in (low, "smin"), (high, "smax"):
                pair = (extreme.value, self.columns.raw(q))
                extreme.set(code.call(f"llvm.{name}.i{kind.width}", kind, *pair))
        ends = [Word(code, code.builder.sext(x.value, I64)) for x in (low, high)]
        return code.least(ends[0], ends[1]) + self.offset, ends[1] + self.offset

    def find(self, first: Word, last: Word) -> None:
        """Set ``found`` to the address of each nonzero's row of B, or to 0 if absent.

        Only the stretches from ``first`` to ``last`` are searched.
        """
        code = self.code
        with code.either(self.bits > 0) as (packed, whole):
            with packed:
                with self.each() as q:  # a row that wasn't packed gets position -1
                    j = self.columns[q] + self.offset
                    word, bit = Array(self.bits)[j >> 6], code.word(1) << (j & 63)
                    position = self.before[j >> 6] + (word & bit - 1).popcount()
                    is_absent = (word & bit).is_zero()
                    self.positions[q] = code.select(is_absent, -1, position)
                self.search(first, last, lambda q, j: self.positions[q])
            with whole:
                self.search(first, last, lambda q, j: j)

    def search(self, first: Word, last: Word, position: Callable[..., Word]) -> None:
        code = self.code
        with code.either(last - first <= _PASSES) as (few, many):
            with few:
                with self.each() as q:
                    self.found[q] = 0
                with code.count(first, last) as s:
                    start, stop = self.starts[s], self.stops[s]
                    origin, stride = self.origins[s], self.strides[s]
                    with self.each() as q:
                        p = position(q, j := self.columns[q] + self.offset)
                        here = (j >= start) & (j < stop) & (p >= 0)
                        self.found[q] |= code.select(here, origin + p * stride, 0)
            with many, self.each() as q:
                p = position(q, j := self.columns[q] + self.offset)
                s = Variable(code, self.slots[j >> self.shift])
                with code.repeat(lambda: j >= self.stops[s]):
                    s.set(s + 1)
                here = (j >= self.starts[s]) & (p >= 0)
                at = self.origins[s] + p * self.strides[s]
                self.found[q] = code.select(here, at, 0)

    def leave_out(self, height: Word, longest: Word) -> None:
        """Mark rows of over ``longest`` nonzeros as absent. `long_rows` takes them."""
        code = self.code
        with code.count(0, height) as r:
            start, stop = self.pointers[r], self.pointers[r + 1]
            with code.when(stop - start > longest), code.count(start, stop) as q:
                self.found[q] = 0

    def drop_absent(self, height: Word, weights: Array) -> Word:
        """Compact the batch to the nonzeros found. Returns the address of their values."""
        code = self.code
        absent, values = Variable(code, 0), Variable(code, weights.address)
        with self.each() as q:
            absent.set(absent + code.flag(self.found[q].is_zero()))
        with code.when(absent > 0):
            n, self.counts[0] = Variable(code, 0), 0
            with code.count(0, self.count) as q:
                self.found[n] = at = self.found[q]
                self.kept[n] = weights.raw(q)
                n.set(n + 1 - code.flag(at.is_zero()))
                self.counts[q + 1] = n
            with code.count(0, height + 1) as r:
                self.pointers[r] = self.counts[self.pointers[r]]
            values.set(self.kept.address)
        return values
