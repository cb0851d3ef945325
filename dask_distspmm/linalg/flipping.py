"""Keep a matrix's transpose as CSR, for an iteration that multiplies by both.

Transposing a block costs more than multiplying by it. A transpose of long rows also
reads all over the dense operand in every row, so it is cut into slabs of columns, each
of which meets few enough dense rows for them to stay in the CPU's cache.
"""

from __future__ import annotations

import itertools
from typing import Any

import dask.array as da
import scipy.sparse
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from distributed import Future, futures_of, wait

from dask_distspmm import _dask
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.matrix import Matrix, MatrixLayer
from dask_distspmm.ops.blockwise import checked_blocks
from dask_distspmm.run.cluster.pinning import pinned_task
from dask_distspmm.run.cluster.survey import survey
from dask_distspmm.run.moving import chunk_of
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.stacking import on_top

#: A slab has at least so many columns, and so many nonzeros in its average row.
_SLAB_COLUMNS, _SLAB_NONZEROS_PER_ROW = 4096, 32
_MOST_SLABS = 16


def by_rows(A: da.Array) -> da.Array:
    """A itself, unless it is in memory by columns. A lazy matrix may not fit twice."""
    source, transposed = Operand.of(A).untransposed()
    held = [source.peek(key) for key in source.keys()]  # noqa: SIM118
    if not all(isinstance(chunk, Future) or is_sparse(chunk) for chunk in held):
        return A
    if transposed and source.known and source.known.footprints:
        chunks, blocks = _slabs(source)
    elif getattr(_dask.meta_of(A), "format", None) == "csc":
        chunks, (source, blocks) = A.chunks, checked_blocks(Operand.of(A))
    else:
        return A
    name, how = f"spmm-flip-{tokenize(A.name, chunks)}", (False, source.on_device)
    cluster = survey([chunk for chunk in held if isinstance(chunk, Future)])
    pins = {address: cluster.pin(n) for n, address in enumerate(cluster.addresses)}
    layer = {}
    for index, block in blocks.items():
        # Or idle workers would steal slabs, and with them the need for their tiles.
        pin = pins.get(cluster.homes.get(next(iter(block.dependencies)), ""))
        layer[name, *index] = pinned_task((name, *index), pin, chunk_of, block, *how)
    empty = scipy.sparse.csr_array((0, 0), dtype=computing_dtype(A.dtype))
    meta = chunk_of(Block.of_valid_csr(empty), *how)
    flipped = da.Array(on_top(name, layer, source), name, chunks, meta=meta).persist()
    if futures := futures_of(flipped):
        wait(futures)
    checked = on_top(name, MatrixLayer(dict(flipped.dask), Matrix({})))
    return da.Array(checked, name, chunks, meta=meta)


def _slabs(source: Operand) -> tuple[Any, dict[tuple[int, int], Task]]:
    """The chunks of the transpose, and a task to nest for each."""
    assert source.known
    heights, widths = source.chunks
    lengths: list[int] = []
    blocks = {}
    for i, height in enumerate(map(int, heights)):
        nnz = sum(source.known.footprints[i, j].nnz for j in range(len(widths)))
        per_row = nnz // max(int(sum(widths)), 1)
        count = min(height // _SLAB_COLUMNS, per_row // _SLAB_NONZEROS_PER_ROW)
        count = 1 if source.on_device else max(min(count, _MOST_SLABS), 1)
        for span in itertools.pairwise(height * n // count for n in range(count + 1)):
            for j in range(len(widths)):
                chunk = TaskRef((source.name, i, j))
                blocks[j, len(lengths)] = Task(None, _slab, chunk, *span)
            lengths.append(span[1] - span[0])
    return (widths, tuple(lengths)), blocks


def _slab(chunk: Any, start: int, stop: int) -> Block:
    return Block.of_valid_csr(chunk).rows(start, stop).transposed()
