"""`sddmm` and `softmax`, lazily."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime import decision
from tests.helpers import (
    assert_close,
    assert_same_entries,
    chunked,
    dense,
    fitting,
    lazily,
    matrix,
    routes,
    sampled,
    softened,
    steps,
    tiled,
    with_duplicates,
)

M = sp.csr_array(matrix(40, 55, 0.2).toarray() * (np.arange(40) % 7 != 3)[:, None])
X, Y, V = dense((40, 6)), dense((55, 6), seed=1), dense((55, 3), seed=2)
FORMS = {
    "rows": lambda: dsp.from_scipy(with_duplicates(M), 9),
    "prepared": lambda: dsp.prepare(with_duplicates(M)),
    "grid": lambda: chunked(M, (15, 20), "coo_matrix"),
    "transposed": lambda: dsp.from_scipy(M.T, 20).T,
}


@pytest.mark.parametrize("form", FORMS)
def test_attention(backend, scheduler, form):
    A, expected = FORMS[form](), sampled(M, X, Y)
    scores = dsp.sddmm(A, tiled(X, (7, 4)), tiled(Y, (12, 5)))
    weights = dsp.softmax(scores)
    assert scores.chunks == weights.chunks == A.chunks
    found = dask.compute(
        scores, weights, weights @ tiled(V, 20), (scores * scores).sum()
    )
    assert_same_entries(found[0], expected, 100)
    assert_same_entries(found[1], softened(expected), 100)
    assert_close(found[2], softened(expected) @ V, 100)
    assert_close(found[3], (expected.data**2).sum())


@settings(max_examples=15)
@given(
    st.sampled_from([(1, 1), (0, 4), (3, 0), (30, 90), (90, 30)]),
    st.sampled_from([0, 0.03, 0.6]),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([(4, -1), (-1, -1), (11, 13)]),
    st.sampled_from([None, 20_000]),
)
def test_any_shape_in_any_memory(scheduler, shape, density, width, chunks, limit):
    M = matrix(*shape, density)
    X, Y = (dense((length, width), seed=length) for length in shape)
    A = dsp.from_scipy(M, chunks)
    with dask.config.set({"distspmm.memory": fitting(limit, A)}):
        left, right = (lazily(da.from_array(x, (8, -1))) for x in (X, Y))
        scores = dsp.sddmm(A, left, right)
        assert_same_entries(scores.compute(), sampled(M, X, Y), 100)
        assert_same_entries(
            dsp.softmax(scores).compute(), softened(sampled(M, X, Y)), 100
        )


def test_a_stream_from_a_store(backend, scheduler, tmp_path):
    pytest.importorskip("zarr")
    M = sp.random_array((2000, 2000), density=0.004, format="csr", dtype="f4", rng=0)
    X = dense((2000, 32), "f4")
    dsp.to_zarr(dsp.from_scipy(M, 100), tmp_path / "A.zarr")
    with dask.config.set(
        {"distspmm.memory": 800_000, "temporary-directory": str(tmp_path)}
    ):
        rows = lazily(tiled(X, (100, -1)))
        scores = dsp.sddmm(dsp.read(tmp_path / "A.zarr"), rows, rows)
        assert {"spmm-check", "spmm-run"} <= set(steps(scores))
        assert_same_entries(scores.compute(), sampled(M, X, X), 100)


@pytest.mark.parametrize("move", ["auto", "rows"])
def test_new_values_plan_nothing_anew(client, monkeypatch, move):
    A = dsp.prepare(M)
    left, right, B = dask.persist(
        tiled(X, (A.chunks[0], -1)), tiled(Y, 28), tiled(V, 28)
    )
    wait([left, right, B])
    expected = dsp.plan(A, B, move=move)
    weights = [dsp.softmax(dsp.sddmm(A, left, right))]
    monkeypatch.setattr(decision, "select", None)
    weights += [dsp.softmax(dsp.sddmm(2 * A, left, right))]
    for n, S in enumerate(weights, 1):
        assert routes(dsp.plan(S, B, move=move)) == routes(expected)
        C = dsp.matmul(S, B, move=move)
        made = {key[0] for key, task in C.dask.items() if hasattr(task, "func")}
        assert not any(name.startswith("spmm-needs") for name in made)
        assert_close(C.compute(), softened(sampled(n * M, X, Y)) @ V, 100)


def test_routes_that_hold_values_are_not_shared(client):
    A, B = dsp.prepare(M), tiled(V, 28).persist()
    for S, expected in ((A, M), (dsp.softmax(A), softened(M)), (A, M)):
        assert_close(dsp.matmul(S, B, move="sums").compute(), expected @ V, 100)


def test_zeros_stay_and_count_as_scores():
    A, rows = sp.csr_matrix([[1, 1], [0, 1]]), np.array([[1, 0], [0, 1]], "i1")
    scores = dsp.sddmm(A, rows, rows)
    assert (type(scores._meta), scores.dtype) == (sp.csr_matrix, np.int64)
    assert scores.compute().data.tolist() == [1, 0, 1]
    expected = np.array([np.e / (1 + np.e), 1 / (1 + np.e), 1])
    assert_close(dsp.softmax(scores).compute().data, expected)


@pytest.mark.parametrize("chunks", [(-1, -1), (2, 1)])
def test_large_scores(chunks):
    A = sp.csr_array(np.array([[3e38, 3e38, -3e38], [-1e9, 0, -1e9], [0, 0, 0]], "f4"))
    weights = dsp.softmax(dsp.from_scipy(A, chunks)).compute()
    assert_close(weights.data, np.array([0.5, 0.5, 0, 0.5, 0.5], "f4"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((M, Y, Y), ValueError, "X has 55 rows, but the matrix has 40 rows"),
        ((M, X, X), ValueError, "Y has 40 rows, but the matrix has 55 columns"),
        ((M, X, V), ValueError, r"same number of columns.*\(40, 6\).*\(55, 3\)"),
        ((M, X[:, 0], Y[:, 0]), ValueError, "takes two matrices"),
        ((M, X, sp.csr_array(Y)), TypeError, "Y must be dense"),
        ((M, np.ma.array(X), Y), TypeError, "masked"),
        ((X, X, Y), TypeError, "sddmm takes a sparse matrix"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        dsp.sddmm(*arguments)


def test_softmax_refuses_complex_scores():
    with pytest.raises(TypeError, match="softmax needs real numbers"):
        dsp.softmax(M * 1j)
