"""Recognize the layers that Dask's own functions build."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from dask.array import chunk, core, ones, routines
from dask.array.utils import meta_from_array
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task

_GETTERS = (core.getter, core.getter_nofancy, core.getter_inline)


def layer_function(layer: Layer) -> Any:
    """The function that a layer calls, judging by one of its tasks; None for data."""
    task = (
        layer.task if isinstance(layer, Blockwise) else next(iter(layer.values()), None)
    )
    if isinstance(task, Task):
        return task.func
    return task[0] if type(task) is tuple and task and callable(task[0]) else None


def transposed_from(layer: Layer | None, ours: Callable[[Any], Any]) -> str | None:
    """The name of the matrix that this layer transposes, or None if it is no transpose.

    ``ours`` is this package's function for transposing a chunk.
    """
    functions = (np.transpose, np.swapaxes, ours)
    if isinstance(layer, Blockwise) and layer.task.func in functions:
        (name, index), *others = layer.indices
        if (
            not others
            and index
            and len(index) == 2
            and index[::-1] == layer.output_indices
        ):
            return str(name)
    return None


TIMES, OVER = (operator.mul, np.multiply), (operator.truediv, np.true_divide)
#: The functions of one array that keep its pattern.
_UNARY = (chunk.astype, operator.neg, operator.abs)


def rescaled_from(layer: Layer | None) -> str | None:
    """The name of the array whose pattern this layer keeps, as a cast or a multiple does.

    Returns None for any other layer.
    """
    if not isinstance(layer, Blockwise) or not layer.indices:
        return None
    if getattr(layer.task.func, "keeps_pattern", False):
        return str(layer.indices[0][0])
    function, (name, index), *others = layer.task.func, *layer.indices
    if function in TIMES and index is None and len(others) == 1:
        (name, index), others = others[0], [(name, index)]
    if function in TIMES + OVER:
        keeps = len(others) == 1 and others[0][1] is None and np.isscalar(others[0][0])
    else:
        keeps = not others and function in _UNARY
    return str(name) if keeps and index == layer.output_indices else None


def sliced_from(
    graph: HighLevelGraph, name: str, is_sparse: Callable[[Any], bool]
) -> tuple[str, Any] | None:
    """The key and value of the sparse matrix that `da.from_array` cut into ``name``."""
    key = f"original-{name}"
    original = graph.layers.get(key)
    if (
        isinstance(original, MaterializedLayer)
        and is_sparse(original.get(key))
        and layer_function(graph.layers[name]) in _GETTERS
    ):
        return key, original[key]
    return None


def diagonal_of(x: Any) -> Any:
    """The vector on the diagonal, if `da.diag` or `da.eye` made ``x``; else None.

    ``x`` may since have been transposed, cast, or multiplied by a number.
    """
    if not isinstance(x, core.Array) or x.ndim != 2 or x.shape[0] != x.shape[1]:
        return None
    if type(graph := x.dask) is not HighLevelGraph:
        return None  # without making a lazy graph
    name, steps = x.name, []
    while True:
        layer: Any = graph.layers.get(name)
        if source := rescaled_from(layer):
            steps.append(layer)
        elif not (source := transposed_from(layer, np.transpose)):
            break
        name = source
    vector = _plain_diagonal(graph, name, meta_from_array(x, 1))
    if vector is None or len(vector) != len(x):
        return None
    for layer in reversed(steps):
        if (vector := _rescaled(vector, layer)) is None:
            return None
    return vector if vector.dtype == x.dtype else None


def _plain_diagonal(graph: HighLevelGraph, name: str, like: Any) -> Any:
    """The diagonal of layer ``name``, if `da.diag` or `da.eye` made that layer."""
    layer = graph.layers.get(name) if name.startswith(("diag-", "eye-")) else None
    first = layer.get((name, 0, 0)) if layer else None
    if not layer or not isinstance(first, Task):
        return None
    if not (notes := layer.collection_annotations):
        return None
    if first.func is np.eye and first.args[2] == 0:
        return ones(notes["shape"][0], chunks=notes["chunks"][:1], dtype=notes["dtype"])
    if first.func is not np.diag:
        return None
    if not first.dependencies:
        return first.args[0]
    (source,) = graph.dependencies[name]
    chunks, meta = notes["chunks"][:1], like.astype(notes["dtype"])
    return core.Array(graph.cull_layers([source]), source, chunks, meta=meta)


def _rescaled(vector: Any, layer: Blockwise) -> Any:
    """Apply a layer's cast or scaling to a diagonal; None if it would fill the zeros."""
    function = layer.task.func
    if function is chunk.astype:
        return vector.astype(layer.task.kwargs["astype_dtype"])

    def applied(x: Any) -> Any:
        return function(*(x if index else number for number, index in layer.indices))

    with np.errstate(all="ignore"):
        return None if applied(np.zeros(1, vector.dtype)).any() else applied(vector)


class StockProduct(NamedTuple):
    """The first layer of Dask's own `matmul`, or of its `tensordot` over one axis."""

    is_matmul: bool
    inputs: tuple[str, ...]
    axes: tuple[int, ...]


def stock_product(layer: Layer) -> StockProduct | None:
    if not isinstance(layer, Blockwise):
        return None
    inputs = tuple(str(name) for name, index in layer.indices if index is not None)
    if layer.task.func is routines._matmul:
        return StockProduct(True, inputs, (-1, -2))
    if layer.task.func is routines._tensordot:
        left, right = layer.task.kwargs["axes"]
        if len(left) == len(right) == 1:
            return StockProduct(False, inputs, (left[0], right[0]))
    return None


def reads_storage(graph: HighLevelGraph, name: str) -> bool:
    """Whether an array's tasks only slice something, as `from_zarr`'s do."""
    layer = graph.layers.get(name)
    return (
        isinstance(layer, Blockwise)
        and layer.task.func in _GETTERS
        and graph.dependencies[name] <= {f"original-{name}"}
    )


def has_fixed_keys(name: str) -> bool:
    """Whether a layer's keys are spelled out elsewhere, as a P2P shuffle's are."""
    return name.startswith("rechunk-p2p-")


def is_rechunk(name: str) -> bool:
    return name.startswith(("rechunk-merge-", "rechunk-p2p-"))


def adds_leading_axes(layer: Layer) -> bool:
    """Whether a layer is ``x[None, ...]``, as `matmul` does to align dimensions."""
    task = next(iter(layer.values()), None) if layer.is_materialized() else None
    if not isinstance(task, Task) or task.func is not chunk.getitem:
        return False
    index = task.args[1]
    return bool(index[0] is None and all(i in (None, slice(None)) for i in index))
