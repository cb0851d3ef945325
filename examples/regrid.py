"""Regrid a field (time, level, cell) with ESMF weights, around its missing values."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import xarray as xr

import dask_distspmm as dsp


def regrid(field, weights, least_cover=0.5):
    """From the field's last dimension to "target". Lazy if the field is.

    A NaN would spread to every target that it touches. So the valid cells are regridded
    alone, and divided by their share of the weight. Targets with less of it than
    ``least_cover``, or with no weight at all, are missing.
    """
    W = xr.DataArray(dsp.prepare(dsp.read(weights)), dims=("target", field.dims[-1]))
    whole = xr.DataArray(dsp.sum(W.data, axis=1), dims="target")
    cover = xr.dot(field.notnull().astype(W.dtype), W) / whole.where(whole != 0)
    return xr.dot(field.fillna(0), W) / cover.where(
        (cover >= least_cover) & (cover > 0)
    )


def demonstrate():
    values = np.random.default_rng(0).random((6, 2, 400))
    values[values < 0.2] = np.nan
    field = xr.DataArray(values, dims=("time", "level", "cell"))
    cells = np.arange(400, dtype="i4")  # each four of them make a target
    weights = {"row": cells // 4 + 1, "col": cells + 1, "S": np.full(400, 0.25)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.nc")
        variables = {name: ("n_s", array) for name, array in weights.items()}
        xr.Dataset(variables).to_netcdf(path, engine="scipy")
        result = regrid(field.chunk(time=3, cell=100), path).compute()
    W = sp.csr_array((weights["S"], (cells, cells // 4)))
    flat = values.reshape(-1, 400)
    cover = np.isfinite(flat) @ W
    expected = np.nan_to_num(flat) @ W / np.where(cover >= 0.5, cover, np.nan)
    np.testing.assert_allclose(result, expected.reshape(6, 2, 100))
    print(f"The values on {dict(result.sizes)} match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", help="from ESMF_RegridWeightGen or xESMF")
    parser.add_argument("dataset", nargs="?", help="anything that xarray opens")
    parser.add_argument("variable", nargs="?", help="with the cells as last dimension")
    parser.add_argument("--output", help="a new zarr store for the result")
    options = parser.parse_args()
    if options.weights is None:
        demonstrate()
    elif options.variable is None:
        parser.error("give the weights, a dataset and a variable, or nothing")
    else:
        field = xr.open_dataset(options.dataset, chunks="auto")[options.variable]
        result = regrid(field, options.weights).rename(options.variable)
        if options.output:
            result.chunk(target=-1).to_zarr(options.output)
        else:
            print(result.compute())
