"""Describe one chain to the selector, and build the tasks that run it as a loop.

As in `Launch`, each chunk of a result depends on all ranks, though it reads only one::

    local matrices, chunks of inputs - rank 0 -+- its chunks of the results
                                         ║     X
    local matrices, chunks of inputs - rank 1 -+- its chunks of the results
"""

from __future__ import annotations

import bisect
import dataclasses
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, List, TaskRef
from dask.typing import Key
from distributed import Future
from distributed.protocol.pickle import dumps

from dask_distspmm.array import arranged, loop_memory, shares
from dask_distspmm.array.fusion import operations
from dask_distspmm.array.fusion.graphs import chunk_indices
from dask_distspmm.array.fusion.program import Draft, Hop
from dask_distspmm.array.fusion.steps import Outline, Place, Step
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.reductions import PLUS_TIMES
from dask_distspmm.plan.arrangement import Arrangement, Chunking, overlap
from dask_distspmm.plan.chain import Chain, Products, Way, select_chain
from dask_distspmm.plan.plan import Choice, Plan
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.reasons import NOT_SUMMED, ON_A_GPU, explain_form
from dask_distspmm.runtime.cluster.names import RANK
from dask_distspmm.runtime.cluster.pins import noted
from dask_distspmm.runtime.cluster.state import cluster_state
from dask_distspmm.runtime.decision import assess, decide, homes_of, shares_memory
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.layer import Tasks, by_label
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.records import Note
from dask_distspmm.runtime.spmd import chain
from dask_distspmm.runtime.spmd.launch import other_ranks
from dask_distspmm.runtime.spmd.setup import Request, is_prepared


def may_move_matrix(problem: Problem, options: Options) -> bool:
    """Whether a single product is worth pricing with copies of A."""
    if problem.network.nodes == 1 or options.chain.copies != "auto":
        return problem.network.nodes > 1 and options.chain.copies != 1
    homes = problem.tile_homes.values()
    lies_together = len(set(homes)) == 1 or len(problem.tile_lengths) == 1
    return problem.prepared and problem.b_columns > 1 and lies_together


def moves_matrix(product: Step) -> bool:
    """Whether a single product is faster as a loop. Asking doesn't prepare the matrix."""
    loop = Loop([product], [product], {})
    return loop.select(loop.is_shared_out())[0] is not None


