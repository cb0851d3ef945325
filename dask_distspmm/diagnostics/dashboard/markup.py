"""The page's HTML: the lists of entries and of hops, the heading, and the totals.

A row names its entry's number as the button goes down, so a click can't be lost to a list
that is drawn again, nor land on another row. All of the users' text is escaped here.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from dask.utils import format_time

from dask_distspmm.diagnostics.reports.chains import Chain, runs_of
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.diagnostics.reports.runs import Loop, Run
from dask_distspmm.plan.plan import shapes_of
from dask_distspmm.runtime.records import Hop

#: In the order in which they are drawn, with colours that the colour-blind can tell apart.
COLORS = {
    "waiting": "#f0e442",
    "compiling": "#cc79a7",
    "preparing": "#009e73",
    "exchanging": "#d55e00",
    "multiplying": "#0072b2",
    "other": "#56b4e9",
    "idle": "#dddddd",
}
STYLE = """
.bk-clearfix { display: block !important; }
.list { width: 100%; border-collapse: collapse; font-size: 12px; white-space: nowrap; }
.list th { position: sticky; top: 0; background: #f2f2f2; text-align: left; }
.list th, .list td { padding: 2px 6px; }
.list td { max-width: 19vw; overflow: hidden; text-overflow: ellipsis; }
.list tr[data-number] { cursor: pointer; }
.list tr[data-number]:hover { background: #eef6fc; }
.list tr.shown { background: #d5e9f7; }
.bad { color: #b00020; }
.key { display: inline-block; margin-right: 12px; font-size: 12px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; }
"""
#: The name of the model whose tags have the number of the chosen entry.
CHOICE = "choice"
_CHOOSE = (
    "const row = event.target.closest('[data-number]'); if (row) Bokeh.documents[0]"
    f".get_model_by_name('{CHOICE}').tags = [+row.dataset.number]"
)


def _table(columns: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    return (
        f'<table class="list" onpointerdown="{_CHOOSE}">'
        f"<tr>{head}</tr>{''.join(rows)}</table>"
    )


def _row(
    cells: Iterable[str],
    number: int | None = None,
    shown: bool = False,
    bad: bool = False,
) -> str:
    classes = " ".join(["shown"] * shown + ["bad"] * bad)
    link = "" if number is None else f' data-number="{number}"'
    text = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
    return f'<tr class="{classes}"{link}>{text}</tr>'


def _state(entry: Run | Chain) -> tuple[str, bool]:
    """In words, and whether something has gone wrong."""
    lost = any(run.lost for run in runs_of(entry))
    return entry.stage + ", lost a worker" * lost, lost or entry.stage == "failed"


def _title(entry: Run | Chain) -> str:
    if isinstance(entry, Chain):
        return f"chain of {len(entry.runs):,} hops"
    if isinstance(entry, Loop) and entry.is_fused:
        count = entry.plan.hops
        return f"fused chain of {count:,} hops" if count > 1 else "product, as a loop"
    return entry.name if isinstance(entry, Loop) else "product"


def _progress(entry: Run | Chain) -> str:
    share = f"{int(entry.progress * 100)}%"
    if isinstance(entry, Loop):
        if not entry.is_fused:
            return f"{entry.hop:,} hops" if entry.ended else f"hop {entry.hop:,}"
        return f"{share}, hop {entry.hop:,}" if entry.hop and not entry.ended else share
    if isinstance(entry, Chain):
        running = (n for n, run in enumerate(entry.runs, 1) if run.stage == "running")
        return f"{share}, hop {n:,}" if (n := next(running, 0)) else share
    return share


def entries(found: Sequence[Run | Chain], shown: Run | Chain | None) -> str:
    """Newest first."""
    rows = []
    for entry in reversed(found):
        state, bad = _state(entry)
        started = time.strftime("%H:%M:%S", time.localtime(entry.started))
        seconds = format_time(entry.seconds) if entry.begun else ""
        cells = (started, _title(entry), state, _progress(entry), seconds)
        rows.append(
            _row((*cells, shapes_of(entry.plan)), entry.number, entry is shown, bad)
        )
    return _table(("started", "what", "state", "progress", "time", "shapes"), rows)


def _numbers(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


def hops(entry: Run | Chain, shown: Run | Chain) -> str:
    """The latest first, under one row for those at the end that haven't begun."""
    if not isinstance(entry, Chain):
        found = entry.hops()
        has_residual = any(hop.residual is not None for hop in found)
        columns = ("hop", "each took", "residual")[: 2 + has_residual]
        rows = [_row(_loop_cells(hop)[: len(columns)]) for hop in reversed(found)]
        return _table(columns, rows) if found else ""
    runs, rows = entry.runs, []
    begun = max((n for n, run in enumerate(runs, 1) if run.begun), default=0)
    if begun < len(runs):
        rows.append(_row((_numbers(begun + 1, len(runs)), runs[-1].stage, "")))
    for n, run in reversed(list(enumerate(runs[:begun], 1))):
        state, bad = _state(run)
        seconds = format_time(run.seconds) if run.begun else ""
        rows.append(_row((f"{n:,}", state, seconds), run.number, run is shown, bad))
    return _table(("hop", "state", "time"), rows)


def _loop_cells(hop: Hop) -> tuple[str, ...]:
    each = format_time(hop.seconds / (hop.last - hop.first + 1))
    residual = "" if hop.residual is None else f"{hop.residual:.2e}"
    return _numbers(hop.first, hop.last), each, residual


def heading(entry: Run | Chain, shown: Run | Chain, report: Report) -> str:
    title = _title(entry)
    if isinstance(entry, Chain) and isinstance(shown, Run):
        title = f"hop {entry.runs.index(shown) + 1:,} of {len(entry.runs):,}"
    measured, (state, bad) = report.measured, _state(shown)
    facts = [state, format_time(measured.seconds)]
    if isinstance(shown, Loop):
        facts += [shown.text] * bool(shown.text)
    else:
        facts.append(f"{measured.n_tasks:,} tasks")
    return (
        f'<b title="{escape(report.name)}">{escape(title)}</b>: {escape(", ".join(facts))}'
        f'<div class="{"bad" * bad}">{escape(report.diagnosis)}</div>'
    )


def totals(report: Report) -> str:
    """The charts' legend, with the average worker's seconds of each kind."""
    keys = []
    for kind, color in COLORS.items():
        seconds = float(np.mean([getattr(each, kind) for each in report.times] or [0]))
        share = seconds / (report.measured.seconds or 1)
        amount = f"{format_time(seconds)} ({share:.0%})" if seconds else "0"
        keys.append(
            f'<span class="key"><i style="background: {color}"></i>{kind} {amount}</span>'
        )
    return "".join(keys)
