"""Worker processes that die, leave and join, and products that are cancelled."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, Event, LocalCluster, WorkerPlugin, get_task_stream, wait

import dask_distspmm as dsp
from dask_distspmm.comm.pull import PullServer
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.runtime import layer
from dask_distspmm.runtime.cluster.holds import Holds, RouteCache
from dask_distspmm.runtime.out_of_core.cache import Cache
from tests.helpers import assert_close, chunked, dense, lazily, placed, steps
from tests.runtime.test_options import hubs, imagined
from tests.waiting import until

pytestmark = pytest.mark.slow
# Wide enough for neighbours to use shared memory.
M, X = hubs(80, 80), dense((80, 4096))
EVERYTHING = {
    "granularity": "fine",
    "stages": 2,
    "move": "both",
    "steps": 5,
}
LOCAL = {
    "threads_per_worker": 1,
    "dashboard_address": "127.0.0.1:0",
    "silence_logs": 50,
}


@pytest.fixture(scope="module")
def four_workers():
    # Compile the kernels once here, and not in every worker.
    operands = dsp.from_scipy(M, 20), tiles(), dsp.Topology(2, 2)
    for options in (EVERYTHING, {}):
        imagined(*operands, **options).compute(scheduler="sync")
    # LocalCluster would otherwise give up on a worker that is killed a second time.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=4, **LOCAL) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(four_workers):
    with (
        Client(four_workers) as client,
        dask.config.set({"distspmm.topology": dsp.Topology(2, 2)}),
    ):
        client.wait_for_workers(4, timeout=120)
        yield client
        until(lambda: not leftovers(client))


def leftovers(client):
    def look(dask_scheduler):
        readers = Reports.of(dask_scheduler).readers
        kept = RouteCache.of(dask_scheduler).kept
        pending = Reports.of(dask_scheduler).pending
        listed = Holds.of(dask_scheduler).counts
        left = [dask_scheduler.tasks, readers, kept, pending, listed]
        return sum(map(len, left))

    def look_at_worker(dask_worker):
        shared = PullServer.running[dask_worker].shared
        mapped = Path("/proc/self/maps").read_text().count("memfd:distspmm")
        cached = Cache.of(dask_worker).entries
        return len(dask_worker.data) + len(shared) + len(cached) + mapped

    return client.run_on_scheduler(look) + sum(client.run(look_at_worker).values())


def tiles(values=X):
    return da.from_array(values, chunks=(10, -1))


class Fatal(WorkerPlugin):
    """Kills the first worker that calls a certain function."""

    name = "fatal"

    def __init__(self, function, marker):
        self.function, self.marker = function, marker

    def setup(self, worker):
        def watch(frame, event, argument):
            code = frame.f_code
            if code.co_name == self.function and "dask_distspmm" in code.co_filename:
                with contextlib.suppress(FileExistsError):
                    self.marker.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)

        self.pools = worker.executor, PullServer.running[worker].helpers
        for pool in self.pools:
            pool.submit(sys.settrace, watch)

    def teardown(self, worker):
        for pool in self.pools:
            pool.submit(sys.settrace, None)


@pytest.mark.parametrize(
    "step",
    [
        "cover",
        "pack",
        "relay",
        "multiply_for_other",
        "collect",
        "add_returned",
        "finish",
    ],
)
def test_a_worker_killed_in_any_stage(client, tmp_path, step):
    A = dsp.prepare(M)
    client.register_plugin(Fatal(step, tmp_path / "killed"))
    result = client.compute(dsp.matmul(A, tiles(), **EVERYTHING)).result(120)
    client.unregister_worker_plugin("fatal")
    assert (tmp_path / "killed").exists()
    assert_close(result, M @ X)
    assert_close(client.compute(A @ tiles(2 * X)).result(120), M @ (2 * X))


def stream(transposed=False, tile=lambda tile: tile):
    """A product whose tiles and results pass through the workers' disks."""
    A = dsp.from_scipy(M, 2)
    B = da.from_array(X, chunks=(2, -1)).map_blocks(tile, meta=X[:0])
    with dask.config.set({"distspmm.memory": "6MB"}):
        return (A.T if transposed else A) @ B


