"""`Graph`: the edges out of a rank's vertices, and its messages to other ranks.

An edge goes from its *tail*, the row of its entry, to its *head*, the column.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from dask_distspmm.array.blockwise import converted, holds_sparse, meta_or_self
from dask_distspmm.comm.all_to_all import all_to_all, objects_to_all
from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import mover
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.runtime.local import stacked
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.records import EXCHANGING
from dask_distspmm.runtime.spmd.share import Context, Share, context_of, kept_by_all


class _Edges:
    """A rank's edges in one CSR block, cached with a prepared matrix."""

    def __init__(self, block: Block) -> None:
        self.block, self.nbytes = block, block.nbytes

    @functools.cached_property
    def longest_row(self) -> int:
        return int(np.diff(self.block.indptr).max(initial=0))

    @functools.cached_property
    def least_weight(self) -> Any:
        return self.block.data.min(initial=0)


class Graph:
    """A rank's rows of A as a graph, with vertices numbered as in all of A.

    It is on the host, even if A is on a GPU.
    """

    def __init__(self, A: Share, both_ways: bool = False) -> None:
        """A collective. With ``both_ways``, each edge is there in reverse too."""
        self.context = context = context_of(A)
        make = functools.partial(_edges, context, both_ways)
        self.edges = kept_by_all(A, (Graph, both_ways), make)
        #: Each row's columns are sorted. They repeat only if edges go both ways.
        self.block: Block = self.edges.block
        self.own, self.size = A.rows, A.shape[1]
        self.bounds = np.array(context.local.layout.rows)

    def entries_at(self, tails: np.ndarray, heads: np.ndarray) -> tuple[Any, Any]:
        """Look up the edges ``tails[n] -> heads[n]`` on this rank.

        It returns the positions of those that are stored here, and a mask of the pairs
        whose tail is this rank's but which have no edge.
        """
        own, block = self.owns(tails), self.block
        places = (tails[own] - self.own.start, heads[own])
        positions, is_stored = cpu.entries_at(block.indptr, block.indices, *places)
        own[own] = ~is_stored
        return positions, own

    def owns(self, vertices: np.ndarray) -> np.ndarray:
        return (self.own.start <= vertices) & (vertices < self.own.stop)

    def tails(self, positions: np.ndarray) -> np.ndarray:
        """The tail of the edge at each position in this rank's block."""
        indptr = self.block.indptr
        rows = indptr.searchsorted(positions.astype(indptr.dtype), "right")
        return rows + (self.own.start - 1)

    def send(
        self, parts: Sequence[np.ndarray], *counts: int
    ) -> tuple[np.ndarray, list[int]]:
        """Send ``parts[r]`` to rank r, and sum each of ``counts``. A collective.

        It returns the parts received, joined in the order of ranks, and the sums.
        """
        context, what = self.context, "is sending a graph's messages"
        before = context.watch.switch(EXCHANGING)
        found, totals = all_to_all(context.comm, what, parts, counts)
        context.watch.switch(before)
        return np.concatenate(found), totals

    def send_to_owners(
        self, rows: np.ndarray, *counts: int
    ) -> tuple[np.ndarray, list[int]]:
        """`send` each row to the rank that owns the vertex in the row's first column."""
        rows, ends = cpu.by_owner(rows, self.bounds)
        spans = itertools.pairwise(ends.tolist())
        return self.send([rows[start:stop] for start, stop in spans], *counts)

    def allgather(self, x: np.ndarray) -> np.ndarray:
        """Every rank's ``x``, joined in the order of ranks. A collective."""
        return self.send([x] * (len(self.bounds) - 1))[0]

    def result(self, x: np.ndarray) -> Any:
        """Move ``x`` to A's device."""
        return mover(self.context.local.on_device)(x)


def _edges(context: Context, both_ways: bool) -> _Edges:
    block = algebra.canonical(stacked(context.blocks))
    if not both_ways:
        return _Edges(block)
    turned, bounds = block.transposed(), context.local.layout.rows
    parts = [turned.rows(*span) for span in itertools.pairwise(bounds)]
    found = objects_to_all(context.comm, "is reversing a graph's edges", parts)
    # Side by side, since a sum would add the weights of an edge and its reverse.
    wide = scipy.sparse.hstack([x.to_scipy() for x in (block, *found)], "csr")
    heads = wide.indices % max(block.shape[1], 1)
    both = Block.of(wide.indptr, heads, wide.data, block.shape).to_scipy()
    both.sort_indices()
    return _Edges(Block.of_valid_csr(both))


def adjacency(A: da.Array) -> da.Array:
    """A in sparse chunks. As in SciPy, a dense chunk's edges are its finite nonzeros."""
    if Operand.of(A).untransposed()[0].known:
        return A
    if not holds_sparse(A):
        A = A.map_blocks(_finite, meta=meta_or_self(A))
    return converted(A)


def _finite(chunk: Any) -> Any:
    if not is_sparse(chunk):
        chunk = chunk.copy()
        chunk[~np.isfinite(chunk)] = 0
    return chunk


def check_real(A: Any, function: str) -> None:
    if A.dtype.kind == "c":
        raise TypeError(f"{function} needs real weights, but these are {A.dtype}")


def check_weights(least: Any, function: str, cure: str) -> None:
    """Refuse negative or NaN weights. ``least`` is their minimum on this rank."""
    if not least >= 0:
        raise ValueError(
            f"{function} can't use negative weights or NaN, but an edge has the weight "
            f"{least}: {cure}"
        )
