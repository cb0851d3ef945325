"""Public matrices through ``da.matmul`` on two worker processes."""

import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, get, tiled

BESIDE_THE_CHECKOUT = Path(__file__).parents[3] / "shared" / "matrices"
FOLDER = Path(os.environ.get("DISTSPMM_MATRICES", BESIDE_THE_CHECKOUT))
FILES = sorted(FOLDER.glob("*.npz"))


@pytest.mark.skipif(
    not FILES, reason="no .npz files: set DISTSPMM_MATRICES to a folder"
)
@pytest.mark.filterwarnings("ignore:Sending large graph")
@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem)
@pytest.mark.slow
def test_real_matrix(client, backend, path):
    M = sp.csr_array(sp.load_npz(path))
    X = np.random.default_rng(0).random((M.shape[1], 7), "f4")
    B = tiled(X, chunks=(M.shape[1] // 3 + 1, -1)).persist()
    exact = M.astype("f8") @ X
    # Each entry against the sum of its own terms' sizes: large rows hide nothing.
    sizes = (abs(M).astype("f8") @ X).clip(np.finfo("f4").tiny)
    A = chunked(M, (M.shape[0] // 4 + 1, -1))
    for operand in (A, dsp.prepare(A)):
        C = get(da.matmul(operand, B).compute())
        assert C.dtype == np.result_type(M.dtype, X.dtype)
        assert_close(C, exact.astype(C.dtype), sizes)
