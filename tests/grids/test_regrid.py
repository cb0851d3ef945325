"""xarray: a DataArray around our array, and `regrid`."""

import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr

import dask_distspmm as dsp
from tests.helpers import dense, matrix

W = abs(matrix(6, 20)) + sp.eye_array(6, 20)
VALUES = dense((3, 4, 5), "f4")
FIELD = xr.DataArray(
    VALUES,
    {"time": [7, 8, 9], "lat": np.arange(4), "lon": np.arange(5), "height": 2},
    ("time", "lat", "lon"),
    "tas",
    {"units": "K"},
)
TARGET = {"lat": [0.5, 2.5], "lon": [1, 2, 3]}
EXPECTED = (VALUES.reshape(3, 20) @ W.T).reshape(3, 2, 3)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "std"])
def test_a_data_array_is_reduced(name):
    D = matrix(7, 5).toarray()
    D[1, 2] = np.nan
    ours, plain = (
        xr.DataArray(x, dims=("x", "y"))
        for x in (dsp.from_scipy(sp.csr_array(D), 3), D)
    )
    for how in ({}, {"dim": "x"}, {"dim": "y", "skipna": False}):
        xr.testing.assert_allclose(
            getattr(ours, name)(**how).compute(), getattr(plain, name)(**how)
        )


@pytest.mark.parametrize("chunks", [None, {"time": 1}, {"lat": 3, "lon": 2}])
def test_any_chunks_and_order(scheduler, chunks):
    field = FIELD.transpose("lon", "time", "lat")
    result = dsp.regrid(
        field.chunk(chunks) if chunks else field, dsp.from_scipy(W, 4), TARGET
    )
    coordinates = {"time": FIELD.time, "height": 2, **TARGET}
    expected = xr.DataArray(EXPECTED, coordinates, ("time", "lat", "lon"))
    xr.testing.assert_allclose(result, expected, atol=1e-6)
    assert (result.name, result.attrs, result.dtype) == ("tas", FIELD.attrs, "f4")


def test_a_dataset_onto_a_curvilinear_grid():
    data = xr.Dataset(
        {"tas": FIELD, "land": FIELD[0].drop_vars("time") > 0, "co2": FIELD.time * 2},
        attrs={"title": "run"},
    ).assign(lat_bounds=(("lat", "side"), np.zeros((4, 2))))
    grid = xr.Dataset({name: (("y", "x"), dense((2, 3))) for name in ("lat", "lon")})
    result = dsp.regrid(data.chunk(lon=2), W, grid)
    assert set(result.data_vars) == {"tas", "land", "co2"}
    assert set(result.coords) == {"time", "height", "lat", "lon"}
    assert (result.tas.dims, result.attrs) == (("time", "y", "x"), data.attrs)
    np.testing.assert_allclose(result.tas, EXPECTED, atol=1e-6)
    np.testing.assert_allclose(result.land.values.ravel(), W @ (VALUES[0] > 0).ravel())


def test_a_sum_makes_nothing_dense():
    A = xr.DataArray(dsp.from_scipy(sp.eye_array(1_000_000), -1), dims=("x", "y"))
    assert A.sum().values == A.astype(int).sum(skipna=True).values == 1_000_000


def test_missing_values():
    quarters = sp.csr_array(np.vstack([np.kron(np.eye(3), [0.25] * 4), np.zeros(12)]))
    nan = np.nan
    field = xr.DataArray([1, 2, 3, 6, 1, 3, nan, nan, 5, nan, nan, nan], dims="node")
    for options, expected in (
        ({}, [3, nan, nan, nan]),
        ({"skipna": True}, [3, 2, nan, nan]),
        ({"skipna": True, "min_cover": 0}, [3, 2, 5, nan]),
        ({"skipna": True, "min_cover": 1}, [3, nan, nan, nan]),
    ):
        result = dsp.regrid(
            field.chunk(5),
            dsp.from_scipy(quarters, ((0, 3, 0, 1), -1)),
            dims="node",
            **options,
        )
        np.testing.assert_allclose(result, expected)
        assert result.dims == ("cell",)


def test_a_file_whose_last_cells_have_no_weight(tmp_path):
    weights = {"row": np.int32([1, 2]), "col": np.int32([2, 7]), "S": [1.0, 2]}
    file = xr.Dataset({name: ("n_s", x) for name, x in weights.items()})
    file.to_netcdf(tmp_path / "w.nc", engine="scipy")
    with pytest.warns(UserWarning, match="first 7 of 20 old cells.*for these grids"):
        result = dsp.regrid(FIELD, tmp_path / "w.nc", TARGET).values.reshape(3, 6)
    np.testing.assert_allclose(result[:, :2], VALUES.reshape(3, 20)[:, [1, 6]] * [1, 2])
    assert np.isnan(result[:, 2:]).all()


def test_bad_arguments():
    with pytest.raises(TypeError, match="DataArray or Dataset, not ndarray"):
        dsp.regrid(VALUES, W)
    with pytest.raises(ValueError, match="pass those of its grid as dims="):
        dsp.regrid(FIELD.rename(lat="y"), W)
    with pytest.raises(
        ValueError, match=r"20 columns, but the old grid .* has 15 cells"
    ):
        dsp.regrid(FIELD[:, 1:], W)
    with pytest.raises(ValueError, match=r"6 rows, but the new grid .* has 2 cells"):
        dsp.regrid(FIELD, W, {"lat": [0, 1], "lon": [0]})
