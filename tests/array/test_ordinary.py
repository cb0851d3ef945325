"""Products are lazy, ordinary Dask arrays, and other products are left alone."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sparse
import xarray as xr
from dask.callbacks import Callback
from dask.graph_manipulation import bind, clone

import dask_distspmm as dsp
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    exchanges,
    matrix,
    steps,
)

M, X = matrix(20, 20), dense((20, 4))


def refuse(chunk):
    raise AssertionError("computed")


def test_building_computes_nothing(scheduler):
    A = chunked(M, 7)
    A, B = A.map_blocks(refuse, meta=A._meta), da.ones((20, 4), chunks=5)
    with Callback(start=refuse):
        built = [
            A @ B,
            B.T @ A,
            da.dot(A.T, A @ B),
            dsp.matmul(A, X),
            dsp.from_scipy(M) @ B,
        ]
        with dask.config.set({"distspmm.rewrite": False}):
            stock = A @ B
        built.append(dsp.optimize(stock))
    assert all("spmm-multiply" in steps(C) for C in built)


def test_results_are_ordinary(scheduler, tmp_path):
    C, expected = chunked(M, (7, -1)) @ da.from_array(X, chunks=(6, 3)), M @ X
    assert type(C) is da.Array
    assert_close(C.persist().compute(), expected)
    assert_close(C[3:16:2, 1].compute(), expected[3:16:2, 1])
    assert_close(dask.delayed(np.negative)(C).compute(), -expected)
    assert_close(C.compute(optimize_graph=False), expected)
    assert_close(pickle.loads(pickle.dumps(C)).compute(), expected)
    assert_close(xr.DataArray(C, dims=["x", "y"]).sum("y").values, expected.sum(1))
    C.to_zarr(tmp_path / "c.zarr")
    assert_close(da.from_zarr(tmp_path / "c.zarr").compute(), expected)


def test_products_that_use_different_chunks_of_one_operand(scheduler):
    eye, B = sp.eye_array(20, format="csr"), da.from_array(X, chunks=(5, -1))
    top, bottom = dsp.from_scipy(eye[:10], 5), dsp.from_scipy(eye[10:], 5)
    assert_product(top @ B + bottom @ B, X[:10] + X[10:])
    assert_product((top @ B).T @ (bottom @ B), X[:10].T @ X[10:])
    assert_product(top @ B - top @ (2 * B), -X[:10])
    assert_close(np.vstack(dask.compute(top @ B, bottom @ B)), X)
    (top @ B).dask.validate()


def test_clone_and_bind():
    events = []

    def note(event):
        return lambda chunk: events.append(event) or chunk

    A, meta = chunked(M, 7), X[:0, :0]
    B = da.ones((20, 4), chunks=5).map_blocks(note("tile"), meta=meta)
    C, expected = A @ B, M @ np.ones((20, 4))
    assert not set(clone(C).dask) & set(C.dask)
    assert_close(clone(C).compute(), expected)
    events.clear()
    first = da.ones((1, 1)).map_blocks(note("first"), meta=meta)
    assert_close(bind(C, first).compute(), expected)
    assert events[0] == "first"
    assert_close(bind(C, first, omit=(A, B)).compute(), expected)


def test_the_multiprocessing_scheduler():
    C = dsp.from_scipy(M, 3) @ da.from_array(X, chunks=(3, -1))
    assert_close(C.compute(scheduler="processes", num_workers=1), M @ X)


def test_a_product_built_for_a_cluster_runs_without_it(client):
    B = da.from_array(X, chunks=(5, -1))
    C = dsp.matmul(chunked(M, (5, -1)), B, granularity="fine", steps=2)
    assert exchanges(C)
    assert_close(C.compute(scheduler="threads"), M @ X)


def test_a_product_built_without_a_cluster_runs_on_one(two_workers):
    C = dsp.from_scipy(M, 3) @ da.from_array(X, chunks=(3, -1))
    assert not exchanges(C)
    assert_close(two_workers.compute(C).result(), M @ X)


def test_names_are_deterministic_and_distinct(scheduler):
    def name(M=M, X=X, call=da.matmul):
        return call(dsp.from_scipy(M, 7), da.from_array(X, chunks=5)).name

    Y = dense((2, 20, 4))
    assert name() == name()
    assert len({name(), name(M=2 * M), name(X=Y), name(X=Y, call=da.dot)}) == 4


@pytest.mark.parametrize("call", [da.matmul, da.dot, dsp.matmul])
def test_other_products_keep_dasks_graph(call):
    D = da.from_array(M.toarray(), chunks=7)
    S = D.map_blocks(sparse.COO)
    for a, b in [(D, D), (S, S), (D, X), (da.stack([S, S]), D)]:
        with dask.config.set({"distspmm.rewrite": False}):
            stock = (da.matmul if call is dsp.matmul else call)(a, b)
        assert set(call(a, b).dask) == set(stock.dask)
    assert "spmm-multiply" not in steps(da.tensordot(S, D, axes=2))


def test_the_rewrite_can_be_turned_off():
    A = chunked(M, 7, "COO")
    with dask.config.set({"distspmm.rewrite": False}):
        assert "matmul" in steps(A @ X)
        assert_product(dsp.matmul(A, X), M @ X)


def test_importing_diverts_earlier_names_and_leaves_the_config_serializable():
    program = """
from dask.array import matmul, ones
import dask, scipy.sparse, dask_distspmm
dask.config.serialize(dask.config.config)
print(matmul(scipy.sparse.eye_array(3), ones(3)).compute())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "[1. 1. 1.]\n"


def test_inputs_are_never_changed(scheduler):
    S = sp.csr_array(([1.0, 2, 3], [1, 0, 1], [0, 3, 3]), shape=(2, 2))
    A = da.map_blocks(S.copy, chunks=((2,), (2,)), meta=S).persist()
    B = da.from_array(X[:2], chunks=1).persist()
    assert_product(A @ B, S @ X[:2])
    assert A.compute().indices.tolist() == [1, 0, 1]
    np.testing.assert_array_equal(B.compute(), X[:2])
