"""The solvers take a Dask array of dense chunks too."""

import dask.array as da
import numpy as np
import pytest

import dask_distspmm as dsp

M = np.diag(np.arange(3.0, 9)) + np.eye(6, k=1) + np.eye(6, k=-1)
b = np.arange(6.0)


@pytest.fixture
def A():
    return da.from_array(M, 4)


@pytest.mark.parametrize("solve", [dsp.cg, dsp.gmres, dsp.lsqr])
def test_systems(A, solve):
    x = solve(A, b, rtol=1e-12).compute()
    np.testing.assert_allclose(x, np.linalg.solve(M, b), atol=1e-10)


def test_spectra(A):
    largest = np.linalg.eigvalsh(M)[-2:]
    np.testing.assert_allclose(dsp.eigsh(A, 2)[0], largest)
    np.testing.assert_allclose(dsp.svd(A, 2)[1].compute(), largest[::-1])


def test_operators_sums_and_scaling(A):
    np.testing.assert_allclose(dsp.aslinearoperator(A) @ b, M @ b)
    np.testing.assert_allclose(dsp.sum(A, 0).compute(), M.sum(0))
    np.testing.assert_allclose(dsp.mean(A, 1).compute(), M.mean(1))
    np.testing.assert_allclose(dsp.scale(A, cols=b).compute().toarray(), M * b)
