"""The page in a real browser: while products, chains and loops run, and after."""

import contextlib
import io

import numpy as np
import pytest
import scipy.sparse as sp
from distributed import wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.runs import Run
from dask_distspmm.runtime.records import Note
from tests.diagnostics.browser import CHROMIUM, browser
from tests.diagnostics.helpers import (
    EVERY_STEP,
    GATE,
    NAMES,
    M,
    X,
    failing,
    fetch,
    gated_chain,
    operands,
    url,
)
from tests.helpers import assert_close
from tests.runtime.test_options import hubs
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
    const found = elements().find(e => !e.children.length && e.textContent == text)
    found.scrollIntoView({block: "center"})
    const box = found.getBoundingClientRect()
    return [box.x + box.width / 2, box.y + box.height / 2]
}
window.rows = name => [
    ...Bokeh.index.find_one(model(name)).shadow_el.querySelectorAll("tr:has(td)")
].map(row => [...row.cells].map(cell => cell.textContent))
window.box = name => Bokeh.index.find_one(model(name)).el.getBoundingClientRect().toJSON()
window.tick = () => Bokeh.documents[0].roots()[0].tags[0].tags[0]
"""
#: Bokeh sends each changed element in a message of its own. This spaces them out, so that
#: a test which reads a half-updated page fails every time, and not only on a busy machine.
SLOW_SOCKET = """{
    const {set} = Object.getOwnPropertyDescriptor(WebSocket.prototype, "onmessage")
    const pause = () => new Promise(resume => setTimeout(resume, 15))
    let queue = Promise.resolve()
    Object.defineProperty(WebSocket.prototype, "onmessage", {set(handle) {
        set.call(this, event => { queue = queue.then(pause).then(() => handle(event)) })
    }})
}"""
CLICK = ("mousePressed", "mouseReleased")


def column(tab, source, name):
    return tab.evaluate(f"Array.from(model({source!r}).data[{name!r}])")


def says(tab, text):
    return any(text in each for each in tab.evaluate("texts()"))


def updated(tab, condition):
    """Wait for ``condition``, and then for the rest of the update that met it."""
    until(condition)
    tick = tab.evaluate("tick()")
    until(lambda: tab.evaluate("tick()") > tick)


def assert_numbers(tab, report):
    planned, measured = report.planned, report.measured
    traffic = "Array.from(model('traffic-data').data.bytes[0])"
    waits = [times.waiting for times in report.times]
    updated(tab, lambda: column(tab, "split-data", "right")[::7] == waits)
    assert says(tab, report.diagnosis)
    assert tab.evaluate(traffic) == measured.traffic.ravel().tolist()
    assert column(tab, "tiers-data", "bytes")[:5] == [
        planned.bytes_between_nodes,
        measured.bytes_between_nodes,
        planned.bytes_of_all_gather,
        planned.bytes_within_nodes,
        measured.bytes_within_nodes,
    ]
    stops = sorted(span.stop - report.begun for span in report.spans)
    assert sorted(column(tab, "timeline-data", "stop")) == stops
    assert all(says(tab, reason) for reason in set(planned.reasons.values()))


def assert_drawn(tab, report):
    """The pixels where the numbers should put something have its colour."""
    traffic = report.measured.traffic
    sender, receiver = np.unravel_index(traffic.argmax(), traffic.shape)
    relay = max(
        (span for span in report.spans if span.step == "relay"),
        key=lambda span: span.stop - span.start,
    )
    tab.evaluate(
        "model('timeline').x_range.setv("
        f"{{start: {relay.start - report.begun}, end: {relay.stop - report.begun}}})"
    )
    during = (relay.start + relay.stop) / 2 - report.begun
    half = report.measured.bytes_between_nodes / 2
    expected = {
        f"'traffic', {receiver}, {sender}": "08306b",
        "'traffic', 0, 0": "f7fbff",
        f"'tiers', {half}, ['between nodes', 'measured']": "0072b2",
        f"'split', {report.times[0].waiting / 2}, 0": "f0e442",
        f"'timeline', {during}, {relay.worker + 0.14}": "d55e00",
    }

    def drawn():
        image = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
        spots = {where: tab.evaluate(f"spot({where})") for where in expected}
        return {k: bytes(image.getpixel(tuple(xy))).hex() for k, xy in spots.items()}

    with contextlib.suppress(AssertionError):
        until(lambda: drawn() == expected)
    assert drawn() == expected


@contextlib.contextmanager
def page(client, prefix="", size=(1280, 1000)):
    """Nothing on it may be an error, be fetched from elsewhere, or be a user's markup."""
    with browser(*size) as tab:
        try:
            tab.call("Page.enable")
            tab.call("Page.addScriptToEvaluateOnNewDocument", source=SLOW_SOCKET)
            tab.call("Page.navigate", url=url(client, f"{prefix}distspmm"))
            until(lambda: tab.evaluate("!!window.Bokeh?.documents?.[0]?.is_idle"), 90)
            tab.evaluate(f"{TOOLS}; 0")
            yield tab
        finally:
            GATE.set()
        assert not tab.errors
        assert not tab.evaluate("elements().some(e => e.id == 'bold')")
        here = url(client, prefix)
        assert not [r for r in tab.requests if not r.startswith((here, "data:"))]


def listed(tab):
    """Each entry's kind, state and progress."""
    return [row[1:4] for row in tab.evaluate("rows('entries')")]


def click(tab, text):
    until(lambda: text in tab.evaluate("texts()"))
    tab.mouse(*tab.evaluate(f"middle({text!r})"), *CLICK)


