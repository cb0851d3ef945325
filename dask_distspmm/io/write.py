"""`to_zarr`: a sparse matrix into a store, in parallel and in bounded memory.

Where a block's entries go depends on how many lie above it, which isn't known for a lazy
matrix. So each block is first *staged* in files of its own, as soon as it is computed.
Then each task fills whole chunks of the store from those files: no chunk has two
writers, no block waits in memory for another, and the matrix is computed once.
"""

from __future__ import annotations

import itertools
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

#: Bounds on the items in a zarr chunk. Between them, a chunk is about a sixteenth of a
#: block row, so that neighbouring blocks read little twice.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 1 << 14, 1 << 20
#: Entries, or rows, that one task copies into the store. It is a multiple of every chunk
#: length, so no chunk has two writers.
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

    The store is a zarr group in AnnData's CSR encoding, with the statistics that
    products are planned from. A matrix of regridding weights keeps its grids.

    The matrix is computed once, a few blocks at a time. The store appears at ``path``,
    and this call returns, only when it is complete. If an earlier writer was killed, its
    scratch folder is cleared first, and any store that it had moved aside is put back.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        It may have any chunks, even of unknown sizes. Whole rows are read back fastest.
    path : str or path
        A path on a file system that the workers share, or a URL that fsspec can write to.
    overwrite : bool
        Whether to replace a store that is there, even the one that ``A`` is read from.
        An HDF5 file, or a store that holds more than the matrix, is not replaced while
        an array still reads it.
    storage_options : dict, optional
        Options for a URL's file system, such as credentials. They are sent to the workers.

    Raises
    ------
    OSError
        If the disk fills up. Whatever was at ``path`` is then unchanged.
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
        _check_source_survives(A, place)
    with replacing(place, overwrite) as folder:
        store = folder / "new"
        folder.fs.pipe_file((folder / _MARK).path, b"")
        tasks = [
            Task(None, _stage_block, block, dtype, folder, index)
            for index, block in blocks.items()
        ]
        found = run_all(f"to-zarr-block-{token}", tasks, source)
        written = dict(zip(blocks, found, strict=True))
        manifest = _manifest(written, dtype)
        root = zarr.create_group(store.store(), zarr_format=3)
        _create_arrays(root, manifest)
        run_all(f"to-zarr-copy-{token}", list(_copy_tasks(manifest, written, store)))
        manifest.write(root)
        write_grids(root, grids)
        # Last, so that not even AnnData takes what a killed process left for a matrix.
        encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
        root.attrs.update({**encoding, "shape": list(manifest.shape)})


def _check_source_survives(A: Any, place: Location) -> None:
    """Refuse to replace a file that is still read and holds more than the matrix."""
    held = holding_sources(A)
    advice = (
        f"to_zarr would replace all of {place} by the matrix alone, without any obs, "
        "var or layers: choose another path"
    )
    check_unused(place, advice, may_be_the_matrix=True)
    del held


class _StagedBlock(NamedTuple):
    """A block that has been written to scratch files."""

    shape: tuple[int, int]
    footprint: Footprint
    checksum: int
    #: Its indptr, indices and data; nothing if it has no entries.
    arrays: list[Stored]


def _stage_block(
    block: Block, dtype: np.dtype[Any], folder: Location, index: tuple[int, int]
) -> _StagedBlock:
    folder.fs.invalidate_cache()
    if not (folder / _MARK).exists():
        raise FileNotFoundError(
            f"a worker can't see {folder}: to_zarr needs a path on a file "
            "system that the client and the workers share"
        )
    block, arrays = algebra.cast(block.to_host(), dtype), []
    for name in ("indptr", "indices", "data") if block.nnz else ():
        values, file = getattr(block, name), folder / f"{index[0]}-{index[1]}-{name}"
        # Dask may run a task twice, and at the same time.
        draft = folder / uuid.uuid4().hex
        # Not as .npy, whose header Python 3.11 can't safely parse on several threads.
        raw = values.view("u1").data
        folder.fs.pipe_file(draft.path, raw if folder.is_local else bytes(raw))
        folder.fs.mv(draft.path, file.path)
        arrays.append(Stored(file, values.dtype, values.shape))
    footprint = Footprint.of(block.indptr, block.indices, block.shape[1])
    crc = checksum(block.indptr, [block.indices], [block.data], block.shape[1])
    return _StagedBlock(block.shape, footprint, crc, arrays)


