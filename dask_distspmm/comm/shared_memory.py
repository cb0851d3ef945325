"""Hand a message to a worker on the same host by telling it where the rows lie.

`kernels.shared_memory` has the rule for how long such a loan is good.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.comm.calls import Elsewhere, arrays_of, map_rows, row_bytes
from dask_distspmm.kernels import memory
from dask_distspmm.kernels.shared_memory import Loan


class Unmappable(Exception):
    """A peer's memory can't be opened, though it seems to be on this host."""


def is_private(array: Any) -> bool:
    """Whether it is worth sharing, and isn't shared yet."""
    large = type(array) is np.ndarray and array.nbytes >= memory.LEAST_SHARED_BYTES
    return large and not array.dtype.hasobject and not memory.segment_of(array)


def has_to_copy(message: Any) -> bool:
    return any(map(is_private, arrays_of(message)))


def is_small(message: Any) -> bool:
    """Whether it is in host memory, and a copy of it costs next to nothing."""
    on_host = all(type(array) is np.ndarray for array in arrays_of(message))
    return on_host and row_bytes(message) < memory.LEAST_SHARED_BYTES


def copied(spare: Callable[[], int], message: Any) -> Any:
    """With its large arrays in shared memory, as far as there is any."""

    def copy(array: Any) -> Any:
        if not is_private(array):
            return array
        with memory.sharing():
            room = memory.empty(array.shape, array.dtype, spare())
        if not memory.segment_of(room):
            return array
        room[...] = array
        return room

    return map_rows(copy, message)


def lent(message: Any) -> Any:
    """With a `Loan` for each array that lies in shared memory; None if none does."""

    def loan(array: Any) -> Any:
        segment = memory.segment_of(array)
        return segment.loan(array) if segment and array.size else array

    message = map_rows(loan, message)
    return message if any(isinstance(x, Loan) for x in arrays_of(message)) else None


def borrowed(message: Any) -> Any:
    try:
        return map_rows(lambda x: x.open() if isinstance(x, Loan) else x, message)
    except OSError as error:
        raise Unmappable(error) from None


def post(chunk: Any) -> bytes | None:
    """Where a result lies, for the scheduler to tell the tasks that will read it.

    That spares each a request, which costs more than a small product.
    """
    segment = memory.segment_of(chunk)
    return pickle.dumps(segment.loan(chunk)) if segment else None


def opened(tile: Any) -> Any:
    """A tile that is at hand or has been posted. Raises `Unmappable` for any other."""
    if not isinstance(tile, Elsewhere):
        return tile
    if not tile.posted:
        raise Unmappable(f"{tile.key} isn't posted")
    return borrowed(pickle.loads(tile.posted))
