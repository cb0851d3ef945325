"""The times add up, and the sentence names what was staged."""

import asyncio
import time
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import get_worker, wait
from distributed.comm.tcp import TCP
from distributed.protocol import Serialize
from hypothesis import given
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.comm.calls import row_bytes
from dask_distspmm.comm.transport import SocketChannel
from dask_distspmm.diagnostics.reports import plugin
from dask_distspmm.diagnostics.reports.diagnosis import Clues, diagnose
from dask_distspmm.diagnostics.reports.report import Times
from dask_distspmm.diagnostics.reports.times import split
from dask_distspmm.kernels import compile_time
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.records import IDLE
from tests.diagnostics.helpers import NAMES
from tests.helpers import dense, laplacian
from tests.waiting import until

N, DELAY = 4000, 1.5
M = sp.random_array((N, N), density=2e-3, rng=0, format="csr")


@pytest.fixture
def staged(start):
    """A cluster that has run a product and a loop, with their A and B."""
    client = start(dashboard=False)
    A = dsp.prepare(M)
    B = dsp.place(da.from_array(dense((N, 64)), (N // 4, -1)), A).persist()
    wait((A @ B).persist())
    dsp.spmd(lambda A, X: A @ X, A, B)
    return client, A, B


def last(client):
    report = dsp.reports(client)[-1]
    report = report.chain or report
    assert report.state == "finished"
    assert np.sum(report.times, 1) == pytest.approx(report.measured.seconds)
    assert np.min(report.times) >= 0
    return report


def slowly(x):
    time.sleep(DELAY)
    return x


def test_a_slow_b(staged):
    client, A, B = staged
    wait((A @ B.map_blocks(slowly, meta=B._meta)).persist())
    report = last(client)
    assert report.bound == "waiting"
    assert report.diagnosis.startswith("Waiting for B to be made takes")
    assert min(times.waiting for times in report.times) > 0.95 * DELAY
    assert sum(span.step == "wait" for span in report.spans) == 4


def test_a_slow_a(staged):
    client, A, B = staged
    wait((A.map_blocks(slowly, meta=A._meta) @ B).persist())
    assert last(client).diagnosis.startswith("Waiting for A to be made takes")
    assert "dsp.prepare(A)" in last(client).diagnosis


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_slow_link(staged, monkeypatch, in_a_loop):
    (client, A, B), write = staged, TCP.write

    async def throttled(comm, message, *args, **kwargs):
        parts = message.values() if isinstance(message, dict) else ()
        if any(isinstance(x, Serialize) and row_bytes(x.data) for x in parts):
            await asyncio.sleep(DELAY)
        return await write(comm, message, *args, **kwargs)

    def delayed(channel, header, array, send=SocketChannel.send):
        time.sleep(DELAY * (array.size > 0))
        send(channel, header, array)

    monkeypatch.setattr(TCP, "write", throttled)
    monkeypatch.setattr(SocketChannel, "send", delayed)
    if in_a_loop:
        dsp.spmd(lambda A, X: A @ X, A, B)
    else:
        wait(dsp.matmul(A, B, move="rows", stages=1, steps=1).persist())
    report = last(client)
    assert report.bound == "exchanging"
    assert "between nodes" in report.diagnosis
    assert not report.cure  # B is placed, and no order helps a random matrix this dense
    assert min(times.exchanging for times in report.times) > 0.9 * DELAY


@pytest.mark.parametrize("load", ["other tasks", "multiplying", "its function"])
def test_one_overloaded_worker(staged, monkeypatch, load):
    (client, A, B), multiply = staged, steps.multiply
    address, name = last(client).workers[2], last(client).names[2]
    assert name in NAMES

    def slow_there(*args):
        time.sleep(DELAY * (get_worker().name == name))
        return multiply(*args)

    def uneven(A, X):
        time.sleep(DELAY * (A.rank == 2))
        return A @ X

    if load == "its function":
        dsp.spmd(uneven, A, B)
    else:
        C = dsp.matmul(A, B, move="rows", stages=1, steps=1)
        if load == "multiplying":
            monkeypatch.setattr(steps, "multiply", slow_there)
        else:
            hog = client.submit(time.sleep, 2 * DELAY, workers=address, priority=1)
            until(lambda: hog.key in client.processing()[address])
        wait(C.persist())
    report = last(client)
    assert report.bound == "imbalance"
    assert report.diagnosis.startswith(f"Worker {name} works for")
    if load == "other tasks":
        assert (report.cure, load in report.diagnosis) == ("elsewhere", True)
    else:
        assert report.diagnosis.endswith("has no more of A's rows or nonzeros.")


@pytest.mark.usefixtures("unfused")
def test_many_tiny_hops(start):
    client = start(dashboard=False)
    A = dsp.prepare(laplacian(40))
    x = dsp.place(da.ones((40, 2), chunks=(10, -1)), A).persist()
    for _ in range(30):
        x = A @ x / 4
    wait(x.persist())
    report = last(client)

    def verdict(**each_hop):
        """With staged seconds: how long a round trip takes depends on the machine."""
        own = Times(*(30 * each_hop.get(kind, 0.0) for kind in Times._fields))
        measured = replace(report.measured, seconds=sum(own))
        clues = Clues(making={"B": own.waiting})
        return diagnose(replace(report, times=(own,) * 4, measured=measured), clues)

    brief = {"multiplying": 0.002, "exchanging": 0.015, "waiting": 0.015, "idle": 0.001}
    bound, sentence, cure = verdict(**brief)
    assert (bound, cure) == ("scheduling", "spmd")
    assert "dsp.plan" in sentence
    assert "30 hops" in sentence
    assert "dsp.spmd" in sentence
    for kind in ("waiting", "exchanging"):
        assert verdict(**brief | {kind: 0.025})[0] == kind


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_compiling_is_not_multiplying(staged, monkeypatch, in_a_loop):
    (client, A, B), multiply = staged, steps.multiply
    compile_slowly = compile_time.timed()(slowly)
    if in_a_loop:
        dsp.spmd(lambda A, X: A @ compile_time.timed()(slowly)(X), A, B)
    else:
        monkeypatch.setattr(steps, "multiply", lambda *x: multiply(*compile_slowly(x)))
        wait(dsp.matmul(A, B, move="rows", stages=1, steps=1).persist())
    report = last(client)
    assert report.bound == "compiling"
    for times in report.times:
        assert times.compiling > 0.95 * DELAY > times.multiplying + times.other


def test_one_ranks_compiling_is_not_the_others_exchanging(staged):
    client, A, B = staged
    dsp.spmd(
        lambda A, X: A @ (compile_time.timed()(slowly)(X) if A.rank == 1 else X), A, B
    )
    assert last(client).bound == "compiling"


def test_a_slow_a_in_several_rounds_is_no_lack_of_memory(staged):
    client, _, B = staged
    A = dsp.from_scipy(M, N // 32)
    A = A.map_blocks(lambda block: time.sleep(0.2) or block, meta=A._meta)
    wait((A.T @ B).persist())
    assert last(client).planned.choices["rounds"].value > 1
    assert last(client).bound in ("waiting", "preparing")


def test_a_client_that_pauses_between_hops(staged, monkeypatch):
    monkeypatch.setattr(plugin, "_PAUSE", 60)
    client, A, x = staged
    for _ in range(4):
        wait(x := (A @ x / 4).persist())
        time.sleep(0.6)
    report = dsp.reports(client)[-1].chain
    assert min(times.waiting for times in report.times) > 0.59 * (len(report.hops) - 1)
    assert report.diagnosis.startswith("Waiting for the client")


def test_a_worker_that_retires_leaves_the_real_bound(staged):
    client, A, B = staged
    C = A @ B.map_blocks(slowly, meta=B._meta)
    client.retire_workers([last(client).workers[0]])
    wait(C.persist())
    report = dsp.reports(client)[-1]
    assert (report.lost, report.bound) == ((), "waiting")
    assert "a worker has left" in report.diagnosis


_MOMENTS = st.integers(-2, 12)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, IDLE - 1), _MOMENTS, _MOMENTS))
)
def test_each_moment_counts_once_for_its_first_kind(intervals):
    kinds = np.full((3, 10), IDLE)
    for worker, kind, start, stop in intervals:
        moments = kinds[worker, max(start, 0) : max(stop, 0)]
        np.minimum(moments, kind, out=moments)
    found = split(np.array(intervals, float).reshape(-1, 4), 3, 0, 10)
    assert found.tolist() == [
        np.bincount(k, minlength=IDLE + 1).tolist() for k in kinds
    ]
