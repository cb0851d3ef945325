"""Inside `spmd`: `sddmm`, `softmax`, `map_entries` and ``reduce=`` on a rank's share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, namespace
from dask_distspmm.kernels.checks import computing_dtype, is_tensor
from dask_distspmm.runtime.spmd import operations
from dask_distspmm.runtime.spmd.share import (
    Context,
    Share,
    check_operand,
    context_of,
    is_transposed,
    tensors,
)


class Weighted(Share):
    """A's pattern and routes, with other values: an array, or a tensor with a history."""

    def __init__(self, context: Context, transposed: bool, values: Any) -> None:
        super().__init__(context, transposed)
        self._values, self.dtype = values, values.dtype

    @property
    def T(self) -> Share:
        return Weighted(self._context, not self._transposed, self._values)

    def __matmul__(self, X: Any) -> Any:
        return product(self, X, "sum")

    def __mul__(self, number: Any) -> Any:
        return self._scaled(operator.mul, number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> Any:
        return self._scaled(operator.truediv, number)

    def _scaled(self, scale: Callable[[Any, Any], Any], number: Any) -> Any:
        if not (isinstance(number, Number) or getattr(number, "ndim", None) == 0):
            raise TypeError(
                "inside spmd, entries are scaled by one number: use dsp.map_entries for "
                "anything else, or @ for a product"
            )
        lifts = is_tensor(number) and not is_tensor(self._values)
        values = tensors().to_tensor(self._values) if lifts else self._values
        return _with(self, scale(values, number))


def product(A: Share, X: Any, reduce: str) -> Any:
    if reduce == "sum" and not isinstance(A, Weighted):
        return A @ X
    edges, name = context_of(A).edges(), f'a product with reduce="{reduce}"'
    operation: operations.Operation = operations.Reduction(edges, name, reduce)
    if reduce != "sum":
        _check_by_rows(A, name)
    elif is_transposed(A):
        operation = operations.TransposedSum(edges, "S.T @ Y")
    check_operand(A, X, operation.name)
    out = _applied(operation, A, X.reshape(len(X), math.prod(X.shape[1:])))
    return out if X.ndim == 2 else out.reshape(len(out), *X.shape[1:])


def sddmm(A: Share, X: Any, Y: Any) -> Share:
    check_operand(A, X, "sddmm's X", "rows")
    check_operand(A, Y, "sddmm's Y")
    check_factors(X, Y)
    operation = operations.Sampling(context_of(A).edges(), "sddmm")
    return _with(A, _applied(operation, A, *((Y, X) if is_transposed(A) else (X, Y))))


def check_factors(X: Any, Y: Any) -> None:
    if not X.ndim == Y.ndim == 2 or X.shape[1] != Y.shape[1]:
        raise ValueError(
            "sddmm takes two matrices with the same number of columns, but X has shape "
            f"{tuple(X.shape)} and Y has shape {tuple(Y.shape)}"
        )


def softmax(A: Share) -> Share:
    _check_by_rows(A, "softmax")
    return _with(A, _applied(operations.Softmax(context_of(A).edges(), "softmax"), A))


def map_entries(A: Share, f: Callable[..., Any], dtype: Any) -> Share:
    edges, values = (context := context_of(A)).edges(), _values_of(A)
    top = context.local.layout.rows[A.rank]
    places = (
        edges.whole.entry_rows().astype("i8") + top,
        edges.whole.indices.astype("i8"),
    )
    rows, columns = (algebra.beside(edges.block, x) for x in places)
    arguments = (columns, rows) if is_transposed(A) else (rows, columns)
    if is_tensor(values):
        made = f(values.clone(), *map(tensors().to_tensor, arguments))
    else:
        made = f((edges.block.data if values is None else values).copy(), *arguments)
    if is_tensor(made):
        made = tensors().entries(made, len(rows), dtype)
    else:
        xp = namespace(rows)
        made = xp.array(made, dtype)  # a copy, which the caller can't change later
        made = made if made.ndim else xp.full(len(rows), made)
    if tuple(made.shape) != (len(rows),):
        raise ValueError(
            f"map_entries' function gave shape {tuple(made.shape)} for {len(rows)} "
            "entries: it must give one value for each"
        )
    return _with(A, made)


def _check_by_rows(A: Share, name: str) -> None:
    if is_transposed(A):
        raise ValueError(
            f"inside spmd, {name} needs whole rows, and a rank has only parts of A.T's: "
            "give spmd the transpose as its matrix"
        )


def _values_of(A: Share) -> Any:
    return A._values if isinstance(A, Weighted) else None


def _with(A: Share, values: Any) -> Share:
    return Weighted(context_of(A), is_transposed(A), values)


def _applied(operation: operations.Operation, A: Share, *dense: Any) -> Any:
    values, edges = _values_of(A), operation.edges
    if any(map(is_tensor, (values, *dense))):
        return tensors().apply(operation, values, dense)
    result = operation.dtype(np.result_type(A.dtype, *(x.dtype for x in dense)))
    dtype, on_device = computing_dtype(result), edges.block.on_device
    convert = backend(True).to_device if on_device else np.ascontiguousarray
    operands = (edges.values(dtype) if values is None else values, *dense)
    out = operation.forward(*(convert(x, dtype) for x in operands))[0]
    return out.astype(result, copy=False)
