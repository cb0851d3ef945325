"""The decorator `kernel`, which compiles a function with Numba into the `disk_cache`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
from numpy.typing import DTypeLike

from dask_distspmm.compat.other_private import load_numba_code, numba_code
from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cpu.disk_cache import stored


def vector_of(dtype: DTypeLike) -> Any:
    """Numba's type for an input vector, which may be read-only and unaligned."""
    item = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(item, 1, "C", readonly=True, aligned=False)


def kernel(inputs: int = 0, **options: Any) -> Callable[..., Callable[..., Any]]:
    """Like ``numba.njit(nogil=True)``, compiled once for each set of dtypes.

    The function takes numbers and C-ordered arrays. Arrays among its first ``inputs``
    arguments are vectors that it only reads: see `vector_of`.
    """

    def numba_type(place: int, kind: np.dtype[Any], ndim: int) -> Any:
        item = numba.from_dtype(kind)
        if not ndim:
            return item
        return vector_of(kind) if place < inputs else numba.types.Array(item, ndim, "C")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled(*given: tuple[Any, int]) -> Any:
            kinds = [(np.dtype(kind), ndim) for kind, ndim in given]
            signature = tuple(numba_type(n, *each) for n, each in enumerate(kinds))
            variant = "".join(f"{x.kind}{x.itemsize}{ndim}" for x, ndim in kinds)
            return _variant(function, signature, variant, options)

        return lambda *arguments: compiled(*map(_kind, arguments))(*arguments)

    return decorate


def _kind(x: Any) -> tuple[Any, int]:
    return (x.dtype, x.ndim) if isinstance(x, np.ndarray) else (type(x), 0)


@compile_time.timed()
def _variant(
    function: Callable[..., Any], signature: Any, name: str, options: dict[str, Any]
) -> Any:
    if numba.config.DISABLE_JIT:
        return function
    jitted = numba.njit(nogil=True, error_model="numpy", **options)(function)
    versions = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)
    facts = (versions, jitted.targetctx.codegen().magic_tuple(), function.__module__)
    build = functools.partial(numba_code, jitted, signature)
    code = stored(f"{function.__name__}_{name}", facts, build)
    if not jitted.signatures:
        load_numba_code(jitted, code)
    jitted.disable_compile()
    return jitted
