"""Reductions such as sum, variance and maximum, as per-block tallies that are merged.

A *line* is the set of entries that reduce to one number: a row, a column or the whole
matrix. A `Tally` may leave out lines in which its blocks store nothing, so its size is
bounded by their nonzeros. Such a line holds only zeros, so each of its fields is zero.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.reductions import fractional, identity

#: Lines are listed one by one if a range that covers them would be this many times as
#: long, and so mostly empty.
_SCATTERED = 4


class Tally(NamedTuple):
    """The partial state of a reduction, for some blocks."""

    #: The number of lines.
    length: int
    #: The number of entries tallied in each line, counting the absent ones.
    entries: int
    #: The lines that are listed: a slice, or an ascending array.
    lines: Any
    #: Arrays with one item for each listed line. Each `Statistic` defines its own. One
    #: that skips NaN adds a last field, which counts the NaNs.
    fields: tuple[Any, ...]


@dataclass(frozen=True)
class Statistic:
    """A reduction in three steps: `tally` each block, then `merged`, then `finished`."""

    #: The dtype of the result.
    dtype: np.dtype[Any]
    skips_nan: bool = False

    def tally(self, block: Block, axis: int | None) -> Tally:
        """Reduce one canonical block along ``axis``."""
        xp, (height, width) = namespace(block.data), block.shape
        if axis is None:
            indptr = xp.asarray([0, block.nnz], block.indptr.dtype)
            row = Block(indptr, block.indices, block.data, (1, height * width))
            return self.tally(row, 1)
        lines: Any = slice(0, height)
        if axis == 0:
            lines, block = _on_used_columns(block)
        missing: tuple[Any, ...] = ()
        if self.skips_nan:
            absent = xp.isnan(block.data)
            missing = (_sums(algebra.with_values(block, absent), axis),)
            block = algebra.selected(block, ~absent)
        entries = block.shape[axis]
        fields = self._fields(block, axis, _counts(entries, missing))
        return Tally((width, height)[axis], entries, lines, (*fields, *missing))

    def merged(self, tallies: Sequence[Tally], whole: bool = False) -> Tally:
        """Combine the tallies of blocks that share their lines.

        If ``whole``, the result lists every line.
        """
        tallies = [t for t in tallies if t.entries] or tallies[:1]
        length, xp = tallies[0].length, namespace(tallies[0].fields[0])
        lines, size, places = _union([t.lines for t in tallies], length, whole, xp)

        def widened(tally: Tally, at: Any) -> Tally:
            fields = tuple(_expanded(field, at, size) for field in tally.fields)
            return Tally(length, tally.entries, lines, fields)

        return functools.reduce(self._pair, map(widened, tallies, places))

    def _pair(self, a: Tally, b: Tally) -> Tally:
        missing = (a.fields[-1] + b.fields[-1],) if self.skips_nan else ()
        with np.errstate(invalid="ignore", over="ignore"):
            fields = (*self._merged(a, b), *missing)
        return Tally(a.length, a.entries + b.entries, a.lines, fields)

    def finished(self, tallies: Sequence[Tally]) -> Any:
        """Combine the last tallies, and return the result for every line."""
        tally = self.merged(tallies, whole=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self._value(tally.fields, self._counts(tally))
        return values.astype(self.dtype, order="C", copy=False)

    def _counts(self, tally: Tally) -> Any:
        return _counts(tally.entries, tally.fields[-1:] if self.skips_nan else ())

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _merged(self, a: Tally, b: Tally) -> tuple[Any, ...]:
        raise NotImplementedError

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        return fields[0]


class Sum(Statistic):
    """The one field is each line's sum."""

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        if not np.can_cast(block.data.dtype, self.dtype):
            block = algebra.cast(block, self.dtype)
        return (_sums(block, axis),)

    def _merged(self, a: Tally, b: Tally) -> tuple[Any, ...]:
        return (a.fields[0] + b.fields[0],)


class Mean(Sum):
    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        return (_sums(_floating(block), axis),)

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        return fields[0] / counts


@dataclass(frozen=True)
class Variance(Statistic):
    """The fields are each line's mean, and its sum of squared deviations from the mean."""

    ddof: float = 0
    root: bool = False

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        block = _floating(block)
        is_plain = block.data.dtype.kind == "f" and not self.skips_nan
        if is_plain and axis == 0 and not block.on_device:
            # Where nothing cancels, the result's precision is enough for the fields.
            narrow = np.dtype("f4" if self.dtype == "f4" else "f8")
            if (quick := cpu.column_spreads(block, narrow)) is not None:
                return tuple(quick)
        with np.errstate(invalid="ignore", over="ignore"):
            means = _sums(block, axis) / _at_least(counts, 1)
            gaps = _squared(block.data - algebra.by_entry(block, axis, means))
            spread = _sums(algebra.with_values(block, gaps), axis)
            return means, spread + (counts - _stored(block, axis)) * _squared(means)

    def _merged(self, a: Tally, b: Tally) -> tuple[Any, ...]:
        share = self._counts(b) / _at_least(self._counts(a) + self._counts(b), 1)
        gaps = b.fields[0] - a.fields[0]
        spread = _squared(gaps)
        spread *= self._counts(a) * share
        spread += a.fields[1]
        spread += b.fields[1]
        gaps *= share
        gaps += a.fields[0]
        return gaps, spread

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        variances = fields[1] / _at_least(counts - self.ddof, 0)
        if self.skips_nan:
            variances[counts <= self.ddof] = np.nan
        return namespace(variances).sqrt(variances) if self.root else variances


