import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import FORMATS, assert_close, matrix

M = matrix(10, 7)


@pytest.mark.parametrize(
    "make", [*FORMATS.values(), sp.lil_array, sp.dok_array, sp.dia_array, sp.bsr_array]
)
def test_any_format_becomes_csr(make):
    A = dsp.from_scipy(make(M), (4, 3))
    is_matrix = isinstance(make(M), sp.spmatrix)
    assert type(A._meta) is (sp.csr_matrix if is_matrix else sp.csr_array)
    assert_close(A.compute().toarray(), M.toarray())


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ("auto", ((10,), (7,))),
        (("auto", "auto"), ((10,), (7,))),
        ({0: 6}, ((6, 4), (7,))),
        (-1, ((10,), (7,))),
        (4, ((4, 4, 2), (7,))),
        (("auto", 5), ((10,), (5, 2))),
        (((1, 9), (3, 4)), ((1, 9), (3, 4))),
    ],
)
def test_chunks(chunks, expected):
    assert dsp.from_scipy(M, chunks).chunks == expected


def test_a_size_limit_cuts_by_nonzeros():
    skewed = sp.csr_array(np.tri(400))
    A = dsp.from_scipy(skewed, "100kB")
    counts = [block.compute().nnz for block in A.blocks.ravel()]
    assert len(counts) >= 10
    assert max(counts) - min(counts) <= 2 * 400  # to the nearest row


def test_later_changes_to_the_matrix_dont_reach_the_array():
    S = M.copy()
    A = dsp.from_scipy(S)
    S.data[:] = 0
    assert_close(A.compute().toarray(), M.toarray())
