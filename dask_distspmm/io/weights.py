"""Regridding weights in NetCDF, from ESMF and xESMF, or from SCRIP and CDO.

Both list, counting from 1, a target cell, a source cell and a weight for each link. Most
files also describe the two grids, against which `regrid` checks its arguments.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import entries
from dask_distspmm.io.element import Element
from dask_distspmm.io.entries import Entries, Rules, Source
from dask_distspmm.io.location import Location, damaged, naming_damage
from dask_distspmm.io.sizes import MOST_GIVEN, Shape, check_entries, settled_shape
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.runtime.cluster.state import cluster_state
from dask_distspmm.runtime.matrix import grids_reader

#: For ESMF and for SCRIP: the variables of the row, column and weight of each link, and
#: the dimensions that give the matrix's shape.
_CONVENTIONS = {
    ("row", "col", "S"): ("n_b", "n_a"),
    ("dst_address", "src_address", "remap_matrix"): ("dst_grid_size", "src_grid_size"),
}
#: For each convention: the latitudes, longitudes and mask of the new grid, and of the old.
_CENTRES: dict[str, list[tuple[str, ...]]] = {
    "S": [(f"yc_{side}", f"xc_{side}", f"mask_{side}") for side in "ba"],
    "remap_matrix": [
        tuple(f"{side}_grid_{name}" for name in ("center_lat", "center_lon", "imask"))
        for side in ("dst", "src")
    ],
}
_GRID_DIMS = ("dst_grid_dims", "src_grid_dims")
#: A small file's grids are read along with its weights, unless they have more cells.
_FEW_CELLS = 1 << 20


class Grid(NamedTuple):
    """One of the two grids of a weights file. A field is None if the file lacks it."""

    #: The slowest dimension first.
    shape: tuple[int, ...] | None = None
    #: The cells' centres, in the order of their numbers. NaN where they are masked.
    lat: np.ndarray | None = None
    lon: np.ndarray | None = None
    units: str = ""


class _Contents(NamedTuple):
    variables: Any
    #: The lengths of the dimensions.
    lengths: Mapping[str, Any]
    method: str
    #: The "units" attribute of each variable of latitudes.
    units: Mapping[str, Any]


def variables_of(file: Any) -> tuple[str, str, str] | None:
    """The names of a file's row, column and weight variables, if it holds weights."""
    return next((v for v in _CONVENTIONS if all(name in file for name in v)), None)


@contextlib.contextmanager
def _opened(file: Location, classic: bool) -> Iterator[_Contents]:
    """Open a weights file: NetCDF-3 by SciPy if ``classic``, else NetCDF-4 by h5py."""
    latitudes = [names[0] for sides in _CENTRES.values() for names in sides]
    if not classic:
        with Element(file, False).open() as root:
            names = (name for pair in _CONVENTIONS.values() for name in pair)
            lengths = {name: len(root[name]) for name in names if name in root}
            units = {n: root[n].attrs.get("units", "") for n in latitudes if n in root}
            yield _Contents(root, lengths, str(root.attrs.get("map_method")), units)
        return
    from scipy.io import netcdf_file

    with file.open() as raw, naming_damage(file):
        if raw.read(4) == b"CDF\x05":
            raise ValueError(
                f"{file} is in NetCDF's CDF-5 format, which can't be read: convert it "
                "with `nccopy -k netCDF-4`"
            )
        raw.seek(0)
        try:
            nc = netcdf_file(file.path if file.is_local else raw, mmap=file.is_local)
        except MemoryError:
            raise damaged(file, "its header claims more than it can hold") from None
        try:
            variables = {name: variable.data for name, variable in nc.variables.items()}
            units = {n: getattr(nc.variables.get(n), "units", "") for n in latitudes}
            method = str(getattr(nc, "map_method", ""))
            yield _Contents(variables, nc.dimensions, method, units)
        finally:
            # SciPy warns that views of the file remain, but callers keep only copies.
            nc.variables.clear()
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                nc.close()


