"""Copies of a prepared matrix in another `Arrangement`, for fused chains and solvers.

A copy is either repeated on several groups of nodes, as ``diag(A, A)``, or renumbered in
METIS's order, as ``P A P.T``. The workers make it from A's blocks, and it is cached for
as long as A lives.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dask.task_spec import DataNode, List, TaskRef
from dask.typing import Key
from distributed import Future
from distributed.system import MEMORY_LIMIT

from dask_distspmm.array.blockwise import Form, block_nonzeros
from dask_distspmm.array.prepare import collected, with_statistics
from dask_distspmm.array.shares import layout_of
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, index_dtype
from dask_distspmm.plan.arrangement import Arrangement, Bounds, overlap
from dask_distspmm.plan.partition import BYTES_PER_NONZERO, partition
from dask_distspmm.runtime.cluster.names import PREPARED
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.local import stacked
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd.setup import finished, has_failed, kept


class Order(NamedTuple):
    """METIS's order of a square matrix."""

    arrangement: Arrangement
    #: For each rank, a future of the permutation: the old row at each new position.
    futures: Sequence[Future[np.ndarray]]


def arrangement_of(
    matrices: Sequence[Operand],
    lengths: Iterable[int],
    ranks: int,
    groups: Sequence[range] = (),
    width: int = 0,
) -> Arrangement:
    """Divide the rows of arrays of these ``lengths`` among the ranks of each group.

    A length is cut as in the first of the ``matrices`` that has it, or else evenly.
    ``width`` is the number of dense columns to divide among the ``groups``.
    """

    def bounds_for(count: int) -> Mapping[int, Bounds]:
        bounds = {n: tuple(n * r // count for r in range(count + 1)) for n in lengths}
        for A in reversed(matrices):
            layout = layout_of(A, count, evenly=bool(groups))
            bounds |= {layout.columns[-1]: layout.columns, layout.rows[-1]: layout.rows}
        return bounds

    counts = [len(group) for group in groups] or [ranks]
    return Arrangement.stacked([*map(bounds_for, counts)], ranks, width)


def why_not_renumbered(matrices: Sequence[Operand], cluster: ClusterState) -> str:
    """The reason that the matrices can't be renumbered, or "" if they can."""
    if cluster.ranks == 1:
        return "No rows travel."
    if len({length for A in matrices for length in A.shape}) > 1:
        return "Only square matrices of one size can be renumbered."
    if sum(block_nonzeros(matrices[0])) * BYTES_PER_NONZERO > MEMORY_LIMIT / 4:
        return "The client has too little memory for METIS."
    if not _has_metis():
        return "Another order needs pymetis, which is the 'reorder' extra."
    return ""


@functools.cache
def _has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def order_of(A: Operand, cluster: ClusterState) -> Order:
    """METIS's order of A. The first call computes it on the client, and caches it."""

    def make() -> Order:
        assert cluster.client
        parts, layer = partition(collected(A), cluster.network.sizes), Tasks(cluster)
        name = f"spmm-order-{uuid.uuid4().hex}"
        layer[name] = DataNode(name, parts.astype(np.min_scalar_type(cluster.ranks)))
        keys = [(name, rank) for rank in range(cluster.ranks)]
        for rank, key in enumerate(keys):
            layer.add(key, rank, _rows_by_part, TaskRef(name), stays=True)
        futures = finished(cluster.client.get(dict(layer), keys, sync=False))
        sizes = np.bincount(parts, minlength=cluster.ranks)
        bounds = {len(parts): (0, *sizes.cumsum().tolist())}
        arrangement = Arrangement((0,) * cluster.ranks, bounds, 0, len(parts))
        return Order(arrangement, [*futures.values()])

    def is_lost(order: Order) -> bool:
        return any(map(has_failed, order.futures))

    return kept(A, "order", cluster.identity, make, is_lost)


def _rows_by_part(parts: np.ndarray) -> np.ndarray:
    return parts.argsort(kind="stable").astype(index_dtype(len(parts)))


def arranged(
    A: Operand, arrangement: Arrangement, order: Order | None, cluster: ClusterState
) -> Operand:
    """The copy of A that multiplies arrays in ``arrangement``, with one block per rank."""

    def make() -> Operand:
        copy = _made(A, arrangement, order, cluster)
        return dataclasses.replace(copy, dtype=A.dtype)

    def is_lost(copy: Operand) -> bool:
        return any(has_failed(copy.peek(key)) for key in copy.keys())  # noqa: SIM118

    numbering = order and order.futures[0].key
    key = (cluster.identity, arrangement.layout(A.shape), numbering)
    return kept(A, "arranged", key, make, is_lost)


def _made(
    A: Operand, arrangement: Arrangement, order: Order | None, cluster: ClusterState
) -> Operand:
    """Build and persist the copy that `arranged` caches."""
    (height, width), layer = map(int, A.shape), Tasks(cluster)
    layer.token, name = uuid.uuid4().hex, f"{PREPARED}-{uuid.uuid4().hex}"
    form = Form(computing_dtype(A.dtype), on_device=A.on_device)
    tops = [0, *itertools.accumulate(map(int, A.chunks[0]))]
    spans = [*itertools.starmap(range, itertools.pairwise(tops))]
    orders = [layer.held(x) for x in order.futures] if order else [None] * cluster.ranks
    total, heights = width * arrangement.copies, []
    for rank, group in enumerate(arrangement.groups):
        rows, pieces = arrangement.rows(rank, height), []
        for i, span in enumerate(spans):
            if order or overlap(rows, span):
                home = i * cluster.ranks // len(spans)
                call = (
                    _piece_for_rank,
                    TaskRef((A.name, i, 0)),
                    span,
                    rows,
                    orders[home],
                )
                pieces.append(layer.add(layer.key("cut"), home, *call))
        key: Key = (name, rank, 0)
        how = (orders[rank], group * width, total, form)
        layer.add(key, rank, _rank_block, List(*pieces), *how, stays=True)
        heights.append(len(rows))
    blocks = form.array(name, {**layer, **layer.futures}, (tuple(heights), (total,)), A)
    return Operand.of(with_statistics(blocks.persist(), form))


def _piece_for_rank(
    chunk: Any, span: range, rows: range, order: np.ndarray | None
) -> Block:
    """The rows of a block that belong at the new positions ``rows``.

    The block holds A's rows in ``span``. Without an ``order``, rows keep their positions.
    """
    block = Block.of_valid_csr(chunk).to_host()
    if order is None:
        both = overlap(span, rows)
        return block.rows(both.start - span.start, both.stop - span.start)
    wanted = order[rows.start : rows.stop]
    wanted = wanted[slice(*wanted.searchsorted([span.start, span.stop]))]
    return Block.of_valid_csr(block.to_scipy()[wanted - span.start])


def _rank_block(
    pieces: Sequence[Block], order: np.ndarray | None, left: int, width: int, form: Form
) -> Any:
    """Stack a rank's pieces, and renumber their columns by ``order``.

    The columns are shifted by ``left``, which is where this group's copy of A starts.
    """
    none = Block.of_valid_csr(scipy.sparse.csr_array((0, width), dtype=form.dtype))
    block, kind = stacked(pieces or [none]), index_dtype(width)
    indices = block.indices.astype(kind) + kind.type(left)
    if order is not None:
        positions = np.empty(len(order), kind)
        positions[order] = np.arange(len(order))
        indices = positions[indices]
    shape = (block.shape[0], width)
    matrix = Block.of(block.indptr, indices, block.data, shape).to_scipy(copy=True)
    matrix.sort_indices()
    return form.chunk(Block.of_valid_csr(matrix))
