"""The tasks of `routes` for one exchange. A prepared matrix keeps the last of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.comm.calls import Label
from dask_distspmm.plan import halo
from dask_distspmm.plan.pipeline import Exchange
from dask_distspmm.plan.program import Program
from dask_distspmm.runtime.layer import Tasks
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.inputs import Inputs


class Routing:
    def __init__(
        self,
        layer: Tasks,
        inputs: Inputs,
        programs: Sequence[Program],
        exchange: Exchange,
    ) -> None:
        self.layer, self.inputs, self.exchange = layer, inputs, exchange
        self.programs = {program.worker: program for program in programs}
        #: Whether workers have to settle anything among themselves.
        self.settles = any(program.settles for program in programs)
        self.held: dict[int, TaskRef] = {}

    @cached_property
    def token(self) -> str:
        """Not the product's: products with other dense operands share these tasks."""
        shares = [
            (p.worker, p.jobs, p.audiences, p.helpers) for p in self.programs.values()
        ]
        problem, (_, couplings, only_sums) = self.inputs.problem, self.exchange
        where = (problem.tile_lengths, problem.network.sizes) if couplings else None
        blocks = self._pattern or self.inputs.blocks_token
        return tokenize(blocks, repr((shares, couplings, only_sums, where)))

    @cached_property
    def _pattern(self) -> str | None:
        """What stands for A, if routes follow from its prepared needs alone."""
        inputs = self.inputs
        if self.exchange.couplings or inputs.pattern_anchor is None:
            return None
        needs = [inputs.prepared_needs(p.blocks) for p in self.programs.values()]
        keys = [each.key for each in needs if each]
        facts = (keys, inputs.where, inputs.pattern_anchor)
        return repr(facts) if len(keys) == len(needs) else None

    def routes(self, worker: int, inline: bool = False) -> Any:
        """A worker's `Routes`; ``inline`` if only one task is going to read them."""
        if self.settles:
            if not self.held:
                self._settle()
            return self.held.get(worker, halo.NO_ROUTES)
        if not self.programs[worker].audiences:
            return halo.NO_ROUTES
        return Task(None, halo.direct, worker, self._needs(worker, inline))

    def _key(self, step: str, worker: int) -> Any:
        return (f"spmm-{step}-{self.token}", worker)

    def _needs(self, worker: int, inline: bool = False) -> Task | TaskRef:
        inputs, blocks = self.inputs, self.programs[worker].blocks
        if prepared := inputs.prepared_needs(blocks):
            return prepared
        call = (
            steps.needs,
            *inputs.blocks(blocks),
            inputs.total,
            inputs.product.on_device,
        )
        if inline and inputs.anchor is None:
            return Task(None, *call)
        return self.layer.add(
            self._key("needs", worker), worker, *call, anchor=inputs.anchor
        )

    def _settle(self) -> None:
        inputs, layer, (_, couplings, only_sums) = (
            self.inputs,
            self.layer,
            self.exchange,
        )
        bounds, on_device = inputs.problem.tile_bounds, inputs.product.on_device
        nodes = inputs.problem.network.node_of.tolist()
        needing, solving = defaultdict(dict), defaultdict(dict)  # type: ignore[var-annotated]
        sparing, owning = defaultdict(list), defaultdict(list)
        teams = {
            w: a for w, p in self.programs.items() for a in p.audiences if len(a) > 1
        }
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
                List(j.id, *inputs.blocks(j.blocks)) for j in self.programs[worker].jobs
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
            call = (halo.cover, own, bounds, only_sums, cuts[worker])
            made["cover", worker] = layer.add(
                self._key("cover", worker), worker, *call, far=True
            )

        audiences = {w: p.audiences for w, p in self.programs.items()}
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
            self.held[worker] = layer.add(
                self._key("routes", worker),
                worker,
                *(halo.collect, *what, inputs.total, on_device, far[worker]),
                far=True,
                anchor=inputs.pattern_anchor if self._pattern else inputs.anchor,
                bulky=bool(couplings),
            )
