"""A share's own methods, and entries with several heads, on arrays against SciPy."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.runtime.spmd.share import context_of
from tests.helpers import (
    assert_close,
    assert_same_entries,
    dense,
    get,
    matrix,
    on_device,
    reduced,
    sampled,
    softened,
    tiled,
    with_duplicates,
)
from tests.runtime.spmd.test_halos import TOPOLOGIES, configured
from tests.runtime.test_options import hubs


def methods(A, X, Y, M):
    for share, expected in (A, M), (np.float64(3) * -A / 2, -1.5 * M):
        own = share.tocsr()
        assert is_on_device(own) == is_on_device(X)
        assert_same_entries(own, expected[A.rows], 10)
        for array in (own.data, own.indices, own.indptr):
            array.fill(0)
        assert_same_entries(share.tocsr(), expected[A.rows], 10)
    S = dsp.softmax(dsp.sddmm(A, X, Y))
    ends = dsp.map_entries(A, lambda *_: A.at_rows(X)[..., 0] - A.at_columns(Y[..., 0]))
    turned = dsp.map_entries(A.T, lambda v, i, j: v * A.T.at_rows(Y[:, 0, 0]))
    return (
        *(A.sum(axis=1), A.T.sum(-1, keepdims=True), np.sum(2 * A, axis=1)),
        *(A * 2 @ Y, (A.T / 4) @ X, turned @ X),
        *(S @ Y, S.T @ X, dsp.matmul(S, Y, reduce="max"), dsp.sddmm(A.T, Y, X) @ X),
        *(ends @ Y, ends.sum(axis=1), ends.T.sum(axis=1)),
    )


def assert_methods(M, row, **options):
    X, Y = dense((M.shape[0], *row)), dense((M.shape[1], *row), seed=1)

    def of_head(x, y):
        S, (i, j) = softened(sampled(M, x, y)), M.tocoo().coords
        ends = sp.csr_array((x[i, 0] - y[j, 0], M.indices, M.indptr), M.shape)
        products = S @ y, S.T @ x, reduced(S, y, "max"), sampled(M, x, y).T @ x
        return *products, ends @ y, ends.sum(axis=1), ends.sum(axis=0)

    heads = [of_head(X[:, h], Y[:, h]) for h in range(row[0])]
    D = M.toarray()
    wanted = [D.sum(1), D.sum(0)[:, None], 2 * D.sum(1), np.tensordot(2 * D, Y, 1)]
    wanted += [np.tensordot(x.T, X, 1) for x in (D / 4, D * Y[:, 0, 0])]
    wanted += [np.stack(each, 1) for each in zip(*heads, strict=True)]
    A = dsp.prepare(with_duplicates(M), chunks=7)
    found = dsp.spmd(methods, A, tiled(X), tiled(Y), M, **options)
    for actual, expected in zip(dask.compute(*found), wanted, strict=True):
        assert_close(actual, expected, 1000)


def test_on_any_scheduler(backend, scheduler):
    assert_methods(matrix(31, 24, 0.1), (2, 3))


def test_where_the_cover_has_moved_nonzeros(backend, client):
    def moved(A):
        return A.allreduce(context_of(A).local.moved is not None)

    M = hubs(45, 60)
    with configured(client, (1, 1), move="both"):
        assert dsp.spmd(moved, M)
        assert_methods(M, (2, 3))


@settings(max_examples=5)
@given(
    st.sampled_from([hubs(40, 53), matrix(3, 4, 0.5), matrix(9, 2, 0), hubs(30, 30)]),
    st.sampled_from(TOPOLOGIES),
    st.sampled_from(["rows", "sums", "both"]),
    st.sampled_from([(1, 3), (3, 3), (2, 1)]),
    st.sampled_from([0, 40]),
)
def test_any_nodes_and_routes(five_workers, M, sizes, move, row, cost):
    with configured(five_workers, sizes, move=move, order="metis"):
        assert_methods(M, row, row_cost=cost)


def test_rows_travel_once_for_all_heads(client):
    def collectives(A, x):
        comm = context_of(A).comm
        comm.enter = lambda what, enter=comm.enter: seen.append(what) or enter(what)
        seen = []
        dsp.softmax(dsp.sddmm(A, x, x)) @ x
        del comm.enter
        return len(seen)

    assert dsp.spmd(collectives, matrix(9, 9), tiled(dense((9, 4, 3)))) == 2


@pytest.mark.parametrize("dtype", ["?", "i1", "f4", "c16"])
def test_types_are_numpys(backend, client, dtype):
    def function(A, x, y):
        same = dsp.map_entries(A, lambda v, i, j: A.at_columns(y))
        return A.sum(axis=1), A.T.sum(axis=1), A / 2 @ x, same.sum(axis=1)

    D = (M := matrix(12, 9, dtype=dtype)).toarray()
    x, y = dense(9, "f4"), dense(9, dtype, seed=3)
    found = dask.compute(*dsp.spmd(function, M, tiled(x), tiled(y)))
    assert is_on_device(found[0]) == on_device()
    wanted = D.sum(1), D.sum(0), D / 2 @ x, ((D != 0) * y).sum(1)
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(get(actual), expected, 1000)


def heads(A, x):
    return dsp.sddmm(A, x, x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda A, x: A.sum(), ValueError, r"A.allreduce\(A.sum\(axis=1\).sum\(\)\)"),
        (lambda A, x: A.sum(axis=0), ValueError, r"A.T.sum\(axis=1\)"),
        (lambda A, x: A.sum(1, "f4"), TypeError, "no dtype or out"),
        (lambda A, x: A.T.tocsr(), ValueError, "give spmd the transpose"),
        (lambda A, x: A * A, TypeError, "scaled by one number"),
        (lambda A, x: x * A, TypeError, "scaled by one number"),
        (lambda A, x: A.nnz, AttributeError, r"write A.tocsr\(\).nnz"),
        (lambda A, x: A.indptr, AttributeError, r"no indptr: A.tocsr\(\) gives"),
        (lambda A, x: A.rnak, AttributeError, "no attribute 'rnak'"),
        (lambda A, x: A[0], TypeError, "no indexing"),
        (lambda A, x: A + A, TypeError, "add up products"),
        (lambda A, x: (A != 0) * x, TypeError, "no comparisons"),
        (lambda A, x: A**2, TypeError, "map_entries"),
        (lambda A, x: x @ A, TypeError, r"write \(A.T @ X.T\).T"),
        (lambda A, x: np.dot(A, x), TypeError, "write A @ X"),
        (lambda A, x: A.at_rows(x[:2]), ValueError, r"at_rows takes rows 0 to 3"),
        (lambda A, x: A.at_columns([1, 2, 3]), TypeError, "not list"),
        (lambda A, x: dsp.sddmm(A, x, x[:, 0]), ValueError, "heads, features"),
        (lambda A, x: heads(A, x[:, :0]), ValueError, "at least one head"),
        (lambda A, x: heads(sp.eye_array(3), x), ValueError, "call it inside spmd"),
        (lambda A, x: heads(A, x) @ x[..., 0], ValueError, r"\(rows, 2, features\)"),
        (lambda A, x: heads(heads(A, x), x[:, :1]), ValueError, "each of 2 heads"),
        (lambda A, x: heads(A, x).tocsr(), ValueError, "has no heads"),
        (lambda A, x: dsp.map_entries(A, lambda *_: x), ValueError, "for each head"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        dsp.spmd(function, sp.eye_array(3), np.ones((3, 2, 4)))
