"""Read Matrix Market files, including ones that a spreadsheet or editor has altered."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import dialect, entries
from dask_distspmm.io.body import Body, values_of
from dask_distspmm.io.dialect import Head, Spelling, shown, words
from dask_distspmm.io.entries import Entries, Rules, Source
from dask_distspmm.io.formats import BANNER, find_banner
from dask_distspmm.io.records import Field, RecordFormat
from dask_distspmm.io.sizes import MOST_ENTRIES, Shape, settled_shape
from dask_distspmm.io.text import Line, Text

_REAL = (Field(0, "value"),)
#: For each value of the banner's "field": the dtype, and the fields of a value.
_FIELDS = {
    "real": ("f8", _REAL),
    "double": ("f8", _REAL),
    "float": ("f8", _REAL),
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


def read_matrix_market(
    text: Text, shape: Shape | None, chunks: str | int, spelling: Spelling
) -> da.Array:
    banner = find_banner(text)
    at, below = (banner.start, banner.stop) if banner else (0, 0)
    qualifiers = banner and _qualifiers(text, banner)
    lines = Head.of(line for line in text.lines() if line.start >= below).lines
    if not lines:
        raise text.error(at, "the file is truncated: no line of sizes follows")
    sizes, head = lines[0], [line.text for line in lines[1:]]
    delimiter = spelling.separator(lambda: dialect.delimiter_of(head))
    seen = [dialect.split(dialect.without_comment(line), delimiter) for line in head]
    if not qualifiers:
        field = {2: "pattern", 4: "complex"}.get(len(seen[0]) if seen else 0, "real")
        qualifiers = ("coordinate", field, "general")
    form, field, symmetry = qualifiers
    dtype, fields = np.dtype(_FIELDS[field][0]), _FIELDS[field][1]
    shape, count = _sizes(text, sizes, form, symmetry, shape)
    if form == "coordinate":
        fields = (
            Field(0, "row index", 1, shape[0]),
            Field(1, "column index", 1, shape[1]),
            *(f._replace(position=f.position + 2) for f in fields),
        )
    elif len(fields) == 1:  # a spreadsheet may have padded the lines
        delimiter = head[0][-1] if head and head[0][-1] in ",;" else None
        seen = [dialect.split(line, delimiter) for line in head]
    decimal = spelling.decimal or dialect.decimal_mark(itertools.chain(*seen))
    layout = RecordFormat(delimiter, decimal, len(fields), fields)
    rules, promise = Rules(str(text), dtype, symmetry=symmetry), (count, sizes.number)
    listed = replace(rules, one_triangle=symmetry != "general", promise=promise)
    body = Body(text, sizes.stop, layout, listed, base=1)
    if form == "coordinate":
        return body.source(may_guess=True).array(shape, chunks)
    piece = Task(None, _nonzeros, body, shape[0], count)
    is_small = text.is_shorter_than(entries.SMALL_BYTES)
    source = Source(rules, tokenize(repr(body)), [piece], is_small=is_small)
    return source.array(shape, chunks)


def _qualifiers(text: Text, banner: Line) -> tuple[str, str, str]:
    """The format, field and symmetry that the banner names."""
    at, said = banner.start, words(BANNER.sub(r"\1", banner.text).lower())
    if said[:1] == ["vector"]:
        raise text.error(at, "this file holds a vector object, and a matrix is needed")
    said = said[: len(_QUALIFIERS)]
    if len(said) < len(_QUALIFIERS):
        raise text.error(at, f"the banner must name the {', '.join(_QUALIFIERS)}")
    for word, (name, choices) in zip(said, _QUALIFIERS.items(), strict=True):
        if word not in choices:
            cause = f"the {name} {word[:40]!r} is not one of {', '.join(choices)}"
            raise text.error(at, cause)
    for pair in ({"array", "pattern"}, {"unsigned-integer", "skew-symmetric"}):
        if pair <= set(said):
            raise text.error(at, f"a matrix can't be both {' and '.join(sorted(pair))}")
    _, form, field, symmetry = said
    return form, field, symmetry


def _sizes(
    text: Text, line: Line, form: str, symmetry: str, shape: Shape | None
) -> tuple[Shape, int]:
    """The shape, and how many lines follow."""
    names = ("rows", "columns", "entries")[: 2 if form == "array" else 3]
    at, sizes = line.start, words(dialect.without_comment(line.text))
    are_whole = all(re.fullmatch("[0-9]{1,99}", size) for size in sizes)
    if len(sizes) != len(names) or not are_whole:
        cause = f"{shown(line.text)} should be the numbers of {', '.join(names)}"
        raise text.error(at, cause)
    height, width, *promised = map(int, sizes)
    shape = settled_shape(f"{text}, line {line.number},", (height, width), shape)
    if symmetry != "general" and height != width:
        raise text.error(at, f"a {symmetry} matrix must be square, not {shape}")
    triangle = height * (height + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    (count,) = promised or [height * width if symmetry == "general" else triangle]
    if count > MOST_ENTRIES:
        cause = f"{count:,} entries are over the limit of {MOST_ENTRIES:,} (2**44)"
        raise text.error(at, cause)
    if text.is_seekable and count > (size := text.file.size or count):
        cause = f"the file is truncated: {count:,} entries can't fit in its size"
        raise text.error(at, f"{cause} of {size:,} bytes")
    return shape, count


def _nonzeros(body: Body, height: int, promised: int) -> Iterator[Entries]:
    """Yield the nonzeros of a file in the dense "array" format.

    It lists every value, column by column, or one triangle if it has a symmetry.
    """
    text, rules, count = body.text, body.rules, 0
    gap = int(rules.symmetry == "skew-symmetric")
    if rules.one_triangle:
        if text.is_shorter_than(height - 1):
            rules.check_counts([])
        starts = np.concatenate([[0], np.arange(height - gap, 0, -1).cumsum()])
    for window in text.windows(body.start):
        parts = body.layout.parse(text, *window)
        values = values_of(parts, len(parts[0]), rules.dtype)
        places = count + np.flatnonzero(values)
        if (count := count + len(values)) > promised:
            continue  # too many, and only to be counted
        if rules.one_triangle:
            columns = starts.searchsorted(places, "right") - 1
            rows = places - starts[columns] + columns + gap
        else:
            columns, rows = np.divmod(places, max(height, 1))
        yield Entries.of(rows, columns, values[values != 0])
    rules.check_counts([(count, 0, 0)])
