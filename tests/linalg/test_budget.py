"""Solvers and loops fit the memory that they are given, or refuse before they fill it."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.array import shares
from tests.helpers import assert_close, chunked, dense, lazily, matrix

SIZE = 20_000
VALUES = np.r_[np.linspace(20, 11, 10), np.linspace(2, 1, SIZE - 10)]
D = sp.diags_array(VALUES).tocsr()


def limited(size):
    return dask.config.set({"distspmm.memory": size})


def peak(function):
    """Its result, and the most bytes that it took. A first run compiles the kernels."""
    function()
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call",
    [
        lambda A: dsp.svd(A, 40),
        lambda A: dsp.svd(lazily(A), 40),
        lambda A: dsp.eigsh(A, 40),
        lambda A: dsp.cg(A, da.ones((SIZE, 100))),
        lambda A: dsp.spmd(lambda A, X: X, A, da.ones((SIZE, 100))),
    ],
    ids=["svd", "lazy svd", "eigsh", "cg", "spmd"],
)
@pytest.mark.parametrize("scheduler", ["sync", "distributed"], indirect=True)
def test_vectors_that_dont_fit_are_refused(scheduler, call):
    with (
        limited("8MiB"),
        pytest.raises(ValueError, match=r"of memory .*: (lower|use) "),
    ):
        call(dsp.from_scipy(D))


@pytest.mark.parametrize(
    ("call", "expected", "room"),
    [
        (lambda: dsp.svd(D, 10)[1].compute(), VALUES[:10], 28e6),
        (lambda: dsp.eigsh(D, 10)[0][::-1], VALUES[:10], 10.6e6),
        (lambda: dsp.cg(D, da.ones((SIZE, 16))).compute()[:, -1], 1 / VALUES, 18e6),
    ],
    ids=["svd", "eigsh", "cg"],
)
def test_fewer_vectors_give_the_same_answer(call, expected, room):
    with dask.config.set(scheduler="sync"):
        ample = peak(call)[1]
        with limited(int(room)):
            result, most = peak(call)
    assert most <= room
    assert most < 0.9 * ample
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "form",
    [
        lambda M: lazily(chunked(M, (100, -1))),
        lambda M: lazily(chunked(M, (100, 150))).T,
        lambda M: chunked(M, (100, 150)).persist(),
        lambda M: dsp.from_scipy(M).T,
    ],
    ids=["lazy", "lazy grid", "grid", "transposed"],
)
@pytest.mark.parametrize("scheduler", ["sync", "distributed"], indirect=True)
def test_a_matrix_is_counted_before_it_is_prepared(scheduler, form, monkeypatch):
    A = form(matrix(400, 400, 0.4))
    with limited("4MiB"):
        assert dsp.spmd(lambda A: [A.shape[1]], A) == [400]
    monkeypatch.delattr(shares, "prepared_in")
    with limited("600KiB"), pytest.raises(ValueError, match=r"memory .* use A @ X"):
        dsp.spmd(lambda A: [A.shape[1]], A)


def test_the_fullest_rank_counts(client):
    M = sp.lil_array((64, 40_000))
    M[0] = 1
    A = dsp.prepare(sp.csr_array(M))
    with limited("600KiB"), pytest.raises(ValueError, match="memory"):
        dsp.spmd(lambda A: [A.rank], A)


def test_the_longer_side_is_cut_to_fit():
    M = matrix(SIZE, 30, 0.05)
    with limited("4MiB"):
        U, s, _ = dsp.svd(lazily(chunked(M, -1)), 10)
    assert max(U.chunks[0]) * 10 * 8 < 1e6
    np.testing.assert_allclose(
        s, np.linalg.svd(M.toarray(), compute_uv=False)[:10], 1e-5
    )
    np.testing.assert_allclose(U.T @ U, np.eye(10), atol=1e-9)


def test_an_operator_takes_its_columns_in_batches():
    X = dense((SIZE, 32))
    with limited("6MiB"):
        operator = dsp.aslinearoperator(D, center=True)
    Y, most = peak(lambda: operator @ X)
    assert_close(Y, D @ X - (D @ X).mean(axis=0), scale=100)
    assert most < 2.2 * X.nbytes
    with limited("100KiB"), pytest.raises(ValueError, match="memory"):
        dsp.aslinearoperator(D)
