import dask
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import chunked, lazily, matrix

M = abs(matrix(300, 150))


def assert_svd(result, M, center, rtol=1e-5):
    U, s, Vt = dask.compute(*result)
    assert (U.dtype, Vt.dtype, s.dtype) == (M.dtype, M.dtype, M.real.dtype)
    D = M.toarray().astype(np.result_type(M.dtype, "f8"))
    D, k = D - center * D.mean(axis=0), len(s)
    np.testing.assert_allclose(s, np.linalg.svd(D, compute_uv=False)[:k], rtol)
    for vectors in (U, Vt.T):
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(k), atol=rtol)
    for residual in (D @ Vt.conj().T - U * s, D.conj().T @ U - Vt.conj().T * s):
        assert (np.linalg.norm(residual, axis=0) <= (1e-3 + rtol) * s).all()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("form", "chunks"), [("csr_matrix", (100, -1)), ("csc_matrix", (-1, 100))]
)
@pytest.mark.parametrize("matrix", [M, M.T], ids=["tall", "wide"])
def test_scipy_chunks(matrix, form, chunks, center):
    """dask/dask#5202 and scverse/scanpy#3644. The spectrum is flat, so it restarts."""
    assert_svd(dsp.svd(chunked(matrix, chunks, form), 3, center), matrix, center)


@pytest.mark.parametrize("matrix", [M, M.T], ids=["tall", "wide"])
def test_a_lazy_matrix_and_one_on_workers_give_the_same(client, matrix):
    A, rng = chunked(matrix, (100, -1)), np.random.default_rng(0)
    results = [dsp.svd(x, 3, True, seed=rng, tol=0.1) for x in (A, A)]
    results.append(dsp.svd(lazily(A), 3, True, tol=0.1))
    first, next_draw, lazy = dask.compute(*results)
    for ours, theirs in zip(first, lazy, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)
    assert abs(first[1] - next_draw[1]).max() > 1e-9


def test_on_workers_with_the_same_bits_for_a_seed(client):
    A = dsp.prepare(dsp.from_scipy(M[:, :40], 100))
    first, again = (dsp.svd(A, 3, center=True, seed=7) for _ in range(2))
    assert_svd(first, M[:, :40], True)
    np.testing.assert_array_equal(first[0], again[0])


@pytest.mark.parametrize("shape", [(16_500, 24), (24, 16_500)], ids=["tall", "wide"])
def test_a_transpose_of_long_rows_is_kept_in_slabs(shape):
    D = abs(matrix(*shape, density=0.3))
    A = dsp.from_scipy(D, chunks=(8300, 20 if shape[0] > 24 else 9000))
    assert_svd(dsp.svd(A, 3, center=True), D, True)


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
def test_complex(shape):
    C = matrix(*shape, density=0.8, dtype="c16")
    assert_svd(dsp.svd(C, 3), C, False)


def test_float32_under_large_means():
    shifted = sp.csr_array(M[:, :48].toarray() + 100, dtype="f4")
    assert_svd(dsp.svd(shifted, 3, center=True), shifted, True, 1e-3)


def test_small_values_keep_the_digits_that_squaring_would_lose():
    rng, values = np.random.default_rng(0), np.geomspace(1, 5e-5, 6)
    left, right = (np.linalg.qr(rng.normal(size=(n, 6)))[0] for n in (60, 6))
    A = sp.csr_array(left * values @ right)
    np.testing.assert_allclose(dsp.svd(A, 6)[1], values, rtol=1e-10)


def test_values_past_the_rank_are_zero():
    for A, largest in (
        (sp.csr_array(np.ones((64, 64))), 64),
        (sp.csr_array((9, 3)), 0),
    ):
        U, s, Vt = dask.compute(*dsp.svd(A, 3))
        np.testing.assert_allclose(s, [largest, 0, 0], atol=1e-12)
        np.testing.assert_allclose(U * s @ Vt, A.toarray(), atol=1e-5)


def test_what_cannot_be_answered():
    with pytest.raises(ValueError, match="k must be from 1 to 150"):
        dsp.svd(M, 151)
    with pytest.raises(ValueError, match="NaN"):
        dsp.svd(M * np.nan, 3)
    with pytest.warns(RuntimeWarning, match="not converged"):
        dsp.svd(M, 3, max_passes=1)


def test_a_worker_with_no_rows(client):
    A = sp.csr_array([[3.0, 0, 4]])
    assert_svd(dsp.svd(A, 1), A, False)
