"""Open the dashboard's page in a real browser, and read and work it as a user would."""

import contextlib
import functools
import importlib.util

import pytest

from tests import waiting
from tests.diagnostics.browser import CHROMIUM, browser
from tests.diagnostics.helpers import GATE, url

#: The marks of every test that opens the page.
IN_A_BROWSER = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH"),
    pytest.mark.skipif(
        not importlib.util.find_spec("bokeh"), reason="the page needs Bokeh"
    ),
]
#: On a busy machine, a browser takes its time.
until = functools.partial(waiting.until, seconds=90)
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
window.inside = (name, selector) => [
    ...Bokeh.index.find_one(model(name)).shadow_el.querySelectorAll(selector)]
window.cells = row => [...row.cells].map(cell => cell.textContent)
window.rows = name => inside(name, "tr:has(td)").map(cells)
window.clipped = name => inside(name, "td").filter(cell =>
    cell.scrollWidth > cell.clientWidth + 1 || cell.getBoundingClientRect().right >
        box(name).left + Bokeh.index.find_one(model(name)).el.clientWidth + 1
).map(cell => cell.textContent)
window.focused = (e = document.activeElement) =>
    e.shadowRoot?.activeElement ? focused(e.shadowRoot.activeElement) : e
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
    assert report.diagnosis in text_of(tab, "heading")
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


def page(client, prefix="", size=(1280, 1000)):
    """The page of a cluster in this process."""
    return page_at(url(client, prefix), size)


@contextlib.contextmanager
def page_at(dashboard, size=(1280, 1000)):
    """Nothing on it may be an error, be fetched from elsewhere, or be a user's markup."""
    with browser(*size) as tab:
        try:
            tab.call("Page.enable")
            tab.call("Page.addScriptToEvaluateOnNewDocument", source=SLOW_SOCKET)
            tab.call("Page.navigate", url=f"{dashboard}distspmm")
            until(lambda: tab.evaluate("!!window.Bokeh?.documents?.[0]?.is_idle"))
            tab.evaluate(f"{TOOLS}; 0")
            yield tab
        finally:
            GATE.set()
        assert not tab.errors
        assert not tab.evaluate("elements().some(e => e.id == 'bold')")
        assert not [r for r in tab.requests if not r.startswith((dashboard, "data:"))]


def listed(tab):
    """Each entry's kind, state and progress."""
    return [row[1:4] for row in tab.evaluate("rows('entries')")]


def click(tab, text):
    until(lambda: text in tab.evaluate("texts()"))
    tab.mouse(*tab.evaluate(f"middle({text!r})"), *CLICK)


def clipped(tab, name):
    """The cells of a list that stick out of it or are cut short."""
    return tab.evaluate(f"clipped({name!r})")


def text_of(tab, name):
    return tab.evaluate(f"inside({name!r}, '.bk-clearfix')[0].textContent")


def charts(tab):
    """The names of the charts that take up room."""
    names = ("split", "timeline", "loop", "traffic", "tiers")
    return {name for name in names if tab.evaluate(f"box({name!r}).width")}


def resize(tab, width):
    tab.resize(width, 900)
    until(lambda: width - 60 < tab.evaluate("box('totals').right") <= width)
