"""Entries in any order, as CSR blocks of rows with about equal nonzeros.

A source is some pieces, each a task that gives entries. Every piece is sorted into the
blocks it touches, and every block joins its shares::

    piece 0 - split -+-- block 0
                     X
    piece 1 - split -+-- block 1

The cuts come from a `Summary` of each piece. One made by reading the piece also says
which rows it touches, so that a source in row order streams, block by block.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.creation import TALLEST_BLOCK, Profile, block_lengths, from_scipy
from dask_distspmm.io.manifest import index_dtype
from dask_distspmm.io.sizes import Shape, settled_shape, spans
from dask_distspmm.matrix import ours
from dask_distspmm.run.cluster.pinning import pinned_task
from dask_distspmm.run.cluster.survey import Survey, survey
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.stacking import on_top, run_all

_SAMPLES = 1 << 12
#: For up to so many blocks, a pass over a piece for each is quicker than sorting it.
_FEW_BLOCKS = 8


class Entries(NamedTuple):
    """Indices count from 0, and are not negative."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Entries:
        index = index_dtype(int(max(rows.max(initial=0), columns.max(initial=0))) + 1)
        return cls(rows.astype(index), columns.astype(index), np.array(values))

    @classmethod
    def joined(cls, parts: Sequence[Entries], dtype: Any) -> Entries:
        if not parts:
            return cls(np.empty(0, "i4"), np.empty(0, "i4"), np.empty(0, dtype))
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, positions: np.ndarray) -> Entries:
        return Entries(*(array.take(positions) for array in self))

    def mirrored(self, symmetry: str) -> Entries:
        """With each entry off the diagonal on its other side too."""
        if symmetry == "general":
            return self
        off = self.rows != self.columns
        values = self.values[off]
        if symmetry != "symmetric":
            values = values.conj() if symmetry == "hermitian" else -values
        mirror = Entries(self.columns[off], self.rows[off], values)
        return Entries.joined([self, mirror], values.dtype)


class Piece(NamedTuple):
    """Entries, and what their source wants to know of all its pieces together."""

    entries: Entries
    #: The lines read, and how many lay below and above the diagonal.
    tally: tuple[int, int, int] = (0, 0, 0)


