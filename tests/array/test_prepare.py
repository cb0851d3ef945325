import collections

import dask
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


def skewed(rows=1 << 17):
    """Its first 64 rows have half of the nonzeros."""
    counts = np.where(np.arange(rows) < 64, rows // 64, 1)
    indptr = np.concatenate([[0], counts.cumsum()])
    return sp.csr_array((np.ones(indptr[-1]), np.arange(indptr[-1]) % rows, indptr))


def test_no_block_is_so_tall_that_its_result_would_fill_a_worker(client):
    with dask.config.set({"distspmm.memory": "512MiB"}):
        for A in (dsp.from_scipy(skewed()), dsp.prepare(dsp.from_scipy(skewed(), -1))):
            assert A.chunksize[0] <= 8192
    nonzeros = collections.Counter()
    for block in futures_of(A):
        nonzeros[client.who_has(block)[block.key][0]] += block.result().nnz
    assert max(nonzeros.values()) < 0.6 * skewed().nnz
    assert (A.compute() != skewed()).nnz == 0


def test_good_chunks_stay_and_others_get_no_taller(client):
    even = dsp.from_scipy(sp.eye_array(1 << 17), 1 << 14)
    assert dsp.prepare(even).chunks == even.chunks
    heavy = sp.vstack([skewed(), sp.csr_array(np.ones((2, 1 << 17)))])
    A = dsp.prepare(dsp.from_scipy(heavy, 1 << 15))
    assert A.chunksize[0] <= 1 << 15


def test_chunks_as_asked(scheduler):
    assert dsp.prepare(chunked(M, 7), chunks=12).chunks == ((12, 12, 6), (20,))
    assert dsp.prepare(M, -1).chunks == ((30,), (20,))
    assert dsp.prepare(M, "1kB").numblocks[0] > 4
    with pytest.raises(ValueError, match="chunks must be 'auto'"):
        dsp.prepare(M, 0)
