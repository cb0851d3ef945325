import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, matrix, unknown_rows

M = matrix(13, 9)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix"])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_sums_and_means_of_sparse_chunks(form, axis):
    """dask/dask#11880: Dask's own fail on SciPy chunks."""
    A = chunked(M, (5, 4), form)
    assert_close(dsp.sum(A, axis).compute(), M.toarray().sum(axis))
    expected = M.toarray().T.mean(axis, keepdims=True)
    assert_close(dsp.mean(A.T, axis, keepdims=True).compute(), expected)


def test_sums_on_workers(client):
    A = da.from_array(sp.csr_matrix(M), (5, -1), asarray=False)
    for axis in (0, 1):
        assert_close(dsp.sum(A, axis).compute(), M.sum(axis))


def test_small_integers_and_bool_do_not_wrap_around():
    small = sp.csr_array(np.full((2, 300), 100, "i1"))
    assert_close(dsp.sum(small, 1).compute(), np.array([30_000, 30_000]))
    assert dsp.sum(small > 0).compute() == 600
    assert dsp.mean(small).dtype == "f8"


def test_building_computes_nothing():
    A = chunked(M, 5).map_blocks(lambda x: 1 / 0, meta=M)
    dsp.scale(A, rows=dsp.sum(A, 1), cols=dsp.mean(A, 0))


def test_bad_arguments():
    with pytest.raises(ValueError, match="axis 2"):
        dsp.sum(M, 2)
    with pytest.raises(TypeError, match="mean takes a sparse matrix, not ndarray"):
        dsp.mean(np.eye(2))
    A = unknown_rows(chunked(M, (5, -1)))
    assert_close(dsp.sum(A, 1).compute(), M.sum(1))
    assert_close(dsp.mean(A, 0).compute(), M.toarray().mean(0))
