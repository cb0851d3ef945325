"""Move chunks and Dask arrays between the host and a GPU, for `to_gpu` and `to_cpu`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import checked_block, chunk_of
from dask_distspmm.kernels.checks import (
    check_values,
    computing_dtype,
    is_matrix,
    is_sparse,
)
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.matrix import MatrixLayer, ours
from dask_distspmm.runtime.operands import MOVE_NAMES, Operand


def chunk_to_gpu(chunk: Any) -> Any:
    if is_sparse(chunk):
        return _sparse_chunk(chunk, False, is_matrix(chunk), True)
    return dense_to_gpu(chunk)


def moved_sparse(operand: Operand, meta: Any, on_device: bool) -> da.Array:
    # Dask can't transpose cupyx chunks, nor slice every sparse matrix.
    plain, transposed = operand.untransposed()
    as_matrix = is_matrix(meta) or plain.chunk_type().endswith("_matrix")
    how = (transposed, as_matrix, on_device)
    empty = scipy.sparse.csr_array((0, 0), dtype=computing_dtype(operand.dtype))
    step, new_meta = MOVE_NAMES[not on_device], _sparse_chunk(empty, *how)
    source = plain.safely_cut()
    return ours(moved(source, step, new_meta, _sparse_chunk, how, transposed))


def moved(
    source: Operand,
    step: str,
    meta: Any,
    function: Callable[..., Any],
    arguments: tuple[Any, ...] = (),
    transposed: bool = False,
) -> da.Array:
    name = f"{step}-{tokenize(source.name, arguments)}"
    order, tasks = slice(None, None, -1 if transposed else 1), {}
    for index in np.ndindex(*map(len, source.chunks)):
        key = (name, *index[order])
        tasks[key] = Task(key, function, TaskRef((source.name, *index)), *arguments)
    layer: Layer = MaterializedLayer(tasks)
    if source.known and not transposed:
        layer = MatrixLayer(tasks, source.known)
    graph = on_top(name, layer, source)
    return da.Array(graph, name, source.chunks[order], meta=meta)


def _sparse_chunk(
    chunk: Any, transposed: bool, as_matrix: bool, on_device: bool
) -> Any:
    return chunk_of(checked_block(chunk, transposed), as_matrix, on_device)


def dense_to_gpu(chunk: Any) -> Any:
    check_values(chunk)
    if is_sparse(chunk):
        raise TypeError(
            "an array taken to be dense has sparse chunks: give it a sparse meta, "
            "such as meta=scipy.sparse.csr_array((0, 0), dtype=...)"
        )
    if chunk.dtype.kind not in "biufc":
        raise TypeError(
            f"a GPU can't hold {chunk.dtype}: convert it to numbers with .astype()"
        )
    array = backend(True).to_device(chunk)
    backend(True).synchronize()
    return array
