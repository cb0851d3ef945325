"""Identify a file's format from its contents.

The file's name is used only to refuse contents that contradict it.
"""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import fsspec

from dask_distspmm.io import dialect, unsupported
from dask_distspmm.io.element import Element
from dask_distspmm.io.in_use import protect
from dask_distspmm.io.location import ZARR_MARKERS, Location, damaged, naming_damage
from dask_distspmm.io.optional import require
from dask_distspmm.io.text import COMPRESSIONS, START, Line, Text
from dask_distspmm.io.weights import variables_of

MATRIX_MARKET, PARQUET, NPZ = "Matrix Market", "Parquet", "SciPy npz"
HDF5, ZARR, NETCDF_3, NETCDF_4 = "HDF5", "zarr", "NetCDF", "NetCDF-4"
EDGE_LISTS = PLAIN, KONECT, DIMACS = "edge list", "KONECT", "DIMACS"
#: The values of ``format=``.
NAMED = {"edges": PLAIN, "mtx": MATRIX_MARKET, "konect": KONECT, "dimacs": DIMACS}

BANNER = re.compile(r'[\s"]*%+\s*matrixmarket\b(.*)', re.I)
KONECT_LINE = re.compile(r"\s*%\s*(sym|asym|bip)(\s+\w+)?[\s,;]*$", re.I)
DIMACS_LINE = re.compile(r"\s*p\s+(sp|edges?|col)\s+(\d{1,18})\s+(\d{1,18})\s*$")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_BINARY = {"npz": NPZ, "h5ad": HDF5, "h5": HDF5, "parquet": PARQUET, "nc": NETCDF_3}
#: Table formats, by the path of their log. Their folders keep Parquet files that are no
#: longer part of the table, so reading every file would be wrong.
_TABLE_LOGS = {
    r"_delta_log/": "a Delta Lake table",
    r"_spark_metadata/": "the output of a Spark stream",
    r"\.hoodie/": "a Hudi table",
    r"metadata/.*\.metadata\.json": "an Iceberg table",
}


class Identity(NamedTuple):
    """A file's format, and its `Text` if the format is text."""

    kind: str
    #: What to read, which may lie inside what was given.
    file: Location
    text: Text | None = None


def identify(
    given: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    named: str | None = None,
) -> Identity:
    """Find a file's format. ``options`` is ``storage_options``, ``named`` is ``format``."""
    file = Location.of(given, options)
    if file.is_folder():
        if file.is_zarr():
            return Identity(ZARR, file)
        inside = (file / name for name in ("matrix.mtx.gz", "matrix.mtx"))  # as 10x's
        if not (found := next(filter(Location.exists, inside), None)):
            return _of_folder(file)
        file, given = found, found.name
    file = file.opened()
    with file.stream() as raw:
        start = raw.read(START)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _of_zip(file, named)
    if start.startswith(b"PAR1"):
        return Identity(PARQUET, file)
    if re.match(rb"CDF[\1\2\5]", start):
        return Identity(NETCDF_3, file)
    # HDF5's signature may follow a user block of 512 bytes times a power of two.
    offsets = (0, *(512 << n for n in range(7)))
    if any(start.startswith(b"\x89HDF\r\n\x1a\n", offset) for offset in offsets):
        unsupported.check_signature(file, start[:128] if start[:1] == b"M" else b"")
        with Element(file, False).open() as root:
            if "biom-format" in str(root.attrs.get("format-url")):
                raise unsupported.refusal(file, "a BIOM table")
            return Identity(NETCDF_4 if variables_of(root) else HDF5, file)
    name = os.fspath(given) if file.is_local else file.name
    suffixes = [suffix.lower() for suffix in PurePath(name).suffixes]
    expected = _BINARY.get(suffixes[-1][1:]) if suffixes else None
    if expected or b"\0" in start[:512]:
        unsupported.check_signature(file, start)
    if expected:
        raise ValueError(f"{file} is truncated, or is not {expected} as its name says")
    compressions = (c for magic, c in COMPRESSIONS.items() if start.startswith(magic))
    return _of_text(Text.of(file, next(compressions, None)), suffixes, named)


