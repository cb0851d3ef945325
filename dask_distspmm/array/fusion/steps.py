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
    """How the ranks have an array."""

    #: Each has some rows.
    TILES = 0
    #: Each has all of it.
    WHOLE = 1
    #: Of an argument only: it is whole, but goes with the columns of the rank's tiles.
    COLUMNS = 2
    #: Of an input only: it is brought to wherever it is needed.
    ANY = 3


@dataclass(frozen=True, eq=False)
class Outline:
    """An array without its values. Equal ones are usually one object: see `outline_of`."""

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
    #: All under ``distspmm`` in Dask's configuration, as it was when they were written.
    config: dict[str, Any]
    on_device: bool


@dataclass(frozen=True, eq=False)
class Operation:
    """A function, for arguments of certain outlines. A loop uses a few again and again."""

    #: The same in every process.
    token: str
    result: Outline
    #: What a rank does, and how it needs each argument: None for a constant or a matrix.
    action: Action
    places: Sequence[Place | None]
    #: Builds Dask's own tasks, from Dask arrays and constants.
    unfused: Callable[..., da.Array]
    is_product: bool = False
    #: Whether a column of the result depends on other columns.
    mixes_columns: bool = False


class Step:
    """An input has a ``graph`` and no ``operation``.

    Up to a chain's second product, steps have both: Dask builds them at once, so that a
    program with one product is as it would be without chains.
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
        #: If it is built at once: the most steps between a product and it.
        self.age = age
        #: By name, the inputs that it comes of, if they have just been looked for.
        self.inputs: dict[str, Step] | None = None
        #: Of a matrix: its products' operations, by the dense outline and the setting.
        self.products: Any = None
        #: Of an input: the latest graph that equals its own, for `invariants` to reuse.
        self.twin: HighLevelGraph | None = None

    def array(self, graph: HighLevelGraph | None = None) -> da.Array:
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
