"""The metadata of a `to_zarr` store: its chunks, and each block's footprint and checksum.

docs/formats.md describes the layout. Every later release must read it as it is.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.io.element import Element
from dask_distspmm.io.location import Location, check_reached, damaged
from dask_distspmm.io.weights import Grid
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.plan.statistics import Footprint

#: The name of the attribute, and of the group of statistics.
NAME = "distspmm"
VERSION = 1
_ARRAYS = ("row_lengths", "column_lengths", "blocks", "ranges", "runs", "probes")
_ROWS_PER_CHUNK = 1 << 18
#: The grids of regridding weights: that of the rows, and that of the columns.
_SIDES = ("new", "old")


@dataclass(frozen=True, eq=False)
class Manifest:
    chunks: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: np.dtype[Any]
    #: Both are by block index, in row-major order.
    footprints: Mapping[tuple[int, int], Footprint]
    checksums: Mapping[tuple[int, int], int]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.chunks[0]), sum(self.chunks[1])

    def entry_bounds(self) -> np.ndarray:
        """The number of entries above each block row, and in all."""
        counts = np.array([f.nnz for f in self.footprints.values()], "i8")
        return np.cumsum([0, *counts.reshape(len(self.chunks[0]), -1).sum(axis=1)])

    def write(self, root: Any) -> None:
        arrays = self._arrays()
        group = root.create_group(NAME)
        for name, values in arrays.items():
            chunks = (max(1, min(len(values), _ROWS_PER_CHUNK)), *values.shape[1:])
            group.create_array(name, data=values, chunks=chunks)
        root.attrs[NAME] = {"version": VERSION, "sha256": _digest(arrays, self.dtype)}

    @classmethod
    def read(cls, path: Location, root: Any) -> Manifest:
        arrays = {}
        for name in _ARRAYS:
            with _reading(path, f"statistics {NAME}/{name}"):
                arrays[name] = root[NAME][name][...]
        dtype = np.dtype(root["data"].dtype).newbyteorder("=")
        if _digest(arrays, dtype) != root.attrs[NAME].get("sha256"):
            what = "its statistics, or the type of its data,"
            raise damaged(path, f"{what} don't match their checksum")
        rows, columns, blocks, ranges, runs, probes = (arrays[n] for n in _ARRAYS)
        parts = (
            np.split(values, blocks[:-1, column].cumsum())
            for column, values in enumerate((ranges, runs, probes), start=4)
        )
        footprints, checksums = {}, {}
        for index, block, spans, used, probed in zip(
            np.ndindex(len(rows), len(columns)), blocks.tolist(), *parts, strict=True
        ):
            nnz, checksums[index], stride, as_bits = block[:4]
            used = used if as_bits else used.view("<i4").astype("i4")
            firsts, lasts = np.ascontiguousarray(spans.T)
            footprints[index] = Footprint(firsts, lasts, nnz, stride, used, probed)
        chunks = (tuple(rows.tolist()), tuple(columns.tolist()))
        return cls(chunks, dtype, footprints, checksums)

    def _arrays(self) -> dict[str, np.ndarray]:
        blocks, ranges, runs, probes = [], [], [], []
        for index, f in self.footprints.items():
            ranges.append(np.column_stack([f.firsts, f.lasts]).astype("i8"))
            runs.append(_little(f.runs).view("u1"))
            probes.append(f.probes)
            facts = (f.nnz, self.checksums[index], f.stride, f.runs.dtype == np.uint8)
            blocks.append([*facts, len(ranges[-1]), len(runs[-1]), len(probes[-1])])
        tables = [np.array(table, "i8") for table in (*self.chunks, blocks)]
        tables += map(np.concatenate, (ranges, runs, probes))
        return dict(zip(_ARRAYS, tables, strict=True))


def write_grids(root: Any, grids: Sequence[Grid]) -> None:
    """Store the grids of regridding weights, if any. Call it after `Manifest.write`."""
    if all(shape is None and lat is None for shape, lat, _, _ in grids):
        return
    note: dict[str, Any] = {"sha256": _grids_digest(grids)}
    for side, (shape, lat, lon, units) in zip(_SIDES, grids, strict=True):
        note[side] = {"shape": shape, "units": units, "centres": lat is not None}
        if lat is not None and lon is not None:
            centres, chunks = np.stack([lat, lon]), (1, min(len(lat), _ROWS_PER_CHUNK))
            root[NAME].create_array(f"{side}_centres", data=centres, chunks=chunks)
    root.attrs[NAME] = {**root.attrs[NAME], "grids": note}


def read_grids(path: Location, note: Any) -> tuple[Grid, ...]:
    grids = []
    with Element(path, True).open() as root:
        for side in _SIDES:
            with _reading(path, "grids"):
                shape, lat, lon = note[side]["shape"], None, None
                if note[side]["centres"]:
                    lat, lon = root[NAME][f"{side}_centres"][...]
                units = note[side]["units"]
                grids.append(Grid(shape and tuple(shape), lat, lon, units))
        if _grids_digest(grids) != note.get("sha256"):
            raise damaged(path, "its grids don't match their checksum")
    return tuple(grids)


@contextlib.contextmanager
def _reading(path: Location, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each codec has errors of its own
        check_reached(error)
        raise damaged(path, f"its {what} are missing or unreadable") from error


def _grids_digest(grids: Sequence[Grid]) -> str:
    digest = hashlib.sha256()
    for shape, lat, lon, units in grids:
        digest.update(json.dumps([shape, units]).encode())
        for angles in (lat, lon):
            if angles is not None:
                # NaN has many bit patterns, and zarr may read back a different one.
                digest.update(_little(np.where(np.isnan(angles), np.inf, angles)).data)
    return digest.hexdigest()


def checksum(
    indptr: np.ndarray, indices: Iterable[Any], data: Iterable[Any], width: int
) -> int:
    """The CRC-32 of a block, whose indices and data may come a piece at a time."""
    total = zlib.crc32(_little(indptr.astype("i8", copy=False)).data)
    narrowed = (piece.astype(index_dtype(width), copy=False) for piece in indices)
    for values in itertools.chain(narrowed, data):
        total = zlib.crc32(_little(values).view("u1").data, total)
    return total


def _little(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<"))


def _digest(arrays: Mapping[str, np.ndarray], dtype: np.dtype[Any]) -> str:
    digest = hashlib.sha256(dtype.name.encode())
    for name in _ARRAYS:
        digest.update(np.array(arrays[name].shape, "<i8").data)
        digest.update(_little(arrays[name]).ravel().view("u1").data)
    return digest.hexdigest()
