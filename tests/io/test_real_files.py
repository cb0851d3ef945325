"""Files as other programs wrote them, from the folder that DISTSPMM_FORMATS names."""

import numpy as np
import pytest

import dask_distspmm as dsp
from tests.io.helpers import shared_cases

FOLDER, CASES = shared_cases("formats")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_shape_and_sum(case):
    path = FOLDER / case["file"]
    if case["shape"] == "refuse":
        with pytest.raises(ValueError, match="holds a vector"):
            dsp.read(path)
        return
    M = dsp.read(path, key="raw/X" if "raw/X" in case["note"] else None).compute()
    assert "{}x{}".format(*M.shape) == case["shape"]
    total = M.data.sum(dtype=M.dtype if M.dtype.kind == "i" else complex)
    np.testing.assert_allclose(total, complex(case["sum"]), rtol=1e-12)


def test_pca_of_real_cells():
    A = dsp.read(FOLDER / "pbmc68k_reduced.h5ad", key="raw/X")
    X = A.compute().toarray().astype("f8")
    expected = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[:10]
    _, s, _ = dsp.svd(A, 10, center=True)
    np.testing.assert_allclose(s, expected, rtol=0, atol=1e-3)
