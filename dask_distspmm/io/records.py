"""The grammar of a line of numbers, and what is said when a line breaks it.

SciPy's and pandas' parsers take the start of ``2.505D+02`` or ``1,5`` for the number,
or pass over extra fields. Here a line is understood wholly or refused. `scanner` reads
ordinary lines at speed, and leaves every other one to this module.
"""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from dask_distspmm.io.text import Text, decoded

#: Fewer bytes than this aren't worth compiling the scanner for.
SCANNED_BYTES = 1 << 18
#: Lines are counted in slices whose masks need no new pages.
_COUNTED_BYTES = 60_000
COMMENTS = ("#", "%", "//", "```")
_NUMBER = re.compile(
    r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d{1,6})?|inf(inity)?|nan)", re.I | re.ASCII
)
#: Fortran leaves the letter out before an exponent of three digits.
_BARE_EXPONENT = re.compile(r"([+-]?\d*\.\d+)([+-]\d{3})")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_OPENING_QUOTE = re.compile(r'(^|[\s,;|])"[^"]*$')
_TRAILING_COMMENT = re.compile(r"\s+[#%]\s.*|\s+#.*")


class Field(NamedTuple):
    """A whole number from ``least`` to ``most``; a real one if they are None."""

    position: int
    name: str
    least: int | None = None
    most: int | None = None
    #: Said of a number that is too large.
    limit: str = ""


def split(line: str, delimiter: str | None) -> list[str]:
    """A line's fields, less any empty ones at its end. None splits at blanks."""
    if '"' not in line:
        fields = line.split(delimiter)
    else:
        line = line if delimiter else " ".join(line.split())
        try:
            (fields,) = csv.reader(
                [line], delimiter=delimiter or " ", skipinitialspace=True
            )
        except csv.Error:
            fields = line.split(delimiter)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def is_blank(line: str) -> bool:
    """Whether a line is a comment, or a spreadsheet's empty row."""
    text = line.strip().strip(',;|"\t ')
    return not text or line.lstrip().lstrip('"').startswith(COMMENTS)


def without_comment(line: str) -> str:
    return _TRAILING_COMMENT.sub("", line)


def number(field: str, decimal: str = ".") -> str | None:
    """A field as Python spells a number; None if it isn't one."""
    if decimal == ",":
        field = field.replace(".", "?").replace(",", ".")
    field = field.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(field):
        return field.lower().replace("d", "e")
    bare = _BARE_EXPONENT.fullmatch(field)
    return f"{bare[1]}e{bare[2]}" if bare else None


def is_numeric(field: str) -> bool:
    return bool(number(field) or number(field, ","))


def delimiter_of(lines: list[str]) -> str | None:
    """What separates the fields of some lines: whatever finds the most numbers."""

    def numbers(delimiter: str | None) -> int:
        rows = (split(without_comment(line), delimiter) for line in lines)
        # A comma at a field's edge is a separator: "1, 2".
        counts = (sum(is_numeric(f) and f == f.strip(",") for f in row) for row in rows)
        return sum(count for count in counts if count > 1)

    # A comma is last among equals, since it may be a decimal mark: "1;2;0,5".
    best = max((";", "|", None, "\t", ","), key=numbers)
    if not numbers(best):
        return None
    if best in (None, "\t"):
        # Tabs alone, if they keep apart fields that are empty or have blanks inside.
        tabbed = [line for line in lines if "\t" in line.strip()]
        words = (f.split() for line in tabbed for f in split(line, "\t"))
        mixed = any(len(w) > 1 and all(map(is_numeric, w)) for w in words)
        ragged = len({line.count("\t") for line in lines[-8:]}) > 1
        aligned = all("\t\t" in line or line[0] == "\t" for line in lines[-8:])
        return "\t" if tabbed and not (mixed or ragged or aligned) else None
    return best


