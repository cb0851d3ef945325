"""Record each product, and each operation on its result, as a step of a chain.

Dask takes most of a millisecond to build a step, and longer as the graph grows. A hop may
take less than that to run. So from a chain's second product on, steps are only recorded,
and get no tasks.

`matmul` calls `product` for every sparse product. `dispatch` calls the functions in
`STEPS` for other operations on a step's array.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

import dask
import dask.array as da
import numpy as np

from dask_distspmm.array.fusion import inputs, loop, operations
from dask_distspmm.array.fusion.graphs import ChainGraph, step_of
from dask_distspmm.array.fusion.steps import Operation, Outline, Place, Setting, Step
from dask_distspmm.array.shares import held_parts
from dask_distspmm.compat import dask_layers, dask_private
from dask_distspmm.runtime.cluster.names import CHAINED
from dask_distspmm.runtime.configuration import configuration
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.decision import assess
from dask_distspmm.runtime.lazy.graph import Builder, build
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.resources import is_on

#: A chain ends if this many steps follow its first product without a second product. That
#: bounds what recording costs a program that has no chain.
_MOST_BUILT_STEPS = 64
#: The attribute in which the array ``x.T`` keeps the step ``x``, for `dense_product`.
_TRANSPOSE = "distspmm_transposed"
_NUMBERS = (bool, int, float, complex, type(None))
#: The latest settings. Equal ones are one object, so that steps can compare them with
#: ``is``.
_settings: deque[Setting] = deque(maxlen=16)


def is_recording() -> bool:
    """Whether any chain is alive, so that more steps may be added to it."""
    return inputs.any_chain_is_alive() and _may_skip_layers() and is_on("rewrite")


def known_product(A: Any, B: Any) -> da.Array | None:
    """A fast path for ``A @ B``, if A has multiplied an array like B in B's chain.

    Returns None otherwise.
    """
    if (step := step_of(B)) and (setting := step.setting) and isinstance(A, da.Array):
        matrix = inputs.known_matrix(A)
        operation = matrix and matrix.products.get((step.outline, setting))
        if operation and setting.config == configuration() and _may_skip_layers():
            return _recorded_step(operation, (matrix, step), setting)
    return None


def product(
    arrays: Sequence[da.Array], side: int, contraction: Contraction, options: Options
) -> da.Array:
    """A lazy sparse product, which may begin or extend a chain.

    ``arrays[side]`` is the sparse operand. A product that can't be in a chain, or that
    begins one, usually gets its tasks now. A product that extends a chain is only
    recorded.
    """
    A, B = arrays[side], arrays[1 - side]
    if not _may_chain(A, contraction, options):
        return build(contraction, options)
    setting, earlier = _setting_for(options, contraction.on_device), step_of(B)
    follows = earlier and earlier.setting is setting
    follows = follows and earlier and earlier.outline.place is Place.TILES
    if not (dense := earlier if follows else inputs.dense(B)):
        return build(contraction, options)
    args = (matrix := inputs.matrix(A), dense)
    operation = operations.product(contraction, options)
    if follows:
        options.check_wire(dense.outline.meta.dtype, contraction.dtype)
        is_usual = contraction.semiring.is_plain and options == Options.resolve({})
        if is_usual and contraction.transposed == (matrix.name != A.name):
            matrix.products[dense.outline, setting] = operation
        return _recorded_step(operation, args, setting)
    builder = Builder(contraction, *assess(contraction, options), options)
    if loop.may_move_matrix(builder.problem, options):
        recorded = _recorded_step(operation, args, setting)
        if loop.moves_matrix(recorded.dask.step):
            return recorded
    return _built_step(builder.array(), operation, args, setting, 0)


def _may_chain(A: da.Array, contraction: Contraction, options: Options) -> bool:
    """Whether a product can be a step of a chain."""
    meets_rows = (contraction.dense_axis, contraction.out_axis) == (0, 0)
    return (
        meets_rows
        and all(length > 1 for length in A.shape)
        and options.chain.fuse is not False
        and options.wishes.placement != "hsdma"
        and _may_skip_layers()
        and bool(held_parts(Operand.of(A)))
    )


def _may_skip_layers() -> bool:
    """False while annotations or array plugins are set, which must see every layer."""
    return not (dask.get_annotations() or dask.config.config.get("array_plugins"))


def _setting_for(options: Options, on_device: bool) -> Setting:
    wanted = (options, configuration(), on_device)
    for known in list(_settings):
        if (known.options, known.config, known.on_device) == wanted:
            return known
    _settings.append(made := Setting(options, copy.deepcopy(wanted[1]), on_device))
    return made


def elementwise(stock: Callable[..., Any], op: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = not kwargs and operations.is_library_function(op)
    find = partial(operations.elementwise, op) if is_plain else None
    return _step(find, args, partial(stock, op, *args, **kwargs))


def astype(stock: Callable[..., Any], x: Any, dtype: Any, **kwargs: Any) -> Any:
    is_plain = set(kwargs) <= {"copy"}
    find = partial(operations.astype, np.dtype(dtype)) if is_plain else None
    return _step(find, [x], partial(stock, x, dtype, **kwargs))


def reduction(
    name: str, stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any
) -> Any:
    others = dict(zip(["axis"], args, strict=False)) | kwargs
    axis, keepdims = others.pop("axis", None), others.pop("keepdims", False)
    is_plain = len(args) < 2 and all(value is None for value in others.values())
    is_plain &= axis is None or isinstance(axis, int | tuple)
    find = (
        partial(operations.reduction, name, axis, bool(keepdims)) if is_plain else None
    )
    return _step(find, [x], partial(stock, x, *args, **kwargs))


def indexing(stock: Callable[..., Any], x: Any, index: Any) -> Any:
    given = index if type(index) is tuple else (index,)
    parts = tuple((i.start, i.stop, i.step) if type(i) is slice else i for i in given)
    numbers = (n for part in parts for n in (part if type(part) is tuple else [part]))
    is_plain = (
        parts
        and not any(type(i) is tuple for i in given)  # it would pass for a slice
        and all(n is None or n is ... or type(n) is int for n in numbers)
    )
    find = partial(operations.indexing, parts) if is_plain else None
    return _step(find, [x], partial(stock, x, index))


def transpose(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Dask's own transpose. It isn't a step, but ``x.T @ y`` can be one."""
    result, step = stock(x, *args, **kwargs), step_of(x)
    if step and x.ndim < 2:
        return step.array(x.dask)
    if step and step.outline.place is Place.TILES and x.ndim == 2:
        layer = result.dask.layers[result.name]
        if dask_layers.transposed_from(layer, np.transpose) == x.name:
            vars(result)[_TRANSPOSE] = (result.name, step.array(x.dask))
    return result


