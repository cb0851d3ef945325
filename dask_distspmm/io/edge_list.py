"""Edge lists as text: plain ones and CSV, and networkx's, KONECT's and DIMACS's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_distspmm.io import dialect
from dask_distspmm.io.body import Body
from dask_distspmm.io.dialect import Head, Spelling, is_numeric
from dask_distspmm.io.edges import RELABEL, EdgeOptions
from dask_distspmm.io.formats import DIMACS_LINE, KONECT_LINE
from dask_distspmm.io.header import Table
from dask_distspmm.io.records import Field, RecordFormat
from dask_distspmm.io.sizes import MOST_CLAIMED, Shape, settled_shape
from dask_distspmm.io.text import Line, Text
from dask_distspmm.io.unsupported import check_is_edge_list

_ENDS = ("source id", "target id")
_KONECT_SIZES = re.compile(r"%\s*(\d{1,18})\s+(\d{1,18})\s+(\d{1,18})\s*$")
_SNAP_SIZES = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})\b", re.I)
#: Such as "$4.50", "1,250.75" or "12 %", which may be meant as weights.
_QUANTITY = re.compile(
    r"\W{0,3}(\d+|\d{1,3}([,.' ]\d{3})+)([.,]\d+)?\W{0,3}|\{.*'weight':.*"
)


@dataclass(frozen=True)
class EdgeList:
    """An edge list to read: the file, `read`'s options, and what its header says."""

    text: Text
    #: The format, as ``format=`` names it.
    kind: str
    #: If the user named the format, a count of edges in the file is not enforced.
    format_was_given: bool
    shape: Shape | None
    chunks: str | int
    spelling: Spelling
    options: EdgeOptions
    #: The lowest id, 0 or 1, and the smallest shape that the header allows.
    base: int = 0
    least: Shape = (0, 0)
    #: The number of edges that the header claims, and the line that claims it.
    promise: tuple[int, Line] | None = None

    def read(self) -> Any:
        if self.kind == "dimacs":
            return _read_dimacs(self)
        head = Head.of(self.text.lines())
        if self.kind == "konect":
            return _read_plain(_with_konect_header(self, head), head, trust_format=True)
        if not self.format_was_given and self.spelling.header is None:
            check_is_edge_list(self.text, head)
        return _read_plain(self, head, trust_format=self.format_was_given)

    def fields(self, positions: list[int], names: list[Any]) -> tuple[Field, ...]:
        """The fields of the source, the target and any weight, at these positions."""
        fields, sides = [], self.shape or (MOST_CLAIMED, MOST_CLAIMED)
        limit = f", the limit without shape=. For any ids, {RELABEL}" * (not self.shape)
        for p, role, n in zip(positions[:2], _ENDS, sides, strict=True):
            if self.options.relabel:
                heading = names[p] if isinstance(names[p], str) else ""
                fields.append(Field(p, role, label=heading))
            else:
                fields.append(Field(p, role, self.base, self.base + n - 1, limit))
        return (*fields, *(Field(p, "weight") for p in positions[2:]))

    def matrix(self, start: int, layout: RecordFormat) -> Any:
        """The matrix of the edges from byte ``start`` on."""
        options, shape = self.options, self.shape
        options.check_shape(shape)
        rules = options.rules(self.text, np.dtype("f8"))
        if self.promise and not self.format_was_given:
            count, line = self.promise
            cure = f". If that count is wrong, pass format={self.kind!r}"
            rules = replace(rules, promise=(count, line.number), overruling=cure)
        base = 0 if options.relabel else self.base
        source = Body(self.text, start, layout, rules, base).source(bool(shape))
        return options.matrix(source, shape, self.chunks, True, self.least)


def _table(file: EdgeList, head: Head, lines: list[str]) -> Table:
    """Split the first lines into fields, detecting the delimiter if none was given."""
    spelling, has_names = file.spelling, file.options.relabel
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
        raise ValueError(f"in {file.text}, {error}") from None
    return Table(file.text, head, delimiter, rows, file.options)


