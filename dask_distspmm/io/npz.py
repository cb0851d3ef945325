"""Sparse matrices in ``.npz`` files. Only numbers are read: nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import entries
from dask_distspmm.io.compressed import checked_profile, read_compressed
from dask_distspmm.io.entries import Entries, Rules, Source, Summary
from dask_distspmm.io.location import Location, Stored, damaged, naming_damage
from dask_distspmm.io.optional import parsing_python
from dask_distspmm.io.sizes import Shape, check_rows, settled_shape
from dask_distspmm.io.unsupported import refusal
from dask_distspmm.kernels.checks import computing_dtype

#: Deflate shrinks nothing by more than this.
_MOST_COMPRESSION = 1032
_INDEX_ARRAYS = ("indices", "indptr", "offsets", "row", "col", "coords")
#: Graph-learning data sets store square CSR matrices under these prefixes, with no
#: format.
_GRAPH_PREFIXES = ("adj", "attr", "labels")


@dataclass(frozen=True)
class _Archive:
    """The arrays of an ``.npz`` file whose names begin with ``prefix``.

    A member's ``offset`` is 0 if it is compressed, and so can't be read in slices.
    """

    file: Location
    prefix: str
    members: dict[str, Stored]
    absent_are_zeros = False

    def __str__(self) -> str:
        return str(self.file)

    @property
    def size(self) -> float:
        return self.file.size or math.inf

    def open(self) -> contextlib.AbstractContextManager[dict[str, Stored]]:
        return contextlib.nullcontext(self.members)

    def load(self, *names: str) -> list[np.ndarray]:
        if lacking := [name for name in names if name not in self.members]:
            raise damaged(self, f"it has no array {lacking[0]}")
        with (
            self.file.open() as raw,
            naming_damage(self.file),
            parsing_python,
            np.load(raw, allow_pickle=False) as file,
        ):
            return [file[self.prefix + name] for name in names]


def read_npz(
    file: Location, key: str | None, shape: Shape | None, chunks: str | int
) -> da.Array:
    with file.open() as raw, naming_damage(file), zipfile.ZipFile(raw) as zipped:
        prefix = _prefix(file, [n.removesuffix(".npy") for n in zipped.namelist()], key)
        archive = _Archive(file, prefix, dict(_members(file, raw, zipped, prefix)))
    members, is_confirmed = archive.members, shape is not None
    shape = settled_shape(file, archive.load("shape")[0], shape)
    form = _sparse_format(archive, shape)
    if members["data"].dtype.kind not in "biufc":
        raise damaged(file, f"its data are {members['data'].dtype}, not numbers")
    if form == "dia" and not is_confirmed:
        check_rows(file, shape[0], math.prod(members["data"].shape))
    size = sum(math.prod(m.shape) * m.dtype.itemsize for m in members.values())
    is_small = size < entries.SMALL_BYTES
    is_stored = file.seeks and all(member.offset for member in members.values())
    if form in ("csr", "csc") and is_stored and not is_small:
        return read_compressed(archive, shape, form == "csc", chunks, True)
    guesses = None
    if form == "csr" and not is_small:
        (indptr,) = archive.load("indptr")
        arrays = {**members, "indptr": indptr}
        count = int(checked_profile(archive, arrays, shape, True)[1][-1])
        places = np.linspace(0, count, min(count, 1 << 16), endpoint=False).astype("i8")
        guesses = [Summary(indptr.searchsorted(places, "right") - 1, count)]
    rules = Rules(str(file), computing_dtype(members["data"].dtype))
    piece = Task(None, _piece, archive, form, shape)
    token = tokenize(repr(archive))
    source = Source(rules, token, [piece], is_small=is_small, guesses=guesses)
    return source.array(shape, chunks)


def _prefix(file: Location, names: list[str], key: str | None) -> str:
    """The prefix of the array names of the matrix that ``key`` selects."""
    if "fill_value" in names:
        raise refusal(file, "an array of pydata sparse")
    starts = (name.removesuffix("data") for name in names if name.endswith("data"))
    found = {start.rstrip("_."): start for start in starts if start + "shape" in names}
    if not found:
        raise ValueError(
            f"{file} is not a matrix from scipy.sparse.save_npz: it is a zip file with "
            f"the arrays {names[:20]}"
        )
    if key is None and len(found) == 1:
        (key,) = found
    if (key or "") not in found:
        choices = " or ".join(f"key={name!r}" for name in found)
        raise ValueError(f"{file} holds the matrices {list(found)}: pass {choices}")
    return found[key or ""]


def _sparse_format(archive: _Archive, shape: Shape) -> str:
    if "format" in archive.members:
        with naming_damage(archive.file):
            form = str(archive.load("format")[0].astype("U"))
        if form not in ("csr", "csc", "coo", "bsr", "dia"):
            raise ValueError(f"{archive} has the unknown sparse format {form[:40]!r}")
        return form
    if "indptr" not in archive.members:
        return "coo"
    if shape[0] == shape[1] and not archive.prefix.startswith(_GRAPH_PREFIXES):
        raise ValueError(
            f"{archive} doesn't say whether it is CSR or CSC: build the matrix from its "
            "arrays with SciPy, and save it with scipy.sparse.save_npz"
        )
    return "csr" if archive.members["indptr"].shape == (shape[0] + 1,) else "csc"


def _members(
    file: Location, raw: Any, zipped: zipfile.ZipFile, prefix: str
) -> Iterator[tuple[str, Stored]]:
    """Yield each of the matrix's arrays by name, reading only its header."""
    for name in ("format", "shape", "data", *_INDEX_ARRAYS):
        if f"{prefix}{name}.npy" not in zipped.namelist():
            continue
        info = zipped.getinfo(f"{prefix}{name}.npy")
        with zipped.open(info) as member, parsing_python:
            start = raw.tell()
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            header = member.tell()
        if dtype.hasobject:
            raise ValueError(
                f"{file} holds pickled objects in {name}, which are never loaded: save "
                "the matrix with scipy.sparse.save_npz"
            )
        room = min(info.file_size - header, _MOST_COMPRESSION * (file.size or math.inf))
        if math.prod(shape) * dtype.itemsize > room:
            raise damaged(file, f"{name} claims the shape {shape} in {room:,} bytes")
        is_stored = info.compress_type == zipfile.ZIP_STORED
        yield name, Stored(file, dtype, shape, (start + header) * is_stored)


