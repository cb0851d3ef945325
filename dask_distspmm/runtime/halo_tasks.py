"""The Dask tasks that work out each worker's `HaloPlan`, with the steps of `plan.halo`.

Their keys don't depend on B's values, so a prepared matrix keeps their results for later
products (see `RouteCache`).
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.comm.calls import Call, Elsewhere, Far, Label
from dask_distspmm.comm.pull import Fetcher
from dask_distspmm.kernels.backends import backend
from dask_distspmm.plan import halo
from dask_distspmm.plan.halo import NO_HALO, ROWS, HaloPlan
from dask_distspmm.plan.pipeline import Coupling, Pipeline
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.program import Program
from dask_distspmm.runtime.layer import Tasks


class BlockSource(NamedTuple):
    """How the halo tasks read A's blocks, and how long their results are kept."""

    problem: Problem
    on_device: bool
    #: Changes whenever the blocks' values or workers change.
    token: str
    #: Given block indices, returns a nested task that lists those `Block` objects, and
    #: the first column of each.
    blocks: Callable[[Sequence[Index]], tuple[List, Any]]
    #: Given block indices, returns the rows of B that they use, if `prepare` has kept
    #: them.
    prepared_needs: Callable[[tuple[Index, ...]], TaskRef | None] = lambda blocks: None
    #: Results stay in memory for as long as a client wants the key ``anchor``. Results
    #: that depend only on A's pattern use ``pattern_anchor``, on the workers ``where``.
    anchor: Key | None = None
    pattern_anchor: Key | None = None
    where: Any = None


class HaloTasks:
    """Adds the halo tasks of one pipeline to a layer, as `plan` asks for them."""

    def __init__(
        self,
        layer: Tasks,
        source: BlockSource,
        programs: Sequence[Program],
        pipeline: Pipeline,
        lists_own_needs: bool = False,
    ) -> None:
        """With ``lists_own_needs``, a plan lists its worker's rows even with no route."""
        self.layer, self.source, self.pipeline = layer, source, pipeline
        self.programs = {program.worker: program for program in programs}
        self.audiences = {
            p.worker: tuple(sorted({*p.audiences, *[(p.worker,)] * lists_own_needs}))
            for p in programs
        }
        #: Whether any worker's plan depends on another's blocks, through a relay or a
        #: cover.
        self.settles = any(program.settles for program in programs)
        self.total = int(source.problem.tile_bounds[-1])
        self.made: dict[int, TaskRef] = {}

    @cached_property
    def token(self) -> str:
        """A token without B, so that products with other dense operands share the tasks."""
        shares = [
            (w, p.jobs, self.audiences[w], p.helpers) for w, p in self.programs.items()
        ]
        problem, (_, couplings, only_sums) = self.source.problem, self.pipeline
        where = (problem.tile_lengths, problem.network.sizes) if couplings else None
        blocks = self._pattern or self.source.token
        return tokenize(blocks, repr((shares, couplings, only_sums, where)))

    @cached_property
    def _pattern(self) -> str | None:
        """A token for A's pattern; None unless the plans follow from prepared needs."""
        source = self.source
        if self.pipeline.couplings or source.pattern_anchor is None:
            return None
        needs = [source.prepared_needs(p.blocks) for p in self.programs.values()]
        keys = [each.key for each in needs if each]
        facts = (keys, source.where, source.pattern_anchor)
        return repr(facts) if len(keys) == len(needs) else None

    def plan(self, worker: int, inline: bool = False) -> Any:
        """A worker's `HaloPlan`, as a task argument. ``inline`` suits a single reader."""
        if self.settles:
            if not self.made:
                self._add_cover_tasks()
            return self.made.get(worker, NO_HALO)
        if not self.audiences[worker]:
            return NO_HALO
        return Task(None, halo.direct, worker, self._needs(worker, inline))

    def _key(self, step: str, worker: int) -> Any:
        return (f"spmm-{step}-{self.token}", worker)

    def _needs(self, worker: int, inline: bool = False) -> Task | TaskRef:
        source, blocks = self.source, self.programs[worker].blocks
        if prepared := source.prepared_needs(blocks):
            return prepared
        call = (halo.needs, *source.blocks(blocks), self.total, source.on_device)
        if inline and source.anchor is None:
            return Task(None, *call)
        key = self._key("needs", worker)
        return self.layer.add(key, worker, *call, anchor=source.anchor)

    def _add_cover_tasks(self) -> None:
        """Add the ``cut``, ``cover`` and ``routes`` tasks of all workers."""
        source, layer = self.source, self.layer
        _, couplings, only_sums = self.pipeline
        bounds, on_device = source.problem.tile_bounds, source.on_device
        nodes = source.problem.network.node_of.tolist()
        needing, solving = defaultdict(dict), defaultdict(dict)  # type: ignore[var-annotated]
        sparing, owning = defaultdict(list), defaultdict(list)
        audiences = dict(self.audiences)
        teams = {w: a for w, own in audiences.items() for a in own if len(a) > 1}
        for n, coupling in enumerate(couplings):
            solver = coupling.needers[n % len(coupling.needers)]
            solving[solver][n] = coupling
            for needer in coupling.needers:
                needing[needer][n] = coupling
            for owner, _ in coupling.owners:
                owning[owner].append((n, solver))
            crosses = nodes[solver] != nodes[coupling.owners[0][0]]
            for worker in {*coupling.needers, *teams.get(solver, ()) * crosses}:
                sparing[worker].append((n, solver))

        made: dict[Label, Any] = {}
        for worker, own in needing.items():
            jobs = (
                List(j.id, *source.blocks(j.blocks)) for j in self.programs[worker].jobs
            )
            call: tuple[Any, ...] = (halo.cut, List(*jobs), bounds, own, on_device)
            made["cut", worker] = layer.add(self._key("cut", worker), worker, *call)
        cuts = layer.far(
            self._key("cuts", 0),
            {
                w: [("cut", n) for t in own.values() for n in t.needers]
                for w, own in solving.items()
            },
            made.__getitem__,
        )
        for worker, own in solving.items():
            call = (_cover, own, bounds, only_sums, cuts[worker])
            made["cover", worker] = layer.add(
                self._key("cover", worker), worker, *call, far=True
            )

        read: dict[int, list[Label]] = {}
        for worker in sorted(
            set(audiences).union(*(p.helpers for p in self.programs.values()))
        ):
            team = sorted(set().union(*audiences.setdefault(worker, ())))
            sparing[worker] = sparing[worker] if team else []
            read[worker] = [("cut" if w in needing else "needs", w) for w in team]
            read[worker] += [("cover", d) for _, d in sparing[worker] + owning[worker]]
        far = layer.far(
            self._key("covers", 0),
            read,
            lambda label: made.get(label) or self._needs(label[1]),
        )
        for worker in read:
            what = (worker, audiences[worker], sparing[worker], owning[worker])
            self.made[worker] = layer.add(
                self._key("routes", worker),
                worker,
                *(_collect, *what, self.total, on_device, far[worker]),
                far=True,
                anchor=source.pattern_anchor if self._pattern else source.anchor,
                bulky=bool(couplings),
            )


