"""`A.T @ Y` whose result, in the chunks that Dask would give it, fits no worker.

A matrix in row blocks has a transpose of one strip, and so a product of one chunk. If
that is too large, the transpose is cut into strips that do fit. Each block is read once
and cut; Dask spills the pieces until their strip's turn comes.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.plan import memory
from dask_distspmm.plan.problem import Problem
from dask_distspmm.run import steps
from dask_distspmm.run.cluster.pinning import pinned_task
from dask_distspmm.run.contraction import Contraction
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.resources import release_freed_memory
from dask_distspmm.run.stacking import on_top

#: Partial results alive at once in a tree of additions, and strips that fill a worker.
_PARTIALS, _STRIPS = 6, 5
#: Of a worker's memory. Keeping track of the pieces takes the rest.
_FOR_THE_PRODUCT = 0.85


def is_needed(product: Contraction, problem: Problem) -> bool:
    if not product.transposed:
        return False
    known = problem.sizes_known and not math.isnan(sum(problem.row_lengths))
    copies = _PARTIALS if problem.summed else 1
    too_large = memory.chunk_bytes(problem)[2] * copies > problem.most_memory
    return known and too_large


def in_strips(product: Contraction, problem: Problem) -> tuple[Contraction, Problem]:
    """The same product with a sparse operand of full-width strips, on the host."""
    rows, total = int(sum(problem.row_lengths)), int(problem.column_bounds[-1])
    nnz = sum(map(problem.nnz, problem.blocks))
    weight = 2 * nnz * (4 + problem.c_itemsize) + rows * problem.result_row_bytes
    height = math.ceil(
        rows / math.ceil(weight * _STRIPS / memory.usable(problem.memory))
    )
    cuts = np.array([*range(0, rows, height), rows])
    tops = np.cumsum([0, *problem.row_lengths], dtype="i8")

    a = product.sparse
    token = tokenize(a.name, a.chunks, height, bool(problem.row_prints))
    name, layer = f"spmm-strip-{token}", dict[Any, Any]()
    pieces: list[list[Any]] = [[] for _ in cuts[1:]]
    for i, j in problem.blocks:
        met = (cuts[1:] > tops[i]) & (cuts[:-1] < tops[i + 1])
        if problem.row_prints:
            met &= problem.row_prints[i, j].tiles(tops[i], cuts)
        how = (product.stored_shape((i, j)), a.dtype, True, a.on_device)
        block = Task(None, steps.check, TaskRef(product.block_key((i, j))), *how)
        key = (f"spmm-transpose-{token}", i, j)
        layer[key] = pinned_task(key, None, _hosted, block, a.on_device)
        for s in np.flatnonzero(met).tolist():
            piece, span = (f"spmm-piece-{token}", s, i, j), cuts[s : s + 2] - tops[i]
            where = (int(problem.column_bounds[j]), total)
            layer[piece] = pinned_task(
                piece, None, _piece, TaskRef(key), *span.tolist(), *where
            )
            pieces[s].append((TaskRef(piece), j))
    lengths, dtype = tuple(np.diff(cuts).tolist()), computing_dtype(a.dtype)
    for s, own in enumerate(pieces):
        parts = List(*(ref for ref, _ in own))
        layer[name, s, 0] = pinned_task(
            (name, s, 0), None, _strip, parts, (lengths[s], total), dtype
        )

    strips = Operand(on_top(name, layer, a), name, (lengths, (total,)), a.dtype)
    spans = list(itertools.pairwise(problem.column_bounds.tolist()))
    return (
        dataclasses.replace(product, sparse=strips, transposed=False),
        dataclasses.replace(
            problem,
            row_lengths=lengths,
            column_lengths=(total,),
            memory=problem.memory * _FOR_THE_PRODUCT,
            a_is_held=False,
            prepared=False,
            block_homes={},
            block_bytes={
                (s, 0): int(nnz * 10 / len(lengths)) for s in range(len(lengths))
            },
            row_prints=None,
            reaches={
                (s, 0): tuple(spans[j] for _, j in own) for s, own in enumerate(pieces)
            },
        ),
    )


def _hosted(block: Block, on_device: bool) -> Block:
    hosted: Block = backend(on_device).to_host(block)
    return hosted


def _piece(block: Block, start: int, stop: int, left: int, total: int) -> np.ndarray:
    """The rows of a strip that a block has, as coordinates in the strip.

    In one array, which is likelier than three to be kept out of the C library's heap.
    """
    part = block.rows(max(start, 0), min(stop, block.shape[0]))
    index = np.dtype("i4" if max(total, stop - start) < 2**31 else "i8")
    rows = np.arange(part.shape[0], dtype=index) - min(start, 0)
    fields = [("row", index), ("column", index), ("value", part.data.dtype)]
    entries = np.empty(part.nnz, fields)
    entries["row"] = rows.repeat(np.diff(part.indptr))
    entries["column"] = part.indices.astype(index) + left
    entries["value"] = part.data
    return entries


def _strip(pieces: Sequence[Any], shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
    # Thousands of spilled pieces leave holes that Dask counts as memory in use, so that
    # it would spill a wave's blocks and sums in every step.
    release_freed_memory()
    if not pieces:
        return scipy.sparse.csr_array(shape, dtype=dtype)
    rows, columns, data = (
        np.concatenate([piece[field] for piece in pieces])
        for field in ("row", "column", "value")
    )
    return scipy.sparse.coo_array((data, (rows, columns)), shape)
