"""Regroup column blocks into row blocks, if the product's one chunk would fit no worker.

The transpose of a matrix in row blocks is a single block row, and so is a CSC file. Its
product has one chunk. If that chunk is too large, each block is read once, sorted by new
block row, and put in the cache. Each new block row then fetches its pieces from the
workers, and is multiplied like any block of a stream.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from dask.task_spec import Task, TaskRef

from dask_distspmm.comm.calls import Call, Elsewhere, Far
from dask_distspmm.comm.pull import Fetcher, note
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, index_dtype
from dask_distspmm.plan.cuts import Bounds, bounded_lengths, nonzeros_of
from dask_distspmm.plan.memory import Budget, chunk_bytes
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.room import usable
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.out_of_core.cache import (
    Kept,
    current_cache,
    is_on_disk,
    opened,
)
from dask_distspmm.runtime.out_of_core.stream import Unread, blocks_of

#: Partial results alive at once in a tree of additions, beside one for each thread.
_PARTIALS = 5
#: A new block row's result, and its nonzeros, each get 1/_BLOCK_ROWS of a worker's
#: memory.
_BLOCK_ROWS = 10
#: While nonzeros are sorted, they take so many times their size as CSR.
_SORTING = 4


def is_needed(product: Contraction, problem: Problem) -> bool:
    """Whether the product's result is too large for a worker without regrouping."""
    by_columns = problem.summed and len(problem.row_lengths) == 1
    matrix = product.sparse.ndim == 2
    if not (product.transposed or (by_columns and matrix)) or not problem.sizes_known:
        return False
    copies = _PARTIALS + problem.threads_per_worker if problem.summed else 2
    too_large = chunk_bytes(problem)[2] * copies > usable(problem.memory)
    return too_large and not math.isnan(sum(problem.row_lengths))


