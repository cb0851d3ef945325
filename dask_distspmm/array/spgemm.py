"""Sparse times sparse: ``C = L @ R``, with SciPy's or cuSPARSE's kernel.

Usually a block row of L stays where it is. It lists the columns that it uses, each
block of R sends it just those rows, and it is multiplied by them::

    L's block row ─ needs ─┬─ rows of R's block 0 ─┬─ multiply ─ C's chunk
                       └─ rows of R's block 1 ─┘

A short and wide L, such as a group indicator or the transpose of tall counts, has a small
result. Then R stays where it is instead: L's pieces go to it, and the products add up.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key
from distributed import Future

from dask_distspmm.array import spgemm_memory
from dask_distspmm.array.blockwise import FAN_IN, Form, adopted, check_sizes, tree
from dask_distspmm.array.elementwise import elementwise
from dask_distspmm.array.rechunk import recut
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.plan.cuts import equal_lengths
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.contraction import check_lengths
from dask_distspmm.runtime.operands import Operand

#: A result with no more places than this is small even if all are filled.
_SMALL_RESULT = 1 << 24
#: L is short and wide if it has this many times more columns than rows.
_WIDE = 4


class _Rows(NamedTuple):
    """Some rows of the block of R that begins at ``top`` and has ``height``."""

    block: Block
    #: None for all.
    numbers: Any
    top: int
    height: int


def sparse_product(a: Any, b: Any) -> da.Array:
    """Of two sparse matrices, in Dask arrays or in memory."""
    check_lengths((a, b), (1, 0))
    if _is_diagonal(b) and not math.isnan(a.shape[1]):
        return elementwise(np.multiply, adopted(a, "matmul"), b.diagonal())
    if _is_diagonal(a) and not math.isnan(b.shape[0]):
        return elementwise(np.multiply, adopted(b, "matmul"), a.diagonal()[:, None])
    L, R = adopted(a, "matmul"), adopted(b, "matmul")
    check_sizes(L, (1,))
    check_sizes(R, (0,))
    form = Form.of(L, R) if isinstance(a, da.Array) else Form.of(R, L)
    if R.numblocks[0] == 1:
        R = recut(R, (L.chunks[1], R.chunks[1]))
    return _Builder(L, R, form).array()


def _is_diagonal(x: Any) -> bool:
    """As `scipy.sparse.diags_array` makes it. A zero there would have to absorb NaN."""
    return (
        getattr(x, "format", None) == "dia"
        and x.shape[0] == x.shape[1] > 1
        and x.offsets.tolist() == [0]
        and bool(x.diagonal().all())
    )


class _Builder:
    def __init__(self, L: da.Array, R: da.Array, form: Form) -> None:
        self.form, self.R, self.bounds = form, R, np.cumsum([0, *R.chunks[0]]).tolist()
        self.moves_sums = R.numblocks[0] > 1 and L.shape[0] * _WIDE <= L.shape[1]
        origins = [_origins(x) for x in (L, R)]
        futures = [x for x in itertools.chain(*origins) if isinstance(x, Future)]
        self.cluster = cluster_state(futures, on_device=form.on_device)
        block_rows = self._block_rows(L)
        self.used = _used_blocks(L, self.bounds) if block_rows == L.chunks[0] else None
        across = R.chunks[0] if self.moves_sums else (L.shape[1],)
        self.L = recut(L, (block_rows, across))
        self.left_owners = _owners(_origins(self.L), self.cluster)
        self.right_owners = _owners(origins[1], self.cluster)
        where = (self.cluster.addresses, self.left_owners, self.right_owners)
        self.token = tokenize(self.L.name, R.name, form, where)
        self.name, self.layer = f"spgemm-{self.token}", dict[Key, Task]()
        #: What a worker sends for the others' n-th block rows. It does so before it
        #: begins its own, or they would wait until that is done.
        self.served = defaultdict[tuple[int, int, int], list[Any]](list)

    def _block_rows(self, L: da.Array) -> tuple[float, ...]:
        """L's own, unless one would be all of a large result, as in ``A.T @ A``."""
        places, blocks = L.shape[0] * max(self.R.chunks[1]), self.R.numblocks[0]
        if L.numblocks[0] > 1 or blocks == 1 or not places > _SMALL_RESULT:
            return L.chunks[0]
        parts, height = min(math.ceil(places / _SMALL_RESULT), blocks), int(L.shape[0])
        plain, transposed = Operand.of(L).untransposed()
        if not (transposed and plain.known):
            return equal_lengths(height, math.ceil(height / parts))
        return _equal_work(plain.known.footprints.values(), height, parts)

    def array(self) -> da.Array:
        count = self.L.numblocks[0] * self.R.numblocks[1]
        copies = 2 + (count > max(len(self.cluster.addresses), 1))
        for i, j in np.ndindex(self.L.numblocks[0], self.R.numblocks[1]):
            blocks = self.used[i] if self.used else range(self.R.numblocks[0])
            groups = self._groups(blocks)
            limits = spgemm_memory.Limits(self.name, copies + (len(groups) > 1))
            product = self._at_right if self.moves_sums else self._at_left
            terms = [product(i, j, group, limits) for group in groups]
            owner = self.left_owners[i]
            if self.moves_sums:
                owner = self.right_owners[blocks[(i + j) % len(blocks)]]
            if len(terms) == 1:
                last = List(terms[0][1])
            else:
                made = [
                    self._add("term", (i, j, n), worker, call.func, *call.args)
                    for n, (worker, call) in enumerate(terms)
                ]
                prefix = (f"spgemm-add-{self.token}", i, j)
                last = tree(made, partial(self._sum, limits), prefix, 2)
            key, pin = (self.name, i, j), self.cluster.pin(owner)
            self.layer[key] = pinned_task(key, pin, _chunk, last, self.form, limits)
        for index, rows in self.served.items():
            self._add("served", index, index[0], len, List(*rows))
        chunks = (self.L.chunks[0], self.R.chunks[1])
        return self.form.array(self.name, self.layer, chunks, self.L, self.R)

    def _groups(self, blocks: Sequence[int]) -> list[Sequence[int]]:
        size = 1 if self.moves_sums else FAN_IN
        return [blocks[n : n + size] for n in range(0, len(blocks), size)]

    def _add(
        self,
        step: str,
        index: tuple[Any, ...],
        worker: int,
        function: Callable[..., Any],
        *args: Any,
    ) -> TaskRef:
        key: Any = (f"spgemm-{step}-{self.token}", *index)
        if key not in self.layer:
            pin = self.cluster.pin(worker, pull=step == "check")
            pin = pin and pin._replace(urgent=step != "term")
            self.layer[key] = pinned_task(key, pin, function, *args)
        return TaskRef(key)

    def _block(self, x: da.Array, i: int, j: int, worker: int) -> TaskRef:
        """Checked, by a task that also draws a lazy chunk to its worker."""
        side = 0 if x.name == self.L.name else 1
        call = (self.form.block, TaskRef((x.name, i, j)))
        return self._add("check", (side, i, j, worker), worker, *call)

    def _at_left(
        self, i: int, j: int, group: Sequence[int], limits: spgemm_memory.Limits
    ) -> tuple[int, Task]:
        owner, rows = self.left_owners[i], list[Any]()
        left = self._block(self.L, i, 0, owner)
        needs = self._add("needs", (i,), owner, algebra.used_columns, left)
        turn = i - self.left_owners.index(owner)
        for k in group:
            right = self._block(self.R, k, j, worker := self.right_owners[k])
            call = (_needed_rows, right, needs, self.bounds[k], worker == owner)
            if worker == owner:
                rows.append(Task(None, *call))
            else:
                rows.append(self._add("rows", (i, j, k), worker, *call))
                self.served[worker, turn, j].append(rows[-1])
        self.served.setdefault((owner, turn, j), [])
        served = TaskRef((f"spgemm-served-{self.token}", owner, turn, j))
        span = slice(self.bounds[group[0]], self.bounds[group[-1] + 1])
        return owner, Task(None, _times_rows, left, span, List(*rows), limits, served)

    def _at_right(
        self, i: int, j: int, group: Sequence[int], limits: spgemm_memory.Limits
    ) -> tuple[int, Task]:
        worker = self.right_owners[k := group[0]]
        blocks = self._block(self.L, i, k, worker), self._block(self.R, k, j, worker)
        return worker, Task(None, limits.multiplied, *blocks)

    def _sum(self, limits: spgemm_memory.Limits, terms: List, key: Key) -> TaskRef:
        self.layer[key] = Task(key, limits.added, terms)
        return TaskRef(key)


