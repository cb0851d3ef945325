"""Edge lists as text: work out from the first lines how the rest are laid out."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_distspmm.io import records
from dask_distspmm.io.body import Body
from dask_distspmm.io.columns import EdgeOptions, named_ends
from dask_distspmm.io.entries import Rules
from dask_distspmm.io.records import Field, Layout, is_numeric
from dask_distspmm.io.sizes import MOST_CLAIMED, Shape
from dask_distspmm.io.text import Text

_LINES_LOOKED_AT = 200
#: A title or a row of units may have as many fields as the header.
_HEADER_LINES = 2
#: How the SNAP collection's files begin.
_EDGE_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})\b", re.I)
_NUMBER_THEM = "ids must be numbers that count from 0"


class _Line(NamedTuple):
    number: int
    position: int
    text: str


def read_edge_list(
    text: Text,
    shape: Shape | None,
    chunks: str | int,
    decimal: str | None,
    options: EdgeOptions,
) -> da.Array:
    comments, lines = _head(text)
    delimiter = records.delimiter_of([line.text for line in lines])
    rows = [records.split(records.without_comment(x.text), delimiter) for x in lines]
    widths = Counter(len(row) for row in rows if sum(map(is_numeric, row)) > 1)
    if not widths:
        _check_is_empty(text, lines)
    width = max(widths, key=widths.__getitem__, default=2)
    first = next((n for n, row in enumerate(rows) if _is_edge(row, width)), len(rows))
    start = lines[first].position if widths else _end(text)
    above = [line for line in comments if line.position < start]

    positions = [0, 1]
    if widths:
        names = _names(text, above, lines[:first], delimiter, width)
        width = len(names)
        numeric = [
            any(len(row) > n and is_numeric(row[n]) for row in rows[first:])
            for n in range(width)
        ]
        try:
            positions = options.positions(names, numeric)
        except ValueError as error:
            raise text.error(start, str(error)) from None
        _check_preamble(text, lines[:first], rows[:first], positions, width)

    most = shape or (MOST_CLAIMED, MOST_CLAIMED)
    limit = "" if shape else f" (the limit without shape= is {MOST_CLAIMED:,} ids)"
    fields = [
        Field(position, name, 0, length - 1, limit)
        for position, name, length in zip(
            positions, ("source id", "target id"), most, strict=False
        )
    ] + [Field(position, "weight") for position in positions[2:]]
    seen = [row[p] for row in rows[first:] for p in positions if p < len(row)]
    layout = Layout(
        delimiter, decimal or records.decimal_mark(seen), width, tuple(fields)
    )
    promised, promise_line = next(
        ((int(m[1]), x.number) for x in above if (m := _EDGE_COUNT.match(x.text))),
        (None, 0),
    )
    dtype = np.dtype("f8")
    rules = Rules(
        str(text.path), dtype, options.duplicates, promised, False, promise_line
    )
    return Body(text, start, layout, rules, 0, options.symmetry).array(shape, chunks)


def _head(text: Text) -> tuple[list[_Line], list[_Line]]:
    """The first comments, and the first other lines."""
    comments: list[_Line] = []
    lines: list[_Line] = []
    for number, (position, _, line) in enumerate(text.lines(), start=1):
        if not records.is_blank(line):
            lines.append(_Line(number, position, line))
        elif line.strip(",;|\t "):
            comments.append(_Line(number, position, line.strip()))
            del comments[_LINES_LOOKED_AT:-_LINES_LOOKED_AT]
        if len(lines) == _LINES_LOOKED_AT:
            break
    return comments, lines


def _end(text: Text) -> int:
    return max((position + len(lot) for position, lot in text.windows()), default=0)


def _is_edge(row: list[str], width: int) -> bool:
    numbers = sum(map(is_numeric, row))
    return numbers == len(row) or (
        numbers > 1 and (len(row) == width or is_numeric(row[0]))
    )


def _check_is_empty(text: Text, lines: list[_Line]) -> None:
    """Where no line has two numbers, there may be a header and nothing else."""
    for n, line in enumerate(lines):
        if n or not named_ends(re.split(r"[\s,;|]+", line.text.strip())):
            line = lines[min(1, len(lines) - 1)]
            cause = f"{line.text[:60]!r} is not a pair of ids: {_NUMBER_THEM}"
            raise text.error(line.position, cause)


def _names(
    text: Text,
    comments: list[_Line],
    above: list[_Line],
    delimiter: str | None,
    width: int,
) -> list[Any]:
    """From a header, or a comment that is plainly one; else the columns' numbers."""
    marks = dict.fromkeys((delimiter, "\t", ",", ";", None))
    for line in [*above[::-1], *comments[::-1]]:
        for mark in marks:
            names = records.split(line.text.lstrip("#%/ "), mark)
            if not named_ends(names) or (len(names) != width and line not in above):
                continue
            if len(names) == width - 1:
                return ["", *names]  # R gives its row names no heading
            if len(names) == width or (len(names) > width and delimiter):
                return names  # any further columns are empty so far
            cause = f"the header has {len(names)} columns but the edges have {width}"
            raise text.error(line.position, cause)
    headers = (records.split(line.text, mark) for line in above[-1:] for mark in marks)
    numbers: list[Any] = list(range(width))
    return next((h for h in headers if len(h) == width), numbers)


def _check_preamble(
    text: Text,
    lines: list[_Line],
    rows: list[list[str]],
    positions: list[int],
    width: int,
) -> None:
    """A title or a header is passed over, but not what may be a broken edge."""
    alike = 0
    for line, row in zip(lines, rows, strict=True):
        alike += len(row) == width
        suspects = [row[n] for n in positions] if len(row) == width else row[:1]
        if alike > _HEADER_LINES or any(map(is_numeric, suspects)):
            raise text.error(
                line.position,
                f"{line.text[:60]!r} has ids that are not numbers: {_NUMBER_THEM}, "
                "and if this is a title, put # before it",
            )
