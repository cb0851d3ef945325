"""The operations of a lazy product: check, pack, relay, multiply and add.

They are the same on a CPU and on a GPU. `engine` and `messages` arrange the calls.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.comm.pull import note
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_chunk, computing_dtype, is_sparse
from dask_distspmm.kernels.partials import (
    Partial,
    Piece,
    add_to,
    compact,
    conclude,
    entry_counts,
    merged,
)
from dask_distspmm.kernels.reductions import PLUS_TIMES, Semiring
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.kernels.rowsets import RowSet, Span, is_thin
from dask_distspmm.plan.halo import JobId
from dask_distspmm.runtime.lazy.sddmm import Sampled
from dask_distspmm.runtime.out_of_core.cache import Kept, is_on_disk, opened
from dask_distspmm.runtime.resources import current_team, spare_bytes

#: Partial rows for some of a worker's jobs.
Partials = dict[JobId, Partial]
#: The most of a cached tile's file that is mapped at once.
_MAPPED_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
    """The form of a job's result."""

    dtype: np.dtype[Any]
    #: Where A's rows go among the result's axes; None if A is a vector.
    axis: int | None
    on_device: bool = False
    #: True for a chunk of C. False for a `Partial`, which has only rows with nonzeros.
    final: bool = True
    semiring: Semiring = PLUS_TIMES
    #: Whether the kernel may cache a faster form of the blocks. That is safe for a
    #: prepared matrix's own blocks on the host, which never change.
    reuses: bool = False

    def shaped(self, sums: Partial) -> Any:
        if not self.final:
            return ready(sums, self.on_device)
        conclude(sums.values, sums.counts, self.semiring)
        values = ready(sums.values.astype(self.dtype, copy=False), self.on_device)
        return (
            values[0, ...] if self.axis is None else np.moveaxis(values, 0, self.axis)
        )

    def merged(self, partials: Sequence[Partial]) -> Partial:
        dtype, how = computing_dtype(self.dtype), (self.final, self.semiring.fold)
        return merged(partials, dtype, self.on_device, spare_bytes(), *how)


class Picks(NamedTuple):
    """The rows to pack from some arrays, numbered as if those were stacked."""

    #: A unique id, by which a worker recognizes picks that it has seen before.
    name: str
    lengths: tuple[int, ...]
    rows: RowSet


def ready(result: Any, on_device: bool) -> Any:
    """Wait for the GPU to finish ``result``, so that other threads may read it."""
    backend(on_device).synchronize()
    return result


def cut(whole: Block, rows: slice, columns: slice) -> Any:
    block = whole.rows(rows.start, rows.stop)
    return block.columns(columns.start, columns.stop).to_scipy()


def check(
    chunk: Any,
    shape: tuple[float, ...],
    dtype: np.dtype[Any],
    transposed: bool,
    on_device: bool,
    adds_duplicates: bool = False,
) -> Block:
    """Check a chunk of A against its declared shape and dtype, and make it a `Block`."""
    if is_sparse(chunk) or isinstance(chunk, np.ndarray):
        check_chunk(chunk, shape, dtype, "sparse")
    block = backend(on_device).to_block(chunk, transposed)
    return ready(algebra.canonical(block) if adds_duplicates else block, on_device)


def convert(tile: Any, rows: float, layout: TileFormat, copies: bool) -> Any:
    """Check a tile of B and view it by rows. With ``copies``, put it in row order."""
    view = layout.view(tile, rows)
    return ready(
        layout.converted(view, spare_bytes()) if copies else view, layout.on_device
    )


def gather(
    tiles: Sequence[Any], spans: Sequence[Span] | None, total: int, layout: TileFormat
) -> Rows:
    """Whole tiles as one `Rows`. ``spans`` is None if their sizes weren't known before."""
    if spans is None:
        return Rows.stacked(tiles, layout)
    return Rows(tiles, spans, total, layout)


def whole(
    tiles: Sequence[Any], lengths: Sequence[int], layout: TileFormat
) -> list[Any]:
    """A message of whole tiles, not copied. Every message is a list of arrays of rows."""
    return [layout.view(tile, n) for tile, n in zip(tiles, lengths, strict=True)]


