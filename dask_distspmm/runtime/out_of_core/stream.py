"""The tasks of a stream: the same `engine`, a batch at a time, under a `Budget`::

    B's chunk - tile -> cache ============+
                                          |
    A's chunk - check -> cache - run (one batch) -> cache - multiply - C's chunk

Nothing limits how far ahead Dask runs tasks. Those that run early only add to the
`cache`, and a batch takes no memory until its worker has room for it. A block in a store
needs no task, since its batch reads it. A batch of one job returns its chunk directly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Task

from dask_distspmm.comm.calls import Far, map_rows
from dask_distspmm.comm.pull import Fetcher, note
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.rows import TileFormat
from dask_distspmm.plan.halo import NO_HALO, HaloPlan, JobId, direct, needs
from dask_distspmm.plan.memory import Budget
from dask_distspmm.runtime.device_transfer import chunk_to_gpu
from dask_distspmm.runtime.lazy import engine, steps
from dask_distspmm.runtime.out_of_core.cache import Kept, current_cache, hosted, opened
from dask_distspmm.runtime.resources import current_team


@dataclass(frozen=True)
class Unread:
    """A block that its batch will check: ``chunk`` is in memory, or a task loads it."""

    chunk: Any
    #: The other arguments of `steps.check`.
    how: tuple[Any, ...]
    #: The block's shape, and the bytes that reading it will add to memory.
    shape: tuple[float, ...]
    nbytes: float = 0

    def read(self) -> Block:
        chunk = self.chunk() if isinstance(self.chunk, Task) else self.chunk
        return steps.check(chunk, *self.how)


def blocks_of(waiting: Sequence[Unread | Kept | Block], on_device: bool) -> list[Block]:
    """Read a batch's blocks from their stores or the cache, on all the worker's threads."""
    team, unread = current_team(), [x for x in waiting if isinstance(x, Unread)]
    read = iter((team.pool.map if team else map)(Unread.read, unread))
    note("bytes_read", sum(x.nbytes for x in unread))
    blocks = [next(read) if isinstance(x, Unread) else opened(x) for x in waiting]
    return list(map(backend(True).to_block, blocks)) if on_device else blocks


def block_of(waiting: Unread | Kept | Block, on_device: bool) -> Block:
    with Fetcher():
        return blocks_of([waiting], on_device)[0]


def keep_block(block: Block, room: float) -> Kept:
    return current_cache().keep(block, room, block.on_device)


def keep_tile(tile: Any, rows: int, layout: TileFormat, budget: Budget) -> Kept:
    """Cache a tile of B in row order. ``tile`` may be a `partial` that reads it."""
    cache = current_cache()
    size = rows * math.prod(layout.panel) * layout.dtype.itemsize
    # Reading it from a compressed store takes two more copies.
    with Fetcher(), cache.admitting(3 * size, budget.running):
        if isinstance(tile, partial):
            tile = tile()
            note("bytes_read", size)
        view = hosted(layout.view(tile, rows))
        if view.strides[0]:  # a broadcast tile is left as it is, which takes no memory
            view = np.ascontiguousarray(view, layout.dtype)
        return cache.keep(view, budget.cache, layout.on_device)


def run(
    name: str,
    order: engine.Order,
    budget: Budget,
    halo: HaloPlan | None,
    tiles: Far | None,
    *inputs: Any,
) -> Any:
    """The task of one batch. ``inputs`` are the jobs' unread or cached blocks, then `Far`.

    Every tile is either far or listed in the directory ``tiles``. If ``halo`` is None,
    the batch finds its own. Returns the result of its only job, or else each job's
    `Kept`.
    """
    blocks, far = order.by_job(inputs), {**(tiles or {}), **inputs[-1]}
    spec, cache, results = order.spec, current_cache(), {}
    on_device, dtype = spec.output.on_device, computing_dtype(spec.output.dtype)
    row_bytes = math.prod(spec.layout.panel) * dtype.itemsize
    sizes = [job[0].shape[0] * row_bytes + sum(x.nbytes for x in job) for job in blocks]
    rows = sum(route.rows for step in order.program.steps for route in step.routes)
    arriving = min(rows * row_bytes, 2 * budget.step)
    with Fetcher(spec.nodes[order.program.worker]) as fetcher:
        for jobs in _parts(sizes, budget.batch):
            with cache.admitting(sum(sizes[jobs]) + arriving, budget.running):
                fetcher.check_wanted()
                part = order.part(jobs)
                made = _multiply(name, part, halo, blocks[jobs], far, fetcher)
                if len(blocks) == 1:
                    return made.popitem()[1]
                with fetcher.timed("cache"):
                    for job in list(made):
                        results[job] = cache.keep(
                            made.pop(job), budget.cache, on_device
                        )
    return results


def _parts(sizes: Sequence[float], most: float) -> Iterator[slice]:
    """Slices of a batch's jobs: just one, unless blocks are larger than was planned."""
    start, total = 0, 0.0
    for n, size in enumerate(sizes):
        if n > start and total + size > 1.05 * most:
            yield slice(start, n)
            start, total = n, 0
        total += size
    yield slice(start, None)


def _multiply(
    name: str,
    order: engine.Order,
    halo: HaloPlan | None,
    waiting: Sequence[Sequence[Any]],
    far: Far,
    fetcher: Fetcher,
) -> engine.Results:
    program, spec = order.program, order.spec
    on_device = spec.output.on_device
    with fetcher.timed("read"):
        every = blocks_of([x for job in waiting for x in job], on_device)
        tiles = next(fetcher.fetch([[far["tile", tile] for tile in program.own_tiles]]))
        if halo is None and program.audiences:
            offsets = [offset for job in order.offsets for offset in job]
            used = needs(every, offsets, spec.bounds[-1], on_device)
            halo = direct(program.worker, used)
    blocks, own = order.by_job(every), dict(zip(program.own_tiles, tiles, strict=True))
    return engine.multiply(name, order, halo or NO_HALO, blocks, own, far, fetcher)


def take(results: dict[JobId, Any], job: JobId, on_device: bool) -> Any:
    with Fetcher():
        result = opened(results[job])
    return map_rows(chunk_to_gpu, result) if on_device else result
