"""The step between a product and the planner.

`assess` describes a `Contraction` and the present cluster as a `Problem`. `decide` gives
the problem to the selector, and caches the answer.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import pickle
import warnings
from collections.abc import Hashable, Mapping
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import zict
from dask.highlevelgraph import MaterializedLayer
from distributed import Future

from dask_distspmm.kernels import shared_memory
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.plan.network import GIVEN, Network
from dask_distspmm.plan.plan import Plan
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.schedule import Schedule
from dask_distspmm.plan.selector import select
from dask_distspmm.runtime.cluster.names import PLACED
from dask_distspmm.runtime.cluster.pins import pin_of
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.resources import is_on

K = TypeVar("K")


class Decision(NamedTuple):
    schedule: Schedule
    #: Cached and shared between products, so a user must only get a copy.
    plan: Plan
    #: Hashes of the schedule and of the plan.
    signature: str
    digest: str
    #: The `engine.Order`s that the graph's builder has made from the schedule.
    orders: zict.LRU[Any, Any]


#: Recent decisions, since an iterative method poses the same problem at every step.
_decisions = zict.LRU[Hashable, Decision](16, {})
#: A scaled or cast copy of a persisted matrix is planned as if it were persisted too,
#: provided that the workers' memory is this many times its size.
_ROOM_FOR_SCALED_COPY = 8


def assess(
    product: Contraction, options: Options, cluster: ClusterState | None = None
) -> tuple[Problem, ClusterState]:
    """Describe a product for the planner, on the running cluster.

    `dsp.plan` may pass a hypothetical ``cluster`` instead.
    """
    product.check_pairing()
    options.check_wire(product.dense.dtype, product.dtype)
    a, b = product.sparse, product.dense
    rows, columns = product.a_chunks
    indices = list(itertools.product(range(len(rows)), range(len(columns))))
    blocks = {index: a.peek(product.block_key(index)) for index in indices}
    origins = {index: a.origin(product.block_key(index)) for index in indices}
    tiles = {
        index: b.peek(product.tile_key(*index))
        for index in itertools.product(
            range(len(product.panels)), range(len(product.tile_lengths))
        )
    }
    imagined = cluster is not None
    if cluster is None:
        chunks = itertools.chain(origins.values(), tiles.values())
        futures = [chunk for chunk in chunks if isinstance(chunk, Future)]
        cluster = cluster_state(futures, options.topology, product.on_device)
    prints = a.known.footprints if a.known else None
    flipped = {(j, i): footprint for (i, j), footprint in (prints or {}).items()}
    least, most = cluster.limits(product.on_device)
    # A matrix like ``2 * A`` gets the plan of the persisted A, whose pattern it has.
    size = sum(each.nnz for each in (prints or {}).values()) * (4 + a.dtype.itemsize)
    if prints and _ROOM_FOR_SCALED_COPY * size <= least * cluster.network.workers:
        blocks = origins
    persisted = {i: x.key for i, x in blocks.items() if isinstance(x, Future)}
    b_is_held = all(
        isinstance(x, Future) or hasattr(x, "strides") for x in tiles.values()
    )
    problem = Problem(
        row_lengths=rows,
        column_lengths=columns,
        tile_lengths=product.tile_lengths,
        b_columns=math.prod(map(sum, product.panel_chunks)),
        panels=len(product.panels),
        b_itemsize=computing_dtype(b.dtype).itemsize,
        c_itemsize=computing_dtype(product.dtype).itemsize,
        samples=bool(product.left),
        network=cluster.network,
        threads_per_worker=cluster.threads_per_worker,
        shares_memory=shares_memory(cluster.network, product.on_device),
        memory=least,
        most_memory=most,
        a_is_held=imagined
        or all(isinstance(x, Future) or is_sparse(x) for x in blocks.values()),
        a_is_on_workers=len(persisted) == len(blocks),
        b_is_held=b_is_held,
        b_is_at_hand=b_is_held
        and not cluster.addresses
        and all(is_on_device(x) == product.on_device for x in tiles.values()),
        prepared=bool(prints) and (imagined or len(persisted) == len(blocks)),
        b_follows_workers=not imagined and _follows_workers(b),
        placed=not imagined and b.name.startswith(PLACED),
        block_homes=homes_of(origins, cluster),
        tile_homes=homes_of(tiles, cluster),
        block_bytes={
            i: cluster.sizes[k]
            for i, k in persisted.items()
            if k in cluster.sizes and not prints
        },
        footprints=None if product.transposed else prints,
        row_prints=flipped if prints and product.transposed else None,
    )
    return problem, cluster


def shares_memory(network: Network, on_device: bool) -> bool:
    """Whether a node's workers will share memory, judging by the client's machine.

    If the user gave a bandwidth within nodes, the plan uses that link instead.
    """
    on_host = not (on_device or network.speeds.are_gpus)
    described = network.within.name == GIVEN
    return (
        on_host
        and not described
        and is_on("shared-memory")
        and bool(shared_memory.host())
    )


def decide(product: Contraction, problem: Problem, options: Options) -> Decision:
    """The selector's decision for a problem. Warns if HSDMA is asked for in vain."""
    if options.wishes.placement == "hsdma" and problem.footprints is None:
        warnings.warn(
            'placement="hsdma" needs to know which columns the sparse operand uses, so '
            "tiles stay where they are: give it dsp.prepare(A), or dsp.prepare(A.T)",
            stacklevel=2,
        )
    return _decided(product, problem, options)


def _decided(product: Contraction, problem: Problem, options: Options) -> Decision:
    facts = {f.name: getattr(problem, f.name) for f in dataclasses.fields(problem)}
    for name in ("footprints", "row_prints"):
        facts[name] = facts[name] and product.sparse.pattern
    values = (tuple(x.items()) if isinstance(x, Mapping) else x for x in facts.values())
    question = (*values, options.wishes)
    if (decision := _decisions.get(question)) is None:
        schedule, plan = select(problem, options.wishes)
        digest = sha256(pickle.dumps(plan)).hexdigest()
        decision = Decision(schedule, plan, schedule.digest(), digest, zict.LRU(8, {}))
        _decisions[question] = decision
    if problem.prepared and product.sparse.pattern != product.sparse.name:
        # The routes of a vertex cover hold A's values, so the routes that are kept for a
        # prepared matrix don't serve another matrix with the same pattern.
        rounds = decision.schedule.rounds
        if any(exchange.couplings for each in rounds for exchange in each.exchanges):
            return _decided(
                product, dataclasses.replace(problem, prepared=False), options
            )
    return decision


def homes_of(chunks: Mapping[K, Any], cluster: ClusterState) -> dict[K, int]:
    """The worker of each chunk that is persisted, or whose task is pinned to a worker."""
    numbers = {address: n for n, address in enumerate(cluster.addresses)}
    homes = {}
    for index, chunk in chunks.items():
        if isinstance(chunk, Future):
            address = cluster.homes.get(chunk.key)
        else:
            address = pin.address if (pin := pin_of(chunk)) else None
        if address in numbers:
            homes[index] = numbers[address]
    return homes


def _follows_workers(operand: Operand) -> bool:
    """Whether an array's graph has a future or a pinned task, which fix its workers."""
    for layer in operand.graph.layers.values():
        if isinstance(layer, MaterializedLayer):
            value = next(iter(layer.values()), None)
            if isinstance(value, Future) or pin_of(value):
                return True
    return False
