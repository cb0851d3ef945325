"""Open a store that `to_zarr` wrote, without reading the matrix.

Products trust the store's statistics, so a block is compared with the checksum that
was noted beside them whenever it is loaded.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.array.blockwise import Form
from dask_distspmm.io.location import Location, check_reached, damaged
from dask_distspmm.io.manifest import NAME, VERSION, Manifest, checksum, read_grids
from dask_distspmm.io.optional import ImportsOnArrival, require
from dask_distspmm.io.weights import with_grids
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.cuts import overlaps, spans
from dask_distspmm.runtime.matrix import Matrix, MatrixLayer, with_grids_of

#: Entries read at a time for a block that shares its rows with others.
_WINDOW = 1 << 22


def is_store(group: Any) -> bool:
    return NAME in group.attrs


def open_store(path: Location, root: Any) -> da.Array:
    manifest = _checked_manifest(path, root)
    name = "read-zarr-" + tokenize(path.path, root.attrs[NAME]["sha256"])
    tops, lefts, entries = (
        spans(lengths)
        for lengths in (*manifest.chunks, np.diff(manifest.entry_bounds()).tolist())
    )
    layer = {}
    for (i, j), footprint in manifest.footprints.items():
        expected = (entries[i], footprint.nnz, manifest.checksums[i, j])
        place = _StoredBlock(path, manifest.dtype, tops[i], lefts[j], *expected)
        layer[name, i, j] = Task((name, i, j), _load, place)
    blocks = MatrixLayer(layer, Matrix(manifest.footprints, counts_only=name))
    A = Form(manifest.dtype).array(name, blocks, manifest.chunks)
    if (note := root.attrs[NAME].get("grids")) is None:
        return A
    return with_grids(A, partial(read_grids, path, note), is_small=True)


def verified(A: da.Array, stored: da.Array) -> da.Array:
    """Make each block of A wait for the checksums of the stored blocks that it overlaps.

    A is the same matrix as ``stored``, read in other blocks of rows.
    """
    if A.chunks == stored.chunks:
        return stored
    name = f"read-zarr-{tokenize(A.name, stored.name)}"
    checks = {
        key[1:]: Task(("verify-" + stored.name, *key[1:]), _verify, *task.args)
        for key, task in stored.dask.items()
    }
    layer = {task.key: task for task in checks.values()}
    for i, pieces in enumerate(overlaps(stored.chunks[0], A.chunks[0])):
        before = (
            checks[n, j].ref() for n, _ in pieces for j in range(stored.numblocks[1])
        )
        layer[name, i, 0] = Task(
            (name, i, 0), _after_checks, A.dask[A.name, i, 0], *before
        )
    return with_grids_of(stored, Form.of(A).array(name, layer, A.chunks))


def _after_checks(block: Any, *checks: None) -> Any:
    return block


def _checked_manifest(path: Location, root: Any) -> Manifest:
    note = root.attrs[NAME]
    version = note.get("version") if isinstance(note, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} is in version {version} of the store's format, and this release "
            f"reads up to version {VERSION}: upgrade dask_distspmm"
        )
    if version != VERSION:
        raise damaged(path, f"its attribute {NAME} has no valid format version")
    arrays = {}
    for name in ("indptr", "indices", "data"):
        try:
            arrays[name] = root[name]
        except (KeyError, ValueError, TypeError) as error:
            raise damaged(path, f"its array {name} is missing or unreadable") from error
    manifest = Manifest.read(path, root)
    found = (root.attrs.get("encoding-type"), root.attrs.get("shape"))
    if found != (written := ("csr_matrix", list(manifest.shape))):
        raise damaged(path, f"its encoding and shape are {found}, but were {written}")
    nnz = int(manifest.entry_bounds()[-1])
    for name, array in arrays.items():
        length = manifest.shape[0] + 1 if name == "indptr" else nnz
        if array.shape != (length,):
            raise damaged(path, f"{name} has shape {array.shape}, but had {(length,)}")
        # A web server lists no files, so there only the checksums detect a lost chunk.
        is_listed = length and not path.is_http
        if is_listed and (lost := array.nchunks - array.nchunks_initialized):
            raise damaged(path, f"{name} lacks {lost} of its {array.nchunks} chunks")
    return manifest


@dataclass(frozen=True)
class _StoredBlock(ImportsOnArrival):
    """Where a block lies in a store, and what should be found there."""

    path: Location
    dtype: np.dtype[Any]
    rows: tuple[int, int]
    columns: tuple[int, int]
    #: The start and stop of the whole block row's entries in ``indices`` and ``data``.
    entries: tuple[int, int]
    nnz: int
    checksum: int

    def error(self, damage: str) -> ValueError:
        rows = f"rows {self.rows[0]} to {self.rows[1] - 1}"
        return damaged(self.path, f"in {rows}, {damage}")

    def windows(self) -> list[tuple[int, int]]:
        """The block row's entries, in spans that are small enough to hold."""
        first, last = self.entries
        return list(itertools.pairwise([*range(first, last, _WINDOW), last]))

    def compare(self, indptr: np.ndarray, indices: Any, data: Any) -> None:
        width = self.columns[1] - self.columns[0]
        if checksum(indptr, indices, data, width) != self.checksum:
            raise self.error(
                "the entries don't match their checksum: they have changed since the "
                "store was written, or it was replaced after it was opened"
            )

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        zarr = require("zarr", "reading a store")
        try:
            values = zarr.open_array((self.path / name).store(), mode="r")[start:stop]
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            check_reached(error)
            raise self.error(f"{name} can't be read ({error})") from error
        if values.shape != (stop - start,):
            raise self.error(f"{name} ends early")
        return np.asarray(values)


