"""Which entries the result of an elementwise operation stores.

A stored zero is an edge to `softmax` and to ``reduce="mean"``, so a result doesn't lose an
entry just because its value is zero. Every nonzero is stored, and a `Pattern` says which
zeros are.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_distspmm.compat.dask_layers import OVER, TIMES

SUMS = (operator.add, operator.sub, np.add, np.subtract)
#: Any other function with a boolean result is a test, such as ``>``, ``&`` or ``isnan``.
_ARITHMETIC_OF_BOOLEANS = (
    *(*SUMS, *TIMES, operator.abs, np.abs, operator.pow, np.clip, np.where),
    *(np.maximum, np.minimum, np.fmax, np.fmin),
)


class Pattern(enum.Enum):
    #: The entries that any sparse operand stores.
    UNION = enum.auto()
    #: The union, without the entries where two nonzeros cancel.
    SUM = enum.auto()
    #: The entries that every sparse operand stores.
    PRODUCT = enum.auto()
    #: The entries that the numerator stores.
    QUOTIENT = enum.auto()
    #: For ``where(condition, x, y)``, the entries that x or y stores.
    CHOICE = enum.auto()
    #: No zeros: a test stores only where it is true.
    NONZEROS = enum.auto()

    @classmethod
    def of(
        cls, op: Callable[..., Any], sparse: Sequence[Any], dtype: np.dtype[Any]
    ) -> Pattern:
        """The rule for ``op`` with a result in ``dtype``.

        ``sparse`` has each of ``op``'s arguments that is a sparse matrix, and None for
        the others.
        """
        if dtype.kind == "b" and op not in _ARITHMETIC_OF_BOOLEANS:
            return cls.NONZEROS
        matrices = [x for x in sparse if x is not None]
        if op in SUMS and len(matrices) > 1:
            return cls.SUM
        if all(x is matrices[0] for x in matrices):
            return cls.UNION
        if op is np.where and sparse[0] is not None:
            return cls.CHOICE
        return cls.PRODUCT if op in TIMES else cls.QUOTIENT if op in OVER else cls.UNION

    def kept(self, result: Any, values: Sequence[Any], stored: Sequence[Any]) -> Any:
        """A mask of the union's entries that the result stores, or None for all.

        For each sparse argument, ``values`` has its values on the union, and ``stored`` a
        mask of the entries that it stores. ``stored`` is empty if all arguments store the
        same entries.
        """
        if self is Pattern.NONZEROS:
            return result != 0
        if self is Pattern.SUM:
            return (result != 0) | (values[0] == 0)
        if self is Pattern.UNION or not stored:
            return None
        if self is Pattern.PRODUCT:
            held = functools.reduce(operator.and_, stored)
        elif self is Pattern.CHOICE:
            held = functools.reduce(operator.or_, stored[1:])
        else:
            held = stored[0]
        return held | (result != 0)
