"""The inner loop of `sddmm`: each nonzero times the inner product of two dense rows.

The kernel takes the same arguments as that of `sums`, so `lookup` can feed it too. It
gets the left rows in the place of the result, and multiplies the values in place.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.directory import directory_for
from dask_distspmm.kernels.cpu.filters import filtered
from dask_distspmm.kernels.cpu.lookup import lookup_runner, strided_runner
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.tuning import Tuning, rows_ahead
from dask_distspmm.kernels.cpu.vectors import (
    ADDRESS,
    Entries,
    RegisterBlock,
    Shape,
    Sums,
)
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.processor import CACHE_LINE, caches
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team, cuts_for, in_slices

#: Wider rows are summed in runs of this many vectors, and the runs in double precision, so
#: that rounding error does not grow with the width.
_RUN = 16
#: Bytes between prefetching the left rows and using them.
_LEFT_AHEAD = 4096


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
    types, row_bytes = (rows.layout.dtype, out.dtype), width * out.itemsize
    cases, lanes = _cases(out.dtype), Shape.of(width, CACHE_LINE // out.itemsize).lanes
    case = cases.index((lanes, width if (lanes, width) in cases else None))
    # Each sum is stored before the next starts, so even the second cache's latency shows.
    is_far = 2 * directory.nbytes > caches().second
    ahead = rows_ahead(row_bytes, directory.nbytes) if is_far else 0
    tuning = Tuning(case, accumulate=True, ahead=ahead)

    if where := directory.strided(offset, offset + block.shape[1]):
        dots = compiled(_dots, 12, block.indices.dtype, *types)
        run = strided_runner(replace(block, data=out), where, dots, tuning, left)
    else:
        start = address(out)
        places = np.arange(start, start + out.nbytes, out.itemsize, dtype="i8")
        block = Block(block.indptr, block.indices, places, block.shape)
        block = filtered(block, offset, rows.spans)
        dots = compiled(_dots, 12, ADDRESS, *types)
        run = lookup_runner(block, offset, rows, directory, dots, tuning, left)
    return int(in_slices(run, cuts_for(block, row_bytes, team), team))


def _cases(dtype: np.dtype[Any]) -> list[tuple[int, int | None]]:
    """The compiled cases, as pairs of a vector's lanes and a width.

    The width None serves any width. The commonest widths have unrolled loops of their
    own.
    """
    line = CACHE_LINE // dtype.itemsize
    general = [(1 << n, None) for n in range(line.bit_length())]
    return [*general, *((line, line << n) for n in range(4))]


def _dots(
    index: np.dtype[Any],
    source: np.dtype[Any],
    dtype: np.dtype[Any],
    code: Code,
    *words: Word,
) -> None:
    loop = functools.partial(_Loop, index, source, dtype)
    code.dispatch([functools.partial(loop, *case) for case in _cases(dtype)], *words)


class _Loop:
    """Emits one case. If ``index`` is `ADDRESS`, ``values`` holds each value's address."""

    def __init__(
        self,
        index: np.dtype[Any],
        source: np.dtype[Any],
        dtype: np.dtype[Any],
        lanes: int,
        fixed_width: int | None,
        code: Code,
        *words: Word,
    ) -> None:
        packed, indptr, indices, values, n_rows, base, stride, left, width, *_ = words
        self.code, self.source, self.width = code, source, fixed_width or width
        self.regs, one = (RegisterBlock(code, dtype, Shape(n, 1)) for n in (lanes, 1))
        self.entries = Entries.of(index, indices, base, stride)
        bounds, size = Array(indptr, index.itemsize), dtype.itemsize
        self.ahead, self.last = Tuning.unpacked(packed).ahead, bounds[n_rows] - 1

        def scale(p: Word, count: int) -> None:
            totals, parts = self.dots(x, p, count), one.vector.count
            for n in range(count):
                q = p + n
                at = Array(values)[q] if index == ADDRESS else values + q * size
                total = one.shuffle(totals, totals, range(n * parts, (n + 1) * parts))
                one.store(one.times(total, one.load(at, [0])), at, [0])

        with code.count(0, n_rows) as i:
            p, stop = Variable(code, bounds[i]), bounds[i + 1]
            x = left + i * self.width * size
            with code.when(p < stop):
                self.prefetch([x + _LEFT_AHEAD], size)
            # Four nonzeros share the loads of x, and the shuffles that add up their lanes.
            with code.repeat(lambda: p + 4 <= stop):
                scale(p, 4)
                p.set(p + 4)
            with code.count(p, stop) as q:
                scale(q, 1)

    def prefetch(self, rows: list[Word], size: int) -> None:
        def at(byte: Word | int) -> None:
            for row in rows:
                self.code.prefetch(row, 1, byte)

        if isinstance(end := self.width * size, int):
            for byte in range(0, end, CACHE_LINE):
                at(byte)
        else:
            with self.code.count(0, end, CACHE_LINE) as line:
                at(line)
        at(end - 1)

    def dots(self, x: Word, p: Word, count: int) -> Any:
        """Emit the inner products of ``count`` nonzeros from ``p`` on, as one vector."""
        code, regs, lanes = self.code, self.regs, self.regs.shape.lanes
        several = RegisterBlock(code, regs.dtype, Shape(lanes, count))
        ys, sums = [self.entries.row(p + n) for n in range(count)], Sums(several)
        with code.when(self.ahead > 0):
            first = code.least(p + self.ahead, self.last - (count - 1))
            later = [self.entries.row(first + n) for n in range(count)]
            self.prefetch(later, self.source.itemsize)

        def add(j: Word | int, mask: Any = None) -> None:
            vectors = regs.load(x, [j])
            vectors += [regs.load(y, [j], self.source)[0] for y in ys]
            left, *rights = vectors if mask is None else regs.masked(vectors, mask)
            sums.set(several.times(left, rights, sums.get()))

        if isinstance(self.width, int):
            for column in range(0, self.width, lanes):
                add(column)
            return regs.totals(sums.get())

        result = RegisterBlock(code, regs.dtype, Shape(count, 1))
        precise = result.widened()
        long, whole, start = Sums(precise), self.width - 1 & -lanes, Variable(code, 0)

        def so_far() -> Any:
            run = precise.cast([regs.totals(sums.get())], result)
            return precise.add(long.get(), run)

        with code.repeat(lambda: start + _RUN * lanes <= whole):
            with code.count(start, start + _RUN * lanes, lanes) as j:
                add(j)
            long.set(so_far())
            sums.set(several.zeros())
            start.set(start + _RUN * lanes)
        with code.count(start, whole, lanes) as j:
            add(j)
        # The last vector ends with the row, and masks the columns already added.
        add(self.width - lanes, regs.mask_from(whole + lanes - self.width))
        total = Variable(code, regs.totals(sums.get()))
        with code.when(start > 0, False):
            total.set(result.cast(so_far(), precise)[0])
        return total.value