def _piece(archive: _Archive, form: str, shape: Shape) -> list[Entries]:
    names = {"dia": ["offsets"], "coo": ["row", "col"]}.get(form, ["indices", "indptr"])
    data, *parts = archive.load("data", *({"coords"} & set(archive.members) or names))
    if any(part.dtype.kind not in "iu" for part in parts):
        raise damaged(archive, "its indices are not integers")
    data = data.astype(computing_dtype(data.dtype), copy=False)
    with naming_damage(archive.file):
        arrays: Any = parts
        if form == "coo":
            arrays = [tuple(parts if len(parts) == 2 else parts[0])]
        matrix = getattr(scipy.sparse, f"{form}_array")((data, *arrays), shape=shape)
        if form == "dia":  # SciPy's conversion takes memory by the shape
            diagonals, columns = np.nonzero(matrix.data[:, : shape[1]])
            rows = columns - matrix.offsets[diagonals]
            batch = Entries(rows, columns, matrix.data[diagonals, columns])
            inside = np.flatnonzero((rows >= 0) & (rows < shape[0]))
            return [Entries.of(*batch.take(inside))]
        if hasattr(matrix, "check_format"):
            if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this if it ends in 0
                raise damaged(archive, "indptr doesn't rise from 0")
            matrix.check_format(full_check=True)
        coo = matrix.tocoo(copy=False)
    return [Entries(coo.row, coo.col, coo.data)]
