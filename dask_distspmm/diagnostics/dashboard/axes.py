"""Axes that the charts share: of workers, of seconds and of bytes."""

from __future__ import annotations

from typing import Any

from bokeh.models import ColumnDataSource, CustomJSTickFormatter, FixedTicker, Range1d

from dask_distspmm.diagnostics.reports.report import Report

#: With more workers than this, there is room to label only the first of each node.
MOST_LABELS = 16
#: Longer names of workers are cut, or their labels would squeeze the chart.
_LONGEST_NAME = 14
_SECONDS = """
const most = Math.max(...ticks.map(Math.abs))
const [size, unit] = most >= 1 ? [1, "s"] : most >= 1e-3 ? [1e-3, "ms"] : [1e-6, "µs"]
return `${+(tick / size).toPrecision(6)} ${unit}`
"""
_BYTES = """
const power = Math.min(Math.floor(Math.log2(Math.max(tick, 1)) / 10), 4)
const unit = ["B", "kiB", "MiB", "GiB", "TiB"][power]
return `${+(tick / 1024 ** power).toPrecision(3)} ${unit}`
"""


def in_seconds() -> CustomJSTickFormatter:
    return CustomJSTickFormatter(code=_SECONDS)


def in_bytes() -> CustomJSTickFormatter:
    return CustomJSTickFormatter(code=_BYTES)


class WorkerAxis:
    """An axis labelled with the workers' names, with a line between nodes."""

    def __init__(self, chart: Any, vertical: bool, label: str | None = None) -> None:
        self.range, self.ticker, self.vertical = Range1d(0, 1), FixedTicker(), vertical
        self.borders = ColumnDataSource({"at": []})
        self.workers: tuple[Any, ...] = ()
        # Not `major_label_overrides`, in which Bokeh would take a name for mathematics.
        self.names = CustomJSTickFormatter(
            args={"names": []}, code="return names[tick]"
        )
        style = {"source": self.borders, "line_color": "#555555", "level": "overlay"}
        if vertical:
            chart.y_range = self.range
            chart.hspan(y="at", **style)
        else:
            chart.x_range = self.range
            chart.vspan(x="at", **style)
        self.axis = axis = chart.yaxis[0] if vertical else chart.xaxis[0]
        axis.update(ticker=self.ticker, axis_label=label, formatter=self.names)

    def show(self, report: Report) -> None:
        network = report.measured.topology
        if (workers := (network.sizes, report.names)) == self.workers:
            return
        self.workers, count = workers, network.workers
        ends = (count - 0.5, -0.5) if self.vertical else (-0.5, count - 0.5)
        self.range.update(
            start=ends[0], end=ends[1], reset_start=ends[0], reset_end=ends[1]
        )
        self.names.args = {"names": [*map(_shortened, report.names)]}
        if not self.vertical:
            is_short = max(map(len, report.names), default=0) <= 2
            self.axis.major_label_orientation = "horizontal" if is_short else "vertical"
        few = count <= MOST_LABELS or network.nodes == 1
        ticks = list(range(count)) if few else network.firsts
        self.ticker.ticks = ticks[:: -(-len(ticks) // MOST_LABELS)]
        self.borders.data = {"at": [first - 0.5 for first in network.firsts[1:]]}


def _shortened(name: str) -> str:
    """Keep the end of a long name, since that is where addresses differ."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
