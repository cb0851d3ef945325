"""`to_zarr`: a sparse matrix into a store, in parallel and in bounded memory.

Where a block's entries go depends on how many lie above it, which a lazy matrix doesn't
tell. So each block is first set down in files of its own, as soon as it is computed.
Then each task fills whole chunks of the store from those files: no chunk has two
writers, no block waits in memory for another, and the matrix is computed once.
"""

from __future__ import annotations

import itertools
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from dask.task_spec import Task

from dask_distspmm.array.blockwise import as_matrix, checked_blocks
from dask_distspmm.io.destination import replacing
from dask_distspmm.io.in_use import check_unused, holding_sources
from dask_distspmm.io.location import Location, Stored
from dask_distspmm.io.manifest import Manifest, checksum, write_grids
from dask_distspmm.io.optional import ImportsOnArrival, require
from dask_distspmm.io.weights import grids_of
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, index_dtype
from dask_distspmm.plan.cuts import equal_lengths, overlaps
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.graphs import run_all
from dask_distspmm.runtime.operands import Operand

#: A zarr chunk is a sixteenth of a block row, so that little is read twice, within these.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 1 << 14, 1 << 20
#: Entries, or rows, that one task copies into the store.
_SPAN = 1 << 22
#: A file by which a worker knows that it sees the client's folder.
_MARK = "shared"