def _equal_work(
    footprints: Iterable[Footprint], height: int, parts: int
) -> tuple[int, ...]:
    """Block rows of ``A.T`` for ``A.T @ A``, where each entry of A meets its whole row."""
    probed = [f for f in footprints if f.nnz]
    if not probed:
        return (height,)
    columns = np.concatenate([f.probes[:, 0] for f in probed])
    work = np.concatenate([f.probes[:, 2] * (f.nnz / len(f.probes)) for f in probed])
    shares = np.arange(1, parts) / parts
    cuts = np.quantile(columns, shares, weights=work, method="inverted_cdf")
    return tuple(np.diff(np.unique([0, *cuts, height])).tolist())


def _origins(x: da.Array) -> list[Any]:
    """For each row chunk, a future on whose worker it will be; else anything."""
    operand = Operand.of(x)
    return [operand.origin((x.name, i, 0)) for i in range(x.numblocks[0])]


def _owners(origins: Sequence[Any], cluster: ClusterState) -> list[int]:
    homes = (
        cluster.homes.get(x.key) if isinstance(x, Future) else None for x in origins
    )
    return [
        cluster.addresses.index(home)
        if home
        else n * len(cluster.addresses) // len(origins)
        for n, home in enumerate(homes)
    ]


def _used_blocks(L: da.Array, bounds: Sequence[int]) -> list[list[int]] | None:
    """For each block row, the blocks of R that it may need, if L's statistics tell."""
    if (known := Operand.of(L).known) is None:
        return None
    lefts, edges = np.cumsum([0, *L.chunks[1]]), np.array(bounds)
    masks = np.zeros((L.numblocks[0], len(bounds) - 1), bool)
    for (i, j), footprint in known.footprints.items():
        masks[i] |= footprint.tiles(lefts[j], edges)
    return [np.flatnonzero(mask).tolist() or [0] for mask in masks]


def _needed_rows(block: Block, needs: Any, top: int, is_near: bool) -> _Rows:
    xp, height = namespace(needs), block.shape[0]
    first, last = map(int, xp.searchsorted(needs, xp.asarray([top, top + height])))
    if last - first >= (height / 4 if is_near else height):
        return _Rows(block, None, top, height)
    rows = needs[first:last] - top if first < last else needs[:0]
    return _Rows(algebra.taken(block, 0, rows), rows, top, height)


def _times_rows(
    left: Block,
    span: slice,
    rows: Sequence[_Rows],
    limits: spgemm_memory.Limits,
    served: int,
) -> Block:
    if span.stop - span.start < left.shape[1]:
        left = algebra.taken(left, 1, span)
    blocks, end = [], span.start
    for block, numbers, top, height in rows:
        if top > end:  # blocks that the block row has no use for
            blocks.append(algebra.empty((top - end, block.shape[1]), block))
        blocks.append(
            block if numbers is None else algebra.spread(block, numbers, height)
        )
        end = top + height
    return limits.multiplied(left, algebra.stacked(blocks, 0))


def _chunk(terms: Sequence[Block], form: Form, limits: spgemm_memory.Limits) -> Any:
    return limits.kept(form.chunk(limits.added(terms)))
