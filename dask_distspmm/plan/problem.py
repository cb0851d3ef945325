"""`Problem`: the sizes, locations and statistics from which the planner works."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dask_distspmm.plan.network import ETHERNET, Network
from dask_distspmm.plan.statistics import Footprint, distinct

#: A block's place in A: its block row, then its position along that.
Index = tuple[int, int]

#: Guesses, for estimates only, where nothing is known.
_NONZEROS_PER_ROW, _ROWS_PER_BLOCK_ROW, _BYTES_PER_NONZERO = 16, 100_000, 10
#: A B of at most this size is cheap to send even over a slow link: see
#: `Problem.cautious`.
_CHEAP_TO_SEND_BYTES = 256 << 10


@dataclass(frozen=True)
class Job:
    """Blocks of one block row that one task multiplies."""

    block_row: int
    #: The blocks' positions along the block row.
    columns: tuple[int, ...]
    #: None leaves the choice to Dask.
    worker: int | None

    @property
    def id(self) -> Index:
        return self.block_row, self.columns[0]

    @property
    def blocks(self) -> list[Index]:
        return [(self.block_row, j) for j in self.columns]


@dataclass(frozen=True, eq=False)
class Problem:
    """``C = A @ B`` in chunks. Workers are numbers, and an unknown length is NaN."""

    #: A's chunks.
    row_lengths: tuple[float, ...]
    column_lengths: tuple[float, ...]
    #: B's chunks along the contracted axis.
    tile_lengths: tuple[float, ...]
    #: B's entries, and its chunks, across all of its other axes.
    b_columns: float = 1
    panels: int = 1
    #: Bytes of an entry of B and of C.
    b_itemsize: int = 4
    c_itemsize: int = 4
    #: Whether the result is sparse with A's pattern, as in `sddmm`.
    samples: bool = False
    #: A local scheduler counts as one worker.
    network: Network = field(default_factory=Network)
    threads_per_worker: int = 1
    #: Whether a node's workers read each other's rows in shared memory.
    shares_memory: bool = False
    #: The smallest and the largest of the workers' memory limits, in bytes.
    memory: float = math.inf
    most_memory: float = math.inf
    #: Whether A's blocks exist already, so that waiting for all of them costs no memory.
    a_is_held: bool = False
    #: Whether workers hold A's blocks, and so can spill those that don't fit.
    a_is_on_workers: bool = False
    #: Whether B's tiles exist already, and whether they are in the process that computes.
    b_is_held: bool = False
    b_is_at_hand: bool = False
    #: Whether the product is a hop of a loop, and so has no tasks of its own.
    is_loop: bool = False
    #: Whether routes, once worked out, are kept for later products.
    prepared: bool = False
    #: Whether B is made from chunks on workers, so that placing a tile means moving it.
    b_follows_workers: bool = False
    #: Whether `place` has chosen the homes of B's tiles already.
    placed: bool = False
    block_homes: Mapping[Index, int] = field(default_factory=dict)
    #: The worker of each tile that is already on one, by ``(panel, tile)``.
    tile_homes: Mapping[tuple[int, int], int] = field(default_factory=dict)
    #: The sizes of persisted blocks, as the scheduler knows them.
    block_bytes: Mapping[Index, int] = field(default_factory=dict)
    #: Estimated nonzeros of blocks that have no footprints.
    block_nonzeros: Mapping[Index, float] = field(default_factory=dict)
    #: The footprints of the blocks, or else those of their transposes.
    footprints: Mapping[Index, Footprint] | None = None
    row_prints: Mapping[Index, Footprint] | None = None
    #: Blocks that are regrouped from A's transpose have no footprints. For each, these
    #: ranges cover the rows of B that it may use.
    reaches: Mapping[Index, tuple[tuple[int, int], ...]] | None = None

    @cached_property
    def blocks(self) -> list[Index]:
        """The blocks that aren't known to be empty. Each block row keeps at least one."""
        prints, blocks = self.footprints or self.row_prints, []
        for i in range(len(self.row_lengths)):
            block_row = [(i, j) for j in range(len(self.column_lengths))]
            blocks += [
                b for b in block_row if not prints or prints[b].nnz
            ] or block_row[:1]
        return blocks

    @property
    def summed(self) -> bool:
        """Whether a block row has several blocks, and so may have several jobs."""
        return len(self.column_lengths) > 1

    @cached_property
    def sizes_known(self) -> bool:
        """Whether it is known, before computing, which rows each tile holds."""
        return not math.isnan(sum(self.column_lengths) + sum(self.tile_lengths))

    @property
    def cautious(self) -> bool:
        """Whether to minimize the rows between nodes, because that link is unmeasured."""
        unmeasured = self.network.nodes > 1 and self.network.between == ETHERNET
        return unmeasured and self.b_bytes > _CHEAP_TO_SEND_BYTES

    @property
    def lending(self) -> float:
        """The cost of sharing a row as part of a whole tile, relative to packing it.

        A persisted tile is copied to shared memory once, and then serves all later
        products.
        """
        return 1 / 3 if self.tile_homes else 1

    @cached_property
    def b_bytes(self) -> float:
        return sum(self.tile_lengths) * self.b_columns * self.b_itemsize

    @property
    def row_bytes(self) -> float:
        """The bytes in one row of an average panel of B."""
        return self.b_columns * self.b_itemsize / self.panels

    @property
    def result_row_bytes(self) -> float:
        return self.b_columns * self.c_itemsize / self.panels

    @cached_property
    def column_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.column_lengths], dtype="i8")

    @cached_property
    def tile_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.tile_lengths], dtype="i8")

    @cached_property
    def tile_spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.tile_bounds.tolist()))

    def reach(self, blocks: Iterable[Index]) -> np.ndarray:
        """The tiles that some blocks may use, as a mask."""
        bounds = self.tile_bounds
        mask = np.zeros(len(bounds) - 1, bool)
        if self.footprints is not None:
            for i, j in blocks:
                mask |= self.footprints[i, j].tiles(self.column_bounds[j], bounds)
            return mask
        if self.reaches is not None:
            spans = {span for index in blocks for span in self.reaches[index]}
        else:
            spans = {tuple(self.column_bounds[j : j + 2]) for _, j in blocks}
        for start, stop in spans:
            mask |= np.minimum(bounds[1:], stop) > np.maximum(bounds[:-1], start)
        return mask

    def columns(self, index: Index) -> np.ndarray:
        """The sampled rows of B that a block uses."""
        assert self.footprints is not None
        return self.footprints[index].columns() + self.column_bounds[index[1]]

    def height(self, block_row: int) -> float:
        """A block row's rows, or a guess."""
        rows = self.row_lengths[block_row]
        return _ROWS_PER_BLOCK_ROW if math.isnan(rows) else rows

    def nnz(self, index: Index) -> float:
        """A block's nonzeros, or a guess."""
        if prints := self.footprints or self.row_prints:
            return prints[index].nnz
        if index in self.block_nonzeros:
            return self.block_nonzeros[index]
        if index in self.block_bytes:
            return self.block_bytes[index] / _BYTES_PER_NONZERO
        return _NONZEROS_PER_ROW * self.height(index[0]) / len(self.column_lengths)

    def sizes(self, index: Index) -> tuple[float, float, float]:
        """A block's nonzeros, rows and columns."""
        return self.nnz(index), self.height(index[0]), self.column_lengths[index[1]]

    def nbytes(self, index: Index) -> float:
        """A block's bytes as CSR, or a guess."""
        return self.nnz(index) * (4 + self.c_itemsize) + 4 * self.height(index[0])

    def occupied(self, job: Job) -> np.ndarray:
        """The rows in which a job has nonzeros, or all that it may have."""
        prints = [self.row_prints[i] for i in job.blocks] if self.row_prints else []
        if not prints or prints[0].stride > 1:
            return np.arange(int(self.height(job.block_row)))
        return distinct(footprint.columns() for footprint in prints)
