"""The GPUs of a node read each other's rows. Only the stand-in counts waits and copies."""

import contextlib
import operator
import os
import signal
import threading
import weakref
from unittest import mock

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import backend as kernels_for
from dask_distspmm.plan.network import rated
from dask_distspmm.runtime.cluster import hardware
from dask_distspmm.runtime.cluster.census import Census
from dask_distspmm.runtime.cluster.state import state_of
from dask_distspmm.runtime.spmd.share import context_of
from tests.comm.test_pull import received  # noqa: F401
from tests.helpers import assert_close, dense, matrix, placed, put, tiled
from tests.runtime.spmd.test_halos import configured, everything
from tests.runtime.test_options import CHOICES, hubs
from tests.waiting import until

pytestmark = [pytest.mark.device_only, pytest.mark.usefixtures("backend")]
M, X = matrix(400, 400, 0.02) / 4, dense((400, 6))
WIDE = dense((400, 256))


@pytest.fixture
def double(backend, request):
    if backend != "double" or request.config.getoption("cluster"):
        pytest.skip("it needs the stand-in, and the tests' own workers")


def processes(count):
    local = {"dashboard_address": "127.0.0.1:0", "memory_limit": 0, "silence_logs": 50}
    return LocalCluster(n_workers=count, threads_per_worker=1, **local)


@pytest.fixture(scope="module")
def _eight():
    with processes(8) as cluster:
        yield cluster


@pytest.fixture
def eight(double, request):
    with Client(request.getfixturevalue("_eight")) as client:
        yield client


def walked(M, X, hops):
    return np.linalg.matrix_power(M.toarray(), hops) @ X


def counted(A, x, hops=10):
    """For each rank, in each of some hops after the first two: waits, copies to the host
    and to the device, and the bytes that it sends. Then its number of channels."""
    from cupy import _array, _streams

    def now():
        waits = [name for name in _streams.waits if name != "device"]  # of the sweeper
        moved = map(len, (waits, _array._downloads, _array._uploads))
        return np.array([*moved, comm.sent.total()])

    comm, x = context_of(A).comm, A @ (A @ x)
    before, table = now(), np.zeros((A.ranks, 5))
    for _ in range(hops):
        x = A @ x
    table[A.rank, :4] = (now() - before) / hops
    A.allreduce(1)
    table[A.rank, 4] = len(comm.channels)
    return x, A.allreduce(table).T.tolist()


@pytest.mark.parametrize("move", ["rows", "both", "sums"])
def test_eight_ranks_on_one_node_send_nothing_and_wait_once(eight, move):
    with configured(eight, [8], move=move):
        found, counts = dsp.spmd(counted, dsp.prepare(put(M), chunks=50), tiled(X))
    assert counts == [[1] * 8, *[[0] * 8] * 4]
    assert_close(found.compute(), walked(M, X, 12))
    report = dsp.reports(eight)[-1]
    assert report.measured.bytes_within_nodes == report.planned.bytes_within_nodes > 0


def test_a_row_crosses_to_a_node_once(eight):
    with configured(eight, [4, 4], move="rows"):
        found, (waits, *_, sent, _) = dsp.spmd(counted, dsp.prepare(put(M)), tiled(X))
    middle = sum(found.chunks[0][:4])
    corners = M[:middle, middle:], M[middle:, :middle]
    assert sum(sent) == sum(len(set(x.indices)) for x in corners) * X[0].nbytes
    assert max(waits) == 2  # over TCP a relay waits for its upload too
    assert_close(found.compute(), walked(M, X, 12))


