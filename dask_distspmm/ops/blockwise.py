"""Apply a function to every block of a sparse Dask array, whatever its chunks' format."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from dask_distspmm import _dask
from dask_distspmm.creation import from_scipy
from dask_distspmm.kernels.blocks import Block, checked_block
from dask_distspmm.kernels.checks import check_chunk, check_values, is_sparse
from dask_distspmm.run.operands import Operand


def as_matrix(A: Any, function: str) -> da.Array:
    """The argument of a public function, as a Dask array of two dimensions."""
    if is_sparse(A) and A.ndim == 2:
        return from_scipy(A)
    if not isinstance(A, da.Array) and not is_sparse(A):
        raise TypeError(f"{function} takes a sparse matrix, not {type(A).__name__}")
    if A.ndim != 2:
        raise ValueError(f"{function} takes a matrix, but this has shape {A.shape}")
    check_values(_dask.meta_of(A))
    return A


def checked_blocks(
    A: Operand, dense_too: bool = False
) -> tuple[Operand, dict[tuple[int, int], Task]]:
    """For each chunk, a task to nest that gives it as a `Block`; and what they read."""
    plain, transposed = A.untransposed()
    plain = plain.safely_cut()
    tasks = {}
    for i, j in np.ndindex(*map(len, A.chunks)):
        row, column = (j, i) if transposed else (i, j)
        shape = (plain.chunks[0][row], plain.chunks[1][column])
        chunk, how = TaskRef((plain.name, row, column)), (transposed, dense_too)
        tasks[i, j] = Task(None, _checked, chunk, shape, plain.dtype, *how)
    return plain, tasks


def _checked(
    chunk: Any,
    shape: tuple[float, float],
    dtype: np.dtype[Any],
    transposed: bool,
    dense_too: bool,
) -> Block:
    if not is_sparse(chunk) and not dense_too:
        raise TypeError(
            f"this takes a sparse matrix, but a chunk is of type {type(chunk).__name__}: "
            "use Dask's own functions for a dense array"
        )
    if hasattr(chunk, "dtype"):
        check_chunk(chunk, shape, dtype, "sparse")
    return checked_block(chunk, transposed)
