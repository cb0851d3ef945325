"""A strict stand-in for CuPy, in host memory. `pytest --backend double` imports it.

Its arrays refuse every implicit conversion to or from NumPy, and explicit ones are
noted. CUDA C is compiled by g++ and run on the CPU. Streams, events and IPC handles are
modelled, so that a race fails whether or not it would do harm. It has only what the
package, Dask and the tests use, and ``test_names.py`` checks that CuPy has all that too.

``DISTSPMM_DOUBLE_FAILS`` makes IPC fail, at ``malloc``, at ``open``, or with ``garbage``.
It may also name a kernel that is not to compile. ``DISTSPMM_DOUBLE_UCX`` turns on `_ucx`.
"""

import os as _os
import types as _types

import numpy as _np

from cupy import cuda
from cupy._array import _lifted, _wrapped, array, asanyarray, asarray, asnumpy, ndarray
from cupy._compiler import RawModule
from cupy._streams import settings as _settings

if _os.environ.get("DISTSPMM_DOUBLE_UCX"):
    from cupy import _ucx  # noqa: F401

__all__ = ["RawModule", "array", "asanyarray", "asarray", "asnumpy", "cuda", "ndarray"]
__version__ = "14.2.0"
dtype, newaxis = _np.dtype, None


def empty(shape, dtype=float):
    """Fresh memory is not zero: these bytes are NaN as floats."""
    values = _np.empty(shape, dtype)
    if not _settings.idle:
        values.reshape(-1).view("u1")[:] = 255
    return _wrapped(values)


def get_default_memory_pool():
    return _types.SimpleNamespace(free_all_blocks=lambda: None)


_take = _lifted(_np.take)


def take(a, indices, axis=None, out=None):
    return _take(a, asarray(indices), axis=axis, out=out)


def _ufunc(ufunc, passing_over_nan):
    """CuPy's ``at`` uses atomic operations, which take few types and ignore NaN."""

    def at(a, indices, b):
        if a.dtype.char not in "iIlLfd":
            raise TypeError(f"cupy.{ufunc.__name__}.at doesn't support {a.dtype}")
        _lifted(passing_over_nan.at)(a, indices, b)

    lifted = _lifted(ufunc)
    lifted.at = at
    return lifted


maximum, minimum = _ufunc(_np.maximum, _np.fmax), _ufunc(_np.minimum, _np.fmin)
for _name in (
    *("arange", "argsort", "ascontiguousarray", "atleast_2d", "concatenate", "einsum"),
    *("full", "matmul", "moveaxis", "searchsorted", "tensordot", "tile", "zeros"),
    *(
        "bincount",
        "exp",
        "flatnonzero",
        "isnan",
        "may_share_memory",
        "sqrt",
        "subtract",
        "unique",
        "where",
    ),
):
    globals()[_name] = _lifted(getattr(_np, _name))
