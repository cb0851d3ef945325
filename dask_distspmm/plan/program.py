"""`Program`: what one worker does for one plan. The engine runs it; bytes are read off it.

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

#: The rows that each owner makes for a return, and the rows of their sum.
ReturnedRows = tuple[Sequence[float], float]


@dataclass(frozen=True)
class Program:
    worker: int
    jobs: tuple[Job, ...]
    steps: tuple[Step, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.worker, self.jobs, self.steps)  # without what is cached

    @property
    def blocks(self) -> tuple[Index, ...]:
        return tuple(index for job in self.jobs for index in job.blocks)

    def routes(self) -> Iterator[Route]:
        """Those that it receives, and those that relays receive for it."""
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
        """Those that other workers read for it."""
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
        """Whose needs it has to know: its own, its node's, both or neither."""
        return tuple(sorted({r.audience for r in self.routes() if r.audience}))

    @property
    def settles(self) -> bool:
        """Whether its routes depend on other workers' blocks, or theirs on its own."""
        return bool(self.helpers) or any(len(a) > 1 for a in self.audiences)


def paced(
    step: Step,
    needs: RowSet,
    most: int,
    turn: float,
    place: Callable[[int], Hashable] = lambda tile: None,
) -> Iterator[Step]:
    """A step of packed routes as several, each with ``most`` of the rows that it ``needs``.

    Each asks one owner, so that their buffers are alike and can be used again; after a loss
    that takes a route for each ``place`` where its tiles now lie. Steps go down B, from a
    fraction ``turn`` of the way, so that workers ask different owners.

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
    # About half of a node's workers are taken to have a part in each row.
    count = len(back.owners)
    return [back.rows * (1 + count) / (2 * count)] * count, back.rows


def rows_sent(
    programs: Iterable[Program],
    workers: int,
    routed: Callable[[Route], float] = lambda route: route.rows,
    returned: Callable[[Return], ReturnedRows] = _estimated,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of B and partial rows of C, by sender and receiver.

    The messages' own estimates serve, unless there are functions to count their rows.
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
    """Of so many rows of B and of C, for one panel."""
    sent = rows * problem.row_bytes + sums * problem.result_row_bytes
    return np.asarray(sent / (1 + (narrow & ~problem.network.same_node)))
