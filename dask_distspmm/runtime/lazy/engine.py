"""Run a `Program`: one task on each worker, which asks its peers for what it lacks.

The task depends on every tile and halo that it or its helpers read, so it starts only
when all of them exist, and never waits for another task. But those that are *far* stay
where they are (see `pull`). Their rows come as messages, two steps at a time, while
this thread multiplies by the rows of the step before.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from dask_distspmm.comm.calls import Far
from dask_distspmm.comm.pull import Fetcher
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.memory import LEAST_SHARED_BYTES, sharing
from dask_distspmm.kernels.partials import Partial
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.plan.halo import NO_HALO, HaloPlan, JobId
from dask_distspmm.plan.pipeline import Step
from dask_distspmm.plan.program import Program, paced
from dask_distspmm.plan.reduction import SumTree
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.messages import Messages, PanelSpec, rows_of


class Results(dict[JobId, Any]):
    """A worker's results by job. Only partial sums count towards this object's size,
    since finished chunks are counted under their own keys.
    """

    def partial_bytes(self) -> int:
        return sum(r.values.nbytes for r in self.values() if isinstance(r, Partial))


@dataclass(frozen=True, eq=False)
class Order:
    """The arguments of a worker's task that are the same for every product of one plan."""

    program: Program
    spec: PanelSpec
    #: For each job, the first column of each of its blocks.
    offsets: tuple[Sequence[int], ...]
    #: For each job, whether it makes a chunk of C rather than partial rows.
    finals: tuple[bool, ...]
    #: Whether the chunk is made in shared memory, where the next product can read it.
    lends: bool

    def by_job(self, blocks: Iterable[Any]) -> list[list[Any]]:
        """Take as many of ``blocks`` as the program has, in a list for each job."""
        given = iter(blocks)
        return [[next(given) for _ in offsets] for offsets in self.offsets]

    def part(self, jobs: slice) -> Order:
        program = dataclasses.replace(self.program, jobs=self.program.jobs[jobs])
        offsets, finals = self.offsets[jobs], self.finals[jobs]
        return Order(program, self.spec, offsets, finals, self.lends)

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


def run(name: str, order: Order, halo: HaloPlan, *inputs: Any) -> Results:
    """``inputs`` are each job's blocks, then the worker's own tiles, and then `Far`.

    Dask would take longer over nested lists than a small product takes.
    """
    blocks = order.by_job(given := iter(inputs))
    own = {tile: next(given) for tile in order.program.own_tiles}
    with Fetcher(order.spec.nodes[order.program.worker]) as fetcher:
        return multiply(name, order, halo, blocks, own, next(given), fetcher)


def multiply(
    name: str,
    order: Order,
    halo: HaloPlan,
    blocks: Sequence[Sequence[Block]],
    own: Mapping[int, Any],
    far: Far,
    fetcher: Fetcher,
) -> Results:
    program, spec, offsets = order.program, order.spec, order.offsets
    messages = Messages(name, spec, program.worker, halo, far)
    plan = [step for step in _steps(order, halo, far) if any(step)] or [Step()]
    outputs = [spec.output if final else spec.partial for final in order.finals]
    sums: list[Any] = [None] * len(blocks)
    # A worker's only chunk can be posted, which is worth a segment however small it is.
    least = 1 if order.finals == (True,) else LEAST_SHARED_BYTES
    calls = [
        [[*map(messages.rows, step.routes)], [*map(messages.sums, step.returns)]]
        for step in plan
    ]
    arrivals = fetcher.fetch(calls, paced=bool(spec.step_rows))
    for n, step in enumerate(plan):
        received, returned = next(arrivals)
        phase = "multiply" if step is plan[-1] else "accumulate" if n else "local"
        with fetcher.timed(phase), sharing(order.lends, least):
            where = (spec.spans(step.tiles), spec.bounds[-1], spec.layout)
            local = Rows([own[tile] for tile in step.tiles], *where)
            contents = [spec.contents(route) for route in step.routes]
            rows = rows_of(local, received, contents, halo)
            for j, (job, output) in enumerate(zip(program.jobs, outputs, strict=True)):
                begun = steps.multiply(blocks[j], offsets[j], rows, output, sums[j])
                sums[j] = steps.add_returned(begun, job.id, returned, output)
            del received, returned, rows
            if step is plan[-1]:  # still timed, since it waits for a device to finish
                sums = [*map(steps.finish, sums, blocks, outputs)]
            else:  # or a device's time would count as waiting for the next step's rows
                steps.ready(None, spec.output.on_device)
    return Results(zip((job.id for job in program.jobs), sums, strict=True))


def _steps(order: Order, halo: HaloPlan, far: Far) -> Iterable[Step]:
    """The program's steps or, where memory is short, its rows cut into bounded steps."""
    program, spec = order.program, order.spec
    if not spec.step_rows or not program.audiences:
        return program.steps
    (step,), worker = program.steps, program.worker

    def holders(tile: int) -> Hashable:
        return getattr(far["tile", tile], "holders", None)

    turn = worker / len(spec.nodes)
    return paced(step, halo.needs[worker,], spec.step_rows, turn, holders)


def run_one(key: Key, *arguments: Any) -> Any:
    """`run`, for a worker whose only job makes the chunk of C that has this key."""
    (chunk,) = run(*arguments).values()
    Fetcher().post(key, chunk)
    return chunk


def add_up(name: str, total: SumTree, spec: PanelSpec, far: Far) -> Any:
    """Add several jobs' partial rows into a chunk of C. Each holder adds its own first."""
    assert total.worker is not None
    messages = Messages(name, spec, total.worker, NO_HALO, far)
    with Fetcher(spec.nodes[total.worker]) as fetcher:
        terms = next(fetcher.fetch([messages.terms(total)]))
        with fetcher.timed("sum"):
            return steps.add(terms, spec.output, total.part)
