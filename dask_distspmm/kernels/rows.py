"""Rows of B: tiles and received messages, seen as parts of one tall matrix.

The kernels treat the dense operand as a matrix, whatever its dimensions. The contracted
axis numbers the rows. A *panel* is the set of chunks that differ only along that axis,
and the other axes of those chunks, flattened, are the matrix's columns.

A *message* holds only the rows that its receiver wants, packed together. A row's
*position* is its number among the packed rows. A row is *at hand* if a `Rows` holds it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dask_distspmm.kernels.backends import backend, is_on_device, namespace
from dask_distspmm.kernels.checks import check_chunk, check_on_host, is_sparse
from dask_distspmm.kernels.rowsets import RowSet, Span

T = TypeVar("T")


@dataclass(frozen=True)
class TileFormat:
    """The shape, dtype and device that the tiles of one panel have in common."""

    #: The contracted axis.
    axis: int
    #: The lengths of the other axes; NaN where unknown.
    panel: tuple[float, ...]
    #: The dtype in which the kernels read the tiles.
    dtype: np.dtype[Any]
    #: Whether the kernels read the tiles in a GPU's memory.
    on_device: bool = False

    def view(self, tile: Any, rows: float) -> np.ndarray:
        """Check a tile, and return a view of it with the contracted axis first."""
        if is_sparse(tile):
            raise TypeError(
                "the operand taken to be dense has sparse chunks: give its array a "
                "sparse meta, such as meta=scipy.sparse.csr_array((0, 0), dtype=...)"
            )
        if not self.on_device:
            check_on_host(tile, "dense")
        xp = namespace(tile)
        tile = xp.asanyarray(tile)
        shape = (*self.panel[: self.axis], rows, *self.panel[self.axis :])
        check_chunk(tile, shape, self.dtype, "dense")
        tile = xp.asarray(tile)
        return xp.moveaxis(tile, self.axis, 0) if self.axis else tile

    def converted(self, view: np.ndarray, spare: int = 0) -> np.ndarray:
        """Return a `view` as it is if a kernel can read its rows, or else a copy."""
        in_place = is_on_device(view) == self.on_device
        if in_place and view.dtype == self.dtype and has_contiguous_rows(view):
            return view
        if self.on_device:
            return backend(True).to_device(view, self.dtype)
        copy: np.ndarray = backend(False).empty(view.shape, self.dtype, spare)
        copy[...] = view
        return copy

    def after_conversion(self) -> TileFormat:
        """The format of `converted` views and of messages: the contracted axis is first."""
        return TileFormat(0, self.panel, self.dtype, self.on_device)


def has_contiguous_rows(view: np.ndarray) -> bool:
    return view.size == 0 or view[:1].flags.c_contiguous


class Rows:
    """Some rows of one panel of B, left in the arrays that hold them.

    ``tiles[i]`` holds the rows in ``spans[i]``: all of them, or only the ``wanted``
    ones. Spans ascend and don't overlap. B has ``total`` rows.
    """

    def __init__(
        self,
        tiles: Sequence[Any],
        spans: Sequence[Span],
        total: int,
        layout: TileFormat,
        wanted: RowSet | None = None,
    ) -> None:
        self.tiles, self.spans, self.total = tiles, spans, total
        self.layout, self.wanted = layout, wanted
        self._derived: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # What was derived may hold addresses, which mean nothing in another process.
        return Rows, (self.tiles, self.spans, self.total, self.layout, self.wanted)

    @classmethod
    def of(cls, *arrays: Any) -> Rows:
        """All rows of the vertical stack of some arrays of one dtype, without a copy."""
        first = arrays[0]
        layout = TileFormat(0, first.shape[1:], first.dtype, is_on_device(first))
        return cls.stacked(arrays, layout)

    @classmethod
    def stacked(cls, tiles: Sequence[Any], layout: TileFormat) -> Rows:
        """All rows of consecutive tiles whose lengths weren't known beforehand."""
        lengths = (len(layout.view(tile, math.nan)) for tile in tiles)
        bounds = [0, *itertools.accumulate(lengths)]
        return cls(tiles, list(itertools.pairwise(bounds)), bounds[-1], layout)

    @classmethod
    def unpacked(
        cls,
        messages: Sequence[np.ndarray],
        spans: Sequence[Sequence[Span]],
        total: int,
        layout: TileFormat,
        wanted: RowSet | None,
    ) -> Rows:
        """The rows in some messages.

        ``messages[i]`` holds the ``wanted`` rows of the spans in ``spans[i]``, in that
        order. If ``wanted`` is None, it holds every row of those spans.
        """
        parts = {}
        for message, packed in zip(messages, spans, strict=True):
            end = 0
            for span in packed:
                start, stop = map(wanted.rank, span) if wanted else span
                count = stop - start
                parts[span] = message[end : end + count]
                end += count
        order = sorted(parts)
        tiles = [parts[span] for span in order]
        return cls(tiles, order, total, layout.after_conversion(), wanted)

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """Merge several `Rows` whose spans don't overlap."""
        if len(parts) == 1:
            return parts[0]
        found = [
            (span, view, part.wanted)
            for part in parts
            for span, view in zip(part.spans, part.views, strict=True)
        ]
        found.sort(key=lambda entry: entry[0])
        total, wanted = parts[0].total, parts[0].wanted
        if any(part.wanted is not wanted for part in parts):
            wanted = RowSet.spliced([(span, rows) for span, _, rows in found], total)
        spans, views = [entry[0] for entry in found], [entry[1] for entry in found]
        return cls(views, spans, total, parts[0].layout.after_conversion(), wanted)

    def check_product(self, shape: tuple[int, int], offset: int, out: Any) -> None:
        """Check the shapes in a kernel's `multiply`, where ``shape`` is the block's."""
        height, columns = shape
        if out.shape != (height, *self.panel) or not out.flags.c_contiguous:
            raise ValueError(
                f"chunks don't line up: a block of {height} rows times a panel of shape "
                f"{self.panel} can't be added to a result of shape {out.shape}"
            )
        if not 0 <= offset <= self.total - columns:
            raise ValueError(
                f"the sparse operand has {offset + columns} columns "
                f"but the dense one has {self.total} rows"
            )

    def positions_of(self, wanted: RowSet) -> list[np.ndarray]:
        """For each view, the indices in it of the ``wanted`` rows that it holds."""
        chosen = [wanted.between(*span) for span in self.spans]
        if self.wanted is None:
            return chosen
        return [
            self.wanted.locate(*span, rows)[1]
            for span, rows in zip(self.spans, chosen, strict=True)
        ]

    def at_hand(self, wanted: RowSet) -> np.ndarray:
        """The row numbers in B of the ``wanted`` rows that are held here."""
        found = [np.zeros(0, "i8")]
        for span in self.spans:
            rows = wanted.between(*span)
            rows = rows if self.wanted is None else self.wanted.locate(*span, rows)[0]
            found.append(rows + span[0])
        return np.concatenate(found)

    @property
    def nbytes(self) -> int:
        return sum(getattr(tile, "nbytes", 0) for tile in self.tiles)

    @cached_property
    def panel(self) -> tuple[int, ...]:
        """The shape of one row."""
        shapes = {view.shape[1:] for view in self.views}
        if len(shapes) > 1:
            raise ValueError(
                f"chunks of the dense operand don't line up: {sorted(shapes)} differ"
            )
        return shapes.pop() if shapes else tuple(map(int, self.layout.panel))

    @property
    def width(self) -> int:
        return math.prod(self.panel)

    @property
    def converted_bytes(self) -> int:
        """The size of all rows in the dtype in which the kernels read them."""
        return sum(map(len, self.views)) * self.width * self.layout.dtype.itemsize

    def position(self, row: int) -> int:
        """The number of ``row`` when only the packed rows are counted."""
        return row if self.wanted is None else self.wanted.rank(row)

    @cached_property
    def views(self) -> list[np.ndarray]:
        """The tiles, checked, each with its contracted axis first."""
        return [
            self.layout.view(tile, self.position(stop) - self.position(start))
            for tile, (start, stop) in zip(self.tiles, self.spans, strict=True)
        ]

    def derived(self, function: Callable[[Rows], T]) -> T:
        """``function(self)``, worked out once for all the blocks that use these rows."""
        if function not in self._derived:
            self._derived.setdefault(function, function(self))
        return self._derived[function]
