"""Detect a text file's dialect: its comments, its delimiter and its decimal mark."""

from __future__ import annotations

import ast
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dask_distspmm.io.optional import parsing_python
from dask_distspmm.io.text import Line

#: The lines, or rows of a table, from which a dialect and the columns' roles are guessed.
LINES_LOOKED_AT = 200
# Python and Arrow both read these patterns.
#: A blank line, or a spreadsheet's row of empty cells.
EMPTY = '^[\\s,;|"\xa0]*$'
COMMENT = r'^\s*"*(#|%|//|```)'
#: A comment's mark that may be part of a name: "#cats", but not "# cats".
TAG = r'^\s*"*[#%/`]+[^\s#%/`]'
#: What a spreadsheet shows for a failed formula. It begins an edge, and not a comment.
FAILED_FORMULA = r'^\s*"?#(N/A\b|NAME\?|(REF|VALUE|NUM|NULL|DIV/0)!)'
#: How an absent value is spelled, in lower case.
MISSING = {"na", "n/a", "#n/a", "null", "none", "-", "?"}
#: Fortran leaves the letter out before an exponent of three digits.
NUMBER = r"[+-]?((\d+(\.\d*)?|\.\d+)([ed][+-]?\d+)?|\d*\.\d+[+-]\d{3}|inf(inity)?|nan)"

