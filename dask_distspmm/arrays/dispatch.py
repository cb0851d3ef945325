"""How Dask's functions, and so NumPy's, come to mean the right thing for our arrays.

Our arrays are plain Dask arrays of plain SciPy chunks, as scanpy, xarray and users' own
``map_blocks`` expect. They are known by a note on their layer, which every sparse array
made from one inherits. `_OURS` lists the few functions of Dask that are diverted when they
meet one. Most others are written in terms of those, and so just work. The rest would hand
NumPy a SciPy chunk, for a wrong number or a hang, so `on_array` refuses what they build.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm import _dask
from dask_distspmm.arrays import elementwise, indexing, recutting, reductions
from dask_distspmm.arrays.blockwise import dense, refusal
from dask_distspmm.kernels.checks import is_pandas, is_pydata, is_sparse
from dask_distspmm.matrix import is_ours, newly_reads_ours, ours
from dask_distspmm.run.resources import is_on

#: These run the user's own function, or leave chunks as they are.
_HARMLESS = {
    *("map_blocks", "blockwise", "reduction", "map_overlap", "overlap", "apply_gufunc"),
    *("gufunc.__call__", "from_delayed", "trim_internal", "BlockView.__getitem__"),
    *("BlockView.ravel", "Array.map_blocks", "Array.map_overlap", "Array._rebuild"),
    "Array.compute_chunk_sizes",
}


def _named(handler: Callable[..., Any], *names: str) -> dict[Any, Callable[..., Any]]:
    return {getattr(da, name): partial(handler, name) for name in names}


def _as_numpy(A: da.Array, *args: Any, **kwargs: Any) -> Any:
    # SciPy's operators give way, to ours, if this is what comes of their other operand.
    caller = sys._getframe(3)
    entry = _dask.entry_point(caller, "scipy.sparse") or ""
    if entry.endswith(("__", ".dot")) and not entry.endswith("__init__"):
        return np.array(None)
    raise TypeError(refusal("Converting to a NumPy array", "would fill in the zeros"))


def _numpy_function(A: da.Array, function: Any, *call: Any) -> Any:
    """Where Dask lacks a function, it would compute A and pass it to NumPy's."""
    name = ".".join([*function.__module__.split(".")[1:], function.__name__])
    try:
        known = operator.attrgetter(name)(da) is not function
    except AttributeError:
        known = False
    _, args, kwargs = call
    # Unlike NumPy's, Dask's take doesn't flatten when it has no axis.
    if not known or (function is np.take and len(args) < 3 and "axis" not in kwargs):
        raise TypeError(refusal(f"np.{name}"))
    try:
        return _dask.stock(da.Array.__array_function__)(A, function, *call)
    except Exception as error:
        if function.__name__ not in _NAMES and "to_dense" not in str(error):
            error.add_note(refusal(f"np.{name}", "may not take sparse arrays"))
        raise


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise TypeError(refusal(name))


def _refuse_svd(*args: Any, **kwargs: Any) -> None:
    raise TypeError(refusal("A full SVD", "would be dense, unlike dsp.svd(A, k)"))


def _gives_way(A: da.Array, other: Any) -> bool:
    return not is_pandas(other) and _dask.stock(_dask.should_delegate)(A, other)


_OURS: dict[Any, Callable[..., Any]] = {
    _dask.elemwise: elementwise.elementwise,
    da.Array.astype: elementwise.astype,
    da.round: elementwise.round,
    da.zeros_like: elementwise.zeros_like,
    **_named(elementwise.filled_like, "ones_like", "full_like", "empty_like"),
    da.triu: partial(elementwise.triangle, operator.ge),
    da.tril: partial(elementwise.triangle, operator.le),
    **_named(reductions.total, "sum", "mean", "nansum", "nanmean"),
    **_named(reductions.spread, "var", "std", "nanvar", "nanstd"),
    **_named(reductions.extreme, "min", "max", "nanmin", "nanmax"),
    **_named(reductions.truth, "any", "all"),
    da.count_nonzero: reductions.count_nonzero,
    da.diagonal: reductions.diagonal,
    da.diag: reductions.diag,
    da.Array.__getitem__: indexing.getitem,
    da.rechunk: recutting.rechunk,
    da.concatenate: recutting.concatenate,
    da.transpose: recutting.transpose,
    da.swapaxes: recutting.swapaxes,
    da.Array.__array__: _as_numpy,
    da.Array.__array_function__: _numpy_function,
    _dask.should_delegate: _gives_way,
    # These would fail obscurely before `on_array` saw them, or would get past it.
    **_named(_refuse, "argmin", "argmax", "nanargmin", "nanargmax", "stack", "pad"),
    **_named(_refuse, "frexp", "modf"),
    da.linalg.svd: _refuse_svd,
}
_NAMES = {function.__name__ for function in _OURS}


def install() -> None:
    for function, handler in _OURS.items():
        _dask.divert(function, partial(_dispatch, function, handler))


def _dispatch(function: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = list(_ours_among([*args, *kwargs.values()]))
    if not found or not is_on("rewrite"):
        return _dask.stock(function)(*args, **kwargs)
    if any(x.ndim == 1 for x in found):
        # A row or a column is small enough to be dense, and then all of Dask serves.
        return function(
            *_densified(args), **{k: _densified(v) for k, v in kwargs.items()}
        )
    if function is da.Array.__getitem__ and not is_ours(args[0]):
        raise IndexError(refusal("A sparse index"))
    return handler(*args, **kwargs)


def _ours_among(values: Any, depth: int = 2) -> Iterator[da.Array]:
    for x in values:
        if isinstance(x, da.Array):
            yield from [x] * is_ours(x)
        elif depth and type(x) in (list, tuple) and x and not np.isscalar(x[-1]):
            yield from _ours_among(x, depth - 1)


def _densified(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_densified, x))
    return dense(x) if is_ours(x) and x.ndim == 1 else x


def on_array(array: da.Array, maker: FrameType) -> None:
    if not newly_reads_ours(array):
        return
    meta, is_diverted = _dask.meta_of(array), is_on("rewrite")
    entry = _dask.entry_point(maker, "dask.array")
    if is_diverted and entry and entry not in _HARMLESS:
        name = entry.removeprefix("Array.").strip("_")
        raise TypeError(refusal(f"Dask's {name}"))
    is_scipy = is_sparse(meta) and not is_pydata(meta) and array.ndim == 2
    ours(array, is_diverted and is_scipy)
