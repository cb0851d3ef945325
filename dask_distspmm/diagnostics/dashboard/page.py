"""The Bokeh page: a list of recent entries, and the hops, charts and plan of one.

An entry is a product, a chain of products or a loop. The page runs on the scheduler, and
reads the history that `diagnostics.reports` keeps there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bokeh.document import Document
from bokeh.events import DocumentReady
from bokeh.layouts import column, row
from bokeh.models import Button, ColumnDataSource, CustomJS, Div
from distributed.dashboard.components import add_periodic_callback
from distributed.dashboard.components.scheduler import BOKEH_THEME, env
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables
from distributed.scheduler import Scheduler
from tornado.ioloop import IOLoop

from dask_distspmm.diagnostics.dashboard import lists, markup
from dask_distspmm.diagnostics.dashboard.charts import (
    Hops,
    Split,
    Tiers,
    Timeline,
    Traffic,
)
from dask_distspmm.diagnostics.dashboard.plans import plan_tables
from dask_distspmm.diagnostics.reports.chains import Chain, runs_of
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.diagnostics.reports.runs import Run

#: As often as Dask's own pages are updated, and as a loop's ranks report.
_UPDATE_MILLISECONDS = 500


def mount(scheduler: Scheduler, prefix: str, name: str) -> None:
    """Add the page to the dashboard and its menu. Dask stops it with the scheduler."""
    variables = template_variables(scheduler)
    application = BokehApplication({f"/{name}": _fill}, scheduler, prefix, variables)
    application.initialize(IOLoop.current())
    application.start()
    scheduler.http_application.add_application(application)
    variables["pages"].append(name)  # the list from which every page makes its menu


def _fill(scheduler: Scheduler, variables: dict[str, Any], document: Document) -> None:
    page = Page(scheduler)
    page.update()
    add_periodic_callback(document, page, _UPDATE_MILLISECONDS)
    document.title = "Dask: Sparse products"
    document.add_root(page.root)
    document.js_on_event(DocumentReady, page.script)
    document.template = env.get_template("simple.html")
    document.template_variables.update(variables)
    document.theme = BOKEH_THEME


class Pace:
    """Skips updates until the browser has caught up, so that no backlog builds up.

    After each update the page sends a number, which the browser echoes on arrival.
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
        self.scheduler, self.history = scheduler, Reports.of(scheduler).history
        #: The entry that the user chose, and the chosen hop of it or else that entry again.
        self.chosen: tuple[Run | Chain, Run | Chain] | None = None
        #: The entry or hop that the charts show, and its report.
        self.shown: Run | Chain | None = None
        self.report: Report | None = None

        self.choice = ColumnDataSource(name="choice")
        self.choice.on_change("tags", self._choose)
        self.follow = Button(label="Follow the newest", disabled=True, name="follow")
        self.follow.on_click(lambda: self.choice.update(tags=[]))
        names = ("welcome", "entries", "hops", "heading", "totals", "plan")
        self.welcome, self.entries, self.hops, self.heading, self.totals, self.plan = (
            Div(
                name=name,
                disable_math=True,
                sizing_mode="stretch_width",
                stylesheets=[markup.STYLE, lists.STYLE],
                margin=(3, 5),
            )
            for name in names
        )
        for each in (self.entries, self.hops):
            each.update(height=140, styles={"overflow": "auto", "min-width": "0"})
        self.hops.update(sizing_mode="fixed", width=280)
        for each in (self.welcome, self.heading):
            each.styles = {
                "font-size": "14px",
                "min-width": "0",
                "overflow-wrap": "anywhere",
            }
        models = {"lists": [self.entries, self.hops], "choice": self.choice}
        self.script = CustomJS(args=models, code=lists.SCRIPT)
        self.charts = (Split(), Timeline(), Hops(), Traffic(), Tiers())
        figures = [chart.figure for chart in self.charts]
        self.pace, wide = Pace(), {"sizing_mode": "stretch_width"}
        self.root = column(
            self.welcome,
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
        """Show the row that the browser names. It stays even if the history drops it."""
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
        self.welcome.visible = not entries
        self.entries.visible = self.follow.visible = bool(entries)
        if not entries:
            self.welcome.text = markup.welcome(self.scheduler.address)
            self.hops.visible = False
            return
        entry, shown = self.chosen or (entries[-1], entries[-1])
        if isinstance(
            shown, Run
        ):  # a lone product may since have become part of a chain
            entry = self.history.chains.get(shown, entry)
        report = shown.report()
        self.entries.text = markup.entries(entries, entry)
        self.hops.update(text=(hops := markup.hops(entry, shown)), visible=bool(hops))
        self.heading.text = markup.heading(entry, shown, report)
        if report is self.report:
            return
        is_new, self.shown, self.report = shown is not self.shown, shown, report
        self.totals.text = markup.totals(report)
        self.plan.text = plan_tables(
            report.planned, [run.plan for run in runs_of(shown)]
        )
        for chart in self.charts:
            chart.figure.visible = chart.suits(report)
            if chart.figure.visible:
                chart.show(report, is_new)
