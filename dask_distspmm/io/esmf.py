"""Regridding weights from ESMF and xESMF: ``W[row - 1, col - 1] = S``, in NetCDF."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import body
from dask_distspmm.io.compressed import damaged
from dask_distspmm.io.entries import Entries, Piece, Rules, Source
from dask_distspmm.io.hierarchy import Element
from dask_distspmm.io.sizes import MOST_GIVEN, Shape, settled_shape
from dask_distspmm.io.stamps import Stamp
from dask_distspmm.kernels.checks import computing_dtype

_NAMES = ("row", "col", "S")
#: Two indices and a weight.
_ENTRY_BYTES = 16


def holds_weights(path: Path) -> bool:
    """Of an HDF5 file, which is what NetCDF-4 is."""
    with Element(path, "").open() as root:
        return all(name in root for name in _NAMES)


@contextlib.contextmanager
def _opened(stamp: Stamp, classic: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The variables, and the lengths of the dimensions that may be the matrix's."""
    if not classic:
        with Element(stamp.path, "", stamp).open() as root:
            yield root, {n: len(root[n]) for n in ("n_a", "n_b") if n in root}
        return
    from scipy.io import netcdf_file

    stamp.check()
    with stamp.path.open("rb") as raw:
        if raw.read(4) == b"CDF\x05":
            raise ValueError(
                f"{stamp.path} is in NetCDF's CDF-5 format, which can't be read: "
                "convert it with `nccopy -k netCDF-4`"
            )
    try:
        file = netcdf_file(stamp.path, mmap=True)
    except (ValueError, TypeError, IndexError, KeyError, MemoryError) as error:
        raise damaged(stamp.path, f"it can't be read as NetCDF ({error})") from None
    try:
        yield {name: v.data for name, v in file.variables.items()}, file.dimensions
    finally:
        # It warns that views of the file remain. Only copies are kept of them.
        file.variables.clear()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            file.close()


def read_weights(
    path: Path, classic: bool, shape: Shape | None, chunks: str | int
) -> da.Array:
    stamp = Stamp.of(path)
    with _opened(stamp, classic) as (variables, lengths):
        if lacking := [name for name in _NAMES if name not in variables]:
            raise ValueError(
                f"{path} is not a file of ESMF weights: it lacks the variables {lacking}"
            )
        shapes = [variables[name].shape for name in _NAMES]
        if len(set(shapes)) > 1 or len(shapes[0]) != 1:
            raise damaged(path, f"row, col and S have the shapes {shapes}")
        dtype = computing_dtype(variables["S"].dtype)
        if lengths.get("n_a") and lengths.get("n_b"):
            shape = settled_shape(path, (lengths["n_b"], lengths["n_a"]), shape)
    count, step = shapes[0][0], body.LARGEST_PIECE // _ENTRY_BYTES
    pieces = [
        Task(None, _piece, stamp, classic, start, start + step, shape)
        for start in range(0, count, step)
    ]
    is_small = count * _ENTRY_BYTES < body.SMALL_BYTES
    token = tokenize(repr(stamp), shape, step)
    source = Source(Rules(str(path), dtype), token, pieces, is_small=is_small)
    return source.array(shape, chunks, square=False)


def _piece(
    stamp: Stamp, classic: bool, start: int, stop: int, shape: Shape | None
) -> Piece:
    with _opened(stamp, classic) as (variables, _):
        rows, columns, values = (np.array(variables[n][start:stop]) for n in _NAMES)
    most = shape or (MOST_GIVEN, MOST_GIVEN)
    for name, index, length in zip(_NAMES, (rows, columns), most, strict=False):
        if (wrong := (index < 1) | (index > length) | (index % 1 != 0)).any():
            at = int(wrong.argmax())
            raise ValueError(
                f"in {stamp.path}, {name}[{start + at}] is {index[at]}, which is out of "
                f"range: it must be a whole number from 1 to {length}"
            )
    values = values.astype(computing_dtype(values.dtype), copy=False)
    return Piece(Entries.of(rows - 1, columns - 1, values))
