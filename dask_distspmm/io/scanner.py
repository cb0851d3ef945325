"""Read ordinary lines of numbers in compiled code, and stop at any other.

A number is its first 19 digits, ``w``, times a power of ten. That product is formed
in pairs of doubles, to about 100 bits, and then rounded twice: a little too low, and a
little too high. If both agree, that is the correctly rounded value. If not, as for any
doubt here, the line is left to `records`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numba
import numpy as np

from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of

_LARGEST_POWER = 270
#: Splits a double into halves whose products are exact.
_SPLITTER = 2.0**27 + 1
_IGNORED, _REAL, _WHOLE = range(3)
_TAB, _NEWLINE, _RETURN, _SPACE, _QUOTE, _PERCENT, _SLASH, _TICK = b'\t\n\r "%/`'
_PLUS, _MINUS, _ZERO, _D, _E = b"+-0de"


def scanner(
    layout: Any, lot: bytes, table: np.ndarray
) -> Callable[[int, int], tuple[int, int]]:
    """A function from a position and the lines in ``table`` so far, to the next such."""
    plan = np.zeros((layout.count, 4), "i8")
    for row, field in enumerate(layout.fields):
        plan[field.position] = (_REAL, row, 0, 0)
        if field.least is not None and field.most is not None:
            plan[field.position] = (
                _WHOLE,
                row,
                field.least,
                min(field.most, 2**63 - 1),
            )
    # The scan relies on a newline to stop it, so it ends at the last one.
    data = np.frombuffer(lot, "u1")[: lot.rfind(b"\n") + 1]
    marks = (ord(layout.delimiter or "\n"), ord(layout.decimal))
    return functools.partial(
        _compiled(), data, plan, *marks, _powers(), table, table.view("f8")
    )


@functools.cache
def _powers() -> np.ndarray:
    exact = [Fraction(10) ** n for n in range(-_LARGEST_POWER, _LARGEST_POWER + 1)]
    return np.array([(float(p), float(p - Fraction(float(p)))) for p in exact])


@functools.cache
def _compiled() -> Any:
    whole, wholes, reals = numba.int64, numba.int64[:, ::1], numba.float64[:, ::1]
    inputs = (vector_of("u1"), wholes, whole, whole, reals)
    signature = (*inputs, wholes, reals, whole, whole)
    return compile_variant(numba.njit, _scan, signature, "text", nogil=True)


@numba.njit
def _byte(data: np.ndarray, at: int) -> Any:
    return np.int64(data[np.uint64(at)])  # unsigned, to skip the test for a negative


@numba.njit
def _is_digit(c: Any) -> Any:
    return np.uint64(c - _ZERO) < np.uint64(10)


@numba.njit
def _rounded(w: Any, power: float, power_low: float, doubt: float) -> float:
    """NaN if a relative error of ``doubt`` could change the result."""
    high = float(w)
    low = float(np.int64(w - np.uint64(high)))
    a = _SPLITTER * high - (_SPLITTER * high - high)
    b = _SPLITTER * power - (_SPLITTER * power - power)
    a_low, b_low, product = high - a, power - b, high * power
    rest = ((a * b - product) + a * b_low + a_low * b) + a_low * b_low
    rest += high * power_low + low * power
    below = product + (rest - product * doubt)
    return below if below == product + (rest + product * doubt) else np.nan


def _scan(
    data: np.ndarray,
    plan: np.ndarray,
    delimiter: int,
    point: int,
    powers: np.ndarray,
    wholes: np.ndarray,
    reals: np.ndarray,
    start: int,
    count: int,
) -> tuple[int, int]:
    """A newline as ``delimiter`` stands for blanks."""
    by_blanks = delimiter == _NEWLINE
    tab = _SPACE if delimiter == _TAB else _TAB
    separators = (_SPACE, _TAB) if by_blanks else (delimiter, delimiter)
    while start < len(data):
        at = start
        c = _byte(data, at)
        for field in range(len(plan)):
            if field:
                if c not in separators:
                    return start, count
                c = _byte(data, at := at + 1)
            while c in (_SPACE, tab):
                c = _byte(data, at := at + 1)
            quoted = c == _QUOTE
            if quoted:
                c = _byte(data, at := at + 1)

            kind, row = plan[field, 0], plan[field, 1]
            if kind == _IGNORED:
                # It stops at what may be a comment, a quote or another script's blank.
                first = at
                while c == _SPACE or (c > _PERCENT and (c < 128 or not by_blanks)):
                    if not quoted and (c == delimiter or (by_blanks and c == _SPACE)):
                        break
                    c = _byte(data, at := at + 1)
                lead = _byte(data, first)
                if by_blanks and at == first:
                    return start, count
                if field == 0 and (lead <= _SLASH or lead == _TICK or lead >= 128):
                    return start, count
            else:
                negative = c == _MINUS
                if negative or c == _PLUS:
                    c = _byte(data, at := at + 1)
                first, w, exponent, doubt = at, np.uint64(0), 0, 2.0**-95
                while _is_digit(c):
                    w = w * np.uint64(10) + np.uint64(c - _ZERO)
                    c = _byte(data, at := at + 1)
                digits = at - first
                if digits > 18:
                    return start, count
                if c == point:
                    c = _byte(data, at := at + 1)
                    while _is_digit(c):
                        if w < np.uint64(10**18):
                            w = w * np.uint64(10) + np.uint64(c - _ZERO)
                            exponent -= 1
                        elif c != _ZERO:
                            doubt = 2e-18
                        digits += 1
                        c = _byte(data, at := at + 1)
                if not digits:
                    return start, count
                if c | 32 == _E or c | 32 == _D:
                    c = _byte(data, at := at + 1)
                    sign = -1 if c == _MINUS else 1
                    if c in (_MINUS, _PLUS):
                        c = _byte(data, at := at + 1)
                    first, written = at, 0
                    while _is_digit(c):
                        written = 10 * written + c - _ZERO
                        c = _byte(data, at := at + 1)
                    if at == first or at - first > 4:
                        return start, count
                    exponent += sign * written

                if kind == _WHOLE:
                    while exponent < 0 and w % np.uint64(10) == 0:
                        w, exponent = w // np.uint64(10), exponent + 1
                    while exponent > 0 and w < np.uint64(10**17):
                        w, exponent = w * np.uint64(10), exponent - 1
                    if exponent or doubt > 1e-20 or w >= np.uint64(10**18):
                        return start, count
                    whole = -np.int64(w) if negative else np.int64(w)
                    if whole < plan[field, 2] or whole > plan[field, 3]:
                        return start, count
                    wholes[row, count] = whole
                else:
                    if abs(exponent) > _LARGEST_POWER:
                        return start, count
                    n = exponent + _LARGEST_POWER
                    real = _rounded(w, powers[n, 0], powers[n, 1], doubt)
                    if np.isnan(real):
                        return start, count
                    reals[row, count] = -real if negative else real

            if quoted:
                if c != _QUOTE:
                    return start, count
                c = _byte(data, at := at + 1)
            while not by_blanks and c in (_SPACE, tab):
                c = _byte(data, at := at + 1)
        while c != _NEWLINE and c in (_SPACE, _TAB, _RETURN, delimiter):
            c = _byte(data, at := at + 1)
        if c != _NEWLINE:
            return start, count
        start, count = at + 1, count + 1
    return start, count
