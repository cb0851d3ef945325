"""What AnnData needs to save our arrays, and the dense ones that are made from them.

It writes a dense one with ``da.store(..., scheduler="threads")``, since an HDF5 file can't
be sent to workers. Local threads can't read a cluster's chunks, so Dask fails with "Missing
dependency". Here the cluster computes the array, and the threads fetch it chunk by chunk.
"""

from __future__ import annotations

import sys
from importlib import metadata
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from dask.tokenize import tokenize
from distributed import futures_of

from dask_distspmm.compat import dask_private
from dask_distspmm.runtime.resources import off_the_pool

_LOCAL = ("threads", "threading", "sync", "synchronous", "single-threaded")
_is_taught = False


def teach_anndata(*_: Any) -> None:
    """Before 0.13 it has a writer for chunks of ``csr_matrix``, but not of ``csr_array``.

    It takes a second to import, so this is tried whenever a Dask array is made.
    """
    global _is_taught
    if _is_taught or not hasattr(sys.modules.get("anndata"), "__all__"):
        return
    _is_taught = True
    if not metadata.version("anndata").startswith(("0.11.", "0.12.")):
        return
    registry = sys.modules["anndata._io.specs.registry"]._REGISTRY
    kinds = {
        scipy.sparse.csr_matrix: scipy.sparse.csr_array,
        scipy.sparse.csc_matrix: scipy.sparse.csc_array,
    }
    for (group, source, modifiers), write in list(registry.write.items()):
        if isinstance(source, tuple) and source[-1] in kinds:
            ours = (source[0], kinds[source[-1]])
            registry.write[group, ours, modifiers] = write
            registry.write_specs[ours] = registry.write_specs[source]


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
    if not (inputs := _futures(x)):
        return x
    futures = {f.key: f for f in futures_of(inputs[0].client.persist(x))}
    name = f"fetch-{tokenize(x.name)}"
    layer = {
        (name, *index): Task((name, *index), futures[x.name, *index].result)
        for index in np.ndindex(x.numblocks)
    }
    return da.Array(layer, name, x.chunks, meta=dask_private.meta_of(x))
