"""The page's two lists, whose rows are chosen with the mouse or the keyboard.

Each list is an ARIA grid and one stop for Tab. The arrows, Home and End move the focus,
and Enter or Space chooses the focused row. Bokeh replaces a list's whole HTML whenever it
changes. So `SCRIPT` listens on the list's shadow root, which stays, and after each change
gives the focus back to the same row.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

STYLE = """
.bk-clearfix { display: block !important; }
.frame { container-type: inline-size; }
.list { width: 100%; border-collapse: collapse; font-size: 12px; white-space: nowrap; }
.list thead { position: sticky; top: 0; background: #f2f2f2; text-align: left; }
.list th, .list td { padding: 2px 6px; vertical-align: top; }
.list tr { scroll-margin-top: 24px; }
.list tr[data-number] { cursor: pointer; }
.list tr[data-number]:hover { background: #eef6fc; }
.list tr[aria-selected="true"] { background: #d5e9f7; }
.list tr:focus { outline: 2px solid #0072b2; outline-offset: -2px; }
.entries td:nth-child(2) { white-space: normal; overflow-wrap: anywhere; }
.entries td:last-child, .hops td:nth-child(2) { white-space: pre-line; }
/* A narrow list of entries gives the shapes a line of their own. */
@container (max-width: 740px) {
    .entries tr { display: grid; grid-template-columns: 66px 9fr 7fr 6fr 78px; }
    .entries td { white-space: normal; }
    .entries td:last-child { grid-column: 2 / -1; padding-top: 0; }
    .entries th:last-child { display: none; }
}
"""
#: Runs once in the browser. ``lists`` are the Divs, and ``choice`` is the model whose
#: tags tell the scheduler the chosen row's number.
SCRIPT = """
for (const list of lists) {
    const root = cb_context.index.get_one(list).shadow_el
    const rows = () => [...root.querySelectorAll("tbody tr")]
    const choose = row => {
        if (row?.dataset.number) choice.tags = [+row.dataset.number]
    }

    // Not on a click, which is lost if the list is redrawn while the button is down.
    root.addEventListener("pointerdown", event => choose(event.target.closest("tr")))
    root.addEventListener("keydown", event => {
        if (event.altKey || event.ctrlKey || event.metaKey) return
        const all = rows(), at = all.indexOf(event.target), last = all.length - 1
        const to = {ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: last}[event.key]
        if (to !== undefined) all[to]?.focus()
        else if (event.key == "Enter" || event.key == " ") choose(event.target)
        else return
        event.preventDefault()
    })
    root.addEventListener("focusin", event => {
        for (const row of rows()) row.tabIndex = row == event.target ? 0 : -1
    })
    // This signal comes just before Bokeh redraws the list, and the microtask just after.
    list.properties.text.change.connect(() => {
        const old = root.activeElement, {host} = root, {scrollTop} = host
        if (!old) return
        const overhang = row =>
            row.getBoundingClientRect().bottom - host.getBoundingClientRect().bottom
        const position = rows().indexOf(old), wasInView = overhang(old) < 2
        queueMicrotask(() => {
            const all = rows(), same = all.find(row => row.dataset.key == old.dataset.key)
            const row = same ?? all[position] ?? all.at(-1)
            row?.focus({preventScroll: true})
            host.scrollTop = scrollTop
            if (row && wasInView) host.scrollTop += Math.max(overhang(row), 0)
        })
    })
}
"""


class Row(NamedTuple):
    #: Identifies the row from one update to the next, so that it keeps the focus.
    key: str
    #: Plain text.
    cells: Sequence[str]
    #: The number of the entry or hop that this row chooses, if it can be chosen.
    number: int | None = None
    is_shown: bool = False
    #: The row's CSS class.
    tone: str = ""


def table(name: str, columns: Sequence[str], rows: Sequence[Row]) -> str:
    """The HTML of the list of ``"entries"`` or of ``"hops"``."""
    head = "".join(f'<th scope="col">{column}</th>' for column in columns)
    tab_stop = next((row for row in rows if row.is_shown), rows[0] if rows else None)
    body = "".join(_row(row, row is tab_stop) for row in rows)
    return (
        f'<div class="frame"><table class="list {name}" role="grid" '
        f'aria-label="{name.title()}" aria-readonly="true">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _row(row: Row, is_tab_stop: bool) -> str:
    marks = f'class="{row.tone}" data-key="{row.key}" tabindex="{is_tab_stop - 1}"'
    if row.number is not None:
        selected = "true" if row.is_shown else "false"
        marks += f' data-number="{row.number}" aria-selected="{selected}"'
    cells = "".join(f"<td>{escape(cell)}</td>" for cell in row.cells)
    return f"<tr {marks}>{cells}</tr>"
