"""A rank's entries with values that change from call to call, on the loop's own routes."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import entry_counts
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.records import MULTIPLYING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.halo import Halo
from dask_distspmm.runtime.spmd.ranks import Collective, Ranks
from dask_distspmm.runtime.spmd.stopwatch import BACK, OUT


class Edges:
    """Values come in the order of ``whole``. Dense operands are C-ordered matrices."""

    def __init__(
        self, ranks: Ranks, halo: Halo, block: Block, team: Team | None, on_device: bool
    ) -> None:
        self.ranks, self.halo, self.team = ranks, halo, team
        self.kernels = kernels = backend(on_device)
        #: Canonical, on the host, and with the columns of the whole matrix.
        self.whole = algebra.canonical(block)
        self._renumbered = halo.for_transpose(self.whole)
        #: Its columns number this rank's own rows of X, then those of `far_rows`.
        self.block = (
            kernels.to_block(self._renumbered) if on_device else self._renumbered
        )
        self.counts = entry_counts([self.whole])
        #: A's own, in some type.
        self.values = functools.cache(self.block.data.astype)
        self._places = halo.arriving.searchsorted(np.concatenate(halo.needed))
        self._kind = functools.lru_cache(256)(functools.partial(_kind, halo, on_device))

    def _empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return self.kernels.empty(shape, like.dtype, spare_bytes())

    def far_rows(self, X: Any, name: str) -> Any:
        """A collective: the rows of X that this rank needs of others."""

        def pack(node: int, rows: Any) -> None:
            self.kernels.take_rows(X, self.halo.sent[node], rows)

        buffer = self.ranks.exchange(self._kind(name, False, X.shape[1], X.dtype), pack)
        far = self._empty((len(self._places), X.shape[1]), X)
        self.kernels.take_rows(buffer, self._places, far)
        return far

    def returned(self, sums: Any, name: str) -> Any:
        """A collective, the adjoint of `far_rows`: each row is added at its owner."""
        lengths = map(len, (self.halo.own, *self.halo.needed))
        tops = list(itertools.accumulate(lengths))

        def fill(node: int, rows: Any) -> None:
            rows[...] = sums[tops[node] : tops[node + 1]]

        kind, own = self._kind(name, True, sums.shape[1], sums.dtype), sums[: tops[0]]
        buffer = self.ranks.exchange(kind, fill)
        for place, rows in self.halo.returns:
            self.kernels.add_rows(own, rows, buffer[place])
        return own

    def times(self, values: Any, X: Any, far: Any, reduce: str = "sum") -> Any:
        return self._product(self.block, values, Rows.of(X, far), reduce)

    def transposed_times(self, values: Any, Y: Any, name: str) -> Any:
        """A collective."""
        (block, order), moved = self._transpose, self._empty(values.shape, values)
        self.kernels.take_rows(values, order, moved)
        return self.returned(self._product(block, moved, Rows.of(Y), "sum"), name)

    def _product(self, block: Block, values: Any, rows: Rows, reduce: str) -> Any:
        out = self._empty((block.shape[0], rows.width), values)
        how = {"accumulate": False, "team": self.team, "reduce": reduce}
        before = self.ranks.watch.begin_hop()
        self.kernels.multiply(algebra.with_values(block, values), 0, rows, out, **how)
        self.ranks.watch.switch(before)
        return out

    @functools.cached_property
    def _transpose(self) -> tuple[Block, np.ndarray]:
        """With the place in ``block`` of each of its entries."""
        numbered = algebra.with_values(self._renumbered, np.arange(self.block.nnz))
        turned = numbered.transposed()
        block = self.kernels.to_block(turned) if self.block.on_device else turned
        return block, turned.data

    def dots(self, left: Any, X: Any, far: Any) -> Any:
        """``left[i] @ X[j]`` for each entry."""
        out = self._empty((self.block.nnz,), left)
        out.fill(min(left.shape[1], 1))
        if left.shape[1]:
            operands = (self.block, 0, Rows.of(X, far), left, out, self.team)
            self.ranks.watch.during(MULTIPLYING, self.kernels.sample, *operands)
        return out


def _kind(
    halo: Halo, on_device: bool, name: str, returns: bool, width: int, dtype: Any
) -> Collective:
    rows, arriving = (
        (halo.needed, halo.needing) if returns else (halo.sent, halo.sending)
    )
    what = f"is at {name}, in {dtype} with {width} columns"
    how = ((width,), dtype, on_device, BACK if returns else OUT)
    return Collective(what, [*map(len, rows)], arriving, *how)
