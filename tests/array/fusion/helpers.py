import dask
import numpy as np

import dask_distspmm as dsp
from tests.helpers import dense, get, matrix, put, tiled

M, X = matrix(40, 40, 0.2) / 4, dense((40, 6))


def operands(M=M, X=X, chunks=(15, -1)):
    return dsp.prepare(put(dsp.from_scipy(M, (10, -1)))), tiled(X, chunks[: X.ndim])


def walk(A, start, hops=4):
    """Each step's result, of Dask's arrays or of SciPy's and NumPy's."""
    steps = [start]
    for _ in range(hops):
        steps.append(0.85 * (A @ steps[-1]) + 0.15 * start)
    return steps


def hops(loops):
    return [plan.hops for plan in loops]


def assert_all_close(arrays, expected, **how):
    for found, wanted in zip(dask.compute(*arrays, **how), expected, strict=True):
        found = get(found)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-11)
