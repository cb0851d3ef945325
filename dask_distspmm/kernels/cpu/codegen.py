"""Write LLVM functions with Python's operators and ``with`` blocks.

The product's loop exists once for each shape of a row in registers, and Numba would take
half a second to compile each. Nothing here computes: ``p + 4`` appends an addition to the
function, and returns the `Word` that will hold its result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _operator(name: str, *predicate: str) -> Callable[[Word, Word | int], Word]:
    def emit(x: Word, y: Word | int) -> Word:
        instruction = getattr(x.code.builder, name)
        return Word(x.code, instruction(*predicate, x.value, x.code.word(y).value))

    return emit


class Word:
    """A signed 64-bit integer, which may be an address, or a comparison's result."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> Any:
        return self._value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__ = _operator("sub"), _operator("sdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")

    def is_zero(self) -> Word:
        return _operator("icmp_signed", "==")(self, 0)

    def pinned(self) -> Word:
        """The same value, forced into one register.

        This stops LLVM from folding the sum that made it into the loads that use it.
        """
        nothing = ir.InlineAsm(ir.FunctionType(I64, [I64]), "", "=r,0")
        builder, pure = self.code.builder, ("readnone", "nounwind")
        return Word(self.code, builder.call(nothing, [self.value], attrs=pure))

    def popcount(self) -> Word:
        """The number of bits that are set."""
        return Word(self.code, self.code.builder.ctpop(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a word has no value until its function runs: use Code.when")


class Variable(Word):
    """A word or a vector that can be assigned to. Each use emits a new load."""

    def __init__(self, code: Code, first: Any) -> None:
        with code.builder.goto_entry_block():
            super().__init__(code, code.builder.alloca(self._plain(code, first).type))
        self.set(first)

    @staticmethod
    def _plain(code: Code, x: Any) -> Any:
        return code.word(x).value if isinstance(x, Word | int) else x

    @property
    def value(self) -> Any:
        return self.code.builder.load(self._value)

    def set(self, new: Any) -> None:
        self.code.builder.store(self._plain(self.code, new), self._value)


class Array:
    """An array of integers of ``size`` bytes each, at an address that may be unaligned.

    Integers of under 4 bytes are read as unsigned.
    """

    def __init__(self, address: Word, size: int = 8) -> None:
        self.address, self.size, self.kind = address, size, ir.IntType(8 * size)
        self.code, self.builder = address.code, address.code.builder

    def after(self, n: Word | int) -> Array:
        """The array without its first ``n`` items."""
        return Array(self.address + n * self.size, self.size)

    def _pointer(self, n: Word | int) -> Any:
        start = self.code.pointer(self.address, self.kind)
        return self.builder.gep(start, [self.code.word(n).value], inbounds=True)

    def raw(self, n: Word | int) -> Any:
        """Item ``n`` as an LLVM value of the array's own width, not widened to a `Word`."""
        return self.builder.load(self._pointer(n), align=1)

    def __getitem__(self, n: Word | int) -> Word:
        extend = self.builder.zext if self.size < 4 else self.builder.sext
        return Word(self.code, extend(self.raw(n), I64))

    def __setitem__(self, n: Word | int, x: Any) -> None:
        if isinstance(x, Word | int):
            x = self.builder.trunc(self.code.word(x).value, self.kind)
        self.builder.store(x, self._pointer(n), align=1)

    def at_most(self, length: Word, value: Word) -> Word:
        """Count the items ``<= value`` among the first ``length``, by binary search."""
        code = self.code
        left, right = Variable(code, 0), Variable(code, length)
        with code.repeat(lambda: left < right):
            middle = left + right >> 1
            below = self[middle] <= value
            left.set(code.select(below, middle + 1, left))
            right.set(code.select(below, right, middle))
        return Word(code, left.value)


def define(module: Any, name: str, emit: Callable[..., Any], count: int) -> Any:
    """Add to ``module`` a function of ``count`` words, whose body ``emit`` writes.

    The function returns the word that ``emit`` returns, or else 0.
    """
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    function.attributes.add("nounwind")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    result = emit(code, *(Word(code, x) for x in function.args))
    code.builder.ret(result.value if isinstance(result, Word) else I64(0))
    return function


class Code:
    """Appends instructions and control flow to the body of one function."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def word(self, x: Word | int) -> Word:
        return x if isinstance(x, Word) else Word(self, I64(int(x)))

    def select(self, condition: Word, x: Word | int, y: Word | int) -> Word:
        """``x if condition else y``, with no branch to mispredict."""
        chosen = self.builder.select(*(self.word(w).value for w in (condition, x, y)))
        chosen.set_metadata("unpredictable", self.builder.module.add_metadata([]))
        return Word(self, chosen)

    def least(self, x: Word, y: Word | int) -> Word:
        return self.select(x < y, x, y)

    def most(self, x: Word, y: Word | int) -> Word:
        return self.select(x > y, x, y)

    def flag(self, condition: Word) -> Word:
        """``int(condition)``."""
        return Word(self, self.builder.zext(condition.value, I64))

    def when(self, condition: Word, likely: bool | None = None) -> Any:
        """An ``if``: ``with code.when(condition): ...``."""
        return self.builder.if_then(condition.value, likely)

    def either(self, condition: Word, likely: bool | None = None) -> Any:
        """An ``if`` with an ``else``.

        Write ``with code.either(condition) as (then, otherwise)``, and then a ``with``
        block for each branch.
        """
        return self.builder.if_else(condition.value, likely)

    @contextlib.contextmanager
    def repeat(
        self, condition: Callable[[], Word], vectorized: bool = False
    ) -> Iterator[None]:
        """A ``while`` loop. LLVM may unroll and vectorize it only if ``vectorized``."""
        builder = self.builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().value, body, end)
        builder.position_at_end(body)
        yield
        module = builder.module
        loop = ir.MDValue(module, [], str(len(module.metadata)))
        loop.operands = (loop,)
        if not vectorized:
            loop.operands += (module.add_metadata(["llvm.loop.disable_nonforced"]),)
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(end)

    @contextlib.contextmanager
    def count(
        self,
        start: Word | int,
        stop: Word | int,
        step: Word | int = 1,
        vectorized: bool = False,
    ) -> Iterator[Word]:
        """``for n in range(start, stop, step)``."""
        n = Variable(self, start)
        with self.repeat(lambda: n < stop, vectorized):
            yield Word(self, n.value)
            n.set(n + step)

    def pointer(self, address: Word, kind: Any, byte: Word | int = 0) -> Any:
        start = self.builder.inttoptr(address.value, I8.as_pointer())
        at = self.builder.gep(start, [self.word(byte).value])
        return self.builder.bitcast(at, kind.as_pointer())

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call one of LLVM's intrinsics, or a function of the C library."""
        module = self.builder.module
        kind = ir.FunctionType(result, [x.type for x in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(function, arguments)

    def call_at(self, address: Word, *words: Word | int) -> None:
        """Call the compiled function at ``address``."""
        kind = ir.FunctionType(I64, [I64] * len(words)).as_pointer()
        function = self.builder.inttoptr(address.value, kind)
        self.builder.call(function, [self.word(x).value for x in words])

    def copy(self, target: Word, source: Word, size: Word) -> None:
        ends = (self.pointer(address, I8) for address in (target, source))
        volatile = ir.IntType(1)(0)
        self.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *ends, size.value, volatile)

    def prefetch(self, address: Word, level: int, byte: Word | int = 0) -> None:
        """Start loading a line, valid or not, into that level of the cache."""
        read, locality, data = I32(0), I32(4 - level), I32(1)
        line = self.pointer(address, I8, byte)
        self.call("llvm.prefetch.p0", ir.VoidType(), line, read, locality, data)

    def dispatch(self, cases: Sequence[Callable[..., Any]], *words: Word) -> None:
        """Emit a switch that calls ``cases[words[0]]`` with the remaining words.

        Each case is a separate function, so that it has all the registers to itself.
        """
        builder, (number, *arguments) = self.builder, [word.value for word in words]
        end = builder.append_basic_block()
        switch = builder.switch(number, end)
        for n, case in enumerate(cases):
            function = define(builder.module, f"case{n}", case, len(arguments))
            function.linkage = "internal"
            function.attributes.add("noinline")
            switch.add_case(I64(n), block := builder.append_basic_block())
            builder.position_at_end(block)
            builder.call(function, arguments)
            builder.branch(end)
        builder.position_at_end(end)
