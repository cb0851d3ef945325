"""Cut the body of a text file, one entry a line, into pieces to read in parallel."""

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

#: To estimate the entries per row, this many bytes are read at each of this many places:
#: half a megabyte, whatever the file's size.
_SAMPLED_PLACES, _SAMPLE_BYTES = 2048, 256


@dataclass(frozen=True)
class Body:
    """The lines of a text file from byte ``start`` on, and how to parse them."""

    text: Text
    start: int
    #: Its fields are the row, the column, then none, one or both parts of the value.
    layout: RecordFormat
    rules: Rules
    #: The index of the first row and column: 0 or 1.
    base: int = 0

    def source(self, may_guess: bool) -> Source:
        """The body as a `Source`, with about the same number of pieces for each thread.

        ``may_guess`` lets a sample of lines replace the first pass. Pass it only if the
        matrix's shape is known.
        """
        is_small = self.text.is_shorter_than(entries.SMALL_BYTES)
        ranges: list[tuple[int, int | None]] = [(self.start, None)]
        if self.text.is_seekable and not is_small and (size := self.text.file.size):
            cluster = cluster_state()
            threads = len(cluster.addresses) * cluster.threads_per_worker or CPU_COUNT
            count = threads * math.ceil(size / entries.piece_bytes(cluster) / threads)
            count = min(count, 4 * size // entries.SMALL_BYTES)
            cuts = np.linspace(self.start, size, count + 1).astype("i8").tolist()
            ranges = list(itertools.pairwise(cuts))
        pieces = [Task(None, self.piece, *span) for span in ranges]
        guesses = (
            self._sampled_summaries(len(pieces))
            if may_guess and len(pieces) > 1
            else None
        )
        token = tokenize(repr(self), ranges)
        return Source(self.rules, token, pieces, is_small=is_small, guesses=guesses)

    def piece(self, start: int, stop: int | None) -> Iterator[Entries]:
        """The entries of the lines that begin in a range of bytes, a batch at a time."""
        for window in self.text.windows(start, stop):
            rows, columns, *parts = self.layout.parse(self.text, *window)
            if self.base:
                rows, columns = (
                    np.subtract(ids, self.base, out=entries.pooled(len(ids), ids.dtype))
                    for ids in (rows, columns)
                )
            batch = (rows, columns, values_of(parts, len(rows), self.rules.dtype))
            is_wide = rows.itemsize > 4 and self.layout.fields[0].label is None
            yield Entries.of(*batch) if is_wide else Entries(*batch)

    def _sampled_summaries(self, pieces: int) -> list[Summary] | None:
        """Estimate how the entries are spread over the rows, from lines picked at random.

        That saves a first pass over the file. It returns None if the entries don't fit in
        memory, since the pass may then show that the file can be streamed.
        """
        file = self.text.file
        if not file.is_local or not file.size:
            return None
        step = (file.size - self.start) / _SAMPLED_PLACES
        jitter = np.random.default_rng(0).random(_SAMPLED_PLACES)
        lines = []
        with file.open() as raw:
            for start in self.start + (np.arange(_SAMPLED_PLACES) + jitter) * step:
                raw.seek(int(start))
                lines += raw.read(_SAMPLE_BYTES).splitlines(keepends=True)[1:-1]
        batch = b"".join(lines)
        try:
            rows, columns, *_ = self.layout.parse(self.text, 0, memoryview(batch))
        except ValueError:
            return None  # the full pass will report the bad line
        sides = [rows] if self.rules.symmetry == "general" else [rows, columns]
        sample = np.concatenate(sides) - self.base
        count = len(sample) * (file.size - self.start) // max(len(batch), 1)
        if not count or not entries.fits(count, self.rules.dtype, cluster_state()):
            return None
        return [Summary(sample, count)] + [Summary(sample[:0], 0)] * (pieces - 1)


def values_of(parts: list[np.ndarray], count: int, dtype: np.dtype) -> np.ndarray:
    """Entries' values from their fields: none (all ones), one, or real and imaginary."""
    if not parts:
        return np.ones(count, dtype)
    if len(parts) == 2:
        return np.column_stack(parts).view("c16")[:, 0]
    return parts[0].astype(dtype, copy=False)
