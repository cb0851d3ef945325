"""Fit a product into the workers' memory.

A worker holds one wave's sums and blocks, the next wave's blocks, and a few steps' rows
of B. So waves get as many blocks as fit in a part of its memory, and if a round's rows
don't fit in the rest, B is *swept*: taken a few tiles at a time. With 500 MB to spare,
blocks of 30 MB and result chunks of 40 MB, a wave has 3 blocks and a step 100 MB.

Where every round has to read B again, what counts is how few rounds there are. Then
waves are *packed*: they get more of the memory, and load only when the last has ended.
Here that makes 5 blocks.
"""

from __future__ import annotations

import math

import numpy as np
from dask.utils import format_bytes

from dask_distspmm.plan.flow import Flow
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.schedule import HELD_BLOCKS, LAZY_BLOCKS

#: Dask starts to spill at this fraction of a limit, and a worker needs this much idle.
_SPILLS_AT, _IDLE_BYTES = 0.7, 250e6
_FOR_WAVES, _FOR_PACKED_WAVES = 0.6, 0.75
#: More than this in a wave, or on its way, gains little.
_AMPLE_WAVE, _AMPLE_WINDOW = 1 << 30, 256 << 20
#: Steps whose rows exist at once: the one in use, and those that load or travel.
SWEEP_WINDOW, _LEAST_WINDOW, _MOST_WINDOW = 2, 3, 64


def usable(limit: float) -> float:
    return max(_SPILLS_AT * limit - _IDLE_BYTES, 0.15 * limit)


def chunk_bytes(problem: Problem) -> tuple[float, float, float]:
    """Of the largest block of A, tile of B and chunk of C. The first may be a guess."""
    height = max(map(problem.height, range(len(problem.row_lengths))))
    block = (
        max(map(problem.nnz, problem.blocks)) * (4 + problem.c_itemsize) + 4 * height
    )
    tile = np.nan_to_num(max(problem.tile_lengths) * problem.row_bytes)
    return block, float(tile), float(np.nan_to_num(height * problem.result_row_bytes))


def check_chunks(problem: Problem) -> None:
    """Refuse a product whose smallest task no worker could hold."""
    block, tile, chunk = chunk_bytes(problem)
    block *= bool(problem.footprints or problem.row_prints)
    chunk *= not math.isnan(sum(problem.row_lengths))
    if block + tile + chunk <= problem.most_memory:
        return
    size, what, cure = max(
        (block, "the sparse operand", "read or make it in smaller chunks"),
        (tile, "the dense operand", "make or store it in smaller chunks"),
        (
            chunk,
            "the result",
            "give the sparse operand, or the dense one's other axes, smaller chunks",
        ),
    )
    raise ValueError(
        f"a chunk of {what} takes {format_bytes(int(size))}, and "
        f"{format_bytes(int(block + tile + chunk))} with the chunks that it meets, but "
        f"no worker has more than {format_bytes(int(problem.most_memory))}: {cure}, "
        "or raise the workers' memory limit"
    )


def wave_size(problem: Problem) -> int | None:
    """Blocks in a wave; None for all of a worker's."""
    block, _, chunk = chunk_bytes(problem)
    room = _FOR_WAVES * usable(problem.memory)
    if problem.a_is_held:
        size = room / max(chunk, 1)
    else:
        most = max(LAZY_BLOCKS, problem.threads_per_worker)
        if (problem.footprints or problem.reaches) and not problem.summed:
            most = max(most, HELD_BLOCKS)
        size = min(min(room, _AMPLE_WAVE) / max(2 * block + chunk, 1), most)
    fits = len(problem.blocks) / problem.network.workers <= size
    return None if fits else max(int(size), 1)


def packed_wave_size(problem: Problem) -> int:
    """Blocks in a packed wave; 0 if two steps of the fewest tiles would not fit too."""
    block, tile, chunk = chunk_bytes(problem)
    memory = usable(problem.memory)
    room = min(_FOR_PACKED_WAVES * memory, memory - 2 * SWEEP_WINDOW * tile)
    size = max(room, 0) / max(chunk + block * (not problem.a_is_held), 1)
    sized = problem.a_is_held or problem.footprints or problem.reaches
    return int(size) if sized and not problem.summed else 0


def b_fits(problem: Problem, sharers: float = 1) -> bool:
    """Whether one panel of B can stay in the memory of so many workers."""
    room = (1 - _FOR_WAVES) * usable(problem.memory)
    return not problem.b_bytes / problem.panels / sharers > room


def sweep(problem: Problem, flow: Flow, blocks: int, packed: bool) -> np.ndarray | None:
    """Each tile's step, for waves of ``blocks``; None if all fit at once."""
    block, _, chunk = chunk_bytes(problem)
    memory = usable(problem.memory)
    waves = blocks * (chunk + (2 - packed) * block * (not problem.a_is_held))
    least = (1 - (_FOR_PACKED_WAVES if packed else _FOR_WAVES)) * memory
    room, loads = max(memory - waves, least), _loads(problem, flow)
    if loads.sum(1).max() <= room:
        return None
    # Owners take turns, so that all of them load and pack in every step.
    used = np.flatnonzero(loads.any(0))
    turns = np.zeros(len(used))
    for owner in np.unique(flow.owners[used]):
        own = flow.owners[used] == owner
        turns[own] = np.arange(0.5, own.sum()) / own.sum()
    steps, step, held = np.zeros(loads.shape[1], int), 0, np.zeros(len(loads))
    for tile in used[turns.argsort(kind="stable")]:
        if held.any() and (held + loads[:, tile]).max() > room / SWEEP_WINDOW:
            step, held = step + 1, 0 * held
        steps[tile], held = step, held + loads[:, tile]
    return steps


def window(problem: Problem, flow: Flow, turns: int, blocks: int) -> int:
    """How many of a round's ``turns`` may be loaded and sent ahead, without a sweep."""
    block, _, chunk = chunk_bytes(problem)
    each = (_loads(problem, flow).sum(1).max() + blocks * (block + chunk)) / turns
    room = min(_AMPLE_WINDOW * problem.threads_per_worker, usable(problem.memory) / 4)
    least = _LEAST_WINDOW if _LEAST_WINDOW * each < usable(problem.memory) else 1
    return int(np.clip(room / max(each, 1), least, _MOST_WINDOW))


def _loads(problem: Problem, flow: Flow) -> np.ndarray:
    """Bytes that each tile puts on each worker: itself, and the messages made of it."""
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
    # While a tile moves to shared memory it is there twice.
    copies = 1 + problem.shares_memory * flow.direct_whole.any(0)
    rows[flow.owners, tiles] += copies * lengths * demand.reach.any(0) + packed
    return np.asarray(rows * problem.row_bytes)
