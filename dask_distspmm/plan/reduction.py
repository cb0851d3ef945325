"""The tree of additions for a block row that has several jobs, as in ``A.T @ Y``.

The order is fixed, so the sum has the same bits every time. Each worker first adds its
own partial results. With two stages, each other node then adds its workers' totals over
the fast link, every worker taking a range of the rows, so that a row crosses the slow
link once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dask_distspmm.plan.network import Network
from dask_distspmm.plan.problem import Job
from dask_distspmm.plan.statistics import distinct

T = TypeVar("T")

#: Partial results added by one task.
_FAN_IN = 4


@dataclass(frozen=True, eq=False)
class SumTree:
    worker: int | None
    terms: tuple[SumTree | Job, ...]
    #: ``(i, n)`` takes only the i-th of n equal ranges of rows.
    part: tuple[int, int] = (0, 1)


def batched(items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[i : i + size]) for i in range(0, len(items), size))


def reduction(jobs: Sequence[Job], turn: int, network: Network, stages: int) -> SumTree:
    """The tree that sums some jobs. ``turn`` picks the worker that gets the total."""
    by_worker: dict[int | None, list[SumTree | Job]] = defaultdict(list)
    for job in jobs:
        by_worker[job.worker].append(job)
    owner = list(by_worker)[turn % len(by_worker)]
    terms = _folded(by_worker.pop(owner), owner, _FAN_IN if not by_worker else 1)
    by_node: dict[int | None, list[SumTree | Job]] = defaultdict(list)
    for worker, own in by_worker.items():
        node = None if worker is None or stages == 1 else network.node_of[worker]
        by_node[node] += _folded(own, worker, 1)
    for node, totals in by_node.items():
        if owner is None or node in (None, network.node_of[owner]) or len(totals) == 1:
            terms += totals
            continue
        for n, reducer in enumerate(totals):
            parts = (SumTree(t.worker, (t,), (n, len(totals))) for t in totals)
            terms.append(SumTree(reducer.worker, tuple(parts)))
    return SumTree(owner, tuple(_folded(terms, owner, _FAN_IN)))


def _folded(
    terms: list[SumTree | Job], worker: int | None, most: int
) -> list[SumTree | Job]:
    while len(terms) > most:
        batches = batched(terms, _FAN_IN)
        terms = [
            SumTree(worker, batch) if len(batch) > 1 else batch[0] for batch in batches
        ]
    return terms


def count_sums(
    total: SumTree | Job,
    height: int,
    occupied: Callable[[Job], np.ndarray],
    rows: np.ndarray,
) -> np.ndarray:
    """Return a sum's nonzero rows. Add those that travel to ``rows[sender, receiver]``."""
    if isinstance(total, Job):
        return occupied(total)
    found = [count_sums(term, height, occupied, rows) for term in total.terms]
    for term, own in zip(total.terms, found, strict=True):
        if None not in (term.worker, total.worker) and term.worker != total.worker:
            rows[term.worker, total.worker] += len(own)
    union, (i, n) = distinct(found), total.part
    return union[slice(*union.searchsorted([height * i // n, height * (i + 1) // n]))]
