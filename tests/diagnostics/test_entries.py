"""Chains and loops as one entry each, and what a report says when things go wrong."""

import contextlib
import json
import time
from multiprocessing.pool import ThreadPool

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.reports import chains
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.runs import Run
from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch
from tests.diagnostics.helpers import GATE, M, X, failing, fetch, gated_chain, operands
from tests.helpers import assert_close
from tests.waiting import until


@pytest.fixture
def client(start):
    yield start(dashboard=False)
    GATE.set()


def path(size):
    return sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(size, size))


def entries(client):
    return Reports.of(client.cluster.scheduler).history.entries


@pytest.mark.usefixtures("unfused")
def test_a_chain_keeps_all_its_hops_each_with_its_own_time(client, monkeypatch):
    monkeypatch.setattr(chains, "MOST_SPANS", 1)
    x = gated_chain(55, gate=3).persist()

    def stages():
        found = dsp.reports(client)
        return found and [hop.state for hop in found[-1].chain.hops]

    until(lambda: stages() == ["finished"] * 2 + ["running"] + ["waiting"] * 52)
    waiting = dsp.reports(client)[-1]
    assert (waiting.state, waiting.begun, waiting.measured.seconds) == (
        "running",
        None,
        0,
    )
    assert 2 / 55 <= waiting.chain.progress < 3 / 55
    time.sleep(1)
    GATE.set()
    wait(x)
    reports = dsp.reports(client)
    chain, seconds = reports[0].chain, [hop.seconds for hop in reports[0].chain.hops]
    assert (len(reports), len(seconds), len(entries(client))) == (50, 55, 1)
    # Hops overlap a little, and the list gives each only what it adds to the chain.
    assert all(
        r.measured.seconds >= s for r, s in zip(reports, seconds[5:], strict=True)
    )
    assert seconds[2] > 1
    assert 0.7 < sum(seconds) / chain.measured.seconds <= 1 + 1e-9
    assert (chain.state, chain.progress) == ("finished", 1)
    assert chain.measured.traffic.tolist() == chain.planned.traffic.tolist()
    assert not reports[0].spans  # which older hops give up
    assert reports[-1].spans

    found = json.loads(fetch(client, "distspmm.json?last=2"))
    assert [record["chain"] for record in found["products"]] == [chain.name] * 2
    (record,) = found["chains"]
    assert [tuple(hop.values()) for hop in record["hops"]] == list(chain.hops)
    assert record["diagnosis"] == chain.diagnosis
    assert [w["times"] for w in record["workers"]] == [t._asdict() for t in chain.times]


def test_hops_that_are_persisted_in_turn_are_a_chain_and_others_are_not(
    client, monkeypatch
):
    monkeypatch.setattr(chains, "MOST_HOPS", 3)
    A, x = operands()
    for _ in range(4):
        x = (A @ x + 1).persist()
    others = da.stack([A @ X, A @ (2 * X)]).persist()
    until(lambda: len(dsp.reports(client)) == 6)
    GATE.set()
    wait([x, others])
    assert [len(chains.runs_of(entry)) for entry in entries(client)] == [3, 1, 1, 1]


@pytest.mark.usefixtures("unfused")
def test_products_of_one_graph_begin_chains_of_their_own(client):
    A, B = operands()
    firsts = dask.persist(A @ (B + 1) / 2, A @ (B + 2) / 2)
    seconds = [(A @ x).persist() for x in firsts]
    until(lambda: len(dsp.reports(client)) == 4)
    GATE.set()
    wait(seconds)
    assert [len(chains.runs_of(entry)) for entry in entries(client)] == [2, 2]


@pytest.mark.usefixtures("unfused")
def test_the_hops_after_a_failure_are_not_run(client):
    A, x = dsp.prepare(M), da.from_array(X, (25, -1))
    for _ in range(5):
        x = A @ x.map_blocks(failing, meta=x._meta)
    with pytest.raises(KeyError):
        x.compute()
    until(lambda: dsp.reports(client)[-1].chain.state == "failed")
    states = [hop.state for hop in dsp.reports(client)[-1].chain.hops]
    assert states == ["failed"] + ["not run"] * 4


def test_svd_has_its_name_and_residuals_and_an_operator_is_finished(client):
    dsp.svd(A := dsp.prepare(M), 2, tol=1e-6)
    (report,) = (r for r in dsp.reports(client) if r.kind == "loop")
    assert report.name == "svd"
    assert report.hops[-1].residual <= 1e-6
    operator = dsp.aslinearoperator(A)
    assert_close(operator @ X, M @ X)
    report = dsp.reports(client)[-1]
    assert (report.name, report.state) == ("operator", "finished")


