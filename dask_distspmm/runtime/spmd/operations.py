"""Operations on a rank's `Edges`, each with its gradient. They know nothing of PyTorch.

``forward`` takes the entries' values and the dense matrices, all of one dtype. It returns
the result, followed by the arrays to save. ``backward`` takes the result's gradient and
those saved arrays. It returns each operand's gradient, or None if that isn't ``wanted``.
See `Edges` for heads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.kernels.partials import conclude
from dask_distspmm.kernels.reductions import Semiring, fractional
from dask_distspmm.runtime.spmd.edges import Edges, by_head


@dataclass(frozen=True)
class Operation:
    edges: Edges
    name: str

    def dtype(self, terms: np.dtype[Any]) -> np.dtype[Any]:
        """The result's dtype, given the operands' common dtype."""
        return terms

    def forward(self, *operands: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def backward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def back(self) -> str:
        return f"the gradient of {self.name}"


@dataclass(frozen=True)
class _Product(Operation):
    semiring: Semiring

    def dtype(self, terms: np.dtype[Any]) -> np.dtype[Any]:
        return self.semiring.dtype(terms)

    @property
    def _adjoint(self) -> str:
        """The ``combine`` of the product that gives the dense operand's gradient."""
        return "multiply" if self.semiring.combine == "multiply" else "second"

    def _slope(self, X: Any) -> Any:
        """Each term's derivative by its entry's value: X, or ones for "add"."""
        return X if self.semiring.combine == "multiply" else _filled(X, 1)


class Reduction(_Product):
    def forward(self, *operands: Any) -> tuple[Any, ...]:
        (values, X), edges, semiring = operands, self.edges, self.semiring
        out = edges.times(values, X, far := edges.far_rows(X, self.name), semiring)
        conclude(out, edges.counts, semiring)
        return out, values, X, far, *[out] * (semiring.fold != "sum")

    def backward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        (gradient, values, X, far, *extremes), edges = arrays, self.edges
        if extremes:
            if self.semiring.combine == "add":
                raise RuntimeError(
                    f'{self.name} and combine="add" has no gradient: detach its operands'
                )
            terms = (values, edges.with_far_rows(X, far), *extremes, gradient)
            of_values, sums = by_head(values.ndim > 1, self._of_extremes, *terms)
            return of_values, edges.returned(sums, self.back) if wanted[1] else None
        if self.semiring.reduce == "mean":
            conclude(gradient := gradient.copy(), edges.counts, self.semiring)
        of_values = of_X = None
        if wanted[0] and self.semiring.combine == "second":
            of_values = _filled(values, 0)
        elif wanted[0]:
            of_values = edges.dots(gradient, self._slope(X), self._slope(far))
        if wanted[1]:
            of_X = edges.transposed_times(values, gradient, self.back, self._adjoint)
        return of_values, of_X

    def _of_extremes(self, values: Any, *dense: Any) -> Any:
        """The gradients of a max or min. They are zero where ``initial`` is the extreme.

        ``combine="second"`` is treated as a product with entries of one.
        """
        is_read = self.semiring.combine != "second"
        factors = values if is_read else _filled(values, 1)
        block = algebra.with_values(self.edges.block, factors)
        of_values, of_X = self.edges.kernels.extreme_gradients(block, *dense)
        return of_values if is_read else _filled(values, 0), of_X


class TransposedSum(_Product):
    def forward(self, *operands: Any) -> tuple[Any, ...]:
        values, Y = operands
        out = self.edges.transposed_times(values, Y, self.name, self.semiring.combine)
        conclude(out, None, self.semiring)
        return out, values, Y

    def backward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        (gradient, values, Y), edges = arrays, self.edges
        far, of_values, of_Y = edges.far_rows(gradient, self.back), None, None
        if wanted[0] and self.semiring.combine == "second":
            of_values = _filled(values, 0)
        elif wanted[0]:
            of_values = edges.dots(self._slope(Y), gradient, far)
        if wanted[1]:
            of_Y = edges.times(values, gradient, far, Semiring(combine=self._adjoint))
        return of_values, of_Y


def _filled(like: Any, number: int) -> Any:
    return namespace(like).full(like.shape, number, like.dtype)


class Sampling(Operation):
    """`sddmm`. Values without heads are shared by all heads of the factors."""

    def forward(self, *operands: Any) -> tuple[Any, ...]:
        values, X, Y = operands
        dots = self.edges.dots(X, Y, far := self.edges.far_rows(Y, self.name))
        return _beside_heads(values, dots) * dots, values, X, Y, far, dots

    def backward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        (gradient, values, X, Y, far, dots), edges = arrays, self.edges
        weights = gradient * _beside_heads(values, dots)
        of_values = gradient * dots if wanted[0] else None
        if of_values is not None and values.ndim < dots.ndim:
            of_values = of_values.sum(axis=1)
        return (
            of_values,
            edges.times(weights, Y, far) if wanted[1] else None,
            edges.transposed_times(weights, X, self.back) if wanted[2] else None,
        )


def _beside_heads(values: Any, dots: Any) -> Any:
    return values[:, None] if values.ndim < dots.ndim else values


class Softmax(Operation):
    def dtype(self, terms: np.dtype[Any]) -> np.dtype[Any]:
        return softmax_dtype(terms)

    def forward(self, *operands: Any) -> tuple[Any, ...]:
        return (by_head(operands[0].ndim > 1, self._softmax, *operands),) * 2

    def backward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        return (by_head(arrays[0].ndim > 1, self._gradient, *arrays),)

    def _softmax(self, scores: Any) -> Any:
        return self.edges.kernels.softmax(algebra.with_values(self.edges.block, scores))

    def _gradient(self, gradient: Any, out: Any) -> Any:
        terms = algebra.with_values(self.edges.block, gradient * out)
        sums = self.edges.kernels.line_sums(terms, 1).astype(out.dtype)
        return terms.data - out * algebra.by_entry(terms, 1, sums)


def softmax_dtype(scores: np.dtype[Any]) -> np.dtype[Any]:
    if scores.kind == "c":
        raise TypeError(f"softmax needs real numbers, but these are {scores}")
    return fractional(scores)
