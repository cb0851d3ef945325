import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from tests.helpers import chunked, dense, get, laplacian, matrix, on_device, tiled
from tests.linalg.test_budget import limited, peak

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def system(size, dtype="f8", seed=1):
    """Nonsymmetric, with a dominant diagonal of both signs."""
    G = matrix(size, size, min(8 / size, 1), dtype, seed)
    signs = np.sign(dense(size, dtype, seed))
    return sp.csr_array(
        G + sp.diags_array(signs * (abs(G).sum(axis=1) + 1)), dtype=dtype
    )


def residuals(A, X, B):
    return np.linalg.norm(B - A @ get(X.compute()), axis=0) / np.linalg.norm(B, axis=0)


M, B = system(120), dense((120, 3))


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(0, 9), st.sampled_from(["jacobi", None]))
def test_any_matrix_is_solved_in_one_full_cycle(size, seed, preconditioner):
    A, sides = sp.csr_array(dense((size, size), seed=seed)), dense((size, 2), seed=10)
    how = {"restart": 99, "maxiter": size, "preconditioner": preconditioner}
    assert (residuals(A, dsp.gmres(A, sides, rtol=1e-9, **how), sides) <= 1e-9).all()


def test_iterates_are_those_of_scipy():
    """On vectors of several of the kernels' stretches."""
    size = 5000
    A = sp.diags_array([-1, 2.5, -1.4], offsets=[-1, 0, 70], shape=(size, size)).tocsr()
    sides = dense((size, 2))
    with pytest.warns(RuntimeWarning, match="in 14 iterations, for 2 .* raise maxiter"):
        X = dsp.gmres(A, sides, restart=7, maxiter=14, preconditioner=None).compute()
    for x, b in zip(X.T, sides.T, strict=True):
        np.testing.assert_allclose(
            x, sla.gmres(A, b, restart=7, maxiter=2)[0], atol=1e-11
        )


def test_sides_of_any_size_rest_in_turn(scheduler, backend):
    units = np.array([1e-200, 0, 1e200, 1])
    sides = np.c_[B, M @ B[:, 0]]
    x0 = np.c_[B * 0, B[:, 0] + 1e-10 * B[:, 1]]
    X = dsp.gmres(chunked(M, 50), tiled(sides * units, 70), x0, rtol=1e-12, restart=5)
    assert is_on_device(X._meta) == on_device()
    X = get(X.compute())
    assert not X[:, 1].any()
    for n in 0, 2, 3:
        np.testing.assert_allclose(
            X[:, n] / units[n], sla.spsolve(M, sides[:, n]), 1e-7
        )


@pytest.mark.parametrize("preconditioner", ["jacobi", None])
@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_a_matrix_whose_squares_are_out_of_range(factor, preconditioner):
    A = (laplacian(120) + sp.eye_array(120, k=1) + sp.eye_array(120)) * factor
    assert (
        residuals(A, dsp.gmres(A, B, preconditioner=preconditioner), B) <= 1e-5
    ).all()


def test_a_worker_with_no_rows(client):
    X = dsp.gmres(sp.csr_array([[4]]), [[2, 0, 8]])
    assert X.compute().tolist() == [[0.5, 0, 2]]


def test_a_renumbered_copy(client):
    pytest.importorskip("pymetis")
    with dask.config.set(
        {"distspmm.topology": dsp.Topology(2, 1), "distspmm.order": "metis"}
    ):
        assert (residuals(M, dsp.gmres(dsp.prepare(M), B, B), B) <= 1e-5).all()
    assert dsp.reports(client)[-1].planned.choices["order"].value == "metis"


@pytest.mark.parametrize(("of_A", "of_B"), [("f4", "f4"), ("c16", "f8")])
def test_other_types(backend, of_A, of_B):
    A, sides = system(40, of_A), dense((40, 2), of_B)
    X = dsp.gmres(chunked(A, 25), sides, maxiter=20)
    assert X.dtype == of_A
    assert (residuals(A, X, sides) <= 1.1e-5).all()


def test_jacobi_and_a_first_guess_save_iterations():
    A, b = (
        sp.diags_array(np.geomspace(1, 1e6, 120) * np.sign(dense(120, "c16"))),
        B[:, 0],
    )
    x = dsp.gmres(A, b, maxiter=1)
    np.testing.assert_allclose(x.compute(), b / A.diagonal())
    dsp.gmres(A, b, x, maxiter=1, preconditioner=None)
    with pytest.warns(RuntimeWarning, match="raise maxiter"):
        dsp.gmres(A, b, maxiter=1, preconditioner=None)


def test_a_long_cycle_keeps_its_basis_orthogonal():
    """Plain classical Gram-Schmidt would not get there in so few iterations."""
    U, V = (np.linalg.qr(dense((80, 80), seed=seed))[0] for seed in (0, 1))
    A, b = sp.csr_array(U * np.geomspace(1, 1e-8, 80) @ U.T + 1e-9 * V), B[:80, 0]
    x = dsp.gmres(A, b, rtol=1e-6, restart=80, maxiter=80, preconditioner=None)
    assert residuals(A, x, b) <= 1e-6


