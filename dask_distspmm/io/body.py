"""The body of a text file, one entry a line, as pieces that workers read side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import entries
from dask_distspmm.io.entries import Entries, Rules, Source, Summary
from dask_distspmm.io.records import RecordFormat
from dask_distspmm.io.text import Text
from dask_distspmm.runtime.cluster.state import cluster_state

_GLIMPSES, _GLIMPSE_BYTES = 2048, 256


@dataclass(frozen=True)
class Body:
    text: Text
    start: int
    #: Its fields are the row, the column, then none, one or both parts of the value.
    layout: RecordFormat
    rules: Rules
    #: The number of the first row and column.
    base: int = 0

    def source(self) -> Source:
        is_small = self.text.is_shorter_than(entries.SMALL_BYTES)
        ranges: list[tuple[int, int | None]] = [(self.start, None)]
        if self.text.is_seekable and not is_small and (size := self.text.file.size):
            cluster = cluster_state()
            takers = len(cluster.addresses) * cluster.threads_per_worker or CPU_COUNT
            count = takers * math.ceil(size / entries.piece_bytes(cluster) / takers)
            count = min(count, 4 * size // entries.SMALL_BYTES)
            cuts = np.linspace(self.start, size, count + 1).astype("i8").tolist()
            ranges = list(itertools.pairwise(cuts))
        pieces = [Task(None, self.piece, *span) for span in ranges]
        return Source(
            self.rules, tokenize(repr(self), ranges), pieces, is_small=is_small
        )

    def piece(self, start: int, stop: int | None) -> Iterator[Entries]:
        for window in self.text.windows(start, stop):
            rows, columns, *parts = self.layout.parse(self.text, *window)
            if self.base:
                rows, columns = (
                    np.subtract(ids, self.base, out=entries.pooled(len(ids), ids.dtype))
                    for ids in (rows, columns)
                )
            batch = Entries(
                rows, columns, values_of(parts, len(rows), self.rules.dtype)
            )
            is_wide = rows.itemsize > 4 and self.layout.fields[0].label is None
            yield Entries.of(*batch) if is_wide else batch

    def guesses(self, source: Source) -> list[Summary] | None:
        """How the entries lie among the rows, from a few lines here and there.

        That spares a first reading, which only pays if it may let the file stream.
        """
        file = self.text.file
        if len(source.pieces) == 1 or not file.is_local or not file.size:
            return None
        step = (file.size - self.start) / _GLIMPSES
        jitter = np.random.default_rng(0).random(_GLIMPSES)
        lines = []
        with file.open() as raw:
            for start in self.start + (np.arange(_GLIMPSES) + jitter) * step:
                raw.seek(int(start))
                lines += raw.read(_GLIMPSE_BYTES).splitlines(keepends=True)[1:-1]
        batch = b"".join(lines)
        try:
            rows, columns, *_ = self.layout.parse(self.text, 0, memoryview(batch))
        except ValueError:
            return None  # a reading will find the line
        sides = [rows] if self.rules.symmetry == "general" else [rows, columns]
        sample = np.concatenate(sides) - self.base
        count = len(sample) * (file.size - self.start) // max(len(batch), 1)
        if not count or not entries.fits(count, self.rules.dtype, cluster_state()):
            return None
        others = [Summary(sample[:0], 0)] * (len(source.pieces) - 1)
        return [Summary(sample, count), *others]


def values_of(parts: list[np.ndarray], count: int, dtype: np.dtype) -> np.ndarray:
    """From no fields, one, or a real and an imaginary one."""
    if not parts:
        return np.ones(count, dtype)
    if len(parts) == 2:
        return np.column_stack(parts).view("c16")[:, 0]
    return parts[0].astype(dtype, copy=False)
