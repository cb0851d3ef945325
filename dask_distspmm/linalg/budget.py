"""Choose a solver's basis or batch size to fit in memory, before it makes any vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import futures_of

from dask_distspmm.array.loop_memory import Needs, rank_room
from dask_distspmm.array.shares import room_of
from dask_distspmm.linalg.spaces import double_of
from dask_distspmm.plan.room import check_fits
from dask_distspmm.runtime.cluster.state import ClusterState, current_client
from dask_distspmm.runtime.resources import configured_memory, host_limit
from dask_distspmm.runtime.spmd.share import Share, context_of

#: Copies of the projected matrix that its eigendecomposition takes, and more for each
#: rank.
_PROJECTIONS, _PROJECTIONS_PER_RANK = 7, 2
#: The bytes of indices that are kept for each row that is sent or received.
_ROUTE_BYTES = 32
#: A worker may hold a whole operand from the client, its product, and copies on the way.
TASK_COPIES = 5


class MemoryUse(NamedTuple):
    """What a solver holds at its peak, for one choice of its sizes."""

    dtype: np.dtype[Any]
    #: How many vectors are as long as X in ``A @ X``, and how many as long as the
    #: product.
    vectors: float
    images: float
    #: The most columns in one product.
    width: int
    #: The order of its largest small square matrix, such as Lanczos's projection.
    projection: int = 0

    def bytes(self, length: int, height: int, ranks: int = 1) -> float:
        copies = _PROJECTIONS + _PROJECTIONS_PER_RANK * ranks
        small = copies * self.projection**2 * double_of(self.dtype).itemsize
        numbers = self.vectors * length + self.images * height
        return numbers * self.dtype.itemsize + small


@dataclass(frozen=True)
class SolverBudget:
    """The memory that a solver may use. A subclass says what a `MemoryUse` costs."""

    #: For the error: the public function's name, and what its caller can change.
    function: str
    cure: str
    #: The bytes that a process may fill.
    room: float

    def choice(self, options: Sequence[MemoryUse]) -> int:
        """The index of the first option that fits. On ranks, this is a collective."""
        sizes = self.sizes(options)
        least = options[int(sizes.argmin())]
        held = f"{least.vectors + least.images:.0f} vectors in {least.dtype}"
        check_fits(self.function, held, sizes.min(), self.room, self.cure)
        return int((sizes <= self.room).argmax())

    def sizes(self, options: Sequence[MemoryUse]) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class RankBudget(SolverBudget):
    """The budget of a rank, which holds its rows of the vectors and its share of A."""

    A: Share
    both_ways: bool = False
    #: Bytes that this rank holds besides.
    held: float = 0

    def sizes(self, options: Sequence[MemoryUse]) -> np.ndarray:
        return self.A.allreduce(np.array([*map(self._bytes, options)]), "max")

    def _bytes(self, option: MemoryUse) -> float:
        A, itemsize = self.A, option.dtype.itemsize
        local, nnz = context_of(A).local, sum(x.nnz for x in context_of(A).blocks)
        matrix = Needs(self.both_ways, itemsize).matrix_bytes(nnz, A.shape[0], A.dtype)
        # A's own blocks stay beside a renumbered copy.
        if renumberer := context_of(A).renumberer:
            matrix += nnz * (4 + A.dtype.itemsize) + renumberer.nbytes
        # The node's halo buffer is double-buffered. Between nodes, messages add copies.
        travelling = max(local.product.height, local.transposed.height * self.both_ways)
        copies = 2 if len(local.nodes) == 1 else 4
        buffers = travelling * (copies * option.width * itemsize + _ROUTE_BYTES)
        own = option.bytes(A.columns.stop - A.columns.start, A.shape[0], A.ranks)
        return float(matrix + buffers + own + self.held)


@dataclass(frozen=True)
class ClientBudget(SolverBudget):
    """The budget of a client that holds whole vectors and multiplies by Dask graphs."""

    length: int
    #: The bytes that a worker may fill; None if the tasks run in this process.
    worker_room: float | None

    @classmethod
    def of(cls, function: str, cure: str, A: da.Array, length: int) -> ClientBudget:
        if current_client(futures_of(A)) is None:
            on_host = rank_room(ClusterState(), on_device=False)
            return cls(function, cure, on_host, length, None)
        room = min(host_limit(), configured_memory())
        return cls(function, cure, room, length, room_of(A))

    def choice(self, options: Sequence[MemoryUse]) -> int:
        first = 0
        if self.worker_room is not None:
            sizes = np.array([*map(self._in_tasks, options)])
            held = f"copies of {options[-1].width} whole vectors for its tasks"
            check_fits(self.function, held, sizes[-1], self.worker_room, self.cure)
            first = int((sizes <= self.worker_room).argmax())
        return first + super().choice(options[first:])

    def sizes(self, options: Sequence[MemoryUse]) -> np.ndarray:
        is_here = self.worker_room is None
        return np.array(
            [x.bytes(self.length, 0) + is_here * self._in_tasks(x) for x in options]
        )

    def _in_tasks(self, option: MemoryUse) -> float:
        return TASK_COPIES * self.length * option.width * option.dtype.itemsize
