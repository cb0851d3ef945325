"""Cache loop invariants, such as ``A.T`` or ``0.15 * b``, while a chain is recorded.

A user's loop writes them again in every iteration, but Dask builds each only once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import dask.array as da
import zict
from dask.highlevelgraph import HighLevelGraph

from dask_distspmm.array import methods
from dask_distspmm.array.fusion import operations, record
from dask_distspmm.compat import dask_private
from dask_distspmm.runtime.matrix import is_ours

#: The Dask functions whose results are cached.
FUNCTIONS = {dask_private.elemwise, da.transpose, da.Array.__getitem__}
#: The cached types. Our arrays' class compares equal to Dask's; other subclasses don't.
_ARRAYS = {da.Array}
#: The result of each call. Its graph is held weakly, so only while a chain reads it.
_built: zict.LRU[Hashable, tuple[Any, ...]] = zict.LRU(64, {})


def once(function: Any, args: Sequence[Any], build: Callable[[], Any]) -> Any:
    """Call ``build()``, which computes ``function(*args)``, or copy its cached result."""
    if not record.is_recording() or None in (key := (function, *map(_cache_key, args))):
        return build()
    reference, *rest = _built.get(key) or [lambda: None]
    if (graph := reference()) is not None:
        array = dask_private.array_of(graph, *rest)
        if is_ours(array):
            methods.adopt(array)
        return array
    result = build()
    if type(result) in _ARRAYS and not any(result is x for x in args):
        meta = dask_private.meta_of(result)
        # Keep the arguments' graphs, which may be cached too, as long as the result's.
        held = [x.dask for x in args if type(x) in _ARRAYS]
        reference = weakref.ref(result.dask, lambda _: held.clear())
        _built[key] = (reference, result.name, result.chunks, meta)
    return result


def _cache_key(x: Any) -> Any:
    """A key that is equal only for equal arguments, or None if that is hard to tell."""
    if type(x) in _ARRAYS:
        # Persisting gives a name another layer.
        is_plain = type(x.dask) is HighLevelGraph
        layer = x.dask.layers.get(x.name) if is_plain else None
        return None if layer is None else (x.name, x.chunks, id(layer))
    if type(x) in (tuple, slice):
        parts = tuple(
            map(_cache_key, x if type(x) is tuple else (x.start, x.stop, x.step))
        )
        return None if None in parts else (type(x), parts)
    if record.is_number(x) or x is ...:
        return record.exact_repr(x)
    return x if operations.is_library_function(x) else None
