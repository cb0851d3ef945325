"""`optimize`: replace the sparse products in a graph that stock Dask has built.

Layers are visited in topological order. The last layer of each of Dask's sparse products
is replaced by our product. Every later layer is renamed, because it is now another
computation, and its old keys may already name Dask's wrong answer on the cluster.
"""

from __future__ import annotations

import functools
from graphlib import TopologicalSorter
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias
from dask.tokenize import tokenize
from dask.typing import Key
from dask.utils import key_split

from dask_distspmm.array.blockwise import Form
from dask_distspmm.compat import dask_layers, dask_private
from dask_distspmm.kernels.backends import is_device_module
from dask_distspmm.kernels.checks import SPARSE_MODULES, check_values
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.lazy.graph import build
from dask_distspmm.runtime.operands import MOVE_NAMES, Operand
from dask_distspmm.runtime.options import Options


def optimize(x: da.Array) -> da.Array:
    """Rewrite the sparse products inside an array that was built without the rewrite.

    Parameters
    ----------
    x : dask.array.Array
        An array that was built with ``distspmm.rewrite`` off, or before this package
        was imported.

    Returns
    -------
    dask.array.Array
        An array with the same values, or ``x`` itself if there is nothing to rewrite.

    Examples
    --------
    >>> import dask, numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.from_scipy(scipy.sparse.eye_array(2))
    >>> with dask.config.set({"distspmm.rewrite": False}):
    ...     x = A @ np.ones((2, 1)) + 1
    >>> dsp.optimize(x).compute()
    array([[2.],
           [2.]])
    """
    if not isinstance(x, da.Array):
        raise TypeError(f"optimize takes a Dask array, not {type(x).__name__}")
    rewrite = _Rewrite(graph := dask_private.graph_of(x))
    for name in TopologicalSorter(graph.dependencies).static_order():
        rewrite.visit(name)
    if x.name in rewrite.products:
        return rewrite.products[x.name]
    if x.name not in rewrite.names:
        return x
    meta = dask_private.meta_of(x)
    if (on_device := x.name in rewrite.on_device) or x.name in rewrite.dense:
        meta = Form(x.dtype, on_device=on_device).dense_meta(x.ndim)
    name = rewrite.names[x.name]
    return da.Array(rewrite.graph_of(name), name, x.chunks, meta=meta)


