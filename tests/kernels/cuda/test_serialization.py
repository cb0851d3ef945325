"""Whatever holds device arrays is sized, goes from device to device, and spills."""

import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed import Client, LocalCluster, wait
from distributed.protocol import dumps, loads, serialize, to_serialize

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import backend as kernels
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.partials import Partial
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.runtime.cluster.state import cluster_state
from tests.helpers import FORMATS, assert_close, dense, get, matrix, put, tiled

pytestmark = [pytest.mark.device_only, pytest.mark.usefixtures("backend")]

M, X = matrix(100, 100), dense((100, 40))


def rows():
    every = RowSet.spliced([((0, 100), None)], 100)
    tiles, layout = [put(X)[:30], put(X)[30:]], TileFormat(0, (40,), X.dtype, True)
    return Rows(tiles, [(0, 30), (30, 100)], 100, layout, every)


def partial():
    return Partial(200, np.arange(100), put(X), put(np.array(7)))


def cupyx(form):
    return lambda: put(FORMATS[form](M)), lambda x: x.data, M.data


#: How to make each thing, how to get a device array out of it, and what that holds.
CARRIERS = {
    "Block": (lambda: kernels(True).to_block(M), lambda x: x.data, M.data),
    "Rows": (rows, lambda x: x.views[1], X[30:]),
    "partials": (lambda: {(0, 1): partial()}, lambda x: x[0, 1].values, X),
    "nested": (lambda: {"a": [rows()]}, lambda x: x["a"][0].views[0], X[:30]),
    **{f: cupyx(f) for f in ("csr_array", "csr_matrix", "coo_array", "coo_matrix")},
}


@pytest.fixture
def spilling(missing):
    try:
        from dask_cuda.device_host_file import DeviceHostFile
    except ImportError:
        missing("dask-cuda isn't installed")
    return DeviceHostFile


@pytest.mark.parametrize("name", CARRIERS)
def test_sizes(name):
    assert 28_000 < sizeof(CARRIERS[name][0]()) < 80_000


@pytest.mark.parametrize("name", CARRIERS)
def test_device_arrays_stay_on_the_device_for_ucx(name):
    make, read, expected = CARRIERS[name]
    frames = dumps({"x": to_serialize(make())}, ("cuda", "dask", "pickle"), "raise")
    assert sum(len(bytes(f)) for f in frames if not is_on_device(f)) < 5000
    array = read(loads([f.copy() if is_on_device(f) else f for f in frames])["x"])
    assert is_on_device(array)
    assert_close(array, expected)


@pytest.mark.parametrize("name", CARRIERS)
def test_spilling_to_the_host_and_on_to_disk(spilling, tmp_path, name):
    make, read, expected = CARRIERS[name]
    for limit, place in [(None, "host"), (1000, "disk")]:
        store = spilling(tmp_path, device_memory_limit=1000, memory_limit=limit)
        store["x"] = make()
        assert "x" in store.device_keys
        assert list(getattr(store, place)) == ["x"]
        for _ in range(2):  # too large for the device's limit, it stays spilled
            array = read(store["x"])
            assert is_on_device(array)
            assert_close(array, expected)


def test_host_blocks_are_not_taken_for_device_ones(spilling, tmp_path):
    store = spilling(tmp_path, device_memory_limit=1000)
    store["x"] = to_block(M)
    assert not store.device_keys
    assert (
        serialize(to_block(M), ("cuda", "dask", "pickle"))[0]["serializer"] == "pickle"
    )


def spilled(dask_worker):
    return len(dask_worker.data.device_keys - set(dask_worker.data.device))


def test_a_product_under_a_small_device_limit(spilling):
    S, Y = matrix(900, 900, 0.05, "f4"), dense((900, 64), "f4")
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            data=(spilling, {"device_memory_limit": 60_000}),
        ) as cluster,
        Client(cluster) as client,
    ):
        A, B = dsp.prepare(put(S)), tiled(Y, (150, -1)).persist()
        C = dsp.matmul(A, A @ B, granularity="fine").persist()
        wait(C)
        assert all(client.run(spilled).values())
        assert cluster_state(on_device=True).limits(True)[0] == 60_000
        assert_close(
            dsp.spmd(lambda A, B: A @ B, A, B).compute(), S @ Y, abs(S) @ abs(Y)
        )
        exact = S.astype("f8") @ (S.astype("f8") @ Y)
        assert_close(get(C.compute()), np.float32(exact), abs(S) @ (abs(S) @ abs(Y)))
