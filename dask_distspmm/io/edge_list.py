"""Edge lists as text: plain ones and CSV, and networkx's, KONECT's and DIMACS's."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.io import dialect
from dask_distspmm.io.body import Body
from dask_distspmm.io.dialect import Head, Spelling, is_numeric
from dask_distspmm.io.edges import RELABEL, EdgeOptions
from dask_distspmm.io.foreign import check_is_edge_list
from dask_distspmm.io.formats import DIMACS_LINE, KONECT_LINE
from dask_distspmm.io.heading import Table
from dask_distspmm.io.records import Field, RecordFormat
from dask_distspmm.io.sizes import MOST_CLAIMED, Shape, settled_shape
from dask_distspmm.io.text import Line, Text

_KONECT_SIZES = re.compile(r"%\s*(\d{1,18})\s+(\d{1,18})\s+(\d{1,18})\s*$")
_SNAP_SIZES = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})\b", re.I)
#: Such as "$4.50", "1,250.75" or "12 %", which may be meant as weights.
_QUANTITY = re.compile(
    r"\W{0,3}(\d+|\d{1,3}([,.' ]\d{3})+)([.,]\d+)?\W{0,3}|\{.*'weight':.*"
)


@dataclasses.dataclass(frozen=True)
class _Form:
    """What the start of a file says of the rest."""

    start: int
    #: Its fields are yet to be named and bounded.
    layout: RecordFormat
    positions: list[int]
    names: list[Any]
    options: EdgeOptions
    base: int = 0
    least: Shape = (0, 0)
    #: A count of edges, and the line that gives it.
    promise: tuple[int, Line] | None = None
    #: The comments before the first edge and below any header, which may be edges too.
    comments: Sequence[Line] = ()
    #: The ids on the first lines, and whether a header or a title is above them.
    ids: frozenset[str] = frozenset()
    has_header: bool = False


def read_edge_list(
    text: Text,
    kind: str,
    is_vouched_for: bool,
    shape: Shape | None,
    chunks: str | int,
    spelling: Spelling,
    options: EdgeOptions,
) -> Any:
    """If the user has named the format, no count in the file is held against it."""
    head = Head.of(text.lines())
    if kind == "edges" and not is_vouched_for and spelling.header is None:
        check_is_edge_list(text, head)
    if kind == "dimacs":
        form = _dimacs(text, options)
    elif kind == "konect":
        form = _konect(text, head, spelling, options)
    else:
        form = _plain(text, head, spelling, options, is_vouched_for)
    options, base = form.options, form.base
    options.check_shape(shape)
    ends: list[dict[str, Any]]
    if options.relabel:
        base, headings = 0, [form.names[p] for p in form.positions[:2]]
        ends = [{"label": name if isinstance(name, str) else ""} for name in headings]
    else:
        limit = "" if shape else f", the limit without shape=. For any ids, {RELABEL}"
        ends = [
            {"least": base, "most": length - 1 + base, "limit": limit}
            for length in shape or (MOST_CLAIMED, MOST_CLAIMED)
        ]
    fields = tuple(
        Field(position, name, **how)
        for position, name, how in zip(
            form.positions,
            ("source id", "target id", "weight"),
            [*ends, {}],
            strict=False,
        )
    )
    promise: dict[str, Any] = {}
    if form.promise and not is_vouched_for:
        promise = {
            "promised": form.promise[0],
            "header_line": form.promise[1].number,
            "overruling": f". If that count is wrong, pass format={kind!r}",
        }
    rules = options.rules(text, np.dtype("f8"), **promise)
    layout = dataclasses.replace(form.layout, fields=fields)
    for line in form.comments:
        if layout.may_be_edge(line.text, lambda: form.ids, not form.has_header):
            raise text.error(line.start, dialect.doubt(line.text))
    source = (body := Body(text, form.start, layout, rules, base)).source()
    guesses = body.guesses(source) if shape else None
    return options.matrix(
        source, shape, chunks, True, guesses=guesses, least=form.least
    )


def _table(
    text: Text, head: Head, lines: list[str], spelling: Spelling, options: EdgeOptions
) -> Table:
    has_names = options.relabel
    sniff = dialect.delimiter_among_names if has_names else dialect.delimiter_of
    try:
        delimiter = spelling.separator(lambda: sniff(lines))
        rows = []
        for line in lines:
            row = dialect.split(dialect.without_comment(line), delimiter)
            # A name may have # in it.
            is_whole = has_names and (delimiter or len(row) < 2)
            if is_whole or spelling.comments is False:
                row = dialect.split(line, delimiter)
            rows.append(row)
    except ValueError as error:
        raise ValueError(f"in {text}, {error}") from None
    return Table(text, head, delimiter, rows, options)


def _without_remarks(text: Text, spelling: Spelling, options: EdgeOptions) -> Head:
    """With comments=False, only those lines are comments that are unlike the edges."""
    lines = Head.of(text.lines(), False).lines
    marked = [x for x in Head.of(lines, True).comments if not dialect.is_tag(x.text)]
    others = [x.text for x in lines if x not in marked]
    if not (marked and others):
        return Head([], lines)
    if has_dictionaries := others[-1].endswith("}"):
        others = [line.partition("{")[0] or line for line in others]
    table = _table(text, Head([], []), others, spelling, options)
    edge, may_be_header = table.rows[-1], spelling.header and table.delimiter

    def is_remark(line: Line) -> bool:
        if has_dictionaries:
            return "{" not in line.text
        row = line.text.split(table.delimiter)
        return len(row) != len(edge) or (
            is_numeric(edge[-1])
            and dialect.is_word(row[-1].strip())
            and not may_be_header
        )

    remarks = list(filter(is_remark, marked))
    return Head(remarks, [line for line in lines if line not in remarks])


def _plain(
    text: Text, head: Head, spelling: Spelling, options: EdgeOptions, as_it_stands: bool
) -> _Form:
    if spelling.comments:
        head = Head.of(text.lines(), True)
    elif spelling.comments is False:
        head = _without_remarks(text, spelling, options)
    lines = [line.text for line in head.lines]
    if has_dictionaries := bool(lines and lines[-1].endswith("}")):
        ends = [line.partition("{")[0] or line for line in lines]
        table = _table(text, head, ends, spelling, options)
        has_dictionaries = lines[-1][len(ends[-1]) :].startswith(("{}", "{'"))
        # More fields make it a table, unless they may be the words of names.
        are_words = options.relabel and not table.delimiter
        has_dictionaries &= are_words or len(table.rows[-1]) <= 2
    if not has_dictionaries:
        table = _table(text, head, lines, spelling, options)
        table = table.with_blank_heading(spelling.header)
    delimiter, rows = table.delimiter, table.rows
    first, names = table.heading(spelling.header, as_it_stands)
    top = head.lines[first - 1].stop if 0 < first <= len(rows) else 0
    comments = [
        x for x in head.comments if x.start >= top and spelling.comments is None
    ]
    if first >= len(rows):
        for line in comments:
            name, *others = dialect.words(line.text)
            if dialect.is_tag(name) and others and not name.endswith(":"):
                raise text.error(line.start, dialect.doubt(line.text))
        end = head.lines[-1].stop if head.lines else 0
        layout = RecordFormat(delimiter, ".", 2, (), spelling.comments)
        return _Form(end, layout, [0, 1], [0, 1], options, promise=_snap(head, None))

    start, body, attribute = head.lines[first].start, rows[first:], None
    if not (first or has_dictionaries):
        names = table.with_index(names, as_it_stands)
    columns = [[row[n] for row in body if n < len(row)] for n in range(len(names))]
    try:
        if has_dictionaries:
            attribute = _attribute(head.lines[first:], options)
            names = [*names[:2], "weight"]
            options = dataclasses.replace(options, weight="weight")
            columns = [*columns[:2], []]
        positions = options.positions(
            names,
            list(map(_may_be_weights, columns)),
            lambda n: [_real(field) for field in columns[n]],
        )
    except ValueError as error:
        raise text.error(head.lines[first].start, f"{error}{_if_dense(body)}") from None
    if spelling.header is None and not options.relabel:
        table.check_above(first, positions, len(names))
    numbers = positions[2:] if options.relabel else positions
    decimal = dialect.decimal_mark(field for p in numbers for field in columns[p])
    layout = RecordFormat(
        delimiter,
        spelling.decimal or decimal,
        len(names),
        (),
        spelling.comments,
        attribute,
        begins_with_text=0 not in numbers and not all(map(is_numeric, columns[0])),
    )
    return _Form(
        top
        if spelling.comments is False
        else start,  # the layout judges what is between
        layout,
        positions,
        names,
        options,
        promise=_snap(head, start),
        comments=[line for line in comments if line.start < start],
        ids=frozenset(columns[positions[0]] + columns[positions[1]]),
        has_header=first > 0,
    )


def _snap(head: Head, start: int | None) -> tuple[int, Line] | None:
    for line in head.comments:
        if (start is None or line.start < start) and (
            sizes := _SNAP_SIZES.match(line.text.strip())
        ):
            return int(sizes[1]), line
    return None


def _may_be_weights(column: list[str]) -> bool:
    quantities = [_QUANTITY.fullmatch(field[:99]) for field in column if field]
    return any(map(is_numeric, column)) or bool(quantities and all(quantities))


def _real(field: str) -> float:
    is_real = re.fullmatch(r"-?\d+([.,]\d*)?(e[+-]?\d+)?", field, re.I | re.ASCII)
    return float(field.replace(",", ".")) if is_real else np.nan


def _if_dense(rows: list[list[str]]) -> str:
    if len(rows[0]) < 5 and len(rows[0]) != len(rows):
        return ""
    return ". If the file is not edges but a dense matrix, load it with pandas.read_csv"


def _attribute(lines: list[Line], options: EdgeOptions) -> str:
    """Which key of networkx's dictionaries holds the weight, as `RecordFormat` takes it."""
    if options.weight is None:
        return ""
    found: dict[str, str] = {}
    for line in lines:
        found.update(
            dialect.attributes_of(dialect.split_attributes(line.text, None)[1])
        )
    wanted = "weight" if options.weight == "auto" else options.weight
    if isinstance(wanted, str) and wanted.casefold() in map(str.casefold, found):
        return wanted
    if options.weight == "auto":
        return "auto"
    if found or not isinstance(wanted, str):
        raise ValueError(f"weight= must name one of the attributes {list(found)}")
    return wanted


