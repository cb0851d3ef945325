"""Send Dask's functions, and so NumPy's, to sparse implementations for our arrays.

Our arrays are Dask arrays of plain SciPy chunks, as scanpy, xarray and users' own
``map_blocks`` expect. A note on an array's layer marks it as ours, and every sparse array
made from it inherits the note.

`_HANDLERS` lists the few Dask functions that are diverted when an argument is one of our
arrays. Most of Dask's other functions call those, and so just work. The rest would hand
NumPy a SciPy chunk, and give a wrong number or hang, so `on_array` refuses the arrays
that they build.
"""

from __future__ import annotations

import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array import (
    cures,
    elementwise,
    entries,
    for_scanpy,
    indexing,
    methods,
    rechunk,
    reductions,
    topk,
)
from dask_distspmm.array.blockwise import checked, dense, refusal
from dask_distspmm.array.fusion import invariants, record
from dask_distspmm.array.fusion.graphs import step_of
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.checks import is_pandas, is_pydata, is_sparse
from dask_distspmm.runtime.matrix import chunks_newly_read, is_checked, is_ours, ours
from dask_distspmm.runtime.resources import is_on

#: Dask's functions that run the user's own function on each chunk. They are allowed.
_MAPS_CHUNKS = {
    *(
        "map_blocks",
        "blockwise",
        "reduction",
        "map_overlap",
        "overlap",
        "trim_internal",
    ),
    *("apply_gufunc", "gufunc.__call__", "from_delayed"),
    *("Array.map_blocks", "Array.map_overlap", "Array.compute_chunk_sizes"),
}
#: Dask's functions that only pick chunks or entries, which works on sparse chunks too.
_PICKS_CHUNKS = {"BlockView.__getitem__", "BlockView.ravel", "shuffle", "Array.shuffle"}
_PICKS_CHUNKS |= dask_private.PICKING
#: SciPy's operators. They convert their other operand to NumPy, and leave the operation to
#: that operand's reflected operator if the result is an object array with no axes.
_OPERATORS = re.compile(
    r"\.(dot|__[ri]?(mul|matmul|truediv|add|sub|eq|ne|[lg][te])__)$"
)
_ALIASES: dict[Any, Any] = {np.amax: np.max, np.amin: np.min, np.around: np.round}
_REDUCTIONS = ("sum", "mean", "var", "std", "min", "max", "any", "all")


def _handlers_for(
    handler: Callable[..., Any], *names: str
) -> dict[Any, Callable[..., Any]]:
    """Map Dask's functions of these names to ``handler``, which gets the name first."""
    return {getattr(da, name): partial(handler, name) for name in names}


def _as_numpy(A: da.Array, *args: Any, **kwargs: Any) -> Any:
    """Handle ``np.asarray(A)``: refuse it, except to SciPy's operators and to scanpy."""
    if _OPERATORS.search(
        dask_private.entry_point(sys._getframe(4), "scipy.sparse") or ""
    ):
        return np.array(None)
    if for_scanpy.is_tabulating():
        return np.asarray(for_scanpy.in_small_dense_chunks(A), *args, **kwargs)
    why = "would fill in the zeros"
    raise TypeError(refusal("Converting to a NumPy array", why, cures.for_caller()))


