"""`Setup`: get a matrix ready for loops, once. The selector plans, and then tasks run::

    blocks - `HaloPlan`, as for a lazy product = `LocalMatrix`, on each worker

The client holds the futures of the local matrices for as long as it holds the prepared
matrix.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import zict
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key
from distributed import Future, wait

from dask_distspmm.comm.calls import Call, Elsewhere, Far
from dask_distspmm.comm.pull import Fetcher
from dask_distspmm.kernels.blocks import Block, columns_of
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.plan.halo import NO_HALO, HaloPlan
from dask_distspmm.plan.hop import Hops, Messages, Summary, messages_of
from dask_distspmm.plan.layout import Layout
from dask_distspmm.plan.plan import USAGE, Plan
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.reasons import ON_A_GPU, explain_form
from dask_distspmm.plan.schedule import Schedule
from dask_distspmm.plan.selector import Wishes, select_fixed
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.decision import shares_memory
from dask_distspmm.runtime.graphs import on_top, submitted
from dask_distspmm.runtime.halo_tasks import BlockSource, HaloTasks
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.local import LocalMatrix, stacked
from dask_distspmm.runtime.losses import explaining_loss
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import is_on

T = TypeVar("T")
#: A loop's dense operands aren't known beforehand, so its plan is priced for this width.
_PRICED_COLUMNS = 128
#: The most values of each kind that `kept` caches for one matrix.
_MOST_KEPT = 4
#: The caches of `kept`, by the `id` of a prepared matrix's layer, while that layer lives.
_kept: dict[int, Any] = {}
_lock = threading.Lock()


class Shares(NamedTuple):
    """A in blocks that each belong to one rank."""

    #: The array that the blocks' tasks read.
    source: Operand
    #: For each block: a nested task, its rank, its height, and a footprint that covers
    #: it.
    blocks: Sequence[tuple[Any, int, int, Footprint | None]]


class Setup(NamedTuple):
    layout: Layout
    plan: Plan
    #: For each rank: nested tasks that give its blocks, and its `LocalMatrix`.
    blocks: Sequence[Sequence[Any]]
    locals: Sequence[Any]
    #: The futures that those tasks refer to, besides A's own chunks.
    futures: Mapping[Key, Future[Any]]


class Planned(NamedTuple):
    """What the selector has chosen for a hop, before any task has run."""

    problem: Problem
    #: Each rank's blocks.
    own: Mapping[int, Sequence[Index]]
    #: The schedule of ``A @ X`` and, if that differs, of a hop that sends only needed
    #: rows.
    schedules: Sequence[Schedule]
    plan: Plan

    @property
    def rows(self) -> np.ndarray:
        """The number of rows that a hop moves, by sender and receiver."""
        return np.asarray(self.plan.traffic / self.problem.row_bytes)


class Request(NamedTuple):
    """A matrix, and how loops are to run on it."""

    A: Operand
    layout: Layout
    share_out: Callable[[], Shares]
    cluster: ClusterState
    wishes: Wishes
    on_device: bool
    #: False for a loop that makes no product, and so needs no halo.
    has_routes: bool = True

    def planned(self) -> Planned:
        return kept(self.A, "plan", self._key(), lambda: _planned(self))

    def setup(self) -> Setup:
        """The setup that is cached for a prepared A, or else a new one."""

        def is_lost(setup: Setup) -> bool:
            return any(map(has_failed, setup.futures.values()))

        with explaining_loss(self.A):
            return kept(self.A, "setup", self._key(), lambda: _made(self), is_lost)

    def _key(self) -> Hashable:
        options = (self.wishes, is_on("shared-memory"), self.has_routes)
        return self.layout, self.cluster.identity, options, self.on_device


def is_prepared(A: Operand) -> bool:
    """Whether it is a result of `prepare`, or has other values in the pattern of one."""
    return bool(A.known and A.known.history)


def kept(
    A: Operand,
    kind: str,
    key: Hashable,
    make: Callable[[], T],
    is_lost: Callable[[T], bool] | None = None,
) -> T:
    """``make()``, cached with A if A is prepared. A value that ``is_lost`` is remade."""
    if not is_prepared(A):
        return make()
    layer = A.graph.layers[A.name]
    with _lock:
        if id(layer) not in _kept:
            weakref.finalize(layer, _kept.pop, id(layer)).atexit = False
        kinds = _kept.setdefault(id(layer), {})
        if kind not in kinds:
            kinds[kind] = zict.LRU(_MOST_KEPT, {})
    found: T | None = kinds[kind].get(key)
    if found is None or (is_lost and is_lost(found)):
        kinds[kind][key] = found = make()
    return found


def has_failed(future: Future[Any]) -> bool:
    return future.status in ("error", "cancelled")


def finished(futures: Sequence[Future[Any]]) -> dict[Key, Future[Any]]:
    """Wait for futures, and raise the error of any that fails. Returns them by key."""
    for future in wait(futures).done:
        if has_failed(future):
            future.result()
    return {future.key: future for future in futures}


def _planned(request: Request) -> Planned:
    """Ask the selector how a hop should run on this layout."""
    A, layout, share_out, cluster, wishes, on_device, has_routes = request
    _, ranks, heights, prints = zip(*share_out().blocks, strict=True)
    network, itemsize = cluster.network, computing_dtype(A.dtype).itemsize
    problem = Problem(
        row_lengths=heights,
        column_lengths=(layout.columns[-1],),
        tile_lengths=tuple(np.diff(layout.columns).tolist()),
        b_columns=_PRICED_COLUMNS,
        b_itemsize=itemsize,
        c_itemsize=itemsize,
        network=network,
        threads_per_worker=cluster.threads_per_worker,
        shares_memory=shares_memory(network, on_device),
        memory=cluster.limits(on_device)[0],
        a_is_held=True,
        a_is_on_workers=True,
        is_loop=True,
        prepared=True,
        tile_homes={(0, rank): rank for rank in range(layout.ranks)},
        footprints={(i, 0): x for i, x in enumerate(prints)} if all(prints) else None,
    )
    own = {r: [(i, 0) for i, x in enumerate(ranks) if x == r] for r in set(ranks)}
    if wishes.steps != "auto":
        wishes = dataclasses.replace(wishes, steps=min(int(wishes.steps), 2))
    schedule, plan = select_fixed(problem, wishes, own)
    # Max, min, attention and ``A.T`` can't use partial sums, so they need a plain gather.
    schedules = [schedule]
    if (plan.choices["move"].value, wishes.granularity == "coarse") != ("rows", False):
        rows_only = dataclasses.replace(wishes, move="rows", granularity="fine")
        schedules.append(select_fixed(problem, rows_only, own)[0])
    blocks = [*map(problem.sizes, problem.blocks)]
    form = explain_form(math.nan, blocks, ON_A_GPU if on_device else None)
    plan = dataclasses.replace(
        plan,
        # They are all about products, so a loop that makes none has no choices.
        choices={**plan.choices, "form": form} if has_routes else {},
        shape=(*plan.shape[:2], math.nan),
        nnz=sum(x.nnz for x in A.known.footprints.values()) if A.known else None,
        seconds=math.nan,
        holdings=0 * plan.holdings,
        n_tasks=layout.ranks,
        **dict.fromkeys(USAGE),  # type: ignore[arg-type]
    )
    return Planned(problem, own, schedules, plan)


def _made(request: Request) -> Setup:
    """Submit the tasks that make each rank's `LocalMatrix`."""
    A, layout, share_out, cluster, wishes, on_device, has_routes = request
    (problem, own, schedules, plan), shares = request.planned(), share_out()
    tasks, network = [block[0] for block in shares.blocks], cluster.network

    def on_host(indices: Sequence[tuple[int, int]]) -> tuple[List, list[int]]:
        blocks = (Task(None, Block.to_host, tasks[i]) for i, _ in indices)
        return List(*blocks), [0] * len(indices)

    layer = Tasks(cluster)
    layer.token = uuid.uuid4().hex
    source = BlockSource(problem, False, layer.token, on_host)
    routed = schedules if has_routes else []
    halos = [_halos(layer, source, each) for each in routed]
    messages = [messages_of(each.rounds[0].programs[0], network) for each in routed]
    labels = {
        rank: [
            (str(n), p) for n, each in enumerate(messages) for p in each[rank].peers()
        ]
        for rank in own
    }
    far = layer.far(layer.key("covers"), labels, lambda x: halos[int(x[0])][x[1]])
    overlaps = has_routes and plan.choices["steps"].value > 1 and network.nodes > 1
    # Without shared memory, rows travel inside a node too. A GPU's kernel always
    # overlaps.
    overlaps |= not problem.shares_memory and wishes.steps != 1
    nodes = [network.members(node) for node in range(network.nodes)]
    settings = {
        "layout": layout,
        "nodes": nodes,
        "dtype": A.dtype,
        "on_device": on_device,
        "narrow": schedules[0].narrow,
        "overlaps": overlaps or on_device,
        "may_map": is_on("shared-memory"),
    }
    name = f"spmm-local-{layer.token}"
    tops = [0, *itertools.accumulate(map(int, problem.row_lengths))]
    for rank, blocks in own.items():
        expected = int(sum(map(problem.nbytes, blocks))) * bool(problem.footprints)
        given = settings | {"expected": expected}
        if has_routes:
            about = ([each[rank] for each in messages], tops, given)
            call = (_local_matrix, *about, halos[0][rank], far[rank])
            layer.add((name, rank), rank, *call, far=True)
        else:
            layer.add((name, rank), rank, LocalMatrix.direct, rank, {}, given)

    blocks_of = [[tasks[i] for i, _ in own[rank]] for rank in range(layout.ranks)]
    keys = [(name, rank) for rank in range(layout.ranks)]
    if not cluster.client:
        return Setup(layout, plan, blocks_of, [layer[keys[0]]()], {})
    pieces = shares.source.graph.layers[shares.source.name]
    wanted = [*keys, *(pieces if A.known and shares.source.name != A.name else ())]
    graph = on_top(name, layer, shares.source)
    made = submitted(cluster.client, graph, wanted)
    # Without routes the setup is instant, so the first loop is submitted without waiting.
    futures = finished(made) if has_routes else {x.key: x for x in made}
    return Setup(layout, plan, blocks_of, [*map(TaskRef, keys)], futures)


