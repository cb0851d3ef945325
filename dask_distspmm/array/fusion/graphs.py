"""The graph of an array that is a step of a chain, and the way back to Dask's tasks.

Such a graph is built only when something looks at it, so that recording a step takes the
same time however long the chain is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import TaskRef
from dask.typing import Key
from dask.utils import ensure_dict, typename

from dask_distspmm.array.fusion.steps import Step, in_order
from dask_distspmm.comm.calls import itself
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.configuration import overridden
from dask_distspmm.runtime.layer import ProductLayer
from dask_distspmm.runtime.matrix import NOT_OURS

#: The longest list of inputs that is cached on every step. Longer lists would make a
#: chain's memory grow with the square of its length.
_FEW_INPUTS = 32


class ChainGraph(HighLevelGraph):
    """A step's graph, whose layers are filled in on first use.

    They are the layers of the chain's inputs with a `ChainLayer` on top, or Dask's own
    layers if Dask has built the step.
    """

    def __init__(self, step: Step) -> None:
        self.step = step

    def __getattr__(self, name: str) -> Any:
        if name not in ("layers", "dependencies", "key_dependencies"):
            raise AttributeError(name)
        graph = self.step.graph
        vars(self).update(
            vars(_placeholder_graph(self.step) if graph is None else graph)
        )
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return HighLevelGraph, (self.layers, self.dependencies)


def step_of(x: Any) -> Step | None:
    """The step that made array ``x``; None if there is none, or ``x`` was assigned to."""
    graph = x.dask if isinstance(x, da.Array) else None
    return (
        graph.step if type(graph) is ChainGraph and graph.step.name == x.name else None
    )


def _placeholder_graph(step: Step) -> HighLevelGraph:
    """The graphs of a step's inputs, with a `ChainLayer` for the step on top."""
    inputs = _inputs_of(step)
    graph = merged_graph(inputs.values())
    graph.layers[step.name] = ChainLayer(step)  # type: ignore[index]
    graph.dependencies[step.name] = set(inputs)  # type: ignore[index]
    return graph


def _inputs_of(last: Step) -> dict[str, Step]:
    """All inputs that a step depends on, by name, oldest first.

    They are cached on the steps, so that a later search can stop there. A list longer
    than `_FEW_INPUTS` is cached only on the ``last`` step.
    """
    ends: dict[Step, dict[str, Step]] = {}

    def is_searched(step: Step) -> bool:
        if step.inputs is not None:
            ends[step] = step.inputs
        return step in ends

    steps, found = in_order([last], is_searched), dict[str, Step]()
    for step, inputs in ends.items():
        found |= inputs
        step.inputs = inputs if len(inputs) <= _FEW_INPUTS else None
    for step in steps:
        found |= {x.name: x for x in step.args if type(x) is Step and not x.operation}
        step.inputs = _inputs_from_arguments(step)
    last.inputs = found
    return found


def _inputs_from_arguments(step: Step) -> dict[str, Step] | None:
    """A step's inputs, from its arguments' cached lists; None if they are too many.

    Most steps add no input, and so share one argument's list.
    """
    found: dict[str, Step] = {}
    for x in step.args:
        if type(x) is Step:
            if (own := x.inputs if x.operation else {x.name: x}) is None:
                return None
            if not own.keys() <= found.keys():
                found = own if found.keys() <= own.keys() else found | own
    return found if len(found) <= _FEW_INPUTS else None


def merged_graph(inputs: Collection[Step]) -> HighLevelGraph:
    """A new graph with the layers of all these inputs.

    The latest are added first, since their graphs often contain the earlier ones.
    """
    graph = HighLevelGraph({}, {})
    for step in reversed([*inputs]):
        if step.name not in graph.layers:
            add_layers(graph, step.array())
    return graph


