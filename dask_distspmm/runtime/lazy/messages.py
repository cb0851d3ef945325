"""Each message of a program as calls of `steps`, each on its worker.

A route through a relay is ``relay(receive(pack(tiles)))`` and a return is
``collect(multiply_for_other(tiles), ...)``. A peer makes each on request.
"""

from __future__ import annotations

import dataclasses
import operator
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.comm.calls import Call, Elsewhere, Far, itself
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.kernels.rowsets import RowSet, Span
from dask_distspmm.plan.halo import HaloPlan
from dask_distspmm.plan.pipeline import Return, Route
from dask_distspmm.plan.problem import Job
from dask_distspmm.plan.reduction import SumTree
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.steps import Output, Picks

Audience = tuple[int, ...] | None
#: For each array of a message, the rows of B that it has: those that an audience needs.
Contents = tuple[tuple[tuple[Span, ...], Audience], ...]
_MOST_REMEMBERED = 8192


@dataclass(frozen=True)
class PanelSpec:
    """What all of a panel's programs have in common."""

    #: Of the tiles, and the first row of each, followed by the number of rows.
    layout: TileFormat
    bounds: tuple[int, ...]
    #: Of the result's chunks.
    output: Output
    #: By worker. There are no addresses where workers are only imagined.
    addresses: tuple[str, ...]
    nodes: tuple[int, ...]
    #: Whether values cross between nodes as bfloat16.
    narrow: bool
    #: The most rows of B that a step may bring; 0 if steps are as they were planned.
    step_rows: int = 0

    @property
    def partial(self) -> Output:
        return dataclasses.replace(self.output, final=False)

    def spans(self, tiles: Sequence[int]) -> tuple[Span, ...]:
        return tuple((self.bounds[t], self.bounds[t + 1]) for t in tiles)

    def narrows(self, sender: Any, receiver: Any) -> bool:
        return self.narrow and self.nodes[sender] != self.nodes[receiver]

    def contents(self, route: Route) -> Contents:
        return ((route.spans, route.audience),) if route.spans else self.source(route)

    def source(self, route: Route) -> Contents:
        """What a route's sender takes its rows from."""
        tiles: Contents = tuple(((span,), None) for span in self.spans(route.tiles))
        return sum(map(self.contents, route.sources), tiles)


class Messages:
    """One worker's. ``name`` is that of the product's round and panel."""

    def __init__(
        self, name: str, setting: PanelSpec, worker: int, routes: HaloPlan, far: Far
    ) -> None:
        self.setting = setting
        self.name, self.worker, self.own, self.far = name, worker, routes, far

    def call(
        self, step: str, worker: Any, function: Callable[..., Any], *args: Any
    ) -> Call:
        """``function(*args)`` on a worker. Arguments may be calls, or lists of them."""
        inputs = [x for arg in args for x in (arg if type(arg) is list else [arg])]
        at = tuple(x for x in inputs if isinstance(x, Elsewhere))
        if not at and worker != self.worker:  # anything that lies on that worker
            anchor = self.far.get(("routes", worker), self.far.get(("results", worker)))
            at = (anchor,) * isinstance(anchor, Elsewhere)
        address = self.setting.addresses[worker] if at else ""
        node, bulky = self.setting.nodes[worker], bool(self.setting.step_rows)
        return Call(step, function, args, at, address, node, bulky=bulky)

    def shared(self, route: Route, message: Call) -> Call:
        """A message at its receiver, where it arrives once for all who read it."""
        if route.readers == 1 and route.receiver == self.worker:
            return message
        arrived = self.call("", route.receiver, itself, message)
        name = (self.name, route.number)
        return dataclasses.replace(arrived, name=name, readers=route.readers)

    def tiles(self, tiles: Sequence[int]) -> list[Any]:
        return [self.far["tile", tile] for tile in tiles]

    def picks(self, route: Route) -> Picks:
        assert route.spans
        source = self.setting.source(route)
        return picks_of(source, route.spans, route.audience, self.own.needs)

    def routes(self, worker: int) -> Any:
        return self.far["routes", worker]

    def result(self, job: Job) -> Call:
        assert job.worker is not None
        results = self.far["results", job.worker]
        return self.call("", job.worker, operator.getitem, results, job.id)

    def rows(self, route: Route) -> Any:
        setting, sender, layout = self.setting, route.sender, self.setting.layout
        picks = self.picks(route) if route.spans else None
        if route.sources:
            messages = [self.rows(source) for source in route.sources]
            plain = layout.after_conversion()
            return self.call("relay", sender, steps.relay, messages, picks, plain)
        tiles, narrow = self.tiles(route.tiles), setting.narrows(sender, route.receiver)
        if route.spans:
            message = self.call(
                "pack", sender, steps.pack, tiles, picks, layout, narrow
            )
        else:
            lengths = tuple(stop - start for start, stop in setting.spans(route.tiles))
            message = self.call("lend", sender, steps.whole, tiles, lengths, layout)
        if narrow:
            how = (steps.widen, message, layout.on_device)
            message = self.call("widen", route.receiver, *how)
        return self.shared(route, message)

    def sums(self, back: Return) -> Any:
        setting, terms = self.setting, []
        for owner, tiles in back.owners:
            where = (self.tiles(tiles), setting.spans(tiles), setting.bounds[-1])
            how = (
                setting.layout,
                setting.partial,
                setting.narrows(owner, back.collector),
            )
            what = (self.routes(owner), back.receiver, back.part)
            terms.append(self.call("partial", owner, _partial, *what, *where, *how))
        if back.collector == back.receiver:
            return terms[0]
        narrow = setting.narrows(back.collector, back.receiver)
        call = (steps.collect, terms, setting.partial, narrow)
        return self.call("reduce", back.collector, *call)

    def terms(self, total: SumTree) -> list[Any]:
        """Of a block row that has several jobs, as they reach the worker that adds them."""
        terms, partial = [], self.setting.partial
        for term in total.terms:
            made = self.result(term) if isinstance(term, Job) else self.added(term)
            if self.setting.narrows(term.worker, total.worker):
                made = self.call("add", term.worker, steps.for_the_wire, made, partial)
            terms.append(made)
        return terms

    def added(self, total: SumTree) -> Call:
        terms = self.terms(total)
        if (readers := total.part[1]) > 1:  # each of a node asks for a part of one sum
            name = (self.name, total.terms[0].worker)
            terms = [dataclasses.replace(terms[0], name=name, readers=readers)]
        call = (steps.add, terms, self.setting.partial, total.part)
        return self.call("add", total.worker, *call)


