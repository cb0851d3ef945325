"""Decide whether a solver runs on a copy of A that is renumbered in METIS's order.

The solve is described as a chain of products, so that `select_chain` can price both
orders.
"""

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

#: The number of products that a solve is assumed to take. Well-conditioned matrices take
#: tens, and meshes, which gain the most from an order, hundreds or thousands. A low guess
#: keeps METIS from running where it wouldn't pay, and a large gain shows even so.
EXPECTED_HOPS = 100
#: The products beside its iterations, with which a solver checks A's symmetry and its
#: result.
_CHECKS = 2


class Solve(NamedTuple):
    """What is known of a solve beforehand. Arrays are counted in vectors as long as A."""

    #: The most products that ``maxiter`` allows, and the dense columns in each.
    most_hops: int
    width: int
    #: The vectors to permute between the two orders: arguments, random starts and results.
    ends: int
    #: The vectors that the solver holds, if memory allows.
    held: float


def set_up(request: Request, solve: Solve, needs: Needs, is_kept: bool) -> Shared:
    """Set up A for a solve in the better order, and note the choice in the plan.

    ``request`` is for A in its own order. ``is_kept`` says that the user prepared A, so
    that a renumbered copy will serve later solves too.
    """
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
        shared = shares.set_up(_renumbered_request(request))._replace(order=order)
    plan = shared.setup.plan
    plan = dataclasses.replace(plan, choices={"order": choice, **plan.choices})
    return shared._replace(setup=shared.setup._replace(plan=plan))


def _choose(request: Request, chain: Chain, wish: str) -> Choice:
    (usual,) = chain.products

    def renumbered() -> Chain:
        copy = _renumbered_request(request)
        products = [usual._replace(rows=copy.planned().rows)]
        return dataclasses.replace(chain, products=products, skew=copy.layout.skew)

    way, choices = select_chain(chain, ChainWishes(True, 1, wish), renumbered)
    return choices["order"] if way else Choice("keep", NO_ROOM)


def _renumbered_request(request: Request) -> Request:
    """The request for A's renumbered copy, which the first call makes."""
    A, _, _, cluster, wishes, on_device, _ = request
    order = arranged.order_of(A, cluster)
    copy = arranged.arranged(A, order.arrangement, order, cluster)
    layout = order.arrangement.layout(A.shape)
    return shares.request_for(copy, layout, cluster, wishes, on_device)


def _chain(request: Request, solve: Solve, needs: Needs, is_kept: bool) -> Chain:
    """Describe a solve as a chain, for the selector."""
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
