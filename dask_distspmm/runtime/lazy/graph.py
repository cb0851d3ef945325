"""Build the Dask graph of a lazy product. For one panel of B, on a cluster::

    A's blocks - (halos) -+- multiply, on worker 0 - C's chunk
                          X
    B's tiles ------------+- multiply, on worker 1 - C's chunk

Each ``multiply`` task runs one worker's whole `Program`. The crossing lines are rows that
the workers exchange among themselves. A worker that makes several chunks has one ``run``
task, and a small ``multiply`` that extracts each chunk. If a block row of A is spread
over several workers, a ``sum`` task makes its chunk.

A product that is larger than memory has one program for each batch: see `stream`. If the
selector leaves moving the tiles to Dask, each job is a plain ``multiply`` task.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from zlib import crc32

import dask.array as da
import scipy.sparse
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dask_distspmm.comm.calls import Label
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block, chunk_of
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.plan.memory import room_around
from dask_distspmm.plan.outlook import Outlook, outlook_of
from dask_distspmm.plan.problem import Job, Problem
from dask_distspmm.plan.program import Program
from dask_distspmm.plan.reasons import explain_form
from dask_distspmm.plan.reduction import SumTree, reduction
from dask_distspmm.runtime.cluster.names import MULTIPLIED, SUMMED
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.decision import assess, decide
from dask_distspmm.runtime.halo_tasks import HaloTasks
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.lazy import engine, steps
from dask_distspmm.runtime.lazy.inputs import Inputs
from dask_distspmm.runtime.lazy.messages import PanelSpec
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.out_of_core import regroup, stream


def build(product: Contraction, options: Options) -> da.Array:
    """Plan a product and return its lazy result. No chunk is read."""
    return Builder(product, *assess(product, options), options).array()


class Builder:
    """Plans a product, and makes its tasks. `array` then gives the lazy result."""

    def __init__(
        self,
        product: Contraction,
        problem: Problem,
        cluster: ClusterState,
        options: Options,
    ) -> None:
        block_rows, self.is_transposed = None, product.transposed
        if regroup.is_needed(product, problem):
            block_rows = regroup.Regrouping(product, problem)
            product, problem = block_rows.regrouped()
        self.product, self.problem = product, problem
        self.decision = decide(product, problem, options)
        self.schedule = schedule = self.decision.schedule
        self.layer = layer = Tasks(cluster)
        layer.always_pins, signature = bool(schedule.budget), self.decision.signature
        self.inputs = Inputs(product, problem, schedule, layer, signature, block_rows)
        layer.token = self.inputs.token
        self.summed = any(len(jobs) > 1 for jobs in schedule.block_rows.values())
        self.name = f"{SUMMED if self.summed else MULTIPLIED}-{layer.token}"
        halo_tasks = partial(HaloTasks, layer, self.inputs.source)
        #: By round, and then by placement of B's tiles.
        self.halo_tasks = [
            list(map(halo_tasks, round.programs, round.exchanges))
            for round in (schedule.rounds if schedule.placements else ())
        ]
        for panel in range(problem.panels):
            if not schedule.placements:
                self._add_up(panel, self._left_to_dask(panel))
            elif schedule.budget:
                self._add_up(panel, self._stream(panel))
            else:
                results = self._exchange(panel)
                if self.summed:
                    self._pull_sums(panel, results)
        plan, blocks = self.decision.plan, [*map(problem.sizes, problem.blocks)]
        form = explain_form(problem.result_row_bytes, blocks, self.inputs.untuned)
        choices = {**plan.choices, "form": form}
        self.plan = dataclasses.replace(plan, n_tasks=len(layer), choices=choices)

    def array(self) -> da.Array:
        room = room_around(self.problem, self.schedule.budget)
        digest = f"{self.decision.digest}-{crc32(repr(self.inputs.untuned).encode())}"
        self.layer.announce(self.name, self.plan, self._outlook(), digest, room)
        product, chunks = self.product, self.product.out_chunks
        meta = backend(product.on_device).meta(len(chunks), product.dtype)
        if product.left:
            empty = scipy.sparse.csr_array((0, 0), dtype=computing_dtype(product.dtype))
            block = Block.of_valid_csr(empty)
            meta = chunk_of(block, product.as_matrix, product.on_device)
        graph: Any = self.inputs.graph_with(self.name)
        graph.layers[self.name].plan = self.plan
        return da.Array(graph, self.name, chunks, meta=meta)

    def _outlook(self) -> Outlook:
        """Kept with the decision, so that an iteration works it out once."""
        kept, known = self.decision.orders, self.product.sparse.known
        operand = (self.is_transposed, bool(known and known.history))
        if (found := kept.get(("outlook", operand))) is None:
            found = outlook_of(self.problem, self.schedule, self.plan, *operand)
            kept["outlook", operand] = found
        return found

    def _is_alone(self, job: Job) -> bool:
        """Whether a job is its block row's only one, and so makes a chunk of C."""
        return len(self.schedule.block_rows[job.block_row]) == 1

    def _exchange(self, panel: int) -> dict[int, TaskRef]:
        """Add each worker's task. Returns, by worker, those that give `Results`."""
        layer, inputs = self.layer, self.inputs
        which = self.schedule.placement_of[panel]
        halo_tasks, results = self.halo_tasks[0][which], {}
        far = self._far(panel, halo_tasks, lambda program: program.far_tiles)
        for order in self._orders(which, inputs.spec(panel)):
            program, worker = order.program, order.program.worker
            arguments = (
                f"{layer.token}-{panel}",
                order,
                halo_tasks.plan(worker, inline=self.problem.panels == 1),
                *map(inputs.block, program.blocks),
                *(inputs.tile(panel, tile) for tile in program.own_tiles),
                far[worker],
            )
            keys = [self._chunk_key(panel, job.block_row) for job in program.jobs]
            if order.finals == (True,):
                layer.add(keys[0], worker, engine.run_one, *keys, *arguments, far=True)
                continue
            key = layer.key("multiply" if self.summed else "run")
            results[worker] = layer.add(key, worker, engine.run, *arguments, far=True)
            for key, job, final in zip(keys, program.jobs, order.finals, strict=True):
                if final:
                    call = (operator.getitem, results[worker], job.id)
                    layer.add(key, worker, *call, urgent=True)
        return results

    def _far(
        self,
        panel: int,
        halo_tasks: HaloTasks,
        tiles: Callable[[Program], Sequence[int]],
    ) -> dict[int, Task | TaskRef]:
        """Each worker's far inputs: ``tiles(program)`` and its helpers' halos."""
        labels = {
            worker: [("tile", t) for t in tiles(p)] + [("halo", w) for w in p.helpers]
            for worker, p in halo_tasks.programs.items()
        }

        def find(label: Label) -> Any:
            kind, n = label
            return self.inputs.tile(panel, n) if kind == "tile" else halo_tasks.plan(n)

        return self.layer.far(self.layer.key("tiles"), labels, find)

    def _stream(self, panel: int) -> dict[Job, TaskRef]:
        """Add a task for each batch of a stream. Returns each job's result."""
        layer, inputs, schedule = self.layer, self.inputs, self.schedule
        rounds = [each[schedule.placement_of[panel]] for each in self.halo_tasks]
        # Each round has its own halos. All rounds share the tiles, and one directory of
        # them.
        programs = [p for each in rounds for p in each.programs.values()]
        tiles = layer.directory(
            layer.key("tiles"),
            {n: [("tile", t) for t in _all_tiles(p)] for n, p in enumerate(programs)},
            lambda label: inputs.tile(panel, label[1]),
        )
        spec, results = inputs.spec(panel), dict[Job, TaskRef]()
        for n, halo_tasks in enumerate(rounds):
            far = self._far(panel, halo_tasks, lambda p: () if tiles else _all_tiles(p))
            for worker, program in halo_tasks.programs.items():
                arguments = (
                    f"{layer.token}-{panel}-{n}",
                    self._order(program, spec, False),
                    schedule.budget,
                    halo_tasks.plan(worker) if halo_tasks.settles else None,
                    tiles,
                    *map(inputs.waiting, program.blocks),
                    far[worker],
                )
                results |= self._batch(panel, program, arguments)
        return results

    def _batch(
        self, panel: int, program: Program, arguments: Sequence[Any]
    ) -> dict[Job, TaskRef]:
        """Add one batch's task, and if it has several jobs a task to extract each."""
        layer, worker, on_device = self.layer, program.worker, self.product.on_device
        keys = {job: self._key_of(panel, job) for job in program.jobs}
        first, *others = keys
        key = layer.key("run") if others else keys[first]
        batch = layer.add(key, worker, stream.run, *arguments, far=True)
        if not others:
            return {first: batch}
        return {
            job: layer.add(key, worker, stream.take, batch, job.id, on_device)
            for job, key in keys.items()
        }

    def _chunk_key(self, panel: int, block_row: int) -> Key:
        return self.product.out_key(self.name, panel, block_row)

    def _key_of(self, panel: int, job: Job) -> Key:
        if self._is_alone(job):
            return self._chunk_key(panel, job.block_row)
        return self.layer.key("multiply")

    def _order(self, program: Program, spec: PanelSpec, lends: bool) -> engine.Order:
        offsets = tuple(self.inputs.offsets(job.blocks) for job in program.jobs)
        finals = tuple(map(self._is_alone, program.jobs))
        return engine.Order(program, spec, offsets, finals, lends)

    def _orders(self, which: int, spec: PanelSpec) -> list[engine.Order]:
        """The workers' orders. The decision caches them, so that they are pickled once."""
        orders, programs = self.decision.orders, self.schedule.rounds[0].programs[which]
        if (found := orders.get((which, spec))) is None:
            lends = self._lends(programs)
            found = [self._order(program, spec, lends) for program in programs]
            orders[which, spec] = found
        return found

    def _lends(self, programs: Sequence[Program]) -> bool:
        """Whether to make the result in shared memory, for a following ``A @ result``.

        That pays if such a product would read whole tiles from a worker of the same node.
        """
        problem = self.problem
        return (
            problem.shares_memory
            and sum(problem.row_lengths) == sum(problem.tile_lengths)
            and self.decision.plan.choices["granularity"].value != "fine"
            and any(step.routes for program in programs for step in program.steps)
        )

    def _left_to_dask(self, panel: int) -> dict[Job, TaskRef]:
        """Add a task for each job, which depends on whole tiles. Returns each result."""
        results, inputs, spec = {}, self.inputs, self.inputs.spec(panel)
        for round in self.schedule.rounds:
            (batch,), (((step,),), *_) = round.batches, round.exchanges[0]
            rows = inputs.gathered(panel, step.tiles, batch.worker, len(batch.jobs))
            for job in batch.jobs:
                key = self._key_of(panel, job)
                output = spec.output if self._is_alone(job) else spec.partial
                call = (steps.multiply_at_once, *inputs.blocks(job.blocks))
                results[job] = self.layer.add(key, job.worker, *call, rows, output)
        return results

    def _totals(self, panel: int) -> dict[int, SumTree]:
        """The tree of additions for each block row that has several jobs."""
        network, stages = self.problem.network, self.schedule.stages
        return {
            block_row: reduction(jobs, block_row + panel, network, stages)
            for block_row, jobs in self.schedule.block_rows.items()
            if len(jobs) > 1
        }

    def _pull_sums(self, panel: int, results: dict[int, TaskRef]) -> None:
        """Add a task for each summed block row, which pulls the jobs' partial results."""
        layer, totals, jobs = self.layer, self._totals(panel), self.schedule.block_rows
        labels = {i: [("results", job.worker or 0) for job in jobs[i]] for i in totals}
        far = layer.far(layer.key("results"), labels, lambda label: results[label[1]])
        spec = self.inputs.spec(panel)
        for i, total in totals.items():
            key, name = self._chunk_key(panel, i), f"{layer.token}-{panel}-{i}"
            call = (engine.add_up, name, total, spec, far[i])
            layer.add(key, total.worker, *call, far=True, urgent=True)

    def _add_up(self, panel: int, results: dict[Job, TaskRef]) -> None:
        """Sum partial results in a tree of tasks, so that a stream's don't pile up."""
        layer, spec = self.layer, self.inputs.spec(panel)

        def added(total: SumTree, output: steps.Output, key: Key) -> TaskRef:
            terms = List(*(sent(term, total.worker) for term in total.terms))
            call = (steps.add, terms, output, total.part)
            return layer.add(key, total.worker, *call, urgent=True)

        def sent(term: SumTree | Job, receiver: int | None) -> TaskRef:
            if not spec.narrows(term.worker, receiver):
                return made(term)
            call = (steps.for_the_wire, made(term), spec.partial)
            return layer.add(layer.key("add"), term.worker, *call, urgent=True)

        @cache
        def made(term: SumTree | Job) -> TaskRef:
            if isinstance(term, Job):
                return results[term]
            return added(term, spec.partial, layer.key("add"))

        for block_row, total in self._totals(panel).items():
            added(total, spec.output, self._chunk_key(panel, block_row))


def _all_tiles(program: Program) -> tuple[int, ...]:
    return program.own_tiles + program.far_tiles
