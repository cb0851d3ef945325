"""Small values beside huge entries, flat spectra, and zeros: right, and with no warning."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd.share import Share
from tests.helpers import chunked, dense, get, laplacian, lazily, matrix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def chain(size):
    return sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size)).tocsr()


def pinned(K, rows, penalty):
    """K with a penalty on some rows; and the eigenvalues of the rest, then theirs."""
    A = sp.csr_array(K + sp.diags_array(np.isin(range(K.shape[0]), rows) * penalty))
    free = np.setdiff1d(range(K.shape[0]), rows)
    rest = np.linalg.eigvalsh(K[free][:, free].toarray())
    return A, np.r_[rest, np.sort(A.diagonal()[rows].real)]


GRID = sp.kronsum(chain(16), chain(15), "csr")
EDGE = np.flatnonzero(np.pad(np.zeros((13, 14)), 1, constant_values=1))


@pytest.fixture
def columns(monkeypatch):
    """The dtype of each column that a loop multiplies."""
    seen, times = [], Share.__matmul__

    def counted(A, X):
        seen.extend([X.dtype] * (X.shape[1] if X.ndim == 2 else 1))
        return times(A, X)

    monkeypatch.setattr(Share, "__matmul__", counted)
    return seen


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("rows", [[7, 90], EDGE], ids=["few", "many"])
@pytest.mark.parametrize("scheduler", ["sync", "distributed"], indirect=True)
def test_eigsh_under_penalties(scheduler, rows):
    A, every = pinned(GRID, rows, 1e16)
    values, V = dsp.eigsh(chunked(A, (100, -1)), 5, "BE")
    np.testing.assert_allclose(values, np.r_[every[:2], every[-3:]], rtol=1e-10)
    V = get(V.compute())
    assert (np.linalg.norm(A @ V - V * values, axis=0) < 1e-9 * values).all()


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_eigsh_sees_past_a_huge_value(dtype):
    turn = sp.diags_array(
        np.exp(1j * np.arange(240)) if dtype == "c16" else np.ones(240)
    )
    A, every = pinned(sp.csr_array(turn @ GRID @ turn.conj()), [3], 1e25)
    values, V = dsp.eigsh(A.astype(dtype), 3)
    assert V.dtype == dtype
    np.testing.assert_allclose(values, every[-3:], rtol=1e-6)


@pytest.mark.parametrize("size", [20, 60])
def test_eigsh_warns_of_what_rounding_hides(size):
    A = sp.lil_array(chain(size))
    A[5:7, 5:7] += 1e15 * np.array([[1, -1], [-1, 1]])
    with pytest.warns(RuntimeWarning, match="rounding in float64 leaves"):
        dsp.eigsh(sp.csr_array(A), 3, "SA", maxiter=30)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("tol", [0, 0.02])
def test_the_smallest_magnitudes_inside_the_spectrum(tol):
    A = sp.csr_array(sp.kronsum(chain(14), chain(14)) - 2.9 * sp.eye_array(196))
    every = np.linalg.eigvalsh(A.toarray())
    expected = np.sort(every[abs(every).argsort()[:6]])
    values = dsp.eigsh(chunked(A, -1), 6, "SM", tol=tol)[0]
    np.testing.assert_allclose(values, expected, rtol=tol + 1e-10)


def test_a_value_and_its_negative_are_told_apart():
    B = matrix(70, 70, 0.1)
    A = sp.block_array([[None, B], [B.T, None]], format="csr")
    values, V = dsp.eigsh(A, 3, "SM")
    smallest = np.linalg.svd(B.toarray(), compute_uv=False)[[-1, -1, -2]]
    np.testing.assert_allclose(np.sort(abs(values)), smallest, rtol=1e-9)
    np.testing.assert_allclose(A @ V.compute(), V.compute() * values, atol=1e-9)


@pytest.mark.parametrize("bulk", [np.ones(9000), np.linspace(0.99, 1, 9000)])
def test_one_value_above_a_flat_spectrum(bulk):
    A = sp.diags_array(np.r_[bulk, 1.04]).tocsr()
    np.testing.assert_allclose(dsp.svd(A, 2, tol=0.01)[1], [1.04, 1], rtol=0.01)
    np.testing.assert_allclose(dsp.eigsh(A, 2, tol=0.01)[0], [1, 1.04], rtol=0.01)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k", [1, 3])
def test_a_laplacians_zero_is_no_cause_for_a_warning(dtype, k):
    L = laplacian(150)
    expected = np.linalg.eigvalsh(L.toarray())[:k]
    values = dsp.eigsh(L.astype(dtype), k, "SM")[0]
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("scheduler", "form", "dtype", "center"),
    [
        ("sync", "held", "f4", True),
        ("sync", "lazy", "f4", True),
        ("sync", "held", "c8", False),
        ("distributed", "held", "f4", True),
    ],
    indirect=["scheduler"],
)
@pytest.mark.parametrize("wide", [False, True])
def test_svd_beside_an_unscaled_column(scheduler, form, dtype, center, wide):
    D = np.c_[matrix(120, 40, dtype=dtype).toarray(), 1e8 * (3 + dense(120))]
    D = (D.T if wide else D).astype(dtype)
    A = chunked(sp.csr_array(D), (70, -1))
    result = dsp.svd(lazily(A) if form == "lazy" else A, 4, center)
    U, s, Vt = map(get, dask.compute(*result))
    assert U.dtype == Vt.dtype == dtype
    D = D.astype("c16") - center * D.mean(axis=0, dtype="c16")
    np.testing.assert_allclose(s, np.linalg.svd(D, compute_uv=False)[:4], rtol=1e-4)
    np.testing.assert_allclose(U.conj().T @ U, np.eye(4), atol=1e-4)
    projected = np.linalg.norm(U.conj().T @ D, axis=1)
    np.testing.assert_allclose(projected[0], s[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1e25), ("f8", 1e-200), ("f8", 1e200)]
)
def test_svd_of_entries_whose_squares_are_out_of_range(dtype, unit):
    M = matrix(40, 20)
    expected = np.linalg.svd(M.toarray(), compute_uv=False)[:2] * unit
    np.testing.assert_allclose(dsp.svd((M * unit).astype(dtype), 2)[1], expected, 1e-5)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("form", [lambda A: A, lazily], ids=["held", "lazy"])
@pytest.mark.parametrize("wide", [False, True])
def test_the_vectors_of_zero_values_are_orthonormal(form, wide):
    D = dense((50, 2), "c16") @ dense((2, 30), "c16", seed=1)
    D = D.T if wide else D
    result = dsp.svd(form(chunked(sp.csr_array(D), (3, 20))), 5)
    U, s, Vt = map(get, dask.compute(*result))
    assert np.count_nonzero(s) == 2
    np.testing.assert_allclose(U * s @ Vt, D, atol=1e-11)
    for vectors in U, Vt.T:
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(5), atol=1e-11)


def test_svd_warns_of_what_rounding_hides():
    D = np.c_[matrix(120, 40).toarray(), 1e16 + dense(120)]
    with pytest.warns(RuntimeWarning, match="rounding in float64 keeps svd"):
        dsp.svd(sp.csr_array(D), 3, center=True)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("penalty", [1e12, 1e30])
def test_cg_solves_the_rows_that_a_penalty_hides(scheduler, penalty):
    A, x = pinned(GRID, EDGE, penalty)[0], dense((240, 2))
    X = get(dsp.cg(chunked(A, (100, -1)), A @ x, rtol=1e-9).compute())
    np.testing.assert_allclose(X, x, atol=1e-5)


def test_ordinary_float32_matrices_take_one_run_in_float32(columns):
    M = abs(matrix(400, 400, 0.05, "f4"))
    dsp.svd(M, 4)
    assert len(columns) < 400
    dsp.eigsh(M + M.T, 4)
    assert len(columns) < 600
    assert set(columns) == {np.dtype("f4")}


def test_rounding_in_single_precision_is_not_taken_for_asymmetry():
    S = sp.random_array((120, 120), density=0.1, rng=0, format="csr")
    blocks = [(S + S.T).astype("f4")[part, part] for part in (np.s_[:60], np.s_[60:])]
    A = sp.block_diag([blocks[0] * np.float32(1e7), blocks[1]], "csr")
    with pytest.warns(RuntimeWarning, match="too small beside the matrix's largest"):
        dsp.eigsh(A, 3, "SM")


@pytest.mark.timeout(120)
def test_every_remedy_works_on_ranks_that_share_a_process():
    with Client(n_workers=2, processes=False, dashboard_address=None):
        for rows in ([7, 90], EDGE):
            A, every = pinned(GRID, rows, 1e16)
            np.testing.assert_allclose(dsp.eigsh(A, 2, "SA")[0], every[:2], rtol=1e-8)
            b = np.ones(240)
            np.testing.assert_allclose(A @ dsp.cg(A, b, rtol=1e-8).compute(), b, 1e-4)
        A, every = pinned(GRID, [7], 1e9)
        values = dsp.svd(A.astype("f4"), 3)[1]
        np.testing.assert_allclose(values, every[:-4:-1], rtol=2e-3)
