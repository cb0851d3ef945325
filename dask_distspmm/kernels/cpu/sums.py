"""The inner loop of the product: each row of C as a weighted sum of rows of B.

A row of C stays in registers while its nonzeros are walked, so C is written once and B is
only read. One compiled function holds the loop for every `Shape`, so it serves any width.
It finds B's rows by address, as `Entries` describes. `tuning` chooses the options that
affect only its speed.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.codegen import Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.tuning import (
    WIDEST_WITHOUT_LEAD,
    Tuning,
    most_vectors,
    shapes,
)
from dask_distspmm.kernels.cpu.vectors import (
    Entries,
    RegisterBlock,
    Shape,
    Sums,
    Vectors,
)
from dask_distspmm.kernels.processor import CACHE_LINE

#: Longer rows are summed in segments of this many nonzeros, and the segments in double
#: precision, so that rounding error does not grow with the length of a row.
SEGMENT = 128


def row_sums(
    index: np.dtype[Any],
    source: np.dtype[Any],
    dtype: np.dtype[Any],
    reduce: str = "sum",
    combine: str = "multiply",
    has_halo: bool = False,
) -> Any:
    """The C function that sums rows of ``source`` numbers into rows of ``dtype``.

    Its arguments are the two `Tuning.words`, then ``indptr, indices, values, n_rows,
    base, stride, out, width, halo, split``, with arrays given by address.
    """
    return compiled(row_sums_of, 12, index, source, dtype, reduce, combine, has_halo)


def row_sums_of(
    index: np.dtype[Any],
    source: np.dtype[Any],
    dtype: np.dtype[Any],
    reduce: str,
    combine: str,
    has_halo: bool,
    code: Code,
    *words: Word,
) -> None:
    """Emit the body of `row_sums`: one `_Loop` for each shape, and a switch among them."""
    loop = functools.partial(_Loop, index, source, dtype, reduce, combine, has_halo)
    code.dispatch([functools.partial(loop, x) for x in shapes(source, dtype)], *words)


class _Loop:
    """Emits the loop for one shape. The shape None is for a B that is a cached vector."""

    def __init__(
        self,
        index: np.dtype[Any],
        source: np.dtype[Any],
        dtype: np.dtype[Any],
        reduce: str,
        combine: str,
        has_halo: bool,
        shape: Shape | None,
        code: Code,
        *words: Word,
    ) -> None:
        packed, indptr, indices, self.values, n_rows, base, stride, *rest = words
        out, width, halo, split = rest
        self.code, self.source, self.tuning = code, source, Tuning.unpacked(packed)
        self.regs = RegisterBlock(code, dtype, shape or Shape(1, 1), reduce, combine)
        lanes, count = self.regs.shape
        # A constant stride folds into the load's address, which matters with one column.
        step = stride if shape else source.itemsize
        entries = Entries.of(index, indices, base, step, *(halo, split) * has_halo)
        bounds = Array(indptr, index.itemsize)
        self.may_prefetch = shape is not None
        self.last = bounds[n_rows] - 1
        self.is_narrow = lanes * count * dtype.itemsize <= CACHE_LINE

        register_blocks, lead = code.word(1), None
        if lanes * (count - 1) * dtype.itemsize > WIDEST_WITHOUT_LEAD and not has_halo:
            lead = code.select(self.tuning.lead > 0, self.tuning.lead, lanes)
        if 2 * count >= most_vectors(source, dtype) and not self.is_narrow:
            most = code.select(self.tuning.lead > 0, lanes * (count - 1), lanes * count)
            register_blocks = (width + most - 1) // most
        width = width if count > 1 else code.word(lanes)
        narrowest = width // register_blocks
        wider = width - narrowest * register_blocks
        with code.count(0, n_rows) as i:
            start, stop = bounds[i], bounds[i + 1]
            column = Variable(code, 0)
            # Nothing is added to an empty row.
            with (
                code.when(stop - start >= self.tuning.accumulate, True),
                code.count(0, register_blocks) as s,
            ):
                self.columns = narrowest + code.flag(s < wider)
                self.entries = entries.moved(column * source.itemsize)
                self.places = self.regs.places(self.columns, lead)
                target = out + (i * width + column) * dtype.itemsize
                self.finish(self.row(start, stop), target)
                column.set(column + self.columns)
        with code.when(self.tuning.streaming > 0):
            code.builder.fence("seq_cst")

    def row(self, start: Word, stop: Word) -> Vectors:
        """Emit the sum of one row's terms, in segments if the row is long."""
        code, regs, precise = self.code, self.regs, self.regs.widened()
        by_fours = self.is_narrow and regs.reduce == "sum"
        segment = self.by_fours if by_fours else self.one_by_one
        if regs.reduce != "sum" or regs.dtype.kind not in "fc":
            return segment(start, stop)
        total = Sums(regs)
        with code.either(stop - start <= SEGMENT, True) as (short, long):
            with short:
                total.set(segment(start, stop))
            with long:
                sums = Sums(precise)
                is_ours = stop - start <= self.tuning.longest
                with code.when(is_ours), code.count(start, stop, SEGMENT) as p:
                    part = segment(p, code.least(p + SEGMENT, stop))
                    sums.set(precise.add(sums.get(), precise.cast(part, regs)))
                total.set(regs.cast(sums.get(), precise))
        return total.get()

    def term(self, p: Word, total: Vectors | None = None) -> Vectors:
        """Emit ``total`` plus nonzero ``p`` times its row of B."""
        row = self.regs.load(self.entries.row(p), self.places, self.source)
        return self.regs.times(self.regs.broadcast(self.values, p), row, total)

    def prefetch_rows(self, p: Word, count: int) -> None:
        """Emit prefetches of the rows of B for ``count`` nonzeros some way after ``p``."""
        code, (lanes, vectors) = self.code, self.regs.shape
        size = self.source.itemsize
        # Whole rows go to the second level, which allows more misses in flight.
        level = 1 if self.is_narrow else 2
        if not self.may_prefetch:
            return
        with code.when(self.tuning.ahead > 0):
            first = code.least(p + self.tuning.ahead, self.last - (count - 1))
            for row in [self.entries.row(first + n) for n in range(count)]:
                for byte in range(0, vectors * lanes * size, CACHE_LINE):
                    code.prefetch(row, level, byte)
                if vectors > 1 or lanes * size > 16:  # it may end in the next line
                    code.prefetch(row, level, self.columns * size - 1)

    def one_by_one(self, start: Word, stop: Word) -> Vectors:
        total = Sums(self.regs)
        with self.code.count(start, stop) as p:
            self.prefetch_rows(p, 1)
            total.set(self.term(p, total.get()))
        return total.get()

    def by_fours(self, start: Word, stop: Word) -> Vectors:
        """Emit the sum of a narrow row's terms, four at a time.

        With few columns, the time goes to additions that wait for each other, and to the
        mispredicted end of the row. Groups of four shorten both. The last group is the
        four nonzeros that end the row, with a mask for those that are already counted or
        belong to an earlier row.
        """
        code, is_vector = self.code, self.regs.shape == (1, 1)
        regs = replace(self.regs, shape=Shape(4, 1)) if is_vector else self.regs
        four_terms = self.side_by_side if is_vector else self.added_up
        total, p = Sums(regs), Variable(code, start)

        def add(places: list[Word], kept: Word | None, in_line: bool = True) -> None:
            total.set(regs.add(total.get(), four_terms(places, kept, in_line)))

        with code.repeat(lambda: p < stop - 4):
            self.prefetch_rows(p, 4)
            add([p + n for n in range(4)], None)
            p.set(p + 4)
        with code.either(stop >= 4, True) as (usually, at_the_very_start):
            with usually:
                self.prefetch_rows(p, 4)
                add([stop - n for n in (4, 3, 2, 1)], stop - p)
            with at_the_very_start, code.when(stop > 0):
                add([stop - code.least(stop, n) for n in (4, 3, 2, 1)], stop - p, False)
        return [regs.totals(total.get())] if is_vector else total.get()

    def added_up(self, places: list[Word], kept: Word | None, in_line: bool) -> Vectors:
        """Emit the sum of the four terms at ``places``, or of only the last ``kept``."""
        total, masks = None, [] if kept is None else self.regs.masks_of_last(kept, 4)
        for n, p in enumerate(places):
            total = self.term(p, total)
            total = self.regs.masked(total, masks[n]) if masks else total
        assert total
        return total

    def side_by_side(
        self, places: list[Word], kept: Word | None, in_line: bool
    ) -> Vectors:
        """Emit four terms for a B of one column, one in each lane of a register.

        ``in_line`` says that the ``places`` are consecutive.
        """
        one, four = self.regs, replace(self.regs, shape=Shape(4, 1))
        if in_line:
            (values,) = four.load(self.values, places[:1])
        else:
            values = one.joined(one.load(self.values, places))
        rows = [one.load(self.entries.row(p), [0], self.source)[0] for p in places]
        terms = four.times(values, [one.joined(rows)])
        if kept is None:
            return terms
        return four.masked(terms, four.mask_from(kept * -1 + 4))

    def finish(self, total: Vectors, target: Word) -> None:
        """Emit the store of ``total`` at ``target``, or its addition to what is there."""
        code, regs = self.code, self.regs
        sums, is_sum = Sums(regs), regs.reduce == "sum"
        sums.set(
            total := regs.normalized(total, not self.is_narrow) if is_sum else total
        )
        with code.when(self.tuning.accumulate > 0):
            added = regs.add(total, regs.load(target, self.places))
            sums.set(regs.with_one_nan(total, added) if is_sum else added)
        if regs.shape.lanes * regs.shape.vectors * regs.dtype.itemsize % CACHE_LINE:
            regs.store(sums.get(), target, self.places)
            return
        with code.either(self.tuning.streaming > 0) as (streamed, stored):
            with streamed:
                regs.stream(sums.get(), target)
            with stored:
                regs.store(sums.get(), target, self.places)
