"""Cache `Panels` for the lazy products of a prepared matrix.

In each step of a product, a block meets only some rows of B, and in the next product with
that plan it meets the same rows. So the second time that a block meets a set of rows, its
nonzeros for those rows are converted to panels. Their columns are the rows' positions.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block, columns_of
from dask_distspmm.kernels.cpu import long_rows
from dask_distspmm.kernels.cpu.directory import Directory
from dask_distspmm.kernels.cpu.panels import Panels, panels_of
from dask_distspmm.kernels.forms import rule_for
from dask_distspmm.kernels.memo import Memo
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.teams import Team


@dataclass
class _Reserved:
    """A placeholder that counts the bytes of panels which some thread is building."""

    nbytes: int


#: For a block and a set of rows: `Panels`, `_Reserved`, `_MET_ONCE` or `_UNSUITED`.
_memo = Memo(most_entries=1 << 16)
_MET_ONCE, _UNSUITED = "met once", "unsuited"


def by_panels(
    block: Block,
    offset: int,
    rows: Rows,
    out: np.ndarray,
    accumulate: bool,
    team: Team | None,
    room: int,
) -> int | None:
    """Do `multiply` with cached panels, or return None if there are none to use.

    New panels are built only if the whole cache then fits in ``room`` bytes.
    """
    rule = rule_for(rows.width * out.itemsize)
    if not rule.suits(block):
        return None
    if rule.is_in_strips and long_rows.may_take(rows.converted_bytes):
        return None  # `long_rows` adds in another order, so the bits would differ
    owners = (block.indptr, block.indices, block.data)
    spans = _met_spans(rows, offset, offset + block.shape[1])
    what = (offset, spans, rows.derived(_digest), out.dtype, rule)
    keep = functools.partial(_memo.put, owners, what, room=np.inf)
    # An upper bound: each nonzero may need its own slot, and each row has a header.
    size = block.nnz * (8 + out.itemsize) + len(out) * (5 + out.itemsize)
    with _memo.lock:
        form = _memo.get(owners, what)
        # Nothing is evicted, or a matrix too large to fit would be converted every time.
        is_due = form is _MET_ONCE and _memo.nbytes + size <= room
        if is_due or form is None:
            keep(_Reserved(size) if is_due else _MET_ONCE)
    if is_due:
        try:
            form = panels_of(_at_hand(block, offset, rows, out.dtype), rule, team)
        finally:
            keep(form if isinstance(form, Panels) else _UNSUITED)
    if not isinstance(form, Panels):
        return None
    first, stretches = rows.position(offset), []
    for _, stop, origin, stride in rows.derived(Directory).stretches:
        stretches += [rows.position(stop) - first, origin + first * stride, stride]
    form.times(stretches, rows.layout.dtype, out, accumulate, team)
    return form.nnz


def _met_spans(rows: Rows, start: int, stop: int) -> tuple[int, ...]:
    """The ends of the ranges that ``rows`` covers between ``start`` and ``stop``.

    Adjacent spans are merged, so the result doesn't depend on how B is cut into tiles.
    """
    ends = (min(max(end, start), stop) for span in rows.spans for end in span)
    return tuple(end for end, same in itertools.groupby(ends) if len([*same]) % 2)


def _digest(rows: Rows) -> bytes:
    """A hash of the set of rows that were packed."""
    bits: Any = b"" if rows.wanted is None else rows.wanted.words
    return hashlib.sha256(bits).digest()


def _at_hand(block: Block, offset: int, rows: Rows, dtype: np.dtype[Any]) -> Block:
    """The nonzeros whose rows of B are at hand.

    Their columns become positions in ``rows``, counted from that of row ``offset``.
    """
    block = replace(block, data=block.data.astype(dtype, copy=False))
    end, first = offset + block.shape[1], rows.position(offset)
    spans = [
        (max(a, offset), min(b, end)) for a, b in rows.spans if a < end and b > offset
    ]
    if rows.wanted is None and sum(b - a for a, b in spans) == block.shape[1]:
        return block
    table = np.full(block.shape[1], -1, block.indices.dtype)
    for start, stop in spans:
        found = (
            slice(stop - start)
            if rows.wanted is None
            else rows.wanted.between(start, stop)
        )
        places = np.arange(rows.position(start), rows.position(stop)) - first
        table[start - offset :][found] = places
    placed = replace(block, indices=table[block.indices])
    return columns_of(placed, 0, int(table.max()) + 1)
