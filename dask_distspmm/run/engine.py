"""Run a `Program`: one task on each worker, which asks its peers for what it lacks.

The task depends on every tile and route that it or its helpers read, so it starts only
when all of them exist, and never waits for another task. But those that are *far* stay
where they are (see `exchange`). Their rows come as messages, two steps at a time, while
this thread multiplies by the rows of the step before.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from dask_distspmm.kernels.cpu.memory import LEAST_SHARED_BYTES, sharing
from dask_distspmm.kernels.partials import Partial
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.plan.pipeline import Route
from dask_distspmm.plan.problem import Job
from dask_distspmm.plan.program import Program
from dask_distspmm.plan.reduction import Sum
from dask_distspmm.run import steps
from dask_distspmm.run.calls import Call, Elsewhere, Far, itself
from dask_distspmm.run.exchange import Visit
from dask_distspmm.run.messages import Messages, Setting, picks_of, rows_of
from dask_distspmm.run.routes import NO_ROUTES, Routes


class Results(dict[steps.JobId, Any]):
    """Of a worker's jobs. Finished chunks count against its memory under their own keys."""

    def partial_bytes(self) -> int:
        return sum(r.values.nbytes for r in self.values() if isinstance(r, Partial))


@dataclass(frozen=True, eq=False)
class Order:
    """All of a worker's task that is the same for every product of one plan."""

    program: Program
    setting: Setting
    #: For each job, the first column of each of its blocks.
    offsets: tuple[Sequence[int], ...]
    #: For each job, whether it makes a chunk of C rather than partial rows.
    finals: tuple[bool, ...]
    #: Whether that lies in shared memory, for the next product to read it there.
    lends: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _order, (self.pickled,)

    @functools.cached_property
    def pickled(self) -> bytes:
        return pickle.dumps([getattr(self, f.name) for f in dataclasses.fields(self)])


@functools.lru_cache(64)
def _order(pickled: bytes) -> Order:
    order = Order(*pickle.loads(pickled))
    vars(order)["pickled"] = pickled
    return order


def run(name: str, order: Order, routes: Routes, *inputs: Any) -> Results:
    """``inputs`` are each job's blocks, then the worker's own tiles, and then `Far`.

    Dask would take longer over nested lists than a small product takes.
    """
    program, setting, given = order.program, order.setting, iter(inputs)
    blocks = [([next(given) for _ in at], at) for at in order.offsets]
    own = {tile: next(given) for tile in program.own_tiles}
    messages = _Requests(name, setting, program.worker, routes, next(given))
    plan = [step for step in program.steps if any(step)] or program.steps[:1]
    outputs = [setting.output if final else setting.partial for final in order.finals]
    sums: list[Any] = [None] * len(blocks)
    # A worker's only chunk can be posted, which is worth a segment however small it is.
    least = 1 if order.finals == (True,) else LEAST_SHARED_BYTES
    with Visit(setting.nodes[program.worker]) as visit:
        arrivals = visit.fetch(
            [
                [
                    [*map(messages.rows, step.routes)],
                    [*map(messages.sums, step.returns)],
                ]
                for step in plan
            ]
        )
        for n, step in enumerate(plan):
            received, returned = next(arrivals)
            phase = "multiply" if step is plan[-1] else "accumulate" if n else "local"
            with visit.timed(phase), sharing(order.lends, least):
                where = (setting.spans(step.tiles), setting.bounds[-1], setting.layout)
                local = Rows([own[tile] for tile in step.tiles], *where)
                contents = [setting.contents(route) for route in step.routes]
                rows = rows_of(local, received, contents, routes.needs)
                for j, (job, output) in enumerate(
                    zip(program.jobs, outputs, strict=True)
                ):
                    begun = steps.multiply(*blocks[j], rows, output, sums[j])
                    sums[j] = steps.add_returned(
                        begun, job.id, returned, output.on_device
                    )
            del received, returned, rows
    return Results(
        (job.id, steps.finish(sums[j], blocks[j][0], outputs[j]))
        for j, job in enumerate(program.jobs)
    )


def run_one(key: Key, *arguments: Any) -> Any:
    """`run`, for a worker whose only job makes the chunk of C that has this key."""
    (chunk,) = run(*arguments).values()
    Visit().post(key, chunk)
    return chunk


def add_up(name: str, total: Sum, setting: Setting, far: Far) -> Any:
    """A chunk of C from the partial rows of several jobs, added where they lie first."""
    assert total.worker is not None
    messages = _Requests(name, setting, total.worker, NO_ROUTES, far)
    with Visit(setting.nodes[total.worker]) as visit:
        terms = next(visit.fetch([messages.terms(total)]))
        with visit.timed("sum"):
            return steps.add(terms, setting.output, total.part)


class _Requests(Messages):
    """One worker's messages as `Call` trees. ``name`` is that of the product's panel."""

    def __init__(
        self, name: str, setting: Setting, worker: int, routes: Routes, far: Far
    ) -> None:
        super().__init__(setting)
        self.name, self.worker, self.own, self.far = name, worker, routes, far

    def call(
        self, step: str, worker: int, function: Callable[..., Any], *args: Any
    ) -> Call:
        inputs = [x for arg in args for x in (arg if type(arg) is list else [arg])]
        at = tuple(x for x in inputs if isinstance(x, Elsewhere))
        if not at and worker != self.worker:  # anything that lies on that worker
            anchor = self.far.get(("routes", worker), self.far.get(("results", worker)))
            at = (anchor,) * isinstance(anchor, Elsewhere)
        address = self.setting.addresses[worker] if at else ""
        return Call(step, function, args, at, address, self.setting.nodes[worker])

    def shared(self, route: Route, message: Call) -> Call:
        if route.readers == 1 and route.receiver == self.worker:
            return message
        arrived = self.call("", route.receiver, itself, message)
        name = (self.name, route.number)
        return dataclasses.replace(arrived, name=name, readers=route.readers)

    def tiles(self, tiles: Sequence[int]) -> list[Any]:
        return [self.far["tile", tile] for tile in tiles]

    def picks(self, route: Route) -> steps.Picks:
        assert route.spans
        source = self.setting.source(route)
        return picks_of(source, route.spans, route.audience, self.own.needs)

    def routes(self, worker: int) -> Any:
        return self.far["routes", worker]

    def result(self, job: Job) -> Call:
        assert job.worker is not None
        results = self.far["results", job.worker]
        return self.call("", job.worker, operator.getitem, results, job.id)

    def added(self, total: Sum) -> Call:
        call: Call = super().added(total)
        if total.part[1] > 1:  # each worker of the node asks for a part of the same sum
            ((whole,), *rest), (term,) = call.args, total.terms
            name = (self.name, term.worker)
            whole = dataclasses.replace(whole, name=name, readers=total.part[1])
            call = dataclasses.replace(call, args=([whole], *rest))
        return call
