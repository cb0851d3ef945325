"""Sparse times sparse: ``C = L @ R``, with SciPy's or cuSPARSE's kernel.

Usually each block row of L stays on its worker, and the rows of R that it uses are sent
there (`spgemm_halo`). The block row is multiplied by a few of R's blocks at a time, and
the partial products are added. `spgemm_memory` checks that each one fits.

A short and wide L, such as a group indicator or the transpose of tall counts, has a small
result. Then R stays where it is instead: L's pieces go to it, and the products add up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array.blockwise import FAN_IN, Form, as_our_matrix, check_sizes, tree
from dask_distspmm.array.elementwise import elementwise
from dask_distspmm.array.entries import is_from_diags
from dask_distspmm.array.rechunk import rechunked
from dask_distspmm.array.spgemm_halo import Packed, RouteTasks, rounds_of, trimmed
from dask_distspmm.array.spgemm_memory import Limits
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan import halo
from dask_distspmm.plan.cuts import equal_lengths
from dask_distspmm.plan.placement import place_blocks
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.reduction import batched
from dask_distspmm.plan.schedule import Schedule
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.contraction import Contraction, check_lengths
from dask_distspmm.runtime.decision import assess
from dask_distspmm.runtime.halo_tasks import BlockSource, HaloTasks
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.matrix import ours
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options

#: A result with at most this many rows times columns fits in one chunk, even if it is full.
_SMALL_RESULT = 1 << 24
#: L is short and wide if it has this many times more columns than rows.
_WIDE = 4


def sparse_product(a: Any, b: Any, options: Options) -> da.Array:
    """The lazy product of two sparse matrices, which are Dask arrays or in memory."""
    check_lengths((a, b), (1, 0))
    if _is_diagonal(b) and not math.isnan(a.shape[1]):
        return elementwise(np.multiply, as_our_matrix(a, "matmul"), b.diagonal())
    if _is_diagonal(a) and not math.isnan(b.shape[0]):
        return elementwise(
            np.multiply, as_our_matrix(b, "matmul"), a.diagonal()[:, None]
        )
    L, R = as_our_matrix(a, "matmul"), as_our_matrix(b, "matmul")
    check_sizes(L, (1,))
    check_sizes(R, (0,))
    form = Form.of(L, R) if isinstance(a, da.Array) else Form.of(R, L)
    if is_from_diags(L):
        L = rechunked(L, (R.chunks[0], L.chunks[1]))
    factors = L, R
    if R.numblocks[0] == 1:
        R = rechunked(R, (L.chunks[1], R.chunks[1]))
    product = _Builder(L, R, form, options).array()
    # For `factors_of`. They are copies, since `eliminate_zeros` changes an array in place.
    product.dask.layers[product.name].factors = factors[0].copy(), factors[1].copy()
    return product


def factors_of(A: da.Array) -> tuple[da.Array, da.Array] | None:
    """The two factors, if A is a `sparse_product` or the transpose of one; else None."""
    plain, transposed = Operand.of(A).untransposed()
    factors = getattr(plain.graph.layers.get(plain.name), "factors", None)
    return (factors[1].T, factors[0].T) if factors and transposed else factors


def _is_diagonal(x: Any) -> bool:
    """Whether ``x`` is a SciPy DIA matrix with just a main diagonal, free of zeros.

    A product with it is then a scaling. With a zero it isn't: an absent entry multiplies
    nothing, whereas 0 times NaN is NaN.
    """
    return (
        getattr(x, "format", None) == "dia"
        and x.shape[0] == x.shape[1] > 1
        and x.offsets.tolist() == [0]
        and bool(x.diagonal().all())
    )


class _Builder:
    """Plans ``L @ R`` and builds its tasks.

    With ``moves_sums``, R's blocks stay on their workers and the partial products travel.
    """

    def __init__(self, L: da.Array, R: da.Array, form: Form, options: Options) -> None:
        self.form, self.R = form, R
        self.moves_sums = R.numblocks[0] > 1 and L.shape[0] * _WIDE <= L.shape[1]
        block_rows = self._block_rows(L)
        across = R.chunks[0] if self.moves_sums else (L.shape[1],)
        self.L = rechunked(L, (block_rows, across))
        wishes = replace(options.wishes, move="rows", wire="exact", steps=1)
        # A cast or a multiple of a matrix will lie where that matrix does.
        tiles = replace(operand := Operand.of(R), name=operand.pattern)
        product = Contraction(Operand.of(self.L), False, tiles, 0, 0)
        left, cluster = assess(product, replace(options, wishes=wishes))
        right = _as_left_operand(tiles, left, cluster)
        self.left_owners = list(place_blocks(left).values())
        self.right_owners = list(place_blocks(right).values())

        # Plan as for a dense R, whose rows take as many bytes as R's do on average.
        self.known = known = Operand.of(L).known if block_rows == L.chunks[0] else None
        row_bytes = sum(map(right.nbytes, right.blocks)) / max(R.shape[0], 1)
        self.problem = problem = replace(
            left,
            column_lengths=L.chunks[1] if known else left.column_lengths,
            footprints=known.footprints if known else None,
            b_columns=row_bytes / left.b_itemsize,
            panels=1,
            tile_homes={(0, k): worker for k, worker in enumerate(self.right_owners)},
            shares_memory=False,
        )
        if wishes.granularity == "auto" and not (right.footprints or right.block_bytes):
            wishes = replace(wishes, granularity="fine")  # the rows' size is a guess
        rounds = {} if self.moves_sums else rounds_of(problem, wishes, self.left_owners)

        where = (cluster.addresses, self.left_owners, self.right_owners)
        routes = [schedule.digest() for schedule in rounds.values()]
        self.token = tokenize(self.L.name, R.name, form, where, routes, bool(known))
        self.name, self.layer = f"spgemm-{self.token}", Tasks(cluster)
        #: For each block row of L, the tasks that bring it rows of R.
        self.route_tasks: dict[int, RouteTasks] = {}
        for rows, schedule in rounds.items():
            self.route_tasks |= dict.fromkeys(rows, self._route_tasks(rows, schedule))

    def _block_rows(self, L: da.Array) -> tuple[float, ...]:
        """The heights of the result's blocks.

        They are L's, unless one block would then be all of a large result, as in ``A.T @
        A``.
        """
        places, blocks = L.shape[0] * max(self.R.chunks[1]), self.R.numblocks[0]
        if L.numblocks[0] > 1 or blocks == 1 or not places > _SMALL_RESULT:
            return L.chunks[0]
        parts, height = min(math.ceil(places / _SMALL_RESULT), blocks), int(L.shape[0])
        plain, transposed = Operand.of(L).untransposed()
        if not (transposed and plain.known):
            return equal_lengths(height, math.ceil(height / parts))
        return _equal_work(plain.known.footprints.values(), height, parts)

    def _route_tasks(self, rows: Sequence[int], schedule: Schedule) -> RouteTasks:
        def blocks(indices: Sequence[Index]) -> tuple[List, list[int]]:
            whole = [self._left(rows[n]) for n, j in indices if j == 0]
            return List(*whole), [0] * len(whole)

        def kept_needs(indices: Sequence[Index]) -> TaskRef | None:
            share = tuple((rows[n], j) for n, j in indices)
            future = self.known.needs.get(share) if self.known else None
            return None if future is None else self.layer.held(future)

        token, on_device = f"{rows[0]}-{self.token}", self.form.on_device
        source = BlockSource(self.problem, on_device, token, blocks, kept_needs)
        (round,) = schedule.rounds
        (programs,), (pipeline,) = round.programs, round.exchanges
        halo_tasks = HaloTasks(self.layer, source, programs, pipeline)
        return RouteTasks(f"spgemm-rows-{token}", halo_tasks, self._right)

    def array(self) -> da.Array:
        count = self.L.numblocks[0] * self.R.numblocks[1]
        copies = 2 + (count > self.problem.network.workers)
        for i, j in np.ndindex(self.L.numblocks[0], self.R.numblocks[1]):
            blocks = self._used_by(i)
            groups = list(batched(blocks, 1 if self.moves_sums else FAN_IN))
            limits = Limits(self.name, copies + (len(groups) > 1))
            product = self._term_at_right if self.moves_sums else self._term_at_left
            terms = [product(i, j, group, limits) for group in groups]
            owner = self.left_owners[i]
            if self.moves_sums:
                owner = self.right_owners[blocks[(i + j) % len(blocks)]]
            if len(terms) == 1:
                last = List(terms[0][1])
            else:
                step = f"spgemm-term-{self.token}"
                made = [
                    self.layer.add((step, i, j, n), worker, call.func, *call.args)
                    for n, (worker, call) in enumerate(terms)
                ]
                prefix = (f"spgemm-add-{self.token}", i, j)
                last = tree(made, partial(self._sum, limits), prefix, 2)
            self.layer.add((self.name, i, j), owner, _chunk, last, self.form, limits)
        chunks = (self.L.chunks[0], self.R.chunks[1])
        graph = self.layer.graph(self.name, Operand.of(self.L), Operand.of(self.R))
        return ours(da.Array(graph, self.name, chunks, meta=self.form.meta))

    def _used_by(self, i: int) -> list[int]:
        """The block rows of R that block row ``i`` of L may need."""
        blocks = [(i, j) for j in range(len(self.problem.column_lengths))]
        used = np.flatnonzero(self.problem.reach(blocks)).tolist()
        if self.moves_sums:
            return used or [0]
        owner, owners = self.left_owners[i], self.right_owners
        used = [k for k in used if k in self.route_tasks[i].arrivals[owner]]
        # An empty block row needs none, but only a block can tell its chunk's width.
        return used or [owners.index(owner) if owner in owners else 0]

    def _checked(self, x: da.Array, i: int, j: int, worker: int) -> TaskRef:
        """A chunk as a `Block` on ``worker``. A lazy chunk is also computed there."""
        key = (f"spgemm-check-{self.token}", int(x.name != self.L.name), i, j, worker)
        if key not in self.layer:
            call = (self.form.block, TaskRef((x.name, i, j)))
            self.layer.add(key, worker, *call, pull=True, urgent=True)
        return TaskRef(key)

    def _left(self, i: int) -> TaskRef:
        return self._checked(self.L, i, 0, self.left_owners[i])

    def _right(self, k: int, j: int) -> TaskRef:
        return self._checked(self.R, k, j, self.right_owners[k])

    def _term_at_left(
        self, i: int, j: int, group: Sequence[int], limits: Limits
    ) -> tuple[int, Task]:
        """A partial product with a ``group`` of R's blocks, and its worker: L's owner."""
        owner, tasks = self.left_owners[i], self.route_tasks[i]
        rows = List(*(tasks.rows(tasks.arrivals[owner].get(k), k, j) for k in group))
        spans = [self.problem.tile_spans[k] for k in group]
        left, halos = self._left(i), tasks.awaited[owner].values()
        return owner, Task(None, _times_rows, left, rows, spans, limits, *halos)

    def _term_at_right(
        self, i: int, j: int, group: Sequence[int], limits: Limits
    ) -> tuple[int, Task]:
        """A partial product with one of R's blocks, and its worker: that block's owner."""
        worker = self.right_owners[k := group[0]]
        left = self._checked(self.L, i, k, worker)
        return worker, Task(None, limits.multiplied, left, self._right(k, j))

    def _sum(self, limits: Limits, terms: List, key: Key) -> TaskRef:
        return self.layer.add(key, None, limits.added, terms)


def _equal_work(
    footprints: Iterable[Footprint], height: int, parts: int
) -> tuple[int, ...]:
    """Heights of ``parts`` block rows of ``A.T`` that take equal work in ``A.T @ A``.

    The work of an entry of A is the length of its row, which the footprints have sampled.
    """
    probed = [f for f in footprints if f.nnz]
    if not probed:
        return (height,)
    columns = np.concatenate([f.probes[:, 0] for f in probed])
    work = np.concatenate([f.probes[:, 2] * (f.nnz / len(f.probes)) for f in probed])
    shares = np.arange(1, parts) / parts
    cuts = np.quantile(columns, shares, weights=work, method="inverted_cdf")
    return tuple(np.diff(np.unique([0, *cuts, height])).tolist())


def _as_left_operand(R: Operand, problem: Problem, cluster: ClusterState) -> Problem:
    """A `Problem` with R as its matrix, for the planner to size and place R's rows."""
    keys = [getattr(chunk, "key", "") for chunk in map(R.peek, R.keys())]
    sizes = {(k, 0): cluster.sizes[x] for k, x in enumerate(keys) if x in cluster.sizes}
    is_whole = len(R.chunks[1]) == 1
    return replace(
        problem,
        row_lengths=R.chunks[0],
        column_lengths=R.shape[1:],
        block_homes={(k, 0): w for (j, k), w in problem.tile_homes.items() if j == 0},
        block_bytes=sizes if is_whole else {},
        footprints=R.known.footprints if R.known and is_whole else None,
    )


def _times_rows(
    left: Block,
    arrived: Sequence[Block | Packed],
    spans: Sequence[tuple[int, int]],
    limits: Limits,
    *awaited: halo.HaloPlan,
) -> Block:
    """Multiply a block row of L by the blocks of R that cover the row ``spans``.

    The ``awaited`` halos aren't read. They only delay this task: see
    `RouteTasks.awaited`.
    """
    top, bottom = spans[0][0], spans[-1][1]
    if bottom - top < left.shape[1]:
        left = algebra.taken(left, 1, slice(top, bottom))
    used = halo.needs([left], [0], bottom - top, left.on_device)
    blocks, end = [], top
    for rows, (start, stop) in zip(arrived, spans, strict=True):
        block = trimmed(rows, used.between(start - top, stop - top))
        if start > end:  # blocks that the block row has no use for
            blocks.append(algebra.empty((start - end, block.shape[1]), block))
        blocks.append(block)
        end = stop
    return limits.multiplied(left, algebra.stacked(blocks, 0))


def _chunk(terms: Sequence[Block], form: Form, limits: Limits) -> Any:
    return limits.kept(form.chunk(limits.added(terms)))