def _partial(
    routes: Any,
    needer: int,
    part: tuple[int, int],
    tiles: Sequence[Any],
    spans: Sequence[Span],
    total: int,
    layout: TileFormat,
    output: Output,
    narrow: bool,
) -> steps.Partials:
    pieces, rows = routes.held.get(needer, {}), Rows(tiles, spans, total, layout)
    return steps.multiply_for_other(pieces, part, rows, output, narrow)


def picks_of(
    source: Contents,
    spans: tuple[Span, ...],
    audience: Audience,
    needs: Mapping[Audience, RowSet],
) -> Picks:
    """Where, among the rows of ``source``, those are that ``audience`` needs of ``spans``.

    Each span lies inside one of the source's, and they come in the same order.
    """
    wanted = needs.get(audience)
    remembered = wanted.derived if wanted else {}
    if (picks := remembered.get((source, spans))) is None:
        if len(remembered) > _MOST_REMEMBERED:
            remembered.clear()
        left, lengths, top, found = list(spans[::-1]), [], 0, []
        for held_spans, holders in source:
            held, first = needs.get(holders), top
            for start, stop in held_spans:
                if left and start <= left[-1][0] < stop:
                    low, high = left.pop()
                    rows = (
                        wanted.between(low, high) if wanted else np.arange(high - low)
                    )
                    rows = rows + (low - start)
                    found.append(
                        top + (held.locate(start, stop, rows)[1] if held else rows)
                    )
                top += held.rank(stop) - held.rank(start) if held else stop - start
            lengths.append(top - first)
        chosen = RowSet.of(np.concatenate(found), top)
        picks = remembered[source, spans] = Picks(
            uuid.uuid4().hex, tuple(lengths), chosen
        )
    return picks


def rows_of(
    own: Rows,
    messages: Sequence[list[Any]],
    contents: Sequence[Contents],
    needs: Mapping[Audience, RowSet],
) -> Rows:
    """A step's own tiles and messages as one, each left where it lies."""
    groups: dict[Audience, tuple[list[Any], list[Sequence[Span]]]] = {}
    for message, labels in zip(messages, contents, strict=True):
        for array, (spans, audience) in zip(message, labels, strict=True):
            arrays, their_spans = groups.setdefault(audience, ([], []))
            arrays.append(array)
            their_spans.append(spans)
    parts = [
        Rows.unpacked(*group, own.total, own.layout, needs.get(audience))
        for audience, group in groups.items()
    ]
    return Rows.joined([own] * bool(own.spans or not parts) + parts)