def _load(place: _StoredBlock) -> Any:
    (top, bottom), (left, right) = place.rows, place.columns
    shape, total = (bottom - top, right - left), place.entries[1] - place.entries[0]
    if total and not place.nnz:
        return scipy.sparse.csr_array(shape, dtype=place.dtype)
    indptr = place.read("indptr", top, bottom + 1) - place.entries[0]
    if indptr[0] != 0 or indptr[-1] != total or (indptr[1:] < indptr[:-1]).any():
        raise place.error("indptr has changed since the store was written")
    if place.nnz == total:
        indices, data = _entries(place, *place.entries)
        if total and not left <= indices.min() <= indices.max() < right:
            raise place.error("indices holds a column outside the block")
        block = Block.of(indptr, indices - left if left else indices, data, shape)
    else:
        block = _filtered(place, indptr, shape)
    place.compare(block.indptr, [block.indices], [block.data])
    return block.to_scipy()


def _verify(place: _StoredBlock) -> None:
    """Check a block against its checksum.

    A block of whole rows may be too large to hold, so it is read a window at a time.
    """
    (top, bottom), (first, last), left = place.rows, place.entries, place.columns[0]
    if place.nnz != last - first:
        _load(place)
        return
    windows = place.windows()
    indptr = place.read("indptr", top, bottom + 1) - first
    indices = (place.read("indices", *window) - left for window in windows)
    data = (place.read("data", *window) for window in windows)
    place.compare(indptr, indices, data)


def _entries(
    place: _StoredBlock, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    return place.read("indices", start, stop), place.read("data", start, stop)


def _filtered(place: _StoredBlock, indptr: np.ndarray, shape: tuple[int, int]) -> Block:
    """Pick one block's columns out of its block row, reading a window at a time."""
    first, (left, right) = place.entries[0], place.columns
    pointers, columns, values = np.zeros(len(indptr), "i8"), [], []
    for start, stop in place.windows():
        indices, data = _entries(place, start, stop)
        kept = np.flatnonzero((indices >= left) & (indices < right))
        pointers += kept.searchsorted(indptr - (start - first))
        columns.append(indices[kept] - left)
        values.append(data[kept])
    return Block.of(pointers, np.concatenate(columns), np.concatenate(values), shape)
