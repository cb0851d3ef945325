"""A rank's block in the kernels' form, and what it does for ``A @ X`` and ``A.T @ Y``."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.records import MULTIPLYING
from dask_distspmm.runtime.spmd.halo import Halo
from dask_distspmm.runtime.spmd.ranks import Collective, Ranks
from dask_distspmm.runtime.spmd.stopwatch import BACK, OUT

#: A slab has at least so many columns, and so many nonzeros in its average row.
_SLAB_COLUMNS, _SLAB_NONZEROS_PER_ROW = 4096, 32
_MOST_SLABS = 16


class Product:
    """Each owner packs what others need. Own rows and the buffer are read where they lie.

    While rows travel from other nodes, the nonzeros that meet own rows are multiplied.
    On one host there is nothing to hide, and one pass over the result is quicker than two.
    """

    name, way = "A @ X", OUT

    def __init__(
        self, ranks: Ranks, halo: Halo, block: Block, team: Team | None, on_device: bool
    ) -> None:
        self.ranks, self.halo, self.kernels = ranks, halo, backend(on_device)
        self.sending, self.arriving = [len(rows) for rows in halo.sent], halo.sending
        blocks = [halo.for_product(block)]
        if len(ranks.nodes) > 1 and blocks[0].shape[1] > len(halo.own):
            blocks = _split(blocks[0], len(halo.own))
        self.near, *self.far = (self.kernels.Repeated(part, team) for part in blocks)

    def run(self, kind: Collective, X: Any, out: Any) -> None:
        def pack(node: int, rows: Any) -> None:
            self.kernels.take_rows(X, self.halo.sent[node], rows)

        if self.ranks.count == 1:
            self.ranks.check()
            self.near.times(X, out)
        elif len(self.ranks.nodes) == 1:
            self.near.times(X, out, False, self.ranks.exchange(kind, pack))
        else:
            near = functools.partial(self.near.times, X, out)
            buffer = self.ranks.exchange(kind, pack, near)
            for far in self.far:
                far.times(buffer, out, True)


def _split(block: Block, columns: int) -> list[Block]:
    """So many columns, and the rest. Each keeps its duplicates."""
    parts, is_far = [], block.indices >= columns
    for chosen, start, stop in (~is_far, 0, columns), (is_far, columns, block.shape[1]):
        entries = np.flatnonzero(chosen)
        arrays = (block.indices[entries] - start, block.data[entries])
        shape = (block.shape[0], stop - start)
        parts.append(Block.of(entries.searchsorted(block.indptr), *arrays, shape))
    return parts


class TransposedProduct:
    """Each rank makes partial rows for their owners, who add them in the ranks' order.

    A transpose of long rows reads all over Y in every row. So it is cut into slabs of
    columns, each of which meets few enough rows for them to stay in the CPU's cache.
    """

    name, way = "A.T @ Y", BACK

    def __init__(
        self, ranks: Ranks, halo: Halo, block: Block, team: Team | None, on_device: bool
    ) -> None:
        self.ranks, self.halo, self.kernels = ranks, halo, backend(on_device)
        self.sending, self.arriving = [len(rows) for rows in halo.needed], halo.needing
        block = halo.for_transpose(block)
        height, per_row = block.shape[0], block.nnz // max(block.shape[1], 1)
        count = min(height // _SLAB_COLUMNS, per_row // _SLAB_NONZEROS_PER_ROW)
        count = 1 if on_device else max(min(count, _MOST_SLABS), 1)
        tops = list(itertools.accumulate([len(halo.own), *self.sending], initial=0))
        #: For its own rows and then for each node: the slabs, each with its rows of Y.
        self.parts: list[list[tuple[slice, Any]]] = [[] for _ in tops[1:]]
        for span in itertools.pairwise(height * n // count for n in range(count + 1)):
            slab = block.rows(*span).transposed()
            for part, rows in zip(self.parts, itertools.pairwise(tops), strict=True):
                part.append(
                    (slice(*span), self.kernels.Repeated(slab.rows(*rows), team))
                )

    def run(self, kind: Collective, Y: Any, out: Any) -> None:
        def multiply(node: int, sums: Any) -> None:
            for n, (rows, slab) in enumerate(self.parts[node + 1]):
                slab.times(Y[rows], sums, n > 0)

        fill = functools.partial(self.ranks.watch.during, MULTIPLYING, multiply)
        buffer = self.ranks.exchange(kind, fill, functools.partial(multiply, -1, out))
        for place, rows in self.halo.returns:
            self.kernels.add_rows(out, rows, buffer[place])
