"""Partial results: some rows of C, which are added to others on the way to their owner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.kernels.reductions import UFUNCS, Semiring, identity


class Partial(NamedTuple):
    #: The block row's rows.
    height: int
    #: Those that ``values`` holds, ascending; None for all.
    rows: np.ndarray | None
    #: As the kernels left them, or narrowed to bfloat16.
    values: Any
    #: How many nonzeros went into them.
    used: Any = 0
    #: If `Semiring.needs_counts`, how many entries each of these rows has.
    counts: np.ndarray | None = None

    def numbers(self) -> np.ndarray:
        return np.arange(self.height) if self.rows is None else self.rows

    def part(self, i: int, n: int) -> Partial:
        """The i-th of n equal ranges of the block row's rows."""
        rows = self.numbers()
        own = _part(rows, self.height, i, n)
        counts = None if self.counts is None else self.counts[own]
        return Partial(self.height, compact(rows[own]), self.values[own], 0, counts)


class Piece(NamedTuple):
    """Some nonzeros of a job, without the rows that have none. Columns are B's rows."""

    height: int
    rows: np.ndarray
    block: Block

    @classmethod
    def of(cls, height: int, rows: np.ndarray, block: Block) -> Piece:
        """``block`` is on the host, and its rows are ``rows`` of the job."""
        occupied = np.flatnonzero(np.diff(block.indptr))
        return cls(height, compact(rows[occupied]), block.only_rows(occupied))

    def part(self, i: int, n: int) -> Piece:
        """The i-th of n equal ranges of the job's rows."""
        if n == 1:
            return self
        own = _part(self.rows, self.height, i, n)
        return Piece(self.height, self.rows[own], self.block.rows(own.start, own.stop))

    def select(self, entries: np.ndarray) -> Piece:
        """Only the nonzeros at some ascending positions."""
        block = self.block
        indptr = entries.searchsorted(block.indptr)
        chosen = (block.indices[entries], block.data[entries])
        return Piece.of(self.height, self.rows, Block.of(indptr, *chosen, block.shape))


def _part(rows: np.ndarray, height: int, i: int, n: int) -> slice:
    return slice(*rows.searchsorted([height * i // n, height * (i + 1) // n]).tolist())


def compact(rows: np.ndarray) -> np.ndarray:
    """Ascending row numbers, in as few bytes as they can travel in."""
    return rows.astype(index_dtype(rows[-1] if len(rows) else 0), copy=False)


def add_to(out: Any, partial: Partial, on_device: bool, reduce: str) -> None:
    """Add a partial result, or what was narrowed from it, to all of a block row's rows."""
    kernels, values = backend(on_device), partial.values
    if values.dtype != out.dtype:
        values = kernels.widen(values)
    if partial.rows is None:
        with np.errstate(invalid="ignore", over="ignore"):
            UFUNCS[reduce](out, values, out=out)
    else:
        kernels.add_rows(out, partial.rows, values, reduce)


def merged(
    partials: Sequence[Partial],
    dtype: np.dtype[Any],
    on_device: bool,
    spare: int,
    every_row: bool = False,
    reduce: str = "sum",
) -> Partial:
    """The sum, in the order given, in new memory."""
    shapes = {(partial.height, *partial.values.shape[1:]) for partial in partials}
    if len(shapes) > 1:
        raise ValueError(
            f"chunks don't line up: partial results have shapes {sorted(shapes)}"
        )
    height, *panel = shapes.pop()
    rows, places = None, [partial.rows for partial in partials]
    if not every_row and all(place is not None for place in places):
        seen = np.zeros(height, bool)
        for place in places:
            seen[place] = True
        if not seen.all():
            rows, ranks = compact(np.flatnonzero(seen)), seen.cumsum() - 1
            places = [ranks[place] for place in places]
    shape = (height if rows is None else len(rows), *panel)
    total = backend(on_device).empty(shape, dtype, spare)
    first = partials[0].values
    copied = first.shape == shape and first.dtype == dtype
    total[...] = first if copied else identity(reduce, dtype)
    for place, partial in list(zip(places, partials, strict=True))[copied:]:
        add_to(total, partial._replace(rows=place), on_device, reduce)
    counts = None
    if partials[0].counts is not None:
        counts = np.zeros(len(total), "i8")
        for place, partial in zip(places, partials, strict=True):
            counts[slice(None) if place is None else place] += partial.counts
    return Partial(height, rows, total, sum(x.used for x in partials), counts)


def entry_counts(blocks: Sequence[Block], rows: np.ndarray | None = None) -> np.ndarray:
    """In each row, or in some, of blocks side by side. On the host."""
    counts = on_host(sum(x.indptr[1:] - x.indptr[:-1].astype("i8") for x in blocks))
    return np.asarray(counts if rows is None else counts[rows])


def conclude(values: Any, counts: np.ndarray | None, semiring: Semiring) -> None:
    """In place, and only once all terms are in.

    ``initial`` joins them, or a mean is divided, or an empty row's extreme becomes 0.
    """
    if semiring.initial is not None:
        initial = values.dtype.type(semiring.initial)
        with np.errstate(invalid="ignore", over="ignore"):
            UFUNCS[semiring.fold](values, initial, out=values)
    elif semiring.needs_counts:
        assert counts is not None
        xp = namespace(values)
        if semiring.reduce == "mean":
            divisors = np.maximum(counts, 1).astype(values.real.dtype)
            with np.errstate(invalid="ignore"):
                values /= xp.asarray(divisors.reshape(-1, *[1] * (values.ndim - 1)))
        else:
            values[xp.asarray(np.flatnonzero(counts == 0))] = 0
