"""The largest and smallest of each line, against a stable sort of the dense matrix."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dask_distspmm as dsp
from dask_distspmm.kernels import algebra
from tests.array.helpers import assert_same
from tests.helpers import matrix, put

VALUES = st.sampled_from([0, 0, 0, 1, 2, -1, -2, np.inf, np.nan])
LENGTHS = st.integers(1, 7)


def places(D, k, axis):
    """NaN is the largest, and of equal values the first comes first."""
    ranks = np.unique(D, return_inverse=True)[1].reshape(D.shape)
    order = np.argsort(-ranks if k > 0 else ranks, axis, kind="stable")
    return order.take(range(min(abs(k), D.shape[axis])), axis)


def assert_top(A, D, k, axis):
    expected = places(D, k, axis)
    assert_same(A.argtopk(k, axis), expected)
    assert_same(A.topk(k, axis), np.take_along_axis(D, expected, axis))


@settings(max_examples=40)
@given(
    D=arrays("f8", st.tuples(LENGTHS, LENGTHS), elements=VALUES),
    chunks=st.tuples(LENGTHS, LENGTHS),
    k=st.integers(-8, 8).filter(bool),
    axis=st.sampled_from([0, 1]),
)
def test_any_matrix(D, chunks, k, axis):
    with dask.config.set(scheduler="sync"):
        A = dsp.from_scipy(sp.csr_array(D), chunks)
        assert_top(A, D, k, axis)
        for along in (axis, None):
            assert_same(A.argmax(along), D.argmax(along))
            assert_same(
                A.T.argmin(along, keepdims=True), D.T.argmin(along, keepdims=True)
            )


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    density=st.sampled_from([0.01, 0.05, 0.5]),
    k=st.sampled_from([1, 3, -3, 100]),
    axis=st.sampled_from([0, 1]),
    chunks=st.sampled_from([-1, 25, (40, 4)]),
)
def test_any_product(seed, density, k, axis, chunks):
    rng = np.random.default_rng(seed)
    Q, T = (
        rng.integers(-2, 3, (n, 9)) * (rng.random((n, 9)) < density) for n in (30, 70)
    )
    left, right = (dsp.from_scipy(sp.csr_array(x, dtype="f8"), chunks) for x in (Q, T))
    with dask.config.set(scheduler="sync"):
        assert_top(left @ right.T, (Q @ T.T).astype("f8"), k, axis)


@pytest.mark.parametrize("dtype", ["?", "u1"])
def test_types_that_cannot_be_negated(dtype):
    D = (200 * matrix(9, 9, 0.4).toarray().clip(0, 1)).astype(dtype)
    A = dsp.from_scipy(sp.csr_array(D), 4)
    assert_top(A, D, -6, 1)
    assert_top(A @ A, D @ D, 3, 0)


def test_a_product_is_never_made(scheduler, backend, monkeypatch):
    M = sp.csr_array(np.round(9 * matrix(50, 20, 0.3).toarray()), dtype="f8")
    T, D = put(dsp.from_scipy(M, 9)), M.toarray()
    monkeypatch.delattr(algebra, "multiplied")
    assert not any(name.startswith("spgemm") for name in (T @ T.T).topk(4).dask.layers)
    assert_top(T @ T.T, D @ D.T, 4, 1)
    assert_same((T.T @ T).argmin(0), (D.T @ D).argmin(0))
    assert_top((T @ T[:7].T).T.copy(), D[:7] @ D.T, 4, 1)
    assert_top((T @ T[:7].T).tocsr(), D @ D[:7].T, 4, 1)
    assert_top(T, D, 4, 0)


def test_a_product_beside_its_persisted_self():
    D = np.round(9 * matrix(30, 20, 0.3).toarray()).astype("f8")
    A = dsp.from_scipy(sp.csr_array(D), (7, 9))
    P = A @ A.T
    for axis in (0, 1):
        for found in dask.compute(*(x.argtopk(3, axis) for x in (P, P.persist()))):
            np.testing.assert_array_equal(found, places(D @ D.T, 3, axis))


def test_a_key_names_one_value_whatever_is_known_of_the_factors():
    Q, T = (
        dsp.from_scipy(matrix(12, 20, 0.4), 6),
        dsp.from_scipy(matrix(400, 20, 0.4), 4),
    )
    graphs = [dict((Q @ R).argtopk(3).dask) for R in (T.T, T.T.persist())]
    assert len(graphs[0]) != len(graphs[1])
    shared = graphs[0].keys() & graphs[1].keys()
    assert not any(key[0].startswith(("top-part", "top-merge")) for key in shared)


def test_small_chunks_take_no_task_for_each_pair():
    M = sp.diags_array([1.0, 3, 2], offsets=[-1, 0, 1], shape=(400, 400)).tocsr()
    A = dsp.from_scipy(M, 4)
    best = (A @ A.T).argtopk(3)
    assert sum(map(len, best.dask.layers.values())) < 100**2 / 3
    assert_same(best, places((M @ M.T).toarray(), 3, 1))


def test_a_product_that_has_changed_is_not_taken_for_its_factors():
    A = dsp.from_scipy(sp.csr_array(D := np.array([[1.0, 2], [0, 3]])))
    product = A @ A
    np.negative(product, out=product)
    assert_top(product, -D @ D, 1, 1)


def test_absent_entries_multiply_nothing():
    Q, T = sp.csr_array([[np.nan, 0], [0, 1]]), sp.csr_array([[0, 2.0], [3, 0]])
    assert_top(dsp.from_scipy(Q) @ T, (Q @ T).toarray(), 2, 1)


def test_the_width_costs_nothing():
    M = sp.csr_array(([-1.0, 5], [0, 2**40 - 1], [0, 2]), (1, 2**40))
    assert_same(dsp.from_scipy(M).argtopk(3), [[2**40 - 1, 1, 2]])


def test_nan_and_bad_input():
    A = dsp.from_scipy(sp.csr_array([[np.nan, -1, 0], [np.nan, 2, 0]]), 1)
    assert_same(np.nanargmax(A, 1), [2, 1])
    assert_same(np.nanargmin(A), 1)
    with pytest.raises(ValueError, match="All-NaN"):
        np.nanargmax(A, 0).compute()
    with pytest.raises(ValueError, match="k must be"):
        A.topk(0)
    with pytest.raises(ValueError, match="length zero"):
        A[:0].argmax()
    with pytest.raises(TypeError, match="abs"):
        A.astype(complex).argmax(1)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        A[A[:, 1] > 0].argmax(0)
    assert_same(A[A[:, 1] > 0].argmin(1), [0])
