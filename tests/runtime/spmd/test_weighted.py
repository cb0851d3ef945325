"""Reductions and attention inside `spmd`, on arrays."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import (
    assert_close,
    dense,
    matrix,
    reduced,
    sampled,
    softened,
    tiled,
    with_duplicates,
)


def everything(A, X, Y):
    S = dsp.softmax(dsp.sddmm(A, X, Y))
    placed = dsp.map_entries(A.T, lambda values, i, j: values + i - 2 * j)
    extremes = (dsp.matmul(A, Y, reduce=how) for how in ("mean", "max", "min"))
    return S @ Y, S.T @ X[:, 0], dsp.sddmm(A.T, Y, X) @ X, placed @ X, *extremes


def assert_everything(M):
    X, Y = dense((M.shape[0], 4)), dense((M.shape[1], 4), seed=1)
    given = (dsp.from_scipy(with_duplicates(M), 7), tiled(X), tiled(Y))
    S, placed = softened(sampled(M, X, Y)), M.T.tocoo(copy=True)
    placed.data += placed.row - 2 * placed.col
    extremes = (reduced(M, Y, how) for how in ("mean", "max", "min"))
    wanted = S @ Y, S.T @ X[:, 0], sampled(M, X, Y).T @ X, placed @ X, *extremes
    found = dask.compute(*dsp.spmd(everything, *given))
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual, expected, 1000)


def test_arrays_on_any_scheduler(backend, scheduler):
    assert_everything(matrix(31, 24, 0.1))


@pytest.mark.parametrize("sizes", [(5,), (2, 3), (1, 1, 1, 1, 1)], ids=str)
def test_any_nodes(five_workers, sizes):
    workers = iter(five_workers.nthreads())
    nodes = [[next(workers) for _ in range(size)] for size in sizes]
    with dask.config.set({"distspmm.topology": nodes}):
        for M in (matrix(40, 40, 0.1), matrix(3, 4, 0.5), matrix(9, 2, 0)):
            assert_everything(M)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda A, x: dsp.softmax(A.T), ValueError, "give spmd the transpose"),
        (lambda A, x: dsp.matmul(A.T, x, reduce="max"), ValueError, "needs whole rows"),
        (
            lambda A, x: dsp.matmul(A, x, reduce="prod"),
            ValueError,
            "reduce must be one",
        ),
        (lambda A, x: dsp.matmul(A, x, move="rows"), TypeError, "but not .'move'"),
        (
            lambda A, x: dsp.sddmm(A, x[:2], x),
            ValueError,
            r"X takes rows 0 to 3.*A\.rows",
        ),
        (lambda A, x: dsp.sddmm(A, x, x[:, :1]), ValueError, "same number of columns"),
        (
            lambda A, x: dsp.map_entries(A, lambda *_: x[:2]),
            ValueError,
            "one value for each",
        ),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        dsp.spmd(function, sp.eye_array(3), np.ones((3, 2)))
