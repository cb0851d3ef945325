"""A rank's routes, which the ranks work out among themselves once for each loop.

Each tells the owners which rows of X it needs. For ``A @ X`` an owner then sends each node
the rows that any rank there needs. For ``A.T @ Y`` partial rows go the other way, to
where the requests went. With X in halves, and A's rows in halves::

    A = 1 . . 2     rank 0 needs row 3      the buffer has X[1] and X[3]
        . 3 . .     rank 1 needs row 1      rank 0's columns 0 1 3 become 0 1 3,
        . 4 5 .                             and rank 1's columns 1 2 3 become 2 0 1:
        . . . 6                             its own rows, then the buffer's
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.statistics import distinct
from dask_distspmm.runtime.spmd.ranks import Collective, Ranks
from dask_distspmm.runtime.spmd.stopwatch import BACK, OUT

_WHAT, _INDEX = "is starting", np.dtype("i8")


@dataclass(frozen=True, eq=False)
class Halo:
    #: The rows of X that this rank has.
    own: range
    #: By node: the rows that it needs from there, and its own that it sends there.
    needed: list[np.ndarray]
    sent: list[np.ndarray]
    #: By rank: how many rows it needs from this node, and how many it sends here.
    needing: list[int]
    sending: list[int]
    #: The rows of X in this node's buffer.
    arriving: np.ndarray
    #: For each rank that needs some of this one's rows: where it has put its sums for
    #: them in the buffer, and which they are.
    returns: list[tuple[slice, np.ndarray]]

    @classmethod
    def of(cls, ranks: Ranks, block: Block, bounds: Sequence[int]) -> Halo:
        """A collective. ``bounds`` has each rank's first row of X, then the total."""
        start, stop, total = bounds[ranks.rank], bounds[ranks.rank + 1], bounds[-1]
        needs = np.zeros(0, _INDEX)
        if ranks.count > 1:
            used = cpu.rows_needed_by([(block, 0)], total)
            needs = np.append(used.between(0, start), used.between(stop, total) + stop)
        where = ranks.node_of[np.searchsorted(bounds[1:], needs, "right")]
        needed = [needs[where == node] for node in range(len(ranks.nodes))]
        needing, requests = _swapped(ranks, needed)
        asked, returns = [], []
        for top, end in itertools.pairwise(itertools.accumulate(needing, initial=0)):
            low, high = top + requests[top:end].searchsorted([start, stop])
            asked.append(requests[low:high] - start)
            returns += [(slice(low, high), asked[-1])] * bool(high > low)
        sent = [distinct(asked[n] for n in node).astype(_INDEX) for node in ranks.nodes]
        sending, arriving = _swapped(ranks, [rows + start for rows in sent])
        return cls(
            range(start, stop), needed, sent, needing, sending, arriving, returns
        )

    def links(
        self, ranks: Ranks, bounds: Sequence[int]
    ) -> list[tuple[int, int, int, int]]:
        """The way, sender, receiver and rows of this rank's part in an exchange.

        That is what it shares with its neighbours, and what it sends to other nodes.
        """
        rank, links = ranks.rank, []
        owners = np.searchsorted(bounds[1:], self.needed[ranks.node], "right")
        for owner, rows in enumerate(np.bincount(owners).tolist()):
            links += [(OUT, owner, rank, rows), (BACK, rank, owner, rows)]
        for node, other in ranks.counterparts:
            links.append((OUT, rank, other, len(self.sent[node])))
            links.append((BACK, rank, other, len(self.needed[node])))
        return [link for link in links if link[-1]]

    def for_product(self, block: Block) -> Block:
        """With columns that number this rank's own rows of X, then the buffer's."""
        needs = np.concatenate(self.needed)
        width = len(self.arriving) if len(needs) else 0
        return self._renumbered(block, needs, self.arriving.searchsorted(needs), width)

    def for_transpose(self, block: Block) -> Block:
        """With columns that number its own rows, then what it needs, node by node."""
        needs = np.concatenate(self.needed)
        return self._renumbered(block, needs, np.arange(len(needs)), len(needs))

    def _renumbered(
        self, block: Block, needs: np.ndarray, places: np.ndarray, width: int
    ) -> Block:
        (height, total), own = block.shape, self.own
        if len(own) == total:
            return block
        kind = block.indices.dtype
        if total < 16 * block.nnz:
            table = np.empty(total, kind)
            table[own.start : own.stop] = np.arange(len(own), dtype=kind)
            table[needs] = len(own) + places
            indices = table[block.indices]
        else:
            indices, order = block.indices - own.start, needs.argsort()
            far = (indices < 0) | (indices >= len(own))
            found = needs[order].searchsorted(block.indices[far])
            indices[far] = len(own) + places[order][found]
        return Block.of(block.indptr, indices, block.data, (height, len(own) + width))


def _swapped(ranks: Ranks, lists: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Give each node a list. Returns the lengths of this node's, and those joined."""
    lengths = [len(rows) for rows in lists]
    table = ranks.allgather(ranks.to_all(_WHAT, (len(lists),), _INDEX), lengths)
    arriving = table[:, ranks.node].tolist()

    def fill(node: int, out: np.ndarray) -> None:
        out[:] = lists[node]

    kind = Collective(_WHAT, lengths, arriving, (), _INDEX)
    return arriving, ranks.exchange(kind, fill).copy()
