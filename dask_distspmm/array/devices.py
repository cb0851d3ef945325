"""`to_gpu` and `to_cpu`: lazy moves of sparse and dense arrays."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import holds_sparse
from dask_distspmm.array.creation import from_scipy
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import is_on_device, on_host, require_gpu
from dask_distspmm.kernels.checks import check_values, is_sparse
from dask_distspmm.runtime.device_transfer import (
    chunk_to_gpu,
    dense_to_gpu,
    moved,
    moved_sparse,
)
from dask_distspmm.runtime.operands import MOVE_NAMES, Operand


def to_gpu(x: Any) -> da.Array:
    """Move an array's chunks, when they are computed, to the GPU of their worker.

    Parameters
    ----------
    x : Dask array, NumPy array or sparse matrix
        A sparse array must be a matrix of bool, float or complex numbers.

    Returns
    -------
    dask.array.Array
        The same values in the same chunks, which are ``cupy.ndarray``, or cupyx CSR if
        ``x`` is sparse. The statistics from `from_scipy` or `prepare` are kept. An array
        that is on GPUs already is returned as it is.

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
    operand, meta = Operand.of(array), dask_private.meta_of(array)
    if operand.on_device:
        return array
    check_values(meta)
    if not holds_sparse(array):
        return moved(operand, MOVE_NAMES[0], chunk_to_gpu(meta), dense_to_gpu)
    if array.ndim != 2:
        raise ValueError(
            f"a sparse array on a GPU has two dimensions, but this has shape {array.shape}"
        )
    return moved_sparse(operand, meta, on_device=True)


def to_cpu(x: Any) -> da.Array:
    """Move an array's chunks, when they are computed, from GPUs to host memory.

    Parameters
    ----------
    x : Dask array, CuPy array or cupyx sparse matrix

    Returns
    -------
    dask.array.Array
        The same values in the same chunks, which are ``numpy.ndarray``, or SciPy CSR if
        ``x`` is sparse. An array that is on the host already is returned as it is.

    Examples
    --------
    >>> import dask.array as da
    >>> import dask_distspmm as dsp
    >>> dsp.to_cpu(da.ones(3)).compute()
    array([1., 1., 1.])
    """
    array = _as_array(x, "to_cpu")
    operand, meta = Operand.of(array), dask_private.meta_of(array)
    if not operand.on_device:
        return array
    if array.ndim == 2 and holds_sparse(array):
        return moved_sparse(operand, meta, on_device=False)
    return moved(operand, MOVE_NAMES[1], on_host(meta), on_host)


def _as_array(x: Any, function: str) -> da.Array:
    if isinstance(x, da.Array):
        return x
    if is_sparse(x):
        return from_scipy(x)
    if isinstance(x, np.ndarray) or is_on_device(x):
        return da.asanyarray(x)
    raise TypeError(f"{function} takes an array, not {type(x).__name__}")