@settings(max_examples=12)
@given(
    st.sampled_from([(60, 60), (45, 130), (90, 7), (3, 3)]),
    st.sampled_from([(8,), (4, 4), (1, 5, 2), (2, 2, 2, 2), (1,) * 8]),
    st.fixed_dictionaries({k: st.sampled_from(v) for k, v in CHOICES.items()}),
    st.booleans(),
    st.sampled_from([(), (6,), (0,)]),
)
def test_any_options(eight, shape, sizes, options, shared, row):
    S, X, Y = hubs(*shape), dense((shape[1], *row)), dense((shape[0], *row))
    with configured(eight, sizes, **options), on_workers(eight, shared):
        found = dsp.spmd(everything, dsp.prepare(put(S), chunks=7), tiled(X), tiled(Y))
    counts = np.maximum(np.diff(S.indptr), 1).reshape(-1, *[1] * len(row))
    expected = (S @ X, S.T @ Y, S @ X / counts, 2 * (S @ X))
    for actual, values in zip(dask.compute(*found), expected, strict=True):
        assert_close(actual, values, scale=100)
    report = [each for each in dsp.reports(eight) if each.kind == "loop"][-1]
    assert report.measured.traffic.tolist() == report.planned.traffic.tolist()


@contextlib.contextmanager
def on_workers(client, shared):
    client.run(lambda: dask.config.set({"distspmm.shared-memory": shared}) and None)
    try:
        yield
    finally:
        client.run(lambda: dask.config.set({"distspmm.shared-memory": True}) and None)


@pytest.mark.parametrize("move", ["rows", "both"])
def test_rounded_rows_are_relayed(eight, move):
    S, Y = hubs(200, 200).astype("f4"), dense((200, 5), "f4")
    with configured(eight, [4, 4], move=move, wire="bfloat16"):
        found = dsp.spmd(lambda A, Y: (A @ Y, A.T @ Y), put(S), tiled(Y))
    for actual, each in zip(dask.compute(*found), (S, S.T), strict=True):
        errors = abs(actual.get() - each @ Y) / (abs(each) @ abs(Y))
        assert 1e-5 < errors.max() < 2**-6


def maps_rows(A, x):
    x, comm = A @ x, context_of(A).comm
    is_mapped = not (comm.outboxes is None or comm.outboxes.has_failed or comm.sent)
    return x, A.allreduce(int(is_mapped))


def test_the_client_alone_can_keep_a_loop_from_mapping(client):
    A, count = dsp.prepare(put(M)), len(client.nthreads())
    for shared in (True, False, True):
        with dask.config.set({"distspmm.shared-memory": shared}):
            found, mapping = dsp.spmd(maps_rows, A, tiled(X))
        assert mapping == count * shared
        assert_close(found.compute(), M @ X)


def test_a_loop_maps_rows_of_growing_widths(client):
    def growing(A, x):
        found = [(A @ np.tile(x, width))[:, -6:] for width in (1, 400, 2, 1500, 1)]
        return sum(found[1:], found[0]), maps_rows(A, x)[1]

    found, mapping = dsp.spmd(growing, dsp.prepare(put(M)), tiled(X))
    assert mapping == len(client.nthreads())
    assert_close(found.compute(), 5 * (M @ X))


@pytest.mark.parametrize(
    "options",
    [
        {"granularity": "coarse"},
        {"granularity": "fine", "move": "rows"},
        {"move": "sums"},
    ],
    ids=str,
)
def test_a_lazy_product_sends_no_rows(client, received, options):  # noqa: F811
    WIDE = dense((400, 256 * len(client.nthreads())))  # so that every message is large
    A, B = dsp.prepare(put(M)), placed(client, tiled(WIDE, (200, -1)), [0, 1])
    before = received()
    wait(C := dsp.matmul(A, B, placement="keep", **options).persist())
    assert received() - before < WIDE.nbytes / 10
    assert dsp.reports(client)[-1].measured.bytes_within_nodes > WIDE.nbytes / 2
    assert_close(C.compute(), M @ WIDE)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("move", ["rows", "both"])
def test_a_chain_and_a_solver_on_all_workers(client, nodes, move):
    """With three or more as two nodes, megabytes cross to a relay and go on by IPC."""
    count, Y = len(client.nthreads()), dense((400, 1024))
    with configured(client, [count] if nodes == 1 else [1, count - 1], move=move):
        A, x = dsp.prepare(put(M)), tiled(Y)
        with dask.config.set({"distspmm.copies": 1, "distspmm.fuse": True}):
            wait(x := (A @ (A @ (A @ x))).persist())
        report = dsp.reports(client)[-1]
        solution = dsp.cg(put(S := M @ M.T + sp.eye_array(400)), tiled(X), rtol=1e-12)
    assert report.kind == "loop"
    assert (report.measured.bytes_between_nodes > 1e6) == (nodes == 2)
    assert_close(x.compute(), walked(M, Y, 3))
    np.testing.assert_allclose(S @ solution.compute().get(), X, atol=1e-9)


