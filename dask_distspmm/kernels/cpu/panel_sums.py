"""The kernel for `panels`. It adds a row's terms in the order of `sums`.

For a vector, the four rows of a slice are the lanes of one register. For more columns,
each row has a register block of its own.
"""

from __future__ import annotations

import functools
import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.codegen import Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled, registers
from dask_distspmm.kernels.cpu.slices import (
    FACTORS,
    LANES,
    OF_SEGMENTS,
    TARGETS,
    WINDOW,
    Values,
    kinds_for,
)
from dask_distspmm.kernels.cpu.vectors import RegisterBlock, Shape, Sums, Vectors
from dask_distspmm.kernels.processor import CACHE_LINE

#: How many rows ahead B is prefetched, while it is copied to the slots.
_PACK_AHEAD = 32
#: How many bytes ahead the stream of slices is prefetched.
_STREAM_AHEAD = 2048
#: How many entries ahead whole cache lines of slots are prefetched. Past the end of a
#: slice, any bytes are taken for a slot's number, which costs only a useless prefetch.
_SLOTS_AHEAD = 16


def bytes_read_ahead(itemsize: int, slot: int) -> int:
    """How far the kernel may read past the end of a stream, to find what to prefetch."""
    return max(
        4 * _PACK_AHEAD, _SLOTS_AHEAD * Values.STORED.entry_bytes(itemsize, slot)
    )