def pack(
    tiles: Sequence[Any], picks: Picks, layout: TileFormat, narrow: bool
) -> list[Any]:
    """A message with the picked rows of some tiles, as bfloat16 if ``narrow``."""
    kernels = backend(layout.on_device)
    # The GPU's kernels cache row positions by the identity of the `RowSet`.
    if layout.on_device:
        picks = _first_seen(picks.name).setdefault("picks", picks)
    bounds = list(itertools.accumulate(picks.lengths, initial=0))
    spans = list(itertools.pairwise(bounds))
    if any(isinstance(tile, Kept) for tile in tiles):
        message = _from_the_cache(tiles, spans, picks.rows, layout)
    else:
        message = kernels.pack(
            Rows(tiles, spans, bounds[-1], layout), picks.rows, spare_bytes()
        )
    if narrow:
        message = kernels.narrow(message, spare_bytes())
    return ready([message], layout.on_device)


def _from_the_cache(
    tiles: Sequence[Kept], spans: Sequence[Span], wanted: RowSet, layout: TileFormat
) -> Any:
    """Pack rows from cached tiles.

    Mapped pages count as the worker's memory, so each file is mapped a part at a time.
    """
    cpu, shape = backend(False), (wanted.rank(spans[-1][1]), *map(int, layout.panel))
    message = cpu.empty(shape, layout.dtype, spare_bytes())
    for tile, (start, stop) in zip(tiles, spans, strict=True):
        rows = wanted.between(start, stop)
        part = message[wanted.rank(start) : wanted.rank(stop)]
        count = 1 + tile.nbytes // _MAPPED_BYTES if is_on_disk(tile) else 1
        cuts = rows.searchsorted(np.linspace(0, stop - start, count + 1)).tolist()
        for low, high in itertools.pairwise(dict.fromkeys(cuts)):
            values = opened(tile, mapped=True)
            if values.flags.c_contiguous and values.dtype == part.dtype:
                cpu.take_rows(values, rows[low:high], part[low:high])
            else:
                part[low:high] = values[rows[low:high]]
        note("bytes_from_cache", part.nbytes * is_on_disk(tile))
    return backend(True).to_device(message) if layout.on_device else message


@functools.lru_cache(1024)
def _first_seen(name: str) -> dict[str, Picks]:
    return {}


def relay(
    messages: Sequence[list[Any]], picks: Picks | None, layout: TileFormat
) -> Any:
    """Repack messages for a worker of this node. With no ``picks``, pass them all on."""
    arrays = list(itertools.chain(*messages))
    return arrays if picks is None else pack(arrays, picks, layout, False)


def widen(message: list[Any], on_device: bool) -> list[Any]:
    return ready([backend(on_device).widen(message[0], spare_bytes())], on_device)


def multiply(
    blocks: Sequence[Block],
    offsets: Sequence[int] | None,
    rows: Rows,
    output: Output,
    sums: Partial | None = None,
) -> Partial:
    """Multiply a job's blocks by the rows of B in ``rows``, adding to ``sums`` in place.

    ``offsets`` has each block's first column. It is None if chunk sizes were unknown:
    then there is one block, which must be as wide as ``rows`` is tall.
    """
    if offsets is None:
        offsets = [0]
        if blocks[0].shape[1] != rows.total:
            raise ValueError(
                f"a chunk of the sparse operand has {blocks[0].shape[1]} columns "
                f"but the dense chunks that meet it have {rows.total} rows"
            )
    begun, kernels = sums is not None, backend(output.on_device)
    if begun and not rows.spans:
        return sums  # type: ignore[return-value]
    sums = sums or _unfilled(blocks, rows, output)
    used, team, semiring = sums.used, current_team(), output.semiring
    for n, (block, offset) in enumerate(zip(blocks, offsets, strict=True)):
        block, met = block if sums.rows is None else block.only_rows(sums.rows), rows
        if is_thin(rows.total, block.nnz):
            (block, met), offset = _thinned(block, offset, rows), 0
        if isinstance(job := blocks[n], Sampled):
            used = used + kernels.sample(
                block, offset, met, job.left, sums.values, team
            )
            continue
        how: dict[str, Any] = {"reduce": semiring.fold, "combine": semiring.combine}
        if output.reuses and block is blocks[n]:
            how["room"] = spare_bytes()
        used = used + kernels.multiply(
            block, offset, met, sums.values, accumulate=begun or n > 0, team=team, **how
        )
    return sums._replace(used=used)


