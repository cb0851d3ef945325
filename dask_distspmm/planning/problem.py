"""A product as the planner sees it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dask_distspmm.planning.statistics import Footprint

#: A block's place in A: its strip of rows, then its position along the strip.
Index = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Problem:
    """``C = A @ B`` in chunks. Workers are numbers, and an unknown length is NaN."""

    #: A's chunks.
    row_lengths: tuple[float, ...]
    column_lengths: tuple[float, ...]
    #: B's chunks along the contracted axis.
    tile_lengths: tuple[float, ...]
    #: How many chunks B has across its other axes.
    panels: int = 1
    b_bytes: float = 0
    #: 1 where all threads share memory.
    workers: int = 1
    threads_per_worker: int = 1
    #: Whether A is in memory anyway, so that waiting for all of it costs none.
    a_is_held: bool = False
    block_homes: Mapping[Index, int] = field(default_factory=dict)
    #: By panel, then tile.
    tile_homes: Mapping[tuple[int, int], int] = field(default_factory=dict)
    footprints: Mapping[Index, Footprint] | None = None

    @cached_property
    def blocks(self) -> list[Index]:
        grid = range(len(self.row_lengths)), range(len(self.column_lengths))
        return list(itertools.product(*grid))

    @cached_property
    def sizes_known(self) -> bool:
        """Whether it is known, before computing, which rows each tile holds."""
        return not math.isnan(sum(self.column_lengths) + sum(self.tile_lengths))

    @cached_property
    def column_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.column_lengths], dtype="i8")

    @cached_property
    def tile_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.tile_lengths], dtype="i8")

    def demand(self, index: Index) -> np.ndarray:
        """The tiles that a block may use, as a mask."""
        j = index[1]
        start, bounds = self.column_bounds[j], self.tile_bounds
        if self.footprints is not None:
            return self.footprints[index].tiles(start, bounds)
        stop = self.column_bounds[j + 1]
        return np.minimum(bounds[1:], stop) > np.maximum(bounds[:-1], start)
