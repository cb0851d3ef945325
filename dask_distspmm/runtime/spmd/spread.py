"""Redistribute a Dask array's chunks to a loop's tiles, and tiles back to chunks.

The chunks may be of any size and lie on any rank. The parts go straight from rank to rank,
over the loop's own channels or through CUDA IPC, so no task cuts or joins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.comm import cuda_ipc
from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import backend, is_on_device, namespace
from dask_distspmm.plan.arrangement import (
    Arrangement,
    Bounds,
    Chunking,
    overlap,
    within,
)
from dask_distspmm.runtime.records import EXCHANGING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch


class _Entries(NamedTuple):
    """Some rows and columns of an array."""

    array: Any
    rows: slice | np.ndarray
    columns: slice
    shape: tuple[int, int]

    def view(self) -> Any:
        """The entries as a contiguous view, ready to send; None if there is none."""
        found = (
            self.array[self.rows, self.columns] if type(self.rows) is slice else None
        )
        return found if found is not None and found.flags.c_contiguous else None

    def empty(self) -> Any:
        kernels = backend(is_on_device(self.array))
        return kernels.empty(self.shape, self.array.dtype, spare_bytes())

    def packed(self) -> Any:
        """The entries as a contiguous array: their `view`, or else a copy."""
        if (found := self.view()) is None:
            self.copy_to(found := self.empty())
        return found

    def copy_to(self, out: Any) -> None:
        if type(self.rows) is slice:
            out[...] = self.array[self.rows, self.columns]
        else:
            source = namespace(out).ascontiguousarray(self.array[:, self.columns])
            backend(is_on_device(out)).take_rows(source, self.rows, out)

    def fill(self, values: Any) -> None:
        rows, array = self.rows, self.array[:, self.columns]
        if self.shape[1] == 1:  # NumPy is several times quicker on vectors
            array, values = array[:, 0], values[:, 0]
        array[rows if type(rows) is slice else namespace(array).asarray(rows)] = values


class _Part(NamedTuple):
    """The intersection of a chunk and a rank's tile."""

    chunk: int
    owner: int
    rank: int
    shape: tuple[int, int]
    in_chunk: tuple[Any, slice]
    in_tile: tuple[slice, slice]

    def of_chunk(self, chunks: Mapping[int, Any]) -> _Entries:
        return _Entries(chunks[self.chunk], *self.in_chunk, self.shape)

    def of_tile(self, tile: Any) -> _Entries:
        return _Entries(tile, *self.in_tile, self.shape)


