"""`Program`: what one worker does in a product. The engine runs it, and plans count it.

A program is its worker's jobs, and a few steps. In each step the worker multiplies the
jobs' blocks by some of its own tiles and by the rows that `Route` messages bring, and adds
the partial rows that `Return` messages bring. A message says all that is needed to make
it, so senders and relays have no steps of their own: they act when they are asked.

Of two workers with two rows of B each, the first needs one row of the second's tile:

>>> route = Route(0, 1, 0, tiles=(1,), sources=(), audience=(0,), spans=((2, 4),), rows=1)
>>> first = Program(0, (Job(0, (0,), 0),), (Step(tiles=(0,)), Step(routes=(route,))))
>>> rows_sent([first], workers=2)[0].tolist()
[[0.0, 0.0], [1.0, 0.0]]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_distspmm.kernels.rowsets import RowSet, Span
from dask_distspmm.plan.pipeline import Return, Route, Step
from dask_distspmm.plan.problem import Index, Job, Problem

#: For a `Return`: the number of partial rows that each owner makes, and that of their
#: sum.
ReturnedRows = tuple[Sequence[float], float]


@dataclass(frozen=True)
class Program:
    worker: int
    jobs: tuple[Job, ...]
    steps: tuple[Step, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.worker, self.jobs, self.steps)  # drops cached properties

    @property
    def blocks(self) -> tuple[Index, ...]:
        return tuple(index for job in self.jobs for index in job.blocks)

    def routes(self) -> Iterator[Route]:
        """The routes that this worker receives, and those that relays receive for it."""
        for step in self.steps:
            for route in step.routes:
                yield route
                yield from route.sources

    def returns(self) -> Iterator[Return]:
        return (back for step in self.steps for back in step.returns)

    @cached_property
    def own_tiles(self) -> tuple[int, ...]:
        return tuple(sorted(tile for step in self.steps for tile in step.tiles))

    @cached_property
    def far_tiles(self) -> tuple[int, ...]:
        """The tiles that other workers read on this worker's behalf."""
        tiles = {tile for route in self.routes() for tile in route.tiles}
        for back in self.returns():
            tiles.update(tile for _, own in back.owners for tile in own)
        return tuple(sorted(tiles))

    @cached_property
    def helpers(self) -> tuple[int, ...]:
        """The workers that relay, multiply or collect for it."""
        workers = {route.sender for route in self.routes() if route.sources}
        for back in self.returns():
            workers.update([back.collector, *(owner for owner, _ in back.owners)])
        return tuple(sorted(workers - {self.worker}))

    @cached_property
    def audiences(self) -> tuple[tuple[int, ...], ...]:
        """The audiences whose needed rows it must know: itself, its node, both or none."""
        return tuple(sorted({r.audience for r in self.routes() if r.audience}))

    @property
    def settles(self) -> bool:
        """Whether its routes depend on other workers' blocks, or theirs on its blocks."""
        return bool(self.helpers) or any(len(a) > 1 for a in self.audiences)


def paced(
    step: Step,
    needs: RowSet,
    most: int,
    turn: float,
    place: Callable[[int], Hashable] = lambda tile: None,
) -> Iterator[Step]:
    """Split a step of packed routes into steps of at most ``most`` rows of ``needs``.

    Each step asks one owner, so that the buffers are alike and can be reused. If a worker
    was lost, its tiles may now lie in several places: ``place(tile)`` tells which, and
    each place gets a route. The steps go down B from the fraction ``turn`` of its height,
    so that workers ask different owners at any moment.

    >>> route = Route(0, 1, 0, (0, 1), (), (0,), spans=((0, 4), (4, 8)), rows=3)
    >>> steps = paced(Step(routes=(route,)), RowSet.of(np.array([1, 5, 7]), 8), 2, 0)
    >>> [step.routes[0].spans for step in steps]
    [((0, 4), (4, 7)), ((7, 8),)]
    """
    routes = []
    for route in step.routes:
        pieces: list[dict[int, Span]] = []
        room = 0
        for tile, (start, stop) in zip(route.tiles, route.spans or (), strict=True):
            left = needs.rank(stop) - needs.rank(start)
            members = needs.between(start, stop) + start if left > room else np.zeros(0)
            while left:
                if not room:
                    pieces.append({})
                    room = most
                taken = min(left, room)
                left, room = left - taken, room - taken
                end = int(members[-left]) if left else stop
                pieces[-1][tile], start = (start, end), end
        routes += [(min(piece.values()), route, piece) for piece in pieces]
    routes.sort(key=lambda each: each[0])
    first = int(turn * len(routes))
    for _, route, piece in routes[first:] + routes[:first]:
        together = defaultdict(list)
        for tile in piece:
            together[place(tile)].append(tile)
        yield Step(
            routes=tuple(
                route._replace(tiles=tuple(own), spans=tuple(piece[t] for t in own))
                for own in together.values()
            )
        )


def _estimated(back: Return) -> ReturnedRows:
    # Assume that about half of a node's workers contribute to each partial row.
    count = len(back.owners)
    return [back.rows * (1 + count) / (2 * count)] * count, back.rows


def rows_sent(
    programs: Iterable[Program],
    workers: int,
    routed: Callable[[Route], float] = lambda route: route.rows,
    returned: Callable[[Return], ReturnedRows] = _estimated,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of B and partial rows of C, by sender and receiver.

    By default the messages' estimates are used. ``routed`` and ``returned`` may count
    exactly.
    """
    rows, sums = ([[0.0] * workers for _ in range(workers)] for _ in range(2))
    routes: dict[int, Route] = {}
    for program in programs:
        routes.update((route.number, route) for route in program.routes())
        for back in program.returns():
            terms, total = returned(back)
            for (owner, _), term in zip(back.owners, terms, strict=True):
                sums[owner][back.collector] += term
            sums[back.collector][back.receiver] += total
    for route in routes.values():
        rows[route.sender][route.receiver] += routed(route)
    elsewhere = 1 - np.eye(workers)
    return np.round(rows) * elsewhere, np.round(sums) * elsewhere


def bytes_sent(
    problem: Problem, rows: np.ndarray, sums: np.ndarray, narrow: bool
) -> np.ndarray:
    """The bytes of ``rows`` of B and ``sums`` of C, by sender and receiver, per panel."""
    sent = rows * problem.row_bytes + sums * problem.result_row_bytes
    return np.asarray(sent / (1 + (narrow & ~problem.network.same_node)))