# With no edges allowed, far inputs are found through a directory.
@pytest.mark.parametrize(
    ("step", "edges"),
    [
        ("_pieces", 0),
        ("_pieces", 1000),
        ("_from_the_cache", 0),
        ("finish", 1000),
        ("take", 0),
    ],
)
def test_a_worker_killed_in_a_stream(client, tmp_path, monkeypatch, step, edges):
    monkeypatch.setattr(layer, "_EDGES", edges)
    C = stream(transposed=True)
    client.register_plugin(Fatal(step, tmp_path / "killed"))
    result = client.compute(C).result(120)
    client.unregister_worker_plugin("fatal")
    assert (tmp_path / "killed").exists()
    assert_close(result, M.T @ X)


@pytest.mark.parametrize("edges", [0, 1000], ids=["directory", "edges"])
def test_a_cache_is_filled_again_when_its_worker_has_retired(
    client, monkeypatch, edges
):
    def held_back(tile, block_id=None):
        if block_id[0] == 39:
            Event(f"reached-{edges}").set()
            assert Event(f"retired-{edges}").wait(120)
        return tile

    def keepers(dask_worker):
        busy = dask_worker.state.executing
        return not busy and len(Cache.of(dask_worker).entries)

    monkeypatch.setattr(layer, "_EDGES", edges)
    future = client.compute(stream(tile=held_back))
    assert Event(f"reached-{edges}").wait(120)
    leaver, *_ = until(lambda: [w for w, count in client.run(keepers).items() if count])
    assert client.retire_workers([leaver], close_workers=False, remove=False)
    client.restart_workers([leaver])
    Event(f"retired-{edges}").set()
    assert_close(future.result(120), M @ X)


@pytest.mark.parametrize("trips", [1, 2], ids=["away", "and-back"])
@pytest.mark.parametrize("step", ["spmm-check", "spmm-tile"])
def test_a_cache_is_filled_again_when_dask_has_moved_a_key(client, step, trips):
    reached, moved = (f"{what}-{step}-{trips}" for what in ("reached", "moved"))

    def held_back(tile, block_id=None):
        if block_id[0] == 39:
            Event(reached).set()
            assert Event(moved).wait(120)
        return tile

    async def move(dask_scheduler):
        """As `Client.rebalance` does."""
        tasks = dask_scheduler.tasks.values()
        task = next((t for t in tasks if t.prefix.name == step and t.who_has), None)
        if task is None:
            return False
        (home,) = task.who_has
        other = next(w for w in dask_scheduler.workers.values() if w is not home)
        for trip in [(home, other), (other, home)][:trips]:
            await dask_scheduler._rebalance_move_data([(*trip, task)], "test")
        return True

    A = lazily(dsp.from_scipy(sp.csr_array(np.ones((80, 80))), 2))
    B = da.from_array(X, chunks=(2, -1)).map_blocks(held_back, meta=X[:0])
    with dask.config.set({"distspmm.memory": "6MB"}):
        future = client.compute(A @ B)
    assert Event(reached).wait(120)
    until(lambda: client.run_on_scheduler(move))
    Event(moved).set()
    assert_close(future.result(60), np.ones((80, 80)) @ X, 80)


def slow_product(client, A, name, seconds=120):
    """A running product, held in the middle until the event ``name`` is set."""

    def held_back(tile, block_id):
        if block_id[0] == 7:
            Event(f"{name}-reached").set()
            Event(name).wait(seconds)
        return tile

    B = tiles()
    future = client.compute(
        dsp.matmul(A, B.map_blocks(held_back, meta=B._meta), **EVERYTHING)
    )
    assert Event(f"{name}-reached").wait(120)
    return future


def test_a_whole_node_lost(client):
    pids = sorted(client.run(os.getpid).items())
    future = slow_product(client, dsp.prepare(M), "node")
    for _, pid in pids[2:]:
        os.kill(pid, signal.SIGKILL)
    Event("node").set()
    assert_close(future.result(120), M @ X)


