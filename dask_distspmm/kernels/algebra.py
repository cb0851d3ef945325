"""Sparse operations on blocks: slicing, stacking, adding and sparse times sparse.

SciPy does the work on the host, and cupyx on a GPU, through the same calls. A block is
*canonical* if each row's columns are sorted and none is repeated.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from dask_distspmm.compat.other_private import csr_matmat
from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.blocks import Block, checked_block
from dask_distspmm.kernels.checks import is_sparse

#: Sums of more single-precision products are made in double precision, to bound rounding.
_SHORT_SUM = 256
#: A product is made about this many entries at a time, which bounds its temporaries.
_SLAB = 1 << 20
#: The most entries that are allocated in advance. A larger product grows its arrays.
_PREALLOCATED = 1 << 27


def _as_matrix(block: Block) -> Any:
    """Wrap a block as a SciPy matrix, or as a cupyx matrix if it is on a GPU."""
    if not block.on_device:
        return block.to_scipy()
    if block.data.dtype.kind == "b":  # cuSPARSE takes none
        block = with_values(block, block.data.astype("f4"))
    return backend(True).to_matrix(block, True)


def _block(matrix: Any, dtype: np.dtype[Any]) -> Block:
    return cast(Block.of_valid_csr(matrix.asformat("csr")), dtype)


def transposed(chunk: Any) -> Any:
    return chunk.T


def with_values(block: Block, values: Any) -> Block:
    return dataclasses.replace(block, data=values)


def cast(block: Block, dtype: np.dtype[Any]) -> Block:
    return with_values(block, block.data.astype(dtype, copy=False))


def beside(block: Block, array: Any) -> Any:
    """Move a dense array to the host or the GPU, wherever the block is."""
    return namespace(block.data).asarray(array) if block.on_device else on_host(array)


def canonical(chunk: Any, transposed: bool = False, is_valid: bool = False) -> Block:
    """Convert a chunk or a block to a canonical block.

    A chunk is checked, unless ``is_valid`` says that it is valid CSR. The result may
    share the input's memory, and the input is not changed.
    """
    if isinstance(chunk, Block):
        block = chunk
    elif is_valid:
        block = Block.of_valid_csr(chunk)
    else:
        block = checked_block(chunk, transposed)
    if not isinstance(chunk, Block) and not is_sparse(chunk):
        return selected(block, block.data != 0)
    # SciPy's CSR and CSC cache `has_canonical_format`, so ask the chunk itself.
    remembers = getattr(chunk, "format", None) in ("csr", "csc") and not block.on_device
    if (
        not block.nnz
        or (chunk if remembers else _as_matrix(block)).has_canonical_format
    ):
        return block
    matrix = _as_matrix(block).copy()
    matrix.sum_duplicates()
    return _block(matrix, block.data.dtype)


def by_entry(block: Block, axis: int, vector: Any) -> Any:
    """Broadcast a vector along ``axis``, and return its value at each stored entry."""
    if axis and not block.on_device:
        return vector.repeat(np.diff(block.indptr))
    return namespace(vector).take(vector, block.entry_rows() if axis else block.indices)


def selected(block: Block, keep: Any) -> Block:
    """A copy with only the entries that a mask keeps."""
    kept = namespace(keep).flatnonzero(keep)
    indptr = namespace(keep).searchsorted(kept, block.indptr.astype(kept.dtype))
    return Block.of(indptr, block.indices[kept], block.data[kept], block.shape)


def copied(block: Block, values: Any) -> Block:
    """A block with new values, which shares no memory with ``block``.

    Chunks must not share memory, because SciPy's methods work in place.
    """
    if namespace(values).may_share_memory(values, block.data):
        values = values.copy()
    return Block(block.indptr.copy(), block.indices.copy(), values, block.shape)


def to_array(block: Block) -> Any:
    """Convert a canonical block to a dense array."""
    dense = namespace(block.data).zeros(block.shape, block.data.dtype)
    dense[block.entry_rows(), block.indices] = block.data
    return dense


def overlaid(blocks: Sequence[Block]) -> tuple[list[Block], list[Any]]:
    """Put canonical blocks on the union of their patterns, by storing zeros.

    Returns the padded blocks, and for each a mask of the entries that it had before. The
    list of masks is empty if the patterns were already equal.
    """
    first, xp = blocks[0], namespace(blocks[0].data)
    if all(_same_pattern(first, block) for block in blocks[1:]):
        return list(blocks), []
    # In the sum of these, bit n of an entry says whether block n has it.
    small = np.dtype("f4" if first.on_device else "u1")
    flags = [
        with_values(b, xp.full(b.nnz, 1 << n, small)) for n, b in enumerate(blocks)
    ]
    union = canonical(added(flags))
    bits, laid = union.data.astype("u1", copy=False), []
    masks = [(bits & (1 << n)) != 0 for n in range(len(blocks))]
    for block, mask in zip(blocks, masks, strict=True):
        values = xp.zeros(union.nnz, block.data.dtype)
        values[xp.flatnonzero(mask)] = block.data
        laid.append(with_values(union, values))
    return laid, masks


def _same_pattern(a: Block, b: Block) -> bool:
    return a.nnz == b.nnz and not (
        (a.indptr != b.indptr).any() or (a.indices != b.indices).any()
    )


def added(blocks: Sequence[Block]) -> Block:
    """The sum of blocks of one shape."""
    terms = [block for block in blocks if block.nnz] or blocks[:1]
    if len(terms) == 1:
        return terms[0]
    total = functools.reduce(operator.add, map(_as_matrix, terms))
    return _block(total, blocks[0].data.dtype)


def empty(shape: tuple[int, int], like: Block) -> Block:
    """A block with no entries, and with the dtype and device of ``like``."""
    xp = namespace(like.data)
    indptr, indices = xp.zeros(shape[0] + 1, "i4"), xp.zeros(0, "i4")
    return Block.of(indptr, indices, xp.zeros(0, like.data.dtype), shape)


def taken(block: Block, axis: int, index: Any) -> Block:
    """A copy of some rows or columns: a slice with a step of one, or an array."""
    is_slice = isinstance(index, slice)
    length = index.stop - index.start if is_slice else len(index)
    shape = (block.shape[0], length) if axis else (length, block.shape[1])
    if not (block.nnz and length):
        return empty(shape, block)
    if is_slice and not axis:
        rows = block.rows(index.start, index.stop)
        return copied(rows, rows.data)
    index = index if is_slice else beside(block, index)
    matrix = _as_matrix(block)
    return _block(matrix[:, index] if axis else matrix[index], block.data.dtype)


def stacked(blocks: Sequence[Block], axis: int) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    module = sys.modules["cupyx.scipy.sparse"] if blocks[0].on_device else scipy.sparse
    stack = module.hstack if axis else module.vstack
    whole = stack([_as_matrix(block) for block in blocks], format="csr")
    return _block(whole, np.result_type(*{block.data.dtype for block in blocks}))


def spread(block: Block, rows: Any, height: int) -> Block:
    """Place a block's rows at the ascending ``rows`` of a block ``height`` rows tall."""
    xp = namespace(block.data)
    lengths = xp.zeros(height + 1, block.indptr.dtype)
    lengths[beside(block, rows + 1)] = block.indptr[1:] - block.indptr[:-1]
    indptr = lengths.cumsum(dtype=lengths.dtype)
    return Block.of(indptr, block.indices, block.data, (height, block.shape[1]))