def add_layers(graph: Any, array: da.Array) -> None:
    """Add to ``graph`` the layers of ``array`` that it lacks."""
    graph.layers = array.dask.layers | graph.layers
    graph.dependencies = array.dask.dependencies | graph.dependencies


class ChainLayer(Layer):
    """A placeholder for all steps from a chain's inputs to one array.

    `submit` replaces it. If any other code asks for its tasks, it builds the unfused
    ones.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.annotations = step, None
        self.collection_annotations = annotations_of(step)
        self.built: Layer | None = None

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set[Key]:
        return {(self.step.name, *index) for index in chunk_indices(self.step)}

    @property
    def tasks(self) -> Layer:
        """The unfused tasks, which are built on first use.

        This isn't a `cached_property`, which in Python 3.11 holds one lock for all
        layers.
        """
        if self.built is None:
            self.built = self._unfused()
        return self.built

    def _unfused(self) -> Layer:
        step, inputs = self.step, merged_graph(_inputs_of(self.step).values())
        steps = in_order([step], lambda step: step.graph is not None)
        array = unfused(steps, {}, [step.name])[step.name]
        layers = {k: v for k, v in array.dask.layers.items() if k not in inputs.layers}
        tasks = ensure_dict(HighLevelGraph(layers, {})) | alias_tasks(array, step.name)
        built = ProductLayer(tasks, None, self.collection_annotations)
        built.annotations = None
        return built

    def __getitem__(self, key: Key) -> Any:
        return self.tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProductLayer, (dict(self.tasks), None, self.collection_annotations)

    def clone(
        self, keys: set[Key], seed: Hashable, bind_to: Key | None = None
    ) -> tuple[Layer, bool]:
        return self.tasks.clone(keys | set(self.tasks), seed, bind_to)


def annotations_of(step: Step) -> dict[str, Any]:
    """The collection annotations of a step's layer. They mark it as dense, and not ours."""
    outline = step.outline
    return {
        "shape": outline.shape,
        "dtype": outline.meta.dtype,
        "chunksize": tuple(map(max, outline.chunks)),
        "chunks": outline.chunks,
        "type": typename(da.Array),
        "chunk_type": typename(type(outline.meta)),
        **NOT_OURS,
    }


def chunk_indices(step: Step) -> Iterator[tuple[int, ...]]:
    return np.ndindex(*map(len, step.outline.chunks))


def unfused(
    steps: Sequence[Step], made: Mapping[str, da.Array], wanted: Collection[str]
) -> dict[str, da.Array]:
    """Build Dask's usual tasks for ``steps``. Returns the ``wanted`` arrays by name.

    ``made`` has the arrays of earlier steps.
    """
    last = {x.name: step for step in steps for x in step.args if type(x) is Step}
    arrays: dict[str, da.Array] = {}

    def array_of(step: Step) -> da.Array:
        found = arrays.get(step.name, made.get(step.name))
        return step.array() if found is None else found

    with as_written(steps[-1]):
        for step in steps:
            assert step.operation
            args = (array_of(x) if type(x) is Step else x for x in step.args)
            is_built = step.graph is not None
            arrays[step.name] = (
                step.array() if is_built else step.operation.unfused(*args)
            )
            # Drop arrays after their last use: each graph is as long as the chain so far.
            for x in step.args:
                if type(x) is Step and last[x.name] is step and x.name not in wanted:
                    arrays.pop(x.name, None)
    return {name: arrays[name] for name in wanted}


def alias_tasks(array: da.Array, name: str) -> dict[Key, Any]:
    """Tasks that give an array's chunks under another name."""
    tasks: dict[Key, Any] = {}
    for index in np.ndindex(array.numblocks):
        key = (name, *index)
        tasks[key] = pinned_task(key, None, itself, TaskRef((array.name, *index)))
    return tasks


def as_written(step: Step) -> contextlib.AbstractContextManager[None]:
    """A context that restores the ``distspmm`` configuration of when a step was written."""
    assert step.setting
    return overridden(step.setting.config)
