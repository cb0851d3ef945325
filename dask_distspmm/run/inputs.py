"""The tasks that make chunks ready for the kernels: A's checked, B's in row order.

Each is done once, however many jobs use the chunk. They are also what draws a lazy
chunk to the worker that the schedule chose for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key
from distributed import Future

from dask_distspmm import _dask
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rowsets import is_thin
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.schedule import LAZY_BLOCKS, Schedule, Wave
from dask_distspmm.run import steps
from dask_distspmm.run.contraction import Contraction
from dask_distspmm.run.layer import ProductLayer, Tasks
from dask_distspmm.run.messages import Setting

#: Up to this many readers, or things read, each reader may refer to each thing.
FEW = 4


class Inputs:
    def __init__(
        self,
        product: Contraction,
        problem: Problem,
        schedule: Schedule,
        layer: Tasks,
        signature: str,
    ) -> None:
        self.product, self.problem, self.layer = product, problem, layer
        self.schedule, self.owner, cluster = schedule, schedule.owner, layer.cluster
        a, b, on_device = product.sparse, product.dense, product.on_device
        self.known = None if product.transposed else a.known
        jobs = [job for strip in schedule.strips.values() for job in strip]
        self.workers = {index: job.worker for job in jobs for index in job.blocks}
        self.rounds = schedule.streams and len(schedule.rounds) > 1
        exchanges = bool(schedule.placements) and not schedule.streams
        #: Whether each round reads its own tiles from B's storage.
        self.rereads = schedule.rereads and _dask.reads_storage(b.graph, b.name)
        self.forgets, self.round = schedule.rereads, 0
        # Another task costs a cluster a round trip, so chunks that are in place, and that
        # few tasks read, are left for those tasks to check.
        self.convert_tiles = not (
            len(problem.tile_homes) == problem.panels * len(problem.tile_lengths)
            and all(self.owner(*i) in (None, w) for i, w in problem.tile_homes.items())
            and product.dense_axis == 0
            and b.on_device == on_device
            and (
                exchanges
                or self.rounds
                or max(Counter(job.worker for job in jobs).values()) <= LAZY_BLOCKS
            )
        )
        self.read_once = exchanges and problem.panels == 1 and not schedule.settles
        self.total = int(problem.tile_bounds[-1]) if problem.sizes_known else 0
        #: A key that is wanted for as long as routes are worth keeping.
        self.anchor = (
            product.block_key((0, 0)) if problem.prepared and not self.rounds else None
        )

        # A key names one value, so these differ whenever the tasks would. A load that
        # waits for one product's steps can't be shared with another, which may feed it.
        form = (product.transposed, product.dense_axis, product.out_axis)
        own = repr((a.name, a.chunks, b.name, b.chunks, form, signature))
        where = (cluster.addresses, problem.network.sizes, on_device)
        self.check_name = "spmm-check-" + _token(
            a.name, product.transposed, where, self.workers, self.rounds and own
        )
        placements = (schedule.placements, schedule.placement_of)
        self.tile_name = "spmm-tile-" + _token(
            b.name, product.dense_axis, where, placements, schedule.streams and own
        )
        homes = sorted(problem.block_homes.items())
        known = (self.known and sorted(self.known.needs), self.anchor, self.read_once)
        self.blocks_token = _token(self.check_name, a.chunks, homes, known)
        self.token = _token(self.blocks_token, self.tile_name, self.convert_tiles, own)
        self.futures: dict[Key, Any] = {}
        self._readers: Counter[tuple[Any, ...]] = Counter()
        self._gathered: dict[tuple[Any, ...], TaskRef] = {}

    def setting(self, panel: int) -> Setting:
        product, problem, layout = (
            self.product,
            self.problem,
            self.product.layout(panel),
        )
        return Setting(
            layout.after_conversion() if self.convert_tiles else layout,
            self._bounds,
            steps.Output(product.dtype, product.out_axis, product.on_device),
            self.layer.cluster.addresses,
            tuple(problem.network.node_of.tolist()),
            self.schedule.narrow,
        )

    @cached_property
    def _bounds(self) -> tuple[int, ...]:
        return (
            tuple(self.problem.tile_bounds.tolist()) if self.problem.sizes_known else ()
        )

    @cached_property
    def _copies(self) -> bool:
        """Whether a tile in another layout is worth copying whole."""
        return not is_thin(self.total, sum(map(self.problem.nnz, self.problem.blocks)))

    def begin_round(self, waves: Sequence[Wave]) -> None:
        for wave in waves:
            self.blocks(wave.blocks)
        if self.forgets:
            self.round += self.rereads
            for memo in (self._readers, self._gathered):
                memo.clear()

    def blocks(self, indices: Sequence[Index]) -> tuple[List, list[int] | None]:
        """Blocks, and the column at which each starts if that is known."""
        offsets = self.offsets(indices) if self.problem.sizes_known else None
        return List(*map(self.block, indices)), offsets

    def offsets(self, indices: Sequence[Index]) -> list[int]:
        return [int(self.problem.column_bounds[j]) for _, j in indices]

    def prepared_needs(self, indices: tuple[Index, ...]) -> TaskRef | None:
        future = self.known.needs.get(indices) if self.known else None
        if future is None:
            return None
        self.futures[future.key] = future
        return TaskRef(future.key)

    def gathered(
        self, panel: int, tiles: tuple[int, ...], worker: int | None, readers: int
    ) -> Task | TaskRef:
        """Tiles for more readers: from a task of their own, once that saves many edges."""
        which = (panel, tiles, worker)
        if which in self._gathered:
            return self._gathered[which]
        self._readers[which] += readers
        setting = self.setting(panel)
        chunks = List(*(self.tile(panel, tile) for tile in tiles))
        spans = setting.spans(tiles) if self.problem.sizes_known else None
        call = (steps.gather, chunks, spans, self.total, setting.layout)
        if min(self._readers[which], len(tiles)) <= FEW:
            return Task(None, *call)
        key, gate = self.layer.key("gather"), self.layer.gate
        self._gathered[which] = self.layer.add(key, worker, *call, after=gate)
        return self._gathered[which]

    def graph_with(self, name: str) -> HighLevelGraph:
        """The whole graph, once all of the product's tasks are made.

        Products may share these tasks' keys, but not a layer of them: Dask merges
        layers by name, and each product has only the tasks that it needs.
        """
        a, b = self.product.sparse, self.product.dense
        layers: dict[str, Any] = {**a.graph.layers, **b.graph.layers}
        dependencies = {**a.graph.dependencies, **b.graph.dependencies}
        layers[name] = ProductLayer(dict(self.layer))
        dependencies[name] = {a.name, b.name}
        if self.rereads:
            dependencies[name] |= dependencies[b.name]
        if self.futures:
            needs = f"prepared-{name}"
            layers[needs], dependencies[needs] = self.futures, set()
            dependencies[name].add(needs)
        return HighLevelGraph(layers, dependencies)

    def block(self, index: Index) -> Task | TaskRef:
        chunk, worker = TaskRef(self.product.block_key(index)), self.workers[index]
        a, on_device = self.product.sparse, self.product.on_device
        at_home = worker == self.problem.block_homes.get(index)
        held = isinstance(a.peek(chunk.key), Future) or self.layer.cluster.imagined
        at_home = (at_home or self.layer.cluster.imagined) and held
        stored = a.peek(chunk.key) if a.known and self.rounds else None
        loads = isinstance(stored, Task) and not stored.dependencies
        if self.known and at_home and a.on_device == on_device and not loads:
            return Task(None, Block.of_valid_csr, chunk)
        key, shape = (self.check_name, *index), self.product.stored_shape(index)
        how = (shape, a.dtype, self.product.transposed, on_device)
        if at_home and (self.read_once or self.layer.cluster.imagined):
            return Task(None, steps.check, chunk, *how)
        if key not in self.layer:
            # A stream reads a stored block for itself: shared, all would stay in memory.
            call = (stored if loads else chunk, *how)
            self.layer.add(
                key, worker, steps.check, *call, pull=True, after=self.layer.gate
            )
        return TaskRef(key)

    def tile(self, panel: int, tile: int) -> TaskRef:
        b, chunk = self.product.dense, self.product.tile_key(panel, tile)
        if not self.convert_tiles:
            return TaskRef(chunk)
        key = (self.tile_name, self.round, panel, tile)
        if key not in self.layer:
            self.layer.add(
                key,
                self.owner(panel, tile),
                steps.convert,
                b.graph.layers[b.name][chunk] if self.rereads else TaskRef(chunk),
                self.product.tile_lengths[tile],
                self.product.layout(panel),
                self._copies,
                pull=True,
                after=self.layer.gate,
            )
        return TaskRef(key)


def _token(*facts: Any) -> str:
    """Of strings and numbers in plain containers, whose ``repr`` tells all of them."""
    return sha256(repr(facts).encode()).hexdigest()[:32]
