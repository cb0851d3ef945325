"""What a prepared matrix keeps on the workers from one loop to the next."""

import gc
import operator
import os
import signal
import time
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, wait

import dask_distspmm as dsp
from dask_distspmm.runtime import local
from dask_distspmm.runtime.spmd.share import context_of
from tests.helpers import assert_close, dense, tiled
from tests.runtime.test_options import hubs
from tests.waiting import task_count, until

M, X = hubs(200, 200), dense((200, 3))


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def nodes(request):
    topology = dsp.Topology(request.param, 2 // request.param)
    with dask.config.set({"distspmm.topology": topology}):
        yield request.param


def marked(A, X):
    """A loop that also counts the matrices, channels and forms that are new to it."""
    Y, context = A.T @ (A @ X), context_of(A)
    things = [context.local, context.comm, *context.comm.channels.values()]
    things += [*context.local.forms.values(), context.comm.window or context.comm]
    new = sum(not hasattr(thing, "used") for thing in things)
    for thing in things:
        thing.used = True
    return Y, A.allreduce(new)


def locals_on_workers(client):
    def look(dask_worker):
        return [key for key in dask_worker.data if "spmm-local" in str(key)]

    return [key for keys in client.run(look).values() for key in keys]


def test_a_second_call_sets_nothing_up(scheduler, nodes):
    A = dsp.prepare(M)
    (_, first), (Y, second) = (dsp.spmd(marked, A, tiled(X)) for _ in range(2))
    assert first >= 4
    assert second == 0 if scheduler == "distributed" else second < first - 2
    assert_close(Y.compute(), M.T @ (M @ X), scale=1000)


def test_a_transpose_and_other_workers_are_set_up_once():
    def count_new(matrix, values):
        Y, new = dsp.spmd(marked, matrix, tiled(X))
        assert_close(Y.compute(), values.T @ (values @ X), scale=1000)
        return new

    with Client(
        n_workers=2, processes=False, dashboard_address="127.0.0.1:0"
    ) as client:
        A = dsp.prepare(M)
        assert [bool(count_new(A.T, M.T)) for _ in range(2)] == [True, False]
        client.cluster.scale(3)
        client.wait_for_workers(3)
        time.sleep(0.3)  # longer than LOCATION_CACHE_SECONDS
        assert [bool(count_new(A, M)) for _ in range(2)] == [True, False]
        del A
        gc.collect()
        until(lambda: not task_count(client))


def test_other_values_get_their_own(client, nodes):
    A, x = dsp.prepare(M), tiled(X)
    delta = sp.csr_array(([7.0], ([3], [150])), M.shape)
    cases = [(A, M), (2 * A, 2 * M), ((3 * A).persist(), 3 * M)]
    for matrix, values in [*cases, (dsp.update(A, delta), M + delta), (A, M)]:
        assert_close(
            dsp.spmd(operator.matmul, matrix, x).compute(), values @ X, scale=100
        )


def test_it_counts_and_goes_with_the_matrix(client, nodes):
    def held(dask_worker):
        weights = dask_worker.data.fast.weights
        return sum(size for key, size in weights.items() if "spmm-local" in str(key))

    def open_files():
        mapped = Path("/proc/self/maps").read_text().count("memfd:distspmm")
        return mapped + len(os.listdir("/proc/self/fd"))

    big = sp.random_array((4000, 4000), density=0.01, rng=0, format="csr")
    size, x = 12 * big.nnz, da.ones(4000)
    dsp.spmd(marked, A := dsp.prepare(big), x)
    until(lambda: sum(client.run(held).values()) > 2 * size)  # for A and for A.T
    nbytes = client.nbytes(summary=True)
    assert nbytes["spmm-local"] > size
    files = client.run(open_files)
    del A
    gc.collect()
    until(lambda: not task_count(client) and not locals_on_workers(client))
    until(lambda: all(n < files[w] for w, n in client.run(open_files).items()))


def test_a_spilled_one_is_made_ready_again(client, nodes):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    A = dsp.prepare(M)
    dsp.spmd(marked, A, tiled(X))
    client.run(spill, workers=[min(client.nthreads())])
    Y, new = dsp.spmd(marked, A, tiled(X))
    assert new > 0
    assert_close(Y.compute(), M.T @ (M @ X), scale=1000)


def test_a_failed_call_leaves_nothing_for_the_next(client, nodes):
    def half_a_hop(A, X):
        return A @ X if A.rank else 1 / 0

    A = dsp.prepare(M)
    dsp.spmd(marked, A, tiled(X))
    with pytest.raises(ZeroDivisionError):
        dsp.spmd(half_a_hop, A, tiled(-X))
    assert_close(dsp.spmd(operator.matmul, A, tiled(X)).compute(), M @ X, scale=100)


@pytest.mark.slow
def test_a_lost_one_is_made_again(nodes):
    settings = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
    ):
        wait(dsp.spmd(operator.matmul, A := dsp.prepare(M), tiled(X)))
        address, process = min(client.run(os.getpid).items())
        os.kill(process, signal.SIGKILL)
        until(lambda: address not in client.nthreads())
        client.wait_for_workers(2)
        for _ in range(2):
            Y, new = dsp.spmd(marked, A, tiled(X))
            assert_close(Y.compute(), M.T @ (M @ X), scale=1000)
        assert new == 0


@pytest.mark.filterwarnings("ignore:Sending large graph")
@pytest.mark.parametrize("width", [1, 16])
def test_a_loop_holds_one_more_copy_of_a(monkeypatch, width):
    """The two workers are in this process, so that their memory can be traced."""
    monkeypatch.setattr(local, "_BATCH_NONZEROS", 1 << 16)
    big = sp.random_array((8000, 8000), density=0.03, rng=0, format="csr")
    with Client(n_workers=2, processes=False, dashboard_address="127.0.0.1:0"):
        A, x = dsp.prepare(big), da.ones((8000, width))
        dsp.spmd(operator.matmul, M, da.ones((200, width)))  # which loads the kernels
        tracemalloc.start()
        try:
            found = dsp.spmd(operator.matmul, A, x)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert_close(found.compute(), big @ np.ones((8000, width)), scale=300)
    assert peak < 1.5 * 12 * big.nnz
