"""`regrid`: xarray's fields through a matrix of weights."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.api import matmul
from dask_distspmm.io.optional import require
from dask_distspmm.linalg.reductions import floating
from dask_distspmm.ops.conversion import asarray

#: The dimension of the result if its grid isn't given.
_CELL = "cell"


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

    Parameters
    ----------
    data : xarray.DataArray or xarray.Dataset
        In any chunks, with its dimensions in any order. Attributes stay, and so do
        coordinates and variables that have none of ``dims``. Those that describe the old
        grid are left out: its coordinates, and variables with only some of ``dims``.
    weights : path, sparse matrix, or Dask array of sparse chunks
        A row for each new cell and a column for each old one, as ESMF and xESMF write
        them. `prepare` them if they serve many times.
    target : Dataset, DataArray or dict, optional
        The new grid: coordinates with the names in ``dims``, or else just those of the
        grid, slowest first. They may be two-dimensional. Without it, the result has one
        dimension "cell".
    dims : name or names
        The old grid's dimensions, in the order in which its cells are numbered: the
        last one varies fastest.
    skipna : bool
        Whether missing values are left out, and the other weights scaled up to make up
        for them. Otherwise a NaN spreads to each new cell that it has a weight in.
    min_cover : float
        With ``skipna``, a new cell is NaN if less than this share of its weight is left,
        or if it has none.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        With the new grid's dimensions last. Floating-point fields keep their dtype.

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
    grid, sizes = _grid(xr, target, dims)
    W = _weights(weights, sizes, {name: data.sizes[name] for name in dims})
    sizes = sizes or {_CELL: int(W.shape[0])}
    if taken := (set(data.dims) - set(dims)) & set(sizes):
        raise ValueError(f"the data has the new grid's dimensions {taken}: rename them")

    def moved(field: Any) -> Any:
        if field.dtype.kind not in "biufc":
            raise TypeError(f"{field.name!r} holds {field.dtype}, not numbers: drop it")
        field = field.variable.transpose(..., *dims)
        values = _regridded(W, field.data, len(dims), min_cover if skipna else None)
        values = values.reshape(*values.shape[:-1], *sizes.values())
        return xr.Variable((*field.dims[: -len(dims)], *sizes), values, field.attrs)

    kept = {
        n: c.variable for n, c in data.coords.items() if not set(c.dims) & set(dims)
    }
    if isinstance(data, xr.DataArray):
        return xr.DataArray(moved(data), kept | grid, name=data.name)
    variables = {
        name: moved(field) if shared else field.variable
        for name, field in data.data_vars.items()
        if (shared := len(set(field.dims) & set(dims))) in (0, len(dims))
    }
    return xr.Dataset(variables, kept | grid, data.attrs)


def _grid(
    xr: Any, target: Any, dims: Sequence[Hashable]
) -> tuple[dict[Hashable, Any], dict[Hashable, int]]:
    """The new coordinates, and the length of each new dimension."""
    if target is None:
        return {}, {}
    if isinstance(target, xr.DataArray):
        target = target.coords.to_dataset()
    elif not isinstance(target, xr.Dataset):
        target = xr.Dataset(coords=target)
    names = (
        dims if all(name in target.variables for name in dims) else list(target.coords)
    )
    sizes = {d: n for name in names for d, n in target[name].sizes.items()}
    if not sizes:
        raise ValueError(f"target has no coordinates: give it some, such as {dims}")
    own = {n: target[n].variable for n in (*names, *target.coords)}
    return {n: c for n, c in own.items() if c.dims and set(c.dims) <= set(sizes)}, sizes


def _weights(
    weights: Any, new: Mapping[Hashable, int], old: Mapping[Hashable, int]
) -> da.Array:
    height, width = math.prod(new.values()), math.prod(old.values())
    if isinstance(weights, str | os.PathLike):
        from dask_distspmm.io.reading import read  # loaded on demand

        # xESMF's files don't give their shape, and the last cells may have no weight.
        W = read(weights)
        shape = (height if new else int(W.shape[0]), width)
        if W.shape != shape and all(np.less_equal(W.shape, shape)):
            W = _widened(W, weights, shape)
    else:
        W = asarray(weights)
    for axis, unit, age, sizes in ((1, "columns", "old", old), (0, "rows", "new", new)):
        if sizes and W.shape[axis] != math.prod(sizes.values()):
            raise ValueError(
                f"the weights have {W.shape[axis]:,} {unit}, but the {age} "
                f"grid {dict(sizes)} has {math.prod(sizes.values()):,} cells"
            )
    return W.rechunk({0: tuple(filter(None, W.chunks[0])) or (0,)})


def _widened(W: da.Array, path: Any, shape: tuple[int, int]) -> da.Array:
    from dask_distspmm.io.reading import read  # loaded on demand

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
    """From the last ``axes`` to one axis of new cells."""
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
    with np.errstate(invalid="ignore", divide="ignore"):
        cover = valid / whole
        # Rounding must not take a cell that is covered just enough.
        enough = (cover >= min_cover - 1e-6) & (cover > 0)
        return np.where(enough, sums / cover, np.nan).astype(sums.dtype)
