"""Turn a chain's steps into the `Program` that its ranks run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dask_distspmm.array.fusion.steps import Operation, Outline, Place, Step
from dask_distspmm.plan.arrangement import Chunking
from dask_distspmm.runtime.spmd.chain import (
    Apply,
    Multiply,
    Read,
    Take,
    Ufunc,
    Write,
)
from dask_distspmm.runtime.spmd.instructions import Instruction, Program

_TAKES = {Place.TILES: Take(rows_too=True), Place.COLUMNS: Take(rows_too=False)}


class Hop(NamedTuple):
    """A kind of product in a chain."""

    #: The matrix's name, and whether a rank needs the rows of its transpose.
    matrix: tuple[str, bool]
    transposed: bool
    #: The dense operand.
    dense: Outline


class Draft:
    """A chain's instructions, before it is known which ranks hold its inputs and results.

    Each instruction is a "line", and a value is known by the number of the line that
    makes it.
    """

    def __init__(self, steps: Sequence[Step], results: Sequence[Step]) -> None:
        self.results = results
        #: The input steps, each with whether the ranks have tiles of it or all of it.
        self.inputs: list[tuple[Step, bool]] = []
        #: The step of each matrix, by `Hop.matrix`.
        self.matrices: dict[tuple[str, bool], Step] = {}
        #: How often each kind of product, and each operation, is used.
        self.hops: dict[Hop, int] = {}
        self.operations: dict[Operation, int] = {}
        #: The kind of each product, in the order in which they run.
        self.hop_order: list[Hop] = []
        self.constants: list[Any] = []
        #: For each instruction: its action, the numbers of its arguments, and the outline
        #: of its result if that is a tile. Constants count from -1 down for now.
        self.lines: list[tuple[Any, list[int], Outline | None]] = []
        self._numbers: dict[tuple[str, Place], int] = {}
        self._products: dict[Any, tuple[Multiply, Hop]] = {}
        wanted = {step.name: n for n, step in enumerate(results)}
        for step in steps:
            number = self._add(step)
            if step.name in wanted:
                self.lines.append((("write", wanted[step.name]), [number], None))

    def _add(self, step: Step) -> int:
        operation, outline = step.operation, step.outline
        assert operation
        self.operations[operation] = self.operations.get(operation, 0) + 1
        action: Any = operation.action
        if operation.is_product:
            matrix, dense = step.args
            if (key := (action, matrix.name, dense.outline)) not in self._products:
                self._products[key] = self._multiply_by(*key)
            action, hop = self._products[key]
            self.matrices.setdefault(hop.matrix, matrix)
            self.hops[hop] = self.hops.get(hop, 0) + 1
            self.hop_order.append(hop)
            args = [self._value(dense, Place.TILES)]
        else:
            args = [*map(self._value, step.args, operation.places)]
        return self._line(step, outline.place, action, args)

    def _multiply_by(
        self, action: Multiply, name: str, dense: Outline
    ) -> tuple[Multiply, Hop]:
        """The action and the kind of hop for a product with the matrix ``name``.

        ``A.T @ Y`` adds up partial rows from several ranks, which works only for a plain
        sum. Any other reduction needs a copy of the transpose in row blocks.
        """
        needs_transposed_copy = action.transposed and not action.semiring.is_plain
        key, transposed = (
            (name, needs_transposed_copy),
            action.transposed and not needs_transposed_copy,
        )
        number = [*self.matrices, key].index(key)
        hop = Hop(key, transposed, dense)
        return Multiply(number, transposed, action.semiring), hop

    def _line(self, step: Step, place: Place, action: Any, args: list[int]) -> int:
        self.lines.append(
            (action, args, step.outline if place is Place.TILES else None)
        )
        self._numbers[step.name, place] = number = len(self.lines) - 1
        return number

    def _value(self, x: Any, place: Place | None) -> int:
        """The number of argument ``x`` in this ``place``. Adds a line for it if needed."""
        if place is None:
            self.constants.append(x)
            return -len(self.constants)
        if (number := self._numbers.get((x.name, place))) is not None:
            return number
        if place is Place.COLUMNS or (x.name, Place.WHOLE) in self._numbers:
            return self._line(x, place, _TAKES[place], [self._value(x, Place.WHOLE)])
        self.inputs.append((x, place is Place.TILES))
        return self._line(x, place, ("read", len(self.inputs) - 1), [])

    @functools.cached_property
    def tiled(self) -> set[Outline]:
        """The outlines of all values that are divided into tiles."""
        return {outline for _, _, outline in self.lines if outline}

    @property
    def summed(self) -> set[tuple[str, bool]]:
        """The matrices that have an ordinary product, with no ``reduce=`` or the like."""
        return {hop.matrix for x, hop in self._products.values() if x.semiring.is_plain}

    @functools.cached_property
    def columns(self) -> int:
        """How many dense columns can be divided among copies of A; 1 if none can."""
        widths = {outline.width for outline in self.tiled} - {1}
        mixes = any(operation.mixes_columns for operation in self.operations)
        return 1 if mixes or len(widths) != 1 else widths.pop()

    @functools.cached_property
    def _last_uses(self) -> list[list[int]]:
        """For each instruction, the values that no later one reads."""
        last = {n: line for line, (_, args, _) in enumerate(self.lines) for n in args}
        spent: list[list[int]] = [[] for _ in self.lines]
        for n, line in last.items():
            if n >= 0:
                spent[line].append(n)
        return spent

    @functools.cached_property
    def _reused_buffers(self) -> list[int | None]:
        """For each instruction, the value whose memory takes its result, if any."""
        lines = self.lines
        # A tile may be overwritten if it is new, and nothing may have kept a view of it.
        is_own = [isinstance(action, Multiply | Ufunc) for action, _, _ in lines]
        for action, args, _ in lines:
            if isinstance(action, Apply | tuple):
                for n in args:
                    if n >= 0:
                        is_own[n] = False
        outs: list[int | None] = [None] * len(lines)
        for line, (action, _, outline) in enumerate(lines):
            if type(action) is Ufunc:
                own = (n for n in self._last_uses[line] if is_own[n])
                outs[line] = next(
                    (n for n in own if _same_shape_and_dtype(lines[n][2], outline)),
                    None,
                )
        return outs

    @functools.cached_property
    def _outlasting_sweep(self) -> dict[int, int]:
        """The lines whose newly allocated result outlasts their sweep.

        A sweep is a series of ufuncs that runs on one block of rows at a time (see
        `runtime.spmd.instructions`). Each line maps to the first line of its sweep.
        """
        heights = [getattr(action, "height", None) for action, _, _ in self.lines]
        found = {}
        for height, lines in itertools.groupby(
            range(len(heights)), heights.__getitem__
        ):
            if height is not None:
                #: For each live value of the sweep, the line that allocated its memory.
                origins: dict[Any, int] = {}
                for line in (sweep := [*lines]):
                    out = self._reused_buffers[line]
                    origins[line] = line if out is None else origins.get(out, out)
                    for n in self._last_uses[line]:
                        origins.pop(n, None)
                found.update({n: sweep[0] for n in origins.values() if n >= sweep[0]})
        return found

    def peak_bytes(self) -> int:
        """The most bytes in all ranks' tiles at once, apart from inputs and results."""
        sizes = [outline.nbytes if outline else 0 for _, _, outline in self.lines]
        changes = (
            size - sum([sizes[n] for n in spent])
            for size, spent in zip(sizes, [[], *self._last_uses], strict=False)
        )
        totals = [*itertools.accumulate(changes)]
        # A sweep holds all of its arguments and all of its lasting results at once.
        starts = {
            first: totals[first] - sizes[first]
            for first in self._outlasting_sweep.values()
        }
        for line, first in self._outlasting_sweep.items():
            starts[first] += sizes[line]
        return max([*totals, *starts.values()])

    def program(
        self, owners: Callable[[Outline, Step | None], tuple[int, ...]]
    ) -> Program:
        """The finished program. ``owners`` gives the ranks of an array's chunks."""
        first, instructions = len(self.constants), []
        for line, (action, args, _) in enumerate(self.lines):
            if type(action) is tuple:
                action = self._read_or_write(owners, *action)
            args = [n + first for n in args]
            spent = [n + first for n in self._last_uses[line]]
            out = None if (n := self._reused_buffers[line]) is None else n + first
            instructions.append(
                Instruction(action, args, spent, out, line in self._outlasting_sweep)
            )
        return Program(self.constants[::-1], instructions)

    def _read_or_write(
        self, owners: Callable[..., Any], kind: str, n: int
    ) -> Read | Write:
        if kind == "write":
            outline = self.results[n].outline
            chunking = Chunking(outline.chunks, owners(outline, None))
            return Write(n, chunking, outline.place is Place.TILES)
        step, is_tile = self.inputs[n]
        outline = step.outline
        chunking = Chunking(outline.chunks, owners(outline, step) if is_tile else ())
        return Read(n, chunking, outline.meta.dtype, outline.on_device)


def _same_shape_and_dtype(a: Any, b: Any) -> bool:
    return a is b or (a.shape, a.meta.dtype) == (b.shape, b.meta.dtype)
