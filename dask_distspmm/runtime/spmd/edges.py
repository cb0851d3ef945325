"""`Edges`: a rank's nonzeros with values that change from call to call, as in attention.

The pattern is A's, so these operations use the routes that the loop already has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.comm.exchange import Exchange
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import entry_counts
from dask_distspmm.kernels.reductions import PLUS_TIMES, Semiring
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.local import LocalMatrix, stacked
from dask_distspmm.runtime.records import EXCHANGING, MULTIPLYING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch


class _Entries:
    """A rank's block in canonical CSR, which its `LocalMatrix` caches for `Edges`."""

    def __init__(self, local: LocalMatrix, blocks: Sequence[Block]) -> None:
        needed, self.kernels = local.gather.needed, backend(local.on_device)
        self.whole = algebra.canonical(stacked(blocks))
        self.on_host = local.renumbered(self.whole, needed, np.arange(len(needed)))
        self.block = (
            self.kernels.to_block(self.on_host) if local.on_device else self.on_host
        )
        self.counts = entry_counts([self.whole])
        self.values = functools.cache(self.block.data.astype)
        self.nbytes = 3 * self.whole.nbytes  # allowing for the values and the transpose

    @functools.cached_property
    def transpose(self) -> tuple[Block, np.ndarray]:
        """The transposed block, and the position in ``block`` of each of its entries."""
        numbered = algebra.with_values(self.on_host, np.arange(self.block.nnz))
        turned = numbered.transposed()
        block = self.kernels.to_block(turned) if self.block.on_device else turned
        return block, turned.data


