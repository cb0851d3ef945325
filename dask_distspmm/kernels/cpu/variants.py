"""Compile Numba functions into a disk cache that several processes can fill at once.

Numba numbers the cached variants of a function by reading its index file and adding
one, with no lock. Two workers that compile different variants at the same moment pick
the same number, and one later loads the other's machine code. Here every variant gets
a name of its own, and so an index of its own with one entry: racing writers then write
the same thing, and Numba replaces files atomically.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import DTypeLike

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cpu.native import fingerprint, turn


def vector_of(dtype: DTypeLike) -> Any:
    """Numba's type for an input, which off the wire may be read-only and misaligned."""
    item = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(item, 1, "C", readonly=True, aligned=False)


def kernel(inputs: int = 0, **options: Any) -> Callable[..., Callable[..., Any]]:
    """Like ``numba.njit``, without the GIL, and with a variant for each set of dtypes.

    It takes numbers and C-ordered arrays. Arrays among the first ``inputs`` arguments
    are only read: see `vector_of`.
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
            return compile_variant(
                numba.njit, function, signature, variant, nogil=True, **options
            )

        return lambda *arguments: compiled(*map(_kind, arguments))(*arguments)

    return decorate


def _kind(x: Any) -> tuple[Any, int]:
    return (x.dtype, x.ndim) if isinstance(x, np.ndarray) else (type(x), 0)


@compile_time.timed()
def compile_variant(
    decorator: Callable[..., Any],
    function: Callable[..., Any],
    signature: Any,
    variant: str,
    **options: Any,
) -> Any:
    """Compile ``function`` with ``numba.njit`` or ``numba.cfunc``, or load it.

    ``variant`` must differ whenever the signature or the function's closure does.
    """
    # Numba watches only the file that defines a function, not its intrinsics' file.
    name = f"{function.__name__}_{variant}_{numba.__version__}_{fingerprint()}"
    name = name.replace(".", "_")
    renamed = types.FunctionType(
        function.__code__, function.__globals__, name, None, function.__closure__
    )
    renamed.__qualname__ = name
    options["error_model"] = "numpy"
    # With no writable folder or a full disk, there is no cache. A real compilation error
    # is raised again by the last attempt.
    with contextlib.suppress(Exception):
        cache = FunctionCache(renamed)
        with turn(Path(cache.cache_path, name)):
            try:
                return decorator(signature, cache=True, **options)(renamed)
            except Exception:
                cache.flush()  # it may have been damaged
                return decorator(signature, cache=True, **options)(renamed)
    return decorator(signature, **options)(renamed)
