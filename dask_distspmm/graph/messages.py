"""The tasks that bring rows of B and partial rows of C to a round's waves."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dask_distspmm.graph import tasks
from dask_distspmm.graph.inputs import FEW, Inputs
from dask_distspmm.graph.layer import Tasks
from dask_distspmm.graph.routing import Routing
from dask_distspmm.kernels.rows import Rows, Span
from dask_distspmm.planning.pipeline import Route, Step

Node = Task | TaskRef
#: What a task that only waits for some workers must wait for.
Gate = Callable[[Sequence[int]], list[TaskRef]]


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

    def send(self, step: Step, gate: Gate) -> list[TaskRef]:
        """Make a step's messages, and give the keys that its worker has to fetch."""
        return [self._message(route, gate) for route in step.routes]

    def made_for(self, step: Step) -> list[TaskRef]:
        return [self.made[id(route)] for route in step.routes]

    def rows(self, step: Step, worker: int | None, readers: int) -> Node:
        """A step's rows, once `send` has made its messages."""
        parts: list[Node] = []
        if not step.routes or step.whole:
            parts.append(self._tiles(step.whole, worker, readers))
        packed = defaultdict(list)
        for route, message in self._parcels(step, None, parts):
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
        if not step.routes:
            return parts[0]
        if min(readers, len(step.routes)) > FEW:
            return self.layer.add(
                self.layer.key("unpack"), worker, Rows.joined, List(*parts)
            )
        return Task(None, Rows.joined, List(*parts))

    def returned(self, output: tasks.Output, gate: Gate) -> dict[int, list[TaskRef]]:
        """For each worker, the messages of partial rows that others make for it."""
        routing, partials = self.routing, {}
        found: dict[int, list[TaskRef]] = defaultdict(list)
        needers = defaultdict(list)
        for (collector, needer), owners in routing.senders.items():
            for owner in owners:
                needers[owner, collector].append(needer)
        packs = {worker: list(sent) for worker, sent in self.sent.items()}
        for (owner, collector), audience in needers.items():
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
                *gate(audience),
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

    def _message(self, route: Route, gate: Gate) -> TaskRef:
        if id(route) in self.made:
            return self.made[id(route)]
        layer, sender, source = self.layer, route.sender, route.source
        received = self.send(source, gate)
        relays = bool(received)
        key = layer.key("relay" if relays else "pack")
        waits = [] if relays else gate(route.audience or (route.receiver,))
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
        message = layer.add(key, sender, *call, *waits, urgent=relays or bool(waits))
        if not relays:
            self.sent[sender].append(message)
        if narrow:
            call = (message, self.layout.on_device)
            key = layer.key("widen")
            message = layer.add(key, route.receiver, tasks.widen, *call, urgent=True)
        self.made[id(route)] = message
        return message
