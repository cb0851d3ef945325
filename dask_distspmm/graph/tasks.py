"""The functions that a product's tasks call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.graph.accumulator import Accumulator
from dask_distspmm.graph.resources import current_team, spare_bytes
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_chunk, computing_dtype, is_sparse
from dask_distspmm.kernels.partials import Partial, Piece, add_to, compact, merged
from dask_distspmm.kernels.rows import Layout, Rows, RowSet, Span

#: A job's strip and first block along it.
JobId = tuple[int, int]


@dataclass(frozen=True)
class Output:
    """What a job returns."""

    dtype: np.dtype[Any]
    #: Where A's rows go among the result's axes; None if A is a vector.
    axis: int | None
    on_device: bool = False
    #: False for a `Partial`, which has only the rows with nonzeros.
    final: bool = True

    def shaped(self, sums: Partial) -> Any:
        if not self.final:
            backend(self.on_device).synchronize()
            return sums
        values = sums.values.astype(self.dtype, copy=False)
        backend(self.on_device).synchronize()
        return (
            values[0, ...] if self.axis is None else np.moveaxis(values, 0, self.axis)
        )

    def merged(self, partials: Sequence[Partial]) -> Partial:
        dtype = computing_dtype(self.dtype)
        return merged(partials, dtype, self.on_device, spare_bytes(), self.final)


def cut(whole: Block, rows: slice, columns: slice) -> Any:
    return (
        whole.rows(rows.start, rows.stop)
        .columns(columns.start, columns.stop)
        .to_scipy()
    )


def check(
    chunk: Any,
    shape: tuple[float, ...],
    dtype: np.dtype[Any],
    transposed: bool,
    on_device: bool,
) -> Block:
    if is_sparse(chunk) or isinstance(chunk, np.ndarray):
        check_chunk(chunk, shape, dtype, "sparse")
    return _ready(backend(on_device).to_block(chunk, transposed), on_device)


def convert(tile: Any, rows: float, layout: Layout) -> Any:
    view = layout.view(tile, rows)
    return _ready(layout.converted(view, spare_bytes()), layout.on_device)


def gather(
    tiles: Sequence[Any],
    spans: Sequence[Span] | None,
    total: int,
    layout: Layout,
    columns: Span | None = None,
) -> Rows:
    """Whole tiles, or a range of their first other axis."""
    if spans is None:
        return Rows.stacked(tiles, layout)
    rows = Rows(tiles, spans, total, layout)
    if columns is None:
        return rows
    views = [view[:, slice(*columns)] for view in rows.views]
    return Rows(views, spans, total, narrowed(layout, columns))


def narrowed(layout: Layout, columns: Span | None) -> Layout:
    """The layout of a message or view that has only some of a panel's columns."""
    panel = layout.panel
    if columns is not None:
        panel = (columns[1] - columns[0], *panel[1:])
    return Layout(0, panel, layout.dtype, layout.on_device)


def needs(
    blocks: Sequence[Block], offsets: Sequence[int], total: int, on_device: bool
) -> RowSet:
    placed = list(zip(blocks, offsets, strict=True))
    return backend(on_device).rows_needed_by(placed, total)


def union(sets: Sequence[RowSet]) -> RowSet:
    return RowSet(np.bitwise_or.reduce([rows.words for rows in sets]))


def every_row(total: int) -> RowSet:
    return RowSet.spliced([((0, total), None)], total)


def pack(rows: Rows, spans: Sequence[Span], wanted: RowSet, narrow: bool) -> Any:
    kernels = backend(rows.layout.on_device)
    rows = rows if list(spans) == list(rows.spans) else rows.within(spans)
    message = kernels.pack(rows, wanted, spare_bytes())
    if narrow:
        message = kernels.narrow(message, spare_bytes())
    return _ready(message, rows.layout.on_device)


