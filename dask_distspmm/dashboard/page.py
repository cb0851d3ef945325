"""The Bokeh page: a table of recent products, and the charts of one of them."""

from __future__ import annotations

import html
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models import Button, ColumnDataSource, CustomJS, DataTable, Div, TableColumn
from dask.utils import format_bytes, format_time
from distributed.dashboard.components import add_periodic_callback
from distributed.dashboard.components.scheduler import BOKEH_THEME, env
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables
from tornado.ioloop import IOLoop

from dask_distspmm.dashboard.charts import Load, Tiers, Timeline, Traffic
from dask_distspmm.dashboard.records import reports_plugin, workers_of
from dask_distspmm.plan.plan import shapes_of
from dask_distspmm.run.cluster.measuring import Report

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler

_MILLISECONDS = 500
#: The table's columns, and their shares of its width.
_COLUMNS = {
    "started": 70,
    "product": 170,
    "shapes": 240,
    "nonzeros": 90,
    "state": 70,
    "progress": 60,
    "time": 80,
    "between nodes": 100,
    "within nodes": 100,
}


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
        self.scheduler = scheduler
        #: Newest first, and the row of each by its ``id``.
        self.reports: list[Report] = []
        self.rows: dict[int, tuple[str, ...]] = {}
        #: The product that was clicked on, if any, and the one in the charts.
        self.chosen: Report | None = None
        self.shown: Report | None = None

        self.products = ColumnDataSource({c: [] for c in _COLUMNS}, name="products")
        self.products.selected.on_change("indices", self._choose)
        table = DataTable(
            source=self.products,
            columns=[
                TableColumn(field=c, title=c, width=w) for c, w in _COLUMNS.items()
            ],
            index_position=None,
            sortable=False,
            reorderable=False,
            height=135,
            sizing_mode="stretch_width",
        )
        # Bokeh redraws a table only when the number of its rows has changed.
        redraw = CustomJS(args={"view": table.view}, code="view.change.emit()")
        self.products.js_on_change("data", redraw)
        self.follow = Button(label="Follow the newest", disabled=True, name="follow")
        self.follow.on_click(lambda: self.products.selected.update(indices=[]))
        self.heading, self.plan = (
            Div(name=name, disable_math=True, sizing_mode="stretch_width")
            for name in ("heading", "plan")
        )
        self.heading.update(
            text="No product has run yet.", styles={"font-size": "15px"}
        )
        self.charts = (Traffic(), Tiers(), Load(), Timeline())
        self.pace = Pace()
        *upper, timeline = (chart.figure for chart in self.charts)
        self.root = column(
            table,
            row(self.heading, self.follow, sizing_mode="stretch_width"),
            row(*upper, sizing_mode="stretch_width"),
            timeline,
            self.plan,
            sizing_mode="stretch_width",
            tags=[self.pace.sent],  # which puts it in the document
        )

    def update(self) -> None:
        self.pace.tick(self._refresh)

    def _refresh(self) -> None:
        reports = reports_plugin(self.scheduler).reports()[::-1]
        if list(map(id, reports)) != list(self.rows):
            self.rows = {id(r): self.rows.get(id(r)) or _row(r) for r in reports}
            self.reports = reports
            cells = zip(*self.rows.values(), strict=True)
            self.products.data = dict(zip(_COLUMNS, map(list, cells), strict=True))
            if (
                self.chosen
            ):  # which moves down as products arrive, and at last drops off
                chosen = (self.chosen.name, self.chosen.started)
                self.products.selected.indices = [
                    n for n, r in enumerate(reports) if (r.name, r.started) == chosen
                ]
        self._show()

    def _choose(self, attr: str, old: list[int], new: list[int]) -> None:
        self._show()

    def _show(self) -> None:
        indices = [n for n in self.products.selected.indices if n < len(self.reports)]
        self.chosen = self.reports[indices[0]] if indices else None
        self.follow.disabled = not self.chosen
        report = self.chosen or next(iter(self.reports), None)
        if report is None or report is self.shown:
            return
        before, self.shown, measured = self.shown, report, report.measured
        self.heading.text = (
            f"<b>{html.escape(report.name)}</b>: {report.state}, "
            f"{measured.n_tasks:,} tasks in {format_time(measured.seconds)}"
        )
        if before and _stage(before) == _stage(report):
            return
        self.plan.text = f"As planned: {report.planned._repr_html_()}"
        workers = workers_of(report, self.scheduler)
        for chart in self.charts:
            chart.show(report, workers)


def _stage(report: Report) -> tuple[Any, ...]:
    """What differs whenever the charts would."""
    measured = report.measured
    return report.name, report.started, measured.n_tasks, int(measured.traffic.sum())


def _row(report: Report) -> tuple[str, ...]:
    plan, measured = report.planned, report.measured
    return (
        time.strftime("%H:%M:%S", time.localtime(report.started)),
        report.name,
        shapes_of(plan),
        "unknown" if plan.nnz is None else f"{plan.nnz:,}",
        report.state,
        f"{int(report.progress * 100)}%",
        format_time(measured.seconds),
        format_bytes(measured.bytes_between_nodes),
        format_bytes(measured.bytes_within_nodes),
    )
