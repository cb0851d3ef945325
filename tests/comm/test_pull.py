"""Rows between worker processes: through shared memory or comms, and nothing left over."""

import asyncio
import os
import pickle
import socket
import stat
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, Event, LocalCluster, wait
from distributed.comm import CommClosedError

import dask_distspmm as dsp
from dask_distspmm.comm import pull, shared_memory
from dask_distspmm.comm.calls import Call, Elsewhere
from dask_distspmm.comm.pull import PullServer
from dask_distspmm.kernels import memory
from dask_distspmm.kernels.shared_memory import Loan, host
from dask_distspmm.runtime import layer
from dask_distspmm.runtime.lazy import steps
from tests.helpers import assert_close, dense, matrix, placed, put
from tests.helpers import steps as kinds
from tests.runtime.test_options import hubs
from tests.waiting import task_count, until

M, X = matrix(200, 200, 0.02), dense((200, 1024))
needs_segments = pytest.mark.skipif(not host(), reason="needs Linux's /proc")


def operands(client, values=X):
    return dsp.prepare(M), placed(client, da.from_array(values, (100, -1)), [0, 1])


def segments_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:distspmm")


def socket_bytes():
    """The bytes that this process has received over TCP."""
    return vars(sys.modules["distributed.comm.tcp"]).get("received", 0)


@pytest.fixture
def received(client):
    """A function that gives the bytes that the workers have read from sockets."""

    def watch():
        from distributed.comm import tcp

        async def read(stream, n, original=tcp.read_bytes_rw):
            tcp.received += n
            return await original(stream, n)

        tcp.received, read.original, tcp.read_bytes_rw = 0, tcp.read_bytes_rw, read

    def restore():
        from distributed.comm import tcp

        tcp.read_bytes_rw = tcp.read_bytes_rw.original

    client.run(watch)
    yield lambda: sum(client.run(socket_bytes).values())
    client.run(restore)