def _of_text(text: Text, suffixes: list[str], named: str | None) -> Identity:
    is_binary = b"\0" in text.start[:512]
    if named and not is_binary:
        return Identity(NAMED[named], text.file, text)
    if not is_binary and find_banner(text):
        return Identity(MATRIX_MARKET, text.file, text)
    unsupported.check_signature(text, text.start)
    if is_binary:
        raise ValueError(
            f"{text} is not text in UTF-8, nor one of the binary formats that can be "
            "read: SciPy .npz, HDF5 (.h5ad), NetCDF, Parquet or zarr"
            + (". If it is one of those, decompress it" if text.compression else "")
        )
    head = dialect.Head.of(text.lines())
    if head.comments and KONECT_LINE.match(head.comments[0].text):
        return Identity(KONECT, text.file, text)
    if any(DIMACS_LINE.match(line.text) for line in head.lines):
        return Identity(DIMACS, text.file, text)
    if {".mtx", ".mm"} & set(suffixes[-2:]):
        raise text.error(
            0,
            "a Matrix Market file must begin with a banner such as '%%MatrixMarket "
            "matrix coordinate real general'. If only that is missing, and the matrix "
            "is general, pass format='mtx'; if every line is an edge, format='edges'",
        )
    return Identity(PLAIN, text.file, text)


def find_banner(text: Text) -> Line | None:
    """Find the Matrix Market banner. Comments or a title may precede it, but no entry."""
    for line in itertools.islice(text.lines(), dialect.LINES_LOOKED_AT):
        if BANNER.match(line.text):
            return line
        fields = dialect.words(line.text[:999])
        if line.text.lstrip()[:1].isdigit() and all(map(dialect.is_numeric, fields)):
            break
    return None


@dataclass
class _Archive:
    """A picklable zip file for fsspec, which opens it again wherever it is unpickled."""

    file: Location

    def __enter__(self) -> IO[bytes]:
        self._raw = self.file.open()
        return self._raw

    def __exit__(self, *_: object) -> None:
        if raw := vars(self).pop("_raw", None):
            raw.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, (self.file,)


def _of_zip(file: Location, named: str | None) -> Identity:
    with file.open() as raw, naming_damage(file), zipfile.ZipFile(raw) as archive:
        names = archive.namelist()
    if any(name.endswith(".npy") for name in names):
        return Identity(NPZ, file)
    if any(name.endswith("/data.pkl") for name in names):
        raise unsupported.refusal(file, "a PyTorch file")
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise unsupported.refusal(file, "a spreadsheet")
    names = [name for name in names if not re.search("^__MACOSX/|/$", name)]
    if markers := [n for n in names if n.rpartition("/")[2] in ZARR_MARKERS]:
        with naming_damage(file):
            inside = fsspec.filesystem("zip", fo=_Archive(file))
        root = min(markers, key=lambda name: name.count("/")).rpartition("/")[0]
        require("zarr", f"reading {file}")
        protect(file, file, "zarr")  # of the zip file system, only this is pickled
        return Identity(ZARR, Location(inside, root, file.name))
    if len(names) != 1:
        raise ValueError(
            f"{file} is a zip archive of {names[:20]}: unpack it, and read one of them"
        )
    text = Text.of(file, "zip", names[0])
    return _of_text(text, PurePath(names[0].lower()).suffixes, named)


def _of_folder(folder: Location) -> Identity:
    names = list(folder.files())
    for pattern, table in _TABLE_LOGS.items():
        if any(re.search(f"(^|/){pattern}", name) for name in names):
            raise unsupported.refusal(folder, table)
    if any(name.lower().endswith(PARQUET_SUFFIXES) for name in names):
        return Identity(PARQUET, folder)
    if folder.path.endswith(".zarr") or any(n.startswith("indptr/") for n in names):
        raise damaged(folder, "it has no zarr.json")
    raise ValueError(
        f"{folder} is a folder, but not a zarr store, nor one with Parquet files or a "
        "matrix.mtx"
    )
