"""A matrix that a file holds as CSR or CSC arrays, read a slice at a time."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.creation import Profile, block_lengths
from dask_distspmm.io.sizes import Shape, spans
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.matrix import ours
from dask_distspmm.plan.statistics import sample_profile
from dask_distspmm.run.stacking import on_top

_POINTERS_AT_A_TIME = 1 << 22
#: More zeros than this in a block are taken for lost chunks, if the store lacks any.
_CREDIBLE_ZEROS = 64


class Location(Protocol):
    """Its ``repr`` names the contents, and its ``str`` is for messages."""

    def open(self) -> AbstractContextManager[Any]:
        """Gives ``indptr``, ``indices`` and ``data`` by name, as arrays to slice."""


def damaged(location: object, damage: object) -> ValueError:
    return ValueError(f"{location} is truncated or inconsistent: {damage}")


def read_compressed(
    location: Location, shape: Shape, by_columns: bool, chunks: str | int
) -> da.Array:
    """CSC stays CSC, in blocks of whole columns, since that is how it can be sliced."""
    major, minor = shape[::-1] if by_columns else shape
    with location.open() as arrays:
        profile = checked_profile(location, arrays, major)
        dtype = computing_dtype(arrays["data"].dtype)
    lengths = block_lengths(profile, dtype.itemsize, chunks)
    name = f"read-block-{tokenize(repr(location), lengths)}"
    layer = {}
    for n, span in enumerate(spans(lengths)):
        key = (name, 0, n) if by_columns else (name, n, 0)
        layer[key] = Task(key, _load, location, *span, minor, by_columns)
    kind = scipy.sparse.csc_array if by_columns else scipy.sparse.csr_array
    cuts = ((minor,), lengths) if by_columns else (lengths, (minor,))
    meta = kind((0, 0), dtype=dtype)
    return ours(da.Array(on_top(name, layer), name, cuts, meta=meta))


def checked_profile(location: object, arrays: Any, major: int) -> Profile:
    for name in ("indptr", "indices", "data"):
        if name not in arrays or len(getattr(arrays[name], "shape", ())) != 1:
            raise damaged(location, f"it has no array {name} of one dimension")
        if name != "data" and arrays[name].dtype.kind not in "iu":
            raise damaged(location, f"{name} holds {arrays[name].dtype}, not integers")
    indptr = arrays["indptr"]
    if indptr.shape != (major + 1,):
        raise damaged(location, f"indptr has {indptr.shape[0]} items, not {major + 1}")
    rows, before = [], []
    for start in range(0, max(major, 1), _POINTERS_AT_A_TIME):
        pointers = np.asarray(indptr[start : start + _POINTERS_AT_A_TIME + 1], "i8")
        if (pointers[0] and not start) or (np.diff(pointers) < 0).any():
            raise damaged(location, "indptr doesn't rise from 0")
        some, counts = sample_profile(pointers - pointers[0])
        rows.append(some + start)
        before.append(counts + pointers[0])
    for name in ("indices", "data"):
        if (length := arrays[name].shape[0]) < before[-1][-1]:
            cause = (
                f"indptr counts {before[-1][-1]:,} entries but {name} has {length:,}"
            )
            raise damaged(location, cause)
    return np.concatenate(rows), np.concatenate(before)


def _load(
    location: Location, start: int, stop: int, minor: int, by_columns: bool
) -> Any:
    with location.open() as arrays:
        indptr = np.array(arrays["indptr"][start : stop + 1], "i8")
        entries = slice(int(indptr[0]), int(indptr[-1]))
        indices, data = (
            np.asarray(arrays[name][entries]) for name in ("indices", "data")
        )
        for name, values, credible in (
            ("indices", indices, stop - start),
            ("data", data, _CREDIBLE_ZEROS),
        ):
            # zarr reads a lost chunk as zeros, and also leaves out a chunk of zeros.
            array = arrays[name]
            if (
                hasattr(array, "nchunks")
                and len(values) - np.count_nonzero(values) > credible
                and array.nchunks_initialized < array.nchunks
            ):
                raise damaged(location, f"{name} lacks some of its chunks")
    indptr -= indptr[0]
    if (np.diff(indptr) < 0).any() or not len(indices) == len(data) == indptr[-1]:
        raise damaged(location, "it has changed since it was opened")
    for extreme in (indices.min(), indices.max()) if len(indices) else ():
        if not 0 <= extreme < minor:
            axis = "row" if by_columns else "column"
            cause = f"the {axis} index {extreme} is out of range for {minor} {axis}s"
            raise damaged(location, cause)
    indices = indices.astype("i4" if minor < 2**31 else "i8", copy=False)
    block = Block.of(indptr, indices, data, (stop - start, minor)).to_scipy()
    return block.T if by_columns else block