def _numpy_function(
    A: da.Array, function: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """Handle ``np.function(A)``: call Dask's function of that name, or refuse.

    Where Dask lacks the function, it would compute all of A and pass that to NumPy.
    """
    function = _ALIASES.get(function, function)
    name = ".".join([*function.__module__.split(".")[1:], function.__name__])
    if function in (np.size, np.iscomplexobj, np.isrealobj):
        shape = A.shape if function is np.size else ()
        return function(
            np.broadcast_to(np.zeros((), A.dtype), shape), *args[1:], **kwargs
        )
    if name.removeprefix("nan") in _REDUCTIONS:
        # Dask takes their arguments in another order.
        kwargs = inspect.signature(function).bind(*args, **kwargs).arguments
        args = (kwargs.pop("a"),)
        if others := set(kwargs) - {"axis", "dtype", "out", "keepdims", "ddof"}:
            raise TypeError(refusal(f"np.{name} with {min(others)}="))
    try:
        known = operator.attrgetter(name)(da) is not function
    except AttributeError:
        known = False
    # Unlike NumPy's, Dask's take doesn't flatten when it has no axis.
    if not known or (function is np.take and len(args) < 3 and "axis" not in kwargs):
        _refuse(f"np.{name}")
    try:
        return dask_private.stock(da.Array.__array_function__)(
            A, function, types, args, kwargs
        )
    except Exception as error:
        if function.__name__ not in _HANDLED_NAMES and "sparse array" not in str(error):
            cure = cures.FOR_FUNCTIONS.get(name)
            error.add_note(refusal(f"np.{name}", "may not take sparse arrays", cure))
        raise


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    function = name.removeprefix("np.").removeprefix("Dask's ")
    cure = cures.for_caller() or cures.FOR_FUNCTIONS.get(function)
    raise TypeError(refusal(name, cure=cure))


def _refuse_dense_version(function: str, *args: Any, **kwargs: Any) -> None:
    """Refuse one of Dask's functions, and point to ours of the same name."""
    raise TypeError(refusal(f"Dask's {function}", f"is dense, unlike dsp.{function}"))


def _defers_to(A: da.Array, other: Any) -> bool:
    """Whether an operator of A should leave the operation to ``other``.

    This replaces Dask's own test, so that our arrays don't defer to pandas' objects.
    """
    if type(other) is type(A) or type(other) is float:
        return False  # as Dask would find, more slowly
    if is_pandas(other) and is_ours(A) and is_on("rewrite"):
        return False
    return bool(dask_private.stock(dask_private.should_delegate)(A, other))


_HANDLERS: dict[Any, Callable[..., Any]] = {
    dask_private.elemwise: elementwise.elementwise,
    da.Array.astype: elementwise.astype,
    da.round: elementwise.round,
    **_handlers_for(
        elementwise.filled_like, "zeros_like", "ones_like", "full_like", "empty_like"
    ),
    da.triu: partial(elementwise.triangle, operator.ge),
    da.tril: partial(elementwise.triangle, operator.le),
    **_handlers_for(reductions.total, "sum", "mean", "nansum", "nanmean"),
    **_handlers_for(reductions.spread, "var", "std", "nanvar", "nanstd"),
    **_handlers_for(reductions.extreme, "min", "max", "nanmin", "nanmax"),
    **_handlers_for(reductions.truth, "any", "all"),
    **_handlers_for(topk.arg_extreme, "argmin", "argmax", "nanargmin", "nanargmax"),
    **_handlers_for(topk.topk, "topk", "argtopk"),
    da.argwhere: entries.argwhere,
    da.flatnonzero: entries.flatnonzero,
    da.count_nonzero: reductions.count_nonzero,
    da.diagonal: reductions.diagonal,
    da.diag: reductions.diag,
    da.Array.__getitem__: indexing.getitem,
    dask_private.vindex: indexing.vindex,
    da.delete: indexing.delete,
    da.rechunk: rechunk.rechunk,
    da.concatenate: rechunk.concatenate,
    da.transpose: rechunk.transpose,
    da.swapaxes: rechunk.swapaxes,
    da.Array.__array__: _as_numpy,
    da.Array.__array_function__: _numpy_function,
    # These would fail obscurely before `on_array` saw them, or would get past it.
    **_handlers_for(_refuse, "stack", "pad", "frexp", "modf", "repeat"),
    da.linalg.svd: partial(_refuse_dense_version, "svd"),
    **_handlers_for(_refuse_dense_version, "to_zarr"),
}
#: The handlers that read no chunk, so `blockwise.checked` isn't applied to their arguments.
_NEEDS_NO_CHECK = (
    da.transpose,
    da.swapaxes,
    da.Array.__array__,
    da.Array.__array_function__,
)
_HANDLED_NAMES = {function.__name__ for function in _HANDLERS}


def handlers() -> dict[Any, Callable[..., Any]]:
    """The replacement for each diverted function, to pass to `dask_patches.divert`."""
    return {
        function: partial(_dispatch, function, handler)
        for function, handler in _HANDLERS.items()
    } | {dask_private.should_delegate: _defers_to}


def _dispatch(function: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Handle any call of a diverted function.

    A call on a dense array of a chain is recorded as a step (`fusion.record`). A call
    that a loop repeats is built only once (`fusion.invariants`). All else goes to
    `_divert`.
    """
    if function in record.STEPS and any(map(step_of, args)) and not _has_ours(args):
        return record.STEPS[function](dask_private.stock(function), *args, **kwargs)
    has_options = kwargs.keys() - {"axes"} or kwargs.get("axes") is not None
    if function in invariants.FUNCTIONS and not has_options:
        build = partial(_divert, function, handler, *args)
        result = invariants.once(function, args, build)
    else:
        result = _divert(function, handler, *args, **kwargs)
    # ``A[:]`` gives A itself. Copy it, since `eliminate_zeros` changes an array in place.
    is_argument = bool(args) and result is args[0] and kwargs.get("out") is None
    return result.copy() if is_argument and is_ours(result) else result


def _has_ours(args: Any) -> bool:
    return next(_ours_among(args), None) is not None


def _divert(function: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``handler`` if an argument is one of our arrays, and else Dask's own code."""
    found = list(_ours_among([*args, *kwargs.values()]))
    if not found or not is_on("rewrite"):
        return dask_private.stock(function)(*args, **kwargs)
    if any(x.ndim == 1 for x in _ours_among(args)):
        # A row or a column is small enough to be dense, which all of Dask can handle.
        args, kwargs = _map_ours(lambda x: dense(x) if x.ndim == 1 else x, args, kwargs)
        return function(*args, **kwargs)
    if function is da.Array.__getitem__ and _has_ours(args[1:]):
        raise IndexError(refusal("A sparse index", cure=cures.MASK))
    if function not in _NEEDS_NO_CHECK and not all(map(is_checked, found)):
        args, kwargs = _map_ours(checked, args, kwargs)
    return handler(*args, **kwargs)


def _ours_among(values: Any, depth: int = 2) -> Iterator[da.Array]:
    """Our arrays among ``values``, also inside lists and tuples up to ``depth`` deep."""
    for x in values:
        if isinstance(x, da.Array):
            yield from [x] * is_ours(x)
        elif depth and type(x) in (list, tuple) and x and not np.isscalar(x[-1]):
            yield from _ours_among(x, depth - 1)


def _map_ours(change: Callable[[da.Array], da.Array], args: Any, kwargs: Any) -> Any:
    """``(args, kwargs)``, with ``change`` applied to each of our arrays in them."""

    def changed(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(changed, x))
        return change(x) if is_ours(x) else x

    # `out` has to stay the object that it is.
    return changed(args), {
        k: v if k == "out" else changed(v) for k, v in kwargs.items()
    }


def on_array(array: da.Array, maker: FrameType) -> None:
    """Mark a new Dask array as ours if it is a sparse matrix made from one of ours.

    This sees every Dask array as it is created, in the frame ``maker``. It raises
    `TypeError` if a Dask function that can't handle sparse chunks made the array.
    """
    if (before := chunks_newly_read(array)) is None:
        if is_ours(array):  # a copy
            methods.adopt(array)
        return
    meta, is_diverted = dask_private.meta_of(array), is_on("rewrite")
    entry = dask_private.entry_point(maker, "dask.array")
    if is_diverted and entry and entry not in _MAPS_CHUNKS | _PICKS_CHUNKS:
        name = entry.removeprefix("Array.").strip("_")
        _refuse(f"Dask's {name}")
    is_scipy = is_sparse(meta) and not is_pydata(meta) and array.ndim == 2
    # Where a function fails on an empty chunk, as `max` does, Dask keeps the sparse meta.
    # So a result whose chunks have shrunk to length one is taken to be dense.
    if is_scipy and entry in _MAPS_CHUNKS:
        pairs = zip(array.chunks, before, strict=False)
        is_scipy = not any(set(new) == {1} and new != old for new, old in pairs)
    ours(array, is_diverted and is_scipy, is_checked=False)