def test_stagnation_names_restart():
    """A cyclic shift has only zeros on its diagonal, and gains only in its last step."""
    A, b = sp.csr_array(np.roll(np.eye(50), 1, axis=0)), np.eye(50)[0]
    with pytest.warns(RuntimeWarning, match="in 20 iterations.* raise restart from 20"):
        assert not dsp.gmres(A, b).compute().any()
    assert residuals(A, dsp.gmres(A, b, restart=50), b) < 1e-14


def test_singular_systems():
    L = laplacian(120)
    assert (residuals(L, dsp.gmres(L, L @ B), L @ B) <= 1e-5).all()
    for A, b in (L, B[:, 0] + 1), (L, np.ones(120)), (L * 0, B[:, 0]):
        with pytest.warns(RuntimeWarning, match="singular.* use dsp.lsqr"):
            x = dsp.gmres(A, b, preconditioner=None)
        least = abs(b.sum()) / 120**0.5 / np.linalg.norm(b) if A is L else 1
        assert residuals(A, x, b) == pytest.approx(least, 1e-3)


def test_rounding_sets_a_limit():
    with pytest.warns(RuntimeWarning, match="rounding in float64"):
        assert (residuals(M, dsp.gmres(M, B, rtol=0), B) < 1e-15).all()


def test_batches_fit_the_memory():
    values = np.linspace(1, 2, 5000)
    A, sides = sp.diags_array(values).tocsr(), da.ones((5000, 1)) * np.arange(16)

    def solve():
        return dsp.gmres(A, sides, rtol=1e-9, preconditioner=None).compute()

    with dask.config.set(scheduler="sync"):
        with limited(9_000_000):
            X, most = peak(solve)
        assert most < 9e6 < peak(solve)[1]
        with limited(3_500_000), pytest.raises(ValueError, match="a lower restart"):
            solve()
    np.testing.assert_allclose(X, np.outer(1 / values, np.arange(16)), 1e-7)


def test_bad_input():
    for message, arguments, keywords in [
        ("matrix that holds NaN", (M * np.inf, B), {}),
        ("B or x0 holds NaN", (M, B * np.inf), {}),
        ("square", (M[1:], B), {}),
        ("120 rows", (M, B[1:]), {}),
        ("x0 has shape", (M, B, B[:, 0]), {}),
        ("restart must be", (M, B), {"restart": 0}),
        ("maxiter at least 1", (M, B), {"maxiter": 0}),
        ("preconditioner must be", (M, B), {"preconditioner": M}),
    ]:
        with pytest.raises(ValueError, match=message):
            dsp.gmres(*arguments, **keywords)
    with pytest.raises(TypeError, match="integer"):
        dsp.gmres(M, B, restart=2.5)
    with pytest.raises(ValueError, match=r"use dsp\.gmres"):
        dsp.cg(M, B)


def penalised(penalty, dtype="f8"):
    A = sp.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(200, 200)).tolil()
    sides = np.ones((200, 2))
    A[0, 0] = sides[0, 0] = penalty
    return sp.csr_array(A, dtype=dtype), sides.astype(dtype)


@pytest.mark.parametrize(("penalty", "dtype"), [(1e8, "f8"), (1e30, "f8"), (1e8, "f4")])
def test_a_huge_row_does_not_hide_the_others(backend, scheduler, penalty, dtype):
    A, sides = penalised(penalty, dtype)
    X = get(dsp.gmres(chunked(A, (70, -1)), sides).compute())
    np.testing.assert_allclose(X, sla.spsolve(A.astype("f8"), sides), 0.02, 1e-6)


def test_a_diagonal_entry_that_is_only_rounding():
    A, sides = penalised(1e-20)
    assert (residuals(A, dsp.gmres(A, sides, restart=50), sides) <= 1e-5).all()


@pytest.mark.parametrize("solver", [dsp.cg, dsp.gmres, dsp.lsqr])
def test_pandas_sides_and_a_maxiter_that_is_no_integer(solver):
    A, side = sp.diags_array([1.0, 2, 4]), pd.Series([1.0, 1, 1], index=[2, 0, 1])
    np.testing.assert_allclose(solver(A, side, x0=side), [1, 0.5, 0.25], 1e-4)
    np.testing.assert_allclose(solver(A, side.to_frame())[:, 0], [1, 0.5, 0.25], 1e-4)
    with pytest.raises(TypeError, match=r"maxiter must be an integer, not 1000\.0"):
        solver(A, side, maxiter=1e3)


@pytest.mark.parametrize("solver", [dsp.gmres, dsp.lsqr])
def test_a_warning_says_that_it_is_the_scaled_residual_that_is_too_high(solver):
    A, sides = penalised(1e10)
    with pytest.warns(RuntimeWarning, match="whose scaled relative residual.*maxiter"):
        solver(A, sides[:, 0], maxiter=3)