class _Rewrite:
    """The new graph, which is built as the layers of the ``old`` one are visited."""

    def __init__(self, old: HighLevelGraph) -> None:
        self.old = old
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}
        #: The new name of each replaced or renamed layer, and the new key of each task.
        self.names: dict[str, str] = {}
        self.keys: dict[Key, Key] = {}
        #: Our products, by the name of the last layer of Dask's version.
        self.products: dict[str, da.Array] = {}
        #: Old layers that are dense, although Dask's product gave them a sparse meta.
        self.dense: set[str] = set()
        #: Old layers that derive from a product on a GPU, whatever meta Dask gave them.
        self.on_device: set[str] = set()

    def visit(self, name: str) -> None:
        if name not in self.products and (found := self._product(name)):
            self.products[found[0]] = build(found[1], Options.resolve({}))
        sources = self.old.dependencies[name]
        if name in self.products:
            self._replace(name)
        elif any(source in self.names for source in sources):
            self._rename(name)
            if sources & self.dense and not any(map(self._has_sparse_meta, sources)):
                self.dense.add(name)
            if sources & self.on_device and not (
                name.startswith(MOVE_NAMES) or any(map(self._has_sparse_meta, sources))
            ):
                self.on_device.add(name)
        else:
            self.layers[name] = self.old.layers[name]
            self.dependencies[name] = set(sources)

    def graph_of(self, name: str) -> HighLevelGraph:
        return HighLevelGraph(self.layers, self.dependencies).cull_layers([name])

    def _annotations(self, name: str) -> Any:
        return self.old.layers[name].collection_annotations or {}

    def _chunks(self, name: str) -> Any:
        return self._annotations(name).get("chunks", ())

    def _has_sparse_meta(self, name: str) -> bool:
        kind = self._annotations(name).get("chunk_type", "")
        return name not in self.dense and kind.startswith(SPARSE_MODULES)

    def _operand(self, name: str) -> Operand:
        new = self.names.get(name, name)
        dtype = self._annotations(name)["dtype"]
        kind = self._annotations(name).get("chunk_type", "")
        on_device = name in self.on_device or is_device_module(kind)
        graph = self.graph_of(new)
        return Operand(graph, new, self._chunks(name), dtype, on_device).located()

    def _is_sparse(self, name: str) -> bool:
        return self._has_sparse_meta(name) or self._operand(name).shows_sparse_chunks()

    def _original_operand(self, name: str, axis: int, ndim: int) -> str | None:
        """The name of an operand before Dask's product reshaped and rechunked it.

        Dask adds leading axes, and rechunks the contracted ``axis``, which is counted
        from the end. Returns None if no such array has ``ndim`` dimensions.
        """

        def other_chunks(name: str) -> str:
            chunks = list(self._chunks(name)[-ndim:])
            del chunks[axis]
            return repr(chunks)  # so that NaN equals NaN

        wanted, found = other_chunks(name), None
        while True:
            if len(self._chunks(name)) == ndim and other_chunks(name) == wanted:
                found = name
            sources = self.old.dependencies[name]
            if len(sources) != 1 or not (
                dask_layers.is_rechunk(name)
                or dask_layers.adds_leading_axes(self.old.layers[name])
            ):
                return found
            (name,) = sources

    def _product(self, name: str) -> tuple[str, Contraction] | None:
        """If a sparse product starts at this layer, its last layer and description."""
        stock = dask_layers.stock_product(self.old.layers[name])
        if stock is None:
            return None
        ndims = [len(self._chunks(x)) for x in stock.inputs]
        if not all(ndims):
            return None
        axes = [axis % n - n for axis, n in zip(stock.axes, ndims, strict=True)]
        matrices = [
            self._original_operand(x, axis, min(n, 2)) if axis >= -2 else None
            for x, axis, n in zip(stock.inputs, axes, ndims, strict=True)
        ]
        sparse = [x is not None and self._is_sparse(x) for x in matrices]
        if sum(sparse) != 1:
            return None
        side = sparse.index(True)
        other = 1 - side
        dense = self._original_operand(stock.inputs[other], axes[other], ndims[other])
        assert dense is not None
        kind = self._annotations(dense)["chunk_type"]
        if kind.startswith("numpy.ma."):
            check_values(np.ma.empty(0))
        if not kind.startswith(("numpy.", "cupy.")) and dense not in self.dense:
            return None
        if not stock.is_matmul and ndims[side] > 2:
            return None
        given = (dense, matrices[side]) if side else (matrices[side], dense)
        operands = [self._operand(str(x)) for x in given]
        if stock.is_matmul:
            contraction = Contraction.of_matmul(operands, side)
        else:
            axes = [axis % n for axis, n in zip(axes, ndims, strict=True)]
            contraction = Contraction.of_tensordot(operands, axes, side)
        # Dask goes on to sum over the contracted axis, unless it has dropped it already.
        while len(self._chunks(name)) != len(contraction.out_chunks):
            (name,) = self.old.dependents[name]
        return name, contraction

    def _replace(self, name: str) -> None:
        """Put our product in the place of this layer."""
        array = self.products[name].astype(self._annotations(name)["dtype"])
        self.layers.update(array.dask.layers)
        self.dependencies.update(array.dask.dependencies)
        self.names[name] = array.name
        for index in np.ndindex(array.numblocks):
            self.keys[name, *index] = (array.name, *index)
        if self._has_sparse_meta(name):
            self.dense.add(name)
        if Operand.of(array).on_device:
            self.on_device.add(name)

    def _rename(self, name: str) -> None:
        """Copy a layer under new keys, so that it reads the new layers."""
        layer = self.old.layers[name]
        sources = {self.names.get(x, x) for x in self.old.dependencies[name]}
        token = tokenize(name, sorted(sources))

        @functools.cache
        def renamed(key: Any) -> Any:
            if dask_layers.has_fixed_keys(name):
                return key
            if isinstance(key, tuple):
                return (renamed(key[0]), *key[1:])
            return f"{key_split(key)}-{tokenize(key, token)}"

        known = self.old.get_all_external_keys()
        tasks = dask_private.convert_legacy_graph(layer, known)
        self.keys.update({key: renamed(key) for key in tasks})
        mapping: dict[Key, Any] = {}
        for old, task in tasks.items():
            key = self.keys[old]
            if isinstance(task, Alias):
                mapping[key] = Alias(key, self.keys.get(task.target, task.target))
            else:
                changed = {k: self.keys[k] for k in task.dependencies if k in self.keys}
                mapping[key] = task.substitute(changed, key=key)
        new = self.names[name] = renamed(name)
        self.layers[new] = MaterializedLayer(mapping, layer.annotations)
        self.dependencies[new] = sources
