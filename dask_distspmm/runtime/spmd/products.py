"""A rank's blocks in the kernels' form, and one hop of ``A @ X`` or ``A.T @ Y`` on them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.exchange import Exchange
from dask_distspmm.kernels.blocks import Block, columns_of
from dask_distspmm.runtime.local import LocalMatrix, in_batches, stacked
from dask_distspmm.runtime.records import EXCHANGING, MULTIPLYING
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch

#: A slab of `TransposedProduct` has at least this many columns, and nonzeros per row.
_SLAB_COLUMNS, _SLAB_NONZEROS_PER_ROW = 4096, 32
#: Each slab is one more pass over the result.
_MOST_SLABS = 16
#: Converts a block to the kernels' form, an object with ``times`` and ``nbytes``.
Former = Callable[[Block], Any]


class Product:
    """``A @ X`` on one rank. It reads the rank's rows of X and the buffer in place.

    While rows travel from other nodes, the nonzeros that meet own rows are multiplied.
    On one host there is nothing to hide, and one pass over the result is quicker than two.
    """

    name = "A @ X"

    def __init__(
        self, local: LocalMatrix, blocks: Sequence[Block], form: Former
    ) -> None:
        hop, own = local.product, len(local.own)
        self.moved: Any = local.moved and form(local.moved)
        #: Pairs of result rows and block: for the nonzeros that meet the rank's own rows
        #: of X, for those that meet the buffer, and for both together.
        self.near, self.far, self.both = [], [], []
        for rows, batch in in_batches(blocks, local.on_device):
            block = local.renumbered(batch, hop.needed, hop.places)
            if block.shape[1] == own:
                self.near.append((rows, form(block)))
            elif local.overlaps:
                self.near.append((rows, form(columns_of(block, 0, own))))
                self.far.append((rows, form(columns_of(block, own, block.shape[1]))))
            else:
                self.both.append((rows, form(block)))
        parts = [part for _, part in (*self.near, *self.far, *self.both)]
        self.nbytes = sum(part.nbytes for part in (*parts, self.moved) if part)

    def run(
        self, exchange: Exchange | None, watch: Stopwatch, X: Any, out: Any
    ) -> None:
        def make_terms(terms: Any) -> None:
            watch.during(MULTIPLYING, self.moved.times, X, terms)

        if exchange:
            exchange.begin(X, make_terms)
            watch.switch(MULTIPLYING)
        for rows, part in self.near:
            part.times(X, out[rows])
        if exchange:
            watch.switch(EXCHANGING)
            buffer = exchange.end()
            watch.switch(MULTIPLYING)
            for rows, part in self.both:
                part.times(X, out[rows], False, buffer)
            for rows, part in self.far:
                part.times(buffer[: part.shape[1]], out[rows], True)
            exchange.add_sums(out)


class TransposedProduct:
    """``A.T @ Y`` on one rank. It sends others' partial rows, then makes its own meanwhile.

    If the transpose has long rows, each reads from all over Y. So it is cut into *slabs*
    of columns, each of which meets few enough rows of Y for them to stay in the CPU's
    cache.
    """

    name = "A.T @ Y"

    def __init__(
        self, local: LocalMatrix, blocks: Sequence[Block], form: Former
    ) -> None:
        needed, own = local.gather.needed, len(local.own)
        block = local.renumbered(stacked(blocks), needed, np.arange(len(needed)))
        (height, width), per_row = block.shape, block.nnz // max(block.shape[1], 1)
        count = min(height // _SLAB_COLUMNS, per_row // _SLAB_NONZEROS_PER_ROW)
        count = 1 if local.on_device else max(min(count, _MOST_SLABS), 1)
        #: Pairs of Y's rows and slab: for this rank's rows of the result, and for
        #: others'.
        self.near, self.far = [], []
        for span in itertools.pairwise(height * n // count for n in range(count + 1)):
            slab = block.rows(*span).transposed()
            self.near.append((slice(*span), form(slab.rows(0, own))))
            self.far.append((slice(*span), form(slab.rows(own, width))))
        self.nbytes = sum(slab.nbytes for _, slab in self.near + self.far)

    def run(
        self, exchange: Exchange | None, watch: Stopwatch, Y: Any, out: Any
    ) -> None:
        def multiply(slabs: Sequence[tuple[slice, Any]], sums: Any) -> None:
            for n, (rows, slab) in enumerate(slabs):
                slab.times(Y[rows], sums, n > 0)

        if exchange:
            make = functools.partial(watch.during, MULTIPLYING, multiply, self.far)
            exchange.begin(None, make)
            watch.switch(MULTIPLYING)
        multiply(self.near, out)
        if exchange:
            watch.during(EXCHANGING, exchange.end)
            exchange.add_sums(out)
