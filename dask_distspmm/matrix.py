"""`Matrix`: what is known of A without reading it, and how a graph carries that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_distspmm import _dask
from dask_distspmm.plan.problem import Index
from dask_distspmm.plan.statistics import Footprint


@dataclass(frozen=True, eq=False)
class Matrix:
    """Of blocks that are valid CSR. It holds for any values in the same pattern."""

    footprints: Mapping[Index, Footprint]
    #: For each worker's share of the blocks, the future of the rows of B that it uses.
    needs: Mapping[tuple[Index, ...], Any] = field(default_factory=dict)


class MatrixLayer(MaterializedLayer):
    """The chunks of `from_scipy`, `prepare` or a store."""

    def __init__(self, mapping: Mapping[Any, Any], matrix: Matrix) -> None:
        super().__init__(mapping)
        self.matrix = matrix

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the client plans: don't send the statistics with every graph.
        return MaterializedLayer, (
            self.mapping,
            self.annotations,
            self.collection_annotations,
        )


def pattern_source(graph: HighLevelGraph, name: str) -> str:
    """The array of which this one is a cast or a multiple, or else this one."""
    while source := _dask.rescaled_from(graph.layers.get(name)):
        name = source
    return name


def matrix_of(graph: HighLevelGraph, name: str) -> Matrix | None:
    layer = graph.layers.get(pattern_source(graph, name))
    return layer.matrix if isinstance(layer, MatrixLayer) else None


def on_persist(array: Any, chunks: Mapping[Any, Any]) -> Any:
    """The graph that ``array.persist()`` is to have, given its ``chunks``."""
    if isinstance(chunks, dict) and (matrix := matrix_of(array.dask, array.name)):
        layer = MatrixLayer(chunks, matrix)
        return HighLevelGraph({array.name: layer}, {array.name: set()})
    return chunks
