"""The body of a text file, one entry a line, as pieces that workers read side by side."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import dask.array as da
import numpy as np
from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io.entries import Entries, Piece, Rules, Source, Summary
from dask_distspmm.io.records import Layout, parse
from dask_distspmm.io.sizes import Shape
from dask_distspmm.io.text import Text
from dask_distspmm.run.cluster.survey import survey

#: A text shorter than this is read at once.
SMALL_BYTES = 4 << 20
LARGEST_PIECE = 128 << 20
#: A file in row order that is longer than this is surveyed, so that it streams.
STREAMED_BYTES = 1 << 30
_GLIMPSES, _GLIMPSE_BYTES = 1024, 128


@dataclass(frozen=True)
class Body:
    text: Text
    start: int
    #: Its fields are the row, the column, then none, one or both parts of the value.
    layout: Layout
    rules: Rules
    #: The number of the first row and column.
    base: int = 0
    symmetry: str = "general"
    #: Whether a symmetry means that only one triangle is listed.
    one_triangle: bool = False

    def array(self, shape: Shape | None, chunks: str | int) -> da.Array:
        is_small = self.text.is_shorter_than(SMALL_BYTES)
        ranges: list[tuple[int, int | None]] = [(self.start, None)]
        guesses = None
        if self.text.is_seekable and not is_small:
            cluster, size = survey(), self.text.stamp.size
            takers = len(cluster.addresses) * cluster.threads_per_worker or CPU_COUNT
            count = takers * math.ceil(size / LARGEST_PIECE / takers)
            count = min(count, 4 * size // SMALL_BYTES)
            cuts = np.linspace(self.start, size, count + 1).astype("i8").tolist()
            ranges = list(itertools.pairwise(cuts))
            guesses = self._guesses(count) if shape else None
        pieces = [Task(None, self.piece, *span) for span in ranges]
        token = tokenize(repr(self), ranges)
        source = Source(self.rules, token, pieces, is_small=is_small)
        return source.array(shape, chunks, guesses=guesses)

    def piece(self, start: int, stop: int | None) -> Piece:
        parts = [
            self._entries(parse(self.text, self.layout, *window))
            for window in self.text.windows(start, stop)
        ]
        rows, columns, _ = entries = Entries.joined(parts, self.rules.dtype)
        below = above = 0
        if self.one_triangle:
            below, above = int((rows > columns).sum()), int((rows < columns).sum())
        return Piece(entries.mirrored(self.symmetry), (len(rows), below, above))

    def _entries(self, fields: list[np.ndarray]) -> Entries:
        rows, columns, *parts = fields
        if self.base:
            rows -= self.base
            columns -= self.base
        return Entries.of(rows, columns, values_of(parts, len(rows), self.rules.dtype))

    def _guesses(self, pieces: int) -> list[Summary] | None:
        """How the entries lie among the rows, from a few lines here and there."""
        size, rows, seen = self.text.stamp.size, [], 0
        step = (size - self.start) / _GLIMPSES
        jitter = np.random.default_rng(0).random(_GLIMPSES)
        mirror = []
        for start in (self.start + (np.arange(_GLIMPSES) + jitter) * step).astype("i8"):
            for window in self.text.windows(int(start), int(start) + _GLIMPSE_BYTES):
                fields = parse(self.text, self.layout, *window)
                rows.append(fields[0] - self.base)
                mirror.append(fields[1] - self.base)
                seen += len(window[1])
        sample = np.concatenate(
            [np.empty(0, "i8"), *rows, *(mirror if self.symmetry != "general" else ())]
        )
        if size > STREAMED_BYTES and (np.diff(sample) >= 0).all():
            return None
        count = len(sample) * (size - self.start) // max(seen, 1)
        return [Summary(sample, count)] + [Summary(sample[:0], 0)] * (pieces - 1)


def values_of(parts: list[np.ndarray], count: int, dtype: np.dtype) -> np.ndarray:
    """From no fields, one, or a real and an imaginary one."""
    if not parts:
        return np.ones(count, dtype)
    if len(parts) == 2:
        return np.column_stack(parts).view("c16")[:, 0]
    return parts[0].astype(dtype, copy=False)
