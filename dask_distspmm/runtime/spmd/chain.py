"""Run a fused chain on one rank. All ranks run the same list of instructions.

Each value is either a *tile*, the rank's part of an array with many rows, or a *small*
array, of which every rank has an identical copy.
"""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import slices_from_chunks
from dask.typing import Key

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import (
    backend,
    is_on_device,
    mover,
    namespace,
    on_host,
)
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_chunk, is_sparse
from dask_distspmm.kernels.reductions import UFUNCS, Semiring
from dask_distspmm.plan.arrangement import Arrangement, Chunking, within
from dask_distspmm.runtime.local import LocalMatrix
from dask_distspmm.runtime.records import EXCHANGING, OTHER
from dask_distspmm.runtime.resources import current_team
from dask_distspmm.runtime.spmd import task, weighted
from dask_distspmm.runtime.spmd.share import Context, Share
from dask_distspmm.runtime.spmd.spread import Spreader
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch

#: `_down_columns` joins rows to about this many entries, to spread NumPy's cost per row.
_LONG_ROW = 2048
Shape = tuple[int, ...]
#: A rank's chunks of each input, or of each result, by their numbers in row-major order.
Chunks = Sequence[Mapping[int, Any]]


class Rank(NamedTuple):
    """What the actions of one rank work with."""

    contexts: Sequence[Context]
    spreader: Spreader
    inputs: Chunks
    results: dict[tuple[int, int], Any]

    @property
    def number(self) -> int:
        return self.spreader.comm.rank

    def exchanging(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.contexts[0].watch.during(EXCHANGING, function, *args)

    def table(self, part: Any) -> np.ndarray:
        """A collective: gather all ranks' parts of a reduction, on the host."""
        gather = self.spreader.comm.allgather
        return np.asarray(self.exchanging(gather, "reduces", np.asarray(on_host(part))))


class Action:
    #: The height of a `Ufunc`'s tiles. A series with equal heights is one sweep.
    height: int | None = None

    def bound(self, rank: Rank) -> Callable[..., Any]:
        """The function that carries out this action on a rank. It is made once per rank."""
        return functools.partial(self.run, rank)

    def run(self, rank: Rank, *args: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Multiply(Action):
    matrix: int
    transposed: bool
    semiring: Semiring

    def bound(self, rank: Rank) -> Callable[..., Any]:
        share = Share(rank.contexts[self.matrix], self.transposed)
        if self.semiring.is_plain:
            return share.__matmul__
        return functools.partial(weighted.product, share, semiring=self.semiring)


@dataclass(frozen=True, eq=False)
class Apply(Action):
    """A function that needs no other rank: of tiles, row by row, or of small arrays."""

    function: Callable[..., Any]
    dtype: np.dtype[Any]

    def run(self, rank: Rank, *args: Any) -> Any:
        result = self.function(*args)
        return result if result.dtype == self.dtype else result.astype(self.dtype)


@dataclass(frozen=True, eq=False)
class Ufunc(Action):
    """A NumPy ufunc with at least one tile among its arguments."""

    function: np.ufunc
    #: For each argument, whether it is a tile.
    are_tiles: Sequence[bool]
    #: The bytes in a row of the result, and its height over all ranks.
    row_bytes: int
    height: int = 0

    def bound(self, rank: Rank) -> Callable[..., Any]:
        return self.function


@dataclass(frozen=True, eq=False)
class Reduce(Action):
    """A reduction over an array's rows, and with ``over_columns`` over its columns too."""

    name: str
    #: The whole operand's length and width (1 for a vector). ``shape`` is the result's.
    length: int
    width: int
    over_columns: bool
    shape: Shape
    dtype: np.dtype[Any]

    def bound(self, rank: Rank) -> Callable[..., Any]:
        arrangement, how = rank.spreader.arrangement, self.name.replace("mean", "sum")
        #: The ranks that have entries, grouped by their own columns and their held
        #: columns.
        groups: dict[tuple[range, range], list[int]] = {}
        for r in range(len(arrangement.groups)):
            own = arrangement.own_columns(r, self.width)
            if own and arrangement.rows(r, self.length):
                groups.setdefault((own, arrangement.columns(r, self.width)), []).append(
                    r
                )
        everyone = [r for ranks in groups.values() for r in ranks]
        held = arrangement.columns(rank.number, self.width)
        mine = within(arrangement.own_columns(rank.number, self.width), held)
        options = {"dtype": self.dtype} if how == "sum" else {}
        combine = functools.partial(UFUNCS[how].reduce, dtype=self.dtype)
        count = self.length * (self.width if self.over_columns else 1)

        def reduce(x: Any) -> Any:
            x = x if x.ndim == 2 else x[:, None]
            if rank.number not in everyone:
                part = np.zeros(() if self.over_columns else len(held), self.dtype)
            elif self.over_columns:
                part = getattr(x[:, mine], how)(**options)
            else:
                part = _down_columns(x, how, options)
            table = rank.table(part)
            if self.over_columns:
                total = combine(table[everyone])
            else:
                parts = (combine(table[r][:, within(*c)]) for c, r in groups.items())
                total = np.concatenate(list(parts))
            if self.name == "mean":
                total = np.divide(total, np.float64(count)).astype(self.dtype)
            return _on_device_of(x, total.reshape(self.shape))

        return reduce


def _down_columns(x: Any, how: str, options: Mapping[str, Any]) -> Any:
    """Reduce along axis 0. Short rows are joined first, since NumPy pays for each row."""
    reduce, width = operator.methodcaller(how, axis=0, **options), x.shape[1]
    count = _LONG_ROW // max(width, 1)
    if width < 2 or count < 2 or len(x) < count or not x.flags.c_contiguous:
        return reduce(x)
    end = len(x) - len(x) % count
    joined = reduce(x[:end].reshape(-1, count * width)).reshape(count, width)
    return reduce(namespace(x).concatenate([joined, x[end:].astype(joined.dtype)]))


@dataclass(frozen=True, eq=False)
class Inner(Action):
    """``X.T @ Y``, of two tiles."""

    dtype: np.dtype[Any]

    def run(self, rank: Rank, x: Any, y: Any) -> Any:
        return _on_device_of(x, np.add.reduce(rank.table(x.T @ y), dtype=self.dtype))


def _on_device_of(tile: Any, small: Any) -> Any:
    return backend(True).to_device(np.asarray(small)) if is_on_device(tile) else small


@dataclass(frozen=True, eq=False)
class Take(Action):
    """Cut a small array to match this rank's tiles: its columns, and perhaps its rows."""

    rows_too: bool

    def run(self, rank: Rank, x: Any) -> Any:
        if self.rows_too:
            rows = np.asarray(rank.spreader.rows(rank.number, len(x)), "i8")
            x = x[namespace(x).asarray(rows)]
        if x.ndim == self.rows_too:
            return x
        columns = rank.spreader.arrangement.columns(rank.number, x.shape[-1])
        return x[..., columns.start : columns.stop]


@dataclass(frozen=True, eq=False)
class Read(Action):
    """Read an input as this rank's tile or, if its chunk has no owner, as a small array."""

    number: int
    chunking: Chunking
    dtype: np.dtype[Any]
    on_device: bool

    def run(self, rank: Rank) -> Any:
        chunking, given = self.chunking, rank.inputs[self.number]
        if not chunking.owners:
            return self._checked(given[0], tuple(map(sum, chunking.chunks)))
        shapes = [
            tuple(map(len, box))[: len(chunking.chunks)] for box in chunking.boxes()
        ]
        chunks = {n: self._checked(x, shapes[n]) for n, x in given.items()}
        how = (chunking, chunks, self.dtype, self.on_device)
        return rank.exchanging(rank.spreader.to_tile, *how)

    def _checked(self, chunk: Any, shape: Shape) -> Any:
        is_other = is_sparse(chunk) or np.ma.isMaskedArray(chunk)
        if is_other or is_on_device(chunk) > self.on_device:
            raise TypeError(
                f"an array in a chain of products has chunks of {type(chunk)}, though its "
                "meta is NumPy's: give it a meta of its chunks' type"
            )
        chunk = namespace(chunk).asanyarray(chunk)
        check_chunk(chunk, shape, self.dtype, "dense")
        return mover(self.on_device)(chunk, self.dtype)


@dataclass(frozen=True, eq=False)
class Write(Action):
    """Cut a value into the chunks of a result. Those of a small array go to rank 0."""

    number: int
    chunking: Chunking
    is_tile: bool

    def run(self, rank: Rank, x: Any) -> None:
        chunks: Mapping[int, Any] = {}
        if self.is_tile:
            how = (self.chunking, x, is_on_device(x))
            chunks = rank.exchanging(rank.spreader.to_chunks, *how)
        elif rank.number == 0:
            indices = slices_from_chunks(self.chunking.chunks)
            chunks = dict(enumerate(x[index] for index in indices))
        rank.results.update({(self.number, n): chunk for n, chunk in chunks.items()})


def on_worker(
    name: str, program: bytes, keys: Sequence[Key], *inputs: Any
) -> dict[tuple[int, int], Any]:
    """A rank's task. ``keys`` name its local matrices, and ``inputs`` go to `_run`."""
    with task.running(name, keys, inputs[0]) as attempt:
        results = _run(program, attempt.join(), attempt.watch, *inputs)
        attempt.finish(b"", None, None)
        return results


def alone(program: bytes, *inputs: Any) -> dict[tuple[int, int], Any]:
    """The only rank's task, under a local scheduler."""
    return _run(program, Communicator(), Stopwatch(), *inputs)


def _run(
    program: bytes,
    comm: Communicator,
    watch: Stopwatch,
    matrices: Sequence[LocalMatrix],
    blocks: Sequence[Sequence[Block]],
    order: np.ndarray | None,
    *inputs: Mapping[int, Any],
) -> dict[tuple[int, int], Any]:
    """Run the program. Returns the rank's chunks, by ``(result number, chunk number)``."""
    arrangement: Arrangement
    arrangement, loaded = pickle.loads(program)
    contexts = [
        Context(*each, comm, watch, current_team())
        for each in zip(matrices, blocks, strict=True)
    ]
    rank = Rank(contexts, Spreader(comm, arrangement, order), inputs, {})
    functions = functools.cache(operator.methodcaller("bound", rank))
    watch.switch(OTHER)
    loaded.run(functions, contexts[0].team)
    backend(matrices[0].on_device).synchronize()
    return rank.results


def result(results: Mapping[Any, Any], place: tuple[int, int], _: Any = None) -> Any:
    """Take one chunk from a rank's results. The last argument only adds dependencies."""
    return results[place]
