"""Check the operands' types. The same checks run on metas when building, and on chunks."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import scipy.sparse

from dask_distspmm.kernels.backends import is_on_device

#: The prefixes of the full names of sparse chunks' classes.
SPARSE_MODULES = ("scipy.sparse.", "sparse.", "cupyx.scipy.sparse.")


def is_pydata(x: Any) -> bool:
    """Whether ``x`` is an array of the package ``sparse`` (pydata/sparse)."""
    # Importing `sparse` takes a second, and its arrays can't exist before that.
    kind = getattr(sys.modules.get("sparse"), "SparseArray", ())
    return isinstance(x, kind)


def is_pandas(x: Any) -> bool:
    return type(x).__module__.partition(".")[0] == "pandas"


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse(x: Any) -> bool:
    if is_on_device(x):
        return type(x).__module__.startswith(SPARSE_MODULES)
    return bool(scipy.sparse.issparse(x)) or is_pydata(x)


def is_matrix(x: Any) -> bool:
    """Whether ``*`` multiplies matrices for this sparse chunk, and not elements."""
    module = sys.modules["cupyx.scipy.sparse"] if is_on_device(x) else scipy.sparse
    return isinstance(x, module.spmatrix)


def check_on_host(chunk: Any, operand: str) -> None:
    if is_on_device(chunk):
        raise TypeError(
            f"the {operand} operand has chunks on a GPU, but its meta says that they "
            "are on the host: give its array a CuPy or cupyx meta"
        )


def check_values(x: Any) -> None:
    """Refuse a mask or a fill value, which the product would silently ignore."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(
            "a masked array's mask would be ignored: fill it first, with "
            "da.ma.filled(x, 0), or in a dense operand with da.ma.filled(x, np.nan)"
        )
    if is_pydata(x) and x.fill_value != 0:
        raise ValueError(
            f"the sparse operand has fill value {x.fill_value}, but a product needs "
            "absent entries to be 0: subtract the fill value or make the array dense"
        )


def check_chunk(
    chunk: Any, shape: tuple[float, ...], dtype: np.dtype[Any], operand: str
) -> None:
    """Refuse a chunk that isn't what its array declares. NaN matches any length."""
    check_values(chunk)
    if len(chunk.shape) != len(shape) or any(
        declared == declared and declared != actual
        for declared, actual in zip(shape, chunk.shape, strict=True)
    ):
        raise ValueError(
            f"a chunk of the {operand} operand has shape {chunk.shape}, "
            f"but the array's chunks say {shape}"
        )
    if not np.can_cast(chunk.dtype, dtype, "same_kind"):
        raise TypeError(
            f"a chunk of the {operand} operand holds {chunk.dtype}, "
            f"but the array's dtype is {dtype}"
        )


def floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which the solvers work on numbers of ``dtype``: float32 or wider."""
    return np.result_type(dtype, "f4" if dtype.kind in "fc" else "f8")


def index_dtype(length: int) -> np.dtype[Any]:
    """int32 if it can index an axis of this length, and otherwise int64."""
    return np.dtype("i4" if length < 2**31 else "i8")


def computing_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which the kernels read and add numbers of ``dtype``."""
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(
            f"a sparse product can't use dtype {dtype}: convert with .astype() to bool, "
            "an integer, float32, float64, complex64 or complex128"
        )
    name = f"{dtype.kind}{dtype.itemsize}"
    return np.dtype("f4" if name == "f2" else name)