def _halos(layer: Tasks, source: BlockSource, schedule: Schedule) -> list[Any]:
    """Each rank's `HaloPlan`, as a task's result unless there is nothing to exchange."""
    (round,) = schedule.rounds
    if len(round.batches) == 1:
        return [NO_HALO]
    tasks = HaloTasks(layer, source, round.programs[0], round.exchanges[0], True)
    plans = [tasks.plan(rank, inline=True) for rank in range(len(round.batches))]
    return [
        layer.add(layer.key("routes"), rank, x.func, *x.args) if type(x) is Task else x
        for rank, x in enumerate(plans)
    ]


def _local_matrix(
    messages: Sequence[Messages],
    tops: Sequence[int],
    settings: Mapping[str, Any],
    halo: HaloPlan,
    far: Far,
) -> LocalMatrix:
    """The task that makes a rank's `LocalMatrix`.

    ``messages`` has one item for each of `Planned.schedules`.
    """
    rank, layout = messages[0].rank, settings["layout"]
    hops = []
    for n, each in enumerate(messages):
        plans = [far[str(n), peer] for peer in each.peers()]
        asked = [
            Call("", Summary.of, (x, tuple(tops)), (x,) * isinstance(x, Elsewhere))
            for x in plans
        ]
        with Fetcher() as fetcher:
            found = next(fetcher.fetch([asked]))
        hops.append(Hops(each, dict(zip(each.peers(), found, strict=True)), layout))
    product = hops[0].product()
    gather = hops[1].product() if hops[1:] else product
    pieces = [own[j].block for _, own in sorted(halo.held.items()) for j in sorted(own)]
    span = layout.columns[rank : rank + 2]
    moved = columns_of(stacked(pieces), *span) if pieces else None
    return LocalMatrix(rank, product, gather, hops[-1].transposed(), moved, **settings)
