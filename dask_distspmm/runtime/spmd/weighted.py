"""Inside `spmd`: the operations that read a share's entries, or give them other values.

They are a share's methods, `sddmm`, `softmax`, `map_entries` and products in a
`Semiring`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.blocks import Block, chunk_of
from dask_distspmm.kernels.checks import computing_dtype, is_tensor
from dask_distspmm.kernels.reductions import PLUS_TIMES, Semiring
from dask_distspmm.kernels.tallies import Sum
from dask_distspmm.runtime.local import stacked
from dask_distspmm.runtime.spmd import operations
from dask_distspmm.runtime.spmd.refusals import Refusals
from dask_distspmm.runtime.spmd.share import (
    Context,
    Share,
    check_operand,
    context_of,
    is_transposed,
    tensors,
)


class SparseShare(Share, Refusals):
    """What a function under `spmd` gets in the place of A."""

    def __mul__(self, number: Any) -> Share:
        return _scaled(self, operator.mul, number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> Share:
        return _scaled(self, operator.truediv, number)

    def __neg__(self) -> Share:
        return _with_values(self, -_entry_values(self))

    def sum(
        self,
        axis: Any = None,
        dtype: None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Any:
        """With ``axis=1``, the sum of each of this rank's rows, for each head.

        Of ``A.T`` it is a collective. Other axes are refused, since the caller might
        take them for sums over either this rank's rows or all.
        """
        _check_sum(axis, dtype, out)
        sums = _row_sums(self)
        return sums[:, None] if keepdims else sums

    def tocsr(self, copy: bool = True) -> Any:
        """This rank's rows, by all columns, as SciPy's or cupyx's CSR.

        It is always a copy, with sorted columns and duplicates added up. Tensors lose
        their history.
        """
        _check_by_rows(self, "tocsr")
        if _heads(self):
            raise ValueError(
                "a SciPy matrix has no heads: take one first, with "
                "dsp.map_entries(A, lambda v, i, j: v[:, 0])"
            )
        context, values = self._context, _values_of(self)
        if values is None:
            block = algebra.canonical(stacked(context.blocks))
        else:
            values = tensors().to_array(values) if is_tensor(values) else values
            whole = context.edges().whole
            block = Block.of(whole.indptr, whole.indices, on_host(values), whole.shape)
        return chunk_of(
            algebra.copied(block, block.data), False, context.local.on_device
        )

    def at_rows(self, X: Any) -> Any:
        """``X[i]`` for each of this rank's entries, in the order that `map_entries` has.

        X has this rank's ``rows``, and any further axes. A tensor has a gradient.
        """
        check_operand(self, X, "at_rows", "rows")
        return _at_ends(self, X, self._transposed, "at_rows")

    def at_columns(self, Y: Any) -> Any:
        """``Y[j]`` for each entry, as `at_rows`, from this rank's ``columns`` of Y.

        A collective.
        """
        check_operand(self, Y, "at_columns")
        return _at_ends(self, Y, not self._transposed, "at_columns")


class Weighted(SparseShare):
    """A share with A's pattern and routes but other values, in an array or a tensor.

    The values have one number for each entry or, with heads, one row.
    """

    def __init__(self, context: Context, transposed: bool, values: Any) -> None:
        super().__init__(context, transposed)
        self._values, self.dtype = values, values.dtype

    @property
    def T(self) -> Share:
        return Weighted(self._context, not self._transposed, self._values)

    def __matmul__(self, X: Any) -> Any:
        return product(self, X, PLUS_TIMES)


def _scaled(A: Share, scale: Callable[[Any, Any], Any], number: Any) -> Share:
    if not (isinstance(number, Number) or getattr(number, "ndim", None) == 0):
        raise TypeError(
            "inside spmd, entries are scaled by one number: use dsp.map_entries for "
            "anything else, or @ for a product"
        )
    values = _entry_values(A)
    if is_tensor(number) and not is_tensor(values):
        values = tensors().to_tensor(values)
    return _with_values(
        A, scale(values, number[()] if type(number) is np.ndarray else number)
    )


def _check_sum(axis: Any, dtype: Any, out: Any) -> None:
    if dtype is not None or out is not None:
        raise TypeError("inside spmd, sum takes no dtype or out: convert its result")
    if axis not in (1, -1):
        raise ValueError(
            f"inside spmd, sum takes axis=1, not {axis!r}: A.sum(axis=1) has the sums of "
            "this rank's rows, A.T.sum(axis=1) those of its columns over all ranks, and "
            "A.allreduce(A.sum(axis=1).sum()) is the total"
        )


def _row_sums(A: Share) -> Any:
    context, values, by_columns = context_of(A), _values_of(A), is_transposed(A)
    if is_tensor(values):
        linear = _ends_map(A, by_columns, "sum", sums_first=True)
        return tensors().product(linear, np.dtype("i8"), values, False)
    result = np.zeros(0, A.dtype).sum().dtype
    dtype = computing_dtype(result)
    if values is None and not by_columns:  # without the copy of A that `Edges` makes
        total, blocks = Sum(dtype), (x.to_host() for x in context.blocks)
        tallies = (total.tally(algebra.canonical(x), 1) for x in blocks)
        sums = _for_kernels(
            A, np.concatenate([total.finished([x]) for x in tallies]), dtype
        )
    else:
        terms = _for_kernels(A, _entry_values(A), dtype)
        sums = context.edges().sums(terms, by_columns, "sum")
    return sums.astype(result, copy=False)


def _at_ends(A: Share, X: Any, by_columns: bool, name: str) -> Any:
    if is_tensor(X):
        linear = _ends_map(A, by_columns, name, sums_first=False)
        return tensors().product(linear, np.dtype(bool), X, False)
    rows = _for_kernels(A, X, computing_dtype(X.dtype))
    out = context_of(A).edges().at_ends(rows, by_columns, name)
    return out if X.dtype.char != "e" else out.astype("f2")


def _ends_map(
    A: Share, by_columns: bool, name: str, sums_first: bool
) -> Callable[[Any, Any, bool], Any]:
    """`Edges.at_ends` or `Edges.sums`, with the other as its adjoint."""
    edges = context_of(A).edges()

    def times(X: Any, dtype: np.dtype[Any], is_adjoint: bool) -> Any:
        step = edges.sums if sums_first != is_adjoint else edges.at_ends
        return step(X, by_columns, f"the gradient of {name}" if is_adjoint else name)

    return times


def product(A: Share, X: Any, semiring: Semiring) -> Any:
    if semiring.is_plain and not isinstance(A, Weighted):
        return A @ X
    # Each name gets its own exchange, so it leaves out anything that may vary in a loop.
    edges, name = context_of(A).edges(), f'a product with reduce="{semiring.reduce}"'
    operation: operations.Operation = operations.Reduction(edges, name, semiring)
    if semiring.reduce != "sum":
        _check_by_rows(A, name)
    elif is_transposed(A):
        operation = operations.TransposedSum(edges, "S.T @ Y", semiring)
    check_operand(A, X, operation.name)
    _check_heads(A, X, "a product takes a dense operand")
    kept = X.shape[: 2 if _heads(A) else 1]
    out = _applied(operation, A, X.reshape(*kept, math.prod(X.shape[len(kept) :])))
    return out if X.ndim == out.ndim else out.reshape(len(out), *X.shape[1:])


def sddmm(A: Share, X: Any, Y: Any) -> Share:
    check_operand(A, X, "sddmm's X", "rows")
    check_operand(A, Y, "sddmm's Y")
    if X.ndim < 3 and Y.ndim < 3:
        check_factors(X, Y)
    elif X.ndim != 3 or X.shape[1:] != Y.shape[1:] or not X.shape[1]:
        raise ValueError(
            "with heads, sddmm takes two factors of shape (rows, heads, features) that "
            "agree in the last two, with at least one head, but X has shape "
            f"{tuple(X.shape)} and Y has shape {tuple(Y.shape)}"
        )
    _check_heads(A, X, "sddmm takes factors")
    operation = operations.Sampling(context_of(A).edges(), "sddmm")
    return _with_values(
        A, _applied(operation, A, *((Y, X) if is_transposed(A) else (X, Y)))
    )


def check_factors(X: Any, Y: Any) -> None:
    if not X.ndim == Y.ndim == 2 or X.shape[1] != Y.shape[1]:
        raise ValueError(
            "sddmm takes two matrices with the same number of columns, but X has shape "
            f"{tuple(X.shape)} and Y has shape {tuple(Y.shape)}"
            + ": for several heads, call it inside spmd"
            * (X.ndim == Y.ndim == 3)
        )


def softmax(A: Share) -> Share:
    _check_by_rows(A, "softmax")
    return _with_values(
        A, _applied(operations.Softmax(context_of(A).edges(), "softmax"), A)
    )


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
    if len(made) != len(rows) or made.ndim > 2 or 0 in made.shape[1:]:
        raise ValueError(
            f"map_entries' function gave shape {tuple(made.shape)} for {len(rows)} "
            "entries: it must give one value for each, or a row with one for each head"
        )
    return _with_values(A, made)


def _check_by_rows(A: Share, name: str) -> None:
    if is_transposed(A):
        raise ValueError(
            f"inside spmd, {name} needs whole rows, and a rank has only parts of A.T's: "
            "give spmd the transpose as its matrix"
        )


def _check_heads(A: Share, X: Any, what: str) -> None:
    if (heads := _heads(A)) and (X.ndim < 3 or X.shape[1] != heads):
        raise ValueError(
            f"the entries have a value for each of {heads} heads, so {what} of shape "
            f"(rows, {heads}, features), not {tuple(X.shape)}"
        )


def _heads(A: Share) -> int:
    """The number of heads, or zero if the values have no axis of heads."""
    values = _values_of(A)
    return 0 if values is None or values.ndim == 1 else int(values.shape[1])


def _values_of(A: Share) -> Any:
    """The values of a `Weighted` share; None for a share with A's own values."""
    return A._values if isinstance(A, Weighted) else None


def _entry_values(A: Share) -> Any:
    """The values of a share's entries. The caller must not change them."""
    if (values := _values_of(A)) is None:
        return context_of(A).edges().values(computing_dtype(A.dtype))
    return values


def _for_kernels(A: Share, array: Any, dtype: np.dtype[Any]) -> Any:
    """An array in C order and this dtype, on the host or the GPU as A is."""
    if context_of(A).local.on_device:
        return backend(True).to_device(array, dtype)
    return np.ascontiguousarray(array, dtype)


def _with_values(A: Share, values: Any) -> Share:
    return Weighted(context_of(A), is_transposed(A), values)


def _applied(operation: operations.Operation, A: Share, *dense: Any) -> Any:
    values, edges = _values_of(A), operation.edges
    if any(map(is_tensor, (values, *dense))):
        return tensors().apply(operation, values, dense)
    result = operation.dtype(np.result_type(A.dtype, *(x.dtype for x in dense)))
    dtype = computing_dtype(result)
    operands = (edges.values(dtype) if values is None else values, *dense)
    out = operation.forward(*(_for_kernels(A, x, dtype) for x in operands))[0]
    return out.astype(result, copy=False)
