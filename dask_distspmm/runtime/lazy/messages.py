"""Express a program's messages as `Call` trees, which other workers evaluate on request.

The functions are those of `steps`. A route through a relay is
``relay(receive(pack(tiles)))``, and a return is
``collect(multiply_for_other(tiles), ...)``.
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
#: Which rows of B each array of a message holds: those in the spans that an audience
#: needs.
Contents = tuple[tuple[tuple[Span, ...], Audience], ...]


@dataclass(frozen=True)
class PanelSpec:
    """The settings that all programs for one panel of B share."""

    #: The tiles' format; and each tile's first row, followed by the number of rows.
    layout: TileFormat
    bounds: tuple[int, ...]
    #: The type and axes of the result's chunks.
    output: Output
    #: Each worker's address and node. A hypothetical cluster has no real addresses.
    addresses: tuple[str, ...]
    nodes: tuple[int, ...]
    #: Whether values cross between nodes as bfloat16.
    narrow: bool
    #: The most rows of B that one step may fetch; 0 to keep the planned steps.
    step_rows: int = 0

    @property
    def partial(self) -> Output:
        return dataclasses.replace(self.output, final=False)

    def spans(self, tiles: Sequence[int]) -> tuple[Span, ...]:
        return tuple((self.bounds[t], self.bounds[t + 1]) for t in tiles)

    def narrows(self, sender: Any, receiver: Any) -> bool:
        """Whether values between these two workers travel as bfloat16."""
        return self.narrow and self.nodes[sender] != self.nodes[receiver]

    def contents(self, route: Route) -> Contents:
        return ((route.spans, route.audience),) if route.spans else self.source(route)

    def source(self, route: Route) -> Contents:
        """The contents of the tiles or messages from which a route's sender packs."""
        tiles: Contents = tuple(((span,), None) for span in self.spans(route.tiles))
        return sum(map(self.contents, route.sources), tiles)


@dataclass
class Messages:
    """Builds one worker's calls. ``name`` identifies the product, round and panel."""

    name: str
    spec: PanelSpec
    worker: int
    halo: HaloPlan
    far: Far

    def call(
        self, step: str, worker: Any, function: Callable[..., Any], *args: Any
    ) -> Call:
        """A call of ``function(*args)`` on a worker. Arguments may hold calls."""
        inputs = [x for arg in args for x in (arg if type(arg) is list else [arg])]
        at = tuple(x for x in inputs if isinstance(x, Elsewhere))
        # Any input that the worker holds will make the call run there.
        if not at and worker != self.worker:
            anchor = self.far.get(("halo", worker), self.far.get(("results", worker)))
            at = (anchor,) * isinstance(anchor, Elsewhere)
        address = self.spec.addresses[worker] if at else ""
        node, bulky = self.spec.nodes[worker], bool(self.spec.step_rows)
        return Call(step, function, args, at, address, node, bulky=bulky)

    def shared(self, route: Route, message: Call) -> Call:
        """Wrap a message so that its receiver fetches it once for all of its readers."""
        if route.readers == 1 and route.receiver == self.worker:
            return message
        arrived = self.call("", route.receiver, itself, message)
        name = (self.name, route.number)
        return dataclasses.replace(arrived, name=name, readers=route.readers)

    def tiles(self, tiles: Sequence[int]) -> list[Any]:
        return [self.far["tile", tile] for tile in tiles]

    def rows(self, route: Route) -> Any:
        """The call that delivers a route's rows of B."""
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
        """The call that delivers a return's partial rows of C."""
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
        """The calls that bring the terms of a sum to the worker that adds them."""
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
        # A node's workers each ask for a part of one sum, which is made once.
        if (readers := total.part[1]) > 1:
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
    """Locate, in the arrays of ``source``, the rows in ``spans`` that ``audience`` needs.

    Each span must lie inside one of the source's spans, and in the same order.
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
    """Present a step's own tiles and received messages as one `Rows`, without copying."""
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
