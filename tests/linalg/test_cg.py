import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import dense, laplacian, matrix

L = laplacian(120) + sp.eye_array(120) / 10
B = dense((120, 3))


def residuals(A, X, B):
    return np.linalg.norm(B - A @ X, axis=0) / np.linalg.norm(B, axis=0)


def test_many_sides_with_a_zero_one_match_scipy(scheduler):
    sides = B * [1e-200, 0, 1e200]
    X = dsp.cg(L, da.from_array(sides, (50, 2)), x0=sides[:, [0, 0, 2]], rtol=1e-12)
    X = X.compute()
    assert not X[:, 1].any()
    for n, unit in (0, 1e-200), (2, 1e200):
        expected = sla.cg(L, B[:, n], rtol=1e-12)[0]
        np.testing.assert_allclose(X[:, n] / unit, expected, atol=1e-9)


def test_a_disconnected_singular_graph_with_isolated_nodes(client):
    A = sp.block_diag([laplacian(40), sp.csr_array((3, 3)), laplacian(50)], "csr")
    b = A @ dense(93)
    x = dsp.cg(A, b, rtol=1e-10, preconditioner=None).compute()
    np.testing.assert_allclose(x, sla.cg(A, b, rtol=1e-10)[0], atol=1e-7)
    assert residuals(A, dsp.cg(A, b, rtol=1e-10).compute(), b) <= 1e-10


def test_a_worker_with_no_rows(client):
    assert dsp.cg(sp.csr_array([[4]]), [[2, 0, 8]]).compute().tolist() == [[0.5, 0, 2]]


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(0, 9), st.sampled_from([1, -1e-9]))
def test_any_definite_matrix(size, seed, factor):
    G, b = matrix(size, size, seed=seed), dense(size, seed=seed)
    A = sp.csr_array(G @ G.T + sp.eye_array(size)) * factor
    assert residuals(A, dsp.cg(A, b, rtol=1e-9).compute(), b) <= 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_other_types(dtype):
    G, b = matrix(30, 30, dtype=dtype), dense((30, 2), dtype)
    A = sp.csr_array(G @ G.conj().T + sp.eye_array(30), dtype=dtype)
    X = dsp.cg(A, b).compute()
    assert X.dtype == dtype
    assert (residuals(A, X, b) <= 1.1e-5).all()


def test_jacobi_and_a_first_guess_save_iterations():
    A, b = sp.diags_array(np.geomspace(1, 1e6, 120)), B[:, 0]
    x = dsp.cg(A, b, maxiter=1).compute()
    np.testing.assert_allclose(x, b / A.diagonal())
    dsp.cg(A, b, x, maxiter=1, preconditioner=None)
    with pytest.warns(RuntimeWarning, match="in 1 iterations, for 1 .* raise maxiter"):
        dsp.cg(A, b, maxiter=1, preconditioner=None)


@pytest.mark.slow
def test_a_singular_system_keeps_its_best_iterate():
    path = sp.diags_array([-1.0, -1], offsets=[-1, 1], shape=(400, 400))
    path = sp.csr_array(path - sp.diags_array(path.sum(axis=1)))
    for b in np.ones(400), dense(400):
        with pytest.raises(ValueError, match="singular with no solution"):
            dsp.cg(path, b)
    for A, bound in (path, 1e-3), (laplacian(400), 2e-6):
        A, b = A.astype("f4"), (b - b.mean()).astype("f4")
        with pytest.warns(RuntimeWarning, match="rounding"):
            assert residuals(A, dsp.cg(A, b, rtol=1e-8).compute(), b) < bound
    b = dense(400) - dense(400).mean()
    assert residuals(A, dsp.cg(A, b, rtol=1e-9).compute(), b) <= 1e-9


@pytest.mark.parametrize("size", [300, 401])
def test_a_huge_step_along_the_null_space_is_not_convergence(size):
    path = sp.diags_array([-1.0, -1], offsets=[-1, 1], shape=(size, size))
    path = sp.csr_array(path - sp.diags_array(path.sum(axis=1)))
    with pytest.raises(ValueError, match="singular with no solution"):
        dsp.cg(path, np.ones(size))


def test_what_cannot_be_solved():
    with pytest.warns(RuntimeWarning, match="rounding in float64"):
        assert (residuals(L, dsp.cg(L, B, rtol=0).compute(), B) < 1e-13).all()
    for message, *arguments in [
        ("indefinite", L - 3 * sp.eye_array(120), B),
        ("singular", laplacian(120), B + 1),
        ("symmetric", sp.triu(L), B),
        ("matrix that holds NaN", L * np.nan, B),
        ("B or x0 holds NaN", L, B * np.inf),
        ("square", L[1:], B),
        ("120 rows", L, B[1:]),
        ("x0 has shape", L, B, B[:, 0]),
    ]:
        with pytest.raises(ValueError, match=message):
            dsp.cg(*arguments)
    with pytest.raises(TypeError, match="must be dense"):
        dsp.cg(L, L)