@dataclass(frozen=True)
class Extreme(Statistic):
    """The one field is each line's maximum or minimum, as ``name`` says."""

    name: str = "maximum"

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        if block.data.dtype.kind == "b":
            block = algebra.cast(block, np.dtype("f4"))
        xp, values = namespace(block.data), block.data
        lines = block.entry_rows() if axis else block.indices
        start = identity(self.name[:3], values.dtype)
        out = xp.full(block.shape[1 - axis], start, values.dtype)
        out[_stored(block, axis) < counts] = 0
        with np.errstate(invalid="ignore"):
            getattr(xp, self.name).at(out, lines, values)
        if block.on_device:  # a GPU's atomic maximum and minimum ignore NaN
            out[lines[xp.isnan(values)]] = np.nan
        return (out,)

    def _merged(self, a: Tally, b: Tally) -> tuple[Any, ...]:
        return (getattr(namespace(a.fields[0]), self.name)(a.fields[0], b.fields[0]),)

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        if self.skips_nan:
            return namespace(fields[0]).where(counts > 0, fields[0], np.nan)
        if not counts:
            raise ValueError(f"an axis of length zero has no {self.name}")
        return fields[0]


def _on_used_columns(block: Block) -> tuple[Any, Block]:
    """Return columns that cover the block's entries, and the block narrowed to them."""
    xp, indices = namespace(block.data), block.indices
    if block.shape[1] * _SCATTERED <= block.nnz:
        return slice(0, block.shape[1]), block
    first, stop = (int(indices.min()), int(indices.max()) + 1) if block.nnz else (0, 0)
    if stop - first > _SCATTERED * block.nnz:
        lines = xp.unique(indices)
        indices, width = xp.searchsorted(lines, indices), len(lines)
    else:
        first = first if first > block.nnz // 16 else 0  # else not worth renumbering
        stop = stop if block.shape[1] - stop > block.nnz // 16 else block.shape[1]
        lines, width = slice(first, stop), stop - first
        indices = indices - first if first else indices
    indices = indices.astype(block.indptr.dtype, copy=False)
    return lines, Block(block.indptr, indices, block.data, (block.shape[0], width))


def _union(
    lines: Sequence[Any], length: int, whole: bool, xp: Any
) -> tuple[Any, int, list[Any]]:
    """Merge several tallies' ``lines``.

    Returns lines that cover them all, their number, and each tally's places among them.
    """
    sizes = [n.stop - n.start if isinstance(n, slice) else len(n) for n in lines]
    if whole or _SCATTERED * sum(sizes) >= length:
        return slice(0, length), length, list(lines)
    listed = [xp.arange(n.start, n.stop) if isinstance(n, slice) else n for n in lines]
    union = xp.unique(xp.concatenate(listed))
    places = [xp.searchsorted(union, n.astype(union.dtype)) for n in listed]
    return union, len(union), places


def _counts(entries: int, missing: tuple[Any, ...]) -> Any:
    return entries - missing[0] if missing else entries


def _at_least(counts: Any, least: int) -> Any:
    if isinstance(counts, int | float):
        return float(max(counts, least))
    return namespace(counts).maximum(counts, least)


def _expanded(field: Any, at: Any, size: int) -> Any:
    """Expand a field to ``size`` lines, with its items at ``at`` and zeros elsewhere."""
    if len(field) == size:
        return field
    whole = namespace(field).zeros(size, field.dtype)
    whole[at] = field
    return whole


def _sums(block: Block, axis: int) -> Any:
    """Each line's sum, in 64 bits. Unsigned integers wrap around as signed ones do."""
    values = block.data
    if values.dtype.kind == "c":
        sums = _sums(algebra.with_values(block, values.real.copy()), axis).astype("c16")
        sums.imag = _sums(algebra.with_values(block, values.imag.copy()), axis)
        return sums
    if values.dtype.char not in "fd":
        wider = np.dtype("f4" if values.dtype.kind == "f" else "i8")
        block = algebra.cast(block, wider)
    sums = backend(block.on_device).line_sums(block, axis)
    return sums.view("u8") if values.dtype.kind == "u" else sums


def _stored(block: Block, axis: int) -> Any:
    """The number of stored entries in each line."""
    if axis:
        return block.indptr[1:] - block.indptr[:-1]
    ones = namespace(block.data).full(block.nnz, 1, "f4")
    return _sums(algebra.with_values(block, ones), axis)


def _floating(block: Block) -> Block:
    return algebra.cast(block, fractional(block.data.dtype))


def _squared(values: Any) -> Any:
    if values.dtype.kind == "c":
        return values.real * values.real + values.imag * values.imag
    return values * values
