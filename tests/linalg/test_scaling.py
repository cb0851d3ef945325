import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import assert_close, assert_product, chunked, dense, matrix

M, ROWS, COLUMNS = matrix(13, 9), dense(13), dense(9, seed=5)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix"])
def test_rows_and_columns_in_chunks_of_their_own(form):
    A, expected = chunked(M, (5, 4), form), ROWS[:, None] * M.toarray() * COLUMNS
    scaled = dsp.scale(A, da.from_array(ROWS, 3), COLUMNS)
    assert scaled.chunks == A.chunks
    assert_close(scaled.compute().toarray(), expected)
    flipped = dsp.scale(A.T, rows=COLUMNS[:, None], cols=ROWS[None])
    assert_close(flipped.compute().toarray(), expected.T)
    assert_close(A.compute().todense().view(np.ndarray), M.toarray())


def test_numbers_promote_as_in_numpy():
    A = dsp.from_scipy(M.astype("f4"))
    assert dsp.scale(A, 2.0).compute().dtype == "f4"
    assert dsp.scale(A, cols=COLUMNS).compute().dtype == "f8"
    halved = dsp.scale(M > 0, cols=da.asarray(0.5))
    assert_close(halved.compute().toarray(), (M > 0).toarray() / 2)


def test_the_infinite_factor_of_an_empty_row_is_harmless():
    A = sp.csr_array([[0.0, 0], [1, 3]])
    scaled = dsp.scale(A, rows=[np.inf, 0.25]).compute()
    assert scaled.toarray().tolist() == [[0, 0], [0.25, 0.75]]


def test_the_pattern_stays_known_so_unused_tiles_are_not_made(scheduler):
    left = sp.hstack([M, sp.csr_array((13, 9))], "csr")
    B = dense((9, 3))
    unusable = da.zeros((9, 3)).map_blocks(lambda x: 1 / 0, meta=B)
    scaled = dsp.scale(dsp.from_scipy(left, 5), rows=ROWS)
    assert_product(scaled @ da.concatenate([B, unusable]), ROWS[:, None] * (M @ B))


def test_factors_that_do_not_fit():
    with pytest.raises(ValueError, match=r"cols= has shape \(13,\), .* has 9 columns"):
        dsp.scale(M, cols=ROWS)
    with pytest.raises(TypeError, match="masked"):
        dsp.scale(M, np.ma.masked_less(ROWS, 0))
    with pytest.raises(TypeError, match="must hold numbers"):
        dsp.scale(M, "2")
