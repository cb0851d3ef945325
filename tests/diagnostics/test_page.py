"""The page in a real browser: while products, chains and loops run, and after."""

import contextlib
import dataclasses
import io
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.reports.loops import Loop
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Span
from dask_distspmm.diagnostics.reports.runs import Run
from dask_distspmm.runtime.records import Hop, Note
from tests.diagnostics import test_fused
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
)
from tests.diagnostics.page_tools import (
    IN_A_BROWSER,
    assert_numbers,
    charts,
    click,
    clipped,
    column,
    listed,
    page,
    resize,
    says,
    text_of,
    until,
    updated,
)
from tests.helpers import assert_close
from tests.runtime.test_options import hubs

Image = pytest.importorskip("PIL.Image", reason="Pillow comes with Bokeh")
pytestmark = IN_A_BROWSER
at_hop_11 = test_fused.at_hop_11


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


def test_the_page_follows_products_as_they_run(start):
    client = start(http_prefix="cluster")
    assert 'href="distspmm"' in fetch(client, "cluster/workers")
    with page(client, "cluster/") as tab:
        assert says(tab, "No product has run yet.")
        A, B = operands()
        C = dsp.matmul(A, B, **EVERY_STEP).persist()
        until(lambda: listed(tab) > [["product", "running", "0%"]])
        until(lambda: says(tab, "(100 x 100) @ (100 x 4)"))
        until(lambda: says(tab, f"{M.nnz:,}"))
        until(lambda: max(column(tab, "split-data", "right")[::7], default=0) > 0)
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
        until(lambda: text_of(tab, "heading").startswith("chain of 60 hops"))
        assert dsp.reports(client)[-1].chain.diagnosis in text_of(tab, "heading")
        assert tab.evaluate("inside('heading', '.bad').length") == 1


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

        # A loop's only spans are strays, such as a wait behind another task.
        loop = Reports.of(client.cluster.scheduler).history.entries[-1]
        report = loop.report()
        stray = Span(0, "queue", report.begun, report.begun + 1e-3)
        loop.final = dataclasses.replace(report, spans=(stray,), diagnosis="Strays.")
        updated(tab, lambda: says(tab, "Strays."))
        for width in (1400, 800):
            resize(tab, width)
            assert charts(tab) == {"split", "loop", "traffic", "tiers"}
            assert tab.evaluate("box('loop').width") > 0.4 * width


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


def example(tab):
    return tab.evaluate("inside('welcome', 'pre')[0].textContent")


def test_the_empty_page_has_code_that_fills_it(start, tmp_path):
    client = start(names=[0, 1])
    with page(client, size=(800, 720)) as tab:
        assert not charts(tab)
        assert not tab.evaluate("box('entries').height + box('follow').height")
        assert tab.evaluate("box('welcome').right") <= 800
        subprocess.run([sys.executable, "-c", example(tab)], check=True, cwd=tmp_path)
        updated(tab, lambda: listed(tab) == [["product", "finished", "100%"]])
        assert not tab.evaluate("box('welcome').height")
        assert {"split", "timeline"} <= charts(tab)


def test_its_code_uses_the_users_client_if_no_other_process_can_connect():
    with (
        Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0") as client,
        page(client) as tab,
    ):
        assert "inproc" not in example(tab)
        exec(example(tab), {})
        until(lambda: listed(tab) == [["product", "finished", "100%"]])


