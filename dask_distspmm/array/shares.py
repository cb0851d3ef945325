"""Divide a matrix's rows among the ranks of a loop, and check that the loop fits.

`spmd`, the solvers and fused chains all start here. `checked_request` prepares A if
needed and describes the division, and `set_up` has the workers build their local
matrices. The rest tells whether a matrix is in memory, and how much room it leaves.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from distributed import Future

from dask_distspmm.array import loop_memory
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.prepare import footprint_of, prepared_in
from dask_distspmm.array.rechunk import rechunk_rows
from dask_distspmm.compat import dask_layers
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.plan.cuts import UNEVEN
from dask_distspmm.plan.layout import Layout
from dask_distspmm.plan.selector import Wishes
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd.launch import Shared
from dask_distspmm.runtime.spmd.setup import Request, Shares, kept

NO_NEEDS = Needs()


def shared_out(A: da.Array, needs: Needs) -> Shared:
    """Check that a loop on A fits, and set up each rank's share."""
    return set_up(checked_request(A, needs=needs))


def checked_request(
    A: da.Array,
    on_device: bool = False,
    row_cost: float = 0,
    needs: Needs = NO_NEEDS,
    uneven: bool = False,
    may_round: bool = False,
) -> Request:
    """The request to set up A for a loop. Raises an error if the loop wouldn't fit.

    With ``uneven``, the ranks don't all get the same number of rows. Only with
    ``may_round`` can rows be sent as bfloat16.
    """
    wishes, operand = Options.resolve({}).wishes, Operand.of(A)
    wishes = wishes if may_round else dataclasses.replace(wishes, wire="exact")
    if needs.routes != "all":
        wishes = dataclasses.replace(wishes, move="rows", granularity="fine")
    cluster = _cluster_state(operand)
    room = loop_memory.rank_room(cluster, operand.on_device)
    share = loop_memory.even_share(operand, cluster, needs, room)
    loop_memory.check(share, cluster, needs, room)
    operand = in_row_blocks(A, cluster)
    layout = layout_of(operand, cluster.ranks, row_cost)
    if operand.known:
        loop_memory.check(
            _largest_share(operand, layout.rows, needs), cluster, needs, room
        )
    layout = layout.unequal() if uneven else layout
    request = request_for(operand, layout, cluster, wishes, on_device)
    return request._replace(has_routes=needs.routes != "none")


def request_for(
    A: Operand, layout: Layout, cluster: ClusterState, wishes: Wishes, on_device: bool
) -> Request:
    """The request to set up A in a given ``layout``, without any check."""
    shares = functools.cache(functools.partial(_shares, A, layout, cluster))
    return Request(A, layout, shares, cluster, wishes, on_device or A.on_device)


def set_up(request: Request) -> Shared:
    """Have the workers build their local matrices, unless they have them already."""
    source = request.A if request.A.known else request.share_out().source
    return Shared(source, request.setup(), request.cluster)


def in_row_blocks(A: da.Array, cluster: ClusterState) -> Operand:
    """A if its blocks suit these workers, or else a copy that is prepared for them.

    A prepared matrix caches such copies: one of itself, and one of its transpose.
    """
    operand = Operand.of(A)
    if is_shared_out(operand, cluster.ranks):
        return operand
    plain, transposed = operand.untransposed()

    def is_stale(found: tuple[Any, Operand]) -> bool:
        return bool(found[0] != cluster.identity)

    def make() -> tuple[Any, Operand]:
        return cluster.identity, Operand.of(prepared_in(A, "auto"))

    _, copy = kept(plain, "prepared", transposed, make, is_stale)
    return dataclasses.replace(copy, dtype=A.dtype)


def is_shared_out(A: Operand, count: int) -> bool:
    """Whether A's blocks can go to ``count`` ranks without being prepared again."""
    is_prepared = A.known and len(A.known.needs) == count
    is_in_rows = len(A.chunks[1]) == 1 and not math.isnan(sum(A.shape))
    return bool(is_in_rows and (is_prepared or count == 1))


def layout_of(
    A: Operand, count: int, row_cost: float = 0, evenly: bool = False
) -> Layout:
    """Which of A's rows each of ``count`` ranks owns.

    Ranks get whole blocks. With a ``row_cost``, or with ``evenly``, blocks are cut where
    whole ones would give the ranks unequal work.
    """
    tops = np.cumsum([0, *A.chunks[0]])
    is_recut = (row_cost or evenly) and A.known
    costs = _nonzeros_above(A) + row_cost * tops if is_recut else None
    return Layout.of(tops, int(A.shape[1]), count, costs)


