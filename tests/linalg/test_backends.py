"""Each function once on the backend's chunks, whose results must stay there."""

import dask
import numpy as np
import pytest

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from tests.helpers import assert_close, chunked, dense, get, matrix, on_device, tiled

pytestmark = pytest.mark.usefixtures("backend")
M = matrix(40, 16)
D = M.toarray()


def computed(*arrays):
    results = dask.compute(*arrays)
    for x in (*results, *(array._meta for array in arrays)):
        assert is_on_device(x) == on_device()
    return [get(result) for result in results]


def test_sums_scaling_and_einsum():
    A, rows, columns = chunked(M, (25, 9)), dense(40), dense(16)
    sums, means, counts, scaled, flipped, product = computed(
        dsp.sum(A, 1),
        dsp.mean(A.T, 1, keepdims=True),
        dsp.sum(chunked(M > 0, 25), 0),
        dsp.scale(A, tiled(rows, 7), columns),
        dsp.scale(A.T, 2),
        np.einsum("j,ij", tiled(columns, 5), A),
    )
    assert_close(sums, D.sum(1))
    assert_close(means, D.T.mean(1, keepdims=True))
    assert_close(counts, (D > 0).sum(0))
    assert_close(scaled.toarray(), rows[:, None] * D * columns)
    assert_close(flipped.toarray(), 2 * D.T)
    assert_close(product, D @ columns)


@pytest.mark.parametrize("wide", [False, True])
def test_svd_and_operator(wide):
    A, X = dsp.prepare(chunked(M.T if wide else M, 25)), D.T if wide else D
    X = X - X.mean(axis=0)
    U, s, Vt = computed(*dsp.svd(A, 3, center=True))
    left, values, right = np.linalg.svd(X)
    assert_close(U * s @ Vt, left[:, :3] * values[:3] @ right[:3], scale=100)
    Y = dense((len(X), 3))
    assert_close(dsp.aslinearoperator(A, center=True).H @ Y, X.T @ Y)


def test_solvers(scheduler):
    S, B = M.T @ M, dense((16, 2))
    A = chunked(S, (9, -1))
    values, vectors = dsp.eigsh(A, 2)
    X, V = computed(dsp.cg(A, B, x0=B, rtol=1e-12), vectors)
    assert_close(X, np.linalg.solve(S.toarray(), B), scale=1000)
    assert_close(S @ V, V * np.linalg.eigvalsh(S.toarray())[-2:], scale=1000)
    assert_close(S @ V, V * values, scale=1000)


def test_storing(tmp_path):
    dsp.to_zarr(chunked(M, (25, 9), "csc_matrix").T, tmp_path / "A.zarr")
    assert_close(dsp.read(tmp_path / "A.zarr").compute().toarray(), D.T)
