"""Matrices in HDF5 files and zarr stores: AnnData's, MuData's and 10x's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.array.blockwise import Form
from dask_distspmm.array.creation import block_lengths
from dask_distspmm.io import absent_chunks
from dask_distspmm.io.compressed import read_compressed
from dask_distspmm.io.element import Element
from dask_distspmm.io.in_use import protect
from dask_distspmm.io.location import Location, damaged
from dask_distspmm.io.sizes import Shape, check_entries, settled_shape
from dask_distspmm.io.store import is_store, open_store, verified
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.plan.cuts import spans

_TOP_LEVEL_KEYS = ("X", "raw/X", "raw.X", "matrix")
_GROUPS = ("layers", "obsp", "varp", "obsm", "varm")


def read_element(
    file: Location,
    is_zarr: bool,
    key: str | None,
    shape: Shape | None,
    chunks: str | int,
    absent_are_zeros: bool,
) -> da.Array:
    """The matrix at ``key`` in an HDF5 file or zarr store, as a lazy array."""
    with Element(file, is_zarr).open() as root:
        key = _find_key(file, root, key)
        node = root[key] if key else root
        place, stored = file / key, None
        if is_zarr and is_store(node):
            stored = open_store(place, node)
            protect(place, place)
            settled_shape(file, stored.shape, shape or stored.shape)
            if chunks == "auto":
                return stored
        # In a store that `to_zarr` wrote, the checksums detect a lost chunk.
        is_whole = absent_are_zeros or stored is not None
        element = replace(Element.of(file, is_zarr, key), absent_are_zeros=is_whole)
        protect(element, place if is_zarr else file)
        if (encoding := _encoding(node)) == "array":
            claimed, dtype, values = node.shape, node.dtype, node
        else:
            claimed = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
            claimed = node["shape"][:3] if "shape" in node else claimed
            if claimed is None:
                raise damaged(element, "it has no attribute shape")
            values = node.get("data") if is_zarr else None
    if stored is not None:
        blocks = read_compressed(element, stored.shape, False, chunks, True)
        return verified(blocks, stored)
    confirmed, shape = shape is not None, settled_shape(element, claimed, shape)
    if encoding == "array":
        name, folder = "the array", place
        A = _from_dense(element, shape, dtype, chunks)
    else:
        name, folder = "data", place / "data"
        A = read_compressed(element, shape, encoding == "csc", chunks, confirmed)
    if is_zarr and not is_whole:
        absent_chunks.check_listing(element, name, folder, values)
    return A


def _encoding(node: Any) -> str | None:
    """How a node holds a matrix: "csr", "csc" or "array". None if it holds no matrix."""
    if hasattr(node, "dtype"):
        return "array" if len(node.shape) == 2 and node.dtype.kind in "biufc" else None
    name = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))
    name = name.decode() if isinstance(name, bytes) else str(name)
    if name.removesuffix("_matrix") in ("csr", "csc"):
        return name[:3]
    is_10x = all(part in node for part in ("barcodes", "indptr", "shape"))
    return "csc" if is_10x else None


def _find_key(path: Location, root: Any, key: str | None) -> str:
    """The full path of the matrix that ``key`` names, or of the file's main matrix."""

    def is_matrix(name: str) -> bool:
        return name in root and _encoding(root[name]) is not None

    if key is None and (_encoding(root) or is_store(root)):
        return ""
    if hasattr(root, "dtype"):
        raise ValueError(f"{path} is one array, of shape {root.shape} and with no keys")
    # MuData's modalities, and the genomes of Cell Ranger 2.
    modalities = sorted(root["mod"]) if "mod" in root else []
    mains = [f"mod/{name}/X" for name in modalities]
    if key is None and not any(map(is_matrix, ("X", "matrix"))):
        mains += [name for name in root if f"{name}/barcodes" in root]
    if key is None:
        wanted = ["X", "matrix", *(mains if len(mains) == 1 else ())]
    else:
        key = key.strip("/")
        wanted = [key, *(f"{group}/{key}" for group in _GROUPS[:3]), f"mod/{key}/X"]
        wanted += {"raw": _TOP_LEVEL_KEYS[1:3], "raw/X": _TOP_LEVEL_KEYS[2:3]}.get(
            key, ()
        )
    found = [name for name in wanted if is_matrix(name)]
    if found and (len(found) == 1 or found[0] == wanted[0]):
        return found[0]
    if found:
        raise ValueError(
            f"key={key!r} is ambiguous in {path}: it may be any of {found}"
        )
    if key is None and "indptr" in root:
        raise damaged(path, "it lacks the attributes that are written last")
    grouped = (f"{g}/{name}" for g in _GROUPS if g in root for name in sorted(root[g]))
    choices = list(
        filter(is_matrix, dict.fromkeys([*_TOP_LEVEL_KEYS, *mains, *grouped, *root]))
    )
    raise ValueError(
        f"{path} has no matrix {wanted[0]!r}: "
        + (f"pass key=, one of {choices}" if choices else "it holds none at all")
    )


def _from_dense(
    element: Element, shape: Shape, dtype: np.dtype[Any], chunks: str | int
) -> da.Array:
    # Zeros that were never written take no room, so the file's size says nothing.
    check_entries(element, shape[0] * shape[1], math.inf)
    dtype = computing_dtype(dtype)
    rows = np.unique(np.linspace(0, shape[0], 1 << 16).astype("i8"))
    lengths = block_lengths((rows, rows * shape[1]), dtype.itemsize, chunks)
    name = f"read-block-{tokenize(repr(element), lengths)}"
    layer = {
        (name, i, 0): Task((name, i, 0), _nonzeros, element, *span, dtype)
        for i, span in enumerate(spans(lengths))
    }
    return Form(dtype).array(name, layer, (lengths, shape[1:]))


def _nonzeros(element: Element, start: int, stop: int, dtype: np.dtype[Any]) -> Any:
    with element.open() as array:
        rows = absent_chunks.read_values(
            element, "the array", array, slice(start, stop)
        )
    return scipy.sparse.csr_array(np.asarray(rows, dtype))
