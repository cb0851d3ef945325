"""Other people's clients, workers and arrays behave as if the package weren't there."""

import contextlib
import operator
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from dask.core import flatten
from dask.optimization import cull
from distributed import Client, Event, futures_of, get_client, wait

import dask_distspmm as dsp
from dask_distspmm.runtime.cluster import admission
from tests.helpers import (
    assert_close,
    assert_same_entries,
    dense,
    laplacian,
    lazily,
    matrix,
)
from tests.waiting import until

M, X = matrix(40, 40), dense((40, 3))
SQUARE = laplacian(40) + sp.eye_array(40)
QUIET = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
PRODUCT = """
def product():
    import numpy, scipy.sparse, dask_distspmm as dsp
    A = dsp.from_scipy(scipy.sparse.eye_array(6), chunks=3)
    assert (A @ numpy.arange(6.0)).compute().tolist() == list(range(6))
"""
CLIENT = """
    from distributed import Client
    client = Client(n_workers=1, threads_per_worker=1, dashboard_address=None, **{})
"""


def run(folder, program):
    """In a new process, which has yet to import the package."""
    script = folder / "program.py"
    script.write_text(f"{PRODUCT}\nif __name__ == '__main__':{program}")
    subprocess.run([sys.executable, script], check=True, timeout=120)


@pytest.mark.parametrize("processes", [False, True])
def test_the_import_may_follow_the_client(tmp_path, processes):
    program = """
    sent, client.sync = client.sync, None
    import dask_distspmm
    client.sync = sent
    product()
    client.close()
    """
    run(tmp_path, CLIENT.format({"processes": processes}) + program)


def test_a_worker_that_has_a_client_imports_by_unpickling(tmp_path):
    program = """
    def connect(address):
        import builtins
        builtins.client = Client(address)
    client.submit(connect, client.scheduler.address).result()
    product()
    client.close()
    """
    run(tmp_path, CLIENT.format({}) + program)