def test_a_loop_that_makes_no_product_shows_no_choices(client):
    count, _ = dsp.csgraph.connected_components(dsp.prepare(path(40)))
    assert (count, dsp.reports(client)[-1].planned.choices) == (1, {})


def test_a_solve_is_one_entry_with_its_residuals(client):
    L, b = path(400), np.arange(400.0)
    x = dsp.cg(L, b, rtol=1e-9).compute()
    (report,) = dsp.reports(client)
    assert (report.name, report.kind, report.state) == ("cg", "loop", "finished")
    assert report.hops[-1].last > 128 >= len(report.hops)
    assert [h.first for h in report.hops] == [1] + [
        h.last + 1 for h in report.hops[:-1]
    ]
    assert report.hops[1].residual > 1e-3
    assert report.hops[-1].residual == pytest.approx(
        np.linalg.norm(L @ x - b) / np.linalg.norm(b), abs=1e-9
    )
    assert min(times.multiplying for times in report.times) > 0


def test_a_loop_counts_its_bytes_and_is_seen_while_it_runs(client):
    def walk(A, x):
        A.progress("<half> way", np.inf)
        x = A.T @ (A @ (A @ x))
        from tests.diagnostics.helpers import GATE

        assert GATE.wait(60)
        return x

    GATE.clear()
    L = dsp.prepare(dsp.from_scipy(path(40), 10))
    with client.as_current(), contextlib.closing(ThreadPool(1)) as pool:
        call = pool.apply_async(dsp.spmd, (walk, L, da.ones((40, 3))))
        (report,) = until(lambda: [r for r in dsp.reports(client) if r.hops])
        assert (report.name, report.state) == ("spmd(walk)", "running")
        assert report.hops[-1].state == "running"
        GATE.set()
        call.get()
    # In each of the 3 hops, one row of 3 numbers goes each way between neighbours. That
    # between the nodes goes straight to the only rank that needs it.
    links = [[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0]]
    (record,) = json.loads(fetch(client, "distspmm.json"), parse_constant=pytest.fail)[
        "products"
    ]
    assert record["measured"]["traffic"] == (3 * 24 * np.array(links)).tolist()
    assert record["planned"]["bytes_between_nodes"] == 3 * 24 * 2


def test_a_stopwatch_lists_any_number_of_hops_in_few_rows():
    watch = Stopwatch()
    for n in range(1, 5001):
        watch.begin_hop()
        watch.residual = n
    hops = watch.hops()
    assert 64 <= len(hops) <= 128
    assert [hop.first for hop in hops] == [1] + [hop.last + 1 for hop in hops[:-1]]
    assert [hop.residual for hop in hops] == [hop.last for hop in hops]
    assert hops[-1].last == 5000


def test_a_product_that_was_built_before_the_client_is_reported(start):
    C = dsp.from_scipy(M, 25) @ da.from_array(X, (25, -1))
    client = start(dashboard=False)
    assert_close(C.compute(), M @ X)
    (report,) = dsp.reports(client)
    assert (report.name, report.state, len(report.workers)) == (C.name, "finished", 4)
    assert sum(times.multiplying for times in report.times) > 0


@pytest.mark.parametrize("where", ["before", "after", "loop"])
def test_a_failure_has_its_exception(client, where):
    A, B = operands()
    if where == "loop":
        call = lambda: dsp.spmd(lambda A: failing(None), A)  # noqa: E731
    elif where == "before":
        call = (A @ B.map_blocks(failing, meta=B._meta)).compute
    else:  # while the last chunk of the product still waits for its tile
        C = dsp.prepare(sp.eye_array(100)) @ B
        call = C.map_blocks(failing, meta=C._meta).sum().compute
    with pytest.raises(KeyError, match="bad tile"):
        call()
    (report,) = until(lambda: [r for r in dsp.reports(client) if r.state != "running"])
    assert (report.state, report.bound) == ("failed", "failure")
    assert "KeyError('<i id=bold>bad tile</i>')" in report.error
    assert report.error in report.diagnosis


@pytest.mark.parametrize("limit", ["_MOST_RUNS", "_MOST_PAIRS"])
def test_history_keeps_what_it_has_room_for(monkeypatch, limit):
    monkeypatch.setattr(chains, limit, 5 if limit == "_MOST_RUNS" else 5 * 4**2)
    note = Note([], dsp.plan(M, X, dsp.Topology(2, 2)))
    history, sizes = chains.History(), []
    for hops in (1, 3, 1, 1, 9, 1):
        before = []
        for _ in range(hops):
            history.add(run := Run("product", note, {}), before)
            before = [run]
        history.trim()
        sizes.append([len(chains.runs_of(entry)) for entry in history.entries])
    assert sizes == [[1], [1, 3], [1, 3, 1], [3, 1, 1], [9], [1]]
    assert not history.chains
