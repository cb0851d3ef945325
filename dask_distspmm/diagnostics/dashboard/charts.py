"""The page's Bokeh charts. Each is made once, and then given one report after another.

Users' text goes only into data sources, whose values Bokeh draws and shows as text.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from bokeh.models import (
    BasicTicker,
    ColorBar,
    ColumnDataSource,
    CustomJSHover,
    CustomJSTickFormatter,
    FactorRange,
    HoverTool,
    LinearColorMapper,
    Range1d,
)
from bokeh.palettes import Blues256
from bokeh.plotting import figure
from dask.utils import format_bytes, format_time

from dask_distspmm.diagnostics.dashboard.axes import (
    MOST_LABELS,
    WorkerAxis,
    in_bytes,
    in_seconds,
)
from dask_distspmm.diagnostics.dashboard.markup import COLORS
from dask_distspmm.diagnostics.dashboard.records import all_gather
from dask_distspmm.diagnostics.reports.report import Report, Times
from dask_distspmm.diagnostics.reports.runs import MOST_SPANS
from dask_distspmm.diagnostics.reports.times import MESSAGES, kind_of

#: The top and bottom of a step's box, from the middle of its worker's row. Other
#: threads make messages while a task multiplies, so those steps have their own lanes.
_OWN_LANE = (-0.42, 0.02)
_LANES = dict.fromkeys(MESSAGES, (0.06, 0.22)) | {"transfer": (0.26, 0.42)}
_BARS = {"predicted": "#56b4e9", "measured": "#0072b2", "all-gather": "#aaaaaa"}
_TIERS = {"between nodes": "bytes_between_nodes", "within nodes": "bytes_within_nodes"}


class Chart:
    """A Bokeh figure, with the data source that it draws."""

    def __init__(self, name: str, title: str, *columns: str, **settings: Any) -> None:
        defaults = {"height": 320, "sizing_mode": "stretch_width", "tools": ""}
        defaults |= {"toolbar_location": None, "visible": False, "min_border_right": 25}
        self.figure: Any = figure(name=name, title=title, **(defaults | settings))
        self.figure.ygrid.visible = False
        self.source = ColumnDataSource({c: [] for c in columns}, name=f"{name}-data")

    def suits(self, report: Report) -> bool:
        """Whether the report has anything for this chart. If not, the page hides it."""
        raise NotImplementedError

    def show(self, report: Report, is_new: bool) -> None:
        """Draw a report. ``is_new`` is false if it updates the run already drawn."""
        raise NotImplementedError

    def _add_tooltips(self, glyphs: Any, tips: dict[str, str], **settings: Any) -> None:
        tool = HoverTool(tooltips=list(tips.items()), renderers=[glyphs], **settings)
        self.figure.add_tools(tool)


def _height(report: Report) -> int:
    """The upper charts' height in pixels, at most what a window of 720 shows whole."""
    return min(max(80 + 26 * len(report.workers), 220), 400)


class Split(Chart):
    """Each worker's seconds, by what it was doing."""

    def __init__(self) -> None:
        self.range = Range1d(0, 1)
        columns = ("worker", "left", "right", "color", "kind", "name", "text")
        title, size = "Where the time went", {"max_width": 440}
        super().__init__("split", title, *columns, x_range=self.range, **size)
        self.figure.xaxis.formatter = in_seconds()
        self.figure.xaxis.ticker.desired_num_ticks = 4
        bars = self.figure.hbar(
            *("worker", 0.8, "right", "left"),
            fill_color="color",
            line_color=None,
            source=self.source,
        )
        self._add_tooltips(bars, {"worker": "@name", "spent": "@text"})
        self.axis = WorkerAxis(self.figure, True)

    def suits(self, report: Report) -> bool:
        return bool(report.times and report.measured.seconds)

    def show(self, report: Report, is_new: bool) -> None:
        seconds = np.array(report.times)[:, [*map(Times._fields.index, COLORS)]]
        count, rights = len(seconds), seconds.cumsum(1)
        kinds = [*COLORS] * count
        self.source.data = {
            "worker": np.arange(count).repeat(len(COLORS)),
            "left": (rights - seconds).ravel(),
            "right": rights.ravel(),
            "color": [*COLORS.values()] * count,
            "kind": kinds,
            "name": [name for name in report.names for _ in COLORS],
            "text": [
                f"{format_time(each)} {kind}"
                for each, kind in zip(seconds.ravel(), kinds, strict=True)
            ],
        }
        self.range.end = report.measured.seconds
        self.figure.height = _height(report)
        self.axis.show(report)


