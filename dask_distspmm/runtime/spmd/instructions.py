"""Run a chain's instructions on one rank.

A *sweep* is a series of ufuncs on equally tall tiles. The whole series is applied to one
block of rows, and then to the next. So each ufunc finds its input in the CPU's cache, and
temporaries never exist in full. Tiles that fit in the last-level cache aren't cut into
blocks, but only divided among the threads.
"""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.processor import caches
from dask_distspmm.kernels.teams import Team, even_cuts, in_slices

#: A block of rows is sized so that this many fit in the L2 cache.
_CACHED_BLOCKS = 2


class Instruction(NamedTuple):
    #: A `chain.Action`.
    action: Any
    #: Indices into the list of values: the program's constants, then each instruction's
    #: result.
    args: Sequence[int]
    #: The values that nothing reads afterwards, and one of them that the result may
    #: overwrite.
    spent: Sequence[int]
    out: int | None
    #: Whether a ufunc needs new memory for a value that outlasts its sweep.
    is_lasting: bool


class Program(NamedTuple):
    constants: Sequence[Any]
    instructions: Sequence[Instruction]

    def run(self, functions: Callable[[Any], Any], team: Team | None) -> None:
        """Run all instructions. ``functions(action)`` gives the function for an action."""
        values = list(self.constants)
        for height, group in itertools.groupby(self.instructions, _height):
            series = [*group]
            if height is not None and _sweep(series, values, team):
                continue
            for action, args, spent, out, _ in series:
                function, given = functions(action), map(values.__getitem__, args)
                values.append(
                    function(*given)
                    if out is None
                    else function(*given, out=values[out])
                )
                for n in spent:
                    values[n] = None


def _height(instruction: Instruction) -> int | None:
    return instruction.action.height


def _sweep(series: Sequence[Instruction], values: list[Any], team: Team | None) -> bool:
    """Run a series of ufuncs in blocks, and append the results to ``values``.

    Returns False, and does nothing, if applying each ufunc to whole tiles is better.
    """
    if len(series) == 1 and team is None:
        return False
    first, opening = len(values), series[0]
    tile = values[opening.args[opening.action.are_tiles.index(True)]]
    height, row_bytes = len(tile), max(step.action.row_bytes for step in series)
    cuts, count = even_cuts(height, height * row_bytes, team), height
    if len(series) > 1 and height * row_bytes > caches().last:
        # Each ufunc call takes the GIL, so with more threads the blocks are larger.
        size = caches().second // _CACHED_BLOCKS * max(team.size // 2 if team else 1, 1)
        count = max(size // row_bytes, 1)
    if is_on_device(tile) or (count >= height and len(cuts) == 2):
        return False
    read = {n: values[n] for step in series for n in step.args if n < first}
    pairs = (zip(step.args, step.action.are_tiles, strict=True) for step in series)
    tiles = {n for n, is_tile in itertools.chain(*pairs) if is_tile and n < first}
    lasting: dict[int, np.ndarray] = {}

    def apply(rows: slice) -> dict[int, Any]:
        block: dict[Any, Any] = read | {n: read[n][rows] for n in tiles}
        for n, (action, args, _, out, _) in enumerate(series, first):
            target = lasting[n][rows] if n in lasting else block.get(out)
            block[n] = action.function(*[block[k] for k in args], out=target)
        return block

    # A run on no rows gives each result's dtype and trailing shape.
    outlines = apply(slice(0))
    for n, step in enumerate(series, first):
        if step.is_lasting:
            lasting[n] = np.empty((height, *outlines[n].shape[1:]), outlines[n].dtype)

    def some_rows(start: int, stop: int) -> None:
        for top in range(start, stop, count):
            apply(slice(top, min(top + count, stop)))

    context = (
        contextvars.copy_context()
    )  # carries NumPy's errstate to the other threads
    in_slices(lambda *ends: context.copy().run(some_rows, *ends), cuts, team)
    for n, step in enumerate(series, first):
        values.append(lasting.get(n) if step.out is None else values[step.out])
        for spent in step.spent:
            values[spent] = None
    return True
