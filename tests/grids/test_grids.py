"""`regrid` holds the data and the target against the grids in the weights' file."""

import pickle
import shutil

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import dask_distspmm as dsp
from tests.helpers import dense, lazily, matrix

OLD = {"lat": np.linspace(-90, 90, 6), "lon": np.arange(6) * 60 + 10 / 3}
NEW = {"lat": np.array([-30.1, 30.1]), "lon": np.array([30.0, 150, 270])}
W = abs(matrix(6, 36)) + sp.eye_array(6, 36)
FIELD = xr.DataArray(dense((2, 6, 6)), {"time": [0, 1], **OLD}, name="t")
EXPECTED = xr.DataArray(
    (FIELD.values.reshape(2, -1) @ W.T).reshape(2, 2, 3), {"time": [0, 1], **NEW}
)
NAMES = {
    "esmf": ("row", "col", "S", "yc_{ab}", "xc_{ab}", "mask_{ab}"),
    "scrip": (
        *("dst_address", "src_address", "remap_matrix", "{side}_grid_center_lat"),
        *("{side}_grid_center_lon", "{side}_grid_imask"),
    ),
}


def centres(grid):
    return np.meshgrid(grid["lat"], grid["lon"], indexing="ij")


def written(path, old=None, style="esmf", units="degrees", mask=None, has_centres=True):
    links, (row, col, S, *cells) = W.tocoo(), NAMES[style.removesuffix("4")]
    parts = {row: links.row + 1, col: links.col + 1, S: links.data}
    parts = {name: ("links", x) for name, x in parts.items()}
    for ab, side, (lat, lon) in (
        ("a", "src", old or centres(OLD)),
        ("b", "dst", centres(NEW)),
    ):
        parts[f"{side}_grid_dims"] = (f"{side}_rank", np.int32(lat.shape[::-1]))
        angles = [x if units == "degrees" else np.radians(x) for x in (lat, lon)]
        used = np.ones(lat.size, "i4") if mask is None or ab == "b" else mask
        for name, x in zip(cells, (*angles, used), strict=True) if has_centres else ():
            attrs = {"units": units} if units else {}
            parts[name.format(ab=ab, side=side)] = (f"{ab}_cells", x.ravel(), attrs)
    if style.endswith("4"):
        with h5py.File(path, "w") as file:
            for name, (_, values, *attrs) in parts.items():
                file[name] = values
                for key, value in dict(*attrs).items():
                    file[name].attrs[key] = np.bytes_(value)
    else:
        xr.Dataset(parts).to_netcdf(path, engine="scipy")
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return written(tmp_path_factory.mktemp("weights") / "w.nc")


def from_dateline(x):
    return x.assign_coords(lon=(x.lon + 180) % 360 - 180).sortby("lon")


def by_attributes(x):
    x = x.rename(lat="j", lon="i")
    return x.assign_coords(
        j=x.j.assign_attrs(units="degrees_north"),
        i=x.i.assign_attrs(standard_name="longitude"),
    )