class Timeline(Chart):
    """Each worker's tasks, over the messages that it made and fetched meanwhile."""

    def __init__(self) -> None:
        self.range, self.whole = Range1d(0, 1), (0.0, 1.0)
        super().__init__(
            *("timeline", "Timeline"),
            *("start", "stop", "top", "bottom", "color", "step", "name"),
            x_range=self.range,
            tools="xpan,xwheel_zoom,xbox_zoom,reset",
            toolbar_location="right",
        )
        self.figure.toolbar.logo = None
        self.figure.xaxis.formatter = in_seconds()
        boxes = self.figure.quad(
            *("start", "stop", "top", "bottom"),
            color="color",
            line_width=0.3,
            source=self.source,
        )
        tips = {"step": "@step", "worker": "@name"}
        tips["seconds"] = "@start{0.0000} to @stop{0.0000}"
        self._add_tooltips(boxes, tips, visible=False)
        self.axis = WorkerAxis(self.figure, True)

    def suits(self, report: Report) -> bool:
        # A loop records no steps, so its spans are at most a few stray transfers.
        return report.kind != "loop" and bool(report.spans and report.begun)

    def show(self, report: Report, is_new: bool) -> None:
        # Where spans overlap, the kind that the time is counted as is drawn on top.
        spans = sorted(report.spans, key=lambda span: -kind_of(span.step))
        rows, begun = (
            np.array([span.worker for span in spans], float),
            report.begun or 0,
        )
        if len(report.workers) > MOST_LABELS:  # lanes would be thinner than a pixel
            top, bottom = -0.42, 0.42
        else:
            top, bottom = np.array([_LANES.get(s.step, _OWN_LANE) for s in spans]).T
        starts = np.array([span.start for span in spans]) - begun
        self.source.data = {
            "start": starts,
            "stop": np.array([span.stop for span in spans]) - begun,
            "top": rows + top,
            "bottom": rows + bottom,
            "color": [COLORS[Times._fields[kind_of(span.step)]] for span in spans],
            "step": [span.step for span in spans],
            "name": [report.names[span.worker] for span in spans],
        }
        is_cut = len(spans) > MOST_SPANS / 2  # a chain drops whole hops to fit
        self.figure.title.text = (
            "Timeline" + f" of the last {len(spans):,} steps" * is_cut
        )
        is_panned = (self.range.start, self.range.end) != self.whole
        low, high = max(float(starts.min()), 0) * is_cut, report.measured.seconds
        self.whole = (low, max(high, low + 1e-6))
        self.range.update(reset_start=self.whole[0], reset_end=self.whole[1])
        if is_new or not is_panned:
            self.range.update(start=self.whole[0], end=self.whole[1])
        self.figure.height = _height(report)
        self.axis.show(report)


class Hops(Chart):
    """A loop's residual by hop. If the loop reports none, the time of each hop."""

    def __init__(self) -> None:
        super().__init__(
            "loop", "", "hop", "value", x_axis_label="hop", y_axis_type="log"
        )
        self.figure.line("hop", "value", source=self.source)
        dots = self.figure.scatter("hop", "value", source=self.source)
        self._add_tooltips(dots, {"hop": "@hop{0,0}", "value": "@value{0.00e+0}"})
        self.figure.xaxis.ticker.min_interval = 1
        self.figure.yaxis.minor_tick_line_color = None  # they crowd on a short range
        self.figure.yaxis.formatter = CustomJSTickFormatter(
            code="return (+tick.toPrecision(3)).toExponential()"
        )

    def suits(self, report: Report) -> bool:
        return report.kind == "loop" and bool(report.hops)

    def show(self, report: Report, is_new: bool) -> None:
        title = "Residual"
        points = {
            h.last: h.residual for h in report.hops if 0 < (h.residual or 0) < math.inf
        }
        if not points:
            title = "Seconds for each hop"
            points = {h.last: h.seconds / (h.last - h.first + 1) for h in report.hops}
        self.source.data = {"hop": list(points), "value": list(points.values())}
        self.figure.title.text, self.figure.height = title, _height(report)


