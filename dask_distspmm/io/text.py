"""A text file as UTF-8 bytes in whole lines, however it is compressed or encoded."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from dask_distspmm.io.stamps import Stamp

#: Bytes parsed at a time.
WINDOW = 4 << 20
_LONGEST_LINE = 16 << 20
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Text:
    """Positions count the bytes of the text as `windows` gives it."""

    stamp: Stamp
    compression: bytes | None
    #: None if the bytes can be taken as they are.
    encoding: str | None

    @classmethod
    def of(cls, path: Path) -> Text:
        with path.open("rb") as file:
            magic = file.read(8)
        compression = next((m for m in _OPENERS if magic.startswith(m)), None)
        with cls(stamp := Stamp.of(path), compression, None)._open() as file:
            start = file.read(1 << 16)
        encoding = next((e for m, e in _MARKS.items() if start.startswith(m)), None)
        if encoding is None and b"\0" in start[:512]:
            raise ValueError(
                f"{path} is not text, nor one of the binary formats that can be read: "
                "SciPy .npz, HDF5 (.h5ad), NetCDF, Parquet or zarr"
            )
        if encoding is None and b"\r" in start and b"\n" not in start.rstrip():
            encoding = "utf-8"  # decoded for the sake of its line ends
        return cls(stamp, compression, encoding)

    @property
    def path(self) -> Path:
        return self.stamp.path

    @property
    def is_seekable(self) -> bool:
        return self.compression is None and self.encoding is None

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[Any]]:
        """It gives strings if there is an encoding, and else bytes."""
        self.stamp.check()
        opener = _OPENERS[self.compression] if self.compression else open
        how = ("rt", self.encoding, "replace") if self.encoding else ("rb", None, None)
        with opener(self.path, how[0], encoding=how[1], errors=how[2]) as file:
            try:
                yield file
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if self.compression is None:
                    raise
                raise ValueError(
                    f"{self.path} is truncated or damaged: it can't be decompressed "
                    f"({error})"
                ) from error

    def windows(
        self, start: int = 0, stop: int | None = None, size: int = WINDOW
    ) -> Iterator[tuple[int, bytes]]:
        """The lines that begin in a range, some at a time, each lot with its position."""
        with self._open() as file:
            position = 0
            if self.is_seekable and start:
                file.seek(start - 1)
                position = start - 1 + len(file.readline(_LONGEST_LINE))
            while stop is None or position < stop:
                # Up to the byte before the end, so that the line being read is ours.
                length = size if stop is None else min(size, stop - position - 1)
                if self.is_seekable:  # find the line's end first, which spares a copy
                    file.seek(position + length)
                    rest = file.readline(_LONGEST_LINE)
                    file.seek(position)
                    lot = file.read(length + len(rest))
                else:
                    lot = file.read(length)
                    lot += (rest := file.readline(_LONGEST_LINE))
                if not lot:
                    return
                lot = lot if isinstance(lot, bytes) else lot.encode()
                if len(rest) == _LONGEST_LINE:
                    raise self.error(
                        position + len(lot) - 1,
                        f"the line is longer than the limit of {_LONGEST_LINE:,} bytes",
                    )
                if (skipped := max(start - position, 0)) < len(lot):
                    yield position + skipped, lot[skipped:]
                position += len(lot)

    def lines(self) -> Iterator[tuple[int, int, str]]:
        """Where each line begins and ends, and its text."""
        for position, lot in self.windows(size=1 << 16):
            for line in io.BytesIO(lot):
                yield position, position + len(line), decoded(line)
                position += len(line)

    def is_shorter_than(self, size: int) -> bool:
        with self._open() as file:
            return len(file.read(size)) < size

    def error(self, position: int, cause: str) -> ValueError:
        """Lines are counted only now, since a task doesn't know how many precede it."""
        line = 1
        with self._open() as file:
            while position > 0 and (lot := file.read(min(WINDOW, position))):
                lot = lot if isinstance(lot, bytes) else lot.encode()
                line += lot.count(b"\n", 0, position)
                position -= len(lot)
        return ValueError(f"{self.path}, line {line}: {cause}")


def decoded(line: bytes) -> str:
    """Without blanks at its end, byte order marks, or the end-of-file mark of DOS."""
    return line.decode(errors="replace").replace("\ufeff", "").rstrip().rstrip("\x1a")
