"""Whether a product of sparse blocks will fit in memory, found before it is made.

Its size can't be told from its operands' sizes: one full column makes ``A @ A.T`` dense.
So each task counts its multiplications, which bound the result's entries. If that bound
is near the memory limit, the task computes a sample of rows for a better estimate.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from distributed import get_worker

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.room import check_fits, usable
from dask_distspmm.runtime.resources import configured_memory, host_limit

#: The rows in that sample: few enough to cost little beside the product.
_SAMPLED_ROWS = 32
#: A chunk of fewer bytes isn't worth the scan of the worker's tasks in `Limits.kept`.
_NEGLIGIBLE = 1 << 16
_PRODUCT = "the product of these sparse matrices"
_INSTEAD = "or, if it is only to be multiplied again, write A @ (B @ X) for (A @ B) @ X"

#: The estimated bytes of each product that a thread of this process is computing.
_making: list[float] = []
_turn = threading.Condition()
#: Outside a worker: the chunks that are still in use, by their array's name and their id.
_alive = weakref.WeakValueDictionary[tuple[str, int], Any]()


class Limits(NamedTuple):
    """The operations of a sparse product, each with a check that its result fits."""

    #: The name of the result's array.
    name: str
    #: How many blocks of a chunk's size have to fit at once. Two always do: the chunk, and
    #: what the next task or a spill makes of it. The previous chunk and a term of the sum
    #: may too.
    copies: int

    def multiplied(self, left: Block, right: Block) -> Block:
        room, most = self._room(left), algebra.most_per_row(left, right)
        size = _size(left, right, most, room)
        _check_rows(left.shape[0], size, room)
        with _reserved(size, room):
            return algebra.multiplied(left, right, most)

    def added(self, terms: Sequence[Block]) -> Block:
        total = algebra.added(terms)
        if len(terms) > 1:
            _check_rows(total.shape[0], total.nbytes, self._room(total))
        return total

    def kept(self, chunk: Any) -> Any:
        """Return the chunk, or raise an error if the result's chunks fill this worker."""
        if (size := sizeof(chunk)) >= _NEGLIGIBLE:
            size, limit = size + self._held(chunk), _limit(Block.of_valid_csr(chunk))
            cure = (
                f"store it with dsp.to_zarr, reduce it, or use more workers; {_INSTEAD}"
            )
            check_fits(_PRODUCT, "the chunks made so far", size, limit, cure)
        return chunk

    def _room(self, block: Block) -> float:
        return usable(_limit(block)) / self.copies

    def _held(self, chunk: Any) -> int:
        """The bytes of the result's other chunks that this process holds."""
        try:
            tasks = list(get_worker().state.tasks.values())
        except ValueError:
            with _turn:
                others = [x for (name, _), x in _alive.items() if name == self.name]
                _alive[self.name, id(chunk)] = chunk
            return sum(map(sizeof, others))
        own = (t for t in tasks if isinstance(t.key, tuple) and t.key[0] == self.name)
        return sum(task.nbytes or 0 for task in own if task.state == "memory")


def _check_rows(height: int, size: float, room: float) -> None:
    """Raise an error, which suggests a block height, if ``size`` is more than ``room``."""
    rows = max(int(min(room / max(size, 1) / 4, 1) * height), 1)
    cure = (
        "to store or reduce it a chunk at a time, give the left operand fewer rows in "
        f"each, with .rechunk({{0: {rows}}}); {_INSTEAD}"
    )
    check_fits(_PRODUCT, f"{height:,} of its rows", size, room, cure)


def _limit(block: Block) -> float:
    limit = backend(True).device_memory() if block.on_device else host_limit()
    return float(min(limit, configured_memory()))


def _size(left: Block, right: Block, most: np.ndarray, room: float) -> float:
    """Estimate the bytes of ``left @ right``, whose rows have at ``most`` so many entries.

    The bound from ``most`` is enough if it is far below ``room``. Otherwise rows are
    sampled.
    """
    # A GPU may hold the result in double precision too.
    per_entry = 4 + left.data.itemsize * (3 if left.on_device else 1)
    if (bound := per_entry * float(most.sum())) < room / 4:
        return bound
    evenly = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * most.sum()
    rows = most.cumsum().searchsorted(evenly, "right")
    # Multiply the patterns and not the values, so that no sum happens to cancel.
    sample = _pattern(algebra.taken(left, 0, rows))
    made = algebra.multiplied(sample, _pattern(right), most[rows]).to_host()
    return bound * float(np.mean(np.diff(made.indptr) / most[rows]))


def _pattern(block: Block) -> Block:
    return algebra.with_values(block, namespace(block.data).full(block.nnz, True))


@contextlib.contextmanager
def _reserved(size: float, most: float) -> Iterator[None]:
    """Wait until ``size`` bytes fit beside the other threads' products, within ``most``."""
    with _turn:
        _turn.wait_for(lambda: sum(_making) + size <= most)
        _making.append(size)
    try:
        yield
    finally:
        with _turn:
            _making.remove(size)
            _turn.notify_all()