def test_many_small_chunks_enter_a_chain_through_one_segment(client, double):
    def allocated():
        from cupy import _memory

        return len(_memory._raw)

    A, B = dsp.prepare(put(M)), placed(client, tiled(X, (4, -1)), [1, 0] * 50)
    before = sum(client.run(allocated).values())
    wait(x := dsp.matmul(A, dsp.matmul(A, B, fuse=True), fuse=True).persist())
    assert sum(client.run(allocated).values()) - before <= 16
    assert_close(x.compute(), walked(M, X, 2))


def test_an_outbox_that_is_outgrown_is_let_go(client):
    def growing(A, x):
        A @ x
        first = weakref.ref(context_of(A).comm.outboxes.own)
        A @ np.tile(x, 1000)
        return A.allreduce(int(first() is not None))

    assert dsp.spmd(growing, dsp.prepare(put(M)), tiled(X)) == 0


def test_a_chain_takes_chunks_from_any_gpu_with_no_copy_to_the_host(client, double):
    def downloaded():
        from cupy import _array

        return sum(_array._downloads)

    A, B = dsp.prepare(put(M)), placed(client, tiled(WIDE, (130, -1)), [1, 1, 0, 0])
    for _ in range(2):  # the first checks kernels
        before, x = client.run(downloaded), B
        for _ in range(3):
            x = dsp.matmul(A, x, fuse=True) + B
        wait(x := x.persist())
    assert client.run(downloaded) == before
    assert dsp.reports(client)[-1].kind == "loop"
    assert_close(x.compute(), M @ (M @ (M @ WIDE + WIDE) + WIDE) + WIDE)


def test_a_prepared_matrix_stays_on_the_device(client, double):
    def uploaded():
        from cupy import _array

        return sum(_array._uploads)

    def both(A, x):
        return A.T @ (A @ x)

    A = dsp.prepare(put(M))
    x = dsp.spmd(both, A, tiled(X))
    before = client.run(uploaded)
    x = dsp.spmd(both, A, x)
    grown = np.subtract([*client.run(uploaded).values()], [*before.values()])
    assert grown.max() <= 128  # the addresses of the outboxes
    assert_close(x.compute(), walked(M.T @ M, X, 2))


@pytest.mark.parametrize("fault", ["malloc", "open", "garbage", "pull_rows"])
def test_the_comms_serve_where_ipc_cannot(double, fault):
    def hops(A, x):
        for _ in range(5):
            x = A @ x * A.allreduce(1) / 3
        return maps_rows(A, x)

    with processes(3) as cluster, Client(cluster) as client:
        faulty = sorted(client.nthreads())[1:2]
        client.run(
            lambda: os.environ.update(DISTSPMM_DOUBLE_FAILS=fault), workers=faulty
        )
        A, B = dsp.prepare(put(M)), placed(client, tiled(WIDE, (150, -1)), [2, 0, 1])
        found, mapping = dsp.spmd(hops, A, tiled(X))
        assert mapping == 0
        assert_close(found.compute(), walked(M, X, 6))
        assert_close((A @ B).compute(), M @ WIDE)
        chain = dsp.matmul(A, dsp.matmul(A, B, fuse=True), fuse=True)
        assert_close(chain.compute(), walked(M, WIDE, 2))


def device_segments():
    from cupy import _memory, _streams

    assert not _streams.faults
    return len(_memory._raw)


def test_a_lost_worker_is_survived_and_no_memory_is_left(double, tmp_path):
    def hops(A, x):
        for n in range(6):
            if (A.rank, n) == (1, 3) and not (mark := tmp_path / "once").exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            x = A @ x
        return x

    with processes(3) as cluster, Client(cluster) as client:
        A = dsp.prepare(put(M))
        assert_close(dsp.spmd(hops, A, tiled(X)).compute(), walked(M, X, 6))
        assert (tmp_path / "once").exists()
        client.wait_for_workers(3)
        assert_close((A @ tiled(WIDE, (150, -1)).persist()).compute(), M @ WIDE)
        assert any(client.run(device_segments).values())
        del A
        until(lambda: not any(client.run(device_segments).values()), 60)


