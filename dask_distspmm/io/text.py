"""Read a text file as batches of whole lines in UTF-8, however it is compressed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fsspec.compression import compr

from dask_distspmm.io.location import Location, naming_damage

#: Bytes parsed at a time.
WINDOW = 8 << 20
#: The first bytes of a file, from which its format is detected.
START = 1 << 16
#: A longer line is refused, so that a file with no line ends isn't gathered in memory.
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
    """A text file. Positions count its bytes after decompression and decoding to UTF-8."""

    file: Location
    compression: str | None
    #: The file's name inside a zip archive, if it is in one.
    member: str | None = None
    #: Whether positions are offsets in the file itself, so that a task can seek to them.
    is_seekable: bool = False
    start: bytes = field(default=b"", repr=False)

    @classmethod
    def of(
        cls, file: Location, compression: str | None, member: str | None = None
    ) -> Text:
        text = cls(file, compression, member)
        with contextlib.closing(text._decoded(START)) as chunks:
            start = next(chunks, b"")
        is_seekable = not compression and file.seeks and bool(file.size)
        if is_seekable:
            with file.stream() as raw:
                is_seekable = b"\0" not in raw.read(START)
        return cls(file, compression, member, is_seekable, start)

    def __str__(self) -> str:
        return str(self.file)

    def _decoded(self, size: int) -> Generator[bytes]:
        from webencodings import iter_decode

        opener = self.file.open if self.member else self.file.stream
        which = {"filename": self.member} if self.member else {}
        with opener() as raw, naming_damage(self.file):
            file = compr[self.compression](raw, mode="rb", **which)
            chunks = iter(lambda: file.read(size), b"")
            for text in iter_decode(chunks, "utf-8", "surrogateescape")[0]:
                yield text.encode(errors="surrogateescape")

    def _chunks(self, size: int, offset: int = 0) -> Iterator[bytes | bytearray]:
        """Yield the text's bytes in one reused buffer, if the file is seekable.

        Fresh memory for each chunk would cost as much as the reading.
        """
        if not self.is_seekable:
            yield from self._decoded(size)
            return
        buffer = bytearray(min(size, self.file.size or 0))
        with self.file.stream() as file:
            file.seek(offset)
            while length := file.readinto(buffer):  # type: ignore[attr-defined]
                yield buffer if length == len(buffer) else buffer[:length]

    def _batches(self, size: int, position: int) -> Iterator[tuple[int, memoryview]]:
        """Yield runs of whole lines, each with its position."""
        rest = b""
        for chunk in self._chunks(size, position):
            view, end = memoryview(chunk), chunk.rfind(b"\n") + 1
            end = max(end, chunk.rfind(b"\r", end) + 1)
            first = _line_start(view, 1) if rest else 0
            if len(rest) + first > LONGEST_LINE:
                cause = f"the line is over the limit of {LONGEST_LINE:,} bytes"
                raise self.error(position, cause)
            if end:
                for batch in (memoryview(rest + view[:first]), view[first:end]):
                    yield position, batch
                    position, rest = position + len(batch), b""
            rest += view[end:]
        yield position, memoryview(rest)

    def windows(
        self, start: int = 0, stop: int | None = None, size: int = WINDOW
    ) -> Iterator[tuple[int, memoryview]]:
        """The lines that begin in a range, a batch at a time, each with its position.

        Each batch of lines is overwritten by the next.
        """
        size = size if stop is None else min(size, stop - start + START)
        offset = max(start - 1, 0) if self.is_seekable else 0
        for position, batch in self._batches(size, offset):
            first = _line_start(batch, start - position)
            last = len(batch) if stop is None else _line_start(batch, stop - position)
            if first < last:
                yield position + first, batch[first:last]
            if stop is not None and position + len(batch) >= stop:
                return

    def lines(self) -> Iterator[Line]:
        number, ended = 0, b""
        for position, batch in self.windows(size=START):
            for line in bytes(batch).splitlines(keepends=True):
                if (ended, line) != (b"\r", b"\n"):  # one line end, cut in two
                    number += 1
                    yield Line(number, position, position + len(line), decoded(line))
                position, ended = position + len(line), line[-1:]

    def is_shorter_than(self, size: int) -> bool:
        if self.is_seekable and self.file.size is not None:
            return self.file.size < size
        total = 0
        return all((total := total + len(c)) < size for c in self._chunks(START))

    def error(self, position: int, cause: str) -> ValueError:
        """An error that names the line at ``position``.

        Lines are counted only now, since a task doesn't know how many precede its own.
        """
        line, ended = 1, b""
        for chunk in self._chunks(WINDOW):
            part = bytes(chunk[:position])
            pairs = (ended + part).count(b"\r\n")
            line += part.count(b"\n") + part.count(b"\r") - pairs
            position, ended = position - len(part), part[-1:]
            if not position:
                break
        return ValueError(f"{self}, line {line}: {cause}")


def _line_start(batch: memoryview, least: int) -> int:
    """The offset of the first line that begins at ``least`` or later."""
    if least <= 0:
        return 0
    return end.end() if (end := _LINE_END.search(batch, least - 1)) else len(batch)


def decoded(line: bytes) -> str:
    """Decode a line, dropping byte order marks, its line end and DOS's end-of-file mark."""
    return line.decode(errors="replace").replace("\ufeff", "").rstrip("\r\n\x1a")