def _head_without_comments(file: EdgeList) -> Head:
    """The file's head for ``comments=False``.

    A line that begins like a comment then counts as one only if it lacks an edge's
    fields.
    """
    lines = Head.of(file.text.lines(), False).lines
    marked = [x for x in Head.of(lines, True).comments if not dialect.is_tag(x.text)]
    others = [x.text for x in lines if x not in marked]
    if not (marked and others):
        return Head([], lines)
    if has_dictionaries := others[-1].endswith("}"):
        others = [line.partition("{")[0] or line for line in others]
    table = _table(file, Head([], []), others)
    edge, may_be_header = table.rows[-1], file.spelling.header and table.delimiter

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


def _first_lines(file: EdgeList, head: Head) -> tuple[Table, bool]:
    """The first lines as a table, and whether they end in networkx's dictionaries.

    The table leaves those dictionaries out.
    """
    lines = [line.text for line in head.lines]
    if lines and lines[-1].endswith("}"):
        ends = [line.partition("{")[0] or line for line in lines]
        table = _table(file, head, ends)
        is_dictionary = lines[-1][len(ends[-1]) :].startswith(("{}", "{'"))
        # More fields make it a table, unless they may be the words of names.
        are_words = file.options.relabel and not table.delimiter
        if is_dictionary and (are_words or len(table.rows[-1]) <= 2):
            return table, True
    return _table(file, head, lines).with_blank_heading(file.spelling.header), False


def _read_plain(file: EdgeList, head: Head, trust_format: bool) -> Any:
    """Work out the header and the columns from the first lines, and read the edges.

    ``trust_format`` skips the checks that the file might be something else.
    """
    text, spelling, options = file.text, file.spelling, file.options
    if spelling.comments:
        head = Head.of(text.lines(), True)
    elif spelling.comments is False:
        head = _head_without_comments(file)
    table, has_dictionaries = _first_lines(file, head)
    delimiter, rows = table.delimiter, table.rows
    first, names = table.heading(spelling.header, trust_format)
    top = head.lines[first - 1].stop if 0 < first <= len(rows) else 0
    above = table.comments_above(first) if first < len(rows) else head.comments
    file = replace(file, promise=file.promise or _snap_edge_count(above))
    # A line below the header that begins like a comment may be an edge.
    comments = [x for x in above if x.start >= top and spelling.comments is None]
    if first >= len(rows):
        for line in comments:
            name, *others = dialect.words(line.text)
            if dialect.is_tag(name) and others and not name.endswith(":"):
                raise text.error(line.start, dialect.ambiguous_comment(line.text))
        fields = file.fields([0, 1], [0, 1])
        layout = RecordFormat(delimiter, ".", 2, fields, spelling.comments)
        return file.matrix(head.lines[-1].stop if head.lines else 0, layout)

    start, body, attribute = head.lines[first].start, rows[first:], None
    if not (first or has_dictionaries):
        names = table.with_index(names, trust_format)
    columns = [[row[n] for row in body if n < len(row)] for n in range(len(names))]
    try:
        if has_dictionaries:
            attribute = _weight_attribute(head.lines[first:], options)
            names = [*names[:2], "weight"]
            options = replace(options, weight="weight")
            columns = [*columns[:2], []]
        positions = options.positions(
            names,
            list(map(_may_be_weights, columns)),
            lambda n: [_real(field) for field in columns[n]],
        )
    except ValueError as error:
        raise text.error(start, f"{error}{_dense_matrix_hint(body)}") from None
    if spelling.header is None and not options.relabel:
        table.check_above(first, positions, len(names))
    numbers = positions[2:] if options.relabel else positions
    decimal = dialect.decimal_mark(field for p in numbers for field in columns[p])
    layout = RecordFormat(
        delimiter,
        spelling.decimal or decimal,
        len(names),
        file.fields(positions, names),
        spelling.comments,
        attribute,
        begins_with_text=0 not in numbers and not all(map(is_numeric, columns[0])),
    )
    ids = {*columns[positions[0]], *columns[positions[1]]}
    for line in comments:
        if layout.may_be_edge(line.text, lambda: ids, is_on_top=not first):
            raise text.error(line.start, dialect.ambiguous_comment(line.text))
    # With comments=False, the layout judges the lines between the header and the edges.
    return file.matrix(top if spelling.comments is False else start, layout)


