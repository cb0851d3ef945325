"""The entry point of every product: `matmul`, and Dask's three diverted functions.

``A @ B`` calls Dask's ``matmul``, which importing this package diverts to `on_matmul`.
``tensordot`` and ``einsum`` go to `on_tensordot` and `on_einsum`. These look at the
operands, and then hand on:

- sparse times dense to `fusion.record.product`, which builds the tasks with
  `runtime.lazy.graph.build`, or records the product as a step of a chain;
- sparse times sparse to `spgemm.sparse_product`;
- dense times dense back to Dask.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.utils import format_bytes

from dask_distspmm.array.blockwise import dense, holds_sparse, meta_or_self
from dask_distspmm.array.fusion import inputs, record
from dask_distspmm.array.spgemm import sparse_product
from dask_distspmm.compat import dask_private
from dask_distspmm.compat.dask_layers import diagonal_of
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import (
    check_values,
    is_pandas,
    is_pydata,
    is_sparse,
    is_tensor,
)
from dask_distspmm.kernels.reductions import PLUS_TIMES, Semiring
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.lazy.graph import build
from dask_distspmm.runtime.matrix import is_ours
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.resources import is_on
from dask_distspmm.runtime.spmd import weighted
from dask_distspmm.runtime.spmd.share import Share, tensors

#: The most bytes of a dense ``da.diag`` or ``da.eye`` that may multiply a sparse matrix. A
#: larger one is almost surely meant as a sparse diagonal, so it is refused.
_LARGE_DIAGONAL = 1 << 30
_stock_matmul, _stock_tensordot, _stock_einsum = map(
    dask_private.stock, (da.matmul, da.tensordot, da.einsum)
)


def matmul(
    a: Any,
    b: Any,
    *,
    reduce: str = "sum",
    combine: str = "multiply",
    initial: complex | None = None,
    **options: Any,
) -> Any:
    """Multiply a sparse operand by a dense one, in either order, or by a sparse one.

    ``a @ b`` does the same. This function also takes options, works with
    ``distspmm.rewrite`` off, and finds sparse chunks under a dense meta, as
    `dask.array.from_delayed` makes them.

    Parameters
    ----------
    a, b : Dask array, NumPy array, DataFrame, or SciPy or pydata sparse array
        The sparse operand has one or two dimensions, and the dense operand any number.
        If neither has a sparse meta, the operand whose chunks come from your own code is
        taken to be sparse, and ``a`` if that holds for both. Two dense arrays, or two
        pydata arrays, get Dask's own product. A product of two sparse matrices uses only
        the options ``granularity``, ``stages`` and ``topology``. Inside `spmd`, ``a`` may
        be the rank's share of the matrix.
    reduce : {"sum", "mean", "max", "min"}, optional
        How the terms ``a[i, k] * b[k, j]`` are reduced, over the entries that row ``i``
        stores.
    combine : {"multiply", "add", "second"}, optional
        How each term is formed: as ``a[i, k] * b[k, j]``, as ``a[i, k] + b[k, j]``, or
        as the dense operand's value alone, on whichever side that operand is. Duplicate
        entries are added up first, and a stored zero gives a term too.
    initial : number, optional
        The value that each row's reduction starts from, as in `numpy.ufunc.reduce`. An
        empty row then gives this value instead of 0. It must fit the result's dtype, and
        can't be used with ``reduce="mean"``.

        If you set ``reduce``, ``combine`` or ``initial``, one operand must be sparse and
        the other dense.
    placement : {"auto", "keep", "hsdma"}, optional
        Whether the dense operand's chunks (B's tiles) stay where they are, or move to
        the workers that need them most.
    granularity : {"auto", "coarse", "fine"}, optional
        Whether whole tiles or only needed rows travel between workers.
    stages : {"auto", 1, 2}, optional
        Whether rows go straight to each worker, or once to each node and then on.
    move : {"auto", "rows", "sums", "both"}, optional
        Whether rows of B travel, partial rows of the result, or whichever are fewer.
    wire : {"exact", "bfloat16"}, optional
        Whether float32 is rounded to half its size between nodes.
    steps : "auto" or int, optional
        How many passes are made over each block of A. Each pass uses the rows of B that
        have arrived by then.
    fuse : {"auto", True, False}, optional
        Whether products that feed each other, and the steps between, run as one loop.
    copies : "auto" or int, optional
        Into how many groups the nodes are divided, each with A and some of B's columns.
    order : {"auto", "keep", "metis"}, optional
        Whether a loop renumbers A's rows internally, so that fewer rows of B travel.
    topology : Topology, optional
        Which workers share a node. By default, the workers on one host do.

        Each option's default is under ``distspmm.`` in Dask's configuration.

    Returns
    -------
    dask.array.Array
        The lazy product, in the chunks that `dask.array.matmul` would give. It is dense
        unless both operands are sparse.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 2], [3, 0]])
    >>> dsp.matmul(A, np.array([10, 1])).compute()
    array([ 2, 30])
    >>> A = scipy.sparse.csr_array([[1, 1], [0, 0]])
    >>> dsp.matmul(A, np.array([-5, -3]), reduce="max").compute()
    array([-3,  0])

    One step of Bellman-Ford, along edges of lengths 2 and 3 that leave vertex 0:

    >>> A = scipy.sparse.csr_array([[0.0, 2, 3], [0, 0, 0], [0, 0, 0]])
    >>> d = np.array([0, np.inf, np.inf])
    >>> dsp.matmul(A.T, d, reduce="min", combine="add", initial=np.inf).compute()
    array([inf,  2.,  3.])
    """
    semiring = Semiring.of(reduce, combine, initial)
    if isinstance(a, Share):
        if options:
            raise TypeError(
                "inside spmd, matmul takes reduce=, combine= and initial=, "
                f"but not {[*options]}"
            )
        return weighted.product(a, b, semiring)
    chosen = Options.resolve(options)
    a, b = _plain_operands(a, b)
    if semiring.is_plain and _are_sparse_matrices(a, b):
        return sparse_product(a, b, chosen)
    if (found := _sparse_and_dense(a, b)) is None and semiring.is_plain:
        return _dense_matmul(a, b)
    contraction = _contraction(found, semiring)
    assert found
    return record.product(*found, contraction, chosen)


def contraction_of(a: Any, b: Any, semiring: Semiring = PLUS_TIMES) -> Contraction:
    """The description of ``a @ b`` that `matmul` would build its tasks from."""
    return _contraction(_sparse_and_dense(*_plain_operands(a, b)), semiring)


def _contraction(
    found: tuple[list[da.Array], int] | None, semiring: Semiring
) -> Contraction:
    if found is None:
        reason = "" if semiring.is_plain else f"for {semiring}, "
        raise TypeError(
            f"{reason}one operand must be a sparse matrix, and the other dense"
        )
    contraction = Contraction.of_matmul(_operands(found[0]), found[1])
    return dataclasses.replace(contraction, semiring=semiring)


def on_matmul(a: Any, b: Any) -> Any:
    """Replaces `dask.array.matmul`, and so the ``@`` of Dask's arrays."""
    if (known := record.known_product(a, b)) is not None:
        return known
    return matmul(a, b) if _is_rewritten(a, b) else _dense_matmul(a, b)


