"""What ``reduce=`` may be, and what each means for the terms of a row."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.checks import computing_dtype

#: How two terms become one. A mean is a sum until its last term is in.
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = ("sum", "mean", "max", "min")


def check_reduce(reduce: Any) -> None:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {_REDUCTIONS}, not {reduce!r}")


def combining(reduce: str) -> str:
    """Its key in `UFUNCS`."""
    return "sum" if reduce == "mean" else reduce


def reduced_dtype(reduce: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Of the result, if the terms are of ``dtype``."""
    if reduce in ("max", "min") and dtype.kind == "c":
        raise TypeError(f'reduce="{reduce}" needs real numbers, but these are {dtype}')
    return fractional(dtype) if reduce == "mean" else dtype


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
