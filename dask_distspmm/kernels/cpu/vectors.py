"""Explicit SIMD for Numba: a piece of one row of C, held in registers.

A `Strip` is ``count`` LLVM vectors of ``lanes`` columns each. The vectors sit side by
side, except that the last is moved left to end at the strip's last column. Seven
columns in vectors of four are columns 0-3 and 3-6: column 3 is computed twice, to the
same bits. So any width needs neither masks nor a scalar remainder, and nothing here is
specific to one instruction set.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from dask_distspmm.kernels.reducing import identity

CACHE_LINE = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _scalar(dtype: np.dtype[Any]) -> ir.Type:
    """LLVM's type for one number, or for one half of a complex number."""
    if dtype.kind in "fc":
        return ir.FloatType() if np.finfo(dtype).bits == 32 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def _vector(dtype: np.dtype[Any], lanes: int) -> ir.VectorType:
    return ir.VectorType(_scalar(dtype), lanes * (2 if dtype.kind == "c" else 1))


class Strip(types.Type):
    """Numba's type for sums of ``dtype`` over rows of B that hold ``source``.

    With another ``reduce``, to add is to take the larger or the smaller.
    """

    def __init__(
        self,
        source: np.dtype[Any],
        dtype: np.dtype[Any],
        lanes: int,
        count: int,
        reduce: str = "sum",
    ) -> None:
        self.source, self.dtype, self.lanes, self.count = source, dtype, lanes, count
        self.vector, self.reduce = _vector(dtype, lanes), reduce
        super().__init__(f"Strip_{source}_{dtype}_{count}x{lanes}_{reduce}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Strip, (self.source, self.dtype, self.lanes, self.count, self.reduce)

    def pointers(
        self, builder: Any, dtype: np.dtype[Any], address: Any, width: Any
    ) -> Iterator[Any]:
        """Where each vector lies in ``width`` numbers of ``dtype`` at ``address``."""
        start = builder.inttoptr(address, _I8.as_pointer())
        for i in range(self.count):
            column = _I64(i * self.lanes)
            if i and i == self.count - 1:
                column = builder.sub(width, _I64(self.lanes))
            byte = builder.gep(start, [builder.mul(column, _I64(dtype.itemsize))])
            yield builder.bitcast(byte, _vector(dtype, self.lanes).as_pointer())

    def parts(self, builder: Any, value: Any) -> list[Any]:
        return [builder.extract_value(value, i) for i in range(self.count)]

    def add(self, builder: Any, x: Any, y: Any) -> Any:
        if self.reduce != "sum":
            return self._extreme(builder, x, y)
        if self.dtype.kind in "fc":
            return builder.fadd(x, y)
        return builder.or_(x, y) if self.dtype.kind == "b" else builder.add(x, y)

    def _extreme(self, builder: Any, x: Any, y: Any) -> Any:
        """NaN wins. LLVM's own intrinsic for that takes twice the instructions."""
        beats = ">" if self.reduce == "max" else "<"
        if (kind := self.dtype.kind) != "f":
            compare = builder.icmp_signed if kind == "i" else builder.icmp_unsigned
            return builder.select(compare(beats, y, x), y, x)
        best = builder.select(builder.fcmp_ordered(beats, y, x), y, x)
        return builder.select(builder.fcmp_unordered("uno", y, y), y, best)

    def widened(self) -> Strip:
        """The same columns in double precision."""
        wide = {"f": np.dtype("f8"), "c": np.dtype("c16")}.get(self.dtype.kind)
        shape = (self.lanes, self.count)
        return Strip(self.source, wide or self.dtype, *shape, self.reduce)


@register_model(Strip)
class _StripModel(models.PrimitiveModel):
    def __init__(self, manager: Any, strip: Strip) -> None:
        super().__init__(manager, strip, ir.ArrayType(strip.vector, strip.count))


def _shuffle(builder: Any, x: Any, y: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(order)), order)
    return builder.shuffle_vector(x, y, mask)