def _dense_matmul(a: Any, b: Any) -> Any:
    """Dask's own product of dense arrays, which may also be a step of a chain."""
    return record.dense_product(da.matmul, a, b, partial(_stock_matmul, a, b))


def on_tensordot(lhs: Any, rhs: Any, axes: Any = 2) -> Any:
    """Replaces `dask.array.tensordot`, and so ``dot``. Only one axis is rewritten."""
    stock = partial(_stock_tensordot, lhs, rhs, axes)
    if (pair := _one_axis_each(axes)) is None:
        return stock()
    if not _is_rewritten(lhs, rhs):
        left, right = (getattr(x, "ndim", 0) for x in (lhs, rhs))
        is_dot = pair[0] in (-1, left - 1) and pair[1] in (0, -right)
        return record.dense_product(da.dot, lhs, rhs, stock) if is_dot else stock()
    a, b = _plain_operands(lhs, rhs)
    normal = np.lib.array_utils.normalize_axis_index
    if _are_sparse_matrices(a, b):
        a, b = (a if normal(pair[0], 2) else a.T), (b.T if normal(pair[1], 2) else b)
        return sparse_product(a, b, Options.resolve({}))
    if (found := _sparse_and_dense(a, b)) is None:
        return _stock_tensordot(a, b, axes)
    operands, side = _operands(found[0]), found[1]
    pair = [normal(axis, x.ndim) for axis, x in zip(pair, operands, strict=True)]
    contraction = Contraction.of_tensordot(operands, pair, side)
    return record.product(*found, contraction, Options.resolve({}))


def on_einsum(*arguments: Any, **keywords: Any) -> Any:
    """Replaces `dask.array.einsum`."""
    product = _plain_einsum(list(arguments), keywords)
    return _stock_einsum(*arguments, **keywords) if product is None else product


def _plain_einsum(arguments: list[Any], keywords: dict[str, Any]) -> da.Array | None:
    """Our product, if the call contracts one axis of a sparse and a dense operand.

    Returns None for any other call.
    """
    if len(arguments) == 3 and isinstance(arguments[0], str):
        places = [1, 2]
    elif len(arguments) in (4, 5) and not isinstance(arguments[0], str):
        places = [0, 2]
    else:
        return None
    if sum(holds_sparse(arguments[n]) for n in places) != 1 or not is_on("rewrite"):
        return None
    arrays = [_as_array(arguments[n]) for n in places]
    for n, array in zip(places, arrays, strict=True):
        arguments[n] = array
    (left, right), output = dask_private.einsum_labels(arguments)
    shared = set(left) & set(right)
    free = [label for label in left + right if label not in shared]
    side = _sparse_side(arrays)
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
    if (dtype := keywords.get("dtype")) is not None:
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
    """The contracted axis of each operand, or None unless ``axes`` names just one."""
    if not isinstance(axes, Iterable):
        return [-1, 0] if axes == 1 else None
    if not isinstance(axes, Sequence | np.ndarray) or len(axes) != 2:
        return None
    sides = [[side] if isinstance(side, Integral) else list(side) for side in axes]
    if any(len(side) != 1 for side in sides):
        return None
    return [int(side[0]) for side in sides]