def _snap_edge_count(comments: list[Line]) -> tuple[int, Line] | None:
    """The count in SNAP's comment "# Nodes: N Edges: M", with its line."""
    for line in comments:
        if sizes := _SNAP_SIZES.match(line.text.strip()):
            return int(sizes[1]), line
    return None


def _may_be_weights(column: list[str]) -> bool:
    quantities = [_QUANTITY.fullmatch(field[:99]) for field in column if field]
    return any(map(is_numeric, column)) or bool(quantities and all(quantities))


def _real(field: str) -> float:
    is_real = re.fullmatch(r"-?\d+([.,]\d*)?(e[+-]?\d+)?", field, re.I | re.ASCII)
    return float(field.replace(",", ".")) if is_real else np.nan


def _dense_matrix_hint(rows: list[list[str]]) -> str:
    if len(rows[0]) < 5 and len(rows[0]) != len(rows):
        return ""
    return ". If the file is not edges but a dense matrix, load it with pandas.read_csv"


def _weight_attribute(lines: list[Line], options: EdgeOptions) -> str:
    """Which key of networkx's dictionaries holds the weight, as `RecordFormat` takes it."""
    if options.weight is None:
        return ""
    found: dict[str, str] = {}
    for line in lines:
        found |= dialect.attributes_of(dialect.split_attributes(line.text, None)[1])
    wanted = "weight" if options.weight == "auto" else options.weight
    if isinstance(wanted, str) and wanted.casefold() in map(str.casefold, found):
        return wanted
    if options.weight == "auto":
        return "auto"
    if found or not isinstance(wanted, str):
        raise ValueError(f"weight= must name one of the attributes {list(found)}")
    return wanted


def _with_konect_header(file: EdgeList, head: Head) -> EdgeList:
    """Apply what a KONECT file's first two comments say to the options.

    Ids count from 1. The columns are the source, the target, any weight, and any time.
    """
    text, options = file.text, file.options
    said = KONECT_LINE.match(head.comments[0].text) if head.comments else None
    if not said:
        raise text.error(0, "a KONECT file begins with '% sym', '% asym' or '% bip'")
    structure = {"sym": "symmetric", "bip": "bipartite"}.get(said[1].lower())
    width = len(dialect.words(head.lines[0].text)) if head.lines else 2
    changes: dict[str, Any] = {structure: True} if structure else {}
    if options.weight == "auto":
        changes["weight"] = 2 if width > 2 else None
    spelling = file.spelling._replace(comments=file.spelling.comments is not False)
    file = replace(file, spelling=spelling, options=replace(options, **changes), base=1)
    for line in head.comments[1:2]:
        if sizes := _KONECT_SIZES.match(line.text.strip()):
            count, *sides = map(int, sizes.groups())
            least = settled_shape(f"{text}, line {line.number},", sides, None)
            file = replace(file, least=least, promise=(count, line))
    return file


def _read_dimacs(file: EdgeList) -> Any:
    """Read a DIMACS graph, whose ids count from 1.

    Lines that begin with "a" are directed arcs, and those with "e" are undirected edges.
    """
    text, options = file.text, file.options
    lines = Head.of(x for x in text.lines() if not re.match(r"\s*c\b", x.text)).lines
    if not lines or not (said := DIMACS_LINE.match(lines[0].text)):
        cause = "a DIMACS graph begins with 'p sp' or 'p edge', and its sizes"
        raise text.error(0, cause)
    letter = "a" if said[1] == "sp" else "e"
    if letter == "e":  # some list each edge both ways
        options = replace(options, symmetric=True, duplicates="max")
    width = min(max(len(lines[-1].text.split()), 3), 4)
    positions = [1, 2, 3][: 2 if options.weight is None else width - 1]
    if options.source is not None or options.weight not in ("auto", None):
        raise text.error(0, "a DIMACS graph has no columns to choose among")
    least = settled_shape(f"{text}, line {lines[0].number},", [int(said[2])] * 2, None)
    promise = (int(said[3]), lines[0])
    file = replace(file, options=options, base=1, least=least, promise=promise)
    fields = file.fields(positions, list(range(width)))
    layout = RecordFormat(None, ".", width, fields, True, letter=letter)
    return file.matrix(lines[0].stop, layout)