@pytest.mark.parametrize("operand", ["prepared", "persisted"])
def test_a_worker_that_replaces_a_lost_one_gets_its_work(client, operand):
    A = dsp.prepare(M)
    if operand == "persisted":
        A = placed(client, chunked(M, (20, -1)), range(4), restricted=False)
    (A @ tiles()).compute()
    victim, pid = max(client.run(os.getpid).items())
    before = set(client.nthreads())
    os.kill(pid, signal.SIGKILL)
    until(lambda: victim not in client.nthreads())
    client.wait_for_workers(4, timeout=120)
    wait(A)
    (successor,) = set(client.nthreads()) - before
    until(lambda: dsp.Topology.from_client(client).workers == 4)
    with get_task_stream() as stream:
        assert_close((A @ tiles(2 * X)).compute(), M @ (2 * X))
    made = [t["worker"] for t in stream.data if t["key"][0].startswith("spmm-multiply")]
    assert sorted(made) == sorted(client.nthreads())
    assert successor in made


def test_a_worker_killed_while_a_directory_lists_its_tiles(
    client, tmp_path, monkeypatch
):
    monkeypatch.setattr(layer, "_EDGES", 0)
    A = dsp.prepare(M)
    C = dsp.matmul(A, A @ tiles(), **EVERYTHING)
    assert "spmm-tiles" in steps(C)
    client.register_plugin(Fatal("collect", tmp_path / "killed"))
    result = client.compute(C).result(120)
    client.unregister_worker_plugin("fatal")
    assert (tmp_path / "killed").exists()
    assert_close(result, M @ (M @ X), abs(M) @ abs(M) @ abs(X))


def test_a_cancelled_product_can_run_again(client):
    A = dsp.prepare(M)
    slow_product(client, A, "cancel").cancel()
    again = slow_product(client, A, "cancel")
    Event("cancel").set()
    assert_close(again.result(120), M @ X)


def test_two_clients_and_several_products_at_once(client):
    A, together = dsp.prepare(M), threading.Barrier(4)
    with Client(client.scheduler.address, set_as_default=False) as other:
        products = [dsp.matmul(A, tiles(X + n // 2), **EVERYTHING) for n in range(3)]
        products.append(
            dsp.matmul(
                dsp.from_scipy(M, 4).map_blocks(lambda x: x, meta=A._meta), tiles(X + 1)
            )
        )

        def run(n):
            together.wait()
            return (other if n % 2 else client).compute(products[n]).result(120)

        with ThreadPoolExecutor(4) as pool:
            for n, result in enumerate(pool.map(run, range(4))):
                assert_close(result, M @ (X + n // 2))


def test_a_restart_cancels_clearly_and_later_products_work(client):
    built_before = dsp.matmul(dsp.from_scipy(M, 20), tiles(), **EVERYTHING)
    future = slow_product(client, dsp.prepare(M), "restart", seconds=2)
    client.restart(timeout=120)
    with pytest.raises(Exception, match="cancelled|restart"):  # noqa: RUF043
        future.result(120)
    assert_close(client.compute(built_before).result(120), M @ X)
    assert_close((dsp.prepare(M) @ tiles()).compute(), M @ X)


def test_workers_retired_and_added_during_a_product(client, four_workers):
    A, leaving = dsp.prepare(M), min(client.nthreads())
    future = slow_product(client, A, "retire")
    four_workers.scale(5)
    client.wait_for_workers(5, timeout=120)
    client.retire_workers([leaving], close_workers=False, remove=False)
    Event("retire").set()
    assert_close(future.result(120), M @ X)
    assert_close(client.compute(A @ tiles(2 * X)).result(120), M @ (2 * X))


def test_an_adaptive_cluster_that_starts_with_no_workers():
    with LocalCluster(n_workers=0, **LOCAL) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        C = dsp.from_scipy(M, 20) @ tiles()
        assert not client.nthreads()
        C = C.persist()
        wait(C, timeout=120)
        assert_close((dsp.prepare(M) @ C).compute(), M @ (M @ X))
