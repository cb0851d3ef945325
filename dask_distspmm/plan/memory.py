"""Fit a product into the workers' memory.

If a worker's sums, blocks and rows of B fit at once, it has one program. Otherwise the
product is a *stream*: each worker takes its blocks a *batch* at a time, under a `Budget`.
If a batch's rows of B don't fit either, it is *paced*: they come in steps of bounded
size. If B itself doesn't fit, each tile is made once and put in its owner's cache.

The best size of a batch depends on the matrix. A mesh's blocks use different rows of B,
so small batches read each row about once and leave the memory to the cache. A scattered
matrix's blocks all use the same rows, so its batches are as large as possible. With 420
MB to share out, that is a batch of 266 MB, four steps of 30 MB, and a cache of 34 MB.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from dask.utils import format_bytes

from dask_distspmm.plan.flow import Flow
from dask_distspmm.plan.problem import Index, Problem
from dask_distspmm.plan.room import IDLE_BYTES, KILLS_AT, PAUSES_AT, check_fits, usable

#: The most blocks that one task depends on: if their sizes are unknown, and if known.
LAZY_BLOCKS, HELD_BLOCKS = 4, 32
#: Fractions of the usable memory: for B, and at most for the worker's other tasks.
_FOR_B, _FOR_OTHER_TASKS = 0.4, 0.3
#: Bytes of a mesh's batch, and of a step, beyond which larger ones gain little.
_AMPLE_BATCH, _AMPLE_STEP = 1 << 30, 256 << 20
#: Steps on a worker at once: one in use, one read ahead, and as many for other workers.
STEPS_AT_ONCE = 4


@dataclass(frozen=True)
class Budget:
    """How a stream shares out each worker's memory, in bytes."""

    #: The bytes of one batch's blocks and sums, and the most blocks that it may have.
    batch: float
    blocks: float
    #: All the batches that run at once, with their rows of B.
    running: float
    #: The rows of B in one step. If this is infinite, the selector's steps are kept.
    step: float
    #: What the cache keeps in memory before it turns to the disk.
    cache: float
    #: Whether B's tiles go to the cache, and not only blocks and results.
    caches_b: bool

    @property
    def paced(self) -> bool:
        return math.isfinite(self.step)


def room_around(problem: Problem, budget: Budget | None) -> float:
    """The bytes that a local scheduler may fill with other results, beside the product.

    A stream takes all of the usable memory, so it leaves only a small margin.
    """
    limit = problem.memory
    return (KILLS_AT - PAUSES_AT) * limit if budget else usable(limit)


def chunk_bytes(problem: Problem) -> tuple[float, float, float]:
    """The bytes of the largest block of A (perhaps a guess), tile of B and chunk of C."""
    height = max(map(problem.height, range(len(problem.row_lengths))))
    tile = np.nan_to_num(max(problem.tile_lengths) * problem.row_bytes)
    chunk = np.nan_to_num(height * problem.result_row_bytes)
    return max(map(problem.nbytes, problem.blocks)), float(tile), float(chunk)


def batch_bytes(problem: Problem, blocks: Iterable[Index]) -> float:
    """What multiplying some blocks adds to a worker's memory, apart from rows of B."""
    blocks = list(blocks)
    rows = sum(map(problem.height, {block_row for block_row, _ in blocks}))
    copies = (not problem.a_is_held) + problem.samples
    loaded = copies and copies * sum(map(problem.nbytes, blocks))
    return rows * problem.result_row_bytes + loaded


def held_bytes(problem: Problem, blocks: Iterable[Index]) -> float:
    """The bytes of persisted blocks, which can't be spilled while a task reads them.

    Blocks that aren't known to be CSR count twice, for their converted copies.
    """
    copies = problem.a_is_on_workers * (1 if problem.footprints else 2)
    return copies and copies * sum(map(problem.nbytes, blocks))


def lacks_room_for_cover(problem: Problem) -> bool:
    """Whether the workers lack room for the copies of nonzeros that a cover would make."""
    share = held_bytes(problem, problem.blocks) / problem.network.workers
    return 3 * share > usable(problem.memory)


def blocks_in_a_job(problem: Problem) -> int:
    """The most blocks that one job reads, in a product that has no batches."""
    if not problem.a_is_held:
        return LAZY_BLOCKS
    largest = max(held_bytes(problem, [index]) for index in problem.blocks)
    room = (1 - _FOR_B) * usable(problem.memory) / problem.threads_per_worker
    return int(np.clip(room / max(largest, 1), 2, HELD_BLOCKS))


def check_chunks(problem: Problem) -> None:
    """Refuse a product whose smallest task would pause any worker.

    Warn if there is no room for a copy of the result's chunk, which storing it makes.
    """
    block, tile, chunk = chunk_bytes(problem)
    block *= bool(problem.footprints or problem.row_prints)
    chunk *= not math.isnan(sum(problem.row_lengths))
    limit = problem.most_memory
    needed = min(IDLE_BYTES, limit / 4) + block + tile + chunk
    if needed <= PAUSES_AT * limit and needed + chunk <= KILLS_AT * limit:
        return
    size, what, cure = _largest(problem, block, tile, chunk)
    advice = (
        f"a chunk of {what} takes {format_bytes(int(size))} of the limit of "
        f"{format_bytes(int(limit))}; {cure}"
    )
    check_fits("the product", "one task", needed, PAUSES_AT * limit, advice)
    warnings.warn(f"there is no room to store a result: {advice}", stacklevel=2)


