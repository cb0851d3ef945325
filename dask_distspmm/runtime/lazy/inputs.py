"""The tasks that get a product's chunks ready for the kernels.

A's blocks are checked and converted to CSR, and B's tiles are put in row order. Each
chunk is converted once, however many jobs use it. These tasks are pinned, so they also
draw a lazy chunk to the worker that the schedule chose. In a stream they put the chunk in
the cache.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, cast

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from distributed import Future

from dask_distspmm.compat import dask_layers
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.kernels.rows import TileFormat
from dask_distspmm.kernels.rowsets import is_thin
from dask_distspmm.plan.memory import LAZY_BLOCKS
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.reasons import NOT_SUMMED, ON_A_GPU
from dask_distspmm.plan.schedule import Schedule
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.halo_tasks import BlockSource
from dask_distspmm.runtime.layer import ProductLayer, Tasks
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.messages import PanelSpec
from dask_distspmm.runtime.lazy.sddmm import Sampled
from dask_distspmm.runtime.out_of_core import stream
from dask_distspmm.runtime.out_of_core.regroup import Regrouping

#: With at most this many readers or tiles, each reader depends on each tile directly.
#: With more of both, one ``gather`` task keeps the graph's edges few.
FEW = 4


class Inputs:
    """Gives a product's tasks their blocks and tiles, adding tasks where needed."""

    def __init__(
        self,
        product: Contraction,
        problem: Problem,
        schedule: Schedule,
        layer: Tasks,
        signature: str,
        regrouping: Regrouping | None = None,
    ) -> None:
        self.product, self.problem, self.layer = product, problem, layer
        self.schedule, self.owner, cluster = schedule, schedule.owner, layer.cluster
        a, b, on_device = product.sparse, product.dense, product.on_device
        self.known = None if product.transposed or regrouping else a.known
        jobs = [job for block_row in schedule.block_rows.values() for job in block_row]
        self.workers = {index: job.worker for job in jobs for index in job.blocks}
        self.budget = budget = schedule.budget
        self.regrouping, self.caches_b = regrouping, bool(budget and budget.caches_b)
        exchanges = bool(schedule.placements) and not budget
        #: Whether each tile's task reads B from storage itself, so that no chunk waits in
        #: memory.
        self.loads_b = self.caches_b and dask_layers.reads_storage(b.graph, b.name)
        # An extra task costs a round trip to the scheduler. So a tile that is already on
        # its worker, and that few tasks read, is checked by those tasks instead.
        self.convert_tiles = self.caches_b or not (
            len(problem.tile_homes) == problem.panels * len(problem.tile_lengths)
            and all(self.owner(*i) in (None, w) for i, w in problem.tile_homes.items())
            and product.dense_axis == 0
            and b.on_device == on_device
            and (
                bool(schedule.placements)
                or max(Counter(job.worker for job in jobs).values()) <= LAZY_BLOCKS
            )
        )
        self.one_reader = problem.panels == 1 and not schedule.settles
        self.read_once = exchanges and self.one_reader
        self.total = int(problem.tile_bounds[-1]) if problem.sizes_known else 0
        #: The keys whose lifetime bounds that of the cached halos: see `BlockSource`.
        self.anchor = self.pattern_anchor = None
        if problem.prepared and not budget:
            first = a.origin(key := product.block_key((0, 0)))
            self.pattern_anchor = first.key if isinstance(first, Future) else key
            self.anchor = self.pattern_anchor if a.pattern == a.name else None

        # A key must name one value, so these tokens cover everything that the tasks
        # depend on.
        axes = (product.dense_axis, product.out_axis)
        form = (product.transposed, *axes, product.semiring)
        before = regrouping and (regrouping.product.sparse.chunks, regrouping.sources)
        left = product.left and product.left.name
        own = repr((a.name, a.chunks, b.name, b.chunks, left, form, signature, before))
        self.where = where = (cluster.addresses, problem.network.sizes, on_device)
        room = budget and (budget.cache, self.one_reader, regrouping and own)
        sampled = budget and left and (left, product.dtype.str)
        how: Any = (product.transposed, product.adds_duplicates, sampled)
        self.check_name = "spmm-check-" + _token(a.name, how, where, self.workers, room)
        placements = (schedule.placements, schedule.placement_of)
        how = (product.dense_axis, placements, budget and (room, self.caches_b))
        self.tile_name = "spmm-tile-" + _token(b.name, how, where)
        homes = sorted(problem.block_homes.items())
        known = (self.known and sorted(self.known.needs), self.anchor, self.read_once)
        self.blocks_token = _token(self.check_name, a.chunks, homes, known)
        how = (self.convert_tiles, self.untuned)
        self.token = _token(self.blocks_token, self.tile_name, how, own)
        self._readers: Counter[tuple[Any, ...]] = Counter()
        self._gathered: dict[tuple[Any, ...], TaskRef] = {}

    @property
    def source(self) -> BlockSource:
        return BlockSource(
            *(self.problem, self.product.on_device, self.blocks_token, self.blocks),
            *(self.prepared_needs, self.anchor, self.pattern_anchor, self.where),
        )

    def spec(self, panel: int) -> PanelSpec:
        product, layout = self.product, self.product.layout(panel)
        manner = (product.on_device, True, product.semiring, not self.untuned)
        return PanelSpec(
            layout.after_conversion() if self.convert_tiles else layout,
            self._bounds,
            steps.Output(product.dtype, product.out_axis, *manner),
            self.layer.cluster.addresses,
            tuple(self.problem.network.node_of.tolist()),
            self.schedule.narrow,
            self._step_rows(layout),
        )

    @cached_property
    def untuned(self) -> str | None:
        """The reason why the kernel may not keep a faster form of the blocks, or None."""
        product, a = self.product, self.product.sparse
        if product.on_device or product.adds_duplicates:
            return ON_A_GPU if product.on_device else NOT_SUMMED
        if self.budget:
            return "Blocks that are taken a batch at a time aren't tuned."
        are_held = (
            isinstance(x, Future) or is_sparse(x) for x in map(a.peek, a.keys())
        )
        if self.known and self.known.history and all(are_held):
            return None
        which = "A.T" if product.transposed else "A"
        return f"To have it tuned for many products, multiply by dsp.prepare({which})."

    @cached_property
    def _bounds(self) -> tuple[int, ...]:
        problem = self.problem
        return tuple(problem.tile_bounds.tolist()) if problem.sizes_known else ()

    @cached_property
    def _copies(self) -> bool:
        """Whether the product reads enough of B to justify copying tiles into row order."""
        return not is_thin(self.total, sum(map(self.problem.nnz, self.problem.blocks)))

    def _step_rows(self, layout: TileFormat) -> int:
        if not (self.budget and self.budget.paced):
            return 0
        row_bytes = math.prod(layout.panel) * layout.dtype.itemsize
        return max(int(self.budget.step / max(row_bytes, 1)), 1)

    def blocks(self, indices: Sequence[Index]) -> tuple[List, list[int] | None]:
        """A nested task that lists some blocks, and their first columns if known."""
        offsets = self.offsets(indices) if self.problem.sizes_known else None
        return List(*map(self.block, indices)), offsets

    def offsets(self, indices: Sequence[Index]) -> list[int]:
        return [int(self.problem.column_bounds[j]) for _, j in indices]

    def prepared_needs(self, indices: tuple[Index, ...]) -> TaskRef | None:
        future = self.known.needs.get(indices) if self.known else None
        return None if future is None else self.layer.held(future)

    def gathered(
        self, panel: int, tiles: tuple[int, ...], worker: int | None, readers: int
    ) -> Task | TaskRef:
        """The `Rows` of some tiles, as an argument for ``readers`` more tasks.

        Once the readers and the tiles are many, they share one ``gather`` task.
        """
        which = (panel, tiles, worker)
        if which in self._gathered:
            return self._gathered[which]
        self._readers[which] += readers
        spec = self.spec(panel)
        chunks = List(*(self.tile(panel, tile) for tile in tiles))
        spans = spec.spans(tiles) if self.problem.sizes_known else None
        call = (steps.gather, chunks, spans, self.total, spec.layout)
        if min(self._readers[which], len(tiles)) <= FEW:
            return Task(None, *call)
        self._gathered[which] = self.layer.add(self.layer.key("gather"), worker, *call)
        return self._gathered[which]

    def graph_with(self, name: str) -> HighLevelGraph:
        product, graph = self.product, self.layer.graph(name, *self.product.operands)
        if product.left:
            cast(ProductLayer, graph.layers[name]).pattern_of = product.sparse.name
        if self.loads_b:
            graph.dependencies[name] |= graph.dependencies[product.dense.name]
        return graph

    def block(self, index: Index) -> Task | TaskRef:
        """A task argument that gives a checked `Block` of A."""
        if self.budget:
            waiting = self.waiting(index)
            return Task(None, stream.block_of, waiting, self.product.on_device)
        return self._with_left(index, self._plain_block(index))

    def _with_left(self, index: Index, block: Task | TaskRef) -> Task | TaskRef:
        product = self.product
        if not product.left:
            return block
        rows = TaskRef((product.left.name, index[0], 0))
        panel = product.left.chunks[1]
        layout = TileFormat(0, panel, computing_dtype(product.dtype), product.on_device)
        return Task(None, Sampled.beside, block, rows, layout, product.as_matrix)

    def _plain_block(self, index: Index) -> Task | TaskRef:
        product, key = self.product, self.product.block_key(index)
        chunk = TaskRef(key)
        if self._is_at_home(index):
            if self.known and product.sparse.on_device == product.on_device:
                if (future := product.sparse.future(key)) and future.key != key:
                    chunk = self.layer.held(future)
                if product.adds_duplicates:
                    return Task(None, algebra.canonical, chunk, False, True)
                return Task(None, Block.of_valid_csr, chunk)
            if self.read_once or self.layer.cluster.imagined:
                return Task(None, steps.check, chunk, *self._check_arguments(index))
        return self._checked(index, steps.check, chunk, *self._check_arguments(index))

    def waiting(self, index: Index) -> Any:
        """A stream's block as an `Unread` or a cache entry, until its batch reads it."""
        assert self.budget
        if self.regrouping:
            return self._block_rows[index]
        product, problem, how = self.product, self.problem, self._check_arguments(index)
        key, shape = product.block_key(index), (problem.height(index[0]),)
        block = self._with_left(index, Task(None, steps.check, TaskRef(key), *how))
        if product.left:
            return self._checked(index, stream.keep_block, block, self.budget.cache)
        if self._is_at_home(index) or (
            problem.a_is_held and not self.layer.cluster.addresses
        ):
            return Task(None, stream.Unread, TaskRef(key), how, shape)
        if (load := product.sparse.loader(key)) and self.one_reader:
            return stream.Unread(load, how, shape, problem.nbytes(index))
        return self._checked(index, stream.keep_block, block, self.budget.cache)

    @cached_property
    def _block_rows(self) -> dict[Index, TaskRef]:
        assert self.regrouping
        assert self.budget
        return self.regrouping.tasks(self.layer, self.workers, self.budget)

    def _is_at_home(self, index: Index) -> bool:
        """Whether a block is already in memory where it will be multiplied."""
        chunk = self.product.sparse.peek(self.product.block_key(index))
        if self.known and not self.layer.cluster.addresses and is_sparse(chunk):
            return True
        held = isinstance(chunk, Future)
        there = self.workers[index] == self.problem.block_homes.get(index)
        return self.layer.cluster.imagined or (held and there)

    def _check_arguments(self, index: Index) -> tuple[Any, ...]:
        product = self.product
        shape, dtype = product.stored_shape(index), product.sparse.dtype
        manner = (product.transposed, product.on_device, product.adds_duplicates)
        return shape, dtype, *manner

    def _checked(self, index: Index, *call: Any) -> TaskRef:
        if (key := (self.check_name, *index)) not in self.layer:
            self.layer.add(key, self.workers[index], *call, pull=True)
        return TaskRef(key)

    def tile(self, panel: int, tile: int) -> TaskRef:
        """A reference to a tile of B, on the worker that owns it."""
        b, chunk = self.product.dense, self.product.tile_key(panel, tile)
        if not self.convert_tiles:
            return TaskRef(chunk)
        if (key := (self.tile_name, panel, tile)) not in self.layer:
            source: Task | TaskRef = TaskRef(chunk)
            if self.loads_b:
                read = b.graph.layers[b.name][chunk]
                source = Task(None, partial, read.func, *read.args, **read.kwargs)
            what = (source, self.product.tile_lengths[tile], self.product.layout(panel))
            call: tuple[Any, ...] = (steps.convert, *what, self._copies)
            if self.budget and self.caches_b:
                call = (stream.keep_tile, *what, self.budget)
            self.layer.add(key, self.owner(panel, tile), *call, pull=True)
        return TaskRef(key)


def _token(*facts: Any) -> str:
    """A quick `tokenize` for strings and numbers in plain containers, by their ``repr``."""
    return sha256(repr(facts).encode()).hexdigest()[:32]
