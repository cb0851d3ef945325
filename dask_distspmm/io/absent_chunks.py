"""Tell whether a chunk that a zarr store lacks was lost, or held only zeros.

zarr doesn't write a chunk that holds only its fill value, which for AnnData is 0. So a
chunk that was lost, as in an interrupted copy, would read as zeros.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from dask_distspmm.io.location import ZARR_MARKERS, Holder, Location, damaged


def _maybe_lost(what: object, name: str) -> ValueError:
    return ValueError(
        f"in {what}, {name} lacks a chunk, which either is lost or held only zeros, since "
        "zarr doesn't write those. If the store is known to be whole, pass "
        "absent_chunks='zeros'; otherwise copy it again"
    )


def _lost(what: object, name: str) -> ValueError:
    cause = f"{name} lacks some of its chunks, which can't have been zeros"
    return damaged(what, cause)


def check_listing(what: object, name: str, folder: Location, array: Any) -> None:
    """Refuse an array that has fewer files than chunks, if its folder can be listed."""
    if not (files := folder.files()):
        return
    sides = zip(array.shape, array.shards or array.chunks, strict=True)
    needed = math.prod(math.ceil(length / step) for length, step in sides)
    if len(files.keys() - {*ZARR_MARKERS, ".zattrs"}) < needed:
        raise _maybe_lost(what, name)


def read_rows(array: Any, start: int, stop: int) -> tuple[np.ndarray, list[slice]]:
    """``array[start:stop]``, and the slices of it that lie in absent chunks.

    The array is read with an unlikely fill value, the marker. That shows absent chunks at
    no extra cost, even inside a shard or on a server that lists no files. The rows are
    read again with the true fill value only if a chunk begins with the marker.
    """
    if not hasattr(array, "store_path") or start >= stop:  # HDF5 or NumPy
        return np.asarray(array[start:stop]), []
    import zarr

    marker = np.array(113).astype(array.dtype)[()]
    marker = np.zeros_like(marker)[()] if marker == array.fill_value else marker
    metadata = dataclasses.replace(array.metadata, fill_value=marker)
    with_marker = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
    values, step = np.asarray(with_marker[start:stop]), array.chunks[0]
    tops = [0, *range(step - start % step, len(values), step)]
    corners: Any = (tops, *(slice(None, None, width) for width in array.chunks[1:]))
    if not (values[corners] == marker).any():
        return values, []
    actual = np.asarray(array[start:stop])
    differ = (values[corners] == marker) & (actual[corners] != marker)
    spans = itertools.starmap(slice, itertools.pairwise([*tops, len(values)]))
    return actual, list(itertools.compress(spans, differ.reshape(len(tops), -1).any(1)))


def read_values(holder: Holder, name: str, array: Any, span: slice) -> np.ndarray:
    if holder.absent_are_zeros:
        return np.asarray(array[span])
    values, absent = read_rows(array, span.start, span.stop)
    if absent:
        raise _maybe_lost(holder, name)
    return values


def read_indices(holder: Holder, array: Any, indptr: Any, minor: int) -> np.ndarray:
    """The column indices of the rows that ``indptr`` describes.

    A row holds column 0 at most once, so most lost chunks can't pass for zeros.
    """
    start = int(indptr[0])
    indices, absent = read_rows(array, start, int(indptr[-1]))
    for span in absent:
        inside = np.clip(indptr - start, span.start, span.stop)
        if minor > 1 and np.diff(inside).max() > 1:
            raise _lost(holder, "indices")
    # An array with no chunk at all belongs to a matrix that uses only column 0.
    if absent and minor > 1 and not holder.absent_are_zeros and _has_a_chunk(array):
        raise _maybe_lost(holder, "indices")
    return indices


def _has_a_chunk(array: Any) -> bool:
    firsts = range(0, array.shape[0], array.chunks[0])
    return any(not read_rows(array, first, first + 1)[1] for first in firsts)


def read_pointers(holder: Holder, arrays: Any, span: slice, minor: int) -> np.ndarray:
    """A slice of ``indptr``. It never decreases, so only its first chunks can be zeros."""
    array, count = arrays["indptr"], arrays["data"].shape[0]
    pointers, absent = read_rows(array, span.start, span.stop)
    for rows in absent:
        stop = span.start + rows.stop
        if pointers[: rows.start].any() or (count and stop == array.shape[0]):
            raise _lost(holder, "indptr")
        # Were the chunk lost, the entries of all its rows would fall to the last.
        if (following := pointers[rows.stop :][:1].sum()) > minor:
            raise _lost(holder, "indptr")
        if following and not holder.absent_are_zeros:
            raise _maybe_lost(holder, "indptr")
    return pointers.astype("i8", copy=False)
