"""The JSON, Dask's own views, and a scheduler that has no page."""

import asyncio
import json
import subprocess
import sys
from urllib.error import HTTPError

import dask
import pytest
from distributed import Scheduler, get_task_stream, span, wait
from tornado.httpclient import AsyncHTTPClient

import dask_distspmm as dsp
from tests.diagnostics.helpers import (
    EVERY_STEP,
    GATE,
    NAMES,
    X,
    fetch,
    operands,
    unrouted,
)
from tests.waiting import until


def products(client, query=""):
    text = fetch(client, f"distspmm.json{query}")
    return json.loads(text, parse_constant=pytest.fail)["products"]


def test_the_json_has_the_reports_with_or_without_a_dashboard(start):
    client = start(dashboard=False)
    A, B = operands()
    GATE.set()
    assert products(client) == []
    dsp.matmul(A, B, **EVERY_STEP).compute()
    unrouted().compute()
    records = products(client)
    for record, report in zip(records, dsp.reports(client), strict=True):
        assert (record["name"], record["state"]) == (report.name, "finished")
        for side in ("planned", "measured"):
            figures = getattr(report, side)
            assert record[side].pop("traffic") == figures.traffic.tolist()
            assert record[side] == figures.to_dict()
        assert [tuple(s.values()) for s in record["spans"]] == list(report.spans)
        assert [w["address"] for w in record["workers"]] == list(report.workers)
        assert [w["node"] for w in record["workers"]] == [0, 0, 1, 1]
        assert {w["name"] for w in record["workers"]} == set(NAMES)
    # Each worker lacks half of B that is on the other node, and a quarter next door.
    assert list(records[0]["all_gather"].values()) == [2 * X.nbytes, X.nbytes]
    assert records[1]["planned"]["shape"] == [100, None, 4]
    assert [r["name"] for r in products(client, "?last=1")] == [records[1]["name"]]
    assert [len(products(client, f"?last={n}")) for n in (0, 3)] == [0, 2]
    with pytest.raises(HTTPError, match="last must be a number"):
        products(client, "?last=-1")
    assert "pip install bokeh" in fetch(client, "distspmm")


def test_each_product_is_a_span_of_tasks_with_plain_names(start):
    client = start(dashboard=False)
    spans = client.cluster.scheduler.extensions["spans"]
    A, B = operands()
    GATE.set()
    with get_task_stream() as stream:
        dsp.matmul(A, B, **EVERY_STEP).compute()
    names = {dask.utils.key_split(task["key"]) for task in stream.data}
    assert {f"spmm-{s}" for s in ("cut", "cover", "routes", "multiply")} <= names
    steps = {span.step for span in dsp.reports(client)[0].spans}
    assert {"pack", "relay", "multiply", "reduce"} <= steps
    with span("mine"):
        wait((A @ (A @ B)).persist())

    tag = "spmm (100 x 100) @ (100 x 4)"
    found = spans.spans_search_by_tag[tag]
    assert [s.name for s in found] == [("default", tag), ("mine", tag), ("mine", tag)]
    for each, report in zip(found, dsp.reports(client), strict=True):
        assert report.name in {group.name for group in each.groups}
        assert each.done
        assert each.parent.start <= each.start <= each.stop <= each.parent.stop
    assert found[0].all_durations["compute"] == pytest.approx(
        sum(dsp.reports(client)[0].busy), abs=2e-4
    )
    until(lambda: any("spmm-multiply" in k for k in found[0].cumulative_worker_metrics))


def test_the_plugins_and_plans_need_neither_bokeh_nor_matplotlib():
    script = """
import sys
sys.modules["bokeh"] = sys.modules["matplotlib"] = None
import numpy, pytest, scipy.sparse, distributed, dask_distspmm as dsp
operands = scipy.sparse.eye_array(3), numpy.ones(3)
with distributed.Client(processes=False, dashboard_address="127.0.0.1:0") as client:
    assert dsp.reports(client) == []
    with pytest.raises(ImportError, match="pip install matplotlib"):
        dsp.plan(*operands).plot()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_page_sends_nothing_new_until_its_browser_has_caught_up():
    pytest.importorskip("bokeh", reason="the page needs Bokeh")
    from dask_distspmm.diagnostics.dashboard.page import Pace

    pace, refreshed = Pace(), []
    for tick, seen in enumerate([0, 0, 0, 1, 3, 4], 1):
        pace.seen.tags = [seen]
        pace.tick(lambda tick=tick: refreshed.append(tick))
        assert pace.sent.tags == [tick]
    assert refreshed == [1, 4, 6]


def test_a_preloaded_scheduler_answers_before_any_client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    async def answer():
        async with Scheduler(preload=["dask_distspmm"], **settings) as scheduler:
            address = f"http://127.0.0.1:{scheduler.http_server.port}/distspmm.json"
            return (await AsyncHTTPClient().fetch(address)).body

    routes = "distributed.scheduler.http.routes"
    with dask.config.set({routes: list(dask.config.get(routes))}):
        assert json.loads(asyncio.run(answer())) == {"products": [], "chains": []}
