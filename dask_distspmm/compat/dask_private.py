"""Everything that relies on Dask's private names. Its tests fail when they change."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import dask.config
import dask.local
import dask.threaded
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.array import chunk, core, einsumfuncs, routines
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client

from dask_distspmm.compat.supported import refusal
from dask_distspmm.kernels.algebra import transposed
from dask_distspmm.kernels.checks import is_sparse

__all__ = [
    "broadcast_shapes",
    "convert_legacy_graph",
    "elemwise",
    "handle_out",
    "should_delegate",
    "vindex",
]
broadcast_shapes, elemwise, handle_out = (
    core.broadcast_shapes,
    core.elemwise,
    core.handle_out,
)
should_delegate, vindex = core._should_delegate, core.Array._vindex


def stock(function: Any) -> Callable[..., Any]:
    """One of Dask's functions as it was before `divert`."""
    # Kept on the function, so that importing this module again finds the original.
    if not hasattr(function, "distspmm_original"):
        if getattr(function, "__closure__", True):
            raise refusal(
                f"{function!r} is no longer a plain function. Install an older Dask, or "
                "a newer dask_distspmm, or import it before whatever wraps that function"
            )
        function.distspmm_original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        function.distspmm_original.__kwdefaults__ = function.__kwdefaults__
    original: Callable[..., Any] = function.distspmm_original
    return original


def divert(handlers: Mapping[Any, Callable[..., Any]]) -> None:
    """Have each of Dask's functions or methods call its handler; or if one can't, none.

    A function's code is replaced, and not its name, so that a name imported
    earlier is diverted too. Dask's own hooks don't serve: ``array_optimize`` runs where
    there is no client, and ``array_plugins`` only after Dask has cut A to match every
    tile of B (a million tasks for a thousand of each); a function there also stops
    the configuration from being serialized, which ``SSHCluster`` does.
    """

    def diverted(*args: Any, _handler: Any, **kwargs: Any) -> Any:
        return _handler(*args, **kwargs)

    signatures = {function: inspect.signature(stock(function)) for function in handlers}
    for function, handler in handlers.items():
        names = {"co_name": function.__name__, "co_qualname": function.__qualname__}
        function.__signature__ = signatures[function]
        function.__kwdefaults__ = {"_handler": handler}
        function.__code__ = diverted.__code__.replace(**names)


def cull_exactly() -> None:
    """Mend a shortcut by which Dask submits tasks that nothing needs.

    A layer that is asked for as many keys as it has keeps all of its tasks, though most
    of those keys may be other layers'. If the scheduler still knows such a task from an
    earlier graph, where it was fused differently, the new graph fails with a `KeyError`
    or corrupts the scheduler's state. Slices of one lazy array, computed in turn as
    AnnData saves them, meet that. The tasks that run are the same either way.
    """
    original = getattr(Layer.cull, "__wrapped__", Layer.cull)

    @functools.wraps(original)
    def cull(self: Layer, keys: set[Key], all_hlg_keys: Collection[Key]) -> Any:
        if len(keys) == len(self):
            keys = {key for key in keys if key in self}
        return original(self, keys, all_hlg_keys)

    Layer.cull = cull  # type: ignore[method-assign]


def watch_arrays(*watchers: Callable[[Any, types.FrameType], None]) -> None:
    """Call each with every new Dask array, and the frame that made it."""
    original = getattr(core.Array.__new__, "__wrapped__", core.Array.__new__)

    @functools.wraps(original)
    def new(*args: Any, **kwargs: Any) -> Any:
        array = original(*args, **kwargs)
        # One of the user's `array_plugins` may have put anything in its place.
        for watcher in watchers if isinstance(array, core.Array) else ():
            watcher(array, sys._getframe(1))
        return array

    core.Array.__new__ = staticmethod(new)  # type: ignore[method-assign]


def watch_persist(on_persist: Callable[[Any, Any, Callable[[Any], Any]], Any]) -> None:
    """Have ``on_persist(array, chunks, rebuild)`` make each persisted array."""
    original = getattr(core.Array._rebuild, "__wrapped__", core.Array._rebuild)

    @functools.wraps(original)
    def rebuild(self: Any, dsk: Any, *, rename: Any = None) -> Any:
        return on_persist(self, dsk, lambda graph: original(self, graph, rename=rename))

    core.Array._rebuild = rebuild  # type: ignore[method-assign]


