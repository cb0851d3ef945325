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
    dense: Outline


class Draft:
    """A program before it is known where its inputs and results lie."""

    def __init__(self, steps: Sequence[Step], results: Sequence[Step]) -> None:
        self.results = results
        #: Each with whether the ranks have tiles of it, or else all of it.
        self.inputs: list[tuple[Step, bool]] = []
        #: Of each matrix, and how often each kind of product and each operation is used.
        self.matrices: dict[tuple[str, bool], Step] = {}
        self.hops: dict[Hop, int] = {}
        self.operations: dict[Operation, int] = {}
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
            args = [self._value(dense, Place.TILES)]
        else:
            args = [*map(self._value, step.args, operation.places)]
        return self._line(step, outline.place, action, args)

    def _multiply_by(
        self, action: Multiply, name: str, dense: Outline
    ) -> tuple[Multiply, Hop]:
        """Only a plain sum is made of the parts of rows that a transpose's ranks have."""
        is_turned = action.transposed and not action.semiring.is_plain
        key, transposed = (name, is_turned), action.transposed and not is_turned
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
        """Of all that the ranks have tiles of."""
        return {outline for _, _, outline in self.lines if outline}

    @property
    def summed(self) -> set[tuple[str, bool]]:
        """The matrices that have a plain product."""
        return {hop.matrix for x, hop in self._products.values() if x.semiring.is_plain}

    @functools.cached_property
    def columns(self) -> int:
        """How many there are to divide among copies of A."""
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
    def _outs(self) -> list[int | None]:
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
                    (n for n in own if _are_alike(lines[n][2], outline)), None
                )
        return outs

    @functools.cached_property
    def _lasting(self) -> dict[int, int]:
        """The ufuncs whose new memory outlasts their sweep, each with the sweep's first."""
        heights = [getattr(action, "height", None) for action, _, _ in self.lines]
        found = {}
        for height, lines in itertools.groupby(
            range(len(heights)), heights.__getitem__
        ):
            if height is not None:
                #: For each of the sweep's values that is alive, the first in its memory.
                origins: dict[Any, int] = {}
                for line in (sweep := [*lines]):
                    out = self._outs[line]
                    origins[line] = line if out is None else origins.get(out, out)
                    for n in self._last_uses[line]:
                        origins.pop(n, None)
                found.update({n: sweep[0] for n in origins.values() if n >= sweep[0]})
        return found

    def peak_bytes(self) -> int:
        """The most that all ranks' tiles take at once, without the inputs and results."""
        sizes = [outline.nbytes if outline else 0 for _, _, outline in self.lines]
        changes = (
            size - sum([sizes[n] for n in spent])
            for size, spent in zip(sizes, [[], *self._last_uses], strict=False)
        )
        totals = [*itertools.accumulate(changes)]
        # A sweep has all that it reads and all that it leaves at once.
        starts = {
            first: totals[first] - sizes[first] for first in self._lasting.values()
        }
        for line, first in self._lasting.items():
            starts[first] += sizes[line]
        return max([*totals, *starts.values()])

    def program(
        self, owners: Callable[[Outline, Step | None], tuple[int, ...]]
    ) -> Program:
        """``owners`` gives the rank of each chunk of a result, or of an input's step."""
        first, instructions = len(self.constants), []
        for line, (action, args, _) in enumerate(self.lines):
            if type(action) is tuple:
                action = self._end(owners, *action)
            args = [n + first for n in args]
            spent = [n + first for n in self._last_uses[line]]
            out = None if (n := self._outs[line]) is None else n + first
            instructions.append(
                Instruction(action, args, spent, out, line in self._lasting)
            )
        return Program(self.constants[::-1], instructions)

    def _end(self, owners: Callable[..., Any], kind: str, n: int) -> Read | Write:
        if kind == "write":
            outline = self.results[n].outline
            chunking = Chunking(outline.chunks, owners(outline, None))
            return Write(n, chunking, outline.place is Place.TILES)
        step, is_tile = self.inputs[n]
        outline = step.outline
        chunking = Chunking(outline.chunks, owners(outline, step) if is_tile else ())
        return Read(n, chunking, outline.meta.dtype, outline.on_device)


def _are_alike(a: Any, b: Any) -> bool:
    return a is b or (a.shape, a.meta.dtype) == (b.shape, b.meta.dtype)
