"""Nothing hangs. All on worker processes, in shared memory and over channels."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import dask_distspmm as dsp
from dask_distspmm.kernels import shared_memory
from dask_distspmm.runtime.spmd import attempt
from dask_distspmm.runtime.spmd.attempt import Attempts
from dask_distspmm.runtime.spmd.rendezvous import Rendezvous
from tests.helpers import assert_close, dense, matrix, tiled
from tests.waiting import until

pytestmark = pytest.mark.timeout(120)
M, x = matrix(30, 30) / 4, dense(30)


def leftovers(client):
    def look(dask_scheduler):
        tasks = [key for key in dask_scheduler.tasks if "spmd" in str(key)]
        return len(tasks) + len(Rendezvous.of(dask_scheduler).attempts)

    def look_at_worker(dask_worker):
        mailboxes = Attempts.of(dask_worker).open
        return len(mailboxes) + len(dask_worker.state.long_running)

    return client.run_on_scheduler(look) + sum(client.run(look_at_worker).values())


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def A(client, request):
    topology = dsp.Topology(request.param, 2 // request.param)
    with dask.config.set({"distspmm.topology": topology}):
        yield dsp.prepare(M)
    until(lambda: not leftovers(client))


def for_ever(A, marker=None):
    while True:
        try:
            A.allreduce(1)
        except Exception:  # which must not keep it from stopping
            continue
        if marker:
            marker.touch()


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_reaches_the_caller_and_stops_the_others(A, culprit):
    def divide_by_rank(A):
        A.allreduce(1)
        return 1 / 0 if A.rank == culprit else for_ever(A)

    with pytest.raises(ZeroDivisionError) as caught:
        dsp.spmd(divide_by_rank, A)
    text = "".join(traceback.format_exception(caught.value))
    assert "in divide_by_rank" in text
    assert f"Raised on rank {culprit} of 2" in text


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda A, x: A.allreduce(1.0),
            "rank 0 is at A @ X.* rank 1 is at A.allreduce",
        ),
        (lambda A, x: A.T @ x, "rank 1 is at A.T @ Y"),
        (lambda A, x: A @ np.ones((len(x), 9000)), r"rank 1 .* shape \(9000,\)"),
        (lambda A, x: None, "rank 1 has returned"),
    ],
    ids=["collective", "transpose", "width", "early"],
)
def test_ranks_that_disagree(A, other, message):
    with pytest.raises(RuntimeError, match=f"ranks disagree.*{message}"):
        dsp.spmd(lambda A, x: other(A, x) if A.rank else A @ x, A, tiled(x))


@pytest.mark.parametrize(
    "ending",
    [lambda A: None, lambda A: 1 / A.rank, lambda A: A.rank and A.allreduce(1)],
    ids=["returned", "raised", "disagreed"],
)
def test_memory_is_freed_with_no_garbage_collection(client, ending):
    def loop(A):
        sys.kept_by_loop = weakref.ref(kept := A @ np.ones((A.shape[0], 9000)))
        ending(A)
        return [len(A @ kept)]

    def is_held():
        mapped = Path("/proc/self/maps").read_text() if shared_memory.host() else ""
        return sys.kept_by_loop() is not None or "memfd:distspmm" in mapped

    client.run(gc.collect)
    client.run(gc.disable)
    try:
        with contextlib.suppress(ZeroDivisionError, RuntimeError):
            dsp.spmd(loop, M)
        until(lambda: not any(client.run(is_held).values()))
    finally:
        client.run(gc.enable)


def test_a_returned_list_does_not_stay_on_a_worker(client):
    def noted(dask_worker):
        return sum(
            len(repr(task.metadata)) for task in dask_worker.state.tasks.values()
        )

    y, (weights,) = dsp.spmd(lambda A, x: (A @ x, [np.ones(10**5)]), M, tiled(x))
    until(lambda: max(client.run(noted).values()) < len(weights))
    assert_close(y.compute(), M @ x)


def test_a_loop_goes_on_when_shared_memory_runs_out(five_workers, monkeypatch):
    A, X = dsp.prepare(M), dense((30, 9000))
    dsp.spmd(lambda A, x: A @ x, A, tiled(x))
    monkeypatch.setattr(shared_memory, "_most_segments", lambda: 0)
    assert_close(dsp.spmd(lambda A, X: A @ X, A, tiled(X)).compute(), M @ X)


def test_sys_exit_ends_no_worker(client):
    with pytest.raises(RuntimeError, match=r"called sys.exit\(3\)"):
        dsp.spmd(lambda A: sys.exit(3), M)


def test_calls_from_inside_tasks_of_one_thread_workers(client):
    def inside(operator):
        return operator @ x, dsp.svd(M, 1)[1].compute()

    y, (largest,) = client.submit(inside, dsp.aslinearoperator(M)).result()
    assert_close(y, M @ x)
    assert largest == pytest.approx(np.linalg.norm(M.toarray(), 2), 1e-5)


def test_an_operator_outlives_its_client(two_workers):
    with Client(two_workers.scheduler.address):
        (operator := dsp.aslinearoperator(M)) @ x
    assert_close(operator @ x, M @ x)


def test_an_input_that_fails(A):
    def spoil(chunk, block_id):
        return chunk + 1 // (1 - block_id[0])

    with pytest.raises(ZeroDivisionError):
        dsp.spmd(for_ever, A, tiled(x, A.chunks[:1]).map_blocks(spoil, meta=x))


def test_ctrl_c_frees_the_workers(A, tmp_path):
    def interrupt():
        until((tmp_path / "begun").exists)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        dsp.spmd(for_ever, A, tmp_path / "begun")
    signal.signal(signal.SIGINT, before)
    until(lambda: not leftovers(Client.current()))
    assert caught.traceback  # which a notebook would keep as well


def test_two_calls_at_once_both_finish(A, tmp_path):
    def meet(A, x, own, other):
        own.touch()
        while not A.allreduce(other.exists(), "min"):
            time.sleep(0.01)
        return A @ (A @ x)

    paths = tmp_path / "first", tmp_path / "second"
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(dsp.spmd, meet, A, tiled(x), *paths[::n]) for n in (1, -1)]
        for call in calls:
            assert_close(call.result().compute(), M @ (M @ x))


def test_a_peer_that_cannot_be_reached(client):
    def deafen(dask_worker):
        async def hang_up(comm, **_):
            comm.abort()

        dask_worker.kept = dask_worker.handlers["distspmm_channel"]
        dask_worker.handlers["distspmm_channel"] = hang_up

    A = dsp.prepare(M)
    client.run(deafen)
    try:
        with (
            dask.config.set({"distspmm.topology": dsp.Topology(2, 1)}),
            pytest.raises(ConnectionError, match="can't reach"),
        ):
            dsp.spmd(for_ever, A)
    finally:
        client.run(
            lambda dask_worker: dask_worker.handlers.update(
                distspmm_channel=dask_worker.kept
            )
        )
    until(lambda: not leftovers(client))


@pytest.fixture(scope="module")
def cluster():
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
    ):
        yield cluster


@pytest.mark.slow
class TestLostWorkers:
    @pytest.fixture
    def client(self, cluster):
        with Client(cluster) as client:
            client.wait_for_workers(2, timeout=60)
            yield client

    def test_the_call_starts_again(self, A, tmp_path):
        def hops(A, x, steps):
            while steps:
                if (
                    steps.pop() == 1
                    and A.rank == 1
                    and not (tmp_path / "killed").exists()
                ):
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                x[:] = A @ x
            return x

        y = dsp.spmd(hops, A, tiled(x, A.chunks[:1]).persist(), [0, 1, 2])
        assert (tmp_path / "killed").exists()
        assert_close(y.compute(), M @ (M @ (M @ x)))

    def test_a_lost_result_is_made_again_by_all(self, client):
        y = dsp.spmd(lambda A, x: A @ x, M, tiled(x)).blocks[1].persist()
        wait(y)
        ((holder,),) = client.who_has(y).values()
        os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
        until(lambda: holder not in client.nthreads())
        assert_close(y.compute(), (M @ x)[-len(y) :])

    def test_a_rank_that_had_finished_runs_again(self, client, tmp_path):
        class Fatal:
            def __sizeof__(self):  # which Dask asks once the function has returned
                if not Path(tmp_path, "killed").exists():
                    Path(tmp_path, "killed").touch()
                    time.sleep(0.5)
                    os.kill(os.getpid(), signal.SIGKILL)
                return 1

        y, _ = dsp.spmd(lambda A, x: (A @ x, Fatal() if A.rank else None), M, tiled(x))
        assert (tmp_path / "killed").exists()
        assert_close(y.compute(), M @ x)

    def test_a_lost_result_is_never_mixed_with_another_run(self, client):
        def draw(A):
            own = np.random.default_rng().normal(size=A.shape[0])
            return own, A @ own, np.arange(30)[A.rows], A.allreduce(own.sum())[None]

        drawn, y, steady, total = dsp.spmd(draw, dsp.prepare(M))
        ((holder,),) = client.who_has(total).values()
        os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
        until(lambda: holder not in client.nthreads())
        assert steady.compute().tolist() == list(range(30))
        for lost in (drawn, y, total):
            with pytest.raises(RuntimeError, match="other values when it ran again"):
                lost.compute()
        with pytest.raises(RuntimeError, match="other values when it ran again"):
            dsp.spmd(lambda A, y: A @ y, M, y)

    def test_a_loss_as_the_ranks_return_gives_one_run(self, client, tmp_path):
        class Fatal(float):
            def __eq__(self, other):  # which is asked once the rank's task has ended
                if not Path(tmp_path, "killed").exists():
                    Path(tmp_path, "killed").touch()
                    time.sleep(0.5)
                    os.kill(os.getpid(), signal.SIGKILL)
                return float(self) == other

        def draw(A):
            own = np.random.default_rng().normal(size=A.shape[0])
            return own, [A.allreduce(own.sum())], Fatal(1) if A.rank else 1

        drawn, (total,), _ = dsp.spmd(draw, dsp.prepare(M))
        assert (tmp_path / "killed").exists()
        assert drawn.sum().compute() == pytest.approx(total)

    def test_a_rank_that_ends_after_the_next_attempt_has_begun(self, client, tmp_path):
        class Late:
            def __sizeof__(self):  # which Dask asks once the function has returned
                if not Path(tmp_path, "late").exists():
                    Path(tmp_path, "late").touch()
                    until(Path(tmp_path, "rejoined").exists)
                return 1

        def states(dask_scheduler):
            tasks = dask_scheduler.tasks.values()
            return {t.key[1]: t for t in tasks if t.prefix.name == "spmd-rank"}

        def holder(dask_scheduler):
            task = states(dask_scheduler).get(1)
            return task and task.who_has and min(w.address for w in task.who_has)

        def has_rejoined(dask_scheduler):
            attempts = Rendezvous.of(dask_scheduler).attempts.values()
            return any(list(attempt.members) == [1] for attempt in attempts)

        def function(A, x):
            return A @ x, None if A.rank else Late()

        processes = client.run(os.getpid)
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(dsp.spmd, function, dsp.prepare(M), tiled(x))
            address = until(lambda: client.run_on_scheduler(holder))
            os.kill(processes[address], signal.SIGKILL)
            until(lambda: client.run_on_scheduler(has_rejoined))
            Path(tmp_path, "rejoined").touch()
            assert_close(call.result(60)[0].compute(), M @ x)

    def test_an_open_operator(self, client):
        operator = dsp.aslinearoperator(dsp.prepare(M))
        assert_close(operator @ x, M @ x)
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        assert_close(operator.T @ x, M.T @ x)

    def test_operators_and_prepared_matrices_after_a_restart(self, client):
        (operator := dsp.aslinearoperator(M)) @ x
        of_prepared = dsp.aslinearoperator(A := dsp.prepare(M))
        y = dsp.spmd(lambda A, x: A @ x, A, tiled(x))
        client.restart()
        assert_close(operator @ x, M @ x)
        for call in (
            lambda: dsp.spmd(print, A),
            lambda: dsp.spmd(print, A.T),
            lambda: dsp.cg(A, x),
            lambda: dsp.eigsh(A, 2),
            lambda: dsp.svd(A, 2),
            lambda: of_prepared @ x,
            lambda: dsp.aslinearoperator(A.T) @ x,
            lambda: (A @ x).compute(),
            lambda: (A.T @ (A.T @ (A.T @ x))).compute(),
            lambda: A.sum().compute(),
            lambda: dsp.prepare(A),
            lambda: dsp.update(A, M),
            lambda: dsp.to_edges(A).compute(),
        ):
            with pytest.raises(RuntimeError, match=r"have the matrix.*prepare again"):
                call()
        with pytest.raises(RuntimeError, match="no longer have argument 'y'"):
            dsp.spmd(print, M, y=y)


def test_a_loop_does_not_start_again_for_ever(five_workers, monkeypatch):
    def stop(self):
        raise attempt.Stopped("something keeps going wrong")

    monkeypatch.setattr(attempt.Attempt, "join", stop)
    monkeypatch.setattr(attempt, "_POLL", 0.001)
    with pytest.raises(RuntimeError, match=r"started 50 times.*keeps going wrong"):
        dsp.spmd(lambda A: 1, matrix(10, 10, 0.5))
