"""The tasks that make chunks ready for the kernels: A's checked, B's in row order.

Each is done once, however many jobs use the chunk. They are also what draws a lazy
chunk to the worker that the schedule chose for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.graph import internals, tasks
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.graph.layer import ProductLayer, Tasks
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Span
from dask_distspmm.planning.problem import Index, Problem
from dask_distspmm.planning.schedule import LAZY_BLOCKS, Schedule, Wave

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
        self.owner, cluster = schedule.owner, layer.cluster
        a, b, on_device = product.sparse, product.dense, product.on_device
        self.known = None if product.transposed else a.known
        jobs = [job for strip in schedule.strips.values() for job in strip]
        self.workers = {index: job.worker for job in jobs for index in job.blocks}
        routed = bool(schedule.placements)
        self.streams = routed and len(schedule.rounds) > 1
        #: Whether each round reads its own tiles from B's storage.
        self.rereads = schedule.rereads and internals.reads_storage(b.graph, b.name)
        self.forgets, self.round = schedule.rereads, 0
        # Another task costs a cluster a round trip, so tiles that are in place, and that
        # few jobs read, are left for those jobs to check.
        self.convert_tiles = not (
            len(problem.tile_homes) == problem.panels * len(problem.tile_lengths)
            and all(self.owner(*i) in (None, w) for i, w in problem.tile_homes.items())
            and product.dense_axis == 0
            and b.on_device == on_device
            and (
                self.streams
                or max(Counter(job.worker for job in jobs).values()) <= LAZY_BLOCKS
            )
        )
        self.total = int(problem.tile_bounds[-1]) if problem.sizes_known else 0
        #: A key that is wanted for as long as routes are worth keeping.
        self.anchor = (
            product.block_key((0, 0)) if problem.prepared and not self.streams else None
        )

        # Keys name tasks, so they must differ whenever the schedule does. A load that
        # waits for one product's steps can't be shared with another, which may feed it.
        own = (
            a.name,
            b.name,
            product.transposed,
            product.dense_axis,
            product.out_axis,
            signature,
        )
        turns = (
            problem.panels
            * schedule.panels
            * len(schedule.rounds[0].exchanges[0].steps[0])
        )
        waits = self.streams or (
            routed and (turns > schedule.window or len(schedule.placements) > 1)
        )
        where = (cluster.addresses, on_device)
        self.check_name = "spmm-check-" + tokenize(
            a.name, product.transposed, where, repr(self.workers), self.streams and own
        )
        placements = repr((schedule.placements, schedule.placement_of))
        self.tile_name = "spmm-tile-" + tokenize(
            b.name, product.dense_axis, where, placements, waits and own
        )
        self.blocks_token = tokenize(
            self.check_name,
            self.known
            and (sorted(self.known.needs), sorted(problem.block_homes.items())),
        )
        self.token = tokenize(
            self.blocks_token, self.tile_name, self.convert_tiles, own
        )
        self.futures: dict[Key, Any] = {}
        self._tiles: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._readers: Counter[tuple[Any, ...]] = Counter()
        self._gathered: dict[tuple[Any, ...], TaskRef] = {}

    def begin_round(self, waves: Sequence[Wave]) -> None:
        for wave in waves:
            self.blocks(wave.blocks)
        if self.forgets:
            self.round += self.rereads
            for memo in (self._tiles, self._readers, self._gathered):
                memo.clear()

    def blocks(self, indices: Sequence[Index]) -> tuple[List, list[int] | None]:
        """Blocks, and the column at which each starts if that is known."""
        blocks = List(*map(self._block, indices))
        if not self.problem.sizes_known:
            return blocks, None
        return blocks, [int(self.problem.column_bounds[j]) for _, j in indices]

    def prepared_needs(self, indices: tuple[Index, ...]) -> TaskRef | None:
        future = self.known.needs.get(indices) if self.known else None
        if future is None:
            return None
        self.futures[future.key] = future
        return TaskRef(future.key)

    def tiles(self, panel: int, tiles: tuple[int, ...]) -> tuple[Any, ...]:
        """The arguments of `tasks.gather`."""
        if (panel, tiles) not in self._tiles:
            layout, problem = self.product.layout(panel), self.problem
            self._tiles[panel, tiles] = (
                List(*(TaskRef(self._tile(panel, t)) for t in tiles)),
                [problem.tile_spans[t] for t in tiles] if problem.sizes_known else None,
                self.total,
                layout.after_conversion() if self.convert_tiles else layout,
            )
        return self._tiles[panel, tiles]

    def gathered(
        self,
        panel: int,
        columns: Span | None,
        tiles: tuple[int, ...],
        worker: int | None,
        readers: int,
    ) -> Task | TaskRef:
        """Tiles for more readers: from a task of their own, once that saves many edges."""
        which = (panel, columns, tiles, worker)
        if which in self._gathered:
            return self._gathered[which]
        self._readers[which] += readers
        call: tuple[Any, ...] = (tasks.gather, *self.tiles(panel, tiles), columns)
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

    def _block(self, index: Index) -> Task | TaskRef:
        chunk, worker = TaskRef(self.product.block_key(index)), self.workers[index]
        a, on_device = self.product.sparse, self.product.on_device
        at_home = worker == self.problem.block_homes.get(index)
        stored = a.peek(chunk.key) if a.known and self.streams else None
        loads = isinstance(stored, Task) and not stored.dependencies
        if self.known and at_home and a.on_device == on_device and not loads:
            return Task(None, Block.of_valid_csr, chunk)
        key = (self.check_name, *index)
        if key not in self.layer:
            shape = self.product.stored_shape(index)
            # A stream reads a stored block for itself: shared, all would stay in memory.
            source = stored if loads else chunk
            call = (source, shape, a.dtype, self.product.transposed, on_device)
            self.layer.add(
                key, worker, tasks.check, *call, pull=True, after=self.layer.gate
            )
        return TaskRef(key)

    def _tile(self, panel: int, tile: int) -> Key:
        b, chunk = self.product.dense, self.product.tile_key(panel, tile)
        if not self.convert_tiles:
            return chunk
        key = (self.tile_name, self.round, panel, tile)
        if key not in self.layer:
            self.layer.add(
                key,
                self.owner(panel, tile),
                tasks.convert,
                b.graph.layers[b.name][chunk] if self.rereads else TaskRef(chunk),
                self.product.tile_lengths[tile],
                self.product.layout(panel),
                pull=True,
                after=self.layer.gate,
            )
        return key
