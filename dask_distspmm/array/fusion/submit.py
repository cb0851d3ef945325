"""Replace the `ChainLayer` placeholders by tasks, in graphs that are about to run.

All arrays that are computed together are looked at together, so that one loop gives both
a chain's result and any intermediate values that are wanted.

An operation that doesn't fuse may read a chain's result and feed later steps. Those steps
then belong to a later *stage*. The connected steps of one stage are one chain.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import dask.array as da
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Client

from dask_distspmm.array.fusion import graphs, recomputing
from dask_distspmm.array.fusion.graphs import ChainLayer
from dask_distspmm.array.fusion.loop import Loop
from dask_distspmm.array.fusion.steps import Step, in_order
from dask_distspmm.compat import dask_private
from dask_distspmm.plan.chain import Way
from dask_distspmm.runtime.cluster.names import CHAINED
from dask_distspmm.runtime.cluster.state import current_client
from dask_distspmm.runtime.losses import check_held
from dask_distspmm.runtime.resources import off_the_pool
from dask_distspmm.runtime.spmd import claims

#: The most loops in one stage. With more chains than this, all go into one loop and take
#: turns, rather than compete for the cores.
_MOST_LOOPS = 4


class _Chain(NamedTuple):
    stage: int
    steps: list[Step]
    #: The steps that the graph, or a later chain, reads.
    results: list[Step]


def on_submit(*args: Any, **kwargs: Any) -> Any:
    """Replaces `collections_to_expr`, with which Dask gathers the graphs to run."""
    expr = dask_private.stock(dask_private.collections_to_expr)(*args, **kwargs)
    verb, client = dask_private.submission(sys._getframe(2))
    holders, others, products = [], [], set[str]()
    for holder in dask_private.graph_holders(expr):
        layers = holder.hlg.layers
        check_held(layers.values() if verb else ())
        products.update(
            own := [k for k, x in layers.items() if getattr(x, "plan", None)]
        )
        if ChainLayer in map(type, layers.values()):
            holders.append(holder)
        elif own or any(str(name).startswith(CHAINED) for name in layers):
            others.append(holder)  # which may have a chain's first or persisted steps
    if holders:
        holders += others
        lowering = Lowering(HighLevelGraph.merge(*(x.hlg for x in holders)), client)
        # Loops are set up on the usual scheduler, and only that can run them.
        graph = lowering.graph(may_fuse=bool(verb) and client is current_client())
        products.update(lowering.products())
        for holder in holders:
            dask_private.replace_graph(holder, _needed_by(holder, graph))
    if verb == "compute":
        recomputing.note(products)
    return expr


def _needed_by(holder: Any, graph: HighLevelGraph) -> HighLevelGraph:
    """The part of ``graph`` that one of the submitted collections needs.

    Other arrays' layers are dropped, and so are the inputs of persisted steps. Dask
    wouldn't always cull them, and its scheduler fails on a known key that nothing needs.
    """
    layers, keys = holder.hlg.layers, flatten([holder.__dask_keys__()])
    names = {key[0] if type(key) is tuple else key for key in keys}
    return graph.cull_layers(names if names <= layers.keys() else layers)


class Lowering:
    """Turns the placeholders in one graph into loops, or into Dask's usual tasks."""

    def __init__(self, graph: HighLevelGraph, client: Client | None) -> None:
        """``graph`` is changed in place. The ``client`` may hold some steps already."""
        self._graph: Any = graph
        self.client = client
        self.wanted = {
            k: x.step for k, x in graph.layers.items() if type(x) is ChainLayer
        }
        #: By a step's name, the array that later steps read in its place.
        self.made: dict[str, da.Array] = {}
        self.stages = self._stages() if len(self.wanted) > 1 else defaultdict(int)
        self.steps = in_order(self.wanted.values(), self._is_available)

    def products(self) -> Iterator[str]:
        return (x.name for x in self.steps if x.operation and x.operation.is_product)

    def _stages(self) -> dict[str, int]:
        """The stage of each step, by name.

        A step that has Dask's tasks keeps them if a later stage reads it.
        """
        graph, stages = self._graph, dict[str, int]()
        #: By layer, the first stage that can read it.
        after: dict[str, int] = {}
        for name in TopologicalSorter(graph.dependencies).static_order():
            if name not in self.wanted:
                sources = graph.dependencies.get(name, ())
                after[name] = max((after[source] for source in sources), default=0)
                continue
            for step in in_order([self.wanted[name]], lambda _: False, stages):
                args = [x for x in step.args if type(x) is Step]
                stages[step.name] = stage = max(
                    stages[x.name] if x.operation else after.get(x.name, 0)
                    for x in args
                )
                for x in args:
                    if x.operation and x.graph is not None and stages[x.name] < stage:
                        self.made[x.name] = x.array()
            after[name] = stages[name] + 1
        return stages

    def _is_available(self, step: Step) -> bool:
        """Whether a step has been persisted, or the graph has Dask's own tasks for it."""
        name = step.name
        if name in self.made:
            return True
        if name in self._graph.layers and name not in self.wanted:
            self.made[name] = step.array(self._graph.cull_layers([name]))
        elif self.client and (futures := self._futures(self.client, step)):
            layer = MaterializedLayer(futures)
            self.made[name] = step.array(HighLevelGraph({name: layer}, {name: set()}))
        return name in self.made

    @staticmethod
    def _futures(client: Client, step: Step) -> Mapping[Any, Any] | None:
        if (step.name, *[0] * len(step.outline.shape)) not in client.futures:
            return None
        keys = [(step.name, *index) for index in graphs.chunk_indices(step)]
        return dask_private.held_futures(client, keys)

    def chains(self) -> list[_Chain]:
        """The graph's chains, in the order of their stages."""
        stages, needed = self.stages, set(self.wanted)
        #: Union-find: each step points to another of its chain, and the root to itself.
        leaders: dict[str, str] = {}

        def leader(name: str) -> str:
            while (above := leaders[name]) != name:
                leaders[name] = name = leaders[above]
            return name

        if len(self.wanted) == 1:
            return [_Chain(0, self.steps, self.steps[-1:])] * bool(self.steps)
        for step in self.steps:
            leaders[step.name] = step.name
            for x in step.args:
                if type(x) is Step and x.name in leaders:
                    if stages[x.name] == stages[step.name]:
                        leaders[leader(step.name)] = leader(x.name)
                    else:
                        needed.add(x.name)
        counts = Counter(stages[k] for k, above in leaders.items() if k == above)
        found: dict[Any, _Chain] = {}
        for step in self.steps:
            stage = stages[step.name]
            key = (
                (stage, step.setting)
                if counts[stage] > _MOST_LOOPS
                else leader(step.name)
            )
            chain = found.setdefault(key, _Chain(stage, [], []))
            chain.steps.append(step)
            chain.results.extend([step] * (step.name in needed))
        return sorted(found.values(), key=lambda chain: chain.stage)

    def graph(self, may_fuse: bool) -> Any:
        """Replace every placeholder, and return the graph."""
        client, read = self.client, {*self._graph.layers, *self.made}
        for name in self.wanted.keys() & self.made.keys():
            self._replace(name, self.made[name].dask.layers[name], set())
        #: The bytes that the loops of each stage take, and the names of all loops.
        taken, loops = defaultdict[int, float](float), []
        for chain in self.chains():
            way = None
            if loop := loop_for(chain, self.made, client, read) if may_fuse else None:
                loop.room -= taken[chain.stage]
                way = self._fuse(chain, loop)
            if loop and way:
                taken[chain.stage] += way.memory
                loops.append(loop.name)
            else:
                names = [x.name for x in chain.results]
                self.made |= graphs.unfused(chain.steps, self.made, names)
            for step in chain.results:
                self._add(step.name, self.made[step.name])
        if client and loops:
            claims.claim(client, loops, [*self.wanted], max(taken.values()), read)
        return self._graph

    def _fuse(self, chain: _Chain, loop: Loop) -> Way | None:
        """Build a chain's results as one loop, if the selector finds a way that pays."""
        with graphs.as_written(chain.steps[-1]), off_the_pool():
            way, choices = loop.choose()
            fused: Any = way and loop.graph(way, choices)
        for step in chain.results if way else ():
            fused.layers[step.name].collection_annotations = graphs.annotations_of(step)
            self.made[step.name] = step.array(fused)
        return way

    def _add(self, name: str, array: da.Array) -> None:
        """Add a step's array to the graph, with an alias if it has another name."""
        graphs.add_layers(self._graph, array)
        if array.name == name:
            self._replace(name, array.dask.layers[name], array.dask.dependencies[name])
        elif name in self.wanted:
            layer = MaterializedLayer(graphs.alias_tasks(array, name))
            self._replace(name, layer, {array.name})

    def _replace(self, name: str, layer: Any, dependencies: set[str]) -> None:
        self._graph.layers[name], self._graph.dependencies[name] = layer, dependencies


def loop_for(
    chain: _Chain,
    made: Mapping[str, da.Array],
    client: Client | None,
    layers: Container[str],
) -> Loop | None:
    """A `Loop` for the chain; None if it can't gain by one, or there are no workers yet.

    ``layers`` has the names of all layers that are computed along with the chain.
    """
    products = [x for x in chain.steps if x.operation and x.operation.is_product]
    if not products:
        return None
    with graphs.as_written(chain.steps[-1]):
        loop = Loop(chain.steps, chain.results, made)
    cluster = loop.cluster
    if cluster.client is not client or bool(client) != bool(cluster.addresses):
        return None
    if len(products) == cluster.network.nodes == 1:
        return None
    if client:
        claimed = claims.claimed(client, loop.room, layers)
        loop.room, loop.is_crowded_out = loop.room - (claimed or 0), claimed is None
    return loop
