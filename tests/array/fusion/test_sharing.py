"""Chains that run beside each other, and what a loop repeats outside its chain."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from dask_distspmm.array import loop_memory
from dask_distspmm.array.fusion.loop import Loop
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd import claims
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk

pytestmark = pytest.mark.timeout(120)
GATE = threading.Event()


def gated(x):
    GATE.wait(60)
    return x


@pytest.fixture
def room_for_two(workers, monkeypatch):
    """A matrix, and a start that isn't made until the gate opens."""
    workers(2)
    GATE.clear()
    A, x = operands()
    size = dsp.plan(walk(A, x)[-1]).peak_memory
    monkeypatch.setattr(loop_memory, "rank_room", lambda *_: 2.5 * size)
    assert_all_close(walk(A, x)[-1:], walk(M, X)[-1:])  # which sets A up
    yield A, x.map_blocks(gated, meta=X[:0])
    GATE.set()


def test_a_chain_has_to_fit_beside_those_under_way(room_for_two, loops):
    A, x = room_for_two
    first = [walk(A, x + n)[-1].persist() for n in range(2)]
    third = walk(A, x + 2)[-1]
    assert "left for loops" in dsp.plan(third).reasons["fuse"]
    GATE.set()
    wait(first)
    assert_all_close([*first, third], [walk(M, X + n)[-1] for n in range(3)])
    assert hops(loops) == [4, 4, 4]


def test_chains_that_follow_each_other_share_their_room(room_for_two, loops):
    (A, x), expected = room_for_two, X
    for _ in range(5):
        x, expected = walk(A, x)[-1].persist(), walk(M, expected)[-1]
    GATE.set()
    assert_all_close([x], [expected])
    assert hops(loops) == [4] * 5


@pytest.mark.parametrize("room", [1e9, np.inf])
def test_too_many_loops_at_once_are_unfused(room_for_two, loops, monkeypatch, room):
    monkeypatch.setattr(claims, "_MOST_CLAIMS", 1)
    monkeypatch.setattr(loop_memory, "rank_room", lambda *_: room)
    monkeypatch.setattr(claims, "_FEW_LOOPS", 1)
    A, x = room_for_two
    both = [walk(A, x + n)[-1].persist() for n in range(2)]
    GATE.set()
    assert_all_close(both, [walk(M, X + n)[-1] for n in range(2)])
    assert hops(loops) == [4]


@pytest.mark.parametrize(("count", "expected"), [(3, [4, 4, 4]), (12, [48])])
def test_many_chains_take_turns_in_one_loop(workers, loops, count, expected):
    workers(2)
    A, x = operands()
    found = [walk(A, x + n)[-1] for n in range(count)]
    assert_all_close(found, [walk(M, X + n)[-1] for n in range(count)])
    assert hops(loops) == expected


def test_tasks_that_hold_resources_are_never_ranks(loops):
    local = {"dashboard_address": "127.0.0.1:0", "processes": False}
    with Client(n_workers=2, resources={"GPU": 1}, **local) as client:
        y = walk(*operands())[-1]
        found = client.compute(y, resources={"GPU": 1}).result()
        np.testing.assert_allclose(found, walk(M, X)[-1])
        assert_all_close([2 * y], [2 * walk(M, X)[-1]], resources={"GPU": 1})
    assert loops == []


def test_a_product_of_one_chunk_takes_copies_of_the_matrix_by_itself(workers):
    client, rng = workers(4), np.random.default_rng(0)
    S, B = sp.random_array((2000, 2000), density=0.01, rng=0), rng.random((2000, 256))
    slow = dsp.Topology(4, 1, bandwidth_between_nodes=1e7)
    options = {"topology": slow, "fuse": "auto", "move": "rows"}
    with dask.config.set({f"distspmm.{k}": value for k, value in options.items()}):
        A, x, sent = dsp.prepare(S), da.from_array(B, -1).persist(), {}
        wait(x)
        assert dsp.plan(A, x).choices["copies"].value == 4
        for copies in ("auto", 1):
            assert_all_close([dsp.matmul(A, x, copies=copies)], [S @ B])
            sent[copies] = dsp.reports(client)[-1].measured.bytes_between_nodes
    assert sent["auto"] < 0.7 * sent[1]


@pytest.mark.parametrize("options", [{"copies": 2}, {"order": "metis"}])
def test_writing_a_product_computes_nothing(workers, options):
    scheduler = workers(4).cluster.scheduler
    with dask.config.set({"distspmm.topology": dsp.Topology(2, 2)}):
        matrices = dsp.prepare(M), dsp.from_scipy(M, (10, -1))
        before, B = scheduler.n_tasks, da.from_array(X, -1)
        products = [dsp.matmul(A, B, **options) for A in matrices]
        assert scheduler.n_tasks == before
        assert_all_close(products, [M @ X] * 2)


def test_a_chain_leaves_the_configuration_of_other_threads_alone(monkeypatch):
    with dask.config.set({"distspmm.steps": 3}):
        y = walk(*operands())[-1]
    seen, choose = [], Loop.choose

    def looking(loop):
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(Options.resolve, {}).result()
        seen.append((Options.resolve({}).wishes.steps, elsewhere.wishes.steps))
        return choose(loop)

    monkeypatch.setattr(Loop, "choose", looking)
    assert_all_close([y], walk(M, X)[-1:])
    assert seen == [(3, "auto")]


def test_earlier_results_go_without_the_garbage_collector(workers, request):
    client, (A, x), names = workers(2), operands(), []
    request.addfinalizer(gc.enable)
    gc.disable()
    for _ in range(3):
        wait(x := walk(A, x)[-1].persist())
        names.append(x.name)
    client.run_on_scheduler(
        int
    )  # since futures are released on the client's event loop
    assert {key[0] for key in client.futures} & {*names} == {x.name}


def test_what_every_step_repeats_is_built_once(monkeypatch):
    A, start = operands()
    made, new = [], da.Array.__new__
    monkeypatch.setattr(
        da.Array, "__new__", lambda *a, **k: made.append(1) or new(*a, **k)
    )

    def steps(A, x, start, count):
        for _ in range(count):
            x = 0.5 * A.T @ x + 0.15 * (start[:, :1] / 2)
        return x

    x = steps(A, start, start, 3)
    assert made
    made.clear()
    x = steps(A, x, start, 20)
    assert made == []
    assert_all_close([x], [steps(M, X, X, 23)])


def test_a_repeated_step_follows_its_argument():
    A, start = operands()
    y, before = A @ start + 2 * start, 2 * start
    before[0] = 0
    assert_all_close([2 * start, y], [2 * X, M @ X + 2 * X])
    start[1] = 0
    assert not (2 * start)[1].compute().any()
    assert (2 * start).dtype == (2.0 * start).dtype != (2j * start).dtype
