"""`Routes`, and the three steps that work them out from A alone, on the host::

    blocks - cut (needs; nonzeros by coupling) = cover (a cover for each coupling) = collect

Each is one task on each worker, which asks its peers for its part of the step before.
Without partial sums there is only ``needs``, and ``collect`` if there are relays.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dask_distspmm.comm.calls import Call, Elsewhere, Far
from dask_distspmm.comm.pull import Fetcher
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.partials import Piece
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.pipeline import Coupling
from dask_distspmm.plan.statistics import distinct
from dask_distspmm.plan.vertex_cover import columns_to_send
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.steps import JobId

Pieces = dict[JobId, Piece]
#: In a cut, the key of the worker's needs; in a cover, of the rows that no longer travel.
_ROWS = -1


class Routes(NamedTuple):
    """What one worker knows of an exchange."""

    #: The rows of B that are sent to it, and to its node, each by that audience.
    needs: Mapping[Any, RowSet]
    #: The nonzeros that it multiplies for others, by the worker that they came from.
    held: Mapping[int, Pieces]


NO_ROUTES = Routes({}, {})


def direct(worker: int, needs: RowSet) -> Routes:
    """Where there are neither relays nor couplings."""
    return Routes({(worker,): needs}, {})


def cut(
    jobs: Sequence[tuple[JobId, Sequence[Block], Sequence[int]]],
    bounds: np.ndarray,
    couplings: Mapping[int, Coupling],
    on_device: bool,
) -> dict[int, Any]:
    """A batch's nonzeros by coupling, and the rows of B that all of them use."""
    by_tile = _by_tile(
        bounds, [(n, t) for n in couplings for _, t in couplings[n].owners]
    )
    found: dict[int, Any] = {n: {} for n in couplings}
    blocks: list[Block] = []
    offsets: list[int] = []
    for job, own, at in jobs:
        hosted = [backend(on_device).to_host(block) for block in own]
        whole = _side_by_side(hosted, at, int(bounds[-1]))
        for n, entries in _grouped(_labels(whole.block.indices, bounds, by_tile)):
            found[n][job] = whole.select(entries)
        blocks += hosted
        offsets += at
    return found | {_ROWS: steps.needs(blocks, offsets, int(bounds[-1]), False)}


def cover(
    couplings: Mapping[int, Coupling], bounds: np.ndarray, only_sums: bool, far: Far
) -> dict[tuple[int, int], Any]:
    """By coupling and owner, the nonzeros that move there; and the rows spared."""
    found: dict[tuple[int, int], Any] = {}
    with Fetcher() as fetcher:
        cuts = [
            [_part(far["cut", w], n) for w in t.needers] for n, t in couplings.items()
        ]
        for (n, coupling), own in zip(
            couplings.items(), fetcher.fetch(cuts), strict=True
        ):
            by_needer = dict(zip(coupling.needers, own, strict=True))
            shares = _covered(by_needer, bounds, coupling, only_sums)
            found |= {(n, whose): share for whose, share in shares.items()}
    return found


def _covered(
    cuts: Mapping[int, Pieces], bounds: np.ndarray, coupling: Coupling, only_sums: bool
) -> dict[int, Any]:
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
    return {**shares, _ROWS: spared}


def collect(
    worker: int,
    audiences: Sequence[tuple[int, ...]],
    sparing: Sequence[tuple[int, int]],
    owning: Sequence[tuple[int, int]],
    total: int,
    on_device: bool,
    far: Far,
) -> Routes:
    """``sparing`` and ``owning`` have the couplings concerned: each number and solver."""
    team = sorted(set().union(*audiences))
    asked = [
        [far.get(("needs", w)) or _part(far["cut", w], _ROWS) for w in team],
        [_part(far["cover", solver], (n, _ROWS)) for n, solver in sparing],
        [_part(far["cover", solver], (n, worker)) for n, solver in owning],
    ]
    with Fetcher() as fetcher:
        used, spared, shares = next(fetcher.fetch([asked]))
    needs, dropped = {}, distinct(spared)
    for audience in audiences:
        rows = distinct(used[team.index(w)].between(0, total) for w in audience)
        needs[audience] = RowSet.of(
            np.setdiff1d(rows, dropped, assume_unique=True), total
        )
    held = {needer: pieces for share in shares for needer, pieces in share.items()}
    if on_device:
        moved = backend(True).to_block
        held = {
            needer: {job: p._replace(block=moved(p.block)) for job, p in pieces.items()}
            for needer, pieces in held.items()
        }
    return steps.ready(Routes(needs, held), on_device)


def _part(whole: Any, which: Any) -> Call:
    at = (whole,) * isinstance(whole, Elsewhere)
    return Call("", operator.getitem, (whole, which), at)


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
    """Each label but -1, with the ascending positions that have it."""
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
        # Stacked, then their rows interleaved: adding them would merge duplicates.
        stacked = scipy.sparse.vstack([block.to_scipy() for block in shifted], "csr")
        mixed = stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]
        indptr = mixed.indptr[:: len(blocks)]
        whole = Block.of(indptr, mixed.indices, mixed.data, (height, total))
    return Piece(height, np.arange(height), whole)
