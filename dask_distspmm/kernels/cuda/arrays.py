"""Making device arrays, and moving blocks to and from the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np

from dask_distspmm.kernels.backends import is_on_device, require_gpu
from dask_distspmm.kernels.blocks import Block, checked_block
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.cuda.memo import remembered


def check_arithmetic(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "fc":
        raise TypeError(
            f"a GPU can't multiply in {dtype}: convert an operand with .astype() to "
            "float32, float64, complex64 or complex128, or move both with to_cpu()"
        )


def meta(ndim: int, dtype: np.dtype[Any]) -> Any:
    check_arithmetic(dtype)
    require_gpu()
    return cupy.empty((0,) * ndim, dtype)


def device_memory() -> float:
    """The total memory of the current device, in bytes."""
    require_gpu()
    return float(cupy.cuda.runtime.memGetInfo()[1])


def bus_id() -> str:
    return str(cupy.cuda.runtime.deviceGetPCIBusId(cupy.cuda.runtime.getDevice()))


def synchronize() -> None:
    cupy.cuda.get_current_stream().synchronize()


def to_device(array: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """Return ``array`` in C order on the device, and copy it only if need be."""
    if is_on_device(array):
        if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
            return array
        return array.astype(dtype or array.dtype, order="C", copy=False)
    native = dtype or array.dtype.newbyteorder("=")
    return cupy.asarray(np.require(array, native, ["C", "A", "E"]))


def to_block(chunk: Any, transposed: bool = False) -> Block:
    """Convert a chunk or a `Block`, wherever it is, to a block on the device."""
    if isinstance(chunk, Block):
        block = chunk.transposed() if transposed else chunk
    else:
        block = checked_block(chunk, transposed)
    if block.on_device:
        return block
    return block.moved(to_device)


def to_matrix(block: Block, is_matrix: bool) -> Any:
    """Convert a block to cupyx's ``csr_array``, or ``csr_matrix`` if ``is_matrix``.

    An older CuPy has only ``csr_matrix``.
    """
    dtype = computing_dtype(block.data.dtype)
    if dtype.kind in "iu":
        raise TypeError(
            f"a sparse matrix on a GPU can't hold {dtype}: convert it with .astype() "
            "to bool, float32, float64, complex64 or complex128"
        )
    kind = cupyx.scipy.sparse.csr_matrix
    if not is_matrix:
        kind = getattr(cupyx.scipy.sparse, "csr_array", kind)
    block = to_block(block)
    matrix = kind((block.data, block.indices, block.indptr), shape=block.shape)
    if max(*block.shape, block.nnz) > np.iinfo(matrix.indices.dtype).max:
        raise ValueError(
            f"a sparse chunk of shape {block.shape} with {block.nnz} nonzeros needs "
            "64-bit indices, which this CuPy lacks: use smaller chunks or a newer CuPy"
        )
    return matrix


def occupied_rows(blocks: Sequence[Block]) -> np.ndarray:
    def find() -> np.ndarray:
        occupied = cupy.zeros(blocks[0].shape[0], bool)
        for block in blocks:
            occupied |= block.indptr[1:] > block.indptr[:-1]
        return np.flatnonzero(occupied.get())

    return remembered([block.indptr for block in blocks], "occupied", find)