class Edges:
    """Kernels on a rank's entries, whose values are given in the order of ``whole``.

    Dense operands are C-ordered matrices. With several heads, values have a column for
    each, and dense operands have the shape (rows, heads, features). Rows travel once, and
    the kernels take one head at a time.
    """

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
        #: The rank's rows in canonical CSR, on the host, with global column numbers.
        self.whole = entries.whole
        #: The same with local column numbers: the rank's own rows of X, then its
        #: `far_rows`.
        self.block = entries.block
        #: The entries in each row; and a function that gives A's own values in some
        #: dtype.
        self.counts, self.values = entries.counts, entries.values
        self.kernels = entries.kernels
        self._exchange = functools.lru_cache(256)(
            functools.partial(_exchange, local, comm)
        )

    def _empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return self.kernels.empty(shape, like.dtype, spare_bytes())

    def far_rows(self, X: Any, name: str) -> Any:
        """A collective: gather this rank's halo, the rows of X that others own."""
        exchange = self._exchange(name, False, X.shape[1:], X.dtype)
        before, places = self.watch.switch(EXCHANGING), exchange.hop.places
        exchange.begin(X)
        far = self._empty((len(places), *X.shape[1:]), X)
        self.kernels.take_rows(exchange.end(), places, far)
        exchange.add_sums(None)  # there are no sums, but this releases the buffer
        self.watch.switch(before)
        return far

    def returned(self, sums: Any, name: str) -> Any:
        """A collective, the adjoint of `far_rows`: each row is added at its owner."""

        def copy(terms: Any) -> None:
            terms[...] = sums[len(own) :]

        exchange = self._exchange(name, True, sums.shape[1:], sums.dtype)
        before, own = self.watch.switch(EXCHANGING), sums[: len(self.local.own)]
        exchange.begin(None, copy)
        exchange.end()
        exchange.add_sums(own)
        self.watch.switch(before)
        return own

    def times(
        self, values: Any, X: Any, far: Any, semiring: Semiring = PLUS_TIMES
    ) -> Any:
        """The product with these values and X's ``far`` rows. Pass it on to `conclude`."""
        return self._product(self.block, semiring, values, X, far)

    def transposed_times(
        self, values: Any, Y: Any, name: str, combine: str = "multiply"
    ) -> Any:
        """A collective: the transpose's product with these values, always by sum."""
        (block, order), moved = (
            self._entries.transpose,
            self._empty(values.shape, values),
        )
        self.kernels.take_rows(values, order, moved)
        sums = self._product(block, Semiring(combine=combine), moved, Y)
        return self.returned(sums, name)

    def _product(
        self, block: Block, semiring: Semiring, values: Any, *dense: Any
    ) -> Any:
        before = self.watch.begin_hop()
        multiply = functools.partial(self._multiply, block, semiring)
        out = by_head(values.ndim > 1, multiply, values, *dense)
        self.watch.switch(before)
        return out

    def _multiply(
        self, block: Block, semiring: Semiring, values: Any, *dense: Any
    ) -> Any:
        rows = Rows.of(*dense)
        out = self._empty((block.shape[0], *rows.panel), values)
        operands = (algebra.with_values(block, values), 0, rows, out)
        how = {"reduce": semiring.fold, "combine": semiring.combine}
        self.kernels.multiply(*operands, accumulate=False, team=self.team, **how)
        return out

    def dots(self, left: Any, X: Any, far: Any) -> Any:
        """``left[i] @ X[j]`` for each entry."""
        return by_head(left.ndim > 2, self._dots, left, X, far)

    def _dots(self, left: Any, X: Any, far: Any) -> Any:
        out = self._empty((self.block.nnz,), left)
        out.fill(min(left.shape[1], 1))
        if left.shape[1]:
            operands = (self.block, 0, Rows.of(X, far), left, out, self.team)
            self.watch.during(MULTIPLYING, self.kernels.sample, *operands)
        return out

    def with_far_rows(self, X: Any, far: Any) -> Any:
        """X stacked on its halo, which gives one row for each column of ``block``."""
        return namespace(X).concatenate([X, far]) if len(far) else X

    def at_ends(self, X: Any, by_columns: bool, name: str) -> Any:
        """``X[i]`` for each entry; or, as a collective, ``X[j]``."""
        if by_columns and self.block.on_device and X.itemsize < 4:
            # GPUs read each other's rows in words of four bytes.
            return self.at_ends(X.astype("i4"), True, name).astype(X.dtype)
        if by_columns:
            X = self.with_far_rows(X, self.far_rows(X, name))
        ends = self.block.indices if by_columns else self.block.entry_rows()
        out = self._empty((self.block.nnz, *X.shape[1:]), X)
        self.watch.during(MULTIPLYING, self.kernels.take_rows, X, ends, out)
        return out

    def sums(self, terms: Any, by_columns: bool, name: str) -> Any:
        """The adjoint of `at_ends`: sum terms by row or, as a collective, by column.

        It is a product with a matrix of ones that has a column for each entry. Unlike
        atomic additions, that gives the same bits every time.
        """
        xp, count = namespace(terms), self.block.nnz
        if self.block.on_device and terms.dtype.kind not in "fc":
            return self.sums(terms.astype("f8"), by_columns, name).astype(terms.dtype)
        if by_columns:
            lines, order = self._entries.transpose
            entries = self.kernels.row_numbers(order).astype(lines.indptr.dtype)
        else:
            lines, entries = self.block, xp.arange(count, dtype=self.block.indptr.dtype)
        ones = xp.full(count, 1, terms.dtype)
        incidence = Block(lines.indptr, entries, ones, (lines.shape[0], count))
        out = self.watch.during(
            MULTIPLYING, self._multiply, incidence, PLUS_TIMES, ones, terms
        )
        return self.returned(out, name) if by_columns else out


def by_head(has_heads: bool, function: Callable[..., Any], *arrays: Any) -> Any:
    """``function(*arrays)``, for one head at a time if they have heads along axis 1.

    The function may return one array or a list of them. Each gets the axis of heads back.
    """
    if not has_heads:
        return function(*arrays)
    xp = namespace(arrays[0])

    def joined(parts: Sequence[Any]) -> Any:
        return xp.ascontiguousarray(xp.concatenate([x[:, None] for x in parts], axis=1))

    made = [
        function(*(xp.ascontiguousarray(x[:, head]) for x in arrays))
        for head in range(arrays[0].shape[1])
    ]
    if isinstance(made[0], list | tuple):
        return [*map(joined, zip(*made, strict=True))]
    return joined(made)


def _exchange(
    local: LocalMatrix,
    comm: Communicator,
    name: str,
    back: bool,
    row: tuple[int, ...],
    dtype: Any,
) -> Exchange:
    what = f"is at {name}, in {dtype} with rows of shape {row}"
    how = (row, dtype, local.on_device, local.narrow, spare_bytes())
    return Exchange(comm, local.transposed if back else local.gather, what, *how)
