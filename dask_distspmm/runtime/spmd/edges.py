"""A rank's entries with values that change from call to call, on the loop's own routes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.comm.exchange import Exchange
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import entry_counts
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.local import LocalMatrix, stacked
from dask_distspmm.runtime.records import EXCHANGING, MULTIPLYING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch


class _Entries:
    """The form that a `LocalMatrix` keeps for `Edges`."""

    def __init__(self, local: LocalMatrix, blocks: Sequence[Block]) -> None:
        needed, self.kernels = local.gather.needed, backend(local.on_device)
        self.whole = algebra.canonical(stacked(blocks))
        self.on_host = local.renumbered(self.whole, needed, np.arange(len(needed)))
        self.block = (
            self.kernels.to_block(self.on_host) if local.on_device else self.on_host
        )
        self.counts = entry_counts([self.whole])
        self.values = functools.cache(self.block.data.astype)
        self.nbytes = 3 * self.whole.nbytes  # with the values and the transpose to come

    @functools.cached_property
    def transpose(self) -> tuple[Block, np.ndarray]:
        """With the place in ``block`` of each of its entries."""
        numbered = algebra.with_values(self.on_host, np.arange(self.block.nnz))
        turned = numbered.transposed()
        block = self.kernels.to_block(turned) if self.block.on_device else turned
        return block, turned.data


class Edges:
    """Values come in the order of ``whole``. Dense operands are C-ordered matrices."""

    def __init__(
        self,
        local: LocalMatrix,
        blocks: Sequence[Block],
        comm: Communicator,
        watch: Stopwatch,
        team: Team | None,
    ) -> None:
        self.local, self.watch, self.team = local, watch, team
        self._entries = entries = local.form(Edges, lambda: _Entries(local, blocks))
        #: Canonical, on the host, and with the columns of the whole matrix.
        self.whole = entries.whole
        #: Its columns number this rank's own rows of X, then those of `far_rows`.
        self.block = entries.block
        #: Of each row's entries; and what gives A's own values in some type.
        self.counts, self.values = entries.counts, entries.values
        self.kernels = entries.kernels
        self._exchange = functools.lru_cache(256)(
            functools.partial(_exchange, local, comm)
        )

    def _empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return self.kernels.empty(shape, like.dtype, spare_bytes())

    def far_rows(self, X: Any, name: str) -> Any:
        """A collective: the rows of X that this rank needs of others."""
        exchange = self._exchange(name, False, X.shape[1], X.dtype)
        before, places = self.watch.switch(EXCHANGING), exchange.hop.places
        exchange.begin(X)
        far = self._empty((len(places), X.shape[1]), X)
        self.kernels.take_rows(exchange.end(), places, far)
        exchange.add_sums(None)  # of which there are none
        self.watch.switch(before)
        return far

    def returned(self, sums: Any, name: str) -> Any:
        """A collective, the adjoint of `far_rows`: each row is added at its owner."""

        def copy(terms: Any) -> None:
            terms[...] = sums[len(own) :]

        exchange = self._exchange(name, True, sums.shape[1], sums.dtype)
        before, own = self.watch.switch(EXCHANGING), sums[: len(self.local.own)]
        exchange.begin(None, copy)
        exchange.end()
        exchange.add_sums(own)
        self.watch.switch(before)
        return own

    def times(self, values: Any, X: Any, far: Any, reduce: str = "sum") -> Any:
        return self._product(self.block, values, Rows.of(X, far), reduce)

    def transposed_times(self, values: Any, Y: Any, name: str) -> Any:
        """A collective."""
        (block, order), moved = (
            self._entries.transpose,
            self._empty(values.shape, values),
        )
        self.kernels.take_rows(values, order, moved)
        return self.returned(self._product(block, moved, Rows.of(Y), "sum"), name)

    def _product(self, block: Block, values: Any, rows: Rows, reduce: str) -> Any:
        out = self._empty((block.shape[0], rows.width), values)
        how = {"accumulate": False, "team": self.team, "reduce": reduce}
        before = self.watch.begin_hop()
        self.kernels.multiply(algebra.with_values(block, values), 0, rows, out, **how)
        self.watch.switch(before)
        return out

    def dots(self, left: Any, X: Any, far: Any) -> Any:
        """``left[i] @ X[j]`` for each entry."""
        out = self._empty((self.block.nnz,), left)
        out.fill(min(left.shape[1], 1))
        if left.shape[1]:
            operands = (self.block, 0, Rows.of(X, far), left, out, self.team)
            self.watch.during(MULTIPLYING, self.kernels.sample, *operands)
        return out


def _exchange(
    local: LocalMatrix,
    comm: Communicator,
    name: str,
    back: bool,
    width: int,
    dtype: Any,
) -> Exchange:
    what = f"is at {name}, in {dtype} with {width} columns"
    how = ((width,), dtype, local.on_device, local.narrow, spare_bytes())
    return Exchange(comm, local.transposed if back else local.gather, what, *how)
