"""A key that is submitted again, what is left behind, and runs that are cut short."""

import gc
import itertools
import logging
import os
import signal
import time

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import dask_distspmm as dsp
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk
from tests.runtime.spmd.test_failures import leftovers
from tests.waiting import task_count, until

pytestmark = pytest.mark.timeout(120)
STEPS = walk(M, X)
Y = STEPS[-1]


def is_empty(client):
    gc.collect()
    held = client.run(lambda dask_worker: len(dask_worker.data))
    return not (task_count(client) or any(held.values()) or leftovers(client))


@pytest.fixture
def watched(workers):
    """A client, whose cluster must neither complain nor keep anything."""
    client, records = workers(4), []
    gc.collect()
    until(lambda: not task_count(client))
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    loggers = [logging.getLogger(f"distributed.{x}") for x in ("scheduler", "worker")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
        logger.addHandler(handler)
    yield client
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
        logger.removeHandler(handler)
    assert not records
    until(lambda: is_empty(client), 10)


@pytest.mark.parametrize("options", [{}, {"copies": 2}, {"order": "metis"}], ids=str)
def test_nothing_stays(backend, watched, loops, options):
    options = {"topology": dsp.Topology(2, 2), **options}
    with dask.config.set({f"distspmm.{k}": v for k, v in options.items()}):
        A, x = operands()
        y = walk(A.T, x.persist())[-1].persist()
    assert_all_close([y], walk(M.T, X)[-1:])
    assert hops(loops) == [4]


SUBMISSIONS = {
    "alone": lambda steps: steps[-1:],
    "with others": lambda steps: steps[2:],
    "a part": lambda steps: [steps[-1][:5]],
    "transposed": lambda steps: [steps[-1].T, steps[3].T],
}


@pytest.mark.parametrize("optimize", [True, False])
def test_the_same_key_in_different_graphs(watched, optimize):
    steps = walk(*operands())
    for pair in itertools.permutations(SUBMISSIONS.values(), 2):
        futures = [watched.compute(x(steps), optimize_graph=optimize) for x in pair]
        for submission, found in zip(pair, watched.gather(futures), strict=True):
            assert_all_close(found, submission(STEPS))


def test_the_same_key_fused_and_not(watched):
    y = walk(*operands())[-1]
    by_hand = watched.get(dict(y.dask), y.__dask_keys__(), sync=False)
    assert_all_close([y.persist()], [Y])
    np.testing.assert_allclose(np.block(watched.gather(by_hand)), Y)


def test_a_key_that_is_known_but_no_longer_held(watched):
    y = walk(*operands())[-1]
    wait(kept := y.T.persist(optimize_graph=False))
    assert_all_close([y.persist(), kept], [Y, Y.T])


def test_a_part_of_a_held_result_whose_inputs_are_still_known(watched):
    y = walk(*operands())[-1]
    wait(kept := y.persist(optimize_graph=False))
    assert_all_close([y.blocks[-1]], [Y[-y.chunks[0][-1] :]])
    assert_all_close([kept], [Y])


def test_the_same_key_from_two_clients(watched):
    y = walk(dsp.from_scipy(M, (10, -1)), X)[-1]
    wait(kept := y.persist())
    with Client(watched.scheduler.address):
        assert_all_close([y, y + 1], [Y, Y + 1])
    assert_all_close([kept], [Y])


def test_a_key_that_is_dropped_as_it_is_submitted_again(watched):
    y = walk(*operands())[-1]
    for pause in (0, 0, 0.002, 0.005, 0.01, 0.02, 0.05):
        y.persist()
        time.sleep(pause)
        assert_all_close([y], [Y])


def test_an_input_that_fails(workers, tmp_path):
    def spoiled(chunk):
        return chunk + 1 // (tmp_path / "mended").exists()

    client = workers(3)
    A, x = operands()
    y = walk(A, x.map_blocks(spoiled, meta=X))[-1]
    with pytest.raises(ZeroDivisionError):
        y.compute()
    until(lambda: not leftovers(client))
    (tmp_path / "mended").touch()
    assert_all_close([y], walk(M, X + 1)[-1:])


def test_a_step_that_fails_on_one_rank(workers):
    client = workers(3)
    A, x = operands()
    powers = np.where(np.arange(40) == 39, -1, 1)[:, None]
    with pytest.raises(ValueError, match="negative integer powers"):
        (A @ (A @ (A @ x)).astype(int) ** powers).compute()
    until(lambda: not leftovers(client))


@pytest.mark.parametrize("count", [0, 3])
def test_chunks_that_are_not_as_declared(workers, count):
    workers(count)
    A, x = operands()
    with pytest.raises(ValueError, match="shape"):
        walk(A, x.map_blocks(lambda chunk: chunk[1:], meta=X))[-1].compute()


def running(client):
    return sum(
        client.run(lambda dask_worker: len(dask_worker.state.long_running)).values()
    )


def test_a_cancelled_chain_stops_and_can_run_again(client):
    A, x = operands()
    steps = walk(A, x, 1000)
    future = client.compute(steps[-1])
    until(lambda: running(client) or future.done())
    client.cancel(future)
    until(lambda: not leftovers(client))
    assert_all_close(steps[-1:], walk(M, X, 1000)[-1:])


@pytest.mark.slow
class TestLostWorkers:
    @pytest.fixture
    def client(self):
        local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        with (
            dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
            LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
            Client(cluster) as client,
        ):
            yield client

    def kill_one(self, client):
        address, process = max(client.run(os.getpid).items())
        os.kill(process, signal.SIGKILL)
        until(lambda: address not in client.nthreads())

    @pytest.mark.parametrize(
        "options", [{}, {"copies": 2}, {"order": "metis"}], ids=str
    )
    def test_a_lost_result_is_made_again(self, client, loops, options):
        options = {"topology": dsp.Topology(2, 1), **options}
        with dask.config.set({f"distspmm.{k}": v for k, v in options.items()}):
            A, x = operands()
            steps = walk(A, x)
        wait(y := steps[-1].persist())
        self.kill_one(client)
        assert_all_close([y], [Y])
        client.wait_for_workers(2, timeout=60)
        assert_all_close([steps[3]], [STEPS[3]])
        assert hops(loops) == [4, 3]

    def test_a_running_loop_starts_again(self, client):
        future = client.compute(walk(*operands(), hops=5000)[-1])
        until(lambda: running(client) == 2)
        self.kill_one(client)
        np.testing.assert_allclose(future.result(), walk(M, X, 200)[-1])