def _largest(
    problem: Problem, block: float, tile: float, chunk: float
) -> tuple[float, str, str]:
    """The size and name of the largest of three chunks, and advice on shrinking it."""

    def rows(row_bytes: float) -> int:
        return 1 << max(int(usable(problem.memory) / 8 / row_bytes), 1).bit_length() - 1

    rechunk = "pass chunks={} to dsp.read, dsp.from_scipy or dsp.prepare"
    if tile > max(block, chunk):
        cure = (
            f"make or store it in smaller chunks, of {rows(problem.row_bytes):,} rows"
        )
        return tile, "the dense operand", cure
    if block > chunk:
        cure = rechunk.format(f'"{format_bytes(rows(1))}"')
        block_row, part = max(problem.blocks, key=problem.nbytes)
        if 1 in (problem.height(block_row), problem.column_lengths[part]):
            cure = (
                "that is one row or column, so give dsp.from_scipy chunks for both axes"
            )
        return block, "the sparse operand", cure
    cure = rechunk.format(rows(problem.result_row_bytes))
    if max(problem.row_lengths) == 1:
        cure = "give the dense operand's other axes smaller chunks"
    return chunk, "the result", cure


def b_fits(problem: Problem, sharers: float = 1) -> bool:
    """Whether one panel of B can stay in memory, divided among ``sharers`` workers."""
    share = problem.b_bytes / problem.panels / sharers
    return problem.b_is_at_hand or not share > _FOR_B * usable(problem.memory)


def all_of_b_fits(problem: Problem) -> bool:
    return b_fits(problem, problem.network.workers / problem.panels)


def fits_one_batch(problem: Problem, blocks: list[Index]) -> bool:
    """Whether a worker can take all of these blocks at once."""
    room = (1 - _FOR_B) * usable(problem.memory)
    if problem.a_is_held:
        size = batch_bytes(problem, blocks)
        whole = size + held_bytes(problem, blocks)
        return size <= room and whole <= usable(problem.memory)
    # A lazy block is in memory twice while it is being checked and converted.
    size = batch_bytes(problem, blocks) + sum(map(problem.nbytes, blocks))
    return len(blocks) <= _most_blocks(problem) and size <= min(room, _AMPLE_BATCH)


def _most_blocks(problem: Problem) -> int:
    most = max(LAZY_BLOCKS, problem.threads_per_worker)
    sized = problem.footprints or problem.reaches or problem.a_is_held
    return max(most, HELD_BLOCKS) if sized and not problem.summed else most


def budget_of(problem: Problem, paced: bool) -> Budget:
    """Share a worker's memory out among batches, steps and the cache."""
    caches_b, threads = not all_of_b_fits(problem), problem.threads_per_worker
    _, tile, chunk = chunk_bytes(problem)
    memory = usable(problem.memory)
    # Leave room for two finished chunks, and for three copies of a chunk in each other
    # thread.
    others = 2 * chunk + 3 * (threads - 1) * max(tile, chunk)
    free = memory - min(others, _FOR_OTHER_TASKS * memory)
    free -= 0 if caches_b else resident_bytes(problem)
    batch = min(0.3 * free / threads, _AMPLE_BATCH)
    if not (paced or caches_b):
        return Budget(
            batch, _most_blocks(problem), 0.7 * free, math.inf, 0.3 * free, False
        )
    step = min(free / 14, _AMPLE_STEP)
    most, cache = float(_most_blocks(problem)), 0.4 * free
    if _is_scattered(problem):
        most, cache = math.inf, 0.08 * free
        batch = free - STEPS_AT_ONCE * step - cache
    return Budget(batch, most, free - cache - 2 * step, step, cache, caches_b)


def resident_bytes(problem: Problem) -> float:
    """A worker's share of a B that stays in memory."""
    return problem.b_bytes / problem.network.workers * (not problem.b_is_at_hand)


def _is_scattered(problem: Problem) -> bool:
    """Whether blocks, taken one at a time, would read B's rows more than twice over."""
    enough, rows = 2 * sum(problem.tile_lengths), 0.0
    for index in problem.blocks:
        if problem.footprints:
            rows += len(problem.columns(index)) * problem.footprints[index].stride
        else:
            rows += np.diff(problem.tile_bounds) @ problem.reach([index])
        if rows > enough:
            return True
    return False


def loads(problem: Problem, flow: Flow) -> np.ndarray:
    """Bytes of B on each worker in one round: its tiles, and the messages made of them."""
    demand, lengths = flow.demand, np.diff(problem.tile_bounds)
    tiles = np.arange(len(lengths))
    needed = demand.by_worker if demand.probes is not None else lengths * demand.reach
    remote = demand.reach & (flow.owners != np.arange(len(needed))[:, None])
    rows = np.where(flow.direct_whole, lengths, needed * remote).astype(float)
    packed = (needed * (flow.direct & ~flow.direct_whole)).sum(0)
    for node in np.flatnonzero(flow.crossing.any(1)).tolist():
        relayed = needed[problem.network.node_of == node].sum(0) * flow.crossing[node]
        crossing = np.where(
            flow.crossing_whole[node], lengths, relayed.clip(max=lengths)
        )
        rows[flow.relays[node, flow.owners], tiles] += crossing + relayed
        packed = packed + crossing
    # A tile is in memory twice while it is copied to shared memory.
    copies = 1 + problem.shares_memory * flow.direct_whole.any(0)
    rows[flow.owners, tiles] += copies * lengths * demand.reach.any(0) + packed
    return np.asarray(rows.sum(1) * problem.row_bytes)
