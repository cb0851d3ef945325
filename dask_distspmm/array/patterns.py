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
    #: The same, but for those where two nonzeros cancel.
    SUM = enum.auto()
    #: Those that all store.
    PRODUCT = enum.auto()
    #: Those of the numerator.
    QUOTIENT = enum.auto()
    #: Those that the values of ``where`` store, whatever its sparse condition does.
    CHOICE = enum.auto()
    #: No zeros: a test stores only where it is true.
    NONZEROS = enum.auto()

    @classmethod
    def of(
        cls, op: Callable[..., Any], sparse: Sequence[Any], dtype: np.dtype[Any]
    ) -> Pattern:
        """For a result in ``dtype``. ``sparse`` has None for the other arguments."""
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
        """A mask of the union's entries, or None for all of them.

        For each sparse argument, there are its ``values`` on the union, and a mask of
        those that it has ``stored``. The masks are left out if all store the same.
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
