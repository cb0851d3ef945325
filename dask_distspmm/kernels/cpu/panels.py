"""The form of a block that is multiplied again and again.

A product waits for A's own bytes, for rows of B that are not in the cache, and at
the end of each row of A. So the block is cut into *panels*: consecutive rows that together
meet at most 65,535 rows of B. A product first copies just those, in ascending order, to a
buffer that stays in the cache, and then multiplies the panel by that::

    columns in A   7  900  7  52000  900
    the panel's    7  900  52000             these rows of B go to slots 1, 2 and 3
    slots in A     1  2  1  3  2             16 bits each

Where rows near each other share few columns, panels four times as large, with slots of 32
bits, may copy far less. If those too copy more than they save, the block stays as it is.

Wide rows of B would not stay in the cache, so they are taken a *strip* at a time.

`slices` says how a panel's rows and values are stored, and `panel_sums` multiplies them.
Terms are added in the order in which `sums` adds them, so the form changes no bit.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import inspection
from dask_distspmm.kernels.cpu.panel_sums import (
    bytes_read_ahead,
    panel_sums,
    slot_bytes,
)
from dask_distspmm.kernels.cpu.slices import Values
from dask_distspmm.kernels.cpu.sums import SEGMENT
from dask_distspmm.kernels.forms import AMPLE_WORTH, STRIP_BYTES, Rule, worth
from dask_distspmm.kernels.memory import address, empty, sharing
from dask_distspmm.kernels.teams import Team, cuts_for, in_slices

#: The most rows of B that one panel copies, by the bytes of a slot's number.
_MOST_SLOTS = {2: 2**16 - 1, 4: 2**18}
#: The values that `_has_repeats` compares, which costs little beside building panels.
_SAMPLES = 1024
#: Each thread's scratch memory. All `Panels` share it, and it is freed with the last.
_scratch = weakref.WeakValueDictionary[None, threading.local]()


class _Draft(NamedTuple):
    """The description of a panel, before it is written to the stream."""

    #: The panel's range among the block's short rows and segments.
    rows: slice
    #: The rows of B that the panel copies, ascending.
    columns: np.ndarray
    #: A factor for each slot, if the values are `Values.BY_COLUMN`.
    column_factors: np.ndarray | None
    #: The sort key of each row: see `inspection.KIND_SHIFT`.
    keys: np.ndarray
    row_factors: np.ndarray
    order: np.ndarray


def panels_of(block: Block, rule: Rule, team: Team | None) -> Panels | None:
    """Convert a block to `Panels`, or return None if by ``rule`` they wouldn't pay."""
    if not rule.suits(block):
        return None
    shares = len(cuts_for(block, 0, team)) - 1
    best = _Inspector(block, 2, shares)
    if rule.may_be_large and worth(block, best.copied) < AMPLE_WORTH:
        large = _Inspector(block, 4, shares)
        best = large if 2 * large.copied <= best.copied else best
    if not rule.pays(block, best.copied, len(best.panels)):
        return None
    return Panels(best, shares > 1)


