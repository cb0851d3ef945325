"""Which of Dask's functions can be a step of a loop, and what a rank does for each.

`elementwise`, `astype`, `reduction`, `indexing` and `dense_product` take the outlines of
their arguments. They return an `Operation`, or None if a loop can't run the call. The
result's chunks and dtype come from Dask itself, which is run once on empty stand-ins.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from dask_distspmm.array.fusion.steps import Operation, Outline, Place, outline_of
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.reductions import Semiring
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.lazy.graph import build
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd.chain import Apply, Inner, Multiply, Reduce, Ufunc

TILES, WHOLE, COLUMNS, ANY = Place
# Every rank holds and computes a whole array in full, so its elements are limited.
#: The limit for an array that could be divided into tiles instead.
_MOST_REPLICATED = 1 << 12
#: The limit for the result of a reduction, which all ranks exchange.
_MOST_REDUCED = 1 << 16
#: The limit for a dense matrix that multiplies tiles from the right.
_MOST_IN_FACTOR = 1 << 20
_UFUNCS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.neg: np.negative,
    operator.abs: np.absolute,
}
#: For each argument: an array's outline, or a constant's type and a representative value.
Signature = Sequence[Outline | tuple[type, Any]]
_cached = functools.lru_cache(1024)


def outline_if_plain(x: Any, place: Place) -> Outline | None:
    """The outline of a dense, numeric Dask array with up to two axes of known length.

    Returns None for anything else.
    """
    meta = dask_private.meta_of(x) if isinstance(x, da.Array) else None
    on_device = is_on_device(meta) and hasattr(meta, "strides")
    if not (type(meta) is np.ndarray or on_device) or x.ndim > 2 or not x.size > 0:
        return None
    if x.dtype.kind not in "biufc" or not x.dtype.isnative:
        return None
    return outline_of(x.chunks, x.dtype, on_device, place)


def _dry_run(function: Callable[..., Any], signature: Signature) -> da.Array | None:
    """Call a Dask function on empty stand-ins. Returns None unless it gives a new array.

    An error is dropped here, since Dask raises it again for the real arrays.
    """

    def stand_in(n: int, x: Outline) -> da.Array:
        graph = HighLevelGraph({f"stand-in-{n}": {}}, {f"stand-in-{n}": set()})
        return dask_private.array_of(graph, f"stand-in-{n}", x.chunks, x.meta)

    args = [
        stand_in(n, x) if isinstance(x, Outline) else x[1]
        for n, x in enumerate(signature)
    ]
    try:
        result = function(*args)
    except Exception:
        return None
    is_new = outline_if_plain(result, ANY) and not any(result is x for x in args)
    return result if is_new else None


def _operation(
    result: da.Array, place: Place, *rest: Any, **keywords: Any
) -> Operation:
    outline = outline_if_plain(result, place)
    assert outline
    return Operation(tokenize(result.name, result.chunks), outline, *rest, **keywords)


def _local_operation(
    function: Callable[..., Any],
    unfused: Callable[..., Any],
    result: da.Array,
    signature: Sequence[Outline],
    place: Place,
) -> Operation:
    """An operation that needs no communication.

    Its first argument and its result are in ``place``. A second argument is whole.
    """
    action, places = Apply(function, result.dtype), [place, WHOLE][: len(signature)]
    mixes = place is TILES and max(signature[0].size, result.size) > len(result)
    return _operation(result, place, action, places, unfused, mixes_columns=mixes)


def is_library_function(x: Any) -> bool:
    """Whether ``x`` is an operator, a ufunc or a NumPy function, and so has no state."""
    if isinstance(x, np.ufunc):
        return True
    is_named = callable(x) and hasattr(x, "__name__")
    return is_named and getattr(x, "__module__", None) in ("numpy", "_operator")


@_cached
def elementwise(function: Callable[..., Any], *signature: Any) -> Operation | None:
    return _elementwise_operation(
        function, functools.partial(dask_private.elemwise, function), signature
    )


@_cached
def astype(dtype: np.dtype[Any], x: Outline) -> Operation | None:
    cast = operator.methodcaller("astype", dtype)
    return _elementwise_operation(cast, cast, [x])


def _elementwise_operation(
    function: Callable[..., Any], unfused: Callable[..., Any], signature: Signature
) -> Operation | None:
    if (result := _dry_run(unfused, signature)) is None:
        return None
    arrays = [x for x in signature if isinstance(x, Outline)]
    most = max([_MOST_REPLICATED, *(x.size for x in arrays if x.place is WHOLE)])
    is_small = result.size <= most and all(x.place is not TILES for x in arrays)

    def place_of(x: Any) -> Place | None:
        if not isinstance(x, Outline):
            return None
        if is_small:
            return WHOLE
        has_rows = len(x.shape) == result.ndim and x.shape[0] == len(result)
        return TILES if has_rows else COLUMNS

    places = [*map(place_of, signature)]
    pairs = zip(signature, places, strict=True)
    if any(p is COLUMNS and getattr(x, "place", None) is TILES for x, p in pairs):
        return None
    ufunc = _UFUNCS.get(function, function)
    action: Any = Apply(function, result.dtype)
    if isinstance(ufunc, np.ufunc) and not is_small:
        row_bytes = math.prod(result.shape[1:]) * result.dtype.itemsize
        action = Ufunc(ufunc, [x is TILES for x in places], row_bytes, len(result))
    return _operation(result, WHOLE if is_small else TILES, action, places, unfused)


@_cached
def reduction(name: str, axis: Any, keepdims: bool, x: Outline) -> Operation | None:
    function = operator.methodcaller(name, axis=axis, keepdims=keepdims)
    if (result := _dry_run(function, [x])) is None:
        return None
    ndim = len(x.shape)
    axes = np.lib.array_utils.normalize_axis_tuple(
        tuple(range(ndim)) if axis is None else axis, ndim
    )
    if x.place is WHOLE or 0 not in axes:
        return _local_operation(function, function, result, [x], x.place)
    if result.size > _MOST_REDUCED:
        return None
    how = (x.shape[0], x.width, len(axes) == ndim, result.shape, result.dtype)
    return _operation(result, WHOLE, Reduce(name, *how), [TILES], function)


@_cached
def indexing(parts: tuple[Any, ...], x: Outline) -> Operation | None:
    """``x[parts]``. A slice is given as its start, stop and step, since it has no hash."""
    index = tuple(slice(*part) if type(part) is tuple else part for part in parts)
    function = operator.itemgetter(index)
    if (result := _dry_run(function, [x])) is None:
        return None
    named = sum(part not in (None, ...) for part in parts)
    keeps_rows = index[0] == slice(None) or (index[0] is ... and named < len(x.shape))
    if x.place is TILES and not keeps_rows:
        return None
    return _local_operation(function, function, result, [x], x.place)


@_cached
def dense_product(
    function: Callable[..., Any], a: Outline, b: Outline, is_transposed: bool
) -> Operation | None:
    """``a @ b``, or ``a.T @ b``. Dask's ``function`` is `matmul`, or a dot product."""
    unfused = (lambda a, b: function(a.T, b)) if is_transposed else function
    result = _dry_run(unfused, [a, b])
    dtype = np.result_type(a.meta.dtype, b.meta.dtype)
    if result is None or result.dtype != dtype or dtype.kind == "b":
        return None
    if is_transposed or len(a.shape) == 1:
        if TILES in (a.place, b.place) and result.size <= _MOST_REDUCED:
            how = (Inner(dtype), [TILES, TILES], unfused)
            return _operation(result, WHOLE, *how, mixes_columns=True)
        local: Any = _transposed_times
    elif a.place is TILES or (
        a.place is ANY and max(a.size, result.size) > _MOST_REPLICATED
    ):
        if b.place is TILES or b.size > _MOST_IN_FACTOR:
            return None
        return _local_operation(operator.matmul, unfused, result, [a, b], TILES)
    else:
        local = operator.matmul
    if TILES in (a.place, b.place) or max(a.size, b.size, result.size) > _MOST_REDUCED:
        return None
    return _local_operation(local, unfused, result, [a, b], WHOLE)


def _transposed_times(a: Any, b: Any) -> Any:
    return a.T @ b


def product(contraction: Contraction, options: Options) -> Operation:
    """The operation of a sparse product, ``A @ X`` or ``A.T @ X``."""
    how = (contraction.transposed, contraction.semiring, options)
    result = outline_of(
        contraction.out_chunks, contraction.dtype, contraction.on_device, TILES
    )
    token = tokenize(repr((*how[:2], options.wishes, options.chain)))
    action, unfused = Multiply(0, *how[:2]), functools.partial(_lazy_product, *how)
    return Operation(token, result, action, [None, TILES], unfused, is_product=True)


def contraction_for(
    transposed: bool, semiring: Semiring, A: Any, B: Any
) -> Contraction:
    return Contraction(
        Operand.of(A).safely_cut(), transposed, Operand.of(B), 0, 0, semiring
    )


def _lazy_product(
    transposed: bool, semiring: Semiring, options: Options, A: da.Array, B: da.Array
) -> da.Array:
    return build(contraction_for(transposed, semiring, A, B), options)
