import sys

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, dense, matrix


def shuffled_grid(side):
    line = sp.diags_array([1.0, 2.0], offsets=[-1, 1], shape=(side, side))
    order = np.random.default_rng(0).permutation(side**2)
    return sp.csr_array(sp.kronsum(line, line))[order][:, order]


def gathered(A):
    return sp.vstack([block.compute() for block in A.to_delayed().ravel()]).toarray()


@given(
    st.integers(0, 60),
    st.sampled_from([0, 0.02, 0.3]),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
@settings(max_examples=40)
def test_the_matrix_is_the_same_in_the_new_order(n, density, sizes):
    M = matrix(n, n, density)
    A2, order = dsp.reorder(
        chunked(M, 17, "coo_array"), dsp.Topology(len(sizes), sizes)
    )
    assert sorted(order) == list(range(n))
    np.testing.assert_array_equal(gathered(A2), M.toarray()[order][:, order])


@pytest.mark.parametrize("told", [True, False])
def test_a_mesh_moves_far_less_and_stays_balanced(told):
    M, topology = shuffled_grid(100), dsp.Topology(2, 2)
    A2, _ = dsp.reorder(M, topology if told else None)
    before, after = (dsp.plan(A, da.empty((10_000, 128)), topology) for A in (M, A2))
    assert 10 * after.bytes_between_nodes < before.bytes_between_nodes
    work = after.density.sum(1)
    assert work.max() < 1.05 * work.mean()


def test_iterating_in_the_new_order_on_a_cluster(client):
    M, X = shuffled_grid(30), dense((900, 3))
    A2, order = dsp.reorder(dsp.from_scipy(M, 100))
    A = dsp.prepare(A2)
    assert A.chunks == A2.chunks
    Y = A @ (A @ da.from_array(X[order], chunks=(A.chunks[0], -1)))
    assert_close(Y.compute()[order.argsort()], M @ (M @ X))


def test_errors(monkeypatch):
    with pytest.raises(ValueError, match=r"square matrix, but this has shape \(3, 4\)"):
        dsp.reorder(matrix(3, 4))
    with pytest.raises(TypeError, match="sparse matrix"):
        dsp.reorder(np.eye(3))
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(ImportError, match="install pymetis"):
        dsp.reorder(matrix(3, 3))
