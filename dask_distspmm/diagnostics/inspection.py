"""`plan` and `reports`: what a product will move, and what recent ones did."""

from __future__ import annotations

import copy
import dataclasses
import math
import pickle
from typing import Any

import dask.array as da
from distributed import Client

from dask_distspmm.array.blockwise import holds_sparse
from dask_distspmm.array.fusion.graphs import step_of
from dask_distspmm.array.fusion.loop import may_move_matrix
from dask_distspmm.array.fusion.plans import plan_of
from dask_distspmm.array.matmul import contraction_of, matmul
from dask_distspmm.array.prepare import rebalanced_for
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.kernels.reductions import Semiring
from dask_distspmm.plan.plan import Plan
from dask_distspmm.plan.tiles import best_tiling
from dask_distspmm.runtime.cluster.plugins import ask
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.cluster.topology import Topology
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.decision import assess
from dask_distspmm.runtime.lazy.byte_counts import can_count, count, footprints_of
from dask_distspmm.runtime.lazy.graph import Builder
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options


def plan(A: Any, B: Any = None, topology: Any = None, **options: Any) -> Plan:
    """Say how ``matmul(A, B)`` would run and what it would move, without computing B.

    ``plan(x)``, for a lazy result ``x`` of products, covers all of them as one chain.

    Parameters
    ----------
    A, B : as for `matmul`
        The sparse operand is read once, unless enough is known of it already.
    topology : Topology, optional
        The cluster to plan for, by default the running one. For another number of
        workers, the plan assumes that `prepare` and `place` have been called there. A
        then keeps its chunks if it has at least one for each worker, and B keeps its
        chunks if ``placement`` is given.
    **options
        As for `matmul`.

    Returns
    -------
    Plan
        With ``bytes_between_nodes``, ``bytes_within_nodes``, ``n_tasks``, predicted
        ``seconds``, and ``choices``, which has a ``value`` and a ``reason`` for each
        option. A chain's also has ``hops``, and the choices ``fuse``, ``copies`` and
        ``order``. It prints as a table.

    Examples
    --------
    >>> import dask.array as da, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(1000, 1000))
    >>> B = da.empty((1000, 16), dtype="float32", chunks=(250, -1))
    >>> p = dsp.plan(A, B, dsp.Topology(2, 2), granularity="fine")
    >>> p.bytes_between_nodes, p.bytes_within_nodes
    (64, 128)
    >>> A, x = dsp.prepare(A), B
    >>> for _ in range(50):
    ...     x = A @ x / 2
    >>> dsp.plan(x).hops, dsp.plan(x).choices["fuse"].value
    (50, True)
    """
    if B is None:
        if topology is not None or options:
            raise TypeError(
                "a chain's plan is for the running cluster, and the options that it was "
                "written with: give options to matmul, or set them around the loop"
            )
        return _of_a_result(A)
    defaults = dataclasses.asdict(Semiring())
    terms = {name: options.pop(name, value) for name, value in defaults.items()}
    options |= {} if topology is None else {"topology": topology}
    chosen = Options.resolve(options)
    product, wanted = contraction_of(A, B, Semiring.of(**terms)), chosen.topology
    running = len(cluster_state().addresses)
    if (
        isinstance(wanted, Topology)
        and running != wanted.workers
        and (topology is not None or not running)
    ):
        builder = _imagined(product, chosen, ClusterState.imagining(wanted))
    else:
        builder = Builder(product, *assess(product, chosen), chosen)
        if may_move_matrix(builder.problem, chosen):
            step = step_of(result := matmul(A, B, **terms, **options))
            if step and step.graph is None:
                return _of_a_result(result)
    found = copy.deepcopy(builder.plan)
    if found.exact or not builder.schedule.placements or not can_count(builder):
        return found
    return dataclasses.replace(found, traffic=count(builder), exact=True)


def _of_a_result(x: Any) -> Plan:
    """The plan of all the products that ``x`` has yet to compute."""
    if not isinstance(x, da.Array) or holds_sparse(x):
        raise TypeError("plan takes A and B, or else the dense result of some products")
    if not (found := plan_of(x)):
        raise ValueError(
            "this array has no product left to compute: ask for its plan before persist"
        )
    return copy.deepcopy(found)


def _imagined(product: Contraction, options: Options, cluster: ClusterState) -> Builder:
    """The product as `prepare` and `place` would leave it on a cluster that isn't there."""
    workers = cluster.network.workers
    if product.sparse.ndim == 2 and math.prod(map(len, product.a_chunks)) < workers:
        blocks = rebalanced_for(product.sparse, cluster)
        product = dataclasses.replace(product, sparse=blocks)
    problem, _ = assess(product, options, cluster)
    if problem.footprints is None and problem.sizes_known:
        problem = dataclasses.replace(
            problem, footprints=footprints_of(product), prepared=True
        )
    wish = options.wishes.placement
    too_few = wish == "hsdma" and len(problem.tile_lengths) < workers
    if problem.sizes_known and (wish == "auto" or too_few):
        lengths, owners = best_tiling(problem, options.wishes.move)
        b = product.dense
        chunks = (
            *b.chunks[: product.dense_axis],
            lengths,
            *b.chunks[product.dense_axis + 1 :],
        )
        tiles = da.empty(b.shape, dtype=b.dtype, chunks=chunks)
        dense = dataclasses.replace(Operand.of(tiles), on_device=b.on_device)
        product = dataclasses.replace(product, dense=dense)
        homes = {(p, t): w for p in range(problem.panels) for t, w in enumerate(owners)}
        problem = dataclasses.replace(
            problem, tile_lengths=lengths, tile_homes=homes, placed=True
        )
    return Builder(product, problem, cluster, options)


def reports(client: Client) -> list[Report]:
    """Report on the last fifty products and loops of a cluster, newest last.

    Parameters
    ----------
    client : distributed.Client
        A client of the cluster. The reports cover the work of every client.

    Returns
    -------
    list of Report
        Each has a ``name`` and a ``state``. Its ``planned`` is the `Plan`, and its
        ``measured`` has what the workers counted: ``bytes_between_nodes``,
        ``bytes_within_nodes``, ``traffic``, ``n_tasks`` and ``seconds``. Its ``times``
        say where each worker's seconds went. Its ``diagnosis`` is a sentence on what
        limited its speed.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> from distributed import Client
    >>> import dask_distspmm as dsp
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0") as client:
    ...     _ = dsp.matmul(scipy.sparse.eye_array(3), np.ones(3)).compute()
    ...     print(dsp.reports(client)[-1].state)
    finished
    """
    return list(pickle.loads(ask(client, "reports")))