def _konect(text: Text, head: Head, spelling: Spelling, options: EdgeOptions) -> _Form:
    """Ids count from 1. The columns are the ends, then any weight, then any time."""
    said = KONECT_LINE.match(head.comments[0].text) if head.comments else None
    if not said:
        raise text.error(0, "a KONECT file begins with '% sym', '% asym' or '% bip'")
    structure = {"sym": "symmetric", "bip": "bipartite"}.get(said[1].lower())
    width = len(dialect.words(head.lines[0].text)) if head.lines else 2
    changes: dict[str, Any] = {structure: True} if structure else {}
    if options.weight == "auto":
        changes["weight"] = 2 if width > 2 else None
    spelling = spelling._replace(comments=spelling.comments is not False)
    form = _plain(text, head, spelling, dataclasses.replace(options, **changes), True)
    for line in head.comments[1:2]:
        if sizes := _KONECT_SIZES.match(line.text.strip()):
            count, *sides = map(int, sizes.groups())
            least = settled_shape(f"{text}, line {line.number},", sides, None)
            form = dataclasses.replace(form, least=least, promise=(count, line))
    return dataclasses.replace(form, base=1)


def _dimacs(text: Text, options: EdgeOptions) -> _Form:
    """Ids count from 1. Arcs, "a", have a direction and a length; edges, "e", neither."""
    lines = Head.of(x for x in text.lines() if not re.match(r"\s*c\b", x.text)).lines
    if not lines or not (said := DIMACS_LINE.match(lines[0].text)):
        raise text.error(
            0, "a DIMACS graph begins with 'p sp' or 'p edge', and its sizes"
        )
    letter = "a" if said[1] == "sp" else "e"
    if letter == "e":  # some list each edge both ways
        options = dataclasses.replace(options, symmetric=True, duplicates="max")
    width = min(max(len(lines[-1].text.split()), 3), 4)
    positions = [1, 2, 3][: 2 if options.weight is None else width - 1]
    if options.source is not None or options.weight not in ("auto", None):
        raise text.error(0, "a DIMACS graph has no columns to choose among")
    least = settled_shape(f"{text}, line {lines[0].number},", [int(said[2])] * 2, None)
    layout = RecordFormat(None, ".", width, (), True, letter=letter)
    promise = (int(said[3]), lines[0])
    return _Form(lines[0].stop, layout, positions, [0] * 4, options, 1, least, promise)
