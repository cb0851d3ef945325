"""The page's text as HTML: the welcome, the lists' rows, the heading and the legend.

Names and errors come from users, so all text is escaped here or in `lists`.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from html import escape

import numpy as np
from dask.utils import format_time

from dask_distspmm.diagnostics.dashboard.lists import Row, table
from dask_distspmm.diagnostics.dashboard.plans import distinct_shapes, hop_range
from dask_distspmm.diagnostics.reports.chains import Chain, runs_of
from dask_distspmm.diagnostics.reports.loops import Loop
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.diagnostics.reports.runs import Run
from dask_distspmm.runtime.records import Hop

#: The colour of each kind of time, in drawing order. The colour-blind can tell them apart.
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
h3 { margin: 10px 0 4px; font-size: 14px; }
pre { margin: 10px 0; padding: 10px; background: #f2f2f2; white-space: pre-wrap; }
section th, section td:nth-child(2) { white-space: nowrap; }
.bad { color: #b00020; }
.warning { color: #8a4b00; }
.bound { margin-right: 6px; padding: 0 5px; border: 1px solid; border-radius: 3px; }
.key { display: inline-block; margin-right: 12px; font-size: 12px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; }
"""
#: The CSS class of each state that calls for attention.
_TONES = {"failed": "bad", "not converged": "warning", "restarted": "warning"}
_EXAMPLE = """\
import numpy as np, scipy.sparse
import dask_distspmm as dsp
{connect}
A = dsp.from_scipy(scipy.sparse.random_array((10_000, 10_000), density=1e-3, rng=0))
C = dsp.matmul(A, np.ones((10_000, 16))).compute()"""


def welcome(address: str) -> str:
    """What to run for a first entry, on the scheduler at ``address``."""
    where, connect = "in the Python session that has your Client", ""
    if address.startswith("tcp://"):  # others need certificates, or the same process
        where = "into Python"
        connect = f'from distributed import Client\n\nclient = Client("{address}")'
    return (
        "<b>No product has run yet.</b><p>This page shows where the time goes in each "
        "product of a sparse and a dense array on this cluster, and in each solver or "
        f"loop. To see one, paste this {where}:</p>"
        f"<pre>{escape(_EXAMPLE.format(connect=connect))}</pre>"
    )


def _state(entry: Run | Chain) -> tuple[str, str]:
    """The entry's state in words, and the CSS class to show it with."""
    state = entry.stage
    if any(run.lost for run in runs_of(entry)) and state != "restarted":
        return f"{state}, lost a worker", "bad"
    return state, _TONES.get(state, "")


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
    """The list of entries, newest first."""
    rows = []
    for entry in reversed(found):
        state, tone = _state(entry)
        started = time.strftime("%H:%M:%S", time.localtime(entry.started))
        seconds = format_time(entry.seconds) if entry.begun else ""
        shapes = distinct_shapes([run.plan for run in runs_of(entry)])
        cells = (started, _title(entry), state, _progress(entry), seconds, shapes)
        rows.append(Row(str(entry.number), cells, entry.number, entry is shown, tone))
    columns = ("started", "what", "state", "progress", "time", "shapes")
    return table("entries", columns, rows)


def hops(entry: Run | Chain, shown: Run | Chain) -> str:
    """The list of the entry's hops, latest first, or nothing if it has no hops."""
    if isinstance(entry, Chain):
        return table("hops", ("hop", "state", "time"), _chain_rows(entry, shown))
    if not (found := entry.hops()):
        return ""
    has_residual = any(hop.residual is not None for hop in found)
    columns = ("hop", "each took", "residual")[: 2 + has_residual]
    rows = [Row(str(hop.first), _loop_cells(hop)[: len(columns)]) for hop in found]
    return table("hops", columns, rows[::-1])


def _chain_rows(chain: Chain, shown: Run | Chain) -> list[Row]:
    """A row for each hop that has begun, under one row for all that haven't."""
    runs, records, rows = chain.runs, chain.hops(), []
    begun = max((n for n, run in enumerate(runs, 1) if run.begun), default=0)
    if begun < len(runs):
        rows.append(Row("rest", (hop_range(begun + 1, len(runs)), runs[-1].stage, "")))
    for n, run in reversed(list(enumerate(runs[:begun], 1))):
        state, tone = _state(run)
        cells = (
            f"{n:,}",
            state,
            format_time(records[n - 1].seconds) if run.begun else "",
        )
        rows.append(Row(str(n), cells, run.number, run is shown, tone))
    return rows


def _loop_cells(hop: Hop) -> tuple[str, ...]:
    each = format_time(hop.seconds / (hop.last - hop.first + 1))
    residual = "" if hop.residual is None else f"{hop.residual:.2e}"
    return hop_range(hop.first, hop.last), each, residual


def heading(entry: Run | Chain, shown: Run | Chain, report: Report) -> str:
    """The title and state of what the charts show, over its bound and diagnosis."""
    title = _title(entry)
    if isinstance(entry, Chain) and isinstance(shown, Run):
        title = f"hop {entry.runs.index(shown) + 1:,} of {len(entry.runs):,}"
    measured, (state, tone) = report.measured, _state(shown)
    facts = [state, format_time(measured.seconds)]
    if isinstance(shown, Loop):
        facts += [shown.text.removeprefix(f"{shown.name}: ")] * bool(shown.text)
    else:
        facts.append(f"{measured.n_tasks:,} tasks")
    bound = report.bound and f'<span class="bound">{escape(report.bound)}</span>'
    return (
        f'<div class="{tone}"><b title="{escape(report.name)}">{escape(title)}</b>: '
        f"{escape(', '.join(facts))}<div>{bound}{escape(report.diagnosis)}</div></div>"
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