def _is_rewritten(a: Any, b: Any) -> bool:
    """Whether this package takes over the product of these operands from Dask."""
    return (holds_sparse(a) or holds_sparse(b)) and is_on("rewrite")


def _plain_operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Both operands as `plain_array`. If both are sparse, a vector is made dense."""
    a, b = map(plain_array, (a, b))
    if holds_sparse(a) and holds_sparse(b):
        a, b = (_dense_vector(x) if x.ndim == 1 else x for x in (a, b))
    elif holds_sparse(a) or holds_sparse(b):
        a, b = map(_refuse_large_diagonal, (a, b))
    return a, b


def _refuse_large_diagonal(x: Any) -> Any:
    """Return ``x``, unless it is a large ``da.diag`` or ``da.eye``.

    A small one may be meant as a dense operand, for a dense result.
    """
    if diagonal_of(x) is None or x.nbytes <= _LARGE_DIAGONAL:
        return x
    raise ValueError(
        f"da.diag and da.eye are dense, and this one takes {format_bytes(x.nbytes)}: "
        "write dsp.diags(v) for a sparse diagonal, or dsp.to_dense(A) for a dense A"
    )


def _dense_vector(x: Any) -> Any:
    return dense(x) if is_ours(x) else x.toarray() if scipy.sparse.issparse(x) else x


def plain_array(x: Any) -> Any:
    """Convert a tensor or a pandas object to an array, and return anything else as is.

    The rows of a pandas object count by their position, and not by their index.
    """
    if is_tensor(x):
        if x.requires_grad:
            raise TypeError(
                "a lazy result has no gradient: call this inside spmd, or detach the tensor"
            )
        return tensors().to_array(x)
    if not is_pandas(x):
        return x
    dtypes = dict(x.dtypes.items()) if x.ndim == 2 else {x.name: x.dtype}
    if others := [name for name, dtype in dtypes.items() if dtype.kind not in "biufc"]:
        raise TypeError(f"the columns {others} don't hold numbers: drop them first")
    plain = (getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes.values())
    dtype = np.result_type(bool, *(getattr(each, "subtype", each) for each in plain))
    if x.isna().to_numpy().any():
        return x.to_numpy(np.result_type(dtype, "f4"), na_value=np.nan)
    return x.to_numpy(dtype)


def _are_sparse_matrices(a: Any, b: Any) -> bool:
    """Whether `spgemm` multiplies these. Dask does well enough with two pydata arrays."""
    matrices = all(holds_sparse(x) and x.ndim == 2 for x in (a, b))
    return matrices and not all(is_pydata(meta_or_self(x)) for x in (a, b))


def _sparse_and_dense(a: Any, b: Any) -> tuple[list[da.Array], int] | None:
    """Both operands as Dask arrays, and the position of the sparse one (0 or 1).

    Returns None unless one is sparse and the other dense.
    """
    if holds_sparse(a) and holds_sparse(b):
        return None
    arrays = [_as_array(a), _as_array(b)]
    side = _sparse_side(arrays)
    return None if side is None else (arrays, side)


def _as_array(x: Any) -> da.Array:
    if is_sparse(x) and x.ndim == 2:
        return inputs.of_scipy(x)
    return da.asanyarray(x)


def _sparse_side(arrays: Sequence[da.Array]) -> int | None:
    """The position of the sparse operand, or None unless the other one is dense.

    If neither looks sparse, the first that may hide sparse chunks under a dense meta is
    taken to be sparse.
    """
    sparse = [holds_sparse(x) for x in arrays]
    if not any(sparse):
        hides = [x.ndim == 2 and Operand.of(x).may_hide_sparse_chunks() for x in arrays]
        sparse = [hides[0], hides[1] and not hides[0]]
    if sum(sparse) != 1:
        return None
    side = sparse.index(True)
    other = arrays[1 - side]
    meta = dask_private.meta_of(other)
    readable = isinstance(meta, np.ndarray) or is_on_device(meta)
    return side if arrays[side].ndim in (1, 2) and other.ndim and readable else None


def _operands(arrays: Sequence[da.Array]) -> list[Operand]:
    for array in arrays:
        check_values(dask_private.meta_of(array))
    return [Operand.of(array) for array in arrays]
