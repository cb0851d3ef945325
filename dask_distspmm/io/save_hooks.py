"""A wrapper of `da.store`, so that AnnData can save arrays that live on a cluster.

AnnData writes a dense array with ``da.store(..., scheduler="threads")``, since an HDF5
file can't be sent to workers. Local threads can't read a cluster's chunks, so Dask fails
with "Missing dependency". Here the cluster computes the array, and the threads fetch it
chunk by chunk.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize
from distributed import futures_of

from dask_distspmm.compat import dask_private
from dask_distspmm.runtime.resources import off_the_pool

_LOCAL = ("threads", "threading", "sync", "synchronous", "single-threaded")


def on_store(sources: Any, *args: Any, **kwargs: Any) -> Any:
    store = dask_private.stock(da.store)
    is_one = not isinstance(sources, list | tuple)
    arrays = [sources] if is_one else sources
    is_local = kwargs.get("scheduler") in _LOCAL and kwargs.get("compute", True)
    if not (is_local and any(map(_futures, arrays))):
        return store(sources, *args, **kwargs)
    with off_the_pool():
        arrays = [*map(_fetched, arrays)]
        return store(arrays[0] if is_one else arrays, *args, **kwargs)


def _futures(x: Any) -> list[Any]:
    return futures_of(x) if isinstance(x, da.Array) else []


def _fetched(x: Any) -> Any:
    """Persist ``x`` on its cluster, and return an array whose tasks fetch the chunks."""
    if not (inputs := _futures(x)):
        return x
    futures = {f.key: f for f in futures_of(inputs[0].client.persist(x))}
    name = f"fetch-{tokenize(x.name)}"
    layer = {
        (name, *index): Task((name, *index), futures[x.name, *index].result)
        for index in np.ndindex(x.numblocks)
    }
    return da.Array(layer, name, x.chunks, meta=dask_private.meta_of(x))
