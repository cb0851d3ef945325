"""`regrid`: move xarray fields to another grid, by a product with a matrix of weights.

`grid_variables` tells the fields from the variables that describe the grid, and
`cell_order` matches the grid's cells with those of the weights.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from dask_distspmm.array import indexing, reductions
from dask_distspmm.array.matmul import matmul
from dask_distspmm.grids import grid_variables
from dask_distspmm.io.asarray import asarray
from dask_distspmm.io.optional import require
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.kernels.checks import floating
from dask_distspmm.runtime.operands import Operand

#: The dimension of the result if its grid isn't given.
_CELL = "cell"
#: The key of a DataArray's own values among its variables. They are always regridded.
_ARRAY: Hashable = object()
#: A grid's variables, and the length of each of its dimensions.
_Cells = tuple[dict[Hashable, Any], dict[Hashable, int]]


def regrid(
    data: Any,
    weights: Any,
    target: Any = None,
    *,
    dims: Hashable | Sequence[Hashable] = ("lat", "lon"),
    skipna: bool = False,
    min_cover: float = 0.5,
) -> Any:
    """Regrid a ``DataArray``, or each field of a ``Dataset``, lazily.

    If the weights' file describes its grids, the data and the target are checked against
    it, which reads their latitudes and longitudes. Cells in another order are matched by
    their centres, and another grid is refused. A new cell without weights is NaN.

    Parameters
    ----------
    data : xarray.DataArray or xarray.Dataset
        It may have any chunks, and its dimensions in any order. Attributes are kept, and
        so are coordinates and variables that have none of ``dims``. Variables that
        describe the old grid are left out: its coordinates, bounds, cell areas, masks and
        projection, and variables with only some of ``dims``. To regrid one of those, pass
        it alone.
    weights : path, sparse matrix, or Dask array of sparse chunks
        A row for each new cell and a column for each old one, as ESMF, xESMF, SCRIP and
        CDO write them. A matrix from `read` remembers the grids in its file, also through
        elementwise operations and `to_zarr`. To use the same weights many times, read
        them once and `prepare` the matrix.
    target : Dataset, DataArray or dict, optional
        The new grid. Its coordinates with the names in ``dims`` are used, or else its
        latitude and longitude, or else all of its coordinates, slowest first. They may be
        two-dimensional. Without a target, the result has one dimension, "cell".
    dims : name or names
        The old grid's dimensions. Unless the weights' file says otherwise, its cells are
        numbered in this order: the last one varies fastest.
    skipna : bool
        Whether missing values are left out, and the other weights scaled up to make up
        for them. Otherwise a NaN spreads to each new cell that it has a weight in.
    min_cover : float
        With ``skipna``, a new cell is NaN if less than this share of its weight is left.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The new grid's dimensions come last, in the target's order. Floating-point fields
        keep their dtype, and other fields become floats.

    Examples
    --------
    >>> import numpy as np, scipy.sparse, xarray as xr
    >>> import dask_distspmm as dsp
    >>> field = xr.DataArray([[1, np.nan], [3, 5]], dims=("lat", "lon"))
    >>> halves = scipy.sparse.csr_array([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]])
    >>> dsp.regrid(field, halves, {"lat": [0, 1], "lon": [0]}, skipna=True).values
    array([[1.],
           [4.]])
    """
    xr = require("xarray", "regridding")
    if not isinstance(data, xr.DataArray | xr.Dataset):
        raise TypeError(
            f"regrid takes a DataArray or Dataset, not {type(data).__name__}"
        )
    dims = tuple(dims) if isinstance(dims, tuple | list) else (dims,)
    if not dims or not set(dims) <= set(data.dims):
        raise ValueError(
            f"the data has the dimensions {tuple(data.dims)}, and not {dims}: "
            "pass those of its grid as dims="
        )
    if not 0 <= min_cover <= 1:
        raise ValueError(f"min_cover must be from 0 to 1, not {min_cover}")
    old = {name: data.sizes[name] for name in dims}
    grid, sizes = _target_grid(xr, target, dims)
    W = _weights(weights, sizes, old)
    is_array = isinstance(data, xr.DataArray)
    variables = dict((data.coords if is_array else data).variables)
    W = _reordered_weights(W, (grid, sizes), (variables, old))
    sizes = sizes or {_CELL: int(W.shape[0])}
    coords, fields = _carried_over(data, is_array, dims, (grid, sizes))
    mapped = None if skipna else _mapped_cells(W)

    def regridded_field(name: Hashable, field: Any) -> Any:
        if field.dtype.kind not in "biufc":
            raise TypeError(f"{name!r} holds {field.dtype}, not numbers: drop it")
        field = field.transpose(..., *dims)
        values = _regridded(W, field.data, len(dims), min_cover if skipna else None)
        if mapped is not None:
            values = da.map_blocks(_blanked, values, mapped, meta=values)
        values = values.reshape(*values.shape[:-1], *sizes.values())
        attributes = grid_variables.field_attributes(field)
        return xr.Variable((*field.dims[: -len(dims)], *sizes), values, attributes)

    if is_array:
        field = regridded_field(data.name, data.variable)
        return xr.DataArray(field, coords | grid, name=data.name)
    fields = {
        n: regridded_field(n, x) if dims[0] in x.dims else x for n, x in fields.items()
    }
    return xr.Dataset(fields, coords | grid, data.attrs)


def _carried_over(
    data: Any, is_array: bool, dims: Sequence[Hashable], new: _Cells
) -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
    """The coordinates and the data variables that mean something on the new grid."""
    (grid, sizes), coords = new, dict(data.coords.variables)
    if is_array:
        fields = {_ARRAY: data.variable}
    else:
        fields = {name: data.variables[name] for name in data.data_vars}
    stale = grid_variables.descriptions(coords | fields, dims) - {_ARRAY}
    stale |= {n for n, x in fields.items() if n in sizes and set(x.dims) <= set(dims)}
    # A coordinate must have none of the old dimensions, and a field none or all.
    shared = {n: len({*x.dims} & {*dims}) for n, x in (coords | fields).items()}
    coords = {n: x for n, x in coords.items() if n not in stale and not shared[n]}
    stale |= {name for name in fields if 0 < shared[name] < len(dims)}
    fields = {n: x for n, x in fields.items() if n not in stale}
    others = {dim for x in (coords | fields).values() for dim in x.dims} - set(dims)
    if taken := others & set(sizes):
        raise ValueError(f"the data has the new grid's dimensions {taken}: rename them")
    if taken := set(fields) & set(grid):
        raise ValueError(
            f"the data has the new grid's coordinates {taken}: rename them"
        )
    return coords, fields


def _target_grid(xr: Any, target: Any, dims: Sequence[Hashable]) -> _Cells:
    """The variables and the dimension sizes of the new grid.

    A dict or a DataArray sets the order of the dimensions. A Dataset's order means
    nothing.
    """
    if target is None:
        return {}, {}
    order = target.dims if isinstance(target, xr.DataArray) else ()
    is_listed = not isinstance(target, xr.DataArray | xr.Dataset)
    if isinstance(target, xr.DataArray):
        target = target.coords.to_dataset()
    elif is_listed:
        target = xr.Dataset(coords=target)
    found = (grid_variables.positions(target.variables, a) for a in grid_variables.AXES)
    centres = [names[0] for names in found if names and target[names[0]].ndim]
    if all(name in target.variables for name in dims):
        names, order = list(dims), ()
    elif len(centres) == 2 and len(dims) <= 2 and not is_listed:
        names = centres
    else:
        names = list(target.coords)
    sizes = {d: n for name in names for d, n in target[name].sizes.items()}
    if not sizes:
        raise ValueError(f"target has no coordinates: give it some, such as {dims}")
    sizes = {d: sizes[d] for d in (*order, *sizes) if d in sizes}
    own = {n: target[n].variable for n in (*names, *centres, *target.coords)}
    return {n: c for n, c in own.items() if c.dims and set(c.dims) <= set(sizes)}, sizes


def _weights(
    weights: Any, new: Mapping[Hashable, int], old: Mapping[Hashable, int]
) -> da.Array:
    """The weights as a Dask matrix, checked against the sizes of both grids."""
    height, width = math.prod(new.values()), math.prod(old.values())
    is_path = isinstance(weights, str | os.PathLike)
    W = _read(weights, height if new else None, width) if is_path else asarray(weights)
    for axis, unit, old_or_new, sizes in (
        (1, "columns", "old", old),
        (0, "rows", "new", new),
    ):
        if sizes and W.shape[axis] != math.prod(sizes.values()):
            raise ValueError(
                f"the weights have {W.shape[axis]:,} {unit}, but the {old_or_new} "
                f"grid {dict(sizes)} has {math.prod(sizes.values()):,} cells"
            )
    return W


def _reordered_weights(W: da.Array, new: _Cells, old: _Cells) -> da.Array:
    """W with its rows in the order of the target's cells, and its columns in the data's."""
    from dask_distspmm.grids.cell_order import cell_numbers
    from dask_distspmm.io.weights import grids_of  # loaded on demand

    new_grid, old_grid = grids_of(W)
    columns = cell_numbers(old_grid, *old, "old")
    rows = cell_numbers(new_grid, *new, "new") if new[1] else None
    if columns is not None:
        W = indexing.getitem(W, (slice(None), columns))
    if rows is not None:
        W = indexing.getitem(W, rows)
    return W.rechunk({0: tuple(filter(None, W.chunks[0])) or (0,)})


def _mapped_cells(W: da.Array) -> da.Array | None:
    """A lazy mask of the rows that have weights; None if W is known to have them in all."""
    operand = Operand.of(W)
    chunks = map(operand.peek, operand.keys())
    if all(map(_has_full_rows, chunks)):
        return None
    return reductions.count_nonzero(W, axis=1) > 0


def _has_full_rows(chunk: Any) -> bool:
    if not scipy.sparse.issparse(chunk) or chunk.format != "csr":
        return False
    starts, ends = chunk.indptr[:-1], chunk.indptr[1:]
    return bool(
        (starts < ends).all() and np.logical_or.reduceat(chunk.data, starts).all()
    )


def _blanked(values: Any, mapped: Any) -> Any:
    """The values, with NaN in the cells that have no weights."""
    if mapped.all():
        return values
    xp = namespace(values)
    return xp.where(xp.asarray(mapped), values, values.dtype.type(np.nan))


def _read(path: Any, height: int | None, width: int) -> da.Array:
    """Read a file of weights, and pad the matrix to the grids' sizes if it is smaller.

    xESMF's files don't give their shape, and the last cells may have no weight.
    """
    from dask_distspmm.io.read import read  # loaded on demand

    W = read(path)
    shape = (int(W.shape[0]) if height is None else height, width)
    if W.shape == shape or any(np.greater(W.shape, shape)):
        return W
    try:
        wider = read(path, shape=shape)
    except ValueError:  # the file does give its shape, which the caller will refuse
        return W
    if 2 * W.shape[0] < shape[0] or 2 * W.shape[1] < shape[1]:
        warnings.warn(
            f"{path} has weights only for the first {W.shape[1]:,} of {shape[1]:,} old "
            f"cells and {W.shape[0]:,} of {shape[0]:,} new ones: is it for these grids? If "
            f"so, pass dsp.read(path, shape={shape}) to be rid of this warning",
            stacklevel=4,
        )
    return wider


def _regridded(W: da.Array, field: Any, axes: int, min_cover: float | None) -> da.Array:
    """Regrid an array, whose last ``axes`` dimensions become one axis of new cells.

    With a ``min_cover``, missing values are skipped.
    """
    dtype = floating(field.dtype)
    W = W.astype(dtype if W.dtype.kind == "c" else np.finfo(dtype).dtype)
    if not isinstance(field, da.Array):
        field = da.from_array(field, ("auto",) * (field.ndim - axes) + (-1,) * axes)
    # Cells are numbered across whole rows of the grid.
    across = dict.fromkeys(range(field.ndim - axes + 1, field.ndim), -1)
    field = field.rechunk(across, method="tasks")
    flat = field.reshape(*field.shape[:-axes], -1).astype(dtype)
    if min_cover is None:
        return matmul(flat, W.T)
    missing = da.isnan(flat)
    valid = matmul((~missing).astype(W.dtype), W.T)
    sums = matmul(da.where(missing, dtype.type(0), flat), W.T)
    whole = W.sum(axis=1)
    return da.map_blocks(_made_up, sums, valid, whole, min_cover, meta=sums)


def _made_up(sums: Any, valid: Any, whole: Any, min_cover: float) -> Any:
    """Scale the sums up for the missing values' weights; NaN below ``min_cover``."""
    with np.errstate(invalid="ignore", divide="ignore"):
        cover = valid / whole
        # The margin keeps rounding from dropping a cell that is covered just enough.
        enough = (cover >= min_cover - 1e-6) & (cover > 0) & (whole != 0)
        return np.where(enough, sums / cover, np.nan).astype(sums.dtype)
