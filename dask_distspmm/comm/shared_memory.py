"""Hand a message to a worker on the same host by telling it where the rows lie.

A *loan* describes an array in shared memory, and `kernels.shared_memory` says how long it
stays valid. Rows on the host are read in place. Rows on a GPU are copied from device to
device, through CUDA IPC.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.comm.calls import Elsewhere, arrays_of, map_rows, row_bytes
from dask_distspmm.kernels import memory
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.shared_memory import DeviceLoan, Loan


class Unmappable(Exception):
    """A peer's memory can't be opened, though it seems to be on this host."""


def _is_dense_on_device(array: Any) -> bool:
    return is_on_device(array) and hasattr(array, "strides")


def _segment_of(array: Any) -> Any:
    return (backend(True) if _is_dense_on_device(array) else memory).segment_of(array)


def is_private(array: Any) -> bool:
    """Whether an array is large enough to share, and isn't in shared memory yet."""
    is_dense = type(array) is np.ndarray or _is_dense_on_device(array)
    large = is_dense and array.nbytes >= memory.LEAST_SHARED_BYTES
    return large and not array.dtype.hasobject and not _segment_of(array)


def has_to_copy(message: Any) -> bool:
    return any(map(is_private, arrays_of(message)))


def is_small(message: Any) -> bool:
    """Whether a message is in host memory, and small enough that copying it is cheap."""
    on_host = all(type(array) is np.ndarray for array in arrays_of(message))
    return on_host and row_bytes(message) < memory.LEAST_SHARED_BYTES


def copied(spare: Callable[[], int], message: Any) -> Any:
    """A message with its large arrays copied to shared memory, where that is available."""

    def copy(array: Any) -> Any:
        if not is_private(array):
            return array
        if is_on_device(array):
            with contextlib.suppress(OSError):
                return backend(True).shared_copy(array)
            return array
        with memory.sharing():
            room = memory.empty(array.shape, array.dtype, spare())
        if not memory.segment_of(room):
            return array
        room[...] = array
        return room

    return map_rows(copy, message)


def lent(message: Any) -> Any:
    """A message with its shared arrays replaced by loans; None if it has no such array."""

    def loan(array: Any) -> Any:
        segment = _segment_of(array)
        return segment.loan(array) if segment and array.size else array

    message = map_rows(loan, message)
    has_loans = any(isinstance(x, Loan | DeviceLoan) for x in arrays_of(message))
    return message if has_loans else None


def waits_for_device(message: Any) -> bool:
    """Whether `borrowed` would block on a copy between GPUs."""
    return any(isinstance(x, DeviceLoan) for x in arrays_of(message))


def borrowed(message: Any) -> Any:
    def borrow(x: Any) -> Any:
        if isinstance(x, DeviceLoan):
            return backend(True).fetched(x)
        return x.open() if isinstance(x, Loan) else x

    try:
        return map_rows(borrow, message)
    except OSError as error:
        raise Unmappable(error) from None


def post(chunk: Any) -> bytes | None:
    """The pickled loan of a result, which the scheduler passes to the result's readers.

    That saves each reader a request, which would cost more than a small product.
    """
    segment = memory.segment_of(chunk)
    return pickle.dumps(segment.loan(chunk)) if segment else None


def opened(tile: Any) -> Any:
    """A local tile as it is, or a posted one mapped. Any other raises `Unmappable`."""
    if not isinstance(tile, Elsewhere):
        return tile
    if not tile.posted:
        raise Unmappable(f"{tile.key} isn't posted")
    return borrowed(pickle.loads(tile.posted))
