"""The tasks that make chunks ready for the kernels: A's checked, B's in row order.

Each is done once, however many jobs use the chunk. They are also what draws a lazy
chunk to the worker that the schedule chose for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.cluster.pinning import pinned_task
from dask_distspmm.cluster.survey import Survey
from dask_distspmm.graph import tasks
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.graph.layer import ProductLayer
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Span
from dask_distspmm.planning.problem import Index, Problem
from dask_distspmm.planning.schedule import LAZY_BLOCKS, Schedule


class Inputs:
    def __init__(
        self,
        product: Contraction,
        problem: Problem,
        schedule: Schedule,
        cluster: Survey,
    ) -> None:
        self.product, self.problem = product, problem
        self.owners, self.cluster = schedule.owners, cluster
        a, b = product.sparse, product.dense
        self.known = None if product.transposed else a.known
        jobs = [job for wave in schedule.waves for job in wave.jobs]
        self.workers = {index: job.worker for job in jobs for index in job.blocks}
        # Pinned tasks skip the scheduler's queue, so they mustn't start a long stream.
        self.pull_blocks = not any(wave.turn for wave in schedule.waves)
        self.pull_tiles = problem.panels <= LAZY_BLOCKS
        # Another task costs a cluster a round trip, so tiles that are in place, and that
        # few jobs read, are left for those jobs to check.
        self.convert_tiles = not (
            len(problem.tile_homes) == problem.panels * len(problem.tile_lengths)
            and product.dense_axis == 0
            and b.on_device == product.on_device
            and max(Counter(job.worker for job in jobs).values()) <= LAZY_BLOCKS
        )
        self.total = int(problem.tile_bounds[-1]) if problem.sizes_known else 0

        where = (
            cluster.addresses,
            repr(self.workers),
            self.pull_blocks,
            product.on_device,
        )
        self.check_name = "spmm-check-" + tokenize(a.name, product.transposed, where)
        where_tiles = (cluster.addresses, repr(self.owners), product.on_device)
        self.tile_name = "spmm-tile-" + tokenize(
            b.name, product.dense_axis, where_tiles
        )
        self.checks: dict[Key, Any] = {}
        self.conversions: dict[Key, Any] = {}
        self.futures: dict[Key, Any] = {}
        self._spans: dict[tuple[int, ...], list[Span]] = {}
        self.token = tokenize(
            self.check_name,
            self.tile_name,
            self.convert_tiles,
            self.known
            and (sorted(self.known.needs), sorted(problem.block_homes.items())),
        )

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

    def spans(self, tiles: tuple[int, ...]) -> list[Span]:
        if tiles not in self._spans:
            bounds = self.problem.tile_bounds
            self._spans[tiles] = [(int(bounds[t]), int(bounds[t + 1])) for t in tiles]
        return self._spans[tiles]

    def tiles(self, panel: int, tiles: tuple[int, ...]) -> tuple[Any, ...]:
        """The arguments of `tasks.gather`."""
        layout = self.product.layout(panel)
        return (
            List(*(TaskRef(self._tile(panel, t)) for t in tiles)),
            self.spans(tiles) if self.problem.sizes_known else None,
            self.total,
            layout.after_conversion() if self.convert_tiles else layout,
        )

    def graph_with(self, name: str, own: Mapping[Key, Task]) -> HighLevelGraph:
        """The whole graph, given the rest of the product's tasks.

        Products may share these tasks' keys, but not a layer of them: Dask merges
        layers by name, and each product has only the tasks that it needs.
        """
        a, b = self.product.sparse, self.product.dense
        layers: dict[str, Any] = {**a.graph.layers, **b.graph.layers}
        dependencies = {**a.graph.dependencies, **b.graph.dependencies}
        layers[name] = ProductLayer({**self.checks, **self.conversions, **own})
        dependencies[name] = {a.name, b.name}
        if self.futures:
            needs = f"prepared-{name}"
            layers[needs], dependencies[needs] = self.futures, set()
            dependencies[name].add(needs)
        return HighLevelGraph(layers, dependencies)

    def _block(self, index: Index) -> Task | TaskRef:
        chunk, worker = TaskRef(self.product.block_key(index)), self.workers[index]
        a, on_device = self.product.sparse, self.product.on_device
        at_home = worker == self.problem.block_homes.get(index)
        if self.known and at_home and a.on_device == on_device:
            return Task(None, Block.of_valid_csr, chunk)
        key = (self.check_name, *index)
        if key not in self.checks:
            stored = self.product.stored_index(index)
            shape = tuple(
                lengths[n] for lengths, n in zip(a.chunks, stored, strict=True)
            )
            pin = self.cluster.pin(worker, self.pull_blocks)
            self.checks[key] = pinned_task(
                key,
                pin,
                tasks.check,
                chunk,
                shape,
                a.dtype,
                self.product.transposed,
                on_device,
            )
        return TaskRef(key)

    def _tile(self, panel: int, tile: int) -> Key:
        chunk = self.product.tile_key(panel, tile)
        if not self.convert_tiles:
            return chunk
        key = (self.tile_name, panel, tile)
        if key not in self.conversions:
            owner = self.owners[panel][tile] if self.owners else None
            self.conversions[key] = pinned_task(
                key,
                self.cluster.pin(owner, self.pull_tiles),
                tasks.convert,
                TaskRef(chunk),
                self.product.tile_lengths[tile],
                self.product.layout(panel),
            )
        return key