class Loop:
    """One chain on the current cluster: `choose` decides how, and `graph` builds it."""

    def __init__(
        self,
        steps: Sequence[Step],
        results: Sequence[Step],
        made: Mapping[str, da.Array],
    ) -> None:
        """``made`` has the arrays of earlier steps that the chain reads."""
        setting, self.draft = steps[-1].setting, Draft(steps, results)
        assert setting
        self.options, self.on_device = setting.options, setting.on_device
        self.arrays = {
            key: step.array().T if key[1] else step.array()
            for key, step in self.draft.matrices.items()
        }
        self.matrices = {key: Operand.of(A) for key, A in self.arrays.items()}
        self.inputs = {
            x.name: made[x.name] if x.name in made else x.array()
            for x, _ in self.draft.inputs
        }
        chunks = {
            name: dict(enumerate(map(x.peek, x.keys())))
            for name, x in zip(self.inputs, map(Operand.of, self.inputs.values()))  # noqa: B905
        }
        parts = (x for A in self.matrices.values() for x in shares.held_parts(A))
        futures = [x for part in parts for x in shares.futures_of(part)]
        futures += (x for c in chunks.values() for x in c.values() if type(x) is Future)
        self.cluster = cluster_state(futures, self.options.topology, self.on_device)
        self.homes = {name: homes_of(x, self.cluster) for name, x in chunks.items()}
        self.room = loop_memory.rank_room(self.cluster, self.on_device)
        self.is_crowded_out = False
        self.nnz = self._nonzeros()
        work = dict.fromkeys(self.matrices, 0.0)
        for hop, count in self.draft.hops.items():
            work[hop.matrix] += count * self.nnz[hop.matrix] * hop.dense.width
        #: The matrices' keys, sorted by the work of their products, largest first.
        self.by_work = sorted(work, key=lambda key: -work[key])
        plain = (A.untransposed()[0] for A in self.matrices.values())
        self.is_kept = all(map(is_prepared, plain))
        self.lengths = {outline.shape[0] for outline in self.draft.tiled}
        #: The name of the ranks' tasks.
        self.name = f"{RANK}-{uuid.uuid4().hex}"
        self.order: arranged.Order | None = None

    def _nonzeros(self) -> dict[Any, float]:
        """An estimate of each matrix's nonzeros.

        A lazy matrix may have twice as many as its parts, as ``A + A.T`` does.
        """

        def most(A: Operand) -> float:
            counts = (
                loop_memory.known_nonzeros(x, self.cluster) or 0
                for x in shares.held_parts(A)
            )
            return sum(counts) * (1 if shares.is_in_memory(A) else 2)

        return {key: most(A) for key, A in self.matrices.items()}

    def is_shared_out(self) -> bool:
        ranks = self.cluster.ranks
        return all(shares.is_shared_out(A, ranks) for A in self.matrices.values())

    def choose(self) -> tuple[Way | None, dict[str, Choice]]:
        """The way to run the chain, or None for unfused, and the reasons.

        Matrices are prepared only if a loop pays. The choice is then made again, with
        exact counts of the rows that travel.
        """
        if self.is_crowded_out:
            return None, {"fuse": Choice(False, "Too many other loops are under way.")}
        if self.is_shared_out():
            return self.select(True)
        if (found := self.select(False))[0] is None:
            return found
        self.matrices = {
            key: shares.in_row_blocks(A, self.cluster) for key, A in self.arrays.items()
        }
        self.nnz = self._nonzeros()
        way, choices = self.select(True, is_fused=True)
        return way, choices | ({"fuse": found[1]["fuse"]} if way else {})

    def select(
        self, is_shared_out: bool, is_fused: bool = False
    ) -> tuple[Way | None, dict[str, Choice]]:
        draft, cluster, wishes = self.draft, self.cluster, self.options.chain
        by_work = [self.matrices[key] for key in self.by_work] * is_shared_out
        self.usual = arranged.arrangement_of(by_work, self.lengths, cluster.ranks)
        ends, end_traffic = self._ends()
        steps = {x: n for x, n in draft.operations.items() if not x.is_product}
        tiles = {x: n for x, n in steps.items() if Place.TILES in x.places}
        facts = Chain(
            products=self._products(self.matrices if is_shared_out else {}, self.usual),
            steps=sum(steps.values()),
            reductions=sum(
                n for x, n in tiles.items() if x.result.place is Place.WHOLE
            ),
            step_bytes=sum(n * x.result.nbytes for x, n in tiles.items()),
            chunks=max(int(np.prod([*map(len, x.chunks)])) for x in draft.tiled),
            columns=draft.columns,
            ends=ends,
            end_traffic=end_traffic,
            matrix_bytes=sum(map(self._matrix_bytes, self.matrices)),
            dense_bytes=draft.peak_bytes(),
            room=self.room,
            skew=max(self.usual.layout((n, n)).skew for n in self.lengths),
            network=cluster.network,
            threads=cluster.threads_per_worker,
            shares_memory=shares_memory(cluster.network, self.on_device),
            has_cluster=cluster.client is not None,
            nnz=sum(self.nnz.values()),
            unprepared=sum(
                self.nnz[key]
                for key, A in self.matrices.items()
                if not shares.is_shared_out(A, cluster.ranks)
            ),
            is_kept=self.is_kept,
            lone_traffic=self._lone_traffic(),
        )
        renumbering: Any = "The matrix is yet to be prepared."
        if is_shared_out:
            renumbering = arranged.why_not_renumbered(by_work, cluster)
        wishes = dataclasses.replace(wishes, fuse=True) if is_fused else wishes
        return select_chain(
            facts, wishes, renumbering or partial(self._renumbered, facts)
        )

    def _matrix_bytes(self, key: tuple[str, bool]) -> float:
        hops = [hop for hop in self.draft.hops if hop.matrix == key]
        A, itemsize = self.matrices[key], max(x.dense.meta.itemsize for x in hops)
        needs = loop_memory.Needs(any(hop.transposed for hop in hops), itemsize)
        return float(needs.matrix_bytes(self.nnz[key], A.shape[0], A.dtype))

    def _request(self, A: Operand, layout: Any) -> Request:
        how = (self.cluster, self.options.wishes, self.on_device)
        return shares.request_for(A, layout, *how)

    def _products(
        self, matrices: Mapping[Any, Operand], arrangement: Arrangement
    ) -> list[Products]:
        """Describe each kind of product. Its traffic is counted only in ``matrices``."""
        found, ranks = [], self.cluster.ranks
        for hop, count in self.draft.hops.items():
            A, rows = self.matrices[hop.matrix], np.zeros((ranks, ranks))
            if matrices and ranks > 1:
                layout = arrangement.layout(A.shape)
                rows = self._request(matrices[hop.matrix], layout).planned().rows
            size = (
                A.shape,
                self.nnz[hop.matrix],
                hop.dense.width * self._dtype(hop).itemsize,
            )
            found.append(Products(count, *size, rows.T if hop.transposed else rows))
        return found

    def _renumbered(self, facts: Chain) -> Chain:
        A = self.matrices[self.by_work[0]]
        self.order = arranged.order_of(A, self.cluster)
        arrangement = self.order.arrangement
        products = self._products(self._arranged(arrangement, self.order), arrangement)
        skew = arrangement.layout(A.shape).skew
        return dataclasses.replace(facts, products=products, skew=skew)

    def _arranged(
        self, arrangement: Arrangement, order: arranged.Order | None
    ) -> dict[Any, Operand]:
        return {
            key: arranged.arranged(A, arrangement, order, self.cluster)
            for key, A in self.matrices.items()
        }

    def _lone_traffic(self) -> np.ndarray | None:
        """The bytes between workers if the chain's only product ran unfused, or None."""
        if sum(self.draft.hops.values()) > 1 or len(self.inputs) > 1:
            return None
        (hop,), (B,) = self.draft.hops, self.inputs.values()
        if B.shape != hop.dense.shape:
            return None
        A = self.arrays[hop.matrix]
        product = operations.contraction_for(hop.transposed, PLUS_TIMES, A, B)
        problem, _ = assess(product, self.options)
        return decide(product, problem, self.options).plan.traffic

    def _owners(self, outline: Outline, step: Step | None = None) -> tuple[int, ...]:
        """The rank of each chunk of a result, or of the input ``step``.

        That is the rank that has the chunk already, or else the one that owns its middle
        row.
        """
        if step is None and outline.place is Place.WHOLE:
            return (0,) * int(np.prod([*map(len, outline.chunks)]))
        homes = self.homes[step.name] if step else {}
        tops = self.usual.bounds[outline.shape[0]][:-1]
        return tuple(
            homes.get(n, bisect.bisect(tops, (rows.start + rows.stop) // 2) - 1)
            for n, (rows, _) in enumerate(Chunking(outline.chunks, ()).boxes())
        )

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of inputs and results on each rank, and the bytes sent between ranks.

        They are sent to turn Dask's chunks into the ranks' tiles, and back.
        """
        ranks, draft = self.cluster.ranks, self.draft
        held, traffic = np.zeros(ranks), np.zeros((ranks, ranks))
        ends: list[Any] = [(x.outline, x) for x, is_tile in draft.inputs if is_tile]
        ends += ((x.outline, None) for x in draft.results if x.outline in draft.tiled)
        for outline, step in ends:
            chunking = Chunking(outline.chunks, self._owners(outline, step))
            tops = self.usual.bounds[outline.shape[0]]
            for (rows, columns), owner in zip(
                chunking.boxes(), chunking.owners, strict=True
            ):
                size = len(columns) * outline.meta.itemsize
                held[owner] += len(rows) * size
                first = bisect.bisect(tops, rows.start) - 1
                for rank in range(first, bisect.bisect_left(tops, rows.stop)):
                    pair = (owner, rank) if step else (rank, owner)
                    traffic[pair] += (
                        len(overlap(rows, range(*tops[rank : rank + 2]))) * size
                    )
        np.fill_diagonal(traffic, 0)
        return held, traffic

    def _requests(self, way: Way) -> tuple[Arrangement, dict[Any, Request]]:
        """The way's arrangement, and a request for each matrix. Any copy is made now."""
        arrangement, matrices = self.usual, self.matrices
        if way.is_renumbered and self.order:
            bounds = {**arrangement.bounds, **self.order.arrangement.bounds}
            arrangement = self.order.arrangement._replace(bounds=bounds)
            matrices = self._arranged(arrangement, self.order)
        elif way.groups:
            how = (self.lengths, self.cluster.ranks, way.groups, self.draft.columns)
            by_work = [self.matrices[key] for key in self.by_work]
            arrangement = arranged.arrangement_of(by_work, *how)
            matrices = self._arranged(arrangement, None)
        return arrangement, {
            key: self._request(matrices[key], arrangement.layout(A.shape))
            for key, A in self.matrices.items()
        }

    def plan(
        self, way: Way, choices: Mapping[str, Choice], hop: Plan | None = None
    ) -> Plan:
        """The chain's `Plan`. ``hop`` is the plan of a product with the busiest matrix."""
        first = self.by_work[0]
        hop = hop or self._requests(way)[1][first].planned().plan
        height, width = self.matrices[first].shape
        chunks = sum(len(self._owners(step.outline)) for step in self.draft.results)
        return dataclasses.replace(
            hop,
            shape=(height, width, max(x.dense.width for x in self.draft.hops)),
            nnz=int(self.nnz[first]),
            hops=sum(self.draft.hops.values()),
            hop_shapes=self._hop_shapes(),
            traffic=way.traffic,
            n_tasks=self.cluster.ranks + chunks,
            seconds=way.seconds,
            peak_memory=int(way.memory),
            choices={**choices, **hop.choices, "form": self._form(way)},
            exact=False,
        )

    def _hop_shapes(self) -> tuple[tuple[float, float, float], ...]:
        """The shape of each hop's product, or nothing if all are alike."""
        shapes = {}
        for hop in self.draft.hops:
            rows, inner = self.matrices[hop.matrix].shape[
                :: -1 if hop.transposed else 1
            ]
            shapes[hop] = (rows, inner, hop.dense.width)
        are_alike = len({*shapes.values()}) == 1
        return () if are_alike else tuple(shapes[hop] for hop in self.draft.hop_order)

    def _form(self, way: Way) -> Choice:
        """Which form the kernel gives the busiest matrix, for its widest product."""
        key, copies = self.by_work[0], max(len(way.groups), 1)
        sizes = [
            -(-hop.dense.width // copies) * self._dtype(hop).itemsize
            for hop in self.draft.hops
            if hop.matrix == key
        ]
        (height, width), share = self.matrices[key].shape, copies / self.cluster.ranks
        blocks = [(self.nnz[key] * share, height * share, width)]
        obstacle = None if key in self.draft.summed else NOT_SUMMED
        return explain_form(
            max(sizes), blocks, ON_A_GPU if self.on_device else obstacle
        )

    def _dtype(self, hop: Hop) -> np.dtype[Any]:
        A = self.matrices[hop.matrix]
        return computing_dtype(np.result_type(A.dtype, hop.dense.meta.dtype))

    def graph(self, way: Way, choices: Mapping[str, Choice]) -> HighLevelGraph:
        """The loop's graph, with a layer for each result. The matrices are set up now."""
        cluster, draft = self.cluster, self.draft
        arrangement, requests = self._requests(way)
        shared = [*map(shares.set_up, requests.values())]
        order = self.order if way.is_renumbered else None
        layer, program = Tasks(cluster), draft.program(self._owners)
        name, sources = self.name, [each.source for each in shared]
        layer.token = name.removeprefix(f"{RANK}-")
        code = DataNode(None, dumps((arrangement, program)))
        inputs = [*self._chunks_by_rank(sources)]
        hop = shared[[*requests].index(self.by_work[0])].setup.plan
        note = Note(cluster.addresses, self.plan(way, choices, hop), "chain")
        for rank in range(cluster.ranks):
            local = [each.setup.locals[rank] for each in shared]
            arguments = (
                List(*local),
                List(*(List(*each.setup.blocks[rank]) for each in shared)),
                order and layer.held(order.futures[rank]),
                *(each[rank] for each in inputs),
            )
            if cluster.client:
                keys = DataNode(None, [x.key for x in local])
                layer.add(
                    (name, rank), rank, chain.on_worker, name, code, keys, *arguments
                )
                layer[name, rank] = noted(layer[name, rank], note)
            else:
                layer.add((name, rank), rank, chain.alone, code, *arguments)
        results = self._results(layer, name)
        for each in shared:
            layer.futures.update(each.setup.futures)
        graph: Any = on_top(name, {**layer, **layer.futures}, *sources)
        for result, tasks in results.items():
            graph.layers[result] = MaterializedLayer(tasks)
            graph.dependencies[result] = {name}
        return graph

    def _chunks_by_rank(self, sources: list[Operand]) -> Iterator[list[Any]]:
        """For each input, each rank's chunks by number. Adds the input to ``sources``."""
        for step, is_tile in self.draft.inputs:
            array, ranks = self.inputs[step.name], range(self.cluster.ranks)
            if not is_tile and array.npartitions > 1:
                array = array.rechunk(-1, method="tasks")
            sources.append(operand := Operand.of(array))
            chunks: list[dict[int, Any]] = [{} for _ in ranks]
            owners = self._owners(step.outline, step) if is_tile else ()
            for n, key in enumerate(operand.keys()):
                for rank in [owners[n]] if is_tile else ranks:
                    chunks[rank][n] = TaskRef(key)
            yield [by_label(own, own) for own in chunks]

    def _results(self, layer: Tasks, name: str) -> dict[str, dict[Key, Any]]:
        """For each result, the tasks that take its chunks from the ranks' outputs."""
        far, results = other_ranks(layer, name, self.cluster.ranks), {}
        for number, step in enumerate(self.draft.results):
            results[step.name] = tasks = Tasks(self.cluster)
            chunks = zip(chunk_indices(step), self._owners(step.outline), strict=True)
            for n, (index, rank) in enumerate(chunks):
                call = (chain.result, TaskRef((name, rank)), (number, n), far[rank])
                tasks.add((step.name, *index), rank, *call, far=True)
        return {result: dict(tasks) for result, tasks in results.items()}
