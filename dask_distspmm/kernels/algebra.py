"""Blocks with blocks: cut, stacked, laid over each other and multiplied.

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

#: Longer sums of single-precision products are made in double precision.
_SHORT_SUM = 256
#: The entries of a product that are made at a time, and that get room beforehand.
_SLAB, _UNTOUCHED = 1 << 20, 1 << 27


def _library(block: Block) -> Any:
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
    """A dense array, in the memory that the block is in."""
    return namespace(block.data).asarray(array) if block.on_device else on_host(array)


def canonical(chunk: Any, transposed: bool = False, is_valid: bool = False) -> Block:
    """Any chunk, checked unless it is known to be valid CSR, or a block.

    It may share the chunk's memory, but doesn't change it.
    """
    if isinstance(chunk, Block):
        block = chunk
    elif is_valid:
        block = Block.of_valid_csr(chunk)
    else:
        block = checked_block(chunk, transposed)
    if not isinstance(chunk, Block) and not is_sparse(chunk):
        return selected(block, block.data != 0)
    # These classes remember the answer.
    remembers = getattr(chunk, "format", None) in ("csr", "csc") and not block.on_device
    if not block.nnz or (chunk if remembers else _library(block)).has_canonical_format:
        return block
    matrix = _library(block).copy()
    matrix.sum_duplicates()
    return _block(matrix, block.data.dtype)


def by_entry(block: Block, axis: int, vector: Any) -> Any:
    """For each entry, its item of a vector that is repeated along ``axis``."""
    if axis and not block.on_device:
        return vector.repeat(np.diff(block.indptr))
    return namespace(vector).take(vector, block.entry_rows() if axis else block.indices)


def selected(block: Block, keep: Any) -> Block:
    """A copy with only the entries that a mask keeps."""
    kept = namespace(keep).flatnonzero(keep)
    indptr = namespace(keep).searchsorted(kept, block.indptr.astype(kept.dtype))
    return Block.of(indptr, block.indices[kept], block.data[kept], block.shape)


def copied(block: Block, values: Any) -> Block:
    """Other values on a copy of the pattern, since SciPy's methods work in place."""
    if namespace(values).may_share_memory(values, block.data):
        values = values.copy()
    return Block(block.indptr.copy(), block.indices.copy(), values, block.shape)


def to_array(block: Block) -> Any:
    """A canonical block, dense."""
    dense = namespace(block.data).zeros(block.shape, block.data.dtype)
    dense[block.entry_rows(), block.indices] = block.data
    return dense


def overlaid(blocks: Sequence[Block]) -> tuple[list[Block], list[Any]]:
    """Canonical blocks, each with stored zeros wherever only others have entries.

    With them, for each, a mask of its own entries; or no masks if the patterns are equal.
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
    terms = [block for block in blocks if block.nnz] or blocks[:1]
    if len(terms) == 1:
        return terms[0]
    total = functools.reduce(operator.add, map(_library, terms))
    return _block(total, blocks[0].data.dtype)


def empty(shape: tuple[int, int], like: Block) -> Block:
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
    matrix = _library(block)
    return _block(matrix[:, index] if axis else matrix[index], block.data.dtype)


def stacked(blocks: Sequence[Block], axis: int) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    module = sys.modules["cupyx.scipy.sparse"] if blocks[0].on_device else scipy.sparse
    stack = module.hstack if axis else module.vstack
    whole = stack([_library(block) for block in blocks], format="csr")
    return _block(whole, np.result_type(*{block.data.dtype for block in blocks}))


def spread(block: Block, rows: Any, height: int) -> Block:
    """A block's rows as the ascending ``rows`` of a taller one."""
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
    """Of blocks of one type, given `most_per_row`. Columns come in any order."""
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
    product = _library(cast(left, wide)) @ _library(cast(right, wide))
    return _block(product, left.data.dtype)


def summing_dtype(dtype: np.dtype[Any], indptr: Any) -> np.dtype[Any]:
    is_long = dtype.char in "fF" and int((indptr[1:] - indptr[:-1]).max()) > _SHORT_SUM
    return np.result_type(dtype, "f8") if is_long else dtype


def _by_slabs(left: Block, right: Block, most: np.ndarray) -> Block:
    """SciPy's kernel, on some rows at a time, straight into the result.

    Its ``@`` would first make the whole product without values, only to count the entries.
    Here there is room for as many as there can be, since untouched pages cost nothing.
    """
    (height, _), width, dtype = left.shape, right.shape[1], left.data.dtype
    index = np.result_type(left.indices, right.indices)
    before = np.concatenate([[0], most.cumsum()])
    marks = np.arange(0, before[-1], max(_SLAB, 16 * width))
    cuts = np.unique([0, *before.searchsorted(marks), height]).tolist()
    room = min(int(before[-1]), _UNTOUCHED)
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
