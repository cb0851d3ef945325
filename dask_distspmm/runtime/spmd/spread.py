"""Bring a Dask array's chunks to the ranks that work on their entries, and back.

The chunks may be of any size and lie on any rank. The parts go straight from rank to rank,
over the loop's own channels, so no task cuts or joins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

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


class _Part(NamedTuple):
    """What a chunk and a rank's tile have in common."""

    chunk: int
    owner: int
    rank: int
    shape: tuple[int, int]
    in_chunk: tuple[Any, slice]
    in_tile: tuple[slice, slice]


class Spreader:
    """Both of its directions are collectives."""

    def __init__(
        self, comm: Communicator, arrangement: Arrangement, order: np.ndarray | None
    ) -> None:
        """``order`` has the row at each position. Each rank's rows in it ascend."""
        self.comm, self.arrangement, self.order = comm, arrangement, order

    def rows(self, rank: int, length: int) -> range | np.ndarray:
        span = self.arrangement.rows(rank, length)
        if self.order is None or length != self.arrangement.renumbered:
            return span
        return self.order[span.start : span.stop]

    def to_tile(
        self, chunking: Chunking, chunks: Mapping[int, Any], dtype: Any, on_device: bool
    ) -> Any:
        """This rank's entries, given its ``chunks`` by number. It may be a view of one."""
        (length, width), rank = chunking.shape, self.comm.rank
        columns = self.arrangement.columns(rank, width)
        shape = (len(self.arrangement.rows(rank, length)), len(columns))
        chunks = {n: x if x.ndim == 2 else x[:, None] for n, x in chunks.items()}
        parts, tile = list(self._parts(chunking, False)), None
        sent, wanted = [], [part for part in parts if part.rank == rank]
        for part in parts:
            if part.owner != rank:
                continue
            piece = _indexed(chunks[part.chunk], part.in_chunk)
            if part.rank == rank and part.shape == shape:
                tile, wanted = piece, []
            else:
                sent.append((part.rank, piece))
        if tile is None:
            tile = backend(on_device).empty(shape, dtype, spare_bytes())
        self._move(sent, [(part.owner, tile, part.in_tile) for part in wanted])
        return tile if len(chunking.chunks) == 2 else tile[:, 0]

    def to_chunks(
        self, chunking: Chunking, tile: Any, on_device: bool
    ) -> dict[int, Any]:
        """This rank's chunks by number. They may be views of its ``tile``."""
        rank, is_vector = self.comm.rank, tile.ndim == 1
        tile = tile[:, None] if is_vector else tile
        shapes = [(len(rows), len(columns)) for rows, columns in chunking.boxes()]
        chunks, sent, wanted = {}, [], []
        for part in self._parts(chunking, True):
            if part.owner == part.rank == rank and part.shape == shapes[part.chunk]:
                piece = tile[part.in_tile]
                chunks[part.chunk] = namespace(piece).ascontiguousarray(piece)
                continue
            if part.rank == rank:
                sent.append((part.owner, tile[part.in_tile]))
            if part.owner == rank:
                wanted.append(part)
        for n, owner in enumerate(chunking.owners):
            if owner == rank and n not in chunks:
                chunks[n] = backend(on_device).empty(
                    shapes[n], tile.dtype, spare_bytes()
                )
        self._move(sent, [(x.rank, chunks[x.chunk], x.in_chunk) for x in wanted])
        return {n: x[:, 0] if is_vector else x for n, x in chunks.items()}

    def _parts(self, chunking: Chunking, are_results: bool) -> Iterator[_Part]:
        """Those that concern this rank, in an order on which all ranks agree."""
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
        self, sent: list[tuple[int, Any]], wanted: list[tuple[int, Any, Any]]
    ) -> None:
        """Send each rank its pieces. Each piece from a rank goes into an array's index."""
        comm, own = self.comm, [x for rank, x in sent if rank == self.comm.rank]
        comm.enter("is handing round the chunks of an array")
        comm.connect({x[0] for x in (*sent, *wanted)} - {comm.rank})
        for rank, piece in sent:
            if rank != comm.rank:
                comm.spread[rank] += piece.nbytes
                comm.send(rank, namespace(piece).ascontiguousarray(piece))
        comm.start()
        late = []
        for rank, array, (rows, columns) in wanted:
            if rank == comm.rank:
                late.append((array, rows, columns, own.pop(0)))
            elif isinstance(rows, slice) and array[rows, columns].flags.c_contiguous:
                comm.receive(rank, array[rows, columns])
            else:
                height = (
                    rows.stop - rows.start if isinstance(rows, slice) else len(rows)
                )
                shape = (height, columns.stop - columns.start)
                comm.receive(rank, piece := namespace(array).empty(shape, array.dtype))
                late.append((array, rows, columns, piece))
        comm.wait()
        for array, rows, columns, piece in late:
            array[_index_for(array, rows), columns] = piece
        if comm.window:  # whose halves take turns, with a barrier in each collective
            comm.meet()


class Renumberer:
    """Moves arrays between a rank's usual rows and its renumbered ones, by collectives."""

    def __init__(
        self,
        comm: Communicator,
        watch: Stopwatch,
        bounds: Bounds,
        arrangement: Arrangement,
        order: np.ndarray,
    ) -> None:
        """``bounds`` has each rank's first usual row, then the total."""
        self.spreader, self.watch = Spreader(comm, arrangement, order), watch
        self.rank, self.heights = comm.rank, tuple(np.diff(bounds).tolist())
        #: The number of this rank's usual rows, and the bytes of the order.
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


def _index_for(array: Any, rows: Any) -> Any:
    return rows if isinstance(rows, slice) else namespace(array).asarray(rows)


def _indexed(array: Any, index: tuple[Any, slice]) -> Any:
    return array[_index_for(array, index[0]), index[1]]