def _unfilled(blocks: Sequence[Block], rows: Rows, output: Output) -> Partial:
    """Allocate a job's result, for the kernel to fill."""
    kernels, height = backend(output.on_device), blocks[0].shape[0]
    if isinstance(blocks[0], Sampled):
        return Partial(height, None, blocks[0].values())
    if len(heights := {block.shape[0] for block in blocks}) > 1:
        raise ValueError(
            f"chunks don't line up: blocks side by side have {sorted(heights)} rows"
        )
    occupied = None if output.final else compact(kernels.occupied_rows(blocks))
    occupied = None if occupied is None or len(occupied) == height else occupied
    shape = (height if occupied is None else len(occupied), *rows.panel)
    values = kernels.empty(shape, computing_dtype(output.dtype), spare_bytes())
    return Partial(height, occupied, values)


def _thinned(block: Block, offset: int, rows: Rows) -> tuple[Block, Rows]:
    """Pack just the rows that a block uses, and renumber its columns to match.

    One extra column stands for all the rows that this step doesn't have.
    """
    host, wanted = block.to_host(), RowSet.used_by([(block, offset)], rows.total)
    columns, found = host.indices.astype("i8") + offset, rows.at_hand(wanted)
    places, count = found.searchsorted(columns), len(found)
    places[np.append(found, -1)[places] != columns] = count
    met = backend(rows.layout.on_device).pack(rows, wanted)
    return (
        Block.of(host.indptr, places, host.data, (block.shape[0], count + 1)),
        Rows([met], [(0, count)], count + 1, rows.layout.after_conversion()),
    )


def add_returned(
    sums: Partial, job: JobId, returned: Sequence[Partials], output: Output
) -> Partial:
    """Add to ``sums``, in place, the partial rows that other workers made for a job."""
    for partial in (message[job] for message in returned if job in message):
        if sums.rows is not None:
            partial = partial._replace(rows=sums.rows.searchsorted(partial.numbers()))
        add_to(sums.values, partial, output.on_device, output.semiring.fold)
        sums = sums._replace(used=sums.used + partial.used)
    return sums


def finish(sums: Partial, blocks: Sequence[Block], output: Output) -> Any:
    """Check that each nonzero was multiplied exactly once, and return the job's result."""
    if sums.values.size and int(sums.used) != sum(block.nnz for block in blocks):
        raise ValueError(
            "a chunk of the sparse operand has changed since its columns were noted: "
            "chunks must not be modified in place, nor come out differently when "
            "computed again"
        )
    if isinstance(blocks[0], Sampled):
        return blocks[0].chunk(sums.values)
    counts = entry_counts(blocks, sums.rows) if output.semiring.needs_counts else None
    return output.shaped(sums._replace(used=0, counts=counts))


def multiply_at_once(
    blocks: Sequence[Block], offsets: Sequence[int] | None, rows: Rows, output: Output
) -> Any:
    return finish(multiply(blocks, offsets, rows, output), blocks, output)


def multiply_for_other(
    pieces: Mapping[JobId, Piece],
    part: tuple[int, int],
    rows: Rows,
    output: Output,
    narrow: bool,
) -> Partials:
    """Multiply the nonzeros that the cover moved here, to return their partial rows."""
    message, every_row = {}, replace(output, axis=0, final=True)
    for job, whole_piece in pieces.items():
        if len((piece := whole_piece.part(*part)).rows):
            sums = multiply([piece.block], [0], rows, every_row)
            partial = Partial(piece.height, piece.rows, sums.values, int(sums.used))
            message[job] = for_the_wire(partial, output) if narrow else partial
    return ready(message, output.on_device)


def collect(messages: Sequence[Partials], output: Output, narrow: bool) -> Partials:
    """Add up a node's partial rows for a worker of another node."""
    message = {}
    for job in sorted(set().union(*messages)):
        terms = [each[job] for each in messages if job in each]
        total = terms[0] if len(terms) == 1 else output.merged(terms)
        message[job] = for_the_wire(total, output) if narrow else total
    return ready(message, output.on_device)


def for_the_wire(partial: Partial, output: Output) -> Partial:
    """Partial rows rounded to bfloat16."""
    halves = backend(output.on_device).narrow(partial.values, spare_bytes())
    return ready(partial._replace(values=halves), output.on_device)


def add(partials: Sequence[Partial], output: Output, part: tuple[int, int]) -> Any:
    """Sum partial results or, for a ``part`` other than the whole, slice the only one."""
    if part != (0, 1):
        return partials[0].part(*part)
    return output.shaped(output.merged(partials))
