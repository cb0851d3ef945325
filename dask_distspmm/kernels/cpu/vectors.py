"""Explicit SIMD: a piece of one row of C, held in registers.

A `RegisterBlock` is ``count`` LLVM vectors of ``lanes`` columns each. They sit side by
side, except that the last is moved left to end at the register block's last column. Seven
columns in vectors of four are columns 0-3 and 3-6: column 3 is computed twice, to the
same bits. So any width needs neither masks nor a scalar remainder, and nothing here is
specific to one instruction set.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.cpu.codegen import I32, Array, Code, Variable, Word
from dask_distspmm.kernels.reductions import identity

Vectors = list[Any]
#: Given as the dtype of a block's indices, this says that each is the address of a row.
ADDRESS = np.dtype("u8")


class Shape(NamedTuple):
    """The shape of a register block: ``vectors`` registers of ``lanes`` columns each."""

    lanes: int
    vectors: int

    @classmethod
    def of(cls, columns: int, most_lanes: int) -> Shape:
        lanes = min(most_lanes, 1 << columns.bit_length() - 1)
        return cls(lanes, -(-columns // lanes))


def _scalar(dtype: np.dtype[Any]) -> ir.Type:
    """LLVM's type for one number, or for one half of a complex number."""
    if dtype != computing_dtype(dtype):  # it would be read as another type
        raise TypeError(f"the kernels can't read {dtype}")
    if dtype.kind in "fc":
        return ir.FloatType() if np.finfo(dtype).bits == 32 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


