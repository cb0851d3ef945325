"""Errors for the SciPy and NumPy methods that a `Share` lacks, each with an alternative."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any, NoReturn

import numpy as np
import scipy.sparse

_OWN_ROWS = (
    "A.tocsr() gives a copy of this rank's rows as a SciPy matrix, and A.allreduce "
    "combines what the ranks find in theirs"
)
_ENTRIES = "for other values in the stored entries, write dsp.map_entries(A, f)"
_DENSE = "write A @ X for a product, or A.tocsr().toarray() for this rank's rows"
_SUMS = "add up products, as in A @ X + X; " + _ENTRIES
_ADVICE = {
    "astype": "write dsp.map_entries(A, lambda v, i, j: v, dtype=dtype)",
    "data": "read it in A.tocsr().data, which is a copy; " + _ENTRIES,
    "diagonal": "for this rank's part, write A.tocsr().diagonal(A.rows.start)",
    "dot": "write A @ X",
    "mean": "for this rank's rows, write A.sum(axis=1) / A.shape[1]",
    "nnz": "write A.tocsr().nnz for this rank's count, and A.allreduce that for the total",
    "transpose": "write A.T",
    **dict.fromkeys(["toarray", "todense"], _DENSE),
    **dict.fromkeys(
        ["conj", "conjugate", "imag", "multiply", "power", "real"], _ENTRIES
    ),
}


def _message(what: str, advice: str) -> str:
    return f"inside spmd, A is one rank's share, which has no {what}: {advice}"


def _refused(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_message(what, advice))

    return refuse


class Refusals:
    __array__ = _refused("dense form", _DENSE)
    __getitem__ = _refused("indexing", _OWN_ROWS)
    __setitem__ = _refused("assignment", _ENTRIES)
    __rmatmul__ = _refused("product X @ A", "write (A.T @ X.T).T")
    __add__ = __radd__ = __sub__ = __rsub__ = _refused("+ or -", _SUMS)
    __abs__ = _refused("abs", _ENTRIES)
    __pow__ = _refused("**", _ENTRIES)
    __rtruediv__ = _refused("reciprocal", _ENTRIES)
    __lt__ = __le__ = __gt__ = __ge__ = _refused("comparisons", _ENTRIES)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """Refuse ``==`` and ``!=`` with a number. By default ``A != 0`` is just True."""
        if isinstance(other, Number):
            raise TypeError(_message("comparisons", _ENTRIES))
        return self is other

    def __getattr__(self, name: str) -> Any:
        # A sparse array's index arrays are attributes of the instance.
        if not name.startswith("_") and (
            hasattr(np.ndarray, name) or hasattr(scipy.sparse.csr_array((1, 1)), name)
        ):
            raise AttributeError(_message(name, _ADVICE.get(name, _OWN_ROWS)))
        raise AttributeError(f"a rank's share of a matrix has no attribute {name!r}")
