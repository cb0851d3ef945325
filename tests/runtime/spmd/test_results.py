"""What `spmd` returns is the same on any number of workers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd.outlines import _fingerprint
from tests.helpers import assert_close, dense, get, matrix, put, tiled

M = matrix(30, 30)


def everything(A, X):
    Y = A @ X
    sums = A.allreduce(Y.sum(axis=0))
    return Y, A.T @ Y, sums, A.allreduce(X.T @ X) / 2, A.allreduce(len(Y)), np.nan


def assert_everything(M, columns):
    X = dense((M.shape[1], columns))
    *arrays, rows, nan = dsp.spmd(everything, put(dsp.from_scipy(M)), tiled(X))
    expected = (M @ X, M.T @ (M @ X), (M @ X).sum(axis=0), X.T @ X / 2)
    for array, values in zip(arrays, expected, strict=True):
        assert_close(get(array.compute()), values, scale=1000)
    assert rows == M.shape[0]
    assert np.isnan(nan)


def test_rows_are_joined_and_the_rest_comes_once(backend, scheduler):
    assert_everything(matrix(30, 12), 4)


@settings(max_examples=10)
@given(st.sampled_from([3, 10, 20]), st.sampled_from([5, 10, 20]), st.integers(1, 4))
def test_any_shapes_on_more_workers(five_workers, rows, columns, width):
    assert_everything(sp.csr_array(np.ones((rows, columns))), width)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda A, X: A.allreduce(X.sum(axis=0)), [6, 6, 6]),
        (lambda A, X: np.ones(X.shape[1]), [1, 1, 1]),
        (lambda A, X: np.array([0.5, 0.25, 0.125]), [0.5, 0.25, 0.125]),
        (lambda A, X: A @ X[:, 0], [1] * 6),
        (lambda A, X: np.arange(6)[A.rows] % 3, [0, 1, 2] * 2),
    ],
    ids=["sums", "columns", "history", "equal rows", "periodic rows"],
)
def test_an_array_that_is_as_long_as_every_share(client, function, expected):
    A = dsp.prepare(sp.eye_array(6), chunks=3)
    result = dsp.spmd(function, A, tiled(np.ones((6, 3))))
    assert result.compute().tolist() == expected


def test_a_forgotten_allreduce_that_is_as_long_as_every_share(client):
    A = dsp.prepare(sp.eye_array(6), chunks=3)
    with pytest.raises(ValueError, match=r"differs between rank 0 .* A\.allreduce"):
        dsp.spmd(lambda A, X: X.T @ X, A, tiled(dense((6, 3))))


def test_equal_rows_alone_are_no_reason_to_run_again(client, tmp_path):
    def ones(A):
        (tmp_path / str(A.rank)).touch(exist_ok=False)
        return np.ones((A.shape[0], 2))

    assert dsp.spmd(ones, dsp.prepare(sp.eye_array(6), chunks=3)).shape == (6, 2)


@pytest.mark.parametrize(
    "own",
    [
        lambda x: x.sum(),
        lambda x: float(x.sum()),
        lambda x: np.asarray(x.sum()),
        lambda x: x.sum(axis=0),
        lambda x: x[:2],
        lambda x: (x, x.max()),
        lambda x: ("word", (1, x.max())),
        lambda x: sp.csr_array(x),
        lambda x: pd.DataFrame(x),
    ],
)
def test_what_differs_between_ranks_is_refused(client, own):
    with pytest.raises(ValueError, match=r"differs between rank 0 .* A\.allreduce"):
        dsp.spmd(lambda A, X: own(A @ X), M, tiled(dense((30, 3))))


def test_lists_and_dicts_are_the_first_ranks(client):
    assert dsp.spmd(lambda A: ([A.rank], {"rank": A.rank}), M) == ([0], {"rank": 0})


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1", "c16"])
def test_a_fingerprint_tells_signs_orders_and_single_entries(backend, dtype):
    x = dense((3001, 4), dtype)
    last = x.copy()
    last[-1, -1] += 1
    others = [-x, x[::-1], x[:, ::-1], np.roll(x, 1024, 0), last, x.reshape(4, -1)]
    others += [x * np.array(signs, dtype) for signs in ([1, -1, 1, 1], [1, -1, 1, -1])]
    found = {_fingerprint(put(y)) for y in [x, np.asfortranarray(x), *others]}
    assert len(found) == 1 + len(others)
