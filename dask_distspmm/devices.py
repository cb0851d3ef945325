"""`to_gpu` and `to_cpu`: lazy moves of sparse and dense arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.graph import internals
from dask_distspmm.graph.operands import MOVE_NAMES, Operand
from dask_distspmm.graph.stacking import on_top
from dask_distspmm.kernels.backends import backend, is_on_device, require_gpu
from dask_distspmm.kernels.blocks import Block, checked_block
from dask_distspmm.kernels.checks import (
    check_values,
    computing_dtype,
    is_matrix,
    is_sparse,
)


def to_gpu(x: Any) -> da.Array:
    """Move an array's chunks, when they are computed, to the GPU of their worker.

    Parameters
    ----------
    x : Dask array, NumPy array or sparse matrix
        A sparse one has two dimensions, and holds bool, float or complex numbers.

    Returns
    -------
    dask.array.Array
        In the same chunks, which are ``cupy.ndarray``, or cupyx CSR if ``x`` is sparse.
        What `from_scipy` or `prepare` noted about ``x`` is kept. An array that is on
        GPUs already is returned as it is.

    Raises
    ------
    ImportError, RuntimeError
        If CuPy isn't installed, or if it finds no GPU.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.to_gpu(2 * scipy.sparse.eye_array(3))  # doctest: +SKIP
    >>> dsp.to_cpu(A @ np.ones(3)).compute()  # doctest: +SKIP
    array([2., 2., 2.])
    """
    require_gpu()
    array = _as_array(x, "to_gpu")
    operand, meta = Operand.of(array), internals.meta_of(array)
    if operand.on_device:
        return array
    check_values(meta)
    if not (is_sparse(meta) or operand.shows_sparse_chunks()):
        return _moved(operand, MOVE_NAMES[0], chunk_to_gpu(meta), _dense_to_gpu)
    if array.ndim != 2:
        raise ValueError(
            f"a sparse array on a GPU has two dimensions, but this has shape {array.shape}"
        )
    return _moved_sparse(operand, meta, on_device=True)


def to_cpu(x: Any) -> da.Array:
    """Move an array's chunks, when they are computed, from GPUs to host memory.

    Parameters
    ----------
    x : Dask array, CuPy array or cupyx sparse matrix

    Returns
    -------
    dask.array.Array
        In the same chunks, which are ``numpy.ndarray``, or SciPy CSR if ``x`` is sparse.
        An array that is on the host already is returned as it is.

    Examples
    --------
    >>> import dask.array as da
    >>> import dask_distspmm as dsp
    >>> dsp.to_cpu(da.ones(3)).compute()
    array([1., 1., 1.])
    """
    array = _as_array(x, "to_cpu")
    operand, meta = Operand.of(array), internals.meta_of(array)
    if not operand.on_device:
        return array
    if array.ndim == 2 and (is_sparse(meta) or operand.shows_sparse_chunks()):
        return _moved_sparse(operand, meta, on_device=False)
    return _moved(operand, MOVE_NAMES[1], _to_host(meta), _to_host)


def chunk_to_gpu(chunk: Any) -> Any:
    if is_sparse(chunk):
        return _sparse_chunk(chunk, False, is_matrix(chunk), True)
    return _dense_to_gpu(chunk)


def _as_array(x: Any, function: str) -> da.Array:
    if isinstance(x, da.Array):
        return x
    if is_sparse(x):
        # Imported here because `from_scipy` gives a cupyx matrix to `to_gpu`.
        from dask_distspmm.creation import from_scipy

        return from_scipy(x)
    if isinstance(x, np.ndarray) or is_on_device(x):
        return da.asanyarray(x)
    raise TypeError(f"{function} takes an array, not {type(x).__name__}")


def _moved_sparse(operand: Operand, meta: Any, on_device: bool) -> da.Array:
    # Dask can't transpose cupyx chunks, nor slice every sparse matrix.
    plain, transposed = operand.untransposed()
    as_matrix = is_matrix(meta) or plain.chunk_type().endswith("_matrix")
    how = (transposed, as_matrix, on_device)
    empty = scipy.sparse.csr_array((0, 0), dtype=computing_dtype(operand.dtype))
    step, new_meta = MOVE_NAMES[not on_device], _sparse_chunk(empty, *how)
    return _moved(plain.safely_cut(), step, new_meta, _sparse_chunk, how, transposed)


def _moved(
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
        layer = source.known.with_chunks(tasks)
    graph = on_top(name, layer, source)
    return da.Array(graph, name, source.chunks[order], meta=meta)


def _sparse_chunk(
    chunk: Any, transposed: bool, as_matrix: bool, on_device: bool
) -> Any:
    return chunk_of(checked_block(chunk, transposed), as_matrix, on_device)


def chunk_of(block: Block, as_matrix: bool, on_device: bool) -> Any:
    """A block as SciPy's or cupyx's CSR."""
    if not on_device:
        return block.to_scipy(
            scipy.sparse.csr_matrix if as_matrix else scipy.sparse.csr_array
        )
    matrix = backend(True).to_matrix(block, as_matrix)
    backend(True).synchronize()
    return matrix


def _dense_to_gpu(chunk: Any) -> Any:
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


def _to_host(chunk: Any) -> Any:
    return chunk.get() if is_on_device(chunk) else chunk
