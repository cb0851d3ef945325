"""Partial results: sums for some rows of C, made away from the worker that owns them.

They are added to each other on the way to the owner, who finishes each row with
`conclude`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.kernels.reductions import UFUNCS, Semiring, identity


class Partial(NamedTuple):
    """The partial sums of some rows of one block row of C."""

    #: The number of rows in the whole block row.
    height: int
    #: The ascending rows that ``values`` holds; None for all.
    rows: np.ndarray | None
    #: The sums, in the kernels' dtype or narrowed to bfloat16.
    values: Any
    #: How many nonzeros went into the sums.
    used: Any = 0
    #: If `Semiring.needs_counts`, how many entries each of these rows has.
    counts: np.ndarray | None = None

    def numbers(self) -> np.ndarray:
        """``rows``, with None spelled out."""
        return np.arange(self.height) if self.rows is None else self.rows

    def part(self, i: int, n: int) -> Partial:
        """The sums that lie in the i-th of n equal ranges of the block row."""
        rows = self.numbers()
        own = _part(rows, self.height, i, n)
        counts = None if self.counts is None else self.counts[own]
        return Partial(self.height, compact(rows[own]), self.values[own], 0, counts)


class Piece(NamedTuple):
    """Some of a job's nonzeros, stored without their empty rows.

    Row ``i`` of ``block`` is row ``rows[i]`` of the job's ``height`` rows. Its columns
    are row numbers of B.
    """

    height: int
    rows: np.ndarray
    block: Block

    @classmethod
    def of(cls, height: int, rows: np.ndarray, block: Block) -> Piece:
        """Drop the empty rows of a block on the host, which holds ``rows`` of the job."""
        occupied = np.flatnonzero(np.diff(block.indptr))
        return cls(height, compact(rows[occupied]), block.only_rows(occupied))

    def part(self, i: int, n: int) -> Piece:
        """The nonzeros that lie in the i-th of n equal ranges of the job's rows."""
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
    """Ascending row numbers as int32 if they fit, so that fewer bytes are sent."""
    return rows.astype(index_dtype(rows[-1] if len(rows) else 0), copy=False)


def add_to(out: Any, partial: Partial, on_device: bool, reduce: str) -> None:
    """Add a partial result to ``out``, the whole block row. bfloat16 is widened first."""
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
    """Add partial results in the order given, into new memory.

    The result has only the rows that some partial has, unless ``every_row``. See
    `memory.empty` for ``spare``.
    """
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
    """Count the entries in each row, or each of ``rows``, of blocks side by side.

    The counts are on the host.
    """
    counts = on_host(sum(x.indptr[1:] - x.indptr[:-1].astype("i8") for x in blocks))
    return np.asarray(counts if rows is None else counts[rows])


def conclude(values: Any, counts: np.ndarray | None, semiring: Semiring) -> None:
    """Finish rows in place, once all their terms are in.

    This folds in ``initial``, or divides a mean by its count, or sets the maximum or
    minimum of an empty row to 0.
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
