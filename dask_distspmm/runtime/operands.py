"""`Operand`: a Dask array's graph, name and chunks, and what the graph reveals of them."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import key_split, typename
from distributed import Future

from dask_distspmm.compat import dask_layers, dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import is_device_module, is_on_device
from dask_distspmm.kernels.blocks import host_block
from dask_distspmm.kernels.checks import SPARSE_MODULES, check_values, is_sparse
from dask_distspmm.runtime.cluster.names import CHAINED, RESULT_NAMES
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.matrix import Matrix, matrix_of, pattern_source

Chunks = tuple[tuple[float, ...], ...]
#: Modules whose functions are trusted not to put sparse chunks under a dense meta.
_TRUSTED = ("dask", "numpy", "cupy", "operator", "_operator")
#: The prefixes of the names of `to_gpu`'s and `to_cpu`'s results.
MOVE_NAMES = ("to-gpu", "to-cpu")


@dataclass(frozen=True, eq=False)
class Operand:
    graph: HighLevelGraph
    name: str
    chunks: Chunks
    dtype: np.dtype[Any]
    on_device: bool = False

    @classmethod
    def of(cls, array: da.Array) -> Operand:
        on_device = is_on_device(dask_private.meta_of(array))
        return cls(
            dask_private.graph_of(array),
            array.name,
            array.chunks,
            array.dtype,
            on_device,
        ).located()

    def located(self) -> Operand:
        """A copy with ``on_device`` set if the chunks are on a GPU, despite the meta."""
        if self.on_device or "cupy" not in sys.modules:
            return self
        return dataclasses.replace(self, on_device=is_device_module(self.chunk_type()))

    @property
    def ndim(self) -> int:
        return len(self.chunks)

    @property
    def shape(self) -> tuple[float, ...]:
        return tuple(sum(lengths) for lengths in self.chunks)

    @property
    def known(self) -> Matrix | None:
        return matrix_of(self.graph, self.name)

    @cached_property
    def pattern(self) -> str:
        return pattern_source(self.graph, self.name)

    def keys(self) -> Iterator[Key]:
        grid = (range(len(lengths)) for lengths in self.chunks)
        return itertools.product([self.name], *grid)

    def peek(self, key: Any) -> Any:
        """A chunk's value, future or task, following aliases; None if its layer is lazy.

        It looks through `to_gpu` and `to_cpu` to the source chunk, which tells on which
        worker the moved chunk will be.
        """
        value = self._stored(key)
        while isinstance(value, Task) and key_split(value.key) in MOVE_NAMES:
            (source,) = value.dependencies
            value = self._stored(source)
        return value

    def loader(self, key: Any) -> Task | None:
        """The task that reads a chunk from a store, for another task to run itself."""
        task = self.peek(key) if self.known else None
        return task if isinstance(task, Task) and not task.dependencies else None

    def origin(self, key: Any) -> Any:
        """Like `peek`, but looks through casts and scalings to the original chunk."""
        return self.peek((self.pattern, *key[1:]))

    def future(self, key: Any) -> Future[Any] | None:
        """The chunk's future, if any. Its key may differ, since `update` shares chunks."""
        value = self._stored(key)
        return value if isinstance(value, Future) else None

    def _stored(self, key: Any) -> Any:
        while True:
            layer = self.graph.layers.get(key[0] if isinstance(key, tuple) else key)
            value = layer.get(key) if isinstance(layer, MaterializedLayer) else None
            target = value.target if isinstance(value, Alias) else value
            is_key = isinstance(target, str) or (
                type(target) is tuple and target and isinstance(target[0], str)
            )
            if not is_key or target == key:
                return value.value if isinstance(value, DataNode) else value
            key = target

    def chunk_type(self) -> str:
        """The full name of the first chunk's class, as far as the graph shows it."""
        value = self._stored(next(self.keys()))
        if isinstance(value, Future) and value.type:
            return typename(value.type)
        if is_sparse(value) or is_on_device(value) or isinstance(value, np.ndarray):
            return typename(type(value))
        if source := dask_layers.sliced_from(self.graph, self.name, is_sparse):
            return typename(type(source[1]))
        if (plain := self.untransposed()[0]) is not self:
            return plain.chunk_type()
        layer = self.graph.layers.get(self.name)
        function = (
            dask_layers.layer_function(layer) if isinstance(layer, Blockwise) else None
        )
        if isinstance(function, type):
            return typename(function)
        # Dask's transpose gives cupyx chunks a NumPy meta, but the layer under it knows.
        declared = (getattr(layer, "collection_annotations", None) or {}).get(
            "chunk_type", ""
        )
        return declared if is_device_module(declared) else ""

    def shows_sparse_chunks(self) -> bool:
        """Whether the graph shows sparse chunks, which may lie under a dense meta."""
        return self.chunk_type().startswith(SPARSE_MODULES)

    def may_hide_sparse_chunks(self) -> bool:
        """Whether a user's function or future makes the chunks, so the meta may lie."""
        names, seen = [self.name], set()
        while names:
            name = names.pop()
            layer = self.graph.layers.get(name)
            if name in seen or name.startswith((*RESULT_NAMES, CHAINED)) or not layer:
                continue
            seen.add(name)
            if name.startswith(MOVE_NAMES):
                continue  # a move's meta is truthful
            if (function := dask_layers.layer_function(layer)) is not None:
                function = getattr(function, "func", function)
                module = (
                    getattr(function, "__module__", None) or type(function).__module__
                )
                if module.partition(".")[0] not in _TRUSTED or name.startswith(
                    "from-value"
                ):
                    return True
            else:
                value = next(iter(layer.values()))
                if isinstance(value, Future) and not _is_dense(value.type):
                    return True
                if is_sparse(value.value if isinstance(value, DataNode) else value):
                    return True
            names += self.graph.dependencies[name]
        return False

    def untransposed(self) -> tuple[Operand, bool]:
        """The matrix under any ``.T``, and whether this is its transpose."""
        source = dask_layers.transposed_from(
            self.graph.layers.get(self.name), algebra.transposed
        )
        if source is None or source not in self.graph.layers:
            return self, False
        inner = dataclasses.replace(self, name=source, chunks=self.chunks[::-1])
        plain, transposed = inner.untransposed()
        return plain, not transposed

    def safely_cut(self) -> Operand:
        """Replace the slicing that `da.from_array` does on a sparse matrix.

        SciPy can't slice every format, and it drops an index that is out of range.
        """
        source = dask_layers.sliced_from(self.graph, self.name, is_sparse)
        if source is None or self.ndim != 2:
            return self
        original, matrix = source
        check_values(matrix)
        whole, name = f"spmm-whole-{self.name}", f"spmm-cut-{self.name}"
        layer: dict[Key, Any] = {
            whole: pinned_task(whole, None, host_block, TaskRef(original))
        }
        for old, slices in zip(
            self.keys(), slices_from_chunks(self.chunks), strict=True
        ):
            key = (name, *old[1:])  # type: ignore[index]
            layer[key] = pinned_task(key, None, steps.cut, TaskRef(whole), *slices)
        graph = HighLevelGraph(
            {original: self.graph.layers[original], name: layer},
            {original: set(), name: {original}},
        )
        return dataclasses.replace(self, graph=graph, name=name)


def _is_dense(kind: type | None) -> bool:
    return kind is not None and typename(kind) in ("numpy.ndarray", "cupy.ndarray")
