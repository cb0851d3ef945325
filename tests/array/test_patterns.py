"""Which entries a result stores, against a dense model: values, and a mask of entries."""

import operator

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime.operands import Operand
from tests.helpers import chunked, get, on_device, put

SIZE = 5
rng = np.random.default_rng(0)
ROW, FULL = rng.integers(0, 2, SIZE) * 2.0, rng.integers(0, 2, (SIZE, SIZE)) * 2.0

KEEPING = [
    lambda A: np.maximum(A, 0),
    lambda A: np.minimum(0, A),
    lambda A: np.maximum(A, -ROW),
    lambda A: A.clip(0, 1),
    lambda A: A.clip(0, ROW[:, None]),
    lambda A: np.round(A / 4),
    lambda A: np.floor(abs(A) / 2),
    lambda A: np.sign(A),
    lambda A: np.nan_to_num(A),
    lambda A: A // 2,
    lambda A: A + 0,
    lambda A: A - 0 * ROW,
    lambda A: A * 0,
    lambda A: A * ROW,
    lambda A: A * FULL,
    lambda A: A * A,
    lambda A: A.astype(bool).astype("f4"),
    lambda A: (A.astype(bool) * (ROW > 0)).astype("f4"),
    lambda A: np.where(ROW > 0, A, 0),
    lambda A: np.where(FULL > 0, A, 0),
    lambda A: np.where(FULL > 0, 0, A),
]
CHOOSING = [
    lambda A: np.where(A > 0, A, 0),
    lambda A: np.where(A < 0, 0, A),
    lambda A: np.where(A > 0, A, 2 * A),
    lambda A: np.where(A.T > 0, A, 0),
    lambda A: np.where(da.from_array(FULL > 0, 2), A, 0),
]
MOVING = [
    lambda A: A.T,
    lambda A: A[::-1],
    lambda A: A[:, [3, 0, 0, 4, 1]],
    lambda A: np.concatenate([A[2:], A[:2]]),
    lambda A: np.concatenate([A[:, 1:], A[:, :1]], axis=1),
    lambda A: np.roll(A, 2, 1),
    np.triu,
]
RECUTTING = [
    lambda A: A.rechunk((3, 2)),
    lambda A: A.rechunk(-1),
    lambda A: dsp.asarray(A, kind=sp.csr_matrix),
    dsp.prepare,
]
#: Given the values a and b, and the masks s and t.
PAIRS = [
    (operator.add, lambda a, b, s, t: (s | t) & ~((a == -b) & (a != 0))),
    (np.subtract, lambda a, b, s, t: (s | t) & ~((a == b) & (a != 0))),
    (lambda A, B: A - A, lambda a, b, s, t: s & (a == 0)),
    (np.maximum, lambda a, b, s, t: s | t),
    (np.minimum, lambda a, b, s, t: s | t),
    (lambda A, B: np.where(A > B, A, B), lambda a, b, s, t: s | t),
    (operator.mul, lambda a, b, s, t: s & t),
    (lambda A, B: A * (A != 0), lambda a, b, s, t: a != 0),
    (lambda A, B: A * (B > 0), lambda a, b, s, t: s & (b > 0)),
    (lambda A, B: (A > B) * 1.0, lambda a, b, s, t: a > b),
    (lambda A, B: ((A > 0) & (B > 0)) * 1.0, lambda a, b, s, t: (a > 0) & (b > 0)),
]


def entries(seed):
    """A matrix, a fifth of whose entries are zeros; its values; its mask."""
    rng = np.random.default_rng(seed)
    stored = rng.random((SIZE, SIZE)) < 0.6
    values = rng.integers(-2, 3, stored.shape) * 1.0 * stored
    return (
        sp.csr_array((values[stored], stored.nonzero()), stored.shape),
        values,
        stored,
    )


def assert_stores(A, values, stored):
    M = get(A.compute()).tocoo()
    np.testing.assert_array_equal(M.toarray(), values)
    assert sorted(zip(M.row, M.col, strict=True)) == list(
        zip(*stored.nonzero(), strict=True)
    )


@settings(max_examples=40 if on_device() else 200)
@given(st.data())
def test_chains(backend, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    def drawn():
        M, values, stored = entries(data.draw(st.integers(0, 999)))
        chunks = one_of((2, -1), (2, 3), (-1, 2))
        if one_of(True, False):
            return put(dsp.from_scipy(M, chunks)), values, stored
        form = one_of("csc_array", "coo_matrix")
        return dsp.asarray(chunked(M, chunks, form)), values, stored

    A, a, s = drawn()
    with dask.config.set(scheduler="sync"):
        for _ in range(one_of(1, 2, 3)):
            kind = one_of(KEEPING, CHOOSING, MOVING, RECUTTING, PAIRS, PAIRS)
            step = one_of(*kind)
            if kind is PAIRS:
                (B, b, t), (step, model) = drawn(), step
                A, a, s = step(A, B), step(a, b), model(a, b, s, t)
            elif kind is RECUTTING:
                A = step(A)
            else:
                A, a, s = step(A), np.asarray(step(a)), step(s) if kind is MOVING else s
        assert_stores(A, a, s)


@pytest.mark.parametrize("step", KEEPING)
def test_a_function_of_one_matrix_keeps_its_entries_and_statistics(step):
    M, values, stored = entries(0)
    A = step(dsp.from_scipy(M, 2))
    assert Operand.of(A).known
    assert_stores(A, step(values), stored)


def test_a_quotient_has_the_entries_of_its_numerator(backend):
    A = sp.csr_array(([0.0, 4], [0, 1], [0, 2]), (1, 3))
    A, B = (put(dsp.from_scipy(x)) for x in (A, sp.csr_array([[1.0, 2, 3]])))
    assert_stores(A / B, [[0, 2, 0]], np.array([[True, True, False]]))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "pydata"])
def test_any_format_comes_with_its_zeros(form):
    M, values, stored = entries(1)
    X = sparse.COO.from_scipy_sparse(M) if form == "pydata" else M.asformat(form)
    for convert in (dsp.asarray, dsp.prepare, lambda X: dsp.from_scipy(X, (2, 2))):
        assert_stores(convert(X), values, stored)
    assert_stores(dsp.from_scipy(sp.csr_array(M.shape)) + X, values, stored)


@pytest.mark.parametrize("chunks", [(2, -1), (2, 3)])
def test_edges_outlive_a_relu(backend, chunks):
    M, values, stored = entries(2)
    scores = np.maximum(put(dsp.from_scipy(M, chunks)), 0)
    powers = np.exp(values.clip(0)) * stored
    np.testing.assert_allclose(
        get(dsp.softmax(scores).compute()).toarray(), powers / powers.sum(1)[:, None]
    )
    np.testing.assert_allclose(
        get(dsp.matmul(scores, np.ones(SIZE), reduce="mean").compute()),
        values.clip(0).sum(1) / stored.sum(1),
    )


def test_dense_scores_have_no_edges():
    with pytest.raises(TypeError, match="softmax takes a sparse matrix"):
        dsp.softmax(da.from_array(FULL))
    with pytest.raises(TypeError, match="softmax takes a sparse matrix"):
        dsp.softmax(np.maximum(dsp.from_scipy(entries(0)[0]), FULL)).compute()
