"""What a Dask graph records about a sparse array.

`Matrix` has the statistics that the planner uses without reading A, and a `MatrixLayer`
carries them. Annotations on an array's layer also mark it as *ours*: made by this
package, so that NumPy's meanings hold for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_distspmm.compat import dask_layers, dask_private
from dask_distspmm.plan.problem import Index
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.cluster.names import CHAINED

_OURS, _CHECKED = "distspmm", "distspmm-checked"
#: The annotations of a dense array's layer, even if it is made from one of ours.
NOT_OURS = {_OURS: False}
#: The attribute in which a result of `csgraph` keeps the state that ``previous=`` needs.
ANSWER = "distspmm_answer"
#: Hooks that `ours` calls with each array that it marks.
ON_OURS: list[Callable[[da.Array], None]] = []


class Ancestor(NamedTuple):
    """A matrix that another was prepared or updated from."""

    name: str
    #: The rows and columns, shape (2, n), where the next version may differ; None if
    #: unknown.
    places: np.ndarray | None


class History(NamedTuple):
    """The record that `update` needs of a prepared array. Scaled copies don't share it."""

    name: str
    #: For each block, whether its entries are sorted and distinct.
    tidy: tuple[bool, ...]
    #: Each block's nonzeros when the rows were last cut.
    cut_for: tuple[int, ...]
    #: The block heights that `prepare` chose, on which later cuts are modelled.
    model: tuple[int, ...]
    #: The latest first.
    ancestors: tuple[Ancestor, ...] = ()


@dataclass(frozen=True, eq=False)
class Matrix:
    """The statistics of a matrix in valid CSR blocks. They depend only on its pattern."""

    footprints: Mapping[Index, Footprint]
    #: For each worker's share of the blocks, the future of the rows of B that it uses.
    needs: Mapping[tuple[Index, ...], Any] = field(default_factory=dict)
    history: History | None = None
    #: The array's name, if its blocks may hold duplicate entries. Arrays derived from it
    #: sum the duplicates, so for them the footprints' counts are only upper bounds.
    counts_only: str | None = None


class MatrixLayer(MaterializedLayer):
    """The chunks of `from_scipy`, `prepare` or a store."""

    def __init__(self, mapping: Mapping[Any, Any], matrix: Matrix) -> None:
        super().__init__(mapping)
        self.matrix = matrix

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the client plans, so the statistics aren't pickled with every graph. The
        # grids are, since a copy without them would regrid wrongly.
        arguments = (self.mapping, self.annotations, self.collection_annotations)
        grids = getattr(self, "grids", None)
        return MaterializedLayer, arguments, {"grids": grids} if grids else None


def _of_one_pattern(graph: HighLevelGraph, name: str | None) -> Iterator[str]:
    while name:
        yield name
        layer = graph.layers.get(name)
        name = getattr(layer, "pattern_of", None) or dask_layers.rescaled_from(layer)


def pattern_source(graph: HighLevelGraph, name: str) -> str:
    """The name of the graph's earliest array with this array's sparsity pattern."""
    return [name, *_of_one_pattern(graph, name)][-1]


def matrix_of(graph: HighLevelGraph, name: str) -> Matrix | None:
    layer = graph.layers.get(pattern_source(graph, name))
    return layer.matrix if isinstance(layer, MatrixLayer) else None


def grids_reader(array: da.Array) -> Callable[[], Any] | None:
    """For regridding weights, the function that reads their two grids; otherwise None."""
    graph = dask_private.graph_of(array)
    layers = map(graph.layers.get, _of_one_pattern(graph, array.name))
    return next(filter(None, (getattr(layer, "grids", None) for layer in layers)), None)


def with_grids_of(source: Any, array: da.Array) -> da.Array:
    """Give ``array`` the grids of ``source``, a matrix of weights over the same cells."""
    grids = grids_reader(source) if isinstance(source, da.Array) else None
    if grids and array.name in array.dask.layers:
        array.dask.layers[array.name].grids = grids
    return array


def ours(array: da.Array, is_so: bool = True, is_checked: bool = True) -> da.Array:
    """Mark a sparse array as ours, so that NumPy's meanings hold for it.

    Pass ``is_checked=False`` if a user's function makes the chunks, which then may not
    have the declared type and shape.
    """
    _notes(array).update({_OURS: is_so, _CHECKED: is_checked})
    for hook in ON_OURS if is_so else ():
        hook(array)
    return array


def is_ours(x: Any) -> bool:
    if not isinstance(x, da.Array) or x.name.startswith(CHAINED):
        return False  # without making a chain's graph
    return bool(_notes(x).get(_OURS))


def is_checked(array: da.Array) -> bool:
    return bool(_notes(array).get(_CHECKED))


def _notes(array: da.Array) -> Any:
    layer = dask_private.graph_of(array).layers.get(array.name)
    return getattr(layer, "collection_annotations", None) or {}


def chunks_newly_read(array: da.Array) -> Any:
    """The chunks of the array of ours from which ``array`` is directly made.

    None if there is no such array, or if `ours` has already marked ``array``.
    """
    graph = dask_private.graph_of(array)
    if _OURS in _notes(array):
        return None
    names, seen = list(graph.dependencies.get(array.name, ())), set()
    while names:
        layer = graph.layers.get(name := names.pop())
        notes = getattr(layer, "collection_annotations", None)
        if notes and notes.get(_OURS):
            return notes["chunks"]
        # Look through the inner layers of one of Dask's functions, but not `delayed`.
        is_delayed = isinstance(layer, MaterializedLayer) and name in layer
        if not (notes or is_delayed or name in seen):
            seen.add(name)
            names += graph.dependencies.get(name, ())
    return None


def on_persist(
    array: da.Array, chunks: Mapping[Any, Any], rebuild: Callable[[Any], da.Array]
) -> da.Array:
    """Rebuild ``array`` on its persisted ``chunks``, keeping its statistics and marks."""
    matrix = matrix_of(dask_private.graph_of(array), array.name)
    if matrix and isinstance(chunks, dict) and (array.name, 0, 0) in chunks:
        layer = MatrixLayer(chunks, matrix)
        chunks = HighLevelGraph({array.name: layer}, {array.name: set()})
    result = with_grids_of(array, rebuild(chunks))
    if ANSWER in vars(array):
        vars(result)[ANSWER] = vars(array)[ANSWER]
    return ours(result, True, is_checked(array)) if is_ours(array) else result
