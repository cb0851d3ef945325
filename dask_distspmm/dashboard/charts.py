"""The page's four Bokeh charts. Each is made once, and then shown one report after another.

Users' text goes only into data sources, whose values Bokeh draws and shows as text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from bokeh.models import (
    ColorBar,
    ColumnDataSource,
    DataRange1d,
    FactorRange,
    FixedTicker,
    HoverTool,
    Legend,
    LegendItem,
    LinearColorMapper,
    NumeralTickFormatter,
    Range1d,
)
from bokeh.palettes import Blues256
from bokeh.plotting import figure
from dask.utils import format_bytes, format_time

from dask_distspmm.dashboard.records import all_gather
from dask_distspmm.plan.network import Network
from dask_distspmm.run.cluster.measuring import MOST_SPANS, Report

Workers = Sequence[Mapping[str, Any]]

#: The timeline's colours, and the steps that have each. Any other step prepares.
_PHASES = {
    "pack": ("#e69f00", ("pack", "widen")),
    "transfer": ("#d55e00", ("transfer",)),
    "relay": ("#cc79a7", ("relay",)),
    "multiply": ("#0072b2", ("local", "accumulate", "multiply", "partial")),
    "reduce": ("#009e73", ("reduce", "add", "sum")),
    "prepare": ("#aaaaaa", ()),
}
_PHASE_OF = {step: phase for phase, (_, steps) in _PHASES.items() for step in steps}
#: The top and bottom of a step's box, from the middle of its worker's row. Other
#: threads make messages while a task multiplies, so those steps have a lane apart.
_OWN_LANE = (-0.42, -0.08)
_LANES = {"transfer": (0.24, 0.42)} | dict.fromkeys(
    ("pack", "relay", "widen", "partial", "reduce", "add"), (-0.04, 0.2)
)
_BARS = {"predicted": "#56b4e9", "measured": "#0072b2", "all-gather": "#aaaaaa"}
_TIERS = {"between nodes": "bytes_between_nodes", "within nodes": "bytes_within_nodes"}
#: With more workers than this, there is room only for the first of each node.
_MOST_LABELS = 16


def _chart(name: str, title: str, **settings: Any) -> Any:
    defaults = {"height": 320, "sizing_mode": "stretch_width", "toolbar_location": None}
    chart = figure(name=name, title=title, **(defaults | {"tools": ""} | settings))
    chart.ygrid.visible = False
    return chart


def _source(name: str, *columns: str) -> ColumnDataSource:
    return ColumnDataSource({column: [] for column in columns}, name=f"{name}-data")


class _WorkerAxis:
    """An axis of workers' numbers, with a line between one node and the next."""

    def __init__(self, chart: Any, vertical: bool, label: str = "worker") -> None:
        self.range, self.ticker, self.vertical = Range1d(0, 1), FixedTicker(), vertical
        self.borders = ColumnDataSource({"at": []})
        self.sizes: tuple[int, ...] = ()
        style = {"source": self.borders, "line_color": "#555555", "level": "overlay"}
        if vertical:
            chart.y_range = self.range
            chart.hspan(y="at", **style)
        else:
            chart.x_range = self.range
            chart.vspan(x="at", **style)
        axis = chart.yaxis[0] if vertical else chart.xaxis[0]
        axis.update(ticker=self.ticker, axis_label=label)

    def show(self, network: Network) -> None:
        if network.sizes == self.sizes:
            return
        self.sizes, count = network.sizes, network.workers
        ends = (count - 0.5, -0.5) if self.vertical else (-0.5, count - 0.5)
        self.range.update(
            start=ends[0], end=ends[1], reset_start=ends[0], reset_end=ends[1]
        )
        few = count <= _MOST_LABELS or network.nodes == 1
        ticks = list(range(count)) if few else network.firsts
        self.ticker.ticks = ticks[:: -(-len(ticks) // _MOST_LABELS)]
        self.borders.data = {"at": [first - 0.5 for first in network.firsts[1:]]}


class Traffic:
    """Bytes by sender and receiver. The squares on the diagonal are the nodes."""

    def __init__(self) -> None:
        title = "Bytes measured, grouped by node"
        self.figure = _chart("traffic", title, width=410, sizing_mode="fixed")
        self.figure.xgrid.visible = False
        self.source = _source("traffic", "bytes", "size")
        self.colors = LinearColorMapper(Blues256[::-1], low=0, high=1)
        image = self.figure.image(
            *("bytes", -0.5, -0.5, "size", "size"),
            source=self.source,
            color_mapper=self.colors,
        )
        tips = [("from", "$y{0}"), ("to", "$x{0}"), ("bytes", "@bytes{0,0}")]
        self.figure.add_tools(HoverTool(tooltips=tips, renderers=[image]))
        formatter = NumeralTickFormatter(format="0[.]0 b")
        scale = ColorBar(color_mapper=self.colors, width=10, formatter=formatter)
        self.figure.add_layout(scale, "right")
        self.axes = (
            _WorkerAxis(self.figure, True, "from worker"),
            _WorkerAxis(self.figure, False, "to worker"),
        )

    def show(self, report: Report, workers: Workers) -> None:
        traffic = report.measured.traffic
        self.source.data = {"bytes": [traffic.astype(float)], "size": [len(traffic)]}
        self.colors.high = max(int(traffic.max()), 1)
        for axis in self.axes:
            axis.show(report.measured.topology)


class Tiers:
    """Bytes over each tier: predicted, measured, and if all of B went everywhere."""

    def __init__(self) -> None:
        self.bars = [(tier, bar) for tier in _TIERS for bar in _BARS]
        self.range = Range1d(0, 1)
        self.figure = _chart(
            "tiers",
            "Bytes per tier",
            x_range=self.range,
            y_range=FactorRange(*self.bars[::-1]),
        )
        self.figure.xaxis.update(formatter=NumeralTickFormatter(format="0[.]0 b"))
        self.figure.xaxis.ticker.update(desired_num_ticks=4, base=2, mantissas=[1])
        self.source = _source("tiers", "bar", "bytes", "color", "text")
        bars = self.figure.hbar(
            y="bar", right="bytes", height=0.8, color="color", source=self.source
        )
        _label(self.figure, "bytes", "bar", self.source)
        tips = [("bytes", "@bytes{0,0}")]
        self.figure.add_tools(HoverTool(tooltips=tips, renderers=[bars]))

    def show(self, report: Report, workers: Workers) -> None:
        figures = {
            "predicted": report.planned.to_dict(),
            "measured": report.measured.to_dict(),
            "all-gather": all_gather(report.planned),
        }
        sizes = [figures[bar][_TIERS[tier]] for tier, bar in self.bars]
        self.source.data = {
            "bar": self.bars,
            "bytes": sizes,
            "color": [_BARS[bar] for _, bar in self.bars],
            "text": list(map(format_bytes, sizes)),
        }
        self.range.end = 1.35 * max(*sizes, 1)  # leaves room for the text


class Load:
    """The time that each worker spent in the product's tasks."""

    def __init__(self) -> None:
        self.range = Range1d(0, 1)
        self.figure = _chart("load", "Load: seconds in tasks", x_range=self.range)
        self.figure.xaxis.ticker.desired_num_ticks = 4
        self.fields = (
            "name",
            "address",
            "busy_seconds",
            "bytes_sent",
            "bytes_received",
        )
        self.source = _source("load", "worker", "text", *self.fields)
        bars = self.figure.hbar(
            *("worker", 0.8, "busy_seconds"),
            color=_BARS["measured"],
            source=self.source,
        )
        _label(self.figure, "busy_seconds", "worker", self.source)
        tips = [
            ("worker", "@name"),
            ("address", "@address"),
            ("seconds", "@busy_seconds{0.000}"),
            ("bytes sent", "@bytes_sent{0,0}"),
            ("bytes received", "@bytes_received{0,0}"),
        ]
        self.figure.add_tools(HoverTool(tooltips=tips, renderers=[bars]))
        self.axis = _WorkerAxis(self.figure, True)

    def show(self, report: Report, workers: Workers) -> None:
        few = len(workers) <= _MOST_LABELS
        self.source.data = {
            "worker": list(range(len(workers))),
            "text": [format_time(seconds) if few else "" for seconds in report.busy],
            **{field: [worker[field] for worker in workers] for field in self.fields},
        }
        self.range.end = 1.3 * max(*report.busy, 1e-3)
        self.axis.show(report.measured.topology)


class Timeline:
    """Each worker's tasks, over the messages that it made and fetched meanwhile."""

    _TITLE = "Timeline: each worker's tasks, over its messages and transfers"

    def __init__(self) -> None:
        self.figure = _chart(
            "timeline",
            self._TITLE,
            x_range=DataRange1d(start=0, range_padding=0.02),
            x_axis_label="seconds since the product was submitted",
            tools="xpan,xwheel_zoom,xbox_zoom,reset",
            toolbar_location="above",
        )
        self.figure.toolbar.logo = None
        columns = ("start", "stop", "top", "bottom", "step", "name")
        self.sources = {p: _source(f"timeline-{p}", *columns) for p in _PHASES}
        boxes = {
            phase: self.figure.quad(
                *("start", "stop", "top", "bottom"),
                color=color,
                source=self.sources[phase],
            )
            for phase, (color, _) in _PHASES.items()
        }
        self.keys = {
            p: LegendItem(label=p, renderers=[box]) for p, box in boxes.items()
        }
        legend = Legend(items=list(self.keys.values()), click_policy="hide")
        self.figure.add_layout(legend, "right")
        tips = [
            ("step", "@step"),
            ("worker", "@name"),
            ("seconds", "@start{0.0000} to @stop{0.0000}"),
        ]
        self.figure.add_tools(
            HoverTool(tooltips=tips, renderers=list(boxes.values()), visible=False)
        )
        self.axis = _WorkerAxis(self.figure, True)

    def show(self, report: Report, workers: Workers) -> None:
        for phase, source in self.sources.items():
            spans = [
                s for s in report.spans if _PHASE_OF.get(s.step, "prepare") == phase
            ]
            self.keys[phase].visible = bool(spans)
            rows = np.array([span.worker for span in spans], float)
            lanes = [_LANES.get(span.step, _OWN_LANE) for span in spans]
            top, bottom = np.reshape(lanes, (-1, 2)).T
            source.data = {
                "start": np.array([span.start for span in spans]) - report.started,
                "stop": np.array([span.stop for span in spans]) - report.started,
                "top": rows + top,
                "bottom": rows + bottom,
                "step": [span.step for span in spans],
                "name": [workers[span.worker]["name"] for span in spans],
            }
        cut = f" (the last {MOST_SPANS:,})" if len(report.spans) == MOST_SPANS else ""
        self.figure.title.text = self._TITLE + cut
        self.figure.height = min(max(110 + 20 * len(workers), 220), 760)
        self.axis.show(report.measured.topology)


def _label(chart: Any, x: str, y: str, source: ColumnDataSource) -> None:
    style = {"text_baseline": "middle", "text_font_size": "11px"}
    chart.text(x, y, "text", x_offset=4, source=source, **style)
