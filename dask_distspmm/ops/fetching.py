"""Storing an array that lives on a cluster, from this process.

AnnData writes with ``da.store(..., scheduler="threads")``, since an HDF5 file can't be sent
to workers. Local threads can't read a cluster's chunks, so Dask fails with "Missing
dependency". Here the cluster computes the array, and the threads fetch it chunk by chunk.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize
from distributed import futures_of

from dask_distspmm import _dask

_LOCAL = ("threads", "threading", "sync", "synchronous", "single-threaded")


def on_store(sources: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("scheduler") in _LOCAL and kwargs.get("compute", True):
        is_one = isinstance(sources, da.Array)
        sources = _fetched(sources) if is_one else [_fetched(x) for x in sources]
    return _dask.stock(da.store)(sources, *args, **kwargs)


def _fetched(x: Any) -> Any:
    if not isinstance(x, da.Array) or not (inputs := futures_of(x)):
        return x
    futures = {f.key: f for f in futures_of(inputs[0].client.persist(x))}
    name = f"fetch-{tokenize(x.name)}"
    layer = {
        (name, *index): Task((name, *index), futures[x.name, *index].result)
        for index in np.ndindex(x.numblocks)
    }
    return da.Array(layer, name, x.chunks, meta=_dask.meta_of(x))
