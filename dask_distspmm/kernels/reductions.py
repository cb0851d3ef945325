"""What ``reduce=``, ``combine=`` and ``initial=`` may be, and what they mean for a row."""

from __future__ import annotations

import cmath
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dask_distspmm.kernels.checks import computing_dtype

#: How two terms become one. A mean is a sum until its last term is in.
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = ("sum", "mean", "max", "min")
#: What makes a term of ``A[i, j]`` and ``B[j]``. `spmm.cu` knows them by their places.
COMBINES = ("multiply", "add", "second")


@dataclass(frozen=True)
class Semiring:
    """How a product makes a row's terms, and what becomes of them: see `matmul`.

    Its ``repr`` tells all of it, so that can go into a task's key.
    """

    reduce: str = "sum"
    combine: str = "multiply"
    #: Kernels never see it, since a row may pass through many: `conclude` joins it.
    initial: complex | None = None

    @classmethod
    def of(cls, reduce: Any, combine: Any, initial: Any) -> Semiring:
        """From a user's arguments. What depends on the operands is left to `dtype`."""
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
        """Whether it is that of ``A @ B``."""
        return self == PLUS_TIMES

    @property
    def fold(self) -> str:
        """How two terms become one: a key of `UFUNCS`."""
        return "sum" if self.reduce == "mean" else self.reduce

    @property
    def needs_counts(self) -> bool:
        """Whether `conclude` has to know how many entries each row has."""
        return self.reduce != "sum" and self.initial is None

    def dtype(self, operands: np.dtype[Any]) -> np.dtype[Any]:
        """The result's, if the operands have this one in common."""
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
    """As Python's own, and with no -0: keys and caches take equal numbers for the same."""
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
    """Floats may round it, but not to infinity."""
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
    """The type in which NumPy divides such numbers."""
    computing_dtype(dtype)
    return dtype if dtype.kind in "fc" else np.dtype("f8")


def identity(reduce: str, dtype: np.dtype[Any]) -> float:
    """What a row holds before its first term."""
    if reduce == "sum":
        return 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduce == "max" else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return lowest if reduce == "max" else highest