class Regrouping:
    """The new block rows of a product's sparse operand, and the tasks that make them."""

    def __init__(self, product: Contraction, problem: Problem) -> None:
        self.product, self.problem = product, problem
        self.tops = np.cumsum([0, *problem.row_lengths], dtype="i8")
        room, profile = usable(problem.memory) / _BLOCK_ROWS, self._profile()
        rows = max(int(room / max(problem.result_row_bytes, 1)), 1)
        most = Bounds(rows, room / (4 + problem.c_itemsize))
        parts = math.ceil(profile[1][-1] / most.nonzeros) or 1
        self.lengths = bounded_lengths(*profile, parts, most)
        self.nonzeros = nonzeros_of(self.lengths, *profile)
        self.bounds = np.cumsum([0, *self.lengths])

    def _profile(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate, from the blocks' probes, the cumulative nonzeros at some rows."""
        problem, height = self.problem, self.tops[-1]
        if not problem.row_prints:
            rows = np.unique(np.linspace(0, height, 1 << 16).astype("i8"))
            return rows, rows * sum(map(problem.nnz, problem.blocks)) / height
        prints = problem.row_prints
        probed = [f.probes[:, 0] + self.tops[i] for (i, _), f in prints.items()]
        weights = [
            np.full(len(f.probes), f.nnz / max(len(f.probes), 1))
            for f in prints.values()
        ]
        rows, places = np.unique(np.concatenate(probed), return_inverse=True)
        after = np.bincount(places, np.concatenate(weights)).cumsum()
        return np.r_[0, rows + 1, height], np.r_[0, after, after[-1:].sum()]

    @cached_property
    def sources(self) -> list[list[Index]]:
        """For each block row, the blocks that may have nonzeros in it."""
        found: list[list[Index]] = [[] for _ in self.lengths]
        for i, j in self.problem.blocks:
            met = (self.bounds[1:] > self.tops[i]) & (
                self.bounds[:-1] < self.tops[i + 1]
            )
            if self.problem.row_prints:
                met &= self.problem.row_prints[i, j].tiles(self.tops[i], self.bounds)
            for block_row in np.flatnonzero(met).tolist():
                found[block_row].append((i, j))
        return found

    def regrouped(self) -> tuple[Contraction, Problem]:
        """The same product with the block rows as its blocks, which `tasks` has to make."""
        product, problem = self.product, self.problem
        chunks = (self.lengths, (int(problem.column_bounds[-1]),))
        spans = list(itertools.pairwise(problem.column_bounds.tolist()))
        sparse = dataclasses.replace(product.sparse, chunks=chunks)
        return (
            dataclasses.replace(product, sparse=sparse, transposed=False),
            dataclasses.replace(
                problem,
                row_lengths=chunks[0],
                column_lengths=chunks[1],
                a_is_held=False,
                a_is_on_workers=False,
                prepared=False,
                block_homes={},
                block_bytes={},
                block_nonzeros={
                    (s, 0): n for s, n in enumerate(self.nonzeros.tolist())
                },
                footprints=None,
                row_prints=None,
                reaches={
                    (s, 0): tuple(spans[j] for _, j in own)
                    for s, own in enumerate(self.sources)
                },
            ),
        )

    def tasks(
        self, layer: Tasks, workers: dict[Index, Any], budget: Budget
    ) -> dict[Index, TaskRef]:
        """For each block row, the task on its worker that puts it in the cache."""
        product, problem, a = self.product, self.problem, self.product.sparse
        turns = itertools.cycle(range(problem.network.workers))

        def sort(label: Any) -> TaskRef:
            _, (i, j) = label
            key = product.block_key((i, j))
            how = (product.stored_shape((i, j)), a.dtype, False, a.on_device)
            load, size = a.loader(key), problem.nnz((i, j)) * (4 + a.dtype.itemsize)
            block: Any = Task(None, Unread, TaskRef(key), how, ())
            block = Unread(load, how, (), size) if load else block
            corner = (int(self.tops[i]), int(problem.column_bounds[j]))
            call = (
                _sort,
                block,
                product.transposed,
                size,
                corner,
                self.bounds,
                budget,
            )
            worker = problem.block_homes.get((i, j), next(turns))
            return layer.add(layer.key("sort"), worker, *call, pull=True)

        labels: Any = {
            s: [("sorted", i) for i in own] for s, own in enumerate(self.sources)
        }
        far, made = layer.far(layer.key("pieces"), labels, sort), {}
        dtype, width = computing_dtype(a.dtype), int(problem.column_bounds[-1])
        for s, own in labels.items():
            what = (s, (self.lengths[s], width), dtype, float(self.nonzeros[s]))
            how = (budget, product.on_device, product.adds_duplicates)
            call = (_block_row, *what, tuple(own), *how, far[s])
            made[s, 0] = layer.add(layer.key("regroup"), workers[s, 0], *call, far=True)
        return made


def _sort(
    unread: Unread,
    transposed: bool,
    size: float,
    corner: Index,
    bounds: np.ndarray,
    budget: Budget,
) -> Kept:
    """Cache a block's entries as COO, sorted by new block row, with the start of each."""
    cache = current_cache()
    with Fetcher(), cache.admitting(_SORTING * size, budget.running):
        block = blocks_of([unread], False)[0].to_host()
        (top, left), width = corner, block.shape[0 if transposed else 1]
        index = index_dtype(max(bounds[-1], left + width))
        rows = np.arange(block.shape[0], dtype=index).repeat(np.diff(block.indptr))
        columns = block.indices.astype(index)
        if transposed:
            rows, columns = columns, rows
        rows += top
        columns += left
        starts = bounds[:-1].astype(index)
        # The smallest dtype lets NumPy use a radix sort, which it has for up to 16 bits.
        block_rows = (
            starts[1:]
            .searchsorted(rows, "right")
            .astype(np.min_scalar_type(len(bounds)))
        )
        rows -= starts[block_rows]
        order = block_rows.argsort(kind="stable")
        firsts = block_rows[order].searchsorted(
            np.arange(len(bounds), dtype=block_rows.dtype)
        )
        rows = rows[order]
        entries = (firsts, rows, columns[order], block.data[order])
        return cache.keep(entries, budget.cache)


def _pieces(blocks: Sequence[Any], block_row: int) -> list[list[np.ndarray]]:
    pieces = []
    for block in blocks:
        firsts, *arrays = opened(block, mapped=True)
        pieces.append(
            [x[firsts[block_row] : firsts[block_row + 1]].copy() for x in arrays]
        )
        note("bytes_from_cache", sum(x.nbytes for x in pieces[-1]) * is_on_disk(block))
    return pieces


def _block_row(
    block_row: int,
    shape: Index,
    dtype: np.dtype[Any],
    nonzeros: float,
    labels: Sequence[Any],
    budget: Budget,
    on_device: bool,
    adds_duplicates: bool,
    far: Far,
) -> Kept:
    by_holder, cache = defaultdict(list), current_cache()
    for label in labels:
        by_holder[getattr(far[label], "holders", None)].append(label)
    calls = []
    for own in by_holder.values():
        blocks = [far[label] for label in own]
        at = tuple(x for x in blocks[:1] if isinstance(x, Elsewhere))
        calls.append(Call("read", _pieces, (blocks, block_row), at, bulky=True))
    size = _SORTING * nonzeros * (4 + dtype.itemsize)
    with Fetcher() as fetcher, cache.admitting(size, budget.running):
        found = itertools.chain(*next(fetcher.fetch([calls])))
        # Join the pieces in the plan's order, wherever they lie, so that sums keep their
        # bits.
        pieces = dict(zip(itertools.chain(*by_holder.values()), found, strict=True))
        nothing = [np.zeros(0, "i4"), np.zeros(0, "i4"), np.zeros(0, dtype)]
        fields = zip(nothing, *map(pieces.pop, labels), strict=True)
        rows, columns, data = map(np.concatenate, fields)
        del fields
        entries = scipy.sparse.coo_array((data, (rows, columns)), shape)
        # if True, `tocsr` keeps duplicates
        entries.has_canonical_format = not adds_duplicates
        return cache.keep(Block.of_valid_csr(entries.tocsr()), budget.cache, on_device)
