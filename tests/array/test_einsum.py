"""`da.einsum`, and xarray's products, which go through it."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
from dask.array import einsum

import dask_distspmm as dsp
from tests.helpers import assert_product, chunked, dense, matrix, steps

M = matrix(6, 8)


@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [
        ("ij,jk->ik", (8, 3)),
        ("ij,jk", (8, 3)),
        ("ji,kj", (3, 6)),
        ("ij,kj->ki", (3, 8)),
        ("ij,j->i", (8,)),
        ("ij,...j->...i", (3, 1, 8)),
        ("ij, ajb -> bia", (1, 8, 3)),
    ],
)
def test_plain_products_in_either_order(subscripts, shape):
    A, B = chunked(M, (4, 5)), dense(shape)
    expected = np.einsum(subscripts, M.toarray(), B)
    assert_product(einsum(subscripts, A, da.from_array(B, 3)), expected)
    inputs, arrow, output = subscripts.partition("->")
    swapped = ",".join(inputs.split(",")[::-1]) + arrow + output
    assert_product(np.einsum(swapped, B, A, optimize=True), expected)


def test_lists_of_axes_a_matrix_in_memory_and_dtype():
    B = dense((8, 3), "f4")
    assert_product(da.einsum(M, [0, 1], da.asarray(B), [1, 2], [2, 0]), (M @ B).T)
    single = M.astype("f4")
    wide = da.einsum("ij,jk", dsp.from_scipy(single), B, dtype="f8")
    assert_product(wide, single @ B.astype("f8"))
    with pytest.raises(TypeError, match="can't cast float64 to float32"):
        da.einsum("ij,jk", M, B, dtype="f4")
    with pytest.raises(ValueError, match="don't fit"):
        da.einsum("ij,kj", M, B)


@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [("ij,ij->i", (6, 8)), ("ij,jk->i", (8, 3)), ("ij,j->ij", (8,)), ("ij,jj", (8, 8))],
)
def test_other_sums_keep_dasks_graph(subscripts, shape):
    A, B = chunked(M, -1, "COO"), da.ones(shape)
    with dask.config.set({"distspmm.rewrite": False}):
        stock = da.einsum(subscripts, A, B)
        assert "spmm-multiply" not in steps(da.einsum("ij,j", A, da.ones(8)))
    assert da.einsum(subscripts, A, B).name == stock.name


def test_dense_operands_are_untouched():
    B = dense((8, 3))
    result = da.einsum("ij,ik", da.asarray(B), B, dtype="f8", split_every=2)
    assert not any(step.startswith("spmm") for step in steps(result))
    np.testing.assert_allclose(result, B.T @ B)


@pytest.mark.parametrize("form", ["csr_array", "COO"])
def test_xarray_gives_a_dense_result(form, scheduler):
    """xarray-contrib/xarray-regrid#74: the result was sparse, and slow to come."""
    values = dense((3, 8, 1))
    field = xr.DataArray(values, dims=("time", "cell", "level")).chunk(cell=3)
    W = xr.DataArray(chunked(M, (4, -1), form), dims=("target", "cell"))
    expected = np.einsum("tcl,oc->tlo", values, M.toarray())
    for result in (xr.dot(field, W), field @ W, W @ field, W.dot(field.compute())):
        assert_product(result.transpose("time", "level", "target").data, expected)


def test_regridding_is_lazy_and_its_tasks_follow_the_blocks_with_entries():
    """pangeo-data/xESMF#127 and #222: a task for every pair of chunks in space."""

    def tasks(blocks):
        W = sp.block_diag([M] * blocks, "csr")
        values = dense((6, 8 * blocks))
        field = da.from_array(values, (3, 8))
        with dask.config.set(scheduler=lambda *args, **kwargs: 1 / 0):
            result = field @ dsp.from_scipy(W, 6).T
        assert result.chunks == ((3, 3), (6,) * blocks)
        assert_product(result, values @ W.T)
        graph = dask.optimize(result)[0].dask
        return len(graph) + sum(map(len, graph.get_all_dependencies().values()))

    assert tasks(32) <= 4.2 * tasks(8)
