"""Intel MKL at its best for a matrix that is reused: its inspector-executor calls."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

#: Of ``mkl_spblas.h``: not transposed, row-major, and a general matrix.
_PLAIN, _ROW_MAJOR, _GENERAL = 10, 101, 20
_EXPECTED_CALLS = 100_000


class _Description(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diag")]


@functools.cache
def library() -> Any:
    """MKL, set to one thread. None without the ``bench`` extra, which needs x86."""
    os.environ["MKL_NUM_THREADS"] = "1"
    for path in Path(sys.prefix).glob("lib/libmkl_rt.so*"):
        os.environ.setdefault("MKL_RT", str(path))
        return ctypes.CDLL(str(path))
    return None


def _call(name: str, *arguments: Any) -> None:
    given = (
        ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x
        for x in arguments
    )
    if status := getattr(library(), f"mkl_sparse_{name}")(*given):
        raise RuntimeError(f"mkl_sparse_{name} gave status {status}")


class Inspected:
    """A CSR matrix with 32-bit indices, optimized for products with so many columns."""

    def __init__(self, M: Any, columns: int) -> None:
        self.M, self.handle = M, ctypes.c_void_p()
        self.letter = {"f": "s", "d": "d"}[M.dtype.char]
        self.matrix = (self.handle, _Description(_GENERAL))
        arrays = (M.indptr, M.indptr[1:], M.indices, M.data)
        made = ctypes.byref(self.handle)
        _call(f"{self.letter}_create_csr", made, 0, *M.shape, *arrays)
        weakref.finalize(self, _call, "destroy", self.handle)
        about = (self.handle, _PLAIN, self.matrix[1])
        if columns == 1:
            _call("set_mv_hint", *about, _EXPECTED_CALLS)
        else:
            _call("set_mm_hint", *about, _ROW_MAJOR, columns, _EXPECTED_CALLS)
        _call("optimize", self.handle)

    def times(self, B: np.ndarray, out: np.ndarray) -> None:
        one, zero = map(np.ctypeslib.as_ctypes_type(B.dtype), (1, 0))
        start, n = (_PLAIN, one, *self.matrix), B.shape[1]
        if n == 1:
            _call(f"{self.letter}_mv", *start, B, zero, out)
        else:
            _call(f"{self.letter}_mm", *start, _ROW_MAJOR, B, n, n, zero, out, n)