#: The recorder for each Dask function. It takes Dask's own function, then the arguments.
STEPS: dict[Any, Callable[..., Any]] = {
    dask_private.elemwise: elementwise,
    da.Array.astype: astype,
    da.Array.__getitem__: indexing,
    da.transpose: transpose,
    **{getattr(da, x): partial(reduction, x) for x in ("sum", "mean", "max", "min")},
}


def dense_product(
    function: Callable[..., Any], a: Any, b: Any, stock: Callable[[], Any]
) -> Any:
    """A product of dense arrays, as a step of their chain if it can be one.

    ``function`` contracts a's last axis with b's first. ``stock()`` builds Dask's own
    result.
    """
    name, untransposed = getattr(a, "__dict__", {}).get(_TRANSPOSE, (None, None))
    untransposed = untransposed if name and name == a.name else None
    if untransposed is None and getattr(a, "ndim", 0) == 2 and not step_of(a):
        step = step_of(b)
        untransposed = a.T if step and step.outline.place is Place.TILES else None

    def find(left: Any, right: Any) -> Operation | None:
        are_arrays = all(isinstance(x, Outline) and x.shape for x in (left, right))
        how = (function, left, right, untransposed is not None)
        return operations.dense_product(*how) if are_arrays else None

    return _step(find, [a if untransposed is None else untransposed, b], stock)


def _step(
    find: Callable[..., Operation | None] | None,
    args: Sequence[Any],
    stock: Callable[[], Any],
) -> Any:
    """The result as a step of its arguments' chain if it can be one, or else ``stock()``.

    ``find`` takes the arguments' `operations.Signature`, and returns their operation or
    None.
    """
    steps = [*map(step_of, args)]
    setting = next((step.setting for step in steps if step), None)
    if not (find and setting and _may_skip_layers()):
        return stock()
    chained = [step for step in steps if step and step.setting is setting]
    operands: list[Any] = []
    signature: list[Any] = []
    for x, step in zip(args, steps, strict=True):
        if not (step and step.setting is setting):
            x = x[()] if type(x) is np.ndarray and not x.ndim else x
            if is_number(x):
                operands.append(x)
                signature.append((type(x), x))
                continue
            step = inputs.dense(x)
            # An input that is computed from the chain has to wait for the chain's end.
            if not step or any(each.name in step.graph.layers for each in chained):
                return stock()
        operands.append(step)
        signature.append(step.outline)
    operation = find(*_with_representative_numbers(signature))
    if not operation or operation.result.on_device != setting.on_device:
        return stock()
    if any(step.graph is None for step in chained):
        return _recorded_step(operation, operands, setting)
    age = 1 + max(step.age for step in chained)
    if age > _MOST_BUILT_STEPS:
        return stock()
    return _built_step(stock(), operation, operands, setting, age)


def _with_representative_numbers(signature: list[Any]) -> list[Any]:
    """Replace each number by a 1 of its type, so that more calls hit the cache.

    An integer is kept if Dask may refuse it for its value, as in ``int8`` plus 1000.
    """
    for n, x in enumerate(signature):
        if type(x) is tuple and x[1] is not None:
            matters = isinstance(x[1], int | np.integer) and (
                abs(int(x[1])) >> 62
                or any(getattr(y, "meta", _ONE).dtype.kind in "biu" for y in signature)
            )
            signature[n] = x if matters else (x[0], x[0](1))
    return signature


_ONE = np.float64(1)


def _recorded_step(
    operation: Operation, args: Sequence[Any], setting: Setting
) -> da.Array:
    """The array of a new step that has no tasks."""
    words = [x.name if type(x) is Step else exact_repr(x) for x in args]
    digest = blake2b(" ".join([operation.token, *words]).encode(), digest_size=16)
    name = f"{CHAINED}-{digest.hexdigest()}"
    step = Step(name, operation.result, None, operation, args, setting)
    return step.array(ChainGraph(step))


def is_number(x: Any) -> bool:
    """Whether ``x`` is a scalar. None counts too, as a bound of ``clip`` or of a slice."""
    return type(x) in _NUMBERS or isinstance(x, np.number | np.bool_)


def exact_repr(number: Any) -> str:
    """A string that differs for any two different numbers."""
    if isinstance(number, np.generic):  # whose repr depends on NumPy's print options
        return number.dtype.str + number.tobytes().hex()
    return repr(number)


def _built_step(
    array: da.Array, operation: Operation, args: Any, setting: Setting, age: int
) -> da.Array:
    """Make an array that already has its tasks a step of a chain too."""
    step = Step(array.name, operation.result, array.dask, operation, args, setting, age)
    array.dask = ChainGraph(step)
    return array