def _manifest(blocks: dict[Any, _StagedBlock], dtype: np.dtype[Any]) -> Manifest:
    rows = tuple(block.shape[0] for (_, j), block in blocks.items() if j == 0)
    columns = tuple(block.shape[1] for (i, _), block in blocks.items() if i == 0)
    for (i, j), block in blocks.items():
        if block.shape != (rows[i], columns[j]):
            raise ValueError(
                f"chunks don't line up: chunk {i, j} has shape {block.shape}, "
                f"but its neighbours make it {rows[i], columns[j]}"
            )
    footprints = {index: block.footprint for index, block in blocks.items()}
    checksums = {index: block.checksum for index, block in blocks.items()}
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
    """A row of staged blocks."""

    height: int
    width: int
    #: Entries in the block rows above.
    above: int
    #: The indptr, indices and data of each block that has entries, by its first column.
    blocks: dict[int, list[Stored]]

    def pointers(self, start: int, stop: int) -> np.ndarray:
        parts = (indptr[start:stop] for indptr, _, _ in self.blocks.values())
        return sum(parts, np.zeros(stop - start, "i8"))

    def entries(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of some of the block row's entries, in row order."""
        left, index = min(self.blocks), index_dtype(self.width)
        if len(self.blocks) == 1:
            _, indices, data = self.blocks[left]
            return indices[start:stop].astype(index) + left, data[start:stop]
        pointers = self.pointers(0, self.height + 1)
        top = pointers.searchsorted(start, "right") - 1
        bottom = pointers.searchsorted(stop)
        parts = []
        for first, end in itertools.pairwise([*self.blocks, self.width]):
            indptr, indices, data = self.blocks[first]
            own = indptr[top : bottom + 1]
            span, shape = slice(own[0], own[-1]), (int(bottom - top), end - first)
            parts.append(Block(own - own[0], indices[span], data[span], shape))
        rows = scipy.sparse.hstack([part.to_scipy() for part in parts], "csr")
        wanted = slice(start - pointers[top], stop - pointers[top])
        return rows.indices[wanted].astype(index) + left, rows.data[wanted]


#: Block rows, each with the start and stop of some of its pointers or entries.
_Parts = Sequence[tuple[_BlockRow, int, int]]


def _copy_tasks(
    manifest: Manifest, written: dict[Any, _StagedBlock], store: Location
) -> Iterator[Task]:
    """Yield tasks that each copy one `_SPAN` of entries or pointers into the store."""
    rows, columns = manifest.chunks
    *lefts, width = [0, *itertools.accumulate(columns)]
    above, block_rows = manifest.entry_bounds(), []
    for i, height in enumerate(rows):
        row = ((left, written[i, j].arrays) for j, left in enumerate(lefts))
        blocks = {left: arrays for left, arrays in row if arrays}
        block_rows.append(_BlockRow(height, width, int(above[i]), blocks))
    tops = np.cumsum([0, *rows])
    tops[-1] += 1  # the last block row also gives the pointer to its end
    for function, bounds in ((_copy_entries, above), (_copy_pointers, tops)):
        windows = equal_lengths(int(bounds[-1]), _SPAN)
        for n, pieces in enumerate(overlaps(np.diff(bounds).tolist(), windows)):
            parts = [(block_rows[i], s.start, s.stop) for i, s in pieces if s.stop]
            if parts:
                yield Task(None, function, store, n * _SPAN, parts)


def _copy_pointers(store: Location, start: int, parts: _Parts) -> None:
    pointers = [row.above + row.pointers(*span) for row, *span in parts]
    _write(store / "indptr", start, pointers)


def _copy_entries(store: Location, start: int, parts: _Parts) -> None:
    columns, values = zip(*(row.entries(*span) for row, *span in parts), strict=True)
    _write(store / "indices", start, columns)
    _write(store / "data", start, values)


def _write(path: Location, start: int, parts: Sequence[np.ndarray]) -> None:
    # Chunks of zeros are written too, so that a missing one is known to be lost.
    array = require("zarr", "to_zarr").open_array(path.store(), mode="r+")
    array = array.with_config({"write_empty_chunks": True})
    values = np.concatenate(parts)
    array[start : start + len(values)] = values
