import dataclasses
from itertools import combinations

import pytest
from distributed import wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.dashboard.plans import distinct_shapes, plan_tables
from dask_distspmm.diagnostics.reports.report import Span
from dask_distspmm.plan.plan import total_plan
from tests.diagnostics.helpers import M, X, unrouted

pytest.importorskip("bokeh", reason="the charts need Bokeh")


def test_steps_of_different_threads_do_not_hide_each_other(start):
    from dask_distspmm.diagnostics.dashboard.charts import Timeline

    threads = [
        ("local", "accumulate", "multiply", "sum", "tile"),
        ("pack", "relay", "widen", "partial", "reduce", "add"),
        ("transfer",),
    ]
    client = start()
    wait(unrouted().persist())
    spans = tuple(Span(1, step, 0.0, 1.0) for steps in threads for step in steps)
    timeline = Timeline()
    timeline.show(dataclasses.replace(dsp.reports(client)[-1], spans=spans), True)
    data = timeline.source.data
    ends = zip(data["top"], data["bottom"], strict=True)
    boxes = dict(zip(data["step"], ends, strict=True))
    assert all(0.5 < top < bottom < 1.5 for top, bottom in boxes.values())
    for upper, lower in combinations(threads, 2):
        assert max(boxes[s][1] for s in upper) <= min(boxes[s][0] for s in lower)


def test_a_chain_of_very_many_shapes_lists_only_the_first():
    plan = dsp.plan(M, X, dsp.Topology(1, 2))
    hops = [dataclasses.replace(plan, shape=(100, 100, n)) for n in range(1, 31)]
    assert distinct_shapes(hops).splitlines() == [
        "(100 x 100) @ (100 x 1)",
        "(100 x 100) @ (100 x 2)",
        "and 28 other shapes",
    ]
    tables = plan_tables(total_plan(hops), hops)
    assert "Hop 20<" in tables
    assert "Hop 21<" not in tables
    assert "And 10 more." in tables
