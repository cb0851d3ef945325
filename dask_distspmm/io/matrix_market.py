"""Matrix Market files, as NIST's report defines them and as people save them."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import records
from dask_distspmm.io.body import SMALL_BYTES, Body, values_of
from dask_distspmm.io.entries import Entries, Piece, Rules, Source
from dask_distspmm.io.records import Field, Layout
from dask_distspmm.io.sizes import MOST_ENTRIES, Shape, settled_shape
from dask_distspmm.io.text import Text

_BANNER = re.compile(r'[\s"]*%+\s*matrixmarket\b(.*)', re.I)
_SEPARATORS = re.compile(r'[\s,;|"]+')
_REAL = (Field(0, "value"),)
_FIELDS = {
    "real": ("f8", _REAL),
    "double": ("f8", _REAL),
    "integer": ("i8", (Field(0, "value", -(2**63), 2**63 - 1),)),
    "unsigned-integer": ("u8", (Field(0, "value", 0, 2**64 - 1),)),
    "complex": ("c16", (Field(0, "real part"), Field(1, "imaginary part"))),
    "pattern": ("f8", ()),
}
_QUALIFIERS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_LINES_LOOKED_AT = 200


def find_banner(text: Text) -> tuple[int, list[str]] | None:
    """Its position and words. Comments or a title may precede it, but no entry."""
    for position, _, line in itertools.islice(text.lines(), _LINES_LOOKED_AT):
        if banner := _BANNER.match(line):
            return position, _words(banner[1].lower())
        if line.lstrip()[:1].isdigit() and all(map(records.is_numeric, _words(line))):
            break
    return None


def _words(line: str) -> list[str]:
    return [word for word in _SEPARATORS.split(line) if word]


def read_matrix_market(
    text: Text, shape: Shape | None, chunks: str | int, decimal: str | None
) -> da.Array:
    at, form, field, symmetry = _qualifiers(text)
    dtype, values = np.dtype(_FIELDS[field][0]), _FIELDS[field][1]
    lines = (
        (number, start, stop, line)
        for number, (start, stop, line) in enumerate(text.lines(), start=1)
        if start > at and not records.is_blank(line)
    )
    number, at, start, line = next(lines, (0, at, 0, ""))
    if not line:
        raise text.error(at, "the file is truncated: no line of sizes follows")
    names = ("rows", "columns", "entries")[: 2 if form == "array" else 3]
    sizes = _words(records.without_comment(line))
    if len(sizes) != len(names) or not all(
        re.fullmatch("[0-9]{1,99}", s) for s in sizes
    ):
        cause = f"{line[:60]!r} should be the numbers of {', '.join(names)}"
        raise text.error(at, cause)
    height, width, *promised = map(int, sizes)
    shape = settled_shape(f"{text.path}, line {number},", (height, width), shape)
    if symmetry != "general" and height != width:
        raise text.error(at, f"a {symmetry} matrix must be square, not {shape}")
    count = promised[0] if promised else _listed(shape, symmetry)
    if count > MOST_ENTRIES:
        cause = f"{count:,} entries are over the limit of {MOST_ENTRIES:,} (2**44)"
        raise text.error(at, cause)
    if text.is_seekable and count > text.stamp.size:
        cause = f"the file is truncated: {count:,} entries can't fit in its size"
        raise text.error(at, f"{cause} of {text.stamp.size:,} bytes")

    fields = values
    if form == "coordinate":
        fields = (Field(0, "row index", 1, height), Field(1, "column index", 1, width))
        fields += tuple(f._replace(position=f.position + 2) for f in values)
    head = [line for *_, line in itertools.islice(lines, _LINES_LOOKED_AT)]
    delimiter = records.delimiter_of(head) if len(fields) > 1 else None
    if len(fields) == 1 and head and head[0][-1] in ",;":
        delimiter = head[0][-1]  # a spreadsheet has padded the lines
    seen = [field for line in head for field in records.split(line, delimiter)]
    layout = Layout(
        delimiter, decimal or records.decimal_mark(seen), len(fields), fields
    )
    rules = Rules(str(text.path), dtype, promised=count, header_line=number)
    body = Body(text, start, layout, rules, 1, symmetry, symmetry != "general")
    if form == "coordinate":
        return body.array(shape, chunks)
    piece = Task(None, _ArrayBody(body, shape).piece)
    is_small = text.is_shorter_than(SMALL_BYTES)
    source = Source(rules, tokenize(repr(body)), [piece], is_small=is_small)
    return source.array(shape, chunks)


def _qualifiers(text: Text) -> tuple[int, str, str, str]:
    if (banner := find_banner(text)) is None:
        raise text.error(
            0,
            "a Matrix Market file must begin with a banner such as "
            "'%%MatrixMarket matrix coordinate real general'",
        )
    at, words = banner
    if words[:1] == ["vector"]:
        raise text.error(at, "this file holds a vector object, and a matrix is needed")
    words = words[: len(_QUALIFIERS)]
    if len(words) < len(_QUALIFIERS):
        raise text.error(at, f"the banner must name the {', '.join(_QUALIFIERS)}")
    for word, (name, choices) in zip(words, _QUALIFIERS.items(), strict=True):
        if word not in choices:
            cause = f"the {name} {word[:40]!r} is not one of {', '.join(choices)}"
            raise text.error(at, cause)
    _, form, field, symmetry = words
    for pair in ({"array", "pattern"}, {"unsigned-integer", "skew-symmetric"}):
        if pair <= set(words):
            raise text.error(at, f"a matrix can't be both {' and '.join(sorted(pair))}")
    return at, form, field, symmetry


def _listed(shape: Shape, symmetry: str) -> int:
    """How many values the array format lists."""
    height, width = shape
    if symmetry == "general":
        return height * width
    return height * (height + (-1 if symmetry == "skew-symmetric" else 1)) // 2


@dataclass(frozen=True)
class _ArrayBody:
    """Every value, column by column; with a symmetry, from the diagonal down."""

    body: Body
    shape: Shape

    def piece(self) -> Piece:
        text, rules, symmetry = self.body.text, self.body.rules, self.body.symmetry
        places, kept, count = [np.empty(0, "i8")], [np.empty(0, rules.dtype)], 0
        for window in text.windows(self.body.start):
            parts = records.parse(text, self.body.layout, *window)
            values = values_of(parts, len(parts[0]), rules.dtype)
            places.append(count + np.flatnonzero(values))
            kept.append(values[places[-1] - count])
            count += len(values)
        rules.judge([(count, 0, 0)])
        place, height = np.concatenate(places), self.shape[0]
        if symmetry == "general":
            columns, rows = np.divmod(place, max(height, 1))
        else:
            gap = int(symmetry == "skew-symmetric")
            starts = np.concatenate([[0], np.arange(height - gap, 0, -1).cumsum()])
            columns = starts.searchsorted(place, "right") - 1
            rows = place - starts[columns] + columns + gap
        entries = Entries.of(rows, columns, np.concatenate(kept))
        return Piece(entries.mirrored(symmetry), (count, 0, 0))
