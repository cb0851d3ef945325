"""The tasks that bring rows of B and partial rows of C to a round's waves."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dask_distspmm.graph import tasks
from dask_distspmm.graph.inputs import FEW, Inputs
from dask_distspmm.graph.layer import Tasks
from dask_distspmm.graph.routing import Routing
from dask_distspmm.kernels.rows import Rows, Span
from dask_distspmm.planning.pipeline import Route, Step

Node = Task | TaskRef


class Messages:
    """For one round and one range of one panel's columns."""

    def __init__(
        self,
        layer: Tasks,
        inputs: Inputs,
        routing: Routing,
        panel: int,
        columns: Span | None,
        narrow: bool,
    ) -> None:
        self.layer, self.inputs, self.routing = layer, inputs, routing
        self.panel, self.columns, self.narrow = panel, columns, narrow
        self.layout = tasks.narrowed(inputs.product.layout(panel), columns)
        self.made: dict[int, TaskRef] = {}
        #: The messages that each worker makes from its own tiles.
        self.sent: dict[int | None, list[TaskRef]] = defaultdict(list)

    def send(self, step: Step) -> list[TaskRef]:
        """Make a step's tiles and messages, if need be, and give the messages."""
        self.inputs.tiles(self.panel, step.whole)
        return [self._message(route) for route in step.routes]

    def receive(self, worker: int | None, inputs: Sequence[Any]) -> TaskRef:
        """Fetch some keys ahead of their use.

        Dask fetches a task's inputs only once all exist, and may drop a copy that no
        running task needs. So they get a key of their own, and the sender lets go.
        """
        key, gate = self.layer.key("receive"), self.layer.gate
        return self.layer.add(
            key, worker, tasks.forward, List(*inputs), urgent=True, after=gate
        )

    def rows(
        self, step: Step, worker: int | None, readers: int, ahead: bool = False
    ) -> Node:
        """A step's rows; fetched ``ahead``, while an earlier step is at work."""
        parts: list[Node] = []
        own, received = step.whole, None
        if ahead:
            own = tuple(t for t in own if self.inputs.owner(self.panel, t) == worker)
            step = Step(tuple(t for t in step.whole if t not in own), step.routes)
            tiles = self.inputs.tiles(self.panel, step.whole)[0].args
            if step != Step():
                received = self.receive(worker, [*self.send(step), *tiles])
        if own or not (step.routes or received):
            parts.append(self._tiles(own, worker, readers))
        packed = defaultdict(list)
        for route, message in self._parcels(step, received, parts):
            packed[route.audience].append((message, route.spans))
        for audience, parcels in packed.items():
            messages, spans = zip(*parcels, strict=True)
            where = (
                spans,
                self.inputs.total,
                self.layout,
                self.routing.needs(audience),
            )
            parts.append(Task(None, Rows.unpacked, List(*messages), *where))
        if not (step.routes or received):
            return parts[0]
        if min(readers, len(step.routes) + len(step.whole)) > FEW:
            return self.layer.add(
                self.layer.key("unpack"), worker, Rows.joined, List(*parts)
            )
        return Task(None, Rows.joined, List(*parts))

    def returned(self, output: tasks.Output) -> dict[int, list[TaskRef]]:
        """For each worker, the messages of partial rows that others make for it."""
        routing, partials = self.routing, {}
        found: dict[int, list[TaskRef]] = defaultdict(list)
        pairs = {(o, c) for (c, _), owners in routing.senders.items() for o in owners}
        packs = {worker: list(sent) for worker, sent in self.sent.items()}
        for owner, collector in sorted(pairs):
            tiles = {
                tile
                for n in routing.owning[owner]
                for tile in dict(routing.trades[n].owners)[owner]
            }
            partials[owner, collector] = self.layer.add(
                self.layer.key("partial"),
                owner,
                tasks.multiply_for_others,
                routing.held(owner),
                collector,
                self._tiles(tuple(sorted(tiles)), owner, 1),
                tasks.Output(output.dtype, 0, output.on_device),
                self._narrows(owner, collector),
                *packs.get(owner, ()),
                after=self.layer.gate,
                urgent=True,
            )
            self.sent[owner].append(partials[owner, collector])
        for (collector, needer), owners in routing.senders.items():
            terms = [partials[owner, collector] for owner in owners]
            if collector != needer:
                call = (List(*terms), routing.jobs(needer), output)
                narrow = self._narrows(collector, needer)
                key = self.layer.key("reduce")
                terms = [
                    self.layer.add(
                        key, collector, tasks.collect, *call, narrow, urgent=True
                    )
                ]
            found[needer] += terms
        return found

    def _narrows(self, sender: int, receiver: int) -> bool:
        return (
            self.narrow and not self.inputs.problem.network.same_node[sender, receiver]
        )

    def _tiles(self, tiles: tuple[int, ...], worker: int | None, readers: int) -> Node:
        return self.inputs.gathered(self.panel, self.columns, tiles, worker, readers)

    def _parcels(
        self, step: Step, forwarded: Node | None, parts: list[Node]
    ) -> Iterator[tuple[Route, Node]]:
        """Each packed message in a step. Tiles that were forwarded go to ``parts``."""

        def item(n: int) -> Task:
            return Task(None, operator.getitem, forwarded, n)

        if forwarded is not None and step.whole:
            tiles = List(*(item(len(step.routes) + n) for n in range(len(step.whole))))
            _, *where = self.inputs.tiles(self.panel, step.whole)
            parts.append(Task(None, tasks.gather, tiles, *where))
        for n, route in enumerate(step.routes):
            message = self.made[id(route)] if forwarded is None else item(n)
            if route.spans is None:
                yield from self._parcels(route.source, message, parts)
            else:
                yield route, message

    def _message(self, route: Route) -> TaskRef:
        if id(route) in self.made:
            return self.made[id(route)]
        layer, sender, source = self.layer, route.sender, route.source
        received = self.send(source)
        relays = bool(received)
        key = layer.key("relay" if relays else "pack")
        narrow = self._narrows(sender, route.receiver)
        call: tuple[Any, ...]
        if route.spans is None:
            tiles = self.inputs.tiles(self.panel, source.whole)[0].args
            call = (tasks.forward, List(*received, *tiles))
        else:
            wanted = self.routing.needs(route.audience)
            call = (
                tasks.pack,
                self.rows(source, sender, 1),
                route.spans,
                wanted,
                narrow,
            )
        message = layer.add(
            key, sender, *call, urgent=True, after=() if relays else layer.gate
        )
        if not relays:
            self.sent[sender].append(message)
        if narrow:
            call = (message, self.layout.on_device)
            key = layer.key("widen")
            message = layer.add(key, route.receiver, tasks.widen, *call, urgent=True)
        self.made[id(route)] = message
        return message
