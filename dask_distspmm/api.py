"""`matmul`, and what Dask's `matmul`, `tensordot` and `einsum` do once diverted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm import _dask
from dask_distspmm.creation import from_scipy
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import check_values, is_sparse
from dask_distspmm.run.contraction import Contraction
from dask_distspmm.run.graph import build
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.options import Options
from dask_distspmm.run.resources import is_on


def matmul(a: Any, b: Any, **options: Any) -> da.Array:
    """Multiply a sparse operand by a dense one, in either order.

    ``a @ b`` does the same. This function also takes options, works with
    ``distspmm.rewrite`` off, and finds sparse chunks under a dense meta, as
    `dask.array.from_delayed` makes them.

    Parameters
    ----------
    a, b : Dask array, NumPy array, or SciPy or pydata sparse array
        The sparse one has one or two dimensions, and the dense one any number. If
        neither meta is sparse, the sparse one is that whose chunks come from your own
        code: ``a``, if both do. Other pairs get Dask's own product.
    placement : {"auto", "keep", "hsdma"}, optional
        Whether B's tiles stay where they are, or go where they are needed most.
    granularity : {"auto", "coarse", "fine"}, optional
        Whether whole tiles or only needed rows travel between workers.
    stages : {"auto", 1, 2}, optional
        Whether rows go straight to each worker, or once to each node and then on.
    move : {"auto", "rows", "sums", "both"}, optional
        Whether rows of B travel, partial rows of the result, or whichever are fewer.
    wire : {"exact", "bfloat16"}, optional
        Whether float32 is rounded to half its size between nodes.
    steps : "auto" or int, optional
        Passes over each block, each with the rows that have arrived by then.
    panels : "auto" or int, optional
        Accepted, and has no effect.
    topology : Topology, optional
        Which workers share a node, if not those that share a host.

        Each option's default is under ``distspmm.`` in Dask's configuration.

    Returns
    -------
    dask.array.Array
        Lazy and dense, in the chunks that `dask.array.matmul` would give.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 2], [3, 0]])
    >>> dsp.matmul(A, np.array([10, 1])).compute()
    array([ 2, 30])
    """
    chosen = Options.resolve(options)
    product = _explicit(a, b)
    return _dask.stock_matmul(a, b) if product is None else build(product, chosen)


def contraction_of(a: Any, b: Any) -> Contraction:
    """What `matmul` would build."""
    if (product := _explicit(a, b)) is None:
        raise TypeError("one operand must be a sparse matrix, and the other dense")
    return product


def _explicit(a: Any, b: Any) -> Contraction | None:
    arrays = [_as_array(a), _as_array(b)]
    sparse = [_holds_sparse(x) for x in arrays]
    if not any(sparse):
        hiding = [
            x.ndim == 2 and Operand.of(x).may_hide_sparse_chunks() for x in arrays
        ]
        sparse = [hiding[0], hiding[1] and not hiding[0]]
    if (side := _sparse_side(arrays, sparse)) is None:
        return None
    return Contraction.of_matmul(_operands(arrays), side)


def on_matmul(a: Any, b: Any) -> Any:
    if (found := _claim(a, b)) is None:
        return _dask.stock_matmul(a, b)
    return build(Contraction.of_matmul(*found), Options.resolve({}))


def on_tensordot(lhs: Any, rhs: Any, axes: Any) -> Any:
    pair = _one_axis_each(axes)
    if pair is None or (found := _claim(lhs, rhs)) is None:
        return _dask.stock_tensordot(lhs, rhs, axes)
    operands, side = found
    pair = [
        np.lib.array_utils.normalize_axis_index(axis, operand.ndim)
        for axis, operand in zip(pair, operands, strict=True)
    ]
    return build(Contraction.of_tensordot(operands, pair, side), Options.resolve({}))


def on_einsum(*arguments: Any, **keywords: Any) -> Any:
    product = _plain_einsum(list(arguments), keywords)
    return _dask.stock_einsum(*arguments, **keywords) if product is None else product


def _plain_einsum(arguments: list[Any], keywords: dict[str, Any]) -> da.Array | None:
    """The product, if one axis of each of two operands is contracted, and no more."""
    if len(arguments) == 3 and isinstance(arguments[0], str):
        places = [1, 2]
    elif len(arguments) in (4, 5) and not isinstance(arguments[0], str):
        places = [0, 2]
    else:
        return None
    if sum(_holds_sparse(arguments[n]) for n in places) != 1 or not is_on("rewrite"):
        return None
    arrays = [_as_array(arguments[n]) for n in places]
    for n, array in zip(places, arrays, strict=True):
        arguments[n] = array
    (left, right), output = _dask.einsum_labels(arguments)
    shared = set(left) & set(right)
    free = [label for label in left + right if label not in shared]
    side = _sparse_side(arrays, [_holds_sparse(x) for x in arrays])
    if (
        side is None
        or len(shared) != 1
        or len(free) != len(left + right) - 2
        or sorted(free) != sorted(set(output))
        or len(output) != len(free)
        or set(keywords) - {"dtype", "optimize", "split_every", "order", "casting"}
    ):
        return None
    axes = [labels.index(min(shared)) for labels in (left, right)]
    lengths = [array.shape[axis] for array, axis in zip(arrays, axes, strict=True)]
    if lengths.count(1) == 1:
        return None  # einsum broadcasts an axis of length one
    if (dtype := keywords["dtype"]) is not None:
        for array in arrays:
            if not np.can_cast(array.dtype, dtype, keywords.get("casting", "safe")):
                raise TypeError(f"einsum can't cast {array.dtype} to {np.dtype(dtype)}")
        for n, array in enumerate(arrays):
            if n != side or not np.can_cast(array.dtype, dtype):
                arrays[n] = array.astype(dtype)
    contraction = Contraction.of_tensordot(_operands(arrays), axes, side)
    product = build(contraction, Options.resolve({}))
    order = [free.index(label) for label in output]
    return product if order == sorted(order) else product.transpose(order)


def _one_axis_each(axes: Any) -> list[int] | None:
    if not isinstance(axes, Iterable):
        return [-1, 0] if axes == 1 else None
    if not isinstance(axes, Sequence | np.ndarray) or len(axes) != 2:
        return None
    sides = [[side] if isinstance(side, Integral) else list(side) for side in axes]
    return (
        [int(side[0]) for side in sides]
        if all(len(side) == 1 for side in sides)
        else None
    )


def _claim(a: Any, b: Any) -> tuple[list[Operand], int] | None:
    """The operands and the sparse one's side, if this product is ours to build."""
    sparse = [_holds_sparse(a), _holds_sparse(b)]
    if sum(sparse) != 1 or not is_on("rewrite"):
        return None
    arrays = [_as_array(a), _as_array(b)]
    if arrays[0] is not a or arrays[1] is not b:
        sparse = [_holds_sparse(x) for x in arrays]
    side = _sparse_side(arrays, sparse)
    return None if side is None else (_operands(arrays), side)


def _holds_sparse(x: Any) -> bool:
    if not isinstance(x, da.Array):
        return is_sparse(x)
    return is_sparse(_dask.meta_of(x)) or Operand.of(x).shows_sparse_chunks()


def _as_array(x: Any) -> da.Array:
    if is_sparse(x) and x.ndim == 2:
        return from_scipy(x, chunks=-1)
    return da.asanyarray(x)


def _sparse_side(arrays: Sequence[da.Array], sparse: Sequence[bool]) -> int | None:
    if sum(sparse) != 1:
        return None
    side = sparse.index(True)
    dense = arrays[1 - side]
    meta = _dask.meta_of(dense)
    readable = isinstance(meta, np.ndarray) or is_on_device(meta)
    return side if arrays[side].ndim in (1, 2) and dense.ndim and readable else None


def _operands(arrays: Sequence[da.Array]) -> list[Operand]:
    for array in arrays:
        check_values(_dask.meta_of(array))
    return [Operand.of(array) for array in arrays]
