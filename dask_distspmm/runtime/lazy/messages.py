"""Each message of a program as calls of `steps`, each on its worker.

A route through a relay is ``relay(receive(pack(tiles)))`` and a return is
``collect(multiply_for_other(tiles), ...)``. A peer makes each on request.
"""

from __future__ import annotations

import dataclasses
import operator
import uuid
from collections.abc import Callable, Sequence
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


@dataclass
class Messages:
    """One worker's. ``name`` is that of the product's round and panel."""

    name: str
    spec: PanelSpec
    worker: int
    halo: HaloPlan
    far: Far

    def call(
        self, step: str, worker: Any, function: Callable[..., Any], *args: Any
    ) -> Call:
        """``function(*args)`` on a worker. Arguments may be calls, or lists of them."""
        inputs = [x for arg in args for x in (arg if type(arg) is list else [arg])]
        at = tuple(x for x in inputs if isinstance(x, Elsewhere))
        if not at and worker != self.worker:  # anything that lies on that worker
            anchor = self.far.get(("halo", worker), self.far.get(("results", worker)))
            at = (anchor,) * isinstance(anchor, Elsewhere)
        address = self.spec.addresses[worker] if at else ""
        node, bulky = self.spec.nodes[worker], bool(self.spec.step_rows)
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

    def rows(self, route: Route) -> Any:
        spec, sender, layout = self.spec, route.sender, self.spec.layout
        picks = None
        if route.spans:
            picks = picks_of(spec.source(route), route.spans, route.audience, self.halo)
        if route.sources:
            messages = [self.rows(source) for source in route.sources]
            plain = layout.after_conversion()
            return self.call("relay", sender, steps.relay, messages, picks, plain)
        tiles, narrow = self.tiles(route.tiles), spec.narrows(sender, route.receiver)
        if route.spans:
            message = self.call(
                "pack", sender, steps.pack, tiles, picks, layout, narrow
            )
        else:
            lengths = tuple(stop - start for start, stop in spec.spans(route.tiles))
            message = self.call("lend", sender, steps.whole, tiles, lengths, layout)
        if narrow:
            how = (steps.widen, message, layout.on_device)
            message = self.call("widen", route.receiver, *how)
        return self.shared(route, message)

    def sums(self, back: Return) -> Any:
        spec, terms = self.spec, []
        for owner, tiles in back.owners:
            where = (self.tiles(tiles), spec.spans(tiles), spec.bounds[-1])
            how = (spec.layout, spec.partial, spec.narrows(owner, back.collector))
            what = (self.far["halo", owner], back.receiver, back.part)
            terms.append(self.call("partial", owner, _partial, *what, *where, *how))
        if back.collector == back.receiver:
            return terms[0]
        narrow = spec.narrows(back.collector, back.receiver)
        call = (steps.collect, terms, spec.partial, narrow)
        return self.call("reduce", back.collector, *call)

    def terms(self, total: SumTree) -> list[Any]:
        """Of a block row that has several jobs, as they reach the worker that adds them."""
        terms, partial = [], self.spec.partial
        for term in total.terms:
            made = self.term(term)
            if self.spec.narrows(term.worker, total.worker):
                made = self.call("add", term.worker, steps.for_the_wire, made, partial)
            terms.append(made)
        return terms

    def term(self, total: SumTree | Job) -> Call:
        if isinstance(total, Job):
            results = self.far["results", total.worker or 0]
            return self.call("", total.worker, operator.getitem, results, total.id)
        terms = self.terms(total)
        if (readers := total.part[1]) > 1:  # each of a node asks for a part of one sum
            name = (self.name, total.terms[0].worker)
            terms = [dataclasses.replace(terms[0], name=name, readers=readers)]
        call = (steps.add, terms, self.spec.partial, total.part)
        return self.call("add", total.worker, *call)


def _partial(
    halo: HaloPlan,
    needer: int,
    part: tuple[int, int],
    tiles: Sequence[Any],
    spans: Sequence[Span],
    total: int,
    layout: TileFormat,
    output: Output,
    narrow: bool,
) -> steps.Partials:
    pieces, rows = halo.held.get(needer, {}), Rows(tiles, spans, total, layout)
    return steps.multiply_for_other(pieces, part, rows, output, narrow)


def picks_of(
    source: Contents, spans: tuple[Span, ...], audience: Audience, halo: HaloPlan
) -> Picks:
    """Where, among the rows of ``source``, those are that ``audience`` needs of ``spans``.

    Each span lies inside one of the source's, and they come in the same order.
    """
    wanted = halo.needs.get(audience)
    remembered = wanted.derived if wanted else {}
    if picks := remembered.get((source, spans)):
        return picks
    left, lengths, top, found = list(spans[::-1]), [], 0, []
    for held_spans, holders in source:
        held, first = halo.needs.get(holders), top
        for start, stop in held_spans:
            if left and start <= left[-1][0] < stop:
                low, high = left.pop()
                rows = wanted.between(low, high) if wanted else np.arange(high - low)
                rows = rows + (low - start)
                places = held.locate(start, stop, rows)[1] if held else rows
                found.append(top + places)
            top += held.rank(stop) - held.rank(start) if held else stop - start
        lengths.append(top - first)
    chosen = RowSet.of(np.concatenate(found), top)
    picks = remembered[source, spans] = Picks(uuid.uuid4().hex, tuple(lengths), chosen)
    return picks


def rows_of(
    own: Rows,
    messages: Sequence[list[Any]],
    contents: Sequence[Contents],
    halo: HaloPlan,
) -> Rows:
    """A step's own tiles and messages as one, each left where it lies."""
    groups: dict[Audience, tuple[list[Any], list[Sequence[Span]]]] = {}
    for message, labels in zip(messages, contents, strict=True):
        for array, (spans, audience) in zip(message, labels, strict=True):
            arrays, their_spans = groups.setdefault(audience, ([], []))
            arrays.append(array)
            their_spans.append(spans)
    parts = [
        Rows.unpacked(*group, own.total, own.layout, halo.needs.get(audience))
        for audience, group in groups.items()
    ]
    return Rows.joined([own] * bool(own.spans or not parts) + parts)