@dataclass(frozen=True)
class Summary:
    #: The rows of some entries, which stand for ``count`` of them.
    sample: np.ndarray
    count: int
    #: The least row, and one past the greatest row and column; None if not known.
    extent: tuple[int, int, int] | None = None
    tally: tuple[int, int, int] = (0, 0, 0)

    @classmethod
    def of(cls, piece: Piece) -> Summary:
        rows, columns, _ = piece.entries
        if not len(rows):
            return cls(rows, 0, (0, 0, 0), piece.tally)
        extent = (int(rows.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        sample = rows
        if len(rows) > _SAMPLES:
            sample = rows[np.random.default_rng(0).integers(len(rows), size=_SAMPLES)]
        return cls(sample, len(rows), extent, piece.tally)


@dataclass(frozen=True)
class Rules:
    """What a source's entries must add up to."""

    source: str
    dtype: np.dtype[Any]
    #: What becomes of entries in one place: "sum", "max", or "refuse".
    duplicates: str = "sum"
    #: The lines that a header promises; whether more are an error too.
    promised: int | None = None
    exactly: bool = True
    #: Where that promise is made.
    header_line: int = 0

    def judge(self, tallies: Sequence[tuple[int, int, int]]) -> str:
        """Check the count, and say what to do with duplicates."""
        lines, below, above = map(sum, zip((0, 0, 0), *tallies, strict=True))
        if self.promised is not None and lines < self.promised:
            raise ValueError(
                f"{self.source} is truncated: line {self.header_line} promises "
                f"{self.promised:,} entries, but only {lines:,} follow"
            )
        if self.promised is not None and self.exactly and lines > self.promised:
            raise ValueError(
                f"{self.source} has too many entries: line {self.header_line} promises "
                f"{self.promised:,}, but {lines:,} follow"
            )
        return "refuse" if below and above else self.duplicates


@dataclass(frozen=True)
class Source:
    rules: Rules
    #: Names the pieces' contents.
    token: str
    #: Each gives a `Piece`, and may read the chunks of ``inputs``.
    pieces: Sequence[Task]
    inputs: Sequence[Operand] = field(default=())
    #: Whether to read it now and here, so that errors come at once.
    is_small: bool = False

    def array(
        self,
        shape: Shape | None,
        chunks: str | int,
        *,
        square: bool = True,
        guesses: Sequence[Summary] | None = None,
    ) -> da.Array:
        """With no ``guesses``, which need a shape, the source is read once for them."""
        if self.is_small:
            pieces = [task() for task in self.pieces]
            summaries: Sequence[Summary] = [Summary.of(piece) for piece in pieces]
        elif guesses is None:
            tasks = [Task(None, Summary.of, piece) for piece in self.pieces]
            summaries = run_all(f"read-survey-{self.token}", tasks, *self.inputs)
        else:
            summaries = guesses
        duplicates = None
        if all(summary.extent for summary in summaries):
            duplicates = self.rules.judge([summary.tally for summary in summaries])
            shape = shape or self._implied_shape(summaries, square)
        assert shape is not None
        if self.is_small and duplicates and shape[0] <= TALLEST_BLOCK:
            shares = [piece.entries for piece in pieces]
            whole = _block(shares, 0, shape, self.rules, duplicates)
            return from_scipy(whole, chunks)
        profile = _profile(summaries, shape[0])
        lengths = block_lengths(profile, self.rules.dtype.itemsize, chunks)
        return self._shuffled(summaries, lengths, shape[1], duplicates)

    def _implied_shape(self, summaries: Sequence[Summary], square: bool) -> Shape:
        extents = [summary.extent for summary in summaries]
        _, rows, columns = map(max, zip((0, 0, 0), *extents, strict=True))
        if not rows:
            raise ValueError(
                f"{self.rules.source} has no entries: pass shape= for an empty matrix"
            )
        claimed = (max(rows, columns),) * 2 if square else (rows, columns)
        return settled_shape(f"{self.rules.source}, by its largest id,", claimed, None)

    def _shuffled(
        self,
        summaries: Sequence[Summary],
        lengths: tuple[int, ...],
        width: int,
        duplicates: str | None,
    ) -> da.Array:
        token = tokenize(self.token, self.rules, lengths, width, duplicates)
        name, tops = f"read-block-{token}", np.cumsum([0, *lengths])
        layer: dict[Any, Task] = {}

        # Where every block waits for every piece, Dask's queue only deals them unevenly.
        cluster = Survey() if any(s.extent for s in summaries) else survey()

        def add(step: str, index: tuple[int, ...], *call: Any) -> TaskRef:
            key: Any = (f"read-{step}-{token}", *index)
            pin = None
            if cluster.addresses and step == "split":
                pin = cluster.pin(index[0] % len(cluster.addresses))
            layer[key] = pinned_task(key, pin, *call) if pin else Task(key, *call)
            return TaskRef(key)

        shares: list[list[TaskRef]] = [[] for _ in lengths]
        tallies = []
        for p, (piece, summary) in enumerate(zip(self.pieces, summaries, strict=True)):
            if summary.extent and not summary.count:
                continue
            low, high, _ = summary.extent or (0, tops[-1], 0)
            first = min(int(tops.searchsorted(low, "right")), len(lengths)) - 1
            last = max(int(tops.searchsorted(high)), first + 1)
            bounds = tops[first : last + 1]
            parts = add("split", (p,), _split, piece, bounds, self.rules.source)
            for i in range(first, last):
                shares[i].append(
                    add("share", (p, i), operator.getitem, parts, i - first)
                )
            if duplicates is None:
                tallies.append(add("tally", (p,), operator.getitem, parts, -1))
        verdict = duplicates or add("count", (0,), self.rules.judge, List(*tallies))
        for i, (top, bottom) in enumerate(spans(lengths)):
            arguments = (top, (bottom - top, width), self.rules, verdict)
            add("block", (i, 0), _block, List(*shares[i]), *arguments)
        meta = scipy.sparse.csr_array((0, 0), dtype=self.rules.dtype)
        graph = on_top(name, layer, *self.inputs)
        return ours(da.Array(graph, name, (lengths, (width,)), meta=meta))


def _profile(summaries: Sequence[Summary], height: int) -> Profile:
    rows = np.concatenate([np.empty(0, "i8"), *(s.sample for s in summaries)])
    weights = np.repeat(
        [s.count / max(len(s.sample), 1) for s in summaries],
        [len(s.sample) for s in summaries],
    )
    order = rows.argsort()
    bounds = np.unique(np.concatenate([[0, height], rows, rows + 1]))
    above = np.concatenate([[0], weights[order].cumsum()]).round().astype("i8")
    return bounds, above[rows[order].searchsorted(bounds)]


def _split(piece: Piece, bounds: np.ndarray, source: str) -> list[Any]:
    """A piece's share of each block between ``bounds``, then its tally."""
    entries = piece.entries
    rows = entries.rows
    if len(rows) and not bounds[0] <= rows.min() <= rows.max() < bounds[-1]:
        raise ValueError(f"{source} has changed since it was opened: read it again")
    if len(bounds) == 2:
        return [entries, piece.tally]
    if len(bounds) <= _FEW_BLOCKS + 1:
        inside = (
            (rows >= a) & (rows < b) for a, b in itertools.pairwise(bounds.tolist())
        )
        return [*(entries.take(np.flatnonzero(mask)) for mask in inside), piece.tally]
    cuts = bounds[1:-1].clip(max=np.iinfo(rows.dtype).max).astype(rows.dtype)
    blocks = cuts.searchsorted(rows, "right")
    ends = spans(np.bincount(blocks, minlength=len(bounds) - 1).tolist())
    # NumPy sorts numbers of up to 16 bits by counting.
    order = blocks.astype(np.min_scalar_type(len(cuts))).argsort(kind="stable")
    shares = [entries.take(order[a:b]) for a, b in ends]
    return [*shares, piece.tally]


def _block(
    shares: Sequence[Entries], top: int, shape: Shape, rules: Rules, duplicates: str
) -> Any:
    entries = Entries.joined(shares, rules.dtype)
    indptr, columns, values = _sorted(entries, top, shape)
    values = values.astype(rules.dtype, copy=False)
    if duplicates != "sum":
        is_first = np.append(np.diff(columns, prepend=-1) != 0, True)
        is_first[indptr] = True
        if duplicates == "refuse" and not is_first.all():
            n = is_first.argmin()
            raise ValueError(
                f"{rules.source} is ambiguous: it has a symmetry, so it should list one "
                "triangle, but it lists both and gives row "
                f"{top + indptr.searchsorted(n, 'right')}, column {columns[n] + 1} twice. "
                "If it is the whole matrix, make its first line say 'general'"
            )
        firsts = np.flatnonzero(is_first[:-1])
        if len(firsts) < len(values):
            indptr, columns = firsts.searchsorted(indptr), columns[firsts]
            values = np.maximum.reduceat(values, firsts)
    index = index_dtype(max(*shape, len(values)))
    arrays = (values, columns.astype(index, copy=False), indptr.astype(index))
    block = scipy.sparse.csr_array(arrays, shape)
    block.sum_duplicates()
    return block


def _sorted(
    entries: Entries, top: int, shape: Shape
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """CSR arrays of their own, in order within each row, duplicates and all."""
    rows, columns, values = entries
    starts = np.arange(shape[0] + 1)
    high, wide, long = (n.bit_length() for n in (*shape, len(rows)))
    if high + wide + long > 63:
        keys = rows.astype("i8") - top
        if high + wide > 63:
            order = np.lexsort((columns, keys))
        else:
            order = (keys << wide | columns).argsort(kind="stable")
        return keys[order].searchsorted(starts), columns[order], values[order]
    # NumPy sorts plain numbers several times faster than SciPy converts to CSR, so
    # each entry becomes one number: its row, its column and its position.
    keys = np.subtract(rows, top, dtype="i8")
    keys <<= wide
    keys |= columns
    keys <<= long
    keys |= np.arange(len(keys), dtype=index_dtype(len(keys)))
    if not (keys[1:] > keys[:-1]).all():
        keys.sort()
    indptr = keys.searchsorted(starts << wide + long)
    columns = np.empty(len(keys), index_dtype(1 << wide))
    # The row's bits that don't fit are dropped here, and the others just below.
    np.right_shift(keys, long, out=columns, casting="unsafe")
    columns &= (1 << wide) - 1
    keys &= (1 << long) - 1
    return indptr, columns, values.take(keys)
