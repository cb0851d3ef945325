import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import futures_of

import dask_distspmm as dsp
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    get,
    matrix,
    placed,
    put,
    steps,
    tiled,
    unknown_rows,
)

M = matrix(30, 20)
SOURCES = {
    "in-memory": lambda: put(M),
    "grid": lambda: chunked(M, (7, 6), "coo_matrix"),
    "columns": lambda: chunked(M, (-1, 6), "GCXS"),
    "empty-chunks": lambda: chunked(M, ((0, 11, 0, 19, 0), (20,))),
    "transposed": lambda: chunked(M.T, 7).T,
    "from_array": lambda: da.from_array(put(sp.coo_matrix(M)), chunks=7),
    "unknown-rows": lambda: unknown_rows(chunked(M, (7, -1))),
    "prepared": lambda: dsp.prepare(put(M)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_same_matrix(scheduler, backend, source):
    A = dsp.prepare(SOURCES[source]())
    assert (A.shape, A.numblocks[1]) == (M.shape, 1)
    assert_close(get(A.compute()).toarray(), M.toarray())
    X, Y = dense((20, 3)), dense((30, 3))
    assert_product(A @ tiled(X, chunks=(6, 2)), M @ X)
    assert_product(A.T @ put(Y), M.T @ Y)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 4), (5, 4)])
def test_matrices_with_nothing_to_balance(scheduler, backend, shape):
    A = dsp.prepare(put(sp.csr_array(shape)))
    assert_product(A @ np.ones((shape[1], 2)), np.zeros((shape[0], 2)))


def test_balanced_by_nonzeros_across_workers(client):
    A = dsp.prepare(
        placed(client, chunked(sp.csr_array(np.tri(200)), (50, -1)), [0] * 4)
    )
    blocks = sorted(futures_of(A), key=lambda future: future.key)
    assert all(block.done() for block in blocks)
    homes = client.who_has(blocks)
    assert [list(homes[b.key]) for b in blocks] == [
        [w] for w in sorted(client.nthreads())
    ]
    assert A.chunks[0] == (141, 59)  # 10,011 and 10,089 nonzeros


def test_products_repeat_none_of_the_work(client, backend):
    A = dsp.prepare(put(M))
    B = placed(client, da.from_array(dense((20, 3)), chunks=(10, -1)), [0, 1])
    C = dsp.matmul(A, B, granularity="fine", move="rows")
    assert "spmm-check" not in steps(C)
    needs = [task for key, task in C.dask.items() if key[0].startswith("spmm-needs")]
    assert [future.status for future in needs] == ["finished"] * 2