def test_the_page_follows_products_as_they_run(start):
    client = start(http_prefix="cluster")
    assert 'href="distspmm"' in fetch(client, "cluster/workers")
    with page(client, "cluster/") as tab:
        assert says(tab, "No product has run yet.")
        A, B = operands()
        C = dsp.matmul(A, B, **EVERY_STEP).persist()
        until(lambda: listed(tab) > [["product", "running", "0%"]])
        until(lambda: says(tab, "(100 x 100) @ (100 x 4)"))
        until(lambda: says(tab, f"{M.nnz:,}") and says(tab, "Waiting for B takes"))
        GATE.set()
        assert_close(C.compute(), M @ X)
        (first,) = dsp.reports(client)
        updated(tab, lambda: listed(tab) == [["product", "finished", "100%"]])
        assert_numbers(tab, first)
        assert_drawn(tab, first)  # which pans the timeline

        assert sorted(first.names) == sorted(NAMES)
        for n, name in enumerate(first.names):
            tab.mouse(
                *tab.evaluate(f"spot('split', {first.times[n].waiting / 2}, {n})")
            )
            until(lambda name=name: says(tab, name))

        # A product that was clicked on stays, until the button lets the next one in.
        click(tab, "finished")
        until(lambda: not tab.evaluate("model('follow').disabled"))
        wait(dsp.matmul(A, 2 * B, **EVERY_STEP).persist())
        updated(tab, lambda: listed(tab) == [["product", "finished", "100%"]] * 2)
        assert_numbers(tab, first)
        click(tab, "Follow the newest")
        assert_numbers(tab, second := dsp.reports(client)[-1])
        ends = "[model('timeline').x_range.start, model('timeline').x_range.end]"
        until(lambda: tab.evaluate(ends) == [0, second.measured.seconds])


@pytest.mark.usefixtures("unfused")
def test_a_chain_is_watched_and_clicked_while_it_runs_and_loses_a_worker(start):
    client = start()
    with page(client, size=(1280, 720)) as tab:
        x = gated_chain(60, gate=13).persist()
        at_the_gate = [["chain of 60 hops", "running", "20%, hop 13"]]
        updated(tab, lambda: listed(tab) == at_the_gate)
        assert [row[:2] for row in tab.evaluate("rows('hops')")] == [
            ["14 to 60", "waiting"],
            ["13", "running"],
            *([str(n), "finished"] for n in range(12, 0, -1)),
        ]
        assert column(tab, "timeline-data", "stop")
        for hop in range(1, 13):  # as the list is drawn again, with hop 13's time
            click(tab, str(hop))
            until(lambda hop=hop: says(tab, f"hop {hop} of 60"))
        click(tab, "1")
        until(lambda: says(tab, "hop 1 of 60"))
        before = tab.evaluate("rows('hops')")
        until(lambda: tab.evaluate("rows('hops')") != before)
        assert tab.evaluate("Bokeh.index.find_one(model('hops')).el.scrollTop") > 100

        # Of the four workers, the last waits at the gate.
        first = dsp.reports(client)[-1].workers[0]
        (worker,) = (w for w in client.cluster.workers.values() if w.address == first)
        client.sync(worker.close)
        until(lambda: listed(tab)[0][1] == "running, lost a worker")
        GATE.set()
        wait(x)
        updated(tab, lambda: listed(tab)[0][1:] == ["finished, lost a worker", "100%"])
        assert says(tab, "hop 1 of 60")
        assert len(tab.evaluate("rows('hops')")) == 60
        click(tab, "Follow the newest")
        until(lambda: says(tab, f"Worker {worker.name} was lost"))


def test_a_failure_and_a_solve(start):
    client = start()
    A, B = operands()
    GATE.set()
    with page(client, size=(800, 720)) as tab:
        with pytest.raises(KeyError):
            (A @ B.map_blocks(failing, meta=B._meta)).compute()
        updated(tab, lambda: [row[1] for row in listed(tab)] == ["failed"])
        assert says(tab, "KeyError('<i id=bold>bad tile</i>')")
        assert not tab.evaluate("model('traffic').visible")

        dsp.cg(
            sp.diags_array(np.arange(1.0, 101)) + sp.csr_array(np.ones((100, 100))), X
        )
        updated(tab, lambda: listed(tab)[0][:2] == ["cg", "finished"])
        hops = dsp.reports(client)[-1].hops
        assert tab.evaluate("rows('hops')")[0][-1] == f"{hops[-1].residual:.2e}"
        assert column(tab, "loop-data", "value")[-1] == hops[-1].residual
        assert tab.evaluate("box('loop').right") <= 800


def test_64_workers_on_8_nodes_fit_the_window(start):
    """Their product is played back, since so many workers would take long to start."""
    client, network = start(names=[0]), dsp.Topology(8, 8)
    plan = dsp.plan(hubs(640, 640), np.ones((640, 4)), network)
    workers = [f"tcp://10.0.0.{n // 8}:{40000 + n}" for n in range(64)]
    run = Run("product", Note(workers, plan), {})
    for n, worker in enumerate(workers):
        run.spend(worker, "multiply", run.started, run.started + 1e-5 * n)
        run.send(workers[n - 1], worker, 1000)
    run.end("finished")
    Reports.of(client.cluster.scheduler).history.add(run)
    for width in (1280, 800):
        with page(client, size=(width, 720)) as tab:
            assert len(column(tab, "split-data", "worker")) == 64 * 7
            names = ("entries", "heading", "follow", "split", "timeline", "tiers")
            boxes = {name: tab.evaluate(f"box({name!r})") for name in names}
            assert all(box["right"] <= width for box in boxes.values())
            assert boxes["timeline"]["bottom"] <= 720
            assert min(boxes[name]["width"] for name in names[3:]) > 300