@dataclass(frozen=True)
class RegisterBlock:
    """Emits SIMD arithmetic in ``dtype``, on lists of vectors of one `Shape`.

    `add` follows ``reduce``, so it may take a maximum or a minimum. `times` follows
    ``combine``, so it may make terms other than products.
    """

    code: Code
    dtype: np.dtype[Any]
    shape: Shape
    reduce: str = "sum"
    combine: str = "multiply"

    @property
    def builder(self) -> Any:
        return self.code.builder

    @property
    def vector(self) -> ir.VectorType:
        parts = 1 + (self.dtype.kind == "c")
        return ir.VectorType(_scalar(self.dtype), self.shape.lanes * parts)

    def holding(self, dtype: np.dtype[Any]) -> RegisterBlock:
        return replace(self, dtype=dtype)

    def widened(self) -> RegisterBlock:
        """The same columns in double precision."""
        wide = {"f": "f8", "c": "c16"}.get(self.dtype.kind, self.dtype)
        return self.holding(np.dtype(wide))

    def places(self, columns: Word | int, lead: Word | None = None) -> list[Any]:
        """The first column of each vector, for a block that is ``columns`` wide.

        Given a ``lead`` (see `Tuning`), the second vector starts at that column instead
        of at ``lanes``, and the inner vectors come as pairs of the lead and an offset
        from it.
        """
        lanes, count = self.shape
        inner = [
            n * lanes if lead is None else (lead, (n - 1) * lanes)
            for n in range(1, count - 1)
        ]
        return [0, *inner, columns - lanes][:count]

    def zeros(self) -> Vectors:
        """Vectors filled with the identity of ``reduce``."""
        number = None if self.reduce == "sum" else identity(self.reduce, self.dtype)
        return [self.vector(number)] * self.shape.vectors

    def _pointers(self, address: Word, places: Sequence[Any]) -> Vectors:
        """A pointer to each vector, as a base and a constant offset where possible.

        Intel's cores split a multiply-add in two if its address has an index register.
        """
        size, pointers, led = self.dtype.itemsize, [], None
        for place in places:
            start = address
            if isinstance(place, tuple):
                if led is None:
                    led = (address + place[0] * size).pinned()
                start, place = led, place[1]
            pointers.append(self.code.pointer(start, self.vector, place * size))
        return pointers

    def load(
        self, address: Word, places: Sequence[Word | int], source: Any = None
    ) -> Vectors:
        """Load vectors, and convert them from the dtype ``source`` if one is given."""
        given = self if source is None else self.holding(source)
        pointers = given._pointers(address, places)
        return self.cast([self.builder.load(p, align=1) for p in pointers], given)

    def store(self, xs: Vectors, address: Word, places: Sequence[Word | int]) -> None:
        for x, pointer in zip(xs, self._pointers(address, places), strict=True):
            self.builder.store(x, pointer, align=1)

    def stream(self, xs: Vectors, address: Word) -> None:
        """Store aligned vectors past the cache (non-temporal). A fence must follow."""
        lanes, count = self.shape
        hint = self.builder.module.add_metadata([I32(1)])
        pointers = self._pointers(address, range(0, lanes * count, lanes))
        for x, pointer in zip(xs, pointers, strict=True):
            stored = self.builder.store(x, pointer, lanes * self.dtype.itemsize)
            stored.set_metadata("nontemporal", hint)

    def shuffle(self, x: Any, y: Any, order: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return self.builder.shuffle_vector(x, y, mask)

    def broadcast(self, values: Word, p: Word | int) -> Any:
        """Broadcast element ``p`` of the array at ``values`` to every lane."""
        one = replace(self, shape=Shape(1, 1))
        (x,) = one.load(values, [p])
        return self.lane(x, 0)

    def lane(self, x: Any, n: int) -> Any:
        """Broadcast lane ``n`` of a vector of any length to every lane."""
        parts = self.vector.count // self.shape.lanes
        return self.shuffle(
            x, x, [*range(n * parts, (n + 1) * parts)] * self.shape.lanes
        )

    def cast(self, xs: Vectors, old: RegisterBlock) -> Vectors:
        """Convert vectors from the dtype of ``old``, as NumPy's ``astype`` would."""
        return [self._cast(x, old.dtype) for x in xs]

    def _cast(self, x: Any, old: np.dtype[Any]) -> Any:
        builder, new, n = self.builder, self.dtype, x.type.count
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
            x = self.shuffle(x, target(None), [j for i in range(n) for j in (i, n)])
        return x

    def add(self, xs: Vectors, ys: Vectors) -> Vectors:
        return [self._add(x, y) for x, y in zip(xs, ys, strict=True)]

    def _plus(self, x: Any, y: Any) -> Any:
        """NumPy's ``x + y``, whatever ``reduce`` is."""
        builder, kind = self.builder, self.dtype.kind
        add = builder.or_ if kind == "b" else builder.add
        return builder.fadd(x, y) if kind in "fc" else add(x, y)

    def _add(self, x: Any, y: Any) -> Any:
        builder, kind = self.builder, self.dtype.kind
        if self.reduce == "sum":
            return self._plus(x, y)
        beats = ">" if self.reduce == "max" else "<"
        if kind != "f":
            compare = builder.icmp_signed if kind == "i" else builder.icmp_unsigned
            return builder.select(compare(beats, y, x), y, x)
        # NaN wins. LLVM's own intrinsic for that takes twice the instructions.
        best = builder.select(builder.fcmp_ordered(beats, y, x), y, x)
        return builder.select(builder.fcmp_unordered("uno", y, y), y, best)

    def normalized(self, totals: Vectors, is_wide: bool = False) -> Vectors:
        """Normalize finished sums, so that every kernel gives the same bits.

        Every NaN becomes NumPy's NaN. If ``is_wide``, -0 also becomes 0: a wide row's sum
        may underflow to -0, which the padding in `panels` would turn into 0.
        """
        xs = self.add(totals, self.zeros()) if is_wide else totals
        return self.with_one_nan(totals, xs)

    def with_one_nan(self, totals: Vectors, xs: Vectors) -> Vectors:
        """``xs``, but NumPy's NaN wherever a total is NaN.

        Which of two NaNs an operation keeps is up to the compiler, so kernels would differ.
        """
        if self.dtype.kind not in "fc":
            return xs
        builder, nan = self.builder, self.vector(np.nan)
        masks = (builder.fcmp_unordered("uno", total, total) for total in totals)
        return [builder.select(mask, nan, x) for mask, x in zip(masks, xs, strict=True)]

    def times(self, x: Any, ys: Vectors, totals: Vectors | None = None) -> Vectors:
        """``totals + x * ys``, for one vector ``x``."""
        pairs = zip(ys, totals or [None] * len(ys), strict=True)
        return [self._times(x, y, total) for y, total in pairs]

    def _times(self, x: Any, y: Any, total: Any) -> Any:
        builder, vector, kind = self.builder, self.vector, self.dtype.kind
        if self.combine != "multiply":
            term = self._plus(x, y) if self.combine == "add" else y
        elif kind == "c":
            lanes = range(vector.count)
            real = self.shuffle(x, x, [i & ~1 for i in lanes])
            imag = self.shuffle(x, x, [i | 1 for i in lanes])
            imag = builder.fmul(imag, vector([-1.0, 1.0] * self.shape.lanes))
            cross = builder.fmul(imag, self.shuffle(y, y, [i ^ 1 for i in lanes]))
            term = self._fused(real, y, cross)
        elif kind == "f" and total is not None and self.reduce == "sum":
            return self._fused(x, y, total)
        else:
            term = builder.fmul(x, y) if kind == "f" else builder.mul(x, y)
        return term if total is None else self._add(total, term)

    def _fused(self, *operands: Any) -> Any:
        name = f"llvm.fmuladd.v{self.vector.count}{self.vector.element.intrinsic_name}"
        return self.code.call(name, self.vector, *operands)

    def mask_from(self, first: Word) -> Any:
        """A mask for `masked` that keeps the lanes from ``first`` (0 to ``lanes``) on."""
        size = self.shape.lanes * self.dtype.itemsize
        at = self._mask_table(size) + size - first * self.dtype.itemsize
        return self.builder.load(self.code.pointer(at, self._bits()), align=1)

    def masks_of_last(self, kept: Word, count: int) -> Vectors:
        """``count`` masks for `masked`. The last ``kept`` keep all, and the others none."""
        size, bits = self.shape.lanes * self.dtype.itemsize, self._bits()
        at = self._mask_table(count * size) + kept * size
        pointers = [self.code.pointer(at, bits, n * size) for n in range(count)]
        return [self.builder.load(pointer, align=1) for pointer in pointers]

    def masked(self, xs: Vectors, mask: Any) -> Vectors:
        """Zero the lanes that ``mask`` doesn't keep, even if they hold NaN."""
        builder = self.builder
        kept = (builder.and_(builder.bitcast(x, mask.type), mask) for x in xs)
        return [builder.bitcast(x, self.vector) for x in kept]

    def _bits(self) -> ir.VectorType:
        bits = 8 * self.dtype.itemsize * self.shape.lanes // self.vector.count
        return ir.VectorType(ir.IntType(bits), self.vector.count)

    def _mask_table(self, size: int) -> Word:
        """The address of ``size`` bytes of zeros, followed by as many of ones."""
        module, name = self.builder.module, f"steps{size}"
        if name not in module.globals:
            kind = ir.ArrayType(ir.IntType(8), 2 * size)
            table = ir.GlobalVariable(module, kind, name)
            table.initializer = kind(bytearray(size) + b"\xff" * size)
            table.linkage, table.global_constant, table.align = "internal", True, 64
        address = self.builder.ptrtoint(module.globals[name], ir.IntType(64))
        return Word(self.code, address).pinned()

    def totals(self, vectors: Vectors) -> Any:
        """Sum the lanes of each of 1, 2 or 4 vectors, and return the sums as one vector.

        Vectors are halved and joined in pairs, so the order of a vector's additions
        doesn't depend on how many vectors there are.
        """
        parts, group = self.vector.count // self.shape.lanes, self.vector.count
        while group > parts:
            width, group = vectors[0].type.count, group // 2
            pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            places = range(width * min(len(vectors), 2))
            halves = [[i for i in places if i // group % 2 == n] for n in (0, 1)]
            vectors = [
                self._add(*(self.shuffle(x, y, half) for half in halves))
                for x, y in pairs
            ]
        return self.joined(vectors)

    def joined(self, vectors: Vectors) -> Any:
        """Concatenate 1, 2 or 4 vectors."""
        while len(vectors) > 1:
            both = range(2 * vectors[0].type.count)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(x, y, both) for x, y in pairs]
        return vectors[0]


class Sums:
    """A mutable register block, which starts at the identity of its reduction."""

    def __init__(self, regs: RegisterBlock) -> None:
        self.variables = [Variable(regs.code, x) for x in regs.zeros()]

    def get(self) -> Vectors:
        return [variable.value for variable in self.variables]

    def set(self, xs: Vectors) -> None:
        for variable, x in zip(self.variables, xs, strict=True):
            variable.set(x)


class Entries(NamedTuple):
    """A block's column indices, and the addresses of the rows of B that they select.

    The row for index ``j`` is at ``base + j * stride``. If there is a halo, the rows from
    ``j = split`` on are at ``halo + j * stride``.
    """

    indices: Array
    base: Word
    stride: Word | int
    halo: Word | None = None
    split: Word | int = 0

    @classmethod
    def of(
        cls,
        index: np.dtype[Any],
        indices: Word,
        base: Word,
        stride: Word | int,
        *halo: Word,
    ) -> Entries:
        step = 1 if index == ADDRESS else stride
        return cls(Array(indices, index.itemsize), base, step, *halo)

    def row(self, p: Word) -> Word:
        """The address of the row of B that nonzero ``p`` meets."""
        code, j = self.base.code, self.indices[p]
        if self.halo is None:
            return self.base + j * self.stride
        return code.select(j < self.split, self.base, self.halo) + j * self.stride

    def moved(self, size: Word) -> Entries:
        """The same entries, with every address ``size`` bytes further along its row."""
        halo = None if self.halo is None else self.halo + size
        return self._replace(base=self.base + size, halo=halo)
