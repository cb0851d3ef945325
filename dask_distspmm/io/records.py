"""Parse lines of delimited fields into arrays, with Arrow. A malformed line is refused.

A batch of ordinary lines goes through Arrow's CSV reader, if need be after its padding is
taken out. Any other batch is taken line by line, in Arrow's string functions, which is
slower and knows where each line is. SciPy's and pandas' parsers would take the start of
``2.505D+02`` or ``1,5`` for the number, or pass over extra fields.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dask_distspmm.io import dialect
from dask_distspmm.io.dialect import shown
from dask_distspmm.io.edges import RELABEL, named_ends
from dask_distspmm.io.text import Text, decoded

#: Comment marks, a byte order mark, a replacement character and DOS's end-of-file mark.
#: Arrow's CSV reader would take them as part of a name, so they force the slow path.
_MARKS = (b"#", b"%", b"//", b"```", b"\xef\xbb\xbf", b"\xef\xbf\xbd", b"\x1a")
_HEXADECIMAL = re.compile(rb"0[xX]")


class Field(NamedTuple):
    """A column to read: where it is in the line, and what it may hold."""

    position: int
    name: str
    #: The range of an integer field. None for a float or a label.
    least: int | None = None
    most: int | None = None
    #: Text for the error about a number that is out of range.
    limit: str = ""
    #: Set for an id that will be relabelled: its column's heading, or "" if it has none.
    label: str | None = None

    @property
    def type(self) -> Any:
        if self.label is not None:
            return pa.string()
        if self.most is None:
            return pa.float64()
        if self.most < 2**31:
            return pa.int32()
        return pa.int64() if self.most < 2**63 else pa.uint64()


class _BadLine(Exception):
    """Its arguments are the index of the line among those kept, and the cause."""


@dataclass(frozen=True)
class RecordFormat:
    """What every line of a file's body holds."""

    #: None for blanks.
    delimiter: str | None
    decimal: str
    #: How many fields there are, of which only ``fields`` are read.
    count: int
    fields: tuple[Field, ...]
    #: `read`'s option of this name.
    comments: bool | None = None
    #: The key of the weight in networkx's dictionaries: "" to ignore weights, "auto" if
    #: the first lines had none. None if the lines have no dictionaries.
    attribute: str | None = None
    #: In DIMACS, the letter before each edge. A comment has "c" there.
    letter: str = ""
    #: Whether the first column holds text, which may begin as a comment does.
    begins_with_text: bool = False

    @property
    def _has_labels(self) -> bool:
        return any(field.label is not None for field in self.fields)

    def parse(self, text: Text, position: int, view: memoryview) -> list[np.ndarray]:
        """Parse whole lines, from byte ``position``, into an array for each field."""
        if self.attribute is None and (columns := self._as_csv(view)):
            return columns
        plainer = self._simplified(batch := bytes(view))
        if plainer != batch and (columns := self._as_csv(memoryview(plainer))):
            return columns
        whole = decoded(batch).replace("\r\n", "\n").replace("\r", "\n")
        lines = pc.split_pattern(pa.array([whole]), "\n").flatten()
        kept = np.arange(len(lines))
        try:
            kept = kept[~self._are_blank(lines)]
            rows = self._rows(lines.take(kept))
            columns = [pc.list_element(rows, field.position) for field in self.fields]
            return self._arrays(columns)
        except _BadLine as bad:
            above = batch.splitlines(keepends=True)[: kept[bad.args[0]]]
            raise text.error(position + sum(map(len, above)), bad.args[1]) from None

    def _simplified(self, batch: bytes) -> bytes:
        """Strip padding, or dictionaries of only a weight, for `_as_csv` to retry."""
        if self.attribute in ("auto", "weight"):
            full = batch.replace(b"{}", b"{'weight': 1}")
            counts = {full.count(mark) for mark in (b"\n", b"{'weight': ", b"}\n")}
            if len(counts) == 1 and full.endswith(b"\n"):
                return full.replace(b"{'weight': ", b"").replace(b"}\n", b"\n")
        if self.attribute is not None or self.delimiter or self.letter or b'"' in batch:
            return batch
        data = np.frombuffer(batch.replace(b"\t", b" "), "u1")
        is_blank = data == ord(" ")
        is_blank[1:] &= is_blank[:-1] | (data[:-1] == ord("\n"))
        return data[~is_blank].tobytes().replace(b" \n", b"\n").replace(b" \r", b"\r")

    def _as_csv(self, view: memoryview) -> list[np.ndarray] | None:
        """The fast path, by Arrow's CSV reader. None unless every line is ordinary."""
        start = bytes(view[:256])
        mark = self.delimiter or ("\t" if b"\t" in start else " ")
        if len(mark) > 1 or self.letter:
            return None
        # Arrow reads 0xFF as an integer. The search is spared if the buffer has no x.
        if any(x in view.obj for x in (b"x", b"X")) and _HEXADECIMAL.search(view):  # type: ignore[operator]
            return None
        # Where every field is parsed as a number, anything else will fail.
        numbers = [field.position for field in self.fields if field.label is None]
        batch = bytes(view) if len(numbers) < self.count or b'"' in start else b""
        if self._has_labels or 0 not in numbers:
            blank = b"" if self.delimiter else b" \t".replace(mark.encode(), b"")
            if any(odd and odd in batch for odd in (*_MARKS, blank)):
                return None
        is_quoted = b'"' in batch
        types = {str(field.position): field.type for field in self.fields}
        try:
            table = csv.read_csv(
                pa.py_buffer(view),
                csv.ReadOptions(
                    use_threads=False,
                    block_size=len(view) + 1,
                    column_names=list(map(str, range(self.count))),
                ),
                csv.ParseOptions(delimiter=mark, quote_char=is_quoted and '"'),
                csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[],
                    decimal_point=self.decimal,
                ),
            )
            # A stray quote would swallow lines.
            if is_quoted and (
                batch.count(b'"') % 2 or len(table) != len(batch.splitlines())
            ):
                return None
            return self._arrays([_single_array(column) for column in table.columns])
        except (pa.ArrowInvalid, _BadLine):
            return None

    def _are_blank(self, lines: Any) -> np.ndarray:
        """A mask of the lines to skip: empty ones and comments."""
        blank = _matches(lines, dialect.EMPTY)
        comments = _matches(lines, r"^\s*c(\s|$)" if self.letter else dialect.COMMENT)
        if self.comments is False:
            comments &= ~_matches(lines, dialect.TAG)
            marked = lines.filter(comments).tolist()
            comments[comments] = [self._is_no_edge(line) for line in marked]
        if self.comments is not None or not comments.any():
            return blank | comments
        comments &= ~_matches(lines, dialect.FAILED_FORMULA)
        if self.begins_with_text or self._has_labels:
            ids = functools.cache(
                lambda: set(dialect.words(" ".join(lines.filter(~comments).tolist())))
            )
            for n in np.flatnonzero(comments):
                if self.may_be_edge(line := lines[n].as_py(), ids):
                    raise _BadLine(n, dialect.ambiguous_comment(line))
        return blank | comments

    def _fields_of_comment(self, line: str) -> list[str] | None:
        try:
            return replace(self, attribute=self.attribute and "")._fields(line)
        except ValueError:
            return None

    def _is_no_edge(self, line: str) -> bool:
        """Whether a line has the wrong number of fields, or words in place of numbers."""
        if not (found := self._fields_of_comment(line)):
            return True
        if self.attribute is not None:
            return "{" not in line
        numbers = (found[f.position] for f in self.fields if f.label is None)
        return any(map(dialect.is_word, numbers))

    def may_be_edge(
        self, comment: str, ids: Callable[[], Container[str]], is_on_top: bool = False
    ) -> bool:
        """Whether a line that begins like a comment could be an edge.

        ``ids()`` returns the ids of the lines nearby. ``is_on_top`` says that the line is
        above the first edge, where a comment may be a header.
        """
        if not (found := self._fields_of_comment(comment)):
            return False
        ends, is_tag = self.fields[:2], dialect.is_tag(comment)
        is_named = any(end.position == 0 and end.label is not None for end in ends)
        if not (self.begins_with_text or (is_named and is_tag)):
            return False
        for end in ends:
            is_id = dialect.is_numeric if end.label is None else bool
            if not is_id(found[end.position]):
                return False
        is_tag &= not (is_on_top and named_ends(found))
        if self.attribute is not None:
            if "{" in comment:
                return True
        elif len(self.fields) > 2:
            weight = found[self.fields[2].position]
            if dialect.is_numeric(weight):
                return is_tag or not found[1].endswith((":", "="))  # "# Edges: 7"
            has_digits = any(map(str.isdigit, weight))
            return is_tag and (has_digits or not dialect.is_word(weight))
        if is_tag or not self._has_labels or (self.delimiter and not is_on_top):
            return True
        return any(found[field.position] in ids() for field in ends)

    def _rows(self, lines: Any) -> Any:
        """For each line, a list of ``count`` strings."""
        if self.letter:
            cause = f"should begin with {self.letter!r}, like the edges"
            _refuse_where(~_matches(lines, rf"^\s*{self.letter}\s"), lines, "", cause)
        if self.delimiter:
            trimmed = pc.ascii_rtrim(lines, self.delimiter + " ")
            rows = pc.split_pattern(trimmed, self.delimiter)
        else:
            rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        odd = pc.list_value_length(rows).to_numpy() != self.count
        odd |= _matches(lines, '["#%{]')
        if not odd.any():
            return rows
        mended, spelled = [], lines.filter(odd).tolist()
        for n, line in zip(np.flatnonzero(odd), spelled, strict=True):
            try:
                mended.append(self._fields(line))
            except ValueError as error:
                raise _BadLine(n, str(error)) from None
        rows = pa.concat_arrays([rows.filter(~odd), pa.array(mended, rows.type)])
        return rows.take(odd.argsort(kind="stable").argsort())

    def _fields(self, line: str) -> list[str]:
        """Split one irregular line in Python, into exactly ``count`` fields."""
        if self.attribute is not None:
            ends, attributes = dialect.split_attributes(line, self.delimiter)
            weight = dialect.weight_in(attributes, self.attribute)
            if len(ends) != 2:
                raise ValueError(f"{shown(line)} has {len(ends)} ids, not 2")
            return [*ends, weight]
        # A line of numbers may have blanks instead. A name may have them inside.
        is_delimited = self._has_labels or (self.delimiter or "") in line
        delimiter = self.delimiter if is_delimited else None
        found = dialect.split(line, delimiter)
        last = max(self.fields, key=lambda field: field.position)
        ends_in_number = last.position == self.count - 1 and last.label is None
        bare = line if self.comments is False else dialect.without_comment(line)
        if len(found) != self.count or (
            ends_in_number and not dialect.is_numeric(found[-1])
        ):
            found = dialect.split(bare, delimiter)
        if line.count('"') % 2 and re.search(r'(^|[\s,;|])"[^"]*$', bare):
            raise ValueError(f"{shown(line)} has a quote that isn't closed on its line")
        if delimiter and (
            len(found) > last.position or line.count(delimiter) + 1 >= self.count
        ):
            found += [""] * (self.count - len(found))
        if len(found) != self.count:
            is_short = len(found) < self.count
            raise ValueError(
                f"{shown(line)} has {len(found)} fields where {self.count} are "
                f"expected: {'is it truncated?' if is_short else 'remove the others'}"
            )
        return found

    def _arrays(self, columns: list[Any]) -> list[np.ndarray]:
        arrays, headings = [], []
        for column, field in zip(columns, self.fields, strict=True):
            if pa.types.is_string(column.type):
                column = pc.utf8_trim_whitespace(column)
                _refuse_where(pc.equal(column, ""), None, field.name, "is missing")
            if field.label is None:
                arrays.append(self._numbers(column, field))
            else:
                arrays.append(_labels(column, field))
                headings.append(pc.equal(column, field.label))
        if headings:
            _refuse_where(
                pc.and_(*headings), None, "header", "is repeated here: delete it"
            )
        return arrays

    def _numbers(self, column: Any, field: Field) -> np.ndarray:
        spelled = column
        if pa.types.is_string(column.type):
            for mark in ("x", "X", ".") if self.decimal == "," else ("x", "X"):
                column = pc.replace_substring(column, mark, "?")
            column = pc.replace_substring(column, self.decimal, ".")
        try:
            values = _cast(column, field.type).to_numpy()
        except pa.ArrowInvalid:
            values = self._parse_unusual_numbers(column, spelled, field)
        if field.least is None or field.most is None or not len(values):
            return values
        if not field.least <= int(values.min()) <= int(values.max()) <= field.most:
            at = int(np.argmax((values < field.least) | (values > field.most)))
            raise _BadLine(
                at,
                f"the {field.name} {str(spelled[at])[:40]} is out of range: it must be "
                f"from {field.least} to {field.most}{field.limit}",
            )
        return values.astype(field.type.to_pandas_dtype(), copy=False)

    def _parse_unusual_numbers(
        self, column: Any, spelled: Any, field: Field
    ) -> np.ndarray:
        """Parse what Arrow can't: Fortran's exponents, and integers written as floats."""
        column = pc.ascii_lower(pc.replace_substring(column, "\N{MINUS SIGN}", "-"))
        column = pc.replace_substring(column, "d", "e")
        try:
            reals = _cast(column, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            if (wrong := ~_matches(column, f"^({dialect.NUMBER})$")).any():
                cause = self._advice(spelled[wrong.argmax()].as_py(), field)
                _refuse_where(wrong, spelled, field.name, f"is not a number{cause}")
            column = pc.replace_substring_regex(column, r"(\d)([+-]\d{3})$", r"\1e\2")
            reals = _cast(column, pa.float64()).to_numpy()
        if field.most is None:
            return reals
        cause = "is not a whole number" + self._advice("", field)
        is_whole = np.isfinite(reals) & (reals == reals.round())
        _refuse_where(~is_whole, spelled, field.name, cause)
        if not (rounded := abs(reals) >= 2**53).any():
            return reals.astype("i8")
        exact = np.where(rounded, 0, reals).astype("i8").astype(object)
        exact[rounded] = [int(Decimal(x)) for x in column.filter(rounded).tolist()]
        return exact

    def _advice(self, text: str, field: Field) -> str:
        if dialect.is_numeric(text) and self.decimal == ",":
            return " in a file whose decimal mark is a comma"
        if dialect.is_numeric(text):
            return ": if its comma is a decimal mark, pass decimal=','"
        return f": if it is a name, {RELABEL}" if field.name.endswith(" id") else ""


def _single_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _cast(column: Any, kind: Any) -> Any:
    column[:16].cast(kind)  # Arrow would word an error for every item before it raises
    return column.cast(kind)


def _matches(strings: Any, pattern: str) -> np.ndarray:
    return np.array(pc.match_substring_regex(strings, pattern), bool)


def _refuse_where(wrong: Any, strings: Any, name: str, cause: str) -> None:
    if (wrong := np.asarray(wrong)).any():
        at = int(wrong.argmax())
        found = "" if strings is None else f"{shown(strings[at].as_py())} "
        raise _BadLine(at, f"the {name or 'line'} {found}{cause}")


def _labels(column: Any, field: Field) -> np.ndarray:
    """Ids to relabel: integers if they convert back to the same text, else strings.

    Integers are quicker to sort and look up.
    """
    try:
        numbers = _cast(column, pa.int64())
        if numbers.cast(pa.string()).equals(column):
            return numbers.to_numpy()
    except pa.ArrowInvalid:
        pass
    cause = "is not UTF-8: save the file in that encoding"
    _refuse_where(pc.match_substring(column, "\ufffd"), column, field.name, cause)
    names = column.dictionary_encode()  # so that equal names share one object
    return names.dictionary.to_numpy(zero_copy_only=False)[names.indices.to_numpy()]
