"""The page in a real browser, during a product and after it."""

import contextlib
import io

import numpy as np
import pytest
from dask.utils import format_bytes
from distributed import wait

import dask_distspmm as dsp
from tests.dashboard.browser import CHROMIUM, browser
from tests.dashboard.helpers import (
    EVERY_STEP,
    GATE,
    NAMES,
    M,
    X,
    fetch,
    operands,
    unrouted,
    url,
)
from tests.helpers import assert_close
from tests.waiting import until

pytest.importorskip("bokeh", reason="the page needs Bokeh")
Image = pytest.importorskip("PIL.Image", reason="Pillow comes with Bokeh")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH"),
]

#: Bokeh keeps its elements in shadow trees.
TOOLS = """
window.model = name => Bokeh.documents[0].get_model_by_name(name)
window.elements = (root = document) => [...root.querySelectorAll("*")].flatMap(
    e => [e, ...(e.shadowRoot ? elements(e.shadowRoot) : [])])
window.texts = () => elements().filter(e => !e.matches("script, style")).flatMap(
    e => [...e.childNodes].filter(n => n.nodeType == 3).map(n => n.data))
window.spot = (name, x, y) => {
    const view = Bokeh.index.find_one(model(name)), box = view.el.getBoundingClientRect()
    return [box.x + view.frame.x_scale.compute(x), box.y + view.frame.y_scale.compute(y)]
}
window.middle = text => {
    const box = elements().find(e => !e.children.length && e.textContent == text)
        .getBoundingClientRect()
    return [box.x + box.width / 2, box.y + box.height / 2]
}
"""
CLICK = ("mousePressed", "mouseReleased")


def column(tab, source, name):
    return tab.evaluate(f"Array.from(model({source!r}).data[{name!r}])")


def says(tab, text):
    return any(text in each for each in tab.evaluate("texts()"))


def assert_numbers(tab, report):
    planned, measured = report.planned, report.measured
    traffic = "Array.from(model('traffic-data').data.bytes[0])"
    until(lambda: column(tab, "load-data", "busy_seconds") == list(report.busy))
    assert tab.evaluate(traffic) == measured.traffic.ravel().tolist()
    assert column(tab, "tiers-data", "bytes")[:5] == [
        planned.bytes_between_nodes,
        measured.bytes_between_nodes,
        planned.bytes_of_all_gather,
        planned.bytes_within_nodes,
        measured.bytes_within_nodes,
    ]
    phases = ("pack", "transfer", "relay", "multiply", "reduce", "prepare")
    stops = sorted(span.stop - report.started for span in report.spans)
    until(
        lambda: (
            sorted(s for p in phases for s in column(tab, f"timeline-{p}-data", "stop"))
            == stops
        )
    )
    until(lambda: all(says(tab, reason) for reason in set(planned.reasons.values())))


def assert_drawn(tab, report):
    """The pixels where the numbers should put something have its colour."""
    traffic, busiest = report.measured.traffic, int(np.argmax(report.busy))
    sender, receiver = np.unravel_index(traffic.argmax(), traffic.shape)
    relay = max(
        (span for span in report.spans if span.step == "relay"),
        key=lambda span: span.stop - span.start,
    )
    tab.evaluate(
        "model('timeline').x_range.setv("
        f"{{start: {relay.start - report.started}, end: {relay.stop - report.started}}})"
    )
    during = (relay.start + relay.stop) / 2 - report.started
    half = report.measured.bytes_between_nodes / 2
    expected = {
        f"'traffic', {receiver}, {sender}": "08306b",
        "'traffic', 0, 0": "f7fbff",
        f"'tiers', {half}, ['between nodes', 'measured']": "0072b2",
        f"'load', {report.busy[busiest] / 2}, {busiest}": "0072b2",
        f"'timeline', {during}, {relay.worker + 0.08}": "cc79a7",
    }

    def drawn():
        image = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
        spots = {where: tab.evaluate(f"spot({where})") for where in expected}
        return {k: bytes(image.getpixel(tuple(xy))).hex() for k, xy in spots.items()}

    with contextlib.suppress(AssertionError):
        until(lambda: drawn() == expected)
    assert drawn() == expected


def test_the_page_follows_products_as_they_run(start):
    client = start(http_prefix="cluster")
    assert 'href="distspmm"' not in fetch(client, "cluster/workers")
    A, B = operands()
    C = dsp.matmul(A, B, **EVERY_STEP).persist()
    assert 'href="distspmm"' in fetch(client, "cluster/workers")
    with browser() as tab:
        try:
            tab.call("Page.navigate", url=url(client, "cluster/distspmm"))
            until(lambda: tab.evaluate("!!window.Bokeh?.documents?.[0]?.is_idle"), 90)
            tab.evaluate(f"{TOOLS}; 0")
            until(lambda: column(tab, "products", "progress") > ["0%"])
            assert column(tab, "products", "state") == ["running"]
            until(lambda: says(tab, "(100 x 100) @ (100 x 4)"))
            until(lambda: says(tab, f"{M.nnz:,}"))
        finally:
            GATE.set()
        assert_close(C.compute(), M @ X)
        (first,) = dsp.reports(client)
        until(lambda: column(tab, "products", "state") == ["finished"])
        cells = {"finished", "100%", format_bytes(first.measured.bytes_between_nodes)}
        until(lambda: cells <= set(tab.evaluate("texts()")))
        assert_numbers(tab, first)
        assert_drawn(tab, first)

        names = column(tab, "load-data", "name")
        assert sorted(names) == sorted(NAMES)
        for n, name in enumerate(names):
            tab.mouse(*tab.evaluate(f"spot('load', {first.busy[n] / 2}, {n})"))
            until(lambda name=name: says(tab, name))
            assert not tab.evaluate("elements().some(e => e.id == 'bold')")

        # A product that was clicked on stays, until the button lets the next one in.
        tab.mouse(*tab.evaluate("middle('finished')"), *CLICK)
        until(lambda: not tab.evaluate("model('follow').disabled"))
        wait(unrouted().persist())
        until(lambda: column(tab, "products", "state") == ["finished"] * 2)
        until(lambda: tab.evaluate("[...model('products').selected.indices]") == [1])
        assert_numbers(tab, first)
        tab.mouse(*tab.evaluate("middle('Follow the newest')"), *CLICK)
        assert_numbers(tab, dsp.reports(client)[-1])

        assert not tab.errors
        here = url(client, "cluster/")
        assert not [r for r in tab.requests if not r.startswith((here, "data:"))]
