"""What a loop repeats in every step, such as ``A.T`` or ``0.15 * b``, is built once."""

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

FUNCTIONS = {dask_private.elemwise, da.transpose, da.Array.__getitem__}
#: The class of our sparse arrays is equal to it, and other subclasses aren't.
_ARRAYS = {da.Array}
#: By a call, its result. The graph is held weakly, so only while a chain reads it.
_built: zict.LRU[Hashable, tuple[Any, ...]] = zict.LRU(64, {})


def once(function: Any, args: Sequence[Any], build: Callable[[], Any]) -> Any:
    """``build()``, which is ``function(*args)``; or a copy of what that gave just now."""
    if not record.is_recording() or None in (key := (function, *map(_word, args))):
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
        # Its arguments, which may have been built here too, live as long as it does.
        held = [x.dask for x in args if type(x) in _ARRAYS]
        reference = weakref.ref(result.dask, lambda _: held.clear())
        _built[key] = (reference, result.name, result.chunks, meta)
    return result


def _word(x: Any) -> Any:
    """Equal only for equal arguments; None if that is hard to tell."""
    if type(x) in _ARRAYS:
        # Persisting gives a name another layer.
        is_plain = type(x.dask) is HighLevelGraph
        layer = x.dask.layers.get(x.name) if is_plain else None
        return None if layer is None else (x.name, x.chunks, id(layer))
    if type(x) in (tuple, slice):
        parts = tuple(map(_word, x if type(x) is tuple else (x.start, x.stop, x.step)))
        return None if None in parts else (type(x), parts)
    if record.is_number(x) or x is ...:
        return record.spelled(x)
    return x if operations.is_library_function(x) else None
