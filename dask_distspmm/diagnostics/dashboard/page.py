"""The Bokeh page: lists of recent entries and their hops, and the charts of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models import Button, ColumnDataSource, CustomJS, Div
from distributed.dashboard.components import add_periodic_callback
from distributed.dashboard.components.scheduler import BOKEH_THEME, env
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables
from distributed.scheduler import Scheduler
from tornado.ioloop import IOLoop

from dask_distspmm.diagnostics.dashboard import markup
from dask_distspmm.diagnostics.dashboard.charts import (
    Hops,
    Split,
    Tiers,
    Timeline,
    Traffic,
)
from dask_distspmm.diagnostics.reports.chains import Chain, runs_of
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.diagnostics.reports.runs import Run

_MILLISECONDS = 500


def mount(scheduler: Scheduler, prefix: str, name: str) -> None:
    """Dask stops every application of its HTTP server when the scheduler closes."""
    variables = template_variables(scheduler)
    application = BokehApplication({f"/{name}": _fill}, scheduler, prefix, variables)
    application.initialize(IOLoop.current())
    application.start()
    scheduler.http_application.add_application(application)
    variables["pages"].append(name)  # the list from which every page makes its menu


def _fill(scheduler: Scheduler, variables: dict[str, Any], document: Document) -> None:
    page = Page(scheduler)
    page.update()
    add_periodic_callback(document, page, _MILLISECONDS)
    document.title = "Dask: Sparse products"
    document.add_root(page.root)
    document.template = env.get_template("simple.html")
    document.template_variables.update(variables)
    document.theme = BOKEH_THEME


class Pace:
    """Has a page wait for its browser, which would else fall ever further behind.

    Each tick's number follows that tick's changes, and the browser sends it back.
    """

    def __init__(self) -> None:
        self.sent, self.seen = (ColumnDataSource(tags=[0]) for _ in range(2))
        echo = CustomJS(args={"seen": self.seen}, code="seen.tags = [...cb_obj.tags]")
        self.sent.js_on_change("tags", echo)
        self.awaited = 0

    def tick(self, refresh: Callable[[], None]) -> None:
        number = self.sent.tags[0] + 1
        if self.seen.tags[0] >= self.awaited:
            refresh()
            self.awaited = number
        self.sent.tags = [number]


class Page:
    """What one browser tab sees. Only what has changed is sent again."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.history = Reports.of(scheduler).history
        #: What was clicked on, if anything, after the entry that it is or is part of.
        self.chosen: tuple[Run | Chain, Run | Chain] | None = None
        #: What is in the charts, and its report.
        self.shown: Run | Chain | None = None
        self.report: Report | None = None

        self.choice = ColumnDataSource(name=markup.CHOICE)
        self.choice.on_change("tags", self._choose)
        self.follow = Button(label="Follow the newest", disabled=True, name="follow")
        self.follow.on_click(lambda: self.choice.update(tags=[]))
        self.entries, self.hops, self.heading, self.totals, self.plan = (
            Div(
                name=name,
                disable_math=True,
                sizing_mode="stretch_width",
                stylesheets=[markup.STYLE],
                margin=(3, 5),
            )
            for name in ("entries", "hops", "heading", "totals", "plan")
        )
        for each in (self.entries, self.hops):
            each.update(height=140, styles={"overflow": "auto", "min-width": "0"})
        self.hops.update(sizing_mode="fixed", width=280)
        self.heading.update(
            text="No product has run yet.",
            styles={"font-size": "14px", "min-width": "0"},
        )
        self.charts = (Split(), Timeline(), Hops(), Traffic(), Tiers())
        figures = [chart.figure for chart in self.charts]
        self.pace, wide = Pace(), {"sizing_mode": "stretch_width"}
        self.root = column(
            row(self.entries, self.hops, **wide),
            row(self.heading, self.follow, **wide),
            self.totals,
            row(*figures[:3], **wide),
            row(*figures[3:], **wide),
            self.plan,
            tags=[self.pace.sent, self.choice],  # which puts them in the document
            **wide,
        )

    def update(self) -> None:
        self.pace.tick(self._refresh)

    def _choose(self, attr: str, old: list[Any], new: list[Any]) -> None:
        """What is chosen stays, even when the scheduler has forgotten it."""
        entries = [*self.history.entries, *(self.chosen or ())[:1]]
        found = ((e, each) for e in entries for each in (e, *runs_of(e)))
        self.chosen = next((pair for pair in found if [pair[1].number] == new), None)
        self._refresh()

    def _refresh(self) -> None:
        entries = self.history.entries
        for chain in entries:
            if isinstance(chain, Chain) and not chain.final:
                chain.update()
        self.follow.disabled = not self.chosen
        if not entries:
            return
        entry, shown = self.chosen or (entries[-1], entries[-1])
        if isinstance(shown, Run):  # which may have become a hop since
            entry = self.history.chains.get(shown, entry)
        report = shown.report()
        self.entries.text = markup.entries(entries, entry)
        self.hops.update(text=(hops := markup.hops(entry, shown)), visible=bool(hops))
        self.heading.text = markup.heading(entry, shown, report)
        if report is self.report:
            return
        is_new, self.shown, self.report = shown is not self.shown, shown, report
        self.totals.text = markup.totals(report)
        self.plan.text = f"As planned: {report.planned._repr_html_()}"
        for chart in self.charts:
            chart.figure.visible = chart.suits(report)
            if chart.figure.visible:
                chart.show(report, is_new)
