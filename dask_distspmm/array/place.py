"""`place`: cut B into tiles, and put each on the worker that needs it most (HSDMA)."""

from __future__ import annotations

import dataclasses
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef
from dask.tokenize import tokenize
from distributed import Future

from dask_distspmm.array.matmul import contraction_of
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.plan.tiles import best_tiling
from dask_distspmm.runtime.cluster.names import PLACED
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.decision import assess
from dask_distspmm.runtime.lazy.byte_counts import footprints_of
from dask_distspmm.runtime.options import Options


def place(B: Any, A: Any) -> da.Array:
    """Rechunk B and move its chunks, so that ``A @ B`` sends the fewest rows.

    Parameters
    ----------
    B : Dask or NumPy array
        If it is persisted, it is moved now, once, and the result is persisted too.
        Otherwise the result is lazy.
    A : Dask array of sparse chunks
        It is read now unless its statistics are known, so it is best to `prepare` it.

    Returns
    -------
    dask.array.Array
        The same values, in new chunks along the contracted axis. With fewer than two
        workers there is nothing to gain, and the chunks stay. If other tasks copy its
        tiles, Dask's active memory manager may keep the copies and drop the originals.
        ``client.amm.stop()`` prevents that.

    Examples
    --------
    >>> import dask.array as da, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.prepare(scipy.sparse.eye_array(3))
    >>> B = dsp.place(da.ones((3, 2)), A)
    >>> float((A @ B).sum().compute())
    6.0
    """
    B = da.asanyarray(B)
    product = contraction_of(A, B)
    if product.dense.name != B.name:
        raise TypeError("place takes the dense operand first, and then the sparse one")
    options = Options.resolve({"wire": "exact"})
    problem, cluster = assess(product, options)
    if len(cluster.addresses) < 2:
        return B
    if not problem.sizes_known:
        raise ValueError(
            "place needs the chunks' sizes: call .compute_chunk_sizes() first"
        )
    if problem.footprints is None:
        problem = dataclasses.replace(problem, footprints=footprints_of(product))
    lengths, owners = best_tiling(problem, options.wishes.move)
    placed = _pinned(B, product.dense_axis, lengths, owners, cluster)
    tiles = map(product.dense.peek, product.dense.keys())
    persisted = all(isinstance(tile, Future) for tile in tiles)
    return placed.persist() if persisted else placed


def _pinned(
    B: da.Array, axis: int, lengths: Any, owners: list[int], cluster: ClusterState
) -> da.Array:
    """B in tiles of these ``lengths`` along ``axis``, each pinned to its owner."""
    cut = B.rechunk({axis: lengths}, method="tasks")
    name = f"{PLACED}-" + tokenize(cut.name, owners, cluster.addresses)
    # A tile is computed on its owner, unless that would bring a larger chunk there.
    pull = cut.name == B.name
    layer: dict[Any, Any] = {}
    for index in np.ndindex(cut.numblocks):
        key: Any = (name, *index)
        pin = cluster.pin(owners[index[axis]], pull)
        layer[key] = pinned_task(
            key, pin, _owning_its_memory, TaskRef((cut.name, *index))
        )
    graph = HighLevelGraph.from_collections(name, layer, [cut])
    return da.Array(graph, name, cut.chunks, meta=dask_private.meta_of(B))


def _owning_its_memory(tile: Any) -> Any:
    """The tile, copied if it is a view that would keep a larger chunk in memory."""
    whole = tile.base.nbytes if hasattr(getattr(tile, "base", None), "nbytes") else 0
    if whole > 1.1 * tile.nbytes + 64:
        tile = tile.copy()
        backend(is_on_device(tile)).synchronize()
    return tile
