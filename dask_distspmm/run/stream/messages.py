"""Messages as Dask tasks, which Dask moves and can spill."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dask_distspmm.plan.pipeline import Return, Route
from dask_distspmm.plan.problem import Job
from dask_distspmm.plan.reduction import Sum
from dask_distspmm.run.inputs import Inputs
from dask_distspmm.run.layer import Tasks
from dask_distspmm.run.messages import Audience, Messages, picks_of
from dask_distspmm.run.routing import Routing


class TaskMessages(Messages):
    """For one round and one panel. Each is made once, under the gate of that moment."""

    def __init__(
        self,
        layer: Tasks,
        inputs: Inputs,
        panel: int,
        routing: Routing | None = None,
        results: Mapping[Job, TaskRef] | None = None,
    ) -> None:
        super().__init__(inputs.setting(panel))
        self.layer, self.inputs, self.panel = layer, inputs, panel
        self.routing, self.results = routing, results or {}
        self.made: dict[Any, Any] = {}
        #: The messages that each worker makes from its own tiles.
        self.sent: dict[int | None, list[TaskRef]] = defaultdict(list)

    def call(
        self, step: str, worker: Any, function: Callable[..., Any], *args: Any
    ) -> Any:
        args = tuple(List(*arg) if type(arg) is list else arg for arg in args)
        if step == "lend":  # Dask fetches the tiles themselves
            return Task(None, function, *args)
        first = step in ("pack", "partial")
        key, after = self.layer.key(step), self.layer.gate if first else ()
        made = self.layer.add(key, worker, function, *args, urgent=True, after=after)
        if first:
            self.sent[worker].append(made)
        return made

    def shared(self, route: Route, message: Any) -> Any:
        return self.receive(route.receiver, message) if route.readers > 1 else message

    def receive(self, worker: int | None, message: Any) -> TaskRef:
        """Fetch messages ahead of their use.

        Dask fetches a task's inputs only once all exist, and may drop a copy that no
        running task needs. So they get a key of their own, and the sender lets go.
        """
        key, gate = self.layer.key("receive"), self.layer.gate
        return self.layer.add(key, worker, list, message, urgent=True, after=gate)

    def tiles(self, tiles: Sequence[int]) -> Task:
        owner = self.inputs.owner(self.panel, tiles[0])
        rows = self.inputs.gathered(self.panel, tuple(tiles), owner, 1)
        return Task(None, getattr, rows, "tiles")

    def needs(self, audiences: Sequence[Audience]) -> Task:
        """By audience, each under a key without the nonzeros that its worker holds."""
        assert self.routing
        pairs = (List(a, self.routing.needs(a)) for a in dict.fromkeys(audiences) if a)
        return Task(None, dict, List(*pairs))

    def picks(self, route: Route) -> Task:
        source = self.setting.source(route)
        needs = self.needs([route.audience, *(audience for _, audience in source)])
        return Task(None, picks_of, source, route.spans, route.audience, needs)

    def routes(self, worker: int) -> Any:
        assert self.routing
        return self.routing.routes(worker)

    def result(self, job: Job) -> TaskRef:
        return self.results[job]

    def rows(self, route: Route) -> Any:
        return self._once(route.number, super().rows, route)

    def sums(self, back: Return) -> Any:
        return self._once(back, super().sums, back)

    def added(self, total: Sum) -> Any:
        return self._once(total, super().added, total)

    def _once(self, name: Any, make: Callable[[Any], Any], what: Any) -> Any:
        if name not in self.made:
            self.made[name] = make(what)
        return self.made[name]