class Panels:
    """A block in the form of panels. It holds no reference to the CSR block."""

    def __init__(self, inspector: _Inspector, is_for_threads: bool) -> None:
        self.nnz = inspector.block.nnz
        self.dtype, self.slot = inspector.dtype, inspector.slot
        drafts = [*inspector.drafts()]
        self.scratch = _scratch.setdefault(None, threading.local())
        #: The long rows. The segments of the n-th are ``firsts[n]`` to ``firsts[n + 1]``.
        self.long, self.firsts = inspector.long, inspector.firsts
        #: The table has four addresses in the stream for each panel: those of its columns,
        #: of its column factors if it has any, of its slices, and of their end.
        self.stream, self.table = inspector.write(drafts)
        self.slots = 1 + max((len(draft.columns) for draft in drafts), default=0)
        self.cuts = [*range(len(drafts) + 1)] if is_for_threads else [0, len(drafts)]
        arrays = (self.table, self.long, self.firsts)
        self.addresses = [address(x) for x in arrays]
        self.nbytes = self.stream.nbytes + sum(x.nbytes for x in arrays)

    def times(
        self,
        stretches: Sequence[int],
        source: np.dtype[Any],
        out: np.ndarray,
        accumulate: bool,
        team: Team | None,
    ) -> None:
        """Multiply by B, and set or add to ``out``.

        ``stretches`` has three numbers for each array that holds rows of B: the column of
        the block before which the array ends, the address that a row 0 would have in it,
        and its stride. ``source`` is the dtype of B.
        """
        width, where = out.size // len(out), np.array(stretches, "i8")
        if width <= (strip := STRIP_BYTES // out.itemsize):
            return self._run(
                where, source, address(out), width, width, accumulate, team
            )
        out, end = out.reshape(len(out), width), width - width % strip
        # The last strip overlaps the one before. Save the overlap, to add to it only once.
        twice = out[:, width - strip : end if accumulate and end < width else 0]
        before = twice.copy()
        for first in range(0, width, strip):
            if first == end:
                first, twice[:] = width - strip, before
            moved = where.copy()
            moved[1::3] += first * source.itemsize
            target = address(out) + first * out.itemsize
            self._run(moved, source, target, strip, width, accumulate, team)
        return None

    def _run(
        self,
        where: np.ndarray,
        source: np.dtype[Any],
        out: int,
        width: int,
        whole: int,
        accumulate: bool,
        team: Team | None,
    ) -> None:
        """Multiply ``width`` columns, which start at the address ``out``.

        The result has ``whole`` columns, so this is one strip if ``width`` is less.
        """
        size, is_strip = self.dtype.itemsize, width < whole
        sums = panel_sums(source, self.dtype, self.slot, width, is_strip)
        slot = slot_bytes(self.dtype, width)
        segments = self._scratch_address(
            "segments", int(self.firsts[-1]) * width * size
        )
        result = (out, width, whole * size, accumulate)
        operands = (address(where), len(where) // 3, *result)
        run = functools.partial(sums, *self.addresses, *operands, segments)

        def some_panels(first: int, last: int, long: int = 0) -> None:
            run(self._scratch_address("slots", self.slots * slot), first, last, long)

        if len(self.cuts) == 2:
            some_panels(0, self.cuts[1], len(self.long))
        else:
            in_slices(some_panels, self.cuts, team)
            some_panels(0, 0, len(self.long))

    def _scratch_address(self, name: str, size: int) -> int:
        """The address of ``size`` bytes of scratch memory, which this thread keeps."""
        room = vars(self.scratch).get(name)
        if room is None or len(room[0]) < size:
            with sharing(False):
                array = empty((size,), np.dtype("u1"))
            room = vars(self.scratch)[name] = (array, address(array))
        return int(room[1])


def _has_repeats(values: np.ndarray) -> bool:
    """Whether any sampled value equals the next. If none does, rows hardly have factors."""
    step = len(values) // _SAMPLES + 1
    return len(values) < 2 or bool((values[:-1:step] == values[1::step]).any())


class _Inspector:
    """Builds panels with the loops in `inspection`.

    The constructor only cuts the block into about ``shares`` panels or more, and counts
    the rows of B that they would copy. `drafts` and `write` do the rest, if the panels
    pay.
    """

    def __init__(self, block: Block, slot: int, shares: int) -> None:
        self.block, self.dtype, self.slot = block, block.data.dtype, slot
        self.run = inspection.Types(block.indices.itemsize, slot, self.dtype).run
        lengths = np.diff(block.indptr)
        self.long = np.flatnonzero(lengths > SEGMENT).astype("i8", copy=False)
        self.firsts = np.append(0, -(-lengths[self.long] // SEGMENT)).cumsum(dtype="i8")
        count = len(lengths) - len(self.long) + self.firsts[-1]
        self.bounds, self.targets = np.empty(count + 1, "i8"), np.empty(count, "i4")
        self.bounds[-1] = block.nnz
        given = (block.indptr, len(lengths), self.bounds, self.targets)
        self.run(inspection.cut_long_rows, *given)
        #: Each column's slot in the current panel, or 0.
        self.slots = np.zeros(block.shape[1], f"u{slot}")
        #: Each panel's rows and segments, and its columns in any order.
        self.panels = [*self._cut(-(-block.nnz // shares))]
        self.copied = sum(len(columns) for _, columns in self.panels)

    def _cut(self, most_nonzeros: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each panel's range of rows, and the columns that it uses."""
        first, most_slots = 0, _MOST_SLOTS[self.slot]
        columns, count = np.empty(most_slots + 1, "i4"), np.zeros(1, "i8")

        def note(start: int, stop: int, most: int) -> int:
            given = (self.block.indices, start, stop, self.slots, columns, count, most)
            return self.run(inspection.note_columns, *given)

        while first < len(self.targets):
            start, count[0] = self.bounds[first], 0
            stop = min(start + most_nonzeros, self.block.nnz)
            reached = note(start, stop, most_slots - SEGMENT)
            stop = self.bounds[self.bounds.searchsorted(reached)]
            note(reached, stop, most_slots + 1)
            last = int(self.bounds.searchsorted(stop, "right")) - 1
            self._number(found := columns[: count[0]].copy(), 0)
            yield slice(first, last), found
            first = last

    def drafts(self) -> Iterator[_Draft]:
        for rows, columns in self.panels:
            columns.sort()
            yield self._draft(rows, columns)

    def _number(self, columns: np.ndarray, step: int = 1) -> None:
        """Give ``columns`` the slots 1, 2, ..., or with a ``step`` of 0 clear them."""
        self.run(inspection.set_slots, columns, len(columns), self.slots, step)

    def _draft(self, rows: slice, columns: np.ndarray) -> _Draft:
        block, height = self.block, rows.stop - rows.start
        start, stop = self.bounds[[rows.start, rows.stop]]
        keys, factors = np.empty(height, "u2"), np.empty(height, self.dtype)
        given = (self.bounds[rows], self.targets[rows], height, block.data)
        look = _has_repeats(block.data[start:stop])
        self.run(inspection.describe_rows, *given, look, keys, factors)
        by_column, kinds = None, Values.BY_COLUMN << inspection.KIND_SHIFT
        if self.dtype.kind == "f" and (keys & kinds).any():
            self._number(columns)
            found = np.zeros(len(columns) + 1, self.dtype)
            entries = (block.indices, block.data, start, stop)
            if self.run(inspection.column_factors, *entries, self.slots, found):
                by_column, keys = found, keys | kinds
        order, counts = np.empty(height, "i4"), np.empty(inspection.KEYS, "i4")
        self.run(inspection.sort_rows, keys, height, counts, order)
        return _Draft(rows, columns, by_column, keys, factors, order)

    def write(self, drafts: Sequence[_Draft]) -> tuple[np.ndarray, np.ndarray]:
        """The stream and the table of `Panels`."""
        nothing = np.empty(0, self.dtype)
        factors = [nothing if (x := d.column_factors) is None else x for d in drafts]
        sizes = [
            (draft.columns.nbytes, own.nbytes, self._write_slices(draft, 0))
            for draft, own in zip(drafts, factors, strict=True)
        ]
        ends = np.cumsum([0, *np.ravel(sizes)], dtype="i8")
        beyond = bytes_read_ahead(self.dtype.itemsize, self.slot)
        stream = np.zeros(ends[-1] + beyond, "u1")
        table = np.empty((len(drafts), 4), "i8")
        for n, (draft, own) in enumerate(zip(drafts, factors, strict=True)):
            table[n] = places = ends[3 * n : 3 * n + 4]
            stream[places[0] : places[1]] = draft.columns.view("u1")
            stream[places[1] : places[2]] = own.view("u1")
            self._number(draft.columns)
            self._write_slices(draft, address(stream) + places[2])
        return stream, table + address(stream)

    def _write_slices(self, draft: _Draft, stream: int) -> int:
        rows, block = draft.rows, self.block
        return self.run(
            inspection.write_slices,
            *(stream, draft.order, draft.keys, len(draft.keys)),
            *(self.bounds[rows], self.targets[rows], draft.row_factors),
            *(block.indices, block.data, self.slots),
        )