def decimal_mark(fields: list[str]) -> str:
    """A comma if some value shows that it is no separator of thousands."""
    commas = (f for f in fields if "," in f and not _GROUPED.fullmatch(f))
    return "," if any(number(field, ",") for field in commas) else "."


@dataclass(frozen=True)
class Layout:
    """What every line of a file's body holds."""

    delimiter: str | None
    decimal: str
    #: How many fields there are, of which only ``fields`` are read.
    count: int
    fields: tuple[Field, ...]

    def parse(self, line: str) -> list[int | float] | None:
        """The values of ``fields``; None for a line that holds nothing."""
        if not line or (not line[0].isdigit() and is_blank(line)):
            return None
        delimiter = self.delimiter if (self.delimiter or "") in line else None
        found = split(line, delimiter)
        needed = max(field.position for field in self.fields) + 1
        if ("#" in line or "%" in line) and (
            len(found) != self.count or needed == self.count
        ):
            found = split(without_comment(line), delimiter)
        if line.count('"') % 2 and _OPENING_QUOTE.search(without_comment(line)):
            raise ValueError(
                f"{_shown(line)} has a quote that isn't closed on its line"
            )
        if delimiter and line.count(delimiter) + 1 >= self.count:
            found += [""] * (self.count - len(found))
        if not (needed if delimiter else self.count) <= len(found) <= self.count:
            cause = (
                "is it truncated?" if len(found) < self.count else "remove the others"
            )
            raise ValueError(
                f"{_shown(line)} has {len(found)} fields where {self.count} are "
                f"expected: {cause}"
            )
        return [self._value(found[field.position], field) for field in self.fields]

    def _value(self, text: str, field: Field) -> int | float:
        if (spelled := number(text, self.decimal)) is None:
            raise ValueError(self._not_a_number(text, field))
        if field.least is None or field.most is None:
            return float(spelled)
        value = Decimal(spelled)
        if not value.is_finite() or value != value.to_integral_value():
            raise ValueError(f"the {field.name} {_shown(text)} is not a whole number")
        if not field.least <= value <= field.most:
            raise ValueError(
                f"the {field.name} {text[:40]} is out of range: it must be from "
                f"{field.least} to {field.most}{field.limit if value > 0 else ''}"
            )
        return int(value)

    def _not_a_number(self, text: str, field: Field) -> str:
        if not text:
            return f"the {field.name} is missing"
        cause = f"the {field.name} {_shown(text)} is not a number"
        if is_numeric(text) and self.decimal == ",":
            return f"{cause} in a file whose decimal mark is a comma"
        if is_numeric(text):
            return f"{cause}: if its comma is a decimal mark, pass decimal=','"
        return cause


def _shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def parse(text: Text, layout: Layout, position: int, lot: bytes) -> list[np.ndarray]:
    """An array for each field of some whole lines: int64, or float64 if it is real."""
    data = np.frombuffer(lot, "u1")
    slices = (data[n : n + _COUNTED_BYTES] for n in range(0, len(lot), _COUNTED_BYTES))
    lines = 1 + sum(np.count_nonzero(part == ord("\n")) for part in slices)
    table = np.empty((len(layout.fields), lines), "i8")
    columns = [
        row.view("f8") if field.least is None else row
        for row, field in zip(table, layout.fields, strict=True)
    ]
    scan = None
    if len(lot) >= SCANNED_BYTES:
        from dask_distspmm.io.scanner import scanner

        scan = scanner(layout, lot, table)
    start = count = 0
    while True:
        if scan is not None:
            start, count = scan(start, count)
        if start >= len(lot):
            return [column[:count] for column in columns]
        stop = lot.find(b"\n", start) + 1 or len(lot)
        try:
            values = layout.parse(decoded(lot[start:stop]))
        except ValueError as error:
            raise text.error(position + start, str(error)) from None
        if values is not None:
            for column, value in zip(columns, values, strict=True):
                unsigned = isinstance(value, int) and value >= 2**63
                column[count] = value - 2**64 if unsigned else value
            count += 1
        start = stop
