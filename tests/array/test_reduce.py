"""``matmul(A, B, reduce=...)``, on every route that a sum takes."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    fitting,
    lazily,
    matrix,
    reduced,
    routes,
    steps,
    tiled,
    with_duplicates,
)
from tests.runtime.test_options import CHOICES, hubs, imagined

EACH = pytest.mark.parametrize("reduce", ["mean", "max", "min"])
#: Whole numbers, so that terms tie; empty rows; and rows whose terms are all negative.
M = sp.csr_array(np.ceil(hubs(50, 70).toarray()) * (np.arange(50) % 7 != 3)[:, None])
X = np.floor(dense((70, 4))) - [0, 0, 9, 0]


@EACH
@pytest.mark.parametrize("move", ["rows", "sums", "both"])
def test_every_route(backend, reduce, move):
    for A in (dsp.from_scipy(with_duplicates(M), 9), chunked(M, (20, 15))):
        for options in (
            {"stages": 1, "steps": 3},
            {"stages": 2, "granularity": "fine"},
        ):
            how = (dsp.Topology(2, [3, 2]), reduce)
            C = imagined(A, tiled(X, (8, -1)), *how, move=move, **options)
            assert_close(C.compute(scheduler="sync"), reduced(M, X, reduce))


@settings(max_examples=25)
@given(
    st.sampled_from(["mean", "max", "min"]),
    st.sampled_from([(7, -1), (-1, 9), (13, 21), (-1, -1)]),
    st.sampled_from([0, 0.02, 0.5]),
    st.sampled_from(CHOICES["move"]),
    st.sampled_from([None, 12_000]),
    st.booleans(),
)
def test_any_chunks_in_any_memory(
    scheduler, reduce, chunks, density, move, limit, turned
):
    M = matrix(45, 70, density)
    A = dsp.from_scipy(with_duplicates(sp.csr_array(M.T) if turned else M), chunks)
    with dask.config.set({"distspmm.memory": fitting(limit, A)}):
        B = lazily(da.from_array(X, (11, -1)))
        C = dsp.matmul(A.T if turned else A, B, reduce=reduce, move=move)
        assert_product(C, reduced(M, X, reduce), 100)


@EACH
def test_a_prepared_matrix_keeps_its_sums_apart(client, reduce):
    A, B = dsp.prepare(with_duplicates(M)), tiled(X, (35, -1)).persist()
    products = [dsp.matmul(A, B, reduce=how, move="both") for how in ("sum", reduce)]
    for actual, how in zip(dask.compute(*products), ("sum", reduce), strict=True):
        assert_close(actual, reduced(M, X, how))
    assert routes(dsp.plan(A, B, reduce=reduce)) == routes(dsp.plan(A, B))


@EACH
def test_a_transpose_that_is_regrouped(reduce):
    tall, Y = matrix(40, 3000, 0.02), dense((40, 4))
    with dask.config.set({"distspmm.memory": 300_000}):
        C = dsp.matmul(dsp.from_scipy(with_duplicates(tall), 10).T, Y, reduce=reduce)
        assert "spmm-regroup" in steps(C)
        assert_close(C.compute(), reduced(tall.T, Y, reduce), 100)


@EACH
def test_either_side_and_any_dimensions(reduce):
    A, expected = chunked(M, (20, 30), "coo_array"), reduced(M, X, reduce)
    assert_product(dsp.matmul(X.T, A.T, reduce=reduce), expected.T)
    stack = np.stack([X[:, :2], X[:, 2:]])
    both = np.stack([expected[:, :2], expected[:, 2:]])
    assert_product(dsp.matmul(A, stack, reduce=reduce), both)


def test_an_infinite_extreme_is_not_an_empty_row():
    A = chunked(sp.csr_array([[1.0, 0], [0, 0], [0, 1]]), (3, 1))
    C = dsp.matmul(A, np.array([-np.inf, np.nan]), reduce="max")
    assert_product(C, np.array([-np.inf, 0, np.nan]))


def test_a_mean_of_integers_is_a_float_and_does_not_wrap():
    A = sp.csr_array(np.array([[100, 100, 0]], "i1"))
    C = dsp.matmul(A, np.array([100, 101, 5], "i1"), reduce="mean")
    assert_product(C, np.array([10050.0]))


@EACH
def test_values_are_pytorchs(reduce):
    torch = pytest.importorskip("torch")
    expected = torch.sparse.mm(
        torch.tensor(M.toarray()).to_sparse_csr(), torch.tensor(X), reduce
    )
    assert_product(dsp.matmul(M, torch.tensor(X), reduce=reduce), expected.numpy())
    with pytest.raises(TypeError, match="no gradient: call this inside spmd"):
        dsp.matmul(M, torch.tensor(X, requires_grad=True), reduce=reduce)


def test_errors():
    for reduce in ("amax", "MAX", None, ["max"]):
        with pytest.raises(ValueError, match=r"reduce must be one of .*'min'\), not"):
            dsp.matmul(M, X, reduce=reduce)
    with pytest.raises(TypeError, match="needs real numbers, but these are complex"):
        dsp.matmul(M, X * 1j, reduce="max")
    for operands in ((M, M.T), (X.T, X)):
        with pytest.raises(TypeError, match='for reduce="mean", one operand must'):
            dsp.matmul(*operands, reduce="mean")