def test_a_fused_chain_is_watched_while_it_runs_and_after(start, at_hop_11):
    client, title = start(), "fused chain of 40 hops"
    at_hop_11[0] = lambda: GATE.wait(600)
    with (
        dask.config.set({"distspmm.fuse": True, "distspmm.copies": 1}),
        page(client) as tab,
    ):
        x = test_fused.chain().persist()
        updated(tab, lambda: listed(tab) == [[title, "running", "25%, hop 11"]])
        assert [row[0] for row in tab.evaluate("rows('hops')")] == [
            str(n) for n in range(11, 0, -1)
        ]
        assert column(tab, "loop-data", "hop") == [*range(1, 12)]
        assert "40 hops of (100 x 100" in text_of(tab, "plan")
        until(lambda: charts(tab) == {"split", "loop", "traffic", "tiers"})
        so_far = column(tab, "tiers-data", "bytes")[1]

        GATE.set()
        assert_close(x.compute(), np.linalg.matrix_power(M.toarray() / 200, 40) @ X)
        updated(tab, lambda: listed(tab) == [[title, "finished", "100%"]])
        (report,) = dsp.reports(client)
        planned, measured = report.planned, report.measured
        assert 0 < so_far < measured.bytes_between_nodes
        assert column(tab, "tiers-data", "bytes") == [
            *(planned.bytes_between_nodes, measured.bytes_between_nodes),
            *(planned.bytes_within_nodes, measured.bytes_within_nodes),
        ]
        assert column(tab, "loop-data", "hop") == [*range(1, 41)]
        assert len(tab.evaluate("rows('hops')")) == 40
        assert charts(tab) == {"split", "loop", "traffic", "tiers"}
        assert report.diagnosis in text_of(tab, "heading")
        assert all(
            reason in text_of(tab, "plan") for reason in planned.reasons.values()
        )


@pytest.mark.usefixtures("unfused")
def test_a_chain_of_unlike_products_shows_each_shape_and_plan(start):
    client, x = start(), da.from_array(X, (25, -1))
    wide, tall = dsp.prepare(M[:60]), dsp.prepare(M[:, :60])
    for granularity in ("fine", "fine", "coarse"):
        x = dsp.matmul(wide, x, granularity="fine", steps=1)
        x = dsp.matmul(tall, x, granularity=granularity, steps=1)
    x.compute()
    shapes = ["(60 x 100) @ (100 x 4)", "(100 x 60) @ (60 x 4)"]
    plans = "inside('plan', 'section').map(each => each.innerText)"
    with page(client, size=(800, 720)) as tab:
        assert tab.evaluate("rows('entries')")[0][-1].splitlines() == shapes
        total, *parts = tab.evaluate(plans)
        assert "6 hops" in total
        assert "@" not in total
        titles = [part.splitlines()[0] for part in parts]
        assert titles == ["Hops 1, 3, 5", "Hops 2, 4", "Hop 6"]
        assert "3 hops of (60 x 100" in parts[0]
        for part, granularity in zip(parts[1:], ("fine", "coarse"), strict=True):
            assert "@ (60 x 4)" in part
            assert f"granularity\t{granularity}" in part
        click(tab, "2")
        updated(tab, lambda: says(tab, "hop 2 of 6"))
        (part,) = tab.evaluate(plans)
        assert "(100 x 60" in part


def test_a_fused_chain_of_unlike_products_shows_each_shape(start):
    client, x, A = start(), da.from_array(X, (25, -1)), dsp.prepare(M[:60] / 100)
    with dask.config.set({"distspmm.fuse": True}):
        for _ in range(10):
            x = A.T @ (A @ x)
        x.compute()
    wide, tall = "(60 x 100) @ (100 x 4)", "(100 x 60) @ (60 x 4)"
    with page(client) as tab:
        (row,) = tab.evaluate("rows('entries')")
        assert (row[1], row[-1]) == ("fused chain of 20 hops", f"{wide}\n{tall}")
        assert says(tab, f"Hops 1, 3, …, 19: {wide}")
        assert says(tab, f"Hops 2, 4, …, 20: {tall}")
        assert says(tab, dsp.reports(client)[-1].planned.reasons["fuse"])


