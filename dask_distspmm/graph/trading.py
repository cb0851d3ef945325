"""The tasks that settle which nonzeros move to B's owners. They run on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from dask_distspmm.graph.tasks import JobId
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import Piece
from dask_distspmm.kernels.rows import RowSet
from dask_distspmm.planning.cover import columns_to_send

Pieces = dict[JobId, Piece]
#: The key, in a deal, of the rows of B that no longer travel.
SPARED = -1


def cut(
    jobs: Sequence[tuple[JobId, Sequence[Block], Sequence[int]]],
    bounds: np.ndarray,
    trades: np.ndarray,
    on_device: bool,
) -> dict[int, Pieces]:
    """A wave's nonzeros by trade. ``trades`` has each tile's, or -1."""
    found: dict[int, Pieces] = {n: {} for n in np.unique(trades[trades >= 0]).tolist()}
    for job, blocks, offsets in jobs:
        hosted = [backend(on_device).to_host(block) for block in blocks]
        whole = _side_by_side(hosted, offsets, int(bounds[-1]))
        labels = _labels(whole.block.indices, bounds, trades)
        for n, pieces in found.items():
            if len(entries := np.flatnonzero(labels == n)):
                pieces[job] = whole.select(entries)
    return found


def deal(
    cuts: Sequence[Pieces], bounds: np.ndarray, owners: np.ndarray, only_sums: bool
) -> dict[int, Any]:
    """The nonzeros that move to each owner, and the rows of B that this spares."""
    pieces = {job: piece for cut in cuts for job, piece in cut.items()}
    blocks = [piece.block for piece in pieces.values()]
    indices = np.concatenate([np.zeros(0, "i4"), *(block.indices for block in blocks)])
    spared = np.zeros(bounds[-1] // 64 * 64 + 64, bool)
    spared[indices] = True
    if not only_sums:
        counts = np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)])
        spared[columns_to_send(counts.cumsum(), indices)] = False
    words = np.packbits(spared, bitorder="little").view("<u8").astype("u8", copy=False)
    shares: dict[int, Any] = {o: {} for o in np.unique(owners[owners >= 0]).tolist()}
    for job, piece in pieces.items():
        moving = np.flatnonzero(spared[piece.block.indices])
        labels = _labels(piece.block.indices[moving], bounds, owners)
        for owner, share in shares.items():
            if len(entries := moving[labels == owner]):
                share[job] = piece.select(entries)
    return {**shares, SPARED: RowSet(words)}


def remaining(needs: RowSet, spared: Sequence[RowSet]) -> RowSet:
    return RowSet(needs.words & ~np.bitwise_or.reduce([s.words for s in spared]))


def hold(
    shares: Sequence[Pieces], collectors: Sequence[Mapping[JobId, int]], on_device: bool
) -> dict[int, Pieces]:
    """All that an owner multiplies for others, by the worker that it goes to."""
    held: dict[int, Pieces] = defaultdict(dict)
    for share, collector_of in zip(shares, collectors, strict=True):
        for job, piece in share.items():
            block = backend(True).to_block(piece.block) if on_device else piece.block
            held[collector_of[job]][job] = piece._replace(block=block)
    backend(on_device).synchronize()
    return dict(held)


def _labels(columns: np.ndarray, bounds: np.ndarray, by_tile: np.ndarray) -> np.ndarray:
    return np.asarray(by_tile[bounds[1:].searchsorted(columns, "right")])


def _side_by_side(blocks: Sequence[Block], offsets: Sequence[int], total: int) -> Piece:
    height = blocks[0].shape[0]
    shifted = []
    for block, offset in zip(blocks, offsets, strict=True):
        indices = block.indices + np.int64(offset) if offset else block.indices
        shifted.append(Block.of(block.indptr, indices, block.data, (height, total)))
    whole = shifted[0]
    if len(shifted) > 1:
        # Stacked, then their rows interleaved: adding them would merge duplicates.
        stacked = scipy.sparse.vstack([block.to_scipy() for block in shifted], "csr")
        mixed = stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]
        indptr = mixed.indptr[:: len(blocks)]
        whole = Block.of(indptr, mixed.indices, mixed.data, (height, total))
    return Piece(height, np.arange(height), whole)
