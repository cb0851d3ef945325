"""Sparse times sparse."""

import re

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from dask_distspmm.array import spgemm
from dask_distspmm.runtime.operands import Operand
from tests.array.helpers import assert_same
from tests.helpers import chunked, dense, matrix, put

M = matrix(40, 40, 0.1)
D = M.toarray()


@pytest.mark.parametrize("chunks", [-1, 2, (15, 9)])
def test_products(backend, scheduler, chunks, monkeypatch):
    monkeypatch.setattr(spgemm, "_SMALL_RESULT", 500)
    A = put(dsp.from_scipy(M, chunks))
    groups = sp.csr_array((np.ones(40), (np.arange(40) % 3, np.arange(40))))
    assert_same(A.dot(A), D @ D)
    assert_same(A.T @ A, D.T @ D)
    assert_same(groups @ A, groups @ D)


def test_other_spellings_and_other_peoples_arrays():
    X = chunked(M, (15, 9), "csr_matrix")
    assert_same(C := da.matmul(X, X), D @ D)
    assert C.chunks == X.chunks
    assert_same(C * C, (D @ D) ** 2)
    assert_same(da.tensordot(X, M, (0, 1)), D.T @ D.T)
    assert_same(dsp.matmul(M, chunked(M, 7, "COO")), D @ D)
    with pytest.raises(ValueError, match="40 columns but the right one has 5 rows"):
        X @ M[:5]


def test_a_diagonal_keeps_what_is_known():
    d, A = dense(40), dsp.from_scipy(M, 15)
    scaled = sp.diags_array(d) @ A @ sp.diags(d)
    assert_same(scaled, d[:, None] * D * d)
    assert Operand.of(scaled).known


def received(client):
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    return sum(entry["total"] for log in logs.values() for entry in log)


def test_only_needed_rows_move(client):
    S = sp.diags_array(
        np.ones((41, 20_000)), offsets=range(-20, 21), shape=(20_000,) * 2
    )
    S, A = S.tocsr(), dsp.prepare(S, 10_000)
    groups = sp.csr_array(
        (np.ones(20_000), (np.arange(20_000) // 5000, np.arange(20_000)))
    )
    for ours, scipys in ((A @ A, S @ S), (groups @ A, groups @ S)):
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        wait(ours := ours.persist())
        assert 0 < received(client) < S.data.nbytes / 8
        assert not (ours.compute() != scipys).nnz


def star(size):
    return sp.csr_array(np.ones((size, 1), "f4"))


def test_a_chunk_that_cannot_fit_is_refused_and_the_advice_works():
    A = dsp.from_scipy(star(2000), -1)
    with dask.config.set({"distspmm.memory": "20MB"}):
        with pytest.raises(ValueError, match=r"doesn't fit.*30\.\d+ MiB") as raised:
            (A @ A.T).sum().compute()
        rows = int(re.search(r"rechunk\({0: (\d+)}\)", str(raised.value))[1])
        C = A.rechunk({0: rows}) @ A.T
        assert C.sum().compute() == 2000**2
        with pytest.raises(ValueError, match="has to hold"):
            C.compute()


def test_many_terms_in_few_places_are_not_refused():
    A = dsp.from_scipy(sp.csr_array(np.ones((150, 150))))
    with dask.config.set({"distspmm.memory": "4MB"}):
        assert_same(A @ A, np.full((150, 150), 150.0))


@pytest.mark.slow
def test_no_worker_is_killed():
    settings = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, memory_limit="700MB", **settings) as client:
        workers = set(client.nthreads())
        for size, rows in ((100_000, -1), (20_000, 300)):
            A = dsp.from_scipy(star(size), rows)
            with pytest.raises(ValueError, match="doesn't fit"):
                (A @ star(size).T).compute()
        assert set(client.nthreads()) == workers
