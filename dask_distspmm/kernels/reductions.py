"""The options ``reduce=``, ``combine=`` and ``initial=`` of `matmul`, as a `Semiring`."""

from __future__ import annotations

import cmath
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dask_distspmm.kernels.checks import computing_dtype

#: The ufunc that folds two terms into one. A mean is a sum until its last term is in.
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = ("sum", "mean", "max", "min")
#: The ways to make a term from ``A[i, j]`` and ``B[j]``. `spmm.cu` relies on this order.
COMBINES = ("multiply", "add", "second")


@dataclass(frozen=True)
class Semiring:
    """How a product makes each row's terms, and how it reduces them: see `matmul`.

    Its ``repr`` shows every field, so it can go into a task's key.
    """

    reduce: str = "sum"
    combine: str = "multiply"
    #: A row may pass through many kernels, so only `conclude` folds this in, once.
    initial: complex | None = None

    @classmethod
    def of(cls, reduce: Any, combine: Any, initial: Any) -> Semiring:
        """Check a user's arguments. `dtype` makes the checks that need the operands."""
        if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {_REDUCTIONS}, not {reduce!r}")
        if not isinstance(combine, str) or combine not in COMBINES:
            raise ValueError(f"combine must be one of {COMBINES}, not {combine!r}")
        if initial is None:
            return cls(str(reduce), str(combine))
        if reduce == "mean":
            raise ValueError(
                'reduce="mean" takes no initial, as NumPy\'s mean takes none: '
                "leave it out, and an empty row gives 0"
            )
        return cls(str(reduce), str(combine), _number(initial, reduce))

    def __str__(self) -> str:
        """The keywords that differ from their defaults."""
        given = ((f, getattr(self, f.name)) for f in fields(self))
        words = (f"{f.name}={value!r}" for f, value in given if value != f.default)
        return ", ".join(words).replace("'", '"')

    @property
    def is_plain(self) -> bool:
        """Whether this is the ordinary sum of products, as in ``A @ B``."""
        return self == PLUS_TIMES

    @property
    def fold(self) -> str:
        """The key in `UFUNCS` of the ufunc that folds two terms into one."""
        return "sum" if self.reduce == "mean" else self.reduce

    @property
    def needs_counts(self) -> bool:
        """Whether `conclude` has to know how many entries each row has."""
        return self.reduce != "sum" and self.initial is None

    def dtype(self, operands: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype of the result, given the common dtype of the operands."""
        if self.fold != "sum" and operands.kind == "c":
            raise TypeError(
                f'reduce="{self.reduce}" needs real numbers, but these are {operands}'
            )
        if self.initial is not None and not _holds(operands, self.initial):
            raise ValueError(
                f"the result's dtype is {operands}, which can't hold "
                f"initial={self.initial!r}: give another number, or convert an operand "
                "with .astype() to a dtype that can"
            )
        return fractional(operands) if self.reduce == "mean" else operands


PLUS_TIMES = Semiring()


def _number(initial: Any, reduce: str) -> complex:
    """Check ``initial``, and convert it to a Python number.

    -0 becomes 0, because task keys and caches treat equal numbers as the same.
    """
    if type(initial) is np.ndarray and not initial.ndim:
        initial = initial[()]
    if isinstance(initial, np.generic) and initial.dtype.kind in "biufc":
        kinds: dict[str, type] = {"f": float, "c": complex}
        initial = kinds.get(initial.dtype.kind, int)(initial)
    if isinstance(initial, int | float | complex):
        return initial + 0
    if getattr(initial, "shape", None) is None and not isinstance(
        initial, list | tuple
    ):
        raise TypeError(f"initial must be a number, not {initial!r}")
    raise TypeError(
        "initial must be one number, not an array: to join an array d to the rows, write "
        f"np.{UFUNCS[reduce].__name__}(d, matmul(...)), and give matmul "
        f"initial={identity(reduce, np.dtype('f8'))} so that an empty row keeps its d"
    )


def _holds(dtype: np.dtype[Any], number: complex) -> bool:
    """Whether ``dtype`` can hold ``number``. A float may round it, but not to infinity."""
    if isinstance(number, complex) and dtype.kind != "c":
        return False
    if dtype.kind not in "fc":
        low, high = identity("max", dtype), identity("min", dtype)
        return low <= number.real <= high and number == int(number.real)
    try:
        with np.errstate(over="ignore", under="ignore"):
            return bool(np.isfinite(dtype.type(number))) == cmath.isfinite(number)
    except OverflowError:  # an integer beyond any float
        return False


def fractional(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a mean of numbers of ``dtype``. Raises if the kernels can't use it."""
    computing_dtype(dtype)
    return dtype if dtype.kind in "fc" else np.dtype("f8")


def identity(reduce: str, dtype: np.dtype[Any]) -> float:
    """The identity element of a reduction: a row's value before its first term."""
    if reduce == "sum":
        return 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduce == "max" else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return lowest if reduce == "max" else highest
