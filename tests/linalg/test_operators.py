import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd import open_loop
from dask_distspmm.runtime.spmd.attempt import Attempts
from tests.helpers import assert_close, chunked, dense, lazily, matrix
from tests.waiting import until


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("form", [lambda A: A, lazily], ids=["held", "lazy"])
def test_products_and_adjoints(center, dtype, form):
    M = matrix(13, 9, dtype=dtype)
    D = M.toarray() - center * M.toarray().mean(axis=0)
    operator = dsp.aslinearoperator(form(chunked(M, (5, 4))), center)
    X, Y = dense((9, 3), dtype), dense((13, 3), dtype)
    assert_close(operator @ X, D @ X)
    assert_close(operator.H @ Y, D.conj().T @ Y)
    assert_close(operator.T @ Y, D.T @ Y)


def test_svds_matches_scipy(client):
    M = matrix(30, 8)
    operator = dsp.aslinearoperator(dsp.prepare(M), center=True)
    ours, theirs = (
        sla.svds(A, 3, rng=0, return_singular_vectors=False)
        for A in (operator, M.toarray() - M.mean(axis=0))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_lobpcg_matches_scipy():
    M = matrix(40, 40)
    M = sp.csr_array(M + M.T + sp.diags_array(1.3 ** np.arange(40) / 100))
    ours, theirs = (
        sla.lobpcg(A, dense((40, 3)), maxiter=100)[0]
        for A in (dsp.aslinearoperator(chunked(M, (20, -1))), M)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


@pytest.mark.parametrize("direct", [None, False])
def test_products_take_no_task(client, direct):
    def transitions(dask_scheduler):
        return dask_scheduler.transition_counter

    client.direct_to_workers = direct
    M, x = matrix(30, 8), dense((8, 3000))
    operator = dsp.aslinearoperator(dsp.prepare(M))
    assert_close(operator @ x[:, 0], M @ x[:, 0])
    before = client.run_on_scheduler(transitions)
    for _ in range(20):
        assert_close(operator.T @ (operator @ x), M.T @ (M @ x), scale=100)
    assert client.run_on_scheduler(transitions) - before < 20


def test_the_loop_closes_when_idle_or_dropped(client, monkeypatch):
    def mailboxes():
        found = client.run(lambda dask_worker: len(Attempts.of(dask_worker).open))
        return sum(found.values())

    M, x = matrix(9, 9), dense(9)
    operator = dsp.aslinearoperator(dsp.prepare(M))
    with monkeypatch.context() as patch:
        patch.setattr(open_loop, "IDLE_SECONDS", 0.2)
        assert_close(operator @ x, M @ x)
        until(lambda: mailboxes() == 0)
    assert_close(operator @ x, M @ x)
    assert mailboxes() == 2
    del operator
    until(lambda: mailboxes() == 0, 10)


def test_a_used_operator_can_be_pickled():
    M, x = matrix(9, 9), dense(9)
    (operator := dsp.aslinearoperator(M)) @ x
    assert_close(pickle.loads(pickle.dumps(operator)) @ x, M @ x)
