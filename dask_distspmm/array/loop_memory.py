"""Estimate whether a loop fits in its workers' memory, before it starts.

Dask can spill nothing that a running rank holds, so a loop that doesn't fit is refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from dask.utils import format_bytes
from distributed import Future
from distributed.system import MEMORY_LIMIT

from dask_distspmm.array.blockwise import block_nonzeros
from dask_distspmm.compat import dask_layers
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.plan.room import check_fits, usable_in_a_loop
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import configured_memory

#: A Dask argument of a loop is held three times: as Dask's own chunks, as the rank's tile,
#: and as a copy of the tile.
ARGUMENT_COPIES = 3
#: The bytes for each of a rank's rows: its index pointer in each copy of A, and its routes.
_ROW_BYTES = 40


class Needs(NamedTuple):
    """What a loop's function will need, as far as its caller knows beforehand."""

    #: Whether it multiplies by A's transpose too.
    both_ways: bool = False
    #: The item size of the dense operands, if it may be larger than that of A's values.
    itemsize: int = 0
    #: The least bytes of dense arrays that all ranks hold together.
    dense: float = 0
    #: The bytes of arrays that each rank holds whole.
    whole: float = 0
    #: Which routes to plan: "rows" if it has no ``A @ X``, whose partial sums are slow to
    #: plan, and "none" if it has no product at all.
    routes: Literal["all", "rows", "none"] = "all"
    #: The advice to give if it doesn't fit, where the usual advice doesn't apply.
    cure: str = ""

    def matrix_bytes(self, nnz: Any, rows: Any, dtype: np.dtype[Any]) -> Any:
        """The bytes that a rank holds for ``nnz`` nonzeros of A in so many ``rows``."""
        size = computing_dtype(dtype).itemsize
        stored, wide = 4 + size, max(size, self.itemsize)
        # Dask's blocks, and their form for the kernel. A transpose is made from a copy.
        each = stored + (4 + wide) + self.both_ways * (2 * stored + 4 + 4 + wide)
        return nnz * each + rows * _ROW_BYTES * (1 + self.both_ways)


def rank_room(cluster: ClusterState, on_device: bool) -> float:
    """The bytes that a loop may fill on each worker, or with no cluster in this process."""
    if on_device:
        return usable_in_a_loop(cluster.limits(on_device)[1], on_device)
    limit = min(cluster.memory) if cluster.client else MEMORY_LIMIT
    return min(usable_in_a_loop(limit, on_device), configured_memory())


def largest_share(
    nonzeros: np.ndarray, rows: Sequence[int], dtype: np.dtype[Any], needs: Needs
) -> float:
    """The bytes on the fullest rank, given each rank's nonzeros and the row boundaries."""
    heights = np.diff(rows)
    dense = needs.dense * heights / max(rows[-1], 1) + needs.whole
    return float((needs.matrix_bytes(nonzeros, heights, dtype) + dense).max())


def check(size: float, cluster: ClusterState, needs: Needs, room: float) -> None:
    """Raise an error if a rank's ``size`` in bytes is more than its ``room``."""
    dense = min(needs.dense / cluster.ranks + needs.whole, size)
    cure = "use A @ X, which streams" if dense < size / 2 else "use fewer vectors"
    held = f"{format_bytes(int(dense))} of dense arrays beside its copies of A"
    check_fits("a loop", held, size, room, needs.cure or f"{cure}, or more workers")


def even_share(A: Operand, cluster: ClusterState, needs: Needs, room: float) -> float:
    """The bytes on each rank if all got equal shares. A needn't be prepared yet.

    A lazy A is read to count its nonzeros, but only if the count decides whether it fits
    ``room``.
    """
    count, (height, width) = cluster.ranks, A.shape

    def share(nnz: float) -> float:
        rows = 0 if math.isnan(height) else height
        shared = needs.matrix_bytes(nnz, rows, A.dtype) + needs.dense
        return float(shared / count + needs.whole)

    if (nnz := known_nonzeros(A, cluster)) is not None:
        return share(nnz)
    if room == math.inf or share(0) > room or share(height * width) <= room:
        return share(0)
    return share(sum(block_nonzeros(A, dense_too=True)))


def known_nonzeros(A: Operand, cluster: ClusterState) -> float | None:
    """A's nonzeros, or None if A would have to be read to count them.

    For persisted chunks without statistics, the count is estimated from their bytes.
    """
    A = A.untransposed()[0]
    if A.known:
        return sum(block_nonzeros(A))
    if source := dask_layers.sliced_from(A.graph, A.name, is_sparse):
        return _stored(source[1])
    total = 0.0
    for key in A.keys():  # noqa: SIM118
        chunk = A.origin(key)
        if is_sparse(chunk):
            total += _stored(chunk)
        elif isinstance(chunk, Future) and chunk.key in cluster.sizes and A.future(key):
            total += cluster.sizes[chunk.key] / (4 + A.dtype.itemsize)
        else:
            return None
    return total


def _stored(chunk: Any) -> int:
    return int(chunk.data.size if is_on_device(chunk) else chunk.nnz)
