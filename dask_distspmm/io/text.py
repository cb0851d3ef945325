"""A text file as UTF-8 bytes in whole lines, however it is compressed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsspec.compression import compr

from dask_distspmm.io.location import Location, naming_damage

#: Bytes parsed at a time.
WINDOW = 2 << 20
#: Bytes from which a format is told.
START = 1 << 16
LONGEST_LINE = 16 << 20
COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
_LINE_END = re.compile(rb"[\n\r]")


class Line(NamedTuple):
    number: int
    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class Text:
    """Positions count the bytes of the text as `windows` gives it."""

    file: Location
    compression: str | None
    #: Whether the bytes are the file's own, so that tasks can start anywhere in them.
    is_seekable: bool = False
    start: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, file: Location, compression: str | None) -> Text:
        with contextlib.closing(cls(file, compression)._decoded(START)) as chunks:
            start = next(chunks, b"")
        if not compression and file.seeks:
            with file.stream() as raw:
                is_seekable = b"\0" not in raw.read(START)
            if is_seekable:
                return cls(file, None, True, start)
        return replace(cls(file, compression), start=start)

    def __str__(self) -> str:
        return str(self.file)

    def _raw(self, size: int, offset: int = 0) -> Iterator[bytes]:
        with self.file.open() if self.compression == "zip" else self.file.stream() as f:
            if offset:
                f.seek(offset)
            with naming_damage(self.file):
                file = compr[self.compression](f, mode="rb")
                while chunk := file.read(size):
                    yield chunk

    def _decoded(self, size: int) -> Iterator[bytes]:
        from webencodings import iter_decode

        with naming_damage(self.file):
            for text in iter_decode(self._raw(size), "utf-8", "surrogateescape")[0]:
                yield text.encode(errors="surrogateescape")

    def _chunks(self, size: int, offset: int = 0) -> Iterator[bytes]:
        return self._raw(size, offset) if self.is_seekable else self._decoded(size)

    def windows(
        self, start: int = 0, stop: int | None = None, size: int = WINDOW
    ) -> Iterator[tuple[int, bytes]]:
        """The lines that begin in a range, some at a time, each lot with its position."""
        position, rest = max(start - 1, 0) if self.is_seekable else 0, b""
        for chunk in _ended(self._chunks(size, position)):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", -min(size, 256))) + 1
            end = end or chunk.rfind(b"\r") + 1
            if chunk and not end:
                if len(rest := rest + chunk) > LONGEST_LINE:
                    cause = f"the line is over the limit of {LONGEST_LINE:,} bytes"
                    raise self.error(position, cause)
                continue
            lot, rest = rest + memoryview(chunk)[:end], chunk[end:]
            first = _line_start(lot, start - position)
            last = len(lot) if stop is None else _line_start(lot, stop - position)
            if first < last:
                yield position + first, lot[first:last]
            if stop is not None and position + len(lot) >= stop:
                return
            position += len(lot)

    def lines(self, start: int = 0) -> Iterator[Line]:
        """Those from a position on, numbered as if it were the file's start."""
        number, ended = 0, b""
        for position, lot in self.windows(start, size=START):
            for line in lot.splitlines(keepends=True):
                if (ended, line) != (b"\r", b"\n"):  # one line end, cut in two
                    number += 1
                    yield Line(number, position, position + len(line), decoded(line))
                position, ended = position + len(line), line[-1:]

    def is_shorter_than(self, size: int) -> bool:
        if self.is_seekable and self.file.size is not None:
            return self.file.size < size
        total = 0
        return all((total := total + len(c)) < size for c in self._chunks(WINDOW))

    def error(self, position: int, cause: str) -> ValueError:
        """Lines are counted only now, since a task doesn't know how many precede it."""
        line, ended = 1, b""
        for chunk in self._chunks(WINDOW):
            part = chunk[:position]
            line += (
                part.count(b"\n") + part.count(b"\r") - (ended + part).count(b"\r\n")
            )
            position, ended = position - len(part), part[-1:]
            if not position:
                break
        return ValueError(f"{self}, line {line}: {cause}")


def _ended(chunks: Iterator[bytes]) -> Iterator[bytes]:
    yield from chunks
    yield b""


def _line_start(lot: bytes, least: int) -> int:
    """Of the first line that begins at ``least`` or later."""
    if least <= 0:
        return 0
    return end.end() if (end := _LINE_END.search(lot, least - 1)) else len(lot)


def decoded(line: bytes) -> str:
    """Without byte order marks, or the end-of-file mark of DOS and the like at its end."""
    return line.decode(errors="replace").replace("\ufeff", "").rstrip("\r\n\x1a")