def test_long_shapes_and_any_state_or_bound_are_shown_whole(start):
    """The entries are played back, since such matrices would not fit here."""
    client, small = start(names=[0]), dsp.plan(M, X, dsp.Topology(1, 1))
    plan = dataclasses.replace(small, shape=(1_234_567_890, 1_234_567_890, 1024))
    history = Reports.of(client.cluster.scheduler).history
    cases = [
        ("finished", "", "No verdict yet.", ""),
        (
            "not converged",
            "<i id=bold>new</i>",
            "A <i id=bold>sentence</i>.",
            "warning",
        ),
        ("restarted", "restart", "It was restarted.", "warning"),
        ("failed", "failure", "It failed.", "bad"),
        ("paused", "", "", ""),
    ]
    name = "spmd(a_function_whose_name_is_far_too_long_for_one_line_of_a_narrow_list)"
    with page(client) as tab:
        colors = {}
        for state, bound, sentence, tone in cases:
            loop = Loop(name, Note(["tcp://127.0.0.1:1"], plan, name), {})
            loop.hops = lambda: (Hop(100_001, 200_000, "finished", 12.0, 1e-3),)
            loop.end("finished")
            outcome = {"state": state, "bound": bound, "diagnosis": sentence}
            loop.state, loop.final = (
                state,
                dataclasses.replace(loop.report(), **outcome),
            )
            history.add(loop)
            updated(tab, lambda s=state: [row[1] for row in listed(tab)[:1]] == [s])
            heading = text_of(tab, "heading")
            assert heading.startswith(f"{name}: {state}, ")
            assert heading.endswith(bound + sentence)
            assert tab.evaluate("inside('heading', '.bound').length") == bool(bound)
            for part in ("inside('heading', 'b')", "inside('entries', 'td')"):
                color = tab.evaluate(f"getComputedStyle({part}[0]).color")
                assert colors.setdefault(tone, color) == color
        assert len(set(colors.values())) == 3
        for width in (800, 1080, 1200, 1400):
            resize(tab, width)
            shapes = {row[-1] for row in tab.evaluate("rows('entries')")}
            assert shapes == {
                "(1,234,567,890 x 1,234,567,890) @ (1,234,567,890 x 1,024)"
            }
            assert clipped(tab, "entries") == clipped(tab, "hops") == []
            assert tab.evaluate("box('follow').right") <= width


@pytest.mark.usefixtures("unfused")
def test_the_lists_are_worked_by_keyboard_while_they_change(start):
    client = start()
    dsp.matmul(M, X).compute()

    def focus():
        """The list that has the focus, and the first two cells of the row."""
        return tab.evaluate(
            "focused().matches('tr') &&"
            "[focused().closest('[role=grid]').ariaLabel, ...cells(focused()).slice(0, 2)]"
        )

    def redrawn():
        tab.evaluate("window.before = focused(); 0")
        until(lambda: not tab.evaluate("before.isConnected"))

    with page(client) as tab:
        x = gated_chain(20, gate=13).persist()
        updated(tab, lambda: listed(tab)[0][2].endswith("hop 13"))
        until(lambda: tab.press("Tab") or focus())  # past Dask's menu
        assert focus()[::2] == ["Entries", "chain of 20 hops"]
        tab.press("ArrowDown")
        redrawn()
        assert focus()[::2] == ["Entries", "product"]
        assert tab.evaluate("getComputedStyle(focused()).outlineStyle") == "solid"
        assert tab.evaluate("focused().ariaSelected") == "false"
        tab.press("Enter")
        updated(tab, lambda: text_of(tab, "heading").startswith("product: finished"))
        assert tab.evaluate("focused().ariaSelected") == "true"
        tab.press("Home", " ")
        updated(tab, lambda: text_of(tab, "heading").startswith("chain of 20 hops"))

        tab.press("Tab")
        assert focus() == ["Hops", "14 to 20", "waiting"]
        from_the_bottom = "box('hops').bottom - focused().getBoundingClientRect().top"
        tab.press("End", "ArrowUp", " ")
        updated(tab, lambda: says(tab, "hop 2 of 20"))
        redrawn()
        assert focus() == ["Hops", "2", "finished"]
        assert 0 < tab.evaluate(from_the_bottom) < 140
        assert tab.evaluate("scrollY") == 0
        GATE.set()  # the new rows go above the focused one
        wait(x)
        updated(tab, lambda: len(tab.evaluate("rows('hops')")) == 20)
        assert focus() == ["Hops", "2", "finished"]
        assert 0 < tab.evaluate(from_the_bottom) < 140
        tab.press("Shift+Tab")
        assert focus()[0] == "Entries"

        # Once the focus has left the lists, their updates don't take it back.
        tab.press("Tab", "Tab")
        dsp.matmul(M, 2 * X).compute()
        updated(tab, lambda: len(listed(tab)) == 3)
        assert tab.evaluate("focused().textContent") == "Follow the newest"
        tab.press("Enter")
        until(lambda: text_of(tab, "heading").startswith("product:"))