def _nonzeros_above(A: Operand) -> np.ndarray:
    """The number of nonzeros above each block, followed by the total."""
    assert A.known
    footprints = A.known.footprints
    return np.cumsum([0, *(footprints[i, 0].nnz for i in range(len(A.chunks[0])))])


def _largest_share(A: Operand, rows: Sequence[int], needs: Needs) -> float:
    """The bytes on the fullest rank, if the ranks start at these ``rows``."""
    tops = np.cumsum([0, *A.chunks[0]])
    nonzeros = np.diff(np.interp(rows, tops, _nonzeros_above(A)))
    return loop_memory.largest_share(nonzeros, rows, A.dtype, needs)


def _shares(A: Operand, layout: Layout, cluster: ClusterState) -> Shares:
    """Each rank's blocks, as tasks.

    A block that two ranks share is cut in two. A rank with no rows gets an empty block.
    """
    tops, width = np.cumsum([0, *A.chunks[0]]), layout.columns[-1]
    cuts, old = np.union1d(tops, layout.rows), len(A.chunks[0])
    pins = [cluster.pin(i * layout.ranks // old) for i in range(old)]
    source, tasks = rechunk_rows(A, np.diff(cuts).tolist() or [0], pins)
    none = scipy.sparse.csr_array((0, width), dtype=computing_dtype(A.dtype))
    empty = (Task(None, Block.of_valid_csr, none), 0, footprint_of(none))
    blocks: list[Any] = []
    for rank, span in enumerate(itertools.pairwise(layout.rows)):
        own = []
        for n in range(*cuts.searchsorted(span)):
            parent = int(tops.searchsorted(cuts[n], "right")) - 1
            footprint = A.known and A.known.footprints[parent, 0]
            own.append((tasks[n], int(cuts[n + 1] - cuts[n]), footprint))
        blocks += [(task, rank, *about) for task, *about in own or [empty]]
    return Shares(source, blocks)


def room_of(A: da.Array) -> float:
    """The bytes that a loop on A may fill on each rank."""
    return device_and_host_room(A)[0]


def device_and_host_room(A: da.Array) -> tuple[float, float]:
    """`room_of`, and the room in host memory, which differs if A is on GPUs."""
    operand = Operand.of(A)
    room = functools.partial(loop_memory.rank_room, _cluster_state(operand))
    return room(operand.on_device), room(False)


def room_in_a_loop(A: da.Array, needs: Needs) -> float:
    """The bytes that the fullest rank would have left in a loop on A.

    The result is negative if A doesn't fit, or isn't in memory yet.
    """
    if not is_in_memory(operand := Operand.of(A)):
        return -math.inf
    cluster, room = _cluster_state(operand), room_of(A)
    count = cluster.ranks
    if operand.known and is_shared_out(operand, count):
        return room - _largest_share(operand, layout_of(operand, count).rows, needs)
    share = loop_memory.even_share(operand, cluster, needs, room)
    return room - share * (UNEVEN if count > 1 else 1)


def is_in_memory(A: Operand) -> bool:
    """Whether A is persisted or held by the client, or is a multiple of such a matrix."""
    plain = A.untransposed()[0]
    chunks = map(plain.origin, plain.keys())
    return all(isinstance(x, Future) or is_sparse(x) for x in chunks) or bool(
        dask_layers.sliced_from(plain.graph, plain.name, is_sparse)
    )


def held_parts(A: Operand) -> list[Operand]:
    """Matrices in memory that together have an entry wherever A has one.

    That is A itself if it is in memory, or else the operands that `note_parts` recorded.
    The list is empty if no such matrices are known.
    """
    plain = A.untransposed()[0]
    if is_in_memory(plain):
        return [plain]
    own, first = map(plain.graph.layers.get, (plain.name, plain.pattern))
    noted = getattr(own, "held_parts", getattr(first, "held_parts", ()))
    parts = [Operand(plain.graph, *each) for each in noted]
    return parts if all(map(is_in_memory, parts)) else []


def note_parts(result: Any, matrices: Sequence[da.Array]) -> None:
    """Note that ``result`` has entries only where one of the ``matrices`` has.

    ``D - A`` is an example. `held_parts` reads the note, so that such a result can be in
    a fused chain.
    """
    if all(found := [held_parts(Operand.of(x)) for x in matrices]):
        parts = {x.name: (x.name, x.chunks, x.dtype) for x in itertools.chain(*found)}
        result.dask.layers[result.name].held_parts = [*parts.values()]


def futures_of(operand: Operand) -> list[Future[Any]]:
    """The futures of the persisted chunks that the operand is made from."""
    operand = operand.untransposed()[0]
    return [x for x in map(operand.origin, operand.keys()) if isinstance(x, Future)]


def _cluster_state(operand: Operand) -> ClusterState:
    return cluster_state(futures_of(operand), on_device=operand.on_device)