def _cover(
    couplings: Mapping[int, Coupling], bounds: np.ndarray, only_sums: bool, far: Far
) -> dict[tuple[int, int], Any]:
    """Run `halo.cover` on each coupling. The keys are ``(coupling number, owner)``."""
    found: dict[tuple[int, int], Any] = {}
    cuts = [[_part(far["cut", w], n) for w in t.needers] for n, t in couplings.items()]
    with Fetcher() as fetcher:
        arrivals = fetcher.fetch(cuts)
        for (n, coupling), own in zip(couplings.items(), arrivals, strict=True):
            by_needer = dict(zip(coupling.needers, own, strict=True))
            shares = halo.cover(by_needer, bounds, coupling, only_sums)
            found |= {(n, whose): share for whose, share in shares.items()}
    return found


def _collect(
    worker: int,
    audiences: Sequence[tuple[int, ...]],
    sparing: Sequence[tuple[int, int]],
    owning: Sequence[tuple[int, int]],
    total: int,
    on_device: bool,
    far: Far,
) -> HaloPlan:
    """Fetch a worker's parts of the cuts and covers, and run `halo.collect` on them.

    ``sparing`` lists the couplings that remove rows from the worker's needs, and
    ``owning`` those that move nonzeros to it. Each is a coupling's number and the worker
    that found its cover.
    """
    team = sorted(set().union(*audiences))
    asked = [
        [far.get(("needs", w)) or _part(far["cut", w], ROWS) for w in team],
        [_part(far["cover", solver], (n, ROWS)) for n, solver in sparing],
        [_part(far["cover", solver], (n, worker)) for n, solver in owning],
    ]
    with Fetcher() as fetcher:
        used, spared, shares = next(fetcher.fetch([asked]))
    by_rank = dict(zip(team, used, strict=True))
    plan = halo.collect(audiences, by_rank, spared, shares, total)
    if not on_device:
        return plan
    kernels = backend(True)
    held = {
        needer: {j: p._replace(block=kernels.to_block(p.block)) for j, p in own.items()}
        for needer, own in plan.held.items()
    }
    kernels.synchronize()
    return plan._replace(held=held)


def _part(whole: Any, which: Any) -> Call:
    at = (whole,) * isinstance(whole, Elsewhere)
    return Call("", operator.getitem, (whole, which), at)
