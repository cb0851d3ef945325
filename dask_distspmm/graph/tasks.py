"""The functions that a product's tasks call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.graph.resources import current_team, spare_bytes
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_chunk, computing_dtype, is_sparse
from dask_distspmm.kernels.rows import Layout, Rows, RowSet, Span

#: How the name of a product's result begins, without and with partial results to add.
RESULT_NAMES = ("spmm-multiply", "spmm-sum")


@dataclass(frozen=True)
class Output:
    """What a job returns."""

    dtype: np.dtype[Any]
    #: Where A's rows go among the result's axes; None if A is a vector.
    axis: int | None
    on_device: bool = False
    #: False for a partial result, which stays as the kernels left it.
    final: bool = True

    def shaped(self, sums: np.ndarray) -> np.ndarray:
        if self.final:
            sums = sums.astype(self.dtype, copy=False)
        backend(self.on_device).synchronize()
        if not self.final:
            return sums
        return sums[0, ...] if self.axis is None else np.moveaxis(sums, 0, self.axis)


class Accumulator:
    """Sums that the next task goes on adding to, in place.

    Dask may spill or copy a task's input at any time, and may run a task twice. So the
    sums are handed over once only, and as a copy if they were ever serialized, since a
    transfer may still be reading them.
    """

    def __init__(self, state: tuple[np.ndarray, int] | None) -> None:
        self._state = state
        self._serialized = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            self._serialized = True
            return Accumulator, (self._state,)

    def __sizeof__(self) -> int:
        state = self._state
        return state[0].nbytes if state else 0

    def take(self) -> tuple[np.ndarray, int] | None:
        """The sums and the number of nonzeros in them; None if already taken."""
        with self._lock:
            state, self._state = self._state, None
            if state and (
                self._serialized or not getattr(state[0].flags, "writeable", True)
            ):
                return state[0].copy(), state[1]
            return state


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
    block = backend(on_device).to_block(chunk, transposed)
    backend(on_device).synchronize()
    return block


def convert(tile: Any, rows: float, layout: Layout) -> np.ndarray:
    tile = layout.converted(layout.view(tile, rows))
    backend(layout.on_device).synchronize()
    return tile


def gather(
    tiles: Sequence[Any], spans: Sequence[Span] | None, total: int, layout: Layout
) -> Rows:
    return (
        Rows.stacked(tiles, layout)
        if spans is None
        else Rows(tiles, spans, total, layout)
    )


def needs(
    blocks: Sequence[Block], offsets: Sequence[int], total: int, on_device: bool
) -> RowSet:
    return backend(on_device).rows_needed_by(
        list(zip(blocks, offsets, strict=True)), total
    )


def pack(tiles: Rows, wanted: RowSet) -> np.ndarray:
    kernels = backend(tiles.layout.on_device)
    message = kernels.pack(tiles, wanted, spare_bytes())
    kernels.synchronize()
    return message


def receive(wanted: RowSet, *messages: np.ndarray) -> None:
    """Make the worker fetch messages now, rather than when its local sums are done."""


def start(
    blocks: Sequence[Block],
    offsets: Sequence[int],
    local: Rows,
    output: Output,
    *after: Any,
) -> Accumulator:
    """Multiply by the local rows. Waiting for ``after`` lets packing go first."""
    return Accumulator(_accumulate(None, blocks, offsets, local, output))


def multiply(
    blocks: Sequence[Block],
    offsets: Sequence[int] | None,
    sources: Sequence[Rows],
    output: Output,
    started: Accumulator | None = None,
    *after: Any,
) -> np.ndarray:
    """Multiply by each source in turn, but for the first if that was ``started``.

    ``offsets`` is None for one block that has to match the rows as they turn out.
    """
    if offsets is None:
        offsets = [0]
        if blocks[0].shape[1] != sources[0].total:
            raise ValueError(
                f"a chunk of the sparse operand has {blocks[0].shape[1]} columns "
                f"but the dense chunks that meet it have {sources[0].total} rows"
            )
    state = started.take() if started else None
    for rows in sources[1 if state else 0 :]:
        state = _accumulate(state, blocks, offsets, rows, output)
    assert state is not None
    sums, used = state
    if sums.size and used != sum(block.nnz for block in blocks):
        raise ValueError(
            "a chunk of the sparse operand has changed since its columns were noted: "
            "chunks must not be modified in place, nor come out differently when "
            "computed again"
        )
    return output.shaped(sums)


def add(partials: Sequence[np.ndarray], output: Output) -> np.ndarray:
    if len(shapes := {partial.shape for partial in partials}) > 1:
        raise ValueError(
            f"chunks don't line up: partial results have shapes {sorted(shapes)}"
        )
    total, *others = partials
    with np.errstate(invalid="ignore", over="ignore"):
        for n, partial in enumerate(others):
            total = np.add(total, partial, out=total if n else None)
    return output.shaped(total)


def _accumulate(
    state: tuple[np.ndarray, int] | None,
    blocks: Sequence[Block],
    offsets: Sequence[int],
    rows: Rows,
    output: Output,
) -> tuple[np.ndarray, int]:
    shape, kernels = (blocks[0].shape[0], *rows.panel), backend(output.on_device)
    sums, used = state or (
        kernels.empty(shape, computing_dtype(output.dtype), spare_bytes()),
        0,
    )
    team = current_team()
    for n, (block, offset) in enumerate(zip(blocks, offsets, strict=True)):
        used += kernels.multiply(
            block, offset, rows, sums, accumulate=bool(state or n), team=team
        )
    return sums, used
