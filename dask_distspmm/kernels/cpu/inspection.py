"""The loops over nonzeros that convert a block to `panels`.

They are written with `codegen` and not for Numba, because loading Numba would take longer
than all the products that panels speed up. Each function here emits one loop, which
`Types.run` compiles and calls.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from dask_distspmm.kernels.cpu.codegen import I64, Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.cpu.slices import (
    FACTORS,
    LANES,
    OF_SEGMENTS,
    TARGETS,
    WINDOW,
    Values,
    kinds_for,
)
from dask_distspmm.kernels.cpu.sums import SEGMENT
from dask_distspmm.kernels.memory import address

#: A row's sort key has its length in the low byte, and its slice's kind above that.
KIND_SHIFT = 8
#: The number of possible keys.
KEYS = 2 * OF_SEGMENTS << 8
#: In a shorter row, a factor and counts save too little.
_LEAST_COUNTS = 8


class Types(NamedTuple):
    """The types for which the loops are compiled."""

    #: The bytes of a column's number in the block, and of a slot's in a panel.
    column: int
    slot: int
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return "_".join(map(str, self))

    def run(self, emit: Any, *arguments: Any) -> int:
        """Compile the loop that ``emit`` writes, and call it on arrays and integers."""
        words = (address(x) if isinstance(x, np.ndarray) else int(x) for x in arguments)
        return int(compiled(emit, len(arguments), self)(*words))


def cut_long_rows(types: Types, code: Code, *words: Word) -> None:
    """Cut long rows into segments, and list the segments and the short rows in order.

    ``bounds`` gets the first nonzero of each. ``targets`` gets a short row's number, or
    ``~n`` for segment n.
    """
    indptr, height, bounds, targets = words
    n, segment = Variable(code, 0), Variable(code, 0)

    def add(start: Word, target: Word) -> None:
        Array(bounds)[n], Array(targets, 4)[n] = start, target
        n.set(n + 1)

    with code.count(0, height) as i:
        start, stop = (Array(indptr, types.column)[i + k] for k in (0, 1))
        with code.either(stop - start <= SEGMENT, True) as (short, long):
            with short:
                add(start, i)
            with long, code.count(start, stop, SEGMENT) as p:
                add(p, segment ^ -1)
                segment.set(segment + 1)


def note_columns(types: Types, code: Code, *words: Word) -> Word:
    """Append to ``columns`` those not yet seen, until ``count[0]`` reaches ``most``.

    Returns the nonzero at which it stopped.
    """
    indices, start, stop, slots, columns, count, most = words
    p, n = Variable(code, start), Variable(code, Array(count)[0])
    with code.repeat(lambda: (p < stop) & (n < most)):
        Array(columns, 4)[n] = j = Array(indices, types.column)[p]
        n.set(n + code.flag(Array(slots, types.slot)[j].is_zero()))
        Array(slots, types.slot)[j] = 1
        p.set(p + 1)
    Array(count)[0] = n
    return p


def set_slots(types: Types, code: Code, *words: Word) -> None:
    """Number some columns from 1, or with a ``step`` of 0 clear their slots."""
    columns, count, slots, step = words
    with code.count(0, count) as n:
        Array(slots, types.slot)[Array(columns, 4)[n]] = (n + 1) * step


class _Floats:
    """Emits arithmetic on floats that are passed as `Word`s holding their bits."""

    def __init__(self, code: Code, dtype: np.dtype[Any]) -> None:
        self.code, self.builder, self.info = code, code.builder, np.finfo(dtype)
        self.kind = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
        self.integer = ir.IntType(self.info.bits)
        self.one, self.infinity = np.array([1, np.inf], dtype).view(
            f"i{dtype.itemsize}"
        )

    def of(self, bits: Word) -> Any:
        narrow = self.builder.trunc(bits.value, self.integer)
        return self.builder.bitcast(narrow, self.kind)

    def magnitude(self, bits: Word) -> Word:
        """The bits without the sign. They sort as the absolute values do, with NaN last."""
        return bits & (1 << self.info.bits - 1) - 1

    def inverse(self, bits: Word) -> Any:
        return self.builder.fdiv(self.kind(1), self.of(bits))

    def count(self, value: Word, inverse: Any) -> Word:
        """Round ``value * inverse`` to an integer. It is arbitrary if over 16 bits.

        Adding a large constant does the rounding, and leaves the integer in the sum's low
        bits.
        """
        builder, large = self.builder, self.kind(1.5 * 2.0**self.info.nmant)
        total = builder.fadd(builder.fmul(self.of(value), inverse), large)
        low = builder.trunc(builder.bitcast(total, self.integer), ir.IntType(16))
        return Word(self.code, builder.sext(low, I64))

    def is_multiple(self, value: Word, factor: Word, inverse: Any) -> Word:
        """Whether ``value`` is exactly ``factor`` times a 16-bit integer."""
        builder = self.builder
        count = builder.trunc(self.count(value, inverse).value, ir.IntType(32))
        product = builder.fmul(builder.sitofp(count, self.kind), self.of(factor))
        return Word(self.code, builder.fcmp_ordered("==", product, self.of(value)))


def describe_rows(types: Types, code: Code, *words: Word) -> None:
    """Write each row's sort key. If ``look`` is set, also search for the row's factor."""
    bounds, targets, height, data, look, keys, factors = words
    dtype = types.dtype
    with code.count(0, height) as i:
        start, stop = Array(bounds)[i], Array(bounds)[i + 1]
        kind = Variable(code, Values.STORED)
        if dtype.kind == "f":
            with code.when(look > 0):
                values = Array(data, dtype.itemsize).after(start)
                factor = _factor(_Floats(code, dtype), values, stop - start, kind)
                Array(factors, dtype.itemsize)[i] = factor
        whose = code.flag(Array(targets, 4)[i] < 0) * OF_SEGMENTS
        Array(keys, 2)[i] = kind + whose << KIND_SHIFT | stop - start


def _factor(floats: _Floats, values: Array, length: Word, kind: Variable) -> Word:
    """Find a factor for one row's values. If there is one, set ``kind`` to match.

    The factor must be finite, because the zeros of the padding are multiplied by it.
    """
    code, infinity = floats.code, int(floats.infinity)
    factor, differences = Variable(code, 0), Variable(code, 0)
    with code.when(length > 0):
        factor.set(values[0])
    with code.count(1, length) as n:
        differences.set(differences | values[n] ^ factor)
    is_constant = differences.is_zero() & (floats.magnitude(factor) < infinity)
    with code.either(is_constant) as (constant, varying):
        with constant:
            kind.set(Values.BY_ROW)
        with varying, code.when(length >= _LEAST_COUNTS):
            # The least value is taken for a count of 1, unless it is whole itself.
            factor.set(infinity)
            with code.count(0, length, vectorized=True) as n:
                factor.set(code.least(floats.magnitude(values[n]), factor))
            one = code.word(floats.one)
            is_whole = floats.is_multiple(factor, one, floats.kind(1))
            factor.set(code.select(is_whole, one, factor))
            inverse, fits = floats.inverse(factor), Variable(code, factor < infinity)
            with code.count(0, length, vectorized=True) as n:
                fits.set(fits & floats.is_multiple(values[n], factor, inverse))
            kind.set(code.select(fits, Values.COUNTS, kind))
    return factor


def sort_rows(types: Types, code: Code, *words: Word) -> None:
    """Write the ``order`` that sorts the keys of each window, by a counting sort.

    ``counts`` is scratch memory.
    """
    keys, height, counts, order = words
    key_of, places = Array(keys, 2), Array(counts, 4)
    with code.count(0, height, WINDOW) as top:
        bottom, place = code.least(top + WINDOW, height), Variable(code, top)
        with code.count(0, KEYS, vectorized=True) as key:
            places[key] = 0
        with code.count(top, bottom) as i:
            places[key_of[i]] += 1
        with (
            code.count(0, KEYS, 1 << KIND_SHIFT) as first,
            code.count(first, first + SEGMENT + 1) as key,
        ):
            count, places[key] = places[key], place
            place.set(place + count)
        with code.count(top, bottom) as i:
            Array(order, 4)[at := places[key_of[i]]] = i
            places[key_of[i]] = at + 1


def column_factors(types: Types, code: Code, *words: Word) -> Word:
    """Return whether each column has one nonzero value, and write those to ``factors``."""
    indices, data, start, stop, slots, factors = words
    dtype = types.dtype
    p, agree = Variable(code, start), Variable(code, 1)
    with code.repeat(lambda: (p < stop) & (agree > 0)):
        slot = Array(slots, types.slot)[Array(indices, types.column)[p]]
        value, known = Array(data, dtype.itemsize)[p], Array(factors, dtype.itemsize)
        fits = known[slot].is_zero() | (known[slot] ^ value).is_zero()
        agree.set(code.flag(fits) - code.flag(value.is_zero()))
        known[slot] = value
        p.set(p + 1)
    return code.flag(agree > 0)


def write_slices(types: Types, code: Code, *words: Word) -> Word:
    """Write a panel's slices to the zeroed ``stream``, and return their size in bytes.

    If ``stream`` is 0, only the size is computed.
    """
    stream, order, keys, height, bounds, targets, factors, indices, data, slots = words
    dtype = types.dtype
    size, i, written = dtype.itemsize, Variable(code, 0), Variable(code, 0)

    def key_at(n: Word) -> Word:
        return Array(keys, 2)[Array(order, 4)[n]]

    def write(kind: Values, header: Word, rows: list[Word]) -> None:
        first = header + kind.header_bytes(size)
        starts, inverses = [Array(bounds)[row] for row in rows], []
        lengths = [Array(keys, 2)[row] & 255 for row in rows]
        for lane, row in enumerate(rows):
            target = Array(targets, 4)[row]
            Array(header + TARGETS, 4)[lane] = code.most(target, target ^ -1)
            if kind <= Values.COUNTS:
                Array(header + FACTORS, size)[lane] = factor = Array(factors, size)[row]
                inverses.append(_Floats(code, dtype).inverse(factor))

        def put(lane: int, n: Word, place: Word) -> None:
            entry, p = (
                first + place * kind.entry_bytes(size, types.slot),
                starts[lane] + n,
            )
            Array(entry, types.slot)[lane] = Array(slots, types.slot)[
                Array(indices, types.column)[p]
            ]
            if kind is Values.STORED:
                Array(entry + LANES * types.slot, size)[lane] = Array(data, size).raw(p)
            elif kind is Values.COUNTS:
                count = _Floats(code, dtype).count(Array(data, size)[p], inverses[lane])
                Array(entry + LANES * types.slot, 2)[lane] = count

        shortest, longest = lengths[0], lengths[-1]
        shared = code.select(
            shortest < longest, code.most(shortest - 1, 0) & -4, longest
        )
        with code.count(0, shared) as n:
            for lane in range(LANES):
                put(lane, n, n)
        # As in `sums`, the last terms of a row end with a group of four, or with the slice.
        with code.when(shared < longest):
            for lane, length in enumerate(lengths):
                gap = code.least(length + 3 & -4, longest) - length
                with code.count(shared, length) as n:
                    put(lane, n, n + code.select(n < (length - 1 & -4), 0, gap))

    with code.repeat(lambda: i < height):
        group = key_at(i) >> KIND_SHIFT
        last = Variable(
            code, code.least(code.least(i + LANES, height) - 1, i | WINDOW - 1)
        )
        with code.repeat(lambda: key_at(last) >> KIND_SHIFT > group):
            last.set(last - 1)
        longest = key_at(last) & 255
        for kind in kinds_for(dtype.kind == "f"):
            with code.when((group & OF_SEGMENTS - 1 ^ kind).is_zero()):
                with code.when(stream > 0):
                    header = Array(stream + written, 1)
                    header[0], header[1] = longest, group
                    places = (code.least(i + lane, last) for lane in range(LANES))
                    write(kind, header.address, [Array(order, 4)[n] for n in places])
                entries = longest * kind.entry_bytes(size, types.slot)
                written.set(written + kind.header_bytes(size) + entries)
        i.set(last + 1)
    return written
