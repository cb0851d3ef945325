import numpy as np
import scipy.sparse as sp

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import is_sparse
from tests.helpers import get, on_device


def values(array):
    """Computed and dense, having checked that the array's meta and chunks are true."""
    result = array.compute()
    assert is_sparse(result) == is_sparse(array._meta)
    if is_sparse(result):
        # cupyx stacks CSC into another format.
        assert type(result) is type(array._meta) or (
            on_device() and array._meta.format == "csc"
        )
        assert is_on_device(result) == on_device()
    result = get(result)
    result = result.toarray() if sp.issparse(result) else np.asarray(result)
    assert result.dtype == array.dtype
    assert all(m == n or m != m for m, n in zip(array.shape, result.shape, strict=True))
    return result


def assert_same(array, expected, rtol=None):
    actual, expected = values(array), np.asarray(expected)
    assert actual.shape == expected.shape
    assert actual.dtype == (expected.dtype if expected.dtype != "f2" else "f4")
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = rtol or 100 * np.finfo(expected.dtype).eps
    size = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol, rtol * size)