REFUSALS = {
    "query-planning": "dask.config.set({'array.query-planning': True})",
    "2026.7.1 or newer": "dask.__version__ = '2025.1.0'",
    "no dask.array.routines._tensordot": (
        "import dask.array; del dask.array.routines._tensordot"
    ),
    "Layer.cull takes": (
        "import dask.highlevelgraph as graph; graph.Layer.cull = lambda self, keys: 0"
    ),
    "no longer a plain function": (
        "import dask.array as da, functools; da.pad = functools.cache(da.pad)"
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_dask_that_does_not_suit_is_refused_and_left_as_it_was(reason):
    program = f"""
import dask, pytest
{REFUSALS[reason]}
import dask.array as da, distributed

def state():
    return da.sum.__code__, da.Array.__new__, distributed.Client.start

before = state()
with pytest.raises(ImportError, match={reason!r}):
    import dask_distspmm
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_dense_arrays_whose_graph_is_a_dict():
    x = da.from_array(X, 10)
    x.dask = dict(x.dask)
    for y, expected in [
        (x.persist(), X),
        (x[3:].sum(0), X[3:].sum(0)),
        (x.T @ x, X.T @ X),
        (da.concatenate([x, x]), np.concatenate([X, X])),
        (dsp.optimize(x), X),
        (dsp.from_scipy(M) @ x, M @ X),
    ]:
        np.testing.assert_allclose(y.compute(), expected)


def test_a_slice_is_computed_while_the_scheduler_knows_the_other_chunks(client):
    """As when AnnData saves a matrix, part by part, that scanpy has just summed."""
    A = dsp.asarray(lazily(dsp.from_scipy(M, 20)))[np.arange(40) != 3]
    scaled = (A * (2 * A.sum(axis=1))[:, None])[:, ::2]
    expected = scaled.compute(scheduler="sync")
    for part in (slice(19), slice(19, 39)):
        keys = list(flatten(scaled[part].__dask_keys__()))
        graph = dict(scaled[part].dask.cull(keys))
        assert cull(graph, keys)[0].keys() == graph.keys()
    held = [scaled.sum(axis=0).persist(), (scaled * scaled).sum(axis=1).persist()]
    wait(held)
    for part in (slice(19), slice(19, 39)):
        assert_same_entries(scaled[part].compute(), expected[part])


def _by_update(folder):
    A = dsp.update(dsp.update(SQUARE, SQUARE), -dsp.from_scipy(SQUARE, 10))
    return A.compute() @ X


def _by_store(folder):
    dsp.to_zarr(dsp.from_scipy(SQUARE, 10), f"{folder}/A.zarr")
    return dsp.read(f"{folder}/A.zarr") @ X


def _by_edges(folder):
    entries = SQUARE.tocoo()
    table = {"source": entries.row, "target": entries.col, "weight": entries.data}
    return dsp.from_edges(dd.from_dict(table, 2), relabel=True)[0] @ X


def _by_saving(folder):
    out = np.empty_like(X)
    da.store(dsp.prepare(SQUARE) @ X, out, scheduler="threads")
    return out


def _by_placing(folder):
    A, B = lazily(dsp.from_scipy(SQUARE, 10)), da.from_array(X, 10).persist()
    assert dsp.plan(A, B).n_tasks
    return A @ dsp.place(B, A)


def _by_calibrating(folder):
    dsp.calibrate(get_client())
    return dsp.from_scipy(SQUARE) @ X


def _by_svd(folder):
    U, s, Vt = dask.compute(*dsp.svd(lazily(dsp.from_scipy(SQUARE, 20)), 40))
    return (U * s) @ Vt @ X


CALLS = [_by_update, _by_store, _by_edges, _by_saving, _by_placing, _by_svd]
CALLS += [
    lambda folder: dsp.prepare(SQUARE) @ X,
    lambda folder: dsp.spmd(operator.matmul, SQUARE, da.from_array(X)),
    lambda folder: dsp.aslinearoperator(SQUARE) @ X,
    lambda folder: dsp.cg(SQUARE, SQUARE @ (SQUARE @ X), rtol=1e-12),
]


def _in_a_task(call, folder, connects):
    if connects:
        get_client()
    return np.asarray(call(folder))


@pytest.mark.slow
@pytest.mark.parametrize("connects", [False, True])
def test_no_call_deadlocks_when_every_thread_makes_it(tmp_path, connects):
    with Client(n_workers=2, threads_per_worker=1, **QUIET) as client:
        for n, call in enumerate(CALLS + [_by_calibrating] * connects):
            folders = [tmp_path / f"{n}-{worker}" for worker in range(2)]
            futures = [
                client.submit(_in_a_task, call, folder, connects, workers=[worker])
                for folder, worker in zip(folders, client.nthreads(), strict=True)
            ]
            for future in futures:
                np.testing.assert_allclose(future.result(90), SQUARE @ X, atol=1e-6)


@contextlib.contextmanager
def worker_without_the_package(client):
    program = """
import sys
sys.modules["dask_distspmm"] = None
from distributed.cli.dask_worker import main
main()
"""
    options = "--host 127.0.0.1 --nthreads 1 --no-nanny --no-dashboard --name bare"
    line = [sys.executable, "-c", program, client.scheduler.address, *options.split()]
    before = set(client.nthreads())
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        try:
            client.wait_for_workers(len(before) + 1, timeout=60)
            (address,) = set(client.nthreads()) - before
            yield address
            assert client.submit(abs, -1, workers=[address]).result(30) == 1
        finally:
            process.kill()


def _after_the_gate(block):
    Event("gate").wait(90)
    return dsp.__name__ and block


@pytest.mark.slow
@pytest.mark.parametrize("able", [1, 2])
def test_work_goes_round_a_worker_that_joins_without_the_package(able):
    with Client(n_workers=able, threads_per_worker=1, **QUIET) as client:
        A = dsp.prepare(M)
        dsp.spmd(lambda A: None, A)
        rows = lazily(dsp.from_scipy(M, 1))
        queued = client.compute(rows.map_blocks(_after_the_gate, meta=rows._meta).sum())
        with worker_without_the_package(client) as bare:
            Event("gate").set()
            assert queued.result(60) == pytest.approx(M.sum())
            B = client.persist(da.from_array(X, 10) + 1, workers=[bare])
            assert_close((A @ B + 1).compute(), M @ (X + 1) + 1)
            assert_close(dsp.spmd(operator.matmul, M, B).compute(), M @ (X + 1))
            assert_same_entries((2 * rows).compute(), 2 * M)
            assert_close(dsp.aslinearoperator(A) @ X, M @ X)
            assert dsp.Topology.from_client(client).workers == able

            # Dask may keep only the copy of a tile that is on that worker.
            tiles = dsp.place(da.from_array(X, 20) + 0, A).persist()
            wait(tiles)
            C = dsp.matmul(A, tiles, granularity="fine")
            keys = [future.key for future in futures_of(tiles)]
            client.replicate(futures_of(tiles))
            client.run_on_scheduler(_keep_only_on, bare, keys)
            assert_close(C.compute(), M @ X)


@pytest.mark.slow
def test_our_objects_never_go_to_a_worker_without_the_package():
    """Not even for a task that has none of our code, such as an alias of Dask's."""

    def passed_on(future):
        listed = client.submit(list, [future], pure=False)
        return [future, listed, client.submit(tuple, listed, pure=False)]

    def new_ballast():
        return client.submit(np.ones, 1 << 20, workers=[bare], pure=False)

    def beside_the_ballast(x, **options):
        return client.submit(len, [x, ballast], pure=False, **options)

    with Client(n_workers=1, threads_per_worker=1, **QUIET) as client:
        able = list(client.nthreads())
        dsp.prepare(M)
        wait(early := passed_on(client.submit(dsp.Topology, 1, 1)))
        with worker_without_the_package(client) as bare:
            wait(ballast := new_ballast())
            gated = client.submit(_after_the_gate, 2, workers=able)
            late = client.submit(dsp.Topology, 1, gated)
            lengths = [*map(beside_the_ballast, [*early, *passed_on(late)])]
            wish = {"workers": [bare], "allow_other_workers": True}
            lengths += [beside_the_ballast(x, **wish) for x in (early[0], late)]
            Event("gate").set()
            assert [length.result(60) for length in lengths] == [2] * 8

            # Of scattered data the scheduler knows no type. Each is tried twice.
            scattered = client.scatter(dsp.Topology(2, 2), workers=able)
            for x in (scattered, scattered, late, late):
                assert beside_the_ballast(x).result(60) == 2
                with pytest.raises(ImportError, match="dask_distspmm"):
                    beside_the_ballast(x, workers=[bare]).result(60)
                wait(ballast := new_ballast())

            # Work on a plain result of ours may still go to any worker.
            number = client.submit(getattr, late, "nodes")
            for kind in (int, float, str, np.asarray, pd.Series):
                wait(ballast := new_ballast())
                wait(length := beside_the_ballast(client.submit(kind, number)))
                assert set(client.who_has(length)[length.key]) == {bare}


def test_each_task_is_searched_for_our_objects_once(monkeypatch):
    looked_at, chain = [], []
    monkeypatch.setattr(
        admission, "_is_ours", lambda task: looked_at.append(task) or False
    )
    for kind in ["list"] * 2000 + ["dask_distspmm.Topology"] + ["list"] * 2000:
        inputs = chain[-2:]
        chain.append(SimpleNamespace(type=kind, metadata=None, dependencies=inputs))
    found = [admission._may_hold_ours(task) for task in reversed(chain)]
    assert found == [True] * 2001 + [False] * 2000
    assert len(looked_at) == 2000


@pytest.mark.slow
def test_workers_retire_and_restart_beside_one_without_the_package():
    built_before = dsp.from_scipy(M, 5) @ X
    with (
        Client(n_workers=2, threads_per_worker=1, **QUIET) as client,
        worker_without_the_package(client) as bare,
    ):
        assert_close(built_before.compute(), M @ X)
        A, (first, second) = dsp.prepare(M), client.nthreads().keys() - {bare}
        assert_close((A @ X).compute(), M @ X)
        assert first in client.retire_workers([first])
        os.kill(client.run(os.getpid, workers=[second])[second], signal.SIGKILL)
        until(lambda: client.nthreads().keys() - {first, second, bare})
        assert_close((A @ X).compute(), M @ X)


def _keep_only_on(address, keys, dask_scheduler):
    for other in set(dask_scheduler.workers) - {address}:
        dask_scheduler.request_remove_replicas(other, keys, stimulus_id="test")


@pytest.mark.slow
def test_the_worker_is_named_if_none_has_the_package():
    with (
        Client(n_workers=0, **QUIET) as client,
        worker_without_the_package(client) as bare,
    ):
        for work in (lambda: dsp.prepare(M), (dsp.from_scipy(M) @ X).compute):
            with pytest.raises(ImportError, match=f"on {bare} that gave"):
                work()
        assert client.submit(len, "/dask_distspmm/A.npz").result(30) == 20
