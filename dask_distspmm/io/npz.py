"""SciPy's ``.npz`` files. Only arrays of numbers are read: nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import body
from dask_distspmm.io.compressed import checked_profile, damaged, read_compressed
from dask_distspmm.io.entries import Entries, Piece, Rules, Source, Summary
from dask_distspmm.io.sizes import Shape, settled_shape
from dask_distspmm.io.stamps import Stamp
from dask_distspmm.kernels.checks import computing_dtype

#: Deflate shrinks nothing by more than this.
_MOST_COMPRESSION = 1032
#: Python 3.11 can raise `SystemError` if two threads parse an array's header at once.
_parsing = threading.Lock()


@dataclass(frozen=True)
class _Member:
    """An array in the archive. If it isn't compressed, it can be sliced."""

    stamp: Stamp
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int | None

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.shape[0])
        assert self.offset is not None
        offset = self.offset + start * self.dtype.itemsize
        return np.fromfile(self.stamp.path, self.dtype, stop - start, offset=offset)


@dataclass(frozen=True)
class _Archive:
    stamp: Stamp
    members: dict[str, _Member]

    def __str__(self) -> str:
        return str(self.stamp.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[dict[str, _Member]]:
        self.stamp.check()
        yield self.members

    def load(self, *names: str) -> list[np.ndarray]:
        if lacking := [name for name in names if name not in self.members]:
            raise damaged(self, f"it has no array {lacking[0]}")
        path = self.stamp.path
        with (
            self.open(),
            _unzipping(path),
            _parsing,
            np.load(path, allow_pickle=False) as file,
        ):
            return [file[name] for name in names]


@contextlib.contextmanager
def _unzipping(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, struct.error) as error:
        raise damaged(path, f"it can't be unzipped ({error})") from error


def read_npz(path: Path, shape: Shape | None, chunks: str | int) -> da.Array:
    archive = _Archive(stamp := Stamp.of(path), dict(_members(stamp)))
    members = archive.members
    if not {"format", "shape", "data"} <= set(members):
        raise ValueError(
            f"{path} is not a matrix from scipy.sparse.save_npz: it is a zip file with "
            f"the arrays {list(members)}"
        )
    spelled, claimed = archive.load("format", "shape")
    form = str(spelled.astype("U"))
    shape = settled_shape(path, claimed.tolist(), shape)
    if form not in ("csr", "csc", "coo", "bsr", "dia"):
        raise ValueError(f"{path} has the unknown sparse format {form[:40]!r}")
    size = sum(math.prod(m.shape) * m.dtype.itemsize for m in members.values())
    is_small = size < body.SMALL_BYTES
    is_stored = all(member.offset is not None for member in members.values())
    if form in ("csr", "csc") and is_stored and not is_small:
        return read_compressed(archive, shape, form == "csc", chunks)
    guesses = None
    if form == "csr" and not is_small:
        arrays = {**members, "indptr": archive.load("indptr")[0]}
        count = int(checked_profile(path, arrays, shape[0])[1][-1])
        places = np.linspace(0, count, min(count, 1 << 16), endpoint=False).astype("i8")
        guesses = [Summary(arrays["indptr"].searchsorted(places, "right") - 1, count)]  # type: ignore[attr-defined]
    rules = Rules(str(path), computing_dtype(members["data"].dtype))
    piece = Task(None, _piece, archive, form, shape)
    source = Source(rules, tokenize(repr(stamp)), [piece], is_small=is_small)
    return source.array(shape, chunks, guesses=guesses)


def _members(stamp: Stamp) -> Iterator[tuple[str, _Member]]:
    path = stamp.path
    with _unzipping(path), zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if name == info.filename:
                continue
            with archive.open(info) as member, _parsing:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(member)
                header = member.tell()
            if dtype.hasobject:
                raise ValueError(
                    f"{path} holds pickled objects in {name}, which are never loaded: "
                    "save the matrix with scipy.sparse.save_npz"
                )
            room = min(info.file_size - header, _MOST_COMPRESSION * stamp.size)
            if math.prod(shape) * dtype.itemsize > room:
                raise damaged(
                    path, f"{name} claims the shape {shape} in {room:,} bytes"
                )
            offset = None
            if info.compress_type == zipfile.ZIP_STORED:
                # An entry is 30 bytes that end in two lengths, then two such strings.
                raw.seek(info.header_offset + 26)
                strings = sum(struct.unpack("<HH", raw.read(4)))
                offset = info.header_offset + 30 + strings + header
            yield name, _Member(stamp, dtype, shape, offset)


def _piece(archive: _Archive, form: str, shape: Shape) -> Piece:
    names = {"dia": ["offsets"], "coo": ["row", "col"]}.get(form, ["indices", "indptr"])
    data, *parts = archive.load("data", *({"coords"} & set(archive.members) or names))
    if any(part.dtype.kind not in "iu" for part in parts):
        raise damaged(archive, "its indices are not integers")
    if form == "coo":
        parts = [tuple(parts if len(parts) == 2 else parts[0])]  # type: ignore[list-item]
    data = data.astype(computing_dtype(data.dtype), copy=False)
    try:
        matrix = getattr(scipy.sparse, f"{form}_array")((data, *parts), shape=shape)
        if hasattr(matrix, "check_format"):
            if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this if it ends in 0
                raise ValueError("indptr doesn't rise from 0")
            matrix.check_format(full_check=True)
    except (ValueError, TypeError) as error:
        raise damaged(archive, error) from error
    coo = matrix.tocoo(copy=False)
    return Piece(Entries(coo.row, coo.col, coo.data))
