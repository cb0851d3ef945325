import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, dense, matrix


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_products_and_adjoints(center, dtype):
    M = matrix(13, 9, dtype=dtype)
    D = M.toarray() - center * M.toarray().mean(axis=0)
    operator = dsp.aslinearoperator(chunked(M, (5, 4)), center)
    X, Y = dense((9, 3), dtype), dense((13, 3), dtype)
    assert_close(operator @ X, D @ X)
    assert_close(operator.H @ Y, D.conj().T @ Y)
    assert_close(operator.T @ Y, D.T @ Y)


def test_svds_matches_scipy(client):
    M = matrix(30, 8)
    operator = dsp.aslinearoperator(dsp.prepare(M), center=True)
    ours, theirs = (
        sla.svds(A, 3, rng=0, return_singular_vectors=False)
        for A in (operator, M.toarray() - M.mean(axis=0))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_lobpcg_matches_scipy():
    M = matrix(40, 40)
    M = sp.csr_array(M + M.T + sp.diags_array(1.3 ** np.arange(40) / 100))
    ours, theirs = (
        sla.lobpcg(A, dense((40, 3)), maxiter=100)[0]
        for A in (dsp.aslinearoperator(chunked(M, (20, -1))), M)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)
