"""`read`: tell a file's format, and hand it to that format's module."""

from __future__ import annotations

import os

import dask.array as da

from dask_distspmm.io.destination import local_path
from dask_distspmm.io.optional import require
from dask_distspmm.io.store import open_store


def read(path: str | os.PathLike[str]) -> da.Array:
    """Open a store that `to_zarr` wrote."""
    path = local_path(path)
    return open_store(path, require("zarr", "read").open_group(path, mode="r"))