class Traffic(Chart):
    """Bytes by sender and receiver. The squares on the diagonal are the nodes."""

    def __init__(self) -> None:
        size = {"width": 420, "height": 370, "sizing_mode": "fixed"}
        super().__init__(
            "traffic", "Bytes from worker to worker", "bytes", "size", **size
        )
        self.figure.xgrid.visible = False
        self.colors = LinearColorMapper(Blues256[::-1], low=0, high=1)
        image = self.figure.image(
            *("bytes", -0.5, -0.5, "size", "size"),
            source=self.source,
            color_mapper=self.colors,
        )
        self.names = CustomJSHover(
            args={"names": []}, code="return names[Math.round(value)]"
        )
        tips = {"from": "$y{name}", "to": "$x{name}", "bytes": "@bytes{0,0}"}
        self._add_tooltips(
            image, tips, formatters=dict.fromkeys(("$x", "$y"), self.names)
        )
        scale = ColorBar(color_mapper=self.colors, width=10, formatter=in_bytes())
        scale.ticker = BasicTicker(base=2, mantissas=[1], min_interval=1)
        self.figure.add_layout(scale, "right")
        self.axes = (
            WorkerAxis(self.figure, True, "from"),
            WorkerAxis(self.figure, False, "to"),
        )

    def suits(self, report: Report) -> bool:
        return bool(report.measured.traffic.any())

    def show(self, report: Report, is_new: bool) -> None:
        traffic = report.measured.traffic
        self.source.data = {"bytes": [traffic.astype(float)], "size": [len(traffic)]}
        self.colors.high = int(traffic.max())
        self.names.args = {"names": list(report.names)}
        for axis in self.axes:
            axis.show(report)


class Tiers(Chart):
    """Bytes between and within nodes: predicted, measured, and for an all-gather of B."""

    def __init__(self) -> None:
        self.range, self.bars = Range1d(0, 1), FactorRange()
        ranges = {"x_range": self.range, "y_range": self.bars, "height": 370}
        super().__init__(
            "tiers",
            "Bytes between and within nodes",
            "bar",
            "bytes",
            "color",
            "text",
            **ranges,
        )
        self.figure.xaxis.formatter = in_bytes()
        self.figure.xaxis.ticker.update(desired_num_ticks=3, base=2, mantissas=[1])
        self.figure.xaxis.ticker.min_interval = 1
        bars = self.figure.hbar(
            y="bar", right="bytes", height=0.8, color="color", source=self.source
        )
        style = {"text_baseline": "middle", "text_font_size": "11px", "x_offset": 4}
        self.figure.text("bytes", "bar", "text", source=self.source, **style)
        self._add_tooltips(bars, {"bytes": "@bytes{0,0}"})

    def suits(self, report: Report) -> bool:
        return bool(report.measured.traffic.any() or report.planned.traffic.any())

    def show(self, report: Report, is_new: bool) -> None:
        figures = {
            "predicted": report.planned.to_dict(),
            "measured": report.measured.to_dict(),
            "all-gather": all_gather(report.planned),
        }
        shown = ["predicted", "measured"] if report.kind == "loop" else _BARS
        bars = [(tier, bar) for tier in _TIERS for bar in shown]
        sizes = [figures[bar][_TIERS[tier]] for tier, bar in bars]
        self.bars.factors = bars[::-1]
        self.source.data = {
            "bar": bars,
            "bytes": sizes,
            "color": [_BARS[bar] for _, bar in bars],
            "text": list(map(format_bytes, sizes)),
        }
        self.range.end = 1.5 * max(*sizes, 1)  # leaves room for the text