ORDERS = {
    "same": lambda x: x,
    "descending": lambda x: x.isel(lat=slice(None, None, -1)),
    "from the dateline": from_dateline,
    "both": lambda x: from_dateline(x).isel(lat=slice(None, None, -1)),
    "shuffled": lambda x: x.isel(lon=np.argsort(np.cos(x.lon.values))),
    "float32": lambda x: x.assign_coords(
        lat=x.lat.astype("f4"), lon=x.lon.astype("f4")
    ),
    "rounded": lambda x: x.assign_coords(lon=x.lon.round(2)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dims", [("lat", "lon"), ("lon", "lat")])
def test_cells_in_another_order(path, order, dims):
    expected = ORDERS[order](EXPECTED)
    target = {name: expected[name].values for name in dims}
    result = dsp.regrid(ORDERS[order](FIELD).chunk(lat=4), path, target, dims=dims)
    xr.testing.assert_allclose(result, expected.transpose("time", *dims))


@pytest.mark.parametrize(
    ("style", "units"),
    [
        ("esmf4", "degrees"),
        ("scrip", "radians"),
        ("scrip4", "degrees"),
        ("scrip", None),
    ],
)
def test_each_kind_of_file(tmp_path, style, units):
    file = written(tmp_path / "w.nc", style=style, units=units)
    weights = dsp.read(file).astype("f4")
    field = ORDERS["both"](FIELD)
    xr.testing.assert_allclose(dsp.regrid(field, file, NEW), EXPECTED)
    file.unlink()
    xr.testing.assert_allclose(dsp.regrid(field, weights, NEW), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_weights_in_memory_remember_their_grids(scheduler, path, monkeypatch, small):
    monkeypatch.setattr("dask_distspmm.io.entries.SMALL_BYTES", small)
    read = dsp.read(path)
    for weights in (dsp.prepare(read), read.rechunk((4, 20)).astype("f4").persist()):
        result = dsp.regrid(ORDERS["both"](FIELD), weights, NEW)
        xr.testing.assert_allclose(result, EXPECTED, atol=1e-5)


SAME_WEIGHTS = {
    "no zeros": lambda w: w * (w != 0),
    "rows": lambda w: w / w.sum(1, keepdims=True) * W.sum(1)[:, None],
    "second": lambda w: (dsp.from_scipy(W, 2) + w) / 2,
    "dense factor": lambda w: w * da.ones(W.shape, chunks=4),
    "dense result": lambda w: w + np.zeros(W.shape),
    "where": lambda w: np.where(w > 0, w, 0),
    "kind": lambda w: dsp.asarray(w.rechunk(4), kind=sp.csr_matrix),
    "entries": lambda w: dsp.map_entries(w, lambda v, i, j: v),
    "pickled": lambda w: pickle.loads(pickle.dumps(dsp.prepare(w))),
}


@pytest.mark.parametrize("how", SAME_WEIGHTS)
def test_elementwise_operations_keep_the_grids(path, how):
    weights = SAME_WEIGHTS[how](dsp.read(path))
    result = dsp.regrid(ORDERS["both"](FIELD), weights, NEW)
    xr.testing.assert_allclose(result, EXPECTED)


@pytest.mark.parametrize("few", [0, 1 << 20])
def test_a_store_keeps_the_grids(tmp_path, monkeypatch, few):
    monkeypatch.setattr("dask_distspmm.io.weights._FEW_CELLS", few)
    mask = np.int32(np.arange(36) != 7)
    file = written(tmp_path / "w.nc", style="scrip", units="radians", mask=mask)
    dsp.to_zarr(dsp.read(file), store := tmp_path / "w.zarr")
    dsp.to_zarr(abs(dsp.read(store)), store, overwrite=True)
    copy = pickle.loads(pickle.dumps(dsp.read(store)))
    for weights in (store, dsp.read(store, chunks=2), copy):
        result = dsp.regrid(ORDERS["both"](FIELD), weights, NEW)
        xr.testing.assert_allclose(result, EXPECTED)
    zarr.open_array(store / "distspmm/old_centres")[0, 0] = 1
    with pytest.raises(ValueError, match="grids don't match their checksum"):
        dsp.regrid(FIELD, store, NEW)
    shutil.rmtree(store / "distspmm/old_centres")
    with pytest.raises(ValueError, match="grids are missing"):
        dsp.regrid(FIELD, store, NEW)


def test_a_store_keeps_shapes_without_centres(tmp_path):
    file = written(tmp_path / "w.nc", has_centres=False)
    dsp.to_zarr(dsp.read(file), store := tmp_path / "w.zarr")
    xr.testing.assert_allclose(dsp.regrid(FIELD, store, NEW), EXPECTED)
    with pytest.raises(ValueError, match="grid"):
        dsp.regrid(FIELD, store, {"lat": range(3), "lon": range(2)})


def test_a_file_that_the_workers_read(scheduler, path, monkeypatch):
    monkeypatch.setattr("dask_distspmm.io.entries.SMALL_BYTES", 0)
    target = ORDERS["both"](EXPECTED)
    result = dsp.regrid(ORDERS["both"](FIELD), dsp.read(path, chunks=2), target)
    xr.testing.assert_allclose(result, target)


@pytest.mark.parametrize(
    ("rename", "dims"),
    [
        (by_attributes, ("i", "j")),
        (
            lambda x: x.rename(lat="Latitude", lon="Longitude"),
            ("Latitude", "Longitude"),
        ),
        (lambda x: x.rename(lat="yh", lon="xh"), ("xh", "yh")),
    ],
)
def test_coordinates_by_other_names(path, rename, dims):
    target = xr.Dataset(
        coords={"time": [5], "longitude": NEW["lon"], "latitude": NEW["lat"]}
    )
    result = dsp.regrid(rename(ORDERS["both"](FIELD)), path, target, dims=dims)
    xr.testing.assert_allclose(result.rename(latitude="lat", longitude="lon"), EXPECTED)


def test_a_curvilinear_grid_with_masked_and_repeated_cells(tmp_path):
    lat, lon = centres(OLD)
    lat, lon = lat / 2 + lon / 20, lon + lat / 7
    lat[:, -1], lon[:, -1] = lat[:, 0], lon[:, 0]
    file = written(tmp_path / "w.nc", (lat, lon), mask=np.int32(np.arange(36) != 8))
    lat[1, 2] = lon[1, 2] = -1
    data = xr.Dataset(
        {"t": (("time", "y", "x"), FIELD.values)},
        {"nav_lat": (("y", "x"), lat), "nav_lon": (("y", "x"), lon)},
    )
    for given in (data, data.isel(y=slice(None, None, -1)).chunk(x=2)):
        for dims in (("y", "x"), ("x", "y")):
            result = dsp.regrid(given, file, NEW, dims=dims)
            np.testing.assert_allclose(result.t, EXPECTED)
    with pytest.raises(ValueError, match=r"old grid.*latitude.*'nav_lat'"):
        dsp.regrid(data.assign_coords(nav_lat=data.nav_lat + 1), file, dims=("y", "x"))


def test_a_shuffled_mesh_in_radians(path):
    order = np.random.default_rng(0).permutation(36)
    lat, lon = (np.radians(x).ravel()[order] for x in centres(OLD))
    values = FIELD.values.reshape(2, -1)[:, order]
    data = xr.Dataset(
        {"t": (("time", "n"), values), "latCell": ("n", lat), "lonCell": ("n", lon)}
    )
    points = EXPECTED.stack(p=("lat", "lon")).reset_index("p")[:, [4, 0, 5, 2, 1, 3]]
    result = dsp.regrid(data, path, points, dims="n")
    assert set(result.variables) == {"t", "lat", "lon"}
    np.testing.assert_allclose(result.t, points)


@pytest.mark.parametrize(("name", "word"), [("lat", "latitude"), ("lon", "longitude")])
def test_another_grid_is_refused(path, name, word):
    shifted = ORDERS["both"](FIELD.assign_coords({name: FIELD[name] * 0.99}))
    with pytest.raises(ValueError, match=f"old grid .* the {word} .* '{name}' has"):
        dsp.regrid(shifted, path, NEW)
    with pytest.raises(ValueError, match=f"new grid .* the {word} .* '{name}' has"):
        dsp.regrid(FIELD, path, NEW | {name: NEW[name] + 0.05})


def test_half_a_cell_is_told_on_a_fine_grid(tmp_path):
    fine = {name: 50 + np.arange(6) / 1000 for name in OLD}
    file = written(tmp_path / "w.nc", centres(fine))
    field = FIELD.assign_coords({name: x.astype("f4") for name, x in fine.items()})
    xr.testing.assert_allclose(dsp.regrid(field, file, NEW), EXPECTED)
    with pytest.raises(ValueError, match="'lon' has"):
        dsp.regrid(field.assign_coords(lon=field.lon + 0.0005), file, NEW)


def test_shapes_are_checked_where_there_are_no_centres(tmp_path, path):
    file = written(tmp_path / "w.nc", has_centres=False)
    bare = xr.DataArray(FIELD.values, dims=("time", "y", "x"))
    for weights in (file, path):
        result = dsp.regrid(
            bare, weights, {"j": [0, 1], "i": [0, 1, 2]}, dims=("y", "x")
        )
        np.testing.assert_allclose(result, EXPECTED)
        with pytest.raises(ValueError, match=r"new grid .* shape \(2, 3\).*that order"):
            dsp.regrid(bare, weights, {"i": [0, 1, 2], "j": [0, 1]}, dims=("y", "x"))
        with pytest.raises(ValueError, match=r"old grid .* shape \(6, 6\)"):
            dsp.regrid(xr.DataArray(np.ones((4, 9)), dims=("lat", "lon")), weights)
        with pytest.raises(ValueError, match="36 columns, but the old grid"):
            dsp.regrid(xr.DataArray(np.ones((6, 7)), dims=("lat", "lon")), weights)


def test_building_computes_nothing(path):
    def refuse(*args, **kwargs):
        raise AssertionError("computed")

    with dask.config.set(scheduler=refuse):
        result = dsp.regrid(ORDERS["both"](FIELD).chunk(time=1), path, NEW)
    assert isinstance(result.data, da.Array)


@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("dtype", ["i2", "?", "f4", "c8"])
@pytest.mark.parametrize("held", [lambda W: W, lazily, dsp.prepare])
def test_cells_without_weights_are_nan(held, dtype, skipna):
    M = sp.csr_array(([0.5, 0.5, 0, 1], [0, 1, 0, 1], [0, 2, 2, 3, 4, 4]), (5, 2))
    field = xr.DataArray(np.ones((3, 2), dtype), dims=("time", "n")).chunk(time=2)
    result = dsp.regrid(field, held(dsp.from_scipy(M, 2)), dims="n", skipna=skipna)
    np.testing.assert_array_equal(result, [[1, np.nan, np.nan, 1, np.nan]] * 3)
    assert result.values.dtype == result.dtype


def test_a_row_of_stored_zeros_has_no_weights():
    M = sp.csr_array(([0.0, 1], [0, 1], [0, 1, 2]))
    result = dsp.regrid(xr.DataArray([2.0, 3], dims="n"), M, dims="n")
    np.testing.assert_array_equal(result, [np.nan, 3])


def test_what_describes_the_old_grid_is_left_out():
    flat, corners = (("y", "x"), np.ones((6, 6))), (("y", "x", "v"), np.ones((6, 6, 4)))
    notes = {"cell_measures": "area: size", "grid_mapping": "crs", "units": "K"}
    stale = dict.fromkeys(["lat", "TLONG", "areacello", "area", "mask", "size"], flat)
    stale |= {
        "phi": (*flat, {"units": "degrees_north", "bounds": "edges"}),
        "footprint": (*flat, {"standard_name": "cell_area"}),
        "edges": corners,
        "vertices_longitude": corners,
        "lat_b": ("y_b", np.arange(7)),
        "crs": 0,
    }
    fields = {
        "t": (("time", "y", "x"), FIELD.values, notes),
        "orography": flat,
        "cloud_mask": flat,
        "time_bnds": (("time", "two"), np.ones((2, 2))),
    }
    data = xr.Dataset(stale | fields)
    result = dsp.regrid(data, W, NEW, dims=("y", "x"))
    assert set(result.variables) == {*fields, *NEW}
    assert result.t.attrs == {"units": "K"}
    np.testing.assert_array_equal(result.lat, NEW["lat"])
    alone = dsp.regrid(data["mask"], W, NEW, dims=("y", "x"))
    np.testing.assert_allclose(alone.values.ravel(), W.sum(axis=1))


def test_a_field_named_as_a_new_coordinate_is_refused():
    target = xr.Dataset(coords=NEW | {"t": (("lat", "lon"), np.ones((2, 3)))})
    with pytest.raises(ValueError, match=r"coordinates \{'t'\}: rename"):
        dsp.regrid(FIELD.to_dataset(), W, target)