def read_weights(
    file: Location, classic: bool, weight: Any, shape: Shape | None, chunks: str | int
) -> da.Array:
    with _opened(file, classic) as (variables, lengths, method, _):
        if not (names := variables_of(variables)):
            raise ValueError(
                f"{file} is not a file of ESMF or SCRIP weights: it has neither the "
                f"variables {' nor '.join(map(str, _CONVENTIONS))}"
            )
        if "largest area" in method.lower():
            raise ValueError(
                f"{file} is for the method 'largest area fraction', which is no matrix "
                "product: apply it with `cdo remap`"
            )
        shapes = [variables[name].shape for name in names]
        if len(shapes[2]) not in (1, 2) or not shapes[0] == shapes[1] == shapes[2][:1]:
            raise damaged(file, f"{', '.join(names)} have the shapes {shapes}")
        dtype = computing_dtype(variables[names[2]].dtype)
        claimed = [
            lengths.get(size) or math.prod(_grid_shape(variables, dims) or [0])
            for size, dims in zip(_CONVENTIONS[names], _GRID_DIMS, strict=True)
        ]
        if all(claimed):
            shape = settled_shape(file, claimed, shape)
    count, each = (*shapes[2], 1)[:2]
    weight = 0 if weight == "auto" and each == 1 else weight
    if not isinstance(weight, int) or not 0 <= weight < each:
        raise ValueError(
            f"{file} has {each} weights for each link, of which any but the first are for "
            "the field's gradients: pass weight=0 for the matrix of the first, which for "
            f"a conservative method is of first order, or a number up to {each - 1}"
        )
    check_entries(file, count, file.size or np.inf)
    step = entries.piece_bytes(cluster_state()) // entries.ENTRY_BYTES
    pieces = [
        Task(None, _piece, file, classic, slice(start, start + step), weight, shape)
        for start in range(0, count, step)
    ]
    is_small = count * entries.ENTRY_BYTES < entries.SMALL_BYTES
    token = tokenize(repr(file), shape, step, weight)
    source = Source(Rules(str(file), dtype), token, pieces, is_small=is_small)
    W = source.array(shape, chunks, square=False)
    return with_grids(W, partial(_read_grids, file, classic, W.shape), is_small)


def with_grids(W: da.Array, read: Callable[[], Any], is_small: bool) -> da.Array:
    """Attach ``read``, which returns W's two grids, to W's graph for `grids_of`."""
    if is_small and sum(W.shape) < _FEW_CELLS:  # then they don't need the file again
        read = partial(tuple, read())
    W.dask.layers[W.name].grids = read
    return W


def grids_of(W: da.Array) -> tuple[Grid, Grid]:
    """The new grid and the old, if these weights come from a file that `read` opened."""
    read = grids_reader(W)
    return read() if read else (Grid(), Grid())


def _grid_shape(variables: Any, name: str) -> tuple[int, ...] | None:
    dims = variables[name] if name in variables else np.empty(())
    if len(dims.shape) != 1 or not 0 < len(dims) < 10 or dims.dtype.kind not in "iuf":
        return None
    lengths = np.array(dims[:])[::-1]  # they are in Fortran's order
    is_credible = ((lengths >= 1) & (lengths < MOST_GIVEN)).all()
    return tuple(map(int, lengths)) if is_credible else None


def _read_grids(file: Location, classic: bool, sizes: Shape) -> tuple[Grid, ...]:
    with _opened(file, classic) as contents:
        names = variables_of(contents.variables)
        assert names
        sides = zip(_GRID_DIMS, _CENTRES[names[2]], sizes, strict=True)
        return tuple(_grid(contents, *side) for side in sides)


def _grid(contents: _Contents, dims: str, names: tuple[str, ...], size: int) -> Grid:
    variables = contents.variables
    shape = _grid_shape(variables, dims)
    shape = shape if shape and math.prod(shape) == size else None
    lat, lon, mask = (
        np.array(variables[name][...], "f8").ravel()
        if name in variables and math.prod(variables[name].shape) == size
        else None
        for name in names
    )
    # A grid that was given by its corners alone may have zeros for its centres.
    if lat is None or lon is None or not (lat.any() or lon.any()):
        return Grid(shape)
    unknown = ~((abs(lat) < 91) & (abs(lon) < 1000))  # a fill value
    if mask is not None and mask.any():
        unknown |= mask == 0  # models write anything there
    if unknown.all():
        return Grid(shape)
    lat[unknown] = lon[unknown] = np.nan
    units = contents.units[names[0]]
    units = units.decode("latin-1") if isinstance(units, bytes) else str(units)
    return Grid(shape, lat, lon, units)


def _piece(
    file: Location, classic: bool, span: slice, weight: int, shape: Shape | None
) -> list[Entries]:
    with _opened(file, classic) as (variables, *_):
        names = variables_of(variables) or ()
        rows, columns, values = (np.array(variables[name][span]) for name in names)
        most = shape or (MOST_GIVEN, MOST_GIVEN)
        for name, index, length in zip(names, (rows, columns), most, strict=False):
            if (wrong := (index < 1) | (index > length) | (index % 1 != 0)).any():
                at = int(wrong.argmax())
                raise ValueError(
                    f"in {file}, {name}[{span.start + at}] is {index[at]}, which is out "
                    f"of range: it must be a whole number from 1 to {length}"
                )
    values = values.reshape(len(rows), -1)[:, weight]
    values = values.astype(computing_dtype(values.dtype))
    return [Entries.of(rows - 1, columns - 1, values)]
