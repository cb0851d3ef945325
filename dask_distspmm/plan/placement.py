"""Where blocks of A and tiles of B live.

A chunk that is already on a worker stays there. Other blocks are shared out in
consecutive runs, since neighbouring rows tend to use the same rows of B. Other tiles go
to the worker that is most likely to need them.
"""

from __future__ import annotations

import numpy as np

from dask_distspmm.plan.cuts import assigned
from dask_distspmm.plan.problem import Index, Problem


def place_blocks(problem: Problem) -> dict[Index, int]:
    """A worker for each block, in equal shares."""
    blocks = in_order(problem)
    known = bool(problem.footprints or problem.row_prints)
    work = [problem.nnz(index) * known for index in blocks]
    shares = zip(blocks, assigned(work, problem.network.workers), strict=True)
    return {index: problem.block_homes.get(index, w) for index, w in shares}


def in_order(problem: Problem) -> list[Index]:
    """The blocks, by columns if there are too few block rows to share out."""
    by_columns = len(problem.row_lengths) < problem.network.workers
    return sorted(problem.blocks, key=lambda index: index[:: -1 if by_columns else 1])


def place_tiles(problem: Problem, blocks: dict[Index, int], in_turn: bool) -> list[int]:
    """An owner for each tile along B's contracted axis, for tiles not yet on a worker.

    A tile goes to the owner of the block that its middle meets on A's diagonal. The
    result of a square A is laid out in just this way, so ``A @ (A @ X)`` finds its
    tiles in place. But if blocks were shared out ``in_turn``, a tile that spans several has
    no such owner, and following the diagonal could put every tile on one worker.
    """
    tiles = len(problem.tile_lengths)
    if in_turn and tiles < max(len(problem.row_lengths), len(problem.column_lengths)):
        return [tile % problem.network.workers for tile in range(tiles)]
    bounds = problem.tile_bounds
    middles = (bounds[:-1] + bounds[1:]) / 2
    columns = problem.column_bounds[1:-1].searchsorted(middles, "right")
    heights = np.array(problem.row_lengths, float)
    if np.isnan(heights).any():
        heights[:] = 1
    ends = heights.cumsum()
    block_rows = ends[:-1].searchsorted(
        middles * ends[-1] / max(bounds[-1], 1), "right"
    )
    by_block_row = {i: worker for (i, _), worker in blocks.items()}
    diagonal = zip(block_rows.tolist(), columns.tolist(), strict=True)
    return [blocks.get((i, j), by_block_row[i]) for i, j in diagonal]
