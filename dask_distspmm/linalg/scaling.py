"""`scale`: multiply a sparse matrix's rows and columns, keeping its pattern."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm import _dask
from dask_distspmm.kernels.backends import is_on_device, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_values, computing_dtype, is_matrix
from dask_distspmm.linalg.reductions import check_sizes
from dask_distspmm.matrix import MatrixLayer
from dask_distspmm.ops.blockwise import as_matrix, checked_blocks
from dask_distspmm.run.moving import chunk_of
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.stacking import on_top


def scale(A: Any, rows: Any = None, cols: Any = None) -> da.Array:
    """``diag(rows) @ A @ diag(cols)``, lazily and sparse.

    Only stored entries are multiplied, so the infinite ``1 / degree`` of an empty row
    does no harm. What was known of A's pattern stays known.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    rows, cols : number or vector, optional
        A factor for each row, or column: a Dask array in any chunks, or in memory.

    Returns
    -------
    dask.array.Array
        Of CSR chunks, cut as A is.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[1, 3], [0, 2]])
    >>> dsp.scale(A, rows=1 / dsp.sum(A, axis=1)).compute().toarray()
    array([[0.25, 0.75],
           [0.  , 1.  ]])
    """
    A = as_matrix(A, "scale")
    factors = [_factors(A, axis, given) for axis, given in enumerate((rows, cols))]
    types = [getattr(f, "dtype", f) for f in factors if f is not None]
    dtype = computing_dtype(np.result_type(A.dtype, *types))
    operand = Operand.of(A)
    how = (dtype, is_matrix(_dask.meta_of(A)), operand.on_device)
    name = f"scale-{tokenize(A.name, *factors, how)}"
    source, blocks = checked_blocks(operand)
    tasks = {}
    for index, block in blocks.items():
        own = (
            TaskRef((f.name, *[n][: f.ndim])) if isinstance(f, da.Array) else f
            for f, n in zip(factors, index, strict=True)
        )
        tasks[name, *index] = Task((name, *index), _scaled, block, *own, *how)
    layer = MatrixLayer(tasks, operand.known) if operand.known else tasks
    vectors = [Operand.of(f) for f in factors if isinstance(f, da.Array)]
    empty = Block.of_valid_csr(scipy.sparse.csr_array((0, 0), dtype=dtype))
    meta = chunk_of(empty, *how[1:])
    return da.Array(on_top(name, layer, source, *vectors), name, A.chunks, meta=meta)


def _factors(A: da.Array, axis: int, given: Any) -> Any:
    """None, a number, or a Dask array that is one or is cut as A's axis is."""
    if given is None or isinstance(given, int | float | complex | np.number):
        return given
    check_values(_dask.meta_of(given) if isinstance(given, da.Array) else given)
    if not isinstance(given, da.Array) and not is_on_device(given):
        given = np.array(given)
    name, unit = (("rows", "rows"), ("cols", "columns"))[axis]
    if given.dtype.kind not in "biufc":
        raise TypeError(f"{name}= must hold numbers, not {given.dtype}")
    if given.ndim == 2 and given.shape[1 - axis] == 1:
        given = given[:, 0] if axis == 0 else given[0]
    vector = da.asarray(given)
    if vector.ndim == 0:
        return vector
    check_sizes(A, (axis,))
    if vector.shape != (A.shape[axis],):
        raise ValueError(
            f"{name}= has shape {vector.shape}, but the matrix has {A.shape[axis]} {unit}"
        )
    return vector.rechunk((A.chunks[axis],), method="tasks")


def _scaled(
    block: Block,
    rows: Any,
    columns: Any,
    dtype: np.dtype[Any],
    as_matrix: bool,
    on_device: bool,
) -> Any:
    xp, data = namespace(block.data), block.data.astype(dtype)
    for axis, factors in enumerate((rows, columns)):
        if factors is None:
            continue
        if xp is np and is_on_device(factors):
            factors = factors.get()
        factors = xp.asarray(factors, dtype)
        if factors.ndim and axis:
            factors = xp.take(factors, block.indices)
        elif factors.ndim and xp is np:
            factors = factors.repeat(np.diff(block.indptr))
        elif factors.ndim:  # CuPy's repeat takes no array of counts
            entries = xp.arange(block.nnz, dtype=block.indptr.dtype)
            factors = xp.take(
                factors, xp.searchsorted(block.indptr[1:], entries, "right")
            )
        data *= factors
    # With indices of its own, since SciPy and CuPy sort them in place.
    scaled = Block(block.indptr.copy(), block.indices.copy(), data, block.shape)
    return chunk_of(scaled, as_matrix, on_device)