def watch_local_runs(results_for: Callable[[Mapping[Key, Any], Any], Any]) -> None:
    """Have local schedulers keep results in ``results_for(graph, their own mapping)``."""
    start = dask.local.start_state_from_dask
    original = getattr(start, "__wrapped__", start)

    @functools.wraps(original)
    def start_state(dsk: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(dsk, *args, **kwargs)
        state["cache"] = results_for(dsk, state["cache"])
        return state

    dask.local.start_state_from_dask = start_state


def watch_clients(on_start: Callable[[Client], None]) -> None:
    """Have ``on_start`` see each later client once it has connected, but not a worker's.

    One that is connected already is left alone. Its scheduler may be a thread of this
    process, which could not unpickle anything of ours until the import has ended.
    """
    original = getattr(Client.start, "__wrapped__", Client.start)

    @functools.wraps(original)
    def start(self: Client, **settings: Any) -> None:
        original(self, **settings)
        if not self.id.startswith("Client-worker"):
            on_start(self)

    Client.start = start  # type: ignore[method-assign]


def entry_point(frame: types.FrameType | None, package: str) -> str | None:
    """The function by which ``package`` was entered, if ``frame`` is running in it."""
    name = None
    while frame and frame.f_globals.get("__name__", "").startswith(package):
        if frame.f_code.co_name not in ("wrapper", "__array_function__"):
            name = frame.f_code.co_qualname.partition(".<locals>")[0]
        frame = frame.f_back
    return name


def einsum_labels(arguments: Sequence[Any]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, from either form of `einsum`."""
    inputs, output, _ = einsumfuncs.parse_einsum_input(arguments)
    return inputs.split(","), output


def meta_of(array: Any) -> Any:
    return array._meta


def graph_of(array: Any) -> HighLevelGraph:
    """An array's graph, which its owner may have replaced by a plain mapping."""
    if isinstance(array.dask, HighLevelGraph):
        return array.dask
    return HighLevelGraph.from_collections(array.name, array.dask)


def layer_function(layer: Layer) -> Any:
    """The function that a layer calls, judging by one of its tasks; None for data."""
    task = (
        layer.task if isinstance(layer, Blockwise) else next(iter(layer.values()), None)
    )
    if isinstance(task, Task):
        return task.func
    return task[0] if type(task) is tuple and task and callable(task[0]) else None


def transposed_from(layer: Layer | None) -> str | None:
    """The name of the matrix that this layer transposes."""
    functions = (np.transpose, np.swapaxes, transposed)
    if isinstance(layer, Blockwise) and layer.task.func in functions:
        (name, index), *others = layer.indices
        if (
            not others
            and index
            and len(index) == 2
            and index[::-1] == layer.output_indices
        ):
            return str(name)
    return None


TIMES, OVER = (operator.mul, np.multiply), (operator.truediv, np.true_divide)
_ALONE = (chunk.astype, operator.neg, operator.abs)


def rescaled_from(layer: Layer | None) -> str | None:
    """The name of the array whose pattern this layer keeps, as a cast or multiple does."""
    if not isinstance(layer, Blockwise) or not layer.indices:
        return None
    if getattr(layer.task.func, "keeps_pattern", False):
        return str(layer.indices[0][0])
    function, (name, index), *others = layer.task.func, *layer.indices
    if function in TIMES and index is None and len(others) == 1:
        (name, index), others = others[0], [(name, index)]
    if function in TIMES + OVER:
        keeps = len(others) == 1 and others[0][1] is None and np.isscalar(others[0][0])
    else:
        keeps = not others and function in _ALONE
    return str(name) if keeps and index == layer.output_indices else None


def sliced_from(graph: HighLevelGraph, name: str) -> tuple[str, Any] | None:
    """The key and value of the sparse matrix that `da.from_array` cut into ``name``."""
    key = f"original-{name}"
    original = graph.layers.get(key)
    if isinstance(original, MaterializedLayer) and is_sparse(original.get(key)):
        getters = (core.getter, core.getter_nofancy, core.getter_inline)
        if layer_function(graph.layers[name]) in getters:
            return key, original[key]
    return None


class StockProduct(NamedTuple):
    """The first layer of Dask's own `matmul`, or `tensordot` over one axis."""

    is_matmul: bool
    inputs: tuple[str, ...]
    axes: tuple[int, ...]


def stock_product(layer: Layer) -> StockProduct | None:
    if not isinstance(layer, Blockwise):
        return None
    inputs = tuple(str(name) for name, index in layer.indices if index is not None)
    if layer.task.func is routines._matmul:
        return StockProduct(True, inputs, (-1, -2))
    if layer.task.func is routines._tensordot:
        left, right = layer.task.kwargs["axes"]
        if len(left) == len(right) == 1:
            return StockProduct(False, inputs, (left[0], right[0]))
    return None


def reads_storage(graph: HighLevelGraph, name: str) -> bool:
    """Whether an array's tasks only slice something, as `from_zarr`'s do."""
    layer = graph.layers.get(name)
    getters = (core.getter, core.getter_nofancy, core.getter_inline)
    return (
        isinstance(layer, Blockwise)
        and layer.task.func in getters
        and graph.dependencies[name] <= {f"original-{name}"}
    )


def has_fixed_keys(name: str) -> bool:
    """Whether a layer's keys are spelled out elsewhere, as a P2P shuffle's are."""
    return name.startswith("rechunk-p2p-")


def is_rechunk(name: str) -> bool:
    return name.startswith(("rechunk-merge-", "rechunk-p2p-"))


def adds_leading_axes(layer: Layer) -> bool:
    """Whether a layer is ``x[None, ...]``, as `matmul` does to align dimensions."""
    task = next(iter(layer.values()), None) if layer.is_materialized() else None
    if not isinstance(task, Task) or task.func is not chunk.getitem:
        return False
    index = task.args[1]
    return bool(index[0] is None and all(i in (None, slice(None)) for i in index))


def local_pool_of_this_thread() -> tuple[object, int] | None:
    """The threaded scheduler's pool that runs this task, and its size."""
    pools = [dask.threaded.default_pool, dask.config.get("pool", None)]
    with dask.threaded.pools_lock:
        for by_size in dask.threaded.pools.values():
            pools += by_size.values()
    for pool in pools:
        if (
            isinstance(pool, ThreadPoolExecutor)
            and threading.current_thread() in pool._threads
        ):
            return pool, pool._max_workers
    return None