_NUMBER = re.compile(NUMBER, re.I | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_TRAILING_COMMENT = re.compile(r"\s(#|%\s).*")
_SEPARATORS = ("::", "\t", ";", "|", ",")
#: The characters of a line that are examined, which bounds the time on a huge line.
_LONGEST = 1 << 12


class Spelling(NamedTuple):
    """`read`'s options for text. One that is None is detected from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    comments: bool | None = None

    def separator(self, found: Callable[[], str | None]) -> str | None:
        """The delimiter that was given, or else ``found()``. None means any blanks."""
        return found() if self.delimiter is None else self.delimiter.strip(" ") or None


class Head(NamedTuple):
    """The first lines of a file, with comments and data apart."""

    comments: list[Line]
    #: Up to `LINES_LOOKED_AT` lines that are neither comments nor empty.
    lines: list[Line]

    @classmethod
    def of(cls, lines: Iterable[Line], comments: bool | None = None) -> Head:
        head = cls([], [])
        for line in lines:
            line = line._replace(text=line.text[: 16 * _LONGEST].rstrip())
            if (
                comments is not False
                and re.match(COMMENT, line.text)
                and (comments or not re.match(FAILED_FORMULA, line.text))
            ):
                head.comments.append(line)
                del head.comments[LINES_LOOKED_AT:-LINES_LOOKED_AT]
            elif not re.match(EMPTY, line.text):
                head.lines.append(line)
            if len(head.lines) == LINES_LOOKED_AT:
                break
        return head

    @property
    def is_all(self) -> bool:
        """Whether these lines are the whole file."""
        return len(self.lines) < LINES_LOOKED_AT


def shown(text: str) -> str:
    """Quote a piece of text for an error message, shortened if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def words(line: str) -> list[str]:
    """Split a line at blanks, quotes and every common delimiter."""
    return re.findall(r'[^\s,;|"]+', line)


def split(line: str, delimiter: str | None) -> list[str]:
    """A line's fields, less any empty ones at its end. None splits at blanks."""
    fields = line.split(delimiter)
    if '"' in line:
        mark = (delimiter or " ")[0]
        line = mark.join(fields)
        try:
            (fields,) = csv.reader([line], delimiter=mark, skipinitialspace=True)
        except csv.Error as error:
            raise ValueError(f"{shown(line)} can't be split: {error}") from None
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def without_comment(line: str) -> str:
    return _TRAILING_COMMENT.sub("", line)


def is_numeric(field: str) -> bool:
    """Whether a field is a number, with a point or a comma as its decimal mark."""
    field = field.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return len(field) < _LONGEST and bool(_NUMBER.fullmatch(field))


def is_word(field: str) -> bool:
    """Whether a field is neither a number nor a spelling of a missing value."""
    return not is_numeric(field) and (field.lower() or "na") not in MISSING


def is_tag(text: str) -> bool:
    return bool(re.match(TAG, text))


def ambiguous_comment(comment: str) -> str:
    return (
        f"it is ambiguous whether {shown(comment)} is a comment: pass comments=True if "
        "so, or comments=False if every such line with the fields of an edge is one"
    )


def delimiter_of(lines: list[str]) -> str | None:
    """The delimiter that splits these lines into the most numbers. None means blanks."""
    lines = [line[:_LONGEST] for line in lines]

    def numbers(delimiter: str | None) -> int:
        rows = (split(without_comment(line), delimiter) for line in lines)
        # A comma at a field's edge is a separator: "1, 2".
        counts = (sum(is_numeric(f) and f == f.strip(",") for f in row) for row in rows)
        return sum(count for count in counts if count > 1)

    # A comma is last among equals, since it may be a decimal mark: "1;2;0,5".
    best = max(("::", ";", "|", None, "\t", ","), key=numbers)
    if not numbers(best):
        return None
    if best in (None, "\t"):
        # Tabs alone, if they keep apart fields that are empty or have blanks inside.
        tabbed = [line for line in lines if "\t" in line.strip()]
        parts = (f.split() for line in tabbed for f in split(line, "\t"))
        mixed = any(len(p) > 1 and all(map(is_numeric, p)) for p in parts)
        ragged = len({line.count("\t") for line in lines[-8:]}) > 1
        aligned = all("\t\t" in line or line[0] == "\t" for line in lines[-8:])
        return "\t" if tabbed and not (mixed or ragged or aligned) else None
    return best


def delimiter_among_names(lines: list[str]) -> str | None:
    """The delimiter of lines whose ids may be names. None means blanks.

    A name may contain blanks or delimiters, so this picks one that every line has.
    """
    lines = lines[min(len(lines) // 2, 4) :]  # below any title and header
    by_numbers = delimiter_of(lines)
    rows = [split(line, by_numbers) for line in lines]
    if all(is_numeric(f) and "," not in "".join(row[:2]) for row in rows for f in row):
        return by_numbers
    for mark in _SEPARATORS:
        if not all(len(split(line, mark)) > 1 for line in lines):
            continue
        rows = [split(line, None) for line in lines]
        if (
            mark != "\t"
            and len(set(map(len, rows))) == 1 < len(rows[0])
            and all(is_numeric(field) for row in rows for field in row[2:])
            and not any(f.endswith(mark) or '"' in f for row in rows for f in row)
        ):
            raise ValueError(
                f"it is ambiguous what separates the fields of {shown(lines[0])}: pass "
                f"delimiter={mark!r}, or delimiter=' ' for blanks"
            )
        return mark
    counts = Counter(m for m in _SEPARATORS for line in lines if m in line.strip())
    mark, count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    blanks = sum(len(line.split()) > 1 for line in lines)
    return mark if count > blanks else None


def decimal_mark(fields: Iterable[str]) -> str:
    """The decimal mark: a comma if some number's comma can't be grouping thousands."""
    commas = (f for f in fields if "," in f and not _GROUPED.fullmatch(f))
    return "," if any(map(is_numeric, commas)) else "."


def split_attributes(line: str, delimiter: str | None) -> tuple[list[str], str]:
    """A line of `networkx.write_edgelist`, as its ids and its dictionary."""
    ends, brace, rest = line.partition("{")
    return split(ends, delimiter), (brace + rest).strip() or "{}"


def weight_in(dictionary: str, key: str) -> str:
    """The weight in a networkx attribute dictionary, as text. It is "1" if absent."""
    found = attributes_of(dictionary) if key else {}
    found = {name.casefold(): value for name, value in found.items()} | found
    if key != "auto":
        return found.get(key, found.get(key.casefold(), "1"))
    numeric = (name for name, value in found.items() if is_numeric(value))
    if "weight" not in found and (name := next(numeric, None)) is not None:
        raise ValueError(
            "it is ambiguous whether the edges are weighted: pass "
            f"weight={name!r} or another attribute, or weight=None"
        )
    return found.get("weight", "1")


def attributes_of(dictionary: str) -> dict[str, str]:
    """Parse a networkx attribute dictionary, keeping its values as text.

    Nothing is evaluated.
    """
    try:
        with parsing_python:
            tree = ast.parse(dictionary, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = ast.Constant(None)
    if not isinstance(tree, ast.Dict):
        raise ValueError(f"{shown(dictionary)} is not a dictionary of attributes")
    spelled, found = dictionary.encode(), {}
    for key, value in zip(tree.keys, tree.values, strict=True):
        text = spelled[value.col_offset : value.end_col_offset].decode()
        text = re.sub(r"^np\.\w+\((.*)\)$", r"\1", text).strip("'")
        text = {"True": "1", "False": "0"}.get(text, text)
        found[str(getattr(key, "value", ""))] = text
    return found
