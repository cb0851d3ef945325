"""Whether a solver runs on the copy of A in METIS's order. It is priced as a chain."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from dask_distspmm.array import arranged, loop_memory, shares
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.plan.chain import (
    NO_ROOM,
    Chain,
    ChainWishes,
    Products,
    select_chain,
)
from dask_distspmm.plan.plan import Choice
from dask_distspmm.runtime.decision import shares_memory
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd.launch import Renumbered, Shared
from dask_distspmm.runtime.spmd.setup import Request

#: The hops that a solver is priced for. Well-conditioned matrices take tens, and meshes,
#: where an order gains the most, hundreds or thousands. A low guess keeps METIS from
#: running where it wouldn't pay, and a large gain shows even so.
EXPECTED_HOPS = 100
#: Besides its iterations, a solver checks A's symmetry and its own result.
_CHECKS = 2


class Solve(NamedTuple):
    """What is known of one beforehand. Arrays are counted in vectors as long as A."""

    #: As many as ``maxiter`` allows, and the columns of each.
    most_hops: int
    width: int
    #: Those that move between the two orders: arguments, random starts and results.
    ends: int
    #: Those that it holds if memory allows.
    held: float


def set_up(request: Request, solve: Solve, needs: Needs, is_kept: bool) -> Shared:
    """``request`` is for A in its own order, and ``is_kept`` if the user prepared it."""
    wish, cluster = Options.resolve({}).chain.order, request.cluster
    why = "As asked." if wish == "keep" else None
    if why := why or arranged.why_not_renumbered([request.A], cluster):
        choice = Choice("keep", why)
    else:
        choice = _choose(request, _chain(request, solve, needs, is_kept), wish)
    if choice.value == "keep":
        shared = shares.set_up(request)
    else:
        order = Renumbered(request.layout, *arranged.order_of(request.A, cluster))
        shared = shares.set_up(_in_order(request))._replace(order=order)
    plan = shared.setup.plan
    plan = dataclasses.replace(plan, choices={"order": choice, **plan.choices})
    return shared._replace(setup=shared.setup._replace(plan=plan))


def _choose(request: Request, chain: Chain, wish: str) -> Choice:
    (usual,) = chain.products

    def renumbered() -> Chain:
        copy = _in_order(request)
        products = [usual._replace(rows=copy.planned().rows)]
        return dataclasses.replace(chain, products=products, skew=copy.layout.skew)

    way, choices = select_chain(chain, ChainWishes(True, 1, wish), renumbered)
    return choices["order"] if way else Choice("keep", NO_ROOM)


def _in_order(request: Request) -> Request:
    """For the renumbered copy, which is made the first time."""
    A, _, _, cluster, wishes, on_device, _ = request
    order = arranged.order_of(A, cluster)
    copy = arranged.arranged(A, order.arrangement, order, cluster)
    layout = order.arrangement.layout(A.shape)
    return shares.request_for(copy, layout, cluster, wishes, on_device)


def _chain(request: Request, solve: Solve, needs: Needs, is_kept: bool) -> Chain:
    A, cluster, on_device = request.A, request.cluster, request.on_device
    hops, size = min(solve.most_hops, EXPECTED_HOPS) + _CHECKS, needs.itemsize
    nnz, held = (
        loop_memory.known_nonzeros(A, cluster) or 0,
        solve.held * size * A.shape[0],
    )
    return Chain(
        products=[
            Products(hops, A.shape, nnz, solve.width * size, request.planned().rows)
        ],
        # Each iteration passes over its vectors, and reduces about twice.
        steps=2 * hops,
        reductions=2 * hops,
        step_bytes=hops * held,
        chunks=cluster.ranks,
        columns=1,
        ends=np.diff(request.layout.rows) * float(solve.ends * size),
        end_traffic=np.zeros((cluster.ranks, cluster.ranks)),
        matrix_bytes=needs.matrix_bytes(nnz, A.shape[0], A.dtype),
        dense_bytes=held,
        room=loop_memory.rank_room(cluster, on_device),
        skew=request.layout.skew,
        network=cluster.network,
        threads=cluster.threads_per_worker,
        shares_memory=shares_memory(cluster.network, on_device),
        has_cluster=True,
        nnz=nnz,
        unprepared=0,
        is_kept=is_kept,
    )
