"""AnnData's matrices, in ``.h5ad`` files and zarr stores, and 10x's in ``.h5`` files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.creation import block_lengths
from dask_distspmm.io.compressed import damaged, read_compressed
from dask_distspmm.io.hierarchy import Element
from dask_distspmm.io.sizes import Shape, settled_shape, spans
from dask_distspmm.io.store import is_store, open_store, verified
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.matrix import ours
from dask_distspmm.run.stacking import on_top

_TOP = ("X", "raw/X", "raw.X", "matrix")
_GROUPS = ("layers", "obsp", "varp", "obsm", "varm")


def read_element(
    path: Path, key: str | None, shape: Shape | None, chunks: str | int
) -> da.Array:
    with Element(path, "").open() as root:
        key = _resolved(path, root, key)
        node = root[key] if key else root
        if path.is_dir() and is_store(node):
            stored = open_store(path / key, node)
            settled_shape(path, stored.shape, shape or stored.shape)
            if chunks == "auto":
                return stored
            recut = read_compressed(Element.of(path, key), stored.shape, False, chunks)
            return verified(recut, stored)
        element, encoding = Element.of(path, key), _encoding(node)
        if encoding == "array":
            claimed, dtype = node.shape, computing_dtype(node.dtype)
        elif "shape" in node:
            claimed = node["shape"][...]
        elif (
            claimed := node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
        ) is None:
            raise damaged(element, "it has no attribute shape")
    shape = settled_shape(element, claimed, shape)
    if encoding == "array":
        return _from_dense(element, shape, dtype, chunks)
    return read_compressed(element, shape, encoding == "csc", chunks)


def _encoding(node: Any) -> str | None:
    """For a matrix, one of csr, csc and array."""
    if hasattr(node, "dtype"):
        return "array" if len(node.shape) == 2 and node.dtype.kind in "biufc" else None
    name = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))
    name = name.decode() if isinstance(name, bytes) else str(name)
    if name.removesuffix("_matrix") in ("csr", "csc"):
        return name[:3]
    is_10x = all(part in node for part in ("barcodes", "indptr", "shape"))
    return "csc" if is_10x else None


def _resolved(path: Path, root: Any, key: str | None) -> str:
    def is_matrix(name: str) -> bool:
        return name in root and _encoding(root[name]) is not None

    if key is None and (_encoding(root) or is_store(root)):
        return ""
    if hasattr(root, "dtype"):
        raise ValueError(f"{path} is one array, of shape {root.shape} and with no keys")
    if key is None:
        wanted = ["X", "matrix"]
    else:
        key = key.strip("/")
        wanted = [key, *(f"{group}/{key}" for group in _GROUPS[:3])]
        wanted += {"raw": _TOP[1:3], "raw/X": _TOP[2:3]}.get(key, ())
    found = [name for name in wanted if is_matrix(name)]
    if found and (len(found) == 1 or found[0] == wanted[0]):
        return found[0]
    if found:
        raise ValueError(
            f"key={key!r} is ambiguous in {path}: it may be any of {found}"
        )
    if key is None and "indptr" in root:
        raise damaged(path, "it lacks the attributes that are written last")
    names = [
        *_TOP,
        *(f"{g}/{n}" for g in _GROUPS if g in root for n in sorted(root[g])),
    ]
    choices = list(filter(is_matrix, dict.fromkeys([*names, *root])))
    raise ValueError(
        f"{path} has no matrix {wanted[0]!r}: "
        + (f"pass key=, one of {choices}" if choices else "it holds none at all")
    )


def _from_dense(
    element: Element, shape: Shape, dtype: np.dtype[Any], chunks: str | int
) -> da.Array:
    rows = np.unique(np.linspace(0, shape[0], 1 << 16).astype("i8"))
    lengths = block_lengths((rows, rows * shape[1]), dtype.itemsize, chunks)
    name = f"read-block-{tokenize(repr(element), lengths)}"
    layer = {
        (name, i, 0): Task((name, i, 0), _nonzeros, element, *span, dtype)
        for i, span in enumerate(spans(lengths))
    }
    meta = scipy.sparse.csr_array((0, 0), dtype=dtype)
    return ours(da.Array(on_top(name, layer), name, (lengths, shape[1:]), meta=meta))


def _nonzeros(element: Element, start: int, stop: int, dtype: np.dtype[Any]) -> Any:
    with element.open() as array:
        return scipy.sparse.csr_array(np.asarray(array[start:stop], dtype))