class Spreader:
    """Converts between chunks and tiles. `to_tile` and `to_chunks` are collectives."""

    def __init__(
        self, comm: Communicator, arrangement: Arrangement, order: np.ndarray | None
    ) -> None:
        """``order`` has the original row at each position, ascending within each rank."""
        self.comm, self.arrangement, self.order = comm, arrangement, order

    def rows(self, rank: int, length: int) -> range | np.ndarray:
        span = self.arrangement.rows(rank, length)
        if self.order is None or length != self.arrangement.renumbered:
            return span
        return self.order[span.start : span.stop]

    def to_tile(
        self, chunking: Chunking, chunks: Mapping[int, Any], dtype: Any, on_device: bool
    ) -> Any:
        """This rank's tile, given its ``chunks`` by number. It may be a view of a chunk."""
        (length, width), rank = chunking.shape, self.comm.rank
        columns = self.arrangement.columns(rank, width)
        shape = (len(self.arrangement.rows(rank, length)), len(columns))
        chunks = {n: x if x.ndim == 2 else x[:, None] for n, x in chunks.items()}
        parts, tile = list(self._parts(chunking, False)), None
        for part in parts:
            if part.owner == part.rank and part.shape == shape:
                tile = part.of_chunk(chunks).packed()
                parts = [other for other in parts if other is not part]
        if tile is None:
            tile = backend(on_device).empty(shape, dtype, spare_bytes())
        self._move(
            [(x.rank, x.of_chunk(chunks)) for x in parts if x.owner == rank],
            [(x.owner, x.of_tile(tile)) for x in parts if x.rank == rank],
            on_device,
        )
        return tile if len(chunking.chunks) == 2 else tile[:, 0]

    def to_chunks(
        self, chunking: Chunking, tile: Any, on_device: bool
    ) -> dict[int, Any]:
        """This rank's chunks by number. They may be views of its ``tile``."""
        rank, is_vector = self.comm.rank, tile.ndim == 1
        tile = tile[:, None] if is_vector else tile
        shapes = [(len(rows), len(columns)) for rows, columns in chunking.boxes()]
        chunks, parts, empty = {}, [], backend(on_device).empty
        for part in self._parts(chunking, True):
            if part.owner == part.rank and part.shape == shapes[part.chunk]:
                chunks[part.chunk] = part.of_tile(tile).packed()
            else:
                parts.append(part)
        for n, owner in enumerate(chunking.owners):
            if owner == rank and n not in chunks:
                chunks[n] = empty(shapes[n], tile.dtype, spare_bytes())
        self._move(
            [(x.owner, x.of_tile(tile)) for x in parts if x.rank == rank],
            [(x.rank, x.of_chunk(chunks)) for x in parts if x.owner == rank],
            on_device,
        )
        return {n: x[:, 0] if is_vector else x for n, x in chunks.items()}

    def _parts(self, chunking: Chunking, are_results: bool) -> Iterator[_Part]:
        """The parts that this rank sends or receives, in an order that all ranks share."""
        (length, width), me = chunking.shape, self.comm.rank
        arrangement = self.arrangement
        boxes = zip(chunking.boxes(), chunking.owners, strict=True)
        for n, ((down, across), owner) in enumerate(boxes):
            for rank in range(self.comm.count) if owner == me else [me]:
                held = wanted = arrangement.columns(rank, width)
                if are_results:
                    wanted = arrangement.own_columns(rank, width)
                columns, rows = overlap(wanted, across), self.rows(rank, length)
                in_chunk: Any
                if isinstance(rows, range):
                    both = overlap(rows, down)
                    in_chunk, in_tile = within(both, down), within(both, rows)
                else:
                    in_tile = slice(
                        *rows.searchsorted([down.start, down.stop]).tolist()
                    )
                    in_chunk = rows[in_tile] - down.start
                if columns and (height := in_tile.stop - in_tile.start) > 0:
                    yield _Part(
                        *(n, owner, rank, (height, len(columns))),
                        (in_chunk, within(columns, across)),
                        (in_tile, within(columns, held)),
                    )

    def _move(
        self,
        sent: list[tuple[int, _Entries]],
        wanted: list[tuple[int, _Entries]],
        on_device: bool,
    ) -> None:
        """Send and receive entries, each listed with its peer's rank.

        Entries that stay on this rank are in both lists, in the same order.
        """
        comm, me = self.comm, self.comm.rank
        comm.enter("is handing round the chunks of an array")
        comm.connect({rank for rank, _ in (*sent, *wanted)} - {me})
        near = cuda_ipc.neighbours(comm) if on_device else ()
        size, messages, lent, borrowed = 0, [], [], []
        for rank, source in sent:
            if rank != me:
                comm.spread[rank] += (message := source.packed()).nbytes
                if rank in near:
                    lent.append((rank, message))
                else:
                    comm.send(rank, message)
                    comm.start()
                    size += message.nbytes
        for rank, target in wanted:
            if rank != me:
                if (message := target.view()) is None:
                    messages.append((target, message := target.empty()))
                if rank in near:
                    borrowed.append((rank, message))
                else:
                    comm.receive(rank, message)
                    size += message.nbytes
        if near:
            cuda_ipc.hand_over(comm, lent, borrowed)
        comm.start(size)
        own = ([x for rank, x in each if rank == me] for each in (sent, wanted))
        for source, target in zip(*own, strict=True):
            if (view := target.view()) is None:
                target.fill(source.packed())
            else:
                source.copy_to(view)
        comm.wait()
        for target, message in messages:
            target.fill(message)
        # A window needs a barrier in every collective, since its halves alternate.
        if comm.window:
            comm.meet()


class Renumberer:
    """Collectives that move arrays between the caller's row order and a renumbered one."""

    def __init__(
        self,
        comm: Communicator,
        watch: Stopwatch,
        bounds: Bounds,
        arrangement: Arrangement,
        order: np.ndarray,
    ) -> None:
        """``bounds`` has each rank's first row in the caller's order, then the total."""
        self.spreader, self.watch = Spreader(comm, arrangement, order), watch
        self.rank, self.heights = comm.rank, tuple(np.diff(bounds).tolist())
        #: This rank's number of rows in the caller's order, and the permutation's bytes.
        self.height, self.nbytes = self.heights[comm.rank], order.nbytes

    def inward(self, x: Any) -> Any:
        how = (self._chunking(x), {self.rank: x}, x.dtype, is_on_device(x))
        return self.watch.during(EXCHANGING, self.spreader.to_tile, *how)

    def outward(self, x: Any) -> Any:
        how = (self._chunking(x), x, is_on_device(x))
        return self.watch.during(EXCHANGING, self.spreader.to_chunks, *how)[self.rank]

    def _chunking(self, x: Any) -> Chunking:
        chunks = (self.heights, *((n,) for n in x.shape[1:]))
        return Chunking(chunks, tuple(range(len(self.heights))))
