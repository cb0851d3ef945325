"""`Step`: how an array of a chain was made. Steps and their arguments form a graph."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd.chain import Action


class Place(enum.IntEnum):
    """How an array is distributed over the ranks."""

    #: Each rank has some rows.
    TILES = 0
    #: Each rank has the whole array.
    WHOLE = 1
    #: For arguments only: each rank has all of it, and uses the columns that its tiles
    #: have.
    COLUMNS = 2
    #: For inputs only: it is distributed in whichever way its steps need.
    ANY = 3


@dataclass(frozen=True, eq=False)
class Outline:
    """An array without its values. `outline_of` usually makes equal ones one object."""

    chunks: tuple[tuple[int, ...], ...]
    shape: tuple[int, ...]
    meta: Any
    on_device: bool
    place: Place

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @functools.cached_property
    def nbytes(self) -> int:
        return int(self.size * self.meta.dtype.itemsize)


@functools.lru_cache(256)
def outline_of(
    chunks: Any, dtype: np.dtype[Any], on_device: bool, place: Place
) -> Outline:
    # Not the backend's own meta, which is a product's: a step may have any dtype.
    like = backend(on_device).meta(len(chunks), np.dtype("f4"))
    meta = namespace(like).empty(like.shape, dtype)
    return Outline(chunks, tuple(map(sum, chunks)), meta, on_device, place)


@dataclass(frozen=True, eq=False)
class Setting:
    """What all steps of a chain have in common."""

    options: Options
    #: The ``distspmm`` section of Dask's configuration when the steps were written.
    config: dict[str, Any]
    on_device: bool


@dataclass(frozen=True, eq=False)
class Operation:
    """A function applied to arguments of certain outlines. Many steps share one."""

    #: A hash that is the same in every process.
    token: str
    result: Outline
    #: What a rank does.
    action: Action
    #: The place in which a rank needs each argument; None for a constant or a matrix.
    places: Sequence[Place | None]
    #: Builds Dask's own tasks, from Dask arrays and constants.
    unfused: Callable[..., da.Array]
    is_product: bool = False
    #: Whether a column of the result depends on other columns.
    mixes_columns: bool = False


class Step:
    """One array of a chain: an input, or the result of an ``operation`` on ``args``.

    An input has a ``graph`` and no ``operation``, and a recorded step the reverse. Up to
    a chain's second product, steps have both: Dask builds them at once, so that a program
    with one product runs as it would without chains.
    """

    __slots__ = (
        *("name", "outline", "operation", "args", "setting", "graph"),
        *("age", "inputs", "products", "twin", "__weakref__"),
    )

    def __init__(
        self,
        name: str,
        outline: Outline,
        graph: HighLevelGraph | None,
        operation: Operation | None = None,
        args: Sequence[Any] = (),
        setting: Setting | None = None,
        age: int = 0,
    ) -> None:
        self.name, self.outline, self.graph = name, outline, graph
        self.operation, self.args, self.setting = operation, args, setting
        #: For a step that has a graph: the most steps between a product and this step.
        self.age = age
        #: A cache of the inputs that it depends on, by name: see `graphs._inputs_of`.
        self.inputs: dict[str, Step] | None = None
        #: For a matrix: its products' operations, by the dense outline and the setting.
        self.products: Any = None
        #: For an input: the latest equal graph, which is kept alive for `invariants`.
        self.twin: HighLevelGraph | None = None

    def array(self, graph: HighLevelGraph | None = None) -> da.Array:
        """The step as a Dask array, with its own graph or the given one."""
        outline, graph = self.outline, self.graph if graph is None else graph
        return dask_private.array_of(graph, self.name, outline.chunks, outline.meta)


def in_order(
    results: Iterable[Step], given: Callable[[Step], bool], done: Container[str] = ()
) -> list[Step]:
    """The steps that lead to some results, each once, and after its arguments.

    Inputs are left out, and so are steps that are ``given`` or ``done``.
    """
    found: dict[str, Step] = {}
    entered, stack = set(), [*results][::-1]
    while stack:
        step = stack[-1]
        if step.name in entered:
            found.setdefault(step.name, stack.pop())
        elif step.name in done or given(step):
            stack.pop()
        else:
            entered.add(step.name)
            stack += [x for x in step.args[::-1] if type(x) is Step and x.operation]
    return [*found.values()]