def most_per_row(left: Block, right: Block) -> np.ndarray:
    """A bound on the entries in each row of ``left @ right``, on the host."""
    lengths = (right.indptr[1:] - right.indptr[:-1]).astype("f8")
    met = with_values(left, by_entry(left, 0, lengths))
    terms = backend(left.on_device).line_sums(met, 1)
    return np.minimum(on_host(terms), right.shape[1]).astype("i8")


def multiplied(left: Block, right: Block, most: np.ndarray) -> Block:
    """``left @ right`` for blocks of one dtype, with columns in any order.

    ``most`` is the result of `most_per_row`.
    """
    shape, xp = (left.shape[0], right.shape[1]), namespace(left.data)
    if not (left.nnz and right.nnz):
        return empty(shape, left)
    if shape[1] > 16 * right.nnz:  # the kernel takes memory for each column
        used = xp.unique(right.indices)
        places = xp.searchsorted(used, right.indices).astype(right.indptr.dtype)
        narrow = Block(right.indptr, places, right.data, (right.shape[0], len(used)))
        made = multiplied(left, narrow, most)
        return Block.of(made.indptr, xp.take(used, made.indices), made.data, shape)
    if not left.on_device:
        return _by_slabs(left, right, most)
    wide = summing_dtype(left.data.dtype, left.indptr)
    product = _as_matrix(cast(left, wide)) @ _as_matrix(cast(right, wide))
    return _block(product, left.data.dtype)


def summing_dtype(dtype: np.dtype[Any], indptr: Any) -> np.dtype[Any]:
    """``dtype``, or double precision if a row is longer than `_SHORT_SUM`."""
    is_long = dtype.char in "fF" and int((indptr[1:] - indptr[:-1]).max()) > _SHORT_SUM
    return np.result_type(dtype, "f8") if is_long else dtype


def _by_slabs(left: Block, right: Block, most: np.ndarray) -> Block:
    """Run SciPy's kernel on a slab of rows at a time, writing straight into the result.

    SciPy's ``@`` would first make a symbolic product, only to count the entries. Here the
    arrays are allocated for the upper bound instead, since untouched pages cost nothing.
    """
    (height, _), width, dtype = left.shape, right.shape[1], left.data.dtype
    index = np.result_type(left.indices, right.indices)
    before = np.concatenate([[0], most.cumsum()])
    marks = np.arange(0, before[-1], max(_SLAB, 16 * width))
    cuts = np.unique([0, *before.searchsorted(marks), height]).tolist()
    room = min(int(before[-1]), _PREALLOCATED)
    indices, data = np.empty(room, index), np.empty(room, dtype)
    indptr, filled = np.zeros(height + 1, "i8"), 0
    pattern = [x.astype(index, copy=False) for x in (right.indptr, right.indices)]
    values = functools.cache(lambda dtype: right.data.astype(dtype, copy=False))
    for start, stop in itertools.pairwise(cuts):
        rows, size = left.rows(start, stop), int(before[stop] - before[start])
        if filled + size > len(data):
            for array in (indices, data):
                array.resize(filled + size, refcheck=False)
        wide = summing_dtype(dtype, rows.indptr)
        sums = data[filled : filled + size] if wide == dtype else np.empty(size, wide)
        ends = np.empty(stop - start + 1, index)
        own = [x.astype(index, copy=False) for x in (rows.indptr, rows.indices)]
        operands = (*own, rows.data.astype(wide, copy=False), *pattern, values(wide))
        columns = indices[filled : filled + size]
        csr_matmat(stop - start, width, *operands, ends, columns, sums)
        if wide != dtype:
            data[filled : filled + ends[-1]] = sums[: ends[-1]]
        np.add(ends[1:], np.int64(filled), out=indptr[start + 1 : stop + 1])
        filled += int(ends[-1])
    for array in (indices, data):
        array.resize(filled, refcheck=False)
    return Block.of(indptr, indices, data, (height, width))