def _broadcast(builder: Any, scalar: Any, vector: ir.VectorType) -> Any:
    first = builder.insert_element(vector(ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, first, first, [0] * vector.count)


def _convert(builder: Any, x: Any, old: np.dtype[Any], new: np.dtype[Any]) -> Any:
    """NumPy's cast of a vector from ``old`` to ``new``."""
    n = x.type.count
    target = ir.VectorType(_scalar(new), n)
    if old.kind == "b":  # NumPy reads any nonzero byte as True
        x = builder.icmp_unsigned("!=", x, x.type(None))
    if x.type != target:
        if old.kind in "fc":
            grows = np.finfo(new).bits > np.finfo(old).bits
            cast = builder.fpext if grows else builder.fptrunc
        elif new.kind in "fc":
            cast = builder.sitofp if old.kind == "i" else builder.uitofp
        else:
            cast = builder.sext if old.kind == "i" else builder.zext
        x = cast(x, target)
    if new.kind == "c" and old.kind != "c":
        x = _shuffle(builder, x, target(None), [j for i in range(n) for j in (i, n)])
    return x


def _fused(builder: Any, x: Any, y: Any, total: Any) -> Any:
    vector = total.type
    name = f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 3), name
    )
    return builder.call(function, [x, y, total])


def _multiply_add(builder: Any, strip: Strip, total: Any, value: Any, row: Any) -> Any:
    vector, kind = strip.vector, strip.dtype.kind
    if kind == "c":
        real = _broadcast(builder, builder.extract_value(value, 0), vector)
        imag = _broadcast(builder, builder.extract_value(value, 1), vector)
        signs = ir.Constant(vector, [-1.0, 1.0] * strip.lanes)
        swapped = _shuffle(builder, row, row, [i ^ 1 for i in range(vector.count)])
        cross = builder.fmul(builder.fmul(imag, signs), swapped)
        return builder.fadd(total, _fused(builder, real, row, cross))
    if kind == "b":
        value = builder.zext(value, _I8)
    value = _broadcast(builder, value, vector)
    if kind != "f":
        return strip.add(builder, total, builder.mul(value, row))
    if strip.reduce != "sum":
        return strip.add(builder, total, builder.fmul(value, row))
    return _fused(builder, value, row, total)


@intrinsic
def zeros(_: Any, reference: Any) -> Any:
    """A strip of the `Strip` type given, to which nothing has been added."""
    strip = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if strip.reduce == "sum":
            return context.get_constant_null(strip)
        number = identity(strip.reduce, strip.dtype)
        return cgutils.pack_array(builder, [strip.vector(number)] * strip.count)

    return strip(reference), generate


@intrinsic
def multiply_add(_: Any, strip: Any, value: Any, address: Any, width: Any) -> Any:
    """``strip + value * row``, for the row of B at ``address``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = strip.pointers(builder, strip.source, args[2], args[3])
        sums = []
        for total, pointer in zip(strip.parts(builder, args[0]), pointers, strict=True):
            row = builder.load(pointer, align=1)
            row = _convert(builder, row, strip.source, strip.dtype)
            sums.append(_multiply_add(builder, strip, total, args[1], row))
        return cgutils.pack_array(builder, sums)

    return strip(strip, value, types.int64, types.int64), generate


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    """``left + right``, in the precision of ``left``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        xs, ys = left.parts(builder, args[0]), right.parts(builder, args[1])
        ys = [_convert(builder, y, right.dtype, left.dtype) for y in ys]
        sums = [left.add(builder, x, y) for x, y in zip(xs, ys, strict=True)]
        return cgutils.pack_array(builder, sums)

    return left(left, right), generate