def to_zarr(
    A: Any,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Store a sparse matrix, so that `read` opens it at once and in the same chunks.

    The store is a zarr group in AnnData's CSR encoding, with the statistics that a
    product is planned by, and the grids of regridding weights.

    It appears at ``path`` only once it is complete. Blocks until then; the matrix is
    computed once, a few blocks at a time. What a killed writer left beside ``path`` is
    cleared first, and a store that it had moved aside is put back.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        In any chunks, whose sizes may be unknown. Blocks of whole rows read fastest.
    path : str or path
        On a file system that the workers share, or a URL that fsspec can write to.
    overwrite : bool
        Whether to replace a store that is there, even the one that ``A`` is read from;
        but not an HDF5 file, or a store with more than the matrix, that is still read.
    storage_options : dict, optional
        For the file system of a URL, such as credentials. They travel to the workers.

    Raises
    ------
    OSError
        If the disk fills up. What was at ``path`` is then as it was.
    ValueError
        If ``path`` is inside a zarr group of version 2, or with consolidated metadata.

    Examples
    --------
    >>> import scipy.sparse, tempfile
    >>> import dask_distspmm as dsp
    >>> A = dsp.from_scipy(scipy.sparse.eye_array(5), chunks=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dsp.to_zarr(A, f"{folder}/A.zarr")
    ...     dsp.read(f"{folder}/A.zarr").chunks
    ((2, 2, 1), (5,))
    """
    zarr = require("zarr", "to_zarr")
    A = as_matrix(A, "to_zarr")
    dtype, token = computing_dtype(A.dtype), uuid.uuid4().hex
    source, blocks = checked_blocks(Operand.of(A))
    place, grids = Location.of(path, storage_options), grids_of(A)
    if overwrite:
        _check_spares_source(A, place)
    with replacing(place, overwrite) as folder:
        store = folder / "new"
        folder.fs.pipe_file((folder / _MARK).path, b"")
        tasks = [
            Task(None, _set_down, block, dtype, folder, index)
            for index, block in blocks.items()
        ]
        found = run_all(f"to-zarr-block-{token}", tasks, source)
        notes = dict(zip(blocks, found, strict=True))
        manifest = _manifest(notes, dtype)
        root = zarr.create_group(store.store(), zarr_format=3)
        _create_arrays(root, manifest)
        run_all(f"to-zarr-copy-{token}", list(_copies(manifest, notes, folder, store)))
        manifest.write(root)
        write_grids(root, grids)
        # Last, so that not even AnnData takes what a killed process left for a matrix.
        encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
        root.attrs.update({**encoding, "shape": list(manifest.shape)})


def _check_spares_source(A: Any, place: Location) -> None:
    held = holding_sources(A)
    advice = (
        f"to_zarr would replace all of {place} by the matrix alone, without any obs, "
        "var or layers: choose another path"
    )
    check_unused(place, advice, may_be_the_matrix=True)
    del held


def _file(folder: Location, index: tuple[int, int], name: str) -> Location:
    return folder / f"{index[0]}-{index[1]}-{name}"


def _set_down(
    block: Block, dtype: np.dtype[Any], folder: Location, index: tuple[int, int]
) -> tuple[tuple[int, int], Footprint, int, np.dtype[Any]]:
    folder.fs.invalidate_cache()
    if not (folder / _MARK).exists():
        raise FileNotFoundError(
            f"a worker can't see {folder}: to_zarr needs a path on a file "
            "system that the client and the workers share"
        )
    block = algebra.cast(block.to_host(), dtype)
    for name in ("indptr", "indices", "data") if block.nnz else ():
        # Dask may run a task twice, and at the same time.
        draft = folder / uuid.uuid4().hex
        # Not as .npy, whose header Python 3.11 can't safely parse on several threads.
        raw = getattr(block, name).view("u1").data
        folder.fs.pipe_file(draft.path, raw if folder.is_local else bytes(raw))
        folder.fs.mv(draft.path, _file(folder, index, name).path)
    footprint = Footprint.of(block.indptr, block.indices, block.shape[1])
    return block.shape, footprint, checksum(block), block.indices.dtype


def _manifest(notes: dict[tuple[int, int], Any], dtype: np.dtype[Any]) -> Manifest:
    rows = tuple(shape[0] for (_, j), (shape, *_) in notes.items() if j == 0)
    columns = tuple(shape[1] for (i, _), (shape, *_) in notes.items() if i == 0)
    for (i, j), (shape, *_) in notes.items():
        if shape != (rows[i], columns[j]):
            raise ValueError(
                f"chunks don't line up: chunk {i, j} has shape {shape}, "
                f"but its neighbours make it {rows[i], columns[j]}"
            )
    footprints = {index: note[1] for index, note in notes.items()}
    checksums = {index: note[2] for index, note in notes.items()}
    return Manifest((rows, columns), dtype, footprints, checksums)


def _create_arrays(root: Any, manifest: Manifest) -> None:
    from zarr.codecs import BloscCodec, Crc32cCodec

    (height, width), nnz = manifest.shape, int(manifest.entry_bounds()[-1])
    for name, length, dtype in (
        ("indptr", height + 1, np.dtype("i8")),
        ("indices", nnz, index_dtype(width)),
        ("data", nnz, manifest.dtype),
    ):
        chunk = 1 << (length // len(manifest.chunks[0]) // 32).bit_length()
        chunk = min(max(chunk, _SHORTEST_CHUNK), _LONGEST_CHUNK, max(length, 1))
        # The checksum keeps a damaged chunk from Blosc, which trusts its header.
        codecs = [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]
        root.create_array(
            name, shape=(length,), dtype=dtype, chunks=(chunk,), compressors=codecs
        )


@dataclass(frozen=True)
class _BlockRow(ImportsOnArrival):
    """A row of blocks that have been set down."""

    folder: Location
    number: int
    height: int
    width: int
    #: Entries in the block rows above.
    above: int
    #: The number and first column of each block that has entries.
    blocks: tuple[tuple[int, int], ...]
    #: Of the values, and by number of those blocks' indices.
    dtype: np.dtype[Any]
    index_dtypes: dict[int, np.dtype[Any]]

    def _array(self, j: int, name: str) -> Any:
        dtype = self.dtype if name == "data" else self.index_dtypes[j]
        # Only what is there is asked for, so the length needn't be known.
        return Stored(_file(self.folder, (self.number, j), name), dtype, (sys.maxsize,))

    def pointers(self, start: int, stop: int) -> np.ndarray:
        total = np.zeros(stop - start, "i8")
        for j, _ in self.blocks:
            total += self._array(j, "indptr")[start:stop]
        return total

    def entries(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of some of the block row's entries, in row order."""
        if len(self.blocks) == 1:
            ((j, left),) = self.blocks
            columns = self._array(j, "indices")[start:stop]
            columns = columns.astype(index_dtype(self.width)) + left
            return columns, self._array(j, "data")[start:stop]
        pointers = self.pointers(0, self.height + 1)
        top = pointers.searchsorted(start, "right") - 1
        bottom = pointers.searchsorted(stop)
        parts = []
        ends = [left for _, left in self.blocks[1:]] + [self.width]
        for (j, left), end in zip(self.blocks, ends, strict=True):
            indptr = self._array(j, "indptr")[top : bottom + 1]
            span = slice(indptr[0], indptr[-1])
            indices, data = (self._array(j, name)[span] for name in ("indices", "data"))
            shape = (int(bottom - top), end - left)
            parts.append(Block(indptr - indptr[0], indices, data, shape).to_scipy())
        rows = scipy.sparse.hstack(parts, "csr")
        wanted = slice(start - pointers[top], stop - pointers[top])
        columns = rows.indices[wanted].astype(index_dtype(self.width))
        return columns + self.blocks[0][1], rows.data[wanted]


def _copies(
    manifest: Manifest,
    notes: dict[tuple[int, int], Any],
    folder: Location,
    store: Location,
) -> Iterator[Task]:
    rows, columns = manifest.chunks
    lefts, above = [0, *itertools.accumulate(columns)], manifest.entry_bounds()
    block_rows = []
    for i, height in enumerate(rows):
        used = [j for j in range(len(columns)) if manifest.footprints[i, j].nnz]
        blocks = tuple((j, lefts[j]) for j in used)
        indices = {j: notes[i, j][3] for j in used}
        place = (folder, i, height, lefts[-1], int(above[i]))
        block_rows.append(_BlockRow(*place, blocks, manifest.dtype, indices))
    tops = np.cumsum([0, *rows])
    tops[-1] += 1  # the last block row also gives the pointer to its end
    for function, bounds in ((_copy_entries, above), (_copy_pointers, tops)):
        windows = equal_lengths(int(bounds[-1]), _SPAN)
        for n, pieces in enumerate(overlaps(np.diff(bounds).tolist(), windows)):
            parts = [(block_rows[i], s.start, s.stop) for i, s in pieces if s.stop]
            if parts:
                yield Task(None, function, store, n * _SPAN, parts)


def _copy_pointers(
    store: Location, start: int, parts: Sequence[tuple[_BlockRow, int, int]]
) -> None:
    pointers = [
        block_row.above + block_row.pointers(*span) for block_row, *span in parts
    ]
    _write(store / "indptr", start, pointers)


def _copy_entries(
    store: Location, start: int, parts: Sequence[tuple[_BlockRow, int, int]]
) -> None:
    columns, values = zip(*(s.entries(*span) for s, *span in parts), strict=True)
    _write(store / "indices", start, columns)
    _write(store / "data", start, values)


def _write(path: Location, start: int, parts: Sequence[np.ndarray]) -> None:
    # Chunks of zeros are written too, so that a missing one is known to be lost.
    array = require("zarr", "to_zarr").open_array(path.store(), mode="r+")
    values = np.concatenate(parts)
    array.with_config({"write_empty_chunks": True})[start : start + len(values)] = (
        values
    )