def forward(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The same arrays under another key, of which this worker has the only copy."""
    return tuple(arrays)


def widen(message: Any, on_device: bool) -> Any:
    return _ready(backend(on_device).widen(message, spare_bytes()), on_device)


def accumulate(
    blocks: Sequence[Block],
    offsets: Sequence[int],
    rows: Rows,
    output: Output,
    started: Accumulator | None,
    *after: Any,
) -> Accumulator:
    """Multiply by some of the rows, for a later task to go on."""
    sums = _accumulate(blocks, offsets, rows, output, started)
    return _ready(Accumulator(sums), output.on_device)


def multiply(
    blocks: Sequence[Block],
    offsets: Sequence[int] | None,
    rows: Rows,
    output: Output,
    started: Accumulator | None = None,
    job: JobId = (0, 0),
    returned: Sequence[Mapping[JobId, Partial]] = (),
    *after: Any,
) -> Any:
    """Multiply by the last rows, and add what other workers multiplied for this job.

    ``offsets`` is None for one block that has to match the rows as they turn out.
    """
    if offsets is None:
        offsets = [0]
        if blocks[0].shape[1] != rows.total:
            raise ValueError(
                f"a chunk of the sparse operand has {blocks[0].shape[1]} columns "
                f"but the dense chunks that meet it have {rows.total} rows"
            )
    sums = _accumulate(blocks, offsets, rows, output, started)
    used = sums.used
    for partial in (message[job] for message in returned if job in message):
        if sums.rows is not None:
            partial = partial._replace(rows=sums.rows.searchsorted(partial.numbers()))
        add_to(sums.values, partial, output.on_device)
        used = used + partial.used
    if sums.values.size and int(used) != sum(block.nnz for block in blocks):
        raise ValueError(
            "a chunk of the sparse operand has changed since its columns were noted: "
            "chunks must not be modified in place, nor come out differently when "
            "computed again"
        )
    return output.shaped(sums._replace(used=0))


def multiply_for_others(
    pieces: Mapping[int, Mapping[JobId, Piece]],
    collector: int,
    rows: Rows,
    output: Output,
    narrow: bool,
    *after: Any,
) -> dict[JobId, Partial]:
    """The partial rows that go to one collector, from the owner's own tiles."""
    message = {}
    for job, piece in pieces.get(collector, {}).items():
        sums = _accumulate([piece.block], [0], rows, output, None)
        partial = Partial(piece.height, piece.rows, sums.values, int(sums.used))
        message[job] = for_the_wire(partial, output) if narrow else partial
    return _ready(message, output.on_device)


def collect(
    messages: Sequence[Mapping[JobId, Partial]],
    jobs: Sequence[JobId],
    output: Output,
    narrow: bool,
) -> dict[JobId, Partial]:
    """Add up a node's partial rows for the jobs of one worker elsewhere."""
    message = {}
    for job in jobs:
        if terms := [each[job] for each in messages if job in each]:
            total = terms[0] if len(terms) == 1 else output.merged(terms)
            message[job] = for_the_wire(total, output) if narrow else total
    return _ready(message, output.on_device)


def for_the_wire(partial: Partial, output: Output) -> Partial:
    halves = backend(output.on_device).narrow(partial.values, spare_bytes())
    return _ready(partial._replace(values=halves), output.on_device)


def add(partials: Sequence[Partial], output: Output, part: tuple[int, int]) -> Any:
    if part != (0, 1):
        return partials[0].part(*part)
    return output.shaped(output.merged(partials))


def join(panels: Sequence[Any], output: Output) -> Any:
    """Results for ranges of columns, side by side."""
    height, _, *others = panels[0].shape
    shape = (height, sum(panel.shape[1] for panel in panels), *others)
    joined = backend(output.on_device).empty(shape, output.dtype, spare_bytes())
    end = 0
    for panel in panels:
        start, end = end, end + panel.shape[1]
        joined[:, start:end] = panel
    return output.shaped(Partial(height, None, joined))


def _ready(result: Any, on_device: bool) -> Any:
    backend(on_device).synchronize()
    return result


def _accumulate(
    blocks: Sequence[Block],
    offsets: Sequence[int],
    rows: Rows,
    output: Output,
    started: Accumulator | None,
) -> Partial:
    kernels, height = backend(output.on_device), blocks[0].shape[0]
    if started:
        sums = started.take()
    else:
        if len(heights := {block.shape[0] for block in blocks}) > 1:
            raise ValueError(
                f"chunks don't line up: blocks side by side have {sorted(heights)} rows"
            )
        occupied = None if output.final else compact(kernels.occupied_rows(blocks))
        occupied = None if occupied is None or len(occupied) == height else occupied
        shape = (height if occupied is None else len(occupied), *rows.panel)
        values = kernels.empty(shape, computing_dtype(output.dtype), spare_bytes())
        sums = Partial(height, occupied, values)
    used, team = sums.used, current_team()
    for n, (block, offset) in enumerate(zip(blocks, offsets, strict=True)):
        block = block if sums.rows is None else block.only_rows(sums.rows)
        used = used + kernels.multiply(
            block, offset, rows, sums.values, accumulate=bool(started or n), team=team
        )
    return sums._replace(used=used)
