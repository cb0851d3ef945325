"""A matrix that a file holds as CSR or CSC arrays, read a slice at a time."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.array.creation import Profile, block_lengths
from dask_distspmm.io import absent_chunks
from dask_distspmm.io.location import Holder, damaged
from dask_distspmm.io.sizes import Shape, check_entries, check_rows
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, index_dtype
from dask_distspmm.plan.cuts import spans
from dask_distspmm.plan.statistics import sample_profile
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.matrix import ours

#: Items of ``indptr`` that the client reads at a time: 32 MiB of them.
_POINTERS_AT_A_TIME = 1 << 22


def read_compressed(
    holder: Holder, shape: Shape, by_columns: bool, chunks: str | int, confirmed: bool
) -> da.Array:
    """A lazy array with a task for each block.

    CSC stays CSC, in blocks of whole columns, since only those are slices of its arrays.
    """
    major, minor = shape[::-1] if by_columns else shape
    with holder.open() as arrays:
        profile = checked_profile(holder, arrays, (major, minor), confirmed)
        dtype = computing_dtype(arrays["data"].dtype)
    lengths = block_lengths(profile, dtype.itemsize, chunks)
    name = f"read-block-{tokenize(repr(holder), lengths)}"
    layer = {}
    for n, span in enumerate(spans(lengths)):
        key = (name, 0, n) if by_columns else (name, n, 0)
        layer[key] = Task(key, _load, holder, *span, minor, by_columns)
    kind = scipy.sparse.csc_array if by_columns else scipy.sparse.csr_array
    grid = ((minor,), lengths) if by_columns else (lengths, (minor,))
    meta = kind((0, 0), dtype=dtype)
    return ours(da.Array(on_top(name, layer), name, grid, meta=meta))


def checked_profile(
    holder: Holder, arrays: Any, sides: Shape, confirmed: bool
) -> Profile:
    """Validate the arrays, and sample ``indptr`` for the nonzeros above each row.

    ``confirmed`` skips the check that the number of rows is plausible.
    """
    major, minor = sides
    for name in ("indptr", "indices", "data"):
        if name not in arrays or len(getattr(arrays[name], "shape", ())) != 1:
            raise damaged(holder, f"it has no array {name} of one dimension")
        if name != "data" and arrays[name].dtype.kind not in "iu":
            raise damaged(holder, f"{name} holds {arrays[name].dtype}, not integers")
    indptr = arrays["indptr"]
    if indptr.shape != (major + 1,):
        raise damaged(holder, f"indptr has {indptr.shape[0]} items, not {major + 1}")
    count = int(indptr[major : major + 1][0])
    for name in ("indices", "data"):
        if (length := arrays[name].shape[0]) < count:
            cause = f"indptr counts {count:,} entries but {name} has {length:,}"
            raise damaged(holder, cause)
    check_entries(holder, count, holder.size)
    if not confirmed:
        check_rows(holder, major, int(min(count, holder.size)))
    rows, before = [], []
    for start in range(0, max(major, 1), _POINTERS_AT_A_TIME):
        span = slice(start, min(start + _POINTERS_AT_A_TIME, major) + 1)
        pointers = absent_chunks.read_pointers(holder, arrays, span, minor)
        if (pointers[0] and not start) or (np.diff(pointers) < 0).any():
            raise damaged(holder, "indptr doesn't rise from 0")
        some, counts = sample_profile(pointers - pointers[0])
        rows.append(some + start)
        before.append(counts + pointers[0])
    return np.concatenate(rows), np.concatenate(before)


def _load(holder: Holder, start: int, stop: int, minor: int, by_columns: bool) -> Any:
    with holder.open() as arrays:
        indptr = absent_chunks.read_pointers(
            holder, arrays, slice(start, stop + 1), minor
        )
        entries = slice(int(indptr[0]), int(indptr[-1]))
        indices = absent_chunks.read_indices(holder, arrays["indices"], indptr, minor)
        data = absent_chunks.read_values(holder, "data", arrays["data"], entries)
    indptr = indptr - indptr[0]
    if (np.diff(indptr) < 0).any() or not len(indices) == len(data) == indptr[-1]:
        raise damaged(holder, "it has changed since it was opened")
    for extreme in (indices.min(), indices.max()) if len(indices) else ():
        if not 0 <= extreme < minor:
            axis = "row" if by_columns else "column"
            cause = f"the {axis} index {extreme} is out of range for {minor} {axis}s"
            raise damaged(holder, cause)
    indices = indices.astype(index_dtype(minor), copy=False)
    block = Block.of(indptr, indices, data, (stop - start, minor)).to_scipy()
    return block.T if by_columns else block
