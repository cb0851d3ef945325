"""Propagate features over a graph on all the GPUs of one machine, joined by UCX."""

import dask.array as da
import numpy as np
import scipy.sparse
from dask_cuda import LocalCUDACluster
from distributed import Client

import dask_distspmm as dsp


def propagate(size: int = 500_000, features: int = 128) -> None:
    M = scipy.sparse.random_array((size, size), density=16 / size, dtype="f4", rng=0)
    X = da.random.default_rng(0).random((size, features), "f4", chunks=(size // 8, -1))

    A = dsp.prepare(dsp.to_gpu(M))
    B = dsp.place(dsp.to_gpu(X), A).persist()
    C = A @ (A @ B)  # CuPy chunks; the rows in between never leave the GPUs

    result = dsp.to_cpu(C[:, :4]).compute()
    np.testing.assert_allclose(result, M @ (M @ X[:, :4].compute()), rtol=1e-4)
    print("The results match SciPy.")


if __name__ == "__main__":
    with (
        LocalCUDACluster(
            protocol="ucx",
            rmm_pool_size=0.7,
            rmm_allocator_external_lib_list=["cupy"],
            device_memory_limit=0.5,
            pre_import="dask_distspmm",
        ) as cluster,
        Client(cluster),
    ):
        propagate()
