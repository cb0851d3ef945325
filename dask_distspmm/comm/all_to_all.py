"""An all-to-all of host arrays of any lengths, like MPI's ``Alltoallv``.

An `Exchange` follows routes that were fixed beforehand. Here the ranks first tell each
other how much they will send, so it suits messages that change from round to round.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator

#: More than this goes over channels, since a window keeps its size after the loop.
_MOST_SHARED_BYTES = 16 << 20


def all_to_all(
    comm: Communicator,
    what: str,
    parts: Sequence[np.ndarray],
    counts: Sequence[int] = (),
) -> tuple[list[np.ndarray], list[int]]:
    """Send ``parts[r]`` to rank r. Returns the parts received, and the total ``counts``.

    Parts must be C-ordered, and differ only in length. The next collective may overwrite
    the parts received.
    """
    me, like, ranks = comm.rank, parts[0], comm.count
    lengths = [*map(len, parts), *counts]
    lengths[me] = 0  # this rank's own part doesn't travel
    said = comm.allgather(what, np.array(lengths)).tolist()
    table = [row[:ranks] for row in said]
    totals = [*map(sum, zip(*said, strict=True))]
    if not (total := sum(totals[:ranks])):
        return list(parts), totals[ranks:]
    comm.enter(what)
    shape = (1 << (total - 1).bit_length(), *like.shape[1:])
    size = total * like.itemsize * (like.shape[1] if like.ndim > 1 else 1)
    for rank, part in enumerate(parts):
        if rank != me:
            comm.spread[rank] += part.nbytes
    if comm.window and not comm.rounds and size <= _MOST_SHARED_BYTES:
        found = _in_window(comm, comm.shared(shape, like.dtype), parts, table)
    else:
        found = _over_channels(comm, parts, table)
    found[me] = parts[me]
    return found, totals[ranks:]


def _in_window(
    comm: Communicator,
    buffer: np.ndarray,
    parts: Sequence[np.ndarray],
    table: list[list[int]],
) -> list[np.ndarray]:
    me, width = comm.rank, len(table[0])
    ends = [0, *itertools.accumulate(itertools.chain(*table))]
    for rank, part in enumerate(parts):
        if rank != me:
            buffer[ends[me * width + rank] : ends[me * width + rank + 1]] = part
    comm.meet()
    return [buffer[ends[n] : ends[n + 1]] for n in range(me, len(ends) - 1, width)]


def _over_channels(
    comm: Communicator, parts: Sequence[np.ndarray], table: list[list[int]]
) -> list[np.ndarray]:
    me, like = comm.rank, parts[0]
    found = [np.empty((row[me], *like.shape[1:]), like.dtype) for row in table]
    comm.connect(n for n, row in enumerate(table) if row[me] or table[me][n])
    for rank, row in enumerate(table):
        if table[me][rank]:
            comm.send(rank, parts[rank])
        if row[me]:
            comm.receive(rank, found[rank])
    comm.wait()
    # A window needs a barrier in every collective, since its halves alternate.
    if comm.window:
        comm.meet()
    return found


def objects_to_all(comm: Communicator, what: str, values: Sequence[Any]) -> list[Any]:
    """`all_to_all` for picklable objects. This rank's own value isn't copied."""
    me = comm.rank
    dumped = [b"" if n == me else pickle.dumps(x, 5) for n, x in enumerate(values)]
    found = all_to_all(comm, what, [np.frombuffer(x, "u1") for x in dumped])[0]
    return [
        values[me] if n == me else pickle.loads(x.data) for n, x in enumerate(found)
    ]