def test_loops_at_once_on_one_matrix(client):
    def hops(A, x):
        for _ in range(20):
            x = A.T @ (A @ x)
        return x

    def run(n):
        found[n] = dsp.spmd(hops, A, tiled(n * X)).compute()

    A, found = dsp.prepare(put(S := M / 2)), {}
    threads = [threading.Thread(target=run, args=(n,)) for n in range(1, 4)]
    for step in threading.Thread.start, threading.Thread.join:
        [*map(step, threads)]
    for n in range(1, 4):
        assert_close(found[n], n * walked(S.T @ S, X, 20))


def test_a_loan_ends_when_its_segment_is_reused():
    cuda = kernels_for(True)
    copy = cuda.shared_copy(put(WIDE))
    loan = cuda.segment_of(copy).loan(copy)
    assert_close(cuda.fetched(loan), WIDE)
    del copy
    others = [cuda.shared_copy(put(n * WIDE)) for n in range(2, 12)]
    assert loan.handle in {cuda.segment_of(each).handle for each in others}
    with pytest.raises(OSError, match="reused"):
        cuda.fetched(loan)


@contextlib.contextmanager
def lasting(client, **seconds):
    """The stand-in's kernels of these names take so long."""

    def set_to(seconds):
        from cupy._streams import settings

        settings.seconds = seconds

    client.run(set_to, seconds)
    try:
        yield
    finally:
        client.run(set_to, {})


@pytest.mark.parametrize(("pulling", "exposed"), [(0.02, 0), (0.08, 0.05)])
def test_reports_have_the_devices_time(client, double, pulling, exposed):
    """Each of two passes takes 30 ms, and the first hides as much of the pulling.

    A slow host can only add to either figure, and takes none from the multiplying.
    """

    def hops(A, x):
        for _ in range(10):
            x = A @ x
        return x

    A = dsp.prepare(put(M))
    with dask.config.set({"distspmm.move": "rows"}):
        dsp.spmd(operator.matmul, A, tiled(X))
        with lasting(client, sum_rows=0.03, pull_rows=pulling):
            dsp.spmd(hops, A, tiled(X))
    for times in dsp.reports(client)[-1].times:
        assert times.multiplying > 0.59
        assert times.exchanging >= 9 * exposed


def test_rows_are_pulled_beside_the_first_pass(client, double):
    """Nothing orders the pull after that pass, by an event or on the host."""

    def hop(A, x):
        from cupy import _streams

        def launch(stream, name, original=_streams.Stream._launch):
            if name == "pull_rows":
                found.append(stream._follows(*passes[-1]))
            elif name == "sum_rows":
                passes.append((stream, _streams.tick()))
            original(stream, name)

        x, found, passes = A @ x, [], []
        with mock.patch.object(_streams.Stream, "_launch", launch):
            A @ (A @ x)
        return A.allreduce(np.array([len(found), sum(found)])).tolist()

    with dask.config.set({"distspmm.move": "rows"}):
        assert dsp.spmd(hop, dsp.prepare(put(M)), tiled(X)) == [4, 0]


def test_the_link_between_gpus_is_tried_before_it_is_priced(double):
    def pretend(fault):
        os.environ["DISTSPMM_DOUBLE_FAILS"] = fault
        hardware.between_gpus = lambda bus_id: rated("NVLink", 450e9)

    with processes(2) as cluster, Client(cluster) as client:
        for fault, name in (
            ("open", "loopback"),
            ("garbage", "loopback"),
            ("", "NVLink"),
        ):
            client.run(pretend, fault)
            assert state_of(client, on_device=True).network.within.name == name
            assert state_of(client).network.within.name == "loopback"
            client.run_on_scheduler(
                lambda dask_scheduler: Census.of(dask_scheduler).known.clear()
            )
