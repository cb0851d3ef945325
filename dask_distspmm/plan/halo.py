"""`HaloPlan`: the rows that one rank takes from others, and the nonzeros moved to it.

A rank's *halo* is the rows of B that its blocks use and that other ranks own. Lazy
products, loops and sparse times sparse all find it here, from A alone and on the host. A
*coupling* is the nonzeros of some workers that lie in the tiles of some others, and has
one vertex cover. A double line is an exchange between workers::

    blocks - cut (needs; nonzeros by coupling) = cover (one for each coupling) = collect

Each step is a task on each worker (see `halo_tasks`), which reads its peers' results of
the step before. Without partial sums only ``needs`` runs, followed by ``collect`` if
there are relays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import Piece
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.pipeline import Coupling
from dask_distspmm.plan.statistics import distinct
from dask_distspmm.plan.vertex_cover import columns_to_send

#: Identifies a job: its block row, and the position of its first block along that row.
JobId = tuple[int, int]
Pieces = dict[JobId, Piece]
#: An extra key in the result of `cut`, for the rows of B that the worker uses, and in the
#: result of `cover`, for the rows that no longer travel.
ROWS = -1


class HaloPlan(NamedTuple):
    """One rank's halo. Its `Program` says which messages carry these rows."""

    #: The rows of B to be sent, by audience: the rank alone, or its node's ranks.
    needs: Mapping[Any, RowSet]
    #: The nonzeros that it multiplies for others, by the worker that they came from.
    held: Mapping[int, Pieces]


NO_HALO = HaloPlan({}, {})


def direct(worker: int, needs: RowSet) -> HaloPlan:
    """The plan of a worker that gets all of its rows straight from their owners."""
    return HaloPlan({(worker,): needs}, {})


def needs(
    blocks: Sequence[Block], offsets: Sequence[int], total: int, on_device: bool
) -> RowSet:
    """The rows of B that some blocks use. Each block starts at its column offset."""
    placed = list(zip(blocks, offsets, strict=True))
    return backend(on_device).rows_needed_by(placed, total)


def cut(
    jobs: Sequence[tuple[JobId, Sequence[Block], Sequence[int]]],
    bounds: np.ndarray,
    couplings: Mapping[int, Coupling],
    on_device: bool,
) -> dict[int, Any]:
    """Sort a worker's nonzeros by coupling number, and note the rows of B that they use."""
    by_tile = _by_tile(
        bounds, [(n, t) for n in couplings for _, t in couplings[n].owners]
    )
    found: dict[int, Any] = {n: {} for n in couplings}
    blocks: list[Block] = []
    offsets: list[int] = []
    for job, own, at in jobs:
        hosted = [block.to_host() for block in own]
        whole = _side_by_side(hosted, at, int(bounds[-1]))
        for n, entries in _grouped(_labels(whole.block.indices, bounds, by_tile)):
            found[n][job] = whole.select(entries)
        blocks += hosted
        offsets += at
    return found | {ROWS: needs(blocks, offsets, int(bounds[-1]), False)}


def cover(
    cuts: Mapping[int, Pieces], bounds: np.ndarray, coupling: Coupling, only_sums: bool
) -> dict[int, Any]:
    """Find one coupling's vertex cover.

    Returns the nonzeros that move to each owner and, under `ROWS`, the rows of B that
    then needn't travel.
    """
    blocks = [piece.block for cut in cuts.values() for piece in cut.values()]
    indices = np.concatenate([np.zeros(0, "i4"), *(block.indices for block in blocks)])
    sent = np.zeros(0, "i8")
    if not only_sums:
        counts = np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)])
        sent = columns_to_send(counts.cumsum(), indices)
    spared = np.setdiff1d(distinct([indices]), sent, assume_unique=True)
    owners = _by_tile(bounds, coupling.owners)
    shares: dict[int, Any] = {owner: defaultdict(dict) for owner, _ in coupling.owners}
    for needer, cut in cuts.items():
        for job, piece in cut.items():
            moving = np.flatnonzero(np.isin(piece.block.indices, spared))
            labels = _labels(piece.block.indices[moving], bounds, owners)
            for owner, entries in _grouped(labels):
                shares[owner][needer][job] = piece.select(moving[entries])
    return {**shares, ROWS: spared}


def collect(
    audiences: Sequence[tuple[int, ...]],
    used: Mapping[int, RowSet],
    spared: Sequence[np.ndarray],
    shares: Sequence[Mapping[int, Pieces]],
    total: int,
) -> HaloPlan:
    """Assemble a rank's `HaloPlan`.

    Each audience needs the rows ``used`` by its ranks, less those that the covers have
    ``spared``. ``shares`` are the nonzeros that the covers move to this rank.
    """
    needs, dropped = {}, distinct(spared)
    for audience in audiences:
        rows = distinct(used[rank].between(0, total) for rank in audience)
        needs[audience] = RowSet.of(
            np.setdiff1d(rows, dropped, assume_unique=True), total
        )
    held = {needer: pieces for share in shares for needer, pieces in share.items()}
    return HaloPlan(needs, held)


def _by_tile(
    bounds: np.ndarray, labelled: Sequence[tuple[int, tuple[int, ...]]]
) -> np.ndarray:
    labels = np.full(len(bounds) - 1, -1, "i4")
    for label, tiles in labelled:
        labels[list(tiles)] = label
    return labels


def _labels(columns: np.ndarray, bounds: np.ndarray, by_tile: np.ndarray) -> np.ndarray:
    return np.asarray(by_tile[bounds[1:].searchsorted(columns, "right")])


def _grouped(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each label except -1, with the ascending positions at which it occurs."""
    present = np.flatnonzero(np.bincount(labels + 1)[1:]).tolist()
    return [(label, np.flatnonzero(labels == label)) for label in present]


def _side_by_side(blocks: Sequence[Block], offsets: Sequence[int], total: int) -> Piece:
    height = blocks[0].shape[0]
    shifted = []
    for block, offset in zip(blocks, offsets, strict=True):
        indices = block.indices + np.int64(offset) if offset else block.indices
        shifted.append(Block.of(block.indptr, indices, block.data, (height, total)))
    whole = shifted[0]
    if len(shifted) > 1:
        # Stack the blocks and interleave their rows. Adding them would merge duplicates.
        stacked = scipy.sparse.vstack([block.to_scipy() for block in shifted], "csr")
        mixed = stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]
        indptr = mixed.indptr[:: len(blocks)]
        whole = Block.of(indptr, mixed.indices, mixed.data, (height, total))
    return Piece(height, np.arange(height), whole)
