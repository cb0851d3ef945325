"""Find where an edge list's edges begin, and what its columns are called.

The first lines may be a title, a header or edges. pandas and R add to the doubt, since by
default they write row numbers as a first column, and pandas names columns 0, 1, 2. These
heuristics look for each writer's habits, and raise an error that says what to pass where
two readings remain. ``trust_format`` means that the format is known, by ``format=`` or a
KONECT header, which skips some of those errors.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

from dask_distspmm.io import dialect
from dask_distspmm.io.dialect import Head, is_numeric, shown
from dask_distspmm.io.edges import (
    RELABEL,
    EdgeOptions,
    are_times,
    named_ends,
    names_columns,
)
from dask_distspmm.io.text import Line, Text

#: The most lines above the edges that may be as wide as an edge: the header, and a title
#: or a row of units.
_HEADER_LINES = 2
#: The header is looked for among this many first lines.
_TITLE_LINES = 10
#: How many lines must show a pattern before it is believed: more for weaker evidence.
_SOME, _SEVERAL, _MANY = 4, 8, 20
_SETTLE = "pass header=True if it is a header, or header=False if it is an edge"
_INDEX = (
    "it is ambiguous whether the first column is pandas' index or R's row names: pass"
)
_SHORT_HEADER = (
    "{} is ambiguous: pass header=True if it names the columns after the row numbers, "
    "or put # before it if it is a title"
)


class Table(NamedTuple):
    """The first lines of a file, split into fields."""

    text: Text
    head: Head
    delimiter: str | None
    rows: list[list[str]]
    options: EdgeOptions

    def error(self, n: int, cause: str) -> ValueError:
        line = self.head.lines[n]
        return self.text.error(line.start, cause.replace("{}", shown(line.text)))

    def with_blank_heading(self, header: bool | None) -> Table:
        """Restore the empty heading of pandas' index, in a file separated by blanks.

        In such a file the empty heading looks like an indent.
        """
        if self.delimiter or header is False or len(self.rows) < 2:
            return self
        (top, *lines), (names, *rows) = self.head.lines, self.rows
        if (
            not re.match(r" \S+ \S", top.text)
            or any(line.text[0].isspace() for line in lines)
            or max(map(len, rows)) != len(names) + 1
        ):
            return self
        if not (header or named_ends(names) or _are_numbered(names)):
            raise self.error(0, _SHORT_HEADER)
        head = self.head._replace(lines=[top._replace(text=f'""{top.text}'), *lines])
        return self._replace(head=head, rows=[["", *names], *rows])

    def heading(self, header: bool | None, trust_format: bool) -> tuple[int, list[Any]]:
        """The index of the first edge, and the columns' names, or numbers if unnamed."""
        rows, has_names = self.rows, self.options.relabel
        numbers = [row for row in rows if sum(map(is_numeric, row)) > 1]
        below = rows[min(len(rows) // 2, 4) :]
        widths = Counter(map(len, below if has_names or header else numbers))
        width = max(widths, key=widths.__getitem__, default=2)
        top = 0 if header else self._below_title(width)
        if self._is_pandas_header(top, width, header, trust_format):
            return top + 1, ["" if name == "" else int(name) for name in rows[top]]
        if header is not None:
            first = int(header)
        elif has_names and not self._has_numbers_for_ids(width):
            first = self._first_among_names(width)
        else:
            first = self._first_among_numbers(width, numbers)
        if first >= len(rows):
            return first, rows[-1] if rows and len(rows[-1]) > 1 else [0, 1]
        return first, self._names(first, max(width, 2), bool(header))

    def _below_title(self, width: int) -> int:
        for n, row in enumerate(self.rows[:_TITLE_LINES]):
            if len(row) == width or _is_edge(row, width):
                return n
        return 0

    def _is_pandas_header(
        self, at: int, width: int, header: bool | None, trust_format: bool
    ) -> bool:
        """Whether row ``at`` is pandas' default header "0, 1, 2" and not an edge."""
        if header is False:
            return False
        top, *below = self.rows[at:] or [[]]
        if len(top) > 2 and top[0] == "" and _are_numbered(top[1:]):
            return True
        if top != list(map(str, range(width))) or "{" in self.head.lines[at].text:
            return False
        if header or (below and not any(map(is_numeric, _ends(below)))):
            return True
        for n, column in enumerate(zip(*below, strict=False)):
            if any(field.lstrip("-").isdecimal() for field in column):
                continue
            # In a column of floats, an edge's 2 would have been written as 2.0.
            is_typed = any(field.endswith((".0", ",0")) for field in column)
            if len(column) >= (_MANY if not is_typed else 1 if n < 2 else _SOME):
                return True
        if trust_format or not self._may_be_by_pandas(at, below):
            return False
        # Graphs that are published with blanks or comments often begin with "0 1".
        if not self.delimiter or self.comments_above(at):
            sources = [int(row[0]) for row in below if row and row[0].isdecimal()]
            if sources == sorted(sources) or {"0", "1"} & set(_ends(below[:3])):
                return False
        cause = f"{{}} is ambiguous, since pandas names columns so: {_SETTLE}"
        raise self.error(at, cause)

    def with_index(self, names: list[Any], trust_format: bool) -> list[Any]:
        """The names of a file with no header, whose first column may be row numbers.

        Such a column, pandas' index or R's row names, stands where the sources would. It
        gets the name "" if the user chose the ends, and may otherwise be refused as
        ambiguous.
        """
        rows, options = self.rows, self.options
        if names != list(range(max(len(names), 3))) or not all(
            row and re.fullmatch(r"\d{1,18}", row[0]) for row in rows
        ):
            return names
        index = [int(row[0]) for row in rows]
        rises = all(a < b for a, b in itertools.pairwise(index)) and len(index) > 1
        counts = rises and index[-1] - index[0] == len(index) - 1
        # R quotes its row names, in whatever order, and no other numbers.
        is_quoted = all(re.match(r'"\d+"\W[^"]*$', x.text) for x in self.head.lines)
        is_numbered = is_quoted or (
            counts and (index[0] == 0 or (index[0] == 1 and len(index) >= _SOME))
        )
        weight = f"weight={3 if len(names) > 3 else None}"
        if options.source is None:
            if not trust_format and (is_numbered or (rises and len(index) >= _SEVERAL)):
                self._check_is_no_index(weight, is_quoted, counts and index[0] == 0)
        elif is_numbered:
            return ["", *names[1:]]  # so it is not taken for a weight
        elif rises and options.weight == "auto" and options.source and options.target:
            cause = f"{_INDEX} {weight} if so, or weight=0 if it holds weights"
            raise self.error(0, cause)
        return names

    def _check_is_no_index(self, weight: str, is_quoted: bool, is_range: bool) -> None:
        """Refuse a rising first column if the next two could also be the ends."""
        rows = self.rows
        if any(len(row) < 3 or "" in row[:3] for row in rows) or not (
            is_quoted or self._may_be_by_pandas(1, [row[:3] for row in rows])
        ):
            return
        is_path = all(a[1] == b[0] for a, b in itertools.pairwise(rows))
        few = _SEVERAL if rows[0][:2] == ["0", "1"] else _SOME
        is_typed = is_path or len(rows) < few
        if is_typed and not (is_quoted or (is_range and self.delimiter)):
            return  # a path or a small example, as people type one
        _, sources, targets, *_ = zip(*rows, strict=False)
        if all(map(is_numeric, targets)):
            # Ids are whole, and two columns of them are spelled alike.
            whole = r"-?\d+\.0" if all(x.endswith(".0") for x in sources) else r"-?\d+"
            if not all(re.fullmatch(whole, x) for x in targets):
                return
            is_negative = any(x[0] == "-" for x in targets)
            are_no_ids = is_negative or are_times(list(map(float, targets)))
            if are_no_ids and not self.options.relabel:
                return
        if_so, if_not = "source=1, target=2", "source=0, target=1"
        if self.options.weight == "auto":
            if_so, if_not = f"{if_so}, {weight}", f"{if_not}, weight=2"
        cause = f"{_INDEX} {if_so} if so, or {if_not} if it holds the sources"
        raise self.error(0, cause)

    def _may_be_by_pandas(self, n: int, body: list[list[str]]) -> bool:
        """Whether pandas could have written row ``n`` and ``body``.

        pandas pads no field, puts no header in a comment, and writes 7.0 beside 2.5,
        never 7.
        """
        mark = self.delimiter or " "
        line = self.head.lines[n].text.replace('"', "").rstrip(mark)
        comments = (dialect.words(x.text.lstrip("#%/")) for x in self.comments_above(n))
        is_mixed = any(
            all(map(is_numeric, column))
            and len({field.lstrip("-").isdecimal() for field in column}) > 1
            for column in zip(*body, strict=False)
        )
        return (
            bool(body)
            and len(mark) == 1
            and line.replace("\t", mark) == mark.join(self.rows[n])
            and not (is_mixed or any(map(named_ends, comments)))
        )

    def comments_above(self, n: int) -> list[Line]:
        return [x for x in self.head.comments if x.start < self.head.lines[n].start]

    def _has_numbers_for_ids(self, width: int) -> bool:
        """Whether the ids are numbers, so the header is found as without ``relabel``."""
        first = next((n for n, r in enumerate(self.rows) if _is_edge(r, width)), None)
        above = self.rows[:first]
        if first is None or any(map(is_numeric, _ends(above))):
            return False
        alike = sum(len(row) == width for row in above)
        most = _HEADER_LINES if any(map(named_ends, above)) else 1
        return all(map(is_numeric, _ends(self.rows[first:]))) and alike <= most

    def _first_among_numbers(self, width: int, numbers: list[list[str]]) -> int:
        rows = self.rows
        if numbers:
            return next(n for n, row in enumerate(rows) if _is_edge(row, width))
        # There may be a header and nothing else.
        if rows and (len(rows) > 1 or not named_ends(dialect.words(" ".join(rows[0])))):
            cause = f"{{}} is not a pair of numbers: if the ids are names, {RELABEL}"
            raise self.error(min(1, len(rows) - 1), cause)
        return len(rows)

    def _first_among_names(self, width: int) -> int:
        """The index of the first edge, where ids are names and so look like a header.

        A name that occurs again in another line is taken for a node's.
        """
        rows = self.rows
        tagged = (x.text for x in self.head.comments if dialect.is_tag(x.text))
        tags = [r for r in map(dialect.words, tagged) if len(r) == width]
        tags = [row for row in tags if not named_ends(row)]

        def recurs(n: int) -> bool:
            others = {field for row in rows if row != rows[n] for field in row}
            others.update(*(r for r in tags if r[0].lstrip("#%/") != rows[n][0]))
            return any(field in others for field in rows[n][:2])

        # Where nodes are letters, "u v" is no header.
        are_letters = len(rows) > 1 and all(len(field) == 1 for field in _ends(rows))
        for n, row in enumerate(() if are_letters else rows[:_TITLE_LINES]):
            # pandas heads a column that has no name, such as the sizes of groups, with 0.
            has_numbers = set(filter(is_numeric, row)) - {"0"}
            if named_ends(row) and not (has_numbers or recurs(n)):
                return n + 1
            if len(row) == width:  # so it is no title
                break
        top = next((n for n, row in enumerate(rows) if len(row) == width), 0)
        if not rows or recurs(top):
            return 0
        row, below = rows[top], rows[top + 1 :]
        numbers = list(filter(is_numeric, row))
        is_unnamed = numbers == ["0"] == row[2:][-1:]
        is_unnamed &= all(r[-1:] != ["0"] for r in below)
        if numbers and not (is_unnamed or named_ends(row)):
            return 0
        for name, column in zip(row, zip(*below, strict=False), strict=False):
            if not numbers and all(map(is_numeric, column)):
                return 0 if name.lower() in dialect.MISSING else top + 1
        # "n7 n3" is an edge if others are like it, but "node1 node2" may be a header.
        forms = {re.sub(r"\d+", "0", field) for field in _ends(below)}
        is_alike = any(re.sub(r"\d+", "0", field) in forms for field in row[:2])
        is_alike &= not re.fullmatch(r"(\D+)1 \1[2]", " ".join(row[:2]))
        if top or is_alike or self.head.lines[0].text.endswith("}"):
            return 0
        raise self.error(0, f"{{}} is ambiguous: {_SETTLE}")

    def _names(self, first: int, width: int, is_told: bool) -> list[Any]:
        """The columns' names, from a header or from a comment that is plainly one."""
        above, comments = self.head.lines[:first], self.comments_above(first)
        marks = dict.fromkeys((self.delimiter, "\t", ",", ";", None))
        for line in [*above[::-1], *comments[::-1]]:
            for mark in marks:
                names = dialect.split(line.text.lstrip("#%/ "), mark)
                if len(names) == width and names_columns(names):
                    return names
                if named_ends(names) and line in above:
                    return self._fit_header(first, line, names, width)
        # R quotes a header, and gives its row names no heading.
        if above and len(self.rows[first - 1]) == width - 1 > 1:
            is_quoted = above[-1].text[0] == self.head.lines[first].text[0] == '"'
            if is_quoted or (is_told and not is_numeric(self.rows[0][0])):
                return ["", *self.rows[first - 1]]
            if self._counts_from_one(first):
                raise self.error(first - 1, _SHORT_HEADER)
        headers = (dialect.split(x.text, mark) for x in above[-1:] for mark in marks)
        names = next((header for header in headers if len(header) == width), [])
        return list(range(width)) if _are_numbered(names) else names

    def _counts_from_one(self, first: int) -> bool:
        counted = [row[:1] for row in self.rows[first:]]
        return counted == [[str(n + 1)] for n in range(max(len(counted), 3))]

    def _fit_header(
        self, first: int, line: Line, names: list[str], width: int
    ) -> list[Any]:
        """The columns' names, from a header that is wider or narrower than the edges."""
        if len(names) == width - 1:
            source, target = named_ends(names) or (0, 1)
            if isinstance(self.options.source, int):
                ends = {self.options.source, self.options.target}
                is_shifted = ends == {source + 1, target + 1}
                return ["", *names] if is_shifted else list(range(width))
            is_quoted = line.text[0] == self.head.lines[first].text[0] == '"'
            if is_quoted or self._counts_from_one(first):
                return ["", *names]  # R gives its row names no heading
            raise self.text.error(
                line.start,
                "it is ambiguous which column the header leaves out: pass "
                f"source={source + 1}, target={target + 1} if the first holds row names, "
                f"or source={source}, target={target} if the last has no heading",
            )
        if len(names) > width and self.delimiter:
            return names  # any further columns are empty so far
        cause = f"the header has {len(names)} columns but the edges have {width}"
        raise self.text.error(line.start, cause)

    def check_above(self, first: int, positions: list[int], width: int) -> None:
        """Refuse to skip a line above the first edge if it may be a broken edge."""
        alike, ends = 0, positions[:2]
        for n, row in enumerate(self.rows[:first]):
            alike += len(row) == width
            # Beside the names of the ends, a number may name the weights.
            is_header = named_ends(row) or self.options.source in row
            places = (ends if is_header else positions) if len(row) == width else [0]
            suspects = [row[p] for p in places if p < len(row)]
            if len(row) == width and _are_numbered(row[row[0] == "" :]):  # by pandas
                continue
            if alike > _HEADER_LINES or any(map(is_numeric, suspects)):
                raise self.error(
                    n,
                    f"{{}} has ids that are not numbers: if they are names, {RELABEL}, "
                    "and if this is a title, put # before it",
                )


def _ends(rows: list[list[str]]) -> list[str]:
    """The first two fields of every row, in one list."""
    return [field for row in rows for field in row[:2]]


def _are_numbered(names: list[str]) -> bool:
    return names == list(map(str, range(len(names))))


def _is_edge(row: list[str], width: int) -> bool:
    numbers = sum(map(is_numeric, row))
    return numbers == len(row) or (
        numbers > 1 and (len(row) == width or is_numeric(row[0]))
    )
