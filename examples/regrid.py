"""Regrid a dataset over (lat, lon) with ESMF weights, around its missing values."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import xarray as xr

import dask_distspmm as dsp


def regrid(weights, dataset, target=None, dims=("lat", "lon")):
    """Open the files at these paths, and return the regridded Dataset, lazily."""
    grid = xr.open_dataset(target) if target else None
    data = xr.open_dataset(dataset, chunks="auto")
    return dsp.regrid(data, weights, grid, dims=dims, skipna=True)


def demonstrate():
    values = np.random.default_rng(0).random((6, 20, 40))
    values[values < 0.2] = np.nan
    old = {"time": range(6), "lat": np.arange(20.0), "lon": np.arange(40.0)}
    new = {"lat": np.arange(0.5, 20, 2), "lon": np.arange(0.5, 40, 2)}
    W = sp.kron(*(sp.kron(sp.eye(n), [[0.5, 0.5]]) for n in (10, 20)), "coo")
    weights = {"row": W.row + 1, "col": W.col + 1, "S": W.data}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("weights.nc", "old.nc", "new.nc")]
        xr.Dataset({name: ("n_s", x) for name, x in weights.items()}).to_netcdf(
            paths[0]
        )
        xr.Dataset({"sst": (list(old), values)}, old).to_netcdf(paths[1])
        xr.Dataset(coords=new).to_netcdf(paths[2])
        result = regrid(*paths).compute()
    flat = values.reshape(6, -1)
    cover = np.isfinite(flat) @ W.T
    expected = np.nan_to_num(flat) @ W.T / np.where(cover >= 0.5, cover, np.nan)
    np.testing.assert_allclose(result.sst, expected.reshape(6, 10, 20))
    print(f"The values on {dict(result.sizes)} match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", help="from ESMF, xESMF, SCRIP or CDO")
    parser.add_argument("dataset", nargs="?", help="anything that xarray opens")
    parser.add_argument("--target", help="a dataset with the new grid's coordinates")
    parser.add_argument(
        "--dims", nargs="+", default=["lat", "lon"], help="the old grid's"
    )
    parser.add_argument("--output", help="a new zarr store for the result")
    options = parser.parse_args()
    if options.weights is None:
        demonstrate()
    elif options.dataset is None:
        parser.error("give the weights and a dataset, or nothing")
    else:
        result = regrid(options.weights, options.dataset, options.target, options.dims)
        if options.output:
            result.chunk("auto").to_zarr(options.output)
        else:
            print(result.compute())
