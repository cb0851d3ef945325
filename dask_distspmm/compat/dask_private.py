"""Dask's private names, for the rest of the package."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.config
import dask.local
import dask.threaded
from dask._expr import HLGExpr
from dask._task_spec import convert_legacy_graph
from dask.array import core, einsumfuncs
from dask.base import collections_to_expr
from dask.highlevelgraph import HighLevelGraph
from distributed import Client, Future

from dask_distspmm.compat.supported import refusal

__all__ = [
    "broadcast_shapes",
    "collections_to_expr",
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
#: Dask's private methods that only pick chunks or entries, as `entry_point` names them.
PICKING = {"Array._rebuild", "Array._vindex"}
#: For each module, the local variable in which its `compute` and `persist` hold the
#: scheduler.
_SUBMITTERS = {"dask.base": "schedule", "distributed.client": "self"}


def stock(function: Any) -> Callable[..., Any]:
    """One of Dask's functions as it was before `dask_patches.divert`."""
    # Kept on the function, so that importing this module again finds the original.
    if not hasattr(function, "distspmm_original"):
        if getattr(function, "__closure__", True):
            raise refusal(
                "dask",
                f"{function!r} is no longer a plain function",
                "Install an older Dask, or a newer dask_distspmm, or import it before "
                "whatever wraps that function",
            )
        function.distspmm_original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        function.distspmm_original.__kwdefaults__ = function.__kwdefaults__
    original: Callable[..., Any] = function.distspmm_original
    return original


def entry_point(frame: types.FrameType | None, package: str) -> str | None:
    """The name of the outermost of the consecutive calls in ``package`` around ``frame``.

    That is the function that outside code called. Returns None if ``frame`` isn't in the
    package.
    """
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


def array_of(graph: Any, name: str, chunks: Any, meta: Any) -> core.Array:
    """Make an `Array` without Dask's checks and hooks, which would look at the graph."""
    array: Any = object.__new__(core.Array)
    array.dask, array._meta, array._cached_keys = graph, meta, None
    array._Array__name, array._Array__chunks = name, chunks
    return array


def assign(array: Any, value: Any) -> None:
    """Turn ``array`` into ``value`` in place, as ``out=`` does. Sizes may be unknown."""
    array.dask, array._meta = value.dask, value._meta
    array._name, array._chunks = value.name, value.chunks


def html_of(array: Any) -> str:
    return str(array._repr_html_())


def graph_holders(expr: Any) -> list[Any]:
    """The parts of a `collections_to_expr` result that hold a graph, in ``.hlg``."""
    parts = [expr] if type(expr) is HLGExpr else expr.operands
    return [part for part in parts if type(part) is HLGExpr]


def replace_graph(holder: Any, graph: HighLevelGraph) -> None:
    holder.operands[holder._parameters.index("dsk")] = graph


def submission(frame: types.FrameType) -> tuple[str, Client | None]:
    """Why `collections_to_expr` was called from ``frame``, and with which client.

    The verb is "compute" or "persist". It is empty for any other caller, and also if the
    tasks are to hold worker resources, since ranks that did might wait for each other for
    ever. The client is None for a local scheduler.
    """
    verb, module = frame.f_code.co_name, frame.f_globals.get("__name__")
    if verb not in ("compute", "persist") or module not in _SUBMITTERS:
        return "", None
    given = frame.f_locals
    options = (given, given.get("kwargs", {}), dask.get_annotations())
    if any(each.get("resources") for each in options):
        return "", None
    found = given.get(_SUBMITTERS[module])
    found = getattr(found, "__self__", found)
    return verb, found if isinstance(found, Client) else None


def is_submitting(client: Any) -> bool:
    """Whether this thread is sending a graph, while the client's event loop may wait."""
    return bool(client._refcount_lock._is_owned())


def held_futures(client: Any, keys: Sequence[Any]) -> dict[Any, Future[Any]] | None:
    """New futures for keys that the client holds, if it holds all and none has failed."""
    with client._refcount_lock:
        states = [getattr(client.futures.get(key), "status", None) for key in keys]
        if {None, "error", "cancelled"} & {*states}:
            return None
        return {key: Future(key, client) for key in keys}


def graph_of(array: Any) -> HighLevelGraph:
    """An array's graph, which its owner may have replaced by a plain mapping."""
    if isinstance(array.dask, HighLevelGraph):
        return array.dask
    return HighLevelGraph.from_collections(array.name, array.dask)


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


def running_clients() -> list[Client]:
    return [client for client in list(Client._instances) if client.status == "running"]


def is_asynchronous(client: Client) -> bool:
    """Whether the client is asynchronous, or is being called from its own event loop."""
    return bool(client.asynchronous or client._asynchronous)