def _shape(dtype: np.dtype[Any], width: int) -> Shape:
    return Shape.of(width, max(registers()[0] // dtype.itemsize, 1))


@functools.cache
def slot_bytes(dtype: np.dtype[Any], width: int) -> int:
    """The size of a slot. It holds a whole register block, so a column may come twice."""
    lanes, vectors = _shape(dtype, width)
    return lanes * vectors * dtype.itemsize


@functools.cache
def panel_sums(
    source: np.dtype[Any], dtype: np.dtype[Any], slot: int, width: int, is_strip: bool
) -> Any:
    """Compile the kernel that `Panels` calls.

    Its arguments are ``table, long, firsts, stretches, count, out, width, stride,
    accumulate, segments, slots, first, last, long_count``. It multiplies the panels from
    ``first`` to ``last``, and then adds up the segments of the first ``long_count`` long
    rows.
    """
    return compiled(
        _PanelSums, 14, source, dtype, slot, is_strip, *_shape(dtype, width)
    )


class _PanelSums:
    """Emits the body of `panel_sums`."""

    def __init__(
        self,
        source: np.dtype[Any],
        dtype: np.dtype[Any],
        slot: int,
        is_strip: bool,
        lanes: int,
        vectors: int,
        code: Code,
        *words: Word,
    ) -> None:
        table, long, firsts, stretches, count, self.out, width, stride, *rest = words
        self.accumulate, self.segments, self.slots, first, last, long_count = rest
        self.code, self.source, self.size = code, source, dtype.itemsize
        #: The bytes of a slot's number.
        self.number, self.is_strip = slot, is_strip
        self.regs = regs = RegisterBlock(code, dtype, Shape(lanes, vectors))
        self.four = replace(regs, shape=Shape(LANES, 1))
        self.is_vector = lanes * vectors == 1
        width = width if vectors > 1 else code.word(lanes)
        self.places, self.stride = regs.places(width), width * self.size
        self.out_stride = stride if is_strip else self.stride
        self.slot_places = range(0, lanes * vectors, lanes)

        regs.store(regs.zeros(), self.slots, self.slot_places)
        with code.count(first, last) as n:
            columns, self.factors, start, stop = (
                Array(table)[4 * n + k] for k in range(4)
            )
            self.pack(Array(columns, 4), self.factors - columns >> 2, stretches, count)
            if self.is_vector and dtype.kind == "f":
                self.scale((start - self.factors) // self.size)
            self.at = Variable(code, start)
            with code.repeat(lambda: self.at < stop):
                kind = Array(self.at, 1)[1] & OF_SEGMENTS - 1
                for each in kinds_for(dtype.kind == "f"):
                    with code.when((kind ^ each).is_zero()):
                        self.slice(each)
        with code.count(0, long_count) as n:
            self.add_segments(Array(long)[n], Array(firsts)[n], Array(firsts)[n + 1])

    def slot(self, number: Word) -> Word:
        return self.slots + number * (
            len(self.slot_places) * self.regs.shape.lanes * self.size
        )

    def pack(self, columns: Array, length: Word, stretches: Word, count: Word) -> None:
        """Copy the rows of B that a panel uses into its slots."""
        code, regs, done = self.code, self.regs, Variable(self.code, 0)
        with code.count(0, count) as s:
            stop, origin, stride = (Array(stretches)[3 * s + k] for k in range(3))
            end = columns.at_most(length, stop - 1)
            with code.count(done, end) as n:
                later = origin + columns[n + _PACK_AHEAD] * stride
                code.prefetch(later, 1 if self.is_vector else 2)
                row = regs.load(origin + columns[n] * stride, self.places, self.source)
                regs.store(row, self.slot(n + 1), self.slot_places)
            done.set(end)

    def scale(self, count: Word) -> None:
        """Multiply each slot by its column's factor, for a B of one column.

        With one column, each product is rounded before it is added. So all terms of a
        column are the same number, and can be computed once.
        """
        regs = self.regs
        with self.code.count(0, count) as n:
            factor, slot = regs.broadcast(self.factors, n), self.slot(n)
            regs.store(regs.times(factor, regs.load(slot, [0])), slot, [0])

    def slice(self, kind: Values) -> None:
        """Multiply the slice at ``self.at``, and move ``self.at`` past it."""
        code, at, header = self.code, self.at, self.at + 0
        self.kind, self.header = kind, header
        step = kind.entry_bytes(self.size, self.number)
        if kind <= Values.COUNTS:
            (self.row_factors,) = self.four.load(header + FACTORS, [0])
        left = Variable(code, Array(header, 1)[0])
        regs = self.four if self.is_vector else self.regs
        # A vector has a total for each place in a group of four, and others for each row.
        totals = [Sums(regs) for _ in range(LANES)]

        def add_group(is_whole: bool) -> None:
            for byte in range(0, 4 * step, CACHE_LINE):
                code.prefetch(at, 1, _STREAM_AHEAD + byte)
            # Only in a narrow row are four terms added up before they join its total.
            is_grouped = not (self.is_vector or self.is_strip)
            groups = [Sums(regs) for _ in totals] if is_grouped else totals
            for place in range(4):
                with nullcontext() if is_whole else code.when(left >= 4 - place):
                    if self.is_vector:
                        self.add_side_by_side(totals[place], at)
                    else:
                        self.add_row_by_row(
                            groups, at, is_grouped and is_whole and not place
                        )
                    at.set(at + step)
            if is_grouped:
                for total, group in zip(totals, groups, strict=True):
                    total.set(regs.add(total.get(), group.get()))

        at.set(header + kind.header_bytes(self.size))
        with code.repeat(lambda: left > 4):
            add_group(True)
            left.set(left - 4)
        add_group(False)
        self.finish([total.get() for total in totals])

    def values(self, entry: Word) -> Any:
        """A vector of the values of the four entries at ``entry``, one for each row."""
        if self.kind is Values.BY_ROW:
            return self.row_factors
        if self.kind is Values.STORED:
            return self.four.load(entry + LANES * self.number, [0])[0]
        counts = self.four.load(entry + LANES * self.number, [0], np.dtype("i2"))
        return self.four.times(self.row_factors, counts)[0]

    def row(self, entry: Word, lane: int) -> Vectors:
        return self.regs.load(
            self.slot(Array(entry, self.number)[lane]), self.slot_places
        )

    def add_side_by_side(self, total: Sums, entry: Word) -> None:
        four = self.four
        terms = [four.joined([self.row(entry, lane)[0] for lane in range(LANES)])]
        if self.kind is not Values.BY_COLUMN:
            terms = four.times(self.values(entry), terms)
        total.set(four.add(total.get(), terms))

    def add_row_by_row(self, groups: list[Sums], entry: Word, is_first: bool) -> None:
        regs = self.regs
        later = entry + _SLOTS_AHEAD * self.kind.entry_bytes(self.size, self.number)
        for lane, group in enumerate(groups):
            if math.prod(regs.shape) * self.size == CACHE_LINE:
                self.code.prefetch(self.slot(Array(later, self.number)[lane]), 1)
            if self.kind is Values.BY_COLUMN:
                value = regs.broadcast(self.factors, Array(entry, self.number)[lane])
            elif self.kind is Values.STORED:
                value = regs.broadcast(entry + LANES * self.number, lane)
            else:
                value = regs.lane(self.values(entry), lane)
            before = None if is_first else group.get()
            group.set(regs.times(value, self.row(entry, lane), before))

    def finish(self, totals: list[Vectors]) -> None:
        """Store the four sums of a slice, in rows of C or in the segments' buffer."""
        code, regs, four, header = self.code, self.regs, self.four, self.header
        if self.is_vector:
            a, b, c, d = totals
            sums = four.add(four.add(a, c), four.add(b, d))
            (sums,) = four.normalized(sums)
            totals = [[regs.lane(sums, lane)] for lane in range(LANES)]
        else:
            totals = [regs.normalized(x, self.is_strip) for x in totals]
        is_rows = Array(header, 1)[1] < OF_SEGMENTS
        base = code.select(is_rows, self.out, self.segments)
        numbers = Array(header + TARGETS, 4)
        stride = code.select(is_rows, self.out_stride, self.stride)
        targets = [base + numbers[lane] * stride for lane in range(LANES)]
        # Prefetch the next window's rows of C, whose order the CPU can't predict.
        for target in targets[: 1 if self.is_vector else LANES]:
            code.prefetch(target + WINDOW * stride, 1 if self.is_vector else 2)
        self.store(totals, targets, is_rows & (self.accumulate > 0))

    def store(self, totals: list[Vectors], targets: list[Word], adds: Word) -> None:
        """Set or add to the targets. All are read first, since a target may be repeated."""
        regs, pairs = self.regs, list(zip(totals, targets, strict=True))
        with self.code.either(adds) as (adding, setting):
            with adding:
                sums = [
                    regs.add(x, regs.load(target, self.places)) for x, target in pairs
                ]
                for x, (total, target) in zip(sums, pairs, strict=True):
                    regs.store(regs.with_one_nan(total, x), target, self.places)
            with setting:
                for x, target in pairs:
                    regs.store(x, target, self.places)

    def add_segments(self, row: Word, first: Word, last: Word) -> None:
        """Add up one long row's segments in double precision, and store the row."""
        regs, precise = self.regs, self.regs.widened()
        total = Sums(precise)
        with self.code.count(first, last) as n:
            part = regs.load(self.segments + n * self.stride, self.places)
            total.set(precise.add(total.get(), precise.cast(part, regs)))
        target = self.out + row * self.out_stride
        sums = regs.cast(total.get(), precise)
        self.store(
            [regs.normalized(sums, self.is_strip)], [target], self.accumulate > 0
        )
