"""Reductions, block by block: what each block says of its *lines*, and how that adds up.

A line is what becomes one number of the result: a row, a column or the whole matrix. A
`Tally` leaves out lines in which its blocks have no entry, so it costs no more than their
nonzeros. Those lines hold zeros, and `Statistic.finished` counts them in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.blocks import Block

#: Lines are listed one by one where a range of them would be this many times as long.
_SCATTERED = 4
#: A variance is worked out again where it is this much less than the mean square.
_CANCELLED = 8


class Tally(NamedTuple):
    #: How many lines there are, and how many entries each has, the absent ones too.
    length: int
    entries: int
    #: Those that are listed: a slice, or an ascending array.
    lines: Any
    #: With an item for each listed line. `Statistic` says what they are.
    fields: tuple[Any, ...]


@dataclass(frozen=True)
class Statistic:
    #: Of the result.
    dtype: np.dtype[Any]
    skips_nan: bool = False

    def tally(self, block: Block, axis: int | None) -> Tally:
        """Of a canonical block."""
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
        """Of blocks along the same lines. A ``whole`` one lists every line."""
        length, xp = tallies[0].length, namespace(tallies[0].fields[0])
        lines, size, places = _union([t.lines for t in tallies], length, whole, xp)
        if len(tallies) == 1 and size == len(tallies[0].fields[0]):
            return tallies[0]
        entries = sum(t.entries for t in tallies)
        missing: tuple[Any, ...] = ()
        if self.skips_nan:
            missing = (_added(size, places, [t.fields[-1] for t in tallies]),)
        parts = [
            _Part(at, self._counts(t), t.fields)
            for at, t in zip(places, tallies, strict=True)
        ]
        fields = self._merged(size, parts, _counts(entries, missing))
        return Tally(length, entries, lines, (*fields, *missing))

    def finished(self, tallies: Sequence[Tally]) -> Any:
        tally = self.merged(tallies, whole=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self._value(tally.fields, self._counts(tally))
        return values.astype(self.dtype, order="C", copy=False)

    def _counts(self, tally: Tally) -> Any:
        return _counts(tally.entries, tally.fields[-1:] if self.skips_nan else ())

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _merged(
        self, size: int, parts: Sequence[_Part], counts: Any
    ) -> tuple[Any, ...]:
        raise NotImplementedError

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        return fields[0]


class _Part(NamedTuple):
    #: Where its lines are among those of the merged tally.
    at: Any
    #: Of the entries that aren't skipped: one number, or one for each line.
    counts: Any
    fields: tuple[Any, ...]


class Sum(Statistic):
    """Its field is the sum."""

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        if not np.can_cast(block.data.dtype, self.dtype):
            block = algebra.cast(block, self.dtype)
        return (_sums(block, axis),)

    def _merged(
        self, size: int, parts: Sequence[_Part], counts: Any
    ) -> tuple[Any, ...]:
        return (_added(size, [p.at for p in parts], [p.fields[0] for p in parts]),)


class Mean(Sum):
    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        return (_sums(_floating(block), axis),)

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        return fields[0] / counts


@dataclass(frozen=True)
class Variance(Statistic):
    """Its fields are the mean, and the sum of the squared distances from it."""

    ddof: float = 0
    root: bool = False

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        block, xp = _floating(block), namespace(block.data)
        with np.errstate(invalid="ignore", over="ignore"):
            if block.data.dtype.kind == "f":
                sums, squares = backend(block.on_device).line_sums(block, axis, True).T
                means = sums / _at_least(counts, 1)
                spread = sums * means
                xp.subtract(squares, spread, out=spread)
                # Long sums of float64 lose more than their variance may.
                is_rough = block.data.itemsize == 8
                if not is_rough and bool((spread * _CANCELLED >= squares).all()):
                    # Where nothing cancels, the result's precision is enough.
                    narrow = "f4" if self.dtype == "f4" else "f8"
                    return means.astype(narrow), spread.astype(narrow)
            else:
                means = _sums(block, axis) / _at_least(counts, 1)
            gaps = _squared(block.data - _by_entry(block, axis, means))
            spread = _sums(algebra.with_values(block, gaps), axis)
            return means, spread + (counts - _stored(block, axis)) * _squared(means)

    def _merged(
        self, size: int, parts: Sequence[_Part], counts: Any
    ) -> tuple[Any, ...]:
        places, xp = [p.at for p in parts], namespace(parts[0].fields[0])
        dtype = np.result_type(*(p.fields[0].dtype for p in parts))
        with np.errstate(invalid="ignore", over="ignore"):
            means = _added(
                size,
                places,
                [p.fields[0].astype(dtype, copy=False) * p.counts for p in parts],
            )
            means /= _at_least(counts, 1)
            spread = _squared(means)
            spread *= _unlisted(size, parts, counts, xp)
            for at, count, (own_means, own_spread, *_) in parts:
                gaps = _squared(own_means - means[at])
                gaps *= count
                gaps += own_spread
                spread[at] += gaps
        return means, spread

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        variances = fields[1] / _at_least(counts - self.ddof, 0)
        if self.skips_nan:
            variances[counts <= self.ddof] = np.nan
        return namespace(variances).sqrt(variances) if self.root else variances


@dataclass(frozen=True)
class Extreme(Statistic):
    """Its field is the ``"maximum"`` or ``"minimum"``."""

    name: str = "maximum"

    def _start(self, size: int, like: Any, has_zero: Any) -> Any:
        """Each line's extreme before any entry is seen."""
        limits = (-np.inf, np.inf)
        if like.dtype.kind in "iu":
            limits = (np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
        start = namespace(like).full(size, limits[self.name == "minimum"], like.dtype)
        if has_zero is not False:
            start[has_zero] = 0
        return start

    def _fields(self, block: Block, axis: int, counts: Any) -> tuple[Any, ...]:
        if block.data.dtype.kind == "b":
            block = algebra.cast(block, np.dtype("f4"))
        xp, values = namespace(block.data), block.data
        lines = algebra.rows_of(block) if axis else block.indices
        out = self._start(block.shape[1 - axis], values, _stored(block, axis) < counts)
        with np.errstate(invalid="ignore"):
            getattr(xp, self.name).at(out, lines, values)
        if block.on_device:  # whose atomic operations pass over NaN
            out[lines[xp.isnan(values)]] = np.nan
        return (out,)

    def _merged(
        self, size: int, parts: Sequence[_Part], counts: Any
    ) -> tuple[Any, ...]:
        xp = namespace(like := parts[0].fields[0])
        out = self._start(size, like, _unlisted(size, parts, counts, xp) > 0)
        for at, _, fields in parts:
            out[at] = getattr(xp, self.name)(out[at], fields[0])
        return (out,)

    def _value(self, fields: tuple[Any, ...], counts: Any) -> Any:
        if self.skips_nan:
            return namespace(fields[0]).where(counts > 0, fields[0], np.nan)
        if not counts:
            raise ValueError(f"an axis of length zero has no {self.name}")
        return fields[0]


def _on_used_columns(block: Block) -> tuple[Any, Block]:
    """Columns that cover the entries, and the block with only those."""
    xp, indices = namespace(block.data), block.indices
    first, stop = (int(indices.min()), int(indices.max()) + 1) if block.nnz else (0, 0)
    if stop - first > _SCATTERED * block.nnz:
        lines = xp.unique(indices)
        indices, width = xp.searchsorted(lines, indices), len(lines)
    else:
        # A few lines more cost less than a pass to renumber, or to count the others.
        few = block.nnz // 16
        first = first if first > few else 0
        stop = stop if block.shape[1] - stop > few else block.shape[1]
        lines, width = slice(first, stop), stop - first
        indices = indices - first if first else indices
    indices = indices.astype(block.indptr.dtype, copy=False)
    return lines, Block(block.indptr, indices, block.data, (block.shape[0], width))


def _union(
    lines: Sequence[Any], length: int, whole: bool, xp: Any
) -> tuple[Any, int, list[Any]]:
    """Lines that cover all of these, their number, and where each of these is in them."""
    sizes = [n.stop - n.start if isinstance(n, slice) else len(n) for n in lines]
    if whole or _SCATTERED * sum(sizes) >= length:
        return slice(0, length), length, list(lines)
    listed = [xp.arange(n.start, n.stop) if isinstance(n, slice) else n for n in lines]
    union = xp.unique(xp.concatenate(listed))
    return (
        union,
        len(union),
        [xp.searchsorted(union, n.astype(union.dtype)) for n in listed],
    )


def _counts(entries: int, missing: tuple[Any, ...]) -> Any:
    return entries - missing[0] if missing else entries


def _at_least(counts: Any, least: int) -> Any:
    if isinstance(counts, int | float):
        return float(max(counts, least))
    return namespace(counts).maximum(counts, least)


def _unlisted(size: int, parts: Sequence[_Part], counts: Any, xp: Any) -> Any:
    """How many of each line's entries are in parts that don't list it."""
    if all(isinstance(p.at, slice) and p.at == slice(0, size) for p in parts):
        return 0
    unlisted = xp.full(size, 0.0)
    unlisted += counts
    for part in parts:
        unlisted[part.at] -= part.counts
    return unlisted


def _added(size: int, places: Sequence[Any], terms: Sequence[Any]) -> Any:
    total = namespace(terms[0]).zeros(size, terms[0].dtype)
    for at, term in zip(places, terms, strict=True):
        total[at] += term
    return total


def _sums(block: Block, axis: int) -> Any:
    """In 64 bits, where unsigned integers wrap around as signed ones do."""
    values = block.data
    if values.dtype.kind == "c":
        real, imag = (
            algebra.with_values(block, v.copy()) for v in (values.real, values.imag)
        )
        sums = _sums(real, axis).astype("c16")
        sums.imag = _sums(imag, axis)
        return sums
    if values.dtype.char not in "fd":
        block = algebra.cast(
            block, np.dtype("f4" if values.dtype.kind == "f" else "i8")
        )
    sums = backend(block.on_device).line_sums(block, axis)[:, 0]
    return sums.view("u8") if values.dtype.kind == "u" else sums


def _stored(block: Block, axis: int) -> Any:
    if axis:
        return block.indptr[1:] - block.indptr[:-1]
    ones = namespace(block.data).full(block.nnz, 1, "f4")
    return _sums(algebra.with_values(block, ones), axis)


def _by_entry(block: Block, axis: int, by_line: Any) -> Any:
    if axis:
        return algebra.by_entry(block, by_line)
    return namespace(by_line).take(by_line, block.indices)


def _floating(block: Block) -> Block:
    return (
        block if block.data.dtype.kind in "fc" else algebra.cast(block, np.dtype("f8"))
    )


def _squared(values: Any) -> Any:
    if values.dtype.kind == "c":
        return values.real * values.real + values.imag * values.imag
    return values * values
