"""A fused chain in the reports and on the page: its progress, its end, and the advice."""

import dataclasses
import json

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.dashboard import markup
from dask_distspmm.diagnostics.reports.diagnosis import Clues, diagnose
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Times
from dask_distspmm.plan.plan import Choice
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch
from tests.diagnostics.helpers import GATE, M, X, failing, fetch
from tests.waiting import until


@pytest.fixture
def client(start):
    with dask.config.set({"distspmm.fuse": True, "distspmm.copies": 1}):
        yield (client := start(dashboard=False))
    GATE.set()
    until(lambda: not Reports.of(client.cluster.scheduler).running)


@pytest.fixture
def at_hop_11(monkeypatch):
    """Has the ranks call something as they begin it."""
    begin, calls = Stopwatch.begin_hop, [lambda: GATE.wait(60)]

    def begin_hop(watch, *kind):
        before = begin(watch, *kind)
        if watch.count == 11:
            calls[0]()
        return before

    GATE.clear()
    monkeypatch.setattr(Stopwatch, "begin_hop", begin_hop)
    return calls


def chain(x=None, **options):
    A, x = dsp.prepare(M / 100), da.from_array(X, (25, -1)) if x is None else x
    for _ in range(40):
        x = dsp.matmul(A, x, **options) / 2
    return x


def under_way(client):
    return until(lambda: [r for r in dsp.reports(client) if r.progress == 10 / 40])[0]


def listed(client):
    entries = Reports.of(client.cluster.scheduler).history.entries
    return markup.entries(entries, None)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_its_progress_is_that_of_its_hops(client, at_hop_11, reduce):
    plan = dsp.plan(x := chain(reduce=reduce))
    x, report = x.persist(), under_way(client)
    assert (report.name, report.kind, report.state) == ("chain", "loop", "running")
    assert report.hops[-1][1:3] == (11, "running")
    assert repr(report.planned).startswith("40 hops of (100 x 100")
    assert report.planned.traffic.tolist() == plan.traffic.tolist()
    for cell in ("fused chain of 40 hops", "25%, hop 11", "(100 x 100) @ (100 x 4)"):
        assert f"<td>{cell}</td>" in listed(client)
    (record,) = json.loads(fetch(client, "distspmm.json"))["products"]
    assert (record["progress"], record["planned"]["hops"]) == (0.25, 40)
    GATE.set()
    wait(x)
    (report,) = dsp.reports(client)
    assert (report.state, report.progress, report.hops[-1].last) == ("finished", 1, 40)
    assert "<td>finished</td><td>100%</td>" in listed(client)


def test_the_page_draws_it(client):
    pytest.importorskip("bokeh")
    from dask_distspmm.diagnostics.dashboard.page import Page

    chain().compute()
    (page := Page(client.cluster.scheduler)).update()
    assert "fused chain of 40 hops</b>: finished" in page.heading.text
    assert "40 hops of" in page.plan.text
    shown = {chart.figure.name for chart in page.charts if chart.figure.visible}
    assert shown >= {"split", "loop", "traffic", "tiers"}


def test_cancelled(client, at_hop_11):
    x = chain().persist()
    under_way(client)
    client.cancel(x)
    until(
        lambda: (
            [(r.state, r.progress) for r in dsp.reports(client)]
            == [("cancelled", 0.25)]
        )
    )


@pytest.mark.parametrize("where", ["a hop", "an input"])
def test_failed(client, at_hop_11, where):
    at_hop_11[0], x = lambda: failing(None), da.from_array(X, (25, -1))
    with pytest.raises(KeyError):
        chain(
            x.map_blocks(failing, meta=x._meta) if where == "an input" else x
        ).compute()
    (report,) = until(lambda: [r for r in dsp.reports(client) if r.state != "running"])
    assert report.state == "failed"
    assert report.progress <= 0.25
    assert "bad tile" in report.diagnosis


def advice(report, kind, workers=range(4), seconds=10.0, **choices):
    """If some workers had spent all seconds on one kind of thing, and moved many bytes."""
    idle = Times(*[0.0] * 6, seconds)
    busy = idle._replace(**{"idle": 0.0, kind: seconds})
    choices = report.planned.choices | {k: Choice(v, "") for k, v in choices.items()}
    traffic = np.full((4, 4), 1 << 30)
    staged = dataclasses.replace(
        report,
        planned=dataclasses.replace(report.planned, choices=choices),
        measured=dataclasses.replace(report.measured, seconds=seconds, traffic=traffic),
        times=tuple(busy if n in workers else idle for n in range(4)),
    )
    return diagnose(staged, Clues(making={"inputs": 10})).text


def test_the_advice_is_for_a_chain(client):
    chain().compute()
    (report,) = dsp.reports(client)
    for kind in Times._fields:
        for workers in (range(4), [2]):
            sentence = advice(report, kind, workers)
            assert not any(x in sentence for x in ("spmd", "row_cost", "call", "place"))
    assert "dsp.reorder" not in advice(report, "exchanging")  # it has priced an order
    assert advice(report, "multiplying", [0]).startswith("Worker")
    assert advice(report, "multiplying", [0], copies=2).startswith("Multiplying")


def test_an_unfused_chain_is_told_where_to_find_out_why(client):
    x = chain(fuse=False)
    assert "fuse=False" in dsp.plan(x).reasons["fuse"]
    x.compute()
    assert "dsp.plan" in advice(dsp.reports(client)[-1].chain, "idle", seconds=1.0)
