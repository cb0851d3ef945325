"""Dense operands and results of the command line: ``.npy`` files and zarr arrays."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any

import dask.array as da
import dask.config
import numpy as np
from dask.array.core import normalize_chunks
from dask.tokenize import tokenize
from dask.utils import parse_bytes

from dask_distspmm.io.element import Element
from dask_distspmm.io.location import Location
from dask_distspmm.io.optional import require


def on_disk(given: str | os.PathLike[str]) -> Location:
    if not (file := Location.of(given)).is_local:
        raise ValueError(
            f"{file} is a URL, but a dense array needs a path on a file system that the "
            "workers share"
        )
    return file


def read_dense(given: str | os.PathLike[str], least_tiles: int = 1) -> da.Array:
    """Open a vector or matrix lazily. A ``.npy`` file gets ``least_tiles`` or more."""
    file = on_disk(given)
    path = Path(file.path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    array: Any = None
    if file.is_zarr():
        array = require("zarr", "reading a zarr array").open(path, mode="r")
    elif path.is_file():
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{path} is truncated, or is not a .npy file of numbers: {error}"
            ) from error
    if not hasattr(array, "dtype"):
        raise ValueError(f"{path} is neither a .npy file nor a zarr array")
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufc":
        raise ValueError(
            f"{path} holds {array.dtype} in shape {array.shape}, but a vector or a "
            "matrix of numbers is needed"
        )
    if path.is_dir():
        name = f"read-dense-{tokenize(repr(Element.of(file, True)))}"
        return da.from_array(array, "auto", name=name)
    height, dtype = len(array), array.dtype.newbyteorder("=")
    tiles = max(least_tiles, math.ceil(array.nbytes / _chunk_bytes()))
    chunks = normalize_chunks((-(-height // tiles) or 1, -1)[: array.ndim], array.shape)
    meta = np.empty((0,) * array.ndim, dtype)
    # Tasks don't read the header, which Python 3.11 can't safely parse on several threads.
    order = "C" if array.flags.c_contiguous else "F"
    mapping = {"dtype": array.dtype, "offset": array.offset, "shape": array.shape}
    tile = functools.partial(_tile, file.opened(), {**mapping, "order": order})
    return da.map_blocks(tile, chunks=chunks, dtype=dtype, meta=meta)


def _chunk_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def _tile(
    file: Location, mapping: dict[str, Any], block_info: Any = None
) -> np.ndarray:
    file.check()
    own = block_info[None]
    rows = np.memmap(file.path, mode="r", **mapping)[slice(*own["array-location"][0])]
    return np.array(rows, own["dtype"], order="C")


def storing(x: da.Array, path: Path, as_npy: bool) -> Any:
    """Create an empty file or store, and return the lazy work of filling it."""
    if as_npy:
        offset = np.lib.format.open_memmap(path, "w+", x.dtype, x.shape).offset
        x = x.rechunk(dict.fromkeys(range(1, x.ndim), -1), method="tasks")
        rows: Any = _NpyRows(path, offset)
        return da.store(x, rows, lock=False, compute=False)
    chunks = [max(length, 1) for length in x.chunksize]
    row_bytes = x.itemsize * math.prod(chunks[1:])
    chunks[0] = max(1, min(chunks[0], _chunk_bytes() // row_bytes))
    target = require("zarr", "writing a zarr array").create_array(
        path, shape=x.shape, dtype=x.dtype, chunks=tuple(chunks)
    )
    x = x.rechunk(tuple(chunks), method="tasks")
    return da.store(x, target, lock=False, compute=False)


class _NpyRows:
    """A target for `da.store` that writes whole rows into a ``.npy`` file.

    It doesn't map the file, since two machines would each write back a whole page.
    """

    def __init__(self, path: Path, offset: int) -> None:
        self.path, self.offset = path, offset

    def __setitem__(self, index: tuple[slice, ...], rows: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + index[0].start * rows[:1].nbytes)
            file.write(np.ascontiguousarray(rows).data)