@needs_segments
@pytest.mark.parametrize("granularity", ["coarse", "fine"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_one_node_shares_memory_and_two_do_not(client, received, nodes, granularity):
    A, B = operands(client)
    topology, before = dsp.Topology(nodes, 2 // nodes), received()
    C = dsp.matmul(A, B, granularity=granularity, move="rows", topology=topology)
    wait(C := C.persist())
    moved = dsp.reports(client)[-1].measured.traffic.sum()
    assert moved > 500_000
    assert (received() - before > moved) == (nodes == 2)
    assert (received() - before < 50_000) == (nodes == 1)
    assert_close(C.compute(), M @ X)
    np.testing.assert_array_equal(B.compute(), X)
    del A, B, C
    until(lambda: not any(client.run(segments_mapped).values()))


@needs_segments
def test_comms_serve_where_a_peers_memory_cannot_be_opened(client, received):
    def wall_off(on, dask_worker):
        def refuse(self):
            raise PermissionError("another container")

        loan = Loan
        loan.open, loan.kept = (refuse, loan.open) if on else (loan.kept, None)
        PullServer.running[dask_worker].unmappable.clear()

    (A, B), before = operands(client), received()
    client.run(wall_off, True)
    try:
        wait(C := (A @ B).persist())
    finally:
        client.run(wall_off, False)
    assert received() - before > 500_000
    assert_close(C.compute(), M @ X)


@needs_segments
def test_a_segment_is_private_and_is_not_reused_while_it_is_read(monkeypatch):
    monkeypatch.setattr(memory, "_shelf", memory.Shelf())

    def filled(value):
        with memory.sharing():
            array = memory.empty((3 << 20,), np.dtype("u1"), 1 << 30)
        array[:] = value
        return array

    first = filled(1)
    loan = memory.segment_of(first).loan(first[5:])
    assert stat.S_IMODE(os.stat(loan.path).st_mode) == 0o600
    view = loan.open()[7:]
    assert not view.flags.writeable
    del first
    second = filled(2)
    assert view.max() == 1
    del view
    third = filled(3)
    assert os.fstat(memory.segment_of(third).fd).st_ino == loan.inode
    assert second.min() == second.max() == 2
    with pytest.raises(OSError, match="has been reused"):
        loan.open()
    loan = memory.segment_of(third).loan(third)
    assert loan.open().min() == 3
    with pytest.raises(OSError, match="another host"):
        loan._replace(host="elsewhere").open()


@needs_segments
def test_a_segment_vanishes_with_its_killed_owner():
    program = (
        "from dask_distspmm.kernels.shared_memory import Segment\n"
        "s = Segment(1000); print(*s.loan(s.bytes)[1:3], flush=True); input()"
    )
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as owner:
        path, inode = owner.stdout.readline().split()
        loan = Loan(host(), path, int(inode), 0, 0, (1000,), (1,), np.dtype("u1"))
        assert not loan.open().any()
        owner.kill()
    with pytest.raises(FileNotFoundError):
        loan.open()


def test_rows_travel_while_own_ones_are_multiplied(client):
    def slow_down():
        original = steps.multiply
        steps.multiply = lambda *args: time.sleep(0.5) or original(*args)
        steps.multiply.original = original

    def restore():
        steps.multiply = steps.multiply.original

    A, B = operands(client)
    client.run(slow_down)
    try:
        dsp.matmul(A, B, granularity="fine", move="rows", steps=2).compute()
    finally:
        client.run(restore)
    ends = {(s.worker, s.step): s.stop for s in dsp.reports(client)[-1].spans}
    assert all(ends[worker, "transfer"] < ends[worker, "local"] for worker in (0, 1))


@pytest.mark.parametrize("granularity", ["coarse", "fine"])
def test_a_bad_tile_of_a_peer_is_the_products_error(client, granularity):
    A, B = operands(client)
    wrong = placed(client, da.from_array(X[:, :5], (100, -1)), [0, 1])
    chunks = {(0, 0): B.dask[B.name, 0, 0], (1, 0): wrong.dask[wrong.name, 1, 0]}
    mixed = da.Array(
        {("mixed", *i): c for i, c in chunks.items()}, "mixed", B.chunks, "f8"
    )
    with pytest.raises(ValueError, match=r"has shape \(100, 5\)"):
        dsp.matmul(A, mixed, granularity=granularity).blocks[0].compute()
    assert_close((A @ B).compute(), M @ X)


def test_a_slice_reads_tiles_that_only_the_product_keeps(client):
    A, B = operands(client, 2 * X)
    first = (A @ B).blocks[0].persist()
    del B
    assert_close(first.compute(), (M @ (2 * X))[: len(first)])


def test_a_tile_that_has_left_its_holder_is_found_again(client):
    A, B = operands(client)
    C = dsp.matmul(A, B, granularity="fine")
    client.replicate(B)
    client.replicate(B, n=1)
    assert_close(C.compute(), M @ X)


@pytest.mark.parametrize("transposed", [False, True])
def test_many_readers_share_a_directory(client, monkeypatch, transposed):
    monkeypatch.setattr(layer, "_EDGES", 0)
    S, Y = hubs(60, 60), dense((60, 4))
    A, B = dsp.prepare(S), da.from_array(Y, (10, -1)) + 0
    C = dsp.matmul(A.T if transposed else A, B, move="both", granularity="fine")
    assert ("spmm-results" if transposed else "spmm-tiles") in kinds(C)
    assert_close(C.compute(), (S.T if transposed else S) @ Y)
    del A, B, C
    until(lambda: not task_count(client))


@pytest.mark.usefixtures("unfused")
def test_a_chain_reads_each_hop_in_place_and_never_a_reused_buffer(client):
    S = matrix(200, 200, 0.3) / 8
    A, expected = dsp.prepare(S), X
    x = placed(client, da.from_array(X, (A.chunks[0], -1)), [0, 1])
    for _ in range(25):
        x, expected = A @ x, S @ expected
    wait(x := x.persist())
    np.testing.assert_allclose(x.compute(), expected, atol=1e-11 * abs(expected).max())


@needs_segments
@pytest.mark.parametrize("reachable", [True, False])
@pytest.mark.usefixtures("unfused")
def test_the_hops_of_a_small_chain_ask_for_nothing(client, reachable):
    def watch(on, dask_worker):
        handlers, serve = dask_worker.handlers, dask_worker.handlers["distspmm_call"]
        if not on:
            handlers["distspmm_call"], shared_memory.post = serve.originals
            return serve.count

        async def counted(comm, **arguments):
            counted.count += 1
            return await serve(comm, **arguments)

        def post(chunk, original=shared_memory.post):
            """As if the result had been spilled, and its segment closed."""
            return pickle.dumps(pickle.loads(original(chunk))._replace(inode=0))

        counted.count, counted.originals = 0, (serve, shared_memory.post)
        handlers["distspmm_call"] = counted
        if not reachable:
            shared_memory.post = post

    S, expected = matrix(200, 200, 0.3) / 8, X[:, :4]
    A = dsp.prepare(S)
    x = placed(client, da.from_array(expected, (A.chunks[0], -1)), [0, 1])
    for _ in range(10):
        x, expected = A @ x, S @ expected
    client.run(watch, True)
    try:
        wait(x := x.persist())
    finally:
        requests = sum(client.run(watch, False).values())
    assert requests == (2 if reachable else 20)
    assert_close(x.compute(), expected)
    last = dsp.reports(client)[-1]
    np.testing.assert_array_equal(last.measured.traffic, last.planned.traffic)


@needs_segments
def test_a_posted_tile_cannot_be_opened_once_its_segment_is_reused(monkeypatch):
    monkeypatch.setattr(memory, "_shelf", memory.Shelf())
    with memory.sharing(least=1):
        first = memory.empty((10,), np.dtype("u1"), 1 << 30)
        tile = Elsewhere("tile", (), shared_memory.post(first))
        del first
        second = memory.empty((10,), np.dtype("u1"), 1 << 30)
    assert memory.segment_of(second)
    with pytest.raises(shared_memory.Unmappable):
        shared_memory.opened(tile)


@needs_segments
def test_a_product_inside_a_users_task_is_not_taken_for_its_result(client):
    def reversed_chunk(pickled):
        Event("submitted").wait(30)
        return pickle.loads(pickled).compute(scheduler="sync")[::-1]

    def is_submitted(key, dask_scheduler):
        return key in dask_scheduler.tasks

    S, Y = matrix(200, 200, 0.3), X[:, :4]
    A, B = dsp.from_scipy(S, 100), da.from_array(Y, (100, -1))
    inner = dsp.matmul(A, B, granularity="coarse").to_delayed()[:, 0]
    A, tiles = dsp.prepare(A), {}
    for n, worker in enumerate(sorted(client.nthreads())):
        key, chunk = ("reversed", n, 0), pickle.dumps(inner[n])
        tiles[key] = client.submit(reversed_chunk, chunk, key=key, workers=[worker])
    until(lambda: all(client.processing().values()))
    Z = da.Array(tiles, "reversed", B.chunks, "f8")
    C = dsp.matmul(A, Z, granularity="coarse").persist()
    until(lambda: client.run_on_scheduler(is_submitted, (C.name, 0, 0)))
    Event("submitted").set()
    flipped = np.vstack([half[::-1] for half in np.split(S @ Y, 2)])
    assert_close(C.compute(), S @ flipped)


def test_a_cancelled_product_stops_waiting_for_a_silent_peer(client):
    def silence(on, dask_worker):
        async def mute(comm, **arguments):
            mute.asked = True
            await comm.read()

        plugin = PullServer.running[dask_worker]
        dask_worker.handlers["distspmm_call"] = mute if on else plugin._serve

    def is_asked(dask_worker):
        return hasattr(dask_worker.handlers["distspmm_call"], "asked")

    def is_executing(dask_worker):
        return bool(dask_worker.state.executing)

    A, B = operands(client)
    C = A @ B
    client.run(silence, True)
    try:
        future = client.compute(C)
        until(lambda: all(client.run(is_asked).values()))
        future.cancel()
        until(lambda: not any(client.run(is_executing).values()))
    finally:
        client.run(silence, False)
    assert_close(C.compute(), M @ X)


def test_a_peer_that_is_slow_to_connect_to_is_given_longer(client):
    def slow_down(on, dask_worker):
        async def connect(address, *args, original=dask_worker.rpc.connect):
            await asyncio.sleep(0.2)
            return await original(address, *args)

        if on:
            connect.patience, pull._CONNECT_SECONDS = pull._CONNECT_SECONDS, 0.01
            dask_worker.rpc.connect = connect
        else:
            pull._CONNECT_SECONDS = vars(dask_worker.rpc).pop("connect").patience
            PullServer.running[dask_worker].slow.clear()

    A, B = operands(client)
    C = A @ B
    client.run(slow_down, True)
    try:
        wait(C := C.persist(), timeout=30)
    finally:
        client.run(slow_down, False)
    assert_close(C.compute(), M @ X)


def test_only_a_peer_that_is_still_in_the_cluster_is_given_longer(client):
    async def connect(workers, dask_worker):
        plugin = PullServer.running[dask_worker]
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
            plugin.slow.add(address)
            with pytest.raises(ConnectionError, match="has left the cluster"):
                await plugin._connect(address)
        peer = min(set(workers) - {dask_worker.address})
        plugin.slow.add(peer)
        dask_worker.rpc.remove(peer)
        dask_worker.rpc.reuse(peer, await plugin._connect(peer))
        plugin.slow.clear()

    dsp.prepare(M)
    workers = list(client.nthreads())
    client.run(connect, workers, workers=workers[:1])


def test_a_collection_follows_the_last_of_several_requests_if_one_failed():
    async def story():
        plugin, events = object.__new__(PullServer), []
        plugin.collect_soon = lambda: events.append("collection")
        failing, late = asyncio.Future(), asyncio.Future()
        failing.set_exception(pull.Lost("a peer has left"))
        with pytest.raises(pull.Lost):
            await plugin._all([failing, late])
        await asyncio.sleep(0.01)
        events.append("answer")
        late.set_result(0)
        await asyncio.sleep(0.01)
        return events

    assert asyncio.run(story()) == ["answer", "collection"]


@pytest.mark.parametrize(("failures", "expected"), [(1, 1), (10, 2)])
def test_a_failure_just_before_a_collection_gets_another(
    monkeypatch, failures, expected
):
    timers, collections = [], []
    plugin = object.__new__(PullServer)
    plugin.loop = SimpleNamespace(
        is_closed=lambda: False,
        call_soon_threadsafe=lambda function: function(),
        call_later=lambda seconds, function: timers.append(function),
    )
    collector = SimpleNamespace(collect=lambda: collections.append(1))
    monkeypatch.setattr(pull, "gc", collector)
    for _ in range(failures):
        plugin.collect_soon()
    while timers:
        timers.pop()()
    assert len(collections) == expected


def test_a_named_call_is_made_once_and_kept_within_a_third_of_the_limit():
    made = []

    def make(n):
        made.append(n)
        return np.zeros(100, "u1")

    async def story():
        worker = Mock(handlers={}, memory_manager=SimpleNamespace(memory_limit=750))
        server = PullServer(worker, Mock(), bool, int, float)
        calls = [Call("", make, (n,), name=f"call-{n}", readers=3) for n in range(3)]
        for call in calls:
            await asyncio.gather(server.alone(call), server.alone(call))
        assert (made, len(server.shared)) == ([0, 1, 2], 2)
        for call in reversed(calls):
            await server.alone(call)
        assert (made, len(server.shared)) == ([0, 1, 2, 0], 1)
        server.close()

    asyncio.run(story())


def test_over_tls():
    pytest.importorskip("cryptography", reason="it makes the certificates")
    settings = {
        "protocol": "tls",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        dask.config.set({"distspmm.topology": dsp.Topology(2, 1)}),
        LocalCluster(
            n_workers=2, processes=False, security=True, **settings
        ) as cluster,
        Client(cluster) as client,
    ):
        A, B = operands(client)
        assert_close((A @ B).compute(), M @ X)
        assert dsp.reports(client)[-1].measured.bytes_between_nodes > 0
        assert min(client.nthreads()).startswith("tls://")


@pytest.mark.device_only
def test_rows_on_a_device_are_kept_within_a_third_of_its_limit(backend):
    async def story():
        worker = Mock(handlers={}, memory_manager=SimpleNamespace(memory_limit=10**12))
        server, rows = (
            PullServer(worker, Mock(), bool, int, lambda: 750),
            np.zeros(25, "f4"),
        )
        for n in range(1, 6):
            await server.alone(Call("", put, (rows,), name=n, readers=3))
        assert len(server.shared) == 2
        server.close()

    asyncio.run(story())


@pytest.mark.parametrize(
    ("cause", "error", "words", "tries"),
    [
        (MemoryError("std::bad_alloc"), MemoryError, "no room for rows.*bad_alloc", 1),
        (
            None,
            ConnectionError,
            "failed to get its rows 15 times.*closed by writer",
            15,
        ),
    ],
)
def test_a_receive_that_always_fails_is_an_error(
    monkeypatch, cause, error, words, tries
):
    """UCXX reports a failed allocation as a closed connection."""
    askers = Counter()

    async def receive(server, address, request):
        askers[server.worker.address] += 1
        raise CommClosedError("Connection closed by writer") from cause

    local = {"processes": False, "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    with Client(n_workers=2, threads_per_worker=1, **local) as client:
        A, B = operands(client)
        C = dsp.matmul(A, B, granularity="coarse")
        monkeypatch.setattr(PullServer, "_request", receive)
        monkeypatch.setattr(pull, "_POLL", 0.001)
        with pytest.raises(error, match=words):
            client.compute(C).result(60)
    assert max(askers.values()) == tries
