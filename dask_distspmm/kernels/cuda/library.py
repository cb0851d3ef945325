"""Products by cuSPARSE on row-major operands, and by CuPy's plain ``csr @ dense``.

Both need B as one matrix. So where the rows at hand are several tiles or messages, they
are joined, and the block is renumbered to match, without the nonzeros that have no row.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.arrays import to_device, to_matrix
from dask_distspmm.kernels.cuda.memo import remembered
from dask_distspmm.kernels.cuda.tiles import tiles_in
from dask_distspmm.kernels.rows import Rows

#: Past this many dense columns, cuSPARSE before CUDA 13.2 silently returns zeros.
MOST_COLUMNS = 65535 * 16
#: From cusparse.h. CuPy has no name for it.
CUSPARSE_SPMM_CSR_ALG2 = 6


def multiply(
    product: Callable[[Block, Any, Any, bool], None],
    block: Block,
    offset: int,
    rows: Rows,
    out: Any,
    accumulate: bool,
) -> int:
    """As `own.multiply`, but by ``product``, which is `plain` or `row_major`."""
    tiles = tiles_in(rows, out.dtype)
    if whole := tiles.holding(offset, offset + block.shape[1]):
        part = whole.array[offset - whole.start :][: block.shape[1]]
        dense = to_device(part).reshape(-1, rows.width)
    else:
        given, dense = block, tiles.joined
        block = remembered(
            (block.indptr, block.indices, block.data, rows.wanted),
            ("renumbered", offset, *map(tuple, rows.spans)),
            lambda: _renumbered(given, offset, rows),
        )
    if block.nnz:
        values = block.data.astype(out.dtype, copy=False)
        block = Block(block.indptr, block.indices, values, block.shape)
        for first in range(0, rows.width, MOST_COLUMNS):
            panel = slice(first, first + MOST_COLUMNS)
            product(block, dense[:, panel], out[:, panel], accumulate)
    elif not accumulate:
        out.fill(0)
    return block.nnz


def plain(block: Block, dense: Any, out: Any, accumulate: bool) -> None:
    """Multiply with CuPy's ``csr @ dense``."""
    # A copy, because CuPy sorts a matrix and adds up its duplicates in place.
    product = to_matrix(block, is_matrix=True).copy() @ dense
    if accumulate:
        out += product
    else:
        out[...] = product


def row_major(block: Block, dense: Any, out: Any, accumulate: bool) -> None:
    """Multiply with cuSPARSE's ``CSR_ALG2``, in place and on row-major operands."""
    if block.nnz > block.shape[0] * block.shape[1]:
        # Only duplicates can do this, and cuSPARSE takes it for a mistake.
        plain(block, dense, out, accumulate)
        return
    layouts = (_layout(dense), _layout(out))
    descriptors = remembered(
        (block.indptr, block.indices, block.data),
        ("descriptors", threading.get_ident(), layouts),
        lambda: _Descriptors(block, dense, out),
    )
    descriptors.multiply(dense, out, accumulate)


def _renumbered(block: Block, offset: int, rows: Rows) -> Block:
    """The nonzeros whose rows are at hand, with columns that count only those rows."""
    numbers, count = np.full(block.shape[1], -1, block.indices.dtype), 0
    for start, stop in rows.spans:
        held = np.arange(stop - start)
        if rows.wanted is not None:
            held = rows.wanted.between(start, stop)
        columns = held + (start - offset)
        inside = np.flatnonzero((columns >= 0) & (columns < block.shape[1]))
        numbers[columns[inside]] = count + inside
        count += len(held)
    renumbered = to_device(numbers)[block.indices]
    kept = renumbered >= 0
    before = cupy.zeros(block.nnz + 1, "i8")
    before[1:] = kept.cumsum()
    shape = (block.shape[0], count)
    return Block.of(before[block.indptr], renumbered[kept], block.data[kept], shape)


def _layout(matrix: Any) -> tuple[int, int, int]:
    """Rows, columns and the leading dimension."""
    height, width = matrix.shape
    return height, width, matrix.strides[0] // matrix.itemsize if height > 1 else width


class _Descriptors:
    """cuSPARSE's view of a block, and of any dense operands with the same layouts."""

    def __init__(self, block: Block, dense: Any, out: Any) -> None:
        api, runtime = cupy.cuda.cusparse, cupy.cuda.runtime
        self.kind = {
            "f": runtime.CUDA_R_32F,
            "d": runtime.CUDA_R_64F,
            "F": runtime.CUDA_C_32F,
            "D": runtime.CUDA_C_64F,
        }[out.dtype.char]
        narrow = block.indices.itemsize == 4
        index = api.CUSPARSE_INDEX_32I if narrow else api.CUSPARSE_INDEX_64I
        arrays: Any = (block.indptr, block.indices, block.data)
        pointers = (array.data.ptr for array in arrays)
        types = (index, index, api.CUSPARSE_INDEX_BASE_ZERO, self.kind)
        self.a = api.createCsr(*block.shape, block.nnz, *pointers, *types)
        weakref.finalize(self, api.destroySpMat, self.a).atexit = False
        self.b, self.c = self._describe(dense), self._describe(out)

    def _describe(self, matrix: Any) -> int:
        api = cupy.cuda.cusparse
        where = (matrix.data.ptr, self.kind, api.CUSPARSE_ORDER_ROW)
        descriptor = api.createDnMat(*_layout(matrix), *where)
        weakref.finalize(self, api.destroyDnMat, descriptor).atexit = False
        return descriptor

    def multiply(self, dense: Any, out: Any, accumulate: bool) -> None:
        api = cupy.cuda.cusparse
        api.dnMatSetValues(self.b, dense.data.ptr)
        api.dnMatSetValues(self.c, out.data.ptr)
        alpha, beta = np.array(1, out.dtype), np.array(accumulate, out.dtype)
        as_given = api.CUSPARSE_OPERATION_NON_TRANSPOSE
        arguments = (
            *(cupy.cuda.device.get_cusparse_handle(), as_given, as_given),
            *(alpha.ctypes.data, self.a, self.b, beta.ctypes.data, self.c),
            *(self.kind, CUSPARSE_SPMM_CSR_ALG2),
        )
        workspace = cupy.empty(api.spMM_bufferSize(*arguments), "u1")
        api.spMM(*arguments, workspace.data.ptr)