def _times(builder: Any, strip: Strip, total: Any, x: Any, y: Any) -> Any:
    """``total + x * y``, column by column. ``total`` may be None."""
    kind, places = strip.dtype.kind, range(strip.vector.count)
    if kind == "f":
        return builder.fmul(x, y) if total is None else _fused(builder, x, y, total)
    if kind == "c":
        real, imag = (
            _shuffle(builder, x, x, [i & ~1 | n for i in places]) for n in (0, 1)
        )
        imag = builder.fmul(imag, ir.Constant(strip.vector, [-1.0, 1.0] * strip.lanes))
        cross = builder.fmul(imag, _shuffle(builder, y, y, [i ^ 1 for i in places]))
        term = _fused(builder, real, y, cross)
    else:
        term = builder.mul(x, y)
    return term if total is None else strip.add(builder, total, term)


def _totals(builder: Any, strip: Strip, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's columns. Vectors are halved and joined in pairs."""
    parts = 1 + (strip.dtype.kind == "c")
    group = strip.vector.count
    while group > parts:
        width, group = vectors[0].type.count, group // 2
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        places = range(width * min(len(vectors), 2))
        halves = [[i for i in places if i // group % 2 == n] for n in (0, 1)]
        vectors = [
            strip.add(builder, *(_shuffle(builder, x, y, half) for half in halves))
            for x, y in pairs
        ]
    numbers = [
        builder.extract_element(x, _I32(i))
        for x in vectors
        for i in range(x.type.count)
    ]
    if parts == 2:
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        return [cgutils.make_anonymous_struct(builder, pair) for pair in pairs]
    is_bool = strip.dtype.kind == "b"
    return [builder.trunc(x, ir.IntType(1)) if is_bool else x for x in numbers]


@intrinsic
def dots(_: Any, reference: Any, left: Any, rights: Any, width: Any) -> Any:
    """The inner products of a strip of ``dtype`` with 1, 2 or 4 strips of ``source``.

    They are given by address. Each is summed in the same order, however many there are.
    """
    strip = reference.instance_type
    dtype, vector = strip.dtype, strip.vector
    lanes = ir.VectorType(_I32, vector.count)
    columns = ir.Constant(
        lanes, [n * strip.lanes // lanes.count for n in range(lanes.count)]
    )

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        twice = builder.trunc(
            builder.sub(_I64(strip.count * strip.lanes), args[3]), _I32
        )
        once = builder.icmp_signed(">=", columns, _broadcast(builder, twice, lanes))

        def vectors(source: np.dtype[Any], address: Any) -> Iterator[Any]:
            for i, at in enumerate(strip.pointers(builder, source, address, args[3])):
                x = _convert(builder, builder.load(at, align=1), source, dtype)
                overlaps = i and i == strip.count - 1
                yield builder.select(once, x, vector(None)) if overlaps else x

        rows = [
            vectors(strip.source, y) for y in cgutils.unpack_tuple(builder, args[2])
        ]
        sums = [None] * len(rows)
        for x, *ys in zip(vectors(dtype, args[1]), *rows, strict=True):
            sums = [_times(builder, strip, sums[n], x, y) for n, y in enumerate(ys)]
        totals = _totals(builder, strip, sums)
        return context.make_tuple(builder, signature.return_type, totals)

    result = types.UniTuple(numba.from_dtype(dtype), len(rights))
    addresses = types.UniTuple(types.int64, len(rights))
    return result(reference, types.int64, addresses, types.int64), generate


@intrinsic
def only_if(_: Any, condition: Any, strip: Any) -> Any:
    """``strip``, or else zeros, with no branch to mispredict."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(8 * strip.dtype.itemsize * strip.lanes)
        mask = builder.sext(args[0], bits)
        parts = [builder.bitcast(x, bits) for x in strip.parts(builder, args[1])]
        parts = [builder.bitcast(builder.and_(x, mask), strip.vector) for x in parts]
        return cgutils.pack_array(builder, parts)

    return strip(types.boolean, strip), generate


@intrinsic
def row_at(_: Any, reference: Any, rows: Any, p: Any) -> Any:
    """The address of the row of B that nonzero ``p`` meets, with no branch to mispredict.

    ``rows`` is ``(indices, base, halo, split, stride)``: see `sums`.
    """
    index = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        indices, base, halo, split, stride = cgutils.unpack_tuple(builder, args[1])
        start = builder.inttoptr(indices, context.get_data_type(index).as_pointer())
        j = builder.load(builder.gep(start, [args[2]]), align=1)
        j = context.cast(builder, j, index, types.int64)
        origin = builder.select(builder.icmp_signed("<", j, split), base, halo)
        origin.set_metadata("unpredictable", builder.module.add_metadata([]))
        return builder.add(origin, builder.mul(j, stride))

    return types.int64(reference, types.UniTuple(types.int64, 5), types.int64), generate


@intrinsic
def load(_: Any, reference: Any, address: Any, width: Any) -> Any:
    """The strip of C at ``address``."""
    strip = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = strip.pointers(builder, strip.dtype, args[1], args[2])
        return cgutils.pack_array(builder, [builder.load(p, align=1) for p in pointers])

    return strip(reference, types.int64, types.int64), generate


@intrinsic
def store(_: Any, strip: Any, address: Any, width: Any) -> Any:
    """Write a strip of C to ``address``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = strip.pointers(builder, strip.dtype, args[1], args[2])
        for part, pointer in zip(strip.parts(builder, args[0]), pointers, strict=True):
            builder.store(part, pointer, align=1)

    return types.void(strip, types.int64, types.int64), generate


@intrinsic
def stream(_: Any, strip: Any, address: Any, width: Any) -> Any:
    """`store` whole, aligned cache lines without reading them first. See `fence`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = strip.pointers(builder, strip.dtype, args[1], args[2])
        hint = builder.module.add_metadata([_I32(1)])
        for part, pointer in zip(strip.parts(builder, args[0]), pointers, strict=True):
            builder.store(part, pointer, CACHE_LINE).set_metadata("nontemporal", hint)

    return types.void(strip, types.int64, types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make what was streamed visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, level: Any) -> Any:
    """Start loading the line at ``address``, valid or not, into cache ``level``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, locality, data = _I32(0), _I32(4 - level.literal_value), _I32(1)
        builder.call(hint, [builder.inttoptr(args[0], pointer), read, locality, data])

    return types.void(types.int64, level), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [builder.inttoptr(x, _I8.as_pointer()) for x in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def read(_: Any, reference: Any, address: Any, index: Any) -> Any:
    """Element ``index`` of an array at ``address``, which need not be aligned."""
    scalar = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.inttoptr(args[1], context.get_data_type(scalar).as_pointer())
        pointer = builder.gep(start, [args[2]])
        return context.unpack_value(builder, scalar, pointer, align=1)

    return scalar(reference, types.int64, types.int64), generate


@intrinsic
def write(_: Any, reference: Any, address: Any, value: Any) -> Any:
    """Put a number of the type given at ``address``."""
    scalar = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[1], context.get_data_type(scalar).as_pointer())
        number = context.cast(builder, args[2], value, scalar)
        context.pack_value(builder, scalar, number, pointer, align=1)

    return types.void(reference, types.int64, value), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def call(_: Any, address: Any, arrays: Any, numbers: Any) -> Any:
    """Call the C function at ``address`` with the arrays' addresses, then the numbers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [
            builder.ptrtoint(context.make_array(kind)(context, builder, x).data, _I64)
            for kind, x in zip(
                arrays, cgutils.unpack_tuple(builder, args[1]), strict=True
            )
        ]
        values += cgutils.unpack_tuple(builder, args[2])
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(values))
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    integers = types.UniTuple(types.int64, len(numbers))
    return types.void(types.int64, arrays, integers), generate


@intrinsic
def acquire(_: Any, address: Any) -> Any:
    """The int64 at ``address``, after which all that its writer did before is visible."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], _I64.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def release(_: Any, address: Any, value: Any) -> Any:
    """Write an int64 for `acquire` to read."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], _I64.as_pointer())
        builder.store_atomic(args[1], pointer, "release", 8)

    return types.void(types.int64, types.int64), generate
