import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import laplacian, matrix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
G = matrix(150, 150, 0.05)
S = sp.csr_array(G + G.T)


def assert_pairs(A, result, expected, tolerance=1e-12):
    values, V = result[0], result[1].compute()
    bound = tolerance * max(abs(A).sum(axis=1).max(), 1e-300)
    np.testing.assert_allclose(values, np.sort(expected), atol=bound, rtol=0)
    np.testing.assert_allclose(A @ V, V * values, atol=bound, rtol=0)
    np.testing.assert_allclose(V.conj().T @ V, np.eye(len(values)), atol=tolerance)


@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
def test_which_means_what_it_does_in_scipy(which):
    expected = sla.eigsh(S, 5, which=which, rng=0, ncv=60)[0]
    assert_pairs(S, dsp.eigsh(S, 5, which), expected)


def test_a_disconnected_graph_has_a_zero_for_each_component(client):
    L = sp.block_diag([laplacian(20 + n) for n in range(10)], "csr")
    expected = np.linalg.eigvalsh(L.toarray())[:12]
    assert (abs(expected) < 1e-12).sum() == 10
    assert_pairs(L, dsp.eigsh(L, 12, "SA"), expected)


@pytest.mark.parametrize("which", ["LM", "SA"])
def test_close_values_converge_to_rounding(which):
    path = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(20, 20))
    for A in sp.kronsum(path, path), sp.diags_array(np.cos(np.arange(300) / 96)):
        A = sp.csr_array(A + 2 * sp.eye_array(A.shape[0]))
        values = np.linalg.eigvalsh(A.toarray())
        expected = values[-4:] if which == "LM" else values[:4]
        assert_pairs(A, dsp.eigsh(A, 4, which, maxiter=150), expected)


def test_a_hub_has_its_rows_moved(client):
    A = sp.lil_array((400, 400))
    A[:20, :20] = 1
    A = sp.csr_array(A + sp.diags_array(np.arange(400) / 40))
    prepared = dsp.prepare(A)
    result = dsp.eigsh(prepared, 3)
    assert result[1].chunks[0][0] > 3 * prepared.chunks[0][0]
    assert_pairs(A, result, np.linalg.eigvalsh(A.toarray())[-3:])


def test_a_worker_with_no_rows(client):
    assert_pairs(A := sp.csr_array([[4]]), dsp.eigsh(A, 1), [4])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 30)), min_size=1, max_size=9),
    st.integers(1, 12),
    st.sampled_from([1, 1e-100, 1e100]),
    st.booleans(),
)
def test_repeated_eigenvalues(repeats, k, factor, turned):
    values = np.repeat(*np.transpose(repeats)) * factor
    axes = np.eye(len(values))
    if turned:
        axes = np.linalg.qr(np.random.default_rng(0).normal(size=axes.shape))[0]
    A, k = sp.csr_array(axes * values @ axes.T, dtype="f8"), min(k, len(values))
    assert_pairs(A, dsp.eigsh(A, k, "LA"), np.sort(values)[-k:])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("c16", 1e-12)])
def test_other_types(dtype, tolerance):
    A = matrix(100, 100, dtype=dtype)
    A = sp.csr_array(A + A.conj().T)
    result = dsp.eigsh(A, 2, "LA")
    assert (result[0].dtype, result[1].dtype) == (A.real.dtype, A.dtype)
    assert_pairs(A, result, np.linalg.eigvalsh(A.toarray())[-2:], tolerance)


def test_tol_bounds_the_residuals():
    values, V = dsp.eigsh(S, 4, tol=1e-2)
    errors = np.linalg.norm(S @ V.compute() - V.compute() * values, axis=0)
    assert 1e-9 < (errors / abs(values)).max() <= 1e-2
    again = dsp.eigsh(S, 4, tol=1e-2, return_eigenvectors=False)
    np.testing.assert_array_equal(again, values)


def test_what_cannot_be_answered():
    with pytest.warns(RuntimeWarning, match="not converged .* in 1 restarts"):
        dsp.eigsh(S, maxiter=1)
    with pytest.warns(RuntimeWarning, match="isn't quite symmetric"):
        dsp.eigsh(S + 1e-2 * G + sp.diags_array([1e6] + [0.0] * 149), 2, "SA")
    for message, *arguments in [
        ("symmetric", G),
        ("NaN", S * np.nan),
        ("square", S[1:]),
        ("k must be from 1 to 150", S, 151),
        ("which must be", S, 2, "LR"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsp.eigsh(*arguments)
